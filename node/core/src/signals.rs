//! Counts of requests and their latencies, in forms that can be added up across nodes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Ten buckets to a decade, each a quarter wider than the last. The usual bounds 1, 2.5 and 5 are among them.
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

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Histogram {
    /// By bucket, up to the last that has any.
    pub counts: Vec<u64>,
    pub total_micros: u64,
}

impl Histogram {
    pub fn record(&mut self, latency: Duration) {
        let micros = u64::try_from(latency.as_micros()).unwrap_or(u64::MAX);
        let bucket = BOUNDS.partition_point(|bound| *bound < micros);
        self.counts.resize(self.counts.len().max(bucket + 1), 0);
        self.counts[bucket] += 1;
        self.total_micros = self.total_micros.saturating_add(micros);
    }

    /// How many took no longer than `micros`, which is one of [`BOUNDS`].
    pub fn count_within(&self, micros: u64) -> u64 {
        self.counts.iter().zip(BOUNDS).filter(|(_, bound)| *bound <= micros).map(|it| it.0).sum()
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }
}

/// What one gateway has answered for one service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Responses {
    /// From 1xx to 5xx.
    pub by_class: [u64; 5],
    /// Until the head of the response.
    pub latency: Histogram,
}

impl Responses {
    pub fn record(&mut self, status: u16, latency: Duration) {
        self.by_class[usize::from(status / 100).clamp(1, 5) - 1] += 1;
        self.latency.record(latency);
    }
}
