//! Who sent a request, and what they may see.

use std::sync::Arc;

use mesh_core::{
    catalog::{Catalog, Rejection, view::ownership::restricted_to},
    ids::Digest,
    model::Credential,
};

#[derive(Clone, Default)]
pub struct Caller {
    /// `USER@NODE` or `credential:NAME`.
    pub actor: String,
    /// None for a user of the socket, who may do anything.
    pub holder: Option<Holder>,
}

/// A client that has proved a credential.
#[derive(Clone)]
pub struct Holder {
    pub key: Digest,
    pub credential: Arc<Credential>,
}

impl Caller {
    /// The part of `catalog` that the caller may see.
    pub fn restrict(&self, catalog: &Arc<Catalog>) -> Arc<Catalog> {
        self.holder.as_ref().map_or(catalog.clone(), |it| restricted_to(catalog, &it.credential))
    }

    pub fn check_project(&self, project: &str) -> Result<(), Rejection> {
        self.holder.iter().try_for_each(|it| it.credential.check_project(project))
    }

    /// The key of the caller's credential.
    pub fn key(&self) -> Option<Digest> {
        self.holder.as_ref().map(|it| it.key)
    }

    /// The caller, if its credential is limited to some projects.
    pub fn tenant(&self) -> Option<&Holder> {
        self.holder.as_ref().filter(|it| !it.credential.projects.is_empty())
    }
}
