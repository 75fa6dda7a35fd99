//! `stats`, and restarts in `events`.

use std::net::{SocketAddr, TcpStream};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn stats_and_metrics_have_each_tasks_use_and_its_requests_through_every_node() {
    let mesh = Mesh::of(2);
    let ports = json!([{"published": 9000, "target": 80, "app_protocol": "http"}]);
    mesh.compose(json!({
        "busy": mesh.service("v1", "(while :; do :; done) &", json!({})),
        "web": mesh.web("v1", json!({"ports": ports, "environment": {"FAIL_EVERY": "5"}})),
    }));
    mesh.run("deploy compose.yaml").ok();
    for node in [0, 1].repeat(10) {
        let host = mesh.address(node).parse::<SocketAddr>().unwrap().ip();
        http(TcpStream::connect((host, 9000)).unwrap(), "GET", "/");
    }
    let [busy, web] = &mesh.list("stats")[..] else { panic!("there are two tasks") };
    assert!(
        busy["cpu"].as_f64() > web["cpu"].as_f64() && busy["requests"].is_null(),
        "{busy} {web}"
    );
    assert!(
        web["memory_bytes"].as_u64() > Some(100_000) && web["latency_p99_ms"].is_f64(),
        "{web}"
    );
    assert_eq!((&web["requests"], &web["errors"]), (&json!(20), &json!(4)));
    mesh.run("stats web").ok().says("app/web.1");
    mesh.run("stats --by node").ok().says("TASKS");
    let metrics: String = (0..2).map(|node| mesh.http(node, "GET", "/v1/metrics").1).collect();
    for (name, series) in [
        ("cpu_seconds_total", 2),
        ("memory_bytes", 2),
        ("http_requests_total", 2),
        ("http_duration_seconds_count", 2),
    ] {
        assert_eq!(metrics.matches(&format!("meshnode_task_{name}{{")).count(), series, "{name}");
    }
}

#[test]
fn a_restart_in_place_is_told_with_its_cause_and_a_loop_is_merged() {
    let mesh = Mesh::of(1);
    let restarts = || mesh.run("events web").ok().stdout.matches("and is restarted").count();
    mesh.deploy("v1", "", &json!({})).ok();
    for count in 1..=6 {
        let task = eventually("it runs", || mesh.alive().pop());
        signal(task.pid, Signal::SIGKILL);
        until("it is back", || {
            mesh.alive().pop().is_some_and(|it| it != task) && restarts() == count.min(3)
        });
    }
    mesh.run("events web")
        .ok()
        .says("was killed by signal 9, and is restarted; it has failed 3 times");
}
