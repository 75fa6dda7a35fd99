//! Task failures. During a rollout `on-failure` decides what follows; otherwise they are reported.

use std::{cell::LazyCell, time::Duration};

use mesh_core::{
    catalog::{state, view},
    codec::Feature,
    ids::RevisionNo,
    model::{
        AlertKind, Course, EventKind, Failure, Incident, PlanEvent, Revision, Role, Task, TaskState,
    },
    policy::{
        Action, Answer, Cause, Context, FailureQuestion, PastFailure, Question, RevisionHealth,
        Topic,
    },
};

use super::progress::watch_end;
use crate::{
    Draft, Outbox, RolloutEdit, TaskEdit, Waiting,
    placement::{Scope, Wave},
    readings,
};

/// Per slot and rollout. A new task has no backoff, so `retry` needs a limit.
const MAX_RETRIES: u32 = 10;
/// A task's first few failures each cause an event. Later ones are merged, for up to `QUIET`.
const FAILURES_REPORTED: u32 = 3;
const QUIET: Duration = Duration::from_secs(300);
/// A task that fails again within this time is in a crash loop.
const SHORT_RUN: Duration = Duration::from_secs(60);

/// The tasks whose failures go to `on-failure`.
pub fn watched_tasks(draft: &Draft) -> Vec<Task> {
    let rollout = draft.rollout();
    // During `x-mesh.watch`, the judge weighs failures instead.
    let is_left_to_judge = state::is_judged(draft.catalog, &draft.service)
        && rollout.replaced_at.is_some_and(|at| draft.now < watch_end(draft, at));
    if !rollout.is_active() || is_left_to_judge {
        return Vec::new();
    }
    let holds_slot = |it: &Task| it.is(Role::Primary) || it.is(Role::Candidate);
    draft.tasks_where(|it| holds_slot(it) && rollout.owns(it)).into_iter().cloned().collect()
}

/// Handles the task's latest failure, if that is new. Returns `None` until the policy has answered.
pub fn handle(
    draft: &Draft,
    task: &Task,
    out: &mut Outbox,
) -> Option<(Vec<TaskEdit>, Vec<RolloutEdit>)> {
    let (rollout, slot) = (draft.rollout(), task.slot);
    // An earlier failure in this plan may have ended the rollout, or turned it back.
    let is_watched = rollout.is_active() && rollout.owns(task);
    let Some((count, failure)) = is_watched.then(|| new_failure(draft, task, out)).flatten() else {
        return Some(Default::default());
    };
    let (mut tasks, mut edits) = (vec![TaskEdit::SetJudged(task.id, count)], Vec::new());
    if !counts_against_rollout(draft, task, &failure) {
        if rollout.course == Course::Initial {
            edits.push(record_incident(draft, task, failure, out));
            alert_if_looping(draft, task, out);
        }
        return Some((tasks, edits));
    }
    let failed = rollout.failed.len() + usize::from(!rollout.failed.contains(&slot));
    let topic = Topic::Failure { task: task.id, failed, rolling_back: rollout.goes_back() };
    let answer @ Answer { action, reason, .. } =
        out.ask(draft, topic, |context| question(draft, context, task, &failure, failed))?;
    edits.push(record_incident(draft, task, failure, out));
    if *action == Action::Retry && rollout.retries.get(&slot) < Some(&MAX_RETRIES) {
        out.event(PlanEvent::Retrying(draft.slot_name(task).into(), reason.into()));
        tasks.push(TaskEdit::Stop(task.id));
        edits.push(RolloutEdit::Retry(slot));
    } else {
        edits.push(RolloutEdit::Fail { slot, is_accepted: *action == Action::Accept });
        match action {
            Action::Continue | Action::Accept => {
                out.event(PlanEvent::Continuing(reason.into()));
            }
            _ => edits.push(give_up(draft, answer, out)),
        }
    }
    Some((tasks, edits))
}

/// For when the judge ends a rollout, so that the user who deployed it sees its failures.
pub fn record_unhandled(draft: &Draft, out: &mut Outbox) -> Vec<RolloutEdit> {
    let tasks = draft.tasks_where(|it| draft.rollout().owns(it) && it.node.is_some());
    let record = |task| Some(record_incident(draft, task, new_failure(draft, task, out)?.1, out));
    tasks.into_iter().filter_map(record).collect()
}

/// The task's failure count and its latest failure, if the rollout has not handled that yet.
fn new_failure(draft: &Draft, task: &Task, out: &mut Outbox) -> Option<(u32, Failure)> {
    if task.node.is_none() {
        let deadline = task.created_at + draft.service.settings.start_timeout;
        if draft.rollout().failed.contains(&task.slot) || !out.has_passed(deadline) {
            return None;
        }
        let mut wave = Wave::new(draft.clone());
        return wave.best_node(task, Scope::AnyNode).is_none().then(|| {
            let message = format!("fits on no node: {}", wave.unfit_nodes(task, Scope::AnyNode));
            (0, Failure::new(Cause::Unschedulable, message))
        });
    }
    if let Some(end) = &task.end {
        // Its agent may be gone by now, so only the catalog's record counts.
        let is_new = end.state == TaskState::Failed && task.judged != u32::MAX;
        return is_new.then(|| (u32::MAX, end.failure.clone().unwrap_or_default()));
    }
    let report = draft.report(task).filter(|report| report.failures > task.judged)?;
    Some((report.failures, report.last_failure.clone()?))
}

fn counts_against_rollout(draft: &Draft, task: &Task, failure: &Failure) -> bool {
    match failure.cause {
        _ if draft.trouble(task).is_some() => true,
        Cause::CannotStart | Cause::StartTimeout | Cause::Unschedulable => true,
        // On a first deploy, the task may only be waiting for its database.
        _ if draft.rollout().course == Course::Initial => false,
        Cause::Exited => true,
        Cause::Unhealthy => failure.healthy_for.is_none_or(|time| time < draft.service.monitor()),
    }
}

fn record_incident(draft: &Draft, task: &Task, failure: Failure, out: &mut Outbox) -> RolloutEdit {
    let (name, &Task { id, slot, revision, .. }) = (draft.describe(task), task);
    out.event(PlanEvent::TaskFailed(name.into(), revision, failure.message.as_str().into()));
    let node = draft.node_of(task).map(|node| node.name().into());
    RolloutEdit::Record(Incident { number: 0, task: id, slot, revision, node, failure })
}

/// Rolls back if the answer asks for that and it is possible, and otherwise aborts.
pub fn give_up(draft: &Draft, answer: &Answer, out: &mut Outbox) -> RolloutEdit {
    let reason = answer.reason.clone();
    let objection = match (answer.action, rollback_target(draft)) {
        (Action::Rollback, Ok(revision)) => {
            out.event(PlanEvent::RollingBack(revision, reason.as_str().into()));
            return RolloutEdit::RollBack(revision, reason);
        }
        (Action::Rollback, Err(objection)) => objection.into(),
        (Action::Retry, _) => format!("a slot is retried at most {MAX_RETRIES} times"),
        _ => return abort(reason, out),
    };
    out.overrule(&objection);
    abort(format!("{reason}; overruled, because {objection}"), out)
}

pub fn abort(reason: String, out: &mut Outbox) -> RolloutEdit {
    out.event(PlanEvent::Aborted(reason.as_str().into()));
    RolloutEdit::Abort(reason)
}

fn rollback_target(Draft { catalog, service, .. }: &Draft) -> Result<RevisionNo, &'static str> {
    if service.rollout.goes_back() {
        return Err("a rollback is never rolled back");
    }
    let stable = view::rollouts::stable_before_release(catalog, service);
    let stable = stable.or_else(|| service.newest_stable(Some(service.rollout.target)));
    let stable = stable.ok_or("there is no stable revision to roll back to")?;
    if service.revisions[&stable].ran_to_completion {
        return Err("a rollback would run a completed job again");
    }
    Ok(stable)
}

/// Reports the failures of tasks that no rollout is watching.
pub fn report_outside_rollout(draft: &Draft, out: &mut Outbox) -> Vec<TaskEdit> {
    let (rollout, mut edits) = (draft.rollout(), Vec::new());
    let is_quiet = LazyCell::new(|| is_quiet(draft));
    let is_watched = |task: &Task| rollout.is_active() && rollout.owns(task);
    let has_trouble = |task: &Task| {
        task.end.as_ref().is_some_and(|end| end.state == TaskState::Failed)
            || draft.report(task).is_some_and(|it| it.failures > 0 || it.progress.is_some())
    };
    for task in draft.tasks_where(|it| it.is(Role::Primary) && !is_watched(it) && has_trouble(it)) {
        match draft.state(task) {
            _ if rollout.is_active() => {}
            TaskState::Running | TaskState::Completed | TaskState::Lost => {}
            TaskState::Failed => out.wait(Waiting::Redeploy { slot: draft.slot_name(task) }),
            _ => out.wait(draft.awaited_health(task)),
        }
        let Some(report) = draft.report(task).filter(|it| !it.state.has_ended()) else { continue };
        // At growing intervals, so that a crash loop costs the catalog few writes.
        let is_due = |count| count <= FAILURES_REPORTED || count > task.judged.saturating_mul(4);
        if report.failures > task.judged && (is_due(report.failures) || *is_quiet) {
            let name = draft.describe(task).into();
            let failure = report.last_failure.as_ref().map_or("failed", |it| &it.message);
            out.event(PlanEvent::TaskRestarted(
                name,
                task.revision,
                failure.into(),
                report.failures,
            ));
            alert_if_looping(draft, task, out);
            edits.push(TaskEdit::SetJudged(task.id, report.failures));
        }
    }
    edits
}

/// Whether there has been no event about the service's tasks for a while.
fn is_quiet(Draft { catalog, service, now, .. }: &Draft) -> bool {
    let mut recent = catalog.events.iter().rev().take_while(|it| now.since(it.at) < QUIET);
    !recent.any(|it| it.kind == EventKind::Task && it.service.as_ref() == Some(&service.name))
}

/// For a mesh whose format cannot record problems yet.
fn alert_if_looping(draft: &Draft, task: &Task, out: &mut Outbox) {
    if !draft.catalog.has(Feature::Health)
        && let Some(report) = draft.report(task).filter(|it| it.failures >= FAILURES_REPORTED)
        && let Some(last) =
            report.last_failure.as_ref().filter(|it| it.healthy_for < Some(SHORT_RUN))
    {
        let (task, count, last) = (draft.describe(task), report.failures, &last.message);
        out.alert(AlertKind::CrashLoop, PlanEvent::CrashLoop(task.into(), count, last.into()));
    }
}

fn question(
    draft: &Draft,
    context: Context,
    task: &Task,
    failure: &Failure,
    failed: usize,
) -> Question {
    let (service, rollout) = (&draft.service, draft.rollout());
    let health = |(number, revision): (&RevisionNo, &Revision)| {
        let tasks = Vec::from_iter(service.tasks.values().filter(|it| it.revision == *number));
        let healthy = tasks.iter().filter(|it| it.id != task.id && draft.is_up(it)).count() as u32;
        let (tasks, stable) = (tasks.len() as u32, revision.stable_at.is_some());
        (tasks > 0).then_some(RevisionHealth { revision: *number, stable, tasks, healthy })
    };
    let earlier = |it: &Incident| PastFailure {
        slot: it.slot,
        node: it.node.clone(),
        cause: it.failure.cause,
    };
    Question::OnFailure(FailureQuestion {
        context,
        failed: failed as u32,
        total: service.slots.len() as u32,
        slot: task.slot,
        revision: task.revision,
        cause: failure.cause,
        message: failure.message.clone(),
        output: failure.output.clone(),
        exit_status: failure.exit.and_then(|exit| exit.status()),
        node: readings::node_facts(draft, task),
        revisions: service.revisions.iter().filter_map(health).collect(),
        earlier_failures: rollout.incidents.iter().map(earlier).collect(),
        stable_revision: service.newest_stable(Some(rollout.target)),
        rolling_back: rollout.goes_back(),
        started_at_ms: rollout.started_at.0,
        failure_action: service.config().failure_action,
        max_failure_ratio: service.config().max_failure_ratio,
    })
}
