//! How far a failover that a person asks for can go.

use std::sync::Arc;

use crate::{
    catalog::{Catalog, Failover, Result, StandbySet, UsableCopy, refuse},
    ids::NodeId,
    text,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ManualFailover {
    /// If it is running, a move will do, and loses nothing.
    HomeIsNotLost,
    AwaitsOffers,
    AwaitsLease(UsableCopy),
    Ready(UsableCopy),
}

impl ManualFailover {
    pub fn set_of<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Arc<StandbySet>> {
        catalog.volume(name)?;
        match catalog.standbys.of_volume(name) {
            Some(set) => Ok(set),
            None => refuse!(
                "volume {name} has no standby copy; to keep one, add `standby` under its `x-mesh`"
            ),
        }
    }

    /// For the copy on `node`, or else the best.
    pub fn of(catalog: &Catalog, set: &StandbySet, node: Option<NodeId>) -> Result<Self> {
        let (volumes, is_lost) = (text::list(&set.volumes), catalog.is_out_of_reach(set.home));
        // Naming the running home makes the command safe to repeat.
        let is_known = |it: &NodeId| set.nodes.contains(it) || *it == set.home && !is_lost;
        if set.nodes.is_empty() && (is_lost || node != Some(set.home)) {
            refuse!("no node keeps a standby copy of volume {volumes}; see `meshnode volume ls`");
        }
        if let Some(other) = node.filter(|it| !is_known(it)) {
            let standbys = text::list(set.nodes.iter().map(|it| catalog.node_name(*it)));
            let other = catalog.node_name(other);
            refuse!("{other} has no standby copy of volume {volumes}; choose one of: {standbys}");
        }
        if !is_lost {
            return Ok(Self::HomeIsNotLost);
        }
        let is_meant = |it: &NodeId| node.is_none_or(|node| node == *it);

        let failover = Failover::of(catalog, set)?;
        let awaits_offers =
            set.nodes.iter().any(|it| is_meant(it) && set.awaits_offer(catalog, *it));
        Ok(match failover.copies.iter().find(|it| is_meant(&it.node)) {
            Some(copy) if failover.is_fenced() => Self::Ready(*copy),
            _ if awaits_offers => Self::AwaitsOffers,
            Some(copy) => Self::AwaitsLease(*copy),
            None => {
                let unusable = failover.unusable.iter().filter(|(it, _)| is_meant(it));
                let reasons = unusable.map(|(it, why)| format!("{} {why}", catalog.node_name(*it)));
                refuse!("volume {volumes} cannot fail over: {}", Vec::from_iter(reasons).join("; "))
            }
        })
    }
}
