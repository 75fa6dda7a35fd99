//! Freezing tasks for a snapshot.
//!
//! A helper process freezes them, and thaws them when the daemon asks, dies or misses the deadline.
//! That is not left to the keepers, because a one-off task has none, and a keeper that an earlier
//! version started does not know how. If the helper dies, the daemon or its successor thaws.
//!
//! Containers are not paused through their engine: containerd can deadlock if an `exec` is starting
//! at that moment, and the container then stays paused. No thaw may depend on another program.

pub mod helper;
mod processes;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use mesh_core::{codec, ids::TaskId};
use mesh_os::{
    data_dir::{DataDir, write_durably},
    this_program,
};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
    process::Child,
};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    /// Random, as several nodes may share a host and a cgroup.
    pub id: u64,
    /// The tasks that are processes.
    pub processes: Vec<TaskId>,
    /// The ids of the others' containers.
    pub containers: Vec<String>,
    pub timeout: Duration,
}

impl Plan {
    /// The plan of a freeze that may not have been undone.
    pub fn unfinished(data: &DataDir) -> Option<Self> {
        codec::decode(&std::fs::read(data.frozen_tasks()).ok()?).ok()
    }

    /// For when the helper is gone.
    pub async fn thaw_without_helper(self, data: &DataDir) {
        let _ = tokio::task::spawn_blocking(move || processes::thaw_all(&self)).await;
        let _ = std::fs::remove_file(data.frozen_tasks());
    }
}

/// One line from the helper.
#[derive(Serialize, Deserialize)]
enum Message {
    /// They will be for this much longer.
    Frozen(Duration),
    /// The last message. The tasks run again.
    Ended(Result<Duration, FreezeError>),
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
pub enum FreezeError {
    #[error("the tasks were thawed at the deadline")]
    Late,
    #[error("cannot freeze the tasks: {0}")]
    Failed(String),
}

/// Dropping it thaws the tasks too, but does not wait for that.
pub struct Frozen {
    pub time_left: Duration,
    helper: Helper,
}

struct Helper {
    connection: BufReader<UnixStream>,
    process: Child,
    plan: Plan,
    data: DataDir,
}

/// Returns once no process of the tasks can write. A node freezes only one plan at a time.
pub async fn freeze(data: &DataDir, plan: Plan) -> Result<Frozen> {
    write_durably(&data.frozen_tasks(), &codec::encode(&plan))
        .context("cannot record the freeze")?;
    let (process, connection) = this_program::spawn_helper("freezer", data.path())
        .inspect_err(|_| _ = std::fs::remove_file(data.frozen_tasks()))
        .context("cannot start the freezer")?;
    let connection = BufReader::new(connection);
    let mut helper = Helper { connection, process, plan, data: data.clone() };
    match helper.receive().await? {
        Message::Frozen(time_left) => Ok(Frozen { time_left, helper }),
        Message::Ended(result) => Err(result.err().unwrap_or(FreezeError::Late).into()),
    }
}

impl Frozen {
    /// Returns how long the tasks were frozen. An error means that they may have run before this.
    pub async fn thaw(mut self) -> Result<Duration> {
        let _ = self.helper.connection.shutdown().await;
        match self.helper.receive().await? {
            Message::Ended(result) => Ok(result?),
            Message::Frozen(_) => bail!("the freezer did not thaw the tasks"),
        }
    }
}

impl Helper {
    async fn receive(&mut self) -> Result<Message> {
        let mut line = String::new();
        let _ = self.connection.read_line(&mut line).await;
        let Ok(message) = serde_json::from_str(&line) else {
            let _ = self.process.kill().await;
            self.plan.clone().thaw_without_helper(&self.data).await;
            bail!("the freezer process was killed");
        };
        if let Message::Ended(_) = message {
            let _ = std::fs::remove_file(self.data.frozen_tasks());
        }
        Ok(message)
    }
}
