//! What the end of one rollout means for its release. An atomic release is rolled back here, in the
//! write that records the failure, so the rollback depends on no client or supervisor staying up.

use super::{Write, webhooks};
use crate::{
    catalog::{Catalog, Result, Subject, refuse, state},
    codec::Feature,
    ids::{Index, RevisionNo, ServiceId},
    model::{AlertKind, CatalogEvent, Gate, Phase, ReleaseOutcome, Service},
    policy::Hook,
};

/// Refuses a restart or a new secret, whose rollout would take the service out of its atomic
/// release.
pub fn check_not_provisional(service: &Service) -> Result<()> {
    if service.rollout.is_provisional {
        refuse!(
            "{} is part of an atomic release that is still in progress; wait for it, or end it \
             with `meshnode rollout cancel` on a service that is rolling out",
            service.name
        );
    }
    Ok(())
}

/// Runs after each command. `before` is the catalog that it was applied to.
pub fn follow_rollouts(write: &mut Write, before: &Catalog) {
    let after = write.catalog.clone();
    let stage = |it: &Service| (it.rollout.id, it.rollout.course, it.rollout.phase(), it.removal);
    for (old, new) in after.services_changed_since(before) {
        let Some((old, new)) = old.zip(new).filter(|(old, new)| stage(old) != stage(new)) else {
            continue;
        };
        if old.rollout.id == new.rollout.id {
            webhooks::alert_of_rollout(write, old, new);
            if new.rollout.has_failed() && !old.rollout.has_failed() {
                fail_release(write, new);
            }
        } else if old.rollout.is_active() {
            supersede(write, &old.name.project, state::release_id_of(before, old));
        }
        if old.rollout.is_provisional {
            confirm_if_over(write, &old.name.project, state::release_id_of(before, old));
        }
    }
}

/// A later change has replaced a part of `release`, so an undo must not choose it.
pub fn supersede(write: &mut Write, project: &str, release: Index) {
    let release = write.catalog.releases.find(project, release);
    if let Some(release) = release.filter(|it| it.failure.is_none()) {
        release.outcome = ReleaseOutcome::Superseded;
    }
}

fn provisional(catalog: &Catalog, project: &str, release: Index) -> Vec<Service> {
    let is_member =
        |it: &Service| it.rollout.is_provisional && state::release_id_of(catalog, it) == release;
    let members = catalog.services_of(project).filter(|it| is_member(it));
    members.map(|it| Service::clone(it)).collect()
}

fn confirm_if_over(write: &mut Write, project: &str, release: Index) {
    let is_open = |it: &Service| {
        it.rollout.is_active()
            && it.removal.is_none()
            && state::release_id_of(&write.catalog, it) == release
    };
    if !write.catalog.services_of(project).any(|it| is_open(it)) {
        confirm(write, project, release);
    }
}

fn confirm(write: &mut Write, project: &str, release: Index) {
    for mut service in provisional(&write.catalog, project, release) {
        service.rollout.is_provisional = false;
        write.put(service);
    }
}

fn fail_release(write: &mut Write, failed: &Service) {
    let (project, rollout) = (&failed.name.project, &failed.rollout);
    let id = state::release_id_of(&write.catalog, failed);
    let Some(release) = write.catalog.releases.find(project, id) else { return };
    let failure = format!("{}: {}", failed.name.name, rollout.reason().unwrap_or_default());
    release.failure.get_or_insert(failure.clone());
    // Whoever cancels a rollout wants each slot to keep its revision.
    let rolls_back = rollout.is_provisional && rollout.phase() != Phase::Cancelled;
    if release.outcome != ReleaseOutcome::RolledBack {
        release.outcome =
            if rolls_back { ReleaseOutcome::RolledBack } else { ReleaseOutcome::Failed };
    }
    let (number, changes) = (release.number, release.changes.clone());
    if rolls_back {
        let event = CatalogEvent::ReleaseRolledBack(project.into(), number, (&failure).into());
        webhooks::alert(
            write,
            (Subject::Project(project.into()), AlertKind::Rollback),
            None,
            event,
        );
        let reason = format!("release {number} failed, in {failure}");
        let members = provisional(&write.catalog, project, id);
        for service in members.into_iter().filter(|it| it.removal.is_none()) {
            let from = changes.get(&service.id).and_then(|it| it.from);
            let from = from.filter(|it| service.revisions.contains_key(it));
            roll_back_member(write, service.id, from, &reason);
        }
    }
    confirm(write, project, id);
}

fn roll_back_member(write: &mut Write, id: ServiceId, from: Option<RevisionNo>, reason: &str) {
    let Ok(mut service) = write.service(id) else { return };
    // A rollback asks no required policy, so it must not go to what one of those has held.
    let has_run = |it: &RevisionNo| {
        service.was_in_service(*it) || service.slots.values().any(|slot| slot == it)
    };
    let from = match write.catalog.policies.requires(&service, Hook::Pace) {
        true => from.and_then(|it| Some(it).filter(has_run).or(service.revision_before_rollout())),
        false => from,
    };
    let (rollout, is_job) = (&service.rollout, state::is_one_shot_at(&service, from));
    let is_rolling_back = rollout.is_rollback();
    // Its own policy rolls back to a stable revision, even if it had none before the release.
    let needs_redirect =
        write.catalog.has(Feature::OperationOutcomes) && !is_job && from != Some(rollout.target);
    let to = match from {
        _ if is_rolling_back && !needs_redirect => return,
        // The job has not started.
        from if rollout.is_gated() && is_job => still_on(&service, from),
        _ if is_job && rollout.has_failed() => None,
        // A job's work cannot be undone, and interrupting it might be worse.
        _ if is_job => return,
        from => from,
    };
    let (is_judged, index) = (state::is_judged(&write.catalog, &service), write.catalog.index);
    let rollout = &mut service.rollout;
    rollout.turn_back(to, reason.into(), is_judged, index, write.now);
    rollout.set_gate(Gate::Closed);
    let event = match to {
        Some(revision) => CatalogEvent::RollingBackWithRelease(revision, reason.into()),
        None => CatalogEvent::StoppingWithRelease(reason.into()),
    };
    write.event(Some(&service.name), event);
    write.put(service);
}

/// `revision`, if a job whose rollout has not started can return to it without running.
pub fn still_on(service: &Service, revision: Option<RevisionNo>) -> Option<RevisionNo> {
    revision.filter(|revision| service.slots.values().any(|it| it == revision))
}
