//! Replaying sampled requests: which route a supervisor has replayed next, and by which gateway.
//!
//! The sample stays in the gateways. The supervisor knows only its routes, and its rounds limit the
//! rate for the whole mesh.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use super::{
    counts::Traffic,
    outcome::Outcome,
    route::{MAX_ROUTES, Route, section_of, section_sizes},
    route_meter::RouteReport,
    sides::{ByAge, ByRoute, Side},
    tally::Tally,
};
use crate::{ids::NodeId, model::ReplaySettings, time::Timestamp};

/// A round takes at least 100 ms.
const PER_ROUND: u32 = 4;
/// No more are ordered while this many have not ended.
const OUTSTANDING: u32 = 4;
const MAX_REQUESTS: u64 = 2000;
const MAX_REPLAY_TIME: Duration = Duration::from_secs(120);
/// After the first gateway has listed its routes, the others get this long.
const LISTING_TIME: Duration = Duration::from_secs(2);
/// And at least this long, as it takes a round or two to know which gateways there are.
const LEAST_LISTING_TIME: Duration = Duration::from_millis(300);
/// The judge is asked once a new task is healthy. This much later, the gateways know of that task.
const ROUTING_TIME: Duration = Duration::from_secs(3);
/// How much more often a route is replayed while the new revision does worse on it.
const SUSPECT_WEIGHT: u64 = 16;
const MAX_SUSPECT_REQUESTS: u64 = 64;

#[derive(Clone, Debug)]
pub struct Replay {
    pub settings: ReplaySettings,
    pub results: ByRoute,
    pub by_age: ByAge,
    pub stable: Traffic,
    /// When every route had been tried, or it was clear that the rest never would be.
    pub covered_at: Option<Timestamp>,
    /// When a gateway first knew of a new task.
    began_at: Option<Timestamp>,
    /// When the judge was first found to have answered.
    answered_at: Option<Timestamp>,
    routes: BTreeMap<Route, Source>,
    /// Those that serve the service.
    gateways: BTreeMap<NodeId, Gateway>,
    new_requests: u64,
}

#[derive(Clone, Debug, Default)]
struct Source {
    nodes: Vec<NodeId>,
    ordered: u64,
}

#[derive(Clone, Debug, Default)]
struct Gateway {
    has_listed: bool,
    /// It has not answered the last round, and so misses this one.
    is_awaited: bool,
    replaying: u32,
}

impl Replay {
    pub(super) fn new(settings: ReplaySettings) -> Self {
        let (results, by_age, stable, covered_at, began_at, answered_at) = Default::default();
        let (routes, gateways, new_requests) = Default::default();
        Self {
            settings,
            results,
            by_age,
            stable,
            covered_at,
            began_at,
            answered_at,
            routes,
            gateways,
            new_requests,
        }
    }

    /// Returns whether the sample has just been covered.
    pub(super) fn advance(&mut self, has_answer: bool, now: Timestamp) -> bool {
        if has_answer && now.since(*self.answered_at.get_or_insert(now)) >= ROUTING_TIME {
            self.began_at.get_or_insert(now);
        }
        let is_news = self.covered_at.is_none()
            && (self.is_over(now) || self.is_listed(now) && self.rounds() > 0);
        self.covered_at = self.covered_at.or(is_news.then_some(now));
        is_news
    }

    /// How often the least replayed route has been answered.
    pub fn rounds(&self) -> u64 {
        let answered = |route| self.results.0.get(route).map_or(0, |it| it.new.requests);
        self.routes.keys().map(answered).min().unwrap_or(0)
    }

    pub fn route_count(&self) -> usize {
        self.routes.len()
    }

    fn is_listed(&self, now: Timestamp) -> bool {
        let has_all = self.gateways.values().all(|it| it.has_listed);
        let time = if has_all { LEAST_LISTING_TIME } else { LISTING_TIME };
        self.began_at.is_some_and(|at| now.since(at) >= time)
    }

    /// Whether no more requests will be sent.
    pub fn is_over(&self, now: Timestamp) -> bool {
        self.is_listed(now) && self.routes.is_empty()
            || self.routes.values().map(|it| it.ordered).sum::<u64>() >= MAX_REQUESTS
            || self.began_at.is_some_and(|at| now.since(at) >= MAX_REPLAY_TIME)
    }

    pub(super) fn wants_list(&self, node: NodeId) -> bool {
        self.gateways.get(&node).is_none_or(|it| !it.has_listed)
    }

    /// The routes that each gateway replays in this round. Only `can_answer` nodes get any.
    pub(super) fn order(
        &mut self,
        can_answer: impl Fn(NodeId) -> bool,
        now: Timestamp,
    ) -> BTreeMap<NodeId, Vec<Route>> {
        let mut orders = BTreeMap::<_, Vec<_>>::new();
        self.gateways.retain(|node, _| can_answer(*node));
        let replaying = self.gateways.values().map(|it| it.replaying).fold(0, u32::saturating_add);
        let is_due = self.is_listed(now) && !self.is_over(now);
        let room = if is_due { OUTSTANDING.saturating_sub(replaying) } else { 0 };
        let is_free = |node: &&NodeId| {
            self.gateways.get(node).is_some_and(|it| it.has_listed && !it.is_awaited)
        };
        for _ in 0..room.min(PER_ROUND) {
            let turn = |route: &Route, source: &Source| {
                let result = self.results.0.get(route);
                let is_suspect = result
                    .is_some_and(|it| it.new.notable() > 2 * it.stable.notable())
                    && source.ordered < MAX_SUSPECT_REQUESTS;
                source.ordered * if is_suspect { 1 } else { SUSPECT_WEIGHT }
            };
            let offered = self.routes.iter_mut().filter_map(|(route, source)| {
                let (before, after) =
                    source.nodes.split_at(source.ordered as usize % source.nodes.len());
                let node = *after.iter().chain(before).find(is_free)?;
                Some((route, source, node))
            });
            let next = offered.min_by_key(|(route, source, _)| turn(route, source));
            let Some((route, source, node)) = next else { break };
            source.ordered += 1;
            orders.entry(node).or_default().push(route.clone());
        }
        self.gateways.values_mut().for_each(|it| it.is_awaited = true);
        orders
    }

    pub(super) fn receive(&mut self, node: NodeId, report: &RouteReport, now: Timestamp) {
        let gateway = self.gateways.entry(node).or_default();
        (gateway.replaying, gateway.is_awaited) = (report.replaying, false);
        let Some(routes) = &report.replayable else { return };
        gateway.has_listed = true;
        self.began_at.get_or_insert(now);
        for route in routes.iter().take(2 * MAX_ROUTES) {
            let nodes = &mut self.routes.entry(route.clone()).or_default().nodes;
            nodes.extend((!nodes.contains(&node)).then_some(node));
        }
        let surplus = self.routes.len().saturating_sub(MAX_ROUTES);
        let sizes = section_sizes(self.routes.keys());
        let mut routes = Vec::from_iter(self.routes.keys().cloned());
        routes.sort_by_cached_key(|it| Reverse(sizes[&section_of(it)]));
        routes.iter().take(surplus).for_each(|it| drop(self.routes.remove(it)));
    }

    pub(super) fn add(&mut self, route: &str, side: Side, tally: &Tally) {
        self.results.add(route, side, tally);
        let Tally { requests, latency, .. } = tally.clone();
        let traffic = Traffic { requests, errors: tally.count(Outcome::is_failure), latency };
        match side {
            Side::New => self.by_age.add(&mut self.new_requests, &traffic),
            Side::Stable => self.stable.add(&traffic),
        }
    }
}
