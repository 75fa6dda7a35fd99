//! What replication asks of the other duties, so that they never stop a copy that it needs.

use std::collections::BTreeSet;

use mesh_core::{
    ids::{NodeId, RevisionNo, SlotNo},
    model::{Member, Origin, Replication, Stage},
};

use super::{copies::Copies, handover};
use crate::{Draft, ServiceEdit};

/// The slots to keep beyond the service's scale, until a remaining copy has their commits.
pub fn kept_slots(draft: &Draft) -> BTreeSet<SlotNo> {
    draft.service.replication.iter().flat_map(|it| it.needed_slots()).collect()
}

/// The live node that `slot` must stay on, because an election would need its copy there.
pub fn node_of_witness(Draft { catalog, service, .. }: &Draft, slot: SlotNo) -> Option<NodeId> {
    let witnesses = &service.replication.as_ref()?.quorum.witnesses;
    let home = catalog.nodes.get(service.homes.get(&slot)?).filter(|it| !it.is_lost())?;
    witnesses.contains(&Member { slot, node: home.first_id() }).then_some(home.id)
}

/// The revision of a new slot, which would otherwise be `usual`. Only a single copy can do without
/// a recipe, so another slot waits for a revision that has one, or goes back to it.
pub fn revision_for(draft: &Draft, slot: SlotNo, usual: RevisionNo) -> Option<RevisionNo> {
    let service = &draft.service;
    let has_recipe = |revision: &RevisionNo| service.template(*revision).recipe.is_some();
    match &*service.replication {
        Some(it) if !has_recipe(&usual) && it.is_single() => (slot == 1).then_some(usual),
        Some(_) if !has_recipe(&usual) => service.revisions.keys().copied().rfind(has_recipe),
        _ => Some(usual),
    }
}

/// A rollout that takes the recipe away begins once the first slot is the only copy.
pub fn holds_rollout(Draft { service, .. }: &Draft) -> bool {
    service.target().recipe.is_none()
        && service.replication.as_ref().is_some_and(|it| !it.is_single() || service.slots.len() > 1)
}

/// Of the `due` slots, which have the broken ones first, keeps those of the next step. Sound copies
/// go one at a time, so that a replica is left to acknowledge commits, and the primary goes last.
pub fn limit_step(draft: &Draft, due: &mut [SlotNo]) -> usize {
    let Some(replication) = &*draft.service.replication else { return due.len() };
    // No replica can become healthy before a broken primary is replaced.
    due.sort_by_key(|slot| {
        let is_sound = draft.is_sound(*slot);
        (is_sound, is_sound == (*slot == replication.primary))
    });
    due.iter().filter(|slot| !draft.is_sound(**slot)).count().max(1)
}

/// Whether the slot's task may be stopped for its successor.
pub fn may_replace(draft: &Draft, slot: SlotNo) -> bool {
    let Some(replication) = draft.service.replication.as_deref() else { return true };
    let copies = Copies::new(draft, replication);
    let is_unknown =
        |slot| copies.is_alive(slot) && copies.of(slot).is_none() && draft.is_silent(slot);
    match replication.stage {
        Stage::HandingOver { .. } => false,
        Stage::Promoting(Origin::Elected(_)) => {
            slot == replication.primary && !draft.is_sound(slot)
        }
        _ if slot != replication.primary || !copies.is_primary_sound() => !is_unknown(slot),
        _ => handover::successors(&copies).is_empty() && !draft.slots().any(is_unknown),
    }
}

/// For a preview: the record as it will be once a copy on another node has taken over from `node`.
pub fn release_copies(Draft { service, .. }: &Draft, node: NodeId) -> Option<ServiceEdit> {
    let mut new = Replication::clone(service.replication.as_ref()?);
    let is_elsewhere = |slot: &SlotNo| service.homes.get(slot) != Some(&node);
    new.quorum.counted.retain(|it| is_elsewhere(&it.slot));
    new.quorum.witnesses.retain(|it| is_elsewhere(&it.slot));
    let replica = new.quorum.counted.first()?.slot;
    new.primary = Some(new.primary).filter(is_elsewhere).unwrap_or(replica);
    Some(ServiceEdit::Replication(Some(new.into())))
}

impl Draft<'_> {
    /// Whether the slot's agent has yet to report to this supervisor.
    fn is_silent(&self, slot: SlotNo) -> bool {
        self.primary(slot)
            .is_some_and(|it| it.end.is_none() && it.node.is_some() && self.report(it).is_none())
    }
}
