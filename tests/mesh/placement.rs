//! The `placement` hook.

use serde_json::{Value, json};

use crate::harness::*;

fn nodes(mesh: &Mesh) -> Vec<String> {
    mesh.alive().into_iter().map(|it| it.node).collect()
}

fn deploy(mesh: &Mesh, version: &str, policy: Value, placement: Value) {
    let extra = json!({
        "deploy": {"replicas": 4, "placement": placement},
        "x-mesh": {"policies": {"placement": policy}},
    });
    mesh.deploy(version, "", &extra).ok();
}

#[test]
fn pack_fills_nodes_in_turn_through_an_update_and_a_drain() {
    let (mesh, pack) = (Mesh::of(3), json!({"module": "pack", "settings": {"max_tasks": 3}}));
    for version in ["v1", "v2"] {
        deploy(&mesh, version, pack.clone(), json!({}));
        assert_eq!(nodes(&mesh), ["n0", "n0", "n0", "n1"]);
    }
    mesh.run("node drain n0").ok();
    until("they have moved", || nodes(&mesh) == ["n1", "n1", "n2", "n1"]);
}

#[test]
fn if_the_policy_fails_the_tasks_are_spread() {
    let mesh = Mesh::of(2);
    mesh.dir.write("trap.wasm", wasi::command("unreachable", ""));
    deploy(&mesh, "v1", json!("./trap.wasm"), json!({}));
    assert_eq!(nodes(&mesh).iter().filter(|it| *it == "n0").count(), 2);
    mesh.run("why web").says("the policy failed");
}
