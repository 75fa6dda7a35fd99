//! The service's record with the edits so far, and the queries that several duties share.

mod edits;

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
};

pub use edits::{RolloutEdit, ServiceEdit, SlotEdit, TaskEdit};

use mesh_core::{
    catalog::{self, Catalog, Changes, Volumes, state},
    codec::{self, Since},
    ids::{BindingId, NodeId, RevisionNo, SlotNo, TaskId, mix},
    model::{
        Binding, BindingState, EndedTask, Intent, Judgement, Node, Role, Rollout, Service, Task,
        TaskState, Template,
    },
    policy::{Decision, Topic},
    report::{Reports, TaskReport},
    time::Timestamp,
};

use crate::{tasks, waiting::Waiting};

/// Limits each part of a plan whose entries may be large. Together with the largest service's tasks
/// and slots, the parts stay under the size limit of a proposal.
pub const BYTES_PER_PART: usize = 256 << 10;

pub struct Input<'a> {
    pub catalog: &'a Catalog,
    pub service: &'a Service,
    pub reports: &'a Reports,
    /// The policies' answers that still apply, as `Answers` keeps them.
    pub decisions: &'a BTreeMap<Topic, Decision>,
    /// The output or the error of each `bind` and `unbind` command that has finished.
    pub results: &'a BTreeMap<AttemptId, Result<String, String>>,
    pub now: Timestamp,
}

/// One attempt at a provider's `bind` or `unbind` command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AttemptId {
    pub binding: BindingId,
    pub state: BindingState,
    pub attempt: u32,
}

impl AttemptId {
    /// The current attempt of `binding`.
    pub fn of(binding: &Binding) -> Self {
        Self { binding: binding.id, state: binding.state, attempt: binding.attempts() }
    }
}

#[derive(Clone)]
pub struct Draft<'a> {
    pub input: &'a Input<'a>,
    pub catalog: &'a Catalog,
    pub now: Timestamp,
    pub service: Service,
    /// The catalog's volumes, with the placements so far.
    pub volumes: Volumes,
    /// The changes that comparing `service` with the record would not show.
    changes: Changes,
    by_slot: BTreeSet<(SlotNo, TaskId)>,
    ids_used: Cell<u64>,
}

impl<'a> Draft<'a> {
    pub fn new(input: &'a Input<'a>) -> Self {
        Self {
            input,
            catalog: input.catalog,
            now: input.now,
            service: input.service.clone(),
            volumes: input.catalog.volumes.clone(),
            changes: Changes::default(),
            by_slot: input.service.tasks.values().map(|task| (task.slot, task.id)).collect(),
            ids_used: Cell::new(0),
        }
    }

    pub fn apply(&mut self, edit: impl edits::Edit) {
        edit.apply_to(self);
    }

    pub fn into_changes(mut self) -> Changes {
        let (old, new) = (self.input.service, &self.service);
        // Cutting these loses nothing: the history would drop the oldest ended tasks anyway, and
        // the next plan repeats the remaining edits of bindings.
        let ended = &mut self.changes.ended;
        ended.drain(..ended.len() - codec::count_within(ended.iter().rev(), BYTES_PER_PART));
        let mut bindings = catalog::edits(&old.bindings, &new.bindings);
        bindings.truncate(codec::count_within(&bindings, BYTES_PER_PART));
        let replaced = old.replacements.keys().filter(|it| !new.replacements.contains_key(it));
        Changes {
            tasks: catalog::edits(&old.tasks, &new.tasks),
            slots: catalog::edits(&old.slots, &new.slots),
            homes: catalog::edits(&old.homes, &new.homes),
            bindings,
            rollout: (old.rollout != new.rollout).then(|| new.rollout.clone()),
            rebalanced: old.rebalancing && !new.rebalancing,
            replaced: Since(replaced.copied().collect()),
            job: Since((old.job != new.job).then(|| new.job.0.clone())),
            replication: Since(
                (old.replication != new.replication).then(|| new.replication.0.clone()),
            ),
            sleep: Since((old.sleep != new.sleep).then_some(*new.sleep)),
            ..self.changes
        }
    }

    /// A task with no node and an unused id. It is not in the draft until an edit adds it.
    pub fn new_task(&self, slot: SlotNo, revision: RevisionNo, role: Role) -> Task {
        let Service { id, version, rollout, .. } = &self.service;
        self.ids_used.update(|count| count + 1);
        // A time is mixed in, because a catalog restored from a backup repeats its versions.
        let id = [self.catalog.mesh.0, id.0, *version, rollout.started_at.0, self.ids_used.get()];
        Task {
            id: mix(&id).into(),
            slot,
            revision,
            node: None,
            role,
            intent: Intent::Prepare,
            created_at: self.now,
            rollout: (rollout.is_active() && revision == rollout.target).then_some(rollout.id),
            judged: 0,
            reprieve: None,
            end: None,
            main: Since(None),
        }
    }

    /// A candidate that belongs to no rollout: for a relocation, a restart or a sidecar.
    pub fn new_replacement(&self, slot: SlotNo, revision: RevisionNo) -> Task {
        Task { rollout: None, ..self.new_task(slot, revision, Role::Candidate) }
    }

    pub fn rollout(&self) -> &Rollout {
        &self.service.rollout
    }

    /// Whether the rollout has a judge that has not passed it yet.
    pub fn needs_pass(&self) -> bool {
        state::is_judged(self.catalog, &self.service)
            && self.rollout().judgement != Judgement::Passed
    }

    pub fn slots(&self) -> impl Iterator<Item = SlotNo> {
        self.service.slots.keys().copied()
    }

    /// In slot order.
    pub fn tasks_where(&self, test: impl Fn(&Task) -> bool) -> Vec<&Task> {
        let mut tasks: Vec<_> = self.service.tasks.values().filter(|task| test(task)).collect();
        tasks.sort_by_cached_key(|task| task.slot);
        tasks
    }

    pub fn stop_where(&self, test: impl Fn(&Task) -> bool) -> Vec<TaskEdit> {
        self.tasks_where(test).iter().map(|it| TaskEdit::Stop(it.id)).collect()
    }

    /// The history, and the tasks that this plan adds to it.
    pub fn ended_tasks(&self) -> impl Iterator<Item = &EndedTask> {
        self.service.ended.iter().chain(&self.changes.ended)
    }

    pub fn tasks_in(&self, slot: SlotNo) -> impl Iterator<Item = &Task> {
        let in_slot = self.by_slot.range((slot, TaskId(0))..=(slot, TaskId(u64::MAX)));
        in_slot.map(|(_, id)| &self.service.tasks[id])
    }

    pub fn primary(&self, slot: SlotNo) -> Option<&Task> {
        self.tasks_in(slot).find(|task| task.is(Role::Primary))
    }

    pub fn candidate(&self, slot: SlotNo) -> Option<&Task> {
        self.tasks_in(slot).find(|task| task.is(Role::Candidate))
    }

    /// The node that a slot is on, or is being relocated to.
    pub fn destination(&self, slot: SlotNo) -> Option<NodeId> {
        self.candidate(slot).and_then(|it| it.node).or_else(|| self.primary(slot)?.node)
    }

    /// Whether the slot's primary is up and shows no sign of failing.
    pub fn is_sound(&self, slot: SlotNo) -> bool {
        self.primary(slot).is_some_and(|task| self.is_up(task) && !self.is_broken(task))
    }

    pub fn healthy_slots(&self) -> u32 {
        self.slots().filter_map(|slot| self.primary(slot)).filter(|it| self.is_up(it)).count()
            as u32
    }

    pub fn template(&self, task: &Task) -> &Template {
        self.service.template(task.revision)
    }

    pub fn node_of(&self, task: &Task) -> Option<&'a Node> {
        self.catalog.nodes.get(&task.node?).map(|node| &**node)
    }

    pub fn report(&self, task: &Task) -> Option<&'a TaskReport> {
        self.input.reports.fresh(self.node_of(task)?, task)
    }

    pub fn state(&self, task: &Task) -> TaskState {
        tasks::task_state(self.catalog, self.input.reports, task)
    }

    /// Why the task will never become healthy, if that is so. Completes "the task …".
    pub fn trouble(&self, task: &Task) -> Option<String> {
        tasks::trouble(&self.service, task, self.report(task), self.now)
    }

    pub fn is_up(&self, task: &Task) -> bool {
        tasks::is_up(&self.service, self.state(task))
    }

    /// Whether the task has stayed healthy for the `monitor` period, or has completed.
    pub fn is_proven(&self, task: &Task) -> bool {
        let lasted = |report: &TaskReport| report.healthy_for >= self.service.monitor();
        match self.state(task) {
            TaskState::Running => self.report(task).is_some_and(lasted),
            state => state == TaskState::Completed,
        }
    }

    pub fn is_broken(&self, task: &Task) -> bool {
        let has_failed = self.report(task).is_some_and(|report| report.failures > 0);
        has_failed && !self.is_proven(task)
            || self.state(task) == TaskState::Pending
            || self.trouble(task).is_some()
    }

    /// Whether the task's agent reports that it cannot tell if the task is running.
    pub fn is_unreachable(&self, task: &Task) -> bool {
        self.report(task).is_some_and(|it| it.state == TaskState::Unknown)
    }

    pub fn is_on_lost_node(&self, task: &Task) -> bool {
        task.end.is_none() && self.node_of(task).is_some_and(Node::is_lost)
    }

    /// Whether the task's node is drained, or no longer has the container engine that it needs.
    pub fn must_leave_node(&self, task: &Task) -> bool {
        let needs_engine = self.template(task).container().is_some();
        let node = self.node_of(task).filter(|node| !node.is_lost());
        node.is_some_and(|node| node.draining || needs_engine && !node.has_engine)
    }

    /// Whether the task is stopping on a node that can report its exit.
    pub fn is_stopping(&self, task: &Task) -> bool {
        task.intent == Intent::Stop && !self.is_on_lost_node(task)
    }

    pub fn slot_name(&self, task: &Task) -> String {
        self.service.slot_name(task.slot)
    }

    /// "web.3 on node-1".
    pub fn describe(&self, task: &Task) -> String {
        let node = self.node_of(task).map(|node| format!(" on {}", node.name()));
        self.slot_name(task) + &node.unwrap_or_default()
    }

    pub fn awaited_health(&self, task: &Task) -> Waiting {
        match self.report(task).and_then(|report| report.progress.clone()) {
            Some(progress) => Waiting::Preparation { task: self.describe(task), progress },
            None => Waiting::Health { slot: self.slot_name(task), state: self.state(task) },
        }
    }

    pub fn awaited_exit(&self, task: &Task) -> Waiting {
        let slot = self.slot_name(task);
        let node = task.node.map(|id| self.catalog.node_name(id)).unwrap_or_default();
        match (self.is_on_lost_node(task), self.template(task).singleton) {
            _ if self.is_unreachable(task) => self.awaited_health(task),
            (false, _) => Waiting::Exit { slot, node },
            (true, true) => Waiting::Lease { slot, node },
            (true, false) => Waiting::LostExit { slot, node },
        }
    }
}
