//! A keeper's event loop. It never touches the disk, so no disk can delay a deadline.

use std::{
    io,
    os::{
        fd::AsFd,
        unix::net::{UnixListener, UnixStream},
    },
    path::Path,
    time::Duration,
};

use mesh_core::{agent::Process, model::Exit, time::Timestamp};
use mesh_os::clock;
use mesh_wire::keeper::{DesiredState, KeeperMessage, Workload};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
};

use crate::{
    container::{Container, Event},
    log_writer::Output,
    process_tree::ProcessTree,
    socket::DaemonConnection,
};

/// How long before its lease ends a singleton is asked to stop.
const LEASE_NOTICE: Duration = Duration::from_secs(1);
/// How long a frozen daemon may hold up the loop, before it is dropped as if it had died.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);
/// The poll's timeout stands still while the host is suspended, and the lease does not.
const LONGEST_SLEEP_ON_LEASE: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_millis(20);
/// A keeper whose daemon died before sending it anything has no reason to stay.
const FIRST_MESSAGE_WITHIN: Duration = Duration::from_secs(60);
const INIT: u32 = 1;
/// How long a shutdown is held up for a task that has been killed.
const END_TIMEOUT: Duration = Duration::from_secs(1);

struct Keeper {
    desired: DesiredState,
    process: Process,
    run: Option<Run>,
    daemon: Option<DaemonConnection>,
    output: Output,
    /// Init has asked everything to end, and holds up the shutdown until it has.
    is_host_stopping: bool,
}

/// A run, from its start until the last of its processes is gone.
struct Run {
    number: u32,
    body: Body,
    fenced: bool,
    /// Set once it has been asked to stop, or its main process has ended.
    kill_at: Option<Timestamp>,
}

enum Body {
    ProcessTree(ProcessTree),
    Container(Container),
}

pub fn keep(directory: &Path, listener: UnixListener) -> io::Result<()> {
    let heeded = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM]);
    heeded.thread_block()?;
    let signals = SignalFd::with_flags(&heeded, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    listener.set_nonblocking(true)?;
    let output = Output::new(directory)?;
    let mut keeper = Keeper {
        desired: DesiredState::default(),
        process: Process::NeverStarted,
        run: None,
        daemon: None,
        output,
        is_host_stopping: false,
    };
    let give_up_at = clock::monotonic() + FIRST_MESSAGE_WITHIN;
    loop {
        let unused = keeper.desired.run == 0;
        let is_done = match &keeper.run {
            None => keeper.desired.release || unused && clock::monotonic() >= give_up_at,
            // An engine that has been shut down will never say that a container has ended.
            Some(run) => {
                let is_overdue = |at: Timestamp| at + END_TIMEOUT <= clock::monotonic();
                keeper.is_host_stopping && run.kill_at.is_some_and(is_overdue)
            }
        };
        if is_done {
            return Ok(());
        }
        let deadline = keeper.next_deadline().or(unused.then_some(give_up_at));
        let [stdout, stderr] = keeper.output.pipes();
        let sources = [listener.as_fd(), signals.as_fd(), stdout, stderr].into_iter();
        let sources = sources.chain(keeper.daemon.as_ref().map(|daemon| daemon.stream.as_fd()));
        let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout = deadline.map(|at| {
            PollTimeout::try_from(at.since(clock::monotonic())).unwrap_or(PollTimeout::MAX)
        });
        let _ = poll(&mut sources, timeout.unwrap_or(PollTimeout::NONE));
        let ready: Vec<bool> = sources.iter().map(|source| source.any().unwrap_or(false)).collect();

        if ready.get(4) == Some(&true) {
            keeper.receive();
        }
        if let Some((stream, _)) = ready[0].then(|| listener.accept().ok()).flatten() {
            keeper.greet(stream);
        }
        if ready[2] || ready[3] {
            keeper.output.pump();
        }
        while let Ok(Some(signal)) = signals.read_signal() {
            keeper.is_host_stopping |=
                signal.ssi_signo == Signal::SIGTERM as u32 && signal.ssi_pid == INIT;
        }
        keeper.desired.release |= keeper.is_host_stopping;
        keeper.start_if_due();
        keeper.reap();
        keeper.enforce();
    }
}

impl Keeper {
    fn greet(&mut self, stream: UnixStream) {
        let _ = stream.set_write_timeout(Some(SEND_TIMEOUT));
        self.daemon = Some(DaemonConnection::new(stream));
        self.send(&KeeperMessage::Greeting(Box::new(self.desired.clone()), self.process.clone()));
    }

    fn send(&mut self, message: &KeeperMessage) {
        self.daemon.take_if(|daemon| daemon.send(message).is_err());
    }

    fn receive(&mut self) {
        self.daemon.take_if(|daemon| daemon.receive(&mut self.desired).is_err());
    }

    fn announce(&mut self, process: Process) {
        self.process = process.clone();
        self.send(&KeeperMessage::Process(process));
    }

    fn start_if_due(&mut self) {
        let last = match self.process {
            Process::NeverStarted => 0,
            Process::Running { run, .. }
            | Process::NotStarted { run, .. }
            | Process::Exited { run, .. } => run,
        };
        let run = self.desired.run;
        let is_due = run > last && self.run.is_none() && !self.is_host_stopping;
        let Some(launch) = self.desired.launch.as_ref().filter(|_| is_due) else {
            return;
        };
        // The message may have been long on its way.
        if self.desired.lease.is_some_and(|lease| lease <= clock::monotonic() + LEASE_NOTICE) {
            return self.announce(Process::Exited {
                run,
                exit: Exit::Unknown,
                fenced: true,
                output: String::new(),
            });
        }
        let pipes = self.output.writers().map_err(|error| error.to_string());
        let started = pipes.and_then(|pipes| match &launch.workload {
            Workload::Process(program) => ProcessTree::start(program, pipes).map(Body::ProcessTree),
            Workload::Container { engine, id } => Container::start(engine, id, pipes)
                .map(Body::Container)
                .map_err(|error| error.to_string()),
        });
        match started {
            Ok(body) => {
                if let Body::ProcessTree(ProcessTree { main, .. }) = &body {
                    self.announce(Process::Running { run, pid: main.as_raw() as u32 });
                }
                self.run = Some(Run { number: run, body, fenced: false, kill_at: None });
            }
            Err(error) => self.announce(Process::NotStarted { run, error }),
        }
    }

    fn reap(&mut self) {
        while let Some(Run { number, body, fenced, .. }) = &mut self.run {
            let event = match body {
                Body::ProcessTree(tree) => tree.reap().map(Event::Ended),
                Body::Container(container) => container.next_event(),
            };
            let (run, fenced) = (*number, *fenced);
            let process = match event {
                None => return,
                Some(Event::Started { pid }) => Process::Running { run, pid },
                Some(Event::NotStarted(error)) => Process::NotStarted { run, error },
                Some(Event::Ended(exit)) => {
                    Process::Exited { run, exit, fenced, output: self.output.finish_run() }
                }
            };
            self.run.take_if(|_| !matches!(process, Process::Running { .. }));
            self.announce(process);
        }
    }

    fn enforce(&mut self) {
        let (Some(run), Some(launch)) = (&mut self.run, &self.desired.launch) else { return };
        let now = clock::monotonic();
        let ends_by = |run: &mut Run, time: Timestamp| {
            run.kill_at = Some(run.kill_at.map_or(time, |at| at.min(time)))
        };
        let main_has_ended =
            matches!(run.body, Body::ProcessTree(ProcessTree { exit: Some(_), .. }));
        if run.kill_at.is_none() && (self.desired.stop >= run.number || self.desired.release) {
            ends_by(run, now + launch.grace);
        }
        if let Some(lease) = self.desired.lease.filter(|lease| *lease <= now + LEASE_NOTICE) {
            run.fenced |= !main_has_ended;
            ends_by(run, lease);
        }
        if run.kill_at.is_none() && main_has_ended {
            ends_by(run, now);
        }
        match (&mut run.body, run.kill_at.map(|at| at <= now)) {
            (_, None) => {}
            (Body::ProcessTree(tree), Some(true)) => tree.kill(),
            (Body::ProcessTree(tree), Some(false)) => tree.ask_to_stop(&launch.stop_signal),
            (Body::Container(container), Some(true)) => container.kill(),
            (Body::Container(container), Some(false)) => container.ask_to_stop(&launch.stop_signal),
        }
    }

    fn next_deadline(&self) -> Option<Timestamp> {
        let (run, now) = (self.run.as_ref()?, clock::monotonic());
        let kill = run.kill_at.map(|at| if at <= now { now + SWEEP_INTERVAL } else { at });
        let notice = self.desired.lease.map(|lease| lease.since(now).saturating_sub(LEASE_NOTICE));
        let notice = notice
            .filter(|wait| !wait.is_zero() || kill.is_none())
            .map(|wait| now + wait.min(LONGEST_SLEEP_ON_LEASE));
        kill.into_iter().chain(notice).min()
    }
}
