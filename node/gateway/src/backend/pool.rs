//! Choosing the task for a connection or a request.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use mesh_core::ids::TaskId;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::task::Backend;

/// How long a client waits for a task, as while a single replica is being replaced.
const HOLD: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// How many are compared. A few are nearly as good as all, and cost the same for any service.
const CANDIDATES: usize = 8;

/// The tasks of one route. It outlasts any table, so that those who wait on it see the next.
pub struct Pool {
    members: watch::Sender<Arc<Members>>,
    turn: AtomicUsize,
}

#[derive(Default)]
pub struct Members {
    pub backends: Vec<Arc<Backend>>,
    pub are_expected: bool,
}

impl Default for Pool {
    fn default() -> Self {
        // At random, or every node would begin with the same task.
        Self { members: watch::Sender::default(), turn: usize::from(rand::random::<u16>()).into() }
    }
}

impl Pool {
    pub fn set(&self, members: Arc<Members>) {
        self.members.send_replace(members);
    }

    pub fn members(&self) -> watch::Ref<'_, Arc<Members>> {
        self.members.borrow()
    }
}

/// One client's way through a pool.
pub struct Search<'a> {
    pool: &'a Pool,
    preferred: Option<TaskId>,
    failed: Vec<Arc<Backend>>,
    deadline: Option<Instant>,
}

impl<'a> Search<'a> {
    pub fn new(pool: &'a Pool, preferred: Option<TaskId>) -> Self {
        Self { pool, preferred, failed: Vec::new(), deadline: None }
    }

    /// Nothing once all have failed and none is on its way, or the client has waited long enough.
    pub async fn next(&mut self) -> Option<Arc<Backend>> {
        while self.deadline.is_none_or(|it| Instant::now() < it) {
            if let Some(backend) = self.pick() {
                return Some(backend);
            }
            let mut changes = self.pool.members.subscribe();
            if !changes.borrow().are_expected {
                break;
            }
            self.deadline.get_or_insert_with(|| Instant::now() + HOLD);
            let _ = Box::pin(timeout(RETRY_PAUSE, changes.changed())).await;
            self.failed.clear();
        }
        None
    }

    pub fn failed(&mut self, backend: Arc<Backend>) {
        self.deadline.get_or_insert_with(|| Instant::now() + HOLD);
        self.failed.push(backend);
    }

    /// The least busy of the next few in turn. One that is down is tried only when no other is left.
    fn pick(&self) -> Option<Arc<Backend>> {
        let members = self.pool.members();
        let start = self.pool.turn.fetch_add(1, Relaxed).checked_rem(members.backends.len())?;
        let (before, after) = members.backends.split_at(start);
        let mut untried = after
            .iter()
            .chain(before)
            .filter(|it| !self.failed.iter().any(|other| Arc::ptr_eq(it, other)));
        let up = untried.clone().filter(|it| !it.is_down());
        let preferred = self.preferred.and_then(|task| up.clone().find(|it| it.task.id == task));
        let least_busy = || up.take(CANDIDATES).min_by_key(|it| it.busy.load(Relaxed));
        preferred.or_else(least_busy).or_else(|| untried.next()).cloned()
    }
}
