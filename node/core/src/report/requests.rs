//! Whether a service's requests are failing.
//!
//! Each node counts its gateway's requests in rounds. One that sees most of a round fail tells the
//! supervisor, which then adds up the recent rounds of all nodes. A healthy service costs no call.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    model::{Scale, Service},
    signals::Activity,
    text,
};

pub const ROUND: Duration = Duration::from_secs(5);
/// How many rounds a node remembers.
pub const ROUNDS: usize = 12;
/// So that one burst, or a visitor who reloads a broken page, raises no alert.
const FAILING_ROUNDS: usize = 3;
const FAILED_REQUESTS: u64 = 5;

/// Whether the gateways' own 503 is what the operator has asked for.
pub fn is_out_of_service(service: &Service) -> bool {
    service.maintenance.is_some() || service.scale == Scale::Replicas(0) || *service.is_suspended
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RequestCounts {
    pub requests: u64,
    pub failed: u64,
    /// Of `requests`, those whose client gave up before there was an answer.
    pub abandoned: u64,
}

impl RequestCounts {
    pub fn of(activity: &Activity) -> Self {
        let (traffic, abandoned) = (&activity.traffic, activity.abandoned);
        Self { requests: traffic.requests, failed: traffic.errors, abandoned }
    }

    fn add(&mut self, other: &Self) {
        self.requests = self.requests.saturating_add(other.requests);
        self.failed = self.failed.saturating_add(other.failed);
        self.abandoned = self.abandoned.saturating_add(other.abandoned);
    }

    /// Clients also abandon long polls, so those count only if nothing at all has succeeded.
    pub fn is_failing(&self) -> bool {
        self.requests > 0
            && self.failed.saturating_mul(2) >= self.requests.saturating_sub(self.abandoned)
    }
}

/// One service's rounds, the latest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RecentRequests(pub [RequestCounts; ROUNDS]);

impl RecentRequests {
    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(own, theirs)| own.add(theirs));
    }

    pub fn latest(mut self, rounds: usize) -> Self {
        self.0.iter_mut().skip(rounds).for_each(|it| *it = RequestCounts::default());
        self
    }

    /// The rounds with requests since the last one that mostly succeeded.
    fn failing_rounds(&self) -> impl Iterator<Item = &RequestCounts> {
        self.0.iter().filter(|it| it.requests > 0).take_while(|it| it.is_failing())
    }

    pub fn is_suspect(&self) -> bool {
        self.failing_rounds().next().is_some()
    }

    /// Describes the failure, if it has lasted.
    pub fn failure(&self) -> Option<String> {
        let mut sum = RequestCounts::default();
        let rounds = self.failing_rounds().inspect(|it| sum.add(it)).count();
        let failed = sum.failed.saturating_add(sum.abandoned);
        (rounds >= FAILING_ROUNDS && failed >= FAILED_REQUESTS).then(|| {
            format!("{failed} of the last {} failed", text::count(sum.requests as usize, "request"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(rounds: &[(u64, u64, u64)]) -> Option<String> {
        let mut recent = RecentRequests::default();
        for (round, &(requests, failed, abandoned)) in recent.0.iter_mut().zip(rounds) {
            *round = RequestCounts { requests, failed, abandoned };
        }
        recent.failure()
    }

    #[test]
    fn an_outage_counts_however_many_requests_succeeded_before_it() {
        let rounds = [(9, 9, 0), (0, 0, 0), (9, 9, 0), (9, 5, 0), (9000, 0, 0)];
        assert_eq!(failure(&rounds).unwrap(), "23 of the last 27 requests failed");
        assert!(failure(&[(2, 0, 2); 3]).is_some(), "no request gets an answer");
    }

    #[test]
    fn a_burst_a_minority_long_polls_and_a_recovery_do_not() {
        assert_eq!(failure(&[(90, 90, 0), (90, 90, 0)]), None);
        assert_eq!(failure(&[(90, 40, 0); 12]), None);
        assert_eq!(failure(&[(90, 0, 89); 12]), None);
        assert_eq!(failure(&[(1, 0, 0), (9, 9, 0), (9, 9, 0), (9, 9, 0)]), None);
    }
}
