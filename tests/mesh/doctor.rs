//! `meshnode doctor`.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn faults(mesh: &Mesh) -> Vec<String> {
    let checks: Vec<Value> = serde_json::from_str(&mesh.run("doctor --json").stdout).unwrap();
    let problems = checks.iter().filter(|it| it["status"] == "problem");
    problems.map(|it| format!("{}: {}; {}", it["subject"], it["message"], it["remedy"])).collect()
}

#[test]
fn it_names_a_taken_port_and_a_node_that_is_down_and_needs_no_node_itself() {
    let mut mesh = Mesh::of(3);
    mesh.run("doctor")
        .ok()
        .says("link to n1: a round trip takes")
        .says("only processes can run here");
    let taken = std::net::TcpListener::bind(mesh.at(0, 18080)).unwrap();
    mesh.compose(json!({"web": mesh.server("v1", json!({"ports": ["18080:80"]}))}));
    mesh.run("deploy compose.yaml").ok();
    mesh.stop_daemon(2, Signal::SIGTERM);
    mesh.run("doctor")
        .exits(1)
        .says(":18080/tcp: Address already in use")
        .says("link to n2: cannot reach");
    drop(taken);
    until("only the link is left", || faults(&mesh).len() == 1);
    Running::start(&mut mesh.dir.command("doctor --data-dir none --socket none"))
        .finish()
        .ok()
        .says("MiB free");
}

#[test]
#[ignore = "needs root, Docker and libfaketime"]
fn it_finds_a_closed_vxlan_port_a_narrow_path_a_firewall_and_a_wrong_clock() {
    let mut mesh = Mesh::with_engines(2, "");
    mesh.run("settings set encrypt-traffic false").ok();
    mesh.deploy_container("v1", "", &json!({"deploy": {"replicas": 2}})).ok();
    mesh.run("doctor").ok().says("containers' packets of 1450 bytes get through");
    for (rule, expected) in
        [("", "open UDP port 7421"), ("-m length --length 1400:", "lower the MTU")]
    {
        mesh.shell(
            1,
            &format!("iptables -F INPUT; iptables -A INPUT -p udp --dport 7421 {rule} -j DROP"),
        )
        .ok();
        assert!(
            matches!(&faults(&mesh)[..], [fault] if fault.contains(expected)),
            "{:?}",
            faults(&mesh)
        );
    }
    mesh.shell(1, "iptables -F INPUT").ok();
    let replies = "iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT";
    mesh.shell(
        0,
        &format!("{replies}; iptables -A INPUT -i wire -j ACCEPT; iptables -P INPUT DROP"),
    )
    .ok();
    mesh.run("doctor").ok().says("denies by default");

    let late = format!(
        "#!/bin/sh\nexport LD_PRELOAD=$(echo /usr/lib/*/faketime/libfaketimeMT.so.1) FAKETIME=-30s \
         DONT_FAKE_MONOTONIC=1\nexec {} \"$@\"",
        this_build().display()
    );
    mesh.dir.write("late.sh", late);
    mesh.dir.shell("install late.sh late");
    mesh.restart_as(1, &mesh.dir.path("late"));
    // The time that the call took is taken off, and may be under a millisecond.
    let said = mesh.run("doctor").exits(1).stdout;
    assert!(
        ["29s", "30s apart"].iter().any(|it| said.contains(&format!("clocks are {it}"))),
        "{said}"
    );
}
