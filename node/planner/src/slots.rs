//! Keeping the right set of slots, each with a primary task.

use std::collections::{BTreeMap, BTreeSet};

use mesh_core::{
    catalog::{Claim, NodeCapacity},
    ids::{RevisionNo, SlotNo},
    model::{Course, Phase, Role, Scale, TaskState},
    policy::Hook,
};

use crate::{Draft, Outbox, SlotEdit, TaskEdit, Waiting, replication::gates};

/// Adds and removes slots to match the scale, and stops the tasks of those that it removes.
pub fn resize(draft: &Draft, out: &mut Outbox) -> (Vec<SlotEdit>, Vec<TaskEdit>) {
    let (service, rollout) = (&draft.service, draft.rollout());
    let (mut edits, mut stops) = (Vec::new(), Vec::new());
    if rollout.runs_nothing() && !*service.is_suspended {
        if rollout.is_gated() {
            return (edits, stops);
        }
        out.wait(Waiting::Deploy);
    }
    let wanted = match service.scale {
        // A job's slot is the only record that it has run.
        _ if service.is_stopped() => draft.slots().filter(|it| has_completed(draft, *it)).collect(),
        Scale::Replicas(0) => BTreeSet::new(),
        Scale::Replicas(count) => (1..=count).chain(gates::kept_slots(draft)).collect(),
        Scale::Global => global_slots(draft, &mut edits),
    };
    for slot in draft.slots().filter(|slot| !wanted.contains(slot)) {
        edits.push(SlotEdit::Remove(slot));
        stops.extend(draft.tasks_in(slot).map(|task| TaskEdit::Stop(task.id)));
    }
    if let Some(revision) = revision_for_new_slots(draft) {
        let missing = wanted.into_iter().filter(|slot| !service.slots.contains_key(slot));
        let add = |slot| Some(SlotEdit::Add(slot, gates::revision_for(draft, slot, revision)?));
        edits.extend(missing.filter_map(add));
    }
    (edits, stops)
}

/// A revision that is held up or unproven does not spread to new slots.
pub fn revision_for_new_slots(draft: &Draft) -> Option<RevisionNo> {
    let (service, rollout) = (&draft.service, draft.rollout());
    // Nor does it bypass a chosen `pace` policy, which must be asked about every slot.
    let is_paced =
        rollout.course == Course::Update && draft.catalog.policies.is_chosen(service, Hook::Pace);
    let is_trusted = (rollout.phase() == Phase::Running && !is_paced || rollout.went_through())
        && !draft.needs_pass();
    match service.newest_stable(None) {
        _ if rollout.is_gated() && !rollout.goes_back() => service.revision_before_rollout(),
        Some(stable) if !is_trusted => Some(stable),
        _ => Some(rollout.target),
    }
}

/// One slot for each node that can take a task or is only unreachable. Adds the homes of new slots
/// to `edits`.
pub fn global_slots(draft: &Draft, edits: &mut Vec<SlotEdit>) -> BTreeSet<SlotNo> {
    let service = &draft.service;
    let template =
        service.template(revision_for_new_slots(draft).unwrap_or(service.rollout.target));
    let slot_on = BTreeMap::from_iter(service.homes.iter().map(|(slot, node)| (*node, *slot)));
    let mut highest = service.homes.keys().copied().chain(draft.slots()).max().unwrap_or(0);
    let mut wanted = BTreeSet::new();
    for node in draft.catalog.nodes.values() {
        let known = slot_on.get(&node.id).copied();
        let belongs = match known.filter(|slot| service.slots.contains_key(slot)) {
            // Without its slot, a job would run again when the node is back.
            Some(slot) if has_completed(draft, slot) => true,
            _ if node.draining => false,
            Some(_) => template.placement.constraints.iter().all(|it| it.admits(node)),
            None => {
                let room = NodeCapacity::new(draft.catalog, draft.input.service, node);
                room.admits(template).is_ok() && room.holds(template, &Claim::default()).is_ok()
            }
        };
        if belongs {
            wanted.insert(known.unwrap_or_else(|| {
                highest += 1;
                edits.push(SlotEdit::SetHome(highest, Some(node.id)));
                highest
            }));
        }
    }
    wanted
}

/// Whether the slot has run the target revision to completion.
fn has_completed(draft: &Draft, slot: SlotNo) -> bool {
    let task = draft.primary(slot).filter(|it| it.revision == draft.rollout().target);
    task.is_some_and(|it| draft.state(it) == TaskState::Completed)
}

pub fn fill_empty(draft: &Draft) -> Vec<TaskEdit> {
    let empty = draft.service.slots.iter().filter(|(slot, _)| draft.primary(**slot).is_none());
    let tasks = empty.map(|(slot, revision)| draft.new_task(*slot, *revision, Role::Primary));
    tasks.map(TaskEdit::Put).collect()
}
