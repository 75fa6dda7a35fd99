//! Where a task is in its life, and the state that it reports for that.

use serde::{Deserialize, Serialize};

use super::health::Health;
use crate::{codec, model::TaskState, time::Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Phase {
    Unchecked,
    Checking,
    Ready,
    Launching,
    Running {
        pid: u32,
        health: Health,
    },
    /// `unhealthy` if it is being stopped for a failed health check, and so may be restarted.
    Stopping {
        pid: u32,
        started_at: Timestamp,
        unhealthy: bool,
    },
    BackingOff {
        until: Timestamp,
    },
    Ended(TaskState),
    PostStart {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        pid: u32,
        started_at: Timestamp,
    },
}

impl Phase {
    pub fn pid(&self) -> Option<u32> {
        match self {
            Self::PostStart { pid, .. }
            | Self::Running { pid, .. }
            | Self::Stopping { pid, .. } => Some(*pid),
            _ => None,
        }
    }

    pub fn healthy_since(&self) -> Option<Timestamp> {
        if let Self::Running { health, .. } = self { health.healthy_since } else { None }
    }

    /// A healthy task counts as running only once every node routes to it.
    pub fn state(&self, has_failed: bool, is_routed: bool) -> TaskState {
        match self {
            Self::Unchecked | Self::Checking if !has_failed => TaskState::Preparing,
            Self::Unchecked | Self::Checking | Self::BackingOff { .. } => TaskState::Restarting,
            Self::Ready => TaskState::Ready,
            Self::Running { .. } if self.healthy_since().is_some() && is_routed => {
                TaskState::Running
            }
            Self::Launching | Self::PostStart { .. } | Self::Running { .. } => TaskState::Starting,
            Self::Stopping { .. } => TaskState::Stopping,
            Self::Ended(state) => *state,
        }
    }
}
