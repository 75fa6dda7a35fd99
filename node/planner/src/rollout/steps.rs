//! Taking a rollout's steps, as fast as the `pace` policy allows, and ending it after the last.

use std::{
    collections::BTreeSet,
    ops::ControlFlow::{Break, Continue},
};

use mesh_core::{
    catalog::{state, view},
    ids::{RevisionNo, SlotNo},
    model::{Course, Milestone, Phase, PlanEvent, Role, Scale, Task, TaskState},
    policy::Topic,
    text,
};

use super::{
    pace,
    progress::{SlotProgress, awaits_judge, is_on_probation, slot_progress, watch_end},
};
use crate::{Draft, Outbox, RolloutEdit, TaskEdit, Waiting, replication::gates};

/// Reopens a finished rollout when a global slot's node comes back, or when a revision that was
/// deployed with no replicas gets some and must be judged.
pub fn reopen(draft: &Draft) -> Option<RolloutEdit> {
    use SlotProgress::{Due, Failed, Unreachable};
    let rollout = draft.rollout();
    let is_unjudged = rollout.phase() == Phase::Completed && draft.needs_pass();
    let is_unfinished = |(slot, revision): (&SlotNo, &RevisionNo)| match *revision == rollout.target
    {
        true => is_unjudged && !matches!(slot_progress(draft, *slot), Unreachable | Failed),
        false => slot_progress(draft, *slot) == Due,
    };
    let reopens = rollout.went_through() && draft.service.slots.iter().any(is_unfinished);
    reopens.then_some(RolloutEdit::Reopen)
}

/// Reports a rollout that is paused, or has lost all its slots.
pub fn report_halt(Draft { service, .. }: &Draft, out: &mut Outbox) -> Option<RolloutEdit> {
    let (rollout, revision) = (&service.rollout, service.rollout.target);
    if rollout.phase() == Phase::Paused {
        let reason = rollout.full_reason().unwrap_or_default();
        out.wait(Waiting::Resume { service: service.name.clone(), reason });
    }
    view::rollouts::has_interrupted_update(service).then(|| {
        out.wait_first(match *service.is_suspended {
            true => Waiting::Unsuspend { service: service.name.clone(), revision },
            false => Waiting::Replicas(revision),
        });
        RolloutEdit::Interrupt
    })
}

/// Works on the step in progress, and ends it once all its slots are done. While the rollout is
/// paused, its new tasks keep running, but replace no old one.
pub fn continue_step(
    draft: &Draft,
    relocating: &BTreeSet<SlotNo>,
    out: &mut Outbox,
) -> (Vec<TaskEdit>, Option<RolloutEdit>) {
    let rollout = draft.rollout();
    if !rollout.is_active() || rollout.is_gated() || rollout.steps.batch.is_empty() {
        return Default::default();
    }
    let (mut edits, mut is_over, on_probation) = (Vec::new(), true, is_on_probation(draft));
    for &slot in rollout.steps.batch.iter().filter(|it| draft.service.slots.contains_key(*it)) {
        if let Some(task) = draft.tasks_in(slot).find(|task| draft.is_stopping(task)) {
            out.wait(draft.awaited_exit(task));
            is_over = false;
        }
        match slot_progress(draft, slot) {
            SlotProgress::Due if relocating.contains(&slot) => {}
            SlotProgress::Due => edits.extend(add_candidate(draft, slot)),
            SlotProgress::Underway => wait_for(draft, slot, out),
            SlotProgress::Up if on_probation => wait_for(draft, slot, out),
            _ => continue,
        }
        is_over = false;
    }
    (edits, is_over.then_some(RolloutEdit::EndStep))
}

fn add_candidate(draft: &Draft, slot: SlotNo) -> impl Iterator<Item = TaskEdit> {
    let task = draft.new_task(slot, draft.rollout().target, Role::Candidate);
    draft.candidate(slot).map(|it| TaskEdit::Stop(it.id)).into_iter().chain([TaskEdit::Put(task)])
}

fn wait_for(draft: &Draft, slot: SlotNo, out: &mut Outbox) {
    let Some(task) = draft.candidate(slot).or(draft.primary(slot)) else { return };
    let (slot, is_job) = (draft.slot_name(task), draft.service.settings.must_complete);
    match draft.state(task) {
        // Placement reports the reason.
        TaskState::Pending => {}
        TaskState::Running if is_job => out.wait(Waiting::Completion { slot }),
        // The step waits for the judge.
        TaskState::Running if draft.is_proven(task) => {}
        TaskState::Running => out.wait(Waiting::Monitor { slot }),
        _ => out.wait(draft.awaited_health(task)),
    }
}

/// Between steps: begins the next one, or ends the rollout if no slot is due.
pub fn advance(
    draft: &Draft,
    relocating: &BTreeSet<SlotNo>,
    out: &mut Outbox,
) -> (Vec<TaskEdit>, Vec<RolloutEdit>) {
    let rollout = draft.rollout();
    let is_between_steps =
        rollout.phase() == Phase::Running && !rollout.is_gated() && rollout.steps.batch.is_empty();
    if !is_between_steps
        || view::rollouts::has_interrupted_update(&draft.service)
        || awaits_judge(draft)
        || gates::holds_rollout(draft)
    {
        return Default::default();
    }
    let slots = Vec::from_iter(draft.slots().map(|slot| (slot, slot_progress(draft, slot))));
    let mut due = Vec::from_iter(slots_at(&slots, SlotProgress::Due));
    if due.is_empty() {
        return (Vec::new(), conclude(draft, &slots, out));
    }
    // Broken slots go first, because replacing them takes nothing down.
    due.sort_by_key(|slot| draft.is_sound(*slot));
    let limit = gates::limit_step(draft, &mut due);
    match pace::of_step(draft, &due, out) {
        Continue(_) if let Some(edits) = keep_tasks(draft) => return edits,
        Continue(count) => due.truncate(count.min(limit)),
        Break(halt) => return (Vec::new(), Vec::from_iter(halt)),
    }
    let free = due.iter().filter(|slot| !relocating.contains(slot));
    let tasks = free.flat_map(|slot| add_candidate(draft, *slot)).collect();
    (tasks, vec![RolloutEdit::BeginStep(due.into_iter().collect())])
}

/// Moves every working task to the target, if that differs from theirs only in its ingress rules.
/// No new code runs, so there is nothing to judge, and the target is as stable as they are.
fn keep_tasks(draft: &Draft) -> Option<(Vec<TaskEdit>, Vec<RolloutEdit>)> {
    let Draft { catalog, service, .. } = draft;
    let is_stable = |it: &&Task| service.revisions[&it.revision].stable_at.is_some();
    let due = draft.slots().filter(|it| slot_progress(draft, *it) == SlotProgress::Due);
    let kept = Vec::from_iter(due.filter_map(|it| draft.primary(it)).filter(|task| {
        draft.trouble(task).is_none()
            && (is_stable(task) || !draft.needs_pass())
            && view::rule_changes::can_keep_running(catalog, service, task, draft.needs_pass())
    }));
    let stable =
        kept.iter().any(is_stable).then_some(RolloutEdit::MarkStable(service.rollout.target));
    let tasks = Vec::from_iter(kept.iter().map(|it| TaskEdit::Keep(it.id)));
    (!tasks.is_empty()).then(|| (tasks, Vec::from_iter(stable)))
}

fn slots_at(slots: &[(SlotNo, SlotProgress)], at: SlotProgress) -> impl Iterator<Item = SlotNo> {
    slots.iter().filter(move |(_, progress)| *progress == at).map(|(slot, _)| *slot)
}

/// Ends the rollout once every slot is proven or has failed, and the old tasks are gone.
fn conclude(draft: &Draft, slots: &[(SlotNo, SlotProgress)], out: &mut Outbox) -> Vec<RolloutEdit> {
    let (service, rollout, target) = (&draft.service, draft.rollout(), draft.rollout().target);
    let (mut edits, mut is_over) = (Vec::new(), true);
    for (slot, progress) in slots {
        match progress {
            SlotProgress::Underway | SlotProgress::Up => wait_for(draft, *slot, out),
            // One dead host must not hold up every deploy of a global service.
            SlotProgress::Unreachable if service.scale != Scale::Global => {}
            _ => continue,
        }
        is_over = false;
    }
    let stopping = draft.tasks_where(|task| draft.is_stopping(task));
    stopping.iter().for_each(|task| out.wait(draft.awaited_exit(task)));
    if !is_over || !stopping.is_empty() {
        return edits;
    }
    let is_proven = slots_at(slots, SlotProgress::Proven).next().is_some();
    if is_proven
        && !service.settings.watch.is_zero()
        && view::rollouts::is_being_judged(draft.catalog, service)
    {
        // `x-mesh.watch` keeps the rollout open until the judge has answered after its end.
        edits.push(RolloutEdit::BeginWatch);
        let end = watch_end(draft, rollout.replaced_at.unwrap_or(draft.now));
        if draft.input.decisions.get(&Topic::Judge).is_none_or(|it| it.at < end) {
            return edits;
        }
    }
    if let Some(reason) = shortfall(draft, slots, is_proven) {
        out.event(PlanEvent::Unstable(target, reason.as_str().into()));
        edits.push(RolloutEdit::EndUnstable(reason));
    } else {
        let event = if rollout.goes_back() { PlanEvent::RolledBack } else { PlanEvent::RolledOut };
        out.event(event(target));
        edits.push(RolloutEdit::Complete);
        edits.extend(is_proven.then_some(RolloutEdit::MarkStable(target)));
    }
    edits
}

/// Why a rollout that has visited every slot is still not a success.
fn shortfall(draft: &Draft, slots: &[(SlotNo, SlotProgress)], is_proven: bool) -> Option<String> {
    let (service, rollout) = (&draft.service, draft.rollout());
    let unreached = slots_at(slots, SlotProgress::Unreachable)
        .filter_map(|slot| draft.catalog.nodes.get(service.homes.get(&slot)?));
    let lost =
        Vec::from_iter(unreached.filter(|it| it.changed_at > rollout.id).map(|it| it.name()));
    if !lost.is_empty() {
        return Some(format!(
            "these nodes were lost before they were updated: {}",
            text::list(lost)
        ));
    }
    let (failed, total) = (rollout.failed.len(), slots.len());
    let allowed = if rollout.is_accepted { 1.0 } else { service.config().max_failure_ratio };
    (failed > 0 && (!is_proven || failed as f64 / total as f64 > allowed))
        .then(|| format!("{failed} of {} failed", text::count(total, "slot")))
}

/// Records what other services need to know, and cannot tell from the tasks in the catalog.
pub fn record_progress(draft: &Draft) -> Option<RolloutEdit> {
    let (service, rollout) = (&draft.service, draft.rollout());
    let (target, is_initial) = (rollout.target, rollout.course == Course::Initial);
    let all = |test: &dyn Fn(&Task) -> bool| {
        let passes = |slot| draft.primary(slot).is_some_and(|it| it.revision == target && test(it));
        !service.slots.is_empty() && draft.slots().all(passes)
    };
    if rollout.is_active() {
        let has_started = |task: &Task| {
            draft.report(task).is_some_and(|it| it.pid.is_some() || it.exit.is_some())
        };
        return match is_initial && !service.bindings.is_empty() {
            true if all(&|task| draft.is_up(task)) => Some(RolloutEdit::Reach(Milestone::Healthy)),
            true if all(&has_started) => Some(RolloutEdit::Reach(Milestone::Started)),
            _ => None,
        };
    }
    // The revision was deployed with no replicas, or its first deploy recovered after all.
    let never_failed = |task: &Task| draft.report(task).is_some_and(|it| it.failures == 0);
    let is_newly_stable = service.revisions[&target].stable_at.is_none()
        && (rollout.phase() == Phase::Completed || !state::is_judged(draft.catalog, service))
        && !draft.needs_pass()
        && all(&|task| draft.is_proven(task) && (is_initial || never_failed(task)));
    is_newly_stable.then_some(RolloutEdit::MarkStable(target))
}
