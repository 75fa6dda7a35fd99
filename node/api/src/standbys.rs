//! Request and response bodies for standby copies and failover.

use mesh_core::{catalog::Submission, ids::Index, time::Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::json;

json! {
    /// A node that keeps a standby copy of a volume.
    StandbyView {
        node: String,
        /// Absent until the copy is complete, and while its node does not answer.
        age_seconds: Option<u64>,
        /// The node is making its first copy.
        filling: bool,
        problem: Option<String>,
        /// What the last round sent over the network, and how long it took.
        last_round_bytes: Option<u64>,
        last_round_seconds: Option<f64>,
    }
    FailOver {
        /// By default, the standby with the newest copy.
        node: Option<String>,
        /// Refuse if more seconds of writes could be lost.
        max_loss_seconds: Option<u64>,
        #[serde(default)]
        dry_run: bool,
    }
    /// What a failover did, or would do.
    FailoverView {
        /// The volumes that fail over together.
        volumes: Vec<String>,
        from: String,
        to: String,
        /// The instant that the copy shows. Absent if the volumes' node is running: the failover is
        /// then a move, which loses nothing.
        copied_at: Option<Timestamp>,
        /// The most that the copy is missing.
        loss_seconds: u64,
        services: Vec<Submission>,
        warnings: Vec<String>,
        /// The write's index in the catalog. For a move, this is the move's id.
        index: Option<Index>,
    }
}
