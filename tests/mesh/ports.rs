//! Published ports, with processes on loopback.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn deploy(mesh: &Mesh, version: &str, extra: &Value) -> Finished {
    mesh.compose(json!({"web": mesh.server(version, extra.clone())}));
    mesh.run("deploy compose.yaml")
}

fn hello(address: SocketAddr) -> String {
    request(address, "hello").unwrap()
}

/// Makes new connections to every address for as long as `work` takes, and none may fail.
fn under_load(addresses: &[SocketAddr], work: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = &AtomicBool::new(false);
    std::thread::scope(|scope| {
        for address in addresses {
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    hello(*address);
                    std::thread::sleep(Duration::from_millis(2));
                }
            });
        }
        let _stop = Stop(is_over);
        work();
    });
}

#[test]
fn a_port_is_balanced_from_every_node_over_tcp_and_udp_and_closes_with_its_service() {
    let mesh = Mesh::of(3);
    deploy(&mesh, "v1", &json!({"scale": 2, "ports": ["8080:80", "8080:80/udp", "81"]})).ok();
    let both = BTreeSet::from(["v1.1".to_owned(), "v1.2".into()]);
    for address in (0..3).map(|node| mesh.at(node, 8080)) {
        assert_eq!(BTreeSet::from([hello(address), hello(address)]), both);
        let clients = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let ask = |client: &UdpSocket| {
            let mut answer = [0; 4];
            client.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            client
                .connect(address)
                .and_then(|()| client.send(b"?"))
                .and_then(|_| client.recv(&mut answer))
                .unwrap();
            String::from_utf8(answer.into()).unwrap()
        };
        let answers = clients.each_ref().map(ask);
        assert_eq!(
            (BTreeSet::from(answers.clone()), clients.each_ref().map(ask)),
            (both.clone(), answers)
        );
    }
    let ports = json!(["*:8080->80/tcp", "*:8080->80/udp", "*:30000->81/tcp"]);
    assert_eq!(mesh.list("ls")[0]["ports"], ports);
    mesh.run("deploy compose.yaml").ok().says("unchanged");

    // More than any buffer holds, and the answer comes after the client has finished.
    let (line, mut stream) =
        ("x".repeat(30 << 20) + "\n", TcpStream::connect(mesh.at(0, 8080)).unwrap());
    stream.write_all(line.as_bytes()).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
    assert!(std::io::read_to_string(stream).unwrap() == line);

    mesh.run("rm web").ok();
    let address = mesh.at(1, 8080);
    until("it is closed", || TcpStream::connect(address).is_err());
}

#[test]
fn no_connection_is_refused_or_reset_through_update_undo_scale_down_and_drain() {
    let mesh = Mesh::of(3);
    let extra =
        json!({"ports": ["8080:80"], "deploy": {"replicas": 3}, "x-mesh": {"drain_timeout": "1h"}});
    deploy(&mesh, "v1", &extra).ok();
    let addresses = [0, 1, 2].map(|node| mesh.at(node, 8080));
    under_load(&addresses, || {
        std::thread::scope(|scope| {
            let slow = scope.spawn(|| request(addresses[0], "slow").unwrap());
            let task = eventually("it is being answered", || {
                std::fs::read_to_string(mesh.dir.path("waiting")).ok().filter(|it| !it.is_empty())
            });
            let update = scope.spawn(|| deploy(&mesh, "v2", &extra).ok());
            let is_stopping =
                |it: &Value| it["state"] == "stopping" && task == format!("v1.{}", it["slot"]);
            until("its task is withdrawn", || {
                mesh.list("ps").iter().any(is_stopping)
                    && (0..9).all(|turn| hello(addresses[turn % 3]) != task)
            });
            mesh.dir.write("release", "");
            assert_eq!(slow.join().unwrap(), task);
            update.join().unwrap();
        });
        mesh.run("rollout undo web").ok();
        mesh.run("scale web=1").ok();
        let node = mesh.list("ps")[0]["node"].as_str().unwrap().to_owned();
        mesh.run(&format!("node drain {node}")).ok();
        // With one replica and stop-first, connections wait for the new task.
        mesh.run("rollout restart web").ok();
    });
}

#[test]
fn neither_an_idle_connection_nor_a_dead_node_holds_an_update_up() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    let here = json!({"constraints": ["node.hostname == n1"]});
    let extra = json!({
        "ports": ["8080:80"],
        "deploy": {"placement": here},
        "x-mesh": {"drain_timeout": "200ms"},
    });
    deploy(&mesh, "v1", &extra).ok();
    let mut idle = TcpStream::connect(mesh.at(0, 8080)).unwrap();
    idle.write_all(b"hello\n").and_then(|()| idle.read_exact(&mut [0; 5])).unwrap();
    let victim = if mesh.node(2)["leader"] == true { 0 } else { 2 };
    signal(mesh.pid(victim), Signal::SIGSTOP);
    mesh.via = 1;
    deploy(&mesh, "v2", &extra).ok();
    assert_eq!(hello(mesh.at(1, 8080)), "v2.1");
}

#[test]
fn a_refused_connection_goes_to_another_task_and_a_restarted_daemon_serves_again() {
    let mut mesh = Mesh::of(3);
    // The second is healthy by its check, and listens nowhere.
    let mut web = mesh.server("v1", json!({"scale": 2, "ports": ["8080:80"]}));
    let script = r#"[ $$MESH_SLOT = 1 ] && exec "$$@"; touch ready; exec sleep 600"#;
    web["command"] = json!(
        [&["sh", "-c", script, "sh"].map(Value::from)[..], web["command"].as_array().unwrap()]
            .concat()
    );
    mesh.compose(json!({"web": web}));
    mesh.run("deploy compose.yaml").ok();
    let host = number(&mesh.json("inspect web.1")["node"]);
    let (other, addresses) = ((host + 1) % 3, [0, 1, 2].map(|node| mesh.at(node, 8080)));
    under_load(&[addresses[other]], || {
        mesh.stop_daemon(host, Signal::SIGKILL);
        mesh.start(host, "");
        until("it serves again", || request(addresses[host], "hello").is_ok());
    });
    mesh.stop_daemon(other, Signal::SIGTERM);
    mesh.start(other, "");
    until("it has heard of the task again", || request(addresses[other], "hello").is_ok());
}

#[test]
fn a_clash_is_refused_and_a_host_address_is_obeyed() {
    let mesh = Mesh::of(1);
    let (own, other) = (mesh.at(0, 8080), SocketAddr::new(own_address().parse().unwrap(), 8081));
    let publishing = |port: &str| mesh.server("v", json!({"ports": [port]}));
    mesh.compose(json!({"a": publishing("8080:80"), "b": publishing(&format!("{other}:80"))}));
    mesh.run("deploy compose.yaml").ok();
    assert!(hello(other) == "v.1" && TcpStream::connect(mesh.at(0, 8081)).is_err());
    for port in [json!("8080:90"), json!("8081:80"), json!({"published": 8080, "mode": "host"})] {
        mesh.compose(json!({"c": mesh.server("v", json!({"ports": [port]}))}));
        mesh.run("deploy compose.yaml -p other")
            .exits(6)
            .says("other/c cannot publish")
            .says(": app/");
    }
    let on_host = json!({"ports": [{"published": 8080, "mode": "host"}]});
    mesh.compose(json!({"a": mesh.server("v", on_host)}));
    mesh.run("deploy compose.yaml").exits(6).says("while that port is load-balanced");
    mesh.compose(json!({
        "c": mesh.server("v", json!({"ports": ["3000:3000"], "environment": {"PORT": 3000}})),
    }));
    mesh.run("deploy compose.yaml").exits(2).says("remove `PORT`");
    // A port passes to a renamed service in one deploy.
    mesh.compose(json!({"renamed": mesh.server("new", json!({"ports": ["8080:80"]}))}));
    mesh.run("deploy compose.yaml --prune").ok();
    assert_eq!(hello(own), "new.1");

    let squatter = TcpListener::bind(mesh.at(0, 8082)).unwrap();
    mesh.compose(json!({"late": publishing("8082:80")}));
    mesh.run("deploy compose.yaml").ok().says("8082->80/tcp cannot be opened for now on n0");
    drop(squatter);
    until("it is opened", || request(mesh.at(0, 8082), "hello").is_ok());
}

#[test]
fn a_process_reaches_its_provider_at_one_address_through_updates_and_moves() {
    let mesh = Mesh::of(2);
    let deploy = |version: &str, node: &str| {
        let db = json!({
            "expose": [5432],
            "scale": 2,
            "deploy": {"placement": {"constraints": [format!("node.hostname == {node}")]}},
        });
        let web = json!({"ports": ["8080:80"], "depends_on": ["db"]});
        mesh.compose(json!({"db": mesh.server(version, db), "web": mesh.server("web", web)}));
        mesh.run("deploy compose.yaml").ok();
        assert!(request(mesh.at(0, 8080), "relay").unwrap().starts_with(version));
        mesh.list("ps web")[0]["pid"].clone()
    };
    assert_eq!(deploy("db1", "n0"), deploy("db2", "n1"));
}

#[test]
fn dev_publishes_ports_though_its_nodes_share_a_machine() {
    let mesh = Mesh::of(1);
    let address = SocketAddr::new(own_address().parse().unwrap(), 8080);
    mesh.compose(
        json!({"web": mesh.server("v1", json!({"scale": 3, "ports": [format!("{address}:80")]}))}),
    );
    let dev = Running::start(&mut mesh.dir.command("dev compose.yaml"));
    until("it is deployed", || dev.printed()[0].contains("3/3 at revision 1\n"));
    assert_eq!(BTreeSet::from([(); 3].map(|()| hello(address))).len(), 3);
    signal(dev.pid(), Signal::SIGINT);
    dev.finish().ok();
    assert!(TcpStream::connect(address).is_err());
}

#[test]
fn the_only_task_takes_new_connections_while_it_waits_for_pooled_ones() {
    let mesh = Mesh::of(1);
    let extra = json!({"ports": ["8080:80"], "x-mesh": {"drain_timeout": "1h"}});
    deploy(&mesh, "v1", &extra).ok();
    let address = mesh.at(0, 8080);
    let mut pooled = TcpStream::connect(address).unwrap();
    pooled.write_all(b"hello\n").and_then(|()| pooled.read_exact(&mut [0; 5])).unwrap();
    under_load(&[address], || {
        mesh.compose(json!({"web": mesh.server("v2", extra.clone())}));
        let update = mesh.spawn("deploy compose.yaml");
        until("it is to stop", || mesh.list("ps").iter().any(|it| it["state"] == "stopping"));
        (0..200).for_each(|_| assert_eq!(hello(address), "v1.1"));
        drop(pooled);
        update.finish().ok();
    });
    assert_eq!(hello(address), "v2.1");
}
