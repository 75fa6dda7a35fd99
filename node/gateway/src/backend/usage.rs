//! Whether a service is in use, which decides when it sleeps and when it wakes up.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use mesh_core::ids::ServiceId;
use parking_lot::Mutex;
use tokio::sync::watch;

/// The sleeping services that clients have been waiting for, until the daemon takes them.
pub type Demand = watch::Sender<BTreeSet<ServiceId>>;

pub struct Usage {
    service: ServiceId,
    demand: Demand,
    /// Requests and relayed connections.
    open: AtomicU32,
    /// A flag and not a time, so that a request reads no clock.
    was_used: AtomicBool,
    used_at: Mutex<Instant>,
}

/// One request or connection, from before it has a task until it ends.
pub struct InUse(Arc<Usage>);

impl Usage {
    pub fn new(service: ServiceId, demand: Demand) -> Self {
        // A new gateway cannot know what its predecessor served a moment ago.
        let used_at = Mutex::new(Instant::now());
        Self { service, demand, open: 0.into(), was_used: false.into(), used_at }
    }

    pub fn begin(self: &Arc<Self>) -> InUse {
        self.open.fetch_add(1, Relaxed);
        InUse(self.clone())
    }

    pub fn ask_to_wake(&self) {
        self.demand.send_if_modified(|all| all.insert(self.service));
    }

    /// Call a few times a second, as that is how exact it is.
    pub fn idle_for(&self) -> Duration {
        let mut used_at = self.used_at.lock();
        if self.was_used.swap(false, Relaxed) || self.open.load(Relaxed) > 0 {
            *used_at = Instant::now();
        }
        used_at.elapsed()
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.was_used.store(true, Relaxed);
        self.0.open.fetch_sub(1, Relaxed);
    }
}
