//! A live mesh of release 2, upgraded and taken back node by node.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::harness::*;

const POLICY: &[u8] = include_bytes!("../../examples/policies/two-strikes.wasm");

fn release_2() -> PathBuf {
    std::env::var_os("RELEASE_2")
        .expect("RELEASE_2 names its binary; see tests/build-release")
        .into()
}

fn mesh_of_release_2(mut mesh: Mesh, nodes: usize) -> Mesh {
    mesh.dir.program = release_2();
    mesh.populate(nodes, "");
    mesh.run("settings set format 2").ok();
    mesh
}

fn formats(mesh: &Mesh) -> Vec<u64> {
    mesh.nodes().iter().map(|node| node["format"].as_u64().unwrap()).collect()
}

/// Processes with a policy of their own, containers, and a singleton.
fn services(mesh: &Mesh, version: &str, prelude: &str) -> Value {
    let spread = json!({"replicas": 3, "update_config": {"failure_action": "rollback"}});
    let guarded = json!({"deploy": spread, "x-mesh": {"policies": {"on-failure": "strikes"}}});
    json!({
        "web": mesh.service(version, prelude, guarded),
        "boxed": mesh.container(version, prelude, json!({"deploy": spread, "ports": ["8080:80"]})),
        "only": mesh.service("v1", "", json!({"x-mesh": {"singleton": true}})),
    })
}

pub fn tasks(mesh: &Mesh) -> Vec<[Value; 3]> {
    eventually("every task is reported", || {
        let tasks = mesh.list("ps");
        let identity = |task: &Value| ["id", "pid", "restarts"].map(|key| task[key].clone());
        tasks
            .iter()
            .all(|it| it["state"] == "running")
            .then(|| tasks.iter().map(identity).collect())
    })
}

/// Through each node, by each release's command line.
fn assert_nothing_changes(mesh: &mut Mesh, before: &(Vec<[Value; 3]>, usize)) {
    for (via, program) in (0..3).flat_map(|via| [(via, release_2()), (via, this_build())]) {
        (mesh.via, mesh.dir.program) = (via, program);
        let deployed = mesh.json("deploy compose.yaml");
        let services = deployed["services"].as_array().unwrap();
        assert!(services.iter().all(|it| it["effect"] == "unchanged"), "{deployed}");
        until("every supervisor answers", || !mesh.run("ls").ok().stderr.contains("stale"));
    }
    assert_eq!(&state(mesh), before);
    until("every node has the same bytes", || {
        let backups = [0, 1, 2].map(|via| {
            mesh.via = via;
            mesh.run("backup copy").ok();
            std::fs::read(mesh.dir.path("copy")).unwrap()
        });
        backups.iter().all(|it| *it == backups[0])
    });
}

fn state(mesh: &Mesh) -> (Vec<[Value; 3]>, usize) {
    (tasks(mesh), mesh.journal().len())
}

#[test]
#[ignore = "needs root, Docker, and the binary of release 2 in RELEASE_2"]
fn a_live_mesh_is_upgraded_and_taken_back_and_then_deploys_rolls_back_and_fails_over() {
    let mut mesh = mesh_of_release_2(Mesh::engines_alone(3), 3);
    mesh.dir.write("strikes.wasm", POLICY);
    mesh.run("policy add strikes strikes.wasm").ok();
    for version in ["v0", "v1"] {
        mesh.compose(services(&mesh, version, ""));
        mesh.run("deploy compose.yaml").ok();
    }
    let before = state(&mesh);
    for node in 0..3 {
        mesh.restart_as(node, &this_build());
        assert_nothing_changes(&mut mesh, &before);
        assert_eq!(formats(&mesh), [0, 1, 2].map(|other| 2 + u64::from(other <= node)));
    }

    // Back again, now with keepers of both releases.
    mesh.compose(services(&mesh, "v2", ""));
    mesh.run("deploy compose.yaml").ok();
    let before = state(&mesh);
    for node in 0..3 {
        mesh.restart_as(node, &release_2());
        assert_nothing_changes(&mut mesh, &before);
    }
    mesh.run("rollout restart web").ok();
    (0..3).for_each(|node| mesh.restart_as(node, &this_build()));

    let mut hooked = services(&mesh, "v3", "");
    for name in ["web", "boxed"] {
        hooked[name]["pre_stop"] = json!([{"command": "echo leaving"}]);
    }
    mesh.compose(hooked);
    mesh.run("deploy compose.yaml").ok();
    mesh.compose(services(&mesh, "v4", "crash"));
    mesh.run("deploy compose.yaml").exits(3).says("Second failure");
    mesh.run("rollout undo boxed --to 1").ok();
    assert_eq!(mesh.marks("start", "v0").len(), 9, "a revision of release 2 runs again");
    mesh.run("logs boxed --revision 4").says("leaving");

    let first = mesh.journal().into_iter().filter(|it| it.service == "only").collect::<Vec<_>>();
    assert_eq!(first.len(), 1, "the singleton has run throughout");
    mesh.kill_host(number(&json!(first[0].node)));
    until("the others have its tasks", || {
        let running = mesh.list("ps").into_iter().filter(|it| it["state"] == "running");
        running.filter(|it| it["node"] != *first[0].node).count() == 7
    });
    mesh.via = (number(&json!(first[0].node)) + 1) % 3;
    assert_eq!(mesh.json("settings get format"), 2, "nothing here needs a newer format");
}

#[test]
#[ignore = "needs the binary of release 2 in RELEASE_2"]
fn format_3_waits_for_the_last_old_node_and_then_ends_going_back() {
    let mut mesh = mesh_of_release_2(Mesh::empty(None), 3);
    mesh.deploy("v1", "", &json!({})).ok();
    mesh.dir.program = this_build();
    // First under an old leader, and then under a new one.
    for (upgraded, old) in [(1, "n0, n2 run an older"), (0, "and n2 runs an older")] {
        mesh.restart_as(upgraded, &this_build());
        mesh.via = upgraded;
        mesh.run("settings set format 3").exits(6).says(old);
    }
    mesh.restart_as(2, &this_build());
    mesh.deploy("v2", "", &json!({})).ok();
    mesh.restart_as(2, &release_2());
    mesh.restart_as(2, &this_build());

    mesh.run("settings set format 3").ok().says("raised the mesh to format 3");
    mesh.run("settings set format 2").ok().says("already uses format 3");
    assert!(!mesh.deploy("v3", "", &json!({})).ok().stderr.contains("format"));
    mesh.run("events").says("the mesh now uses format 3");

    let before = mesh.journal();
    mesh.stop_daemon(2, nix::sys::signal::Signal::SIGTERM);
    mesh.dir.write("token", mesh.run("token").ok().stdout);
    mesh.dir.program = release_2();
    let refused = mesh.run("start --data-dir n2 --socket second").exits(1).says("upgrade it");
    assert!(!refused.stderr.contains("damaged"), "{refused:?}");
    let join =
        format!("--join {} --token-file token --listen {}:0", mesh.address(0), own_address());
    mesh.run(&format!("start --data-dir n3 --socket second --name n3 {join}"))
        .says("the mesh uses format 3");
    mesh.dir.program = this_build();
    mesh.start(2, "");
    mesh.run("deploy compose.yaml").ok().says("unchanged");
    assert_eq!(mesh.journal(), before);
}

#[test]
#[ignore = "needs the binary of release 2 in RELEASE_2"]
fn a_backup_of_either_release_restores_in_the_other() {
    for (writer, reader) in [(release_2(), this_build()), (this_build(), release_2())] {
        let mut mesh = mesh_of_release_2(Mesh::empty(None), 1);
        mesh.restart_as(0, &writer);
        mesh.dir.program = writer;
        mesh.dir.write("strikes.wasm", POLICY);
        let extra = json!({"x-mesh": {"policies": {"on-failure": "./strikes.wasm"}}});
        mesh.deploy("v1", "", &extra).ok();
        mesh.run("backup saved").ok();
        mesh.kill_host(0);
        std::fs::remove_dir_all(mesh.dir.path("n0")).unwrap();

        mesh.dir.program = reader;
        mesh.start(0, &format!("--name again --listen {}:0 --restore saved", own_address()));
        mesh.until_versions(&["v1"]);
        mesh.deploy("v1", "", &extra).ok().says("unchanged");
        mesh.deploy("v2", "crash", &extra).exits(4);
        mesh.run("why web").says("Tolerating the first failure");
    }
}

fn upgraded_at_format_1() -> Mesh {
    let mut mesh = Mesh::empty(None);
    mesh.dir.program = release_2();
    mesh.grow("");
    mesh.restart_as(0, &this_build());
    mesh.dir.program = this_build();
    mesh
}

/// Format 1 could not store its memo, or an answer of `retry` or `accept`.
#[test]
#[ignore = "needs the binary of release 2 in RELEASE_2"]
fn a_component_of_the_second_contract_raises_the_format() {
    let extra = json!({"x-mesh": {"policies": {"on-failure": "./strikes.wasm"}}});
    for command in ["policy add strikes.wasm", "deploy compose.yaml"] {
        let mesh = upgraded_at_format_1();
        mesh.dir.write("strikes.wasm", POLICY);
        mesh.compose(json!({"web": mesh.service("v1", "", extra.clone())}));
        mesh.run(command).ok();
        assert_eq!(mesh.json("settings get format"), 2, "{command}");
    }
}

#[test]
#[ignore = "needs the binary of release 2 in RELEASE_2"]
fn a_policys_memo_does_not_raise_the_format_and_a_persons_command_does() {
    let mesh = upgraded_at_format_1();
    let answer = json!({"action": "advance", "slots": 1, "reason": "", "memo": {"seen": 1}});
    mesh.dir.write("pace.wasm", wasi::answering(answer));
    let mut extra = json!({"x-mesh": {"policies": {"pace": "./pace.wasm"}}});
    ["v1", "v2"].iter().for_each(|version| _ = mesh.deploy(version, "", &extra).ok());
    mesh.run("why web").says("pace by pace.wasm");
    assert_eq!(mesh.json("settings get format"), 1);

    extra["post_start"] = json!([{"command": "true"}]);
    mesh.deploy("v3", "", &extra).ok().says("raised the mesh to format 2");
}

#[test]
#[ignore = "needs the binary of release 2 in RELEASE_2"]
fn the_shipped_policies_keep_a_mesh_at_format_1_and_agree_with_their_recorded_decisions() {
    let mut mesh = Mesh::empty(None);
    mesh.dir.program = release_2();
    mesh.grow("");
    let policies = json!({"pace": "canary", "on-failure": "quorum-guard", "on-delete": "protect"});
    let extra =
        json!({"restart": "no", "deploy": {"replicas": 2}, "x-mesh": {"policies": policies}});
    ["v1", "v2"].iter().for_each(|version| _ = mesh.deploy(version, "", &extra).ok());

    mesh.restart_as(0, &this_build());
    mesh.dir.program = this_build();
    mesh.run("policy default pace deploy-window").ok();
    mesh.deploy("v3", "", &extra).ok();
    mesh.deploy("v4", "crash", &extra).exits(3).says("puts the quorum at risk");
    let replayed = mesh.list("policy replay canary web");
    assert!(replayed.iter().any(|it| it["recorded"]["question"]["revision"] == 2), "{replayed:?}");
    assert!(replayed.iter().all(|it| it["differs"] == false), "{replayed:?}");
    assert_eq!(mesh.json("settings get format"), 1);
}
