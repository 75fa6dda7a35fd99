//! Holding a rollout until the services that it depends on are ready for it.

use std::collections::BTreeSet;

use super::{Draft, Waiting};
use crate::{
    catalog::Catalog,
    model::{
        BindingState, Condition, Course, Milestone, Phase, Reprieve, Role, Service, TaskState,
    },
};

enum Readiness {
    Ready,
    NotYet,
    Failed,
}

impl Draft<'_> {
    pub fn await_dependencies(&mut self) {
        if !self.service.rollout.gated || !self.service.rollout.is_active() {
            return;
        }
        if self.service.rollout.goes_back() {
            return self.await_consumers();
        }
        let mut ready = true;
        for (provider, binding) in self.catalog.providers_of(self.service.id) {
            let Some(&condition) = self.service.needs.get(&provider.id) else { continue };
            let name = provider.name.clone();
            let needs_output = self.service.target().bound_to.contains(&name)
                && provider.settings.bindings.bind.is_some()
                && binding.state != BindingState::Bound;
            let reason = match readiness(provider, condition, &self.service) {
                Readiness::Failed => {
                    return self.abort(format!("it depends on {name}, which failed"));
                }
                Readiness::NotYet => Waiting::Dependency { provider: name, condition },
                Readiness::Ready if needs_output => {
                    let error = binding.setback.as_ref().map(|setback| setback.error.clone());
                    let deadline =
                        self.service.rollout.started_at + self.service.settings.start_timeout;
                    if self.has_passed(deadline) {
                        let error = error.unwrap_or_else(|| "no healthy task ran it".into());
                        return self.abort(format!(
                            "{name} did not bind it within its start timeout: {error}"
                        ));
                    }
                    Waiting::Bind { provider: name, error }
                }
                Readiness::Ready => continue,
            };
            self.wait(reason);
            ready = false;
        }
        if ready {
            self.service.rollout.gated = false;
        } else if let Some(halt) = halt_upstream(self.catalog, &self.service) {
            self.outcome.waiting.insert(0, halt);
        }
    }

    /// A release goes back in the opposite order: a new consumer may need its new provider.
    fn await_consumers(&mut self) {
        let (mut unvisited, mut seen) =
            (Vec::from_iter(self.service.bindings.keys().copied()), BTreeSet::new());
        while let Some(id) = unvisited.pop() {
            let Some(consumer) = self.catalog.services.get(&id).filter(|_| seen.insert(id)) else {
                continue;
            };
            // The rollouts of a release that took another over have different ids.
            let is_taken_back_too = consumer.name.project == self.service.name.project
                && [consumer.rollout.course, self.service.rollout.course] == [Course::Rollback; 2];
            if (consumer.rollout.id == self.service.rollout.id || is_taken_back_too)
                && consumer.rollout.is_active()
                && consumer.removal.is_none()
            {
                return self
                    .wait(halt_of(consumer).unwrap_or(Waiting::Consumer(consumer.name.clone())));
            }
            unvisited.extend(consumer.bindings.keys());
        }
        self.service.rollout.gated = false;
    }

    /// Whether its atomic release may yet need the revision before.
    pub fn awaits_release(&mut self) -> bool {
        let rollout = &self.service.rollout;
        if *rollout.is_provisional {
            let release = self.catalog.release_id_of(self.input.service);
            let members = self
                .catalog
                .services_of(&self.service.name.project)
                .filter(|it| it.rollout.is_active() && self.catalog.release_id_of(it) == release);
            let halt = members.filter_map(|it| halt_of(it)).next();
            self.wait(halt.unwrap_or(Waiting::Release));
        }
        *self.service.rollout.is_provisional
    }
}

fn readiness(provider: &Service, condition: Condition, consumer: &Service) -> Readiness {
    let rollout = &provider.rollout;
    // A new sidecar may be just what its main service's update needs in order to become healthy.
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
        rollout.given_up_at.filter(|_| rollout.phase != Phase::Completed || rollout.goes_back())
    {
        // An old failure is no obstacle, as long as the provider has something that works.
        let concerns_us = given_up_at >= consumer.rollout.id || condition == Condition::Completed;
        let works = provider.newest_stable(None).is_some();
        return if concerns_us || !works { Readiness::Failed } else { Readiness::Ready };
    }
    if condition == Condition::Completed && !rollout.is_active() {
        return completion(provider);
    }
    // An update must prove itself before its consumers follow. A first deployment need not.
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

/// A rollout that cannot go on by itself, and that this one waits for, directly or through others.
fn halt_upstream(catalog: &Catalog, service: &Service) -> Option<Waiting> {
    let awaited = |it: &Service| -> Vec<_> {
        it.needs
            .iter()
            .filter(|(_, condition)| **condition != Condition::Bound)
            .map(|(id, _)| *id)
            .collect()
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
        if provider.rollout.phase == Phase::Running && provider.rollout.gated {
            unvisited.extend(awaited(provider));
        }
    }
    None
}

fn halt_of(service: &Service) -> Option<Waiting> {
    let stays = || service.tasks.values().any(|it| it.reprieve == Some(Reprieve::Stay));
    match service.rollout.phase {
        Phase::Paused => Some(Waiting::PausedDependency(service.name.clone())),
        Phase::Running if service.has_interrupted_update() => {
            Some(Waiting::InterruptedDependency(service.name.clone()))
        }
        Phase::Running if stays() => Some(Waiting::StalledDependency(service.name.clone())),
        _ => None,
    }
}
