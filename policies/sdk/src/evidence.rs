//! The counts by route and outcome that are in `context.extra`.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};

use crate::v2::{Bucket, Context, Traffic};

/// For `judge`, it covers the rollout. For `on-failure`, `pace` and `scale`, it has only the
/// `routes` of the last 10 s.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Evidence {
    /// Those on which the revisions differ most come first.
    pub routes: Vec<Route>,
    /// Since the judge's first answer.
    pub seconds: f64,
    pub by_age: Vec<Age>,
    /// With `x-mesh.replay_requests`, until the revision has passed.
    pub replay: Option<Replay>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Route {
    /// Such as `GET /users/*`, or [`Route::OTHERS`].
    pub route: String,
    pub new: Answers,
    pub stable: Answers,
    /// The stable revision's answers ever since it started, if it has none to compare with.
    pub baseline: Option<Answers>,
    /// Of the last [`Route::PERIODS`] in which it had requests, those with an outcome besides `ok`,
    /// `borrowed` and `session`.
    pub periods: Vec<RoutePeriod>,
}

impl Route {
    /// The requests that have no route of their own, such as a scanner's.
    pub const OTHERS: &str = "*";
    pub const PERIODS: usize = 6;
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct RoutePeriod {
    /// An index into the question's `periods`.
    pub period: usize,
    pub new: Answers,
    pub stable: Answers,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Answers {
    pub requests: u64,
    /// By a name such as `ok`, `empty`, `4xx`, `broken` or `grpc-internal`.
    pub outcomes: BTreeMap<String, u64>,
    /// Until the head of the response. A period has none of these four.
    pub median_ms: Option<f64>,
    pub p90_ms: Option<f64>,
    pub mean_bytes: u64,
    /// From the head to the end of the body.
    pub mean_body_ms: u64,
}

impl Answers {
    /// The outcomes that a [`Traffic`] counts as `errors`.
    pub const FAILURES: [&str; 9] = [
        "5xx",
        "no-answer",
        "broken",
        "grpc-unknown",
        "grpc-deadline-exceeded",
        "grpc-unimplemented",
        "grpc-internal",
        "grpc-unavailable",
        "grpc-data-loss",
    ];

    pub fn count(&self, outcome: &str) -> u64 {
        self.outcomes.get(outcome).copied().unwrap_or(0)
    }

    pub fn errors(&self) -> u64 {
        Self::FAILURES.iter().map(|it| self.count(it)).sum()
    }
}

/// The requests that reached a new task once it had answered `after` others, up to the next age.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Age {
    pub after: u64,
    #[serde(deserialize_with = "traffic")]
    pub traffic: Traffic,
}

/// Each replayed request goes to both revisions. None of them is in any other count.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Replay {
    /// No more will be sent.
    pub over: bool,
    /// How many routes the sample has.
    pub sampled: usize,
    /// How often each of those has been answered at least.
    pub rounds: u64,
    pub routes: Vec<Route>,
    pub by_age: Vec<Age>,
    #[serde(deserialize_with = "traffic")]
    pub stable: Traffic,
}

impl Context {
    /// Empty if no gateway has counted a request.
    pub fn evidence(&self) -> Evidence {
        serde_json::from_str(&self.extra).unwrap_or_default()
    }
}

fn traffic<'de, D: Deserializer<'de>>(from: D) -> Result<Traffic, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Json {
        requests: u64,
        errors: u64,
        latency: Vec<JsonBucket>,
    }
    #[derive(Deserialize)]
    struct JsonBucket {
        up_to_ms: f64,
        count: u64,
    }
    let Json { requests, errors, latency } = Json::deserialize(from)?;
    let latency = latency.into_iter().map(|it| Bucket { up_to_ms: it.up_to_ms, count: it.count });
    Ok(Traffic { requests, errors, latency: latency.collect() })
}
