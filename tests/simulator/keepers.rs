//! A host's keepers and their tasks. They speak the real protocol, and outlive the daemon.
//!
//! A task acts out its [`Behaviour`]. A container runs as a process does.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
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
    freezer::{FreezeError, Plan},
    session::{Session, stop::Stop},
    watchdog::Watchdog,
};
use mesh_os::data_dir::DataDir;
use mesh_wire::{
    MAX_MESSAGE_BYTES, framing,
    keeper::{DesiredState, KeeperMessage, Program, Workload},
    session::{Invocation, Output},
};
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    io::{DuplexStream, duplex},
    sync::mpsc,
};
use tokio_util::{
    codec::{Framed, LengthDelimitedCodec},
    sync::CancellationToken,
};

use super::{
    clock,
    services::{Behaviour, LOAD, SECRET_NAME},
};
use crate::agent::executor::{Executor, Frozen, PortLock};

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
    orphans: BTreeMap<TaskId, RunningTask>,
    /// Their keepers were killed, and left their sockets.
    killed: BTreeSet<TaskId>,
    /// Good tasks crash now and then, and `bind` fails.
    pub is_unlucky: bool,
    pub one_offs: Vec<OneOff>,
    /// For the model of the database to take.
    pub recipe_commands: Vec<RecipeCommand>,
    freeze: Option<Freeze>,
    /// Since the last tick.
    events: Vec<Event>,
}

struct Freeze {
    tasks: Vec<TaskId>,
    until: u64,
    /// It ends when the daemon lets go of this, as it does by dying.
    holder: Weak<()>,
}

pub enum Event {
    Started(RunningTask),
    ToldToStop(Assignment),
    /// With its command.
    OneOffStarted(Vec<String>),
}

#[derive(Clone)]
pub struct RunningTask {
    pub assignment: Assignment,
    pub run: u32,
    /// What it read from its secret's file as it started.
    pub secret: Option<Vec<u8>>,
    pub replication_port: Option<u16>,
}

pub struct RecipeCommand {
    /// The task and its run.
    pub id: (TaskId, u32),
    pub step: String,
    pub environment: BTreeMap<String, String>,
    pub output: mpsc::Sender<Output>,
}

pub struct OneOff {
    exit_at: Option<u64>,
    stop: CancellationToken,
    output: mpsc::Sender<Output>,
}

pub struct Keeper {
    /// Its latest run.
    pub task: Option<RunningTask>,
    pub is_frozen: bool,
    desired: DesiredState,
    process: Process,
    exit_at: Option<u64>,
    /// What it exits with.
    status: i32,
    is_stopping: bool,
    daemon: Option<Framed<DuplexStream, LengthDelimitedCodec>>,
    /// Connections that it has yet to accept.
    backlog: Vec<DuplexStream>,
}

impl Keepers {
    pub fn new(data: DataDir, random: Rng) -> Self {
        let (live, orphans, killed, is_unlucky, one_offs, freeze, events) = Default::default();
        let recipe_commands = Vec::new();
        let state = State {
            data,
            random,
            live,
            orphans,
            killed,
            is_unlucky,
            one_offs,
            recipe_commands,
            freeze,
            events,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}

impl State {
    pub fn tick(&mut self) -> Vec<Event> {
        self.live.retain(|_, keeper| {
            if !keeper.is_frozen {
                keeper.listen();
                self.events.extend(keeper.start_if_due(&mut self.random, self.is_unlucky));
                self.events.extend(keeper.follow_run(&mut self.random));
            }
            keeper.is_running() || !keeper.desired.release
        });
        self.one_offs.retain(|it| {
            let has_ended =
                it.stop.is_cancelled() || it.exit_at.is_some_and(|at| at <= clock::now());
            if has_ended {
                let _ = it.output.try_send(Output::Exit(Exit::Code(0)));
            }
            !has_ended
        });
        std::mem::take(&mut self.events)
    }

    pub fn running_tasks(&self) -> impl Iterator<Item = &RunningTask> {
        let kept = self.live.values().filter(|it| it.is_running());
        kept.filter_map(|it| it.task.as_ref()).chain(self.orphans.values())
    }

    pub fn running(&self) -> impl Iterator<Item = &Assignment> {
        self.running_tasks().map(|it| &it.assignment)
    }

    /// Whether a snapshot has frozen the task.
    pub fn is_paused(&self, task: TaskId) -> bool {
        let freeze = self.freeze.as_ref().filter(|it| it.holder.strong_count() > 0);
        freeze.is_some_and(|it| clock::now() < it.until && it.tasks.contains(&task))
    }

    pub fn is_in_first_run(&self, task: TaskId) -> bool {
        self.live.get(&task).is_some_and(|it| matches!(it.process, Process::Running { run: 1, .. }))
    }

    pub fn kill_keeper(&mut self, task: TaskId) {
        let running = self.live.remove(&task).filter(Keeper::is_running);
        self.orphans.extend(running.and_then(|it| Some((task, it.task?))));
        self.killed.insert(task);
    }

    pub fn crash_tasks(&mut self) {
        self.live.values_mut().for_each(|it| it.exit_at = Some(clock::now()));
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

    fn start_if_due(&mut self, random: &mut Rng, is_unlucky: bool) -> Option<Event> {
        let run = self.desired.run;
        if run <= self.process.run() || self.is_running() {
            return None;
        }
        if self.expiry().is_some() {
            let (exit, output) = (Exit::Unknown, String::new());
            self.announce(Process::Exited { run, exit, fenced: true, output });
            return None;
        }
        let Runner { assignment, .. } = codec::decode(&self.desired.memo).unwrap();
        let behaviour = Behaviour::of(&assignment.template);
        tracing::debug!("task {} of {} starts", assignment.task, assignment.name);
        (self.exit_at, self.status) = match behaviour {
            _ if behaviour == Behaviour::Crash || is_unlucky && random.u8(..20) == 0 => {
                (Some(clock::now() + random.u64(..3000)), 1)
            }
            // In a storm, a run may outlast the next tick and its timeout.
            Behaviour::Good if assignment.name.name == "job" => {
                (Some(clock::now() + random.u64(..if is_unlucky { 5000 } else { 500 })), 0)
            }
            _ => (None, 1),
        };
        let program = program(&self.desired.launch.as_ref().unwrap().workload);
        let secret = fs::read(program.directory.join(SECRET_NAME)).ok();
        let port = program.environment.get("MESH_REPLICATION_PORT").map(|it| it.parse().unwrap());
        let task = RunningTask { assignment, run, secret, replication_port: port };
        (self.task, self.is_stopping) = (Some(task.clone()), false);
        self.announce(Process::Running { run, pid: PID });
        Some(Event::Started(task))
    }

    fn follow_run(&mut self, random: &mut Rng) -> Option<Event> {
        let Process::Running { run, .. } = self.process else { return None };
        let is_told = !self.is_stopping && (self.desired.stop >= run || self.desired.release);
        if is_told {
            let ending = clock::now() + random.u64(..1000);
            (self.exit_at, self.is_stopping) =
                (Some(self.exit_at.map_or(ending, |it| it.min(ending))), true);
        }
        // The task runs until the last moment, which is the hardest case for fencing.
        let fenced = self.expiry().is_some_and(|it| it <= clock::now());
        if fenced || self.exit_at.is_some_and(|it| it <= clock::now()) {
            tracing::debug!("task {} ends", self.task.as_ref().unwrap().assignment.task);
            let (exit, output) = (Exit::Code(self.status), String::new());
            self.announce(Process::Exited { run, exit, fenced, output });
        }
        self.task.as_ref().filter(|_| is_told).map(|it| Event::ToldToStop(it.assignment.clone()))
    }
}

fn program(workload: &Workload) -> &Program {
    let Workload::Process(program) = workload else { panic!("there is no Docker engine") };
    program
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
            task: None,
            is_frozen: false,
            desired: DesiredState::default(),
            process: Process::NeverStarted,
            exit_at: None,
            status: 0,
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
        let (program, mut state) = (program(workload), self.lock());
        let slot: u32 = program.environment["MESH_SLOT"].parse().unwrap();
        let (session, ends) = Session::new();
        let (stdout, fails) = match &*invocation.command[0] {
            "recipe" => {
                let task = program.environment["MESH_TASK"].parse().unwrap();
                let id = (task, state.live.get(&task).map_or(0, |it| it.process.run()));
                let (step, environment) = (invocation.command[1].clone(), invocation.environment);
                state.recipe_commands.push(RecipeCommand {
                    id,
                    step,
                    environment,
                    output: ends.output,
                });
                return ready(Ok(session)).boxed();
            }
            "probe" => {
                (String::new(), Behaviour::of_command(&program.argv) == Behaviour::Unhealthy)
            }
            // The two signals.
            "load" => (LOAD.to_string(), slot.is_multiple_of(2)),
            "broken" => (state.random.choice(["", "NaN", "many"]).unwrap().into(), false),
            _bind_or_unbind => ("A=1".into(), state.is_unlucky && state.random.u8(..3) == 0),
        };
        for output in
            [Output::Stdout(stdout.into_bytes().into()), Output::Exit(Exit::Code(fails.into()))]
        {
            ends.output.try_send(output).unwrap();
        }
        ready(Ok(session)).boxed()
    }

    fn start_one_off<'a>(
        &'a self,
        workload: &'a Workload,
        _: Invocation,
        stop: Stop,
    ) -> BoxFuture<'a, anyhow::Result<Session>> {
        let (command, mut state) = (&program(workload).argv, self.lock());
        let exit_at = (command[1] != "endless").then(|| clock::now() + state.random.u64(..2000));
        let (session, ends) = Session::new();
        state.one_offs.push(OneOff { exit_at, stop: stop.wanted, output: ends.output });
        state.events.push(Event::OneOffStarted(command.clone()));
        ready(Ok(session)).boxed()
    }

    fn start_watchdog(&self) -> anyhow::Result<Watchdog> {
        Ok(Watchdog::over(tokio::io::sink()))
    }

    fn freeze(&self, plan: Plan) -> BoxFuture<'_, anyhow::Result<Frozen>> {
        let (held, began) = (Arc::new(()), clock::now());
        let (until, holder) = (began + plan.timeout.as_millis() as u64, Arc::downgrade(&held));
        self.lock().freeze = Some(Freeze { tasks: plan.processes, until, holder });
        let thaw = async move {
            drop(held);
            anyhow::ensure!(clock::now() < until, FreezeError::Late);
            Ok(Duration::from_millis(clock::now() - began))
        };
        ready(Ok(Frozen { time_left: plan.timeout, thaw: thaw.boxed() })).boxed()
    }

    fn emulates_containers(&self) -> bool {
        true
    }

    fn reserve_port(&self, _: u16) -> Option<PortLock> {
        Some(Box::new(()))
    }

    fn check_port(&self, _: SocketAddr, _: Protocol) -> BoxFuture<'_, io::Result<()>> {
        ready(Ok(())).boxed()
    }
}
