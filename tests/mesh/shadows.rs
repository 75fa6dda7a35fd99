//! What all hooks have: shadows, the memo, and the facts of the second contract.

use mesh_policy_host::{Cache, cache::shipped};
use serde_json::{Value, json};

use crate::harness::*;

fn questions(mesh: &Mesh, hook: &str) -> Vec<Value> {
    let decisions = mesh.json("why web")["decisions"].as_array().unwrap().clone();
    decisions.into_iter().filter(|it| it["hook"] == hook).map(|it| it["question"].clone()).collect()
}

#[test]
fn a_shadow_is_asked_and_recorded_and_changes_nothing() {
    let mesh = Mesh::of(2);
    // A decision does not wait for a shadow that is still being compiled.
    for node in ["n0", "n1"] {
        let cache = Cache::new(mesh.dir.path(&format!("{node}/compiled"))).unwrap();
        for name in ["restricted", "regression-guard"] {
            cache.compile_here(shipped(name).unwrap()).unwrap();
        }
    }
    mesh.dir.write(
        "n1.wasm",
        wasi::answering(json!({"action": "place", "node": "n1", "reason": "there"})),
    );
    mesh.dir.write("trap.wasm", wasi::command("unreachable", ""));
    let shadow = |module| json!({"module": module, "shadow": true});
    let policies = json!({
        "placement": shadow("./n1.wasm"),
        "pace": ["canary", shadow("./trap.wasm")],
        "judge": shadow("regression-guard"),
    });
    let extra =
        json!({"deploy": {"replicas": 2}, "x-mesh": {"policies": policies, "watch": "100ms"}});
    mesh.run("policy default admit restricted --shadow --settings {\"deny_processes\":true}").ok();
    mesh.deploy("v1", "", &extra).ok();
    mesh.run("why web").says("shadow n1.wasm disagreed with 1 of the last 1 placement decisions");
    mesh.deploy("v2", "", &extra).ok();
    assert_eq!(mesh.alive().iter().filter(|it| it.version == "v2" && it.node == "n0").count(), 1);
    let why = mesh
        .run("why web")
        .says("shadow trap.wasm disagrees: the policy failed")
        .says("shadow regression-guard has no verdict yet")
        .says("Waiting for traffic: 0 of 500 requests so far");
    why.says("shadow restricted disagrees").says("shadow n1.wasm agrees");
}

#[test]
fn a_memo_comes_back_with_the_next_question_and_so_do_who_asked_and_what_changed() {
    let mut mesh = Mesh::of(1);
    mesh.dir.write(
        "pace.wasm",
        wasi::answering(
            json!({"action": "advance", "slots": 1, "reason": "", "memo": {"seen": 1}}),
        ),
    );
    let extra = json!({"environment": {"A": "1"}, "x-mesh": {"policies": {"pace": "./pace.wasm"}}});
    ["v1", "v2"].iter().for_each(|version| _ = mesh.deploy(version, "", &extra).ok());
    mesh.restart_as(0, &this_build());
    mesh.run("rollout restart web").ok();
    mesh.run("rollout undo web").ok();
    let contexts =
        Vec::from_iter(questions(&mesh, "pace").into_iter().map(|it| it["context"].clone()));
    let facts = contexts.iter().map(|it| {
        json!([
            it["memo"],
            it["rollout"]["trigger"],
            it["rollout"]["revision"]["changes"],
            it["rollout"]["previous"]["number"]
        ])
    });
    let memo = r#"{"seen":1}"#;
    assert_eq!(
        Value::from_iter(facts),
        json!([[null, "deploy", ["command"], 1], [memo, "restart", [], 2], [memo, "undo", [], 3]])
    );
    assert!(contexts[0]["rollout"]["actor"].as_str().unwrap().ends_with("@n0"));
}

#[test]
fn a_component_of_the_second_contract_knows_each_revisions_labels() {
    let mesh = Mesh::of(1);
    let policy =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/policies/keep-releases/policy.wasm");
    let deploy = |version, labels| {
        mesh.deploy(
            version,
            "",
            &json!({"deploy": {"labels": labels}, "x-mesh": {"policies": {"cleanup": policy}}}),
        )
        .ok()
    };
    deploy("v1", json!({"release": "1.0"}));
    ["v2", "v3"].into_iter().for_each(|version| _ = deploy(version, json!({})));
    let mut kept = Vec::from_iter(
        mesh.list("rollout history web").iter().map(|it| it["revision"].as_u64().unwrap()),
    );
    kept.sort_unstable();
    assert_eq!(kept, [1, 3]);
    mesh.run(&format!("policy replay {policy} web")).ok().says("0 of 3 decisions would differ");
}

#[test]
fn retry_gives_a_slot_a_new_task_and_not_without_end() {
    let mesh = Mesh::of(1);
    mesh.dir.write("retry.wasm", wasi::answering(json!({"action": "retry", "reason": "again"})));
    let extra = json!({"restart": "no", "x-mesh": {"policies": {"on-failure": "./retry.wasm"}}});
    mesh.deploy("v1", "", &extra).ok();
    mesh.deploy("v2", "echo last words; crash", &extra)
        .exits(4)
        .says("a slot is retried at most 10 times");
    assert_eq!(mesh.marks("start", "v2").len(), 11);
    assert!(questions(&mesh, "on-failure")[0]["output"].as_str().unwrap().contains("last words"));
}
