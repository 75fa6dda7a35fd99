//! A task's log, as it is read.

use mesh_core::{
    ids::{ServiceId, TaskId},
    time::Timestamp,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
    /// A note from the keeper, for example that it dropped lines.
    Meshnode,
}

impl Stream {
    pub fn letter(self) -> char {
        match self {
            Self::Stdout => 'o',
            Self::Stderr => 'e',
            Self::Meshnode => 'm',
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line {
    pub at: Timestamp,
    pub stream: Stream,
    pub text: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub segment: u64,
    pub offset: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Page {
    pub lines: Vec<Line>,
    pub next: Cursor,
    /// There is more to read at once.
    pub more: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LogId {
    Task(TaskId),
    /// A service's requests through one gateway.
    Access(ServiceId),
}

/// Selects the lines at the end of a log that meet both conditions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub tail: Option<u32>,
    pub since: Option<Timestamp>,
}
