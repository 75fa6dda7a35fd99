//! Each project's numbered releases, and going back to one.
//!
//! The first format level stores none, so there they are worked out from the services' rollouts.

use std::{collections::BTreeMap, sync::Arc};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Catalog, Effect, Rejection, Submission, Write, deploy::check_scale};
use crate::{
    codec::{FIRST_FORMAT, Feature},
    ids::{Index, RevisionNo, ServiceId},
    model::{
        Course, EventKind, PastRollout, Release, ReleaseNo, ReleaseOutcome, RolloutState, Service,
        Template, Transition,
    },
    text,
};

pub(super) const KEPT: usize = 32;
const MAX_MESSAGE_BYTES: usize = 1024;

pub(super) type Transitions = BTreeMap<ServiceId, Transition>;

/// By project, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Releases(
    #[serde(deserialize_with = "crate::codec::collected")] OrdMap<String, Vec<Arc<Release>>>,
);

impl Releases {
    pub(super) fn stored(&self, project: &str) -> &[Arc<Release>] {
        self.0.get(project).map_or(&[], Vec::as_slice)
    }

    pub(super) fn find(&mut self, project: &str, id: Index) -> Option<&mut Release> {
        self.0.get_mut(project)?.iter_mut().find(|it| it.id == id).map(Arc::make_mut)
    }
}

impl Service {
    /// Its remembered rollouts that seem to have come from deploys: a restart and a rotation change
    /// nothing but stored contents, and an undo goes to an older revision.
    fn deploys(&self) -> Vec<(PastRollout, Option<RevisionNo>)> {
        let bare = |revision| {
            let mut template = Template::clone(&self.revisions.get(&revision)?.template);
            template
                .files
                .iter_mut()
                .filter(|it| it.stored.is_some())
                .for_each(|it| it.content = Default::default());
            Some(template)
        };
        let (mut deploys, mut ran, mut newest) = (Vec::new(), None, 0);
        for rollout in self.past_rollouts.iter().cloned().chain([self.rollout.summary()]) {
            let (revision, state) = (rollout.revision, rollout.state);
            // Only the first revision follows nothing. Before another came one that is now gone.
            let from =
                ran.or_else(|| self.predecessor(revision)).or((revision > 1).then(|| revision - 1));
            // Only the latest rollout still says whether a deploy or an undo went back.
            let is_revert = rollout.id == self.rollout.id && self.rollout.course != Course::Undo;
            let is_alike = from.and_then(bare).is_some_and(|it| Some(it) == bare(revision));
            if (revision >= newest || is_revert) && from != Some(revision) && !is_alike {
                deploys.push((rollout, from));
            }
            newest = newest.max(revision);
            ran = if state == RolloutState::Completed {
                Some(revision)
            } else {
                from.or(Some(revision))
            };
        }
        deploys
    }
}

impl Catalog {
    /// Oldest first.
    pub fn releases_of(&self, project: &str) -> Vec<Arc<Release>> {
        if let Some(stored) = self.releases.0.0.get(project) {
            return stored.clone();
        }
        let mut by_id = BTreeMap::<Index, Release>::new();
        for service in self.services_of(project) {
            for (PastRollout { id, revision, state, reason }, from) in service.deploys() {
                let release =
                    by_id.entry(id).or_insert_with(|| Release { id, ..Release::default() });
                release.changes.insert(service.id, Transition { from, to: Some(revision) });
                release.at =
                    release.at.max(service.revisions.get(&revision).map(|it| it.created_at));
                if state == RolloutState::Superseded && release.failure.is_none() {
                    release.outcome = ReleaseOutcome::Superseded;
                } else if state.is_failure() {
                    release.outcome = ReleaseOutcome::Failed;
                    release.failure.get_or_insert(format!(
                        "{}: {}",
                        service.name.name,
                        reason.unwrap_or_default()
                    ));
                }
            }
        }
        let older = by_id.len().saturating_sub(KEPT);
        (1..)
            .zip(by_id.into_values())
            .skip(older)
            .map(|(number, it)| Arc::new(Release { number, ..it }))
            .collect()
    }

    /// By project, what a deploy that gave `submissions` on this catalog does to the revisions.
    pub(super) fn transitions<'a>(
        &self,
        submissions: &'a [Submission],
    ) -> BTreeMap<&'a str, Transitions> {
        let mut by_project = BTreeMap::<&str, Transitions>::new();
        let is_rolled_out =
            |it: &&Submission| !matches!(it.effect, Effect::Nothing | Effect::Reconfigure);
        for it in submissions.iter().filter(is_rolled_out) {
            let from = self.services.get(&it.id).and_then(|it| it.settled_revision());
            by_project
                .entry(&it.name.project)
                .or_default()
                .insert(it.id, Transition { from, to: Some(it.revision) });
        }
        by_project
    }

    /// The release that an undo of `project` goes to, and what each service that has changed since
    /// ran then.
    pub fn undo_targets(
        &self,
        project: &str,
        to: Option<ReleaseNo>,
    ) -> Result<(ReleaseNo, BTreeMap<ServiceId, Option<RevisionNo>>), Rejection> {
        self.check_project(project)?;
        let releases = self.releases_of(project);
        let history = format!("`meshnode rollout history -p {project}` lists them");
        let good_before = || {
            releases
                .iter()
                .rev()
                .skip(1)
                .find(|it| it.outcome == ReleaseOutcome::Completed)
                .map(|it| it.number)
        };
        // Repeating an undo must neither toggle back nor go further.
        let number = to.or(releases.last().and_then(|it| it.restores)).or_else(good_before).ok_or_else(|| {
            Rejection::Refused(format!("{project} has no earlier release that went well; choose one with --to; {history}"))
        })?;
        let Some(wanted) = releases.iter().find(|it| it.number == number) else {
            return Err(Rejection::NotFound(format!(
                "{project} has no release {number}; {history}"
            )));
        };
        // The earliest change of each service comes last, and so stays.
        let later = releases.iter().rev().take_while(|it| it.number > number);
        let changes = later
            .flat_map(|it| &it.changes)
            .filter(|(id, _)| self.services.get(*id).is_some_and(|it| it.removal.is_none()));
        let mut targets: BTreeMap<_, _> = changes.map(|(id, it)| (*id, it.from)).collect();
        // What followed a release that was cut short goes back to before that release.
        if wanted.outcome == ReleaseOutcome::Superseded && self.has(Feature::OperationOutcomes) {
            for (id, target) in &mut targets {
                *target = wanted.changes.get(id).map_or(*target, |it| it.to);
            }
        }
        Ok((number, targets))
    }
}

impl Service {
    /// Whether going back to `revision` would run a one-shot.
    pub fn is_one_shot_at(&self, revision: Option<RevisionNo>) -> bool {
        let is_over =
            |revision| self.tasks.values().all(|it| it.revision != revision || it.end.is_some());
        let has_run = revision
            .filter(|it| self.revisions.contains_key(it))
            .is_some_and(|it| self.would_run_again(it) && is_over(it));
        !self.is_scheduled() && (self.settings.must_complete || has_run)
    }

    /// `revision`, if a one-shot whose rollout has not begun can go back to it without running.
    pub(super) fn still_on(&self, revision: Option<RevisionNo>) -> Option<RevisionNo> {
        revision.filter(|revision| self.slots.values().any(|it| it == revision))
    }
}

impl Write {
    pub(super) fn record_deploy(
        &mut self,
        before: &Catalog,
        submissions: &[Submission],
    ) -> Result<(), Rejection> {
        if self.catalog.format == FIRST_FORMAT {
            return Ok(());
        }
        for (project, mut changes) in before.transitions(submissions) {
            let mut is_atomic = self.options.is_atomic;
            let overlaps = match self.catalog.has(Feature::OperationOutcomes) {
                true => before.overlaps(project, &changes, is_atomic),
                false => Vec::new(),
            };
            is_atomic |= !overlaps.is_empty();
            overlaps.iter().for_each(|it| it.extend(&mut changes));
            for id in changes.keys().filter(|_| is_atomic) {
                // One that was taken over may have ended already, and now has to wait for the rest.
                self.edit(*id, |it| {
                    (*it.rollout.is_provisional, it.rollout.cleaned) = (true, false)
                });
            }
            self.add_release(
                before,
                project,
                Release { changes, is_atomic, ..Release::default() },
            )?;
            overlaps.iter().for_each(|it| self.cut_short(project, it.id));
        }
        Ok(())
    }

    fn add_release(
        &mut self,
        before: &Catalog,
        project: &str,
        release: Release,
    ) -> Result<(), Rejection> {
        let message = self.options.message.clone();
        if message.len() > MAX_MESSAGE_BYTES {
            return Err(Rejection::Invalid(format!(
                "a release's message takes up to {MAX_MESSAGE_BYTES} bytes"
            )));
        }
        let mut releases = before.releases_of(project);
        let number = releases.last().map_or(1, |last| last.number + 1);
        let (id, at, actor) = (self.catalog.index, Some(self.now), self.actor.clone());
        releases.push(Arc::new(Release { number, id, at, actor, message, ..release }));
        releases.drain(..releases.len().saturating_sub(KEPT));
        self.catalog.releases.0.0.insert(project.into(), releases);
        self.event(
            EventKind::Rollout,
            None,
            self.by_actor(&format!("release {number} of {project} was made")),
        );
        Ok(())
    }

    pub(super) fn forget_releases_if_empty(&mut self, project: &str) {
        if self.catalog.services_of(project).next().is_none() {
            self.catalog.releases.0.0.remove(project);
        }
    }

    pub(super) fn undo_release(
        &mut self,
        project: &str,
        to: Option<ReleaseNo>,
    ) -> Result<Vec<Submission>, Rejection> {
        let before = self.catalog.clone();
        let (number, targets) = before.undo_targets(project, to)?;
        let (mut submissions, mut changes) = (Vec::new(), BTreeMap::new());
        for (id, wanted) in targets {
            let mut service = self.service(id)?;
            let is_one_shot = service.is_one_shot_at(wanted);
            if is_one_shot && !(service.rollout.gated && service.rollout.is_active()) {
                continue;
            }
            let wanted = if is_one_shot { service.still_on(wanted) } else { wanted };
            if let Some(gone) = wanted.filter(|it| !service.revisions.contains_key(it)) {
                return Err(Rejection::Refused(format!(
                    "{} no longer keeps revision {gone}, which it ran in release {number}, but only {}; deploy that release's file",
                    service.name,
                    text::list(service.revisions.keys())
                )));
            }
            let from = service.settled_revision();
            let to = match wanted {
                Some(it) if !is_one_shot => {
                    Some(self.revision_with_wanted_secrets(&mut service, it)?)
                }
                wanted => wanted,
            };
            let is_there = from == to
                && to.is_none_or(|it| it == service.rollout.target)
                && (service.rollout.goes_back() || !service.rollout.has_failed());
            if is_there && !service.is_halted() {
                submissions.push(service.submission(Effect::Nothing, Vec::new()));
                continue;
            }
            let revision = to.unwrap_or(service.rollout.target);
            self.roll_back(&mut service, revision);
            (service.rollout.gated, *service.rollout.runs_nothing) = (true, to.is_none());
            check_scale(&service)?;
            changes.insert(id, Transition { from, to });
            submissions.push(self.submit(
                service,
                Effect::Update,
                Vec::from_iter(to.is_none().then(|| "stopped".into())),
            ));
        }
        let together = changes.keys().copied().collect();
        for id in changes.keys() {
            self.catalog.refuse_clashes(&self.catalog.services[id], &together, |_| false)?;
        }
        if !changes.is_empty() {
            self.add_release(
                &before,
                project,
                Release { changes, restores: Some(number), ..Release::default() },
            )?;
        }
        submissions.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(submissions)
    }
}
