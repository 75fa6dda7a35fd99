//! Services to deploy, and the simulated processes that their tasks run.

use std::time::Duration;

use mesh_core::{
    agent::{Action, Agent, Assignment, Findings, Observation, Process},
    ids::{ServiceName, SlotNo, TaskId},
    model::{Condition, Exit, Healthcheck, RestartCondition, Scale, ServiceSpec},
    policy::{Hook, Module, PolicyChoice},
    time::Timestamp,
};

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);

/// A service whose tasks run the program `version`. Its rollouts have no `monitor` period.
pub fn spec(name: &str, version: &str) -> ServiceSpec {
    let mut spec = ServiceSpec { name: ServiceName::new("app", name), ..ServiceSpec::default() };
    spec.template.command = vec![version.into()];
    spec.template.healthcheck = Some(Healthcheck {
        start_period: 60 * MINUTE,
        start_interval: SECOND / 10,
        ..Healthcheck::new(vec!["probe".into()])
    });
    spec.settings.update.monitor = Duration::ZERO;
    spec.settings.rollback.monitor = Duration::ZERO;
    spec
}

pub fn web(version: &str, replicas: u32) -> ServiceSpec {
    ServiceSpec { scale: Some(Scale::Replicas(replicas)), ..spec("web", version) }
}

pub fn job(name: &str, version: &str) -> ServiceSpec {
    let mut spec = spec(name, version).never_restarted();
    spec.settings.must_complete = true;
    spec
}

pub trait Spec: Sized {
    fn with(self, change: impl FnOnce(&mut ServiceSpec)) -> ServiceSpec;

    fn never_restarted(self) -> ServiceSpec {
        self.with(|it| it.template.restart.condition = RestartCondition::Never)
    }

    fn after(self, provider: &str, condition: Condition) -> ServiceSpec {
        self.with(|it| it.needs.push((ServiceName::new("app", provider), condition)))
    }

    fn on(self, node: &str) -> ServiceSpec {
        let constraint = format!("node.hostname == {node}").parse().unwrap();
        self.with(|it| it.template.placement.constraints.push(constraint))
    }

    /// `Mesh::policy` gives the answers, whatever the policy's name.
    fn choosing(self, hook: Hook, name: &str) -> ServiceSpec {
        let choice = PolicyChoice { module: Module::Named(name.into()), settings: "{}".into() };
        self.with(|it| _ = it.settings.policies.insert(hook, choice))
    }
}

impl Spec for ServiceSpec {
    fn with(mut self, change: impl FnOnce(&mut ServiceSpec)) -> ServiceSpec {
        change(&mut self);
        self
    }
}

/// What a task's process does. It exits a second after it is told to stop.
#[derive(Clone, Copy, PartialEq)]
pub enum Program {
    Serves,
    /// It does not become healthy.
    Hangs,
    Crashes,
    /// It crashes in these slots, and serves in the others.
    CrashesIn(&'static [SlotNo]),
    /// It crashes in its task's first run only.
    CrashesOnce,
    /// It is healthy for five seconds, and then crashes.
    CrashesLate,
    /// It is healthy for this many seconds, and then ends in this way.
    Lasts(u32, Exit),
    Completes,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Event {
    Started,
    Healthy,
    Crashed,
    Completed,
    Signalled,
    Exited,
}

/// One run of a task.
#[derive(Clone, Debug, PartialEq)]
pub struct Run {
    pub service: String,
    pub slot: SlotNo,
    pub version: String,
    pub node: String,
    pub task: TaskId,
    /// The contents of its files.
    pub secret: String,
    number: u32,
    started_at: Timestamp,
}

pub type Journal = Vec<(Event, Run)>;

pub struct Host {
    pub name: String,
    pub agent: Agent,
    pub is_reachable: bool,
    /// Each live process, and when it was told to stop.
    pub processes: Vec<(Run, Option<Timestamp>)>,
}

impl Host {
    /// Advances the processes to `now`, and carries out the agent's actions.
    pub fn step(&mut self, program: impl Fn(&str) -> Program, now: Timestamp, log: &mut Journal) {
        self.processes.retain(|(run, signalled_at)| {
            let Some((event, exit)) = ending(run, program(&run.version), *signalled_at, now) else {
                return true;
            };
            let output = format!("the output of {}", run.version);
            let exited = Process::Exited { run: run.number, exit, fenced: false, output };
            self.agent.observe(run.task, Observation::Process(exited), now);
            log.push((event, run.clone()));
            false
        });
        while let actions @ [_, ..] = &self.agent.step(now)[..] {
            for &(task, action) in actions {
                if let Some(seen) = self.carry_out(task, action, &program, now, log) {
                    self.agent.observe(task, seen, now);
                }
            }
        }
    }

    fn carry_out(
        &mut self,
        task: TaskId,
        action: Action,
        program: impl Fn(&str) -> Program,
        now: Timestamp,
        log: &mut Journal,
    ) -> Option<Observation> {
        let Assignment { name, slot, template, .. } = &self.agent.runner(task)?.assignment;
        let process = self.processes.iter_mut().find(|(run, _)| run.task == task);
        match (action, process) {
            (Action::Check, _) => {
                let healthcheck = template.healthcheck.clone();
                Some(Observation::Checked(Ok(Findings { healthcheck, endpoint: None })))
            }
            (Action::Start { run: number, .. }, _) => {
                let files = template.files.iter().map(|it| String::from_utf8_lossy(&it.content));
                let run = Run {
                    service: name.name.clone(),
                    slot: *slot,
                    version: template.command[0].clone(),
                    node: self.name.clone(),
                    task,
                    secret: files.collect(),
                    number,
                    started_at: now,
                };
                log.push((Event::Started, run.clone()));
                self.processes.push((run, None));
                Some(Observation::Process(Process::Running { run: number, pid: 1 }))
            }
            (Action::Probe { run: number }, Some((run, _))) => {
                let passed = matches!(
                    program(&run.version).of(run),
                    Program::Serves | Program::CrashesLate | Program::Lasts(..)
                );
                log.extend(passed.then(|| (Event::Healthy, run.clone())));
                Some(Observation::Probed { run: number, passed, output: String::new() })
            }
            (Action::Stop, Some((run, signalled_at))) => {
                *signalled_at = Some(now);
                log.push((Event::Signalled, run.clone()));
                None
            }
            _ => None,
        }
    }
}

impl Program {
    fn of(self, run: &Run) -> Self {
        match self {
            Self::CrashesIn(slots) if slots.contains(&run.slot) => Self::Crashes,
            Self::CrashesOnce if run.number == 1 => Self::Crashes,
            Self::CrashesIn(_) | Self::CrashesOnce => Self::Serves,
            _ => self,
        }
    }
}

/// How the process ends and with which status, if it has by `now`.
fn ending(
    run: &Run,
    program: Program,
    signalled_at: Option<Timestamp>,
    now: Timestamp,
) -> Option<(Event, Exit)> {
    let (at, event, status) = match (signalled_at, program.of(run)) {
        (Some(at), _) => (at + SECOND, Event::Exited, 0),
        (None, Program::Crashes) => (run.started_at, Event::Crashed, 7),
        (None, Program::CrashesLate) => (run.started_at + 5 * SECOND, Event::Crashed, 7),
        (None, Program::Lasts(seconds, exit)) => {
            return (run.started_at + seconds * SECOND <= now).then_some((Event::Crashed, exit));
        }
        (None, Program::Completes) => (run.started_at + SECOND, Event::Completed, 0),
        _ => return None,
    };
    (at <= now).then_some((event, Exit::Code(status)))
}
