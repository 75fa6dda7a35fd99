//! `depends_on`, and jobs.

use mesh_core::{
    catalog::{Command, NodeCommand, RemovalOrder},
    model::{Condition, Scale, ServiceSpec},
    policy::FailureAction,
};

use super::{
    mesh::*,
    tasks::{Event::*, Program::*, *},
};

fn migrated(migration: &str, version: &str) -> [ServiceSpec; 2] {
    let job = job("migrate", migration)
        .with(|it| it.settings.update.failure_action = FailureAction::Rollback);
    [job, spec("web", version).after("migrate", Condition::Completed)]
}

#[test]
fn a_failed_migration_holds_back_those_that_wait_for_it_and_is_not_rolled_back() {
    let mut mesh = Mesh::of(1);
    for (migration, program) in [("m1", Completes), ("m2", Crashes), ("m3", Completes)] {
        mesh.program(migration, program);
    }
    mesh.deploy(migrated("m1", "v1")).done();
    mesh.deploy(migrated("m2", "v2")).halted("aborted");
    let (migrate, web) = (mesh.status("migrate").rollout, mesh.status("web").rollout);
    assert_eq!(migrate.incidents[0].failure.output, "the output of m2");
    assert!(migrate.reason.unwrap().contains("would run a completed job again"));
    assert!(web.reason.unwrap().contains("depends on app/migrate"));
    assert_eq!(mesh.versions(), ["v1"]);
    assert_eq!(mesh.slots(Started, "m1"), [1]);
    mesh.deploy(migrated("m3", "v2")).done();
    assert_eq!(mesh.versions(), ["v2"]);
}

#[test]
fn a_drain_lets_a_job_finish_and_its_consumer_cannot_be_scaled_past_its_failure() {
    let mut mesh = Mesh::of(2);
    let deploying = mesh.give(deploy(migrated("m1", "v1")));
    mesh.until_versions(&["m1"]);
    let before = mesh.alive();
    mesh.tell_node(&before[0].node, |_| NodeCommand::Drain(true));
    mesh.wait(MINUTE);
    assert_eq!(mesh.alive(), before);

    mesh.program("m1", Crashes);
    mesh.finish(deploying).halted("aborted");
    mesh.scale("web", 3).halted("never started");
    assert_eq!((mesh.slots(Started, "m1"), mesh.slots(Started, "v1")), (vec![1], vec![]));
    let named = [mesh.id("migrate"), mesh.id("web")].into();
    mesh.give(Command::Remove(RemovalOrder { named, ..RemovalOrder::default() }));
    mesh.until(|it| it.catalog.services.is_empty());
}

#[test]
fn a_finished_global_job_does_not_run_again_when_its_node_is_back() {
    let mut mesh = Mesh::of(2);
    let global = job("web", "v1").with(|it| it.scale = Some(Scale::Global));
    mesh.program("v1", Completes);
    mesh.deploy([global.clone()]).done();
    for is_drained in [true, false] {
        mesh.tell_node("n2", |_| NodeCommand::Drain(is_drained));
        mesh.wait(10 * SECOND);
    }
    mesh.deploy([global]).done();
    let status = mesh.status("web");
    assert_eq!((status.state.word(), status.healthy, status.replicas), ("completed", 2, 2));
    assert_eq!(mesh.slots(Started, "v1").len(), 2);
}
