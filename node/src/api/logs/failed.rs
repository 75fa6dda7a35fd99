//! Finding the failed tasks whose last lines the nodes have kept.

use std::{cmp::Reverse, time::Duration};

use futures::future::join_all;
use mesh_core::{
    catalog::Catalog,
    codec::Feature,
    ids::{NodeId, RevisionNo},
};
use mesh_wire::{log::FailedTask, peer::FindFailedTasks};

use crate::api::view::Reader;

const CALL_TIMEOUT: Duration = Duration::from_secs(1);
const TASKS_SHOWN: usize = 32;

/// The newest that the caller may see, of `revision` if there is one.
pub async fn find(
    reader: &Reader,
    catalog: &Catalog,
    FindFailedTasks { project, names }: &FindFailedTasks,
    revision: Option<RevisionNo>,
) -> Vec<(NodeId, FailedTask)> {
    let nodes = catalog.nodes.values();
    let able = nodes.filter(|it| !it.is_lost() && it.profile.supports(Feature::LogSearch));
    let calls = able.map(|node| node.id).map(|node| async move {
        let call = FindFailedTasks { project: project.clone(), names: names.clone() };
        let found = reader.net.call(node, call, CALL_TIMEOUT).await;
        Vec::from_iter(found.into_iter().flatten().map(|it| (node, it)))
    });
    let mut all = join_all(Vec::from_iter(calls)).await.concat();
    all.retain(|(_, it)| {
        revision.is_none_or(|number| number == it.revision)
            && reader.credential.iter().all(|own| own.covers(&it.service.project))
    });
    all.sort_by_key(|(_, it)| Reverse(it.at));
    all.truncate(TASKS_SHOWN);
    all
}
