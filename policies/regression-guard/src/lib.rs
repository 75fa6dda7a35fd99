//! Gives a new revision a small share of the requests, and rolls it back if it fails more of them than
//! the stable one does, or is much slower.

mod evidence;
#[cfg(test)]
mod tests;

use evidence::{Count, of_being_worse};
use mesh_policy::v2::{
    Traffic,
    judge::{Action, Answer, Question},
};
use serde::Deserialize;

mesh_policy::v2::export!(judge);

/// A task's first requests are often slow for no fault of its own.
const WARM_UP_REQUESTS: u64 = 50;
/// Less than this is noise, whatever part of the whole it is.
const NOTICEABLE_MS: f64 = 5.0;
const QUANTILES: [f64; 2] = [0.5, 0.9];
/// Evidence that does not convict, and yet is a reason to look for longer.
const SUSPICION: f64 = 3.0;
/// A smaller baseline says less than the setting `max_error_rate` does.
const BASELINE_REQUESTS: u64 = 50;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    /// How many the new revision must answer before it passes.
    requests: u64,
    /// Its part of the requests at first. It grows once a fifth of `requests` have gone well.
    share: f64,
    /// How many times slower it may be.
    slowdown: f64,
    /// The part of good releases that may be rolled back by bad luck.
    false_alarms: f64,
    /// What it is held to if the stable revision has had no requests to compare with.
    max_error_rate: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Self { requests: 500, share: 0.1, slowdown: 2.0, false_alarms: 0.005, max_error_rate: 0.05 }
    }
}

impl Settings {
    fn check(self) -> Result<Self, String> {
        let parts = [
            ("share", self.share),
            ("false_alarms", self.false_alarms),
            ("max_error_rate", self.max_error_rate),
        ];
        match parts.into_iter().find(|(_, value)| *value <= 0.0 || *value >= 1.0) {
            Some((name, _)) => Err(format!("`{name}` must be between 0 and 1")),
            None if self.requests == 0 || self.slowdown < 1.0 => {
                Err("`requests` and `slowdown` must be 1 or more".into())
            }
            None => Ok(self),
        }
    }
}

fn judge(question: Question) -> Answer {
    let settings = question.context.settings().map_err(|error| error.to_string());
    let settings = match settings.and_then(Settings::check) {
        Ok(settings) => settings,
        Err(why) => {
            return Answer::new(
                Action::Abort,
                format!("the settings of regression-guard are wrong: {why}"),
            );
        }
    };
    if question.watch_left_ms.is_some() && question.new.failures > 0 {
        return Answer::new(
            Action::Rollback,
            "its tasks have begun to crash, or to fail their health checks",
        );
    }
    let Some(new) = &question.new.traffic else {
        let why = format!(
            "it lacks {} requests, and no gateway has counted any; only those through the ingress or a port \
             with `app_protocol: http` count",
            settings.requests
        );
        return if question.passed {
            Answer::new(Action::Pass, "it has passed")
        } else {
            wait(&question, &settings, 0, why)
        };
    };
    let baseline = question.baseline.as_ref().filter(|it| it.requests >= BASELINE_REQUESTS);
    let stable =
        question.stable.traffic.as_ref().filter(|it| it.requests >= BASELINE_REQUESTS).or(baseline);
    let (errors, slowness) =
        (errors(&question, baseline, &settings), slowness(&question, baseline, &settings));
    let evidence = format!(
        "revision {} {}; {}",
        question.revision,
        describe(new),
        match stable.or(question.stable.traffic.as_ref().filter(|it| it.requests > 0)) {
            Some(stable) =>
                format!("revision {} {}", question.stable_revision.unwrap_or(0), describe(stable)),
            None => "there is none to compare it with".into(),
        }
    );
    // Each of the two tests may use half of the false alarms.
    let conviction = 2.0 / settings.false_alarms;
    let lacking = settings.requests.saturating_sub(new.requests);
    match () {
        () if errors >= conviction => {
            Answer::new(Action::Rollback, format!("it fails more requests: {evidence}"))
        }
        () if slowness >= conviction && new.requests >= WARM_UP_REQUESTS.min(settings.requests) => {
            Answer::new(Action::Rollback, format!("it is slower: {evidence}"))
        }
        () if question.passed => Answer::new(Action::Pass, evidence),
        () if lacking > 0 => wait(
            &question,
            &settings,
            new.requests,
            format!("it lacks {lacking} requests: {evidence}"),
        ),
        () if errors.max(slowness) >= SUSPICION
            && new.requests < settings.requests.saturating_mul(3) =>
        {
            wait(&question, &settings, new.requests, format!("it may be worse: {evidence}"))
        }
        () => Answer::new(Action::Pass, evidence),
    }
}

/// No new task gets over twice its even part, or it could be slow from load alone. Nor does an old one.
fn wait(question: &Question, settings: &Settings, requests: u64, reason: String) -> Answer {
    let (new, stable) = (f64::from(question.new.healthy), f64::from(question.stable.healthy));
    let even = new / (new + stable).max(1.0);
    if even > 0.5 {
        return Answer::new(Action::Wait, reason);
    }
    let wanted =
        if requests < settings.requests / 5 { settings.share } else { settings.share.max(0.25) };
    Answer::wait(wanted.min(2.0 * even), reason)
}

fn errors(question: &Question, baseline: Option<&Traffic>, settings: &Settings) -> f64 {
    let count = |it: &Traffic| Count { bad: it.errors as f64, all: it.requests as f64 };
    let periods: Vec<_> =
        question.periods.iter().map(|it| (count(&it.new), count(&it.stable))).collect();
    of_being_worse(
        &periods,
        baseline.map_or(Count { bad: 1000.0 * settings.max_error_rate, all: 1000.0 }, count),
    )
}

/// Whether more of the new revision's requests take `slowdown` times some time than the stable one's
/// take that time.
fn slowness(question: &Question, baseline: Option<&Traffic>, settings: &Settings) -> f64 {
    let count = |it: &Traffic, ms| Count {
        bad: it.slower_than(ms) as f64,
        all: it.slower_than(0.0) as f64,
    };
    let at = |usual: f64| {
        let slow = (usual * settings.slowdown).max(usual + NOTICEABLE_MS);
        let periods =
            question.periods.iter().map(|it| (count(&it.new, slow), count(&it.stable, usual)));
        of_being_worse(
            &periods.collect::<Vec<_>>(),
            baseline.map(|it| count(it, usual)).unwrap_or_default(),
        )
    };
    // The times come from both of what it is compared with. If the stable revision is slower now than
    // before, all its requests take the baseline's times, which then tell the two apart no more.
    let stable = question.stable.traffic.as_ref();
    let sources =
        [stable, baseline.filter(|_| stable.is_none_or(|it| it.requests < BASELINE_REQUESTS))];
    let times =
        sources.into_iter().flatten().flat_map(|it| QUANTILES.map(|part| it.quantile(part)));
    let evidence = Vec::from_iter(times.flatten().map(at));
    evidence.iter().sum::<f64>() / evidence.len().max(1) as f64
}

fn describe(traffic: &Traffic) -> String {
    let median = traffic
        .quantile(0.5)
        .map(|ms| format!(", and took up to {ms} ms for half"))
        .unwrap_or_default();
    format!("failed {} of {}{median}", traffic.errors, traffic.requests)
}
