//! A supervisor's side: whom to ask and when, and what the answers add up to.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{Counts, Traffic, Trial};
use crate::{
    catalog::{Catalog, view},
    ids::{Index, NodeId, RevisionNo, TaskId},
    ingress::has_traefik_labels,
    model::{Judgement, Service},
    policy::Hook,
    time::Timestamp,
};

/// What a node said longer ago than this is missing.
const STALE: Duration = Duration::from_secs(5);
const WINDOW: Duration = Duration::from_secs(10);
const STEP: Duration = Duration::from_secs(1);
/// Between rounds: at least the first, and the second for each node that is asked. Every request
/// that a bad release gets meanwhile may fail.
const PAUSE_WHILE_JUDGING: (Duration, Duration) =
    (Duration::from_millis(100), Duration::from_millis(4));
const PAUSE: (Duration, Duration) = (Duration::from_secs(1), Duration::from_millis(10));

/// What one node knows of one service.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// None unless its gateway counts requests for the service.
    pub counts: Option<Counts>,
    /// By name, for each healthy task there. What could not be measured is left out.
    pub gauges: BTreeMap<TaskId, Gauges>,
}

pub struct Round {
    pub nodes: Vec<NodeId>,
    /// Each is to answer only once its gateway follows the catalog at this index.
    pub settle_at: Option<Index>,
    pub pause: Duration,
}

pub type Gauges = BTreeMap<String, f64>;
type ByTask = BTreeMap<TaskId, (RevisionNo, Traffic)>;

#[derive(Clone, Debug, Default)]
pub struct Signals {
    last_round_at: Option<Timestamp>,
    /// Those that are asked, each with its last answer.
    nodes: BTreeMap<NodeId, Option<(Timestamp, Sample)>>,
    /// The requests of each step of the window, with its beginning.
    window: VecDeque<(Timestamp, ByTask)>,
    trial: Option<Trial>,
    /// The nodes that have taken the traffic off a revision that is being rolled back.
    settled: BTreeSet<NodeId>,
}

impl Catalog {
    /// The built-in policy reads no signal, so a service that has no other costs nothing.
    pub fn needs_signals(&self, service: &Service) -> bool {
        let is_any_consulted =
            |hooks: &[Hook]| hooks.iter().any(|hook| self.policies.is_consulted(service, *hook));
        let settings = &service.settings;
        service.removal.is_none()
            && (service.rollout.is_active()
                && is_any_consulted(&[Hook::OnFailure, Hook::Pace, Hook::Judge])
                || (!settings.signals.is_empty() || settings.scale_bounds.is_some())
                    && is_any_consulted(Hook::ALL))
    }
}

impl Signals {
    /// Nothing, and all is forgotten, once the service needs none.
    pub fn begin_round(
        &mut self,
        catalog: &Catalog,
        service: &Service,
        now: Timestamp,
    ) -> Option<Round> {
        if !self.is_current(now) || !catalog.needs_signals(service) {
            *self = Self::default();
            catalog.needs_signals(service).then_some(())?;
        }
        // This round's answers count the requests since the one before.
        let before = self.last_round_at.replace(now).unwrap_or(now);
        if self.window.back().is_none_or(|(from, _)| before.since(*from) >= STEP) {
            self.window.retain(|(from, _)| before.since(*from) < WINDOW);
            self.window.push_back((before, ByTask::new()));
        }
        let is_judged = view::rollouts::is_being_judged(catalog, service);
        self.trial.take_if(|it| !is_judged || it.rollout != service.rollout.id);
        if is_judged {
            self.trial.get_or_insert_with(|| Trial::new(service, now)).follow(service, now);
        }
        let is_withdrawing = matches!(service.rollout.judgement, Judgement::Withdrawing { .. });
        self.settled.retain(|_| is_withdrawing);

        let hosts: BTreeSet<_> = service.tasks.values().filter_map(|task| task.node).collect();
        let asks_all = is_withdrawing || service.may_get_requests();
        let live = catalog.nodes.values().filter(|it| !it.is_lost());
        let nodes = live.filter(|it| asks_all || hosts.contains(&it.id));
        self.nodes = nodes.map(|it| (it.id, self.nodes.remove(&it.id).flatten())).collect();
        let (least, each) = if is_judged || is_withdrawing { PAUSE_WHILE_JUDGING } else { PAUSE };
        Some(Round {
            nodes: self.nodes.keys().copied().collect(),
            settle_at: is_withdrawing.then_some(catalog.index),
            pause: least.max(each * self.nodes.len() as u32).min(STALE / 2),
        })
    }

    /// Returns whether the planner should hear of it at once.
    pub fn receive(&mut self, node: NodeId, sample: Sample, settled: bool, now: Timestamp) -> bool {
        let Some(held) = self.nodes.get_mut(&node) else { return false };
        let mut is_urgent = settled && self.settled.insert(node);
        // Counts are totals, so a node's first say nothing of when those requests came.
        let before = held.take().filter(|(at, _)| now.since(*at) < STALE);
        if let Some(before) = before.and_then(|(_, sample)| sample.counts) {
            for (task, counts) in sample.counts.iter().flat_map(|it| &it.tasks) {
                let traffic = counts.added_since(before.tasks.get(task));
                is_urgent |=
                    self.trial.as_mut().is_some_and(|it| it.add(counts.revision, &traffic, now));
                if let Some((_, step)) = self.window.back_mut().filter(|_| traffic.requests > 0) {
                    let (_, sum) =
                        step.entry(*task).or_insert((counts.revision, Traffic::default()));
                    sum.add(&traffic);
                }
            }
        }
        *held = Some((now, sample));
        is_urgent
    }

    pub fn is_current(&self, now: Timestamp) -> bool {
        self.last_round_at.is_some_and(|at| at <= now && now.since(at) < STALE)
    }

    pub fn trial(&self, rollout: Index) -> Option<&Trial> {
        self.trial.as_ref().filter(|it| it.rollout == rollout)
    }

    pub fn is_withdrawn_everywhere(&self) -> bool {
        !self.settled.is_empty() && self.nodes.keys().all(|it| self.settled.contains(it))
    }

    fn sample(&self, node: NodeId, now: Timestamp) -> Option<&Sample> {
        let (at, sample) = self.nodes.get(&node)?.as_ref()?;
        (now.since(*at) < STALE).then_some(sample)
    }

    fn counts(&self, now: Timestamp) -> impl Iterator<Item = &Counts> {
        self.nodes.keys().filter_map(move |node| self.sample(*node, now)?.counts.as_ref())
    }

    pub fn silent_nodes(&self, now: Timestamp) -> usize {
        self.nodes.keys().filter(|node| self.sample(**node, now).is_none()).count()
    }

    /// Whether any gateway counts the service's requests. If none does, there are not zero of them.
    pub fn has_traffic(&self, now: Timestamp) -> bool {
        self.counts(now).next().is_some()
    }

    pub fn gauges(&self, node: NodeId, task: TaskId, now: Timestamp) -> Option<&Gauges> {
        self.sample(node, now)?.gauges.get(&task)
    }

    /// The time that [`Self::requests`] cover.
    pub fn span(&self) -> Duration {
        let ends = self.window.front().zip(self.last_round_at);
        ends.map_or(Duration::ZERO, |((first, _), last)| last.since(*first))
    }

    /// In parts, each of one task.
    pub fn requests(&self) -> impl Iterator<Item = (TaskId, RevisionNo, &Traffic)> {
        let parts = self.window.iter().flat_map(|(_, step)| step);
        parts.map(|(task, (revision, traffic))| (*task, *revision, traffic))
    }

    /// The last requests of `revision`, however long ago those were.
    pub fn recent(&self, revision: RevisionNo, now: Timestamp) -> Option<Traffic> {
        Some(Traffic::sum(self.counts(now).filter_map(|it| it.recent.get(&revision))))
            .filter(|it| it.requests > 0)
    }
}

impl Service {
    /// Whether any gateway may count its requests.
    pub fn may_get_requests(&self) -> bool {
        let mut networkings = self.templates_in_use().map(|it| &it.networking);
        has_traefik_labels(&self.settings.labels)
            || networkings.any(|it| !it.ingress.is_empty() || !it.http_ports.is_empty())
    }
}
