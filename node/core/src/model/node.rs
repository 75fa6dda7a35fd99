//! A member of the mesh.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::Resources;
use crate::{
    codec::{FIRST_FORMAT, FORMAT, Feature, Since},
    ids::{Index, NodeId, ServiceId, SlotNo, TaskId},
    time::Timestamp,
};

/// What a node reports about itself each time it starts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// Its libp2p identity, which the Noise handshake proves.
    pub key: Vec<u8>,
    pub name: String,
    pub address: SocketAddr,
    /// Starts at 1, and increases with each start.
    pub generation: u64,
    /// See [`advertised_version`].
    pub version: String,
    /// Always 1, because version 0.1, if started by mistake, would raise the mesh to this level.
    /// Use [`Self::format`].
    pub max_format: u8,
    pub os: String,
    pub arch: String,
    pub capacity: Resources,
    /// Used only when the node joins, since a booting host may start meshnode before its engine.
    pub has_engine: bool,
    /// Absent if it cannot join the containers' network.
    pub underlay: Option<Underlay>,
    pub labels: BTreeMap<String, String>,
    /// The node is declared lost after being silent for this long.
    pub failure_timeout: Duration,
}

/// The host network that carries the containers' network.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Underlay {
    pub mtu: u32,
    /// The subnets that the host has routes to.
    pub subnets: Vec<Ipv4Net>,
}

const FORMAT_TAG: &str = "+format.";

/// A version number tagged with the highest format level it supports, such as `0.2.0+format.2`.
pub fn advertised_version(number: &str) -> String {
    format!("{number}{FORMAT_TAG}{FORMAT}")
}

/// The two parts of an [`advertised_version`].
pub fn split_version(version: &str) -> (&str, u8) {
    let tagged = version.split_once(FORMAT_TAG);
    let parts = tagged.and_then(|(number, format)| Some((number, format.parse().ok()?)));
    parts.unwrap_or((version, FIRST_FORMAT))
}

impl Profile {
    pub fn version_number(&self) -> &str {
        split_version(&self.version).0
    }

    /// The highest format level that the node supports, which it gives in `version`.
    pub fn format(&self) -> u8 {
        split_version(&self.version).1.max(self.max_format)
    }

    pub fn supports(&self, feature: Feature) -> bool {
        self.format() >= feature.level()
    }

    pub fn id(&self) -> NodeId {
        NodeId::of_key(&self.key)
    }

    /// How long the node's singletons may run without hearing from a quorum.
    pub fn lease(&self) -> Duration {
        self.failure_timeout.saturating_mul(3).max(Duration::from_secs(5))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub id: NodeId,
    pub profile: Profile,
    /// The profile's labels, with later changes by `node label`.
    pub labels: BTreeMap<String, String>,
    pub presence: Presence,
    /// When the node last started, was lost or came back. Earlier reports are stale.
    pub changed_at: Index,
    pub draining: bool,
    /// It has a container engine that answers.
    pub has_engine: bool,
    /// `node rm` is waiting for it to give up its vote and its tasks.
    pub removal: Option<NodeRemoval>,
    /// The longest lease that it may ever have been granted.
    pub lease: Duration,
    pub flaps: Flaps,
    /// Tasks from before a recovery that run there, and that the catalog does not know.
    pub strays: BTreeMap<TaskId, Stray>,
    /// The ids of the nodes that it has taken over from, oldest first.
    pub former_ids: Since<2, Vec<NodeId>>,
    /// Set from when its host begins to shut down until its daemon starts again.
    pub shutdown: Since<3, Option<Shutdown>>,
    /// Where the preview of its drain said that its tasks would go.
    pub destinations: Since<3, Arc<Destinations>>,
}

pub type Destinations = BTreeMap<ServiceId, BTreeMap<SlotNo, NodeId>>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shutdown {
    /// It was drained for this reboot, and takes tasks again when it is back.
    pub activates: bool,
    /// The host is going down, and has not only been told to.
    pub has_begun: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Presence {
    Alive,
    /// Its daemon was stopped cleanly, and is expected back.
    Away,
    Lost {
        since: Timestamp,
        /// Its lease has certainly run out, so none of its singletons is running.
        fenced: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeRemoval {
    /// Its tasks are rescheduled first.
    Orderly,
    /// It counts as lost for good.
    Forced,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stray {
    pub description: String,
    pub stop: bool,
}

/// How often a node has come back lately.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Flaps {
    pub returns: u32,
    pub last_return: Timestamp,
}

impl Flaps {
    const RESET_AFTER: Duration = Duration::from_secs(600);
    const FIRST_QUARANTINE: Duration = Duration::from_secs(30);
    const LONGEST_QUARANTINE: Duration = Duration::from_secs(3600);

    pub fn returned(&mut self, now: Timestamp) {
        let clean_since = self.quarantined_until().max(self.last_return);
        if now.since(clean_since) > Self::RESET_AFTER {
            self.returns = 0;
        }
        *self = Self { returns: self.returns.saturating_add(1), last_return: now };
    }

    /// Two returns may be bad luck. From the third on, the node gets no new tasks for a while.
    pub fn quarantined_until(&self) -> Timestamp {
        let Some(doublings) = self.returns.checked_sub(3) else { return Timestamp(0) };
        let length = Self::FIRST_QUARANTINE * 2u32.pow(doublings.min(8));
        self.last_return + length.min(Self::LONGEST_QUARANTINE)
    }
}

impl Node {
    pub fn name(&self) -> &str {
        &self.profile.name
    }

    pub fn zone(&self) -> Option<&str> {
        self.labels.get("zone").map(String::as_str)
    }

    /// The id that the node's volumes are named after.
    pub fn first_id(&self) -> NodeId {
        self.former_ids.first().copied().unwrap_or(self.id)
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.presence, Presence::Lost { .. })
    }

    pub fn is_fenced(&self) -> bool {
        matches!(self.presence, Presence::Lost { fenced: true, .. })
    }

    /// Whether it should be given work that could go anywhere.
    pub fn is_available(&self) -> bool {
        self.presence == Presence::Alive && !self.draining && self.shutdown.is_none()
    }
}
