//! Sends a new revision a small share of the requests, or replayed ones, and rolls it back if it
//! fails more of them than the stable revision does, answers any route worse, or is much slower.

mod assets;
mod latency;
mod odds;
mod replay;
mod routes;
mod settings;
mod share;
#[cfg(test)]
mod tests;
mod wording;

use latency::Speed;
use mesh_policy::v2::{
    Evidence, Route, Traffic,
    judge::{Action, Answer, Question},
};
use odds::{Count, SUSPICIOUS, of_being_worse};
use replay::Verdict;
use settings::Settings;
use share::Pace;

mesh_policy::v2::export!(judge);
mesh_policy::extras::export_check!(Settings::read);

/// With fewer requests than this, `max_error_rate` is a better reference than the baseline.
const BASELINE_REQUESTS: u64 = 50;

fn judge(question: Question) -> Answer {
    match Settings::read(&question.context) {
        Ok(settings) => decide(&question, question.context.evidence(), &settings),
        Err(why) => {
            Answer::new(Action::Abort, format!("Invalid settings for regression-guard: {why}"))
        }
    }
}

/// Why the visitors' requests do not give a pass yet.
enum Doubt {
    MayBeWorse(String),
    Untried(String),
}

fn decide(question: &Question, mut evidence: Evidence, settings: &Settings) -> Answer {
    let is_warm = latency::since(&evidence.by_age, settings.warm_up).requests > 0;
    routes::excuse_waits(&mut evidence.routes, is_warm);
    evidence.replay.iter_mut().for_each(|it| routes::excuse_waits(&mut it.routes, true));
    let evidence = &evidence;
    if question.watch_left_ms.is_some() && question.new.failures > 0 {
        let reason = "The new revision's tasks are crashing or failing their health checks";
        return Answer::new(Action::Rollback, reason);
    }
    let pace = Pace::new(question, evidence, settings);
    let wait = |reason: String| Answer { share: pace.share(), ..Answer::new(Action::Wait, reason) };
    let so_far =
        |seen| format!("Waiting for traffic: {seen} of {} requests so far", settings.requests);
    let Some(new) = &question.new.traffic else {
        if question.passed {
            return Answer::new(Action::Pass, "The new revision has already passed");
        }
        let hint = "Only requests through the ingress or a port with `app_protocol: http` count";
        return wait(format!("{}. {hint}", so_far(0)));
    };
    let figures = figures(question, new);
    let doubt = match weigh_visitors(question, new, evidence, settings) {
        Err(fault) => return Answer::new(Action::Rollback, fault),
        Ok(_) if question.passed => return Answer::new(Action::Pass, figures),
        Ok(doubt) => doubt,
    };
    let replayed =
        evidence.replay.as_ref().map(|it| replay::judge(question, evidence, it, settings));
    let advice = match replayed {
        Some(Verdict::Rollback(reason)) => return Answer::new(Action::Rollback, reason),
        Some(Verdict::Wait(reason)) => return Answer::wait(question.share.unwrap_or(0.0), reason),
        Some(Verdict::Pass(reason)) if !matches!(doubt, Some(Doubt::MayBeWorse(_))) => {
            return Answer::new(Action::Pass, reason);
        }
        Some(Verdict::Pass(_)) => "The replayed requests were fine",
        Some(Verdict::None(why)) => why,
        None => "For a verdict within seconds, set `x-mesh.replay_requests`",
    };
    let answered = routes::telling_requests(new, &evidence.routes);
    match doubt {
        _ if answered < settings.requests => {
            let left = pace.seconds_left().map(|it| format!(", {}", wording::time_left(it)));
            let advice = pace
                .is_thin()
                .then(|| format!(". {advice}. `meshnode rollout promote` passes the release now"));
            wait(format!(
                "{}{}. {figures}{}",
                so_far(answered),
                left.unwrap_or_default(),
                advice.unwrap_or_default()
            ))
        }
        Some(Doubt::MayBeWorse(why) | Doubt::Untried(why)) => {
            wait(format!("Waiting for more traffic: {why}. {figures}"))
        }
        None => Answer::new(Action::Pass, figures),
    }
}

/// The reason for a rollback, or else any reason not to pass yet.
fn weigh_visitors(
    question: &Question,
    new: &Traffic,
    evidence: &Evidence,
    settings: &Settings,
) -> Result<Option<Doubt>, String> {
    let errors = errors(question, evidence, settings);
    let findings = routes::of_visitors(question, &evidence.routes, settings);
    let speed = latency::of_visitors(question, new, evidence, settings);
    let (figures, threshold) = (figures(question, new), settings.threshold());
    if errors >= threshold {
        let routes =
            (!findings.suspects.is_empty()).then(|| format!(". {}", wording::suspects(&findings)));
        return Err(format!(
            "The new revision fails more requests. {figures}{}",
            routes.unwrap_or_default()
        ));
    }
    if findings.evidence >= threshold {
        return Err(format!("The new revision answers worse. {}", wording::suspects(&findings)));
    }
    if let Some(reason) = assets::lost(&evidence.routes, settings) {
        return Err(reason);
    }
    Ok(match (speed, findings.suspects.first(), findings.untried) {
        (Speed::Slow, ..) => return Err(format!("The new revision is slower. {figures}")),
        (Speed::SlowOn(route), ..) => {
            return Err(format!("The new revision is slower. {}", wording::slowness(route)));
        }
        (Speed::WarmingUp, ..) => {
            Some(Doubt::MayBeWorse("the new revision is slow, and may still be warming up".into()))
        }
        _ if routes::telling_requests(new, &evidence.routes)
            >= settings.requests.saturating_mul(3) =>
        {
            None
        }
        (_, Some(route), _) => Some(Doubt::MayBeWorse(routes::describe(route))),
        _ if errors >= SUSPICIOUS
            || findings.is_inconclusive()
            || matches!(speed, Speed::MayBeSlow) =>
        {
            Some(Doubt::MayBeWorse("the new revision may be worse".into()))
        }
        (.., untried) => untried.map(|it| {
            Doubt::Untried(format!("the new revision has had no request to `{}`", it.route))
        }),
    })
}

fn errors(question: &Question, evidence: &Evidence, settings: &Settings) -> f64 {
    let count = |it: &Traffic| Count { bad: it.errors as f64, all: it.requests as f64 };
    let mut periods =
        Vec::from_iter(question.periods.iter().map(|it| (count(&it.new), count(&it.stable))));
    let mut first = 0;
    for route in evidence.routes.iter().filter(|it| settings.ignores(&it.route)) {
        // Its failures in earlier periods are not known, and so cannot be left out.
        first = periods.len().saturating_sub(Route::PERIODS);
        for own in &route.periods {
            let Some((new, stable)) = periods.get_mut(own.period) else { continue };
            new.bad = (new.bad - own.new.errors() as f64).max(0.0);
            stable.bad = (stable.bad - own.stable.errors() as f64).max(0.0);
        }
    }
    let assumed = Count { bad: 1000.0 * settings.max_error_rate, all: 1000.0 };
    let baseline = is_alone(question).then(|| baseline(question).map_or(assumed, count));
    of_being_worse(&periods[first..], baseline.unwrap_or_default())
}

/// Otherwise a period without the stable revision's requests is only a short one, and an outage in
/// it would be blamed on the new revision.
fn is_alone(question: &Question) -> bool {
    question.stable.healthy == 0
}

fn baseline(question: &Question) -> Option<&Traffic> {
    question.baseline.as_ref().filter(|it| it.requests >= BASELINE_REQUESTS)
}

fn figures(question: &Question, new: &Traffic) -> String {
    let live = |least| question.stable.traffic.as_ref().filter(|it| it.requests >= least);
    wording::compare(question, new, live(BASELINE_REQUESTS).or(baseline(question)).or(live(1)))
}
