//! A mesh that is old enough to have filled its bounded histories.

use serde_json::{Value, json};

use crate::harness::*;

const READS: &str = "ls, ps --all, events, inspect mine/s0, why mine/s0, rollout history mine/s0, \
    rollout history -p mine, volume ls, secret ls, policy ls, ingress, nodes, request GET metrics";

#[test]
fn every_role_can_read_a_mesh_whose_histories_are_full() {
    let mesh = Mesh::of(1);
    let names = Vec::from_iter((0..40).map(|number| format!("s{number}")));
    let idle = |name| (name, mesh.service("v1", "", json!({"deploy": {"replicas": 0}})));
    mesh.compose(Value::from_iter(names.iter().map(idle)));
    let mut targets = String::new();
    for project in ["mine", "theirs"] {
        mesh.run(&format!("deploy compose.yaml -p {project}")).ok();
        targets.extend(names.iter().map(|name| format!(" {project}/{name}")));
    }
    // Past the bounds on events, receipts and past rollouts.
    for round in 0..26 {
        mesh.run(&format!("{} --detach {targets}", ["suspend", "resume"][round % 2])).ok();
        (0..2).for_each(|_| _ = mesh.run("rollout restart mine/s0 --detach").ok());
    }
    assert!(
        !mesh.run("events").ok().stdout.contains("mesh was created"),
        "the events are not full"
    );

    let scopes = ["read --project mine", "deploy --project mine", "read", "deploy", "admin"];
    for (number, scope) in scopes.into_iter().enumerate() {
        let laptop = mesh.laptop(&format!("c{number} --role {scope}"));
        for command in READS.split(", ") {
            let printed = laptop.run(&format!("{command} --json")).ok().stdout;
            assert!(
                !(scope.contains("mine") && printed.contains("theirs")),
                "{command}: {printed}"
            );
        }
        laptop.run("events").says("mine/s39");
    }
    assert!(is_alive(mesh.pid(0)));
}
