//! Answers about replicated services: what to back up, and what a deploy should warn of.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    catalog::{Catalog, NodeCapacity, Result, refuse, state},
    ids::{NodeId, SlotNo},
    model::{MAX_COPIES, Member, Replication, Scale, Service, Template},
};

/// The record that a removed service has left with the volumes of `template`.
pub fn left_with_volumes<'a>(
    catalog: &'a Catalog,
    template: &Template,
) -> Option<&'a Arc<Replication>> {
    let slots = |volume| (1..=MAX_COPIES).map(move |slot| (volume, slot));
    template.local_volumes().flat_map(slots).find_map(|(volume, slot)| {
        let name = match volume.is_fixed() && slot > 1 {
            true => format!("{}.{slot}", volume.name),
            false => volume.name_in(slot),
        };
        catalog.volumes.0.get(&name)?.replication.as_ref().map(|(_, record)| record)
    })
}

/// The slot whose volumes are backed up. A snapshot freezes its task, so it is a replica if one is
/// known to keep up.
pub fn backup_slot(catalog: &Catalog, service: &Service) -> Option<SlotNo> {
    let replication = service.replication.as_ref()?;
    let can_catch_up = |slot: &SlotNo| {
        service.slots.contains_key(slot)
            && service.homes.get(slot).is_some_and(|it| !catalog.is_out_of_reach(*it))
    };
    let mut replicas = replication.quorum.counted.iter().map(|it| it.slot);
    Some(replicas.find(can_catch_up).unwrap_or(replication.primary))
}

/// Whether the service would have a primary with every commit after the loss of one more node.
pub fn survives_a_loss(catalog: &Catalog, service: &Service) -> bool {
    service.replication.as_ref().is_some_and(|it| {
        let is_there =
            |slot| service.homes.get(&slot).is_some_and(|it| !catalog.is_out_of_reach(*it));
        it.quorum.is_protected && !it.quorum.witnesses.is_empty() && it.needed_slots().all(is_there)
    })
}

/// Refuses to replace the primary's volume behind the back of its replicas.
pub fn refuse_other_copy(catalog: &Catalog, volume: &str) -> Result<()> {
    if let Some((service, slot)) = state::replicated_slot(catalog, volume)
        && let Some(it) = &*service.replication
        && it.primary == slot
        && !it.quorum.witnesses.is_empty()
    {
        refuse!(
            "volume {volume} is the primary's, and {0} has replicas; see `meshnode why {0}` for a \
             failover, or go back to a backup with `meshnode volume restore`",
            service.name
        );
    }
    Ok(())
}

/// Refuses to delete a copy that a replica has left behind, while it may be needed in an election.
pub fn refuse_if_witness(catalog: &Catalog, volume: &str, nodes: &BTreeSet<NodeId>) -> Result<()> {
    let Some((service, slot)) = state::replicated_slot(catalog, volume) else { return Ok(()) };
    let witnesses = service.replication.iter().flat_map(|it| &it.quorum.witnesses);
    let mut nodes = nodes.iter().filter_map(|it| catalog.nodes.get(it));
    let is_witness = |node: NodeId| witnesses.clone().any(|it| *it == Member { slot, node });
    if let Some(node) = nodes.find(|it| is_witness(it.first_id())) {
        refuse!(
            "the copy of {volume} on {} may be the only replica with the latest commits of {}; \
             try again once the service is protected",
            node.name(),
            service.name
        );
    }
    Ok(())
}

/// For a service that has just been deployed or scaled.
pub fn warnings(catalog: &Catalog, service: &Service, voters: usize) -> Vec<String> {
    let (name, template) = (&service.name, service.target());
    let (Some(recipe), Scale::Replicas(count @ 1..)) = (&*template.recipe, service.scale) else {
        return Vec::new();
    };
    let nodes = catalog.nodes.values();
    let able = nodes.filter(|it| NodeCapacity::new(catalog, service, it).admits(template).is_ok());
    let able = able.count();
    let warnings = [
        (count == 1).then(|| {
            format!(
                "{name} is not protected: it has 1 replica, so commits wait for nobody and nothing \
                 can take over; set `deploy.replicas: 3`"
            )
        }),
        (count == 2 && recipe.is_synchronous()).then(|| {
            format!(
                "{name} has 2 replicas, so losing either stops writes until it is back; set \
                 `deploy.replicas: 3`"
            )
        }),
        (able < count as usize).then(|| {
            format!(
                "each of the {count} replicas of {name} needs a node of its own, and only {able} \
                 can take one now"
            )
        }),
        (count > 1 && voters < 3).then(|| {
            format!(
                "the mesh has fewer than 3 nodes, so the loss of one may stop the primary of \
                 {name} and prevent a failover; add a third node"
            )
        }),
    ];
    warnings.into_iter().flatten().collect()
}
