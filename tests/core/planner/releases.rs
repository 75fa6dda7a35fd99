//! A project's releases: undoing them, and rolling an atomic one back.

use mesh_core::{
    catalog::{Command, ServiceCommand, state},
    model::{Condition, ReleaseOutcome, Scale, ServiceSpec},
    policy::Hook,
};

use super::{
    mesh::*,
    tasks::{Event::*, Program::*, *},
};

/// `web` depends on `api`, which waits for `migrate`. `change` is applied to `web`.
fn release(number: u32, change: impl FnOnce(ServiceSpec) -> ServiceSpec) -> [ServiceSpec; 3] {
    [
        job("migrate", &format!("migrate-{number}")),
        spec("api", &format!("api-{number}")).after("migrate", Condition::Completed),
        change(spec("web", &format!("web-{number}")).after("api", Condition::Healthy)),
    ]
}

fn plain(number: u32) -> [ServiceSpec; 3] {
    release(number, |web| web)
}

fn two(spec: ServiceSpec) -> ServiceSpec {
    ServiceSpec { scale: Some(Scale::Replicas(2)), ..spec }
}

fn paused_midway(spec: ServiceSpec) -> ServiceSpec {
    two(spec).choosing(Hook::Pace, "canary")
}

fn with_migrations() -> Mesh {
    let mut mesh = Mesh::of(1);
    (1..=3).for_each(|number| mesh.program(&format!("migrate-{number}"), Completes));
    mesh
}

fn undo() -> Command {
    Command::UndoRelease { project: "app".into(), to: None }
}

fn outcomes(mesh: &Mesh) -> Vec<ReleaseOutcome> {
    state::releases_of(&mesh.catalog, "app").iter().map(|it| it.outcome).collect()
}

#[test]
fn an_undo_skips_a_release_that_failed() {
    let mut mesh = with_migrations();
    mesh.program("web-2", Crashes);
    mesh.deploy(plain(1)).done();
    mesh.deploy(plain(2)).halted("aborted");
    mesh.deploy(plain(3)).done();
    mesh.run(undo()).done();
    assert_eq!(mesh.versions(), ["api-1", "web-1"]);
}

#[test]
fn an_undo_passes_over_a_change_of_replicas_and_a_release_that_was_cut_short() {
    use ReleaseOutcome::{Completed, Superseded};
    let mut mesh = with_migrations();
    mesh.deploy(release(1, two)).done();
    mesh.deploy(release(2, paused_midway)).halted("paused");
    mesh.deploy(plain(3)).done();
    mesh.deploy(release(3, |web| web.with(|it| it.scale = Some(Scale::Replicas(1))))).done();
    assert_eq!(outcomes(&mesh), [Completed, Superseded, Completed]);
    mesh.run(undo()).done();
    assert_eq!(state::releases_of(&mesh.catalog, "app")[3].restores, Some(1));
    assert_eq!(mesh.versions(), ["api-1", "web-1"]);
}

#[test]
fn a_release_in_which_one_service_was_undone_midway_is_superseded() {
    let mut mesh = with_migrations();
    mesh.deploy(release(1, two)).done();
    mesh.deploy(release(2, paused_midway)).halted("paused");
    mesh.give(Command::Service(mesh.id("web"), ServiceCommand::Undo { to: None }));
    assert_eq!(outcomes(&mesh)[1], ReleaseOutcome::Superseded);
}

#[test]
fn an_undo_keeps_a_job_that_has_not_begun_from_ever_running() {
    let warm = |version| spec("warm", version).never_restarted().after("web", Condition::Healthy);
    let mut mesh = Mesh::of(1);
    mesh.program("warm-1", Completes);
    mesh.program("warm-2", Completes);
    mesh.deploy([web("v1", 2), warm("warm-1")]).done();
    mesh.deploy([paused_midway(spec("web", "v2")), warm("warm-2")]).halted("paused");
    mesh.run(undo()).done();
    mesh.wait(MINUTE);
    assert_eq!((mesh.slots(Started, "warm-1"), mesh.slots(Started, "warm-2")), (vec![1], vec![]));
}

#[test]
fn a_failed_migration_rolls_an_atomic_release_back_before_anything_else_changes() {
    let mut mesh = with_migrations();
    mesh.program("migrate-2", Crashes);
    mesh.deploy(plain(1)).done();
    let (before, deploying) = (mesh.alive(), mesh.give_atomic(plain(2)));
    mesh.finish(deploying).rolled_back("release 2 failed");
    assert_eq!((mesh.alive(), mesh.slots(Started, "migrate-1")), (before, vec![1]));
}
