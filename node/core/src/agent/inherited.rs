//! Tasks that an agent finds already running. The catalog may not place them here, because it or
//! the node's key may have been lost or restored from an older copy. No task ever runs twice.

use std::{collections::BTreeMap, time::Duration};

use super::{Agent, Assignment, Disposition, Process, Runner, Stamp};
use crate::{
    catalog::state,
    ids::TaskId,
    model::{Intent, Role, Task, Template},
    time::Timestamp,
};

impl Agent {
    /// Takes over a running task from its keeper's memo. Every such task must be adopted or
    /// [marked](Self::mark_unreachable) before the first catalog is followed.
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

    /// Call once the task has been adopted, or is certainly gone.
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

    /// For a node with a new address: if it is a clone, the original may still hold the lease.
    pub fn delay_leases(&mut self, delay: Duration) {
        self.lease_delay = delay;
    }

    /// Stops an unplaced task only if a later catalog of the same history has dropped it.
    pub(super) fn review_unplaced(&mut self, stamp: Stamp) {
        for task in self.unplaced.clone() {
            let Some(Runner { assignment, .. }) = self.runners.get(&task) else { continue };
            let is_needed = self.record_of(assignment).map(|it| self.is_needed(it, assignment));
            let Some(runner) = self.runners.get_mut(&task) else { continue };
            let before = runner.stamp;
            match is_needed {
                _ if runner.assignment.standing == Disposition::Dismissed => continue,
                // The task is recorded on this host's former node, which may yet be taken over.
                Some(true) if before.mesh == stamp.mesh => {}
                Some(true) => runner.stamp = stamp,
                Some(false) => self.dismiss(task),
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

    fn record_of(&self, assignment: &Assignment) -> Option<&Task> {
        self.catalog.services.get(&assignment.service)?.tasks.get(&assignment.task)
    }

    /// For a task that runs here and is recorded on another node. One that has been rescheduled
    /// keeps running until its supervisor has seen the replacement work, and records the stop. The
    /// supervisor does that only if it can tell that this node has the lost one's host.
    fn is_needed(&self, record: &Task, assignment: &Assignment) -> bool {
        let former = record.node.and_then(|it| self.catalog.nodes.get(&it));
        let successor = former.and_then(|it| state::successor_of(&self.catalog, it));
        let awaits_replacement = successor.is_some_and(|it| it.id == self.node)
            && !assignment.template.has_local_state();
        record.intent != Intent::Stop && (record.role != Role::Superseded || awaits_replacement)
    }

    /// Tasks from another history, which are left running until someone says otherwise.
    pub fn strays(&self) -> BTreeMap<TaskId, String> {
        let runners = self.unplaced.iter().map(|task| &self.runners[task]);
        let strays = runners.filter(|it| self.stamp.is_some_and(|own| own.mesh != it.stamp.mesh));
        let describe =
            |Runner { assignment: it, .. }: &Runner| (it.task, format!("{}.{}", it.name, it.slot));
        strays.map(describe).collect()
    }

    /// Why `task` may not start yet, if it is about to. An earlier task of its slot keeps running
    /// if the catalog knows it and the two can share the host. Otherwise it is stopped first,
    /// unless it has data, which the catalog's possibly older revision could damage.
    pub(super) fn hold_for(&mut self, task: TaskId, now: Timestamp) -> Option<String> {
        if self.is_shutting_down {
            return Some("waiting for its host to start again".into());
        }
        let runner = self.runners.get(&task)?;
        let own = &runner.assignment;
        // It may still run at the old address, so it can be neither started nor reported as ended.
        if own.needs_lease()
            && now < self.leases_from
            && (runner.is_new() || runner.is_about_to_start())
        {
            return Some(
                "waiting for the lease that its node held at its old address to expire".into(),
            );
        }
        // Before the first catalog no task is placed, and tasks that ran side by side may continue.
        if !runner.is_about_to_start() || self.unplaced.contains(&task) {
            return None;
        }
        let mut others = self.unplaced.iter().map(|task| &self.runners[task]);
        let is_in_the_way = |other: &Assignment| {
            let keeps_running = other.standing != Disposition::Dismissed
                && self.record_of(other).is_some()
                && can_share_host(&other.template, &own.template);
            (&other.name, other.slot) == (&own.name, own.slot) && !keeps_running
        };
        let earlier =
            &others.find(|it| it.may_be_running() && is_in_the_way(&it.assignment))?.assignment;
        let (id, has_data) = (earlier.task, earlier.template.has_local_state());
        let is_dismissed = earlier.standing == Disposition::Dismissed;
        self.held.insert(task);
        if has_data && !is_dismissed {
            return Some(format!(
                "waiting for task {id}, which uses the same data; stop it with `meshnode stop \
                 {id}`"
            ));
        }
        if !is_dismissed {
            self.dismiss(id);
        }
        Some(format!("waiting for task {id}, the slot's previous task, to stop"))
    }
}

fn can_share_host(old: &Template, new: &Template) -> bool {
    let shares_port = old.host_ports().any(|port| new.host_ports().any(|it| it == port));
    !(old.singleton || new.singleton || old.has_local_state() || shares_port)
}
