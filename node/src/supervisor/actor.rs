//! One service's supervisor: a thin shell around the planner.
//!
//! Events only wake it. Each time, it plans from the catalog and the reports as they are, and
//! then does what the outcome calls for: ask policies, run commands, commit the plan.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use actix::{
    Actor, ActorContext, ActorFutureExt, AsyncContext, Context, Handler, Message, SpawnHandle,
    WrapFuture,
};
use mesh_core::{
    catalog::{Catalog, Command, Plan, Policies, Rejection},
    ids::{Index, ServiceId},
    model::{Service, Settings},
    planner,
    planner::{Input, Job, JobId, Outcome, Topic, Waiting},
    policy::{Decision, Question},
    status::{ServiceStatus, Sources},
};
use mesh_os::clock;
use mesh_wire::peer;

use super::{Dependencies, Inbox};
use crate::catalog::WriteError;

/// How long a plan is held back so that the policies' answers can go into the same write.
const ANSWER_TIMEOUT: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Covers a lost wake-up, and a wall clock that was set.
const LONGEST_SLEEP: Duration = Duration::from_secs(30);
const JOBS_AT_ONCE: usize = 8;

pub struct Supervisor {
    service: ServiceId,
    epoch: u64,
    dependencies: Dependencies,
    inbox: Arc<Inbox>,
    /// The version of the service that `decisions` were asked about.
    version: Index,
    decisions: BTreeMap<Topic, Decision>,
    asking: Option<Asking>,
    running: BTreeSet<JobId>,
    results: BTreeMap<JobId, Result<String, String>>,
    committing: bool,
    timer: Option<SpawnHandle>,
}

/// Questions that are out, and what chose their policies.
struct Asking {
    since: Instant,
    choices: (Arc<Policies>, Arc<Settings>),
    future: SpawnHandle,
}

impl Supervisor {
    pub fn new(service: &Service, dependencies: Dependencies, inbox: Arc<Inbox>) -> Self {
        Self {
            service: service.id,
            epoch: service.supervisor.epoch,
            dependencies,
            inbox,
            version: service.version,
            decisions: BTreeMap::new(),
            asking: None,
            running: BTreeSet::new(),
            results: BTreeMap::new(),
            committing: false,
            timer: None,
        }
    }

    /// The catalog and the service's record in it, unless this actor has been succeeded.
    fn state(&mut self) -> Option<(Arc<Catalog>, Arc<Service>)> {
        let catalog = self.dependencies.replica.catalog();
        let service = catalog
            .services
            .get(&self.service)
            .filter(|it| it.supervisor.epoch == self.epoch)?
            .clone();
        if std::mem::replace(&mut self.version, service.version) != service.version {
            self.decisions.clear();
            if !self.results.is_empty() {
                let current: BTreeSet<_> = service.bindings.values().map(JobId::of).collect();
                self.results.retain(|id, _| current.contains(id));
            }
        }
        Some((catalog, service))
    }

    fn plan(&self, catalog: &Catalog, service: &Service) -> Outcome {
        let (reports, now) = (&self.inbox.reports.lock(), clock::wall());
        planner::plan(&Input {
            catalog,
            service,
            reports,
            decisions: &self.decisions,
            results: &self.results,
            now,
        })
    }

    fn act(&mut self, context: &mut Context<Self>) {
        self.inbox.is_woken.store(false, Ordering::Release);
        let Some((catalog, service)) = self.state() else { return context.stop() };
        if self.committing {
            return;
        }
        let Outcome { plan, questions, jobs, waiting, wake_at } = self.plan(&catalog, &service);
        let wants_room = |it: &Waiting| {
            matches!(
                it,
                Waiting::Room { .. }
                    | Waiting::RoomToMove { .. }
                    | Waiting::Dependency { .. }
                    | Waiting::PausedDependency(_)
            )
        };
        let is_global = service.scale == mesh_core::model::Scale::Global;
        self.inbox
            .follows_everything
            .store(is_global || waiting.iter().any(wants_room), Ordering::Release);
        let mut sleep =
            wake_at.map_or(LONGEST_SLEEP, |at| at.since(clock::wall()).min(LONGEST_SLEEP));

        jobs.into_iter().for_each(|job| self.run_job(job, context));
        let awaits_answers = !questions.is_empty();
        // A module that no node can supply holds its question up only until another is chosen.
        let is_outdated =
            |it: &mut Asking| it.choices != (catalog.policies.clone(), service.settings.clone());
        self.asking.take_if(is_outdated).map(|it| context.cancel_future(it.future));
        if awaits_answers && self.asking.is_none() {
            self.ask(catalog, service, questions, context);
        }
        let hold_for = self
            .asking
            .as_ref()
            .filter(|_| awaits_answers)
            .and_then(|it| ANSWER_TIMEOUT.checked_sub(it.since.elapsed()));
        match (plan, hold_for) {
            (Some(_), Some(left)) => sleep = sleep.min(left),
            (Some(plan), None) => self.commit(plan, context),
            (None, _) => {}
        }
        self.timer.take().map(|timer| context.cancel_future(timer));
        self.timer = Some(context.notify_later(Wake, sleep));
        if !self.committing {
            self.inbox.changed.send_replace(());
        }
    }

    /// One at a time, so that a misbehaving policy takes one thread.
    fn ask(
        &mut self,
        catalog: Arc<Catalog>,
        service: Arc<Service>,
        questions: Vec<(Topic, Question)>,
        context: &mut Context<Self>,
    ) {
        let choices = (catalog.policies.clone(), service.settings.clone());
        let (policies, version) = (self.dependencies.policies.clone(), service.version);
        let asking = async move {
            let mut decisions = Vec::new();
            for (topic, question) in questions {
                decisions.push((topic, policies.decide(&catalog, &service, question).await));
            }
            decisions
        };
        let future = context.spawn(asking.into_actor(self).map(move |decisions, this, context| {
            this.asking = None;
            if this.version == version {
                this.decisions.extend(decisions);
            }
            this.act(context);
        }));
        self.asking = Some(Asking { since: Instant::now(), choices, future });
    }

    fn run_job(&mut self, job: Job, context: &mut Context<Self>) {
        let Job { id, node, task, command, environment, timeout } = job;
        if self.running.len() >= JOBS_AT_ONCE || !self.running.insert(id) {
            return;
        }
        let (net, replica) = (self.dependencies.net.clone(), self.dependencies.replica.clone());
        let running = async move {
            let mut catalogs = replica.subscribe();
            let call = peer::Execute { task, command, environment, timeout };
            tokio::select! {
                reply = net.call(node, call, timeout.saturating_add(Duration::from_secs(5))) => {
                    reply.unwrap_or_else(|error| Err(format!("its node cannot be reached: {error:#}")))
                }
                _ = catalogs.wait_for(|it| it.catalog.nodes.get(&node).is_none_or(|it| it.is_lost())) => Err("its node was lost".into()),
            }
        };
        context.spawn(running.into_actor(self).map(move |result, this, context| {
            this.running.remove(&id);
            this.results.insert(id, result);
            this.act(context);
        }));
    }

    fn commit(&mut self, plan: Plan, context: &mut Context<Self>) {
        self.committing = true;
        let replica = self.dependencies.replica.clone();
        let committing = async move {
            let mut catalogs = replica.subscribe();
            match replica.write(Command::Plan(Box::new(plan))).await {
                Ok(receipt) => drop(replica.reach(receipt.index).await),
                // What outdated it is on its way to this node's copy, if it is not here already.
                Err(WriteError::Rejected(Rejection::Outdated(_))) => {
                    _ = tokio::time::timeout(RETRY_PAUSE, catalogs.changed()).await
                }
                Err(WriteError::Rejected(Rejection::Invalid(fault))) => {
                    tracing::error!("the catalog refused a plan: {fault}");
                    tokio::time::sleep(LONGEST_SLEEP).await;
                }
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        };
        context.spawn(committing.into_actor(self).map(|(), this, context| {
            this.committing = false;
            this.act(context);
        }));
    }
}

impl Actor for Supervisor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        self.act(context);
    }

    fn stopped(&mut self, _: &mut Context<Self>) {
        self.inbox.changed.send_replace(());
    }
}

pub struct Wake;

impl Message for Wake {
    type Result = ();
}

impl Handler<Wake> for Supervisor {
    type Result = ();

    fn handle(&mut self, _: Wake, context: &mut Context<Self>) {
        self.act(context);
    }
}

pub struct Inspect;

impl Message for Inspect {
    type Result = Option<ServiceStatus>;
}

impl Handler<Inspect> for Supervisor {
    type Result = Option<ServiceStatus>;

    fn handle(&mut self, _: Inspect, _: &mut Context<Self>) -> Option<ServiceStatus> {
        let (catalog, service) = self.state()?;
        let outcome = self.plan(&catalog, &service);
        Some(
            Sources::new(&catalog, &service, &self.inbox.reports.lock(), &outcome, clock::wall())
                .status(),
        )
    }
}
