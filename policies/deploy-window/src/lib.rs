//! Lets an update advance only within given hours, in the mesh's `time-zone`. Rollbacks never wait.
//!
//! Settings: `from` and `to`, as `HH:MM`, which may span midnight; and `days`, such as
//! `[mon, tue]`, on which a window opens.

use std::time::Duration;

use mesh_policy::v2::pace::{Answer, Question};
use serde::Deserialize;

mesh_policy::v2::export!(pace);

const DAY: u64 = 86_400;
/// Check again at least this often, in case the clock or the time zone changes.
const LONGEST_HOLD: u64 = 900;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    from: String,
    to: String,
    days: Option<Vec<Day>>,
}

/// In the order of Unix time, which began on a Thursday.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Day {
    Thu,
    Fri,
    Sat,
    Sun,
    Mon,
    Tue,
    Wed,
}

fn pace(question: Question) -> Answer {
    if question.rolling_back {
        return question.configured_step();
    }
    step(&question).unwrap_or_else(|error| {
        Answer::pause(format!("Invalid settings for deploy-window: {error}"))
    })
}

fn step(question: &Question) -> Result<Answer, String> {
    let settings: Settings = question.context.settings().map_err(|error| error.to_string())?;
    let (from, to) = (seconds(&settings.from)?, seconds(&settings.to)?);
    let length = if to > from { to - from } else { to + DAY - from };
    let now = question.context.local_ms() / 1000;
    let opens_on = |day: &u64| {
        settings.days.as_ref().is_none_or(|days| days.iter().any(|it| *it as u64 == day % 7))
    };
    // From yesterday, whose window may still be open.
    let mut openings =
        ((now / DAY).saturating_sub(1)..).take(9).filter(opens_on).map(|day| day * DAY + from);
    let opening = openings.find(|opening| now < opening + length).ok_or("`days` is empty")?;
    if opening <= now {
        return Ok(question.configured_step());
    }
    let reason = format!("Waiting for the deploy window, {} to {}", settings.from, settings.to);
    Ok(Answer::hold(Duration::from_secs((opening - now).min(LONGEST_HOLD)), reason))
}

fn seconds(time: &str) -> Result<u64, String> {
    let parts = time
        .split_once(':')
        .and_then(|(hour, minute)| hour.parse::<u8>().ok().zip(minute.parse::<u8>().ok()));
    let minutes = parts
        .filter(|(_, minute)| *minute < 60)
        .map(|(hour, minute)| u64::from(hour) * 60 + u64::from(minute));
    minutes
        .map(|it| it * 60)
        .filter(|it| *it <= DAY)
        .ok_or_else(|| format!("`{time}` is not HH:MM"))
}

#[cfg(test)]
mod tests {
    use mesh_policy::v2::{Context, pace::Action};

    use super::*;

    /// At so many minutes, UTC, after the start of Monday 5 January 1970.
    fn at(settings: &str, minutes: u64, utc_offset_seconds: i32) -> Answer {
        let now_ms = (4 * DAY + minutes * 60) * 1000;
        let context =
            Context { settings: settings.into(), now_ms, utc_offset_seconds, ..Context::default() };
        pace(Question { context, parallelism: 1, ..Question::default() })
    }

    #[test]
    fn it_holds_until_the_window_opens_in_the_meshs_time_zone() {
        let settings = r#"{"from": "09:00", "to": "17:00"}"#;
        assert_eq!(at(settings, 8 * 60 + 58, 0).seconds, Some(120.0));
        assert_eq!(at(settings, 8 * 60 + 58, 3600).action, Action::Advance);
        assert_eq!(at(settings, 17 * 60, 0).action, Action::Hold);
    }

    #[test]
    fn a_window_over_midnight_belongs_to_the_day_on_which_it_opens() {
        let settings = r#"{"from": "22:00", "to": "02:00", "days": ["sun"]}"#;
        assert_eq!(at(settings, 60, 0).action, Action::Advance);
        assert_eq!(at(settings, 23 * 60, 0).action, Action::Hold);
    }
}
