//! Policies decide, and a broken one decides nothing.

use serde_json::{Value, json};

use crate::harness::{
    wasi::{SLEEP, command},
    *,
};

fn guarded(replicas: u32) -> Value {
    json!({
        "restart": "no",
        "deploy": {"replicas": replicas},
        "x-mesh": {"policies": {"on-failure": "./guard.wasm"}},
    })
}

fn failure_decisions(mesh: &Mesh) -> Vec<Value> {
    let decisions = mesh.json("why web")["decisions"].as_array().unwrap().clone();
    decisions.into_iter().filter(|it| it["hook"] == "on-failure").collect()
}

#[test]
fn a_users_component_replaces_the_built_in_policy_wherever_the_supervisor_is() {
    let mut mesh = Mesh::of(3);
    mesh.deploy("v1", "", &json!({"restart": "no", "deploy": {"replicas": 4}})).ok();
    mesh.via = (number(&mesh.json("inspect web")["supervisor"]["node"]) + 1) % 3;
    mesh.dir.write("guard.wasm", include_bytes!("../../examples/policies/two-strikes.wasm"));
    let before = mesh.alive();
    mesh.deploy("v1", "", &guarded(4)).ok();
    assert_eq!(mesh.alive(), before, "a change of policy restarts nothing");

    mesh.deploy("v2", "crash", &guarded(4)).exits(3).says("Second failure");
    assert_eq!((mesh.marks("start", "v2").len(), mesh.versions()), (2, vec!["v1".to_owned(); 4]));
    let decisions = failure_decisions(&mesh);
    assert_eq!(
        decisions.iter().map(|it| &it["answer"]["action"]).collect::<Vec<_>>(),
        ["continue", "rollback"]
    );
    let question = &decisions[1]["question"];
    assert_eq!(
        (&question["failed"], &question["total"], &question["exit_status"]),
        (&json!(2), &json!(4), &json!(7))
    );
    assert_eq!(
        (&question["revisions"][0]["healthy"], &decisions[1]["policy"]),
        (&json!(2), &json!("guard.wasm"))
    );
}

#[test]
fn a_wasi_command_can_be_a_policy() {
    let mesh = Mesh::of(1);
    mesh.dir.write(
        "guard.wasm",
        command("(call $print)", r#"{"action": "rollback", "reason": "from a command"}"#),
    );
    mesh.deploy("v1", "", &guarded(1)).ok();
    mesh.deploy("v2", "crash", &guarded(1)).exits(3).says("from a command");
}

#[test]
fn a_policy_that_misbehaves_aborts_the_rollout_and_says_how() {
    let mesh = Mesh::of(1);
    for (body, text, cause) in [
        ("(loop br 0)", "", "ran out of"),
        (SLEEP, "", "ran out of time"),
        ("unreachable", "", "trapped"),
        ("(drop (memory.grow (i32.const 60000)))", "", "MiB of memory"),
        (
            "(local i32) (loop (call $print) (br_if 0 (i32.lt_u (local.tee 0 (i32.add (local.get \
             0) (i32.const 1))) (i32.const 100))))",
            &"x".repeat(4000),
            "over the limit",
        ),
        ("(call $print)", r#"{"action": "cascade", "reason": ""}"#, "not an answer to on-failure"),
    ] {
        mesh.dir.write("guard.wasm", command(body, text));
        mesh.deploy("v1", "crash", &guarded(1)).exits(4).says(cause);
        assert_eq!(failure_decisions(&mesh).pop().unwrap()["answer"]["action"], "abort");
    }
}

#[test]
fn an_unusable_module_is_refused_before_anything_changes() {
    let mesh = Mesh::of(1);
    let foreign =
        wat::parse_str(r#"(module (import "env" "ask" (func)) (func (export "_start")))"#).unwrap();
    for (module, why) in [
        (&b"#!/bin/sh"[..], "not a WASM module"),
        (b"\0asm\x01\0\0\0junk", "not valid WASM"),
        (&foreign, "an import that policies cannot use"),
    ] {
        mesh.dir.write("guard.wasm", module);
        mesh.deploy("v1", "", &guarded(1)).exits(2).says(why);
    }
    mesh.dir.write("guard.wasm", include_bytes!("../../examples/policies/two-strikes.wasm"));
    mesh.deploy("v1", "", &json!({"x-mesh": {"policies": {"cleanup": "./guard.wasm"}}}))
        .exits(2)
        .says("no cleanup hook");
    assert!(mesh.list("ls").is_empty());
}

#[test]
fn a_cleanup_policy_cannot_delete_the_current_or_the_newest_stable_revision() {
    let mesh = Mesh::of(1);
    mesh.dir.write(
        "purge.wasm",
        command("(call $print)", r#"{"action": "delete", "reason": "purge"}"#),
    );
    let extra = json!({"restart": "no", "x-mesh": {"policies": {"cleanup": "./purge.wasm"}}});
    mesh.deploy("v1", "", &extra).ok();
    mesh.deploy("v2", "", &extra).ok();
    mesh.deploy("v3", "crash", &extra).exits(4);
    assert_eq!(
        mesh.list("rollout history web").iter().map(|it| &it["revision"]).collect::<Vec<_>>(),
        [2, 3]
    );
}

fn ask(dir: &Scratch, arguments: &str, question: &str) -> Finished {
    dir.write("question", question);
    let question = std::fs::File::open(dir.path("question")).unwrap();
    Running::start(dir.command(&format!("policy run {arguments}")).stdin(question)).finish()
}

/// The fixtures were built against the released contract, and must never be rebuilt.
#[test]
fn modules_built_against_the_released_contract_answer_with_no_node() {
    let dir = Scratch::new();
    dir.write("component.wasm", include_bytes!("../fixtures/policy-1.0.0-component.wasm"));
    dir.write("command.wasm", include_bytes!("../fixtures/policy-1.0.0-command.wasm"));
    let failure = r#"{"hook": "on-failure", "failed": 2, "total": 6}"#;
    ask(&dir, "command.wasm on-failure", failure).ok().says("rollback");
    ask(&dir, "component.wasm on-failure", failure).ok().says("abort");
    for (hook, action) in OTHER_HOOKS {
        ask(&dir, &format!("component.wasm {hook}"), "{}").ok().says(action);
    }
    ask(&dir, "builtin cleanup", failure).exits(2).says("not a valid cleanup question");
    ask(&dir, "builtin on-failure", r#"{"faild": 1}"#).exits(2).says("unknown field `faild`");
    ask(&dir, "canary cleanup", "{}").exits(2).says("only pace");
}

#[test]
fn a_module_for_the_first_contract_can_still_be_added_and_decides_a_rollout() {
    let mesh = Mesh::of(1);
    mesh.dir.write("old.wasm", include_bytes!("../fixtures/policy-1.0.0-component.wasm"));
    mesh.run("policy add old.wasm").ok();
    let extra = json!({"restart": "no", "x-mesh": {"policies": {"on-failure": "old"}}});
    mesh.deploy("v1", "", &extra).ok();
    mesh.deploy("v2", "crash", &extra).exits(4);
    let decision = failure_decisions(&mesh).pop().unwrap();
    assert_eq!((&decision["policy"], &decision["error"]), (&json!("old"), &Value::Null));
}

const OTHER_HOOKS: [(&str, &str); 5] = [
    ("cleanup", "preserve"),
    ("on-delete", "refuse"),
    ("on-node-lost", "reschedule"),
    ("on-duplicate", "keep-replacement"),
    ("pace", "advance"),
];

#[test]
fn a_wasi_command_can_answer_every_hook_and_sees_no_real_clock_randomness_or_files() {
    let dir = Scratch::new();
    for (hook, action) in OTHER_HOOKS {
        let answer = json!({"action": action, "slots": 1, "reason": "mine"}).to_string();
        dir.write("command.wasm", command("(call $print)", &answer));
        ask(&dir, &format!("command.wasm {hook}"), "{}").ok().says(action);
    }
    // It prints what it can find out: two clocks, random bytes, its variables and a first
    // directory.
    let curious = r#"(module
        (import "wasi_snapshot_preview1" "fd_write"
            (func $write (param i32 i32 i32 i32) (result i32)))
        (import "wasi_snapshot_preview1" "clock_time_get"
            (func $clock (param i32 i64 i32) (result i32)))
        (import "wasi_snapshot_preview1" "random_get" (func $random (param i32 i32) (result i32)))
        (import "wasi_snapshot_preview1" "environ_sizes_get"
            (func $variables (param i32 i32) (result i32)))
        (import "wasi_snapshot_preview1" "fd_prestat_get"
            (func $directory (param i32 i32) (result i32)))
        (memory (export "memory") 1)
        (data (i32.const 0) "\40\00\00\00\80\00\00\00")
        (func (export "_start")
            (drop (call $clock (i32.const 0) (i64.const 0) (i32.const 64)))
            (drop (call $clock (i32.const 1) (i64.const 0) (i32.const 72)))
            (drop (call $random (i32.const 80) (i32.const 64)))
            (drop (call $variables (i32.const 16) (i32.const 20)))
            (if (i32.or (i32.load (i32.const 16))
                (i32.eqz (call $directory (i32.const 3) (i32.const 24)))) (then unreachable))
            (drop (call $write (i32.const 2) (i32.const 0) (i32.const 1) (i32.const 8)))))"#;
    dir.write("curious.wasm", wat::parse_str(curious).unwrap());
    let [first, second] = [(); 2]
        .map(|()| ask(&dir, "curious.wasm pace", "{}").exits(1).says("not one JSON answer").stderr);
    assert!(first == second && first.len() > 200, "{first}\n{second}");
}

#[test]
fn a_module_for_another_contract_is_refused() {
    let dir = Scratch::new();
    let built = include_bytes!("../fixtures/policy-1.0.0-component.wasm");
    let edits: [(&[u8], &[u8], &str); 2] = [
        (b"@1.0.0", b"@9.0.0", "needs contract mesh:policy 9.0.0"),
        (b"max-failure", b"min-failure", "differs from contract"),
    ];
    for (from, to, complaint) in edits {
        let mut edited = built.to_vec();
        let places: Vec<_> = (0..built.len()).filter(|at| built[*at..].starts_with(from)).collect();
        places.into_iter().for_each(|at| edited[at..][..to.len()].copy_from_slice(to));
        dir.write("other.wasm", edited);
        ask(&dir, "other.wasm pace", "{}").exits(2).says(complaint);
    }
}

#[test]
fn an_added_policy_reaches_every_node_and_is_replaced_without_a_restart_and_kept_while_in_use() {
    let mut mesh = Mesh::with(3, "--failure-timeout 3s");
    mesh.dir
        .write("guard.wasm", command("(call $print)", r#"{"action": "abort", "reason": "first"}"#));
    mesh.run("policy add guard.wasm").ok();
    mesh.run("policy default on-failure guard").ok();
    let extra = json!({"restart": "no", "deploy": {"replicas": 2}});
    mesh.deploy("v1", "", &extra).ok();
    mesh.run("policy rm guard").exits(6).says("in use");

    let before = mesh.alive();
    mesh.dir.write("strikes.wasm", include_bytes!("../../examples/policies/two-strikes.wasm"));
    let digest = mesh.json("policy add guard strikes.wasm")["digest"].clone();
    let is_compiled_on = |node| {
        let mut files =
            std::fs::read_dir(mesh.dir.path(&format!("n{node}/compiled"))).unwrap().flatten();
        files.any(|it| {
            it.file_name()
                .to_string_lossy()
                .starts_with(&digest.as_str().unwrap()["sha256:".len()..])
        })
    };
    until("every node has compiled it ahead of need", || (0..3).all(is_compiled_on));
    assert_eq!(mesh.alive(), before);
    mesh.deploy("v2", "crash", &extra).exits(3).says("Second failure");

    let supervisor = number(&mesh.json("inspect web")["supervisor"]["node"]);
    mesh.kill_host(supervisor);
    until("another supervises", || mesh.json("inspect web")["supervisor"]["epoch"] == 2);
    assert!(failure_decisions(&mesh).iter().map(|it| &it["digest"]).eq([&digest; 2]));
    mesh.run("policy replay guard web").ok().says("0 of 2 decisions");
    mesh.run("policy replay guard.wasm web").ok().says("2 of 2 decisions").says("first");
    mesh.run("policy default on-failure builtin").ok();
    mesh.run("policy rm guard").ok();
}

#[test]
fn a_canary_pauses_at_each_step_and_a_closed_window_holds() {
    let mesh = Mesh::of(1);
    let paced = |module, settings| {
        json!({
            "deploy": {"replicas": 4},
            "x-mesh": {"policies": {"pace": {"module": module, "settings": settings}}},
        })
    };
    let canary = paced("canary", json!({"steps": [25, 50], "pause": true}));
    mesh.deploy("v1", "", &canary).ok();
    mesh.deploy("v2", "", &canary).exits(4).says("1 of 4");
    mesh.run("rollout resume web").exits(4);
    assert_eq!(mesh.versions(), ["v2", "v2", "v1", "v1"]);
    mesh.run("scale web=5").ok();
    assert!(mesh.marks("start", "v2").len() == 2, "a new slot waits for the policy too");
    mesh.run("scale web=4").ok();
    mesh.run("rollout resume web").ok();
    mesh.run(r#"policy replay canary web --settings {"steps":[100]}"#)
        .ok()
        .says("Advancing to 4 of 4");

    // A window of the next hour but one in UTC is open two hours to the east.
    let hour = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600;
    let window = paced(
        "deploy-window",
        json!({"from": format!("{}:00", (hour + 2) % 24), "to": format!("{}:00", (hour + 4) % 24)}),
    );
    mesh.compose(json!({"web": mesh.service("v3", "", window)}));
    mesh.run("deploy compose.yaml --detach").ok();
    until("it holds", || mesh.run("why web").stdout.contains("for the deploy window"));
    assert_eq!(mesh.versions(), ["v2"; 4]);
    mesh.run("settings set time-zone Etc/GMT-2").ok();
    mesh.until_versions(&["v3"; 4]);
}

#[test]
fn quorum_guard_and_protect_are_ready_by_name() {
    let mesh = Mesh::of(1);
    let deploy = |version, prelude| {
        let policies =
            json!({"pace": "quorum-guard", "on-failure": "quorum-guard", "on-delete": "protect"});
        let db = json!({
            "restart": "no",
            "deploy": {"replicas": 3, "update_config": {"parallelism": 0}},
            "x-mesh": {"policies": policies},
        });
        // The cascade also reaches it through a provider that has no objection.
        let web = json!({"depends_on": ["db", "api"], "labels": ["protected"]});
        let api = mesh.service("api", "", json!({"depends_on": ["db"]}));
        mesh.compose(json!({
            "db": mesh.service(version, prelude, db),
            "api": api,
            "web": mesh.service("web", "", web),
        }));
        mesh.run("deploy compose.yaml")
    };
    deploy("v1", "").ok();
    deploy("v2", "crash").exits(3);
    assert_eq!(mesh.marks("signalled", "v1").len(), 1);
    mesh.run("rm db --cascade").exits(6).says("label protected");
}

#[test]
fn a_stuck_policy_delays_no_other_service_and_its_output_and_failure_are_recorded() {
    let mesh = Mesh::of(1);
    mesh.dir.write("guard.wasm", command(&format!("(call $print) {SLEEP}"), "thinking"));
    let stuck = mesh.service("bad", "crash", guarded(1));
    mesh.compose(json!({"web": stuck, "other": mesh.service("v1", "await go", json!({}))}));
    let deploy = mesh.spawn("deploy compose.yaml");
    until("it has crashed", || !mesh.marks("crash", "bad").is_empty());
    mesh.dir.write("go", "");
    deploy.finish().exits(4).says("other: running");
    assert_eq!(failure_decisions(&mesh)[0]["output"], "thinking");
    mesh.run("events web").ok().says("policy guard.wasm failed at on-failure");
}

#[test]
fn a_question_that_waits_for_a_missing_module_is_dropped_once_another_is_chosen() {
    let mut mesh = Mesh::of(1);
    mesh.dir.write("pace.wasm", command("(call $print)", r#"{"action": "pause", "reason": ""}"#));
    let paced = json!({"x-mesh": {"policies": {"pace": "./pace.wasm"}}});
    mesh.deploy("v1", "", &paced).ok();
    mesh.run("policy add pace.wasm").ok();
    mesh.stop_daemon(0, nix::sys::signal::Signal::SIGTERM);
    for cache in ["n0/blobs", "n0/compiled"] {
        std::fs::remove_dir_all(mesh.dir.path(cache)).unwrap();
    }
    mesh.start(0, "");
    mesh.run("rollout restart web --detach").ok();
    until("it waits", || mesh.run("why web").stdout.contains("pace policy's answer"));
    mesh.deploy("v2", "", &json!({})).ok();
}

#[test]
fn decisions_too_large_to_record_hold_no_removal_up() {
    let mesh = Mesh::of(1);
    let idle = |extra| mesh.service("v1", "", extra);
    let mut services = json!({"db": idle(json!({"labels": {"note": "x".repeat(100_000)}}))});
    for consumer in 0..50 {
        services[format!("c{consumer}")] = idle(json!({"scale": 0, "x-mesh": {"binds": ["db"]}}));
    }
    mesh.compose(services);
    mesh.run("deploy compose.yaml").ok();
    mesh.run("rm db --cascade").ok();
}
