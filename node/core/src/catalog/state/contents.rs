//! Secrets and configs that the mesh stores, for files that declare them `external`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{
    ids::ServiceName,
    model::{ContentKind, File, SecretSource, Service, SharedBytes, Template},
    time::Timestamp,
};

pub type ContentKey = (ContentKind, String);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Content {
    pub bytes: SharedBytes,
    pub updated_at: Timestamp,
}

pub fn content_users<'a>(
    catalog: &'a Catalog,
    key: &ContentKey,
) -> impl Iterator<Item = &'a Arc<Service>> {
    catalog.services_by_name().filter(move |service| {
        let mut files = service.target().files.iter();
        service.removal.is_none() && files.any(|file| file.stored.as_ref() == Some(key))
    })
}

/// The names of the same services, and of those that use it only for their ingress.
pub fn content_user_names<'a>(catalog: &'a Catalog, key: &ContentKey) -> Vec<&'a ServiceName> {
    let mut names: Vec<_> = content_users(catalog, key).map(|it| &it.name).collect();
    if key.0 == ContentKind::Secret {
        names.extend(ingress_users_of(catalog, &key.1).map(|it| &it.name));
        names.sort();
        names.dedup();
    }
    names
}

/// The services whose ingress uses the stored secret `name`.
pub fn ingress_users_of<'a>(catalog: &'a Catalog, name: &str) -> impl Iterator<Item = &'a Service> {
    let wanted = SecretSource::Stored(name.into());
    catalog.services_by_name().map(|it| &**it).filter(move |service| {
        let mut rules = service.templates_in_use().flat_map(|it| it.networking.ingress.iter());
        service.removal.is_none() && rules.any(|rule| rule.secrets().any(|it| *it == wanted))
    })
}

pub(crate) fn is_outdated(catalog: &Catalog, file: &File) -> bool {
    let Some(key) = &file.stored else { return false };
    catalog.contents.get(key).is_none_or(|it| it.bytes != file.content)
}

pub(crate) fn has_outdated(catalog: &Catalog, template: &Template, key: &ContentKey) -> bool {
    template.files.iter().any(|it| it.stored.as_ref() == Some(key) && is_outdated(catalog, it))
}
