//! Whatever `start` accepts lets the node start again.

use nix::sys::signal::Signal;

use crate::harness::*;

#[test]
fn a_flag_that_is_refused_is_not_remembered() {
    let mut mesh = Mesh::of(2);
    // A refused name is undone from the node's own copy of the catalog.
    until("n1 has its own record", || mesh.http(1, "GET", "/v1/health").0 == 200);
    mesh.stop_daemon(1, Signal::SIGTERM);
    let many = Vec::from_iter((0..65).map(|it| format!("l{it}=x"))).join(",");
    for (flags, complaint) in [
        (format!("--label {many}"), "up to 64 labels"),
        (format!("--label long={}", "x".repeat(512)), "--label"),
        ("--advertise [fe80::1%1]:7421".into(), "names an interface"),
        ("--docker-host ssh://host".into(), "unix://PATH"),
    ] {
        for directory in ["n1", "new"] {
            let listen = format!("--listen {}:0", own_address());
            let start = format!("start --data-dir {directory} {listen} {flags}");
            Running::start(&mut mesh.dir.command(&start)).finish().exits(1).says(complaint);
        }
    }
    let renamed = Running::start(&mut mesh.dir.command("start --data-dir n1 --name n0"));
    renamed.finish().exits(1).says("already named `n0`");
    mesh.start(1, "");
    until("it takes part", || mesh.http(1, "GET", "/v1/health").0 == 200);
    assert_eq!(mesh.node(1)["labels"], serde_json::json!({}));
}

#[test]
fn a_restored_node_starts_again_with_the_same_flags_and_keeps_what_came_since() {
    let mut mesh = Mesh::of(1);
    mesh.run("backup b").ok();
    mesh.stop_daemon(0, Signal::SIGTERM);
    let refused = Running::start(&mut mesh.dir.command("start --data-dir n0 --restore b"));
    refused.finish().exits(1).says("already holds a mesh");

    let (node, flags) = (mesh.add_host(), format!("--listen {}:0 --restore b", own_address()));
    mesh.start(node, &flags);
    mesh.via = node;
    mesh.run("settings set http-port 8123").ok();
    mesh.stop_daemon(node, Signal::SIGTERM);
    mesh.start(node, &flags);
    mesh.via = node;
    until("it has the change", || mesh.run("settings get").stdout.contains("8123"));
    assert!(mesh.log(node).contains("--restore is ignored"));
}
