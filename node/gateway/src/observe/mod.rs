//! What a gateway learns from a service's requests: their counts, and a sample to replay.

mod measurement;
mod replay;
mod sample;

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

pub use measurement::{MeasuredBody, Measurement};
use mesh_core::signals::{Counts, Meter, RouteMeter};
use parking_lot::Mutex;
pub use replay::{Entrance, answer_query};
pub use sample::{Sample, SampledRequest};

/// Of one service.
#[derive(Default)]
pub struct Observer {
    /// Under one lock, so that both are read at the same instant.
    meters: Mutex<(Meter, RouteMeter)>,
    pub sample: Mutex<Sample>,
    /// How many replays have not ended.
    replaying: AtomicU32,
    /// Responses that failed although their status was not a 5xx.
    late_failures: AtomicU64,
}

impl Observer {
    pub fn take_late_failures(&self) -> u64 {
        self.late_failures.swap(0, Relaxed)
    }

    pub fn counts(&self) -> Counts {
        self.meters.lock().0.counts()
    }
}
