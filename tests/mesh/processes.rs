//! Process tasks.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn a_task_gets_its_own_environment_and_none_of_the_daemons() {
    let mesh = Mesh::of(1);
    mesh.dir.write("app.env", "FROM_FILE=a b # note\nOVERRIDDEN=file\n");
    let extra =
        json!({"env_file": "app.env", "environment": ["OVERRIDDEN=inline"], "working_dir": "."});
    mesh.deploy("v1", "env > seen", &extra).ok();
    let seen = mesh.dir.read("seen");
    for line in [
        "FROM_FILE=a b",
        "OVERRIDDEN=inline",
        "MESH_SERVICE=web",
        "MESH_SLOT=1",
        "MESH_NODE=n0",
        "MESH_REVISION=1",
    ] {
        assert!(seen.lines().any(|it| it == line), "no {line} in {seen}");
    }
    assert!(
        seen.contains("MESH_TASK=") && !seen.contains("DAEMON_ONLY") && !seen.contains("MESHNODE_"),
        "{seen}"
    );
}

#[test]
fn stopping_leaves_no_descendant_however_it_hides() {
    let mesh = Mesh::of(1);
    let prelude = r#"
        (setsid env -i sh -c 'trap "" TERM; echo $$ > "$0"; exec sleep 3600' "$here/hidden" &)
        await hidden"#;
    let leaky = json!({"test": "setsid sleep 3600 >/dev/null 2>&1 & test -e ready"});
    mesh.deploy("v1", prelude, &json!({"stop_grace_period": "300ms", "healthcheck": leaky})).ok();
    let hidden: i32 = eventually("it has hidden", || mesh.dir.read("hidden").trim().parse().ok());
    assert!(is_alive(hidden));
    mesh.run("rm web").ok();
    let survived = is_alive(hidden);
    if survived {
        signal(hidden, Signal::SIGKILL);
    }
    assert!(!survived && mesh.alive().is_empty());
    until("nothing is left of its probes", || mesh.dir.processes("n0/tasks").is_empty());
}

#[test]
fn the_stop_signal_is_the_one_in_the_file() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "trap 'mark usr1; exit' USR1", &json!({"stop_signal": "SIGUSR1"})).ok();
    mesh.run("rm web").ok();
    assert_eq!((mesh.marks("usr1", "v1").len(), mesh.marks("signalled", "v1").len()), (1, 0));
}

#[test]
fn a_stopped_nodes_tasks_can_be_stopped_in_their_own_way_and_come_back_with_it() {
    let mut mesh = Mesh::of(1);
    let extra = json!({"stop_signal": "SIGUSR1", "deploy": {"replicas": 2}});
    mesh.deploy("v1", "trap 'sleep 0.2; mark usr1; exit' USR1", &extra).ok();
    mesh.run("stop-tasks --data-dir n0").exits(1).says("in use");
    mesh.run("stop-tasks").exits(1).says("no socket");
    mesh.run("stop-tasks --data-dir typo").exits(1).says("--data-dir");
    assert!(mesh.alive().len() == 2 && !mesh.dir.path("typo").exists());
    mesh.stop_daemon(0, Signal::SIGTERM);
    mesh.run("stop-tasks --data-dir n0").ok();
    assert_eq!((mesh.marks("usr1", "v1").len(), mesh.alive().len()), (2, 0));
    until("no keeper is left", || mesh.dir.processes("n0").is_empty());
    mesh.start(0, "");
    mesh.until_versions(&["v1"; 2]);
}

#[test]
fn a_crash_is_restarted_in_place_up_to_its_limit() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "", &json!({"deploy": {"restart_policy": {"max_attempts": 1}}})).ok();
    let id = mesh.json("inspect web.1")["id"].clone();
    signal(mesh.alive()[0].pid, Signal::SIGKILL);
    until("it runs again", || mesh.marks("start", "v1").len() == 2);
    assert_eq!(mesh.json("inspect web.1")["id"], id);
    signal(mesh.alive()[0].pid, Signal::SIGKILL);
    until("it has given up", || mesh.json("inspect web.1")["state"] == "failed");
    assert_eq!(
        (mesh.json("inspect web.1")["exit_status"].as_i64(), mesh.marks("start", "v1").len()),
        (Some(137), 2)
    );
}

#[test]
fn a_killed_keeper_takes_its_task_along_and_the_task_is_restarted() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "", &json!({})).ok();
    let first = mesh.alive()[0].pid;
    let stat = std::fs::read_to_string(format!("/proc/{first}/stat")).unwrap();
    signal(stat.split(' ').nth(3).unwrap().parse().unwrap(), Signal::SIGKILL);
    until("it runs again, once", || matches!(&mesh.alive()[..], [only] if only.pid != first));
}

#[test]
fn logs_are_capped_and_keep_the_newest_lines() {
    let mesh = Mesh::of(1);
    mesh.deploy(
        "v1",
        r#"yes "$(printf %01000d 0)" | head -n 20000; sleep 1; echo last"#,
        &json!({}),
    )
    .ok();
    let logs = eventually("the last line is there", || {
        Some(mesh.run("logs web").ok().stdout).filter(|it| it.contains("| last"))
    });
    assert!(logs.len() < 9 << 20, "{} bytes", logs.len());
}

#[test]
#[ignore = "needs root, to switch users"]
fn a_task_runs_as_its_user_and_cannot_reach_the_socket() {
    let mesh = Mesh::of(1);
    std::fs::set_permissions(
        mesh.dir.path(""),
        std::os::unix::fs::PermissionsExt::from_mode(0o777),
    )
    .unwrap();
    let prelude = r#"id -u > "$here/uid"
        for it in meshnode.sock catalog.redb; do test -r "$here/n0/$it" || mark denied; done"#;
    mesh.deploy("v1", prelude, &json!({"user": "nobody"})).ok();
    assert_eq!((mesh.dir.read("uid").trim(), mesh.marks("denied", "v1").len()), ("65534", 2));
    mesh.deploy("v2", "", &json!({"user": "no-such-user"})).exits(4).says("no user `no-such-user`");
}

#[test]
fn the_stop_signal_leaves_a_process_to_wind_down_its_own_workers() {
    let mesh = Mesh::of(1);
    let prelude = r#"(await go) & worker=$!
        trap 'sleep 0.3; touch "$here/go"; wait $worker; mark "worker-$?"; exit' TERM"#;
    mesh.deploy("v1", prelude, &json!({})).ok();
    mesh.run("rm web").ok();
    assert_eq!(mesh.marks("worker-0", "v1").len(), 1);
}
