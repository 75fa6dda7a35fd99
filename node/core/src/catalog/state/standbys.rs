//! Which nodes keep standby copies of which volumes.
//!
//! Rounds never pass through the catalog: each standby knows the age of its own copy. Only when the
//! home is lost does it record what a failover to that copy would lose, which is its offer.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Deref, DerefMut},
    sync::Arc,
    time::Duration,
};

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::{Catalog, backups::Location};
use crate::{
    ids::{Index, NodeId, StandbyId},
    model::{Node, Presence},
    time::Timestamp,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standbys(
    #[serde(deserialize_with = "crate::codec::collected")] OrdMap<StandbyId, Arc<StandbySet>>,
);

impl Deref for Standbys {
    type Target = OrdMap<StandbyId, Arc<StandbySet>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Standbys {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

/// Volumes that are copied from one snapshot, and fail over together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StandbySet {
    pub id: StandbyId,
    pub volumes: BTreeSet<String>,
    /// Changes with `volumes`, and when their data is replaced. Only a copy of this term is usable.
    pub term: u64,
    pub in_engine: bool,
    pub home: NodeId,
    /// The nodes that keep a copy, or are to make one.
    pub nodes: BTreeSet<NodeId>,
    /// The nodes whose copy may have writes that the volumes do not. Each sets its copy aside.
    pub ahead: BTreeSet<NodeId>,
    pub stage: StandbyStage,
    /// When it entered that stage.
    pub since: Timestamp,
    /// The home before a planned move. The copy that it was left with becomes its standby copy.
    pub moved_from: Option<NodeId>,
    /// Empty unless the home is lost.
    pub offers: BTreeMap<NodeId, Offer>,
    /// Why too few copies are recent enough, as the home last reported.
    pub behind: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum StandbyStage {
    Active,
    /// The home is a former standby, and must put its copy in place before any task starts.
    Installing,
    /// The volumes have other data, or no standbys. The set stays only for those in `ahead`.
    Abandoned,
}

/// A standby's answer to the loss of the home.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The index at which it was recorded.
    pub id: Index,
    /// `None` if the node has no whole copy.
    pub copy: Option<OfferedCopy>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OfferedCopy {
    /// The instant that it shows.
    pub at: Timestamp,
    /// From then until the last moment at which a task on the home could have written.
    pub loss: Duration,
}

/// Tells one absence of a node from the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Outage {
    /// A node comes back by restarting or by returning, and each changes one of these.
    After {
        generation: u64,
        last_return: Timestamp,
    },
    Removed,
}

impl Outage {
    /// `None` while the node is alive, which is the only time that it is granted a lease.
    pub fn of(catalog: &Catalog, node: NodeId) -> Option<Self> {
        match catalog.nodes.get(&node).map(|it| &**it) {
            Some(Node { presence: Presence::Alive, .. }) => None,
            Some(Node { profile, flaps, .. }) => {
                Some(Self::After { generation: profile.generation, last_return: flaps.last_return })
            }
            None => Some(Self::Removed),
        }
    }
}

impl StandbySet {
    /// Whether `node` has offered a whole copy, or has not answered yet.
    pub fn may_have_copy(&self, node: NodeId) -> bool {
        self.offers.get(&node).is_none_or(|it| it.copy.is_some())
    }

    /// Whether `node` is about to answer the loss of the home.
    pub fn awaits_offer(&self, catalog: &Catalog, node: NodeId) -> bool {
        !self.offers.contains_key(&node) && !catalog.is_out_of_reach(node)
    }

    pub fn locations(&self) -> impl Iterator<Item = Location> {
        let in_engine = self.in_engine;
        self.volumes.iter().map(move |name| Location::Volume { name: name.clone(), in_engine })
    }
}

impl Standbys {
    /// The sets that are not abandoned. A volume is in at most one of them.
    pub fn in_use(&self) -> impl Iterator<Item = &Arc<StandbySet>> {
        self.0.values().filter(|it| it.stage != StandbyStage::Abandoned)
    }

    pub fn of_volume(&self, name: &str) -> Option<&Arc<StandbySet>> {
        self.in_use().find(|it| it.volumes.contains(name))
    }

    /// Whether `node` has yet to put its standby copy of the volume in place.
    pub fn is_installing(&self, name: &str, node: NodeId) -> bool {
        let set = self.of_volume(name);
        set.is_some_and(|it| (it.stage, it.home) == (StandbyStage::Installing, node))
    }

    /// The set whose copy on `to` can stand in for a move of `volumes` there.
    pub fn for_move(&self, volumes: &BTreeSet<String>, to: NodeId) -> Option<&Arc<StandbySet>> {
        self.in_use().find(|it| it.volumes == *volumes && it.nodes.contains(&to))
    }
}
