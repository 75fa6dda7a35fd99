//! Updates a growing share of the slots, and waits between the steps.
//!
//! Settings: `steps`, the percentages to stop at; `hold`, how long to stay at each; and `pause`,
//! to wait at each for `rollout resume` too.

use std::time::Duration;

use mesh_policy::v2::{
    Context,
    pace::{Answer, Question},
};
use serde::Deserialize;

mesh_policy::v2::export!(pace);
mesh_policy::extras::export_check!(read_settings);

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    steps: Vec<f64>,
    hold: Hold,
    pause: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Hold {
    Seconds(u64),
    Text(String),
}

impl Default for Settings {
    fn default() -> Self {
        Self { steps: vec![10.0, 50.0], hold: Hold::Seconds(0), pause: false }
    }
}

fn pace(question: Question) -> Answer {
    // A rollback returns to a proven revision, so it needs no canary.
    if question.rolling_back {
        return question.configured_step();
    }
    step(&question)
        .unwrap_or_else(|error| Answer::pause(format!("Invalid settings for canary: {error}")))
}

fn read_settings(context: &Context) -> Result<(Settings, Duration), String> {
    let settings: Settings = context.settings().map_err(|error| error.to_string())?;
    if !settings.steps.is_sorted() || settings.steps.iter().any(|it| *it <= 0.0 || *it > 100.0) {
        return Err("`steps` must be percentages in increasing order".into());
    }
    let hold = match &settings.hold {
        Hold::Seconds(seconds) => Duration::from_secs(*seconds),
        Hold::Text(text) => {
            humantime::parse_duration(text).map_err(|error| format!("`hold`: {error}"))?
        }
    };
    Ok((settings, hold))
}

fn step(question: &Question) -> Result<Answer, String> {
    let (settings, hold) = read_settings(&question.context)?;
    let done = question.updated;
    let progress = format!("{done} of {} slots have the new revision", question.total);
    if let Some(idle) =
        question.since_last_step_ms.map(Duration::from_millis).filter(|_| !question.resumed)
    {
        if idle < hold {
            return Ok(Answer::hold(hold - idle, progress));
        }
        if settings.pause {
            return Ok(Answer::pause(format!(
                "{progress}. Run `meshnode rollout resume` to continue"
            )));
        }
    }
    let mut stages = settings
        .steps
        .iter()
        .map(|percent| (percent * f64::from(question.total) / 100.0).ceil() as u32);
    let next = stages.find(|stage| *stage > done).unwrap_or(question.total);
    Ok(Answer::advance(
        next.saturating_sub(done).max(1),
        format!("Advancing to {next} of {} slots", question.total),
    ))
}

#[cfg(test)]
mod tests {
    use mesh_policy::v2::pace::Action;

    use super::*;

    fn question(settings: &str, remaining: u32, since_last_step_ms: Option<u64>) -> Question {
        let context = Context { settings: settings.into(), ..Context::default() };
        let updated = 15 - remaining;
        Question {
            context,
            total: 15,
            updated,
            remaining,
            since_last_step_ms,
            ..Question::default()
        }
    }

    #[test]
    fn it_goes_to_each_percentage_rounded_up_and_then_to_the_end() {
        let slots = |remaining| pace(question(r#"{"steps": [10, 50]}"#, remaining, None)).slots;
        assert_eq!([slots(15), slots(13), slots(7)], [Some(2), Some(6), Some(7)]);
    }

    #[test]
    fn it_holds_and_then_pauses_until_resumed() {
        let settings = r#"{"hold": "1m", "pause": true}"#;
        assert_eq!(pace(question(settings, 13, Some(20_000))).seconds, Some(40.0));
        assert_eq!(pace(question(settings, 13, Some(60_000))).action, Action::Pause);
        assert_eq!(
            pace(Question { resumed: true, ..question(settings, 13, Some(0)) }).slots,
            Some(6)
        );
    }

    #[test]
    fn a_misspelt_setting_pauses_it() {
        assert!(
            pace(question(r#"{"step": [10]}"#, 15, None)).reason.contains("unknown field `step`")
        );
    }
}
