//! A mesh whose hosts are on different continents.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use serde_json::json;

use crate::harness::*;

const ONE_WAY: Duration = Duration::from_millis(300);

/// Copies with a delay, and holds nothing up besides.
fn carry(mut from: TcpStream, mut to: TcpStream) {
    let (sender, chunks) = mpsc::channel::<(Instant, Vec<u8>)>();
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        for (due, chunk) in chunks {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            let _ = to.write_all(&chunk);
        }
        let _ = to.shutdown(Shutdown::Both);
    });
    thread::spawn(move || {
        let mut buffer = [0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            let _ = sender.send((Instant::now() + ONE_WAY, buffer[..count].into()));
        }
    });
}

/// An address that leads to `target`, a long way round.
fn far_from(target: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind((target.ip(), 0)).unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            thread::spawn(move || {
                // TCP's own handshake.
                thread::sleep(ONE_WAY * 2);
                let Ok(far) = TcpStream::connect(target) else { return };
                carry(near.try_clone().unwrap(), far.try_clone().unwrap());
                carry(far, near);
            });
        }
    });
    address
}

#[test]
fn with_300_ms_each_way_every_node_writes_reads_fresh_keeps_its_lease_and_fails_over() {
    let mut mesh = Mesh::empty(None);
    for node in 0..3 {
        let own: SocketAddr = format!("{}:7421", own_address()).parse().unwrap();
        let mut flags = format!("--name n{node} --listen {own} --advertise {}", far_from(own));
        if node > 0 {
            mesh.dir.write("token", mesh.run("token").ok().stdout);
            flags += &format!(" --join {} --token-file token", mesh.address(0));
        }
        mesh.add_host();
        mesh.start(node, &flags);
    }
    until("all vote", || {
        mesh.nodes().iter().all(|it| it["voter"] == true && it["state"] == "alive")
    });
    let only = json!({
        "deploy": {"placement": {"constraints": ["node.hostname == n2"]}},
        "x-mesh": {"singleton": true},
    });
    for via in [1, 2, 0] {
        mesh.via = via;
        let web = mesh.service(
            &format!("v{via}"),
            "",
            json!({"deploy": {"replicas": 3, "update_config": {"parallelism": 0}}}),
        );
        mesh.compose(json!({"web": web, "only": mesh.service("only", "", only.clone())}));
        mesh.run("deploy compose.yaml").ok();
        mesh.run(&format!("node label n{via} seen=yes")).ok();
        assert_eq!(mesh.run("ps").ok().stderr, "");
    }
    assert_eq!(mesh.marks("start", "only").len(), 1);
    assert!(!mesh.run("events").stdout.contains("is lost"));
    mesh.kill_host(0);
    until("its task runs elsewhere", || {
        mesh.versions().iter().filter(|it| *it == "v0").count() == 3
    });
}
