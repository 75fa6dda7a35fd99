//! The tasks that an agent finds on its host. The catalog may not place them there: it, or the node's
//! key, may have been lost or put back to an older copy. None is ever run twice.

use std::{collections::BTreeMap, time::Duration};

use super::{Agent, Assignment, Disposition, Process, Runner, Stamp};
use crate::{ids::TaskId, model::Role, time::Timestamp};

impl Agent {
    /// Takes over a task from before the daemon started, as its keeper remembers it. Each is adopted,
    /// or [marked](Self::mark_unreachable), before the first catalog is followed.
    pub fn adopt(&mut self, mut runner: Runner, process: Process, now: Timestamp) {
        let task = runner.assignment.task;
        runner.resume(process, now);
        self.dirty.insert(task);
        self.unplaced.insert(task);
        self.add_runner(runner);
        self.clear_unreachable(task, now);
    }

    /// For a task that may be running. `why` completes "the task is …".
    pub fn mark_unreachable(&mut self, task: TaskId, why: String) {
        self.unreachable.insert(task, why);
    }

    /// It has been adopted, or is certainly gone.
    pub fn clear_unreachable(&mut self, task: TaskId, now: Timestamp) {
        let Some(stamp) = self.unreachable.remove(&task).and(self.stamp) else { return };
        let service = self.catalog.services.values().find(|it| it.tasks.contains_key(&task));
        let assignments =
            service.into_iter().flat_map(|it| Assignment::all(&self.catalog, it, self.node));
        if let Some(assignment) = { assignments }.find(|it| it.task == task) {
            self.assign(assignment, stamp, now);
        }
        self.review_unplaced(stamp);
    }

    pub fn is_unreachable(&self, task: TaskId) -> bool {
        self.unreachable.contains_key(&task)
    }

    pub fn unreachable_tasks(&self) -> impl Iterator<Item = TaskId> {
        self.unreachable.keys().copied()
    }

    /// For a node that has moved. If it is a copy, the original may still hold its lease.
    pub fn delay_singletons(&mut self, delay: Duration) {
        self.singleton_delay = delay;
    }

    /// Not having heard of a task never stops it: only a later word from its own history does.
    pub(super) fn review_unplaced(&mut self, stamp: Stamp) {
        for task in self.unplaced.clone() {
            let Some(runner) = self.runners.get_mut(&task) else { continue };
            let service = self.catalog.services.get(&runner.assignment.service);
            let before = runner.stamp;
            match service.and_then(|service| service.tasks.get(&task)) {
                _ if runner.assignment.standing == Disposition::Dismissed => continue,
                // It is recorded on this host's former self, which may yet be taken over.
                Some(record) if record.is(Role::Primary) && before.mesh == stamp.mesh => {}
                Some(record) if record.is(Role::Primary) => runner.stamp = stamp,
                Some(_) => self.dismiss(task),
                None if before.mesh == stamp.mesh && before.index <= stamp.index => {
                    self.dismiss(task)
                }
                None => runner.forget_history(),
            }
            if self.runners[&task].stamp != before {
                self.dirty.insert(task);
            }
        }
    }

    /// Tasks from another history, which are left running until someone says otherwise.
    pub fn strays(&self) -> BTreeMap<TaskId, String> {
        let runners = self.unplaced.iter().map(|task| &self.runners[task]);
        let strays = runners.filter(|it| self.stamp.is_some_and(|own| own.mesh != it.stamp.mesh));
        let describe =
            |Runner { assignment: it, .. }: &Runner| (it.task, format!("{}.{}", it.name, it.slot));
        strays.map(describe).collect()
    }

    /// Why `task` may not start yet, if it is about to. An earlier task of its slot is stopped for it,
    /// unless that has data: the catalog's may be an older version, and do that harm.
    pub(super) fn hold_for(&mut self, task: TaskId, now: Timestamp) -> Option<String> {
        let runner = self.runners.get(&task)?;
        let own = &runner.assignment;
        // It may run there, so it can no more be said to have ended than be started.
        if own.template.singleton
            && now < self.singletons_from
            && (runner.is_new() || runner.is_about_to_start())
        {
            return Some("waiting out the lease that its node had at its former address".into());
        }
        // Before the first catalog no task is placed, and those that ran side by side may go on so.
        if !runner.is_about_to_start() || self.unplaced.contains(&task) {
            return None;
        }
        let mut others = self.unplaced.iter().map(|task| &self.runners[task]);
        let earlier = &others
            .find(|it| {
                it.may_be_running()
                    && (&it.assignment.name, it.assignment.slot) == (&own.name, own.slot)
            })?
            .assignment;
        let (id, has_data) = (earlier.task, earlier.template.has_local_state());
        let is_dismissed = earlier.standing == Disposition::Dismissed;
        self.held.insert(task);
        if has_data && !is_dismissed {
            return Some(format!(
                "waiting for task {id}, which uses its data; `meshnode stop {id}` ends that"
            ));
        }
        if !is_dismissed {
            self.dismiss(id);
        }
        Some(format!("waiting for task {id}, which had its slot, to stop"))
    }
}
