//! Counting one request against the task that it was sent to.

use std::{
    pin::Pin,
    time::{Duration, Instant},
};

use mesh_core::{
    routes::BackendTask,
    signals::{Attempt, Meter},
};
use mesh_os::clock;
use parking_lot::Mutex;
use tokio::time::timeout;

/// A request with no answer by then is counted as slow, as its task may never give one.
const OVERDUE: Duration = Duration::from_secs(5);

/// Records when dropped, so a request that the client abandons counts too.
pub struct Measurement<'a> {
    meter: Option<&'a Mutex<Meter>>,
    task: BackendTask,
    began: Option<Instant>,
    has_failed: bool,
    is_counted: bool,
}

impl<'a> Measurement<'a> {
    pub fn begin(meter: &'a Mutex<Meter>, task: BackendTask) -> Self {
        Self {
            meter: Some(meter),
            task,
            began: Some(Instant::now()),
            has_failed: false,
            is_counted: false,
        }
    }

    pub async fn wait_for<T>(&mut self, mut answer: Pin<&mut impl Future<Output = T>>) -> T {
        if let Ok(answer) = timeout(OVERDUE, &mut answer).await {
            return answer;
        }
        self.record();
        self.is_counted = true;
        answer.await
    }

    pub fn end(mut self, has_failed: bool) {
        self.has_failed = has_failed;
    }

    /// Ends a request that was never sent, which counts only if that is the task's fault.
    pub fn end_unsent(mut self, is_refused: bool) {
        (self.meter, self.began, self.has_failed) = (self.meter.filter(|_| is_refused), None, true);
    }

    fn record(&self) {
        if let Some(meter) = self.meter {
            let Self { has_failed, is_counted, .. } = *self;
            let attempt =
                Attempt { has_failed, latency: self.began.map(|it| it.elapsed()), is_counted };
            meter.lock().record(self.task.id, self.task.revision, attempt, clock::monotonic());
        }
    }
}

impl Drop for Measurement<'_> {
    fn drop(&mut self) {
        self.record();
    }
}
