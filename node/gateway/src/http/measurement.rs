//! Counting one request against the task that it was sent to.

use std::time::Instant;

use mesh_core::{
    routes::BackendTask,
    signals::{Attempt, Meter},
};
use mesh_os::clock;
use parking_lot::Mutex;

/// It counts when it is dropped, so a task that hangs until its client gives up is seen to be slow.
pub struct Measurement<'a> {
    meter: Option<&'a Mutex<Meter>>,
    task: BackendTask,
    began: Option<Instant>,
    has_failed: bool,
}

impl<'a> Measurement<'a> {
    pub fn begin(meter: &'a Mutex<Meter>, task: BackendTask) -> Self {
        Self { meter: Some(meter), task, began: Some(Instant::now()), has_failed: false }
    }

    pub fn end(mut self, has_failed: bool) {
        self.has_failed = has_failed;
    }

    /// It was never sent, which counts only if that is the task's fault.
    pub fn end_unsent(mut self, is_refused: bool) {
        (self.meter, self.began, self.has_failed) = (self.meter.filter(|_| is_refused), None, true);
    }
}

impl Drop for Measurement<'_> {
    fn drop(&mut self) {
        if let Some(meter) = self.meter {
            let attempt =
                Attempt { has_failed: self.has_failed, latency: self.began.map(|it| it.elapsed()) };
            meter.lock().record(self.task.id, self.task.revision, attempt, clock::monotonic());
        }
    }
}
