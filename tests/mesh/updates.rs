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
    mesh.deploy("v2", "", &rolling(6, json!({"parallelism": 3}))).ok().says("no task");
    assert_eq!((mesh.journal(), history(&mesh)), (journal, vec![1, 2]));
}

#[test]
fn a_broken_version_aborts_rolls_back_or_continues_as_the_file_says() {
    for (action, status, reached, v1_left) in
        [("pause", 4, 1, 2), ("rollback", 3, 1, 3), ("continue", 4, 3, 0)]
    {
        let mut extra = rolling(3, json!({"failure_action": action}));
        extra["restart"] = json!("no");
        let mesh = deployed(&extra);
        mesh.deploy("v2", "crash", &extra).exits(status);
        assert_eq!(
            (mesh.marks("start", "v2").len(), mesh.versions().len()),
            (reached, v1_left),
            "{action}"
        );
        assert_eq!(
            mesh.marks("signalled", "v1").len(),
            reached,
            "a rollback touches only slots that left"
        );
    }
}

#[test]
fn one_failure_in_ten_is_within_a_ratio_of_a_tenth_and_two_are_not() {
    let extra = rolling(10, json!({"max_failure_ratio": 0.1}));
    let mesh = deployed(&extra);
    mesh.deploy("v2", "[ $MESH_SLOT != 3 ] || crash", &extra).ok();
    assert_eq!(mesh.json("rollout status web")["failed"], 1);
    mesh.deploy("v3", "[ $MESH_SLOT != 3 ] && [ $MESH_SLOT != 5 ] || crash", &extra)
        .exits(4)
        .says("2 of 10");
}

#[test]
fn a_version_that_crashes_within_monitor_never_gets_past_the_first_batch() {
    let mesh = deployed(&rolling(3, json!({})));
    mesh.deploy("v2", "touch ready; sleep 1; crash", &rolling(3, json!({"monitor": "1m"})))
        .exits(4);
    assert!(mesh.marks("start", "v2").iter().all(|it| it.slot == 1));
}

#[test]
fn a_first_deployment_lets_tasks_crash_until_they_come_up_or_give_up() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "[ -e once ] || { touch once; crash; }", &rolling(2, json!({}))).ok();
    assert_eq!(mesh.marks("crash", "v1").len(), 2);
    mesh.run("rm web").ok();
    let extra = json!({
        "deploy": {
            "restart_policy": {"max_attempts": 2},
            "update_config": {"failure_action": "rollback"},
        },
    });
    mesh.deploy("v2", "crash", &extra)
        .exits(4)
        .says("exited with status 7")
        .says("no stable revision");
    assert_eq!(mesh.marks("crash", "v2").len(), 3);
    mesh.deploy("v3", "", &extra).ok();
}

#[test]
fn undo_finds_the_stable_revision_behind_several_bad_ones() {
    let extra = rolling(3, json!({}));
    let mesh = deployed(&extra);
    mesh.deploy("v2", "crash", &extra).exits(4);
    mesh.run("why web").ok().says("rollout resume");
    mesh.run("rollout resume web").exits(4);
    mesh.deploy("v3", "crash", &extra).exits(4);
    for _ in 0..2 {
        mesh.run("rollout undo web").ok();
        assert_eq!(mesh.versions(), ["v1"; 3]);
    }
}

#[test]
fn a_start_first_rollback_never_touches_the_old_processes() {
    let mesh = deployed(&rolling(3, json!({})));
    let before = mesh.alive();
    let mut extra = rolling(
        3,
        json!({
            "order": "start-first",
            "parallelism": 0,
            "monitor": "1m",
            "failure_action": "rollback",
        }),
    );
    extra["healthcheck"] = json!({"disable": true});
    mesh.deploy("v2", "crash", &extra).exits(3);
    assert_eq!((mesh.alive(), mesh.marks("signalled", "v1")), (before, vec![]));
}

#[test]
fn start_first_overlaps_and_stop_first_waits_out_a_slow_exit() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "linger=1.5", &json!({"stop_grace_period": "1m"})).ok();
    mesh.deploy("v2", "", &json!({})).ok();
    assert!(mesh.when("exit", "v1") < mesh.when("start", "v2"));
    mesh.deploy("v3", "sleep 0.3; mark up", &rolling(1, json!({"order": "start-first"}))).ok();
    assert!(mesh.when("up", "v3") < mesh.when("signalled", "v2"));
}

#[test]
fn start_first_with_no_room_beside_the_old_task_stops_it_first() {
    let one_a_node = json!({
        "deploy": {
            "placement": {"max_replicas_per_node": 1},
            "update_config": {"order": "start-first"},
        },
    });
    let fixed_port = json!({
        "ports": [{"published": 8080, "mode": "host"}],
        "deploy": {"update_config": {"order": "start-first"}},
    });
    for extra in [one_a_node, fixed_port] {
        let mesh = deployed(&extra);
        mesh.deploy("v2", "", &extra).ok();
        assert!(mesh.when("exit", "v1") < mesh.when("start", "v2"));
    }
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
fn the_replica_count_is_no_part_of_a_revision() {
    let mesh = deployed(&json!({}));
    mesh.run("scale web=6").ok();
    mesh.deploy("v2", "", &json!({})).ok();
    assert_eq!(mesh.versions(), ["v2"; 6]);
    mesh.run("rollout undo web").ok();
    assert_eq!(mesh.versions(), ["v1"; 6]);
    mesh.deploy("v1", "", &rolling(2, json!({}))).ok().says("from 6 replicas to 2 replicas");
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
fn cleaning_up_one_project_leaves_another_its_rollback() {
    let mesh = Mesh::of(1);
    for (project, cleanup) in [("one", "preserve"), ("two", "delete")] {
        for version in ["v1", "v2"] {
            mesh.compose(json!({
                project: mesh.service(version, "", json!({"x-mesh": {"cleanup": cleanup}})),
            }));
            mesh.run(&format!("deploy compose.yaml -p {project}")).ok();
        }
    }
    mesh.run("rollout undo two").exits(6).says("no earlier stable revision");
    mesh.run("rollout undo one").ok();
    assert_eq!(mesh.versions(), ["v1", "v2"]);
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
fn scaling_during_a_rollout_keeps_it_going() {
    let mesh = deployed(&rolling(4, json!({})));
    let deploy = start_update(&mesh, "v2", "await go", &json!({}));
    mesh.run("scale web=2 --detach").ok();
    mesh.run("scale web=5 --detach").ok();
    mesh.dir.write("go", "");
    deploy.finish().ok();
    assert_eq!(mesh.versions(), ["v2"; 5]);
}

#[test]
fn a_rollback_that_fails_stops_there() {
    let extra = json!({
        "restart": "no",
        "deploy": {"replicas": 2, "update_config": {"failure_action": "rollback"}},
    });
    let mesh = Mesh::of(1);
    mesh.deploy("v1", r#"[ ! -e "$here/spoilt" ] || crash"#, &extra).ok();
    mesh.dir.write("spoilt", "");
    mesh.deploy("v2", "crash", &extra).exits(4).says("rollback-failed");
    assert_eq!((mesh.marks("start", "v2").len(), mesh.versions()), (1, vec!["v1".to_owned()]));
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

#[test]
fn neither_a_tolerated_failure_nor_a_retry_lets_a_late_crash_spread() {
    let mesh = deployed(&rolling(5, json!({})));
    let extra = rolling(5, json!({"monitor": "1m", "max_failure_ratio": 0.2}));
    for _ in 0..2 {
        mesh.deploy("v2", "touch ready; sleep 1; crash", &extra).exits(4);
        assert_eq!(mesh.marks("signalled", "v1").len(), 2);
    }
    mesh.run("scale web=6").ok();
}

#[test]
fn an_undo_to_a_broken_revision_never_exits_0_and_the_next_finds_the_stable_one() {
    let mesh = deployed(&json!({}));
    mesh.deploy("v2", "crash", &json!({})).exits(4);
    mesh.run("rollout undo web").ok();
    mesh.run("rollout undo web --to 2").exits(4);
    mesh.run("rollout resume web").exits(4);
    mesh.run("rollout undo web").ok();
    assert_eq!(mesh.versions(), ["v1"]);
}
