//! Asking a node to back up or verify, and what it reports meanwhile.

use mesh_core::{catalog::BackupKey, model::Backup};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum BackupJob {
    /// Backs up these volumes of the node, and those that their tasks mount with them.
    Volumes {
        names: Vec<String>,
        allow_empty: bool,
    },
    Catalog,
    Verify(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TargetTest {
    /// restic's id for the repository.
    pub repository: String,
    pub hostname: String,
    /// Equal for nodes that can see each other's processes.
    pub machine: String,
}

/// Each output of the job's session is one of these.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum JobReport {
    Progress(BackupKey, Progress),
    /// A backup was taken or verified. The number is how long tasks were frozen, in milliseconds.
    Done(BackupKey, Backup, u64),
    Failed(BackupKey, String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// Such as "uploading".
    pub step: String,
    /// In bytes. Both are zero for a step that has no measure.
    pub done: u64,
    pub total: u64,
}

impl Progress {
    pub fn step(step: &str) -> Self {
        Self::of(step, 0, 0)
    }

    pub fn of(step: &str, done: u64, total: u64) -> Self {
        Self { step: step.into(), done: done.min(total), total }
    }
}
