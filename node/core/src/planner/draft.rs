//! The working copy of a service's record, and the few verbs that every duty uses.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    mem::discriminant,
};

use super::{Input, Outcome, Topic, Waiting};
use crate::{
    catalog::{Catalog, Changes, Plan, Volumes, edits},
    codec,
    ids::{NodeId, RevisionNo, SlotNo, TaskId, mix},
    model::{
        AlertKind, EndedTask, Ending, EventKind, Intent, Node, Role, Service, Task, TaskState,
    },
    policy::{self, Answer, Context, Decision, Hook, NodeFacts, Question},
    report::TaskReport,
    text,
    time::Timestamp,
};

/// Of each kind. It keeps one large wave from flushing the mesh's whole history of events.
const EVENTS_PER_PLAN: usize = 32;
/// For each part of a plan whose entries may be large. With the largest service's tasks and slots
/// they come to less than a proposal may take.
pub const BYTES_PER_PART: usize = 256 << 10;
/// Past this, only the first reason of each kind is kept.
const WAITING_SHOWN: usize = 16;

pub(super) struct Draft<'a> {
    pub input: &'a Input<'a>,
    pub catalog: &'a Catalog,
    pub now: Timestamp,
    pub service: Service,
    /// As the placements so far leave them.
    pub volumes: Volumes,
    pub changes: Changes,
    pub outcome: Outcome,
    /// The slots that leave a drained node before the rollout gives them a new task.
    pub moving_first: BTreeSet<SlotNo>,
    by_slot: BTreeSet<(SlotNo, TaskId)>,
    tasks_made: u64,
    /// A lost node may raise thousands of questions, which all have the same.
    pub contexts: RefCell<BTreeMap<(Hook, bool), Context>>,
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
            outcome: Outcome::default(),
            moving_first: BTreeSet::new(),
            by_slot: input.service.tasks.values().map(|task| (task.slot, task.id)).collect(),
            tasks_made: 0,
            contexts: RefCell::default(),
        }
    }

    /// A copy to try something on, which leads to no plan.
    pub fn scratch(&self) -> Self {
        let (service, volumes) = (self.service.clone(), self.volumes.clone());
        let (by_slot, tasks_made) = (self.by_slot.clone(), self.tasks_made);
        Self { service, volumes, by_slot, tasks_made, ..Self::new(self.input) }
    }

    pub fn finish(mut self) -> Outcome {
        policy::keep_recordable(&mut self.changes.decisions, |decision| decision);
        let (old, new) = (self.input.service, &self.service);
        // The history would drop the oldest, and the next plan makes the other bindings' edits again.
        let ended = &mut self.changes.ended;
        ended.drain(..ended.len() - codec::count_within(ended.iter().rev(), BYTES_PER_PART));
        let mut bindings = edits(&old.bindings, &new.bindings);
        bindings.truncate(codec::count_within(&bindings, BYTES_PER_PART));
        let changes = Changes {
            tasks: edits(&old.tasks, &new.tasks),
            slots: edits(&old.slots, &new.slots),
            homes: edits(&old.homes, &new.homes),
            bindings,
            rollout: (old.rollout != new.rollout).then(|| new.rollout.clone()),
            rebalanced: old.rebalancing && !new.rebalancing,
            replaced: codec::Since(
                old.replacements
                    .keys()
                    .copied()
                    .filter(|it| !new.replacements.contains_key(it))
                    .collect(),
            ),
            job: codec::Since((old.job != new.job).then(|| new.job.0.clone())),
            ..self.changes
        };
        self.outcome.plan = (changes != Changes::default()).then_some(Plan {
            service: old.id,
            epoch: old.supervisor.epoch,
            version: old.version,
            changes,
        });
        self.outcome
    }

    pub fn slots(&self) -> Vec<SlotNo> {
        self.service.slots.keys().copied().collect()
    }

    /// Copies of the tasks that pass `test`, in the order of their slots.
    pub fn tasks_where(&self, test: impl Fn(&Task) -> bool) -> Vec<Task> {
        let mut tasks: Vec<_> = self.service.tasks.values().filter(|task| test(task)).collect();
        tasks.sort_by_cached_key(|task| task.slot);
        tasks.into_iter().cloned().collect()
    }

    pub fn tasks_in(&self, slot: SlotNo) -> impl Iterator<Item = &Task> + Clone {
        let in_slot =
            self.by_slot.range((slot, TaskId(0))..).take_while(move |(it, _)| *it == slot);
        in_slot.map(|(_, id)| &self.service.tasks[id])
    }

    pub fn primary(&self, slot: SlotNo) -> Option<&Task> {
        self.tasks_in(slot).find(|task| task.is(Role::Primary))
    }

    pub fn candidate(&self, slot: SlotNo) -> Option<&Task> {
        self.tasks_in(slot).find(|task| task.is(Role::Candidate))
    }

    pub fn node_of(&self, task: &Task) -> Option<&'a Node> {
        self.catalog.nodes.get(&task.node?).map(|node| &**node)
    }

    pub fn is_on_lost_node(&self, task: &Task) -> bool {
        task.end.is_none() && self.node_of(task).is_some_and(Node::is_lost)
    }

    pub fn report(&self, task: &Task) -> Option<&'a TaskReport> {
        self.input.reports.fresh(self.node_of(task)?, task)
    }

    pub fn state(&self, task: &Task) -> TaskState {
        super::tasks::task_state(self.catalog, self.input.reports, task)
    }

    pub fn is_up(&self, task: &Task) -> bool {
        super::tasks::is_up(&self.service, self.state(task))
    }

    /// Whether it has done all that a rollout asks of a task.
    pub fn is_proven(&self, task: &Task) -> bool {
        let lasted = |report: &TaskReport| report.healthy_for >= self.service.monitor();
        match self.state(task) {
            TaskState::Running => self.report(task).is_some_and(lasted),
            state => state == TaskState::Completed,
        }
    }

    /// Whether waiting for it is pointless: it gave up, or missed its start timeout.
    pub fn cannot_recover(&self, task: &Task) -> bool {
        super::tasks::trouble(&self.service, task, self.report(task), self.now).is_some()
    }

    /// Whether the current rollout made it, and is heading for its revision.
    pub fn is_on_trial(&self, task: &Task) -> bool {
        task.rollout == Some(self.service.rollout.id)
            && task.revision == self.service.rollout.target
    }

    pub fn is_singleton(&self, task: &Task) -> bool {
        self.service.template(task.revision).singleton
    }

    /// "web.3 on node-1".
    pub fn describe(&self, task: &Task) -> String {
        let slot = self.service.slot_name(task.slot);
        match self.node_of(task) {
            Some(node) => format!("{slot} on {}", node.name()),
            None => slot,
        }
    }

    /// Where a slot is, or is moving to.
    pub fn destination(&self, slot: SlotNo) -> Option<NodeId> {
        let holders =
            self.tasks_in(slot).filter(|it| it.is(Role::Candidate) || it.is(Role::Primary));
        holders.filter(|it| it.node.is_some()).min_by_key(|it| it.role != Role::Candidate)?.node
    }

    pub fn node_facts(&self, task: &Task) -> Option<NodeFacts> {
        let node = self.node_of(task)?;
        Some(NodeFacts { name: node.name().into(), labels: policy::labels(&node.labels) })
    }

    pub fn healthy_slots(&self) -> u32 {
        let healthy = |slot: &&SlotNo| self.primary(**slot).is_some_and(|task| self.is_up(task));
        self.service.slots.keys().filter(healthy).count() as u32
    }

    /// A task with no node yet.
    pub fn new_task(&mut self, slot: SlotNo, revision: RevisionNo, role: Role) -> Task {
        let Service { id, version, rollout, .. } = &self.service;
        self.tasks_made += 1;
        Task {
            // With a time, as a catalog that is put back to an older copy repeats its versions.
            id: mix(&[self.catalog.mesh.0, id.0, *version, rollout.started_at.0, self.tasks_made])
                .into(),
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
            main: Default::default(),
        }
    }

    pub fn put(&mut self, task: Task) {
        self.by_slot.insert((task.slot, task.id));
        self.service.tasks.insert(task.id, task);
    }

    pub fn edit(&mut self, id: TaskId) -> &mut Task {
        &mut self.service.tasks[&id]
    }

    pub fn stop(&mut self, id: TaskId) {
        let task = self.edit(id);
        if task.intent == Intent::Prepare || task.end.is_some() {
            // It never started, or has ended: there is no exit to wait for.
            let ending = task.end.clone();
            self.forget(id, ending);
        } else {
            task.intent = Intent::Stop;
        }
    }

    /// Drops a task's record. With an `ending` it enters the history, which keeps its logs.
    pub fn forget(&mut self, id: TaskId, ending: Option<Ending>) {
        let Some(Task { slot, revision, node, created_at, .. }) = self.service.tasks.remove(&id)
        else {
            return;
        };
        self.by_slot.remove(&(slot, id));
        if let Some((node, ending)) = node.zip(ending) {
            self.changes.ended.push(EndedTask { id, slot, revision, node, created_at, ending });
        }
    }

    /// The policy's answer, now part of the plan; or nothing, and the question goes out.
    pub fn ask(
        &mut self,
        topic: Topic,
        question: impl FnOnce(&Self) -> Question,
    ) -> Option<Answer> {
        let Some(decision) = self.input.decisions.get(&topic) else {
            let question = question(self);
            self.wait(Waiting::Policy(question.hook()));
            self.outcome.questions.push((topic, question));
            return None;
        };
        self.record(decision);
        self.outcome.answered.push(topic);
        Some(decision.answer.clone())
    }

    pub fn record(&mut self, decision: &Decision) {
        if let Some(notice) = decision.failure_notice() {
            self.event(EventKind::Policy, notice);
        }
        self.changes.decisions.push(decision.clone());
    }

    /// Notes that a promise keeps the last answer from being followed.
    pub fn overrule(&mut self, promise: &str) {
        if let Some(decision) = self.changes.decisions.last_mut() {
            decision.overruled = Some(promise.into());
        }
    }

    pub fn event(&mut self, kind: EventKind, message: String) {
        if self.shows_more_events(kind) {
            self.changes.events.push((kind, text::clip(&message, 1024)));
        }
    }

    pub fn shows_more_events(&self, kind: EventKind) -> bool {
        self.changes.events.iter().filter(|(it, _)| *it == kind).count() < EVENTS_PER_PLAN
    }

    /// Only if a webhook wants it, so that a mesh without any stays at its format level.
    pub fn alert(&mut self, kind: AlertKind, message: &str) {
        if self.catalog.webhooks.by_name.values().any(|it| it.kinds.contains(&kind)) {
            self.changes.alerts.entry(kind).or_insert_with(|| text::clip(message, 1024));
        }
    }

    /// No kind of reason is ever left out, as the kinds decide what wakes the supervisor, and whether a
    /// command that waits gives up.
    pub fn wait(&mut self, reason: Waiting) {
        let is_alike = |it: &Waiting| discriminant(it) == discriminant(&reason);
        if self.keeps_waiting(is_alike) && !self.outcome.waiting.contains(&reason) {
            self.outcome.waiting.push(reason);
        }
    }

    /// Whether one more reason of a kind would be kept.
    pub fn keeps_waiting(&self, is_of_kind: impl Fn(&Waiting) -> bool) -> bool {
        self.outcome.waiting.len() < WAITING_SHOWN || !self.outcome.waiting.iter().any(is_of_kind)
    }

    /// Whether `deadline` has come. If not, the supervisor will be woken for it.
    pub fn has_passed(&mut self, deadline: Timestamp) -> bool {
        if deadline > self.now {
            self.outcome.wake_at =
                Some(self.outcome.wake_at.map_or(deadline, |at| at.min(deadline)));
        }
        deadline <= self.now
    }
}
