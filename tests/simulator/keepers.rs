//! A host's keepers and their tasks. They speak the real protocol, and outlive the daemon.
//!
//! A task does as its command's first argument says: it is `good`, `sick`, or about to `crash`.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::SocketAddr,
    sync::Arc,
};

use fastrand::Rng;
use futures::{
    FutureExt, SinkExt, StreamExt,
    future::{BoxFuture, ready},
};
use mesh_core::{
    agent::{Assignment, Process, Runner},
    codec,
    ids::TaskId,
    model::{Exit, Protocol},
};
use mesh_keeper::{
    client::Connection,
    discovery::KeeperProcess,
    session::{Session, stop::Stop},
};
use mesh_os::data_dir::DataDir;
use mesh_wire::{
    MAX_MESSAGE_BYTES, framing,
    keeper::{DesiredState, KeeperMessage, Workload},
    session::{Invocation, Output},
};
use parking_lot::{Mutex, MutexGuard};
use tokio::io::{DuplexStream, duplex};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::clock;
use crate::agent::executor::{Executor, PortLock};

/// A keeper begins to stop its task this long before the lease ends.
const LEASE_NOTICE: u64 = 1000;
/// Above any that Linux gives.
const PID: u32 = 1 << 30;

#[derive(Clone)]
pub struct Keepers(Arc<Mutex<State>>);

pub struct State {
    data: DataDir,
    random: Rng,
    pub live: BTreeMap<TaskId, Keeper>,
    /// Their keepers were killed, and they run on.
    orphans: BTreeMap<TaskId, Assignment>,
    /// Their keepers were killed, and left their sockets.
    killed: BTreeSet<TaskId>,
    /// Good tasks crash now and then, and `bind` fails.
    pub is_unlucky: bool,
}

pub struct Keeper {
    pub assignment: Option<Assignment>,
    pub is_frozen: bool,
    desired: DesiredState,
    process: Process,
    exit_at: Option<u64>,
    is_stopping: bool,
    daemon: Option<Framed<DuplexStream, LengthDelimitedCodec>>,
    /// Connections that it has yet to accept.
    backlog: Vec<DuplexStream>,
}

impl Keepers {
    pub fn new(data: DataDir, random: Rng) -> Self {
        let (live, orphans, killed, is_unlucky) = Default::default();
        Self(Arc::new(Mutex::new(State { data, random, live, orphans, killed, is_unlucky })))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

impl State {
    /// Gives the running tasks that the daemon has just told to stop.
    pub fn tick(&mut self) -> Vec<Assignment> {
        let mut stopped = Vec::new();
        self.live.retain(|_, keeper| {
            if !keeper.is_frozen {
                keeper.listen();
                keeper.start_if_due(&mut self.random, self.is_unlucky);
                stopped.extend(keeper.follow_run(&mut self.random));
            }
            keeper.is_running() || !keeper.desired.release
        });
        stopped
    }

    pub fn running(&self) -> impl Iterator<Item = &Assignment> {
        let kept = self.live.values().filter(|it| it.is_running());
        kept.filter_map(|it| it.assignment.as_ref()).chain(self.orphans.values())
    }

    pub fn kill_keeper(&mut self, task: TaskId) {
        let running = self.live.remove(&task).filter(Keeper::is_running);
        self.orphans.extend(running.and_then(|it| Some((task, it.assignment?))));
        self.killed.insert(task);
    }

    pub fn kill_all(&mut self) {
        self.killed.extend(std::mem::take(&mut self.live).into_keys());
        self.orphans.clear();
    }

    fn connect(&mut self, task: TaskId) -> io::Result<Connection> {
        let absence = match self.killed.contains(&task) {
            true => io::ErrorKind::ConnectionRefused,
            false => io::ErrorKind::NotFound,
        };
        let (near, far) = duplex(1 << 20);
        self.live.get_mut(&task).ok_or(absence)?.backlog.push(far);
        Ok(Connection::over(near))
    }
}

impl Keeper {
    fn is_running(&self) -> bool {
        matches!(self.process, Process::Running { .. })
    }

    fn listen(&mut self) {
        while let Some(message) = self.daemon.as_mut().and_then(|it| it.next().now_or_never()) {
            match message {
                Some(Ok(bytes)) => self.desired = codec::decode(&bytes).unwrap(),
                _ => self.daemon = None,
            }
        }
        for stream in std::mem::take(&mut self.backlog) {
            self.daemon = Some(Framed::new(stream, framing(MAX_MESSAGE_BYTES)));
            self.send(&KeeperMessage::Greeting(self.desired.clone().into(), self.process.clone()));
            self.listen();
        }
    }

    fn send(&mut self, message: &KeeperMessage) {
        let bytes = codec::encode(message);
        self.daemon.take_if(|it| it.send(&bytes[..]).now_or_never().unwrap().is_err());
    }

    fn announce(&mut self, process: Process) {
        self.process = process.clone();
        self.send(&KeeperMessage::Process(process));
    }

    /// When its lease ends, if that is near.
    fn expiry(&self) -> Option<u64> {
        self.desired.lease.map(|it| it.0).filter(|it| *it <= clock::now() + LEASE_NOTICE)
    }

    fn start_if_due(&mut self, random: &mut Rng, is_unlucky: bool) {
        let run = self.desired.run;
        if run <= self.process.run() || self.is_running() {
            return;
        }
        if self.expiry().is_some() {
            return self.announce(Process::Exited {
                run,
                exit: Exit::Unknown,
                fenced: true,
                output: String::new(),
            });
        }
        let Runner { assignment, .. } = codec::decode(&self.desired.memo).unwrap();
        let crashes =
            assignment.template.command[1] == "crash" || is_unlucky && random.u8(..20) == 0;
        tracing::debug!("task {} of {} starts", assignment.task, assignment.name);
        self.exit_at = crashes.then(|| clock::now() + random.u64(..3000));
        (self.assignment, self.is_stopping) = (Some(assignment), false);
        self.announce(Process::Running { run, pid: PID });
    }

    /// Gives the task if it has just been told to stop.
    fn follow_run(&mut self, random: &mut Rng) -> Option<Assignment> {
        let Process::Running { run, .. } = self.process else { return None };
        let is_told = !self.is_stopping && (self.desired.stop >= run || self.desired.release);
        if is_told {
            let ending = clock::now() + random.u64(..1000);
            (self.exit_at, self.is_stopping) =
                (Some(self.exit_at.map_or(ending, |it| it.min(ending))), true);
        }
        // It holds out to the last moment, which is the hardest case for fencing.
        let fenced = self.expiry().is_some_and(|it| it <= clock::now());
        if fenced || self.exit_at.is_some_and(|it| it <= clock::now()) {
            tracing::debug!("task {} ends", self.assignment.as_ref().unwrap().task);
            self.announce(Process::Exited {
                run,
                exit: Exit::Code(1),
                fenced,
                output: String::new(),
            });
        }
        is_told.then(|| self.assignment.clone())?
    }
}

impl Executor for Keepers {
    fn tasks(&self) -> BTreeMap<TaskId, Option<KeeperProcess>> {
        let state = self.lock();
        state
            .data
            .task_ids()
            .into_iter()
            .chain(state.live.keys().copied())
            .map(|it| (it, None))
            .collect()
    }

    fn spawn_keeper(&self, task: TaskId) -> BoxFuture<'_, anyhow::Result<Connection>> {
        let mut state = self.lock();
        assert!(state.running().all(|it| it.task != task), "task {task} is started while it runs");
        let keeper = Keeper {
            assignment: None,
            is_frozen: false,
            desired: DesiredState::default(),
            process: Process::NeverStarted,
            exit_at: None,
            is_stopping: false,
            daemon: None,
            backlog: Vec::new(),
        };
        state.live.insert(task, keeper);
        state.killed.remove(&task);
        ready(state.connect(task).map_err(Into::into)).boxed()
    }

    fn reach_keeper(
        &self,
        task: TaskId,
        _: Option<KeeperProcess>,
    ) -> BoxFuture<'_, io::Result<Connection>> {
        ready(self.lock().connect(task)).boxed()
    }

    fn kill_leftovers(&self, task: TaskId) -> BoxFuture<'_, ()> {
        self.lock().orphans.remove(&task);
        ready(()).boxed()
    }

    fn start_session<'a>(
        &'a self,
        workload: &'a Workload,
        invocation: Invocation,
    ) -> BoxFuture<'a, anyhow::Result<Session>> {
        let (Workload::Process(program), mut state) = (workload, self.lock()) else {
            panic!("there is no engine")
        };
        let fails = match &*invocation.command[0] {
            "probe" => program.argv[1] == "sick",
            _ => state.is_unlucky && state.random.u8(..3) == 0,
        };
        let (session, ends) = Session::new();
        for output in
            [Output::Stdout(b"A=1".to_vec().into()), Output::Exit(Exit::Code(fails.into()))]
        {
            ends.output.try_send(output).unwrap();
        }
        ready(Ok(session)).boxed()
    }

    fn start_one_off<'a>(
        &'a self,
        workload: &'a Workload,
        invocation: Invocation,
        _: Stop,
    ) -> BoxFuture<'a, anyhow::Result<Session>> {
        self.start_session(workload, invocation)
    }

    fn reserve_port(&self, _: u16) -> Option<PortLock> {
        Some(Box::new(()))
    }

    fn check_port(&self, _: SocketAddr, _: Protocol) -> BoxFuture<'_, io::Result<()>> {
        ready(Ok(())).boxed()
    }
}
