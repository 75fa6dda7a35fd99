//! The process that holds one freeze.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use mesh_os::{data_dir::DataDir, this_program};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout_at,
};

use super::{FreezeError, Message, Plan, processes::Processes};

pub fn main(data: &DataDir) -> Result<()> {
    let daemon = this_program::become_helper(c"meshnode-freeze")?;
    let plan = Plan::unfinished(data).context("there is nothing to freeze")?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut daemon = UnixStream::from_std(daemon)?;
        let result = hold(&plan, &mut daemon).await;
        send(&mut daemon, &Message::Ended(result)).await
    })
}

async fn send(daemon: &mut UnixStream, message: &Message) -> Result<()> {
    Ok(daemon.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await?)
}

/// Every path through this ends with the tasks thawed.
async fn hold(plan: &Plan, daemon: &mut UnixStream) -> Result<Duration, FreezeError> {
    let mut processes = Processes::gather(plan);
    let began = Instant::now();
    let deadline = began + plan.timeout;
    let mut frozen = processes.freeze(deadline);
    if frozen.is_ok() {
        let _ = send(daemon, &Message::Frozen(deadline.saturating_duration_since(Instant::now())))
            .await;
        // The daemon sends nothing. It closes its side, or dies.
        frozen = timeout_at(deadline.into(), daemon.read_u8())
            .await
            .map(drop)
            .or(Err(FreezeError::Late));
    }
    processes.thaw();
    frozen.map(|()| began.elapsed())
}
