//! Rolling updates, rollback and cleanup. v1 always serves, unless a test changes that.

use mesh_core::{
    catalog::{Command, ServiceCommand},
    ids::ServiceName,
    model::{Order, Port, PortMode, Protocol, ServiceSpec},
    policy::FailureAction,
};

use super::{
    mesh::*,
    tasks::{Event::*, Program::*, *},
};

fn deployed(spec: ServiceSpec) -> Mesh {
    let mut mesh = Mesh::of(1);
    mesh.deploy([spec]).done();
    mesh
}

fn on_failure(action: FailureAction, spec: ServiceSpec) -> ServiceSpec {
    spec.with(|it| it.settings.update.failure_action = action)
}

fn start_first(spec: ServiceSpec) -> ServiceSpec {
    spec.with(|it| it.settings.update.order = Order::StartFirst)
}

fn monitored(spec: ServiceSpec) -> ServiceSpec {
    spec.with(|it| it.settings.update.monitor = MINUTE)
}

#[test]
fn a_broken_version_aborts_rolls_back_or_continues_as_the_file_says() {
    use FailureAction::{Abort, Continue, Rollback};
    for (action, reached, v1_left) in
        [(Abort, vec![1], 2), (Rollback, vec![1], 3), (Continue, vec![1, 2, 3], 0)]
    {
        let web = |version| on_failure(action, web(version, 3).never_restarted());
        let mut mesh = deployed(web("v1"));
        mesh.program("v2", Crashes);
        match (action, mesh.deploy([web("v2")])) {
            (Rollback, ended) => ended.rolled_back("1 of 3"),
            (Abort, ended) => ended.halted("aborted: 1 of 3"),
            (_, ended) => ended.halted("unstable: 3 of 3"),
        }
        assert_eq!(mesh.slots(Started, "v2"), reached);
        assert_eq!(mesh.slots(Signalled, "v1"), reached, "the other slots are left alone");
        assert_eq!(mesh.versions(), vec!["v1"; v1_left]);
    }
}

#[test]
fn one_failure_in_ten_is_within_a_ratio_of_a_tenth_and_two_are_not() {
    let web = |version| web(version, 10).with(|it| it.settings.update.max_failure_ratio = 0.1);
    let mut mesh = deployed(web("v1"));
    mesh.program("v2", CrashesIn(&[3]));
    mesh.deploy([web("v2")]).done();
    assert_eq!(mesh.status("web").rollout.failed, 1);
    mesh.program("v3", CrashesIn(&[3, 5]));
    mesh.deploy([web("v3")]).halted("2 of 10");
}

#[test]
fn a_version_that_crashes_within_monitor_never_gets_past_the_first_batch() {
    let mut mesh = deployed(web("v1", 3));
    mesh.program("v2", CrashesLate);
    mesh.deploy([monitored(web("v2", 3))]).halted("aborted");
    mesh.wait(MINUTE);
    assert!(mesh.when(Healthy, "v2") < mesh.when(Crashed, "v2"));
    assert!(mesh.slots(Started, "v2").iter().all(|slot| *slot == 1));
}

#[test]
fn neither_a_tolerated_failure_nor_a_retry_lets_a_late_crash_spread() {
    let mut mesh = deployed(web("v1", 5));
    mesh.program("v2", CrashesLate);
    let tolerant = monitored(web("v2", 5)).with(|it| it.settings.update.max_failure_ratio = 0.2);
    for _ in 0..2 {
        mesh.deploy([tolerant.clone()]).halted("2 of 5");
        assert_eq!(mesh.slots(Signalled, "v1"), [1, 2]);
    }
    mesh.scale("web", 6).done();
    assert_eq!(mesh.slots(Started, "v1").last(), Some(&6));
}

#[test]
fn a_first_deploy_lets_tasks_crash_until_they_come_up() {
    let mut mesh = Mesh::of(1);
    mesh.program("v1", CrashesOnce);
    mesh.deploy([web("v1", 2)]).done();
    assert_eq!(mesh.slots(Crashed, "v1").len(), 2);
}

#[test]
fn a_first_deploy_whose_tasks_give_up_has_nothing_to_roll_back_to() {
    let web = |version| {
        on_failure(FailureAction::Rollback, web(version, 1))
            .with(|it| it.template.restart.max_attempts = Some(2))
    };
    let mut mesh = Mesh::of(1);
    mesh.program("v2", Crashes);
    mesh.deploy([web("v2")]).halted("no stable revision");
    let incident = mesh.status("web").rollout.incidents.pop().unwrap();
    assert_eq!(incident.failure.message, "exited with status 7");
    assert_eq!(mesh.slots(Crashed, "v2").len(), 3);
    mesh.deploy([web("v3")]).done();
}

#[test]
fn undo_finds_the_stable_revision_behind_several_bad_ones() {
    let mut mesh = deployed(web("v1", 3));
    mesh.program("v2", Crashes);
    mesh.program("v3", Crashes);
    mesh.deploy([web("v2", 3)]).halted("aborted");
    mesh.rollout("web", ServiceCommand::Resume).halted("aborted");
    mesh.deploy([web("v3", 3)]).halted("aborted");
    for _ in 0..2 {
        mesh.undo("web").done();
        assert_eq!(mesh.versions(), ["v1"; 3]);
    }
}

#[test]
fn an_undo_to_a_broken_revision_fails_and_the_next_finds_the_stable_one() {
    let mut mesh = deployed(web("v1", 1));
    mesh.program("v2", Crashes);
    mesh.deploy([web("v2", 1)]).halted("aborted");
    mesh.undo("web").done();
    mesh.rollout("web", ServiceCommand::Undo { to: Some(2) }).halted("rollback-failed");
    mesh.rollout("web", ServiceCommand::Resume).halted("rollback-failed");
    mesh.undo("web").done();
    assert_eq!(mesh.versions(), ["v1"]);
}

#[test]
fn a_rollback_that_fails_stops_there() {
    let web = |version| on_failure(FailureAction::Rollback, web(version, 2).never_restarted());
    let mut mesh = deployed(web("v1"));
    mesh.program("v1", CrashesIn(&[1]));
    mesh.program("v2", Crashes);
    mesh.deploy([web("v2")]).halted("rollback-failed");
    mesh.wait(MINUTE);
    assert_eq!(mesh.slots(Started, "v2"), [1]);
    assert_eq!(mesh.versions(), ["v1"]);
}

#[test]
fn a_start_first_rollback_never_touches_the_old_processes() {
    let mut mesh = deployed(web("v1", 3));
    let before = mesh.alive();
    mesh.program("v2", Crashes);
    let all_at_once = monitored(start_first(web("v2", 3))).with(|it| {
        (it.settings.update.parallelism, it.template.healthcheck) = (0, None);
    });
    mesh.deploy([on_failure(FailureAction::Rollback, all_at_once)]).rolled_back("slots failed");
    assert_eq!((mesh.alive(), mesh.slots(Signalled, "v1")), (before, vec![]));
}

#[test]
fn start_first_overlaps_and_stop_first_waits_out_a_slow_exit() {
    let mut mesh = deployed(web("v1", 1));
    mesh.deploy([web("v2", 1)]).done();
    assert!(mesh.when(Exited, "v1") < mesh.when(Started, "v2"));
    mesh.deploy([start_first(web("v3", 1))]).done();
    assert!(mesh.when(Healthy, "v3") < mesh.when(Signalled, "v2"));
}

#[test]
fn start_first_with_no_room_beside_the_old_task_stops_it_first() {
    let one_per_node = |it: &mut ServiceSpec| it.template.placement.max_per_node = Some(1);
    let host_port = |it: &mut ServiceSpec| {
        let (protocol, mode) = (Protocol::Tcp, PortMode::Host);
        let port = Port { published: Some(8080), target: 8080, protocol, host_ip: None, mode };
        it.template.networking.ports.push(port);
    };
    for limit in [one_per_node, host_port] {
        let web = |version| start_first(web(version, 1)).with(limit);
        let mut mesh = deployed(web("v1"));
        mesh.deploy([web("v2")]).done();
        assert!(mesh.when(Exited, "v1") < mesh.when(Started, "v2"));
    }
}

#[test]
fn the_replica_count_is_no_part_of_a_revision() {
    let mut mesh = deployed(spec("web", "v1"));
    mesh.scale("web", 6).done();
    mesh.deploy([spec("web", "v2")]).done();
    assert_eq!(mesh.versions(), ["v2"; 6]);
    mesh.undo("web").done();
    assert_eq!(mesh.versions(), ["v1"; 6]);
    let deploying = mesh.give(deploy([web("v1", 2)]));
    assert_eq!(deploying.changes, ["from 6 replicas to 2 replicas"]);
    mesh.finish(deploying).done();
    assert_eq!((mesh.versions().len(), mesh.service("web").last_revision), (2, 2));
}

#[test]
fn scaling_during_a_rollout_keeps_it_going() {
    let mut mesh = deployed(web("v1", 4));
    mesh.program("v2", Hangs);
    let deploying = mesh.give(deploy([spec("web", "v2")]));
    mesh.until_versions(&["v2", "v1", "v1", "v1"]);
    for replicas in [2, 5] {
        mesh.give(Command::Scale(vec![(mesh.id("web"), replicas)]));
        mesh.until(|it| it.alive().len() == replicas as usize);
    }
    mesh.program("v2", Serves);
    mesh.finish(deploying).done();
    assert_eq!(mesh.versions(), ["v2"; 5]);
}

#[test]
fn cleaning_up_one_project_leaves_another_its_rollback() {
    let mut mesh = Mesh::of(1);
    for (name, keep) in [("one", None), ("two", Some(0))] {
        for version in ["v1", "v2"] {
            let service = spec(name, version).with(|it| {
                (it.name, it.settings.keep_revisions) = (ServiceName::new(name, name), keep);
            });
            mesh.deploy([service]).done();
        }
    }
    let undo = Command::Service(mesh.id("two"), ServiceCommand::Undo { to: None });
    assert!(mesh.refusal(undo).contains("no earlier stable revision"));
    mesh.undo("one").done();
    assert_eq!(mesh.versions(), ["v1", "v2"]);
}
