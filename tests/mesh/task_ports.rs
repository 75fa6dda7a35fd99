//! Who can reach the ports that tasks are given on their hosts.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// The host that is no member.
const STRANGER: usize = 2;

/// Two nodes and a stranger, all with IPv6 addresses too.
fn with_a_stranger(mut mesh: Mesh) -> Mesh {
    for host in 0..3 {
        mesh.shell(host, &format!("ip address add fd99::{}/64 dev wire nodad", host + 1)).ok();
    }
    mesh.populate(2, "");
    mesh
}

/// It answers over TCP and UDP, in both families, and writes its port to the file `port`.
fn process(mesh: &Mesh, ports: Value) -> Value {
    let script = format!(
        "socat UDP6-RECVFROM:$$PORT,fork 'SYSTEM:read line; echo hello' & echo $$PORT >{}
        exec socat TCP6-LISTEN:$$PORT,fork,reuseaddr 'SYSTEM:echo hello'",
        mesh.dir.path("port").display()
    );
    let deploy = json!({
        "placement": {"constraints": ["node.hostname == n1"]},
        "update_config": {"monitor": "0s"},
    });
    json!({"runtime": "process", "command": ["sh", "-c", script], "ports": ports, "deploy": deploy})
}

fn answers(mesh: &Mesh, from: usize, address: &str) -> bool {
    let options = if address.starts_with("TCP") { ",connect-timeout=1" } else { "" };
    mesh.shell(from, &format!("echo | socat -t 1 - {address}{options}")).stdout.contains("hello")
}

fn own_port(mesh: &Mesh) -> u16 {
    eventually("it has a port", || mesh.dir.read("port").trim().parse().ok())
}

#[track_caller]
fn assert_only_members_reach(mesh: &Mesh, port: u16) {
    for protocol in ["TCP", "UDP"] {
        until("a member is answered", || answers(mesh, 0, &format!("{protocol}:10.99.0.2:{port}")));
        for (family, host) in [(4, "10.99.0.2"), (6, "[fd99::2]")] {
            let address = format!("{protocol}{family}:{host}:{port}");
            until("its own host is answered", || answers(mesh, 1, &address));
            assert!(!answers(mesh, STRANGER, &address), "{address}");
        }
    }
}

#[test]
#[ignore = "needs root and socat"]
fn a_stranger_reaches_what_is_published_and_other_programs_but_not_a_processs_own_port() {
    let mut mesh = with_a_stranger(Mesh::empty(Some(Network::new(3))));
    let _other = Running::start(
        &mut mesh.on_host(1, "exec socat TCP-LISTEN:27017,fork 'SYSTEM:echo hello'"),
    );
    until("another program listens", || answers(&mesh, 1, "TCP:127.0.0.1:27017"));
    mesh.compose(json!({"web": process(&mesh, json!(["25000:80"]))}));
    mesh.run("deploy compose.yaml").ok();
    let port = own_port(&mesh);
    assert_only_members_reach(&mesh, port);
    for open in [25000, 27017] {
        let address = format!("TCP:10.99.0.2:{open}");
        until(&format!("{address} answers"), || answers(&mesh, STRANGER, &address));
    }

    // In the clear, members are known by their addresses, and this one does not send from its own.
    mesh.run("settings set encrypt-traffic false").ok();
    mesh.shell(
        0,
        "ip address add 10.99.0.50/24 dev wire; ip route add 10.99.0.2 dev wire src 10.99.0.50",
    )
    .ok();
    // A daemon that did not start the task closes its port too.
    (0..2).for_each(|node| mesh.stop_daemon(node, Signal::SIGKILL));
    mesh.shell(1, "nft flush ruleset").ok();
    (0..2).for_each(|node| mesh.start(node, ""));
    let is_closed =
        |mesh: &Mesh| mesh.shell(1, "nft list ruleset").stdout.contains(&port.to_string());
    until("it has rules", || is_closed(&mesh));
    mesh.shell(1, "nft flush ruleset").ok();
    until("they are back", || is_closed(&mesh));
    assert_only_members_reach(&mesh, port);

    // Nor does one that has yet to hear from the task's keeper open it.
    let keeper = parent(mesh.list("ps")[0]["pid"].as_i64().unwrap() as i32);
    signal(keeper, Signal::SIGSTOP);
    mesh.stop_daemon(1, Signal::SIGKILL);
    mesh.start(1, "");
    until("it is current", || mesh.http(1, "GET", "/v1/health").0 == 200);
    assert_only_members_reach(&mesh, port);
    signal(keeper, Signal::SIGCONT);

    let on_host = json!([{"target": 80, "published": 26000, "mode": "host"}]);
    mesh.compose(json!({"web": process(&mesh, on_host)}));
    until("it is updated", || mesh.run("deploy compose.yaml").status == Some(0));
    until("a port of the host is open", || answers(&mesh, STRANGER, "TCP:10.99.0.2:26000"));
    until("the old port is free for others", || !is_closed(&mesh));
}

#[test]
#[ignore = "needs root, Docker and socat"]
fn a_stranger_does_not_reach_a_container_through_the_port_that_its_engine_forwards() {
    let mut mesh = Mesh::engines_alone(3);
    // Another node has the host's part of the containers' network, so n1 stays off that.
    let mut other = mesh.dir.command("start --listen 10.99.0.2:0 --data-dir other");
    let other = Running::start(&mut mesh.network().on(1, other.env("PATH", "/usr/sbin:/usr/bin")));
    until("it runs", || other.printed()[1].contains("created a new mesh"));
    mesh.grow("");
    mesh.run("settings set encrypt-traffic false").ok();
    mesh.grow("");
    let deploy = json!({
        "placement": {"constraints": ["node.hostname == n1"]},
        "update_config": {"monitor": "0s"},
    });
    let command = "nc -ll -p 80 -e echo hello";
    mesh.compose(json!({
        "web": {
            "image": BUSYBOX,
            "init": true,
            "command": command,
            "ports": ["8080:80"],
            "deploy": deploy,
        },
    }));
    mesh.run("deploy compose.yaml").ok();
    let forwarded = mesh.docker(1, &format!("port {} 80", mesh.containers(1)[0])).ok().stdout;
    let forwarded = format!("TCP:{}", forwarded.trim());
    until("a member is answered", || answers(&mesh, 0, &forwarded));
    until("the published port answers", || answers(&mesh, STRANGER, "TCP:10.99.0.1:8080"));
    assert!(!answers(&mesh, STRANGER, &forwarded));
}

#[test]
#[ignore = "needs root"]
fn a_node_that_is_not_root_says_that_it_cannot_close_them() {
    let mut mesh = Mesh::empty(Some(Network::new(1)));
    mesh.dir.program = mesh.dir.wrapped("unshare --map-user=65534");
    mesh.grow("");
    mesh.dir.program = this_build();
    let text = "can reach its tasks' unpublished ports, because meshnode does not run as root";
    mesh.run("doctor").says(text).says("close TCP and UDP ports 20000 to 29999");
    until("it is in the log", || mesh.log(0).contains(text));
}
