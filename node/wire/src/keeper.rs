//! The messages between a daemon and a keeper. Keepers outlive upgrades, so every later daemon must
//! still speak this protocol.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use mesh_core::{
    agent::Process,
    codec::Since,
    model::{LifecycleHook, Ulimit},
    time::Timestamp,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The whole state that the daemon wants. Repeating a message, or skipping to the last, is
/// harmless.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DesiredState {
    /// Opaque to the keeper, which holds it for the next daemon.
    pub memo: ByteBuf,
    pub launch: Option<Arc<Launch>>,
    /// The latest run to have begun.
    pub run: u32,
    /// The latest run to be stopped.
    pub stop: u32,
    /// When the task must be dead, on the monotonic clock.
    pub lease: Option<Timestamp>,
    /// Exit once nothing is running.
    pub release: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum KeeperMessage {
    /// The first message on each connection.
    Greeting(Box<DesiredState>, Process),
    Process(Process),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub workload: Workload,
    /// By name.
    pub stop_signal: String,
    pub grace: Duration,
    pub post_start: Since<2, Vec<HookCommand>>,
    pub pre_stop: Since<2, Vec<HookCommand>>,
}

impl Launch {
    pub fn has_read_only_files(&self) -> bool {
        matches!(&self.workload, Workload::Process(it) if !it.read_only.is_empty())
    }

    pub fn drop_read_only_files(&mut self) {
        if let Workload::Process(program) = &mut self.workload {
            program.read_only.clear();
        }
        for hook in self.post_start.iter_mut().chain(&mut *self.pre_stop) {
            if let HookCommand::Process(program) = hook {
                program.read_only.clear();
            }
        }
    }

    /// The `pre_stop` hooks have a grace period of their own.
    pub fn longest_stop(&self) -> Duration {
        self.grace.saturating_mul(if self.pre_stop.is_empty() { 1 } else { 2 })
    }
}

/// Of the same kind as its task's [`Workload`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum HookCommand {
    Process(Program),
    Container(LifecycleHook),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Workload {
    Process(Program),
    /// It has been created already.
    Container {
        engine: EngineAddress,
        id: String,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub directory: PathBuf,
    /// Absent for the daemon's own.
    pub account: Option<Account>,
    /// The cgroups that hold it to its limits.
    pub cgroups: Vec<PathBuf>,
    pub open_files: Since<2, Option<Ulimit>>,
    /// Files that file permissions alone would not stop the process from changing.
    pub read_only: Since<3, Vec<PathBuf>>,
    /// It gets a network of its own, with only a loopback interface.
    pub is_offline: Since<3, bool>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EngineAddress {
    pub host: String,
    /// The negotiated API version. Negotiating is slow, since the engine runs programs to answer.
    pub version: Option<(usize, usize)>,
}
