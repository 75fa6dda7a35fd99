//! Keeping the slots at their number, each with one task, from its start to its removal.

use std::collections::BTreeSet;

use super::{Draft, Waiting, draft::BYTES_PER_PART};
use crate::{
    catalog::{Claim, NodeCapacity},
    codec,
    ids::{NodeId, RevisionNo, SlotNo},
    model::{
        AlertKind, Course, Ending, EventKind, Failure, Intent, Phase, Role, Scale, Task, TaskState,
    },
    policy::Hook,
    report::TaskReport,
};

/// Of a service's tasks that have given up.
const FAILURES_IN_FULL: usize = 32;

impl Draft<'_> {
    /// Records the tasks that are known to have ended, or as many as one plan takes.
    pub fn retire_ended_tasks(&mut self) {
        let has_failure = |task: &&Task| task.end.as_ref().is_some_and(|it| it.failure.is_some());
        let (mut failures, mut bytes) =
            (self.service.tasks.values().filter(has_failure).count(), 0);
        for task in self.tasks_where(|task| task.node.is_some() && task.end.is_none()) {
            let Some(node) = self.node_of(&task) else {
                self.forget(task.id, None);
                continue;
            };
            if task.intent == Intent::Stop && node.is_fenced() && self.is_singleton(&task) {
                self.forget(
                    task.id,
                    Some(Ending { state: TaskState::Lost, exit: None, failure: None }),
                );
            } else if bytes < BYTES_PER_PART
                && let Some(mut ending) = self.report(&task).and_then(TaskReport::ending)
            {
                failures += usize::from(ending.failure.is_some());
                ending
                    .failure
                    .iter_mut()
                    .filter(|_| failures > FAILURES_IN_FULL)
                    .for_each(Failure::abridge);
                bytes += codec::size_of(&ending);
                self.retire(&task, ending);
            }
        }
    }

    fn retire(&mut self, task: &Task, ending: Ending) {
        let holds_slot = task.is(Role::Primary) || task.is(Role::Candidate);
        if !holds_slot || ending.state == TaskState::Stopped {
            return self.forget(task.id, Some(ending));
        }
        // It stays in its slot, so that nothing starts there again.
        let news = match &ending.failure {
            Some(failure) if ending.state == TaskState::Failed => {
                format!("{}, and will not be restarted", failure.message)
            }
            _ => "completed".into(),
        };
        if ending.state == TaskState::Completed
            && !self.service.is_scheduled()
            && !self.changes.ran_to_completion.contains(&task.revision)
        {
            self.changes.ran_to_completion.push(task.revision);
        }
        // A scheduled service tells of whole runs.
        if !self.service.is_scheduled() {
            let message = format!("{} {news}", self.describe(task));
            if ending.state == TaskState::Failed {
                self.alert(AlertKind::JobFailed, &message);
            }
            self.event(EventKind::Task, message);
        }
        self.edit(task.id).end = Some(ending);
    }

    pub fn resize(&mut self) {
        let rollout = &self.service.rollout;
        match (*rollout.runs_nothing && !*self.service.is_suspended, rollout.gated) {
            (true, true) => return,
            (true, false) => self.wait(Waiting::Deploy),
            _ => {}
        }
        let wanted = match self.service.scale {
            // Only its slot remembers that a one-shot has run.
            _ if self.service.is_stopped() => {
                self.slots().into_iter().filter(|it| self.has_completed_target(*it)).collect()
            }
            Scale::Replicas(count) => (1..=count).collect(),
            Scale::Global => self.global_slots(),
        };
        for slot in self.slots().into_iter().filter(|slot| !wanted.contains(slot)) {
            self.service.slots.remove(&slot);
            self.service.rollout.failed.remove(&slot);
            for id in self.tasks_in(slot).map(|task| task.id).collect::<Vec<_>>() {
                self.stop(id);
            }
        }
        if let Some(revision) = self.revision_for_new_slots() {
            for slot in wanted {
                if !self.service.slots.contains_key(&slot) {
                    self.service.slots.insert(slot, revision);
                }
            }
        }
    }

    /// A revision that is held up or in doubt is not spread further.
    pub fn revision_for_new_slots(&self) -> Option<RevisionNo> {
        let rollout = &self.service.rollout;
        // Nor past a chosen `pace` policy, which is to be asked about every slot.
        let is_paced = rollout.course == Course::Update
            && self.catalog.policies.is_chosen(&self.service, Hook::Pace);
        let trusted = (rollout.phase == Phase::Running && !is_paced || rollout.went_through())
            && !self.has_yet_to_pass();
        match self.service.newest_stable(None) {
            stable if rollout.gated && !rollout.goes_back() => stable,
            Some(stable) if !trusted => Some(stable),
            _ => Some(rollout.target),
        }
    }

    /// A slot for each node that can take a task, and for each that is merely out of reach.
    pub fn global_slots(&mut self) -> BTreeSet<SlotNo> {
        let revision = self.revision_for_new_slots().unwrap_or(self.service.rollout.target);
        let homes: std::collections::BTreeMap<NodeId, SlotNo> =
            self.service.homes.iter().map(|(slot, node)| (*node, *slot)).collect();
        let mut next = self.highest_slot() + 1;
        let mut wanted = BTreeSet::new();
        for node in self.catalog.nodes.values() {
            let known = homes.get(&node.id).copied();
            let belongs = match known.filter(|slot| self.service.slots.contains_key(slot)) {
                // Only the slot remembers that, and a job must not run again when its node is back.
                Some(slot) if self.has_completed_target(slot) => true,
                _ if node.draining => false,
                Some(_) => {
                    let constraints = &self.service.template(revision).placement.constraints;
                    constraints.iter().all(|constraint| constraint.admits(node))
                }
                None => {
                    let (room, template) = (
                        NodeCapacity::new(self.catalog, self.input.service, node),
                        self.service.template(revision),
                    );
                    room.admits(template)
                        .and_then(|()| room.holds(template, &Claim::default()))
                        .is_ok()
                }
            };
            if belongs {
                wanted.insert(known.unwrap_or_else(|| {
                    self.service.homes.insert(next, node.id);
                    next += 1;
                    next - 1
                }));
            }
        }
        wanted
    }

    fn has_completed_target(&self, slot: SlotNo) -> bool {
        self.primary(slot).is_some_and(|task| {
            task.revision == self.service.rollout.target && self.state(task) == TaskState::Completed
        })
    }

    fn highest_slot(&self) -> SlotNo {
        let homes = self.service.homes.get_max().map(|(slot, _)| *slot);
        homes.max(self.service.slots.get_max().map(|(slot, _)| *slot)).unwrap_or(0)
    }

    pub fn fill_empty_slots(&mut self) {
        for (slot, revision) in self.service.slots.clone() {
            if self.primary(slot).is_none() {
                let task = self.new_task(slot, revision, Role::Primary);
                self.put(task);
            }
        }
    }

    /// Lets each placed primary start, once nothing that it replaces can still be running.
    pub fn start_prepared_tasks(&mut self) {
        let prepared = |task: &Task| task.is(Role::Primary) && task.intent == Intent::Prepare;
        for task in
            self.tasks_where(|task| prepared(task) && task.node.is_some() && task.end.is_none())
        {
            match self.predecessor(&task).map(|other| self.awaited_exit(other)) {
                Some(reason) => self.wait(reason),
                None if self.is_on_lost_node(&task) => {}
                None => self.edit(task.id).intent = Intent::Run,
            }
        }
    }

    /// Whatever else goes on, a task that may or may not be running needs a person to look.
    pub fn note_unreachable_tasks(&mut self) {
        let is_unreachable =
            |task: &Task| self.report(task).is_some_and(|it| it.state == TaskState::Unknown);
        for task in self.tasks_where(is_unreachable) {
            self.wait(self.awaited_health(&task));
        }
    }

    fn predecessor(&self, task: &Task) -> Option<&Task> {
        let may_run = |other: &&Task| other.intent != Intent::Prepare && other.end.is_none();
        // Only a singleton is fenced, so only a singleton on a lost node can be waited for.
        let can_end = |other: &&Task| !self.is_on_lost_node(other) || self.is_singleton(other);
        if self.is_singleton(task) {
            return self.service.tasks.values().filter(may_run).find(can_end);
        }
        self.tasks_in(task.slot).filter(|other| other.intent == Intent::Stop).find(can_end)
    }

    pub fn awaited_health(&self, task: &Task) -> Waiting {
        match self.report(task).and_then(|report| report.progress.clone()) {
            Some(progress) => Waiting::Preparation { task: self.describe(task), progress },
            None => {
                Waiting::Health { slot: self.service.slot_name(task.slot), state: self.state(task) }
            }
        }
    }

    pub fn awaited_exit(&self, task: &Task) -> Waiting {
        let slot = self.service.slot_name(task.slot);
        let node = task.node.map(|id| self.catalog.node_name(id)).unwrap_or_default();
        if self.report(task).is_some_and(|report| report.state == TaskState::Unknown) {
            return self.awaited_health(task);
        }
        match (self.is_on_lost_node(task), self.is_singleton(task)) {
            (false, _) => Waiting::Exit { slot, node },
            (true, true) => Waiting::Lease { slot, node },
            (true, false) => Waiting::LostExit { slot, node },
        }
    }

    /// A task that is stopping on a node that can say when it has.
    pub fn is_stopping(&self, task: &Task) -> bool {
        task.intent == Intent::Stop && !self.is_on_lost_node(task)
    }

    /// Whether the service is being removed, and nothing is bound to it any more.
    pub fn is_ready_for_removal(&mut self) -> bool {
        if self.service.removal.is_some() && !self.service.bindings.is_empty() {
            let consumers = self.service.bindings.values().map(|binding| binding.consumer.clone());
            self.outcome.waiting.insert(0, Waiting::Consumers(consumers.collect()));
        }
        self.service.removal.is_some() && self.service.bindings.is_empty()
    }

    /// Stops every task, waits to be unbound from its providers, and then drops the record.
    pub fn stop_all_tasks(&mut self) {
        let force = self.service.removal.is_some_and(|removal| removal.force);
        self.service.slots.clear();
        for task in self.tasks_where(|_| true) {
            // If it turns up again, its agent finds that the catalog has dropped it.
            let is_unreachable =
                self.report(&task).is_some_and(|it| it.state == TaskState::Unknown);
            if force && (is_unreachable || self.is_on_lost_node(&task)) {
                self.forget(task.id, None);
            } else {
                self.stop(task.id);
            }
        }
        for task in self.tasks_where(|_| true) {
            self.wait(self.awaited_exit(&task));
        }
        if !self.service.tasks.is_empty() {
            return;
        }
        let mut providers = self.catalog.providers_of(self.service.id).peekable();
        if providers.peek().is_none() {
            self.changes.removed = true;
            self.event(EventKind::Service, "removed".into());
        }
        for (provider, binding) in providers {
            let error = binding.setback.as_ref().map(|setback| setback.error.clone());
            self.wait(Waiting::Unbind { provider: provider.name.clone(), error });
        }
    }
}
