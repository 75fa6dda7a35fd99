//! The agent's actor: a shell around [`Agent`], with a [`Driver`] for each task.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Actor, AsyncContext, Context, Handler, Message, SpawnHandle};
use mesh_core::{
    agent::{Action, Agent, Lease, Runner},
    catalog::Catalog,
    ids::{ServiceId, TaskId},
    model::TaskState,
    report::Report,
};
use mesh_keeper::client::Connection;
use mesh_os::{clock, this_program};
use mesh_wire::keeper::DesiredState;
use tokio::sync::watch;

use super::{
    adoption::FoundTask,
    driver::{Driver, DriverInput, Observed},
    gauges::Subject,
    prepare::Host,
    reporter::Reporter,
    side_commands::SideCommands,
};

/// How soon after a change the directories of forgotten tasks are deleted.
const SWEEP_DELAY: Duration = Duration::from_millis(500);

pub struct AgentActor {
    agent: Agent,
    host: Arc<Host>,
    reporter: Reporter,
    drivers: BTreeMap<TaskId, watch::Sender<DriverInput>>,
    catalog: Option<Arc<Catalog>>,
    summary: watch::Sender<Summary>,
    timer: Option<SpawnHandle>,
    step_is_due: bool,
    /// A report grows with its service. After a long step the drivers get as long, to catch up.
    rest_until: Instant,
    sweep_is_due: bool,
}

/// What the agent's helpers need to know of it.
#[derive(Clone, Default, PartialEq)]
pub struct Summary {
    pub needs_lease: bool,
    pub is_empty: bool,
    /// Absent until it has a current catalog to tell them by.
    pub strays: Option<BTreeMap<TaskId, String>>,
}

impl AgentActor {
    pub fn new(
        agent: Agent,
        host: Arc<Host>,
        reporter: Reporter,
        summary: watch::Sender<Summary>,
    ) -> Self {
        Self {
            agent,
            host,
            reporter,
            drivers: BTreeMap::new(),
            catalog: None,
            summary,
            timer: None,
            step_is_due: false,
            rest_until: Instant::now(),
            sweep_is_due: false,
        }
    }

    pub fn adopt(&mut self, found_task: FoundTask, context: &mut Context<Self>) {
        let FoundTask { runner, process, desired, keeper } = found_task;
        let mut input = DriverInput::new(&runner, desired);
        input.side_commands = Arc::new(SideCommands::inherited());
        self.spawn_driver(input, Some(keeper), context);
        let task = runner.assignment.task;
        self.agent.adopt(runner, process, clock::monotonic());
        self.host.router.offers.set(task, self.agent.runner(task).and_then(Runner::offer).cloned());
        self.schedule_step(context);
    }

    fn spawn_driver(
        &mut self,
        input: DriverInput,
        keeper: Option<Connection>,
        context: &mut Context<Self>,
    ) {
        let (task, sender) = (input.assignment.task, watch::Sender::new(input.clone()));
        let (host, agent) = (self.host.clone(), context.address());
        let driver =
            Driver { task, host, agent: agent.clone().recipient(), input: sender.clone(), keeper };
        // A new task has no ports yet, and closes those that it is given as it is prepared.
        let endpoint = input.findings.endpoint.as_ref();
        let ports = self.host.router.task_ports.close(&input.assignment.template, endpoint);
        actix::spawn(async move {
            driver.run(input).await;
            drop(ports);
            agent.do_send(DriverEnded);
        });
        self.drivers.insert(task, sender);
    }

    /// Steps once the mailbox is empty, so that a burst of news makes one round of reports.
    fn schedule_step(&mut self, context: &mut Context<Self>) {
        if std::mem::replace(&mut self.step_is_due, true) {
            return;
        }
        match self.rest_until.checked_duration_since(Instant::now()) {
            Some(rest) if rest > Duration::from_millis(1) => drop(context.notify_later(Step, rest)),
            _ => context.notify(Step),
        }
    }

    fn carry_out(&mut self, task: TaskId, action: Action, context: &mut Context<Self>) {
        if let (Action::Check, None, Some(runner)) =
            (action, self.drivers.get(&task), self.agent.runner(task))
        {
            self.spawn_driver(DriverInput::new(runner, DesiredState::default()), None, context);
        }
        let Some(driver) = self.drivers.get(&task) else { return };
        driver.send_modify(|input| match (action, self.agent.runner(task)) {
            (Action::Check, Some(runner)) => {
                (input.assignment, input.checks) = (runner.assignment.clone(), input.checks + 1)
            }
            (Action::Remember, Some(runner)) => input.memo = Arc::new(runner.clone()),
            (Action::Open | Action::Close, Some(runner)) => {
                (input.assignment, input.pid) = (runner.assignment.clone(), runner.report().pid);
                input.gate = (input.gate.0 + 1, action == Action::Open);
            }
            (Action::Check | Action::Remember | Action::Open | Action::Close, None) => {}
            (Action::Start { run, lease }, _) => {
                (input.desired.run, input.desired.lease) = (run, lease)
            }
            (Action::Probe { .. }, _) => input.probes += 1,
            (Action::Renew(until), _) => input.desired.lease = Some(until),
            (Action::Stop, _) => input.desired.stop = input.desired.run,
            (Action::Release, _) => input.desired.release = true,
        });
        if action == Action::Release {
            let released = self.drivers.remove(&task);
            if released.is_some_and(|it| it.borrow().assignment.template.container().is_some()) {
                self.host.needs_cleanup.notify_one();
            }
        }
    }

    fn schedule_sweep(&mut self, context: &mut Context<Self>) {
        if !std::mem::replace(&mut self.sweep_is_due, true) {
            context.run_later(SWEEP_DELAY, |this, _| this.sweep());
        }
    }

    /// Deletes the logs of the tasks that the catalog no longer remembers.
    fn sweep(&mut self) {
        self.sweep_is_due = false;
        let Some(catalog) = self.catalog.clone() else { return };
        let mut unused = self.host.data.task_ids();
        unused
            .retain(|task| self.agent.runner(*task).is_none() && !self.agent.is_unreachable(*task));
        unused.retain(|task| !self.host.one_offs.lock().contains(task));
        let data = self.host.data.clone();
        tokio::task::spawn_blocking(move || {
            let services = catalog.services.values();
            let remembered = services.flat_map(|it| {
                it.ended.iter().map(|task| task.id).chain(it.one_offs.keys().copied())
            });
            let remembered: BTreeSet<_> = remembered.collect();
            for task in unused.into_iter().filter(|task| !remembered.contains(task)) {
                let _ = std::fs::remove_dir_all(data.task(task));
            }
            this_program::release_memory();
        });
    }
}

impl Actor for AgentActor {
    type Context = Context<Self>;
}

macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident $(($($field:ty),+))? -> $result:ty;)+) => {$(
        $(#[$doc])*
        pub struct $name $(($(pub $field),+))?;

        impl Message for $name {
            type Result = $result;
        }
    )+};
}

messages! {
    Step -> ();
    /// Only now are its task's files and memory free.
    DriverEnded -> ();
    Follow(Arc<Catalog>) -> ();
    Granted(Lease) -> ();
    /// A task that was unreachable has been found, or is gone.
    Resolved(TaskId, Option<FoundTask>) -> ();
    /// This node has been removed from its mesh.
    DismissAll -> ();
    /// Of a task that has a process.
    InputOf(TaskId) -> Option<DriverInput>;
    /// The tasks whose containers are to stay.
    ManagedTasks -> Vec<TaskId>;
    ReportOn(ServiceId) -> Option<Report>;
    HealthyTasks(ServiceId) -> Vec<Subject>;
    /// The first process of each of these services' tasks that has one.
    Processes(BTreeSet<ServiceId>) -> Vec<(TaskId, u32)>;
}

impl Handler<Step> for AgentActor {
    type Result = ();

    fn handle(&mut self, _: Step, context: &mut Context<Self>) {
        self.step_is_due = false;
        let (began, now) = (Instant::now(), clock::monotonic());
        for (task, action) in self.agent.step(now) {
            self.carry_out(task, action, context);
        }
        for (supervisor, report) in self.agent.take_reports() {
            self.reporter.send(supervisor, report);
        }
        let strays = self.catalog.is_some().then(|| self.agent.strays());
        let summary = Summary {
            needs_lease: self.agent.needs_lease(),
            is_empty: self.agent.is_empty(),
            strays,
        };
        self.summary.send_if_modified(|held| std::mem::replace(held, summary) != *held);
        self.rest_until = Instant::now() + began.elapsed();
        self.timer.take().map(|timer| context.cancel_future(timer));
        self.timer = self
            .agent
            .wake_at()
            .map(|at| context.notify_later(Step, at.since(now).min(Duration::from_secs(3600))));
    }
}

impl Handler<Follow> for AgentActor {
    type Result = ();

    fn handle(&mut self, Follow(catalog): Follow, context: &mut Context<Self>) {
        self.agent.follow(&catalog, clock::monotonic());
        self.reporter.retain(&catalog);
        self.catalog = Some(catalog);
        self.schedule_step(context);
        self.schedule_sweep(context);
    }
}

impl Handler<Observed> for AgentActor {
    type Result = ();

    fn handle(&mut self, Observed(task, observation): Observed, context: &mut Context<Self>) {
        self.agent.observe(task, observation, clock::monotonic());
        self.schedule_step(context);
    }
}

impl Handler<DriverEnded> for AgentActor {
    type Result = ();

    fn handle(&mut self, _: DriverEnded, context: &mut Context<Self>) {
        self.schedule_sweep(context);
    }
}

impl Handler<Granted> for AgentActor {
    type Result = ();

    fn handle(&mut self, Granted(lease): Granted, context: &mut Context<Self>) {
        self.agent.grant(lease);
        self.schedule_step(context);
    }
}

impl Handler<Resolved> for AgentActor {
    type Result = ();

    fn handle(&mut self, Resolved(task, found): Resolved, context: &mut Context<Self>) {
        match found {
            Some(found) => self.adopt(found, context),
            None => self.agent.clear_unreachable(task, clock::monotonic()),
        }
        self.schedule_step(context);
    }
}

impl Handler<DismissAll> for AgentActor {
    type Result = ();

    fn handle(&mut self, _: DismissAll, context: &mut Context<Self>) {
        self.agent.dismiss_all();
        self.schedule_step(context);
    }
}

impl Handler<InputOf> for AgentActor {
    type Result = Option<DriverInput>;

    fn handle(&mut self, InputOf(task): InputOf, _: &mut Context<Self>) -> Option<DriverInput> {
        self.agent.runner(task)?.report().pid?;
        Some(self.drivers.get(&task)?.borrow().clone())
    }
}

impl Handler<ManagedTasks> for AgentActor {
    type Result = Vec<TaskId>;

    fn handle(&mut self, _: ManagedTasks, _: &mut Context<Self>) -> Vec<TaskId> {
        self.drivers.keys().copied().chain(self.agent.unreachable_tasks()).collect()
    }
}

impl Handler<ReportOn> for AgentActor {
    type Result = Option<Report>;

    fn handle(&mut self, ReportOn(service): ReportOn, _: &mut Context<Self>) -> Option<Report> {
        self.agent.snapshot(service)
    }
}

impl Handler<HealthyTasks> for AgentActor {
    type Result = Vec<Subject>;

    fn handle(
        &mut self,
        HealthyTasks(service): HealthyTasks,
        _: &mut Context<Self>,
    ) -> Vec<Subject> {
        let subject = |&task: &TaskId| {
            let runner = self.agent.runner(task)?;
            let pid = Some(runner.report()).filter(|it| it.state == TaskState::Running)?.pid?;
            let workload = self.drivers.get(&task)?.borrow().workload()?.clone();
            let executor = self.host.executor.clone();
            Some(Subject { executor, task, pid, workload, endpoint: runner.offer().cloned() })
        };
        let service = self.catalog.as_ref().and_then(|it| it.services.get(&service));
        service.into_iter().flat_map(|it| it.tasks.keys()).filter_map(subject).collect()
    }
}

impl Handler<Processes> for AgentActor {
    type Result = Vec<(TaskId, u32)>;

    fn handle(&mut self, Processes(services): Processes, _: &mut Context<Self>) -> Self::Result {
        let runners = self.drivers.keys().filter_map(|task| self.agent.runner(*task));
        let runners = runners.filter(|it| services.contains(&it.assignment.service));
        runners.filter_map(|it| Some((it.assignment.task, it.report().pid?))).collect()
    }
}
