//! Queries about a service's rollout that only the planner and the API need.

use crate::{
    catalog::{Catalog, Changes, Command, Plan, state},
    ids::RevisionNo,
    model::{CatalogEvent, EventKind, Message, Phase, Scale, Service},
    policy::Hook,
};

/// The revision that the service's atomic release would roll it back to, if that is stable. A newer
/// stable revision may belong to a release that the other services are not rolling back to.
pub fn stable_before_release(catalog: &Catalog, service: &Service) -> Option<RevisionNo> {
    let id = service.rollout.is_provisional.then(|| state::release_id_of(catalog, service))?;
    let release = catalog.releases.stored(&service.name.project).iter().find(|it| it.id == id)?;
    let from = release.changes.get(&service.id)?.from?;
    let is_stable = service.revisions.get(&from)?.stable_at.is_some();
    (is_stable && from != service.rollout.target).then_some(from)
}

/// Ends a hold in a mesh that does not have `Feature::ResumeCommand`. There `Resume` does nothing
/// to a running rollout, and a plan is the only command that the previous version would follow.
pub fn end_of_hold(service: &Service) -> Option<Command> {
    let mut rollout = service.rollout.clone();
    rollout.steps.hold_until.take().filter(|_| rollout.phase() == Phase::Running)?;
    rollout.steps.resumed = true;
    let events = vec![(EventKind::Rollout, Message::text(&CatalogEvent::HoldEnded.to_string()))];
    let changes = Changes { rollout: Some(rollout), events, ..Changes::default() };
    let (service, epoch, version) = (service.id, service.supervisor.epoch, service.version);
    Some(Command::Plan(Box::new(Plan { service, epoch, version, changes })))
}

/// Whether the service lost all its slots during an update that had not yet proved itself. The
/// update continues once there are slots again: ending it would start them all on the new revision.
pub fn has_interrupted_update(service: &Service) -> bool {
    let (rollout, steps) = (&service.rollout, &service.rollout.steps);
    rollout.phase() == Phase::Running
        && service.slots.is_empty()
        && (service.is_stopped() || matches!(service.scale, Scale::Replicas(0) | Scale::Global))
        && (steps.taken > 0 || steps.hold_until.is_some())
        && service.has_unproven_update()
}

/// Whether `judge` is asked about it now, if only as a shadow.
pub fn is_being_judged(catalog: &Catalog, service: &Service) -> bool {
    service.rollout.is_active()
        && service.has_unproven_update()
        && catalog.policies.is_consulted(service, Hook::Judge)
}
