//! A keeper's event loop. It never touches the disk, so no disk can delay a deadline.

use std::{
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::net::{UnixListener, UnixStream},
    },
    path::Path,
    time::Duration,
};

use mesh_core::{agent::Process, model::Exit, time::Timestamp};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::{SfdFlags, SignalFd},
    },
};

use super::{
    container::{Contained, Event},
    family::Family,
    launch::Workload,
    log_writer::Output,
    protocol::{self, News, Orders},
};
use crate::clock;

/// How long before its lease ends a singleton is asked to stop.
const LEASE_NOTICE: Duration = Duration::from_secs(1);
/// How long a frozen daemon may hold up the loop, before it is dropped as if it had died.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);
/// The poll's timeout stands still while the host is suspended, and the lease does not.
const LONGEST_NAP_ON_LEASE: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_millis(20);
/// A keeper whose daemon died before giving it any orders has no reason to stay.
const FIRST_ORDERS_WITHIN: Duration = Duration::from_secs(60);
const INIT: u32 = 1;
/// How long a shutdown is held up for a task that has been killed.
const END_PATIENCE: Duration = Duration::from_secs(1);

struct Keeper {
    orders: Orders,
    process: Process,
    run: Option<Run>,
    daemon: Option<(UnixStream, Vec<u8>)>,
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
    Family(Family),
    Container(Contained),
}

pub fn keep(directory: &Path, listener: UnixListener) -> io::Result<()> {
    let heeded = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM]);
    heeded.thread_block()?;
    let signals = SignalFd::with_flags(&heeded, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    listener.set_nonblocking(true)?;
    let output = Output::new(directory)?;
    let mut keeper = Keeper {
        orders: Orders::default(),
        process: Process::NeverStarted,
        run: None,
        daemon: None,
        output,
        is_host_stopping: false,
    };
    let give_up_at = clock::monotonic() + FIRST_ORDERS_WITHIN;
    loop {
        let unused = keeper.orders.run == 0;
        let is_done = match &keeper.run {
            None => keeper.orders.release || unused && clock::monotonic() >= give_up_at,
            // An engine that has been shut down will never say that a container has ended.
            Some(run) => {
                let is_overdue = |at: Timestamp| at + END_PATIENCE <= clock::monotonic();
                keeper.is_host_stopping && run.kill_at.is_some_and(is_overdue)
            }
        };
        if is_done {
            return Ok(());
        }
        let deadline = keeper.next_deadline().or(unused.then_some(give_up_at));
        let [stdout, stderr] = keeper.output.pipes();
        let sources = [listener.as_fd(), signals.as_fd(), stdout, stderr].into_iter();
        let sources = sources.chain(keeper.daemon.as_ref().map(|(stream, _)| stream.as_fd()));
        let mut sources: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timeout = deadline.map(|at| {
            PollTimeout::try_from(at.since(clock::monotonic())).unwrap_or(PollTimeout::MAX)
        });
        let _ = poll(&mut sources, timeout.unwrap_or(PollTimeout::NONE));
        let ready: Vec<bool> = sources.iter().map(|source| source.any().unwrap_or(false)).collect();

        if ready.get(4) == Some(&true) {
            keeper.hear();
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
        keeper.orders.release |= keeper.is_host_stopping;
        keeper.start_if_ordered();
        keeper.reap();
        keeper.enforce();
    }
}

impl Keeper {
    fn greet(&mut self, stream: UnixStream) {
        let _ = stream.set_write_timeout(Some(SEND_TIMEOUT));
        self.daemon = Some((stream, Vec::new()));
        self.tell(&News::Greeting(Box::new(self.orders.clone()), self.process.clone()));
    }

    fn tell(&mut self, news: &News) {
        self.daemon.take_if(|(stream, _)| stream.write_all(&protocol::frame(news)).is_err());
    }

    fn hear(&mut self) {
        let Some((stream, buffer)) = &mut self.daemon else { return };
        let mut chunk = [0; 8192];
        let Ok(count @ 1..) = stream.read(&mut chunk) else { return self.daemon = None };
        buffer.extend_from_slice(&chunk[..count]);
        loop {
            match protocol::unframe(buffer) {
                Ok(Some(orders)) => self.orders = orders,
                Ok(None) => return,
                Err(_) => return self.daemon = None,
            }
        }
    }

    fn announce(&mut self, process: Process) {
        self.process = process.clone();
        self.tell(&News::Process(process));
    }

    fn start_if_ordered(&mut self) {
        let last = match self.process {
            Process::NeverStarted => 0,
            Process::Running { run, .. }
            | Process::NotStarted { run, .. }
            | Process::Exited { run, .. } => run,
        };
        let run = self.orders.run;
        let is_due = run > last && self.run.is_none() && !self.is_host_stopping;
        let Some(launch) = self.orders.launch.as_ref().filter(|_| is_due) else {
            return;
        };
        // The order may have been long on its way.
        if self.orders.lease.is_some_and(|lease| lease <= clock::monotonic() + LEASE_NOTICE) {
            return self.announce(Process::Exited {
                run,
                exit: Exit::Unknown,
                fenced: true,
                output: String::new(),
            });
        }
        let pipes = self.output.writers().map_err(|error| error.to_string());
        let started = pipes.and_then(|pipes| match &launch.workload {
            Workload::Process(program) => Family::start(program, pipes).map(Body::Family),
            Workload::Container { engine, id } => Contained::start(engine, id, pipes)
                .map(Body::Container)
                .map_err(|error| error.to_string()),
        });
        match started {
            Ok(body) => {
                if let Body::Family(Family { main, .. }) = &body {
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
                Body::Family(family) => family.reap().map(Event::Ended),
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
        let (Some(run), Some(launch)) = (&mut self.run, &self.orders.launch) else { return };
        let now = clock::monotonic();
        let ends_by = |run: &mut Run, time: Timestamp| {
            run.kill_at = Some(run.kill_at.map_or(time, |at| at.min(time)))
        };
        let main_has_ended = matches!(run.body, Body::Family(Family { exit: Some(_), .. }));
        if run.kill_at.is_none() && (self.orders.stop >= run.number || self.orders.release) {
            ends_by(run, now + launch.grace);
        }
        if let Some(lease) = self.orders.lease.filter(|lease| *lease <= now + LEASE_NOTICE) {
            run.fenced |= !main_has_ended;
            ends_by(run, lease);
        }
        if run.kill_at.is_none() && main_has_ended {
            ends_by(run, now);
        }
        match (&mut run.body, run.kill_at.map(|at| at <= now)) {
            (_, None) => {}
            (Body::Family(family), Some(true)) => family.kill(),
            (Body::Family(family), Some(false)) => family.ask_to_stop(&launch.stop_signal),
            (Body::Container(container), Some(true)) => container.kill(),
            (Body::Container(container), Some(false)) => container.ask_to_stop(&launch.stop_signal),
        }
    }

    fn next_deadline(&self) -> Option<Timestamp> {
        let (run, now) = (self.run.as_ref()?, clock::monotonic());
        let kill = run.kill_at.map(|at| if at <= now { now + SWEEP_INTERVAL } else { at });
        let notice = self.orders.lease.map(|lease| lease.since(now).saturating_sub(LEASE_NOTICE));
        let notice = notice
            .filter(|wait| !wait.is_zero() || kill.is_none())
            .map(|wait| now + wait.min(LONGEST_NAP_ON_LEASE));
        kill.into_iter().chain(notice).min()
    }
}
