//! Where a rollout and each of its slots stand.

use mesh_core::{
    catalog::view,
    ids::SlotNo,
    model::{Intent, Task},
    signals::Trial,
    time::Timestamp,
};

use crate::{Draft, readings};

#[derive(Clone, Copy, PartialEq)]
pub enum SlotProgress {
    /// It has no task of the target revision yet.
    Due,
    Underway,
    /// Healthy, but for less than `monitor` so far.
    Up,
    Proven,
    Failed,
    /// It stays on a lost node.
    Unreachable,
}

pub fn slot_progress(draft: &Draft, slot: SlotNo) -> SlotProgress {
    let (service, rollout, primary) = (&draft.service, draft.rollout(), draft.primary(slot));
    let revision = service.slots[&slot];
    let pin = service.pin(slot, revision).and_then(|id| draft.catalog.nodes.get(&id));
    let is_lost = pin.is_some_and(|it| it.is_lost())
        || view::data::awaited_node(draft.catalog, service, slot, revision).is_some()
        || primary.is_some_and(|it| draft.is_on_lost_node(it));
    // A rollback touches only the slots that had left its revision.
    let is_untouched = |task| rollout.is_rollback() && !rollout.owns(task);
    match primary {
        _ if rollout.failed.contains(&slot) => SlotProgress::Failed,
        Some(task)
            if revision == rollout.target && (is_untouched(task) || draft.is_proven(task)) =>
        {
            SlotProgress::Proven
        }
        _ if is_lost => SlotProgress::Unreachable,
        _ if draft.candidate(slot).is_some_and(|it| rollout.owns(it)) => SlotProgress::Underway,
        _ if revision != rollout.target => SlotProgress::Due,
        Some(task) if was_left_broken(draft, task) => SlotProgress::Due,
        Some(task) if draft.is_up(task) => SlotProgress::Up,
        _ => SlotProgress::Underway,
    }
}

/// By an earlier rollout of the same revision, so the current rollout replaces it.
fn was_left_broken(draft: &Draft, task: &Task) -> bool {
    !draft.rollout().owns(task) && draft.is_broken(task)
}

/// Whether the step's tasks must stay healthy for `monitor`: in the first step, and until a slot
/// has done so. That keeps a revision that crashes after a few seconds from reaching every slot.
pub fn is_on_probation(draft: &Draft) -> bool {
    let has_proven_it = |slot| {
        slot_progress(draft, slot) == SlotProgress::Proven
            && draft.primary(slot).is_some_and(|it| draft.rollout().owns(it))
    };
    draft.rollout().steps.taken <= 1 || !draft.slots().any(has_proven_it)
}

/// Whether there are new tasks that the judge has not passed. Their health does not matter, because
/// a supervisor that has just taken over has no reports yet.
pub fn awaits_judge(draft: &Draft) -> bool {
    let rollout = draft.rollout();
    let is_new = |it: &Task| {
        it.revision == rollout.target
            && it.intent != Intent::Stop
            && !rollout.failed.contains(&it.slot)
            && !draft.is_on_lost_node(it)
            && !was_left_broken(draft, it)
    };
    rollout.is_active() && draft.needs_pass() && draft.service.tasks.values().any(is_new)
}

pub fn trial<'a>(draft: &Draft<'a>) -> Option<&'a Trial> {
    readings::signals(draft)?.trial(draft.rollout().id)
}

/// When an `x-mesh.watch` period that began at `start` ends. A supervisor that takes over watches
/// for the full period, because it has no signals from before.
pub fn watch_end(draft: &Draft, start: Timestamp) -> Timestamp {
    start.max(trial(draft).map_or(draft.now, |it| it.began_at)) + *draft.service.settings.watch
}
