//! A deploy that arrives while another release of its project is in progress.
//!
//! If either is atomic, they cannot be rolled back separately: that would leave some services on
//! the earlier release and some on the one before it. So the later release takes over the earlier
//! one. It becomes atomic, includes the services of both, and rolls back to where the earlier one
//! would.

use super::{
    Catalog,
    releases::{KEPT, Transitions, release_id_of, releases_of},
};
use crate::{
    ids::Index,
    model::{Release, ReleaseNo, Service, Transition},
};

/// A release that a deploy takes over.
pub(crate) struct Overlap {
    pub id: Index,
    pub number: ReleaseNo,
    /// The changes of the services that are still on that release.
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

/// The releases of `project` that a deploy which makes `changes` takes over.
pub(crate) fn overlaps(
    catalog: &Catalog,
    project: &str,
    changes: &Transitions,
    is_atomic: bool,
) -> Vec<Overlap> {
    let releases = releases_of(catalog, project);
    let overlap = |release: &Release| {
        let members: Vec<_> = members_of(catalog, release).collect();
        let mut changed = members.iter().filter(|(it, _)| changes.contains_key(&it.id));
        let is_taken_over = if members.iter().any(|(it, _)| it.rollout.is_provisional) {
            // A release could not be rolled back once its record is dropped.
            let is_pushed_out = releases.len() >= KEPT && releases[0].id == release.id;
            is_atomic || is_pushed_out || changed.next().is_some()
        } else {
            // If a later release took this one over and then failed, only that records the failure.
            let has_failed =
                release.failure.is_some() || members.iter().any(|(it, _)| it.rollout.has_failed());
            is_atomic
                && !has_failed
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

/// The services that are still on `release`, and that could be rolled back.
fn members_of<'a>(
    catalog: &'a Catalog,
    release: &'a Release,
) -> impl Iterator<Item = (&'a Service, Transition)> {
    release.changes.iter().filter_map(|(id, change)| {
        let service = &**catalog.services.get(id)?;
        let is_on_it = service.removal.is_none() && release_id_of(catalog, service) == release.id;
        let can_go_back = change.from.is_none_or(|it| service.revisions.contains_key(&it));
        (is_on_it && can_go_back).then_some((service, *change))
    })
}
