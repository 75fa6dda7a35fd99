//! The policies that the mesh uses, and what they are told. No value that they get can be secret.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::{
    catalog::Catalog,
    ids::{Digest, RevisionNo},
    model::{ContentKind, Course, File, Service, Template},
    policy::{
        BUILT_IN, Context, Hook, Module, RevisionFacts, RolloutFacts, Sibling, Trigger, labels,
    },
    text,
    time::Timestamp,
};

const MAX_SIBLINGS: usize = 64;
const MAX_CHANGES: usize = 256;

/// The digest of every policy module that is added or chosen.
pub fn policy_blobs(catalog: &Catalog) -> BTreeSet<Digest> {
    let choices = catalog.services.values().flat_map(|service| service.settings.choices());
    let chosen = choices.filter_map(|(_, choice)| catalog.policies.digest(&choice.module));
    let added = catalog.policies.added.values().chain(catalog.policies.replaced.values());
    chosen.chain(added.map(|module| module.digest)).collect()
}

/// Every name of a policy that a service or the mesh has chosen.
pub fn chosen_policies(catalog: &Catalog) -> impl Iterator<Item = &str> {
    let choices = catalog.services.values().flat_map(|service| service.settings.choices());
    let choices = choices.chain(catalog.policies.choices()).map(|(_, choice)| choice);
    let named = choices.filter(|it| matches!(it.module, Module::Named(_)));
    named.map(|choice| choice.module.name()).collect::<BTreeSet<_>>().into_iter()
}

impl Context {
    /// The planner adds the signals. The policy host adds the UTC offset, as that takes the time
    /// zone database, and each policy's own settings and memo.
    pub fn new(catalog: &Catalog, service: &Service, now: Timestamp) -> Self {
        Self {
            project: service.name.project.clone(),
            service: service.name.name.clone(),
            labels: labels(&service.settings.labels),
            memo: None,
            settings: "{}".into(),
            now_ms: now.0,
            utc_offset_seconds: 0,
            rollout: RolloutFacts::new(catalog, service),
            signals: None,
            extra: "{}".into(),
        }
    }
}

/// What every hook's `context.extra` has. Each key is left out while there is nothing to say.
pub fn common_extra(
    catalog: &Catalog,
    service: &Service,
    policies: usize,
    now: Timestamp,
) -> Map<String, Value> {
    let (facts, approvals) =
        (catalog.facts.of(&service.name.project, now), &service.rollout.approvals);
    let all = [
        (!facts.is_empty()).then(|| ("facts", json!(facts))),
        (!approvals.is_empty()).then(|| ("approvals", json!(approvals))),
        (!approvals.is_empty()).then(|| ("authors", json!(authors(service)))),
        (policies > 1).then(|| ("policies", json!(policies))),
    ];
    all.into_iter().flatten().map(|(key, value)| (key.into(), value)).collect()
}

/// Who began the latest rollout, and who made what it rolls out. A restart or a new secret carries
/// an earlier revision's changes along, if that never became stable.
fn authors(service: &Service) -> BTreeSet<&str> {
    let mut authors = BTreeSet::from_iter(service.rollout.actor.as_deref());
    let mut revisions =
        service.revisions.range(..=service.rollout.target).rev().map(|(_, it)| it).peekable();
    while let Some(revision) = revisions.next_if(|it| it.stable_at.is_none()) {
        authors.extend(revision.actor.as_deref());
        let is_content = |it: &String| it.starts_with("secret.") || it.starts_with("config.");
        if !revisions.peek().is_some_and(|older| {
            changes(&revision.template, &older.template).iter().all(is_content)
        }) {
            break;
        }
    }
    authors
}

/// For a deploy: the mesh's defaults that the service's own choices have begun to replace.
pub fn replaced_defaults(catalog: &Catalog, old: Option<&Service>, new: &Service) -> Vec<String> {
    let warning = |hook: &Hook| {
        let own = Vec::from_iter(new.settings.policies_for(*hook));
        let is_news = old.is_none_or(|it| !it.settings.policies_for(*hook).eq(own.iter().copied()));
        let defaults = catalog.policies.ordinary_defaults(&new.name.project, *hook);
        let dropped = defaults
            .filter(|it| !it.is_named(BUILT_IN) && own.iter().all(|own| own.module != it.module));
        let dropped = text::list(dropped.map(|it| it.module.name()));
        (is_news && !dropped.is_empty()).then(|| {
            format!(
                "{} has its own {hook} policy, so the mesh's default ({dropped}) is not asked; to \
                 have both, list it too",
                new.name
            )
        })
    };
    new.settings.policies.keys().filter_map(warning).collect()
}

impl RolloutFacts {
    fn new(catalog: &Catalog, service: &Service) -> Self {
        let (rollout, target) = (&service.rollout, service.rollout.target);
        let previous = match rollout.course {
            Course::Rollback { .. } => Some(rollout.submitted),
            Course::Undo { .. } => {
                service.past_rollouts.iter().rev().map(|it| it.revision).find(|it| *it != target)
            }
            _ => service.newest_stable(Some(target)).or_else(|| service.predecessor(target)),
        };
        let previous = previous.filter(|it| service.revisions.contains_key(it));
        let revision = RevisionFacts::against(service, target, previous);
        let are_all = |kinds: &[&str]| {
            revision.changes.iter().all(|it| kinds.iter().any(|kind| it.starts_with(kind)))
        };
        let trigger = match rollout.course {
            Course::Rollback { .. } => Trigger::Rollback,
            Course::Undo { .. } => Trigger::Undo,
            _ if previous.is_none() => Trigger::Deploy,
            _ if revision.changes.is_empty() => Trigger::Restart,
            _ if are_all(&["secret."]) => Trigger::Secret,
            _ if are_all(&["secret.", "config."]) => Trigger::Config,
            _ => Trigger::Deploy,
        };
        let others = catalog.services_of(&service.name.project).filter(|it| it.id != service.id);
        Self {
            previous: previous.map(|it| RevisionFacts::new(service, it)),
            revision,
            trigger,
            actor: rollout.actor.clone(),
            release: others.filter_map(|it| sibling(service, it)).take(MAX_SIBLINGS).collect(),
        }
    }
}

/// Services also count as one release if their revisions were made at the same time, because
/// `rollout resume` may start a new rollout for just one of them.
fn sibling(service: &Service, other: &Service) -> Option<Sibling> {
    let made_at = service.revisions.get(&service.rollout.submitted).map(|it| it.created_at);
    let revision = match other.rollout.id == service.rollout.id {
        true => other.rollout.submitted,
        false => *other.revisions.iter().find(|(_, it)| Some(it.created_at) == made_at)?.0,
    };
    let latest = Some(&other.rollout).filter(|it| it.submitted == revision);
    let past = || other.past_rollouts.iter().rev().find(|it| it.revision == revision);
    Some(Sibling {
        service: other.name.name.clone(),
        revision,
        state: latest.map(|it| it.state()).or_else(|| Some(past()?.state))?.to_string(),
        one_shot: other.settings.must_complete,
        ran: other.revisions.get(&revision).is_some_and(|it| it.ran_to_completion),
        failed: latest.map_or(0, |it| it.failed.len() as u32 + it.failed_before_rollback()),
    })
}

impl RevisionFacts {
    pub fn new(service: &Service, number: RevisionNo) -> Self {
        Self::against(service, number, service.predecessor(number))
    }

    fn against(service: &Service, number: RevisionNo, before: Option<RevisionNo>) -> Self {
        let revision = &service.revisions[&number];
        let is_latest = number == service.rollout.submitted && !service.rollout.is_undo();
        let own_labels = revision.labels.as_deref();
        let changed = before.map(|it| changes(&revision.template, service.template(it)));
        Self {
            number,
            stable: revision.stable_at.is_some(),
            image: revision.template.container().map(|it| it.image.name.clone()),
            labels: own_labels.or(is_latest.then_some(&service.settings.labels)).map(labels),
            changes: changed.unwrap_or_default(),
        }
    }
}

/// As [`Template::differences`], but it names each secret and config whose content alone is new.
pub(super) fn changes(new: &Template, old: &Template) -> Vec<String> {
    let pairs = || new.files.iter().zip(&old.files);
    let bare = |file: &File| File { content: Default::default(), ..file.clone() };
    let mut changes = new.differences(old);
    if new.files != old.files
        && new.files.len() == old.files.len()
        && pairs().all(|(new, old)| bare(new) == bare(old))
    {
        changes.retain(|it| it != "configs or secrets");
        changes.extend(pairs().filter(|(new, old)| new != old).map(|(file, _)| name_of(file)));
    }
    changes.truncate(MAX_CHANGES);
    changes
}

/// A file that is embedded in the revision is known only by its target path.
fn name_of(file: &File) -> String {
    let (directory, name) = file.target.rsplit_once('/').unwrap_or(("", &file.target));
    match &file.stored {
        Some((kind, name)) => format!("{kind}.{name}"),
        None if directory.ends_with("secrets") => format!("{}.{name}", ContentKind::Secret),
        None => format!("{}.{name}", ContentKind::Config),
    }
}
