//! How soon `judge` decides, what `placement` costs, and how long `policy simulate` takes.
//!
//! `cargo bench --bench hooks`. Words after `--` choose: `judge`, `placement`, `simulate`.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use harness::{measure::*, *};
use serde_json::json;

const RUNS: usize = 5;

fn main() {
    run_chosen(&[("judge", judge), ("placement", placement), ("simulate", simulate)]);
}

/// Three replicas on three nodes, at 200 requests a second.
fn judge() {
    let mesh = Mesh::of(3);
    let addresses = [0, 1, 2].map(|node| mesh.at(node, 9000));
    let mut versions = 0..;
    let mut deploy = |environment| {
        let keys = json!({
            "environment": environment,
            "ports": [{"published": 9000, "target": 80, "app_protocol": "http"}],
            "deploy": {"replicas": 3},
            "x-mesh": {"policies": {"judge": "regression-guard"}},
        });
        mesh.compose(json!({"web": mesh.web(&format!("v{}", versions.next().unwrap()), keys)}));
        mesh.run("deploy compose.yaml")
    };
    deploy(json!({"DELAY_MS": 10})).ok();
    for (name, environment, status) in [
        ("fails a third", json!({"DELAY_MS": 10, "FAIL_EVERY": 3}), 3),
        ("four times slower", json!({"DELAY_MS": 40}), 3),
        ("as good", json!({"DELAY_MS": 10}), 0),
        ("fails 3%, after one that does not", json!({"DELAY_MS": 10, "FAIL_EVERY": 33}), 3),
    ] {
        let mut times = Vec::new();
        let failed = [(); RUNS].map(|()| {
            visiting(&addresses, || {
                times.push(seconds(|| _ = deploy(environment.clone()).exits(status)))
            })
        });
        println!("{name}: exit {status} after {} s; failed requests {failed:?}", summary(times));
    }
}

/// From the command until 1,000 real tasks run on three nodes.
fn placement() {
    let mesh = Mesh::of(3);
    let module = concat!(env!("CARGO_MANIFEST_DIR"), "/../policies/built/pack.wasm");
    mesh.run(&format!("policy add mine {module}")).ok();
    let deploy = |policy| {
        let keys = json!({
            "runtime": "process",
            "command": "sleep 3600",
            "deploy": {"replicas": 1000, "update_config": {"monitor": "0s"}},
            "x-mesh": {"policies": {"placement": policy}},
        });
        mesh.compose(json!({"web": keys}));
        let taken = seconds(|| _ = mesh.run("deploy compose.yaml").ok());
        mesh.run("rm web").ok();
        taken
    };
    // As many on each node as the built-in policy puts there, so that the rest of the work is the
    // same.
    let mine = json!({"module": "mine", "settings": {"max_tasks": 334}});
    let rounds = [(); RUNS + 1].map(|()| [json!("builtin"), mine.clone()].map(deploy));
    // The first waits for the modules to be compiled.
    let of = |figure: fn(&[f64; 2]) -> f64| summary(rounds[1..].iter().map(figure));
    println!(
        "1,000 tasks: built-in {} s, by a policy {} s; {} times as long",
        of(|it| it[0]),
        of(|it| it[1]),
        of(|it| it[1] / it[0])
    );
}

fn simulate() {
    let scratch = Scratch::new();
    let scale = json!({"module": "autoscale", "settings": {"signal": "requests", "target": 100}});
    let keys = json!({
        "ingress": [{"host": "a.example", "port": 80}],
        "scale": {"min": 3, "max": 20},
        "policies": {"judge": "regression-guard", "scale": scale},
    });
    let web = json!({"image": "shop:1", "deploy": {"replicas": 3}, "x-mesh": keys});
    scratch.write("compose.yaml", json!({"services": {"web": web}}).to_string());
    let mut command = scratch.command("policy simulate compose.yaml");
    let [first, later @ ..] =
        [(); RUNS + 1].map(|()| seconds(|| assert!(command.output().unwrap().status.success())));
    println!("all seven scenarios: {first:.2} s at first, and then {} s", summary(later));
}
