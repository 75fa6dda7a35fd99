//! Reading stored secrets, and finding the services that run outdated ones.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use crate::{
    catalog::{Catalog, state},
    codec::Feature,
    model::{ContentKind, SecretSource, Service, Template},
};

pub fn read_secret<'a>(
    catalog: &'a Catalog,
    source: &'a SecretSource,
) -> Result<Cow<'a, str>, String> {
    let name = match source {
        SecretSource::Inline(text) => return Ok(text.into()),
        SecretSource::Stored(name) => name,
    };
    let content = catalog.contents.get(&(ContentKind::Secret, name.clone()));
    content.map(|it| String::from_utf8_lossy(&it.bytes)).ok_or_else(|| {
        format!("there is no secret `{name}`; create it with `meshnode secret set {name} FILE`")
    })
}

/// The external secrets that have changed, or have been removed, since `template` was made.
pub fn outdated_secrets<'a>(catalog: &Catalog, template: &'a Template) -> BTreeSet<&'a str> {
    let outdated = template.files.iter().filter(|file| state::is_outdated(catalog, file));
    let keys = outdated.filter_map(|file| file.stored.as_ref());
    keys.filter(|(kind, _)| *kind == ContentKind::Secret).map(|(_, name)| name.as_str()).collect()
}

/// The services that run an earlier content of `key`, or would start with one.
pub fn services_behind<'a>(
    catalog: &'a Catalog,
    key: &'a state::ContentKey,
) -> impl Iterator<Item = &'a Arc<Service>> {
    catalog.services_by_name().filter(move |service| {
        let live = service.tasks.values().filter(|it| it.end.is_none()).map(|it| it.revision);
        let revisions: BTreeSet<_> =
            live.chain([service.rollout.target]).chain(state::idle_revision(service)).collect();
        revisions.into_iter().any(|it| state::has_outdated(catalog, service.template(it), key))
    })
}

/// Whether `key` is a secret of a service whose rollout has halted.
pub fn has_halted_user(catalog: &Catalog, key: &state::ContentKey) -> bool {
    key.0 == ContentKind::Secret
        && state::content_users(catalog, key).any(|it| state::is_halted(it))
}

/// What a new content of `key` should raise the mesh to. A dead node that is still recorded as
/// version 0.1 must not block a secret's rotation.
pub fn feature_to_rotate(catalog: &Catalog, key: &state::ContentKey) -> Option<Feature> {
    let feature = Feature::RotationWhileHalted;
    (has_halted_user(catalog, key) && catalog.all_nodes_support(feature)).then_some(feature)
}
