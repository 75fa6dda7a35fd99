//! What the end of one rollout means for its release. An atomic one is taken back here, in the write
//! that records the failure, so no client or supervisor has to outlive that.

use super::{Catalog, Rejection, Write};
use crate::{
    codec::Feature,
    ids::{Index, RevisionNo, ServiceId},
    model::{AlertKind, Course, EventKind, Phase, ReleaseOutcome, Service},
};

impl Service {
    /// For a restart or a new secret, whose rollout would take it out of its atomic release.
    pub(super) fn check_not_provisional(&self) -> Result<(), Rejection> {
        match *self.rollout.is_provisional {
            false => Ok(()),
            true => Err(Rejection::Refused(format!(
                "{} is part of an atomic release that is still under way; wait for that, or end it \
                 with `meshnode rollout cancel` on a service that is rolling out",
                self.name
            ))),
        }
    }
}

impl Catalog {
    /// Where the service's atomic release would take it back to, if that is stable. A newer stable
    /// revision may be of a release that the other services are not going back to.
    pub fn stable_before_release(&self, service: &Service) -> Option<RevisionNo> {
        let id = service.rollout.is_provisional.then(|| self.release_id_of(service))?;
        let release = self.releases.stored(&service.name.project).iter().find(|it| it.id == id)?;
        let from = release.changes.get(&service.id)?.from?;
        let is_stable = service.revisions.get(&from)?.stable_at.is_some();
        (is_stable && from != service.rollout.target).then_some(from)
    }
}

impl Write {
    /// After each command. `before` is the catalog that it was applied to.
    pub(super) fn follow_rollouts(&mut self, before: &Catalog) {
        let after = self.catalog.clone();
        let stage = |it: &Service| (it.rollout.id, it.rollout.course, it.rollout.phase, it.removal);
        for (old, new) in after.services_changed_since(before) {
            let Some((old, new)) = old.zip(new).filter(|(old, new)| stage(old) != stage(new))
            else {
                continue;
            };
            if old.rollout.id == new.rollout.id {
                self.alert_of_rollout(old, new);
                if new.rollout.has_failed() && !old.rollout.has_failed() {
                    self.fail_release(new);
                }
            } else if old.rollout.is_active() {
                self.cut_short(&old.name.project, before.release_id_of(old));
            }
            if *old.rollout.is_provisional {
                self.confirm_if_over(&old.name.project, before.release_id_of(old));
            }
        }
    }

    /// Something later has taken the place of a part of `release`, so it is none to go back to.
    pub(super) fn cut_short(&mut self, project: &str, release: Index) {
        let release = self.catalog.releases.find(project, release);
        if let Some(release) = release.filter(|it| it.failure.is_none()) {
            release.outcome = ReleaseOutcome::Superseded;
        }
    }

    fn provisional(&self, project: &str, release: Index) -> Vec<Service> {
        let is_member =
            |it: &Service| *it.rollout.is_provisional && self.catalog.release_id_of(it) == release;
        self.catalog
            .services_of(project)
            .filter(|it| is_member(it))
            .map(|it| Service::clone(it))
            .collect()
    }

    fn confirm_if_over(&mut self, project: &str, release: Index) {
        let is_open = |it: &Service| {
            it.rollout.is_active()
                && it.removal.is_none()
                && self.catalog.release_id_of(it) == release
        };
        if !self.catalog.services_of(project).any(|it| is_open(it)) {
            self.confirm(project, release);
        }
    }

    fn confirm(&mut self, project: &str, release: Index) {
        for mut service in self.provisional(project, release) {
            *service.rollout.is_provisional = false;
            self.put(service);
        }
    }

    fn fail_release(&mut self, failed: &Service) {
        let (project, rollout) = (&failed.name.project, &failed.rollout);
        let id = self.catalog.release_id_of(failed);
        let Some(release) = self.catalog.releases.find(project, id) else { return };
        let failure =
            format!("{}: {}", failed.name.name, rollout.reason.as_deref().unwrap_or_default());
        release.failure.get_or_insert(failure.clone());
        // Whoever cancels a rollout wants each slot to keep its revision.
        let goes_back = *rollout.is_provisional && rollout.phase != Phase::Cancelled;
        if release.outcome != ReleaseOutcome::RolledBack {
            release.outcome =
                if goes_back { ReleaseOutcome::RolledBack } else { ReleaseOutcome::Failed };
        }
        let (number, changes) = (release.number, release.changes.clone());
        if goes_back {
            self.alert(
                AlertKind::Rollback,
                None,
                &format!("release {number} of {project} is rolled back, as it failed in {failure}"),
            );
            let reason = format!("release {number} failed, in {failure}");
            for service in
                self.provisional(project, id).into_iter().filter(|it| it.removal.is_none())
            {
                let from = changes.get(&service.id).and_then(|it| it.from);
                self.take_back(
                    service.id,
                    from.filter(|it| service.revisions.contains_key(it)),
                    &reason,
                );
            }
        }
        self.confirm(project, id);
    }

    fn take_back(&mut self, id: ServiceId, from: Option<RevisionNo>, reason: &str) {
        let Ok(mut service) = self.service(id) else { return };
        let (rollout, is_one_shot) = (&service.rollout, service.is_one_shot_at(from));
        let has_turned = rollout.course == Course::Rollback;
        // Its own policy goes to a stable revision, even if it had none before the release.
        let is_astray = self.catalog.has(Feature::OperationOutcomes)
            && !is_one_shot
            && from != Some(rollout.target);
        let to = match from {
            _ if has_turned && !is_astray => return,
            // It has not begun.
            from if rollout.gated && is_one_shot => service.still_on(from),
            _ if is_one_shot && rollout.has_failed() => None,
            // What it has done cannot be undone, and cutting it short might be worse.
            _ if is_one_shot => return,
            from => from,
        };
        let (is_judged, index) = (self.catalog.is_judged(&service), self.catalog.index);
        let rollout = &mut service.rollout;
        let failed = rollout.failed_before_rollback;
        rollout.turn_back(to.unwrap_or(rollout.target), reason.into(), is_judged, index, self.now);
        if has_turned {
            rollout.failed_before_rollback = failed;
        }
        (rollout.gated, *rollout.runs_nothing) = (true, to.is_none());
        let deed = to.map_or("stopping".into(), |it| format!("rolling back to revision {it}"));
        self.event(EventKind::Rollout, Some(&service.name), format!("{deed}: {reason}"));
        self.put(service);
    }
}
