//! Which tasks a sidecar's tasks run beside.

use super::Catalog;
use crate::{
    ids::{ServiceName, SlotNo},
    model::{Intent, Role, Scale, Service, Task, Template},
};

/// The service that `template`, which is one of `service`'s, makes it a sidecar of.
pub fn main_service<'a>(
    catalog: &'a Catalog,
    service: &Service,
    template: &Template,
) -> Option<&'a Service> {
    let name = ServiceName::new(&service.name.project, &template.sidecar()?.of);
    catalog.service_named(&name).map(|it| &**it)
}

/// The main task that a new sidecar task of `slot` should run beside. A sidecar with more slots
/// than its main service wraps around.
pub fn main_task<'a>(
    catalog: &'a Catalog,
    service: &Service,
    template: &Template,
    slot: SlotNo,
) -> Option<&'a Task> {
    let main = main_service(catalog, service, template)?;
    // Its slots follow its scale only with its next plan.
    let slots = match main.scale {
        Scale::Replicas(count) => count,
        Scale::Global => main.slots.len() as u32,
    };
    let corresponds = |task: &Task| match service.scale {
        Scale::Global => task.node == service.homes.get(&slot).copied(),
        Scale::Replicas(_) => {
            slot.saturating_sub(1).checked_rem(slots).map(|it| it + 1) == Some(task.slot)
        }
    };
    let mut primaries = main.tasks.values().filter(|it| it.is(Role::Primary));
    primaries.find(|it| corresponds(it) && can_be_joined(catalog, it))
}

pub fn can_be_joined(catalog: &Catalog, task: &Task) -> bool {
    task.intent == Intent::Run && task.node.is_some_and(|it| !catalog.is_out_of_reach(it))
}

/// A service that may be writing to `service`'s volumes, though its own template does not name
/// them.
pub(super) fn volume_borrower<'a>(catalog: &'a Catalog, service: &Service) -> Option<&'a Service> {
    let borrows = |template: &Template| {
        let mut lenders = template.sidecar().into_iter().flat_map(|it| &it.volumes_from);
        lenders.any(|(name, read_only)| *name == service.name.name && !read_only)
    };
    let others = service.bindings.keys().filter_map(|id| catalog.services.get(id)).map(|it| &**it);
    let mut active = others.filter(|it| !it.is_stopped() || it.placements().next().is_some());
    active.find(|it| it.templates_in_use().any(|it| borrows(it)))
}
