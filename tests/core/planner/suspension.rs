//! `suspend` and `resume`.

use mesh_core::{model::Condition, policy::FailureAction};

use super::{
    mesh::*,
    tasks::{Event::*, Program::*, *},
};

#[test]
fn a_bad_revision_deployed_meanwhile_is_rolled_back_on_resuming() {
    let web = |version| {
        web(version, 1).with(|it| it.settings.update.failure_action = FailureAction::Rollback)
    };
    let mut mesh = Mesh::of(1);
    mesh.program("v2", Crashes);
    mesh.deploy([web("v1")]).done();
    mesh.suspend("web", true).done();
    mesh.deploy([web("v2")]).done();
    mesh.suspend("web", false).rolled_back("1 of 1");
    assert_eq!(mesh.versions(), ["v1"]);
}

#[test]
fn a_finished_job_is_not_run_again_and_a_suspended_one_holds_its_dependents() {
    let release = |migration, version| {
        [job("migrate", migration), spec("web", version).after("migrate", Condition::Completed)]
    };
    let mut mesh = Mesh::of(1);
    mesh.program("m1", Completes);
    mesh.program("m2", Completes);
    mesh.deploy(release("m1", "v1")).done();
    mesh.suspend("migrate", true).done();
    mesh.suspend("migrate", false).done();
    assert_eq!((mesh.slots(Started, "m1"), mesh.slots(Started, "v1")), (vec![1], vec![1]));

    mesh.suspend("migrate", true).done();
    mesh.deploy(release("m2", "v2")).halted("app/migrate, which is suspended");
    mesh.suspend("migrate", false).done();
    mesh.until_versions(&["v2"]);
    assert!(mesh.when(Completed, "m2") < mesh.when(Signalled, "v1"));
}
