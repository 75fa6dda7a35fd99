//! Secrets and configs that the mesh stores, for files that declare them `external`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Catalog, Rejection, Submission, Write};
use crate::{
    ids::{ServiceName, check_name},
    model::{ContentKind, EventKind, MAX_FILE_BYTES, Service, SharedBytes, Template},
    text,
    time::Timestamp,
};

const MAX_CONTENTS: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Content {
    pub bytes: SharedBytes,
    pub updated_at: Timestamp,
}

impl Catalog {
    pub fn content_users(
        &self,
        key: &(ContentKind, String),
    ) -> impl Iterator<Item = &Arc<Service>> {
        self.services_by_name().filter(move |service| {
            let mut files = service.target().files.iter();
            service.removal.is_none() && files.any(|file| file.stored.as_ref() == Some(key))
        })
    }

    /// The same by name, with those that use it only for their ingress.
    pub fn content_user_names(&self, key: &(ContentKind, String)) -> Vec<&ServiceName> {
        let mut names: Vec<_> = self.content_users(key).map(|it| &it.name).collect();
        if key.0 == ContentKind::Secret {
            names.extend(self.ingress_users_of(&key.1).map(|it| &it.name));
            names.sort();
            names.dedup();
        }
        names
    }

    /// Gives each external secret and config its present content.
    pub(super) fn fill_in(
        &self,
        owner: &ServiceName,
        template: &mut Template,
        is_wanted: impl Fn(ContentKind) -> bool,
    ) -> Result<(), Rejection> {
        for file in &mut template.files {
            let Some(key @ (kind, name)) = file.stored.as_ref().filter(|it| is_wanted(it.0)) else {
                continue;
            };
            let content = self.contents.get(key).ok_or_else(|| {
                Rejection::Invalid(format!(
                    "{owner} uses the external {kind} `{name}`, which does not exist; give it with \
                     `meshnode {kind} set {name} FILE`"
                ))
            })?;
            file.content.clone_from(&content.bytes);
        }
        Ok(())
    }
}

impl Write {
    pub(super) fn set_content(
        &mut self,
        kind: ContentKind,
        name: &str,
        bytes: &[u8],
    ) -> Result<Vec<Submission>, Rejection> {
        check_name(kind.word(), name).map_err(Rejection::Invalid)?;
        let key = (kind, name.to_owned());
        let known = self.catalog.contents.get(&key);
        if bytes.len() > MAX_FILE_BYTES {
            return Err(Rejection::Invalid(format!(
                "a {kind} takes up to {} KiB",
                MAX_FILE_BYTES >> 10
            )));
        }
        if known.is_none() && self.catalog.contents.len() >= MAX_CONTENTS {
            let why =
                format!("the mesh stores up to {MAX_CONTENTS} secrets and configs; remove one");
            return Err(Rejection::Refused(why));
        }
        if known.is_none_or(|known| *known.bytes != *bytes) {
            let content = Content { bytes: bytes.to_vec().into(), updated_at: self.now };
            self.catalog.contents.insert(key.clone(), Arc::new(content));
            self.event(EventKind::Mesh, None, format!("{kind} {name} was set"));
        }
        let users = self.catalog.services_by_name().filter(|it| it.removal.is_none());
        let users: Vec<_> = users
            .filter(|it| self.catalog.is_due_for(it, &key))
            .map(|it| Service::clone(it))
            .collect();
        users.iter().try_for_each(Service::check_not_provisional)?;
        Ok(users.into_iter().map(|service| self.renew(service, &key)).collect())
    }

    pub(super) fn remove_content(
        &mut self,
        kind: ContentKind,
        name: &str,
    ) -> Result<(), Rejection> {
        let key = (kind, name.to_owned());
        let users = text::list(self.catalog.content_user_names(&key));
        if !users.is_empty() {
            return Err(Rejection::Refused(format!("{kind} {name} is used by {users}")));
        }
        self.catalog.contents.remove(&key).ok_or_else(|| {
            Rejection::NotFound(format!(
                "there is no {kind} `{name}`; `meshnode {kind} ls` lists those there are"
            ))
        })?;
        self.event(EventKind::Mesh, None, format!("{kind} {name} was removed"));
        Ok(())
    }
}
