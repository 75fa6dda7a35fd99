//! When to probe one run of a task, and what the results add up to.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{model::Healthcheck, time::Timestamp};

const SHORTEST_GAP: Duration = Duration::from_millis(20);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Health {
    pub started_at: Timestamp,
    pub healthy_since: Option<Timestamp>,
    /// `None` while a probe is running, or if there is no health check.
    pub next_probe: Option<Timestamp>,
    failures: u32,
    last_failure: Timestamp,
}

impl Health {
    pub fn new(check: Option<&Healthcheck>, now: Timestamp) -> Self {
        Self {
            started_at: now,
            healthy_since: check.is_none().then_some(now),
            next_probe: check.map(|_| now),
            failures: 0,
            last_failure: now,
        }
    }

    /// For a copy that is not serving. Its database may be down, so it is not probed.
    pub fn paused(now: Timestamp) -> Self {
        Self { healthy_since: None, ..Self::new(None, now) }
    }

    /// Records a probe's result, and returns whether the task is now unhealthy.
    ///
    /// Until it is first healthy, a task is probed early and often, so that a rollout can proceed
    /// sooner. The extra probes are harmless: at most one failure counts per `interval`.
    pub fn record(&mut self, check: &Healthcheck, passed: bool, now: Timestamp) -> bool {
        if passed {
            self.healthy_since.get_or_insert(now);
            self.failures = 0;
        }
        let counts_from =
            (self.last_failure + check.interval).max(self.started_at + check.start_period);
        if !passed && (self.healthy_since.is_some() || now >= counts_from) {
            self.failures += 1;
            self.last_failure = now;
        }
        let gap = match self.healthy_since {
            Some(_) => check.interval,
            None => {
                let longest = if now < self.started_at + check.start_period {
                    check.start_interval
                } else {
                    check.interval
                };
                (now.since(self.started_at) / 10).max(SHORTEST_GAP).min(longest)
            }
        };
        self.next_probe = Some(now + gap);
        self.failures >= check.retries.max(1)
    }
}
