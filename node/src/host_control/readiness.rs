//! Whether a load balancer should send this node traffic.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use mesh_core::model::Node;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

/// A load balancer that has not asked for this long is taken to be gone.
const LONGEST_CHECK_INTERVAL: Duration = Duration::from_secs(60);
/// Time for a few failed checks, at the usual interval of 2 or 3 s.
const NOTICE: Duration = Duration::from_secs(10);

pub struct Readiness {
    is_shutting_down: AtomicBool,
    checked_at: Mutex<Instant>,
}

impl Default for Readiness {
    /// A new daemon cannot know yet that no load balancer checks it.
    fn default() -> Self {
        Self { is_shutting_down: false.into(), checked_at: Instant::now().into() }
    }
}

impl Readiness {
    /// The error completes "this node is …". A node without a quorum is ready: its gateway still
    /// works, and a load balancer that dropped every node would cause an outage.
    pub fn check(&self, node: Option<&Node>, is_serving: bool) -> Result<(), &'static str> {
        *self.checked_at.lock() = Instant::now();
        match node {
            _ if self.is_shutting_down.load(Relaxed) => Err("shutting down"),
            None => Err("not a member of a mesh yet"),
            Some(node) if node.shutdown.is_some() => Err("rebooting"),
            Some(node) if node.draining => Err("draining"),
            Some(_) if !is_serving => Err("not listening on its published ports"),
            Some(_) => Ok(()),
        }
    }

    /// Fails every check from now on, and waits for a load balancer to notice, if there is one.
    pub async fn withdraw(&self) {
        self.is_shutting_down.store(true, Relaxed);
        let checked_at = *self.checked_at.lock();
        if checked_at.elapsed() < LONGEST_CHECK_INTERVAL {
            sleep(NOTICE).await;
        }
    }
}
