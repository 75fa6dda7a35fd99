//! This node's agent: it runs what the catalog assigns here.

mod actor;
mod adoption;
mod cleanup;
mod driver;
mod execute;
pub mod executor;
mod gauges;
mod inventory;
mod one_off;
mod prepare;
pub mod remote_session;
mod reporter;
pub mod sessions;
mod side_commands;
mod volumes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use actix::{Actor, Addr};
use actor::{
    AgentActor, DismissAll, Follow, Granted, HealthyTasks, InputOf, Processes, ReportOn, Resolved,
    Summary,
};
use adoption::Search;
use anyhow::Context as _;
use executor::Executor;
use futures::StreamExt;
use gauges::Gauges;
use mesh_core::{
    agent::{Agent, Lease},
    catalog::{Command, NodeCommand},
    ids::{ServiceId, TaskId},
    model::Profile,
    report::Report,
    signals::{Sample, Usage},
    steward::fencing_delay,
    text,
};
use mesh_keeper::session::Session;
use mesh_os::{clock, data_dir::DataDir};
use mesh_wire::{keeper::Workload, peer, session::Invocation};
use sessions::Sessions;
use tokio::{sync::watch, time::Instant};

use crate::{catalog::Replica, images::ImageLibrary, net::Net, traffic::Router};

const LEASE_CALL_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// What has happened to the node since its tasks were started.
#[derive(Clone, Copy)]
pub struct Past {
    pub has_moved: bool,
    /// Its catalog differed from the others', and was replaced.
    pub is_repaired: bool,
}

#[derive(Clone)]
pub struct AgentHandle {
    actor: Addr<AgentActor>,
    summary: watch::Receiver<Summary>,
    host: Arc<prepare::Host>,
    pub sessions: Arc<Sessions>,
    pub volumes: Arc<volumes::Volumes>,
    gauges: Arc<Gauges>,
}

pub struct Dependencies {
    pub data: DataDir,
    pub net: Arc<Net>,
    pub replica: Arc<Replica>,
    pub router: Arc<Router>,
    pub images: Arc<ImageLibrary>,
}

impl AgentHandle {
    /// Starts the agent on this actix thread, with the tasks that it finds still running.
    pub async fn start(
        Dependencies { data, net, replica, router, images }: Dependencies,
        executor: Arc<dyn Executor>,
        profile: Profile,
        past: Past,
    ) -> Self {
        let mut agent = Agent::new(net.me, profile.generation);
        if past.has_moved {
            let recorded = replica.catalog().nodes.get(&net.me).map(|node| fencing_delay(node));
            agent.delay_singletons(recorded.unwrap_or_default().max(profile.lease()));
        }
        let host = prepare::Host::new(net.me, data, replica.clone(), router, images, executor);
        let (host, (publisher, summary)) = (Arc::new(host), watch::channel(Summary::default()));
        let Search { found, unreachable, late } =
            adoption::search(&host, net.address.ip(), past.is_repaired).await;
        let inherited_ports = match unreachable.is_empty() {
            true => None,
            false => host.router.task_ports.keep_inherited().await,
        };
        unreachable.into_iter().for_each(|(task, why)| agent.mark_unreachable(task, why));
        let actor = AgentActor::create(|context| {
            let reporter = reporter::Reporter::new(net.clone());
            let mut actor = AgentActor::new(agent, host.clone(), reporter, publisher);
            found.into_iter().for_each(|found| actor.adopt(found, context));
            actor
        });
        host.router.begin();
        let volumes = Arc::new(volumes::Volumes::new(host.clone()));
        let (sessions, gauges) = Default::default();
        let started = Self { actor, summary, host, volumes, sessions, gauges };
        let handle = started.clone();
        actix::spawn(async move {
            if profile.has_engine {
                handle.remove_orphans().await;
            }
            tokio::join!(
                replica.follow(async |catalog| _ = handle.actor.send(Follow(catalog)).await),
                async {
                    late.for_each(async |(task, found)| {
                        _ = handle.actor.send(Resolved(task, found)).await
                    })
                    .await;
                    drop(inherited_ports);
                },
                handle.keep_lease(&replica, &net),
                handle.declare_strays(&replica, net.me),
                handle.watch_engine(profile.failure_timeout),
                handle.keep_clean(),
                handle.volumes.keep_receiving(&net),
                handle.volumes.keep_notes(),
                handle.end_abandoned_one_offs(profile.generation),
            );
        });
        started
    }

    async fn keep_lease(&self, replica: &Replica, net: &Net) {
        let mut summary = self.summary.clone();
        while summary.wait_for(|it| it.needs_lease).await.is_ok() {
            let asked_at = clock::monotonic();
            let mut pause = RETRY_PAUSE;
            if let Ok(Some((index, length))) = replica
                .ask_leader(
                    || peer::Lease {},
                    Instant::now() + net.allowing_for_distance(LEASE_CALL_TIMEOUT),
                )
                .await
            {
                let _ = self.actor.send(Granted(Lease { index, until: asked_at + length })).await;
                // Often, so that most of a lease is always left for an election or a restart.
                pause = length / 10;
            }
            tokio::time::sleep(pause).await;
        }
    }

    async fn declare_strays(&self, replica: &Replica, me: mesh_core::ids::NodeId) {
        let mut summary = self.summary.clone();
        while summary.changed().await.is_ok() {
            let Some(strays) = summary.borrow_and_update().strays.clone() else { continue };
            if replica
                .catalog()
                .nodes
                .get(&me)
                .is_none_or(|node| node.strays.keys().eq(strays.keys()))
            {
                continue;
            }
            if replica.write(Command::Node(me, NodeCommand::Strays(strays))).await.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
                summary.mark_changed();
            }
        }
    }

    pub async fn report_on(&self, service: ServiceId) -> Option<Report> {
        self.actor.send(ReportOn(service)).await.ok()?
    }

    /// What this node knows of a service's tasks and requests.
    pub async fn sample(&self, call: peer::ReadSignals) -> Sample {
        let (router, actor) = (&self.host.router, self.actor.clone());
        if let Some(index) = call.settle_at {
            router.settle_at(index).await;
        }
        let subjects =
            async move { actor.send(HealthyTasks(call.service)).await.unwrap_or_default() };
        let service = self.host.replica.catalog().services.get(&call.service).cloned();
        Sample {
            gauges: service.map(|it| self.gauges.read(&it, subjects)).unwrap_or_default(),
            counts: router.gateway.counts(call.service).await,
        }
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
        let processes = self.actor.send(Processes(services)).await.unwrap_or_default();
        let at = clock::monotonic();
        let read = || {
            processes
                .into_iter()
                .filter_map(|(task, pid)| Some((task, mesh_keeper::usage(pid)?)))
                .collect()
        };
        Usage {
            at,
            resources: tokio::task::spawn_blocking(read).await.unwrap_or_default(),
            requests,
        }
    }

    /// Starts a command that ends with the current run of `task`.
    async fn start_beside(&self, task: TaskId, invocation: Invocation) -> anyhow::Result<Session> {
        const NOT_RUNNING: &str = "the task to run it in is not running";
        let input = self.actor.send(InputOf(task)).await.ok().flatten().context(NOT_RUNNING)?;
        let start =
            self.host.executor.start_session(input.workload().context(NOT_RUNNING)?, invocation);
        match input.workload() {
            Some(Workload::Process(_)) => {
                input.side_commands.start(input.desired.run, start).await.context(NOT_RUNNING)?
            }
            // Its commands end with it, and an engine that hangs must not hold up the news of its end.
            _ => start.await,
        }
    }

    pub async fn open_session(&self, call: peer::OpenSession) -> Result<u64, String> {
        let session = self.start_beside(call.task, call.invocation).await;
        self.sessions.add(session.map_err(|error| format!("{error:#}"))?)
    }

    pub async fn execute(&self, call: peer::Execute) -> Result<String, String> {
        let peer::Execute { task, command, environment, timeout } = call;
        let invocation = Invocation { command, environment, terminal: None };
        let finished = execute::finish(self.start_beside(task, invocation), timeout).await;
        let Some(failure) = finished.failure else { return Ok(finished.stdout) };
        // The variables that a failed `bind` had printed are secret all the same.
        let stdout =
            finished.stdout.lines().filter(|line| mesh_core::planner::variable(line).is_none());
        let said: Vec<_> = stdout.chain(finished.stderr.lines()).collect();
        let said = text::clip(&said[said.len().saturating_sub(10)..].join("\n"), 1024);
        Err(if said.is_empty() { format!("it {failure}") } else { format!("it {failure}: {said}") })
    }

    /// Stops every task, and waits until they have ended.
    pub async fn dismiss_all(&self) {
        let _ = self.actor.send(DismissAll).await;
        let _ = self.summary.clone().wait_for(|it| it.is_empty).await;
        self.clear_engine().await;
        self.host.router.leave().await;
    }
}
