//! A rollout on a site with random traffic, counted as the mesh would count it.

use std::collections::BTreeMap;

use fastrand::Rng;
use mesh_policy::v2::{Age, Answers, Bucket, Replay, RoutePeriod, judge::Period};

use crate::*;

const AGES: [u64; 7] = [0, 50, 100, 200, 400, 800, 1600];

#[derive(Clone, Copy)]
pub struct Revision {
    /// The outcome that it gives in place of `ok`, how often, and on how many of the routes.
    pub fault: (&'static str, f64, usize),
    pub ms: f64,
    /// Its first so many requests take 150 ms longer.
    pub cold: u64,
    /// So many of the routes always take 150 ms longer.
    pub slow_routes: usize,
}

pub const PERFECT: Revision =
    Revision { fault: ("5xx", 0.0, 0), ms: 20.0, cold: 0, slow_routes: 0 };

pub fn answering(outcome: &'static str, rate: f64, routes: usize) -> Revision {
    Revision { fault: (outcome, rate, routes), ..PERFECT }
}

#[derive(Clone, Copy)]
pub struct Site {
    pub old: Revision,
    pub new: Revision,
    /// With none, there is only what they answered before.
    pub old_tasks: u32,
    pub per_second: f64,
    pub routes: usize,
    /// Every fifth route often gives a 404, a redirect or a 500, and scanners come in bursts.
    pub is_noisy: bool,
    pub replays: bool,
    /// From this second on, every request fails.
    pub outage: f64,
    pub settings: &'static str,
}

pub struct Ending {
    pub answer: Answer,
    pub seconds: f64,
    /// The answers that visitors got because of the new revision's fault, or its slowness.
    pub cost: u64,
}

struct Run {
    site: Site,
    random: Rng,
    question: Question,
    evidence: Evidence,
    seconds: f64,
    /// The current period's counts, by route.
    period: BTreeMap<usize, RoutePeriod>,
    /// By route, and whether they are of replays and of the new revision.
    latencies: BTreeMap<(usize, bool, bool), Traffic>,
    /// The requests that the new task has had, and those of them that were replayed.
    answered: u64,
    replayed: u64,
    cost: u64,
}

impl Site {
    pub fn of(old: Revision, new: Revision) -> Self {
        let (is_noisy, replays, settings) = Default::default();
        let (per_second, outage) = (200.0, f64::MAX);
        Self { old, new, old_tasks: 2, per_second, routes: 10, is_noisy, replays, outage, settings }
    }

    pub fn run(self, seed: u64) -> Ending {
        let (question, evidence, seconds, period, answered, replayed, cost) = Default::default();
        let random = Rng::with_seed(seed);
        let mut run = Run {
            site: self,
            random,
            question,
            evidence,
            seconds,
            period,
            latencies: BTreeMap::new(),
            answered,
            replayed,
            cost,
        };
        run.question.context.settings = self.settings.into();
        let settings = run.question.context.settings().unwrap();
        run.begin();
        loop {
            let answer = decide(&run.question, run.evidence.clone(), &settings);
            if answer.action != Action::Wait {
                return Ending { answer, seconds: run.seconds, cost: run.cost };
            }
            assert!(run.seconds < 10_000.0, "seed {seed} has no verdict: {}", answer.reason);
            run.follow(answer.share);
        }
    }
}

fn add(answers: &mut Answers, outcome: &str) {
    answers.requests += 1;
    *answers.outcomes.entry(outcome.into()).or_default() += 1;
}

fn add_latency(answers: &mut Answers, all: &mut Traffic, one: &Traffic) {
    all.add(one);
    (answers.median_ms, answers.p90_ms) = (all.quantile(0.5), all.quantile(0.9));
}

fn add_by_age(by_age: &mut Vec<Age>, answered: u64, one: &Traffic) {
    let after = AGES.into_iter().rfind(|it| *it <= answered).unwrap();
    if by_age.last().is_none_or(|it| it.after != after) {
        by_age.push(Age { after, ..Age::default() });
    }
    by_age.last_mut().unwrap().traffic.add(one);
}

impl Run {
    fn begin(&mut self) {
        let Site { routes, old_tasks, replays, .. } = self.site;
        (self.question.new.healthy, self.question.stable.healthy) = (1, old_tasks);
        self.question.new.traffic = Some(Traffic::default());
        let names = (0..routes).map(|it| format!("GET /page-{it}")).chain([Route::OTHERS.into()]);
        self.evidence.routes = names.map(|route| Route { route, ..Route::default() }).collect();
        for route in (0..1000).map(|it| it % routes) {
            let (outcome, one) = self.request(false, route);
            self.question.baseline.get_or_insert_default().add(&one);
            add(self.evidence.routes[route].baseline.get_or_insert_default(), outcome);
        }
        let sample = self.evidence.routes[..routes].to_vec();
        self.evidence.replay =
            replays.then(|| Replay { sampled: routes, routes: sample, ..Replay::default() });
    }

    fn request(&mut self, is_new: bool, route: usize) -> (&'static str, Traffic) {
        let (site, random) = (self.site, &mut self.random);
        let Revision { fault: (fault, rate, faulty), ms, cold, slow_routes } =
            if is_new { site.new } else { site.old };
        let noise = ["4xx", "3xx", "5xx"][route / 5 % 3];
        let outcome = match () {
            () if route == site.routes => "4xx",
            () if self.seconds > site.outage => "5xx",
            () if route < faulty && random.f64() < rate => fault,
            () if site.is_noisy && route % 5 == 4 && random.f64() < 0.3 => noise,
            () => "ok",
        };
        let usual = ms * if site.is_noisy && route % 10 == 3 { 8.0 } else { 1.0 };
        let delay = if is_new && self.answered < cold || route < slow_routes { 150.0 } else { 0.0 };
        let ms = delay + usual * (random.f64() + random.f64() + random.f64() - 1.5).exp();
        let bucket = Bucket { up_to_ms: 10f64.powf((ms.log10() * 10.0).ceil() / 10.0), count: 1 };
        let errors = Answers::FAILURES.contains(&outcome).into();
        self.answered += u64::from(is_new);
        (outcome, Traffic { requests: 1, errors, latency: vec![bucket] })
    }

    /// Until the policy is next asked.
    fn follow(&mut self, share: Option<f64>) {
        let is_replaying = self.evidence.replay.as_ref().is_some_and(|it| !it.over);
        let span = if is_replaying || self.site.per_second > 10.0 { 0.1 } else { 1.0 };
        let is_full = |it: &Period| it.seconds >= 30.0 && it.new.requests >= 100;
        if std::mem::replace(&mut self.question.share, share) != share
            || self.question.periods.last().is_none_or(is_full)
        {
            self.question.periods.push(Period::default());
            self.period.clear();
        }
        self.seconds += span;
        (self.evidence.seconds, self.question.periods.last_mut().unwrap().seconds) =
            (self.seconds, self.question.periods.last().unwrap().seconds + span);
        for _ in 0..(self.site.per_second * span + self.random.f64()) as usize {
            let route = self.random.usize(..self.site.routes);
            self.visit(route, share);
        }
        if self.site.is_noisy && self.random.f64() < self.site.per_second * span / 400.0 {
            (0..self.random.usize(..80)).for_each(|_| self.visit(self.site.routes, share));
        }
        (0..4).filter(|_| is_replaying).for_each(|_| self.replay());
    }

    fn visit(&mut self, route: usize, share: Option<f64>) {
        let is_new = self.site.old_tasks == 0 || self.random.f64() < share.unwrap_or(1.0);
        let (outcome, one) = self.request(is_new, route);
        let Self { question, evidence, site, latencies, .. } = self;
        let (index, facts) = (question.periods.len() - 1, &mut evidence.routes[route]);
        let own = self
            .period
            .entry(route)
            .or_insert_with(|| RoutePeriod { period: index, ..RoutePeriod::default() });
        let period = &mut question.periods[index];
        let (side, counts, answers) = match is_new {
            true => (&mut question.new, &mut period.new, [&mut facts.new, &mut own.new]),
            false => {
                (&mut question.stable, &mut period.stable, [&mut facts.stable, &mut own.stable])
            }
        };
        let traffic = side.traffic.get_or_insert_default();
        if is_new {
            add_by_age(&mut evidence.by_age, traffic.requests, &one);
            let is_faulty = outcome == site.new.fault.0 && route < site.new.fault.2;
            self.cost += u64::from(
                is_faulty || site.new.ms > 2.0 * site.old.ms || route < site.new.slow_routes,
            );
        }
        [traffic, counts].into_iter().for_each(|it| it.add(&one));
        add_latency(answers[0], latencies.entry((route, false, is_new)).or_default(), &one);
        answers.into_iter().for_each(|it| add(it, outcome));
        facts.periods.retain(|it| it.period != index && it.period + Route::PERIODS > index);
        let is_notable = [&own.new, &own.stable].iter().any(|it| it.count("ok") < it.requests);
        facts.periods.extend(is_notable.then(|| own.clone()));
    }

    fn replay(&mut self) {
        let notable = |it: &Answers| it.requests - it.count("ok");
        let turn = |it: &Route| {
            it.new.requests
                * if notable(&it.new) > 2 * notable(&it.stable) && it.new.requests < 64 {
                    1
                } else {
                    16
                }
        };
        let routes = &self.evidence.replay.as_ref().unwrap().routes;
        let route = (0..routes.len()).min_by_key(|it| turn(&routes[*it])).unwrap();
        let (new, stable) = (self.request(true, route), self.request(false, route));
        let replay = self.evidence.replay.as_mut().unwrap();
        add(&mut replay.routes[route].new, new.0);
        let all = self.latencies.entry((route, true, true)).or_default();
        add_latency(&mut replay.routes[route].new, all, &new.1);
        add_by_age(&mut replay.by_age, self.replayed, &new.1);
        if self.site.old_tasks > 0 {
            add(&mut replay.routes[route].stable, stable.0);
            let all = self.latencies.entry((route, true, false)).or_default();
            add_latency(&mut replay.routes[route].stable, all, &stable.1);
            replay.stable.add(&stable.1);
        }
        self.replayed += 1;
        replay.rounds = replay.routes.iter().map(|it| it.new.requests).min().unwrap();
        replay.over = self.replayed >= 2000;
    }
}
