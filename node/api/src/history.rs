//! The history of services and nodes.

use mesh_core::{history::MarkView, time::Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::json::json;

json! {
    /// One minute or hour of one service. A figure that is not known is null, and never zero.
    ServiceHistory {
        /// The start of the step.
        at: Timestamp,
        /// Its length.
        seconds: u64,
        project: String,
        service: String,
        /// In cores, for all its tasks.
        cpu: Option<f64>,
        memory_bytes: Option<u64>,
        requests: Option<u64>,
        errors: Option<u64>,
        latency_p50_ms: Option<f64>,
        latency_p99_ms: Option<f64>,
        restarts: Option<u64>,
        marks: Vec<MarkView>,
    }

    /// One minute or hour of one node's whole host.
    NodeHistory {
        at: Timestamp,
        seconds: u64,
        node: String,
        /// The cores in use, of `cpus`.
        cpu: Option<f64>,
        cpus: Option<u32>,
        memory_bytes: Option<u64>,
        memory_total_bytes: Option<u64>,
        /// On the disk of the data directory.
        disk_bytes: Option<u64>,
        disk_total_bytes: Option<u64>,
        marks: Vec<MarkView>,
    }
}
