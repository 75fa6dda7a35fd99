//! Queries and limits for adding and removing nodes.

use std::{collections::BTreeMap, sync::Arc};

use super::{Catalog, Rejection, Result, volumes::Volume};
use crate::{
    ids::{NodeId, ServiceName},
    model::{Intent, Node, Role, Service, Task},
};

const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 512;

/// Whether a node that is being removed can no longer run anything that matters.
pub fn can_be_forgotten(catalog: &Catalog, node: &Node) -> bool {
    let mut services = catalog.services_on(node.id);
    let harmless = if node.is_lost() {
        let may_hold_lease = catalog.standbys.in_use().any(|it| it.home == node.id)
            || services.any(|it| it.revisions.values().any(|it| it.template.singleton));
        node.is_fenced() || !may_hold_lease
    } else {
        // Its standby copies are replaced first, unless their home reports that they cannot be.
        let mut sets = catalog.standbys.in_use().filter(|it| it.nodes.contains(&node.id));
        services.next().is_none()
            && sets.all(|it| it.behind.is_some() || catalog.is_out_of_reach(it.home))
            && catalog.services.values().all(|it| it.one_offs.values().all(|it| it.node != node.id))
    };
    node.removal.is_some() && harmless
}

pub fn check_labels(labels: &BTreeMap<String, String>) -> Result<()> {
    let fits = |(key, value): (&String, &String)| {
        !key.is_empty() && key.len() + value.len() <= MAX_LABEL_BYTES
    };
    if labels.len() <= MAX_LABELS && labels.iter().all(fits) {
        return Ok(());
    }
    Err(Rejection::Invalid(format!(
        "a node can have up to {MAX_LABELS} labels, each with a key and up to {MAX_LABEL_BYTES} \
         bytes"
    )))
}

/// The volumes that `node` is the home of.
pub fn volumes_homed_on(
    catalog: &Catalog,
    node: NodeId,
) -> impl Iterator<Item = (&String, &Volume)> {
    catalog.volumes.0.iter().filter(move |(_, it)| it.home == Some(node))
}

/// Whether anything would have to wait if `node` were gone.
pub fn has_data_on(catalog: &Catalog, node: NodeId) -> bool {
    volumes_homed_on(catalog, node).next().is_some()
        || catalog.services.values().any(|it| it.keeps_data_on(node))
}

/// The live node that has joined under the name of `former`, which no longer answers.
pub fn successor_of<'a>(catalog: &'a Catalog, former: &Node) -> Option<&'a Arc<Node>> {
    catalog.nodes.values().find(|node| {
        let has_displaced_it =
            node.profile.address == former.profile.address && node.changed_at > former.changed_at;
        node.name() == former.name()
            && !node.is_lost()
            && node.removal.is_none()
            && (former.is_lost() || has_displaced_it)
    })
}

/// The services that `node` leaves with no task, no primary, or no data for their next run.
pub fn services_down_without(
    catalog: &Catalog,
    node: NodeId,
) -> impl Iterator<Item = &ServiceName> {
    let is_down = move |service: &Service| {
        let is_live = |it: &&Task| it.intent == Intent::Run && it.end.is_none();
        let live = || service.tasks.values().filter(is_live);
        let is_there = |it: &Task| it.node == Some(node) && it.role == Role::Primary;
        let is_gone = |id| id == node || catalog.is_out_of_reach(id);
        match &*service.replication {
            _ if service.removal.is_some() || service.is_stopped() => false,
            _ if service.is_scheduled() => service.keeps_data_on(node),
            Some(replication) => live().any(|it| is_there(it) && it.slot == replication.primary),
            None => live().any(is_there) && live().all(|it| it.node.is_none_or(is_gone)),
        }
    };
    catalog.services_by_name().filter(move |it| is_down(it)).map(|it| &it.name)
}
