//! The new revision beside the stable one, for people: what a `judge` question says of both.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ids::RevisionNo,
    policy::{Question, TrafficFacts},
    signals::{Answers, Evidence, Outcome, RouteFacts},
};

const ROUTES_SHOWN: usize = 20;
/// In standard deviations. Among a hundred routes, chance gives a difference this large to few.
const NOTABLE_DIFFERENCE: f64 = 2.5;
const NOTABLE_MS: f64 = 5.0;
/// A median of fewer requests says little.
const MEDIAN_REQUESTS: u64 = 5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Comparison {
    pub revision: RevisionNo,
    pub stable_revision: Option<RevisionNo>,
    /// Of all visitors' requests.
    pub visitors: RouteComparison,
    /// Of all replayed requests, if there were any.
    pub replayed: Option<RouteComparison>,
    /// The routes that differ, starting with the one that differs most.
    pub routes: Vec<RouteComparison>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RouteComparison {
    /// Such as `GET /users/*`. It is empty for a total, and `*` for the routes that are not listed.
    pub route: String,
    pub replayed: bool,
    pub new: Figures,
    pub stable: Figures,
    /// The stable revision has no task left, so its figures are from before the rollout.
    pub stable_is_earlier: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Figures {
    pub requests: u64,
    pub errors: u64,
    pub outcomes: BTreeMap<String, u64>,
    pub median_ms: Option<f64>,
    pub p90_ms: Option<f64>,
    /// Not for a total.
    pub mean_bytes: Option<u64>,
}

impl Figures {
    fn of_route(answers: &Answers) -> Self {
        let Answers { requests, median_ms, p90_ms, mean_bytes, .. } = *answers;
        let outcomes = answers.outcomes.iter();
        Self {
            errors: outcomes.clone().filter(|(it, _)| it.is_failure()).map(|(_, it)| it).sum(),
            outcomes: outcomes.map(|(it, count)| (it.to_string(), *count)).collect(),
            mean_bytes: Some(mean_bytes),
            requests,
            median_ms,
            p90_ms,
        }
    }

    fn total<'a>(traffic: &TrafficFacts, routes: impl Iterator<Item = &'a Answers>) -> Self {
        let mut outcomes = BTreeMap::<String, u64>::new();
        for (outcome, count) in routes.flat_map(|it| &it.outcomes) {
            *outcomes.entry(outcome.to_string()).or_default() += count;
        }
        let (median_ms, p90_ms) = (traffic.quantile_ms(0.5), traffic.quantile_ms(0.9));
        let TrafficFacts { requests, errors, .. } = *traffic;
        Self { requests, errors, outcomes, median_ms, p90_ms, mean_bytes: None }
    }
}

impl Comparison {
    /// `None` unless `question` is the JSON of a `judge` question that has counts.
    pub fn of(question: &str) -> Option<Self> {
        let Ok(Question::Judge(question)) = serde_json::from_str(question) else { return None };
        let evidence: Evidence = serde_json::from_str(&question.context.extra).ok()?;
        let total =
            |new: &TrafficFacts, stable: &TrafficFacts, routes: &[RouteFacts]| RouteComparison {
                route: String::new(),
                replayed: false,
                new: Figures::total(new, routes.iter().map(|it| &it.new)),
                stable: Figures::total(stable, routes.iter().map(|it| &it.stable)),
                stable_is_earlier: false,
            };
        let (new, stable) = (question.new.traffic?, question.stable.traffic.unwrap_or_default());
        let baseline =
            question.baseline.filter(|_| stable.requests == 0 && question.stable.healthy == 0);
        let mut visitors = total(&new, &stable, &evidence.routes);
        if let Some(earlier) = baseline {
            // The routes do not say what the outcomes of those requests were.
            (visitors.stable, visitors.stable_is_earlier) =
                (Figures::total(&earlier, [].iter()), true);
        }
        let replay = evidence.replay.filter(|it| !it.routes.is_empty());
        let replayed = replay.as_ref().map(|it| {
            let new = TrafficFacts::sum(it.by_age.iter().map(|it| &it.traffic));
            RouteComparison { replayed: true, ..total(&new, &it.stable, &it.routes) }
        });
        let live = evidence.routes.iter().map(|it| (it, false));
        let all = live.chain(replay.iter().flat_map(|it| &it.routes).map(|it| (it, true)));
        let mut routes = Vec::from_iter(all.filter_map(|(it, replayed)| compare(it, replayed)));
        routes.sort_by(|(a, _), (b, _)| b.total_cmp(a));
        let routes = routes.into_iter().take(ROUTES_SHOWN).map(|(_, it)| it).collect();
        let (revision, stable_revision) = (question.revision, question.stable_revision);
        Some(Self { revision, stable_revision, visitors, replayed, routes })
    }
}

/// With how much the two differ, if that is notable.
fn compare(facts: &RouteFacts, replayed: bool) -> Option<(f64, RouteComparison)> {
    let RouteFacts { route, new, stable, baseline, .. } = facts;
    let earlier = baseline.as_ref().filter(|_| stable.requests == 0);
    let stable = Some(earlier.unwrap_or(stable)).filter(|it| it.requests.min(new.requests) > 0)?;
    let outcomes = new.outcomes.keys().chain(stable.outcomes.keys()).filter(|it| it.is_notable());
    let difference = outcomes.map(|it| deviations(*it, new, stable)).fold(0.0, f64::max);
    let medians = new.median_ms.zip(stable.median_ms);
    let differs_in_time = new.requests.min(stable.requests) >= MEDIAN_REQUESTS
        && medians.is_some_and(|(a, b)| a.max(b) > 2.0 * a.min(b) && (a - b).abs() > NOTABLE_MS);
    // A replay that finds every route broken ends after a request or two to each.
    let is_opposite = replayed
        && new.outcomes.keys().all(|it| it.is_notable() && !stable.outcomes.contains_key(it));
    let comparison = || RouteComparison {
        route: route.clone(),
        replayed,
        new: Figures::of_route(new),
        stable: Figures::of_route(stable),
        stable_is_earlier: earlier.is_some(),
    };
    (difference >= NOTABLE_DIFFERENCE || differs_in_time || is_opposite)
        .then(|| (difference, comparison()))
}

/// How far apart the two rates of `outcome` are.
fn deviations(outcome: Outcome, a: &Answers, b: &Answers) -> f64 {
    let [(a, of_a), (b, of_b)] = [a, b].map(|it| {
        (
            it.outcomes.get(&outcome).map_or(0, |count| it.requests.min(*count)) as f64,
            it.requests as f64,
        )
    });
    let rate = (a + b) / (of_a + of_b);
    let variance = rate * (1.0 - rate) * (1.0 / of_a + 1.0 / of_b);
    if variance > 0.0 { (a / of_a - b / of_b).abs() / variance.sqrt() } else { 0.0 }
}

impl TrafficFacts {
    fn sum<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        for part in parts {
            (sum.requests, sum.errors) = (sum.requests + part.requests, sum.errors + part.errors);
            sum.latency.extend(part.latency.iter().cloned());
        }
        sum.latency.sort_by(|a, b| a.up_to_ms.total_cmp(&b.up_to_ms));
        sum
    }

    fn quantile_ms(&self, quantile: f64) -> Option<f64> {
        let mut left = self.latency.iter().map(|it| it.count as f64).sum::<f64>() * quantile;
        let reached = self.latency.iter().find(|it| {
            left -= it.count as f64;
            left <= 0.0
        });
        reached.map(|it| it.up_to_ms)
    }
}
