//! Each project's numbered releases. A release is one deploy of a project.
//!
//! A catalog without [`Feature::Releases`] stores none, so they are inferred from its rollouts.

use std::{collections::BTreeMap, sync::Arc};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Catalog, Effect, Rejection, Result, Submission, refuse};
use crate::{
    codec::Feature,
    ids::{Index, RevisionNo, ServiceId},
    model::{
        PastRollout, Release, ReleaseNo, ReleaseOutcome, RolloutState, Service, Template,
        Transition,
    },
};

pub(crate) const KEPT: usize = 32;

pub(super) type Transitions = BTreeMap<ServiceId, Transition>;

/// By project, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Releases(
    #[serde(deserialize_with = "crate::codec::collected")] OrdMap<String, Vec<Arc<Release>>>,
);

impl Releases {
    pub(crate) fn stored(&self, project: &str) -> &[Arc<Release>] {
        self.0.get(project).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn store(&mut self, project: &str, mut releases: Vec<Arc<Release>>) {
        releases.drain(..releases.len().saturating_sub(KEPT));
        self.0.insert(project.into(), releases);
    }

    pub(crate) fn forget(&mut self, project: &str) {
        self.0.remove(project);
    }

    pub(crate) fn find(&mut self, project: &str, id: Index) -> Option<&mut Release> {
        self.0.get_mut(project)?.iter_mut().find(|it| it.id == id).map(Arc::make_mut)
    }
}

/// The remembered rollouts that seem to have come from deploys, each with the revision before it. A
/// restart or a rotation changes only stored contents, and an undo goes to an older revision.
fn past_deploys(service: &Service) -> Vec<(PastRollout, Option<RevisionNo>)> {
    let bare = |revision| {
        let mut template = Template::clone(&service.revisions.get(&revision)?.template);
        let stored = template.files.iter_mut().filter(|it| it.stored.is_some());
        stored.for_each(|it| it.content = Default::default());
        Some(template)
    };
    let (mut deploys, mut ran, mut newest) = (Vec::new(), None, 0);
    for rollout in service.past_rollouts.iter().cloned().chain([service.rollout.summary()]) {
        let (revision, state) = (rollout.revision, rollout.state);
        // Only revision 1 has no predecessor. Any other's may have been deleted.
        let from =
            ran.or_else(|| service.predecessor(revision)).or((revision > 1).then(|| revision - 1));
        // Only the latest rollout still says whether a deploy or an undo went back.
        let is_revert = rollout.id == service.rollout.id && !service.rollout.is_undo();
        let is_alike = from.and_then(bare).is_some_and(|it| Some(it) == bare(revision));
        if (revision >= newest || is_revert) && from != Some(revision) && !is_alike {
            deploys.push((rollout, from));
        }
        newest = newest.max(revision);
        ran = from.filter(|_| state != RolloutState::Completed).or(Some(revision));
    }
    deploys
}

/// Oldest first.
pub fn releases_of(catalog: &Catalog, project: &str) -> Vec<Arc<Release>> {
    if let Some(stored) = catalog.releases.0.0.get(project) {
        return stored.clone();
    }
    let mut by_id = BTreeMap::<Index, Release>::new();
    for service in catalog.services_of(project) {
        for (PastRollout { id, revision, state, reason, .. }, from) in past_deploys(service) {
            let release = by_id.entry(id).or_insert_with(|| Release { id, ..Release::default() });
            release.changes.insert(service.id, Transition { from, to: Some(revision) });
            release.at = release.at.max(service.revisions.get(&revision).map(|it| it.created_at));
            if state == RolloutState::Superseded && release.failure.is_none() {
                release.outcome = ReleaseOutcome::Superseded;
            } else if state.is_failure() {
                release.outcome = ReleaseOutcome::Failed;
                let reason = reason.unwrap_or_default();
                release.failure.get_or_insert(format!("{}: {reason}", service.name.name));
            }
        }
    }
    let older = by_id.len().saturating_sub(KEPT);
    let numbered = (1..).zip(by_id.into_values()).skip(older);
    numbered.map(|(number, it)| Arc::new(Release { number, ..it })).collect()
}

/// By project, the revision changes that a deploy with these `submissions` makes to `catalog`.
pub(crate) fn transitions<'a>(
    catalog: &Catalog,
    submissions: &'a [Submission],
) -> BTreeMap<&'a str, Transitions> {
    let mut by_project = BTreeMap::<&str, Transitions>::new();
    let is_rolled_out =
        |it: &&Submission| !matches!(it.effect, Effect::Nothing | Effect::Reconfigure);
    for it in submissions.iter().filter(is_rolled_out) {
        let from = catalog.services.get(&it.id).and_then(|it| it.settled_revision());
        let transition = Transition { from, to: Some(it.revision) };
        by_project.entry(&it.name.project).or_default().insert(it.id, transition);
    }
    by_project
}

/// The release that an undo of `project` goes to, and what each service that has changed since
/// ran then.
pub fn undo_targets(
    catalog: &Catalog,
    project: &str,
    to: Option<ReleaseNo>,
) -> Result<(ReleaseNo, BTreeMap<ServiceId, Option<RevisionNo>>)> {
    catalog.check_project(project)?;
    let releases = releases_of(catalog, project);
    let history = format!("`meshnode rollout history -p {project}` lists them");
    let good = releases.iter().rev().skip(1).find(|it| it.outcome == ReleaseOutcome::Completed);
    // Repeating an undo must neither toggle back nor go further.
    let restored = releases.last().and_then(|it| it.restores);
    let Some(number) = to.or(restored).or(good.map(|it| it.number)) else {
        refuse!("{project} has no earlier successful release; choose one with --to; {history}");
    };
    let Some(wanted) = releases.iter().find(|it| it.number == number) else {
        return Err(Rejection::NotFound(format!("{project} has no release {number}; {history}")));
    };
    // The earliest change of each service comes last, and so stays.
    let later = releases.iter().rev().take_while(|it| it.number > number);
    let stays = |id| catalog.services.get(id).is_some_and(|it| it.removal.is_none());
    let changes = later.flat_map(|it| &it.changes).filter(|(id, _)| stays(*id));
    let mut targets: BTreeMap<_, _> = changes.map(|(id, it)| (*id, it.from)).collect();
    // The release after a superseded one records the revisions from before both.
    if wanted.outcome == ReleaseOutcome::Superseded && catalog.has(Feature::OperationOutcomes) {
        for (id, target) in &mut targets {
            *target = wanted.changes.get(id).map_or(*target, |it| it.to);
        }
    }
    Ok((number, targets))
}

/// The release that a service's latest rollout succeeds or fails with: the one that began the
/// rollout, or a later one that has taken it over.
pub fn release_id_of(catalog: &Catalog, service: &Service) -> Index {
    let own = service.rollout.id;
    if !service.rollout.is_provisional || !catalog.has(Feature::OperationOutcomes) {
        return own;
    }
    let mut releases = catalog.releases.stored(&service.name.project).iter();
    releases.rfind(|it| it.changes.contains_key(&service.id)).map_or(own, |it| it.id.max(own))
}
