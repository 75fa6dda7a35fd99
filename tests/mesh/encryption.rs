//! What crosses between hosts, as their wires see it, and whose addresses a container can use.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const TEXT: &str = "text-in-the-clear";

fn on(node: usize, mut service: Value) -> Value {
    let constraints = [format!("node.hostname == n{node}")];
    overlay(
        &mut service,
        json!({"deploy": {"placement": {"constraints": constraints}, "update_config": {"monitor": "0s"}}}),
    );
    service
}

fn container(node: usize, extra: Value) -> Value {
    let script = format!(
        "trap exit TERM; nc -ll -p 7 -e echo {TEXT} & nc -ll -p 8 -e cat & sleep 3600 & wait"
    );
    let mut service = on(node, json!({"image": BUSYBOX, "command": ["sh", "-c", script]}));
    overlay(&mut service, extra);
    service
}

fn process(node: usize) -> Value {
    on(
        node,
        json!({"runtime": "process", "command": format!("sh -c 'exec busybox nc -ll -p $$PORT -e echo {TEXT}'"), "ports": ["7007:7"]}),
    )
}

/// How often the text is on host 1's wire while `work` runs.
fn seen_during(mesh: &Mesh, work: impl FnOnce()) -> usize {
    let capture = Running::start(
        &mut mesh.on_host(1, "exec tcpdump -Z root --immediate-mode -U -i wire -w -"),
    );
    until("it captures", || capture.printed()[1].contains("listening"));
    work();
    mesh.shell(1, "busybox arping -c 1 -I wire 10.99.0.126 || true").ok();
    // The request for that address comes after all else.
    until("all is written", || capture.printed()[0].contains("\nc\0~"));
    capture.printed()[0].matches(TEXT).count()
}

fn through_port(mesh: &Mesh, host: usize, port: u16) -> bool {
    mesh.shell(host, &format!("timeout 3 busybox nc 127.0.0.1 {port}")).stdout.contains(TEXT)
}

fn tunnels(mesh: &Mesh, node: usize) -> Vec<i32> {
    let is_one = |pid: &i32| {
        std::fs::read_to_string(format!("/proc/{pid}/comm"))
            .is_ok_and(|it| it.trim() == "meshnode-tunnel")
    };
    mesh.dir.processes(&format!("n{node}")).into_iter().filter(is_one).collect()
}

#[test]
#[ignore = "needs root, Docker and tcpdump"]
fn turning_it_on_restarts_nothing_and_then_no_path_is_in_the_clear_with_or_without_daemons() {
    let mut mesh = Mesh::with_engines(2, "");
    mesh.shell(0, "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter").ok();
    mesh.compose(json!({"web": container(0, json!({})), "db": container(1, json!({"ports": ["7008:7"]})), "plain": process(1)}));
    mesh.run("deploy compose.yaml").ok();
    let client = mesh.list("ps web")[0]["pid"].clone();
    let ask = |mesh: &Mesh, name: &str| {
        let answer =
            mesh.shell(0, &format!("nsenter -t {client} -n -m timeout 3 nc {name} 7")).stdout;
        answer.contains(TEXT)
    };
    let all_paths = |mesh: &Mesh| {
        seen_during(mesh, || {
            ["db", "plain"].iter().for_each(|name| until(name, || ask(mesh, name)));
            [7007, 7008]
                .iter()
                .for_each(|port| until("the port answers", || through_port(mesh, 0, *port)));
        })
    };
    assert!(all_paths(&mesh) >= 4);
    let containers = [0, 1].map(|host| mesh.containers(host));
    let script = "(echo before; until [ -e /go ]; do sleep 0.1; done; head -c 3000000 /dev/zero; sleep 600) | nc db 8 | (head -n 1; head -c 3000000 | wc -c)";
    let open = Running::start(
        &mut mesh.on_host(0, &format!("exec nsenter -t {client} -n -m sh -c '{script}'")),
    );
    until("it is open", || open.printed()[0].contains("before"));

    mesh.run("settings set encrypt-traffic true").ok().says("7423");
    assert_eq!(all_paths(&mesh), 0);
    mesh.exec("web", "touch /go").ok();
    until("full packets cross on the open connection", || open.printed()[0].contains("3000000"));
    mesh.run("doctor").says("packets of 1390 bytes get through");
    assert_eq!([0, 1].map(|host| mesh.containers(host)), containers);

    signal(tunnels(&mesh, 1)[0], Signal::SIGKILL);
    assert_eq!(all_paths(&mesh), 0);
    (0..2).for_each(|node| mesh.stop_daemon(node, Signal::SIGKILL));
    assert_eq!(all_paths(&mesh), 0);
    signal(tunnels(&mesh, 0)[0], Signal::SIGKILL);
    mesh.shell(0, "ip link del meshnode-wg").ok();
    assert_eq!(
        seen_during(&mesh, || assert!(!ask(&mesh, "db") && !through_port(&mesh, 0, 7007))),
        0
    );

    (0..2).for_each(|node| mesh.start(node, ""));
    assert_eq!(all_paths(&mesh), 0);
    until("it is turned off", || mesh.run("settings set encrypt-traffic false").status == Some(0));
    assert!(all_paths(&mesh) >= 4 && tunnels(&mesh, 0).is_empty());
}

#[test]
#[ignore = "needs root and tcpdump"]
fn a_node_that_cannot_encrypt_says_so_and_sends_nothing_and_a_removed_one_loses_its_key() {
    let mut mesh = Mesh::on_hosts(3, "");
    let squatter =
        Running::start(&mut mesh.on_host(2, "exec socat -d -d -u UDP-RECV:7423 /dev/null"));
    until("the port is taken", || squatter.printed()[1].contains("starting data transfer"));
    mesh.compose(json!({"plain": process(1)}));
    mesh.run("deploy compose.yaml").ok();
    mesh.run("settings set encrypt-traffic true").ok();
    until("the others encrypt", || through_port(&mesh, 0, 7007));
    assert_eq!(seen_during(&mesh, || assert!(!through_port(&mesh, 2, 7007))), 0);
    mesh.via = 2;
    mesh.run("doctor").exits(1).says("cannot listen on UDP port 7423");
    drop(squatter);
    until("it mends", || through_port(&mesh, 2, 7007));

    // With its daemon gone, its own end of the tunnel stays as it was.
    mesh.stop_daemon(2, Signal::SIGKILL);
    assert!(through_port(&mesh, 2, 7007));
    mesh.run("node rm --force n2").ok();
    until("it is shut out", || !through_port(&mesh, 2, 7007));
    mesh.run("rm plain").ok();
    mesh.run("node rm n1").ok();
    until("nothing is left", || {
        let state = mesh.shell(1, "ip link; ip rule; ip route show table all").stdout;
        !state.contains("meshnode") && !state.contains("7423") && tunnels(&mesh, 1).is_empty()
    });
}

#[test]
#[ignore = "needs root, Docker and tcpdump"]
fn an_encrypted_network_is_so_from_its_first_packet() {
    let mesh = Mesh::with_engines(2, "");
    let mut web = container(0, json!({}));
    web["command"] = json!(["sh", "-c", "trap exit TERM; while sleep 0.1; do nc -w 1 db 7; done"]);
    let networks = json!({"default": {"driver_opts": {"encrypted": ""}}});
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"web": web, "db": container(1, json!({}))}, "networks": networks})
            .to_string(),
    );
    let seen = seen_during(&mesh, || {
        mesh.run("deploy compose.yaml").ok();
        until("it is answered", || mesh.run("logs web").stdout.contains(TEXT));
    });
    assert_eq!(seen, 0);
}

#[test]
#[ignore = "needs root and Docker"]
fn a_container_cannot_use_anothers_address() {
    let mut mesh = Mesh::with_engines(2, "");
    // With NET_ADMIN the tools at hand can forge all that a raw socket can.
    let forger = container(0, json!({"networks": ["front"], "cap_add": ["NET_ADMIN"]}));
    let back = |node| container(node, json!({"networks": ["back"]}));
    let services = json!({"forger": forger, "peer": container(1, json!({"networks": ["front"]})), "api": back(0), "far": back(1), "db": back(0)});
    mesh.dir.write(
        "compose.yaml",
        json!({"services": services, "networks": {"front": {}, "back": {}}}).to_string(),
    );
    mesh.run("deploy compose.yaml").ok();
    let address = |name| mesh.exec(name, "hostname -i").ok().stdout.trim().to_owned();
    let [own, api, far, db, peer] = ["forger", "api", "far", "db", "peer"].map(address);
    let hardware = mesh.exec("db", "cat /sys/class/net/eth0/address").stdout;
    let echoes = |mesh: &Mesh| {
        mesh.exec("db", "awk '/^Icmp:/ && n++ {print $2}' /proc/net/snmp").ok().stdout
    };
    // A daemon that never saw them start binds them all the same.
    mesh.stop_daemon(0, Signal::SIGKILL);
    mesh.shell(0, "nft delete table bridge meshnode-ports").ok();
    mesh.start(0, "");
    until("it has rules again", || {
        mesh.shell(0, "nft list table bridge meshnode-ports").stdout.contains(&own)
    });
    until("it knows its tasks", || mesh.exec("db", "true").status == Some(0));

    let before = echoes(&mesh);
    for forged in [&api, &far, "192.0.2.1"] {
        let script = format!(
            "arp -s {db} {hardware} ip address add {forged}/32 dev eth0; arping -U -c 1 -s {forged} -I eth0 {forged}; ping -c 1 -W 1 -I {forged} {db}"
        );
        mesh.exec("forger", &script).says("100% packet loss");
    }
    assert_eq!(echoes(&mesh), before);
    mesh.exec("forger", &format!("ping -c 1 {peer}")).ok();
    for real in ["api", "far"] {
        mesh.exec(real, &format!("ping -c 1 {db}")).ok();
    }
    assert_ne!(echoes(&mesh), before);
}
