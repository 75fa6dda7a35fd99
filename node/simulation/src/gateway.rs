//! A node's gateway, for one service: it counts requests, remembers their routes, and replays them.

use std::collections::BTreeSet;

use mesh_core::{
    model::Task,
    signals::{
        Attempt, Counts, Meter, Outcome, ReplayOrder, Route, RouteMeter, RouteReport, route_of,
    },
    time::Timestamp,
};

#[derive(Default)]
pub struct Gateway {
    by_task: Meter,
    pub by_route: RouteMeter,
    /// The paths that have succeeded.
    sample: BTreeSet<String>,
}

impl Gateway {
    pub fn record(&mut self, task: &Task, path: &str, attempt: Attempt, now: Timestamp) {
        self.by_task.record(task.id, task.revision, attempt, now);
        self.by_route.record(&route(path), task.revision, attempt, now);
        if attempt.outcome == Some(Outcome::Ok) && !self.sample.contains(path) {
            self.sample.insert(path.into());
        }
    }

    pub fn read(&self, after: Timestamp, now: Timestamp) -> (Counts, RouteReport) {
        (self.by_task.counts(), self.by_route.report(after, now))
    }

    /// Each path that it could replay, with its route.
    pub fn replayable(&self, order: &ReplayOrder) -> Vec<(Route, String)> {
        let paths = self.sample.iter().chain(&order.settings.paths);
        paths.filter(|it| !order.settings.excludes(it)).map(|it| (route(it), it.clone())).collect()
    }
}

fn route(path: &str) -> Route {
    route_of("GET", path, false)
}
