//! Queries about one service's dependents and its rollout.

use super::Catalog;
use crate::{
    ids::RevisionNo,
    model::{Judgement, Phase, Service},
    policy::Hook,
};

/// Whether rolling back to `revision` would run a job again.
pub fn is_one_shot_at(service: &Service, revision: Option<RevisionNo>) -> bool {
    let is_over =
        |revision| service.tasks.values().all(|it| it.revision != revision || it.end.is_some());
    let has_run = revision
        .filter(|it| service.revisions.contains_key(it))
        .is_some_and(|it| service.would_run_again(it) && is_over(it));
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
    service
        .newest_stable(None)
        .filter(|it| is_idle && is_halted(service) && *it != service.rollout.target)
}
