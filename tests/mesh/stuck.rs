//! No state of a service keeps it from being changed, or a command from ending.

use std::{io::Write, os::unix::net::UnixStream};

use serde_json::json;

use crate::harness::{wasi::*, *};

#[test]
#[ignore = "starts 1,500 tasks"]
fn a_service_whose_many_tasks_all_fail_at_length_can_be_scaled_and_removed() {
    let mesh = Mesh::with(1, "--failure-timeout 1m");
    let noise = "for n in 0 1 2 3 4 5 6 7 8 9; do printf '%0300d\\n' $$n; done; exit 1";
    let web = json!({
        "runtime": "process",
        "command": ["sh", "-c", noise],
        "restart": "no",
        "scale": 1500,
    });
    mesh.compose(json!({"web": web}));
    mesh.run("deploy compose.yaml").exits(4);
    until("all have failed", || mesh.list("ps --all").iter().all(|it| it["state"] == "failed"));
    mesh.run("why web").says("log | 000");
    mesh.run("scale web=0").ok();
    mesh.run("rm --force web").ok();
    assert!(!mesh.log(0).contains("refused a plan"));
}

#[test]
fn what_is_too_large_is_refused_with_advice_on_every_path() {
    let mesh = Mesh::of(1);
    let large = |count| {
        json!({
            "environment":
                Vec::from_iter((0..count).map(|n| format!("V{n}={}", "x".repeat(100_000)))),
        })
    };
    let services: String = (0..10).map(|n| format!("  s{n}: *large\n")).collect();
    let file =
        format!("x-large: &large {}\nservices:\n{services}", mesh.service("v1", "", large(30)));
    mesh.dir.write("large.yaml", file);
    mesh.run("deploy large.yaml").exits(2).says("deploy fewer services at once");

    let socket = UnixStream::connect(mesh.socket(0)).unwrap();
    let body = vec![b' '; (16 << 20) + 1];
    let head = format!(
        "POST /v1/deploy HTTP/1.0\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n",
        body.len()
    );
    (&socket).write_all(&[head.as_bytes(), &body].concat()).unwrap();
    let answer = std::io::read_to_string(socket).unwrap();
    assert!(answer.contains(" 413 ") && answer.contains(r#""kind":"invalid""#), "{answer}");

    // The request is small, and the stored secrets that it names are not.
    let names: Vec<_> = (0..13).map(|n| format!("s{n}")).collect();
    mesh.dir.write("secret", vec![b'x'; 500 << 10]);
    names.iter().for_each(|name| _ = mesh.run(&format!("secret set {name} secret")).ok());
    let secrets: serde_json::Map<_, _> =
        names.iter().map(|it| (it.clone(), json!({"external": true}))).collect();
    let web = mesh.service("v1", "", json!({"secrets": names}));
    mesh.dir
        .write("compose.yaml", json!({"services": {"web": web}, "secrets": secrets}).to_string());
    mesh.run("deploy compose.yaml").exits(2).says("with its configs and secrets, and the limit is");
}

#[test]
fn a_policy_that_times_out_is_waited_for_once_and_not_for_every_lost_task() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    mesh.dir.write("slow.wasm", command(SLEEP, ""));
    let extra = json!({
        "deploy": {"replicas": 30},
        "x-mesh": {"policies": {"on-node-lost": "./slow.wasm"}},
    });
    mesh.deploy("v1", "", &extra).ok();
    mesh.kill_host(2);
    mesh.until_versions(&["v1"; 30]);
    let decisions = mesh.json("why web")["decisions"].as_array().unwrap().clone();
    let was_run: Vec<_> =
        decisions.iter().map(|it| !it["error"].as_str().unwrap().contains("not asked")).collect();
    assert_eq!(
        (was_run.len(), was_run.iter().filter(|it| **it).count()),
        (10, 4),
        "{decisions:#?}"
    );
}

#[test]
fn resume_during_a_hold_asks_again() {
    let mesh = Mesh::of(1);
    mesh.dir.write(
        "hold.wasm",
        command("(call $print)", r#"{"action": "hold", "seconds": 3600, "reason": "later"}"#),
    );
    let extra = json!({"x-mesh": {"policies": {"pace": "./hold.wasm"}}});
    mesh.deploy("v1", "", &extra).ok();
    mesh.run("rollout resume web").ok().says("nothing to resume");
    mesh.compose(json!({"web": mesh.service("v2", "", extra)}));
    mesh.run("deploy --detach compose.yaml").ok();
    let decisions = || mesh.json("why web")["decisions"].as_array().unwrap().clone();
    until("it holds", || decisions().len() == 1);
    mesh.run("rollout resume web --detach").ok();
    until("it has been asked again", || decisions().len() == 2);
    assert_eq!(decisions()[1]["question"]["resumed"], true);
}

#[test]
fn the_memory_of_many_replicas_with_a_large_environment_is_given_back() {
    let mesh = Mesh::of(1);
    mesh.deploy("v0", "", &json!({})).ok();
    let before = measure::mib(mesh.pid(0), "RssAnon:");
    let environment: Vec<_> = (0..10).map(|n| format!("V{n}={}", "x".repeat(100_000))).collect();
    let extra = json!({"environment": environment, "deploy": {"replicas": 50}});
    mesh.compose(json!({"large": mesh.service("v1", "", extra)}));
    mesh.run("deploy compose.yaml").ok();
    mesh.run("rm large").ok();
    until("it is back", || measure::mib(mesh.pid(0), "RssAnon:") < before + 25.0);
}
