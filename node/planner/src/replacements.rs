//! Giving slots a new task outside any rollout: when a slot is restarted, or a secret changes while
//! a rollout is halted.

use std::collections::BTreeMap;

use mesh_core::{
    ids::{RevisionNo, SlotNo},
    model::{Intent, Phase, Role, Task},
};

use crate::{Draft, Outbox, SlotEdit, TaskEdit, Waiting, rollout::progress::awaits_judge};

/// Cancels the replacements that are no longer needed, and stops failed candidates that are in the
/// way of the others.
pub fn unblock(draft: &Draft, out: &mut Outbox) -> (Vec<SlotEdit>, Vec<TaskEdit>) {
    let (mut cancelled, mut stops) = (Vec::new(), Vec::new());
    for &slot in draft.service.replacements.keys() {
        if draft.rollout().phase() == Phase::Running || !draft.service.slots.contains_key(&slot) {
            cancelled.push(SlotEdit::CancelReplacement(slot));
        } else if let Some(task) = draft.candidate(slot).filter(|it| it.rollout.is_some()) {
            if draft.rollout().failed.contains(&slot) {
                stops.push(TaskEdit::Stop(task.id));
            } else if task.intent == Intent::Run && awaits_judge(draft) {
                out.wait(Waiting::JudgedSlot { slot: draft.slot_name(task) });
            }
        }
    }
    (cancelled, stops)
}

pub fn begin(draft: &Draft) -> Vec<TaskEdit> {
    let mut by_revision = BTreeMap::<_, Vec<_>>::new();
    for (slot, revision) in &*draft.service.replacements {
        by_revision.entry(*revision).or_default().push(*slot);
    }
    let tasks = by_revision.into_iter().flat_map(|(revision, slots)| {
        let slots = next_to_replace(draft, revision, slots).into_iter();
        slots.map(move |slot| draft.new_replacement(slot, revision))
    });
    tasks.map(TaskEdit::Put).collect()
}

/// Broken slots are replaced at once. The others go one at a time, and only while `revision` works.
fn next_to_replace(draft: &Draft, revision: RevisionNo, slots: Vec<SlotNo>) -> Vec<SlotNo> {
    let is_starting = |it: &Task| {
        it.is(Role::Candidate)
            || it.is(Role::Primary) && !draft.is_up(it) && !draft.is_on_lost_node(it)
    };
    let must_wait = slots.iter().any(|slot| draft.service.slots[slot] != revision)
        && draft.service.tasks.values().any(|it| it.revision == revision && is_starting(it));
    let is_reachable = |slot| draft.primary(slot).is_some_and(|it| !draft.is_on_lost_node(it));
    let free = slots.into_iter().filter(|it| draft.candidate(*it).is_none() && is_reachable(*it));
    let (sound, broken): (Vec<_>, Vec<_>) = free.partition(|slot| draft.is_sound(*slot));
    if must_wait || !broken.is_empty() { broken } else { sound.into_iter().take(1).collect() }
}
