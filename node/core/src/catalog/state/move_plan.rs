//! Which volumes and slots have to move together, and whether they fit on the destination.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    Catalog, Rejection, Result, claims::Claim, fit::NodeCapacity, moves::home_of, refuse,
    sidecars::volume_borrower, unfit::Unfit, volumes::copies_wanted,
};
use crate::{
    ids::{NodeId, ServiceId, SlotNo},
    model::{MountSource, NamedVolume, Node, Presence, Service, Task, Template},
};

/// Everything that has to move with a volume.
pub struct MovePlan {
    pub from: NodeId,
    pub volumes: BTreeSet<String>,
    /// The slots that go with them.
    pub slots: BTreeMap<ServiceId, BTreeSet<SlotNo>>,
}

pub fn plan_move(catalog: &Catalog, name: &str, to: NodeId) -> Result<MovePlan> {
    let node = |id| match catalog.nodes.get(&id).filter(|it| it.presence == Presence::Alive) {
        Some(node) => Ok(node),
        None => refuse!("node {} is down, so volume {name} cannot be moved", catalog.node_name(id)),
    };
    let (from, to) = (node(home_of(catalog, name)?)?, node(to)?);
    let plan = group_of(catalog, [name.into()].into(), from.id)?;
    for service in plan.slots.keys().map(|id| &catalog.services[id]) {
        if let Some(other) = volume_borrower(catalog, service) {
            refuse!(
                "{} has the volumes of {} through `volumes_from`; suspend it for the move",
                other.name,
                service.name
            );
        }
    }
    check_destination(catalog, &plan, catalog.volume(name)?.in_engine, to).map_err(|why| {
        Rejection::Refused(format!("volume {name} cannot move to {}, which {why}", to.name()))
    })?;
    Ok(plan)
}

/// `volumes`, with everything that shares a task with them on `from`. That node may be lost.
pub fn group_of(catalog: &Catalog, volumes: BTreeSet<String>, from: NodeId) -> Result<MovePlan> {
    let mut plan = MovePlan { from, volumes, slots: BTreeMap::new() };
    while widen(catalog, &mut plan)? {}
    Ok(plan)
}

/// Whether `to` could run the slots of `plan`. The error completes "the node …".
pub fn check_destination(
    catalog: &Catalog,
    plan: &MovePlan,
    in_engine: bool,
    to: &Node,
) -> Result<(), String> {
    if to.draining || in_engine && !to.has_engine {
        return Err(if to.draining { Unfit::Drained } else { Unfit::NoEngine }.to_string());
    }
    let is_held =
        |it: &&String| catalog.volumes.0.get(*it).is_some_and(|it| it.holders.contains(&to.id));
    if let Some(held) = plan.volumes.iter().find(is_held) {
        return Err(format!("uses a volume {held} of its own"));
    }
    let mut arriving = Claim::default();
    for (id, slots) in &plan.slots {
        let service = &catalog.services[id];
        let (template, mut room) = (service.target(), NodeCapacity::new(catalog, service, to));
        let mut own = Claim::default();
        for slot in slots {
            let is_leaving = |it: &&Task| (it.slot, it.node) == (*slot, Some(plan.from));
            own.add(&Claim::of_slot(service, service.tasks.values().filter(is_leaving)));
        }
        room.others.add(&arriving);
        arriving.add(&own);
        catalog.ledger().claim(*id, to.id).into_iter().for_each(|there| own.add(there));
        let mut template = Template::clone(template);
        template.placement.with.retain(|name| {
            catalog.service_named(name).is_none_or(|it| !plan.slots.contains_key(&it.id))
        });
        let fits = room.admits(&template).and_then(|()| room.holds(&template, &own));
        fits.map_err(|why| format!("{why}, for {}", service.name))?;
    }
    Ok(())
}

/// Adds the slots that mount any of the plan's volumes, and those slots' other volumes. Returns
/// whether it added a volume.
fn widen(catalog: &Catalog, plan: &mut MovePlan) -> Result<bool> {
    let (from, before) = (plan.from, plan.volumes.len());
    let name_of = |volume: &NamedVolume, slot| match catalog.nodes.get(&from) {
        Some(node) => volume.name_at(slot, node),
        None => volume.name_in(slot),
    };
    let has_volumes = |it: &Arc<Template>| it.local_volumes().next().is_some();
    for service in catalog.services.values().filter(|it| it.templates_in_use().any(has_volumes)) {
        let homes = service.homes.iter().filter(|(_, node)| **node == from).map(|(slot, _)| *slot);
        // This includes the tasks that a move has stopped, and that wait for it.
        let is_here =
            |it: &&Task| it.node.map_or(!service.homes.contains_key(&it.slot), |node| node == from);
        let placed = service.tasks.values().filter(is_here).map(|it| it.slot);
        // A service that has no task now would still start with the volume.
        let first = (service.homes.is_empty() && service.tasks.is_empty()).then_some(1);
        for slot in BTreeSet::from_iter(homes.chain(placed).chain(first)) {
            let mut mounted = service.templates_in_use().flat_map(|it| it.local_volumes());
            if !mounted.any(|it| plan.volumes.contains(&name_of(it, slot))) {
                continue;
            }
            plan.slots.entry(service.id).or_default().insert(slot);
            for template in service.templates_in_use() {
                check_movable(service, template)?;
                plan.volumes.extend(template.local_volumes().map(|it| name_of(it, slot)));
            }
        }
    }
    let is_elsewhere = |name: &&String| {
        catalog.volumes.0.get(*name).is_some_and(|it| it.home.is_some_and(|home| home != from))
    };
    if let Some(name) = plan.volumes.iter().find(is_elsewhere) {
        refuse!("volume {name} would have to move too, and is not on {}", catalog.node_name(from));
    }
    Ok(plan.volumes.len() > before)
}

pub(crate) fn check_movable(service: &Service, template: &Template) -> Result<()> {
    let name = &service.name;
    for mount in template.mounts.iter().filter(|it| !it.shared) {
        match &mount.source {
            MountSource::Bind { path, .. } if !mount.read_only => refuse!(
                "{name} cannot move: it writes to the host path {path}; mark that mount `ro` or \
                 `x-mesh.shared`, or put the data in a volume"
            ),
            MountSource::Volume(it)
                if copies_wanted(service, it) > 1
                    || it.name.contains(NamedVolume::NODE_ID)
                    || it.name.contains(NamedVolume::NODE_NAME) =>
            {
                refuse!("{name} cannot move: it has a volume {} on each of its nodes", it.name);
            }
            _ => {}
        }
    }
    let per_node = template.image_volumes.kept().find(|(_, it)| copies_wanted(service, it) > 1);
    let Some((path, _)) = per_node else { return Ok(()) };
    refuse!("{name} cannot move: it has a volume at {path} on each of its nodes")
}
