//! Recording a project's releases, and rolling back to one.

use std::{collections::BTreeMap, sync::Arc};

use super::{Write, atomic, ports, revisions};
use crate::{
    catalog::{Catalog, Effect, Result, Submission, refuse, reject, state},
    codec::Feature,
    model::{CatalogEvent, Cleanup, Course, Gate, Release, ReleaseNo, Transition},
    text,
};

const MAX_MESSAGE_BYTES: usize = 1024;

pub fn record_deploy(write: &mut Write, before: &Catalog, deployed: &[Submission]) -> Result<()> {
    if !write.catalog.has(Feature::Releases) {
        return Ok(());
    }
    for (project, mut changes) in state::transitions(before, deployed) {
        let mut is_atomic = write.options.is_atomic;
        let overlaps = match write.catalog.has(Feature::OperationOutcomes) {
            true => state::overlaps(before, project, &changes, is_atomic),
            false => Vec::new(),
        };
        is_atomic |= !overlaps.is_empty();
        overlaps.iter().for_each(|it| it.extend(&mut changes));
        for id in changes.keys().filter(|_| is_atomic) {
            // A rollout that was taken over may have ended already, and must now wait for the rest.
            write.edit(*id, |it| {
                it.rollout.is_provisional = true;
                it.rollout.set_cleanup(Cleanup::Due);
            });
        }
        let release = Release { changes, is_atomic, ..Release::default() };
        add_release(write, before, project, release)?;
        overlaps.iter().for_each(|it| atomic::supersede(write, project, it.id));
    }
    Ok(())
}

fn add_release(write: &mut Write, before: &Catalog, project: &str, release: Release) -> Result<()> {
    let message = write.options.message.clone();
    if message.len() > MAX_MESSAGE_BYTES {
        reject!(Invalid, "a release's message can be up to {MAX_MESSAGE_BYTES} bytes");
    }
    let mut releases = state::releases_of(before, project);
    let number = releases.last().map_or(1, |last| last.number + 1);
    let (id, at, actor) = (write.catalog.index, Some(write.now), write.actor.clone());
    releases.push(Arc::new(Release { number, id, at, actor, message, ..release }));
    write.catalog.releases.store(project, releases);
    write.event(None, CatalogEvent::ReleaseCreated(project.into(), number));
    Ok(())
}

pub fn undo(write: &mut Write, project: &str, to: Option<ReleaseNo>) -> Result<Vec<Submission>> {
    let before = write.catalog.clone();
    let (number, targets) = state::undo_targets(&before, project, to)?;
    let (mut submissions, mut changes) = (Vec::new(), BTreeMap::new());
    for (id, wanted) in targets {
        let mut service = write.service(id)?;
        let is_one_shot = state::is_one_shot_at(&service, wanted);
        if is_one_shot && !(service.rollout.is_gated() && service.rollout.is_active()) {
            continue;
        }
        let wanted = if is_one_shot { atomic::still_on(&service, wanted) } else { wanted };
        if let Some(gone) = wanted.filter(|it| !service.revisions.contains_key(it)) {
            refuse!(
                "{} no longer keeps revision {gone}, which it ran in release {number} (it keeps \
                 {}); deploy that release's file instead",
                service.name,
                text::list(service.revisions.keys())
            );
        }
        let from = service.settled_revision();
        let to = match wanted {
            Some(it) if !is_one_shot => {
                Some(revisions::revision_with_wanted_secrets(write, &mut service, it)?)
            }
            wanted => wanted,
        };
        let is_there = from == to
            && to.is_none_or(|it| it == service.rollout.target)
            && (service.rollout.goes_back() || !service.rollout.has_failed());
        if is_there && !state::is_halted(&service) {
            submissions.push(service.submission(Effect::Nothing, Vec::new()));
            continue;
        }
        let revision = to.unwrap_or(service.rollout.target);
        if !is_one_shot && wanted.is_some_and(|it| revisions::undo_is_update(&before, &service, it))
        {
            revisions::roll_forward(write, &mut service, revision);
        } else {
            revisions::roll_back(write, &mut service, revision);
            service.rollout.course = Course::Undo { runs_nothing: to.is_none() };
            service.rollout.set_gate(Gate::Closed);
        }
        revisions::check_scale(&service)?;
        changes.insert(id, Transition { from, to });
        let stopped = Vec::from_iter(to.is_none().then(|| "stopped".into()));
        submissions.push(write.submit(service, Effect::Update, stopped));
    }
    let together = changes.keys().copied().collect();
    for id in changes.keys() {
        ports::refuse_clashes(&write.catalog, &write.catalog.services[id], &together, |_| false)?;
    }
    if !changes.is_empty() {
        let release = Release { changes, restores: Some(number), ..Release::default() };
        add_release(write, &before, project, release)?;
    }
    submissions.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(submissions)
}
