//! How soon `judge` decides, what `placement` costs, and how long `policy simulate` takes.
//!
//! `cargo bench --bench hooks`. Words after `--` choose: `judge`, `replay`, `placement`,
//! `simulate`.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use harness::{measure::*, *};
use serde_json::{Value, json};

const RUNS: usize = 5;

fn main() {
    run_chosen(&[
        ("judge", judge),
        ("replay", replay),
        ("placement", placement),
        ("simulate", simulate),
    ]);
}

fn deploy(mesh: &Mesh, environment: Value, replays: bool) -> Finished {
    static VERSIONS: AtomicU32 = AtomicU32::new(0);
    let keys = json!({
        "environment": environment,
        "ports": [{"published": 9000, "target": 80, "app_protocol": "http"}],
        "deploy": {"replicas": 3},
        "x-mesh": {"replay_requests": replays, "policies": {"judge": "regression-guard"}},
    });
    let version = format!("v{}", VERSIONS.fetch_add(1, Relaxed));
    mesh.compose(json!({"web": mesh.web(&version, keys)}));
    mesh.run("deploy compose.yaml")
}

fn gets_page(browser: &mut Browser, number: u32) -> bool {
    let page = browser.try_get(&format!("a.example/page-{number}"), &[]);
    page.is_ok_and(|it| it.status == 200 && !it.text.is_empty())
}

/// Three replicas on three nodes, at 200 requests a second.
fn judge() {
    let mesh = Mesh::of(3);
    let addresses = [0, 1, 2].map(|node| mesh.at(node, 9000));
    let deploy = |environment| deploy(&mesh, environment, false);
    deploy(json!({"DELAY_MS": 10})).ok();
    for (name, environment, status) in [
        ("fails a third", json!({"DELAY_MS": 10, "FAIL_EVERY": 3}), 3),
        ("answers 404", json!({"FAULT": 404}), 3),
        ("answers an empty 200", json!({"FAULT": "empty"}), 3),
        ("redirects to itself", json!({"FAULT": 302}), 3),
        ("breaks off every body", json!({"FAULT": "broken"}), 3),
        ("four times slower", json!({"DELAY_MS": 40}), 3),
        ("as good, after a cold start", json!({"DELAY_MS": 10, "COLD": 60}), 0),
        ("as good", json!({"DELAY_MS": 10}), 0),
        ("fails 3%, after one that does not", json!({"DELAY_MS": 10, "FAIL_EVERY": 33}), 3),
    ] {
        let mut times = Vec::new();
        let failed = [(); RUNS].map(|()| {
            visiting_with(
                &addresses,
                |it| gets_page(it, 0),
                || times.push(seconds(|| _ = deploy(environment.clone()).exits(status))),
            )
        });
        println!("{name}: exit {status} after {} s; failed requests {failed:?}", summary(times));
    }
}

/// The same with ten pages, one request a second, and `replay_requests`.
fn replay() {
    let mesh = Mesh::of(3);
    let browser = |turn: u32| Browser::at(mesh.at(turn as usize % 3, 9000));
    deploy(&mesh, json!({"DELAY_MS": 10}), true).ok();
    (0..10).for_each(|turn| assert!(gets_page(&mut browser(turn), turn)));
    for (name, environment, status) in [
        ("fails one page", json!({"DELAY_MS": 10, "FAULT": 500, "FAULT_AT": "/page-7"}), 3),
        ("as good", json!({"DELAY_MS": 10}), 0),
    ] {
        let mut failed = 0;
        let times = [(); RUNS].map(|()| {
            std::thread::scope(|scope| {
                let timed =
                    || seconds(|| _ = deploy(&mesh, environment.clone(), true).exits(status));
                let deploying = scope.spawn(timed);
                for turn in (7..).take_while(|_| !deploying.is_finished()) {
                    failed += u32::from(!gets_page(&mut browser(turn), turn % 10));
                    std::thread::sleep(std::time::Duration::from_secs(1));
                }
                deploying.join().unwrap()
            })
        });
        println!("{name}: exit {status} after {} s; {failed} failed requests", summary(times));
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
    println!("all scenarios: {first:.2} s at first, and then {} s", summary(later));
}
