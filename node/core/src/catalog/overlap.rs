//! A deploy that comes while another release of its project is under way.
//!
//! If either is atomic, they cannot go back one by one: that would leave some services on the earlier
//! release and some on the one before it. So the later release takes the earlier one over. It is
//! atomic, has that one's services too, and goes back to where that one would have.

use std::collections::BTreeSet;

use super::{
    Catalog, Command, Proposal, Rejection,
    releases::{KEPT, Transitions},
};
use crate::{
    codec::Feature,
    ids::Index,
    model::{Release, ReleaseNo, Service, Transition},
};

/// A release that a deploy takes over.
pub(super) struct Overlap {
    pub id: Index,
    number: ReleaseNo,
    /// Of the services that are still on it.
    changes: Transitions,
}

impl Overlap {
    /// Adds its services to the `changes` of the later release.
    pub fn extend(&self, changes: &mut Transitions) {
        for (id, earlier) in &self.changes {
            changes.entry(*id).or_insert(*earlier).from = earlier.from;
        }
    }
}

impl Catalog {
    /// The release that a service's latest rollout stands or falls with: the one that began the
    /// rollout, or a later one that has taken that over.
    pub fn release_id_of(&self, service: &Service) -> Index {
        let own = service.rollout.id;
        if !*service.rollout.is_provisional || !self.has(Feature::OperationOutcomes) {
            return own;
        }
        let mut releases = self.releases.stored(&service.name.project).iter();
        releases.rfind(|it| it.changes.contains_key(&service.id)).map_or(own, |it| it.id.max(own))
    }

    /// The releases of `project` that a deploy which makes `changes` takes over.
    pub(super) fn overlaps(
        &self,
        project: &str,
        changes: &Transitions,
        is_atomic: bool,
    ) -> Vec<Overlap> {
        let releases = self.releases_of(project);
        let overlap = |release: &Release| {
            let members: Vec<_> = self.still_on(release).collect();
            let mut changed = members.iter().filter(|(it, _)| changes.contains_key(&it.id));
            let is_taken_over = if members.iter().any(|(it, _)| *it.rollout.is_provisional) {
                // It could not go back without its record.
                let is_pushed_out = releases.len() >= KEPT && releases[0].id == release.id;
                is_atomic || is_pushed_out || changed.next().is_some()
            } else {
                is_atomic
                    && release.failure.is_none()
                    && release.restores.is_none()
                    && changed.any(|(it, _)| it.rollout.is_active())
            };
            is_taken_over.then(|| Overlap {
                id: release.id,
                number: release.number,
                changes: members.iter().map(|(it, change)| (it.id, *change)).collect(),
            })
        };
        releases.iter().filter_map(|it| overlap(it)).collect()
    }

    /// The services of `release` that nothing has moved on from it, and that could still go back.
    fn still_on<'a>(
        &'a self,
        release: &'a Release,
    ) -> impl Iterator<Item = (&'a Service, Transition)> {
        release.changes.iter().filter_map(|(id, change)| {
            let service = &**self.services.get(id)?;
            let is_on_it = service.removal.is_none() && self.release_id_of(service) == release.id;
            let can_go_back = change.from.is_none_or(|it| service.revisions.contains_key(&it));
            (is_on_it && can_go_back).then_some((service, *change))
        })
    }

    /// Below the level at which one release takes another over, refuses a deploy that would need it to.
    pub(super) fn check_overlap(&self, proposal: &Proposal) -> Result<(), Rejection> {
        let Command::Deploy { services, .. } = &proposal.command else { return Ok(()) };
        let is_atomic = proposal.options.is_atomic;
        let projects: BTreeSet<_> = services.iter().map(|it| &*it.name.project).collect();
        let may_overlap =
            |it: &Service| *it.rollout.is_provisional || is_atomic && it.rollout.is_active();
        if self.has(Feature::OperationOutcomes)
            || !projects.iter().flat_map(|it| self.services_of(it)).any(|it| may_overlap(it))
        {
            return Ok(());
        }
        let receipt = self.clone().apply(proposal)?;
        for (project, changes) in self.transitions(&receipt.services) {
            for overlap in self.overlaps(project, &changes, is_atomic) {
                let mut together = changes.clone();
                overlap.extend(&mut together);
                if together != changes {
                    return Err(Rejection::Refused(format!(
                        "release {} of {project} is still under way, and at this mesh's format it \
                         could not be rolled back together with this deploy. Wait for it, or end it \
                         with `meshnode rollout undo -p {project}`. After `meshnode settings set \
                         format {}`, such a deploy takes the earlier release over",
                        overlap.number,
                        crate::codec::FORMAT
                    )));
                }
            }
        }
        Ok(())
    }
}
