//! `stats --since`.

use std::net::TcpStream;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn total(rows: &[Value], figure: &str) -> u64 {
    rows.iter().filter_map(|it| it[figure].as_u64()).sum()
}

#[test]
fn the_history_adds_up_the_nodes_and_outlives_an_update_a_restart_and_the_service() {
    let mut mesh = Mesh::of(2);
    let ports = json!([{"published": 9000, "target": 80, "app_protocol": "http"}]);
    let deploy = |mesh: &Mesh, version| {
        let web = mesh.web(version, json!({"ports": ports, "environment": {"FAIL_EVERY": "5"}}));
        mesh.compose(json!({"web": web, "worker": mesh.service("w", "", json!({}))}));
        mesh.run("deploy compose.yaml").ok();
        for node in [0, 1].repeat(10) {
            http(TcpStream::connect(mesh.at(node, 9000)).unwrap(), "GET", "/");
        }
    };
    deploy(&mesh, "v1");
    deploy(&mesh, "v2");
    signal(mesh.list("ps worker")[0]["pid"].as_i64().unwrap() as i32, Signal::SIGKILL);
    until("the worker is back", || mesh.list("ps worker")[0]["restarts"] == 1);
    // Its gateway's counts have to reach the next daemon, or the disk.
    mesh.restart_as(1, &this_build());

    let web = eventually("the minute is over", || {
        let (web, worker) =
            (mesh.list("stats web --since 10m"), mesh.list("stats worker --since 10m"));
        (total(&web, "requests") >= 40
            && total(&worker, "restarts") > 0
            && total(&web, "memory_bytes") > 0)
            .then_some(web)
    });
    assert_eq!([total(&web, "requests"), total(&web, "errors")], [40, 8]);
    assert!(web.iter().any(|it| it["latency_p99_ms"].is_f64()));
    let marks = web.iter().flat_map(|it| it["marks"].as_array().unwrap());
    let marks = Vec::from_iter(marks.map(|it| it["message"].as_str().unwrap()));
    assert_eq!(marks, ["created at revision 1", "rolling out revision 2"]);
    let worker = mesh.list("stats worker --since 10m");
    assert!(total(&worker, "restarts") == 1 && worker.iter().all(|it| it["requests"].is_null()));

    mesh.run("rm web").ok();
    let hours = mesh.list("stats app/web --since 30d");
    assert!(total(&hours, "requests") == 40 && hours[0]["seconds"] == 3600);
    mesh.run("stats --since 10m").ok().says("rolling out revision 2");
    mesh.run("stats --since 10m --by node").ok().says("n1").says("GiB of");
    mesh.run("stats wbe --since 10m").exits(1).says("no service");
    let other = mesh.laptop("other --role read --project other");
    assert_eq!(other.run("stats --since 10m --json").ok().stdout.trim(), "[]");

    mesh.kill_host(1);
    mesh.run("stats --since 10m").ok().says("may lack the share of a node");
}
