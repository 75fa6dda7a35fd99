//! Choosing the task for a connection or a request.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use mesh_core::{ids::TaskId, model::Sleep, routes::Backends};
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{
    task::Backend,
    usage::{InUse, Usage},
};

/// How long a client waits for a task, such as while a single replica is being replaced.
const HOLD: Duration = Duration::from_secs(15);
/// The same for a service that was asleep, whose providers may have to start first.
const HOLD_WHILE_WAKING: Duration = Duration::from_secs(120);
/// Between attempts: a twentieth of the wait so far, as a task that has just been started is likely
/// to listen in a moment.
const RETRY_PAUSE: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(50));
/// How many tasks to compare. A few are nearly as good as all, and take constant time.
const CANDIDATES: usize = 8;
/// Over this long, a new task goes from this part of its turns to all, while its caches fill.
const SLOW_START: (Duration, f64) = (Duration::from_secs(10), 0.25);

/// The tasks of one route. It survives table changes, so waiting clients see the new tasks.
pub struct Pool {
    members: watch::Sender<Arc<Members>>,
    turn: AtomicUsize,
}

#[derive(Default)]
pub struct Members {
    pub backends: Vec<Arc<Backend>>,
    /// These get only replayed requests.
    pub withheld: Vec<Arc<Backend>>,
    pub are_expected: bool,
    sleep: Sleep,
    /// Of their service. A port keeps its pool when it passes to another service.
    usage: Option<Arc<Usage>>,
    /// The `backends` are of more than one revision.
    pub is_mixed: bool,
    /// When the newest task's slow start ends, if it balances by request.
    warm_at: Option<std::time::Instant>,
    /// How many of the first `backends` have a limited share of the traffic, and that share.
    share: Option<(usize, f64)>,
}

impl Members {
    pub fn new(
        mut backends: Vec<Arc<Backend>>,
        withheld: Vec<Arc<Backend>>,
        wanted: &Backends,
        usage: Arc<Usage>,
    ) -> Self {
        let share = wanted.share.map(|(revision, share)| {
            backends.sort_by_key(|it| it.task.revision != revision);
            (backends.partition_point(|it| it.task.revision == revision), share)
        });
        let is_mixed = backends.iter().any(|it| it.task.revision != backends[0].task.revision);
        let newest = backends.iter().map(|it| it.known_since).max().filter(|_| wanted.is_http);
        let warm_at = newest.map(|it| it + SLOW_START.0);
        let (are_expected, sleep) = (wanted.are_expected, *wanted.sleep);
        Self {
            backends,
            withheld,
            are_expected,
            sleep,
            usage: Some(usage),
            is_mixed,
            warm_at,
            share,
        }
    }

    /// A task that has been known for less than the result sits out this turn, unless the others
    /// are busier. So a slow start overloads none of them.
    fn least_age_at(&self, turn: usize) -> Option<(std::time::Instant, Duration)> {
        let (length, first_part) = SLOW_START;
        let now = Some(std::time::Instant::now()).filter(|it| Some(*it) < self.warm_at)?;
        let point = spread(turn, 0x6a09_e667_f3bc_c909);
        Some((now, length.mul_f64((point - first_part).max(0.0) / (1.0 - first_part))))
    }

    /// The group that gets this turn.
    fn at_turn(&self, turn: usize) -> Option<&[Arc<Backend>]> {
        let (count, share) = self.share?;
        let point = spread(turn, 0x9e37_79b9_7f4a_7c15);
        let (held, others) = self.backends.split_at(count);
        Some(if point < share { held } else { others })
    }
}

impl Default for Pool {
    fn default() -> Self {
        // Random, or every node would begin with the same task.
        Self { members: watch::Sender::default(), turn: usize::from(rand::random::<u16>()).into() }
    }
}

impl Pool {
    /// Keeps the service awake until the result is dropped.
    pub fn begin_use(&self) -> Option<InUse> {
        self.members().usage.as_ref().map(Usage::begin)
    }

    pub fn set(&self, members: Arc<Members>) {
        self.members.send_replace(members);
    }

    pub fn members(&self) -> watch::Ref<'_, Arc<Members>> {
        self.members.borrow()
    }
}

/// One client's search for a working task.
pub struct Search<'a> {
    pool: &'a Pool,
    preferred: Option<TaskId>,
    failed: Vec<Arc<Backend>>,
    /// When it began to wait, and how long it may.
    wait: Option<(Instant, Duration)>,
}

impl<'a> Search<'a> {
    pub fn new(pool: &'a Pool, preferred: Option<TaskId>) -> Self {
        Self { pool, preferred, failed: Vec::new(), wait: None }
    }

    /// `None` once all tasks have failed and none is on its way, or the wait has timed out.
    pub async fn next(&mut self) -> Option<Arc<Backend>> {
        while self.wait.is_none_or(|(began, limit)| began.elapsed() < limit) {
            if let Some(backend) = self.pick() {
                return Some(backend);
            }
            let mut changes = self.pool.members.subscribe();
            let Members { are_expected, sleep, .. } = **changes.borrow();
            if !are_expected {
                break;
            }
            let (began, limit) = self.wait.get_or_insert_with(|| (Instant::now(), HOLD));
            if sleep != Sleep::Awake {
                *limit = HOLD_WHILE_WAKING;
            }
            if sleep == Sleep::Asleep {
                changes.borrow().usage.iter().for_each(|it| it.ask_to_wake());
            }
            let pause = (began.elapsed() / 20).clamp(RETRY_PAUSE.0, RETRY_PAUSE.1);
            let _ = Box::pin(timeout(pause, changes.changed())).await;
            self.failed.clear();
        }
        None
    }

    /// Whether a task has failed, or the client has had to wait for one.
    pub fn has_failed(&self) -> bool {
        self.wait.is_some()
    }

    pub fn failed(&mut self, backend: Arc<Backend>) {
        self.wait.get_or_insert_with(|| (Instant::now(), HOLD));
        self.failed.push(backend);
    }

    /// The least busy of the next few tasks. One that is down is tried only as a last resort.
    fn pick(&self) -> Option<Arc<Backend>> {
        let (members, turn) = (self.pool.members(), self.pool.turn.fetch_add(1, Relaxed));
        let untried = |backends| {
            from_turn(backends, turn)
                .filter(|it| !self.failed.iter().any(|other| Arc::ptr_eq(it, other)))
        };
        let up = |backends| untried(backends).filter(|it| !it.is_down());
        let least_age = members.least_age_at(turn);
        let load = |it: &&Arc<Backend>| {
            let sits_out = least_age.is_some_and(|(now, age)| now - it.known_since < age);
            (it.hang.is_suspected(), it.busy.load(Relaxed) + u32::from(sits_out))
        };
        let least_busy = |backends| up(backends).take(CANDIDATES).min_by_key(load);
        let all = &members.backends[..];
        let preferred = self.preferred.and_then(|task| up(all).find(|it| it.task.id == task));
        // A refusal costs the client no time, and is how a judge learns of such a task.
        let never_listened = |group| untried(group).find(|it| it.has_never_listened());
        let by_share =
            || members.at_turn(turn).and_then(|it| least_busy(it).or_else(|| never_listened(it)));
        preferred
            .or_else(by_share)
            .or_else(|| least_busy(all))
            .or_else(|| untried(all).next())
            .cloned()
    }
}

fn from_turn<T>(items: &[T], turn: usize) -> impl Iterator<Item = &T> {
    let (before, after) = items.split_at(turn.checked_rem(items.len()).unwrap_or(0));
    after.iter().chain(before)
}

/// From 0 to 1. `step` is the fraction of an irrational number, such as the golden ratio, whose
/// multiples are evenly distributed. So a share holds over any run of turns, however short.
fn spread(turn: usize, step: u64) -> f64 {
    (turn as u64).wrapping_mul(step) as f64 / u64::MAX as f64
}
