//! Faults of the network and the disk, on test hosts.

use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

const OVERLAP_WATCH: &str =
    r#"trap '' TERM; kill -0 "$(cat "$here/holder")" && mark overlap; echo $$ > "$here/holder""#;

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_singleton_never_runs_twice_when_its_host_is_cut_off_deafened_frozen_or_loses_its_daemon() {
    for fault in ["cut", "deaf", "frozen", "killed"] {
        let mut mesh = Mesh::on_hosts(3, "--failure-timeout 2s");
        mesh.deploy("v1", OVERLAP_WATCH, &json!({"x-mesh": {"singleton": true}})).ok();
        let host = number(&mesh.json("inspect web.1")["node"]);
        match fault {
            "cut" => mesh.network().cut(host),
            "deaf" => mesh.network().drop_incoming(host, 100),
            "frozen" => signal(mesh.pid(host), Signal::SIGSTOP),
            _ => mesh.stop_daemon(host, Signal::SIGKILL),
        }
        mesh.via = (host + 1) % 3;
        until("it is replaced", || mesh.alive().iter().any(|it| it.node != format!("n{host}")));
        mesh.network().heal(host);
        if fault == "killed" {
            mesh.start(host, "")
        } else {
            signal(mesh.pid(host), Signal::SIGCONT)
        }
        until("the host is back", || mesh.node(host)["state"] == "alive");
        mesh.run("scale web=1").ok();
        assert_eq!((mesh.marks("overlap", "v1"), mesh.alive().len()), (vec![], 1), "{fault}");
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_leader_that_is_cut_off_confirms_nothing_and_keeps_its_tasks_until_it_is_back() {
    let mut mesh = Mesh::on_hosts(3, "--failure-timeout 3s");
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 3}})).ok();
    let (leader, before) =
        (mesh.nodes().iter().position(|it| it["leader"] == true).unwrap(), mesh.alive());
    mesh.network().cut(leader);
    mesh.via = leader;
    mesh.run("scale web=9").exits(6).says("no quorum");
    mesh.until_versions(&["v1"; 4]);
    assert!(before.iter().all(|it| is_alive(it.pid)));
    mesh.network().heal(leader);
    mesh.until_versions(&["v1"; 3]);
    assert_eq!(mesh.json("inspect web")["replicas"], 3);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn a_global_deploy_that_missed_a_node_claims_no_success_and_catches_up() {
    let mesh = Mesh::on_hosts(3, "");
    let global = json!({"deploy": {"mode": "global"}});
    mesh.deploy("v1", "", &global).ok();
    let host = mesh.nodes().iter().rposition(|it| it["leader"] == false).unwrap();
    mesh.network().cut(host);
    mesh.deploy("v2", "", &global)
        .exits(4)
        .says(&format!("lost before they were updated: n{host}"));
    mesh.network().heal(host);
    mesh.until_versions(&["v2"; 3]);
    assert_eq!(
        mesh.alive().iter().map(|it| &it.node).collect::<std::collections::BTreeSet<_>>().len(),
        3
    );
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn killing_daemons_at_random_moments_of_deploys_loses_nothing_that_was_confirmed() {
    let (mut mesh, mut random) =
        (Mesh::on_hosts(3, "--failure-timeout 30s"), fastrand::Rng::with_seed(1));
    for round in 0..8 {
        let version = format!("v{round}");
        mesh.compose(
            json!({"web": mesh.service(&version, "", json!({"deploy": {"replicas": 6}}))}),
        );
        until("the deploy is confirmed", || {
            mesh.run("deploy compose.yaml --detach").status == Some(0)
        });
        let (moment, victim) = (random.usize(..6), random.usize(..3));
        until("the moment comes", || mesh.marks("start", &version).len() >= moment);
        mesh.stop_daemon(victim, Signal::SIGKILL);
        mesh.start(victim, "");
        mesh.until_versions(&[version.as_str(); 6]);
        assert_eq!(mesh.marks("start", &version).len(), 6, "no task is started twice");
    }
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn after_a_power_cut_hosts_may_boot_in_any_order() {
    let mut mesh = Mesh::on_hosts(3, "--failure-timeout 3s");
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 3}})).ok();
    for [first, second, last] in [[2, 1, 0], [0, 2, 1]] {
        (0..3).for_each(|host| mesh.kill_host(host));
        mesh.start(first, "");
        mesh.via = first;
        mesh.run("ls").ok().says("app/web").says("stale");
        assert!(mesh.alive().is_empty(), "nothing starts from a catalog that may be old");
        mesh.start(second, "");
        mesh.until_versions(&["v1"; 3]);
        mesh.start(last, "");
        until("all are back", || mesh.nodes().iter().all(|it| it["state"] == "alive"));
        mesh.run("rebalance").ok();
        assert_eq!(mesh.versions(), ["v1"; 3]);
    }
}

struct Mounted(std::path::PathBuf);

impl Drop for Mounted {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
    }
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_node_whose_disk_fills_keeps_its_tasks_and_takes_part_again_once_there_is_room() {
    let mut mesh = Mesh::with(2, "--failure-timeout 30s");
    let disk = Mounted(mesh.dir.path("n2"));
    std::fs::create_dir(&disk.0).unwrap();
    assert!(
        Command::new("mount")
            .args(["-t", "tmpfs", "-o", "size=32m", "disk"])
            .arg(&disk.0)
            .status()
            .unwrap()
            .success()
    );
    mesh.grow("--failure-timeout 30s");
    until("it votes", || mesh.node(2)["voter"] == true);
    mesh.deploy(
        "v1",
        "(await full; seq 300000; mark printed) &",
        &json!({"deploy": {"replicas": 3}}),
    )
    .ok();
    let before = mesh.alive();

    assert!(std::fs::write(disk.0.join("ballast"), vec![1; 40 << 20]).is_err());
    mesh.dir.write("full", "");
    until("no task is blocked on its log", || mesh.marks("printed", "v1").len() == 3);
    let mut writes = 0;
    until("its store fails", || {
        writes += 1;
        let labels = json!({"padding": format!("{writes}").repeat(100_000)});
        mesh.compose(json!({
            "idle": mesh.service("v0", "", json!({"deploy": {"replicas": 0, "labels": labels}})),
        }));
        mesh.run("deploy compose.yaml --detach").ok();
        std::fs::read_to_string(mesh.dir.path("n2.log"))
            .unwrap()
            .contains("the catalog has stopped")
    });
    std::fs::remove_file(disk.0.join("ballast")).unwrap();
    mesh.run("scale web=6").ok();
    assert_eq!(mesh.alive()[..3], before);
    assert_eq!(mesh.alive().iter().filter(|it| it.node == "n2").count(), 2);
}

#[test]
#[ignore = "needs root, for network namespaces"]
fn restarts_in_every_order_with_one_node_cut_off_and_one_wiped_delete_nothing() {
    let mut mesh = Mesh::on_hosts(5, "--failure-timeout 10m");
    until("all vote", || mesh.nodes().iter().all(|it| it["voter"] == true));
    let web = mesh.service("v1", "", json!({"depends_on": ["db"], "deploy": {"replicas": 5}}));
    mesh.compose(json!({"db": mesh.service("db", "", json!({})), "web": web}));
    mesh.run("deploy compose.yaml").ok();
    let before = mesh.alive();
    mesh.network().cut(3);
    mesh.stop_daemon(4, Signal::SIGKILL);
    std::fs::remove_dir_all(mesh.dir.path("n4")).unwrap();
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        (0..4).for_each(|host| mesh.stop_daemon(host, Signal::SIGKILL));
        order.into_iter().chain([3]).for_each(|host| mesh.start(host, ""));
        until("a write is confirmed", || {
            mesh.run("deploy compose.yaml --detach").status == Some(0)
        });
        assert_eq!(mesh.alive(), before);
    }
    assert_eq!(mesh.list("ls").len(), 2);
}

#[test]
#[ignore = "needs root, for a PID namespace"]
fn a_process_that_has_come_by_a_tasks_pid_is_neither_adopted_nor_signalled() {
    let dir = Scratch::new();
    dir.write(
        "compose.yaml",
        "services: {web: {runtime: process, command: \
        sh -c 'echo $$$$ $$PPID > $DIR/pids; exec sleep 3600', deploy: {update_config: \
        {monitor: 0s}}}}",
    );
    let script = r#"
        export MESHNODE_DATA_DIR=$DIR/n0 MESHNODE_LISTEN=127.0.0.1:0 MESHNODE_NAME=n0
        run() { "$0" start & daemon=$!
            until "$0" deploy compose.yaml && [ -s pids ]; do sleep 0.1; done; }
        run; read -r task keeper < pids; rm pids
        kill -9 "$daemon" "$keeper"; wait "$daemon" || true
        while [ -e "/proc/$task" ]; do sleep 0.05; done
        echo $((task - 1)) > /proc/sys/kernel/ns_last_pid; sleep 3600 & bystander=$!
        [ "$bystander" = "$task" ]
        run; "$0" rm web
        grep -q '^State:.S' "/proc/$bystander/status""#;
    run_as_init(&dir, script);
}

#[test]
#[ignore = "needs root, for a PID namespace"]
fn a_keeper_stops_its_task_and_exits_when_init_asks_and_for_nobody_else() {
    let dir = Scratch::new();
    dir.write(
        "web.sh",
        "trap 'touch $DIR/stopped; exit' USR1; echo $$ $PPID >$DIR/pids; sleep 3600 & wait",
    );
    dir.write(
        "compose.yaml",
        "services: {web: {runtime: process, command: sh $DIR/web.sh, \
        environment: [DIR], stop_signal: SIGUSR1, deploy: {update_config: {monitor: 0s}}}}",
    );
    let script = r#"
        export MESHNODE_DATA_DIR=$DIR/n0 MESHNODE_LISTEN=127.0.0.1:0 MESHNODE_NAME=n0
        run() { "$0" start & daemon=$!
            until "$0" deploy compose.yaml && [ -s pids ]; do sleep 0.1; done; }
        run; read -r task keeper < pids
        sh -c "kill $daemon $keeper"; wait "$daemon"
        run; kill "$daemon"; wait "$daemon"
        [ "$(cat pids)" = "$task $keeper" ]; [ ! -e stopped ]
        kill "$keeper"
        while [ -e "/proc/$keeper" ]; do sleep 0.05; done
        [ -e stopped ]"#;
    run_as_init(&dir, script);
}

#[test]
#[ignore = "needs root and Docker"]
fn a_keeper_does_not_hold_up_a_shutdown_for_an_engine_that_is_gone() {
    let mesh = Mesh::engines_alone(1);
    let engine = mesh.engine_socket(0);
    std::os::unix::fs::symlink(engine.trim_start_matches("unix://"), mesh.dir.path("engine"))
        .unwrap();
    mesh.compose(json!({"web": {
        "image": BUSYBOX, "pull_policy": "never", "command": "sleep 3600", "network_mode": "host",
        "stop_grace_period": "100ms", "deploy": {"update_config": {"monitor": "0s"}},
    }}));
    let script = r#"
        export MESHNODE_DATA_DIR=$DIR/n0 MESHNODE_LISTEN=127.0.0.1:0 DOCKER_HOST=unix://$DIR/engine
        "$0" start & daemon=$!
            until "$0" deploy compose.yaml; do sleep 0.1; done
        children() { for pid; do cat /proc/$pid/task/*/children || true; done; }
        set -- $(children $(children "$daemon")); keeper=$1
        kill "$daemon"; wait "$daemon"; rm engine
        kill "$keeper"
        while [ -e "/proc/$keeper" ]; do sleep 0.05; done"#;
    run_as_init(&mesh.dir, script);
}

/// Runs `script` as the first process of a PID namespace, with the binary as `$0`.
fn run_as_init(dir: &Scratch, script: &str) {
    let mut command = Command::new("unshare");
    command.args(["--pid", "--kill-child", "--mount-proc", "sh", "-exc", script]);
    command.arg(env!("CARGO_BIN_EXE_meshnode")).current_dir(dir.path("")).env("DIR", dir.path(""));
    Running::start(&mut command).finish().ok();
}
