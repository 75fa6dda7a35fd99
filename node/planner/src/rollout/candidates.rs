//! Promoting the candidates that are ready, and stopping those that are no longer wanted.

use mesh_core::{
    ids::SlotNo,
    model::{Intent, Phase, Role, Task, TaskState},
};

use super::progress::{awaits_judge, is_on_probation};
use crate::{Draft, TaskEdit, replication::gates, sidecars::is_beside_successor};

pub fn stop_stale(draft: &Draft) -> Vec<TaskEdit> {
    let is_stale = |it: &Task| !is_wanted(draft, it) || draft.must_leave_node(it);
    draft.stop_where(|it| it.is(Role::Candidate) && is_stale(it))
}

fn is_wanted(draft: &Draft, task: &Task) -> bool {
    let (service, rollout) = (&draft.service, draft.rollout());
    if task.rollout.is_some() {
        // A candidate that failed, and that the rollout continued past, may still recover.
        let may_recover = || rollout.went_through() && draft.trouble(task).is_none();
        return rollout.owns(task) && (rollout.is_active() || may_recover());
    }
    let is_relocation = draft.primary(task.slot).is_some_and(|it| draft.must_leave_node(it))
        || service.rebalancing
        || is_beside_successor(draft, task);
    is_relocation && service.slots.get(&task.slot) == Some(&task.revision)
        || service.replacements.get(&task.slot) == Some(&task.revision)
}

pub fn promote_ready(draft: &Draft) -> Vec<TaskEdit> {
    let candidates = draft.tasks_where(|task| task.is(Role::Candidate));
    if candidates.is_empty() {
        return Vec::new();
    }
    let (on_probation, awaits_judge) = (is_on_probation(draft), awaits_judge(draft));
    let is_paused = draft.rollout().phase() == Phase::Paused;
    let is_ready = |task: &&Task| match task.intent {
        _ if is_beside_successor(draft, task) || !gates::may_replace(draft, task.slot) => false,
        _ if is_paused && task.rollout.is_some() && is_kept_by_pause(draft, task.slot) => false,
        Intent::Prepare => draft.state(task) == TaskState::Ready,
        _ if task.rollout.is_none() => draft.is_up(task),
        _ if awaits_judge => false,
        _ if on_probation || draft.rollout().failed.contains(&task.slot) => draft.is_proven(task),
        _ => draft.is_up(task),
    };
    candidates.into_iter().filter(is_ready).map(|it| TaskEdit::Promote(it.id)).collect()
}

/// A pause keeps the slot's old task, unless that is known to be of no use or has to go anyway.
fn is_kept_by_pause(draft: &Draft, slot: SlotNo) -> bool {
    draft.primary(slot).is_some_and(|it| {
        it.intent == Intent::Run
            && !(draft.is_broken(it) || draft.is_on_lost_node(it) || draft.must_leave_node(it))
    })
}
