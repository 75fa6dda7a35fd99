//! Ticks, as the planner meets them on a clock that the test sets.

use std::collections::BTreeMap;

use crate::common::*;
use mesh_core::{
    catalog::{Catalog, Command, Proposal, Setting},
    ids::{MeshId, RequestId, ServiceName},
    model::{Missed, Overlap, RestartCondition, RunResult, Schedule, ServiceSpec},
    report::Reports,
    time::Timestamp,
};
use mesh_planner::Input;

fn at(time: &str) -> Timestamp {
    serde_json::from_value(format!("2030-{time}:00Z").into()).unwrap()
}

fn commit(catalog: &mut Catalog, now: Timestamp, command: Command) {
    *catalog = checked(catalog, &Proposal::new(RequestId(catalog.index), now, command)).unwrap();
}

fn scheduled(schedule: Schedule, now: &str) -> Catalog {
    let mut spec = ServiceSpec { name: ServiceName::new("app", "job"), ..ServiceSpec::default() };
    spec.template.command = vec!["true".into()];
    spec.template.restart.condition = RestartCondition::Never;
    *spec.settings.schedule = Some(schedule);
    let mut catalog = Catalog::found(MeshId(1), "token", profile(1), at(now));
    commit(&mut catalog, at(now), Command::Set(Setting::TimeZone("Europe/Paris".into())));
    commit(&mut catalog, at(now), Command::Deploy { services: vec![spec], prune: None });
    catalog
}

/// Plans until there is nothing more to do. No task ever ends, as no agent reports.
fn settle(catalog: &mut Catalog, now: Timestamp) {
    let (reports, decisions, results) = (&Reports::default(), &BTreeMap::new(), &BTreeMap::new());
    while let Some(plan) = mesh_planner::plan(&Input {
        catalog,
        service: service(catalog, "job"),
        reports,
        decisions,
        results,
        now,
    })
    .plan
    {
        commit(catalog, now, Command::Plan(Box::new(plan)));
    }
}

fn ticks_run(catalog: &Catalog) -> Vec<Timestamp> {
    service(catalog, "job").job.runs.iter().filter_map(|it| it.tick).collect()
}

#[test]
fn a_time_that_the_clocks_skip_or_repeat_runs_once_that_day() {
    for (from, until, wanted) in [
        ("03-30T00:00", "04-01T12:00", ["03-30T01:30", "03-31T01:00", "04-01T00:30"]),
        ("10-26T00:00", "10-28T12:00", ["10-26T00:30", "10-27T00:30", "10-28T01:30"]),
    ] {
        let mut catalog =
            scheduled(Schedule { overlap: Overlap::Replace, ..Schedule::new("30 2 * * *") }, from);
        for now in (at(from).0..at(until).0).step_by(600_001) {
            settle(&mut catalog, Timestamp(now));
        }
        assert_eq!(ticks_run(&catalog), wanted.map(at));
    }
}

#[test]
fn after_an_outage_one_tick_is_made_up_or_none() {
    for (missed, wanted) in [(Missed::RunOnce, vec![at("06-03T09:00")]), (Missed::Skip, vec![])] {
        let mut catalog =
            scheduled(Schedule { missed, ..Schedule::new("0 * * * *") }, "06-01T00:10");
        settle(&mut catalog, at("06-03T09:30"));
        // A successor whose clock is behind.
        settle(&mut catalog, at("06-03T08:59"));
        settle(&mut catalog, at("06-03T09:00"));
        assert_eq!(ticks_run(&catalog), wanted);
    }
}

#[test]
fn a_tick_is_made_up_after_a_run_that_was_under_way_when_the_outage_began() {
    for (missed, is_queued) in [(Missed::RunOnce, true), (Missed::Skip, false)] {
        let mut catalog =
            scheduled(Schedule { missed, ..Schedule::new("0 * * * *") }, "06-01T00:10");
        settle(&mut catalog, at("06-01T01:00"));
        settle(&mut catalog, at("06-03T09:30"));
        assert_eq!(service(&catalog, "job").job.queued.is_some(), is_queued);
    }
}

#[test]
fn the_latest_tick_is_found_from_any_minute_around_a_change_of_the_clocks() {
    for (cron, day) in ["*/20 * * * *", "30 2 * * *", "10 1-4 * * *"]
        .into_iter()
        .flat_map(|it| [(it, "03-31"), (it, "10-27")])
    {
        let (ticks, since) = (
            Schedule::new(cron).ticks(Some("Europe/Paris")).unwrap(),
            at(&format!("{day}T00:00")).0 - 3_600_000,
        );
        let all: Vec<_> =
            std::iter::successors(ticks.after(Timestamp(since)), |it| ticks.after(*it))
                .take(20)
                .collect();
        for now in (since..since + 5 * 3_600_000).step_by(420_000).map(Timestamp) {
            assert!(ticks.after(now) > Some(now), "{cron} at {now}");
            assert_eq!(
                ticks.latest(Timestamp(since), now),
                all.iter().copied().rfind(|it| *it <= now),
                "{cron} at {now}"
            );
        }
    }
}

#[test]
fn a_tick_during_a_run_is_skipped_queued_or_replaces_it() {
    use RunResult::{Running, Stopped};
    for (overlap, results, is_queued) in [
        (Overlap::Skip, vec![Running], false),
        (Overlap::Queue, vec![Running], true),
        (Overlap::Replace, vec![Stopped, Stopped, Running], false),
    ] {
        let mut catalog =
            scheduled(Schedule { overlap, ..Schedule::new("@every 1m") }, "06-01T00:00");
        ["06-01T00:01", "06-01T00:02", "06-01T00:03"]
            .into_iter()
            .for_each(|now| settle(&mut catalog, at(now)));
        let job = &service(&catalog, "job").job;
        assert_eq!(
            (Vec::from_iter(job.runs.iter().map(|it| it.result)), job.queued.is_some()),
            (results, is_queued)
        );
    }
}

#[test]
fn the_usual_spellings_are_read_and_others_are_refused() {
    for cron in [
        "*/5 * * * * *",
        "0 0/15 * * * ?",
        "@daily",
        "0 3 * * MON-FRI",
        "0 0 29 2 *",
        "CRON_TZ=Asia/Tokyo 0 6 * * *",
        "@every 1h30m",
    ] {
        assert_eq!(Schedule::new(cron).check(), Ok(()), "{cron}");
    }
    for cron in [
        "",
        "* * * *",
        "60 * * * *",
        "0 0 30 2 *",
        "0 0 0 * * * 2030",
        "TZ=Mars/Base * * * * *",
        "@reboot",
    ] {
        assert!(Schedule::new(cron).check().is_err(), "{cron}");
    }
}
