//! One placement of a slot on a node.

use std::{fmt, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    codec::{self, Since},
    ids::{Index, NodeId, RevisionNo, SlotNo, TaskId},
    policy::Cause,
    text,
    time::Timestamp,
    words::words,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Task {
    pub id: TaskId,
    pub slot: SlotNo,
    pub revision: RevisionNo,
    /// `None` while no node fits. Once set, it changes only when the same host gets a new id.
    pub node: Option<NodeId>,
    pub role: Role,
    pub intent: Intent,
    pub created_at: Timestamp,
    /// The rollout that created the task, and that handles its failures.
    pub rollout: Option<Index>,
    /// How many of its failures have been handled by that rollout or reported in an event.
    pub judged: u32,
    /// The answer of `on-node-lost`, while the task's node is lost.
    pub reprieve: Option<Reprieve>,
    /// It ended by itself and will not run again.
    pub end: Option<Ending>,
    /// For a sidecar's task, the main task that it runs beside.
    pub main: Since<2, Option<TaskId>>,
}

/// The task of a `run`. It is in no slot, and lasts only as long as its caller and its node's
/// daemon.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OneOff {
    pub node: NodeId,
    /// The generation of that node's daemon.
    pub generation: u64,
    pub revision: RevisionNo,
    /// The slot whose volumes it mounts.
    pub slot: SlotNo,
}

/// A slot has at most one primary and one candidate that are not being stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    #[default]
    Primary,
    /// Will replace the primary, for an update or a relocation.
    Candidate,
    /// Replaced while its node was lost. `on-duplicate` settles it if the node returns.
    Superseded,
    /// Kept beside its replacement, until it exits or is stopped.
    Extra,
}

/// What the agent is to do. It only ever advances.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Intent {
    /// Check that it could start, and do not start it.
    #[default]
    Prepare,
    Run,
    Stop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reprieve {
    Until(Timestamp),
    Stay,
    /// The answer to the standby copy of this offer, or to none. Another copy is a new question.
    Standby {
        #[serde(serialize_with = "codec::needs::<3, _, _>")]
        offer: Option<Index>,
        is_accepted: bool,
    },
}

impl OneOff {
    /// So that the placement rules for a slot's tasks apply to it.
    pub(crate) fn as_task(&self) -> Task {
        let (slot, revision, node) = (self.slot, self.revision, Some(self.node));
        Task { slot, revision, node, role: Role::Extra, intent: Intent::Run, ..Task::default() }
    }
}

impl Task {
    pub fn is(&self, role: Role) -> bool {
        self.role == role && self.intent != Intent::Stop
    }

    /// Whether `on-node-lost` has left it on its lost node, with no time to ask again.
    pub fn stays(&self) -> bool {
        matches!(self.reprieve, Some(Reprieve::Stay | Reprieve::Standby { is_accepted: false, .. }))
    }
}

words! {
    /// A task as users see it.
    TaskState {
        /// It fits on no node.
        Pending = "pending",
        /// Its agent has not reported on it.
        Unknown = "unknown",
        Preparing = "preparing",
        /// It could start, and waits for its predecessor or its lease.
        Ready = "ready",
        /// Started, and not yet healthy.
        Starting = "starting",
        /// Healthy.
        Running = "running",
        Restarting = "restarting",
        Stopping = "stopping",
        /// On a lost node, where it may or may not still run.
        Lost = "lost",
        Completed = "completed",
        Failed = "failed",
        Stopped = "stopped",
    }
}

impl TaskState {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Completed | Self::Failed | Self::Stopped)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub state: TaskState,
    pub exit: Option<Exit>,
    pub failure: Option<Failure>,
    /// How many HTTP requests were still open when it was stopped.
    pub cut_requests: Since<3, u32>,
}

impl Ending {
    /// Of a task of which nothing more is known.
    pub fn of(state: TaskState) -> Self {
        Self { state, exit: None, failure: None, cut_requests: Since(0) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EndedTask {
    pub id: TaskId,
    pub slot: SlotNo,
    pub revision: RevisionNo,
    pub node: NodeId,
    pub created_at: Timestamp,
    pub ending: Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
    /// The task's keeper or container engine died with it, so the status is lost.
    Unknown,
    OutOfMemory,
}

impl Exit {
    /// As a shell would give it.
    pub fn status(self) -> Option<i32> {
        match self {
            Self::Code(code) => Some(code),
            Self::Signal(signal) => Some(signal.saturating_add(128)),
            Self::OutOfMemory => Self::Signal(9).status(),
            Self::Unknown => None,
        }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Code(code) => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
            Self::Unknown => f.write_str("ended with its keeper or its container engine"),
            Self::OutOfMemory => f.write_str("was killed because it ran out of memory (OOM)"),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Failure {
    pub cause: Cause,
    /// Completes "the task …".
    pub message: String,
    pub exit: Option<Exit>,
    /// How long it had been healthy, if it was.
    pub healthy_for: Option<Duration>,
    /// The last lines of the task's output.
    pub output: String,
    pub probe_output: String,
}

impl Failure {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into(), ..Self::default() }
    }

    /// When thousands of tasks fail at once, most are reported only this briefly. Their logs have
    /// the details.
    pub fn abridge(&mut self) {
        const MESSAGE_BYTES: usize = 120;
        self.message = text::clip(&self.message, MESSAGE_BYTES);
        (self.output, self.probe_output) = Default::default();
    }
}
