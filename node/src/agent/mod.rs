//! This node's agent: it runs what the catalog assigns here.

mod actor;
mod adoption;
mod cleanup;
mod driver;
mod driver_input;
pub mod executor;
mod former_primaries;
mod freezes;
mod gate;
mod gauges;
mod host;
mod image;
pub mod inventory;
pub mod one_off;
mod one_off_lease;
mod pending_restore;
mod prepare;
mod receiver;
pub mod recipe;
pub mod remote_session;
mod reporter;
pub mod sessions;
mod side_commands;
pub mod standby;
mod task_logs;
pub mod volumes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use actix::{Actor, Addr};
pub use actor::TaskRun;
use actor::{AgentActor, Input, Summary, query};
use adoption::Search;
use anyhow::{Context, Result, bail};
use executor::Executor;
use futures::StreamExt;
use gauges::Gauges;
pub use host::{Dependencies, Host};
use mesh_core::{
    agent::Agent,
    catalog::{Command, NodeCommand},
    ids::{ServiceId, TaskId},
    membership::fencing_delay,
    model::Profile,
    report::Report,
    signals::{Sample, Usage},
};
use mesh_keeper::session::Session;
use mesh_os::clock;
use mesh_wire::{peer, session::Invocation};
use receiver::Receiver;
use sessions::Sessions;
use standby::Standbys;
use tokio::sync::watch;

const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// What has happened to the node since its tasks were started.
#[derive(Clone, Copy)]
pub struct Past {
    pub has_new_address: bool,
    /// The node's catalog differed from the others', and was replaced.
    pub is_repaired: bool,
}

#[derive(Clone)]
pub struct AgentHandle {
    actor: Addr<AgentActor>,
    summary: watch::Receiver<Summary>,
    pub host: Arc<Host>,
    pub sessions: Arc<Sessions>,
    pub receiver: Arc<Receiver>,
    pub standbys: Arc<Standbys>,
    pub sizes: Arc<volumes::Sizes>,
    gauges: Arc<Gauges>,
}

impl AgentHandle {
    /// Starts the agent on this actix thread, with the tasks that it finds still running.
    pub async fn start(
        dependencies: Dependencies,
        executor: Arc<dyn Executor>,
        profile: Profile,
        past: Past,
    ) -> Result<Self> {
        let host = Arc::new(Host::new(dependencies, executor)?);
        let thawing = host.clone();
        actix::spawn(async move { thawing.freezes.thaw_leftovers(&thawing.data).await });
        let mut agent = Agent::new(host.me, profile.generation);
        if past.has_new_address {
            let recorded = host.node().map(|node| fencing_delay(&node));
            agent.delay_leases(recorded.unwrap_or_default().max(profile.lease()));
        }
        let (publisher, summary) = watch::channel(Summary::default());
        let Search { found, unreachable, late } =
            adoption::search(&host, host.net.address.ip(), past.is_repaired).await;
        let inherited_ports = match unreachable.is_empty() {
            true => None,
            false => host.router.task_ports.keep_inherited().await,
        };
        unreachable.into_iter().for_each(|(task, why)| agent.mark_unreachable(task, why));
        let actor = AgentActor::create(|context| {
            let mut actor = AgentActor::new(agent, host.clone(), publisher);
            found.into_iter().for_each(|found| actor.adopt(found, context));
            actor
        });
        host.router.begin();
        let (sessions, sizes, gauges): (_, Arc<volumes::Sizes>, _) = Default::default();
        let standbys = Arc::new(Standbys::new(host.clone(), actor.clone(), sizes.clone()));
        let receiver = Arc::new(Receiver::new(host.clone(), standbys.clone()));
        let started = Self { actor, summary, host, receiver, standbys, sessions, sizes, gauges };
        let handle = started.clone();
        actix::spawn(async move {
            let Self { actor, host, .. } = &handle;
            if profile.has_engine {
                cleanup::remove_orphans(host, actor).await;
            }
            let resolve_late = async {
                let resolved = late.map(|(task, found)| Input::Resolved(task, found.map(Box::new)));
                resolved.for_each(async |input| _ = actor.send(input).await).await;
                drop(inherited_ports);
            };
            tokio::join!(
                host.replica.follow(async |catalog| _ = actor.send(Input::Catalog(catalog)).await),
                resolve_late,
                handle.keep_lease(),
                handle.declare_strays(),
                cleanup::watch_engine(host, profile.failure_timeout),
                cleanup::keep_clean(host, actor),
                handle.receiver.run(),
                handle.standbys.run(),
                volumes::keep_notes(host),
                former_primaries::keep_closed(host, actor),
                one_off::end_abandoned(host, profile.generation),
            );
        });
        Ok(started)
    }

    async fn keep_lease(&self) {
        let mut summary = self.summary.clone();
        while summary.wait_for(|it| it.needs_lease).await.is_ok() {
            let (lease, pause) = self.host.ask_for_lease().await;
            if let Some(lease) = lease {
                let _ = self.actor.send(Input::Lease(lease)).await;
            }
            tokio::time::sleep(pause).await;
        }
    }

    async fn declare_strays(&self) {
        let mut summary = self.summary.clone();
        while summary.changed().await.is_ok() {
            let Some(strays) = summary.borrow_and_update().strays.clone() else { continue };
            if self.host.node().is_none_or(|node| node.strays.keys().eq(strays.keys())) {
                continue;
            }
            let command = Command::Node(self.host.me, NodeCommand::Strays(strays));
            if self.host.replica.write(command).await.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
                summary.mark_changed();
            }
        }
    }

    pub async fn report_on(&self, service: ServiceId) -> Option<Report> {
        query(&self.actor, move |it| it.report_on(service)).await.ok()?
    }

    /// What this node knows of a service's tasks and requests.
    pub async fn sample(&self, call: peer::ReadSignals) -> Sample {
        let (router, actor) = (&self.host.router, self.actor.clone());
        if let Some(index) = call.settle_at {
            router.settle_at(index).await;
        }
        let tasks = async move {
            query(&actor, move |it| it.healthy_tasks(call.service)).await.unwrap_or_default()
        };
        let service = self.host.replica.catalog().services.get(&call.service).cloned();
        let gauges = service.map(|it| self.gauges.read(&it, tasks)).unwrap_or_default();
        let status = router.gateway.signals(call.service, call.routes.0).await;
        Sample { gauges, counts: status.counts, routes: status.routes }
    }

    pub async fn usage(&self, services: BTreeSet<ServiceId>) -> Usage {
        let (catalog, mut requests) = (self.host.replica.catalog(), BTreeMap::new());
        let served = services
            .iter()
            .filter(|id| catalog.services.get(*id).is_some_and(|it| it.target().may_listen()));
        for service in Vec::from_iter(served.copied()) {
            requests
                .extend(self.host.router.gateway.counts(service).await.unwrap_or_default().tasks);
        }
        let processes = query(&self.actor, move |it| it.processes(&services)).await;
        let (processes, at) = (processes.unwrap_or_default(), clock::monotonic());
        let usage = |(task, pid)| Some((task, mesh_keeper::usage(pid)?));
        let read = move || processes.into_iter().filter_map(usage).collect();
        let resources = tokio::task::spawn_blocking(read).await.unwrap_or_default();
        Usage { at, resources, requests }
    }

    /// How long since `service` had a request, a connection or an `exec` here. `None` if never.
    pub async fn idle_for(&self, service: ServiceId) -> Option<Duration> {
        let tasks = query(&self.actor, move |it| it.healthy_tasks(service)).await;
        for task in tasks.unwrap_or_default().into_iter().map(|it| it.task) {
            let input = query(&self.actor, move |it| it.input_of(task)).await;
            if let Ok(Some(input)) = input
                && (self.sessions.has_one_in(task) || gate::has_direct_connections(&input).await)
            {
                return Some(Duration::ZERO);
            }
        }
        self.host.router.gateway.idle_for(service).await
    }

    /// Starts a command that ends with the current run of `task`.
    async fn start_beside(&self, task: TaskId, invocation: Invocation) -> Result<Session> {
        self.host.freezes.until_thawed(task).await;
        let input = query(&self.actor, move |it| it.input_of(task)).await;
        let input = input.ok().flatten().context(driver_input::NOT_RUNNING)?;
        input.start_beside(&*self.host.executor, invocation).await
    }

    pub async fn open_session(&self, call: peer::OpenSession) -> Result<u64> {
        self.sessions.add_in_task(self.start_beside(call.task, call.invocation).await?, call.task)
    }

    /// Returns the standard output of a command that succeeds.
    pub async fn run_command(&self, call: peer::Execute) -> Result<String> {
        let peer::Execute { task, command, environment, timeout } = call;
        let invocation = Invocation { command, environment, terminal: None };
        let finished = side_commands::finish(self.start_beside(task, invocation), timeout).await;
        let Some(failure) = &finished.failure else { return Ok(finished.stdout) };
        // The variables that a failed `bind` printed are still secret.
        let output = finished.last_lines(|line| mesh_planner::variable(line).is_none());
        let separator = if output.is_empty() { "" } else { ": " };
        bail!("the command {failure}{separator}{output}")
    }

    pub async fn runs(&self) -> Vec<TaskRun> {
        query(&self.actor, AgentActor::runs).await.unwrap_or_default()
    }

    /// Takes every task out of the routes and stops it, until the next daemon.
    pub async fn shut_down(&self) {
        let _ = self.actor.send(Input::ShutDown).await;
        let _ = self.summary.clone().wait_for(|it| it.has_shut_down).await;
    }

    /// Stops every task, and waits until they have ended.
    pub async fn dismiss_all(&self) {
        let _ = self.actor.send(Input::DismissAll).await;
        let _ = self.summary.clone().wait_for(|it| it.is_empty).await;
        cleanup::clear_engine(&self.host, &self.actor).await;
        self.host.router.leave().await;
    }
}
