//! Counts of requests, which can be added up over gateways and over time, and a gateway's meter.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::outcome::Outcome;
use crate::{
    codec::Since,
    ids::{RevisionNo, TaskId},
    policy::{Bucket, TrafficFacts},
    time::{Timestamp, micros},
};

/// Ten buckets to a decade, each a quarter wider than the last. The usual bounds 1, 2.5 and 5 are
/// among them.
const STEPS: [u64; 10] = [100, 125, 160, 200, 250, 320, 400, 500, 630, 800];
/// From 0.1 ms to 80 s, and one for all that is slower.
pub const BUCKETS: usize = 61;

/// The upper bound of each bucket but the last, in microseconds.
pub const BOUNDS: [u64; BUCKETS - 1] = {
    let (mut bounds, mut index) = ([0; BUCKETS - 1], 0);
    while index < bounds.len() {
        bounds[index] = STEPS[index % 10] * 10u64.pow(index as u32 / 10);
        index += 1;
    }
    bounds
};

/// A task's counts are dropped after this long without a request.
const IDLE: Duration = Duration::from_secs(60);
const REVISIONS: usize = 8;
/// A revision's recent requests are two batches of at least this many, and this long. With more, an
/// outage that has just begun would be lost among them.
const BATCH: (u64, Duration) = (250, Duration::from_secs(1));

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    /// By bucket, up to the last that has any.
    pub counts: Vec<u64>,
    pub total_micros: u64,
}

impl Histogram {
    pub fn record(&mut self, latency: Duration) {
        let micros = micros(latency);
        let bucket = BOUNDS.partition_point(|bound| *bound < micros);
        self.counts.resize(self.counts.len().max(bucket + 1), 0);
        self.counts[bucket] += 1;
        self.total_micros = self.total_micros.saturating_add(micros);
    }

    /// How many took no longer than `micros`, which is one of [`BOUNDS`].
    pub fn count_within(&self, micros: u64) -> u64 {
        self.counts.iter().zip(BOUNDS).filter(|(_, bound)| *bound <= micros).map(|it| it.0).sum()
    }

    /// The upper bound of the bucket that it falls in.
    pub fn quantile_ms(&self, quantile: f64) -> Option<f64> {
        let wanted = (self.count() as f64 * quantile).ceil() as u64;
        let bound = BOUNDS.into_iter().find(|it| self.count_within(*it) >= wanted);
        let bound = bound.unwrap_or(BOUNDS[BUCKETS - 2]);
        (wanted > 0).then_some(bound as f64 / 1000.0)
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    pub(super) fn combine(&mut self, other: &Self, operation: fn(u64, u64) -> u64) {
        self.counts.resize(self.counts.len().max(other.counts.len()).min(BUCKETS), 0);
        let pairs = self.counts.iter_mut().zip(&other.counts);
        pairs.for_each(|(own, theirs)| *own = operation(*own, *theirs));
        self.total_micros = operation(self.total_micros, other.total_micros);
    }
}

/// What one gateway has answered for one service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Responses {
    /// From 1xx to 5xx.
    pub by_class: [u64; 5],
    /// Until the head of the response.
    pub latency: Histogram,
    /// The requests whose client gave up before there was a response.
    pub abandoned: Since<3, u64>,
}

/// What one gateway has done for one service since it was last asked.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// Unlike a task's, this includes the errors of the gateway itself, as when no task is healthy.
    pub traffic: Traffic,
    /// Of its requests, those whose client gave up before there was a response.
    pub abandoned: u64,
}

/// The HTTP requests that gateways have open to one task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OpenRequests {
    pub count: u32,
    /// One that will end by itself, unlike a WebSocket or an event stream, is moving bytes.
    pub is_progressing: bool,
}

impl std::iter::Sum for OpenRequests {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            count: sum.count.saturating_add(part.count),
            is_progressing: sum.is_progressing || part.is_progressing,
        })
    }
}

impl Responses {
    /// `late_failures` are responses that began well, and then broke off or had a gRPC error.
    pub fn since(&self, earlier: &Self, late_failures: u64) -> Activity {
        let mut latency = self.latency.clone();
        latency.combine(&earlier.latency, u64::saturating_sub);
        let abandoned = self.abandoned.saturating_sub(*earlier.abandoned);
        let errors = self.by_class[4].saturating_sub(earlier.by_class[4]) + late_failures;
        let requests = latency.count() + abandoned;
        Activity { traffic: Traffic { requests, errors, latency }, abandoned }
    }

    pub fn record(&mut self, status: u16, latency: Duration) {
        self.by_class[usize::from(status / 100).clamp(1, 5) - 1] += 1;
        self.latency.record(latency);
    }
}

/// The requests that were sent to some tasks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub requests: u64,
    pub errors: u64,
    pub latency: Histogram,
}

/// One request to one task.
#[derive(Clone, Copy, Default)]
pub struct Attempt {
    /// None while it has no answer.
    pub outcome: Option<Outcome>,
    /// Until the head of the response. None if the task took no connection.
    pub latency: Option<Duration>,
    pub body_bytes: u64,
    pub body_time: Duration,
    /// It was recorded before, when it had gone on for long.
    pub is_counted: bool,
}

impl Traffic {
    pub fn record(&mut self, attempt: Attempt) {
        self.requests += u64::from(!attempt.is_counted);
        self.errors += u64::from(attempt.outcome.is_some_and(Outcome::is_failure));
        attempt.latency.into_iter().for_each(|it| self.latency.record(it));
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
        self.errors = operation(self.errors, other.errors);
        self.latency.combine(&other.latency, operation);
    }

    pub fn sum<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        parts.into_iter().for_each(|part| sum.add(part));
        sum
    }

    pub fn facts(&self) -> TrafficFacts {
        const SLOWEST_MICROS: u64 = 100_000_000;
        let buckets = self.latency.counts.iter().zip(BOUNDS.into_iter().chain([SLOWEST_MICROS]));
        let latency = buckets
            .filter(|(count, _)| **count > 0)
            .map(|(&count, micros)| Bucket { up_to_ms: micros as f64 / 1000.0, count });
        TrafficFacts { requests: self.requests, errors: self.errors, latency: latency.collect() }
    }
}

#[derive(Default)]
pub struct Meter {
    /// Each with the time of its last request.
    tasks: BTreeMap<TaskId, (TaskCounts, Timestamp)>,
    revisions: BTreeMap<RevisionNo, Recent>,
    swept_at: Timestamp,
}

#[derive(Default)]
struct Recent {
    previous: Traffic,
    current: Traffic,
    current_since: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub tasks: BTreeMap<TaskId, TaskCounts>,
    /// Each revision's last few hundred requests, however long ago those were.
    pub recent: BTreeMap<RevisionNo, Traffic>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskCounts {
    pub revision: RevisionNo,
    /// By the gateway's clock. It tells counts that began anew from those that went on.
    pub since: Timestamp,
    pub traffic: Traffic,
}

impl TaskCounts {
    /// All of its requests, if it has begun anew since `earlier`.
    pub(super) fn added_since(&self, earlier: Option<&Self>) -> Traffic {
        let earlier = earlier.filter(|it| it.since == self.since);
        earlier.map_or_else(|| self.traffic.clone(), |it| self.traffic.since(&it.traffic))
    }
}

impl Meter {
    pub fn record(&mut self, task: TaskId, revision: RevisionNo, attempt: Attempt, now: Timestamp) {
        if now.since(self.swept_at) > IDLE {
            self.sweep(now);
        }
        let first = || (TaskCounts { revision, since: now, traffic: Traffic::default() }, now);
        let (counts, last) = self.tasks.entry(task).or_insert_with(first);
        counts.traffic.record(attempt);
        // A task keeps running into a revision that changes only its rules.
        (counts.revision, *last) = (revision, now);
        let recent = self.revisions.entry(revision).or_default();
        if recent.current.requests == 0
            || recent.current.requests >= BATCH.0 && now.since(recent.current_since) >= BATCH.1
        {
            (recent.previous, recent.current_since) = (std::mem::take(&mut recent.current), now);
        }
        recent.current.record(attempt);
    }

    fn sweep(&mut self, now: Timestamp) {
        self.swept_at = now;
        self.tasks.retain(|_, (_, last)| now.since(*last) < IDLE);
        let mut by_age: Vec<_> =
            self.revisions.iter().map(|(number, it)| (it.current_since, *number)).collect();
        by_age.sort_unstable();
        let oldest = by_age.iter().rev().skip(REVISIONS);
        oldest.for_each(|(_, number)| _ = self.revisions.remove(number));
    }

    pub fn counts(&self) -> Counts {
        let sum = |it: &Recent| Traffic::sum([&it.previous, &it.current]);
        Counts {
            tasks: self.tasks.iter().map(|(task, (counts, _))| (*task, counts.clone())).collect(),
            recent: self.revisions.iter().map(|(number, it)| (*number, sum(it))).collect(),
        }
    }
}
