//! Counts of requests by outcome.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    counts::{Attempt, Histogram},
    outcome::Outcome,
};
use crate::time::micros;

/// The requests to one route of one revision.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub requests: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
    /// Until the head of the response.
    pub latency: Histogram,
    pub body_bytes: u64,
    /// From the head to the end of the body, in total.
    pub body_micros: u64,
}

impl Tally {
    pub fn record(&mut self, attempt: Attempt) {
        self.requests += u64::from(!attempt.is_counted);
        attempt.outcome.into_iter().for_each(|it| *self.outcomes.entry(it).or_default() += 1);
        attempt.latency.into_iter().for_each(|it| self.latency.record(it));
        self.body_bytes = self.body_bytes.saturating_add(attempt.body_bytes);
        self.body_micros = self.body_micros.saturating_add(micros(attempt.body_time));
    }

    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    /// What has been counted since `earlier`.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let mut rest = self.clone();
        rest.combine(earlier, u64::saturating_sub);
        rest
    }

    fn combine(&mut self, other: &Self, operation: fn(u64, u64) -> u64) {
        self.requests = operation(self.requests, other.requests);
        self.body_bytes = operation(self.body_bytes, other.body_bytes);
        self.body_micros = operation(self.body_micros, other.body_micros);
        self.latency.combine(&other.latency, operation);
        for (outcome, count) in &other.outcomes {
            let own = self.outcomes.entry(*outcome).or_default();
            *own = operation(*own, *count);
        }
        self.outcomes.retain(|_, count| *count > 0);
    }

    pub fn count(&self, is_wanted: fn(Outcome) -> bool) -> u64 {
        self.outcomes.iter().filter(|(it, _)| is_wanted(**it)).map(|(_, count)| count).sum()
    }

    pub fn notable(&self) -> u64 {
        self.count(Outcome::is_notable)
    }
}
