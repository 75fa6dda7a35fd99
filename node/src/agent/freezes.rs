//! Which tasks a snapshot has frozen, so that no command starts beside them and no probe fails.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use mesh_core::ids::TaskId;
use mesh_keeper::freezer::Plan;
use mesh_os::data_dir::DataDir;
use tokio::sync::{Mutex, MutexGuard, watch};

/// Longer than any probe takes.
const REMEMBERED_FOR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Freezes {
    turn: Mutex<()>,
    /// When each task was last thawed, or `None` while it is frozen.
    tasks: watch::Sender<BTreeMap<TaskId, Option<Instant>>>,
}

/// Hold it from before a freeze until after the thaw.
pub struct Turn<'a> {
    freezes: &'a Freezes,
    _lock: MutexGuard<'a, ()>,
}

impl Freezes {
    pub async fn begin(&self, tasks: impl IntoIterator<Item = TaskId>) -> Turn<'_> {
        let _lock = self.turn.lock().await;
        self.tasks.send_modify(|all| {
            all.retain(|_, thawed| thawed.is_some_and(|at| at.elapsed() < REMEMBERED_FOR));
            all.extend(tasks.into_iter().map(|task| (task, None)));
        });
        Turn { freezes: self, _lock }
    }

    pub async fn until_thawed(&self, task: TaskId) {
        let _ = self.tasks.subscribe().wait_for(|it| it.get(&task) != Some(&None)).await;
    }

    pub fn was_frozen_since(&self, task: TaskId, start: Instant) -> bool {
        self.tasks.borrow().get(&task).is_some_and(|thawed| thawed.is_none_or(|at| at >= start))
    }

    /// For the case that an earlier daemon and its freezer were both killed.
    pub async fn thaw_leftovers(&self, data: &DataDir) {
        let _turn = self.begin([]).await;
        if let Some(plan) = Plan::unfinished(data) {
            plan.thaw_without_helper(data).await;
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let now = Instant::now();
        self.freezes
            .tasks
            .send_modify(|all| all.values_mut().for_each(|it| _ = it.get_or_insert(now)));
    }
}
