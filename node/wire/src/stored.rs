//! The records of a node's store, besides openraft's own and the roster.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use mesh_core::{
    codec::Since,
    ids::{Digest, NodeId},
};
use openraft::{EmptyNode, SnapshotMeta};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A node's key, and the flags that a restart need not repeat.
#[derive(Clone, Serialize, Deserialize)]
pub struct Identity {
    pub secret_key: Vec<u8>,
    pub generation: u64,
    pub name: String,
    pub listen: SocketAddr,
    pub advertise: Option<SocketAddr>,
    pub labels: BTreeMap<String, String>,
    pub failure_timeout: Duration,
    pub docker_host: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct StoredSnapshot {
    pub meta: SnapshotMeta<NodeId, EmptyNode>,
    pub catalog: ByteBuf,
    /// If not empty, the catalog is stored in these records, in order, instead of in `catalog`.
    pub parts: Since<2, Vec<SnapshotPart>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotPart {
    pub digest: Digest,
    pub number: u64,
}

impl StoredSnapshot {
    pub fn new(meta: SnapshotMeta<NodeId, EmptyNode>, catalog: Vec<u8>) -> Self {
        Self { meta, catalog: catalog.into(), parts: Since::default() }
    }

    /// How many log entries the snapshot covers.
    pub fn length(&self) -> u64 {
        self.meta.last_log_id.map_or(0, |id| id.index + 1)
    }
}
