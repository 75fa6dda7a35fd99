//! Waking a sleeping service, what sleeping previews cost, and thousands of added hosts.
//!
//! `cargo bench --bench previews`. Words after `--` choose among `process`, `container` (as root),
//! `memory` and `hosts`.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::{
    net::TcpListener,
    process::Command,
    time::{Duration, Instant},
};

use harness::{measure::*, *};
use serde_json::{Value, json};

const RUNS: usize = 11;

fn main() {
    run_chosen(&[
        ("process", wake_process),
        ("container", wake_container),
        ("memory", memory),
        ("hosts", many_hosts),
    ]);
}

fn until_asleep(mesh: &Mesh) {
    until("all sleep", || {
        mesh.list("ls").iter().all(|it| it["state"] == "sleeping") && mesh.list("ps").is_empty()
    });
}

/// Each round has the seconds that meshnode took, and then the other way.
fn report(what: &str, other: &str, rounds: &[[f64; 2]]) {
    let millis = |figure: fn(&[f64; 2]) -> f64| summary(rounds.iter().map(|it| figure(it) * 1e3));
    println!(
        "{what}: {} ms from a request to its answer; {other} {} ms; {} ms more",
        millis(|it| it[0]),
        millis(|it| it[1]),
        millis(|it| it[0] - it[1]),
    );
}

fn wake_process() {
    let mesh = Mesh::with_ingress(3);
    let mut web = mesh.site("v1", json!([{"host": "a.example"}]));
    overlay(&mut web, json!({"x-mesh": {"sleep_after": "1s"}}));
    web.as_object_mut().unwrap().remove("healthcheck");
    let words: Vec<String> = serde_json::from_value(web["command"].clone()).unwrap();
    mesh.compose(json!({"web": web}));
    mesh.run("deploy compose.yaml").ok();
    let round = |number: usize| {
        until_asleep(&mesh);
        let mut browser = Browser::at(mesh.at(number % 3, 8080));
        let woken = seconds(|| drop(browser.get("a.example").task()));

        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).current_dir(mesh.dir.path(""));
        command.env("PORT", address.port().to_string()).env("MESH_SLOT", "1");
        let (began, _running) = (Instant::now(), Running::start(&mut command));
        while Browser::at(address).try_get("a.example", &[]).is_err() {
            std::thread::sleep(Duration::from_micros(200));
        }
        [woken, began.elapsed().as_secs_f64()]
    };
    report("a process", "started directly", &Vec::from_iter((0..RUNS).map(round)));
}

fn wake_container() {
    const SERVE: &str = "echo hi >/index.html; exec httpd -f -p 80 -h /";
    let mesh = Mesh::with_engines(1, "");
    mesh.compose(json!({"web": {
        "image": BUSYBOX,
        "command": ["sh", "-c", SERVE],
        "ports": [{"published": 8080, "target": 80, "app_protocol": "http"}],
        "stop_signal": "SIGKILL",
        "x-mesh": {"sleep_after": "1s"},
    }}));
    mesh.run("deploy compose.yaml").ok();
    mesh.docker(0, "network create plain").ok();
    mesh.docker(0, &format!("create --name own --net plain -p 8081:80 {BUSYBOX} sh -c '{SERVE}'"))
        .ok();
    let (host, engine) = (Network::address(0), mesh.engine_socket(0));
    let timed = |start: &str, port| {
        let fetch = format!("until curl -fs http://{host}:{port}/; do :; done");
        seconds(|| drop(mesh.shell(0, &format!("{start}; {fetch}")).ok()))
    };
    let round = |_| {
        until_asleep(&mesh);
        let woken = timed(":", 8080);
        until_asleep(&mesh);
        let started = timed(&format!("docker --host {engine} start own"), 8081);
        mesh.docker(0, "kill own").ok();
        [woken, started]
    };
    report("a container", "`docker start`", &Vec::from_iter((0..RUNS).map(round)));
}

/// The daemon and the gateway, once they have given back what they can.
fn resident(mesh: &Mesh) -> f64 {
    std::thread::sleep(Duration::from_secs(35));
    footprint(&[&[mesh.pid(0)], &mesh.gateways(0)[..]].concat())
}

fn memory() {
    let mesh = Mesh::with_ingress(1);
    let deploy = |number: usize| {
        let sleepy = |mut service: Value, needs: &[&str]| {
            overlay(&mut service, json!({"depends_on": needs, "x-mesh": {"sleep_after": "1s"}}));
            service
        };
        let web = mesh.site("web", json!([{"host": format!("pr-{number}.example")}]));
        mesh.compose(json!({
            "db": sleepy(mesh.service("db", "", json!({})), &[]),
            "api": sleepy(mesh.service("api", "", json!({})), &["db"]),
            "web": sleepy(web, &["api"]),
        }));
        mesh.run(&format!("deploy -p pr-{number} --expires 3d compose.yaml")).ok();
    };
    // The first one pays for what any service would: the gateway, and the built-in policy.
    deploy(0);
    until_asleep(&mesh);
    let before = resident(&mesh);
    (1..=50).for_each(deploy);
    until_asleep(&mesh);
    let after = resident(&mesh);
    let cpu = cpu_percent(&[mesh.pid(0), mesh.gateways(0)[0]], Duration::from_secs(10));
    println!(
        "50 sleeping previews of three services add {:.1} MiB to {before:.1}; {cpu:.2}% of a core",
        after - before
    );
}

fn many_hosts() {
    let mesh = Mesh::with_ingress(3);
    mesh.compose(json!({"web": mesh.site("v1", json!([{"host": "a.example"}]))}));
    mesh.run("deploy compose.yaml").ok();
    let (hosts, before) =
        (Vec::from_iter((0..5000).map(|it| format!("c{it}.example"))), resident(&mesh));
    let add = |host: &String| seconds(|| mesh.add_host_like(host, "a.example")) * 1e3;
    let times = Vec::from_iter(hosts.iter().map(add));
    let mut browser = Browser::at(mesh.at(2, 8080));
    hosts.iter().for_each(|it| drop(browser.get(it).task()));
    println!(
        "5,000 added hosts take {:.1} MiB; adding one took {} ms at first, and {} ms at last",
        resident(&mesh) - before,
        summary(times[..100].iter().copied()),
        summary(times[4900..].iter().copied()),
    );
}
