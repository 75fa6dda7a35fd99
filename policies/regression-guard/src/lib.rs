//! Sends a new revision a small share of the requests, and rolls it back if it fails more of them
//! than the stable revision does, or is much slower.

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

/// A task's first requests are often slow, because its caches are cold.
const WARM_UP_REQUESTS: u64 = 50;
/// A smaller difference is noise, however large it is in relative terms.
const NOTICEABLE_MS: f64 = 5.0;
const QUANTILES: [f64; 2] = [0.5, 0.9];
/// Evidence that is too weak for a rollback, but strong enough to keep watching.
const SUSPICIOUS: f64 = 3.0;
/// With fewer requests than this, `max_error_rate` is a better reference than the baseline.
const BASELINE_REQUESTS: u64 = 50;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Settings {
    /// How many requests the new revision must answer before it passes.
    requests: u64,
    /// Its initial share of the requests, which grows after a fifth of `requests`.
    share: f64,
    /// How many times slower it may be.
    slowdown: f64,
    /// The fraction of good releases that may be rolled back by chance.
    false_alarms: f64,
    /// The reference if the stable revision has no requests to compare with.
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
            let reason = format!("Invalid settings for regression-guard: {why}");
            return Answer::new(Action::Abort, reason);
        }
    };
    if question.watch_left_ms.is_some() && question.new.failures > 0 {
        let reason = "The new revision's tasks are crashing or failing their health checks";
        return Answer::new(Action::Rollback, reason);
    }
    let waiting =
        |seen| format!("Waiting for traffic: {seen} of {} requests so far", settings.requests);
    let Some(new) = &question.new.traffic else {
        if question.passed {
            return Answer::new(Action::Pass, "The new revision has already passed");
        }
        let hint = "Only requests through the ingress or a port with `app_protocol: http` count";
        return wait(&question, &settings, 0, format!("{}. {hint}", waiting(0)));
    };
    let baseline = question.baseline.as_ref().filter(|it| it.requests >= BASELINE_REQUESTS);
    let errors = errors(&question, baseline, &settings);
    let slowness = slowness(&question, baseline, &settings);
    let figures = compare(&question, new, baseline);
    // The two tests split the allowed false alarms.
    let threshold = 2.0 / settings.false_alarms;
    let is_warm = new.requests >= WARM_UP_REQUESTS.min(settings.requests);
    let is_inconclusive =
        errors.max(slowness) >= SUSPICIOUS && new.requests < settings.requests.saturating_mul(3);
    if errors >= threshold {
        Answer::new(Action::Rollback, format!("The new revision fails more requests. {figures}"))
    } else if slowness >= threshold && is_warm {
        Answer::new(Action::Rollback, format!("The new revision is slower. {figures}"))
    } else if !question.passed && new.requests < settings.requests {
        wait(&question, &settings, new.requests, format!("{}. {figures}", waiting(new.requests)))
    } else if !question.passed && is_inconclusive {
        let reason = format!("Waiting for more traffic: the new revision may be worse. {figures}");
        wait(&question, &settings, new.requests, reason)
    } else {
        Answer::new(Action::Pass, figures)
    }
}

/// No task, old or new, gets more than twice its even share: load alone could make it slow.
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

/// Evidence that the new revision exceeds `slowdown` times a typical latency more often than the
/// stable revision exceeds that latency itself.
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
    // Take typical latencies from live traffic as well as the baseline. If the stable revision has
    // slowed down, both revisions exceed the baseline's, which then cannot tell them apart.
    let stable = question.stable.traffic.as_ref();
    let sources =
        [stable, baseline.filter(|_| stable.is_none_or(|it| it.requests < BASELINE_REQUESTS))];
    let times =
        sources.into_iter().flatten().flat_map(|it| QUANTILES.map(|part| it.quantile(part)));
    let evidence = Vec::from_iter(times.flatten().map(at));
    evidence.iter().sum::<f64>() / evidence.len().max(1) as f64
}

/// Both revisions' figures, for the user.
fn compare(question: &Question, new: &Traffic, baseline: Option<&Traffic>) -> String {
    let live = |least| question.stable.traffic.as_ref().filter(|it| it.requests >= least);
    let stable = match live(BASELINE_REQUESTS).or(baseline).or(live(1)) {
        Some(stable) => describe(question.stable_revision.unwrap_or(0), stable),
        None => "No stable revision has traffic to compare with".into(),
    };
    format!("{}. {stable}", describe(question.revision, new))
}

/// "Revision 2: 4 of 12 requests failed (33%), median 0.5 ms".
fn describe(revision: u32, traffic: &Traffic) -> String {
    let Traffic { errors, requests, .. } = *traffic;
    let rate = match 100.0 * errors as f64 / requests as f64 {
        _ if requests == 0 => return format!("Revision {revision}: no requests yet"),
        0.0 => String::new(),
        ..1.0 => " (under 1%)".into(),
        percent => format!(" ({percent:.0}%)"),
    };
    let median = traffic.quantile(0.5).map(|ms| format!(", median {ms} ms")).unwrap_or_default();
    format!("Revision {revision}: {errors} of {requests} requests failed{rate}{median}")
}
