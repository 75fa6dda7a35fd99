//! Every change that a duty can make to the draft.

use std::{collections::BTreeSet, sync::Arc};

use mesh_core::{
    catalog::state,
    codec::Feature,
    ids::{NodeId, RevisionNo, ServiceId, SlotNo, TaskId},
    model::{
        Binding, Cleanup, EndedTask, Ending, Gate, Incident, Intent, JobState, Judgement,
        Milestone, Replication, Reprieve, Role, Scale, Sleep, Task, TaskState,
    },
    time::Timestamp,
};

use super::Draft;

const INCIDENTS_KEPT: usize = 8;

pub enum TaskEdit {
    /// Adds a task, or gives a pending task its node.
    Put(Task),
    Start(TaskId),
    Stop(TaskId),
    /// The task has ended, and keeps its slot so that nothing starts there again.
    End(TaskId, Ending),
    /// Drops the task. With an ending it enters the history, which keeps its logs.
    Forget(TaskId, Option<Ending>),
    /// A candidate takes its slot over, and the tasks that it replaces are stopped.
    Promote(TaskId),
    /// A primary continues as a task of the rollout's target, which changes only its rules.
    Keep(TaskId),
    SetRole(TaskId, Role),
    SetReprieve(TaskId, Option<Reprieve>),
    /// This many of the task's failures have been handled.
    SetJudged(TaskId, u32),
}

pub enum SlotEdit {
    Add(SlotNo, RevisionNo),
    Remove(SlotNo),
    RemoveAll,
    SetHome(SlotNo, Option<NodeId>),
    CancelReplacement(SlotNo),
}

pub enum RolloutEdit {
    /// Its dependencies are ready.
    OpenGate,
    /// Reopens a rollout that has completed, behind its gate.
    CloseGate,
    BeginStep(BTreeSet<SlotNo>),
    EndStep,
    /// It has no slots left, so its step and its `x-mesh.watch` period no longer apply.
    Interrupt,
    Hold(Timestamp),
    Pause(String),
    /// The incident is numbered when it is recorded.
    Record(Incident),
    Retry(SlotNo),
    Fail {
        slot: SlotNo,
        is_accepted: bool,
    },
    Judge(Judgement),
    BeginWatch,
    Reach(Milestone),
    RollBack(RevisionNo, String),
    Abort(String),
    EndUnstable(String),
    Complete,
    Reopen,
    MarkStable(RevisionNo),
    /// Ends the cleanup, and deletes these revisions.
    CleanUp(Vec<RevisionNo>),
}

pub enum ServiceEdit {
    Scale(u32),
    Binding(ServiceId, Option<Binding>),
    ImageVolumes(RevisionNo, BTreeSet<String>),
    Job(JobState),
    Replication(Option<Arc<Replication>>),
    Sleep(Sleep),
    EndRebalancing,
    Remove,
}

/// One edit, or several to apply in order.
pub trait Edit {
    fn apply_to(self, draft: &mut Draft);
}

impl<E: Edit> Edit for Option<E> {
    fn apply_to(self, draft: &mut Draft) {
        self.into_iter().for_each(|edit| edit.apply_to(draft));
    }
}

impl<E: Edit> Edit for Vec<E> {
    fn apply_to(self, draft: &mut Draft) {
        self.into_iter().for_each(|edit| edit.apply_to(draft));
    }
}

impl<A: Edit, B: Edit> Edit for (A, B) {
    fn apply_to(self, draft: &mut Draft) {
        self.0.apply_to(draft);
        self.1.apply_to(draft);
    }
}

impl Edit for TaskEdit {
    fn apply_to(self, draft: &mut Draft) {
        let tasks = &mut draft.service.tasks;
        match self {
            Self::Put(task) => {
                if let Some(node) = draft.node_of(&task) {
                    draft.volumes.settle(draft.catalog, &draft.service, &task, node);
                }
                let (id, role) = (task.id, task.role);
                draft.by_slot.insert((task.slot, id));
                draft.service.tasks.insert(id, task);
                draft.apply(Self::SetRole(id, role));
            }
            Self::Start(id) => tasks[&id].intent = Intent::Run,
            // It never started or has already ended, so there is no exit to wait for.
            Self::Stop(id) if tasks[&id].intent == Intent::Prepare || tasks[&id].end.is_some() => {
                Self::Forget(id, tasks[&id].end.clone()).apply_to(draft);
            }
            Self::Stop(id) => tasks[&id].intent = Intent::Stop,
            Self::End(id, ending) => {
                let (revision, has_completed) =
                    (tasks[&id].revision, ending.state == TaskState::Completed);
                tasks[&id].end = Some(ending);
                let completed = &mut draft.changes.ran_to_completion;
                if has_completed && !draft.service.is_scheduled() && !completed.contains(&revision)
                {
                    completed.push(revision);
                }
            }
            Self::Forget(id, ending) => {
                let Some(Task { slot, revision, node, created_at, .. }) = tasks.remove(&id) else {
                    return;
                };
                draft.by_slot.remove(&(slot, id));
                if let Some((node, ending)) = node.zip(ending) {
                    let ended = EndedTask { id, slot, revision, node, created_at, ending };
                    draft.changes.ended.push(ended);
                }
            }
            Self::Promote(id) => promote(draft, id),
            Self::Keep(id) => {
                let (task, target) = (&mut tasks[&id], draft.service.rollout.target);
                task.revision = target;
                draft.service.slots.insert(task.slot, target);
            }
            Self::SetRole(id, role) => {
                tasks[&id].role = role;
                // A slot's data is wherever its primary runs.
                let Task { slot, revision, node, .. } = tasks[&id];
                if let (Role::Primary, Some(node)) = (role, node)
                    && draft.service.template(revision).has_local_state()
                {
                    draft.service.homes.insert(slot, node);
                }
            }
            Self::SetReprieve(id, reprieve) => tasks[&id].reprieve = reprieve,
            Self::SetJudged(id, failures) => tasks[&id].judged = failures,
        }
    }
}

fn promote(draft: &mut Draft, id: TaskId) {
    let Task { slot, revision, .. } = draft.service.tasks[&id];
    let outgoing = draft.tasks_in(slot).filter(|it| it.is(Role::Primary) || it.is(Role::Extra));
    let stops = Vec::from_iter(outgoing.map(|it| TaskEdit::Stop(it.id)));
    draft.apply((stops, TaskEdit::SetRole(id, Role::Primary)));
    let service = &mut draft.service;
    service.slots.insert(slot, revision);
    if service.replacements.get(&slot) != Some(&revision) {
        return;
    }
    service.replacements.remove(&slot);
    // A revision with a rotated secret has now fully replaced the stable one. It becomes stable
    // itself, or a rollback would bring the old secret back.
    let before = draft.input.service.slots.get(&slot).copied();
    if before.is_some_and(|it| it != revision && Some(it) == service.newest_stable(None))
        && service.slots.values().all(|it| Some(*it) != before)
    {
        draft.apply(RolloutEdit::MarkStable(revision));
    }
}

impl Edit for SlotEdit {
    fn apply_to(self, Draft { service, .. }: &mut Draft) {
        match self {
            Self::Add(slot, revision) => _ = service.slots.insert(slot, revision),
            Self::Remove(slot) => {
                service.slots.remove(&slot);
                service.rollout.failed.remove(&slot);
            }
            Self::RemoveAll => service.slots.clear(),
            Self::SetHome(slot, Some(node)) => _ = service.homes.insert(slot, node),
            Self::SetHome(slot, None) => _ = service.homes.remove(&slot),
            Self::CancelReplacement(slot) => _ = service.replacements.remove(&slot),
        }
    }
}

impl Edit for RolloutEdit {
    fn apply_to(self, Draft { catalog, now, service, changes, .. }: &mut Draft) {
        let rollout = &mut service.rollout;
        let steps = &mut rollout.steps;
        match self {
            Self::CloseGate => {
                rollout.reopen();
                rollout.set_gate(Gate::Closed);
            }
            Self::OpenGate => {
                steps.hold_until = None;
                rollout.set_gate(Gate::Open);
            }
            Self::BeginStep(batch) => {
                steps.taken += 1;
                (steps.batch, steps.hold_until, steps.resumed) = (batch, None, false);
            }
            Self::EndStep => (steps.batch, steps.last_finished_at) = (BTreeSet::new(), Some(*now)),
            Self::Interrupt => (steps.batch, rollout.replaced_at) = (BTreeSet::new(), None),
            Self::Hold(until) => steps.hold_until = Some(until),
            Self::Pause(reason) => rollout.pause(reason, catalog.has(Feature::RolloutControl)),
            Self::Record(incident) => {
                let number = rollout.incidents.last().map_or(1, |last| last.number + 1);
                rollout.incidents.push_bounded(Incident { number, ..incident }, INCIDENTS_KEPT);
            }
            Self::Retry(slot) => {
                *rollout.retries.entry(slot).or_default() += 1;
                rollout.failed.remove(&slot);
            }
            Self::Fail { slot, is_accepted } => {
                rollout.failed.insert(slot);
                rollout.is_accepted = is_accepted;
            }
            Self::Judge(judgement) => rollout.judgement = judgement,
            Self::BeginWatch => _ = rollout.replaced_at.get_or_insert(*now),
            Self::Reach(milestone) => rollout.reached = rollout.reached.max(milestone),
            Self::RollBack(revision, reason) => {
                let is_judged = state::is_judged(catalog, service);
                service.rollout.turn_back(Some(revision), reason, is_judged, catalog.index, *now);
            }
            Self::Abort(reason) => rollout.abort(reason, catalog.index),
            Self::EndUnstable(reason) => rollout.end_unstable(reason, catalog.index),
            Self::Complete => rollout.complete(),
            Self::Reopen => rollout.reopen(),
            Self::MarkStable(revision) => {
                changes.stable = Some(revision);
                // So that this plan's cleanup no longer protects the previous stable revision.
                service.revisions[&revision].stable_at = Some(catalog.index + 1);
            }
            Self::CleanUp(deleted) => {
                rollout.set_cleanup(Cleanup::Done);
                changes.deleted_revisions = deleted;
            }
        }
    }
}

impl Edit for ServiceEdit {
    fn apply_to(self, Draft { service, changes, .. }: &mut Draft) {
        match self {
            Self::Scale(to) => (service.scale, *changes.replicas) = (Scale::Replicas(to), Some(to)),
            Self::Binding(consumer, Some(binding)) => {
                _ = service.bindings.insert(consumer, binding)
            }
            Self::Binding(consumer, None) => _ = service.bindings.remove(&consumer),
            Self::ImageVolumes(revision, paths) => {
                service.record_image_volumes(revision, &paths);
                changes.image_volumes.insert(revision, paths);
            }
            Self::Job(job) => *service.job = job,
            Self::Replication(replication) => *service.replication = replication,
            Self::Sleep(sleep) => *service.sleep = sleep,
            Self::EndRebalancing => service.rebalancing = false,
            Self::Remove => changes.removed = true,
        }
    }
}
