//! What a node has to do about its standby copy of one set.

use std::time::Duration;

use crate::{
    catalog::{Catalog, Failover, Outage, StandbySet, StandbyStage},
    ids::{Index, NodeId, StandbyId},
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Duty {
    /// Renew the copy from the home, in rounds.
    Follow {
        home: NodeId,
        term: u64,
    },
    /// Keep the copy as it is.
    Wait,
    /// Record what a failover to the copy would lose.
    Offer,
    /// The policies have accepted this offer, and the home is fenced.
    FailOver(Index),
    /// Put the copy in place, as the new home.
    Install,
    SetAside,
    Delete,
}

impl Duty {
    pub fn of(catalog: &Catalog, id: StandbyId, node: NodeId) -> Self {
        let Some(set) = catalog.standbys.get(&id) else { return Self::Delete };
        match set.stage {
            StandbyStage::Installing if set.home == node => Self::Install,
            _ if set.ahead.contains(&node) => Self::SetAside,
            _ if !set.nodes.contains(&node) => Self::Delete,
            _ if catalog.is_out_of_reach(set.home) => Self::without_home(catalog, set, node),
            StandbyStage::Active if Outage::of(catalog, set.home).is_none() => {
                Self::Follow { home: set.home, term: set.term }
            }
            _ => Self::Wait,
        }
    }

    fn without_home(catalog: &Catalog, set: &StandbySet, node: NodeId) -> Self {
        if !set.offers.contains_key(&node) {
            return Self::Offer;
        }
        let failover = Failover::of(catalog, set).ok().filter(Failover::is_fenced);
        let accepted = failover.as_ref().and_then(Failover::accepted_copy);
        accepted.filter(|it| it.node == node).map_or(Self::Wait, |it| Self::FailOver(it.offer))
    }
}

/// The most that a copy of this `age` can be missing, if its node has known for `absent_for` that
/// `home` gets no new lease. Both are by that node's own clock, so clocks need not agree.
pub fn loss(catalog: &Catalog, home: NodeId, age: Duration, absent_for: Duration) -> Duration {
    // A home is forgotten only once its lease has run out.
    let lease = catalog.nodes.get(&home).map_or(Duration::ZERO, |it| it.lease);
    age.saturating_add(lease).saturating_sub(absent_for)
}
