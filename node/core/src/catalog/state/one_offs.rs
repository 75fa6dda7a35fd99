//! Whether a one-off task, started by `meshnode run`, fits on a node.

use super::{
    Catalog,
    claims::Claim,
    fit::{NodeCapacity, Unfit},
    sidecars::main_task,
};
use crate::{
    ids::{ServiceName, TaskId},
    model::{Intent, Node, OneOff, Role, Service, Task},
    time::Timestamp,
};

impl OneOff {
    /// So that the placement rules for a slot's tasks apply to it.
    pub(crate) fn as_task(&self) -> Task {
        Task {
            id: TaskId(0),
            slot: self.slot,
            revision: self.revision,
            node: Some(self.node),
            role: Role::Extra,
            intent: Intent::Run,
            created_at: Timestamp::default(),
            rollout: None,
            judged: 0,
            reprieve: None,
            end: None,
            main: Default::default(),
        }
    }
}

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
    if let Some(sidecar) = template.sidecar()
        && main_task(catalog, service, template, one_off.slot)
            .is_none_or(|it| it.node != Some(node.id))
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
        Ok(()) | Err(Unfit::Port(_)) => catalog.volumes.admit(service, &one_off.as_task(), node),
        Err(unfit) => Err(unfit),
    }
}
