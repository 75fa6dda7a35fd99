//! Keeping a rollout from blocking a drain.
//!
//! A slot has one candidate at a time, and a rollout's may stay for as long as its judge likes. So
//! a slot on a drained node gives that candidate up, relocates on its old revision, and then gets a
//! new candidate.

use std::collections::BTreeSet;

use mesh_core::{
    ids::SlotNo,
    model::{Intent, Role, Task},
};

use super::evacuation::can_relocate;
use crate::{
    Draft, Outbox, TaskEdit, Waiting,
    placement::{Scope, Wave},
};

/// Returns the candidates to stop, and the slots that the rollout must skip while they relocate.
pub fn give_way(draft: &Draft, out: &mut Outbox) -> (Vec<TaskEdit>, BTreeSet<SlotNo>) {
    let is_judged = draft.rollout().is_active() && draft.needs_pass();
    let has_failed = |it: &Task| it.rollout.is_some() && draft.rollout().failed.contains(&it.slot);
    let (mut stops, mut relocating, mut blocked) = (Vec::new(), BTreeSet::new(), Vec::new());
    for task in draft.tasks_where(|it| it.is(Role::Primary) && draft.must_leave_node(it)) {
        match draft.candidate(task.slot) {
            // A relocation that fails must not hold up the update that might fix it.
            Some(new) if new.rollout.is_none() => {
                relocating.extend((is_judged && !draft.is_broken(new)).then_some(task.slot));
            }
            Some(new) if new.node.is_none() || has_failed(new) => blocked.push(task),
            // It is about to take the slot over.
            Some(new) if new.intent == Intent::Prepare => {}
            _ if is_judged => blocked.push(task),
            _ => {}
        }
    }
    if blocked.is_empty() {
        return (stops, relocating);
    }
    // Look for room as if the candidates were gone, since they may be what fills the nodes.
    let candidates = |slot| draft.tasks_in(slot).filter(|it| it.role == Role::Candidate);
    let mut scratch = draft.clone();
    for candidate in blocked.iter().flat_map(|it| candidates(it.slot)) {
        scratch.apply(TaskEdit::Forget(candidate.id, None));
    }
    blocked.retain(|task| can_relocate(&scratch, task));
    let mut wave = Wave::new(scratch);
    for task in blocked {
        let replacement = wave.draft.new_replacement(task.slot, task.revision);
        let candidate = draft.candidate(task.slot);
        // Whether an earlier relocation failed is known only once its task has exited.
        let is_unsettled =
            candidates(task.slot).any(|it| it.rollout.is_none() && draft.is_stopping(it));
        if wave.choose(&replacement, None, Scope::OtherNodes).is_none() {
            wave.wait_for_room(&replacement, Scope::OtherNodes, out);
        } else if let Some(failed) = candidate.filter(|it| has_failed(it)) {
            stops.push(TaskEdit::Stop(failed.id));
        } else if !is_judged || is_unsettled {
            continue;
        } else if !draft.is_broken(task) && !has_failed_to_relocate(draft, task) {
            stops.extend(candidate.map(|it| TaskEdit::Stop(it.id)));
            relocating.insert(task.slot);
        } else if candidate.is_some_and(|it| it.intent == Intent::Run) {
            out.wait(Waiting::JudgedSlot { slot: draft.slot_name(task) });
        }
    }
    (stops, relocating)
}

/// During this rollout. Trying again would only take the judge's task away over and over.
fn has_failed_to_relocate(draft: &Draft, task: &Task) -> bool {
    let since = task.created_at.max(draft.rollout().started_at);
    draft.ended_tasks().any(|it| {
        (it.slot, it.revision) == (task.slot, task.revision)
            && it.created_at >= since
            && it.ending.failure.is_some()
    })
}
