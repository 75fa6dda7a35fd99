//! `suspend` and `resume`.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_suspended_service_stays_stopped_through_a_deploy_and_comes_back_at_its_count() {
    let mesh = Mesh::of(2);
    mesh.deploy("v1", "linger=0.3", &json!({})).ok();
    mesh.run("scale web=3").ok();
    mesh.run("suspend web").ok().says("suspended");
    assert!(mesh.alive().is_empty());
    mesh.deploy("v2", "", &json!({})).ok();
    mesh.run("suspend web").ok();
    assert!(mesh.marks("start", "v2").is_empty());
    assert_eq!(mesh.list("ls")[0]["state"], "suspended");
    mesh.run("resume web").ok();
    assert_eq!(mesh.versions(), ["v2"; 3]);
}

#[test]
fn a_bad_revision_deployed_meanwhile_is_rolled_back_on_resuming() {
    let mesh = Mesh::of(1);
    let rollback = json!({"deploy": {"update_config": {"failure_action": "rollback"}}});
    mesh.deploy("v1", "", &rollback).ok();
    mesh.run("suspend web").ok();
    mesh.deploy("v2", "crash", &rollback).ok();
    mesh.run("resume web").exits(3);
    assert_eq!(mesh.versions(), ["v1"]);
}

#[test]
fn a_finished_one_shot_is_not_run_again_and_a_suspended_one_holds_its_dependents() {
    let mesh = Mesh::of(1);
    let deploy = |version| {
        let after =
            json!({"depends_on": {"migrate": {"condition": "service_completed_successfully"}}});
        mesh.compose(json!({
            "migrate": mesh.service(version, "exit 0", json!({})),
            "web": mesh.service(version, "", after),
        }));
        mesh.run("deploy compose.yaml")
    };
    deploy("v1").ok();
    mesh.run("suspend migrate").ok();
    mesh.run("resume migrate").ok();
    assert_eq!(mesh.marks("start", "v1").len(), 2);
    mesh.run("suspend migrate").ok();
    deploy("v2").exits(4).says("app/migrate, which is suspended");
    mesh.run("resume migrate").ok();
    mesh.until_versions(&["v2"]);
}
