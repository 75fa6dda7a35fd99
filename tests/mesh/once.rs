//! A node runs a task once. No answer, and no file, is not taken for no task.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn until_running(mesh: &Mesh, count: usize) {
    until("they are reported", || {
        mesh.list("ps").iter().filter(|it| it["state"] == "running").count() == count
    });
}

fn unknown_tasks(mesh: &Mesh) -> usize {
    mesh.nodes().iter().map(|it| it["unknown_tasks"].as_object().unwrap().len()).sum()
}

/// Marks `overlap` if the task before it still lives.
const EXCLUSIVE: &str =
    r#"trap '' TERM; kill -0 "$(cat "$here/holder")" && mark overlap; echo $$ > "$here/holder""#;

fn singleton() -> Value {
    json!({"stop_grace_period": "1s", "x-mesh": {"singleton": true}})
}

#[test]
fn a_task_whose_keeper_is_frozen_over_a_restart_is_not_started_again() {
    for is_removed_meanwhile in [false, true] {
        let mut mesh = Mesh::of(1);
        mesh.deploy("v1", "", &json!({})).ok();
        let (before, keeper) = (mesh.journal(), parent(mesh.alive()[0].pid));
        signal(keeper, Signal::SIGSTOP);
        mesh.restart_as(0, &this_build());
        until("it says so", || {
            mesh.run("why web").stdout.contains(&format!("its keeper (process {keeper})"))
        });
        assert_eq!(mesh.list("ps")[0]["state"], "unknown");
        if is_removed_meanwhile {
            mesh.run("rm --force web").ok();
        }
        signal(keeper, Signal::SIGCONT);
        if !is_removed_meanwhile {
            until_running(&mesh, 1);
            assert_eq!(mesh.journal(), before);
            mesh.run("rm web").ok();
        }
        mesh.until_versions(&[]);
        assert_eq!(mesh.marks("start", "v1").len(), 1);
    }
}

#[test]
fn tasks_are_found_again_after_their_data_directory_is_put_back_to_an_older_copy() {
    let mut mesh = Mesh::of(3);
    let on_n2 = json!({"deploy": {"placement": {"constraints": ["node.hostname == n2"]}}});
    let mut services = json!({"old": mesh.service("v1", "", on_n2.clone())});
    mesh.compose(services.clone());
    mesh.run("deploy compose.yaml").ok();
    mesh.stop_daemon(2, Signal::SIGTERM);
    mesh.dir.shell("cp -a n2 saved");
    mesh.start(2, "");
    mesh.restart_as(2, &this_build());
    services["new"] = mesh.service("v1", "", on_n2.clone());
    services["only"] = mesh.service("v1", "", on_n2);
    services["only"]["x-mesh"] = json!({"singleton": true});
    mesh.compose(services);
    mesh.run("deploy compose.yaml").ok();
    let before = mesh.journal();

    mesh.stop_daemon(2, Signal::SIGTERM);
    mesh.dir.shell("rm -r n2; mv saved n2");
    mesh.start(2, "");
    until("it has registered", || mesh.node(2)["availability"] == "active");
    until_running(&mesh, 3);
    assert_eq!(mesh.journal(), before);
    mesh.run("rm -p app").ok();
    assert_eq!(mesh.alive(), []);
}

#[test]
fn a_catalog_that_is_put_back_replaces_a_slots_later_task_without_overlap_and_lists_the_rest() {
    let mut mesh = Mesh::of(1);
    mesh.deploy("v1", EXCLUSIVE, &singleton()).ok();
    mesh.stop_daemon(0, Signal::SIGTERM);
    mesh.dir.shell("cp -a n0 saved");
    mesh.start(0, "");
    mesh.compose(json!({
        "web": mesh.service("v2", EXCLUSIVE, singleton()),
        "later": mesh.service("v2", "", json!({})),
    }));
    mesh.run("deploy compose.yaml").ok();

    mesh.stop_daemon(0, Signal::SIGTERM);
    mesh.dir.shell("rm -r n0; mv saved n0");
    mesh.start(0, "");
    mesh.until_versions(&["v2", "v1"]);
    until_running(&mesh, 1);
    until("the other is listed", || unknown_tasks(&mesh) == 1);
    assert_eq!(mesh.marks("overlap", "v1"), []);
}

#[test]
fn the_tasks_of_a_wiped_directory_are_listed_and_can_be_stopped() {
    let mut mesh = Mesh::of(1);
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 2}})).ok();
    mesh.stop_daemon(0, Signal::SIGTERM);
    mesh.dir.shell("rm -r n0");
    mesh.start(0, &format!("--listen {}:0", own_address()));
    until("they are listed", || unknown_tasks(&mesh) == 2);
    mesh.stop_daemon(0, Signal::SIGTERM);
    mesh.dir.shell("rm -r n0/tasks/*");
    Running::start(&mut mesh.dir.command("stop-tasks --data-dir n0")).finish().ok();
    assert_eq!(mesh.alive(), []);
}

#[test]
fn a_copy_that_starts_first_waits_out_the_singletons_lease_and_the_original_is_refused() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    let mut extra = singleton();
    extra["deploy"] = json!({"placement": {"constraints": ["node.hostname == n2"]}});
    mesh.deploy("v1", EXCLUSIVE, &extra).ok();
    mesh.stop_daemon(2, Signal::SIGTERM);
    // Without the tasks' directories, by which this one machine would give the original's keeper
    // away.
    mesh.dir.shell("mkdir n3; cp n2/catalog.redb n3");
    let (copy, address) = (mesh.add_host(), own_address());
    mesh.start(copy, &format!("--listen {address}:0"));
    until("it has registered", || mesh.address(2).starts_with(&format!("{address}:")));
    assert!(mesh.log(copy).contains("If this is a copy"));
    Running::start(&mut mesh.dir.command("start --data-dir n2"))
        .finish()
        .exits(1)
        .says("already running");
    until("it runs there", || mesh.marks("start", "v1").len() == 2);
    until_running(&mesh, 1);
    assert_eq!(mesh.marks("overlap", "v1"), []);
}

#[test]
fn an_original_that_could_not_answer_its_copy_stops_once_it_hears_of_it() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    mesh.stop_daemon(2, Signal::SIGTERM);
    mesh.dir.shell("mkdir n3; cp n2/catalog.redb n3");
    mesh.start(2, "");
    until("it is current", || mesh.http(2, "GET", "/v1/health").0 == 200);
    signal(mesh.pid(2), Signal::SIGSTOP);
    let (copy, address) = (mesh.add_host(), own_address());
    mesh.start(copy, &format!("--listen {address}:0"));
    until("it has registered", || mesh.address(2).starts_with(&format!("{address}:")));
    signal(mesh.pid(2), Signal::SIGCONT);
    until("the original has ended", || !is_alive(mesh.pid(2)));
    assert!(mesh.log(2).contains("a node with this key has started at"));
}

#[test]
fn a_killed_keepers_descendants_end_however_they_hide() {
    for is_daemon_up in [true, false] {
        let mut mesh = Mesh::of(1);
        let hide = r#"[ -e "$here/hidden" ] ||
            (setsid env -i sh -c 'echo $$ > "$0"; exec sleep 100' "$here/hidden" &)"#;
        mesh.deploy("v1", hide, &json!({})).ok();
        let hidden: i32 =
            eventually("it has hidden", || mesh.dir.read("hidden").trim().parse().ok());
        if !is_daemon_up {
            mesh.stop_daemon(0, Signal::SIGTERM);
        }
        signal(parent(mesh.alive()[0].pid), Signal::SIGKILL);
        if !is_daemon_up {
            mesh.start(0, "");
        }
        until("it runs again", || mesh.marks("start", "v1").len() == 2);
        let survived = is_alive(hidden);
        if survived {
            signal(hidden, Signal::SIGKILL);
        }
        assert!(!survived);
    }
}

#[test]
#[ignore = "needs root and Docker"]
fn a_container_whose_keeper_was_killed_is_unknown_for_as_long_as_its_engine_hangs() {
    let mut mesh = Mesh::with_engines(1, "--failure-timeout 1h");
    mesh.deploy_container("v1", "", &json!({})).ok();
    mesh.stop_daemon(0, Signal::SIGTERM);
    let is_keeper = |pid: &i32| {
        std::fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|it| it.contains("keeper"))
    };
    mesh.dir
        .processes("n0")
        .into_iter()
        .filter(is_keeper)
        .for_each(|pid| signal(pid, Signal::SIGKILL));
    signal(mesh.engine_pid(0), Signal::SIGSTOP);
    mesh.start(0, "");
    mesh.run("scale web=0 --detach").ok();
    until("it says so", || mesh.run("why web").stdout.contains("possibly still running"));
    signal(mesh.engine_pid(0), Signal::SIGCONT);
    mesh.run("scale web=0").ok();
    assert_eq!(mesh.containers(0), [""; 0]);
}

#[test]
fn dev_leaves_nothing_behind_even_if_it_is_killed_or_a_keeper_is_frozen() {
    let mesh = Mesh::empty(None);
    mesh.compose(json!({"web": mesh.service("v1", "", json!({"deploy": {"replicas": 2}}))}));
    let dev = Running::start(&mut mesh.dir.command("dev --nodes 1 compose.yaml"));
    mesh.until_versions(&["v1"; 2]);
    signal(parent(mesh.alive()[0].pid), Signal::SIGSTOP);
    signal(dev.pid(), Signal::SIGKILL);
    until("no process is left", || mesh.dir.processes("").is_empty());
    let mut entries = std::fs::read_dir(mesh.dir.path("")).unwrap().flatten();
    assert!(!entries.any(|it| it.file_name().to_string_lossy().starts_with("meshnode-dev")));
}
