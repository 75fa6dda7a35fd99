//! Asking the standbys how old their copies are, which the catalog does not know.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use mesh_core::{
    catalog::Catalog,
    ids::{NodeId, StandbyId},
};
use mesh_wire::{peer::ReadStandbyCopies, standby::CopyStatus};

use crate::net::Net;

const TIMEOUT: Duration = Duration::from_secs(1);

pub type Statuses = BTreeMap<(StandbyId, NodeId), CopyStatus>;

/// For the sets of `home`, or for all. The copies of a node that does not answer are left out.
pub async fn read_statuses(net: &Arc<Net>, catalog: &Catalog, home: Option<NodeId>) -> Statuses {
    let sets = catalog.standbys.in_use().filter(|it| home.is_none_or(|home| home == it.home));
    let nodes = BTreeSet::from_iter(sets.flat_map(|it| it.nodes.iter().copied()));
    let ask = |node| async move {
        let copies = net.call(node, ReadStandbyCopies {}, TIMEOUT).await.unwrap_or_default();
        copies.into_iter().map(move |it| ((it.set, node), it))
    };
    let asking =
        Vec::from_iter(nodes.into_iter().filter(|it| !catalog.is_out_of_reach(*it)).map(ask));
    join_all(asking).await.into_iter().flatten().collect()
}
