//! What keeps a service awake, besides its own requests.

use crate::{
    catalog::{Catalog, state},
    ids::ServiceName,
    ingress::has_traefik_routers,
    model::{BindingState, Intent, Service, Sleep},
};

impl Service {
    /// Whether clients reach it through gateways, which can hold them while it wakes up.
    pub fn is_published(&self) -> bool {
        let networking = &self.target().networking;
        !networking.ingress.is_empty()
            || !networking.ports.is_empty()
            || has_traefik_routers(&self.settings.labels)
    }

    /// Whether it has a task that runs or is about to.
    fn is_at_work(&self) -> bool {
        let mut tasks = self.tasks.values();
        tasks.any(|it| it.end.is_none() && (it.intent != Intent::Stop || it.node.is_some()))
            || !self.one_offs.is_empty()
            || *self.sleep == Sleep::Waking
    }
}

/// The service that a sidecar runs beside, and so sleeps with.
pub fn main_of<'a>(catalog: &'a Catalog, service: &Service) -> Option<&'a Service> {
    state::main_service(catalog, service, service.target())
}

/// A service that needs `service` to run. Connections between containers pass no gateway, so one
/// that is not published is needed by all of its project that are, whatever `depends_on` says.
pub fn needed_by<'a>(catalog: &'a Catalog, service: &'a Service) -> Option<&'a ServiceName> {
    let commands = &service.settings.bindings;
    let of_consumers = service.bindings.iter().find_map(|(id, binding)| {
        let consumer = catalog.services.get(id);
        let is_leaving = binding.severed
            || consumer
                .is_none_or(|it| it.removal.is_some() || !it.needs.contains_key(&service.id));
        let awaits_command = match is_leaving {
            true => commands.unbind.is_some() && binding.has_effect(),
            false => commands.bind.is_some() && binding.state != BindingState::Bound,
        };
        let is_used = consumer.is_some_and(|it| it.is_at_work() && !follows(catalog, it, service));
        (awaits_command || is_used).then_some(&binding.consumer)
    });
    of_consumers.or_else(|| {
        let project =
            catalog.services_of(&service.name.project).filter(|_| !service.is_published());
        let mut awake = project.filter(|it| !it.is_stopped() && it.is_at_work());
        awake.find(|it| it.is_published() && main_of(catalog, it).is_none()).map(|it| &it.name)
    })
}

/// Whether `consumer` stays awake for `provider`, and so must not keep that awake in turn.
fn follows(catalog: &Catalog, consumer: &Service, provider: &Service) -> bool {
    main_of(catalog, consumer).is_some_and(|it| it.id == provider.id)
        || consumer.settings.sleep_after.is_some()
            && consumer.name.project == provider.name.project
            && provider.is_published()
            && !consumer.is_published()
}
