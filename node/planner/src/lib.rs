//! A supervisor's decisions: from a service's record, its agents' reports and the time, to a plan.
//!
//! Each duty is a module of functions that read a [`Draft`] of the record and return edits, so a
//! signature shows which parts of the record a function can change. Only this file applies those
//! edits, and the plan is the difference between the record and the final draft. Events, reasons
//! for waiting and questions for policies go to the [`Outbox`].
//!
//! [`plan`] keeps nothing between calls. A duty that needs a policy's answer or a command's result
//! asks for it and changes nothing; the caller gets the answer and plans again.

mod answers;
mod bindings;
mod data;
mod draft;
mod failover;
mod health;
mod lifecycle;
mod outbox;
mod placement;
mod readings;
mod relocation;
mod removal;
mod replacements;
mod replication;
mod rollout;
mod scaling;
mod schedule;
mod sidecars;
mod sleep;
mod slots;
mod status;
pub mod tasks;
mod waiting;

pub use answers::{Answers, Premise};
pub use bindings::{COMMANDS_AT_ONCE, variable};
pub use draft::{AttemptId, Input};
use draft::{Draft, RolloutEdit, ServiceEdit, SlotEdit, TaskEdit};
use mesh_core::model::{Schedule, Task};
use outbox::Outbox;
pub use outbox::{BindingCommand, Outcome};
pub use relocation::{DrainPreview, preview_drain};
pub use replication::ReplicationWait;
use rollout::{candidates, cleanup, dependencies, failures, judge, steps};
pub use status::Sources;
pub use waiting::{UnfitNodes, Waiting};

pub fn plan(input: &Input) -> Outcome {
    let (mut draft, mut out) = (Draft::new(input), Outbox::new(input));
    run_duties(&mut draft, &mut out);
    out.finish(draft)
}

/// Every duty sees the edits of those before it. The comments say why the order matters.
fn run_duties(draft: &mut Draft, out: &mut Outbox) {
    let schedule = draft.input.service.settings.schedule.as_ref();

    // 1. Record what the agents report. Data comes first: once a task is forgotten or relocated,
    //    nothing shows which node has its slot's volumes.
    draft.apply(data::record_image_volumes(draft));
    draft.apply(data::record_homes(draft));
    draft.apply(data::forget_removed_homes(draft));
    draft.apply(lifecycle::retire_ended(draft, out));

    // 2. Bindings come before removal, because `unbind` runs in a task that removal would stop.
    draft.apply(bindings::reconcile(draft, out));
    if removal::can_begin(draft, out) {
        draft.apply(removal::stop_tasks(draft));
        return draft.apply(removal::complete(draft, out));
    }

    // 3. Settle which task holds each slot, since scaling and rollouts count those tasks. A
    //    scheduled run is never rescheduled: its lost task may already have done its work. Its
    //    volumes can still fail over, for the next run.
    //    The primary is settled first: that decides which copies may be stopped or left behind.
    draft.apply(replication::follow_recipe(draft));
    draft.apply(replication::advance(draft, out));
    draft.apply(data::stop_for_volume_move(draft));
    draft.apply(sidecars::follow_main_scale(draft));
    if schedule.is_none() {
        for task in failover::duplicates(draft) {
            draft.apply(failover::resolve_duplicate(draft, &task, out));
        }
        draft.apply(failover::stop_replaced_on_wiped_hosts(draft));
        let has_standby =
            |it: &Task| failover::awaited_set(draft.catalog, &draft.service, it).is_some();
        draft.apply(failover::handle_lost_tasks(draft, has_standby, out));
        draft.apply(sidecars::stop_orphans(draft));
        draft.apply(sidecars::follow_successors(draft));
    }
    draft.apply(failover::await_failover(draft, out));

    // 4. Decide which slots exist, and at which revision. Dependencies come first, because a new
    //    slot gets the target revision only once they are ready.
    draft.apply(sleep::advance(draft, out));
    draft.apply(rollout::pace::close_gate(draft));
    draft.apply(dependencies::await_ready(draft, out));
    if let Some(schedule) = schedule {
        follow_schedule(draft, schedule, out);
    } else {
        draft.apply(scaling::autoscale(draft, out));
        draft.apply(slots::resize(draft, out));
        roll_out(draft, out);
        // After the rollout: a slot has one candidate at a time, and the rollout has priority.
        draft.apply(replacements::unblock(draft, out));
        draft.apply(replacements::begin(draft));
    }

    // 5. Place the tasks that the steps above created. They get the free capacity before any
    //    relocation does, because a task that is relocated is still running.
    draft.apply(slots::fill_empty(draft));
    draft.apply(placement::place_pending(draft, out));
    if schedule.is_some() {
        // Each run is placed afresh, and finishes where it started.
        draft.apply(ServiceEdit::EndRebalancing);
    } else {
        draft.apply(relocation::evacuate(draft, out));
        draft.apply(relocation::watch(draft, out));
        draft.apply(relocation::rebalance(draft, out));
    }

    // 6. Start tasks only now that every task that they must wait for has been told to stop.
    draft.apply(lifecycle::start_prepared(draft, out));

    // 7. Report on the result. Cleanup is last, because it must know the newest stable revision
    //    and every revision that is still in use.
    lifecycle::report_unreachable(draft, out);
    if schedule.is_none() {
        draft.apply(steps::record_progress(draft));
    }
    draft.apply(failures::report_outside_rollout(draft, out));
    draft.apply(cleanup::delete_old_revisions(draft, out));
}

fn roll_out(draft: &mut Draft, out: &mut Outbox) {
    // Failures and the judge come first, so that a rollout that they end touches no further slot.
    // Failures go one at a time, because each question depends on the answer before it.
    let mut awaits_policy = false;
    for task in failures::watched_tasks(draft) {
        let Some(edits) = failures::handle(draft, &task, out) else {
            awaits_policy = true;
            break;
        };
        draft.apply(edits);
    }
    let verdict = judge::follow_answer(draft, out);
    let is_recorded = !verdict.is_empty();
    draft.apply(verdict);
    judge::ask(draft, is_recorded, out);

    // A rollback stops no task until the nodes have taken the traffic off the failed revision.
    draft.apply(judge::await_withdrawal(draft, out));
    if draft.rollout().is_withdrawing() {
        return;
    }

    // Candidates that must go are stopped before any is promoted, and promotions can end a step.
    draft.apply(candidates::stop_stale(draft));
    let (stops, relocating) = relocation::give_way(draft, out);
    draft.apply(stops);
    if !awaits_policy {
        draft.apply(candidates::promote_ready(draft));
    }
    draft.apply(steps::reopen(draft));
    draft.apply(steps::report_halt(draft, out));
    if !awaits_policy {
        draft.apply(steps::continue_step(draft, &relocating, out));
        draft.apply(steps::advance(draft, &relocating, out));
    }
}

/// A scheduled service has slots only during a run. One run ends before the next tick is handled,
/// so that the two do not count as overlapping.
fn follow_schedule(draft: &mut Draft, schedule: &Schedule, out: &mut Outbox) {
    let mut job = draft.service.job.0.clone();
    draft.apply(schedule::adopt_target(draft, out));
    draft.apply(schedule::replace_unstartable(draft));
    draft.apply(schedule::watch_run(draft, schedule, &mut job, out));
    let start = schedule::follow_ticks(draft, schedule, &mut job, out);
    if job.running().is_none() {
        draft.apply(schedule::clear_slots(draft));
    }
    draft.apply(start.map(|start| schedule::begin_run(draft, schedule, start, &mut job)));
    draft.apply(ServiceEdit::Job(job));
}
