//! Bad input gets a clear error, and changes nothing.

use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

fn run(dir: &Scratch, arguments: &str) -> Finished {
    Running::start(&mut dir.command(arguments)).finish()
}

#[test]
fn a_bad_file_is_told_by_line_and_column_with_the_nearest_key() {
    let dir = Scratch::new();
    dir.write(
        "bad.yaml",
        "services:\n  web:\n    runtime: process\n    command: \
        sleep 1\n    deploy:\n      replcas: 2\n",
    );
    for command in ["check", "deploy", "dev"] {
        run(&dir, &format!("{command} bad.yaml"))
            .exits(2)
            .says("bad.yaml:6:7")
            .says("did you mean `replicas`");
    }
}

#[test]
fn check_lists_what_would_be_ignored_and_prints_the_files_resolved() {
    let dir = Scratch::new();
    dir.write(
        "a.yaml",
        "services: {web: {runtime: process, command: sleep 1, tty: true, environment: [A=1]}}",
    );
    dir.write("b.yaml", "services: {web: {environment: {B: 2.10}}}");
    let checked = run(&dir, "check a.yaml b.yaml --json").ok().says("`tty` is ignored");
    let web =
        &serde_json::from_str::<serde_json::Value>(&checked.stdout).unwrap()["services"]["web"];
    assert_eq!(
        (&web["command"], &web["environment"]),
        (&json!(["sleep", "1"]), &json!({"A": "1", "B": "2.10"}))
    );
}

#[test]
fn a_wrong_or_missing_token_is_refused_on_both_sides() {
    let mesh = Mesh::of(1);
    let join = format!(
        "start --data-dir other --name other --listen 127.0.0.1:0 --join {}",
        mesh.address(0)
    );
    mesh.dir.write("old", mesh.run("token").ok().stdout);
    mesh.run("token --rotate").ok();
    run(&mesh.dir, &join).exits(1).says("gave no token").says("MESHNODE_TOKEN");
    run(&mesh.dir, &format!("{join} --token-file old")).exits(1).says("token is wrong");
    let log = std::fs::read_to_string(mesh.dir.path("n0.log")).unwrap();
    assert!(
        log.contains("gave no token") && log.contains("token is wrong") && !log.contains("mesh-"),
        "{log}"
    );
    assert_eq!(mesh.nodes().len(), 1);
}

#[test]
fn a_port_or_directory_in_use_and_an_absent_daemon_are_named() {
    let mesh = Mesh::of(1);
    run(&mesh.dir, &format!("start --data-dir other --listen {}", mesh.address(0)))
        .exits(1)
        .says("port is in use")
        .says("--listen");
    run(&mesh.dir, "start --data-dir n0 --listen 127.0.0.1:0")
        .exits(1)
        .says("in use by another meshnode");
    run(&mesh.dir, "ls --socket other/meshnode.sock")
        .exits(1)
        .says("no meshnode is running")
        .says("meshnode start");
    assert_eq!(mesh.nodes().len(), 1);
}

#[test]
fn a_damaged_store_is_reported_and_never_founded_over() {
    let mut mesh = Mesh::of(1);
    mesh.stop_daemon(0, Signal::SIGTERM);
    let store = std::fs::read(mesh.dir.path("n0/catalog.redb")).unwrap();
    let scrambled: Vec<u8> =
        store.iter().enumerate().map(|(at, byte)| if at < 4096 { *byte } else { !byte }).collect();
    for damaged in [&[][..], b"not a database", &store[..store.len() / 2], &scrambled] {
        mesh.dir.write("n0/catalog.redb", damaged);
        run(&mesh.dir, "start --data-dir n0 --listen 127.0.0.1:0")
            .exits(1)
            .says("is damaged")
            .says("--restore");
    }
}

#[test]
fn the_socket_and_the_keys_are_closed_to_other_users() {
    let mesh = Mesh::of(1);
    for name in ["n0", "n0/meshnode.sock", "n0/catalog.redb"] {
        assert_eq!(
            std::fs::metadata(mesh.dir.path(name)).unwrap().permissions().mode() & 0o077,
            0,
            "{name}"
        );
    }
}

#[test]
fn rubbish_on_the_peer_port_and_an_oversized_change_harm_nothing() {
    let mesh = Mesh::of(1);
    let mut peer = std::net::TcpStream::connect(mesh.address(0)).unwrap();
    let _ = std::io::Write::write_all(&mut peer, &[0xff; 1 << 16]);
    let environment: serde_json::Map<_, _> =
        (0..30).map(|it| (format!("V{it}"), json!("x".repeat(100_000)))).collect();
    mesh.compose(json!({
        "a": mesh.service("v1", "", json!({"env_file": "big.env"})),
        "b": mesh.service("v1", "", json!({"environment": environment})),
    }));
    mesh.dir.write(
        "big.env",
        (0..30).map(|it| format!("V{it}={}\n", "x".repeat(100_000))).collect::<String>(),
    );
    mesh.run("deploy compose.yaml").exits(2).says("the limit is 4096");
    assert!(mesh.list("ls").is_empty());
}
