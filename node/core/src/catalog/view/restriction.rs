//! The catalog as the holder of a credential sees it. Reads answer from this, so no handler has to
//! remember to filter.

use std::sync::Arc;

use super::ownership::{Ownership, ResourceKind};
use crate::{catalog::Catalog, model::Credential};

/// Leaves out other projects' services, events, secrets and volumes. The result is only for lookups
/// and listings: never plan on it or apply a command to it.
pub fn restricted_to(catalog: &Arc<Catalog>, credential: &Arc<Credential>) -> Arc<Catalog> {
    if credential.projects.is_empty() {
        return catalog.clone();
    }
    let mut part = catalog.with_services_of(credential);
    let ownership = Ownership::new(catalog);
    let owns = |kind: ResourceKind, name: &str| ownership.allows(credential, None, (kind, name));
    for key in catalog.contents.keys().filter(|(kind, name)| !owns((*kind).into(), name)) {
        part.contents.remove(key);
    }
    for name in catalog.volumes.0.keys().filter(|name| !owns(ResourceKind::Volume, name)) {
        part.volumes.0.remove(name);
    }
    part.moves.retain(|it| it.volumes.iter().all(|name| owns(ResourceKind::Volume, name)));
    part.events.retain(|it| credential.sees(it));
    for id in catalog.nodes.values().filter(|it| !it.strays.is_empty()).map(|it| it.id) {
        Arc::make_mut(&mut part.nodes[&id]).strays.clear();
    }
    Arc::new(part)
}
