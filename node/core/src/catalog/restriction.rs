//! The catalog as the holder of a credential sees it. Reads answer from this, so that none has to
//! remember to filter.

use std::sync::Arc;

use super::{
    Catalog, Rejection,
    ownership::{Ownership, ResourceKind},
};
use crate::model::{Credential, Event, EventKind};

impl Catalog {
    /// Without other projects' services, events, secrets and volumes. It is for look-ups and listings:
    /// nothing is to be planned on it or applied to it.
    pub fn restricted_to(self: &Arc<Self>, credential: &Arc<Credential>) -> Arc<Self> {
        if credential.projects.is_empty() {
            return self.clone();
        }
        let mut part = Self::clone(self);
        for service in self.services.values().filter(|it| !credential.covers(&it.name.project)) {
            part.services.remove(&service.id);
            part.derived.replace(service.id, Some(service), None);
        }
        let ownership = Ownership::new(self);
        let owns =
            |kind: ResourceKind, name: &str| ownership.allows(credential, None, (kind, name));
        part.contents = part
            .contents
            .into_iter()
            .filter(|((kind, name), _)| owns((*kind).into(), name))
            .collect();
        part.volumes.0 = part
            .volumes
            .0
            .into_iter()
            .filter(|(name, _)| owns(ResourceKind::Volume, name))
            .collect();
        part.moves.retain(|it| it.volumes.iter().all(|name| owns(ResourceKind::Volume, name)));
        part.events.retain(|it| credential.sees(it));
        for id in self.nodes.values().filter(|it| !it.strays.is_empty()).map(|it| it.id) {
            Arc::make_mut(&mut part.nodes[&id]).strays.clear();
        }
        part.derived.restriction = Some((self.clone(), credential.clone()));
        Arc::new(part)
    }

    /// The one that this was restricted from, or else itself.
    pub fn whole(&self) -> &Self {
        self.derived.restriction.as_ref().map_or(self, |(whole, _)| whole)
    }

    pub(super) fn holder(&self) -> Option<&Credential> {
        self.derived.restriction.as_ref().map(|(_, credential)| &**credential)
    }

    /// For `name`, which was not found here: refuses it if it is of another project, or `is_in` the whole.
    pub fn refuse_hidden(
        &self,
        name: &str,
        is_in: impl FnOnce(&Self) -> bool,
    ) -> Result<(), Rejection> {
        let Some(credential) = self.holder() else { return Ok(()) };
        name.split_once('/').map_or(Ok(()), |(project, _)| credential.check_project(project))?;
        if is_in(self.whole()) {
            Err(credential.out_of_reach(&format!("`{name}`")))
        } else {
            Ok(())
        }
    }
}

impl Credential {
    pub fn sees(&self, event: &Event) -> bool {
        match event.project() {
            Some(project) => self.covers(project),
            None => self.projects.is_empty() || event.kind == EventKind::Node,
        }
    }
}
