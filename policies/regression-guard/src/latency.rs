//! Whether the new revision is much slower than the stable one, even after it has warmed up.

use mesh_policy::v2::{Age, Evidence, Replay, Route, Traffic, judge::Question};

use crate::{
    BASELINE_REQUESTS, is_alone,
    odds::{Count, SUSPICIOUS, of_being_worse},
    routes::judged,
    settings::Settings,
};

/// A smaller difference is noise, however large it is in relative terms.
const NOTICEABLE_MS: f64 = 5.0;
const QUANTILES: [f64; 2] = [0.5, 0.9];
/// It takes this many requests after the warm-up to tell that slowness has faded.
const WARM_REQUESTS: u64 = 50;
/// A median of this much is no cold cache, and the visitors should not wait for a warm-up.
const HUNG_MS: f64 = 5000.0;
/// Each revision's requests to one route, for its slowness to be suspected, and to be certain.
const ROUTE_REQUESTS: (u64, u64) = (3, 40);

#[derive(Clone, Copy)]
pub enum Speed<'a> {
    Fine,
    MayBeSlow,
    /// It is slow so far, and no task is warm yet.
    WarmingUp,
    Slow,
    SlowOn(&'a Route),
}

pub fn of_visitors<'a>(
    question: &Question,
    new: &Traffic,
    Evidence { by_age, routes, .. }: &'a Evidence,
    settings: &Settings,
) -> Speed<'a> {
    let baseline = question.baseline.as_ref().filter(|it| it.requests >= BASELINE_REQUESTS);
    // Take typical latencies from live traffic as well as the baseline. If the stable revision has
    // slowed down, both revisions exceed the baseline's, which then cannot tell them apart.
    let stable = question.stable.traffic.as_ref();
    let earlier = baseline.filter(|_| stable.is_none_or(|it| it.requests < BASELINE_REQUESTS));
    let (typical, baseline) =
        (stable.into_iter().chain(earlier), baseline.filter(|_| is_alone(question)));
    let test = Test { typical: typical.collect(), baseline, settings };
    let periods = Vec::from_iter(question.periods.iter().map(|it| (&it.new, &it.stable)));
    let reference = earlier.or(stable).cloned().unwrap_or_default();
    // A question that was recorded without ages is judged by all of its requests.
    let warm = if by_age.is_empty() { new.clone() } else { since(by_age, settings.warm_up) };
    let overall = test.conclude(test.evidence(&periods), new, &warm, &reference);
    test.with_routes(overall, routes, new, &warm)
}

pub fn of_replays<'a>(replay: &'a Replay, settings: &Settings) -> Speed<'a> {
    let test = Test { typical: vec![&replay.stable], baseline: None, settings };
    let (new, warm) = (since(&replay.by_age, 0), since(&replay.by_age, settings.warm_up));
    let overall =
        test.conclude(test.evidence(&[(&new, &replay.stable)]), &new, &warm, &replay.stable);
    test.with_routes(overall, &replay.routes, &new, &warm)
}

/// The requests to tasks that had already answered so many.
pub fn since(by_age: &[Age], answered: u64) -> Traffic {
    let mut sum = Traffic::default();
    by_age.iter().filter(|it| it.after >= answered).for_each(|it| sum.add(&it.traffic));
    sum
}

struct Test<'a> {
    /// The stable revision's traffic, to take typical latencies from.
    typical: Vec<&'a Traffic>,
    baseline: Option<&'a Traffic>,
    settings: &'a Settings,
}

impl Test<'_> {
    fn conclude(
        &self,
        overall: f64,
        new: &Traffic,
        warm: &Traffic,
        stable: &Traffic,
    ) -> Speed<'static> {
        let is_slow = overall >= self.settings.threshold();
        let hangs = new.requests >= WARM_REQUESTS.min(self.settings.requests)
            && new.quantile(0.5).is_some_and(|it| it >= HUNG_MS);
        // The test is cautious, so a few requests can be far too slow and still prove nothing.
        let looks_slow = |it: &Traffic| {
            it.quantile(0.5)
                .zip(stable.quantile(0.5))
                .is_some_and(|(own, usual)| own > self.limit(usual))
        };
        if overall < SUSPICIOUS && !looks_slow(new) {
            return Speed::Fine;
        }
        match self.evidence(&[(warm, stable)]) {
            evidence if is_slow && (hangs || evidence >= self.settings.threshold()) => Speed::Slow,
            _ if is_slow && warm.requests < WARM_REQUESTS => Speed::WarmingUp,
            evidence
                if evidence >= SUSPICIOUS || warm.requests < WARM_REQUESTS || looks_slow(warm) =>
            {
                Speed::MayBeSlow
            }
            _ => Speed::Fine,
        }
    }

    /// A route is slow if its median is over the limit for the stable revision's 90th percentile.
    /// Routes are not counted by age, so that is certain only once four requests of five were warm.
    fn with_routes<'a>(
        &self,
        overall: Speed<'a>,
        routes: &'a [Route],
        all: &Traffic,
        warm: &Traffic,
    ) -> Speed<'a> {
        let requests = |it: &Route| it.new.requests.min(it.stable.requests);
        let is_slow = |it: &&Route| {
            let times = it.new.median_ms.zip(it.stable.p90_ms);
            requests(it) >= ROUTE_REQUESTS.0
                && times.is_some_and(|(own, usual)| own > self.limit(usual))
        };
        let slowest = judged(routes, self.settings).filter(is_slow).max_by_key(|it| requests(it));
        let is_warm = warm.requests * 5 >= all.requests * 4;
        match (overall, slowest) {
            (Speed::Slow | Speed::WarmingUp, _) | (_, None) => overall,
            (_, Some(it)) if is_warm && requests(it) >= ROUTE_REQUESTS.1 => Speed::SlowOn(it),
            _ => Speed::MayBeSlow,
        }
    }

    fn limit(&self, usual: f64) -> f64 {
        (usual * self.settings.slowdown).max(usual + NOTICEABLE_MS)
    }

    /// That the new revision exceeds `slowdown` times a typical latency more often than the stable
    /// revision exceeds that latency itself.
    fn evidence(&self, periods: &[(&Traffic, &Traffic)]) -> f64 {
        let count = |it: &Traffic, ms| Count {
            bad: it.slower_than(ms) as f64,
            all: it.slower_than(0.0) as f64,
        };
        let at = |usual: f64| {
            let slow = self.limit(usual);
            let periods =
                periods.iter().map(|(new, stable)| (count(new, slow), count(stable, usual)));
            let baseline = self.baseline.map(|it| count(it, usual)).unwrap_or_default();
            of_being_worse(&Vec::from_iter(periods), baseline)
        };
        let times = self.typical.iter().flat_map(|it| QUANTILES.map(|part| it.quantile(part)));
        let evidence = Vec::from_iter(times.flatten().map(at));
        evidence.iter().sum::<f64>() / evidence.len().max(1) as f64
    }
}
