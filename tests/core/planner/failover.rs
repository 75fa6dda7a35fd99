//! Nodes that are lost, and that come back.

use mesh_core::{
    catalog::{Command, Options, RemovalOrder},
    model::{Condition, Scale},
    policy::{DuplicateAction, Hook, Reschedule},
};

use super::{
    mesh::*,
    tasks::{Event::*, Program::*, *},
};

#[test]
fn the_count_of_failures_survives_a_change_of_supervisor() {
    let web = |version| {
        web(version, 4).never_restarted().with(|it| it.settings.update.max_failure_ratio = 0.25)
    };
    let mut mesh = Mesh::of(3);
    mesh.deploy([web("v1")]).done();
    mesh.program("v2", Crashes);
    let deploying = mesh.give(deploy([web("v2")]));
    mesh.until(|it| it.status("web").rollout.failed == 1);
    mesh.program("v2", Hangs);
    mesh.until(|it| it.slots(Started, "v2").len() == 2);

    mesh.kill_host(&mesh.status("web").supervisor.node);
    mesh.program("v2", Crashes);
    mesh.finish(deploying).halted("aborted");
    let status = mesh.status("web");
    assert_eq!((status.rollout.failed, status.supervisor.epoch), (2, 2));
}

#[test]
fn the_death_of_the_node_on_which_a_good_version_is_starting_is_no_failure_of_it() {
    let mut mesh = Mesh::of(3);
    mesh.deploy([web("v1", 1)]).done();
    mesh.program("v2", Hangs);
    let deploying = mesh.give(deploy([web("v2", 1)]));
    mesh.until_versions(&["v2"]);
    mesh.kill_host(&mesh.alive()[0].node);
    mesh.program("v2", Serves);
    mesh.finish(deploying).done();
    assert_eq!(mesh.versions(), ["v2"]);
    assert_eq!(mesh.status("web").rollout.failed, 0);
}

#[test]
fn on_duplicate_can_keep_the_original_or_both() {
    for (choice, count) in [(DuplicateAction::KeepOriginal, 1), (DuplicateAction::KeepBoth, 2)] {
        let mut mesh = Mesh::of(3);
        mesh.deploy([web("v1", 1).with(|it| it.settings.on_duplicate = choice)]).done();
        let original = mesh.alive().remove(0);
        mesh.cut_off(&original.node);
        mesh.until_versions(&["v1", "v1"]);
        mesh.reconnect(&original.node);
        mesh.wait(10 * SECOND);
        assert_eq!(mesh.service("web").decisions_on(Hook::OnDuplicate).count(), 1);
        assert!(mesh.alive().len() == count && mesh.alive().contains(&original));

        // Only an extra task can be stopped by hand.
        let stop = mesh.propose(Command::StopTask(original.task), Options::default());
        assert_eq!(stop.is_ok(), count == 2);
        mesh.until_versions(&["v1"]);
    }
}

#[test]
fn commands_end_while_a_service_waits_for_its_lost_node() {
    let release = |version| {
        let db = spec("db", version).on("n3").with(|it| it.settings.reschedule = Reschedule::Never);
        [db, spec("web", version).on("n1").after("db", Condition::Started)]
    };
    let mut mesh = Mesh::of(3);
    mesh.deploy(release("v1")).done();
    mesh.cut_off("n3");
    mesh.deploy(release("v1")).halted("waiting for lost node n3");
    mesh.scale("db", 1).halted("waiting for lost node n3");
    mesh.deploy(release("v2")).halted("lost node");
    assert!(mesh.status("web").waiting_for[0].contains("whose rollout waits for a lost node"));
    mesh.reconnect("n3");
    mesh.until_versions(&["v2", "v2"]);
}

#[test]
fn a_forced_removal_gives_up_on_a_lost_node_which_stops_its_tasks_when_it_returns() {
    let mut mesh = Mesh::of(3);
    let global = spec("web", "v1").with(|it| it.scale = Some(Scale::Global));
    mesh.deploy([spec("db", "db").on("n1"), global.after("db", Condition::Started)]).done();
    mesh.cut_off("n3");
    let (named, cascaded) = ([mesh.id("db")].into(), [mesh.id("web")].into());
    let order = RemovalOrder { named, cascaded, ..RemovalOrder::default() };
    mesh.give(Command::Remove(order.clone()));
    mesh.wait(MINUTE);
    assert!(mesh.status("web").waiting_for[0].contains("lost node n3"));
    assert_eq!(mesh.versions(), ["db", "v1"], "a provider outlives its consumer");

    mesh.give(Command::Remove(RemovalOrder { force: true, ..order }));
    mesh.until(|it| it.catalog.services.is_empty());
    assert_eq!(mesh.versions(), ["v1"]);
    mesh.reconnect("n3");
    mesh.until_versions(&[]);
}
