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
