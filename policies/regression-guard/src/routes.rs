//! Whether the new revision answers any route worse than the stable one does.

use mesh_policy::v2::{Answers, Route, Traffic, judge::Question};

use crate::{
    is_alone,
    odds::{Count, LogOdds, SUSPICIOUS, over_periods},
    settings::Settings,
};

/// Worst first. Each is tested together with all that are worse, so that an improvement, such as
/// from a 500 to a 404, is never taken for a regression.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Severity {
    Failed,
    Refused,
    Incomplete,
    Redirected,
}

const SEVERITIES: [Severity; 4] =
    [Severity::Failed, Severity::Refused, Severity::Incomplete, Severity::Redirected];
/// A route that the stable revision has had this often is worth waiting for.
const COMMON_ROUTE_REQUESTS: u64 = 10;
const BUSY_ROUTE_REQUESTS: u64 = 50;
/// For one route of many. Chance gives one of them `SUSPICIOUS` evidence in most rollouts.
const SUSPICIOUS_ROUTE: f64 = 10.0;
/// Earlier requests count as at most this many times the new revision's, as they were not shared
/// out at random.
const BASELINE_WEIGHT: f64 = 4.0;

fn severity(outcome: &str) -> Option<Severity> {
    match outcome {
        _ if Answers::FAILURES.contains(&outcome) => Some(Severity::Failed),
        _ if outcome == "4xx" || outcome.starts_with("grpc-") => Some(Severity::Refused),
        "empty" | "unfinished" | "overdue" | "abandoned" => Some(Severity::Incomplete),
        "3xx" => Some(Severity::Redirected),
        _ => None,
    }
}

/// The answers that are at least that bad.
fn count(answers: &Answers, least: Severity) -> Count {
    let bad = answers.outcomes.iter().filter(|(it, _)| severity(it).is_some_and(|it| it <= least));
    let bad: u64 = bad.map(|(_, count)| count).sum();
    Count { bad: bad.min(answers.requests) as f64, all: answers.requests as f64 }
}

/// How many got an answer that was neither a failure nor a refusal.
pub fn served(answers: &Answers) -> u64 {
    ["ok", "empty", "3xx", "session", "unfinished"]
        .map(|it| answers.count(it))
        .iter()
        .sum::<u64>()
        .min(answers.requests)
}

/// The requests that say something of the new revision, which a scanner's do not.
pub fn telling_requests(new: &Traffic, routes: &[Route]) -> u64 {
    let others = routes.iter().find(|it| it.route == Route::OTHERS);
    new.requests.saturating_sub(others.map_or(0, |it| it.new.count("4xx")))
}

/// A cold task keeps its first clients waiting, and some of those leave. So that counts only once
/// the revision `is_warm`, and on a route where it happens to most requests.
pub fn excuse_waits(routes: &mut [Route], is_warm: bool) {
    const WAITS: [&str; 2] = ["overdue", "abandoned"];
    for Route { new, periods, .. } in routes {
        if !is_warm || WAITS.iter().all(|it| new.count(it) * 2 < new.requests) {
            for answers in periods.iter_mut().map(|it| &mut it.new).chain([new]) {
                answers.outcomes.retain(|it, _| !WAITS.contains(&&**it));
            }
        }
    }
}

#[derive(Default)]
pub struct Findings<'a> {
    pub evidence: f64,
    /// The routes that look worse, starting with the worst.
    pub suspects: Vec<&'a Route>,
    /// A common route that the new revision has not had yet.
    pub untried: Option<&'a Route>,
}

impl Findings<'_> {
    pub fn is_inconclusive(&self) -> bool {
        self.evidence >= SUSPICIOUS || !self.suspects.is_empty()
    }
}

/// Visitors' requests, period by period.
pub fn of_visitors<'a>(
    question: &Question,
    routes: &'a [Route],
    settings: &Settings,
) -> Findings<'a> {
    let is_unpaired = |index: usize| question.periods[index].stable.requests == 0;
    let has_served = routes.iter().any(|it| served(&it.new) > 0);
    let findings = weigh(routes, settings, question.periods.len(), |route, least, odds| {
        let (mut alone, mut last) = (Count::default(), None);
        for it in route.periods.iter().filter(|it| it.period < question.periods.len()) {
            match is_unpaired(it.period) {
                true => {
                    alone += count(&it.new, least);
                    last = Some(it.period);
                }
                false => {
                    odds[it.period] += LogOdds::of(count(&it.new, least), count(&it.stable, least))
                }
            }
        }
        last.into_iter()
            .for_each(|at| odds[at] += against_baseline(question, route, alone, least, has_served));
    });
    let is_untried =
        |it: &&Route| it.new.requests == 0 && it.stable.requests >= COMMON_ROUTE_REQUESTS;
    Findings { untried: judged(routes, settings).find(is_untried), ..findings }
}

/// Both revisions got the same requests. What the stable one also gets wrong now and then is noise.
pub fn of_replays<'a>(
    question: &Question,
    routes: &'a [Route],
    settings: &Settings,
) -> Findings<'a> {
    let has_served = routes.iter().any(|it| served(&it.new) > 0);
    weigh(routes, settings, 1, |route, least, odds| {
        let new = count(&route.new, least);
        odds[0] = match route.stable.requests {
            0 => against_baseline(question, route, new, least, has_served),
            _ => LogOdds::of(new, count(&route.stable, least)),
        };
    })
}

/// Requests with no route of their own are mostly scanners'. Their failures still count as errors.
pub fn judged<'a>(routes: &'a [Route], settings: &Settings) -> impl Iterator<Item = &'a Route> {
    routes.iter().filter(|it| it.route != Route::OTHERS && !settings.ignores(&it.route))
}

/// Half of the prior is on all routes being worse, and half on any one of them.
fn weigh<'a>(
    routes: &'a [Route],
    settings: &Settings,
    periods: usize,
    odds_of: impl Fn(&Route, Severity, &mut [LogOdds]),
) -> Findings<'a> {
    let routes = judged(routes, settings).filter(|it| it.new.requests > 0);
    let mut routes = Vec::from_iter(routes.map(|it| (it, 0.0)));
    let weight =
        |odds: &[LogOdds]| over_periods(odds, |_| LogOdds::default()) / SEVERITIES.len() as f64;
    let mut of_all = 0.0;
    for least in SEVERITIES {
        let mut sum = vec![LogOdds::default(); periods];
        for (route, evidence) in &mut routes {
            let mut odds = vec![LogOdds::default(); periods];
            odds_of(route, least, &mut odds);
            *evidence += weight(&odds);
            sum.iter_mut().zip(odds).for_each(|(sum, odds)| *sum += odds);
        }
        of_all += weight(&sum);
    }
    let of_any = routes.iter().map(|(_, it)| it).sum::<f64>() / routes.len().max(1) as f64;
    let evidence = (of_all + of_any) / 2.0;
    // If all are worse, no single route need have much evidence.
    let least = if evidence >= settings.threshold() { 1.1 } else { SUSPICIOUS_ROUTE };
    routes.retain(|(route, evidence)| *evidence >= least || has_never_worked(route));
    routes.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    Findings { evidence, suspects: routes.into_iter().map(|(it, _)| it).collect(), untried: None }
}

/// A rare route may have had one or two requests, which prove nothing even if all went wrong.
fn has_never_worked(route: &Route) -> bool {
    SEVERITIES.into_iter().any(|least| {
        let (new, stable) = (count(&route.new, least), count(&route.stable, least));
        new.bad == new.all && stable.all >= 3.0 && stable.bad == 0.0
    })
}

/// For when the stable revision has no task left. One client can change a route's mix of answers
/// at any time, so this finds only a route that mostly goes wrong.
fn against_baseline(
    question: &Question,
    route: &Route,
    new: Count,
    least: Severity,
    has_served: bool,
) -> LogOdds {
    let Some(baseline) = &route.baseline else { return LogOdds::default() };
    let was_failing = question.baseline.as_ref().is_some_and(|it| it.errors * 10 > it.requests);
    // A scanner, or an old page, can ask for any number of ids and files that do not exist. That
    // does not explain a revision that serves nothing at all, on a route that has been busy.
    let is_explained =
        has_served || route.route.contains("*.") || served(baseline) < BUSY_ROUTE_REQUESTS;
    let may_be_missing = route.route.contains('*')
        && least > Severity::Failed
        && route.new.count("4xx") > 0
        && is_explained;
    if !is_alone(question) || was_failing || may_be_missing || new.bad * 2.0 < new.all {
        return LogOdds::default();
    }
    let Count { bad, all } = count(baseline, least);
    let scale = (BASELINE_WEIGHT * new.all / all).min(1.0);
    LogOdds::of(new, Count { bad: bad * scale, all: all * scale })
}

/// Both revisions' counts of the outcome that has grown most.
pub fn describe(route: &Route) -> String {
    let stable = route.baseline.as_ref().filter(|_| route.stable.requests == 0);
    let (new, stable) = (&route.new, stable.unwrap_or(&route.stable));
    let growth = |outcome: &str| {
        let rate = |it: &Answers| it.count(outcome) as f64 / it.requests.max(1) as f64;
        rate(new) - rate(stable)
    };
    let bad = new.outcomes.keys().filter(|it| severity(it).is_some());
    let outcome = bad.max_by(|a, b| growth(a).total_cmp(&growth(b))).map_or("5xx", |it| it);
    let words = match outcome {
        "no-answer" => "got no answer".into(),
        "broken" => "got an answer that broke off".into(),
        "unfinished" => "got an answer that did not end".into(),
        "overdue" => "had no answer after 5 s".into(),
        "abandoned" => "were given up by their clients".into(),
        "empty" => "got an empty 200".into(),
        "3xx" => "got a redirect".into(),
        other => match other.strip_prefix("grpc-") {
            Some(status) => format!("ended with {}", status.to_uppercase().replace('-', "_")),
            None => format!("got a {other}"),
        },
    };
    format!(
        "{} of {} requests to `{}` {words}, against {} of {} on the stable revision",
        new.count(outcome),
        new.requests,
        route.route,
        stable.count(outcome),
        stable.requests
    )
}
