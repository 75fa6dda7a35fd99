//! Queries about a service's rollout, and what a judged one means for the service's traffic.

use crate::{
    catalog::{Catalog, Changes, Command, Plan, state},
    ids::RevisionNo,
    model::{CatalogEvent, EventKind, Message, Order, Phase, Scale, Service},
    policy::Hook,
};

/// Traffic is withdrawn from a revision only while the other tasks would get at most this many
/// times their even share. Late in a rollback, all of it could otherwise fall on the first task
/// that is back.
const MAX_OVERLOAD: usize = 4;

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

/// Why `x-mesh.replay_requests` will not protect the service's visitors.
pub fn replay_warning(catalog: &Catalog, service: &Service) -> Option<String> {
    let (name, settings) = (&service.name, &service.settings);
    settings.replay.as_ref()?;
    let is_replaced_first = service.scale == Scale::Replicas(1)
        && (settings.update.order == Order::StopFirst
            || service.target().singleton
            || !service.exclusive_data(service.rollout.target).is_empty());
    let problem = match () {
        () if !catalog.policies.is_consulted(service, Hook::Judge) => {
            "it has no judge; add `judge: regression-guard` under `x-mesh.policies`"
        }
        () if !service.may_get_requests() => {
            "it has no ingress rule, and no port with `app_protocol: http`"
        }
        () if is_replaced_first => {
            "its one task stops before the new one starts, which then gets them at once; use two \
             replicas, or `order: start-first`"
        }
        () => return None,
    };
    Some(format!(
        "`replay_requests` cannot keep a bad release of {name} from its visitors: {problem}"
    ))
}

/// The revision that gets only a share of the requests, and that share, unless it is zero.
pub fn traffic_share(catalog: &Catalog, service: &Service) -> Option<(RevisionNo, f64)> {
    state::judged_share(catalog, service).filter(|(_, share)| *share > 0.0)
}

/// The share that the submitted revision is held to, while the rollout is active.
pub fn limited_share(catalog: &Catalog, service: &Service) -> Option<f64> {
    state::judged_share(catalog, service).filter(|_| service.rollout.is_active()).map(|it| it.1)
}

/// Removes the tasks that should get no traffic from `healthy`, all of a service's healthy tasks.
pub fn withdraw_tasks<T>(
    catalog: &Catalog,
    service: &Service,
    healthy: &mut Vec<T>,
    revision_of: impl Fn(&T) -> RevisionNo,
) {
    let judged = state::judged_share(catalog, service);
    let is_served = |task: &T| {
        let revision = revision_of(task);
        judged != Some((revision, 0.0)) && !service.rollout.withdrawn.contains(&revision)
    };
    if judged.is_none() && service.rollout.withdrawn.is_empty() {
        return;
    }
    let others = healthy.iter().filter(|it| is_served(it)).count();
    if others > 0 && others * MAX_OVERLOAD >= healthy.len().min(service.slots.len()) {
        healthy.retain(is_served);
    }
}
