//! The daemon's side of keepers: starting them, and talking to them.

use std::{collections::BTreeMap, io, path::Path, process::Stdio, time::Duration};

use anyhow::{Context, Result, bail};
use bytes::BytesMut;
use futures::{SinkExt, StreamExt};
use mesh_core::{agent::Process, codec, ids::TaskId};
use mesh_os::{clock, data_dir::DataDir, socket_path::SocketPath, this_program};
use mesh_wire::{
    MAX_MESSAGE_BYTES, framing,
    keeper::{DesiredState, KeeperMessage, Workload},
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, Lines},
    net::UnixStream,
    process::{Child, ChildStdin, ChildStdout},
    sync::Mutex,
    time::timeout,
};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use crate::{
    cgroup,
    discovery::{self, KeeperProcess},
    leftovers,
    socket::SOCKET_NAME,
};

/// Added to the grace period. Longer than a keeper waits for a container's exit status.
const STOP_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Keepers {
    data: DataDir,
    /// Started for the first task, as it takes 3 MiB.
    zygote: Mutex<Option<Zygote>>,
}

struct Zygote {
    _process: Child,
    requests: ChildStdin,
    replies: Lines<BufReader<ChildStdout>>,
}

impl Zygote {
    fn start(data: &DataDir) -> Result<Self> {
        let mut command = this_program::helper("keeper", data.path());
        let spawned = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = spawned.context("cannot start the keepers' parent process")?;
        let pipes = process.stdin.take().zip(process.stdout.take());
        let (requests, replies) = pipes.context("the keepers' parent process has no pipes")?;
        Ok(Self { _process: process, requests, replies: BufReader::new(replies).lines() })
    }

    async fn ask(&mut self, task: TaskId) -> Option<String> {
        self.requests.write_all(format!("{task}\n").as_bytes()).await.ok()?;
        self.replies.next_line().await.ok()?
    }
}

impl Keepers {
    pub fn new(data: DataDir) -> Self {
        Self { data, zygote: Mutex::default() }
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
                None => {
                    let zygote = held.insert(Zygote::start(&self.data)?);
                    zygote.ask(task).await.context("the keepers' parent process died")?
                }
            }
        };
        if !reply.is_empty() {
            bail!("cannot start the task's keeper: {reply}");
        }
        Connection::open(&self.data.task(task)).await.context("cannot reach the task's keeper")
    }
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

pub struct Connection(Framed<Box<dyn Stream>, LengthDelimitedCodec>);

impl Connection {
    pub async fn open(task_dir: &Path) -> io::Result<Self> {
        UnixStream::connect(SocketPath::of(task_dir, SOCKET_NAME)?.path()).await.map(Self::over)
    }

    pub fn over(stream: impl Stream + 'static) -> Self {
        // There is one connection per task and most are quiet, so the buffers start empty. They are
        // freed after each message too, because one may hold a whole template.
        Self(Framed::with_capacity(Box::new(stream), framing(MAX_MESSAGE_BYTES), 0))
    }

    /// Fails, with an error that [`is_absent`], only once there is certainly no keeper.
    pub async fn reach(task_dir: &Path, process: Option<KeeperProcess>) -> io::Result<Self> {
        let mut pause = Duration::from_millis(10);
        loop {
            match (Self::open(task_dir).await, process.filter(KeeperProcess::is_alive)) {
                (Err(error), Some(process)) if is_absent(&error) => process.ask_to_listen(),
                (Err(error), None) if is_absent(&error) => return Err(error),
                (Err(_), _) => {}
                (opened, _) => return opened,
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        }
    }

    pub async fn send(&mut self, desired: &DesiredState) -> io::Result<()> {
        self.0.send(&codec::encode(desired)[..]).await?;
        *self.0.write_buffer_mut() = BytesMut::new();
        Ok(())
    }

    /// Safe to cancel. An error means that the connection is gone.
    pub async fn receive(&mut self) -> io::Result<KeeperMessage> {
        let frame = self.0.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
        let unread = self.0.read_buffer_mut();
        *unread = BytesMut::from(&unread[..]);
        codec::decode(&frame).map_err(io::Error::other)
    }

    /// Receives the keeper's state, which is its first message.
    pub async fn greeting(&mut self) -> io::Result<(DesiredState, Process)> {
        match self.receive().await? {
            KeeperMessage::Greeting(desired, process) => Ok((*desired, process)),
            KeeperMessage::Process(_) => Err(io::Error::other("the keeper sent no greeting")),
        }
    }

    /// Waits for the keeper to exit.
    pub async fn closed(mut self) {
        while let Some(Ok(_)) = self.0.next().await {}
    }
}

/// Whether an error from [`Connection::open`] shows that there is no keeper.
pub fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused)
}

/// Stops every task of `data`, and waits. Each gets its own grace period, up to `longest`. No
/// daemon may be running. Returns the tasks that were not seen to end.
pub async fn stop_all(data: &DataDir, longest: Option<Duration>) -> Vec<(TaskId, io::Error)> {
    let stop = async |(task, keeper): (&TaskId, &Option<KeeperProcess>)| {
        let (directory, keeper) = (data.task(*task), *keeper);
        let greeted = async {
            let mut connection = Connection::reach(&directory, keeper).await?;
            connection.greeting().await.map(|(desired, _)| (connection, desired))
        };
        let (mut connection, desired) = timeout(STOP_TIMEOUT, greeted).await??;
        // A lease bounds even a stop that has already begun.
        let bound = longest.map(|grace| clock::monotonic() + grace);
        let lease = desired.lease.into_iter().chain(bound).min();
        connection.send(&DesiredState { release: true, lease, ..desired.clone() }).await?;
        let grace =
            longest.or(desired.launch.as_ref().map(|it| it.longest_stop())).unwrap_or_default();
        timeout(grace.saturating_add(STOP_TIMEOUT), connection.closed()).await?;
        io::Result::Ok(desired.launch)
    };
    let tasks = discovery::tasks(data);
    let outcomes = futures::future::join_all(tasks.iter().map(stop)).await;
    let (mut ended, mut failures) = (BTreeMap::new(), Vec::new());
    for (task, outcome) in tasks.into_keys().zip(outcomes) {
        match outcome {
            Err(error) if !is_absent(&error) => failures.push((task, error)),
            outcome => drop(ended.insert(task, outcome.ok().flatten())),
        }
    }
    leftovers::kill_all(ended.keys().copied());
    for launch in ended.values().flatten() {
        if let Workload::Process(program) = &launch.workload {
            cgroup::remove(&program.cgroups);
        }
    }
    failures
}
