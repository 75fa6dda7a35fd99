//! The commands that change a replicated service's record. Its supervisor does the rest.

use std::sync::Arc;

use super::{Write, backups};
use crate::{
    catalog::{Result, Volume, VolumeCopy, refuse, reject, state},
    codec::Since,
    ids::{Index, NodeId, SlotNo},
    model::{CatalogEvent, MAX_COPIES, Role, Scale, Service, Switchover},
};

/// Returns the id by which its outcome is recorded.
pub fn request_switchover(
    write: &mut Write,
    service: &mut Service,
    to: Option<SlotNo>,
    force: bool,
) -> Result<Index> {
    let (name, id) = (service.name.clone(), write.catalog.index);
    let is_kept = |slot| !matches!(service.scale, Scale::Replicas(count) if slot > count);
    if service.replication.is_none() {
        refuse!("{name} has no primary, because it has no `x-mesh.replication`");
    }
    if service.slots.is_empty() {
        refuse!("{name} is not running; resume it, or scale it up");
    }
    if let Some(slot) = to.filter(|it| !service.slots.contains_key(it) || !force && !is_kept(*it)) {
        reject!(NotFound, "{name} has no slot {slot}; `meshnode ps` lists them");
    }
    if let Some(replication) = service.replication.as_mut().map(Arc::make_mut) {
        replication.switchover = Some(Switchover { id, at: write.now, to, force, outcome: None });
        replication.held_until = None;
    }
    write.event(Some(&name), CatalogEvent::SwitchoverRequested(force));
    Ok(id)
}

/// A person has put other data in `volume`, on `node`. It becomes the data of the whole service.
pub fn restart_from(write: &mut Write, volume: &str, node: NodeId) {
    let Some((service, slot)) = state::replicated_slot(&write.catalog, volume) else {
        return restart_removed_from(write, volume);
    };
    let volumes = service.target().local_volumes();
    let copies = volumes.flat_map(|it| service.homes.keys().map(|slot| it.name_in(*slot)));
    let (id, copies) = (service.id, Vec::from_iter(copies));
    // In a rebuilt mesh, the backup that a slot waits for is this one.
    backups::stop_awaiting(write, |name, _| copies.iter().any(|it| it == name));
    write.edit(id, |service| {
        service.homes.insert(slot, node);
        service.replication.iter_mut().for_each(|it| Arc::make_mut(it).restart_from(slot));
        // The copies on lost nodes are no longer worth waiting for.
        for (id, _) in service.tasks.clone().into_iter().filter(|(_, it)| it.reprieve.is_some()) {
            service.tasks[&id].reprieve = None;
        }
    });
}

/// The same for a service that has left its record with its volumes.
fn restart_removed_from(write: &mut Write, volume: &str) {
    let volumes = &mut write.catalog.volumes.0;
    let left_with = |name: &str| (*volumes.get(name)?.replication).clone();
    // The first slot's volume may have been deleted before it was restored.
    let as_first =
        || (2..=MAX_COPIES).find_map(|it| Some((1, left_with(&format!("{volume}.{it}"))?.1)));
    let Some((slot, old)) = left_with(volume).or_else(as_first) else { return };
    for name in Vec::from_iter(volumes.keys().cloned()) {
        if volumes[&name].replication.as_ref().is_some_and(|(_, it)| *it == old) {
            volumes[&name]
                .replication
                .iter_mut()
                .for_each(|(_, it)| Arc::make_mut(it).restart_from(slot));
        }
    }
}

pub fn set_aside(write: &mut Write, of: &str, VolumeCopy { name, in_engine, node }: &VolumeCopy) {
    let owner = state::replicated_slot(&write.catalog, of).map(|(it, _)| it.name.clone());
    let new = Volume {
        in_engine: *in_engine,
        projects: Since(owner.iter().map(|it| it.project.clone()).collect()),
        set_aside_from: Since(Some(of.into())),
        ..Volume::default()
    };
    write.catalog.volumes.0.entry(name.clone()).or_insert(new).add_copy(*node);
    let node = write.catalog.node_name(*node).into();
    write.event(owner.as_ref(), CatalogEvent::ReplicaSetAside(of.into(), node, name.into()));
}

/// Volumes outlive their service, and only its record says which of them was the primary's. So a
/// service that `is_removed` leaves the record there, and the next one takes it.
pub fn leave_with_volumes(write: &mut Write, service: &Service, is_removed: bool) {
    let Some(replication) = &*service.replication else { return };
    let record = Some(replication).filter(|it| is_removed && !it.is_single());
    for volume in service.target().local_volumes() {
        for slot in (1..=MAX_COPIES).filter(|_| volume.is_per_slot()) {
            if let Some(it) = write.catalog.volumes.0.get_mut(&volume.name_in(slot)) {
                *it.replication = record.map(|it| (slot, it.clone()));
            }
        }
    }
}

/// While a replica moves, either node may be recorded as the home of its volumes. Once the move has
/// finished or been withdrawn, that is the node that the slot is on.
pub fn return_volumes(write: &mut Write, service: &Service) {
    let homes = service.homes.iter().filter(|_| service.replication.is_some());
    for (&slot, &home) in homes {
        let mut tasks = service.tasks.values().filter(|it| it.slot == slot);
        if tasks.any(|it| it.is(Role::Candidate) && it.node.is_some()) {
            continue;
        }
        for name in service.target().local_volumes().filter(|it| it.is_per_slot()) {
            let (volumes, name) = (&mut write.catalog.volumes.0, name.name_in(slot));
            let has_strayed = |it: &Volume| {
                it.home.is_some_and(|at| at != home) && it.nodes().any(|at| at == home)
            };
            if volumes.get(&name).is_some_and(has_strayed) {
                volumes[&name].make_home(home);
            }
        }
    }
}
