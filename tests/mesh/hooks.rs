//! `post_start` and `pre_stop`.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

type Deploy = fn(&Mesh, &str, &str, &Value) -> Finished;

/// It finds the test's directory in `$HERE`, and has a line in the journal if it gets to its end.
fn hook(mesh: &Mesh, name: &str, script: &str) -> Value {
    let mark = format!("echo {name} $MESH_SERVICE $MESH_SLOT hook $MESH_NODE 0 >> $HERE/journal");
    json!({
        "command": ["sh", "-ec", format!("{script}\n{mark}").replace('$', "$$")],
        "environment": [format!("HERE={}", mesh.dir.path("").display())],
    })
}

fn events(mesh: &Mesh) -> Vec<String> {
    mesh.journal().into_iter().map(|mark| mark.event).collect()
}

fn hooks_run_in_order_and_outlive_the_daemon(mut mesh: Mesh, deploy: Deploy) {
    let waits = "echo waiting; until [ -e $HERE/go ]; do sleep 0.05; done";
    let mut second = hook(&mesh, "second", r#"test "$(pwd)" = /tmp"#);
    second["working_dir"] = "/tmp".into();
    let extra = json!({
        "post_start": [hook(&mesh, "first", waits), second],
        "pre_stop": [hook(&mesh, "failed", "exit 3"), hook(&mesh, "last", "")],
    });
    std::thread::scope(|scope| {
        let deploying = scope.spawn(|| deploy(&mesh, "v1", "", &extra));
        until("the hook runs", || mesh.run("logs web").stdout.contains("waiting"));
        until("the task runs", || events(&mesh) == ["start"]);
        assert_eq!(mesh.list("ps")[0]["state"], "starting");
        mesh.run("rollout cancel web").ok();
        deploying.join().unwrap().exits(4);
    });
    mesh.stop_daemon(0, Signal::SIGKILL);
    mesh.dir.write("go", "");
    until("both have run", || events(&mesh) == ["start", "first", "second"]);
    mesh.start(0, "");
    until("it is healthy", || mesh.list("ps")[0]["state"] == "running");

    mesh.run("scale web=0").ok();
    assert_eq!(events(&mesh), ["start", "first", "second", "last", "signalled", "exit"]);
    mesh.run("logs web --revision 1").says("pre_stop hook 1 exited with status 3");
}

fn a_failed_post_start_fails_the_update_and_a_stuck_pre_stop_is_cut_short(
    mesh: Mesh,
    deploy: Deploy,
) {
    let mut extra = json!({
        "stop_grace_period": "3s",
        "deploy": {"update_config": {"failure_action": "rollback", "order": "start-first"}},
    });
    deploy(&mesh, "v1", "", &extra).ok();
    extra["post_start"] = json!([hook(&mesh, "never", "echo no licence; exit 5")]);
    deploy(&mesh, "v2", "", &extra)
        .exits(3)
        .says("post_start hook 1 exited with status 5")
        .says("no licence");
    extra["post_start"] = json!([{"command": "nope"}]);
    deploy(&mesh, "v2", "", &extra).exits(3).says("post_start hook 1");
    assert!(mesh.marks("signalled", "v1").is_empty());

    extra["post_start"] = json!([]);
    extra["pre_stop"] = json!([hook(&mesh, "never", "exec sleep 3600")]);
    deploy(&mesh, "v3", "", &extra).ok();
    mesh.run("scale web=0").ok();
    mesh.run("logs web --revision 4").says("pre_stop hook 1 timed out");
    assert_eq!(mesh.marks("exit", "v3").len(), 1, "it still had its signal and its grace period");
}

#[test]
fn a_processs_hooks_run_in_order_and_outlive_the_daemon() {
    hooks_run_in_order_and_outlive_the_daemon(Mesh::of(1), Mesh::deploy);
}

#[test]
#[ignore = "needs root and Docker"]
fn a_containers_hooks_run_in_order_and_outlive_the_daemon() {
    hooks_run_in_order_and_outlive_the_daemon(Mesh::with_engines(1, ""), Mesh::deploy_container);
}

#[test]
fn a_processs_hooks_may_fail_or_hang() {
    a_failed_post_start_fails_the_update_and_a_stuck_pre_stop_is_cut_short(
        Mesh::of(1),
        Mesh::deploy,
    );
}

#[test]
#[ignore = "needs root and Docker"]
fn a_containers_hooks_may_fail_or_hang() {
    let mesh = Mesh::with_engines(1, "");
    a_failed_post_start_fails_the_update_and_a_stuck_pre_stop_is_cut_short(
        mesh,
        Mesh::deploy_container,
    );
}

#[test]
#[ignore = "needs root and Docker"]
fn a_hook_runs_as_its_own_user() {
    let mesh = Mesh::with_engines(1, "");
    let whoami = |user| json!([{"command": "sh -c 'echo hook is $$(id -u)'", "user": user}]);
    let task = json!({"command": "sleep 3600", "user": "4242", "post_start": whoami("0")});
    let [mut boxed, mut plain] = [task.clone(), task];
    (boxed["image"], plain["runtime"]) = (BUSYBOX.into(), "process".into());
    (plain["user"], plain["working_dir"], plain["post_start"]) =
        (Value::Null, "/".into(), whoami("4242"));
    mesh.compose(json!({"boxed": boxed, "plain": plain}));
    mesh.run("deploy compose.yaml").ok();
    mesh.run("logs boxed").says("hook is 0");
    mesh.run("logs plain").says("hook is 4242");
}

#[test]
fn a_pre_stop_hook_does_not_hold_a_singleton_past_its_lease() {
    let mut mesh = Mesh::with(1, "--failure-timeout 2s");
    let extra = json!({
        "pre_stop": [hook(&mesh, "never", "touch $HERE/stopping; exec sleep 3600")],
        "stop_grace_period": "1h",
        "x-mesh": {"singleton": true},
    });
    mesh.deploy("v1", "", &extra).ok();
    mesh.run("scale web=0 --detach").ok();
    until("the hook runs", || mesh.dir.path("stopping").exists());
    mesh.stop_daemon(0, Signal::SIGKILL);
    until("nothing of it is left", || mesh.dir.processes("n0/tasks").is_empty());
}

#[test]
fn a_singletons_lease_is_renewed_while_it_stops() {
    let mesh = Mesh::with(1, "--failure-timeout 1s");
    let extra =
        json!({"pre_stop": [hook(&mesh, "done", "sleep 7")], "x-mesh": {"singleton": true}});
    mesh.deploy("v1", "", &extra).ok();
    mesh.run("scale web=0").ok();
    assert_eq!(events(&mesh), ["start", "done", "signalled", "exit"]);
}
