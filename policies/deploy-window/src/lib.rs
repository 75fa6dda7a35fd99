//! Lets an update advance only within given hours, in the mesh's `time-zone`. Rollbacks never wait.
//!
//! Settings: `from` and `to`, as `HH:MM`, which may span midnight; and `days`, such as
//! `[mon, tue]`, on which a window opens. With none, it is 09:00 to 17:00 on weekdays.

use std::time::Duration;

use mesh_policy::{
    extras::abstain,
    v2::{
        Context,
        pace::{Answer, Question},
    },
};
use serde::Deserialize;

mesh_policy::v2::export!(pace);
mesh_policy::extras::export_check!(Window::read);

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

struct Window {
    settings: Settings,
    /// In seconds, from midnight and from then.
    from: u64,
    length: u64,
}

impl Window {
    fn read(context: &Context) -> Result<Self, String> {
        const OFFICE_HOURS: &str =
            r#"{"from": "09:00", "to": "17:00", "days": ["mon", "tue", "wed", "thu", "fri"]}"#;
        let json =
            if ["", "{}"].contains(&&*context.settings) { OFFICE_HOURS } else { &context.settings };
        let settings: Settings =
            mesh_policy::extras::read_settings(json).map_err(|error| error.to_string())?;
        if settings.days.as_ref().is_some_and(Vec::is_empty) {
            return Err("`days` is empty".into());
        }
        let (from, to) = (seconds(&settings.from)?, seconds(&settings.to)?);
        Ok(Self { settings, from, length: if to > from { to - from } else { to + DAY - from } })
    }
}

fn pace(question: Question) -> Answer {
    if question.rolling_back {
        return let_through(&question, "A rollback needs no deploy window");
    }
    step(&question).unwrap_or_else(|error| {
        Answer::pause(format!("Invalid settings for deploy-window: {error}"))
    })
}

/// Beside other policies, a step of the configured size would overrule their larger ones.
fn let_through(question: &Question, reason: &str) -> Answer {
    match question.context.shared().policies {
        0 => question.configured_step(),
        _ => abstain(Answer::advance(1, reason)),
    }
}

fn step(question: &Question) -> Result<Answer, String> {
    let Window { settings, from, length } = Window::read(&question.context)?;
    let now = question.context.local_ms() / 1000;
    let opens_on = |day: &u64| {
        settings.days.as_ref().is_none_or(|days| days.iter().any(|it| *it as u64 == day % 7))
    };
    // From yesterday, whose window may still be open.
    let mut openings =
        ((now / DAY).saturating_sub(1)..).take(9).filter(opens_on).map(|day| day * DAY + from);
    let opening =
        openings.find(|opening| now < opening + length).ok_or("the window never opens")?;
    if opening <= now {
        return Ok(let_through(question, "The deploy window is open"));
    }
    let minutes = (opening - now).div_ceil(60);
    let reason = format!(
        "Waiting for the deploy window, {} to {}, which opens in {} h {} min",
        settings.from,
        settings.to,
        minutes / 60,
        minutes % 60
    );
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
    use mesh_policy::{extras::has_abstained, v2::pace::Action};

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
    fn it_is_open_in_office_hours_by_default_and_then_leaves_the_step_to_other_policies() {
        assert_eq!(at("{}", (5 * 24 + 10) * 60, 0).action, Action::Hold);
        assert!(at("{}", 10 * 60, 0).action == Action::Advance && !has_abstained());
        let (now_ms, extra) = ((4 * DAY + 36_000) * 1000, r#"{"policies": 2}"#.into());
        pace(Question {
            context: Context { now_ms, extra, ..Context::default() },
            ..Question::default()
        });
        assert!(has_abstained());
    }

    #[test]
    fn a_window_over_midnight_belongs_to_the_day_on_which_it_opens() {
        let settings = r#"{"from": "22:00", "to": "02:00", "days": ["sun"]}"#;
        assert_eq!(at(settings, 60, 0).action, Action::Advance);
        assert_eq!(at(settings, 23 * 60, 0).action, Action::Hold);
    }
}
