//! Holding a rollout until the services that it depends on are ready for it.

use std::collections::BTreeSet;

use mesh_core::{
    catalog::{Catalog, state, view},
    model::{BindingState, Condition, Course, Milestone, Phase, Role, Service, TaskState},
};

use super::failures::abort;
use crate::{Draft, Outbox, RolloutEdit, Waiting};

enum Readiness {
    Ready,
    NotYet,
    Failed,
}

/// Opens the rollout's gate once its dependencies are ready, or aborts it if one has failed.
pub fn await_ready(draft: &Draft, out: &mut Outbox) -> Option<RolloutEdit> {
    let Draft { catalog, service, .. } = draft;
    if !service.rollout.is_gated() || !service.rollout.is_active() {
        return None;
    }
    if service.rollout.goes_back() {
        let Some(consumer) = awaited_consumer(catalog, service) else {
            return super::pace::open_gate(draft, out);
        };
        out.wait(halt_of(consumer).unwrap_or(Waiting::Consumer(consumer.name.clone())));
        return None;
    }
    let mut is_ready = true;
    for (provider, binding) in catalog.providers_of(service.id) {
        let Some(&condition) = service.needs.get(&provider.id) else { continue };
        let name = provider.name.clone();
        let needs_output = service.target().bound_to.contains(&name)
            && provider.settings.bindings.bind.is_some()
            && binding.state != BindingState::Bound;
        match readiness(provider, condition, service) {
            Readiness::Failed => {
                return Some(abort(format!("the service depends on {name}, which failed"), out));
            }
            Readiness::NotYet => out.wait(Waiting::Dependency { provider: name, condition }),
            Readiness::Ready if needs_output => {
                let error = binding.setback.as_ref().map(|setback| setback.error.clone());
                // A policy may have held the provider for longer than the timeout.
                let tasks_since = provider.tasks.values().map(|it| it.created_at).min();
                let since = tasks_since.into_iter().fold(service.rollout.started_at, Ord::max);
                if out.has_passed(since + service.settings.start_timeout) {
                    let error = error.as_deref().unwrap_or("no task was healthy");
                    let reason = format!("{name} did not bind within the start timeout: {error}");
                    return Some(abort(reason, out));
                }
                out.wait(Waiting::Bind { provider: name, error });
            }
            Readiness::Ready => continue,
        }
        is_ready = false;
    }
    if !is_ready && let Some(halt) = halt_upstream(catalog, service) {
        out.wait_first(halt);
    }
    is_ready.then(|| super::pace::open_gate(draft, out))?
}

/// A release rolls back consumers first, because a new consumer may need its new provider.
fn awaited_consumer<'a>(catalog: &'a Catalog, service: &Service) -> Option<&'a Service> {
    let mut unvisited = Vec::from_iter(service.bindings.keys().copied());
    let mut seen = BTreeSet::new();
    while let Some(id) = unvisited.pop() {
        let Some(consumer) = catalog.services.get(&id).filter(|_| seen.insert(id)) else {
            continue;
        };
        // When one release took another over, its rollouts have different ids.
        let rolls_back_too = consumer.name.project == service.name.project
            && consumer.rollout.is_rollback()
            && service.rollout.is_rollback();
        if (consumer.rollout.id == service.rollout.id || rolls_back_too)
            && consumer.rollout.is_active()
            && consumer.removal.is_none()
        {
            return Some(consumer);
        }
        unvisited.extend(consumer.bindings.keys());
    }
    None
}

/// Whether the service's atomic release may still roll back, and so need the previous revision.
pub fn awaits_release(Draft { catalog, service, input, .. }: &Draft, out: &mut Outbox) -> bool {
    if service.rollout.is_provisional {
        let release = state::release_id_of(catalog, input.service);
        let mut members = catalog
            .services_of(&service.name.project)
            .filter(|it| it.rollout.is_active() && state::release_id_of(catalog, it) == release);
        out.wait(members.find_map(|it| halt_of(it)).unwrap_or(Waiting::Release));
    }
    service.rollout.is_provisional
}

fn readiness(provider: &Service, condition: Condition, consumer: &Service) -> Readiness {
    let rollout = &provider.rollout;
    // A new sidecar may be exactly what its main service's update needs to become healthy.
    let is_its_sidecar = consumer
        .target()
        .sidecar()
        .is_some_and(|it| it.shares_network && it.of == provider.name.name);
    if is_its_sidecar
        && consumer.rollout.course == Course::Initial
        && condition == Condition::Started
        && rollout.course == Course::Update
        && rollout.is_active()
    {
        return Readiness::Ready;
    }
    if condition == Condition::Bound {
        return Readiness::Ready;
    }
    if let Some(given_up_at) =
        rollout.given_up_at.filter(|_| rollout.phase() != Phase::Completed || rollout.goes_back())
    {
        // An old failure does not matter, as long as the provider has a stable revision.
        let concerns_us = given_up_at >= consumer.rollout.id || condition == Condition::Completed;
        let works = provider.newest_stable(None).is_some();
        return if concerns_us || !works { Readiness::Failed } else { Readiness::Ready };
    }
    if condition == Condition::Completed && !rollout.is_active() {
        return completion(provider);
    }
    // Consumers wait for an update to end, but only for a milestone of a first deploy.
    let wanted = match condition {
        Condition::Started => Some(Milestone::Started),
        Condition::Healthy => Some(Milestone::Healthy),
        _ => None,
    };
    let far_enough =
        rollout.course == Course::Initial && wanted.is_some_and(|it| rollout.reached >= it);
    if far_enough || !rollout.is_active() { Readiness::Ready } else { Readiness::NotYet }
}

fn completion(provider: &Service) -> Readiness {
    if *provider.is_suspended && provider.slots.is_empty() {
        return Readiness::NotYet;
    }
    let primaries = provider.tasks.values().filter(|task| task.is(Role::Primary));
    let mut ends = primaries.map(|task| task.end.as_ref().map(|end| end.state));
    match ends.find(|state| *state != Some(TaskState::Completed)) {
        None => Readiness::Ready,
        Some(None) => Readiness::NotYet,
        Some(Some(_)) => Readiness::Failed,
    }
}

/// A halted rollout that this one waits for, directly or through others.
fn halt_upstream(catalog: &Catalog, service: &Service) -> Option<Waiting> {
    let awaited = |it: &Service| -> Vec<_> {
        let needs = it.needs.iter().filter(|(_, condition)| **condition != Condition::Bound);
        needs.map(|(id, _)| *id).collect()
    };
    let (mut unvisited, mut seen) = (awaited(service), BTreeSet::new());
    while let Some(id) = unvisited.pop() {
        let Some(provider) = catalog.services.get(&id).filter(|_| seen.insert(id)) else {
            continue;
        };
        if let Some(halt) = halt_of(provider) {
            return Some(halt);
        }
        if *provider.is_suspended && provider.settings.must_complete && provider.slots.is_empty() {
            return Some(Waiting::SuspendedDependency(provider.name.clone()));
        }
        if provider.rollout.phase() == Phase::Running && provider.rollout.is_gated() {
            unvisited.extend(awaited(provider));
        }
    }
    None
}

fn halt_of(service: &Service) -> Option<Waiting> {
    let stays = || service.tasks.values().any(|it| it.stays());
    match service.rollout.phase() {
        Phase::Paused => Some(Waiting::PausedDependency(service.name.clone())),
        Phase::Running if view::rollouts::has_interrupted_update(service) => {
            Some(Waiting::InterruptedDependency(service.name.clone()))
        }
        Phase::Running if stays() => Some(Waiting::StalledDependency(service.name.clone())),
        _ => None,
    }
}
