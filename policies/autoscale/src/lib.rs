//! Keeps a signal near a target value per replica. Scales up at once, and scales down only after a
//! delay, to the most replicas that were needed during that delay.

use std::time::Duration;

use mesh_policy::v2::{
    Context,
    scale::{Answer, Question},
};
use serde::Deserialize;

mesh_policy::v2::export!(scale);
mesh_policy::extras::export_check!(read_settings);

/// Load within this factor of the target adds no replica, so that noise causes no scaling.
const TOLERANCE: f64 = 1.1;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    signal: String,
    /// The signal's desired value per task.
    target: f64,
    /// Every task reports the same total, such as the length of a queue that they share.
    #[serde(default)]
    shared: bool,
    shrink_after: Option<String>,
}

fn read_settings(context: &Context) -> Result<(Settings, Duration), String> {
    let settings: Settings = context.settings().map_err(|error| error.to_string())?;
    let delay = humantime::parse_duration(settings.shrink_after.as_deref().unwrap_or("5m"));
    let delay = delay.map_err(|error| format!("`shrink_after`: {error}"))?;
    if settings.target <= 0.0 {
        return Err("`target` must be above 0".into());
    }
    Ok((settings, delay))
}

fn scale(question: Question) -> Answer {
    if let Some(sleep) = question.context.shared().sleep {
        return sleep.allow();
    }
    let (Settings { signal: name, target, shared, .. }, delay) =
        match read_settings(&question.context) {
            Ok(read) => read,
            Err(why) => return Answer::hold(format!("Invalid settings for autoscale: {why}")),
        };
    if question.rolling_out {
        return Answer::hold("Not scaling during a rollout");
    }
    let Some(signal) = question.signals.iter().find(|it| it.name == name) else {
        return Answer::hold(format!("No task reports the signal `{name}`"));
    };
    let load = if shared { signal.sum / f64::from(signal.tasks) } else { signal.sum };
    // Keep one task, or nothing would report the signal that scales the service up again.
    let needed = ((load / target).ceil() as u32).max(question.min.max(1)).min(question.max);
    let figures = format!("Total {name} is {load:.2}, and the target is {target} per replica");
    if needed > question.replicas && load > f64::from(question.replicas) * target * TOLERANCE {
        return Answer::set(needed, figures);
    }
    if needed >= question.replicas {
        return Answer::hold(figures);
    }
    if !shared && signal.tasks < question.replicas {
        return Answer::hold(format!(
            "Only {} of {} replicas report the signal `{name}`",
            signal.tasks, question.replicas
        ));
    }
    // Any answer without a memo restarts the delay.
    let now = question.context.now_ms;
    let (since, most) = question.context.memo.as_deref().and_then(read_memo).unwrap_or((now, 0));
    let most = most.max(needed);
    if u128::from(now.saturating_sub(since)) >= delay.as_millis() {
        return Answer::set(most.min(question.replicas), figures);
    }
    let reason =
        format!("{figures}. Scaling down if this lasts {}", humantime::format_duration(delay));
    Answer { memo: Some(format!("{since} {most}")), ..Answer::hold(reason) }
}

/// When fewer replicas first became enough, and the most that were needed since.
fn read_memo(memo: &str) -> Option<(u64, u32)> {
    let (since, most) = memo.split_once(' ')?;
    since.parse().ok().zip(most.parse().ok())
}

#[cfg(test)]
mod tests {
    use mesh_policy::v2::Signal;

    use super::*;

    /// The replicas after each minute's load, from 4.
    fn follow(loads: &[Option<f64>]) -> Vec<u32> {
        let mut question = Question { replicas: 4, min: 2, max: 10, ..Question::default() };
        question.context.settings =
            r#"{"signal": "queue", "target": 10, "shrink_after": "2m"}"#.into();
        let step = |load: &Option<f64>| {
            let signal = |sum| Signal { name: "queue".into(), sum, tasks: question.replicas };
            question.signals = Vec::from_iter(load.map(signal));
            let answer = scale(question.clone());
            question.context.now_ms += 60_000;
            (question.replicas, question.context.memo) =
                (answer.replicas.unwrap_or(question.replicas), answer.memo);
            question.replicas
        };
        loads.iter().map(step).collect()
    }

    #[test]
    fn it_scales_up_at_once_and_down_late_to_the_most_that_was_needed() {
        assert_eq!(follow(&[43.0, 75.0, 900.0, 5.0, 55.0, 5.0].map(Some)), [4, 8, 10, 10, 10, 6]);
    }

    #[test]
    fn it_keeps_one_task_to_report_the_signal() {
        let mut question = Question { replicas: 1, min: 0, max: 10, ..Question::default() };
        question.context.settings =
            r#"{"signal": "queue", "target": 10, "shrink_after": "0s"}"#.into();
        question.signals = vec![Signal { name: "queue".into(), sum: 0.0, tasks: 1 }];
        assert_eq!(scale(question).replicas, None);
    }

    #[test]
    fn a_missing_signal_is_not_a_low_one() {
        assert_eq!(
            follow(&[Some(0.0), None, None, Some(0.0), Some(0.0), Some(0.0)]),
            [4, 4, 4, 4, 4, 2]
        );
    }
}
