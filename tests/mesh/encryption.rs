//! What crosses between hosts, as their wires see it, and whose addresses a container can use.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const TEXT: &str = "text-in-the-clear";

fn on(node: usize, mut service: Value) -> Value {
    let constraints = [format!("node.hostname == n{node}")];
    overlay(
        &mut service,
        json!({
            "deploy": {
                "placement": {"constraints": constraints},
                "update_config": {"monitor": "0s"},
            },
        }),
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
        json!({
            "runtime": "process",
            "command": format!("sh -c 'exec busybox nc -ll -p $$PORT -e echo {TEXT}'"),
            "ports": ["7007:7"],
        }),
    )
}

/// How often the text is on host 1's wire while `work` runs.
fn seen_during(mesh: &Mesh, work: impl FnOnce()) -> usize {
    let capture = Capture::start(mesh, 1, "ip or ip6");
    work();
    capture.finish().matches(TEXT).count()
}

fn turn_off(mesh: &Mesh, nodes: usize) {
    mesh.run("settings set encrypt-traffic false").ok();
    until("the tunnels are gone", || (0..nodes).all(|node| tunnels(mesh, node).is_empty()));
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
    turn_off(&mesh, 2);
    mesh.shell(0, "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter").ok();
    mesh.compose(json!({
        "web": container(0, json!({})),
        "db": container(1, json!({"ports": ["7008:7"]})),
        "plain": process(1),
    }));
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
    let script = "(echo before; until [ -e /go ]; do sleep 0.1; done; head -c 3000000 /dev/zero; \
        sleep 600) | nc db 8 | (head -n 1; head -c 3000000 | wc -c)";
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
    turn_off(&mesh, 3);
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
        let state =
            mesh.shell(1, "ip link; ip rule; ip route show table all; nft list tables").stdout;
        !state.contains("meshnode") && !state.contains("7423") && tunnels(&mesh, 1).is_empty()
    });
}

#[test]
#[ignore = "needs root and wrk"]
fn turning_it_on_under_load_fails_no_request() {
    let mesh = Mesh::on_hosts(2, "");
    turn_off(&mesh, 2);
    let port = json!({"published": 8080, "target": 80, "app_protocol": "http"});
    mesh.compose(json!({"web": on(1, mesh.web("v1", json!({"ports": [port]})))}));
    mesh.run("deploy compose.yaml").ok();
    // Connections that are open, through the gateway, and new ones, straight to the other host.
    let clients =
        ["http://10.99.0.1:8080", "-H 'Connection: close' http://10.99.0.2:8080"].map(|it| {
            Running::start(
                &mut mesh.on_host(0, &format!("exec wrk -t 1 -c 2 -d 1h --timeout 30s {it}")),
            )
        });
    let until_more_crosses = || {
        let before = mesh.received(0);
        until("requests are answered", || mesh.received(0) > before + 500_000);
    };
    until_more_crosses();
    mesh.run("settings set encrypt-traffic true").ok();
    until("both encrypt", || {
        (0..2).all(|host| mesh.shell(host, "ip rule").stdout.contains("icmp"))
    });
    until_more_crosses();
    for client in clients {
        signal(client.pid(), Signal::SIGINT);
        let report = client.finish().ok().says("requests in").stdout;
        assert!(!report.contains("Socket errors") && !report.contains("Non-2xx"), "{report}");
    }
}

#[test]
#[ignore = "needs root, Docker and tcpdump"]
fn an_encrypted_network_is_so_from_its_first_packet() {
    let mesh = Mesh::with_engines(2, "");
    turn_off(&mesh, 2);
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

const DELETE_RULES: &str = "for family in -4 -6; do for priority in 743 742 744; do
    while ip $family rule del priority $priority 2>/dev/null; do :; done; done; done";

/// Two nodes at these addresses, with `plain` on the second, and no word about encryption.
fn new_mesh(addresses: [&str; 2]) -> Mesh {
    let mut mesh = Mesh::empty(Some(Network::new(2)));
    for (host, address) in addresses.iter().enumerate() {
        mesh.shell(host, &format!("ip address add fd99::{}/64 dev wire nodad", host + 1)).ok();
        let join = if host == 0 {
            String::new()
        } else {
            format!("--join {}:7421 --token-file token", addresses[0])
        };
        mesh.add_host();
        mesh.start(host, &format!("--name n{host} --listen {address}:742{} {join}", 1 + 3 * host));
        mesh.dir.write("token", mesh.run("token").ok().stdout);
    }
    mesh.compose(json!({"plain": process(1)}));
    mesh.run("deploy compose.yaml").ok();
    mesh
}

/// Host 0 sends the text to `address`, whether or not anything answers.
fn send_text(mesh: &Mesh, address: &str) {
    mesh.shell(0, &format!("echo {TEXT} | socat -u - UDP:{address}:9 || true")).ok();
}

#[test]
#[ignore = "needs root, socat and tcpdump"]
fn a_new_mesh_encrypts_and_fails_closed_whatever_is_deleted_and_that_is_back_at_once() {
    for addresses in [["10.99.0.1", "10.99.0.2"], ["[fd99::1]", "[fd99::2]"]] {
        let mesh = new_mesh(addresses);
        let is_served = || through_port(&mesh, 0, 7007);
        assert_eq!(seen_during(&mesh, || until("it is served", is_served)), 0);
        mesh.run("doctor").ok().says("no service's traffic leaves this host in the clear");

        let state = || {
            let script = "for family in -4 -6; do ip $family rule | sort; \
                ip $family route show table all | grep 'table 742'; done
                nft list table inet meshnode-tunnel";
            mesh.shell(0, &format!("set +e; {script}")).stdout
        };
        let whole = state();
        let flush_routes =
            "for family in -4 -6; do ip $family route flush table 7423 || true; done";
        for damage in [DELETE_RULES, flush_routes, "ip link del meshnode-wg"] {
            signal(mesh.pid(0), Signal::SIGSTOP);
            mesh.shell(0, damage).ok();
            assert_eq!(seen_during(&mesh, || send_text(&mesh, addresses[1])), 0, "{damage}");
            signal(mesh.pid(0), Signal::SIGCONT);
            until("it is repaired", || state() == whole);
        }
        // The timer would repair one of these in time, but not all.
        for damage in
            [DELETE_RULES, flush_routes, "nft flush ruleset", "ip link set meshnode-wg down"]
        {
            mesh.shell(0, damage).ok();
            let began = Instant::now();
            until("it is repaired", || state() == whole);
            assert!(began.elapsed() < Duration::from_secs(8), "{damage}");
        }
        assert_eq!(seen_during(&mesh, || until("it is served", is_served)), 0);
    }
}

#[test]
#[ignore = "needs root, socat and tcpdump"]
fn a_host_that_boots_sends_nothing_in_the_clear_before_its_daemon_or_without_a_quorum() {
    let mut mesh = new_mesh(["10.99.0.1", "10.99.0.2"]);
    let boot = |mesh: &mut Mesh| {
        mesh.kill_host(1);
        mesh.shell(1, &format!("{DELETE_RULES}; nft flush ruleset; ip link del meshnode-wg")).ok();
    };
    let seen = |mesh: &Mesh| {
        let script = format!("echo {TEXT} | socat -u - UDP:10.99.0.1:9 || true");
        seen_during(mesh, || _ = mesh.shell(1, &script).ok())
    };
    mesh.stop_daemon(0, Signal::SIGKILL);
    boot(&mut mesh);
    assert_eq!(seen(&mesh), 1);
    let unit = include_str!("../../packaging/meshnode-guard.service");
    let command = unit.lines().find_map(|it| it.strip_prefix("ExecStart=")).unwrap();
    mesh.shell(1, &format!("MESHNODE_DATA_DIR=n1 {}", command.replace("$$", "$"))).ok();
    assert_eq!(seen(&mesh), 0);

    mesh.start(1, "");
    until("the tunnel works", || {
        mesh.shell(1, "busybox ping -c 1 -W 1 10.99.0.1").status == Some(0)
    });
    assert_eq!(seen(&mesh), 0);

    mesh.start(0, "");
    until("it is turned off", || mesh.run("settings set encrypt-traffic false").status == Some(0));
    until("the next boot is left alone", || !mesh.dir.path("n1/tunnel-guard.json").exists());
    mesh.run("nodes").ok().says("an admin turned encryption off");
}

#[test]
#[ignore = "needs root"]
fn doctor_finds_what_the_kernel_lacks() {
    let mut mesh = Mesh::on_hosts(2, "");
    // Without `nft`, the daemon cannot put the table back.
    mesh.restart_as(0, &mesh.dir.wrapped("env PATH=/nonexistent"));
    mesh.shell(0, "nft flush ruleset").ok();
    mesh.run("doctor").exits(1).says("the kernel lacks the tunnel's firewall table");
}

#[test]
#[ignore = "needs root"]
fn a_node_that_cannot_encrypt_is_told_so_as_it_joins_with_the_ways_out() {
    let mut mesh = Mesh::empty(Some(Network::new(3)));
    mesh.grow("");
    assert_eq!(mesh.shell(0, "nft list tables; ip link | grep meshnode || true").ok().stdout, "");
    mesh.shell(1, "iptables -A INPUT -p udp --dport 7423 -j DROP").ok();
    mesh.grow("");
    until("it says so", || mesh.log(1).contains("n1 cannot reach n0 through the tunnel"));
    mesh.run("doctor").exits(1).says("open UDP port 7423");

    mesh.dir.program = mesh.dir.wrapped("unshare --map-user=65534");
    let flags = format!("--listen 10.99.0.3:0 --join {} --token-file token", mesh.address(0));
    mesh.run_on(2, &format!("start --data-dir refused --socket refused.sock {flags}"))
        .exits(1)
        .says("this node cannot encrypt. Give this node root")
        .says("`meshnode settings set encrypt-traffic false`");
    mesh.run("settings set encrypt-traffic false").ok();
    mesh.grow("");
    assert_eq!(mesh.nodes().len(), 3);
}

#[test]
#[ignore = "needs root, Docker, tcpdump, and the kernel of tests/in-a-vm"]
fn in_a_vm_containers_talk_through_the_kernels_wireguard_and_its_sessions_last() {
    let mesh = Mesh::with_engines(2, "--failure-timeout 60s");
    let limits = json!({"deploy": {"resources": {"limits": {"memory": "64M"}}}});
    let mut plain = process(1);
    overlay(&mut plain, limits.clone());
    mesh.compose(
        json!({"web": container(0, limits), "db": container(1, json!({})), "plain": plain}),
    );
    mesh.run("deploy compose.yaml").ok();
    mesh.shell(0, "ip -d link show meshnode-wg").ok().says("wireguard");
    for service in ["web", "plain"] {
        let pid = &mesh.list(&format!("ps {service}"))[0]["pid"];
        let limit =
            format!("cat /sys/fs/cgroup$(sed -n 's/^0:://p' /proc/{pid}/cgroup)/memory.max");
        mesh.shell(0, &limit).ok().says("67108864");
    }
    let client = mesh.list("ps web")[0]["pid"].clone();
    let talk = || {
        for name in ["db", "plain"] {
            let script = format!("nsenter -t {client} -n -m timeout 10 nc {name} 7");
            until(name, || mesh.shell(0, &script).stdout.contains(TEXT));
        }
    };
    let damage = |script: &str| {
        mesh.shell(0, script).ok();
        until("it is repaired", || {
            let check = "ip route show table 7424 | grep meshnode-wg; ip rule | grep icmp";
            mesh.shell(0, check).status == Some(0)
        });
        talk();
    };
    // A new link has a new session, which WireGuard itself replaces only after two minutes.
    assert_eq!(seen_during(&mesh, || damage("ip link del meshnode-wg")), 0);
    let first_of_handshake = "udp dst port 7423 and udp[8] = 1";
    let script = format!("exec tcpdump -Z root --immediate-mode -lni wire '{first_of_handshake}'");
    let handshakes = Running::start(&mut mesh.on_host(1, &script));
    until("it captures", || handshakes.printed()[1].contains("listening"));
    // Each repair sets the key again, as the timer does.
    assert_eq!(seen_during(&mesh, || damage(DELETE_RULES)), 0);
    assert_eq!(handshakes.printed()[0], "");
}

#[test]
#[ignore = "needs root and Docker"]
fn a_container_cannot_use_anothers_address() {
    let mut mesh = Mesh::with_engines(2, "");
    // With NET_ADMIN the tools at hand can forge all that a raw socket can.
    let forger = container(0, json!({"networks": ["front"], "cap_add": ["NET_ADMIN"]}));
    let back = |node| container(node, json!({"networks": ["back"]}));
    let services = json!({
        "forger": forger,
        "peer": container(1, json!({"networks": ["front"]})),
        "api": back(0),
        "far": back(1),
        "db": back(0),
    });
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
    // The timer would put the rules back in time once, but not twice.
    for _ in 0..2 {
        mesh.shell(0, "nft delete table inet meshnode; nft delete table bridge meshnode").ok();
        let began = Instant::now();
        until("they are back", || {
            mesh.shell(0, "nft list table bridge meshnode").status == Some(0)
        });
        assert!(began.elapsed() < Duration::from_secs(8));
    }
    until("it knows its tasks", || mesh.exec("db", "true").status == Some(0));

    let before = echoes(&mesh);
    for forged in [&api, &far, "192.0.2.1"] {
        let script = format!(
            "arp -s {db} {hardware} ip address add {forged}/32 dev eth0; \
             arping -U -c 1 -s {forged} -I eth0 {forged}; ping -c 1 -W 1 -I {forged} {db}"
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

#[test]
#[ignore = "needs root"]
fn a_host_that_restarts_at_another_address_gives_the_old_one_up() {
    let mut mesh = new_mesh(["10.99.0.1", "10.99.0.2"]);
    let addresses = |mesh: &Mesh| mesh.shell(1, "ip -brief address show meshnode-wg").stdout;
    until("it has a tunnel", || addresses(&mesh).contains("10.99.0.2/32"));
    mesh.stop_daemon(1, Signal::SIGTERM);
    mesh.shell(1, "ip address del 10.99.0.2/24 dev wire; ip address add 10.99.0.9/24 dev wire")
        .ok();
    mesh.start(1, "--listen 10.99.0.9:7424");
    until("it is reached there", || {
        through_port(&mesh, 0, 7007) && addresses(&mesh).contains("10.99.0.9/32")
    });
    until("the old address is gone", || !addresses(&mesh).contains("10.99.0.2/32"));
}

#[test]
#[ignore = "needs root"]
fn a_node_that_can_no_longer_encrypt_removes_its_rules_once_encryption_is_off() {
    let mut mesh = new_mesh(["10.99.0.1", "10.99.0.2"]);
    let is_guarded =
        |mesh: &Mesh| mesh.shell(1, "nft list tables").stdout.contains("meshnode-tunnel");
    until("it has rules", || is_guarded(&mesh));
    mesh.stop_daemon(1, Signal::SIGTERM);
    // Another node takes the host's part of the containers' network, which a tunnel needs. It has
    // no
    // `nft`, and so leaves the rules alone.
    mesh.dir.shell("mkdir bin; ln -s $(command -v nsenter) bin");
    let mut other = mesh.dir.command("start --listen 10.99.0.2:0 --data-dir other");
    let other = Running::start(&mut mesh.network().on(1, other.env("PATH", mesh.dir.path("bin"))));
    until("it runs", || other.printed()[1].contains("created a new mesh"));
    mesh.start(1, "");
    until("it says so", || mesh.log(1).contains("cannot encrypt"));
    assert!(is_guarded(&mesh));
    mesh.run("settings set encrypt-traffic false").ok();
    until("they are gone", || {
        !is_guarded(&mesh) && !mesh.dir.path("n1/tunnel-guard.json").exists()
    });
}
