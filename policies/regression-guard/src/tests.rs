//! Rollouts at 200 requests a second, in which the policy looks ten times a second.

use fastrand::Rng;
use mesh_policy::v2::{Bucket, judge::Period};

use super::*;

#[derive(Clone, Copy)]
struct Revision {
    errors: f64,
    ms: f64,
}

const PERFECT: Revision = Revision { errors: 0.0, ms: 20.0 };
const FLAWED: Revision = Revision { errors: 0.03, ..PERFECT };

struct Rollout {
    old: Revision,
    new: Revision,
    /// With none, there is only what they answered before.
    old_tasks: u32,
    /// From this second on, every request fails.
    outage: f64,
}

struct Ending {
    action: Action,
    seconds: f64,
    failed: u64,
}

fn request(revision: Revision, random: &mut Rng) -> Traffic {
    let ms = revision.ms * (random.f64() + random.f64() + random.f64() - 1.5).exp();
    let bucket = Bucket { up_to_ms: 10f64.powf((ms.log10() * 10.0).ceil() / 10.0), count: 1 };
    Traffic { requests: 1, errors: (random.f64() < revision.errors).into(), latency: vec![bucket] }
}

impl Rollout {
    fn of(old: Revision, new: Revision) -> Self {
        Self { old, new, old_tasks: 2, outage: f64::MAX }
    }

    fn run(&self, seed: u64) -> Ending {
        let (mut random, mut question) = (Rng::with_seed(seed), Question::default());
        (question.new.healthy, question.stable.healthy) = (1, self.old_tasks);
        (0..1000).for_each(|_| {
            question.baseline.get_or_insert_default().add(&request(self.old, &mut random))
        });
        for seconds in (0..600).map(|tick| f64::from(tick) / 10.0) {
            let answer = judge(question.clone());
            if answer.action != Action::Wait {
                return Ending {
                    action: answer.action,
                    seconds,
                    failed: question.new.traffic.unwrap().errors,
                };
            }
            if std::mem::replace(&mut question.share, answer.share) != answer.share
                || question.periods.is_empty()
            {
                question.periods.push(Period::default());
            }
            let period = question.periods.last_mut().unwrap();
            for _ in 0..20 {
                let (revision, side, counts) = match random.f64() < answer.share.unwrap_or(1.0) {
                    true => (self.new, &mut question.new, &mut period.new),
                    false => (self.old, &mut question.stable, &mut period.stable),
                };
                let errors = if seconds >= self.outage { 1.0 } else { revision.errors };
                let one = request(Revision { errors, ..revision }, &mut random);
                side.traffic.get_or_insert_default().add(&one);
                counts.add(&one);
            }
        }
        panic!("seed {seed} has no verdict after a minute")
    }

    fn endings(&self, count: u64) -> Vec<Ending> {
        let endings: Vec<_> = (0..count).map(|seed| self.run(seed)).collect();
        println!(
            "{} of {count} rolled back; at most {} s, and {} failed requests",
            rolled_back(&endings),
            endings.iter().map(|it| it.seconds).fold(0.0, f64::max),
            endings.iter().map(|it| it.failed).max().unwrap(),
        );
        endings
    }
}

fn rolled_back(endings: &[Ending]) -> usize {
    endings.iter().filter(|it| it.action == Action::Rollback).count()
}

#[test]
fn one_that_fails_a_third_is_rolled_back_within_25_failed_requests() {
    for (old, old_tasks) in [(PERFECT, 2), (FLAWED, 2), (PERFECT, 0)] {
        let endings =
            Rollout { old_tasks, ..Rollout::of(old, Revision { errors: 1.0 / 3.0, ..PERFECT }) }
                .endings(200);
        assert!(endings.iter().all(|it| it.action == Action::Rollback && it.failed <= 25));
    }
}

#[test]
fn one_that_is_several_times_slower_is_rolled_back_and_one_that_is_a_little_slower_is_not() {
    for (ms, old_tasks, expected) in [(60.0, 2, 50), (100.0, 0, 50), (26.0, 2, 0)] {
        let rollout = Rollout { old_tasks, ..Rollout::of(PERFECT, Revision { ms, ..PERFECT }) };
        assert_eq!(rolled_back(&rollout.endings(50)), expected, "{ms} ms");
    }
}

#[test]
fn one_that_hangs_is_rolled_back_though_the_stable_one_has_slowed_since_its_baseline() {
    let traffic = |count, up_to_ms| Traffic {
        requests: count,
        errors: 0,
        latency: vec![Bucket { up_to_ms, count }],
    };
    let (new, stable) = (traffic(20, 6300.0), traffic(29, 2.0));
    let mut question = Question { baseline: Some(traffic(500, 0.63)), ..Question::default() };
    question.context.settings = r#"{"requests": 20}"#.into();
    (question.new.traffic, question.stable.traffic) = (Some(new.clone()), Some(stable.clone()));
    question.periods.push(Period { new, stable, ..Period::default() });
    let answer = judge(question);
    assert!(answer.action == Action::Rollback, "{}", answer.reason);
}

#[test]
fn of_a_thousand_that_are_as_good_fewer_than_ten_are_rolled_back() {
    assert!(rolled_back(&Rollout::of(FLAWED, FLAWED).endings(1000)) < 10);
    assert!(
        rolled_back(&Rollout { old_tasks: 0, ..Rollout::of(FLAWED, FLAWED) }.endings(1000)) < 10
    );
    assert_eq!(
        rolled_back(&Rollout { old_tasks: 29, ..Rollout::of(PERFECT, PERFECT) }.endings(20)),
        0
    );
}

#[test]
fn it_is_not_blamed_for_an_outage_that_hits_both_whenever_that_begins() {
    for outage in [0.0, 3.0, 5.0, 9.0] {
        assert_eq!(
            rolled_back(&Rollout { outage, ..Rollout::of(PERFECT, PERFECT) }.endings(25)),
            0,
            "at {outage} s"
        );
    }
}

#[test]
fn with_no_requests_it_waits_and_says_how_many_it_needs() {
    for traffic in [None, Some(Traffic::default())] {
        let mut question = Question::default();
        question.new.traffic = traffic;
        let answer = judge(question);
        assert_eq!(answer.action, Action::Wait);
        assert!(answer.reason.starts_with("Waiting for traffic: 0 of 500 requests so far"));
    }
}

#[test]
fn the_figures_give_the_error_rate_and_the_median() {
    let latency = vec![Bucket { up_to_ms: 0.5, count: 12 }];
    let text = describe(2, &Traffic { requests: 12, errors: 4, latency });
    assert_eq!(text, "Revision 2: 4 of 12 requests failed (33%), median 0.5 ms");
}

#[test]
fn one_new_task_of_a_hundred_gets_twice_its_even_share() {
    let mut question = Question::default();
    (question.new.healthy, question.stable.healthy) = (1, 99);
    assert_eq!(judge(question).share, Some(0.02));
}
