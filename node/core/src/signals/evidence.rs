//! The counts by route, as policies get them in `context.extra`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    outcome::Outcome,
    replay::Replay,
    route::{OTHER_ROUTES, Route},
    sides::{ByAge, ByRoute, Sides},
    tally::Tally,
    trial::Trial,
};
use crate::{policy::TrafficFacts, time::Timestamp};

/// For each list of routes. A question is recorded with its answer.
const MAX_BYTES: usize = 48 << 10;
const PERIODS_PER_ROUTE: usize = 6;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    #[serde(skip_serializing_if = "is_default")]
    pub routes: Vec<RouteFacts>,
    /// Since the judge's first answer.
    #[serde(skip_serializing_if = "is_default")]
    pub seconds: f64,
    #[serde(skip_serializing_if = "is_default")]
    pub by_age: Vec<AgeFacts>,
    #[serde(skip_serializing_if = "is_default")]
    pub replay: Option<ReplayFacts>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteFacts {
    pub route: Route,
    pub new: Answers,
    pub stable: Answers,
    /// The stable revision's answers ever since it started, if it has none to compare with.
    #[serde(skip_serializing_if = "is_default")]
    pub baseline: Option<Answers>,
    /// Only those in which either revision had a [notable](Outcome::is_notable) outcome.
    #[serde(skip_serializing_if = "is_default")]
    pub periods: Vec<RoutePeriod>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RoutePeriod {
    /// An index into the question's `periods`.
    pub period: usize,
    pub new: Answers,
    pub stable: Answers,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Answers {
    pub requests: u64,
    pub outcomes: BTreeMap<Outcome, u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub median_ms: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub p90_ms: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub mean_bytes: u64,
    /// From the head of a response to the end of its body.
    #[serde(skip_serializing_if = "is_default")]
    pub mean_body_ms: u64,
}

/// The requests that reached a new task once it had answered `after` others, up to the next age.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AgeFacts {
    pub after: u64,
    pub traffic: TrafficFacts,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ReplayFacts {
    pub over: bool,
    /// How many routes the sample has, and how often each has been answered at least.
    pub sampled: usize,
    pub rounds: u64,
    pub routes: Vec<RouteFacts>,
    pub by_age: Vec<AgeFacts>,
    pub stable: TrafficFacts,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Answers {
    fn counts(tally: &Tally) -> Self {
        Self { requests: tally.requests, outcomes: tally.outcomes.clone(), ..Self::default() }
    }

    fn of(tally: &Tally) -> Self {
        Self {
            median_ms: tally.latency.quantile_ms(0.5),
            p90_ms: tally.latency.quantile_ms(0.9),
            mean_bytes: tally.body_bytes / tally.requests.max(1),
            mean_body_ms: tally.body_micros / tally.requests.max(1) / 1000,
            ..Self::counts(tally)
        }
    }
}

impl Evidence {
    pub fn of_routes(routes: &ByRoute) -> Self {
        Self { routes: describe(rows(routes, &ByRoute::default())), ..Self::default() }
    }

    /// The stable side of `baseline` has that revision's totals.
    pub fn of_trial(trial: &Trial, baseline: &ByRoute, now: Timestamp) -> Self {
        let mut live = rows(&trial.routes, baseline);
        // Routes that nobody has asked for since the rollout began.
        for (route, sides) in &baseline.0 {
            let unvisited = || Row { baseline: Some(sides.stable.clone()), ..Row::default() };
            live.entry(route.clone()).or_insert_with(unvisited);
        }
        for (index, period) in trial.periods.iter().enumerate().rev() {
            for (route, sides) in &period.routes.0 {
                let Some(row) = live.get_mut(route) else { continue };
                row.periods.insert(index, sides.clone());
                if period.stable.requests == 0 && row.baseline.is_none() {
                    row.baseline = baseline.0.get(route).map(|it| it.stable.clone());
                }
            }
        }
        let replay = |it: &Replay| ReplayFacts {
            over: it.is_over(now),
            sampled: it.route_count(),
            rounds: it.rounds(),
            routes: describe(rows(&it.results, baseline)),
            by_age: ages(&it.by_age),
            stable: it.stable.facts(),
        };
        Self {
            routes: describe(live),
            seconds: trial.answered_at.map_or(0.0, |at| now.since(at).as_secs_f64()),
            by_age: ages(&trial.by_age),
            replay: trial.replay.as_ref().map(replay),
        }
    }

    pub fn to_json(&self) -> String {
        serde_json::json!(self).to_string()
    }
}

fn ages(by_age: &ByAge) -> Vec<AgeFacts> {
    by_age.0.iter().map(|(&after, it)| AgeFacts { after, traffic: it.facts() }).collect()
}

#[derive(Default)]
struct Row {
    totals: Sides,
    baseline: Option<Tally>,
    periods: BTreeMap<usize, Sides>,
}

fn rows(routes: &ByRoute, baseline: &ByRoute) -> BTreeMap<Route, Row> {
    let row = |(route, totals): (&Route, &Sides)| {
        let baseline = baseline.0.get(route).filter(|_| totals.stable.requests == 0);
        let baseline = baseline.map(|it| it.stable.clone());
        (route.clone(), Row { totals: totals.clone(), baseline, periods: BTreeMap::new() })
    };
    routes.0.iter().map(row).collect()
}

impl Row {
    /// How many more notable outcomes the new revision has than the stable one's rate would give.
    fn excess(&self) -> f64 {
        let Sides { new, stable } = &self.totals;
        let stable = self.baseline.as_ref().filter(|_| stable.requests == 0).unwrap_or(stable);
        let rate = stable.notable() as f64 / stable.requests.max(1) as f64;
        new.notable() as f64 - rate * new.requests as f64
    }

    fn facts(&self, route: &str) -> RouteFacts {
        let is_notable = |it: &Sides| it.new.notable() + it.stable.notable() > 0;
        let latest = self.periods.iter().rev().take(PERIODS_PER_ROUTE).rev();
        let periods = latest.filter(|(_, it)| is_notable(it)).map(|(&period, it)| RoutePeriod {
            period,
            new: Answers::counts(&it.new),
            stable: Answers::counts(&it.stable),
        });
        RouteFacts {
            route: route.into(),
            new: Answers::of(&self.totals.new),
            stable: Answers::of(&self.totals.stable),
            baseline: self.baseline.as_ref().map(Answers::of),
            periods: periods.collect(),
        }
    }
}

/// The routes on which the revisions differ most come first, and then the busiest. Those that do
/// not fit are added to [`OTHER_ROUTES`], which is last.
fn describe(mut rows: BTreeMap<Route, Row>) -> Vec<RouteFacts> {
    let mut other = rows.remove(OTHER_ROUTES);
    let mut rows = Vec::from_iter(rows);
    let requests = |it: &Row| it.totals.new.requests + it.totals.stable.requests;
    rows.sort_by(|(_, a), (_, b)| {
        b.excess().abs().total_cmp(&a.excess().abs()).then(requests(b).cmp(&requests(a)))
    });
    let (mut listed, mut bytes) = (Vec::new(), 0);
    for (route, row) in rows {
        if bytes < MAX_BYTES {
            let facts = row.facts(&route);
            bytes += serde_json::to_string(&facts).map_or(0, |it| it.len());
            listed.push(facts);
        } else {
            let other = other.get_or_insert_default();
            other.totals.add(&row.totals);
            row.periods.iter().for_each(|(at, it)| other.periods.entry(*at).or_default().add(it));
        }
    }
    listed.extend(other.map(|it| it.facts(OTHER_ROUTES)));
    listed
}
