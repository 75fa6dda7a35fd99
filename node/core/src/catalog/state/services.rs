//! Queries about services: their dependents, their rollouts and their published ports.

use std::collections::BTreeSet;

use super::Catalog;
use crate::{
    ids::{RevisionNo, ServiceName},
    model::{Judgement, Phase, Protocol, Service, Template, WIREGUARD_PORT},
    policy::Hook,
};

/// Whether rolling back to `revision` would run a job again.
pub fn is_one_shot_at(service: &Service, revision: Option<RevisionNo>) -> bool {
    let is_over =
        |revision| service.tasks.values().all(|it| it.revision != revision || it.end.is_some());
    let kept = revision.filter(|it| service.revisions.contains_key(it));
    let has_run = kept.is_some_and(|it| service.would_run_again(it) && is_over(it));
    !service.is_scheduled() && (service.settings.must_complete || has_run)
}

/// The consumers that block the removal of `provider`: all except those that are being removed
/// themselves, or are being updated to do without it.
pub fn dependents<'a>(
    catalog: &'a Catalog,
    provider: &'a Service,
) -> impl Iterator<Item = &'a Service> {
    let bindings = provider.bindings.iter().filter(|(_, binding)| !binding.severed);
    // A consumer that was rolled back may use a binding that it no longer declares.
    let uses_it = |it: &Service| {
        it.needs.contains_key(&provider.id) || it.target().bound_to.contains(&provider.name)
    };
    let consumers = bindings.filter_map(|(id, _)| catalog.services.get(id).map(|it| &**it));
    consumers.filter(move |it| it.removal.is_none() && uses_it(it))
}

/// Whether a `judge` policy decides, or decided, the outcome of the service's latest rollout.
pub fn is_judged(catalog: &Catalog, service: &Service) -> bool {
    service.has_unproven_update() && catalog.policies.is_chosen(service, Hook::Judge)
}

/// The judged revision and its share of the traffic. The limit stays after the rollout is aborted.
pub(crate) fn judged_share(catalog: &Catalog, service: &Service) -> Option<(RevisionNo, f64)> {
    let share = match service.rollout.judgement {
        Judgement::Withdrawing { .. } | Judgement::Withdrawn => 0.0,
        _ if service.rollout.went_through() || !is_judged(catalog, service) => return None,
        Judgement::Unasked => 0.0,
        Judgement::Waiting { share } => share?,
        Judgement::Passed => return None,
    };
    Some((service.rollout.submitted, share))
}

/// Whether its slots stay on their revisions until a person acts.
pub fn is_halted(service: &Service) -> bool {
    matches!(service.rollout.phase(), Phase::Paused | Phase::Aborted | Phase::Cancelled)
}

/// The revision that a halted service with no permanent slots would start with.
pub(crate) fn idle_revision(service: &Service) -> Option<RevisionNo> {
    let is_idle = service.slots.is_empty() || service.is_scheduled();
    let stable = service.newest_stable(None);
    stable.filter(|it| is_idle && is_halted(service) && *it != service.rollout.target)
}

pub fn published_ports(catalog: &Catalog) -> BTreeSet<u16> {
    let templates = catalog.services.values().flat_map(|service| service.templates_in_use());
    templates.flat_map(|it| it.ports()).filter_map(|port| port.published).collect()
}

pub(crate) fn publishes_wireguard_port(template: &Template) -> bool {
    template.ports().any(|it| (it.published, it.protocol) == (Some(WIREGUARD_PORT), Protocol::Udp))
}

pub fn wireguard_port_publisher(catalog: &Catalog) -> Option<&ServiceName> {
    let mut services = catalog.services_by_name();
    let publisher =
        services.find(|it| it.templates_in_use().any(|it| publishes_wireguard_port(it)));
    publisher.map(|it| &it.name)
}
