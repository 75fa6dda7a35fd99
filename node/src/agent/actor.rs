//! The agent's actor: a shell around [`Agent`], with a [`Driver`] for each task.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{
    Actor, Addr, AsyncContext, Context, Handler, MailboxError, Message, MessageResult, SpawnHandle,
};
use mesh_core::{
    agent::{Action, Agent, Lease, Runner},
    catalog::Catalog,
    ids::{Index, ServiceId, ServiceName, TaskId},
    model::TaskState,
    report::{Report, TaskReport},
};
use mesh_keeper::client::Connection;
use mesh_os::clock;
use mesh_wire::keeper::DesiredState;
use tokio::sync::watch;

use super::{
    adoption::FoundTask,
    driver::{Driver, Observed},
    driver_input::DriverInput,
    gauges::HealthyTask,
    host::Host,
    reporter::Reporter,
    side_commands::SideCommands,
    task_logs::{PRUNE_INTERVAL, TaskLogs},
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
    /// A report grows with its service, so after a long step the drivers get as long to catch up.
    rest_until: Instant,
    sweep_is_due: bool,
    logs: TaskLogs,
}

/// The agent's state, as its background loops need it.
#[derive(Clone, Default, PartialEq)]
pub struct Summary {
    pub needs_lease: bool,
    pub is_empty: bool,
    pub has_shut_down: bool,
    /// `None` until the agent has a current catalog.
    pub strays: Option<BTreeMap<TaskId, String>>,
}

/// A task's latest run.
pub struct TaskRun {
    pub task: TaskId,
    pub service: ServiceName,
    pub pid: Option<u32>,
    pub restarts: u32,
}

impl AgentActor {
    pub fn new(agent: Agent, host: Arc<Host>, summary: watch::Sender<Summary>) -> Self {
        Self {
            logs: TaskLogs::new(host.data.clone()),
            agent,
            reporter: Reporter::new(host.net.clone()),
            host,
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
        // A new task has no ports yet. Preparing it closes the ports that it is given.
        let endpoint = input.findings.endpoint.as_ref();
        let ports = self.host.router.task_ports.close(&input.assignment.template, endpoint);
        actix::spawn(async move {
            driver.run(input).await;
            drop(ports);
            agent.do_send(Input::DriverEnded);
        });
        self.drivers.insert(task, sender);
    }

    /// Steps once the mailbox is empty, so that a burst of events makes one round of reports.
    fn schedule_step(&mut self, context: &mut Context<Self>) {
        if std::mem::replace(&mut self.step_is_due, true) {
            return;
        }
        match self.rest_until.checked_duration_since(Instant::now()) {
            Some(rest) if rest > Duration::from_millis(1) => {
                context.notify_later(Input::Step, rest);
            }
            _ => context.notify(Input::Step),
        }
    }

    fn step(&mut self, context: &mut Context<Self>) {
        self.step_is_due = false;
        let (began, now) = (Instant::now(), clock::monotonic());
        for (task, action) in self.agent.step(now) {
            self.perform(task, action, context);
        }
        for (supervisor, report) in self.agent.take_reports() {
            for (task, it) in &report.tasks {
                let runner = self.agent.runner(*task);
                runner.inspect(|runner| self.logs.note_failures(&runner.assignment, it.failures));
            }
            self.reporter.send(supervisor, report);
        }
        let strays = self.catalog.is_some().then(|| self.agent.strays());
        let (needs_lease, is_empty) = (self.agent.needs_lease(), self.agent.is_empty());
        let has_shut_down = self.agent.has_shut_down();
        let summary = Summary { needs_lease, is_empty, has_shut_down, strays };
        self.summary.send_if_modified(|held| std::mem::replace(held, summary) != *held);
        self.rest_until = Instant::now() + began.elapsed();
        self.timer.take().map(|timer| context.cancel_future(timer));
        let delay = self.agent.wake_at().map(|at| at.since(now).min(Duration::from_secs(3600)));
        self.timer = delay.map(|delay| context.notify_later(Input::Step, delay));
    }

    fn perform(&mut self, task: TaskId, action: Action, context: &mut Context<Self>) {
        if let (Action::Check, None, Some(runner)) =
            (action, self.drivers.get(&task), self.agent.runner(task))
        {
            self.spawn_driver(DriverInput::new(runner, DesiredState::default()), None, context);
        }
        let Some(driver) = self.drivers.get(&task) else { return };
        driver.send_modify(|input| match (action, self.agent.runner(task)) {
            (Action::Check, Some(runner)) => {
                (input.assignment, input.checks) = (runner.assignment.clone(), input.checks + 1);
                input.sets_aside = runner.sets_aside;
            }
            (Action::Replicate(step), Some(runner)) => {
                input.assignment = runner.assignment.clone();
                input.recipe_step = (input.recipe_step.0 + 1, step);
            }
            (Action::Remember, Some(runner)) => input.memo = Arc::new(runner.clone()),
            (Action::Open | Action::Close, Some(runner)) => {
                (input.assignment, input.pid) = (runner.assignment.clone(), runner.report().pid);
                input.gate = (input.gate.0 + 1, action == Action::Open);
            }
            (Action::Check | Action::Remember | Action::Open | Action::Close, None)
            | (Action::Replicate(_), None) => {}
            (Action::Start { run, lease }, _) => {
                (input.desired.run, input.desired.lease) = (run, lease)
            }
            (Action::Probe { .. }, _) => input.probes += 1,
            (Action::SetLease(until), _) => input.desired.lease = until,
            (Action::Stop, _) => input.desired.stop = input.desired.run,
            (Action::Free, _) => input.desired.release = true,
        });
        if action == Action::Free {
            let freed = self.drivers.remove(&task);
            if freed.is_some_and(|it| it.borrow().assignment.template.container().is_some()) {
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
        self.logs.sweep(catalog, unused, |task| self.agent.runner(task).is_some());
    }

    /// `None` unless the task has a process.
    pub fn input_of(&self, task: TaskId) -> Option<DriverInput> {
        self.agent.runner(task)?.report().pid?;
        Some(self.drivers.get(&task)?.borrow().clone())
    }

    /// The tasks whose containers must not be removed.
    pub fn managed_tasks(&self) -> Vec<TaskId> {
        self.drivers.keys().copied().chain(self.agent.unreachable_tasks()).collect()
    }

    pub fn report_on(&self, service: ServiceId) -> Option<Report> {
        self.agent.snapshot(service)
    }

    pub fn are_fenced(&self, tasks: &[TaskId], index: Index) -> bool {
        let without_lease = self.host.one_offs_without_lease.lock();
        self.agent.are_fenced(tasks, index) && !tasks.iter().any(|it| without_lease.contains(it))
    }

    pub fn healthy_tasks(&self, service: ServiceId) -> Vec<HealthyTask> {
        let healthy = |&task: &TaskId| {
            let runner = self.agent.runner(task)?;
            let pid = Some(runner.report()).filter(|it| it.state == TaskState::Running)?.pid?;
            let workload = self.drivers.get(&task)?.borrow().workload()?.clone();
            let executor = self.host.executor.clone();
            Some(HealthyTask { executor, task, pid, workload, endpoint: runner.offer().cloned() })
        };
        let service = self.catalog.as_ref().and_then(|it| it.services.get(&service));
        service.into_iter().flat_map(|it| it.tasks.keys()).filter_map(healthy).collect()
    }

    fn runners(&self) -> impl Iterator<Item = &Runner> {
        self.drivers.keys().filter_map(|task| self.agent.runner(*task))
    }

    pub fn runs(&self) -> Vec<TaskRun> {
        let run = |it: &Runner| {
            let TaskReport { pid, restarts, .. } = it.report();
            TaskRun { task: it.assignment.task, service: it.assignment.name.clone(), pid, restarts }
        };
        self.runners().map(run).collect()
    }

    /// The main process of each running task of `services`.
    pub fn processes(&self, services: &BTreeSet<ServiceId>) -> Vec<(TaskId, u32)> {
        let runners = self.runners().filter(|it| services.contains(&it.assignment.service));
        runners.filter_map(|it| Some((it.assignment.task, it.report().pid?))).collect()
    }
}

impl Actor for AgentActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.run_interval(PRUNE_INTERVAL, |this, _| this.logs.prune());
    }
}

impl Handler<Observed> for AgentActor {
    type Result = ();

    fn handle(&mut self, Observed(task, observation): Observed, context: &mut Context<Self>) {
        self.agent.observe(task, observation, clock::monotonic());
        self.schedule_step(context);
    }
}

pub enum Input {
    Step,
    Catalog(Arc<Catalog>),
    Lease(Lease),
    /// A task that was unreachable has been found, or is gone.
    Resolved(TaskId, Option<Box<FoundTask>>),
    /// This node has been removed from its mesh.
    DismissAll,
    /// Its host is shutting down.
    ShutDown,
    /// Only now are the task's files and memory free.
    DriverEnded,
}

impl Message for Input {
    type Result = ();
}

impl Handler<Input> for AgentActor {
    type Result = ();

    fn handle(&mut self, input: Input, context: &mut Context<Self>) {
        match input {
            Input::Step => return self.step(context),
            Input::Catalog(catalog) => {
                self.agent.follow(&catalog, clock::monotonic());
                self.reporter.retain(&catalog);
                self.catalog = Some(catalog);
                self.schedule_sweep(context);
            }
            Input::Lease(lease) => self.agent.grant(lease),
            Input::Resolved(_, Some(found)) => self.adopt(*found, context),
            Input::Resolved(task, None) => self.agent.clear_unreachable(task, clock::monotonic()),
            Input::DismissAll => self.agent.dismiss_all(),
            Input::ShutDown => self.agent.shut_down(),
            Input::DriverEnded => return self.schedule_sweep(context),
        }
        self.schedule_step(context);
    }
}

struct Query<T>(Box<dyn FnOnce(&AgentActor) -> T + Send>);

impl<T: 'static> Message for Query<T> {
    type Result = T;
}

impl<T: 'static> Handler<Query<T>> for AgentActor {
    type Result = MessageResult<Query<T>>;

    fn handle(&mut self, Query(read): Query<T>, _: &mut Context<Self>) -> Self::Result {
        MessageResult(read(self))
    }
}

/// Reads the actor's state, on its thread.
pub async fn query<T: Send + 'static>(
    actor: &Addr<AgentActor>,
    read: impl FnOnce(&AgentActor) -> T + Send + 'static,
) -> Result<T, MailboxError> {
    actor.send(Query(Box::new(read))).await
}
