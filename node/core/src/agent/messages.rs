//! The messages between a runner and the shell that does its I/O.

use serde::{Deserialize, Serialize};

use crate::{
    codec,
    model::{Endpoint, Exit, Healthcheck, Position, RecipeStep},
    time::Timestamp,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Prepare the task, which shows whether it can start.
    Check,
    /// Begin run number `run`, which the keeper must end by `lease`.
    Start {
        run: u32,
        lease: Option<Timestamp>,
    },
    Probe {
        run: u32,
    },
    /// Run a recipe's command for the task's duty, and then its `position` command.
    Replicate(RecipeStep),
    /// The keeper must end the task by then. `None` lifts that limit.
    SetLease(Option<Timestamp>),
    /// Have every node route connections to the task.
    Open,
    /// Withdraw the task from every node's routes, and drain its connections.
    Close,
    Stop,
    /// Save the runner in the keeper, for the next daemon.
    Remember,
    /// Let the keeper exit.
    Free,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// The container's volumes that only the image declares, by path.
    ImageVolumes(std::collections::BTreeSet<String>),
    /// The progress of a check.
    Progress(String),
    Checked(Result<Findings, String>),
    /// The last [`Action::Open`] or [`Action::Close`] is done. The latter may leave requests open.
    Routed {
        cut_requests: u32,
    },
    Process(Process),
    Probed {
        run: u32,
        passed: bool,
        output: String,
    },
    /// The result of [`Action::Replicate`]. The error completes "the task …".
    Replicated {
        run: u32,
        result: Result<Position, String>,
    },
}

/// A keeper's report on its latest run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Process {
    NeverStarted,
    Running {
        run: u32,
        pid: u32,
    },
    NotStarted {
        run: u32,
        error: String,
    },
    /// `fenced` if the keeper ended it because its lease ran out.
    Exited {
        run: u32,
        exit: Exit,
        fenced: bool,
        output: String,
    },
    /// The process runs, and its `post_start` hooks have not yet succeeded.
    InPostStart {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        run: u32,
        pid: u32,
    },
    /// A `post_start` hook failed, and the keeper has stopped the task.
    PostStartFailed {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        run: u32,
        error: String,
        output: String,
    },
}

impl Process {
    /// Zero before the first run.
    pub fn run(&self) -> u32 {
        match self {
            Self::NeverStarted => 0,
            Self::Running { run, .. }
            | Self::NotStarted { run, .. }
            | Self::Exited { run, .. }
            | Self::InPostStart { run, .. }
            | Self::PostStartFailed { run, .. } => *run,
        }
    }
}

/// What preparing a task found out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    /// The effective health check, which may be the image's.
    pub healthcheck: Option<Healthcheck>,
    /// `None` if the task takes no connections.
    pub endpoint: Option<Endpoint>,
}
