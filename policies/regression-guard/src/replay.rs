//! Judging by replayed requests, before the new revision has had a visitor.

use mesh_policy::v2::{Evidence, Replay, Route, judge::Question};

use crate::{
    latency::{self, Speed},
    routes,
    settings::Settings,
    wording,
};

/// A pass needs this many answers to every route, and this many in all.
const ROUNDS: u64 = 3;
const REQUESTS: u64 = 100;

pub enum Verdict {
    Wait(String),
    Pass(String),
    Rollback(String),
    /// Only visitors can tell.
    None(&'static str),
}

pub fn judge(
    question: &Question,
    evidence: &Evidence,
    replay: &Replay,
    settings: &Settings,
) -> Verdict {
    let findings = routes::of_replays(question, &replay.routes, settings);
    let (speed, new) = (latency::of_replays(replay, settings), latency::since(&replay.by_age, 0));
    if findings.evidence >= settings.threshold() {
        let routes = wording::suspects(&findings);
        return Verdict::Rollback(format!(
            "The new revision answers replayed requests worse. {routes}"
        ));
    }
    let slowness = match speed {
        Speed::Slow => Some(wording::compare(question, &new, Some(&replay.stable))),
        Speed::SlowOn(route) => Some(wording::slowness(route)),
        _ => None,
    };
    if let Some(figures) = slowness {
        return Verdict::Rollback(format!(
            "The new revision answers replayed requests slower. {figures}"
        ));
    }
    let is_enough =
        replay.rounds >= ROUNDS && new.requests >= REQUESTS || replay.over && replay.rounds > 0;
    let is_clear = !findings.is_inconclusive() && matches!(speed, Speed::Fine);
    // In an outage both revisions fail alike, which shows nothing.
    let (served, unserved): (Vec<_>, Vec<_>) =
        routes::judged(&replay.routes, settings).partition(|it| routes::served(&it.new) > 0);
    let failed = unserved.iter().filter(|it| it.new.count("borrowed") == 0).count();
    let mostly_served = served.iter().filter(|it| it.new.errors() * 2 < it.new.requests).count();
    let has_worked = mostly_served > 0 && mostly_served * 2 >= served.len() + failed;
    match () {
        () if is_enough && is_clear && has_worked => {
            Verdict::Pass(basis(evidence, new.requests, &served, &unserved))
        }
        () if !replay.over => Verdict::Wait(format!(
            "Replaying requests{}: {} answered so far, of {} in the sample",
            if matches!(speed, Speed::WarmingUp) {
                " until the new revision has warmed up"
            } else {
                ""
            },
            new.requests,
            wording::count(replay.sampled, "route")
        )),
        () if replay.sampled == 0 => Verdict::None(
            "There was no request to replay; list some under `paths` in `x-mesh.replay_requests`",
        ),
        () => Verdict::None("The replayed requests gave no clear result"),
    }
}

fn basis(evidence: &Evidence, requests: u64, served: &[&Route], unserved: &[&Route]) -> String {
    let replayed = || evidence.replay.iter().flat_map(|it| &it.routes);
    let is_tried = |name: &str| {
        name == Route::OTHERS || replayed().any(|it| it.route == name && it.new.requests > 0)
    };
    let known = evidence.routes.iter().chain(replayed());
    let mut untried = Vec::from_iter(known.map(|it| &*it.route).filter(|it| !is_tried(it)));
    untried.sort_unstable();
    untried.dedup();
    let unserved = |words: &str, is_borrowed: bool| {
        let is_so =
            |it: &&&Route| it.new.requests > 0 && (it.new.count("borrowed") > 0) == is_borrowed;
        match Vec::from_iter(unserved.iter().filter(is_so).map(|it| &*it.route)) {
            routes if routes.is_empty() => String::new(),
            routes => format!(" {words} {}.", wording::some_of(&routes, 100)),
        }
    };
    let gaps = unserved("Neither revision serves", false)
        + &unserved("Only the stable one has the files sampled for", true);
    let mut tried = Vec::from_iter(served.iter().map(|it| &*it.route));
    tried.sort_unstable();
    let also = match untried.is_empty() {
        true => String::new(),
        false => format!(", and {}", wording::some_of(&untried, 200)),
    };
    format!(
        "The new revision answered {requests} replayed requests as the stable one does, to \
         {}.{gaps} Never tried: requests with a cookie, an authorization or a query, methods \
         besides GET and HEAD{also}",
        wording::some_of(&tried, 300)
    )
}
