//! The runs of a scheduled service.
//!
//! The plan that begins a run also marks its tick as handled. Only one plan can apply to a version
//! of the record, so no tick runs twice, whichever node supervises.

use std::time::Duration;

use mesh_core::{
    ids::{RevisionNo, SlotNo},
    model::{
        AlertKind, Intent, JobState, Missed, Overlap, Phase, PlanEvent, RUNS_KEPT, Role, Run,
        RunResult, Scale, Schedule, Task, TaskState,
    },
    text,
    time::Timestamp,
};

use crate::{Draft, Outbox, RolloutEdit, SlotEdit, TaskEdit, slots};

/// A tick that is noticed later than this counts as missed. A supervisor fails over much faster.
const LATE: Duration = Duration::from_secs(60);

/// A run to begin now. One that was triggered or queued has no tick.
pub struct Start {
    tick: Option<Timestamp>,
    revision: RevisionNo,
}

/// A rollout has no tasks to replace, so it completes at once. The next run uses its revision.
pub fn adopt_target(draft: &Draft, out: &mut Outbox) -> Option<RolloutEdit> {
    let rollout = draft.rollout();
    (rollout.phase() == Phase::Running && !rollout.is_gated()).then(|| {
        out.event(PlanEvent::NextRunUses(rollout.target));
        RolloutEdit::Complete
    })
}

/// Replaces the run's tasks whose node was lost or drained before they started.
pub fn replace_unstartable(draft: &Draft) -> Vec<TaskEdit> {
    let service = &draft.service;
    if service.job.running().is_none() || service.is_stopped() || service.scale == Scale::Global {
        return Vec::new();
    }
    let is_waiting = |it: &Task| it.intent == Intent::Prepare && it.end.is_none();
    let has_no_node = |it: &Task| draft.is_on_lost_node(it) || draft.must_leave_node(it);
    let replace = |it: &Task| {
        [TaskEdit::Stop(it.id), TaskEdit::Put(draft.new_task(it.slot, it.revision, Role::Primary))]
    };
    let stranded = draft.tasks_where(|it| is_waiting(it) && has_no_node(it));
    stranded.into_iter().flat_map(replace).collect()
}

/// Ends the current run if it is over.
pub fn watch_run(
    draft: &Draft,
    schedule: &Schedule,
    job: &mut JobState,
    out: &mut Outbox,
) -> (Vec<SlotEdit>, Option<RolloutEdit>) {
    let Some(run) = job.runs.last_mut().filter(|it| it.result == RunResult::Running) else {
        return Default::default();
    };
    if draft.service.is_stopped() {
        end_run(run, RunResult::Stopped, Some("the service was stopped".into()), draft.now, out);
        return Default::default();
    }
    let error = draft.slots().find_map(|slot| failure(draft, slot));
    let has_completed = |slot| {
        let end = draft.primary(slot).and_then(|it| it.end.as_ref());
        end.is_some_and(|it| it.state == TaskState::Completed)
    };
    if draft.slots().all(|slot| has_completed(slot) || failure(draft, slot).is_some()) {
        let error = error.or(run.error.take());
        let result = if error.is_some() { RunResult::Failed } else { RunResult::Succeeded };
        end_run(run, result, error, draft.now, out);
        let is_newly_stable = result == RunResult::Succeeded
            && run.revision == draft.rollout().target
            && draft.service.newest_stable(None) != Some(run.revision);
        return (Vec::new(), is_newly_stable.then_some(RolloutEdit::MarkStable(run.revision)));
    }
    // A slot whose task is gone must not get another while the rest of the run goes on.
    let empty = draft.slots().filter(|slot| draft.primary(*slot).is_none());
    let removed = Vec::from_iter(empty.map(SlotEdit::Remove));
    if !removed.is_empty() {
        run.error = error;
    }
    if let Some(timeout) = schedule.timeout.filter(|it| out.has_passed(run.started_at + *it)) {
        let error = format!("the run did not end within {}", text::duration(timeout));
        end_run(run, RunResult::Failed, Some(error), draft.now, out);
    }
    (removed, None)
}

fn failure(draft: &Draft, slot: SlotNo) -> Option<String> {
    let Some(task) = draft.primary(slot) else {
        return Some(format!("{} was stopped with its node", draft.service.slot_name(slot)));
    };
    let trouble = match draft.state(task) {
        // It may have done some or all of its work, so it is not retried elsewhere.
        _ if draft.is_on_lost_node(task) => "was lost with its node".into(),
        TaskState::Running => return None,
        _ => draft.trouble(task)?,
    };
    Some(format!("{} {trouble}", draft.describe(task)))
}

fn end_run(
    run: &mut Run,
    result: RunResult,
    error: Option<String>,
    now: Timestamp,
    out: &mut Outbox,
) {
    (run.result, run.ended_at) = (result, Some(now));
    run.error = error.map(|it| text::clip(&it, 512));
    if let Some(error) = &run.error {
        let event = PlanEvent::RunEnded(run.number, result, error.into());
        if result == RunResult::Failed {
            out.alert(AlertKind::JobFailed, event.clone());
        }
        out.event(event);
    }
}

pub fn clear_slots(draft: &Draft) -> (Vec<SlotEdit>, Vec<TaskEdit>) {
    let replacements = draft.service.replacements.keys().copied().map(SlotEdit::CancelReplacement);
    let stops = draft.stop_where(|it| it.intent != Intent::Stop);
    (replacements.chain([SlotEdit::RemoveAll]).collect(), stops)
}

/// Handles the latest tick, as `missed` and `overlap` say, and returns the run to begin, if any.
pub fn follow_ticks(
    draft: &Draft,
    schedule: &Schedule,
    job: &mut JobState,
    out: &mut Outbox,
) -> Option<Start> {
    if draft.service.is_stopped() {
        job.queued = None;
        return None;
    }
    let (now, zone) = (draft.now, draft.catalog.settings.time_zone.as_deref());
    let ticks = schedule.ticks(zone).ok()?;
    ticks.after(now.max(job.handled_until)).into_iter().for_each(|next| out.wake_at(next));
    let revision = slots::revision_for_new_slots(draft)?;
    let mut due = ticks.latest(job.handled_until, now);
    job.handled_until = due.unwrap_or(job.handled_until);
    let is_late = due.is_some_and(|tick| now.since(tick) > LATE);
    if let Some(tick) = due.take_if(|_| is_late && schedule.missed == Missed::Skip) {
        out.event(PlanEvent::RunMissed(tick));
    }
    let running = job.runs.last_mut().filter(|it| it.result == RunResult::Running);
    if let Some((tick, run)) = due.zip(running) {
        match schedule.overlap {
            Overlap::Replace => {
                end_run(run, RunResult::Stopped, Some("the next run replaced it".into()), now, out);
            }
            // A late tick is queued instead: after an outage, the run may have ended long before
            // the tick, and its node has not reported that yet.
            Overlap::Skip if !is_late => {
                run.skipped = run.skipped.saturating_add(1);
                if let Run { number, skipped: 1, .. } = *run {
                    out.event(PlanEvent::RunsSkipped(tick, number));
                }
            }
            _ => _ = job.queued.get_or_insert(draft.catalog.index),
        }
    }
    let is_wanted = due.is_some() || job.queued.is_some();
    (is_wanted && job.running().is_none()).then_some(Start { tick: due, revision })
}

pub fn begin_run(
    draft: &Draft,
    schedule: &Schedule,
    Start { tick, revision }: Start,
    job: &mut JobState,
) -> Vec<SlotEdit> {
    let mut edits = Vec::new();
    let slots = match draft.service.scale {
        Scale::Global => slots::global_slots(draft, &mut edits),
        Scale::Replicas(count) => (1..=schedule.replicas.unwrap_or(count)).collect(),
    };
    job.runs.push(Run {
        number: job.runs.last().map_or(1, |last| last.number + 1),
        revision,
        tick,
        request: job.queued.take(),
        started_at: draft.now,
        ended_at: None,
        result: RunResult::Running,
        error: slots.is_empty().then(|| "the service has no replicas, or no node fits".into()),
        skipped: 0,
    });
    job.runs.drain(..job.runs.len().saturating_sub(RUNS_KEPT));
    edits.extend(slots.into_iter().map(|slot| SlotEdit::Add(slot, revision)));
    edits
}
