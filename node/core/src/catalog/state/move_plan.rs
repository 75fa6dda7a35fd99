//! Which volumes and slots have to move together, and whether they fit on the destination.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
    sync::Arc,
};

use super::{
    Catalog, Rejection, Result,
    claims::Claim,
    fit::NodeCapacity,
    moves::{home_of, mounts_any},
    refuse,
    sidecars::volume_borrower,
    unfit::Unfit,
    volumes::copies_wanted,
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
    let mut plan =
        MovePlan { from: from.id, volumes: [name.into()].into(), slots: BTreeMap::new() };
    while widen(catalog, &mut plan, from)? {}
    let unfit = |why: &dyn Display| {
        Rejection::Refused(format!("volume {name} cannot move to {}, which {why}", to.name()))
    };
    if to.draining || catalog.volume(name)?.in_engine && !to.has_engine {
        return Err(unfit(if to.draining { &Unfit::Drained } else { &Unfit::NoEngine }));
    }
    let is_held =
        |it: &&String| catalog.volumes.0.get(*it).is_some_and(|it| it.holders.contains(&to.id));
    if let Some(held) = plan.volumes.iter().find(is_held) {
        return Err(unfit(&format_args!("uses a volume {held} of its own")));
    }
    let mut arriving = Claim::default();
    for (id, slots) in &plan.slots {
        let service = &catalog.services[id];
        let (template, mut room) = (service.target(), NodeCapacity::new(catalog, service, to));
        let mut own = Claim::default();
        for slot in slots {
            let is_leaving = |it: &&Task| (it.slot, it.node) == (*slot, Some(from.id));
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
        fits.map_err(|why| unfit(&format_args!("{why}, for {}", service.name)))?;
    }
    Ok(plan)
}

/// Adds the slots that mount any of the plan's volumes, and those slots' other volumes. Returns
/// whether it added a volume.
fn widen(catalog: &Catalog, plan: &mut MovePlan, from: &Node) -> Result<bool> {
    let before = plan.volumes.len();
    let has_volumes = |it: &Arc<Template>| it.local_volumes().next().is_some();
    for service in catalog.services.values().filter(|it| it.templates_in_use().any(has_volumes)) {
        let homes =
            service.homes.iter().filter(|(_, node)| **node == from.id).map(|(slot, _)| *slot);
        // This includes the tasks that a move has stopped, and that wait for it.
        let is_here = |it: &&Task| {
            it.node.map_or(!service.homes.contains_key(&it.slot), |node| node == from.id)
        };
        let placed = service.tasks.values().filter(is_here).map(|it| it.slot);
        // A service that has no task now would still start with the volume.
        let first = (service.homes.is_empty() && service.tasks.is_empty()).then_some(1);
        for slot in BTreeSet::from_iter(homes.chain(placed).chain(first)) {
            if !service.templates_in_use().any(|it| mounts_any(it, slot, from, &plan.volumes)) {
                continue;
            }
            if let Some(other) = volume_borrower(catalog, service) {
                refuse!(
                    "{} has the volumes of {} through `volumes_from`; suspend it for the move",
                    other.name,
                    service.name
                );
            }
            plan.slots.entry(service.id).or_default().insert(slot);
            for template in service.templates_in_use() {
                check_movable(service, template)?;
                plan.volumes.extend(template.local_volumes().map(|it| it.name_at(slot, from)));
            }
        }
    }
    let is_elsewhere = |name: &&String| {
        catalog.volumes.0.get(*name).is_some_and(|it| it.home.is_some_and(|home| home != from.id))
    };
    if let Some(name) = plan.volumes.iter().find(is_elsewhere) {
        refuse!("volume {name} would have to move too, and is not on {}", from.name());
    }
    Ok(plan.volumes.len() > before)
}

fn check_movable(service: &Service, template: &Template) -> Result<()> {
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
