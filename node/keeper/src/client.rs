//! The daemon's side of keepers: having them made, and talking to them.

use std::{
    collections::HashSet,
    ffi::{OsStr, OsString},
    io,
    path::Path,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures::{SinkExt, StreamExt};
use mesh_core::{agent::Process, codec, ids::TaskId};
use mesh_os::{clock, data_dir::DataDir, this_program};
use mesh_wire::{
    MAX_MESSAGE_BYTES, framing,
    keeper::{DesiredState, KeeperMessage, Launch, Workload},
};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines},
    net::UnixStream,
    process::{Child, ChildStdin, ChildStdout},
    sync::Mutex,
    time::timeout,
};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::{cgroup, process_tree, socket::SocketPath};

/// Beyond a grace period. It is more than a keeper gives the engine to say how a container ended.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Keepers {
    data: DataDir,
    zygote: Mutex<Option<Zygote>>,
}

struct Zygote {
    _process: Child,
    requests: ChildStdin,
    replies: Lines<BufReader<ChildStdout>>,
}

impl Zygote {
    fn start(data: &DataDir) -> Result<Self> {
        let mut command = tokio::process::Command::from(this_program::command());
        command.arg("keeper").arg(data.path()).env_clear().current_dir("/");
        let spawned =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut process = spawned.context("cannot start the keepers' parent")?;
        let (requests, replies) =
            process.stdin.take().zip(process.stdout.take()).context("it has no pipes")?;
        Ok(Self { _process: process, requests, replies: BufReader::new(replies).lines() })
    }

    async fn ask(&mut self, task: TaskId) -> Option<String> {
        self.requests.write_all(format!("{task}\n").as_bytes()).await.ok()?;
        self.replies.next_line().await.ok()?
    }
}

impl Keepers {
    pub fn new(data: DataDir) -> Self {
        // Ahead of need. If it fails now, the first task tries again and reports why.
        Self { zygote: Mutex::new(Zygote::start(&data).ok()), data }
    }

    pub async fn spawn(&self, task: TaskId) -> Result<Connection> {
        let reply = {
            let mut held = self.zygote.lock().await;
            let reply = match held.as_mut() {
                Some(zygote) => zygote.ask(task).await,
                None => None,
            };
            match reply {
                Some(reply) => reply,
                None => held
                    .insert(Zygote::start(&self.data)?)
                    .ask(task)
                    .await
                    .context("the keepers' parent died")?,
            }
        };
        if !reply.is_empty() {
            bail!("cannot start its keeper: {reply}");
        }
        Connection::open(&self.data.task(task)).await.context("cannot reach its keeper")
    }
}

pub struct Connection(Framed<UnixStream, LengthDelimitedCodec>);

impl Connection {
    pub async fn open(task_dir: &Path) -> io::Result<Self> {
        let stream = UnixStream::connect(SocketPath::of(task_dir)?.path()).await?;
        // There is one for each task, and most are quiet, so the buffers start empty.
        Ok(Self(Framed::with_capacity(stream, framing(MAX_MESSAGE_BYTES), 0)))
    }

    pub async fn send(&mut self, desired: &DesiredState) -> io::Result<()> {
        self.0.send(&codec::encode(desired)[..]).await
    }

    /// Safe to cancel. An error means that the connection is gone.
    pub async fn receive(&mut self) -> io::Result<KeeperMessage> {
        let frame = self.0.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
        codec::decode(&frame).map_err(io::Error::other)
    }

    /// What the keeper holds, which is the first thing that it says.
    pub async fn greeting(&mut self) -> io::Result<(DesiredState, Process)> {
        match self.receive().await? {
            KeeperMessage::Greeting(desired, process) => Ok((*desired, process)),
            KeeperMessage::Process(_) => Err(io::Error::other("the keeper did not greet")),
        }
    }

    /// Waits for the keeper to exit.
    pub async fn closed(mut self) {
        while self.receive().await.is_ok() {}
    }
}

/// Whether an error from [`Connection::open`] shows that there is no keeper.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

/// Kills the processes of ended tasks that no keeper holds: what their probes left behind, or their
/// own descendants if a keeper was killed. They are known by a task's id in their environment.
pub fn kill_leftovers(tasks: impl IntoIterator<Item = TaskId>) {
    let tasks: HashSet<OsString> = tasks.into_iter().map(|task| task.to_string().into()).collect();
    for process in process_tree::all_processes() {
        let environment = process.environ().unwrap_or_default();
        if environment.get(OsStr::new("MESH_TASK")).is_some_and(|task| tasks.contains(task)) {
            let _ = kill(Pid::from_raw(process.pid), Signal::SIGKILL);
        }
    }
}

/// Stops every task under `data`, and waits. Each has its own grace period, up to `longest`. No
/// daemon may be running. Returns those that were not seen to end.
pub async fn stop_all(data: &DataDir, longest: Option<Duration>) -> Vec<(TaskId, io::Error)> {
    let stop = async |task| {
        let mut connection = Connection::open(&data.task(task)).await?;
        let (desired, _) = timeout(STOP_TIMEOUT, connection.greeting()).await??;
        // A lease bounds even a stop that has already begun.
        let bound = longest.map(|grace| clock::monotonic() + grace);
        let lease = desired.lease.into_iter().chain(bound).min();
        connection.send(&DesiredState { release: true, lease, ..desired.clone() }).await?;
        let grace =
            longest.or(desired.launch.as_ref().map(Launch::longest_stop)).unwrap_or_default();
        timeout(grace.saturating_add(STOP_TIMEOUT), connection.closed()).await?;
        io::Result::Ok(desired.launch)
    };
    let tasks = data.task_ids();
    let outcomes = futures::future::join_all(tasks.iter().copied().map(stop)).await;
    kill_leftovers(tasks.iter().copied());
    let mut failures = Vec::new();
    for (task, outcome) in tasks.into_iter().zip(outcomes) {
        match outcome {
            Ok(Some(Launch { workload: Workload::Process(program), .. })) => {
                cgroup::remove(&program.cgroups);
            }
            Err(error) if !is_absent(&error) => failures.push((task, error)),
            _ => {}
        }
    }
    failures
}
