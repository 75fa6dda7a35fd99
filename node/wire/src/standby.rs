//! The protocol by which a standby renews its copy, and the record that it keeps with the copy.
//!
//! The standby opens a session on the home. Each input is a [`Request`]. A round is answered with a
//! `Result<Header, String>`, and then with lists of [`Change`](crate::volume::Change)s to one tree,
//! which has a directory for each volume.

use std::time::Duration;

use mesh_core::{
    ids::{Index, MeshId, NodeId, StandbyId},
    time::Timestamp,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// A part of the signature of the files that the standby has. These come first.
    Signature(ByteBuf),
    /// A round from a snapshot that may be renewed meanwhile, so the result is no whole copy. A
    /// first fill can take hours, and must not hold up the other standbys.
    Fill,
    /// A round from a snapshot that is no older than this, unless the tasks have been frozen for
    /// too much of the time.
    Round { max_age: Duration },
    /// A round from a new snapshot, for a move.
    UrgentRound,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Header {
    pub version: Version,
    /// If not, no changes follow.
    pub has_changes: bool,
    /// How long before this reply the snapshot was taken, and the request came.
    pub age: Duration,
    pub took: Duration,
    /// There will be no newer snapshot before this has passed.
    pub next_in: Duration,
}

/// Counts a home's snapshots. It is stored beside the data, so it goes back if the data does.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub home: NodeId,
    /// Random, and new if the home has lost count.
    pub series: u64,
    pub number: u64,
}

impl Version {
    /// Whether a home that sent `earlier` has since lost data.
    pub fn has_gone_back_from(&self, earlier: &Self) -> bool {
        self.home == earlier.home && (self.series != earlier.series || self.number < earlier.number)
    }
}

/// One instant on both of a node's clocks.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Moment {
    pub wall: Timestamp,
    pub monotonic: Timestamp,
}

impl Moment {
    /// The wall clock may be set back, and the monotonic one restarts with the host. Either then
    /// shows too little time.
    pub fn since(&self, earlier: &Self) -> Duration {
        self.wall.since(earlier.wall).max(self.monotonic.since(earlier.monotonic))
    }
}

/// Stored with a copy once that is whole.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    /// The catalog that the standby was following.
    pub mesh: MeshId,
    pub index: Index,
    pub term: u64,
    pub version: Version,
    /// At `received`, the copy was at most this old.
    pub age: Duration,
    pub received: Moment,
}

impl Record {
    pub fn age_at(&self, now: &Moment) -> Duration {
        self.age.saturating_add(now.since(&self.received))
    }
}

/// What a standby says of one copy.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CopyStatus {
    pub set: StandbyId,
    /// `None` unless it is whole.
    pub age: Option<Duration>,
    /// It is not whole yet, and data is arriving.
    pub is_filling: bool,
    pub problem: Option<String>,
    /// The bytes and the time that the last round took.
    pub round: Option<(u64, Duration)>,
}
