//! What passes between a runner and the shell that does its I/O.

use serde::{Deserialize, Serialize};

use crate::{
    codec,
    model::{Endpoint, Exit, Healthcheck},
    time::Timestamp,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    /// Find out whether it could start.
    Check,
    /// Begin run number `run`, which the keeper must end by `lease`.
    Start {
        run: u32,
        lease: Option<Timestamp>,
    },
    Probe {
        run: u32,
    },
    Renew(Timestamp),
    /// Have every node send it connections.
    Open,
    /// Have every node stop that, and let it finish those that it has.
    Close,
    Stop,
    /// Leave the runner with the keeper, for the next daemon.
    Remember,
    /// The keeper can go.
    Release,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// The paths at which its container has a volume that only the image declares.
    ImageVolumes(std::collections::BTreeSet<String>),
    /// How far a check has come.
    Progress(String),
    Checked(Result<Findings, String>),
    /// The last [`Action::Open`] or [`Action::Close`] is done.
    Routed,
    Process(Process),
    Probed {
        run: u32,
        passed: bool,
        output: String,
    },
}

/// A keeper's word on its latest run.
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
    /// It runs, and its `post_start` hooks have yet to succeed.
    InPostStart {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        run: u32,
        pid: u32,
    },
    /// One of them failed, and the keeper has stopped the task.
    PostStartFailed {
        #[serde(serialize_with = "codec::needs::<2, _, _>")]
        run: u32,
        error: String,
        output: String,
    },
}

impl Process {
    /// Zero before the first.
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

/// What preparing a task has shown.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    /// The one that applies, which may be the image's.
    pub healthcheck: Option<Healthcheck>,
    /// Absent if it takes no connections.
    pub endpoint: Option<Endpoint>,
}
