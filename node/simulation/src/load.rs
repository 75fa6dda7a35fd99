//! The requests that a service gets, and the signals that its tasks report as a result.

use std::{collections::BTreeMap, time::Duration};

use fastrand::Rng;
use mesh_core::{
    catalog::{Catalog, view},
    ids::{NodeId, ServiceId},
    model::{Service, Task, TaskState},
    signals::{Attempt, Sample},
    time::Timestamp,
};

use crate::{
    host::{Behaviours, Host},
    scenario::Behaviour,
};

/// Only this much of a longer span is simulated, because nothing observed the rest.
const LONGEST_SPAN: Duration = Duration::from_secs(3);
/// How long a gateway keeps a request waiting for a healthy task.
const HOLD: Duration = Duration::from_secs(15);
const CORES_PER_REQUEST: f64 = 0.002;
const MEMORY_BYTES: f64 = (64 << 20) as f64;

pub struct Load {
    /// Per second.
    pub requests: u32,
    /// Totals over all tasks. A signal that is not listed is a tenth of `requests`.
    pub signals: BTreeMap<String, f64>,
    pub failed: u64,
    /// The fraction of a request that is left over from the last span.
    owed: f64,
    /// When each service last had a healthy task.
    served_at: BTreeMap<ServiceId, Timestamp>,
    random: Rng,
}

impl Load {
    pub fn new() -> Self {
        let (signals, failed, owed, served_at) = Default::default();
        Self { requests: 200, signals, failed, owed, served_at, random: Rng::with_seed(1) }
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
            self.failed += (f64::from(self.requests) * refused.as_secs_f64()) as u64;
            return;
        }
        self.served_at.insert(service.id, now);
        view::rollouts::withdraw_tasks(catalog, service, &mut healthy, |it| it.revision);
        let (held, others): (Vec<&Task>, Vec<_>) = healthy
            .iter()
            .partition(|it| share.is_some_and(|(revision, _)| revision == it.revision));
        let reachable = hosts.values_mut().filter(|it| !it.is_cut_off());
        let mut gateways =
            Vec::from_iter(reachable.map(|it| it.meters.entry(service.id).or_default()));
        self.owed += f64::from(self.requests) * span.min(LONGEST_SPAN).as_secs_f64();
        let (good, random) = (Behaviour::default(), &mut self.random);
        while self.owed >= 1.0 {
            let is_held = others.is_empty()
                || !held.is_empty() && share.is_some_and(|(_, share)| random.f64() < share);
            let tasks = if is_held { &held } else { &others };
            let task = tasks[random.usize(..tasks.len())];
            let behaviour = behaviours.get(&(service.id, task.revision)).unwrap_or(&good);
            let latency = behaviour.latency.mul_f64(0.5 + random.f64());
            let attempt = Attempt {
                has_failed: random.f64() < behaviour.errors,
                latency: Some(latency),
                is_counted: false,
            };
            let gateway = random.usize(..gateways.len());
            gateways[gateway].record(task.id, task.revision, attempt, now);
            (self.owed, self.failed) =
                (self.owed - 1.0, self.failed + u64::from(attempt.has_failed));
        }
    }

    /// The sample that each reachable node would report.
    pub fn samples(
        &self,
        service: &Service,
        hosts: &BTreeMap<NodeId, Host>,
    ) -> BTreeMap<NodeId, Sample> {
        let (healthy, requests) = (healthy_tasks(service, hosts), f64::from(self.requests));
        let own = service.settings.signals.keys().map(|name| (name.clone(), requests / 10.0));
        let totals = own.chain([
            ("cpu".into(), requests * CORES_PER_REQUEST),
            ("memory".into(), MEMORY_BYTES * healthy.len() as f64),
        ]);
        let each: BTreeMap<_, _> = totals
            .chain(self.signals.clone())
            .map(|(name, total)| (name, total / healthy.len() as f64))
            .collect();
        let sample = |(id, host): (&NodeId, &Host)| {
            let counts = service
                .may_get_requests()
                .then(|| host.meters.get(&service.id).map(|it| it.counts()).unwrap_or_default());
            let here = healthy.iter().filter(|it| it.node == Some(*id));
            let gauges = here.map(|it| (it.id, each.clone())).collect();
            (*id, Sample { counts, gauges })
        };
        hosts.iter().filter(|(_, it)| !it.is_cut_off()).map(sample).collect()
    }
}

fn healthy_tasks<'a>(service: &'a Service, hosts: &BTreeMap<NodeId, Host>) -> Vec<&'a Task> {
    let state = |task: &Task| {
        let host = hosts.get(&task.node?).filter(|it| !it.is_cut_off())?;
        Some(host.agent.runner(task.id)?.report().state)
    };
    service.tasks.values().filter(|task| state(task) == Some(TaskState::Running)).collect()
}
