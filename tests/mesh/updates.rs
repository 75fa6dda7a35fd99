//! Rolling updates, rollback and cleanup. v1 is always good.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn rolling(replicas: u32, update: Value) -> Value {
    json!({"deploy": {"replicas": replicas, "update_config": update}})
}

fn deployed(extra: &Value) -> Mesh {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "", extra).ok();
    mesh
}

fn start_update(mesh: &Mesh, version: &str, prelude: &str, extra: &Value) -> Running {
    mesh.compose(json!({"web": mesh.service(version, prelude, extra.clone())}));
    let deploy = mesh.spawn("deploy compose.yaml");
    until("the update has begun", || !mesh.marks("start", version).is_empty());
    deploy
}

fn history(mesh: &Mesh) -> Vec<u64> {
    mesh.list("rollout history web").iter().map(|it| it["revision"].as_u64().unwrap()).collect()
}

#[test]
fn an_update_takes_down_no_more_than_its_parallelism_and_an_unchanged_file_none() {
    let extra = rolling(6, json!({"parallelism": 2, "delay": "100ms"}));
    let mesh = deployed(&extra);
    mesh.deploy("v2", "", &extra).ok();
    assert_eq!(mesh.versions(), ["v2"; 6]);
    let running = mesh.journal().into_iter().scan(0, |count, mark| {
        *count += i32::from(mark.event == "start") - i32::from(mark.event == "signalled");
        Some(*count)
    });
    assert!(running.skip(5).all(|count| (4..=6).contains(&count)));
    let journal = mesh.journal();
    mesh.deploy("v2", "", &rolling(6, json!({"parallelism": 3})))
        .ok()
        .says("without restarting tasks");
    assert_eq!((mesh.journal(), history(&mesh)), (journal, vec![1, 2]));
}

#[test]
fn a_version_that_fits_nowhere_or_cannot_start_leaves_the_old_one_alone() {
    let mesh = deployed(&json!({}));
    let nowhere = json!({
        "deploy": {"placement": {"constraints": ["node.labels.gpu == yes"]}},
        "x-mesh": {"start_timeout": "1s"},
    });
    mesh.deploy("v2", "", &nowhere).exits(4).says("n0 does not meet `node.labels.gpu == yes`");
    assert_eq!(
        mesh.json("why web")["decisions"].as_array().unwrap().last().unwrap()["question"]["cause"],
        "unschedulable"
    );
    mesh.deploy("v3", "", &json!({"command": "no-such-program"}))
        .exits(4)
        .says("`no-such-program` was not found");
    mesh.run("why web").ok().says("rollout resume");
    assert_eq!(mesh.journal().len(), 1);
}

#[test]
fn a_changed_config_is_an_update_and_undo_brings_the_old_content_back() {
    let mesh = Mesh::of(1);
    let web = mesh.service(
        "v1",
        "mark $(cat app.conf)",
        json!({"configs": [{"source": "conf", "target": "app.conf"}]}),
    );
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"web": web}, "configs": {"conf": {"file": "conf"}}}).to_string(),
    );
    for content in ["A", "B"] {
        mesh.dir.write("conf", content);
        mesh.run("deploy compose.yaml").ok();
    }
    mesh.run("rollout undo web").ok();
    let read: Vec<_> =
        mesh.journal().into_iter().map(|it| it.event).filter(|it| it.len() == 1).collect();
    assert_eq!(read, ["A", "B", "A"]);
}

#[test]
fn history_stays_bounded_and_keeps_the_revision_to_go_back_to() {
    let extra = json!({"restart": "no", "x-mesh": {"cleanup": 2}});
    let mesh = deployed(&extra);
    for version in 2..12 {
        mesh.deploy(&format!("v{version}"), "crash", &extra).exits(4);
    }
    assert_eq!(history(&mesh), [1, 10, 11]);
    mesh.run("logs web --revision 10").ok().says("v10 is broken");
    until("the deleted revisions' logs are gone", || {
        std::fs::read_dir(mesh.dir.path("n0/tasks")).unwrap().count() == 3
    });
    mesh.run("rollout undo web --to 2").exits(1).says("no revision 2");
    mesh.run("rollout undo web --to 1").ok();
    assert_eq!(mesh.versions(), ["v1"]);
}

#[test]
fn a_start_period_is_not_waited_out_and_later_failed_probes_restart_the_task() {
    let check = json!({"start_period": "1h", "interval": "100ms", "retries": 2});
    let mesh = Mesh::of(1);
    let prelude = r#"sleep 0.5; [ -e again ] || (touch again; await sick; rm ready) &"#;
    mesh.deploy("v1", prelude, &json!({"healthcheck": check, "restart": "on-failure"})).ok();
    mesh.dir.write("sick", "");
    until("it is restarted, though it exits 0", || mesh.marks("start", "v1").len() == 2);
    assert!(!mesh.marks("exit", "v1").is_empty());
}

#[test]
fn a_failure_is_shown_with_its_place_status_log_and_probe_and_can_be_read_afterwards() {
    let mesh = deployed(&json!({}));
    let mut extra = rolling(1, json!({"failure_action": "rollback"}));
    // The second probe begins only once the first has been heard.
    extra["healthcheck"] =
        json!({"test": "echo no pulse; [ -e once ] && touch twice; touch once; false"});
    let deploy =
        mesh.deploy("v2", "until [ -e twice ]; do sleep 0.05; done; crash", &extra).exits(3);
    for shown in [deploy, mesh.run("rollout status web").ok()] {
        shown
            .says("web.1 on n0")
            .says("status 7")
            .says("v2 is broken")
            .says("no pulse")
            .says("1 of 1 slots failed");
    }
    mesh.run("logs web").ok().says("v2 is broken");
}

#[test]
fn a_deploy_that_is_superseded_interrupted_or_timed_out_never_exits_0() {
    let extra = rolling(2, json!({}));
    let mesh = deployed(&extra);
    let stuck = start_update(&mesh, "v2", "await never", &extra);
    mesh.run("why web").ok().says("web.1 to become healthy");
    mesh.run("deploy compose.yaml --timeout 1s").exits(5);
    let interrupted = start_update(&mesh, "v3", "await never", &extra);
    stuck.finish().exits(7);
    signal(interrupted.pid(), Signal::SIGINT);
    interrupted.finish().exits(130);
    mesh.deploy("v4", "", &extra).ok();
    assert_eq!(mesh.versions(), ["v4"; 2]);
}

#[test]
fn a_rollout_can_be_paused_scaled_resumed_cancelled_and_restarted() {
    let extra = rolling(3, json!({}));
    let mesh = deployed(&extra);
    let deploy = start_update(&mesh, "v2", "await go", &extra);
    mesh.run("rollout pause web").ok();
    deploy.finish().exits(4).says("paused");
    mesh.dir.write("go", "");
    mesh.run("scale web=4").ok();
    assert_eq!(mesh.versions(), ["v2", "v1", "v1", "v1"]);
    mesh.run("rollout resume web").ok();
    assert_eq!(mesh.versions(), ["v2"; 4]);

    let deploy = start_update(&mesh, "v3", "await later", &json!({}));
    mesh.run("rollout cancel web").ok();
    deploy.finish().exits(4).says("cancelled");
    mesh.dir.write("later", "");
    mesh.run("scale web=2").ok();
    assert_eq!(mesh.versions(), ["v3", "v2"]);
    mesh.run("rollout restart web").ok();
    assert_eq!((mesh.versions(), mesh.marks("start", "v3").len()), (vec!["v3".to_owned(); 2], 3));
}

#[test]
fn a_dry_run_names_what_differs_but_no_password_and_changes_nothing() {
    let mesh = deployed(&json!({}));
    mesh.compose(
        json!({"web": mesh.service("v1", "", json!({"environment": {"PASSWORD": "hunter2"}}))}),
    );
    let shown = mesh
        .run("deploy compose.yaml --dry-run")
        .ok()
        .says("would update to revision 2")
        .says("environment.PASSWORD");
    assert!(!shown.stdout.contains("hunter2"));
    assert_eq!((history(&mesh), mesh.journal().len()), (vec![1], 1));
}
