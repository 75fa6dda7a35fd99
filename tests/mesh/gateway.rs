//! The gateway: no request fails for a daemon's restart, an upgrade or an update.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn deploy(mesh: &Mesh, version: &str, order: &str) {
    let extra = json!({
        "ports": [{"published": 9000, "target": 80, "app_protocol": "http"}],
        "deploy": {"replicas": 2, "update_config": {"order": order}},
        "x-mesh": {"ingress": [{"host": "a.example", "tls": "off"}], "drain_timeout": "1h"},
    });
    mesh.compose(json!({"web": mesh.web(version, extra)}));
    mesh.run("deploy compose.yaml").ok();
}

fn browsers(mesh: &Mesh, nodes: usize) -> Vec<Browser> {
    let of = |node| {
        let [ingress, port] = [8080, 9000].map(|port| mesh.at(node, port));
        [Browser::at(ingress), Browser::at(ingress).http2(), Browser::at(port)]
    };
    (0..nodes).flat_map(of).collect()
}

fn publish_lines(mesh: &Mesh, extra: Value) -> SocketAddr {
    let mut service = mesh.server("v1", json!({"ports": ["8080:80"]}));
    overlay(&mut service, extra);
    mesh.compose(json!({"web": service}));
    mesh.run("deploy compose.yaml").ok();
    mesh.at(0, 8080)
}

#[test]
fn no_request_fails_while_daemons_are_restarted_killed_or_frozen() {
    let mut mesh = Mesh::with_ingress(3);
    deploy(&mesh, "v1", "start-first");
    let before = [0, 1, 2].map(|node| mesh.gateways(node));
    browsing(browsers(&mesh, 3), "a.example", || {
        for node in 0..3 {
            mesh.restart_as(node, &this_build());
        }
        (0..3).for_each(|node| mesh.stop_daemon(node, Signal::SIGKILL));
        (0..3).for_each(|node| mesh.start(node, ""));
        mesh.run("scale web=2").ok();
        signal(mesh.pid(2), Signal::SIGSTOP);
        until("it is suspected", || mesh.node(2)["state"] != "alive");
        signal(mesh.pid(2), Signal::SIGCONT);
    });
    assert_eq!([0, 1, 2].map(|node| mesh.gateways(node)), before);
}

#[test]
fn no_request_on_a_kept_connection_fails_through_updates_a_rollback_and_a_drain() {
    let mesh = Mesh::with_ingress(3);
    deploy(&mesh, "v1", "start-first");
    browsing(browsers(&mesh, 2), "a.example", || {
        deploy(&mesh, "v2", "start-first");
        deploy(&mesh, "v3", "stop-first");
        mesh.run("rollout undo web").ok();
        mesh.run("scale web=1").ok();
        mesh.run(&format!("node drain {}", mesh.list("ps")[0]["node"].as_str().unwrap())).ok();
        mesh.run("rollout restart web").ok();
    });
}

#[test]
fn another_build_takes_the_sockets_over_and_the_old_one_finishes_its_connections() {
    let mut mesh = Mesh::with_ingress(1);
    deploy(&mesh, "v1", "start-first");
    let (old, address, copy) = (mesh.gateways(0), mesh.at(0, 8080), mesh.dir.path("meshnode"));
    // By another process, or one that a thread here has forked could still have it open for
    // writing.
    mesh.dir.shell(&format!("cp {} meshnode", this_build().display()));
    let mut idle = Browser::at(address);
    idle.get("a.example").task();
    browsing([8080, 9000].map(|port| Browser::at(mesh.at(0, port))), "a.example", || {
        mesh.restart_as(0, &copy);
        until("there are two", || mesh.gateways(0).len() == 2);
        deploy(&mesh, "v2", "start-first");
    });
    let last = idle.get("a.example");
    assert!(last.task().starts_with("v2") && last.headers["connection"] == "close");
    until("the old one has gone", || !is_alive(old[0]));
    assert_eq!((mesh.gateways(0).len(), idle.get("a.example").status), (1, 200));
}

#[test]
fn with_no_daemon_a_task_that_refuses_is_passed_over() {
    let mut mesh = Mesh::with_ingress(1);
    deploy(&mesh, "v1", "start-first");
    let (task, address) =
        (mesh.json("inspect web.1")["pid"].as_i64().unwrap() as i32, mesh.at(0, 8080));
    mesh.stop_daemon(0, Signal::SIGKILL);
    signal(task, Signal::SIGKILL);
    until("it is dead", || !is_alive(task));
    assert_eq!([(); 6].map(|()| Browser::at(address).get("a.example").task()), ["v1.2"; 6]);
}

#[test]
fn a_gateway_that_dies_or_freezes_is_replaced() {
    let mesh = Mesh::of(1);
    let address = publish_lines(&mesh, json!({}));
    for how in [Signal::SIGKILL, Signal::SIGSTOP] {
        let old = mesh.gateways(0)[0];
        signal(old, how);
        until("it has gone", || !is_alive(old));
        until("another serves", || request(address, "hello").is_ok());
    }
}

#[test]
fn a_gateway_runs_only_while_there_is_something_to_serve() {
    let mut mesh = Mesh::of(2);
    mesh.deploy("v1", "", &json!({})).ok();
    assert_eq!(mesh.gateways(0), [0; 0]);
    publish_lines(&mesh, json!({}));
    mesh.run("rm web").ok();
    until("both have gone", || mesh.gateways(0).is_empty() && mesh.gateways(1).is_empty());

    let address = publish_lines(&mesh, json!({}));
    mesh.run("node rm n1").ok();
    until("it has left with its node", || mesh.gateways(1).is_empty());
    let _held = TcpStream::connect(address).unwrap();
    mesh.stop_daemon(0, Signal::SIGTERM);
    mesh.run("stop-tasks --data-dir n0").ok();
    assert!(mesh.gateways(0).is_empty() && TcpStream::connect(address).is_err());
}

#[test]
fn a_gateway_is_found_again_after_its_socket_was_lost() {
    let mut mesh = Mesh::of(1);
    let address = publish_lines(&mesh, json!({}));
    mesh.stop_daemon(0, Signal::SIGKILL);
    mesh.dir.shell("rm n0/gateway.sock");
    until("it listens again", || mesh.dir.path("n0/gateway.sock").exists());
    mesh.run("stop-tasks --data-dir n0").ok();
    assert!(TcpStream::connect(address).is_err());
}

#[test]
fn a_tcp_port_announces_its_client_by_the_proxy_protocol() {
    let mesh = Mesh::of(1);
    let address = publish_lines(&mesh, json!({"x-mesh": {"proxy_protocol": "v1"}}));
    let announced = request(address, "hello").unwrap();
    assert!(
        announced.starts_with("PROXY TCP4 127.") && announced.ends_with(" 8080"),
        "{announced}"
    );

    let task = TcpListener::bind("127.0.0.1:0").unwrap();
    let own = json!({"PORT": task.local_addr().unwrap().port()});
    let extra =
        json!({"ports": ["8080:80"], "environment": own, "x-mesh": {"proxy_protocol": true}});
    mesh.deploy("v2", "", &extra).ok();
    let (client, mut header) = (TcpStream::connect(address).unwrap(), [0; 28]);
    task.accept().unwrap().0.read_exact(&mut header).unwrap();
    assert_eq!(&header[..16], b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c");
    assert_eq!(header[24..26], client.local_addr().unwrap().port().to_be_bytes());
}

#[test]
fn a_flood_from_one_address_and_slow_or_huge_heads_starve_nobody() {
    let mut mesh = Mesh::empty(None);
    mesh.dir.write(
        "limited",
        format!("#!/bin/sh\nulimit -n 400\nexec {} \"$@\"", this_build().display()),
    );
    mesh.dir.shell("cp limited meshnode; chmod +x meshnode");
    mesh.dir.program = mesh.dir.path("meshnode");
    mesh.populate(1, "");
    mesh.move_ingress();
    deploy(&mesh, "v1", "start-first");
    let address = mesh.at(0, 8080);
    let slow = |_| {
        let mut stream = TcpStream::connect(address).unwrap();
        let _ = stream.write_all(b"GET / HTTP/1.1\r\nhost: a.exam");
        stream
    };
    let flood: Vec<_> = (0..300).map(slow).collect();
    let mut other = Browser::at(address).from(&own_address());
    other.get("a.example").task();
    let refused = |text: String| !text.contains("meshnode_connections_refused_total 0");
    assert!(refused(mesh.http(0, "GET", "/v1/metrics").1));
    for mut stream in flood {
        assert!(!matches!(stream.read(&mut [0]), Ok(1)), "it is hung up on");
    }
    let huge = other.try_get("a.example", &[("cookie", &"x".repeat(200_000))]);
    assert!(huge.is_err() || huge.is_ok_and(|it| it.status == 431));
    assert_eq!(
        Browser::at(address).get_with("a.example", &[("cookie", &"x".repeat(30_000))]).status,
        200
    );
}
