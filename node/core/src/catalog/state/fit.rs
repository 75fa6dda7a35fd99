//! Whether a task fits on a node. The planner asks in order to choose, and the catalog asks again
//! in order to refuse, since other supervisors place tasks at the same time.

use super::{
    Catalog,
    backups::{awaited_on, awaits_restore},
    claims::Claim,
    credentials::author_of,
    moves::{MoveState, mounts_any},
    sidecars::main_task,
    unfit::Unfit,
    volumes::Volumes,
};
use crate::{
    codec::Feature,
    ids::{NodeId, ServiceName},
    model::{Node, OneOff, Presence, Service, Task, Template},
};

/// One node as one service sees it: with what the others have claimed there.
pub struct NodeCapacity<'a> {
    catalog: &'a Catalog,
    service: &'a ServiceName,
    pub node: &'a Node,
    pub others: Claim,
}

impl<'a> NodeCapacity<'a> {
    pub fn new(catalog: &'a Catalog, service: &'a Service, node: &'a Node) -> Self {
        let ledger = catalog.ledger();
        let mut others = ledger.totals().get(&node.id).cloned().unwrap_or_default();
        ledger.claim(service.id, node.id).into_iter().for_each(|own| others.subtract(own));
        Self { catalog, service: &service.name, node, others }
    }

    /// The conditions that do not depend on how many tasks the service has there.
    pub fn admits(&self, template: &Template) -> Result<(), Unfit> {
        match self.node.presence {
            Presence::Lost { .. } => return Err(Unfit::Lost),
            Presence::Away => return Err(Unfit::Away),
            Presence::Alive if self.node.draining => return Err(Unfit::Drained),
            Presence::Alive if self.node.shutdown.is_some() => return Err(Unfit::Away),
            Presence::Alive => {}
        }
        if template.container().is_some() && !self.node.has_engine {
            return Err(Unfit::NoEngine);
        }
        if template.container().is_some_and(|it| !it.image.runs_on(&self.node.profile.arch)) {
            return Err(Unfit::Architecture);
        }
        let placement = &template.placement;
        if let Some(unmet) = placement.constraints.iter().find(|it| !it.admits(self.node)) {
            return Err(Unfit::Constraint(unmet.clone()));
        }
        if let Some(absent) = placement.with.iter().find(|name| !self.hosts(name)) {
            return Err(Unfit::Without(absent.clone()));
        }
        let repelled = placement.apart_from.iter().find(|name| self.hosts(name)).cloned();
        repelled.or_else(|| self.repelled_by()).map_or(Ok(()), |name| Err(Unfit::Beside(name)))
    }

    /// Whether the node has room for `own`, the service's whole claim including a new task of
    /// `template`.
    pub fn holds(&self, template: &Template, own: &Claim) -> Result<(), Unfit> {
        if let Some(limit) = template.placement.max_per_node.filter(|limit| own.tasks > *limit) {
            return Err(Unfit::Full(limit));
        }
        self.holds_beside_others(template, own)
    }

    /// The part of [`Self::holds`] that other services' plans can change.
    pub fn holds_beside_others(&self, template: &Template, own: &Claim) -> Result<(), Unfit> {
        let excess = (own.reserved + self.others.reserved).minus(self.node.profile.capacity);
        if excess.millicpus > 0 && template.reservations.millicpus > 0 {
            return Err(Unfit::Cpu);
        }
        if excess.memory > 0 && template.reservations.memory > 0 {
            return Err(Unfit::Memory);
        }
        let taken =
            |port: &u16| self.others.ports.contains_key(port) || own.ports.get(port) > Some(&1);
        template.host_ports().find(taken).map_or(Ok(()), |port| Err(Unfit::Port(port)))
    }

    fn hosts(&self, name: &ServiceName) -> bool {
        let service = self.catalog.service_named(name);
        service.is_some_and(|it| self.catalog.ledger().claim(it.id, self.node.id).is_some())
    }

    /// Keeping apart is mutual, whichever service asked for it.
    fn repelled_by(&self) -> Option<ServiceName> {
        let pairs = self.others.repels.keys().filter(|(repelled, _)| repelled == self.service);
        let mut repelling = pairs.map(|(_, by)| by);
        repelling.find(|by| keeps_away(self.catalog, by, self.service, self.node.id)).cloned()
    }
}

/// Whether the `apart_from` of `service`'s tasks on `node` also keeps `other` off that node. It
/// does not if another project's credential deployed it, as that has no say in where `other` runs.
fn keeps_away(catalog: &Catalog, service: &ServiceName, other: &ServiceName, node: NodeId) -> bool {
    if service.project == other.project || !catalog.has(Feature::ProjectIsolation) {
        return true;
    }
    let Some(service) = catalog.service_named(service) else { return false };
    let here = service.tasks.values().filter(|it| it.node == Some(node) && it.end.is_none());
    here.filter_map(|it| service.revisions.get(&it.revision)).any(|revision| {
        revision.template.placement.apart_from.contains(other)
            && author_of(catalog, revision).is_none_or(|it| it.covers(&other.project))
    })
}

/// Whether `task` may have its local data on `node`. `volumes` may include earlier placements.
pub fn admit_data(
    catalog: &Catalog,
    volumes: &Volumes,
    service: &Service,
    task: &Task,
    node: &Node,
) -> Result<(), Unfit> {
    let template = service.template(task.revision);
    let switching = catalog.moves.iter().filter(|it| it.state == MoveState::Switching);
    let mut restores =
        switching.filter(|it| it.restore.is_some() && [it.from, it.to].contains(&node.id));
    if let Some(it) = restores.find(|it| mounts_any(template, task.slot, node, &it.volumes)) {
        return Err(Unfit::Restoring(it.name.clone()));
    }
    for volume in template.local_volumes() {
        let name = volume.name_at(task.slot, node);
        let is_here = volumes.0.get(&name).is_some_and(|it| it.holders.contains(&node.id));
        if !is_here && awaits_restore(catalog, &volume.name_in(task.slot)) {
            return Err(Unfit::Restoring(name));
        }
    }
    let is_elsewhere = |path: &&String| {
        awaits_restore(catalog, path) && awaited_on(catalog, path).all(|it| it != node.id)
    };
    match template.data_paths().find(is_elsewhere) {
        Some(path) => Err(Unfit::Restoring(path.clone())),
        None => volumes.admit(service, task, node),
    }
}

/// Whether a task of `meshnode run` fits on `node`.
pub(crate) fn fit_one_off(
    catalog: &Catalog,
    service: &Service,
    one_off: &OneOff,
    node: &Node,
) -> Result<(), Unfit> {
    let template = service.template(one_off.revision);
    // This holds even if the service's own tasks may leave their data: the task would get an empty
    // volume.
    let is_pinned_elsewhere = template.has_local_state()
        && service.pin(one_off.slot, one_off.revision).is_some_and(|it| it != node.id);
    if is_pinned_elsewhere || !catalog.volumes.are_on(service, &one_off.as_task(), node) {
        return Err(Unfit::AwayFromData);
    }
    let main = main_task(catalog, service, template, one_off.slot);
    if let Some(sidecar) = template.sidecar()
        && main.is_none_or(|it| it.node != Some(node.id))
    {
        return Err(Unfit::Without(ServiceName::new(&service.name.project, &sidecar.of)));
    }
    let room = NodeCapacity::new(catalog, service, node);
    room.admits(template)?;
    let reserved =
        catalog.ledger().claim(service.id, node.id).map(|it| it.reserved).unwrap_or_default();
    let own = Claim { reserved: reserved + template.reservations, ..Claim::default() };
    match room.holds_beside_others(template, &own) {
        // A one-off task publishes no ports.
        Ok(()) | Err(Unfit::Port(_)) => {
            admit_data(catalog, &catalog.volumes, service, &one_off.as_task(), node)
        }
        Err(unfit) => Err(unfit),
    }
}
