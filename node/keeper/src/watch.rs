//! A keeper's event loop. It touches the disk only on request, so no disk can delay a deadline.

use std::{
    io,
    os::{fd::AsFd, unix::net::UnixStream},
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
    leftovers,
    log_writer::Output,
    run::{LEASE_NOTICE, Run},
    socket::{DaemonConnection, LISTEN_AGAIN, Listener},
    spawn,
};

/// How long a frozen daemon may hold up the loop, before it is dropped as if it had died.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);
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

pub fn keep(directory: &Path, listener: &mut Listener) -> io::Result<()> {
    let handled = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, LISTEN_AGAIN]);
    handled.thread_block()?;
    let signals = SignalFd::with_flags(&handled, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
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
                keeper.is_host_stopping && run.kill_at().is_some_and(is_overdue)
            }
        };
        if is_done {
            return Ok(());
        }
        let deadline = keeper.run.as_ref().and_then(|run| run.next_deadline(keeper.desired.lease));
        let deadline = deadline.or(unused.then_some(give_up_at));
        let [stdout, stderr] = keeper.output.pipes();
        let sources = [listener.socket.as_fd(), signals.as_fd(), stdout, stderr].into_iter();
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
        if let Some((stream, _)) = ready[0].then(|| listener.socket.accept().ok()).flatten() {
            keeper.greet(stream);
        }
        if ready[2] || ready[3] {
            keeper.output.pump();
        }
        while let Ok(Some(signal)) = signals.read_signal() {
            keeper.is_host_stopping |=
                signal.ssi_signo == Signal::SIGTERM as u32 && signal.ssi_pid == INIT;
            if signal.ssi_signo == LISTEN_AGAIN as u32 {
                let _ = listener.restore(directory);
            }
        }
        keeper.desired.release |= keeper.is_host_stopping;
        keeper.start_if_due();
        keeper.follow_run();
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
        let run = self.desired.run;
        let is_due = run > self.process.run() && self.run.is_none() && !self.is_host_stopping;
        let Some(launch) = self.desired.launch.as_ref().filter(|_| is_due) else {
            return;
        };
        // The message may have been delayed.
        if self.desired.lease.is_some_and(|lease| lease <= clock::monotonic() + LEASE_NOTICE) {
            let (exit, output) = (Exit::Unknown, String::new());
            return self.announce(Process::Exited { run, exit, fenced: true, output });
        }
        match Run::start(run, launch, &self.output) {
            Ok(started) => self.run = Some(started),
            Err(error) => self.announce(Process::NotStarted { run, error: format!("{error:#}") }),
        }
    }

    fn follow_run(&mut self) {
        while let (Some(run), Some(launch)) = (&mut self.run, &self.desired.launch) {
            // Commands beside the task are the daemon's children, and need its lease too.
            let end_commands = || {
                if let (Workload::Process(it), Some(_)) = (&launch.workload, self.desired.lease) {
                    leftovers::kill_all(spawn::task_of(it));
                }
            };
            let Some(process) = run.poll(launch, &mut self.output) else {
                run.enforce(&self.desired, launch, &mut self.output);
                // The run may be slow to end, as when a process is stuck in the kernel.
                if self.desired.lease.is_some_and(|it| it <= clock::monotonic()) {
                    end_commands();
                }
                return;
            };
            if !matches!(process, Process::Running { .. } | Process::InPostStart { .. }) {
                self.run = None;
                end_commands();
            }
            if process != self.process {
                self.announce(process);
            }
        }
    }
}
