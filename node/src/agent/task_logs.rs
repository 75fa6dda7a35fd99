//! Deleting the logs of tasks that the catalog has forgotten, except the end of a failed one's.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use mesh_core::{agent::Assignment, catalog::Catalog, ids::TaskId};
use mesh_log::failed;
use mesh_os::{clock, data_dir::DataDir, this_program};
use mesh_wire::log::FailedTask;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

/// For a node on which nothing changes.
pub const PRUNE_INTERVAL: Duration = Duration::from_secs(3600);

pub struct TaskLogs {
    /// Held while kept lines are added or deleted.
    data: Arc<Mutex<DataDir>>,
    /// How many of each task's failures have been marked.
    marked: BTreeMap<TaskId, u32>,
}

impl TaskLogs {
    pub fn new(data: DataDir) -> Self {
        Self { data: Arc::new(data.into()), marked: BTreeMap::new() }
    }

    pub fn note_failures(&mut self, task: &Assignment, failures: u32) {
        if failures > 0 && self.marked.insert(task.task, failures) != Some(failures) {
            let Assignment { task, slot, revision, ref name, .. } = *task;
            let failed =
                FailedTask { task, service: name.clone(), slot, revision, at: clock::wall() };
            let data = self.data.clone();
            spawn_blocking(move || failed::mark(&data.lock(), &failed));
        }
    }

    /// `unused` are the tasks with a directory that do not run, and `is_running` tells the others.
    pub fn sweep(
        &mut self,
        catalog: Arc<Catalog>,
        unused: Vec<TaskId>,
        is_running: impl Fn(TaskId) -> bool,
    ) {
        self.marked.retain(|task, _| is_running(*task));
        let data = self.data.clone();
        spawn_blocking(move || {
            let remembered = catalog.services.values().flat_map(|it| {
                it.ended.iter().map(|task| task.id).chain(it.one_offs.keys().copied())
            });
            let (remembered, data, mut has_kept) =
                (BTreeSet::from_iter(remembered), data.lock(), false);
            for task in unused.into_iter().filter(|task| !remembered.contains(task)) {
                has_kept |= failed::keep(&data, task).unwrap_or(false);
                let _ = std::fs::remove_dir_all(data.task(task));
            }
            if has_kept {
                failed::prune(&data, clock::wall());
            }
            this_program::release_memory();
        });
    }

    pub fn prune(&self) {
        let data = self.data.clone();
        spawn_blocking(move || failed::prune(&data.lock(), clock::wall()));
    }
}
