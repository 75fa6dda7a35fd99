//! Using a mesh from another host.

use std::{fs, io::Write, net::TcpStream, os::unix::fs::PermissionsExt, process::Stdio};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn a_credential_deploys_streams_and_is_named_as_who_did() {
    let mesh = Mesh::of(2);
    let laptop = mesh.laptop("ci --role deploy --project app --allow processes");
    mesh.compose(json!({"web": mesh.service("v1", "echo hello", json!({"scale": 2}))}));
    laptop.run("deploy compose.yaml").ok();
    laptop.run("logs web").ok().says("hello");
    mesh.dir.write("input", vec![b'x'; 3 << 20]);
    let input = fs::File::open(mesh.dir.path("input")).unwrap();
    Running::start(laptop.command("exec web.2 -- wc -c").stdin(input))
        .finish()
        .ok()
        .says("3145728");
    laptop.run("run web -- false").exits(1);
    for command in ["events", "rollout history web", "rollout history -p app"] {
        laptop.run(command).ok().says("credential:ci");
    }
    laptop.run("rm web").ok();

    let seed = laptop.credential.trim().strip_prefix("mesh-access-").unwrap();
    let store = fs::read(mesh.dir.path("n0/catalog.redb")).unwrap();
    for secret in [seed.as_bytes(), &hex::decode(seed).unwrap()] {
        assert!(!store.windows(secret.len()).any(|it| it == secret));
    }
}

#[test]
fn revoking_ends_open_streams_on_every_node_and_so_does_expiry() {
    let mesh = Mesh::of(2);
    mesh.deploy("v1", "echo hello", &json!({})).ok();
    let mut laptop = mesh.laptop("ann --role admin");
    laptop.hosts = mesh.address(1);
    let logs = laptop.spawn("logs -f web");
    let exec = Running::start(laptop.command("exec web -- sh -c").arg("echo $$; exec sleep 600"));
    until("both print", || {
        logs.printed()[0].contains("hello") && exec.printed()[0].ends_with('\n')
    });
    let pid = exec.printed()[0].trim().parse().unwrap();
    mesh.run("access rm ann").ok();
    for ended in [laptop.run("ls"), logs.finish(), exec.finish()] {
        ended.exits(6).says("revoked");
    }
    until("the command has ended", || !is_alive(pid));

    mesh.laptop("brief --role read --expires 3s").run("events -f").exits(6).says("expired");
    assert_eq!(mesh.list("access ls")[0]["expired"], true);
}

#[test]
fn wrong_credentials_and_idle_connections_shut_nobody_out() {
    let (mut mesh, other) = (Mesh::of(1), Mesh::of(1));
    let mut stranger = other.laptop("eve --role admin");
    stranger.hosts = mesh.address(0);
    stranger.run("ls").exits(6).says("wrong");
    stranger.credential = "password".into();
    stranger.run("ls").exits(6).says("access create");

    let address = mesh.address(0);
    let idle: Vec<_> = (0..700).map(|_| TcpStream::connect(&address).unwrap()).collect();
    mesh.grow("");
    mesh.laptop("ann --role read").run("nodes").ok().says("n1");
    drop(idle);
}

#[test]
fn a_waiting_deploy_carries_on_through_another_node_when_its_own_goes_silent() {
    let mesh = Mesh::with(3, "--failure-timeout 2s");
    let mut laptop = mesh.laptop("ci --role admin");
    laptop.hosts = [1, 2].map(|node| mesh.address(node)).join(",");
    let keys = json!({"deploy": {"placement": {"constraints": ["node.hostname == n0"]}}});
    mesh.compose(
        json!({"web": mesh.service("v1", "until [ -e $here/go ]; do sleep 0.05; done", keys)}),
    );
    let deploy = laptop.spawn("deploy compose.yaml");
    until("it waits", || mesh.alive().len() == 1 && deploy.printed().concat().contains("app/web"));
    signal(mesh.pid(1), Signal::SIGSTOP);
    mesh.dir.write("go", "");
    deploy.finish().ok();
}

#[test]
fn a_context_saves_the_host_and_the_credential_and_any_flag_or_variable_beats_it() {
    let (mesh, other) = (Mesh::of(1), Mesh::of(1));
    mesh.deploy("v1", "", &json!({})).ok();
    let command = |arguments: &str| {
        let mut command = mesh.dir.command(arguments);
        command.env("HOME", mesh.dir.path("home"));
        command
    };
    let run = |arguments: &str| Running::start(&mut command(arguments)).finish();
    let (input, mut pipe) = std::io::pipe().unwrap();
    write!(pipe, "\u{feff}{}\r\n", mesh.laptop("ann --role read").credential).unwrap();
    drop(pipe);
    Running::start(
        command(&format!("context add prod --host {}", mesh.address(0))).stdin(Stdio::from(input)),
    )
    .finish()
    .ok();
    run("ls --context prod").ok().says("web");
    run("context use nope").exits(2);
    run("context use prod").ok();
    run("ls").ok().says("web");
    assert!(!run("context ls --json").ok().says("prod").stdout.contains("mesh-access"));
    let saved = mesh.dir.path("home/.config/meshnode/contexts.json");
    assert_eq!(saved.metadata().unwrap().permissions().mode() & 0o077, 0);

    assert!(
        !Running::start(command("ls").env("MESHNODE_SOCKET", other.socket(0)))
            .finish()
            .ok()
            .stdout
            .contains("web")
    );
    Running::start(command("ls --context prod").env("MESHNODE_SOCKET", other.socket(0)))
        .finish()
        .ok()
        .says("web");
    run("context rm prod").ok();
    run("ls --context prod").exits(2);
}

/// `ssh` is the script that stands first on the PATH.
fn use_over_ssh(mesh: &Mesh, ssh: &str, destination: &str) {
    mesh.dir.write("ssh", format!("#!/bin/sh\necho >>calls\n{ssh}"));
    mesh.dir.shell(&format!("chmod +x ssh; ln -s {} meshnode", this_build().display()));
    let run = |arguments: &str| {
        let mut command = mesh.dir.command(arguments);
        command.env("PATH", format!("{}:/usr/bin:/bin", mesh.dir.path("").display()));
        Running::start(
            command
                .env("MESHNODE_HOST", format!("ssh://{destination}{}", mesh.socket(0).display())),
        )
        .finish()
    };
    mesh.compose(json!({"web": mesh.service("v1", "", json!({"scale": 3}))}));
    run("deploy compose.yaml").ok();
    assert_eq!(mesh.dir.read("calls").len(), 1);
    assert_eq!(run("exec web -- head -c 3000000 /dev/zero").ok().stdout.len(), 3_000_000);
    fs::remove_file(mesh.socket(0)).unwrap();
    run("ls").exits(1).says("no meshnode is running");
}

#[test]
fn one_ssh_carries_a_whole_command() {
    use_over_ssh(&Mesh::of(1), r#"[ "$1" = me@far ] && shift && exec sh -c "$*""#, "me@far");
}

#[test]
#[ignore = "needs root and OpenSSH"]
fn openssh_carries_it_too() {
    let (mesh, host) = (Mesh::of(1), own_address());
    let here = mesh.dir.path("").display().to_string();
    mesh.dir.shell(
        "mkdir -p /run/sshd; for key in host user; do ssh-keygen -q -t ed25519 -N '' -f $key; done",
    );
    let settings = format!(
        "ListenAddress {host}:2222\nHostKey {here}host\nAuthorizedKeysFile {here}user.pub\n\
         StrictModes no\nUsePAM yes\nPidFile none\nSetEnv PATH={here}:/usr/bin:/bin\n"
    );
    mesh.dir.write("sshd.conf", settings);
    let _server = Running::start(std::process::Command::new("/usr/sbin/sshd").args([
        "-D",
        "-f",
        &format!("{here}sshd.conf"),
    ]));
    until("it listens", || TcpStream::connect((&*host, 2222)).is_ok());
    let ssh = r#"exec /usr/bin/ssh -F none -i user -o UserKnownHostsFile=known \
        -o StrictHostKeyChecking=accept-new "$@""#;
    use_over_ssh(&mesh, ssh, &format!("root@{host}:2222"));
}
