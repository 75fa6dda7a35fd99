//! Requests of the new and the stable revision, by route and by the age of the task.

use std::collections::BTreeMap;

use super::{
    counts::Traffic,
    route::{MAX_ROUTES, OTHER_ROUTES, Route},
    tally::Tally,
};
use crate::ids::RevisionNo;

/// How many requests a task has had before each of its ages.
const AGES: [u64; 9] = [0, 50, 100, 200, 400, 800, 1600, 3200, 6400];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    New,
    Stable,
}

impl Side {
    pub fn of(
        revision: RevisionNo,
        (new, stable): (RevisionNo, Option<RevisionNo>),
    ) -> Option<Self> {
        let stable = (Some(revision) == stable).then_some(Self::Stable);
        if revision == new { Some(Self::New) } else { stable }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Sides {
    pub new: Tally,
    pub stable: Tally,
}

impl Sides {
    pub fn of(&mut self, side: Side) -> &mut Tally {
        match side {
            Side::New => &mut self.new,
            Side::Stable => &mut self.stable,
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.new.add(&other.new);
        self.stable.add(&other.stable);
    }
}

/// Gateways may know different routes, so their sum needs a bound of its own.
#[derive(Clone, Debug, Default)]
pub struct ByRoute(pub BTreeMap<Route, Sides>);

impl ByRoute {
    pub fn add(&mut self, route: &str, side: Side, tally: &Tally) {
        let has_room = self.0.len() < 2 * MAX_ROUTES || self.0.contains_key(route);
        let route = if has_room { route } else { OTHER_ROUTES };
        self.0.entry(route.into()).or_default().of(side).add(tally);
    }
}

/// A revision's requests, by how many their task had answered before. That shows a warm-up.
#[derive(Clone, Debug, Default)]
pub struct ByAge(pub BTreeMap<u64, Traffic>);

impl ByAge {
    /// `answered` is the task's count, which this advances.
    pub fn add(&mut self, answered: &mut u64, traffic: &Traffic) {
        let age = AGES.into_iter().rfind(|it| it <= answered).unwrap_or(0);
        self.0.entry(age).or_default().add(traffic);
        *answered = answered.saturating_add(traffic.requests);
    }
}
