//! The new revision's share of the requests while it waits, and how long that will take.

use mesh_policy::v2::{Evidence, judge::Question};

use crate::{routes::telling_requests, settings::Settings};

/// After a fifth of `requests`.
const LATER_SHARE: f64 = 0.25;
/// Traffic is thin if `requests` would take longer than this at that share.
const THIN_SECONDS: f64 = 60.0;
/// On thin traffic: after so many seconds and answered requests, this share.
const THIN_STEPS: [(f64, u64, f64); 2] = [(15.0, 1, 0.25), (30.0, 3, 0.5)];
/// A rate is not estimated from less.
const LEAST_SECONDS: f64 = 3.0;

pub struct Pace<'a> {
    question: &'a Question,
    settings: &'a Settings,
    seconds: f64,
    answered: u64,
    /// Of both revisions' requests, once that can be told.
    per_second: Option<f64>,
}

impl<'a> Pace<'a> {
    pub fn new(question: &'a Question, evidence: &Evidence, settings: &'a Settings) -> Self {
        let answered =
            question.new.traffic.as_ref().map_or(0, |it| telling_requests(it, &evidence.routes));
        let periods = question.periods.iter();
        let requests: u64 = periods.clone().map(|it| it.new.requests + it.stable.requests).sum();
        let span: f64 = periods.map(|it| it.seconds).sum();
        let per_second = (span >= LEAST_SECONDS).then(|| requests as f64 / span);
        Self { question, settings, seconds: evidence.seconds, answered, per_second }
    }

    pub fn is_thin(&self) -> bool {
        let needed = self.settings.requests as f64 / LATER_SHARE;
        self.per_second.is_some_and(|it| it * THIN_SECONDS < needed)
    }

    /// The share with which every task would get as much.
    fn even(&self) -> f64 {
        let (new, stable) = (self.question.new.healthy, self.question.stable.healthy);
        f64::from(new) / f64::from(new + stable).max(1.0)
    }

    /// No task, old or new, gets more than twice its even share: load alone could make it slow.
    fn limit(&self, wanted: f64) -> Option<f64> {
        (self.even() <= 0.5).then(|| wanted.min(2.0 * self.even()))
    }

    /// `None` for an even share.
    pub fn share(&self) -> Option<f64> {
        let Settings { share, requests, .. } = *self.settings;
        let later = (self.answered >= requests / 5).then_some(LATER_SHARE);
        let is_due = |(seconds, answered, _): &(f64, u64, f64)| {
            self.is_thin() && self.seconds >= *seconds && self.answered >= *answered
        };
        let raised = THIN_STEPS.into_iter().filter(is_due).map(|(_, _, share)| share);
        // It never falls back, or it would change with every burst of traffic.
        let held = self
            .question
            .share
            .filter(|it| self.answered > 0 && THIN_STEPS.iter().any(|step| step.2 == *it));
        self.limit(later.into_iter().chain(raised).chain(held).fold(share, f64::max))
    }

    pub fn seconds_left(&self) -> Option<f64> {
        let highest = if self.is_thin() { THIN_STEPS[1].2 } else { LATER_SHARE };
        let share = self.limit(highest.max(self.settings.share)).unwrap_or(self.even());
        let missing = self.settings.requests.saturating_sub(self.answered) as f64;
        Some(missing / (self.per_second? * share)).filter(|it| it.is_finite())
    }
}
