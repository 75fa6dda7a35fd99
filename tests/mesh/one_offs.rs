//! `run`.

use std::{fs::File, process::Command};

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

fn run(mesh: &Mesh, service: &str, script: &str) -> Command {
    let mut command = mesh.dir.command(&format!("run {service} -- sh -c"));
    command.arg(script).env("MESHNODE_SOCKET", mesh.socket(mesh.via));
    command
}

fn has_ended(mesh: &Mesh, count: usize) -> bool {
    let events = mesh.run("events").ok().stdout;
    events.lines().filter(|it| it.contains("one-off task") && !it.contains("was started")).count()
        == count
}

#[test]
fn a_run_has_the_services_environment_secrets_and_volumes_though_no_task_is_healthy() {
    let mut mesh = Mesh::of(2);
    let extra = json!({
        "environment": {"WHO": "me"},
        "secrets": ["key"],
        "volumes": ["data:data"],
        "restart": "no",
    });
    let web = mesh.service("v1", "echo stored >data/file; crash", extra);
    let file = json!({
        "services": {"web": web},
        "secrets": {"key": {"content": "hush"}},
        "volumes": {"data": {}},
    });
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml").exits(4);
    let node = number(&mesh.list("ps -a")[0]["node"]);
    mesh.via = 1 - node;

    mesh.dir.write("input", "piped\n");
    let mut command = run(
        &mesh,
        "-e MORE=too web",
        "echo $WHO $MORE $(cat key data/file -); echo aside >&2; exit 42",
    );
    let done = Running::start(command.stdin(File::open(mesh.dir.path("input")).unwrap()))
        .finish()
        .exits(42)
        .says("aside");
    assert_eq!(done.stdout, "me too hushstored piped\n");
    mesh.run("run web -- nope").exits(125).says("`nope` was not found");
    mesh.run("run web.7 -- true").exits(1).says("no slot 7");
    assert!(has_ended(&mesh, 2) && mesh.list("ps -a").len() == 1);
    assert_eq!(std::fs::read_dir(mesh.dir.path(&format!("n{node}/tasks"))).unwrap().count(), 1);

    let size = nix::pty::Winsize { ws_row: 31, ws_col: 97, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = nix::pty::openpty(&size, None).unwrap();
    let mut command = run(&mesh, "web", "stty size </dev/tty >$0");
    command
        .arg(mesh.dir.path("size"))
        .stdin(terminal.slave.try_clone().unwrap())
        .stdout(terminal.slave);
    assert!(command.status().unwrap().success());
    assert_eq!(mesh.dir.read("size"), "31 97\n");
}

#[test]
fn a_run_goes_to_the_data_of_a_service_that_may_leave_it() {
    let mesh = Mesh::of(3);
    let web = mesh.service(
        "v1",
        "echo stored >data/file",
        json!({"volumes": ["data:data"], "x-mesh": {"reschedule": "always"}}),
    );
    let file = json!({
        "services": {
            "web": web,
            "busy": mesh.service("v1", "", json!({"x-mesh": {"placement": {"with": ["web"]}}})),
        },
        "volumes": {"data": {}},
    });
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml").ok();
    mesh.run("suspend web").ok();
    assert_eq!(mesh.run("run web -- cat data/file").ok().stdout, "stored\n");
}

#[test]
fn nothing_is_left_of_a_run_whose_caller_or_daemon_is_killed() {
    let mut mesh = Mesh::of(1);
    mesh.deploy("v1", "", &json!({})).ok();
    for (count, kills_daemon) in [(1, false), (2, true)] {
        let waiting = Running::start(&mut run(&mesh, "web", "setsid sleep 600 & echo $!; wait"));
        let pid = eventually("it runs", || waiting.printed()[0].trim().parse().ok());
        assert_eq!((mesh.list("ps").len(), &mesh.list("ls")[0]["healthy"]), (1, &json!(1)));
        if kills_daemon {
            mesh.stop_daemon(0, Signal::SIGKILL);
            mesh.start(0, "");
        }
        drop(waiting);
        until("it has ended", || !is_alive(pid) && has_ended(&mesh, count));
    }
    assert_eq!(mesh.journal().len(), 1);
}

#[test]
#[ignore = "needs root and a container engine"]
fn a_containers_run_is_on_its_networks_gets_no_traffic_and_is_removed() {
    let mut mesh = Mesh::with_engines(2, "");
    let on =
        |node: &str| json!({"placement": {"constraints": [format!("node.hostname == {node}")]}});
    let serving = "echo $MESH_SERVICE >/tmp/index.html; httpd -h /tmp";
    mesh.compose(json!({
        "db": mesh.container("v1", serving, json!({"deploy": on("n0")})),
        "web": mesh.container("v1", serving, json!({
            "deploy": on("n1"),
            "scale": 0,
            "ports": ["8080:80"],
        })),
    }));
    mesh.run("deploy compose.yaml").ok();
    mesh.dir.write("input", "piped\n");
    let mut command = run(&mesh, "web", "wget -qO- http://db/; cat; echo aside >&2; exit 42");
    let done = Running::start(command.stdin(File::open(mesh.dir.path("input")).unwrap()))
        .finish()
        .exits(42)
        .says("aside");
    assert_eq!(done.stdout, "db\npiped\n");
    let left = |mesh: &Mesh| mesh.docker(1, "ps -aq").ok().stdout.lines().count();
    assert_eq!(left(&mesh), 0);

    let terminal = nix::pty::openpty(None, None).unwrap();
    let mut command = run(&mesh, "web", "test -t 0 -a -t 1");
    assert!(
        command
            .stdin(terminal.slave.try_clone().unwrap())
            .stdout(terminal.slave)
            .status()
            .unwrap()
            .success()
    );

    for kills_daemon in [false, true] {
        let waiting = Running::start(&mut run(&mesh, "web", "echo up; sleep 600"));
        until("it runs", || waiting.printed()[0] == "up\n");
        assert!(!mesh.exec("db", "nslookup tasks.web || true").ok().stdout.contains("Name:"));
        if kills_daemon {
            mesh.stop_daemon(1, Signal::SIGKILL);
            mesh.start(1, "");
        }
        drop(waiting);
        until("its container is gone", || left(&mesh) == 0);
    }
}

/// Interrupts a run of `web`, whose stop signal is SIGUSR1, in each way that there is.
fn check_interruptions(mesh: &mut Mesh) {
    // Under `nohup` a command would inherit that SIGHUP is ignored. A handler is not inherited.
    block_on(async {
        drop(tokio::signal::unix::signal(tokio::signal::unix::SignalKind::hangup()).unwrap())
    });
    let trapped = mesh.dir.path("trapped");
    // It prints more than any pipe holds, which must not block it when nobody reads.
    let script = format!(
        "trap 'sleep 0.3; seq 99999; echo bye; touch {0}; exit 3' USR1; touch {0}.ready; \
         sleep 600 & wait",
        trapped.display()
    );
    let is_there = |mesh: &Mesh, name| std::fs::remove_file(mesh.dir.path(name)).is_ok();
    let mut ended = 0;
    for how in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGKILL] {
        let caller = Running::start(&mut run(mesh, "web", &script));
        until("it runs", || is_there(mesh, "trapped.ready"));
        signal(caller.pid(), how);
        let done = caller.finish();
        if matches!(how, Signal::SIGINT | Signal::SIGTERM) {
            assert!(
                done.status == Some(130)
                    && done.stdout.ends_with("99999\nbye\n")
                    && trapped.exists(),
                "{how}"
            );
        }
        until("its trap has run", || is_there(mesh, "trapped"));

        let terminal = nix::pty::openpty(None, None).unwrap();
        let mut command = run(mesh, "web", &script);
        command.stdin(terminal.slave.try_clone().unwrap()).stdout(terminal.slave);
        let (mut caller, mut screen) = (command.spawn().unwrap(), File::from(terminal.master));
        drop(command);
        std::thread::spawn(move || std::io::copy(&mut screen, &mut std::io::sink()));
        until("it runs on a terminal", || is_there(mesh, "trapped.ready"));
        signal(caller.id() as i32, how);
        until("its trap has run on a terminal", || is_there(mesh, "trapped"));
        caller.wait().unwrap();
        ended += 2;
    }

    let deaf = Running::start(&mut run(mesh, "brief", "trap '' TERM; echo up; sleep 600"));
    until("it runs", || deaf.printed()[0] == "up\n");
    signal(deaf.pid(), Signal::SIGTERM);
    deaf.finish().exits(130);
    until("all have ended", || has_ended(mesh, ended + 1));

    let caller = Running::start(&mut run(mesh, "web", &script));
    until("it runs", || is_there(mesh, "trapped.ready"));
    mesh.restart_as(0, &this_build());
    assert!(is_there(mesh, "trapped"), "its daemon was stopped");
    drop(caller);
}

#[test]
fn an_interrupted_run_gets_its_stop_signal_and_its_grace_period() {
    let mut mesh = Mesh::of(1);
    mesh.compose(json!({
        "web": mesh.service("v1", "", json!({
            "scale": 0,
            "stop_signal": "SIGUSR1",
            "stop_grace_period": "1m",
        })),
        "brief": mesh.service("v1", "", json!({"scale": 0, "stop_grace_period": "300ms"})),
    }));
    mesh.run("deploy compose.yaml").ok();
    check_interruptions(&mut mesh);
}

#[test]
#[ignore = "needs root and a container engine"]
fn an_interrupted_run_of_a_container_gets_its_stop_signal_and_its_grace_period() {
    let mut mesh = Mesh::with_engines(1, "");
    mesh.compose(json!({
        "web": mesh.container("v1", "", json!({
            "scale": 0,
            "stop_signal": "SIGUSR1",
            "stop_grace_period": "1m",
        })),
        "brief": mesh.container("v1", "", json!({"scale": 0, "stop_grace_period": "300ms"})),
    }));
    mesh.run("deploy compose.yaml").ok();
    check_interruptions(&mut mesh);
}
