//! Snapshots, as `volume export` takes them: each is of one instant, and leaves nothing frozen.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// `zNAME` never has more lines than `aNAME`, and never two fewer. A large file is read in between.
fn counter(name: &str) -> String {
    format!("while :; do echo >>data/a{name}; echo >>data/z{name}; done")
}

fn task() -> String {
    format!("head -c 24000000 /dev/urandom >data/m; touch ready; {}", counter("task"))
}

fn deploy(mesh: &Mesh, service: Value, extension: Value) {
    let file = json!({"services": {"db": service}, "volumes": {"data": {"x-mesh": extension}}});
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml").ok();
}

fn deploy_counter(mesh: &Mesh, extension: Value) -> i32 {
    deploy(mesh, mesh.service("v1", &task(), json!({"volumes": ["data:data"]})), extension);
    mesh.alive()[0].pid
}

/// Starts a counter with `meshnode exec` or `meshnode run`.
fn beside(mesh: &Mesh, command: &str) -> Running {
    let mut line = mesh.dir.command(&format!("{command} db -- sh -c"));
    let running = Running::start(line.arg(counter(command)).env("MESHNODE_SOCKET", mesh.socket(0)));
    until("it writes", || mesh.exec("db", &format!("test -s data/z{command}")).status == Some(0));
    running
}

fn assert_each_export_is_of_one_instant(mesh: &Mesh) {
    let _others = ["exec", "run"].map(|it| beside(mesh, it));
    for _ in 0..3 {
        mesh.run("volume export app_data out.tar").ok();
        mesh.dir.shell("rm -rf out; mkdir out; tar -C out -xf out.tar");
        for name in ["task", "exec", "run"] {
            let [first, last] =
                ["a", "z"].map(|it| mesh.dir.read(&format!("out/{it}{name}")).len());
            assert!(last > 0 && (last..=last + 1).contains(&first), "{name}: {first} and {last}");
        }
    }
    assert_eq!(mesh.list("ps")[0]["restarts"], 0);
    assert_eq!(mesh.marks("start", "v1").len(), 1);
}

fn is_frozen(pid: i32) -> bool {
    let process = procfs::process::Process::new(pid).unwrap();
    let cgroups = process.cgroups().unwrap().into_iter().filter(|it| it.controllers.is_empty());
    let mut events = cgroups.flat_map(|it| {
        ["", "/unified"].map(|root| {
            fs::read_to_string(format!("/sys/fs/cgroup{root}{}/cgroup.events", it.pathname))
        })
    });
    process.stat().unwrap().state == 'T'
        || events.any(|it| it.is_ok_and(|it| it.contains("frozen 1")))
}

/// Stops the daemon at a moment when it has `task` frozen. Returns the export and the freezer.
fn stop_daemon_during_a_freeze(mesh: &Mesh, task: i32) -> (Running, i32) {
    let is_freezer = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it.contains("freeze"))
    };
    eventually("the daemon is caught in a freeze", || {
        let export = mesh.spawn("volume export app_data out.tar");
        while !mesh.dir.path("n0/frozen-tasks").exists() && is_alive(export.pid()) {
            std::thread::yield_now();
        }
        let freezer = std::iter::repeat_with(|| children(mesh.pid(0)).into_iter().find(is_freezer))
            .take_while(|_| mesh.dir.path("n0/frozen-tasks").exists())
            .flatten()
            .next();
        signal(mesh.pid(0), Signal::SIGSTOP);
        until("the daemon has stopped", || is_frozen(mesh.pid(0)));
        if let Some(freezer) = freezer {
            let waits_in =
                || fs::read_to_string(format!("/proc/{freezer}/wchan")).unwrap_or_default();
            until("the freezer waits for the daemon", || {
                is_frozen(task) && waits_in().contains("poll") || !is_alive(freezer)
            });
            if is_frozen(task) {
                return Some((export, freezer));
            }
        }
        signal(mesh.pid(0), Signal::SIGCONT);
        export.finish();
        None
    })
}

fn assert_no_fault_leaves_it_frozen(mut mesh: Mesh) {
    let task = deploy_counter(&mesh, json!({"freeze_timeout": "2s"}));
    let (export, _) = stop_daemon_during_a_freeze(&mesh, task);
    until("the deadline thaws it", || !is_frozen(task));
    signal(mesh.pid(0), Signal::SIGCONT);
    export.finish().exits(1).says("within the 2s").says("Raise `x-mesh.freeze_timeout`");

    deploy_counter(&mesh, json!({"freeze_timeout": "10m"}));
    let (export, freezer) = stop_daemon_during_a_freeze(&mesh, task);
    signal(freezer, Signal::SIGKILL);
    signal(mesh.pid(0), Signal::SIGCONT);
    export.finish().exits(1).says("freezer process was killed");
    assert!(!is_frozen(task));

    for kills_both in [false, true] {
        let (_export, freezer) = stop_daemon_during_a_freeze(&mesh, task);
        kills_both.then(|| signal(freezer, Signal::SIGKILL));
        mesh.stop_daemon(0, Signal::SIGKILL);
        until("only the freezer thaws it so far", || is_frozen(task) == kills_both);
        mesh.start(0, "");
        until("it is thawed, and the mirror is gone", || {
            !is_frozen(task) && fs::read_dir(mesh.dir.path("n0/volumes")).unwrap().count() == 1
        });
    }
    assert_eq!(mesh.marks("start", "v1").len(), 1);
    until("it is back in its own cgroup", || {
        !fs::read_to_string(format!("/proc/{task}/cgroup")).unwrap().contains("freezer-")
    });
}

#[test]
fn an_export_shows_one_instant_of_a_task_its_exec_and_a_one_off() {
    let mesh = Mesh::of(1);
    deploy_counter(&mesh, json!({}));
    assert_each_export_is_of_one_instant(&mesh);
}

#[test]
fn no_death_of_the_daemon_or_the_freezer_leaves_a_task_frozen() {
    assert_no_fault_leaves_it_frozen(Mesh::of(1));
}

fn without_cgroups() -> Mesh {
    let mut mesh = Mesh::empty(None);
    let hide = r#"unshare --mount sh -c 'mount -t tmpfs none /sys/fs/cgroup; exec "$0" "$@"'"#;
    mesh.dir.program = mesh.dir.wrapped(hide);
    mesh.populate(1, "");
    mesh
}

#[test]
#[ignore = "needs root, to hide the cgroups"]
fn signals_do_the_same_where_there_is_no_cgroup() {
    let mesh = without_cgroups();
    deploy_counter(&mesh, json!({}));
    assert_each_export_is_of_one_instant(&mesh);
    drop(mesh);
    assert_no_fault_leaves_it_frozen(without_cgroups());
}

#[test]
#[ignore = "needs root and a container engine"]
fn a_containers_export_shows_one_instant_too() {
    let mesh = Mesh::with_engines(1, "");
    let check = json!({
        "interval": "50ms", "timeout": "20s", "retries": 1,
        "start_period": "5m", "start_interval": "50ms",
    });
    let keys = json!({"volumes": ["data:/data"], "healthcheck": check});
    deploy(&mesh, mesh.container("v1", &task(), keys), json!({}));
    assert_each_export_is_of_one_instant(&mesh);
    until("the mirror is gone", || mesh.docker(0, "volume ls -q").ok().stdout == "app_data\n");
}

#[test]
fn a_frozen_task_fails_no_health_check() {
    let mesh = Mesh::of(1);
    // Once told to, a probe waits until the snapshot has been and gone, and fails if it saw one.
    let probe = "test -e ready || exit 1; mv $$0/arm $$0/armed 2>/dev/null || exit 0; \
                 until [ -e $$0/done ]; do sleep 0.05; done; touch $$0/failed; exit 1";
    let check = json!({
        "test": ["CMD", "sh", "-c", probe, mesh.dir.path("")],
        "interval": "50ms", "timeout": "1m", "retries": 1,
        "start_period": "5m", "start_interval": "50ms",
    });
    deploy(
        &mesh,
        mesh.service("v1", &task(), json!({"volumes": ["data:data"], "healthcheck": check})),
        json!({}),
    );
    mesh.dir.write("arm", "");
    until("a probe is under way", || mesh.dir.path("armed").exists());
    mesh.run("volume export app_data out.tar").ok();
    mesh.dir.write("done", "");
    until("that probe has failed", || mesh.dir.path("failed").exists());
    mesh.dir.shell("rm armed done; touch arm");
    until("the next probe runs", || mesh.dir.path("armed").exists());
    assert_eq!((mesh.list("ps")[0]["restarts"].clone(), mesh.journal().len()), (json!(0), 1));
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn without_room_for_a_mirror_nothing_is_frozen_and_a_suspended_volume_is_exported_in_place() {
    let mut mesh = Mesh::empty(None);
    let small = r#"unshare --mount sh -c 'case $1 in start) mkdir -p n0/volumes
        mount -t tmpfs -o size=44m none n0/volumes; esac; exec "$0" "$@"'"#;
    mesh.dir.program = mesh.dir.wrapped(small);
    mesh.populate(1, "");
    let prelude = "[ -e data/m ] || head -c 24000000 /dev/urandom >data/m";
    deploy(&mesh, mesh.service("v1", prelude, json!({"volumes": ["data:data"]})), json!({}));
    mesh.run("volume export app_data out.tar").exits(1).says("no room").says("No task was frozen");
    mesh.run("volume export app_data out.tar --no-snapshot").ok();
    mesh.run("suspend db").ok();
    mesh.run("volume export app_data out.tar").ok();
}
