//! A task's log, as it is read.

use mesh_core::{
    codec::Since,
    ids::{RevisionNo, ServiceId, ServiceName, SlotNo, TaskId},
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

/// Selects the lines at the end of a log that meet all the conditions.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Window {
    pub tail: Option<u32>,
    pub since: Option<Timestamp>,
    pub filter: Since<3, Filter>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    pub until: Option<Timestamp>,
    /// A line must have this, in any case, and whatever colours it has.
    pub text: Option<String>,
}

/// A task that failed, and whose last lines its node keeps after the catalog has forgotten it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailedTask {
    pub task: TaskId,
    pub service: ServiceName,
    pub slot: SlotNo,
    pub revision: RevisionNo,
    /// When it last failed.
    pub at: Timestamp,
}

impl FailedTask {
    /// Whether `name` is its id, or names its service or its slot as a command would.
    pub fn answers_to(&self, name: &str) -> bool {
        let ServiceName { project, name: service } = &self.service;
        let own = name.strip_prefix(project.as_str()).and_then(|it| it.strip_prefix('/'));
        let rest = own.unwrap_or(name).strip_prefix(service.as_str());
        rest.is_some_and(|it| it.is_empty() || it == format!(".{}", self.slot))
            || name.parse().is_ok_and(|it: TaskId| it == self.task)
    }
}
