//! Which tasks a sidecar's tasks run beside.

use super::Catalog;
use crate::{
    ids::{ServiceName, SlotNo},
    model::{Intent, Role, Scale, Service, Task, Template},
};

impl Catalog {
    /// The service that `template`, which is one of `service`'s, makes it a sidecar of.
    pub fn main_service(&self, service: &Service, template: &Template) -> Option<&Service> {
        self.service_named(&ServiceName::new(&service.name.project, &template.sidecar()?.of))
            .map(|it| &**it)
    }

    /// The task to put a new one of `slot` beside. With more slots than its main service has, a
    /// sidecar goes round them.
    pub fn main_task(&self, service: &Service, template: &Template, slot: SlotNo) -> Option<&Task> {
        let main = self.main_service(service, template)?;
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
        main.tasks
            .values()
            .find(|it| it.is(Role::Primary) && corresponds(it) && self.can_be_joined(it))
    }

    pub fn can_be_joined(&self, task: &Task) -> bool {
        task.intent == Intent::Run
            && task.node.and_then(|it| self.nodes.get(&it)).is_some_and(|it| !it.is_lost())
    }

    /// A service that may be writing to `service`'s volumes, though its own template does not name them.
    pub(super) fn borrower_of_volumes(&self, service: &Service) -> Option<&Service> {
        let borrows = |template: &Template| {
            template.sidecar().is_some_and(|it| {
                it.volumes_from
                    .iter()
                    .any(|(name, read_only)| *name == service.name.name && !read_only)
            })
        };
        let others = service.bindings.keys().filter_map(|id| self.services.get(id)).map(|it| &**it);
        others
            .filter(|it| !it.is_stopped() || it.placements().next().is_some())
            .find(|it| it.templates_in_use().any(|it| borrows(it)))
    }
}
