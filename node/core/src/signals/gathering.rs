//! A supervisor's side: whom to ask and when, and what the answers add up to.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::{
    ByRoute, Counts, ReplayOrder, RouteQuery, RouteReport, Side, Traffic, Trial,
    route_meter::RouteReader,
};
use crate::{
    catalog::{Catalog, view},
    codec::{Feature, Since},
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
    /// Only if it was asked for them.
    pub routes: Since<3, Option<RouteReport>>,
}

pub struct Round {
    /// Each with what to ask its gateway, if that counts by route.
    pub nodes: BTreeMap<NodeId, Option<RouteQuery>>,
    /// Each is to answer only once its gateway follows the catalog at this index.
    pub settle_at: Option<Index>,
    pub pause: Duration,
}

pub type Gauges = BTreeMap<String, f64>;

/// The requests of about a second.
#[derive(Clone, Debug, Default)]
struct Step {
    from: Timestamp,
    tasks: BTreeMap<TaskId, (RevisionNo, Traffic)>,
    routes: ByRoute,
}

#[derive(Clone, Debug, Default)]
pub struct Signals {
    last_round_at: Option<Timestamp>,
    /// Those that are asked, each with its last answer.
    nodes: BTreeMap<NodeId, Option<(Timestamp, Sample)>>,
    readers: BTreeMap<NodeId, RouteReader>,
    window: VecDeque<Step>,
    /// The rollout's target and the newest other stable revision, which the window compares.
    compared: (RevisionNo, Option<RevisionNo>),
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
        if self.window.back().is_none_or(|it| before.since(it.from) >= STEP) {
            self.window.retain(|it| before.since(it.from) < WINDOW);
            self.window.push_back(Step { from: before, ..Step::default() });
        }
        let target = service.rollout.target;
        let compared = (target, service.newest_stable(Some(target)));
        if std::mem::replace(&mut self.compared, compared) != compared {
            self.window.iter_mut().for_each(|it| it.routes = ByRoute::default());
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
            nodes: self.queries(catalog, service, now),
            settle_at: is_withdrawing.then_some(catalog.index),
            pause: least.max(each * self.nodes.len() as u32).min(STALE / 2),
        })
    }

    fn queries(
        &mut self,
        catalog: &Catalog,
        service: &Service,
        now: Timestamp,
    ) -> BTreeMap<NodeId, Option<RouteQuery>> {
        let Self { nodes, readers, trial, .. } = self;
        let is_answering = |node| {
            nodes.get(&node).and_then(Option::as_ref).is_some_and(|(at, _)| now.since(*at) < STALE)
        };
        readers.retain(|node, _| is_answering(*node));
        let replay = trial.as_mut().and_then(|it| Some((it.new, it.stable, it.replay.as_mut()?)));
        let mut replay =
            replay.map(|(new, stable, it)| (new, stable, it.order(is_answering, now), &*it));
        let mut query = |node: NodeId| RouteQuery {
            after: readers.get(&node).map(|it| it.read_at).unwrap_or_default(),
            replay: replay.as_mut().map(|(new, stable, orders, it)| ReplayOrder {
                new: *new,
                stable: *stable,
                settings: it.settings.clone(),
                wants_list: it.wants_list(node),
                routes: orders.remove(&node).unwrap_or_default(),
            }),
        };
        let counts_routes = |node: &NodeId| {
            service.may_get_requests()
                && catalog
                    .nodes
                    .get(node)
                    .is_some_and(|it| it.profile.supports(Feature::RouteCounts))
        };
        nodes.keys().map(|node| (*node, counts_routes(node).then(|| query(*node)))).collect()
    }

    /// Returns whether the planner should hear of it at once.
    pub fn receive(
        &mut self,
        node: NodeId,
        mut sample: Sample,
        settled: bool,
        now: Timestamp,
    ) -> bool {
        let Some(held) = self.nodes.get_mut(&node) else { return false };
        let mut is_urgent = settled && self.settled.insert(node);
        // Counts are totals, so a node's first say nothing of when those requests came.
        let before = held.take().filter(|(at, _)| now.since(*at) < STALE);
        if let Some(before) = before.and_then(|(_, sample)| sample.counts) {
            for (task, counts) in sample.counts.iter().flat_map(|it| &it.tasks) {
                let traffic = counts.added_since(before.tasks.get(task));
                is_urgent |= self
                    .trial
                    .as_mut()
                    .is_some_and(|it| it.add(*task, counts.revision, &traffic, now));
                if let Some(step) = self.window.back_mut().filter(|_| traffic.requests > 0) {
                    let (_, sum) =
                        step.tasks.entry(*task).or_insert((counts.revision, Traffic::default()));
                    sum.add(&traffic);
                }
            }
        }
        let routes = sample.routes.take();
        *held = Some((now, sample));
        routes.is_some_and(|it| self.receive_routes(node, it, now)) || is_urgent
    }

    fn receive_routes(&mut self, node: NodeId, report: RouteReport, now: Timestamp) -> bool {
        let mut is_urgent = false;
        self.trial
            .iter_mut()
            .flat_map(|it| &mut it.replay)
            .for_each(|it| it.receive(node, &report, now));
        for (key, tally) in self.readers.entry(node).or_default().read(report) {
            is_urgent |= self.trial.as_mut().is_some_and(|it| it.add_route(&key, &tally, now));
            let side = Side::of(key.revision, self.compared).filter(|_| !key.is_replay);
            if let Some((step, side)) = self.window.back_mut().zip(side) {
                step.routes.add(&key.route, side, &tally);
            }
        }
        self.trial.as_mut().is_some_and(|it| it.advance_replay(now)) || is_urgent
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
        ends.map_or(Duration::ZERO, |(first, last)| last.since(first.from))
    }

    /// In parts, each of one task.
    pub fn requests(&self) -> impl Iterator<Item = (TaskId, RevisionNo, &Traffic)> {
        let parts = self.window.iter().flat_map(|it| &it.tasks);
        parts.map(|(task, (revision, traffic))| (*task, *revision, traffic))
    }

    /// The same requests by route, of the rollout's target and of the stable revision before it.
    pub fn routes(&self) -> ByRoute {
        let mut sum = ByRoute::default();
        for (route, sides) in self.window.iter().flat_map(|it| &it.routes.0) {
            sum.add(route, Side::New, &sides.new);
            sum.add(route, Side::Stable, &sides.stable);
        }
        sum
    }

    /// All that the gateways have counted of `stable`.
    pub fn route_baseline(&self, stable: RevisionNo) -> ByRoute {
        let (mut sum, totals) = (ByRoute::default(), self.readers.values());
        totals
            .flat_map(|it| it.totals(stable))
            .for_each(|(route, it)| sum.add(route, Side::Stable, it));
        sum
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
