//! Whether the requests to one task are getting anywhere, which its stop waits for.

use std::{
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

/// A request that has moved no byte for this long is taken to be stuck.
const PATIENCE: Duration = Duration::from_secs(30);

/// Of the requests that end by themselves. A WebSocket or a stream of events could go on for ever,
/// and its client expects to reconnect.
#[derive(Default)]
pub struct Progress {
    open: AtomicU32,
    /// Responses that wait for their client to read on, which the watchdog limits.
    awaiting_client: AtomicU32,
    /// A flag and not a time, so that a request reads no clock.
    has_moved: AtomicBool,
    moved_at: Mutex<Option<Instant>>,
}

impl Progress {
    pub fn begin(&self) {
        self.open.fetch_add(1, Relaxed);
        self.note_bytes();
    }

    pub fn end(&self) {
        self.open.fetch_sub(1, Relaxed);
    }

    pub fn note_bytes(&self) {
        self.has_moved.store(true, Relaxed);
    }

    pub fn note_wait_for_client(&self, has_begun: bool) {
        self.awaiting_client.fetch_add(if has_begun { 1 } else { u32::MAX }, Relaxed);
        self.note_bytes();
    }

    /// Call a few times a second.
    pub fn tick(&self) {
        if self.has_moved.swap(false, Relaxed) {
            *self.moved_at.lock() = Some(Instant::now());
        }
    }

    pub fn is_made(&self) -> bool {
        self.tick();
        let is_recent = self.moved_at.lock().is_some_and(|it| it.elapsed() < PATIENCE);
        self.open.load(Relaxed) > 0 && (is_recent || self.awaiting_client.load(Relaxed) > 0)
    }
}
