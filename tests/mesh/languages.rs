//! The example policy in each language: written by `policy new`, built, and put to work.

use std::{fs::File, process::Command, time::Duration};

use serde_json::{Value, json};

use crate::harness::*;

/// A module that carries an interpreter takes the compiler long, and longer on a busy machine.
const COMPILING: Duration = Duration::from_secs(600);

fn decides_a_rollout_and_replays_it(language: &str) {
    let mesh = Mesh::of(1);
    mesh.run(&format!("policy new --lang {language} project")).ok();
    let built = Command::new(mesh.dir.path("project/build")).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    mesh.spawn("policy add strikes project/policy.wasm").finish_within(COMPILING).ok();

    let extra = json!({
        "restart": "no",
        "deploy": {"replicas": 3},
        "x-mesh": {"policies": {"on-failure": "strikes"}},
    });
    mesh.deploy("v1", "", &extra).ok();
    mesh.deploy("v2", "crash", &extra).exits(3).says("Second failure: slot 2 exited with status 7");
    assert_eq!((mesh.marks("start", "v2").len(), mesh.versions()), (2, vec!["v1".to_owned(); 3]));
    let replay = mesh.spawn("policy replay project/policy.wasm web --json");
    let replayed: Vec<Value> =
        serde_json::from_str(&replay.finish_within(COMPILING).ok().stdout).unwrap();
    assert!(
        replayed.len() == 2 && replayed.iter().all(|it| it["answer"] == it["recorded"]["answer"]),
        "{replayed:?}"
    );
}

fn begins_with_any_hook(language: &str, hook: &str, action: &str) {
    let mesh = Mesh::empty(None);
    mesh.run(&format!("policy new --lang {language} --hook {hook} project")).ok();
    let built = Command::new(mesh.dir.path("project/build")).output().unwrap();
    assert!(built.status.success(), "{}", String::from_utf8_lossy(&built.stderr));
    mesh.dir.write("question", "{}");
    let mut run = mesh.dir.command(&format!("policy run project/policy.wasm {hook}"));
    let answered = Running::start(run.stdin(File::open(mesh.dir.path("question")).unwrap()))
        .finish_within(COMPILING);
    answered.ok().says(&format!("\"action\": \"{action}\""));
}

macro_rules! languages {
    ($($language:ident: $hook:literal $action:literal),+) => {$(
        #[test]
        #[ignore = "needs the language's WASM toolchain"]
        fn $language() {
            decides_a_rollout_and_replays_it(stringify!($language));
            begins_with_any_hook(stringify!($language), $hook, $action);
        }
    )+};
}

languages!(
    rust: "scale" "hold",
    python: "judge" "pass",
    javascript: "placement" "place",
    go: "admit" "allow",
    c: "pace" "advance"
);
