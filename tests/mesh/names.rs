//! Containers find each other by name, across hosts and only where their networks allow.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// It answers on TCP port 7 with its name, and on UDP port 69 with the file `name`.
fn server(node: Option<usize>, extra: Value) -> Value {
    let script = "trap exit TERM; echo $$MESH_PROJECT/$$MESH_SERVICE.$$MESH_SLOT >/name
        nc -ll -p 7 -e cat /name & touch /ready; sleep 3600 & wait";
    let constraints = Vec::from_iter(node.map(|node| format!("node.hostname == n{node}")));
    let mut service = json!({
        "image": BUSYBOX,
        "command": ["sh", "-c", script],
        "healthcheck": {"test": ["CMD", "test", "-e", "/ready"], "interval": "1h"},
        "deploy": {"placement": {"constraints": constraints}, "update_config": {"monitor": "0s"}},
    });
    overlay(&mut service, extra);
    service
}

/// Who answers `from` at `name`, if anyone.
fn ask(mesh: &Mesh, from: &str, name: &str) -> String {
    mesh.exec(from, &format!("nc -w 2 {name} 7")).stdout.trim().into()
}

fn addresses(mesh: &Mesh, from: &str, name: &str) -> Vec<String> {
    let answer = mesh.exec(from, &format!("nslookup -type=a {name}")).stdout;
    let found = answer.lines().filter_map(|line| line.strip_prefix("Address: "));
    found.filter(|it| !it.contains(':')).map(String::from).collect()
}

#[test]
#[ignore = "needs root and Docker"]
fn a_name_leads_to_the_healthy_tasks_on_any_host_and_outlasts_the_daemon() {
    let mut mesh = Mesh::with_engines(3, "");
    let firewall = "for rule in '-i lo' '-m conntrack --ctstate ESTABLISHED' '-i wire' '-i \
        meshnode-wg' '-p tcp --dport 20000:29999'; do
        iptables -A INPUT $rule -j ACCEPT; done; iptables -P INPUT DROP";
    mesh.shell(0, firewall).ok();
    let db = json!({
        "scale": 3,
        "hostname": "db{{.Task.Slot}}",
        "networks": {"default": {"aliases": ["store"]}},
    });
    let plain = json!({
        "runtime": "process",
        "command": "sh -c 'exec busybox nc -ll -p $$PORT -e echo plain'",
        "ports": ["7007:7"],
    });
    mesh.compose(json!({
        "db": server(None, db),
        "web": server(Some(0), json!({})),
        "plain": plain,
        "far": server(Some(1), json!({})),
    }));
    mesh.run("deploy compose.yaml").ok();
    let mut answers = [(); 3].map(|()| ask(&mesh, "web", "db"));
    answers.sort();
    assert_eq!(answers, ["app/db.1", "app/db.2", "app/db.3"]);
    assert!(ask(&mesh, "web", "STORE").starts_with("app/db"));
    assert_eq!(
        [ask(&mesh, "web", "db2"), ask(&mesh, "web", "web"), ask(&mesh, "web", "plain")],
        ["app/db.2", "app/web.1", "plain"]
    );
    assert_eq!(addresses(&mesh, "web", "tasks.db").len(), 3);
    // Full-sized packets cross, and a name that only the host knows resolves.
    let far = addresses(&mesh, "db.1", "tasks.web").remove(0);
    for slot in ["db.1", "db.2"] {
        mesh.exec(slot, &format!("ping -c 1 -s 3000 {far}")).ok();
    }
    mesh.exec("db.1", "head -c 3000000 /dev/zero >/name").ok();
    mesh.exec("web", "nc db1 7 | wc -c").says("3000000");

    mesh.run("scale db=2").ok();
    assert_eq!(addresses(&mesh, "web", "tasks.db").len(), 2);
    let (service, client) =
        (addresses(&mesh, "web", "db").remove(0), mesh.list("ps web")[0]["pid"].clone());
    (0..3).for_each(|node| mesh.stop_daemon(node, Signal::SIGKILL));
    mesh.shell(
        0,
        &format!(
            "for _ in 1 2; do nsenter -t {client} -n busybox nc -w 2 {service} 7; \
        done | tr -d '\\0'"
        ),
    )
    .says("app/db.2");
    // Alone, it has only its memory of the other nodes' tasks.
    mesh.start(0, "");
    mesh.via = 0;
    until("names are back", || ask(&mesh, "web", "far") == "app/far.1");
}

#[test]
#[ignore = "needs root and Docker"]
fn only_services_that_share_a_network_reach_each_other() {
    let mesh = Mesh::with_engines(2, "");
    let deploy = |project: &str, services: Value| {
        let networks =
            json!({"front": {}, "back": {"internal": true}, "common": {"external": true}});
        mesh.dir
            .write("compose.yaml", json!({"services": services, "networks": networks}).to_string());
        mesh.run(&format!("deploy compose.yaml -p {project}")).ok();
    };
    let on = |node, networks: &[&str]| server(Some(node), json!({"networks": networks}));
    deploy(
        "a",
        json!({
            "web": on(0, &["front", "common"]),
            "api": on(1, &["front", "back"]),
            "db": on(0, &["back"]),
        }),
    );
    deploy(
        "b",
        json!({
            "web": on(1, &["common"]),
            "db": server(Some(1), json!({"networks": ["back"], "hostname": "db"})),
            "edge": on(0, &["common"]),
        }),
    );
    for (from, name, answer) in [
        ("a/web", "api", "a/api.1"),
        ("a/api", "db", "a/db.1"),
        ("a/web", "edge", "b/edge.1"),
        ("b/edge", "web", "b/web.1"),
        ("b/edge", "a_web", "a/web.1"),
    ] {
        assert_eq!(ask(&mesh, from, name), answer);
    }
    assert!(
        addresses(&mesh, "a/web", "db").is_empty() && addresses(&mesh, "b/db", "api").is_empty()
    );
    // Knowing an address is no help: on the same host, on another, or through the service's own.
    let (task, service) = (
        addresses(&mesh, "a/api", "tasks.db").remove(0),
        addresses(&mesh, "a/api", "db").remove(0),
    );
    assert_eq!(ask(&mesh, "a/api", &task), "a/db.1");
    for (from, address) in [("a/web", &task), ("b/db", &task), ("a/web", &service)] {
        assert_eq!(ask(&mesh, from, address), "", "{from} reaches {address}");
    }
    let mut outside = mesh.serve(1, "outside", "exec busybox nc -ll -p 7 -e echo outside");
    until("a container gets out", || ask(&mesh, "a/web", &Network::address(1)) == "outside");
    assert_eq!(ask(&mesh, "a/db", &Network::address(1)), "");
    outside.kill().and_then(|()| outside.wait()).unwrap();
}

#[test]
#[ignore = "needs root and Docker"]
fn the_network_avoids_the_hosts_subnets_shuts_strangers_out_and_goes_with_its_node() {
    let mut mesh = Mesh::with_engines(3, "");
    mesh.shell(1, "ip route add 10.208.0.0/14 dev wire").ok();
    mesh.stop_daemon(1, Signal::SIGTERM);
    mesh.start(1, "");
    until("it has said so", || mesh.run("events").stdout.contains("node n1 restarted"));
    mesh.compose(json!({"web": server(None, json!({"scale": 3}))}));
    mesh.run("deploy compose.yaml").ok();
    assert_eq!(mesh.json("settings get container-subnet"), "10.212.0.0/16");
    mesh.run("settings set container-subnet 10.50.0.0/16")
        .exits(6)
        .says("remove the containers first");

    let target = addresses(&mesh, "web", "tasks.web").remove(0);
    mesh.shell(2, &format!("busybox nc -w 2 {target} 7")).says("app/web");
    mesh.run("node rm n2").ok();
    let leftovers = || {
        mesh.shell(2, "ip link; nft list tables; iptables -S").stdout
            + &mesh.docker(2, "network ls").stdout
    };
    until("nothing of it is left", || !leftovers().contains("meshnode"));
    // The host that has left joins the same segment by hand.
    let target = addresses(&mesh, "web", "tasks.web").remove(0);
    let script = format!(
        "ip link add probe up type vxlan id 7421 dstport 7421 remote {}; \
         bridge fdb append 00:00:00:00:00:00 dev probe dst {}
        ip address add 10.212.3.200/17 dev probe; \
        busybox ping -c 1 -W 2 {target} || busybox arp -an",
        Network::address(0),
        Network::address(1)
    );
    mesh.shell(2, &script).says("100% packet loss").says("incomplete");
}

#[test]
#[ignore = "needs root, Docker and socat"]
fn a_steady_udp_stream_follows_a_service_through_an_update() {
    let mesh = Mesh::with_engines(2, "");
    mesh.shell(
        0,
        "for file in /usr/bin/socat $(ldd /usr/bin/socat | grep -o '/[^ ]*'); \
        do cp -L --parents $file busybox; done",
    )
    .ok();
    (0..2).for_each(|host| mesh.import(host, "busybox", "socat", &[]));
    let deploy = |version: &str| {
        let sink = json!({
            "image": "socat",
            "init": true,
            "command": "socat -u UDP-RECV:9 -",
            "environment": {"V": version},
            "healthcheck": {"disable": true},
        });
        let stream = "sh -c 'while sleep 0.05; do echo tick; done | socat -u - UDP-SENDTO:sink:9'";
        let source = json!({
            "image": "socat",
            "init": true,
            "command": stream,
            "depends_on": ["sink"],
            "healthcheck": {"disable": true},
        });
        mesh.compose(json!({"sink": server(Some(1), sink), "source": server(Some(0), source)}));
        mesh.run("deploy compose.yaml").ok();
    };
    for (revision, version) in [(1, "v1"), (2, "v2")] {
        deploy(version);
        until("it arrives", || {
            mesh.run(&format!("logs sink --revision {revision}")).stdout.contains("tick")
        });
    }
    assert_eq!(mesh.list("ps source")[0]["restarts"], 0);
}

#[test]
#[ignore = "needs root and Docker"]
fn later_nodes_with_a_smaller_mtu_or_on_the_same_host_break_nothing() {
    let mut mesh = Mesh::with_engines(3, "");
    // A host's second node cannot encrypt.
    mesh.run("settings set encrypt-traffic false").ok();
    mesh.compose(json!({
        "db": server(Some(1), json!({"ports": ["8007:7"]})),
        "web": server(Some(0), json!({})),
    }));
    mesh.run("deploy compose.yaml").ok();
    mesh.shell(2, "ip link set wire mtu 1400").ok();
    mesh.stop_daemon(2, Signal::SIGTERM);
    mesh.start(2, "");
    until("the others follow", || {
        (0..2).all(|host| mesh.shell(host, "ip link show meshnode0").stdout.contains("mtu 1350"))
    });

    mesh.dir.write("token", mesh.run("token").stdout);
    let flags = format!(
        "--name twin --listen {}:0 --join {} --token-file token",
        Network::address(0),
        mesh.address(1)
    );
    let mut twin = mesh.dir.command(&format!("start {flags} --data-dir twin"));
    let twin =
        Running::start(&mut mesh.network().on(0, twin.env("DOCKER_HOST", "unix:///nonexistent")));
    until("it has joined", || {
        twin.printed()[1].contains("stays off it") && mesh.nodes().len() == 4
    });
    mesh.exec("db", "head -c 100000 /dev/zero >/name").ok();
    mesh.exec("web", "nc -w 10 db 7 | wc -c").says("100000");
    // With the first gone, the port is the twin's, which is not on the containers' network.
    mesh.stop_daemon(0, Signal::SIGTERM);
    until("it serves through db's node", || {
        mesh.shell(0, "busybox nc -w 2 127.0.0.1 8007 | wc -c").stdout.trim() == "100000"
    });
}
