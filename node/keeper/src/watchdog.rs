//! Enforcing the lease of a one-off task, which has no keeper.
//!
//! A helper process kills the task when the lease ends, so a daemon that hangs or dies leaves no
//! writer behind.

use std::time::Duration;

use anyhow::{Context, Result};
use mesh_core::{ids::TaskId, time::Timestamp};
use mesh_engine::Engine;
use mesh_os::{clock, data_dir::DataDir, this_program};
use mesh_wire::keeper::{EngineAddress, Workload};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::UnixStream,
    time::{sleep, timeout},
};

use crate::{leftovers, run::LONGEST_SLEEP_ON_LEASE};

const ENGINE_TIMEOUT: Duration = Duration::from_secs(1);

/// One line from the daemon. It is `None` once the task needs no lease.
#[derive(Serialize, Deserialize)]
struct Lease {
    task: TaskId,
    container: Option<(EngineAddress, String)>,
    /// On the monotonic clock.
    until: Timestamp,
}

/// The daemon's connection to the helper. If it is dropped, the last lease still applies.
pub struct Watchdog(Box<dyn AsyncWrite + Send + Sync + Unpin>);

impl Watchdog {
    pub fn start(data: &DataDir) -> Result<Self> {
        let started = this_program::spawn_helper("watchdog", data.path());
        Ok(Self::over(started.context("cannot start the watchdog")?.1))
    }

    pub fn over(connection: impl AsyncWrite + Send + Sync + Unpin + 'static) -> Self {
        Self(Box::new(connection))
    }

    pub async fn renew(&mut self, task: TaskId, of: &Workload, until: Timestamp) -> Result<()> {
        let container = match of {
            Workload::Process(_) => None,
            Workload::Container { engine, id } => Some((engine.clone(), id.clone())),
        };
        self.send(Some(Lease { task, container, until })).await
    }

    pub async fn dismiss(mut self) {
        let _ = self.send(None).await;
    }

    async fn send(&mut self, lease: Option<Lease>) -> Result<()> {
        let line = serde_json::to_string(&lease)? + "\n";
        self.0.write_all(line.as_bytes()).await.context("the watchdog process was killed")
    }
}

pub fn main() -> Result<()> {
    let daemon = this_program::become_helper(c"meshnode-watch")?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(watch(daemon))
}

async fn watch(daemon: std::os::unix::net::UnixStream) -> Result<()> {
    let mut lines = BufReader::new(UnixStream::from_std(daemon)?).lines();
    let Some(first) = lines.next_line().await? else { return Ok(()) };
    let (mut lease, mut is_connected) = (serde_json::from_str::<Option<Lease>>(&first)?, true);
    while let Some(current) = &lease {
        let mut pause = current.until.since(clock::monotonic()).min(LONGEST_SLEEP_ON_LEASE);
        if pause.is_zero() {
            // Repeated while the daemon lives, since it may have hung just before the start.
            if kill(current).await && !is_connected {
                break;
            }
            pause = LONGEST_SLEEP_ON_LEASE;
        }
        tokio::select! {
            line = lines.next_line(), if is_connected => {
                match line.ok().flatten().and_then(|it| serde_json::from_str(&it).ok()) {
                    Some(next) => lease = next,
                    None => is_connected = false,
                }
            }
            () = sleep(pause) => {}
        }
    }
    Ok(())
}

/// Returns whether the task is gone.
async fn kill(lease: &Lease) -> bool {
    let Some((engine, id)) = &lease.container else {
        leftovers::kill_all([lease.task]);
        return true;
    };
    let is_gone = leftovers::kill_contained(id);
    // Only the engine can kill for a daemon that is not root.
    let asking = async { Engine::at(engine).connect().await?.kill_container(id, None).await };
    timeout(ENGINE_TIMEOUT, asking).await.is_ok_and(|it| it.is_ok()) || is_gone
}
