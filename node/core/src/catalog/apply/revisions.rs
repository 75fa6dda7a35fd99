//! Adding revisions to a service, and starting rollouts to them.

use std::{collections::BTreeSet, sync::Arc};

use super::Write;
use crate::{
    catalog::{Catalog, Rejection, Result, state},
    codec::{Feature, Since},
    ids::{RevisionNo, ServiceName},
    model::{
        CatalogEvent, ContentKind, Course, Gate, Judgement, MAX_REVISIONS, Revision, Rollout,
        Scale, Service, Template,
    },
    policy::Hook,
    text,
};

pub fn add(write: &Write, service: &mut Service, template: Arc<Template>) -> RevisionNo {
    if service.revisions.len() >= MAX_REVISIONS {
        let protected = service.protected_revisions();
        let oldest = service.revisions.keys().copied().find(|it| !protected.contains(it));
        oldest.into_iter().for_each(|number| service.delete_revision(number));
    }
    service.last_revision += 1;
    let target = service.revisions.get(&service.rollout.target);
    let revision = Revision {
        template,
        created_at: write.now,
        stable_at: None,
        ran_to_completion: false,
        actor: Since(write.actor.clone()),
        labels: target.map(|it| it.labels.clone()).unwrap_or_default(),
    };
    service.revisions.insert(service.last_revision, revision);
    service.refresh_image_volumes();
    service.last_revision
}

pub fn new_rollout(write: &Write, revision: RevisionNo, course: Course) -> Rollout {
    let mut rollout = Rollout::new(write.catalog.index, revision, course, write.now);
    rollout.actor.clone_from(&write.actor);
    rollout
}

fn begin_rollout(write: &Write, service: &mut Service, revision: RevisionNo, course: Course) {
    // Use the stored record: this command may already have changed the policies in `service`.
    let stored = write.catalog.services.get(&service.id);
    let withdrawn =
        stored.map(|it| withdrawn_after(&write.catalog, it, revision)).unwrap_or_default();
    service.begin(new_rollout(write, revision, course), write.catalog.has(Feature::RolloutControl));
    service.rollout.withdrawn = withdrawn;
    await_required_pace(write, service);
}

/// The gate keeps the new revision from every slot, even from one that scaling adds.
pub fn await_required_pace(write: &Write, service: &mut Service) {
    if write.catalog.policies.requires(service, Hook::Pace) && !service.rollout.goes_back() {
        service.rollout.set_gate(Gate::Closed);
    }
}

pub fn roll_forward(write: &mut Write, service: &mut Service, revision: RevisionNo) {
    let nothing_to_protect =
        service.newest_stable(None).is_none() && service.slots.values().all(|it| *it == revision);
    let course = if nothing_to_protect { Course::Initial } else { Course::Update };
    begin_rollout(write, service, revision, course);
    if !service.needs.is_empty() {
        service.rollout.set_gate(Gate::Closed);
    }
    write.event(Some(&service.name), CatalogEvent::RollingOut(revision));
}

pub fn check_scale(service: &Service) -> Result<()> {
    service.scale.check(service.target()).map_err(|why| Rejection::invalid(&service.name, why))
}

pub fn describe_scaling(from: Scale, to: Scale) -> String {
    format!("from {} to {}", describe_scale(from), describe_scale(to))
}

pub fn describe_scale(scale: Scale) -> String {
    match scale {
        Scale::Replicas(count) => text::count(count as usize, "replica"),
        Scale::Global => "one task a node".into(),
    }
}

/// Gives each external secret and config its current content.
pub fn fill_in_contents(
    catalog: &Catalog,
    owner: &ServiceName,
    template: &mut Template,
    is_wanted: impl Fn(ContentKind) -> bool,
) -> Result<()> {
    for file in &mut template.files {
        let Some(key @ (kind, name)) = file.stored.as_ref().filter(|it| is_wanted(it.0)) else {
            continue;
        };
        let content = catalog.contents.get(key).ok_or_else(|| {
            Rejection::Invalid(format!(
                "{owner} uses the external {kind} `{name}`, which does not exist; create it with \
                 `meshnode {kind} set {name} FILE`"
            ))
        })?;
        file.content.clone_from(&content.bytes);
    }
    Ok(())
}

/// Whether going back to `revision` would get round the policies that guard updates, because it
/// was never stable.
pub fn undo_is_update(catalog: &Catalog, service: &Service, revision: RevisionNo) -> bool {
    let policies = &catalog.policies;
    catalog.has(Feature::TeamPolicies)
        && !service.was_in_service(revision)
        && (policies.is_chosen(service, Hook::Pace) || policies.requires(service, Hook::Judge))
}

pub fn roll_back(write: &mut Write, service: &mut Service, revision: RevisionNo) {
    begin_rollout(write, service, revision, Course::Undo { runs_nothing: false });
    write.event(Some(&service.name), CatalogEvent::Undoing(revision));
}

/// The revisions that get no traffic during a rollout to `target`. An undo or the next deploy must
/// not restore the traffic of a revision that a judge had limited.
fn withdrawn_after(
    catalog: &Catalog,
    service: &Service,
    target: RevisionNo,
) -> BTreeSet<RevisionNo> {
    let rollout = &service.rollout;
    let is_held = state::judged_share(catalog, service).is_some()
        || state::is_judged(catalog, service)
            && matches!(rollout.judgement, Judgement::Waiting { .. });
    let revisions = rollout.withdrawn.iter().copied().chain(is_held.then_some(rollout.submitted));
    let has_tasks = |revision| service.tasks.values().any(|it| it.revision == revision);
    revisions.filter(|it| *it != target && has_tasks(*it)).collect()
}

/// `old` itself if it has `template`, and else a new revision with its labels.
pub fn revise(
    write: &Write,
    service: &mut Service,
    old: RevisionNo,
    template: Arc<Template>,
) -> RevisionNo {
    if template == *service.template(old) {
        return old;
    }
    let labels = service.revisions[&old].labels.clone();
    let new = add(write, service, template);
    service.revisions[&new].labels = labels;
    new
}

/// The template of `revision`, with the current secrets if the command asks for those.
pub fn with_wanted_secrets(
    write: &Write,
    service: &Service,
    revision: RevisionNo,
) -> Result<Arc<Template>> {
    let old = service.template(revision);
    if !write.options.takes_current_secrets {
        return Ok(old.clone());
    }
    let mut template = Template::clone(old);
    let is_secret = |kind| kind == ContentKind::Secret;
    fill_in_contents(&write.catalog, &service.name, &mut template, is_secret)?;
    Ok(Arc::new(template))
}

pub fn revision_with_wanted_secrets(
    write: &Write,
    service: &mut Service,
    revision: RevisionNo,
) -> Result<RevisionNo> {
    let template = with_wanted_secrets(write, service, revision)?;
    // A repeated command reuses the revision that it made the first time.
    let is_repeated = write.options.takes_current_secrets
        && template == *service.target()
        && template != *service.template(revision);
    let base = if is_repeated { service.rollout.target } else { revision };
    Ok(revise(write, service, base, template))
}
