//! Starting tasks that are prepared, and retiring those that have ended.

use std::collections::BTreeSet;

use mesh_core::{
    codec::{self, Feature},
    ids::TaskId,
    model::{AlertKind, Ending, Intent, PlanEvent, Role, Task, TaskState},
    report::TaskReport,
};

use crate::{Draft, Outbox, TaskEdit, Waiting, draft::BYTES_PER_PART, sleep};

/// Past this many failed tasks in a service, their failures are stored without their output.
const FAILURES_IN_FULL: usize = 32;

/// Records the tasks that are known to have ended, or as many as fit in one plan.
pub fn retire_ended(draft: &Draft, out: &mut Outbox) -> Vec<TaskEdit> {
    let ends = draft.service.tasks.values().filter_map(|task| task.end.as_ref());
    let mut failures = ends.filter(|end| end.failure.is_some()).count();
    let (mut edits, mut bytes) = (Vec::new(), 0);
    for task in draft.tasks_where(|task| task.node.is_some() && task.end.is_none()) {
        let Some(node) = draft.node_of(task) else {
            edits.push(TaskEdit::Forget(task.id, None));
            continue;
        };
        if task.intent == Intent::Stop && node.is_fenced() && draft.template(task).singleton {
            let lost = Ending::of(TaskState::Lost);
            edits.push(TaskEdit::Forget(task.id, Some(lost)));
        } else if bytes < BYTES_PER_PART
            && let Some(mut ending) = draft.report(task).and_then(TaskReport::ending)
        {
            failures += usize::from(ending.failure.is_some());
            if let Some(failure) = ending.failure.as_mut().filter(|_| failures > FAILURES_IN_FULL) {
                failure.abridge();
            }
            if *ending.cut_requests > 0 {
                out.event(PlanEvent::RequestsCut(
                    draft.describe(task).into(),
                    *ending.cut_requests,
                ));
            }
            // A plan may not raise the mesh's level.
            if !draft.catalog.has(Feature::FrontDoor) {
                *ending.cut_requests = 0;
            }
            bytes += codec::size_of(&ending);
            edits.push(retire(draft, task, ending, out));
        }
    }
    edits
}

fn retire(draft: &Draft, task: &Task, ending: Ending, out: &mut Outbox) -> TaskEdit {
    let holds_slot = task.is(Role::Primary) || task.is(Role::Candidate);
    if !holds_slot || ending.state == TaskState::Stopped {
        return TaskEdit::Forget(task.id, Some(ending));
    }
    // A scheduled service reports whole runs instead.
    if !draft.service.is_scheduled() {
        let (task, has_failed) = (draft.describe(task), ending.state == TaskState::Failed);
        let event = match ending.failure.as_ref().filter(|_| has_failed) {
            Some(it) => PlanEvent::TaskGaveUp(task.into(), it.message.as_str().into()),
            None => PlanEvent::TaskCompleted(task.into()),
        };
        if has_failed {
            out.alert(AlertKind::JobFailed, event.clone());
        }
        out.event(event);
    }
    TaskEdit::End(task.id, ending)
}

/// Starts each placed primary, once nothing that it replaces can still be running.
pub fn start_prepared(draft: &Draft, out: &mut Outbox) -> Vec<TaskEdit> {
    let is_prepared = |it: &Task| it.is(Role::Primary) && it.intent == Intent::Prepare;
    let (mut started, provider) = (BTreeSet::new(), sleep::awaited_provider(draft));
    for task in draft.tasks_where(|it| is_prepared(it) && it.node.is_some() && it.end.is_none()) {
        match predecessor(draft, task, &started) {
            Some(other) => out.wait(draft.awaited_exit(other)),
            None if draft.is_on_lost_node(task) => {}
            None if let Some(name) = provider => out.wait(Waiting::SleepingProvider(name.clone())),
            None => _ = started.insert(task.id),
        }
    }
    started.into_iter().map(TaskEdit::Start).collect()
}

/// A task that must exit before `task` starts.
fn predecessor<'d>(draft: &'d Draft, task: &Task, started: &BTreeSet<TaskId>) -> Option<&'d Task> {
    // Only a singleton is fenced, so on a lost node only a singleton is worth waiting for.
    let can_end = |it: &&Task| !draft.is_on_lost_node(it) || draft.template(it).singleton;
    if draft.template(task).singleton {
        let has_started = |it: &&Task| it.intent != Intent::Prepare || started.contains(&it.id);
        let tasks = draft.service.tasks.values();
        return tasks.filter(|it| has_started(it) && it.end.is_none()).find(can_end);
    }
    draft.tasks_in(task.slot).filter(|it| it.intent == Intent::Stop).find(can_end)
}

/// A task that may or may not be running needs a person's attention, whatever else is going on.
pub fn report_unreachable(draft: &Draft, out: &mut Outbox) {
    for task in draft.tasks_where(|task| draft.is_unreachable(task)) {
        out.wait(draft.awaited_health(task));
    }
}
