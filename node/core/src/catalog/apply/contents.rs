//! Storing and removing secrets and configs, and rolling a changed one out to its users.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Write, atomic, revisions};
use crate::{
    catalog::{
        Catalog, Content, Effect, Rejection, Result, Submission, refuse, reject,
        state::{self, ContentKey},
    },
    codec::Feature,
    ids::{RevisionNo, check_name},
    model::{CatalogEvent, ContentKind, MAX_FILE_BYTES, Service, Template},
    text,
};

const MAX_CONTENTS: usize = 4096;

pub fn set(
    write: &mut Write,
    kind: ContentKind,
    name: &str,
    bytes: &[u8],
) -> Result<Vec<Submission>> {
    check_name(kind.word(), name).map_err(Rejection::Invalid)?;
    let key = (kind, name.to_owned());
    let known = write.catalog.contents.get(&key);
    if bytes.len() > MAX_FILE_BYTES {
        reject!(Invalid, "a {kind} can be at most {} KiB", MAX_FILE_BYTES >> 10);
    }
    if known.is_none() && write.catalog.contents.len() >= MAX_CONTENTS {
        refuse!("the mesh stores up to {MAX_CONTENTS} secrets and configs; remove one");
    }
    if known.is_none_or(|known| *known.bytes != *bytes) {
        let content = Content { bytes: bytes.to_vec().into(), updated_at: write.now };
        write.catalog.contents.insert(key.clone(), Arc::new(content));
        write.event(None, CatalogEvent::ContentSet(kind, name.into()));
    }
    let users = write.catalog.services_by_name();
    let users = users.filter(|it| it.removal.is_none() && needs_renewal(&write.catalog, it, &key));
    let users: Vec<_> = users.map(|it| Service::clone(it)).collect();
    users.iter().try_for_each(atomic::check_not_provisional)?;
    Ok(users.into_iter().map(|service| renew(write, service, &key)).collect())
}

pub fn remove(write: &mut Write, kind: ContentKind, name: &str) -> Result<()> {
    let key = (kind, name.to_owned());
    let users = text::list(state::content_user_names(&write.catalog, &key));
    if !users.is_empty() {
        refuse!("{kind} {name} is used by {users}");
    }
    let removed = write.catalog.contents.remove(&key);
    removed.ok_or_else(|| Rejection::not_found(kind, name, &format!("{kind} ls")))?;
    write.event(None, CatalogEvent::ContentRemoved(kind, name.into()));
    Ok(())
}

/// Whether storing `key` changes anything in `service`.
fn needs_renewal(catalog: &Catalog, service: &Service, key: &ContentKey) -> bool {
    // A service that a rollback stopped gets the content with its next deploy.
    !service.rollout.runs_nothing()
        && (state::has_outdated(catalog, service.target(), key)
            || !stale_slots(catalog, service, key).is_empty()
            || stale_standby(catalog, service, key).is_some())
}

fn reaches_halted(catalog: &Catalog, service: &Service, key: &ContentKey) -> bool {
    catalog.has(Feature::RotationWhileHalted)
        && key.0 == ContentKind::Secret
        && state::is_halted(service)
        && !service.settings.must_complete
}

fn stale_standby(catalog: &Catalog, service: &Service, key: &ContentKey) -> Option<RevisionNo> {
    state::idle_revision(service).filter(|it| {
        reaches_halted(catalog, service, key)
            && state::has_outdated(catalog, service.template(*it), key)
    })
}

/// The outdated slots of a halted rollout, each with the revision that it runs or is getting.
fn stale_slots(catalog: &Catalog, service: &Service, key: &ContentKey) -> Vec<(u32, RevisionNo)> {
    let is_reachable = reaches_halted(catalog, service, key) && !service.is_scheduled();
    let slots = service.slots.iter().filter(|_| is_reachable);
    let slots = slots.map(|(slot, it)| (*slot, *service.replacements.get(slot).unwrap_or(it)));
    slots.filter(|(_, it)| state::has_outdated(catalog, service.template(*it), key)).collect()
}

fn renew(write: &mut Write, mut service: Service, key: &ContentKey) -> Submission {
    let (was_halted, target) = (state::is_halted(&service), service.rollout.target);
    let (slots, mut replacements) =
        (stale_slots(&write.catalog, &service, key), service.replacements.0.clone());
    let standby = stale_standby(&write.catalog, &service, key);
    let outdated: BTreeSet<_> =
        slots.iter().map(|(_, it)| *it).chain(standby).filter(|it| *it != target).collect();
    let mut renewed = BTreeMap::new();
    for old in outdated.into_iter().chain([target]) {
        let mut template = Template::clone(service.template(old));
        for file in template.files.iter_mut().filter(|it| it.stored.as_ref() == Some(key)) {
            file.content.clone_from(&write.catalog.contents[key].bytes);
        }
        renewed.insert(old, revisions::revise(write, &mut service, old, Arc::new(template)));
    }
    if let Some(old) = standby {
        service.revisions[&renewed[&old]].stable_at = Some(write.catalog.index);
    }
    revisions::roll_forward(write, &mut service, renewed[&target]);
    let (kind, name) = key;
    if was_halted {
        // The new revision also has the changes that were halted, so it must stay paused.
        service.rollout.pause(format!("{kind} {name} changed while its rollout was halted"), false);
        replacements.extend(slots.into_iter().map(|(slot, old)| (slot, renewed[&old])));
        *service.replacements = replacements;
    }
    write.submit(service, Effect::Update, vec![format!("{kind} {name}")])
}
