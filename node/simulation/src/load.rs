//! The requests that a service gets, and the signals that its tasks report as a result.

use std::{collections::BTreeMap, sync::LazyLock, time::Duration};

use fastrand::Rng;
use mesh_core::{
    catalog::{Catalog, view},
    codec::Since,
    ids::{NodeId, RevisionNo, ServiceId, TaskId},
    model::{Service, Task, TaskState},
    policy::Hook,
    signals::{Attempt, Outcome, ReplayOrder, Round, Route, Sample, asset_extension},
    time::Timestamp,
};

use crate::{
    gateway::Gateway,
    host::{Behaviours, Host},
    scenario::Behaviour,
};

/// Only this much of a longer span is simulated, because nothing observed the rest.
const LONGEST_SPAN: Duration = Duration::from_secs(3);
/// How long a gateway keeps a request waiting for a healthy task.
const HOLD: Duration = Duration::from_secs(15);
/// A path that no revision has.
const SCANNED: &str = "/wp-login.php";
const BODY_BYTES: u64 = 10 << 10;
const CORES_PER_REQUEST: f64 = 0.002;
const MEMORY_BYTES: f64 = (64 << 20) as f64;

pub struct Load {
    /// Per second.
    pub requests: f64,
    /// Each is requested equally often.
    pub paths: Vec<String>,
    /// The fraction of the requests that come from scanners.
    pub scanners: f64,
    /// Totals over all tasks. A signal that is not listed is a tenth of `requests`.
    pub signals: BTreeMap<String, f64>,
    /// The requests of visitors that failed, or got a release's bad answer.
    pub failed: u64,
    /// How many requests each task has answered.
    answered: BTreeMap<TaskId, u32>,
    /// The fraction of a request that is left over from the last span.
    owed: f64,
    /// When each service last had a healthy task.
    served_at: BTreeMap<ServiceId, Timestamp>,
    random: Rng,
}

impl Load {
    pub fn new() -> Self {
        let (scanners, signals, failed, answered, owed, served_at) = Default::default();
        let (paths, random) = (vec!["/".into()], Rng::with_seed(1));
        Self {
            requests: 200.0,
            paths,
            scanners,
            signals,
            failed,
            answered,
            owed,
            served_at,
            random,
        }
    }

    /// Plays the requests of the `span` that ends `now`, through each node's gateway.
    pub fn serve(
        &mut self,
        catalog: &Catalog,
        service: &Service,
        hosts: &mut BTreeMap<NodeId, Host>,
        behaviours: &Behaviours,
        span: Duration,
        now: Timestamp,
    ) {
        let (mut healthy, share) =
            (healthy_tasks(service, hosts), view::rollouts::traffic_share(catalog, service));
        if !service.may_get_requests() {
            return;
        }
        if healthy.is_empty() {
            let outage =
                self.served_at.get(&service.id).map(|at| now.since(*at)).unwrap_or_default();
            let refused = outage.saturating_sub(HOLD).min(span);
            self.failed += (self.requests * refused.as_secs_f64()) as u64;
            return;
        }
        self.served_at.insert(service.id, now);
        view::rollouts::withdraw_tasks(catalog, service, &mut healthy, |it| it.revision);
        let (held, others): (Vec<&Task>, Vec<_>) = healthy
            .iter()
            .partition(|it| share.is_some_and(|(revision, _)| revision == it.revision));
        let reachable = hosts.values_mut().filter(|it| !it.is_cut_off());
        let mut gateways =
            Vec::from_iter(reachable.map(|it| it.gateways.entry(service.id).or_default()));
        self.owed += self.requests * span.min(LONGEST_SPAN).as_secs_f64();
        while self.owed >= 1.0 {
            let is_held = others.is_empty()
                || !held.is_empty() && share.is_some_and(|(_, share)| self.random.f64() < share);
            let tasks = if is_held { &held } else { &others };
            let task = tasks[self.random.usize(..tasks.len())];
            let is_scanner = self.random.f64() < self.scanners;
            let visited = self.random.choice(&self.paths).filter(|_| !is_scanner);
            let path = visited.map_or(SCANNED.into(), String::clone);
            let site = Site { service, behaviours, tasks: &healthy };
            self.owed -= 1.0;
            // No page names an asset that no revision has.
            if asset_extension(&path).is_some() && !site.can_lend(&path) {
                continue;
            }
            let attempt = self.answer(&site, task, &path);
            self.failed +=
                u64::from(!is_scanner && attempt.outcome.is_some_and(Outcome::is_notable));
            let gateway = self.random.usize(..gateways.len());
            gateways[gateway].record(task, &path, attempt, now);
        }
    }

    fn answer(&mut self, site: &Site, task: &Task, path: &str) -> Attempt {
        let (behaviour, answered) =
            (site.behaviour(task.revision), self.answered.entry(task.id).or_default());
        let is_cold = *answered < behaviour.warm_up.0;
        *answered = answered.saturating_add(1);
        let latency = if is_cold { behaviour.warm_up.1 } else { behaviour.latency };
        let outcome = match behaviour.answer {
            _ if path == SCANNED => Outcome::ClientError,
            _ if !behaviour.applies_to(path) || self.random.f64() >= behaviour.errors => {
                Outcome::Ok
            }
            Outcome::ClientError if site.can_lend(path) => Outcome::Borrowed,
            outcome => outcome,
        };
        let latency = Some(latency.mul_f64(0.5 + self.random.f64()));
        let body_bytes = if outcome == Outcome::Empty { 0 } else { BODY_BYTES };
        Attempt { outcome: Some(outcome), latency, body_bytes, ..Attempt::default() }
    }

    /// Returns the routes that the gateway can replay, once there is a new task.
    fn replay(
        &mut self,
        site: &Site,
        gateway: &mut Gateway,
        order: &ReplayOrder,
        now: Timestamp,
    ) -> Option<Vec<Route>> {
        let task_of = |revision| site.tasks.iter().find(|it| Some(it.revision) == revision);
        let (new, sample) = (task_of(Some(order.new))?, gateway.replayable(order));
        for (route, path) in
            order.routes.iter().filter_map(|route| sample.iter().find(|it| it.0 == *route))
        {
            for task in task_of(order.stable).into_iter().chain([new]) {
                gateway.by_route.record_replay(
                    route,
                    task.revision,
                    self.answer(site, task, path),
                    now,
                );
            }
        }
        order.wants_list.then(|| sample.into_iter().map(|(route, _)| route).collect())
    }

    /// The sample that each reachable node would report.
    pub fn samples(
        &mut self,
        service: &Service,
        hosts: &mut BTreeMap<NodeId, Host>,
        behaviours: &Behaviours,
        round: &Round,
        now: Timestamp,
    ) -> BTreeMap<NodeId, Sample> {
        let (healthy, requests) = (healthy_tasks(service, hosts), self.requests);
        let own = service.settings.signals.keys().map(|name| (name.clone(), requests / 10.0));
        let totals = own.chain([
            ("cpu".into(), requests * CORES_PER_REQUEST),
            ("memory".into(), MEMORY_BYTES * healthy.len() as f64),
        ]);
        let each: BTreeMap<_, _> = totals
            .chain(self.signals.clone())
            .map(|(name, total)| {
                let tasks = if is_shared(service, &name) { 1 } else { healthy.len() };
                (name, total / tasks as f64)
            })
            .collect();
        let site = Site { service, behaviours, tasks: &healthy };
        let sample = |(id, host): (&NodeId, &mut Host)| {
            let here = healthy.iter().filter(|it| it.node == Some(*id));
            let own = |it: &Task| {
                each.clone()
                    .into_iter()
                    .chain(site.behaviour(it.revision).signals.clone())
                    .collect()
            };
            let gauges = here.map(|it| (it.id, own(it))).collect();
            let Some(Some(query)) = round.nodes.get(id) else {
                return (*id, Sample { gauges, ..Sample::default() });
            };
            let gateway = host.gateways.entry(service.id).or_default();
            let (counts, mut routes) = gateway.read(query.after, now);
            routes.replayable =
                query.replay.as_ref().and_then(|it| self.replay(&site, gateway, it, now));
            (*id, Sample { counts: Some(counts), gauges, routes: Since(Some(routes)) })
        };
        hosts.iter_mut().filter(|(_, it)| !it.is_cut_off()).map(sample).collect()
    }
}

/// A service, and the tasks that can answer.
struct Site<'a> {
    service: &'a Service,
    behaviours: &'a Behaviours,
    tasks: &'a [&'a Task],
}

impl Site<'_> {
    fn behaviour(&self, revision: RevisionNo) -> &Behaviour {
        static GOOD: LazyLock<Behaviour> = LazyLock::new(Behaviour::default);
        self.behaviours.get(&(self.service.id, revision)).unwrap_or(&GOOD)
    }

    fn can_lend(&self, path: &str) -> bool {
        let has_it = |it: &Behaviour| {
            it.errors < 1.0 || it.answer != Outcome::ClientError || !it.applies_to(path)
        };
        asset_extension(path).is_some()
            && self.tasks.iter().any(|it| has_it(self.behaviour(it.revision)))
    }
}

fn healthy_tasks<'a>(service: &'a Service, hosts: &BTreeMap<NodeId, Host>) -> Vec<&'a Task> {
    let state = |task: &Task| {
        let host = hosts.get(&task.node?).filter(|it| !it.is_cut_off())?;
        Some(host.agent.runner(task.id)?.report().state)
    };
    service.tasks.values().filter(|task| state(task) == Some(TaskState::Running)).collect()
}

/// Whether the file says that every task reports the whole of the signal, as with a queue's length.
fn is_shared(service: &Service, signal: &str) -> bool {
    let settings =
        service.settings.policies_for(Hook::Scale).map(|it| serde_json::from_str(&it.settings));
    settings.flatten().any(|it: serde_json::Value| it["signal"] == signal && it["shared"] == true)
}
