//! One run of a task, from its start until the last of its processes is gone.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use mesh_core::{agent::Process, model::Exit, time::Timestamp};
use mesh_os::clock;
use mesh_wire::keeper::{DesiredState, HookCommand, Launch, Workload};

use crate::{container::Container, event::Event, log_writer::Output, process_tree::ProcessTree};

/// How long before its lease ends a singleton is asked to stop.
pub const LEASE_NOTICE: Duration = Duration::from_secs(1);
/// A poll's timeout does not advance while the host is suspended, but the lease does.
pub const LONGEST_SLEEP_ON_LEASE: Duration = Duration::from_millis(250);
const SWEEP_INTERVAL: Duration = Duration::from_millis(20);

pub struct Run {
    number: u32,
    body: Body,
    stage: Stage,
    pid: Option<u32>,
    /// `None` until the `post_start` hooks have all succeeded, or one has failed.
    post_start: Option<Result<()>>,
    fenced: bool,
}

enum Body {
    ProcessTree(ProcessTree),
    Container(Container),
}

/// A run only ever advances down this list. `hook` is the index of the running hook.
#[derive(Clone, Copy)]
enum Stage {
    Launching,
    PostStart { hook: usize },
    Running,
    PreStop { hook: usize, until: Timestamp },
    Stopping { kill_at: Timestamp },
}

impl Run {
    pub fn start(number: u32, launch: &Launch, output: &Output) -> Result<Self> {
        let pipes = output.writers()?;
        let body = match &launch.workload {
            Workload::Process(program) => Body::ProcessTree(ProcessTree::start(program, pipes)?),
            Workload::Container { engine, id } => {
                Body::Container(Container::start(engine, id, pipes)?)
            }
        };
        let post_start = launch.post_start.is_empty().then_some(Ok(()));
        Ok(Self { number, body, stage: Stage::Launching, pid: None, post_start, fenced: false })
    }

    /// Handles the next event, if there is one, and returns the run's new state.
    pub fn poll(&mut self, launch: &Launch, output: &mut Output) -> Option<Process> {
        let run = self.number;
        let event = match &mut self.body {
            Body::ProcessTree(tree) => tree.next_event(),
            Body::Container(container) => container.next_event(),
        };
        match event? {
            Event::Started { pid } => {
                self.pid = Some(pid);
                if let Stage::Launching = self.stage {
                    self.enter(Stage::PostStart { hook: 0 }, launch, output);
                }
            }
            Event::HookEnded(result) => self.after_hook(result, launch, output),
            Event::NotStarted(error) => return Some(Process::NotStarted { run, error }),
            Event::Ended(exit) => return Some(self.ending(exit, output.finish_run())),
        }
        self.pid.map(|pid| match self.post_start {
            Some(Ok(())) => Process::Running { run, pid },
            _ => Process::InPostStart { run, pid },
        })
    }

    fn ending(&mut self, exit: Exit, output: String) -> Process {
        match self.post_start.take() {
            Some(Err(error)) => {
                Process::PostStartFailed { run: self.number, error: error.to_string(), output }
            }
            _ => Process::Exited { run: self.number, exit, fenced: self.fenced, output },
        }
    }

    /// Ends any running hook, and starts the hook of `stage`, or skips the stage if it has none.
    fn enter(&mut self, stage: Stage, launch: &Launch, output: &mut Output) {
        self.stage = stage;
        self.body.end_hook();
        let hook = match stage {
            Stage::PostStart { hook } => launch.post_start.get(hook),
            Stage::PreStop { hook, .. } => launch.pre_stop.get(hook),
            _ => return,
        };
        match (hook, stage) {
            (Some(hook), _) => {
                if let Err(why) = self.body.start_hook(hook, output) {
                    self.after_hook(Err(why.context("failed")), launch, output);
                }
            }
            (None, Stage::PostStart { .. }) => {
                (self.stage, self.post_start) = (Stage::Running, Some(Ok(())));
            }
            (None, _) => {
                self.stage = Stage::Stopping { kill_at: clock::monotonic() + launch.grace }
            }
        }
    }

    fn after_hook(&mut self, result: Result<()>, launch: &Launch, output: &mut Output) {
        let next = match (self.stage, result) {
            (Stage::PostStart { hook }, Ok(())) => Stage::PostStart { hook: hook + 1 },
            (Stage::PostStart { hook }, Err(why)) => {
                let error = anyhow!("post_start hook {} {why:#}", hook + 1);
                output.note(&error.to_string());
                self.post_start = Some(Err(error));
                Stage::PreStop { hook: 0, until: clock::monotonic() + launch.grace }
            }
            (Stage::PreStop { hook, until }, result) => {
                if let Err(why) = result {
                    output.note(&format!("pre_stop hook {} {why:#}", hook + 1));
                }
                Stage::PreStop { hook: hook + 1, until }
            }
            _ => return,
        };
        self.enter(next, launch, output);
    }

    /// Advances towards a stop if one is requested or due, and sends the signals.
    pub fn enforce(&mut self, desired: &DesiredState, launch: &Launch, output: &mut Output) {
        let now = clock::monotonic();
        let (is_to_stop, lease) = (desired.stop >= self.number || desired.release, desired.lease);
        let main_has_ended = matches!(&self.body, Body::ProcessTree(tree) if tree.exit.is_some());
        let expiry = lease.filter(|lease| *lease <= now + LEASE_NOTICE);
        self.fenced |= expiry.is_some() && !main_has_ended;
        let grace_ends = now + launch.grace;
        let next = match (self.stage, expiry) {
            (Stage::Stopping { kill_at }, _) => {
                expiry.map(|lease| Stage::Stopping { kill_at: kill_at.min(lease) })
            }
            (stage, Some(lease)) => {
                if !launch.pre_stop.is_empty() && !matches!(stage, Stage::Launching) {
                    output.note(
                        "skipping the pre_stop hooks, because the task's lease is about to expire",
                    );
                }
                Some(Stage::Stopping { kill_at: lease })
            }
            _ if main_has_ended => {
                Some(Stage::Stopping { kill_at: if is_to_stop { grace_ends } else { now } })
            }
            (Stage::PreStop { hook, until }, _) if until <= now => {
                output.note(&format!("pre_stop hook {} timed out", hook + 1));
                Some(Stage::Stopping { kill_at: grace_ends })
            }
            (Stage::Launching, _) if is_to_stop => Some(Stage::Stopping { kill_at: grace_ends }),
            (Stage::PostStart { .. } | Stage::Running, _) if is_to_stop => {
                // No daemon will renew the lease of a task whose keeper it has dismissed.
                let left = lease.filter(|_| desired.release).map(|lease| lease.since(now) / 2);
                let until = now + left.unwrap_or(launch.grace).min(launch.grace);
                Some(Stage::PreStop { hook: 0, until })
            }
            _ => None,
        };
        next.into_iter().for_each(|stage| self.enter(stage, launch, output));
        let is_overdue = self.kill_at().map(|at| at <= clock::monotonic());
        match (&mut self.body, is_overdue) {
            (_, None) => {}
            (Body::ProcessTree(tree), Some(true)) => tree.kill(),
            (Body::ProcessTree(tree), Some(false)) => tree.ask_to_stop(&launch.stop_signal),
            (Body::Container(container), Some(true)) => container.kill(),
            (Body::Container(container), Some(false)) => container.ask_to_stop(&launch.stop_signal),
        }
    }

    /// Set once the task has been sent its stop signal, or its main process has ended.
    pub fn kill_at(&self) -> Option<Timestamp> {
        match self.stage {
            Stage::Stopping { kill_at } => Some(kill_at),
            _ => None,
        }
    }

    pub fn next_deadline(&self, lease: Option<Timestamp>) -> Option<Timestamp> {
        let now = clock::monotonic();
        let own = match self.stage {
            Stage::Stopping { kill_at } if kill_at <= now => Some(now + SWEEP_INTERVAL),
            Stage::Stopping { kill_at: at } | Stage::PreStop { until: at, .. } => Some(at),
            _ => None,
        };
        let notice = lease.map(|lease| lease.since(now).saturating_sub(LEASE_NOTICE));
        let notice = notice
            .filter(|wait| !wait.is_zero() || self.kill_at().is_none())
            .map(|wait| now + wait.min(LONGEST_SLEEP_ON_LEASE));
        own.into_iter().chain(notice).min()
    }
}

impl Body {
    fn start_hook(&mut self, hook: &HookCommand, output: &Output) -> Result<()> {
        match (self, hook) {
            (Self::ProcessTree(tree), HookCommand::Process(program)) => {
                tree.start_hook(program, output.writers()?)
            }
            (Self::Container(container), HookCommand::Container(hook)) => {
                container.start_hook(hook.clone());
                Ok(())
            }
            _ => bail!("the hook is for another runtime"),
        }
    }

    fn end_hook(&mut self) {
        match self {
            Self::ProcessTree(tree) => tree.end_hook(),
            Self::Container(container) => container.end_hook(),
        }
    }
}
