//! A mesh of release 2 that is upgraded, raised to the new format, and so comes to encrypt.

use std::path::PathBuf;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::{harness::*, upgrades::tasks};

const PAGE: &str = "page-in-the-clear";

fn of_release_2(mut mesh: Mesh, nodes: usize) -> Mesh {
    let program = std::env::var_os("RELEASE_2").expect("RELEASE_2 names its binary");
    mesh.dir.program = PathBuf::from(program);
    mesh.populate(nodes, "");
    mesh
}

fn is_encrypted(mesh: &Mesh) -> bool {
    mesh.json("settings get")["encrypt-traffic"] == true
}

/// `web` runs on every node behind the ingress, and gets each page from `db`, which has it in a
/// volume.
fn deploy_site(mesh: &Mesh) {
    let web = format!(
        "mkdir -p /www/cgi-bin; cd /www
        printf '#!/bin/sh\\npage=$$(nc db 7)\\n[ \"$$page\" = {PAGE} ] || echo Status: 500 Lost\\n\
        echo; echo $$page' >cgi-bin/page
        chmod +x cgi-bin/page; exec httpd -f -p 80"
    );
    let at_once = json!({"monitor": "0s"});
    let services = json!({
        "web": {
            "image": BUSYBOX, "init": true, "command": ["sh", "-c", web], "depends_on": ["db"],
            "deploy": {"replicas": 3, "update_config": at_once},
            "x-mesh": {"ingress": [{"host": "site.example", "port": 80, "tls": "off"}]},
        },
        "db": {
            "image": BUSYBOX, "init": true, "command": "nc -ll -p 7 -e cat /data/page",
            "volumes": ["data:/data"], "deploy": {"update_config": at_once},
        },
    });
    mesh.run("settings set acme-directory off").ok();
    mesh.dir
        .write("compose.yaml", json!({"services": services, "volumes": {"data": {}}}).to_string());
    mesh.run("deploy compose.yaml").ok();
    mesh.exec("db", &format!("echo {PAGE} >/data/page; head -c 1000000 /dev/urandom >/data/rows"))
        .ok();
}

/// One request after another to `host`, with a line in the file `visits` for each. None is tried
/// twice.
fn visit(mesh: &Mesh, visitor: usize, host: usize) -> Running {
    let url = format!("http://{}/cgi-bin/page", Network::address(host));
    let script = format!(
        "until [ -e stop ]; do
            echo {host} $(curl -sS -m 20 -w '%{{http_code}}' -H 'Host: \
            site.example' {url} 2>&1) >>visits
            sleep 0.05
        done"
    );
    Running::start(&mut mesh.on_host(visitor, &script))
}

fn until_each_is_visited_again(mesh: &Mesh) {
    let seen = mesh.dir.read("visits").lines().count();
    until("each node has had more requests", || {
        let visits = mesh.dir.read("visits");
        let to = |host| visits.lines().skip(seen).filter(|it| it.starts_with(host)).count();
        ['0', '1', '2'].into_iter().all(|host| to(host) >= 10)
    });
}

/// How often the page crosses between the nodes' hosts in the clear.
fn pages_between_hosts(mesh: &Mesh) -> usize {
    let filter = format!("not host {}", Network::address(3));
    let captures = [0, 1, 2].map(|host| Capture::start(mesh, host, &filter));
    until_each_is_visited_again(mesh);
    captures.into_iter().map(|it| it.finish().matches(PAGE).count()).sum()
}

#[test]
#[ignore = "needs root, Docker, tcpdump, and the binary of release 2 in RELEASE_2"]
fn a_live_site_is_upgraded_node_by_node_and_encrypted_and_no_request_fails() {
    let mut mesh = of_release_2(Mesh::with_engines_and_a_visitor(3), 3);
    deploy_site(&mesh);
    let data = |mesh: &Mesh| mesh.exec("db", "sha256sum /data/*").ok().stdout;
    let before = (tasks(&mesh), [0, 1, 2].map(|host| mesh.containers(host)), data(&mesh));
    let visitors = [0, 1, 2].map(|host| visit(&mesh, 3, host));
    assert!(pages_between_hosts(&mesh) > 0);

    mesh.dir.program = this_build();
    for node in 0..3 {
        mesh.restart_as(node, &this_build());
        until_each_is_visited_again(&mesh);
    }
    for command in ["nodes", "doctor"] {
        mesh.run(command).says("not encrypted").says("`meshnode settings set format 3`");
    }
    assert!(!is_encrypted(&mesh));

    mesh.run("settings set format 3").ok();
    until("it encrypts", || is_encrypted(&mesh));
    for node in 0..3 {
        mesh.via = node;
        until("the changeover is done", || {
            mesh.shell(node, "nft list table inet meshnode").stdout.contains("meshnode-wg")
        });
        mesh.run("doctor").says("no service's traffic leaves this host in the clear");
    }
    assert_eq!(pages_between_hosts(&mesh), 0);

    mesh.dir.write("stop", "");
    visitors.into_iter().for_each(|it| _ = it.finish().ok());
    let visits = mesh.dir.read("visits");
    let failed = Vec::from_iter(visits.lines().filter(|it| !it.ends_with(&format!(" {PAGE} 200"))));
    println!("{} requests, {} failed", visits.lines().count(), failed.len());
    assert_eq!(failed, [""; 0]);
    assert_eq!((tasks(&mesh), [0, 1, 2].map(|host| mesh.containers(host)), data(&mesh)), before);
}

#[test]
#[ignore = "needs root, and the binary of release 2 in RELEASE_2"]
fn one_pair_with_a_closed_port_keeps_the_mesh_in_the_clear_and_doctor_names_it() {
    let mut mesh = of_release_2(Mesh::empty(Some(Network::new(3))), 3);
    mesh.dir.program = this_build();
    (0..3).for_each(|node| mesh.restart_as(node, &this_build()));
    mesh.shell(2, "iptables -A INPUT -s 10.99.0.2 -p udp --dport 7423 -j DROP").ok();
    (0..3).for_each(|host| {
        _ = mesh.shell(host, "echo 1 >/proc/sys/net/ipv4/conf/all/rp_filter").ok()
    });
    mesh.run("settings set format 3").ok();
    let failure = "n1 cannot reach n2 through the tunnel";
    until("the leader has tried", || (0..3).any(|node| mesh.log(node).contains(failure)));
    mesh.run("doctor").says(failure).says("open UDP port 7423");
    mesh.run("nodes").ok().says("has not yet worked between every pair");
    assert!(!is_encrypted(&mesh));
    mesh.shell(1, "busybox ping -c 1 10.99.0.3").ok();

    mesh.shell(2, "iptables -F INPUT").ok();
    until("it encrypts", || is_encrypted(&mesh));
    assert_eq!(mesh.run("nodes").ok().stderr, "");
}

#[test]
#[ignore = "needs root, and the binary of release 2 in RELEASE_2"]
fn the_rules_of_release_2_are_replaced_by_ones_that_systemd_networkd_leaves_alone() {
    let mut mesh = of_release_2(Mesh::empty(Some(Network::new(2))), 2);
    mesh.run("settings set encrypt-traffic true").ok();
    let rules = |mesh: &Mesh| mesh.shell(1, "ip -d rule").ok().stdout;
    until("it has its rules", || rules(&mesh).contains("icmp"));
    let before = rules(&mesh).lines().count();
    mesh.stop_daemon(1, Signal::SIGTERM);
    mesh.dir.program = this_build();
    mesh.start(1, "");
    until("all are marked", || {
        let rules = rules(&mesh);
        assert!(rules.contains("icmp"), "a stored catalog that is behind must not remove them");
        rules.lines().all(|it| it.contains("proto kernel"))
    });
    assert!(rules(&mesh).lines().count() == before && !rules(&mesh).contains("unresolved"));
    until("the two releases reach each other", || {
        mesh.shell(1, "busybox ping -c 1 -W 1 10.99.0.1").status == Some(0)
    });
}
