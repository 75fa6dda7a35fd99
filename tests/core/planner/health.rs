//! The verdict on health, and the alerts that follow from it.

use mesh_core::{
    catalog::{Command, NodeCommand, WebhookCommand},
    health::{self, HealthState},
    model::{AlertKind, Exit, Role, Shutdown},
    policy::{FailureAction, Reschedule},
};

use super::{
    mesh::{Expect, Mesh, deploy},
    tasks::{Event, MINUTE, Program, SECOND, Spec, spec, web},
};
use crate::common::NOW;

/// With a webhook whose receiver takes nothing, so that its queue has every alert.
fn watched(nodes: u8) -> Mesh {
    let mut mesh = Mesh::of(nodes);
    let kinds = AlertKind::WORDS.iter().map(|(_, it)| *it).collect();
    let webhook = WebhookCommand::Set { url: "http://chat/".into(), key: Vec::new(), kinds };
    mesh.give(Command::Webhook("chat".into(), webhook));
    mesh
}

fn alerts(mesh: &Mesh) -> Vec<String> {
    let queue = mesh.catalog.webhooks.by_name["chat"].queue.iter();
    queue
        .map(|it| format!("{}{}", it.kind, if it.resolves.is_some() { " is over" } else { "" }))
        .collect()
}

fn message(mesh: &Mesh, kind: AlertKind) -> String {
    let mut queue = mesh.catalog.webhooks.by_name["chat"].queue.iter();
    queue.find(|it| it.kind == kind).unwrap().message.to_string()
}

fn state(mesh: &Mesh, name: &str) -> HealthState {
    mesh.status(name).health.0.unwrap().state
}

fn node_of_supervisor(mesh: &Mesh) -> String {
    mesh.catalog.node_name(mesh.service("web").supervisor.node)
}

#[test]
fn a_deploy_an_update_scaling_and_a_drain_are_never_unwell() {
    let mut mesh = watched(3);
    let drain = Command::Node(mesh.catalog.find_node("n1").unwrap().id, NodeCommand::Drain(true));
    for command in [deploy([web("v1", 1)]), deploy([web("v2", 1)]), deploy([web("v2", 5)]), drain] {
        mesh.give(command);
        for _ in 0..200 {
            mesh.wait(SECOND / 10);
            assert!(state(&mesh, "web") <= HealthState::Starting, "{:#?}", mesh.status("web"));
        }
        assert_eq!(state(&mesh, "web"), HealthState::Ok);
    }
    mesh.suspend("web", true).done();
    mesh.wait(MINUTE);
    assert_eq!((state(&mesh, "web"), alerts(&mesh)), (HealthState::Ok, vec![]));
}

#[test]
fn a_task_that_crashes_every_eleven_seconds_is_unwell_between_crashes_under_any_supervisor() {
    let mut mesh = watched(3);
    mesh.program("v1", Program::Lasts(11, Exit::Code(1)));
    mesh.deploy([web("v1", 1).on("n3")]).done();
    mesh.until(|it| !alerts(it).is_empty());
    assert_eq!(mesh.slots(Event::Crashed, "v1").len(), 3);

    let former = node_of_supervisor(&mesh);
    mesh.tell_node(&former, |_| NodeCommand::Drain(true));
    assert_ne!(node_of_supervisor(&mesh), former);
    for _ in 0..300 {
        mesh.wait(SECOND);
        assert!(state(&mesh, "web") >= HealthState::Degraded);
    }
    mesh.program("v1", Program::Serves);
    mesh.wait(2 * MINUTE);
    assert_eq!(state(&mesh, "web"), HealthState::Ok);
    assert_eq!(alerts(&mesh), ["crash-loop", "crash-loop is over"]);
}

#[test]
fn a_new_service_whose_tasks_exit_after_a_second_alerts_once_for_each_problem() {
    let mut mesh = watched(1);
    mesh.program("v1", Program::Lasts(1, Exit::Code(0)));
    mesh.give(deploy([web("v1", 1)]));
    mesh.wait(5 * MINUTE);
    assert_eq!(alerts(&mesh), ["crash-loop", "service-down"]);
    assert!(message(&mesh, AlertKind::ServiceDown).ends_with("web.1 on n1 exited with status 0"));
    mesh.deploy([web("v2", 1)]).done();
    mesh.wait(MINUTE);
    assert_eq!(alerts(&mesh)[2..], ["crash-loop is over", "service-down is over"]);
}

#[test]
fn one_crash_raises_nothing_unless_it_was_for_memory() {
    for (exit, expected) in [
        (Exit::Signal(9), &[][..]),
        (Exit::OutOfMemory, &["out-of-memory", "out-of-memory is over"]),
    ] {
        let mut mesh = watched(1);
        mesh.deploy([web("v1", 1)]).done();
        mesh.program("v1", Program::Lasts(30, exit));
        mesh.until(|it| !it.slots(Event::Crashed, "v1").is_empty());
        mesh.program("v1", Program::Serves);
        mesh.wait(3 * MINUTE);
        assert_eq!(alerts(&mesh), expected);
    }
}

#[test]
fn a_service_that_fits_on_no_node_is_down_at_once_and_says_why() {
    let mut mesh = watched(2);
    mesh.give(deploy([web("v1", 1).on("n9")]));
    mesh.wait(SECOND);
    assert_eq!(state(&mesh, "web"), HealthState::Down);
    mesh.wait(40 * SECOND);
    assert_eq!(alerts(&mesh), ["service-down", "unschedulable"]);
    assert!(message(&mesh, AlertKind::Unschedulable).contains("node.hostname"));
}

#[test]
fn a_reboot_stops_tasks_without_failing_them_and_alerts_for_a_service_with_no_other() {
    let mut mesh = watched(3);
    mesh.deploy([web("v1", 3), spec("only", "one").on("n2")]).done();
    mesh.shut_down("n2");
    mesh.wait(20 * SECOND);
    assert!(mesh.alive().iter().all(|it| it.node != "n2"));
    assert_eq!(
        [state(&mesh, "web"), state(&mesh, "only")],
        [HealthState::Degraded, HealthState::Down]
    );
    assert!(message(&mesh, AlertKind::ServiceDown).contains("as its host went down"));
    assert!(mesh.status("only").tasks[0].error.is_none());

    mesh.boot("n2");
    mesh.wait(20 * SECOND);
    assert_eq!(alerts(&mesh), ["service-down", "service-down is over"]);
}

#[test]
fn one_node_reboots_at_a_time_and_is_activated_by_its_return() {
    let mut mesh = Mesh::of(3);
    let reboot = || NodeCommand::Reboot(Shutdown { activates: true, has_begun: false });
    mesh.tell_node("n1", |_| NodeCommand::Drain(true));
    let first = mesh.tell_node("n1", |_| reboot());
    let second = Command::Node(mesh.catalog.find_node("n2").unwrap().id, reboot());
    assert!(mesh.refusal(second.clone()).contains("n1 is rebooting"));
    mesh.boot("n1");
    assert!(mesh.catalog.nodes[&first].is_available());
    mesh.give(second);
}

#[test]
fn a_lost_nodes_alert_and_verdict_name_the_services_that_are_down_because_of_it() {
    let mut mesh = watched(3);
    let pinned = spec("db", "db").on("n2").with(|it| it.settings.reschedule = Reschedule::Never);
    mesh.deploy([web("v1", 3), pinned]).done();
    mesh.kill_host("n2");
    let expected = "node n2 is lost; down because of it: app/db";
    assert_eq!(message(&mesh, AlertKind::NodeLost), expected);
    mesh.wait(MINUTE);
    let node = mesh.catalog.find_node("n2").unwrap();
    assert_eq!(health::of_node(&mesh.catalog, node, false, NOW).problems[0].message, expected);
    assert_eq!([state(&mesh, "web"), state(&mesh, "db")], [HealthState::Ok, HealthState::Down]);

    mesh.reconnect("n2");
    mesh.wait(SECOND);
    assert_eq!(alerts(&mesh), ["node-lost", "service-down", "node-lost is over"]);
}

#[test]
fn a_rollback_is_over_when_it_has_ended_and_a_failed_rollout_when_the_next_has_succeeded() {
    let mut mesh = watched(1);
    let broken = |action| {
        web("bad", 1).never_restarted().with(|it| it.settings.update.failure_action = action)
    };
    mesh.program("bad", Program::Crashes);
    mesh.deploy([web("v1", 1)]).done();
    mesh.deploy([broken(FailureAction::Rollback)]).rolled_back("failed");
    mesh.deploy([broken(FailureAction::Abort)]).halted("failed");
    let of_rollouts =
        |mesh: &Mesh| Vec::from_iter(alerts(mesh).into_iter().filter(|it| it.starts_with("roll")));
    mesh.wait(MINUTE);
    assert_eq!(of_rollouts(&mesh), ["rollback", "rollback is over", "rollout-failed"]);
    mesh.deploy([web("v2", 1)]).done();
    mesh.wait(MINUTE);
    assert_eq!(of_rollouts(&mesh)[3..], ["rollout-failed is over"]);
    assert!(mesh.catalog.webhooks.unresolved.by_cause.is_empty());
}

#[test]
fn an_old_failed_rollout_does_not_hide_a_task_that_is_missing_since() {
    let mut mesh = watched(2);
    let version = |program| {
        web(program, 4).never_restarted().with(|it| {
            it.settings.reschedule = Reschedule::Never;
            it.settings.update.failure_action = FailureAction::Abort;
        })
    };
    mesh.program("bad", Program::Crashes);
    mesh.deploy([version("v1")]).done();
    mesh.deploy([version("bad")]).halted("failed");
    mesh.kill_host("n2");
    (0..6).for_each(|_| mesh.wait(MINUTE));
    assert!(message(&mesh, AlertKind::ServiceDegraded).contains("of 4 tasks are healthy"));
}

#[test]
fn a_drain_sends_each_slot_where_its_preview_said() {
    let mut mesh = Mesh::of(4);
    let services = Vec::from_iter((0..24).map(|it| spec(&format!("s{it}"), "v1")));
    mesh.deploy(services).done();
    let node = mesh.catalog.find_node("n1").unwrap();
    let preview =
        mesh_planner::preview_drain(&mesh.catalog, node, &Default::default(), NOW).unwrap();
    assert!(preview.steps.len() > 3);
    mesh.tell_node("n1", |_| NodeCommand::DrainTo(preview.destinations.into()));
    // Other work changes the loads that the supervisors see.
    mesh.give(deploy([web("v1", 9).on("n2")]));
    mesh.wait(MINUTE);
    for step in preview.steps {
        let task = mesh.service(&step.service).tasks.values().find(|it| it.is(Role::Primary));
        assert_eq!(task.unwrap().node.map(|it| mesh.catalog.node_name(it)), step.node);
    }
}
