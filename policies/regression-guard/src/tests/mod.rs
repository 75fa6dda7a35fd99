//! The policy alone, on random traffic. The ignored test is the benchmark.

mod site;

use mesh_policy::v2::{Bucket, judge::Period};
use site::{Ending, PERFECT, Revision, Site, answering};

use super::*;

const ALL: usize = usize::MAX;
const COLD: Revision = Revision { cold: 60, ..PERFECT };

fn endings(site: Site, count: u64) -> Vec<Ending> {
    (0..count).map(|seed| site.run(seed)).collect()
}

fn rolled_back(endings: &[Ending]) -> usize {
    endings.iter().filter(|it| it.answer.action == Action::Rollback).count()
}

fn noisy(new: Revision, per_second: f64, replays: bool) -> Site {
    Site { is_noisy: true, per_second, replays, routes: 30, ..Site::of(PERFECT, new) }
}

#[test]
fn one_that_fails_a_third_is_rolled_back_within_25_failed_requests() {
    let flawed = answering("5xx", 0.03, ALL);
    for (old, old_tasks) in [(PERFECT, 2), (flawed, 2), (PERFECT, 0)] {
        let site = Site { old_tasks, ..Site::of(old, answering("5xx", 1.0 / 3.0, ALL)) };
        let endings = endings(site, 200);
        assert!(endings.iter().all(|it| it.answer.action == Action::Rollback && it.cost <= 25));
    }
}

#[test]
fn one_that_goes_wrong_without_a_5xx_is_rolled_back_within_25_bad_answers() {
    for outcome in
        ["4xx", "empty", "3xx", "broken", "unfinished", "grpc-internal", "grpc-not-found"]
    {
        for (routes, old_tasks) in [(1, 2), (10, 2), (10, 0)] {
            let site =
                Site { routes, old_tasks, ..Site::of(PERFECT, answering(outcome, 1.0, ALL)) };
            for Ending { answer, cost, .. } in endings(site, 20) {
                assert!(
                    answer.action == Action::Rollback && cost <= 25,
                    "{outcome} {cost}: {}",
                    answer.reason
                );
            }
        }
    }
}

#[test]
fn one_broken_route_of_a_hundred_is_named_unless_it_is_ignored() {
    for outcome in ["4xx", "5xx", "overdue", "abandoned"] {
        let site =
            Site { routes: 100, is_noisy: true, ..Site::of(PERFECT, answering(outcome, 1.0, 1)) };
        for Ending { answer: Answer { action, reason, .. }, .. } in endings(site, 5) {
            assert!(action == Action::Rollback && reason.contains("to `GET /page-0` "), "{reason}");
            assert!(reason.contains("`ignore_routes`"));
        }
        let site = Site { routes: 5, settings: r#"{"ignore_routes": ["/page-0"]}"#, ..site };
        assert_eq!(rolled_back(&endings(site, 5)), 0);
    }
}

#[test]
fn a_route_that_fails_less_badly_than_before_is_no_regression() {
    let site = Site::of(answering("5xx", 1.0, 3), answering("4xx", 1.0, 3));
    assert_eq!(rolled_back(&endings(site, 10)), 0);
}

#[test]
fn one_that_stays_several_times_slower_is_rolled_back_and_no_other() {
    for (new, old_tasks, replays, expected) in [
        (Revision { ms: 60.0, ..PERFECT }, 2, false, 20),
        (Revision { ms: 100.0, ..PERFECT }, 0, false, 20),
        (Revision { ms: 60.0, ..PERFECT }, 2, true, 20),
        (Revision { ms: 26.0, ..PERFECT }, 2, false, 0),
        (COLD, 2, false, 0),
        (COLD, 0, false, 0),
        (Revision { cold: 200, ..PERFECT }, 2, true, 0),
    ] {
        let site = Site { old_tasks, replays, ..Site::of(PERFECT, new) };
        assert_eq!(rolled_back(&endings(site, 20)), expected, "{} ms, {} cold", new.ms, new.cold);
    }
}

#[test]
fn one_slow_route_is_named_though_it_hardly_moves_the_quantiles_of_all() {
    for replays in [false, true] {
        let site = Site {
            routes: 15,
            replays,
            ..Site::of(PERFECT, Revision { slow_routes: 1, ..PERFECT })
        };
        for Ending { answer: Answer { action, reason, .. }, .. } in endings(site, 5) {
            assert!(
                action == Action::Rollback && reason.contains("of `GET /page-0` is"),
                "{reason}"
            );
        }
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
    question.context.extra = r#"{"by_age": [{"after": 0}]}"#.into();
    (question.new.traffic, question.stable.traffic) = (Some(new.clone()), Some(stable.clone()));
    question.periods.push(Period { new, stable, ..Period::default() });
    let answer = judge(question);
    assert!(answer.action == Action::Rollback, "{}", answer.reason);
}

#[test]
fn good_ones_pass_in_spite_of_noisy_routes_cold_starts_and_scanners() {
    for (old_tasks, replays) in [(2, false), (0, false), (2, true), (29, false)] {
        let site = Site { old_tasks, ..noisy(COLD, 200.0, replays) };
        assert_eq!(rolled_back(&endings(site, 10)), 0, "{old_tasks} {replays}");
    }
}

#[test]
fn it_is_not_blamed_for_an_outage_that_hits_both_whenever_that_begins() {
    for outage in [0.0, 3.0, 5.0, 9.0] {
        let site = Site { outage, ..Site::of(PERFECT, PERFECT) };
        assert_eq!(rolled_back(&endings(site, 25)), 0, "at {outage} s");
    }
}

#[test]
fn replay_gives_a_quiet_site_its_verdict_in_seconds_and_says_what_that_rests_on() {
    let quiet = |new| Site { per_second: 1.0, replays: true, ..Site::of(PERFECT, new) };
    for Ending { answer, seconds, cost } in endings(quiet(answering("5xx", 1.0, 1)), 20) {
        assert!(
            answer.action == Action::Rollback && seconds < 3.0 && cost == 0,
            "{}",
            answer.reason
        );
    }
    for Ending { answer, seconds, .. } in endings(quiet(COLD), 20) {
        assert!(answer.action == Action::Pass && seconds < 10.0, "{}", answer.reason);
        assert!(answer.reason.contains("`GET /page-9`. Never tried: requests with a cookie"));
    }
    // If both revisions fail every replayed request, only visitors can pass it.
    let outage = Site { outage: 0.0, ..quiet(PERFECT) }.run(1);
    assert!(outage.seconds > 500.0, "{}", outage.answer.reason);
}

#[test]
fn thin_traffic_raises_the_share_to_half_and_the_reason_says_how_long_is_left() {
    let traffic = |requests| Traffic { requests, ..Traffic::default() };
    let after = |seconds: u64, new| {
        let mut question = Question::default();
        (question.new.healthy, question.stable.healthy) = (1, 2);
        (question.new.traffic, question.stable.traffic) =
            (Some(traffic(new)), Some(traffic(seconds - new)));
        question.periods.push(Period {
            seconds: seconds as f64,
            new: traffic(new),
            stable: traffic(seconds - new),
        });
        question.context.extra = format!(r#"{{"seconds": {seconds}}}"#);
        judge(question)
    };
    let shares = [(10, 1), (20, 2), (40, 8), (400, 0)]
        .map(|(seconds, new)| after(seconds, new).share.unwrap());
    assert_eq!(shares, [0.1, 0.25, 0.5, 0.1]);
    let reason = after(40, 8).reason;
    assert!(reason.starts_with("Waiting for traffic: 8 of 500 requests so far, about 16 min left"));
    assert!(reason.contains("`x-mesh.replay_requests`") && reason.contains("rollout promote"));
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
fn ignored_routes_are_matched_by_whole_segments() {
    let ignore_routes =
        ["get /old/", "/users/*/photo", "/beta/**", "/", "/o/42/logo.png"].map(String::from).into();
    let settings = Settings { ignore_routes, ..Settings::default() }.check().unwrap();
    for route in
        ["GET /old", "PUT /users/*/photo", "GET /beta", "POST /beta/a/b", "GET /", "GET /o/*/*.png"]
    {
        assert!(settings.ignores(route), "{route}");
    }
    for route in ["POST /old", "GET /old/a", "GET /older", "GET /users/*"] {
        assert!(!settings.ignores(route), "{route}");
    }
    assert!(Settings { ignore_routes: vec!["old".into()], ..settings }.check().is_err());
}

#[test]
fn the_figures_give_the_error_rate_and_the_median() {
    let latency = vec![Bucket { up_to_ms: 0.5, count: 12 }];
    let text = wording::describe(2, &Traffic { requests: 12, errors: 4, latency });
    assert_eq!(text, "Revision 2: 4 of 12 requests failed (33%), median 0.5 ms");
}

#[test]
fn one_new_task_of_a_hundred_gets_twice_its_even_share() {
    let mut question = Question::default();
    (question.new.healthy, question.stable.healthy) = (1, 99);
    assert_eq!(judge(question).share, Some(0.02));
}

#[test]
#[ignore = "a benchmark, which takes a minute with --release"]
fn of_a_thousand_good_releases_at_most_five_are_rolled_back() {
    let bad = [
        ("Answers 404 everywhere", answering("4xx", 1.0, ALL)),
        ("Answers an empty 200 everywhere", answering("empty", 1.0, ALL)),
        ("Redirects everywhere", answering("3xx", 1.0, ALL)),
        ("Breaks off every body", answering("broken", 1.0, ALL)),
        ("Ends every call with `INTERNAL`", answering("grpc-internal", 1.0, ALL)),
        ("Answers one route with 404", answering("4xx", 1.0, 1)),
        ("Fails one route", answering("5xx", 1.0, 1)),
        ("Fails a third of one route's requests", answering("5xx", 1.0 / 3.0, 1)),
        ("Fails 5% of all requests", answering("5xx", 0.05, ALL)),
        ("Is four times slower", Revision { ms: 80.0, ..PERFECT }),
        ("Takes 150 ms longer on one route", Revision { slow_routes: 1, ..PERFECT }),
    ];
    let good = [("Is good, after a cold start", COLD, 1000)];
    for (name, new, count) in good.into_iter().chain(bad.map(|(name, new)| (name, new, 100))) {
        print!("| {name} |");
        for (per_second, replays) in [(200.0, false), (1.0, false), (1.0, true)] {
            let endings = endings(noisy(new, per_second, replays), count);
            let median = |of: fn(&Ending) -> f64| {
                let mut values = Vec::from_iter(endings.iter().map(of));
                values.sort_by(f64::total_cmp);
                values[values.len() / 2]
            };
            let (seconds, cost) = (median(|it| it.seconds), median(|it| it.cost as f64));
            let worst = endings.iter().map(|it| it.cost).max().unwrap();
            print!(" {} of {count}; {seconds:.1} s; {cost} ({worst}) |", rolled_back(&endings));
            assert!(count < 1000 || rolled_back(&endings) <= 5);
        }
        println!();
    }
}
