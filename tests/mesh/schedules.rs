//! Scheduled services, on the real clock. The planner's tests have the calendar.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn runs(mesh: &Mesh) -> Vec<Value> {
    serde_json::from_value(mesh.json("inspect web")["schedule"]["runs"].take()).unwrap()
}

#[test]
fn each_tick_runs_once_through_a_deploy_and_a_lost_supervisor() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    let supervisor = {
        mesh.deploy("v0", "exit 0", &json!({"x-mesh": {"schedule": "0 0 1 1 *"}}))
            .ok()
            .says("the next run is at");
        number(&mesh.json("inspect web")["supervisor"]["node"])
    };
    let elsewhere =
        json!({"placement": {"constraints": [format!("node.hostname != n{supervisor}")]}});
    let extra = json!({"x-mesh": {"schedule": "*/2 * * * * *"}, "deploy": elsewhere});
    for version in ["v1", "v2"] {
        mesh.deploy(version, "echo hello from $MESH_TASK; exit 0", &extra).ok();
        until("it has run twice", || mesh.marks("start", version).len() >= 2);
    }
    mesh.stop_daemon(supervisor, Signal::SIGKILL);
    let before = mesh.journal().len();
    until("it goes on", || mesh.journal().len() >= before + 3);
    mesh.run("suspend web").ok();

    let runs = runs(&mesh);
    let ticks: BTreeSet<_> = runs.iter().map(|it| it["tick"].to_string()).collect();
    let succeeded = runs.iter().filter(|it| it["result"] == "succeeded").count();
    let (started, made) =
        (mesh.journal().len(), runs.last().unwrap()["number"].as_u64().unwrap() as usize);
    assert!(
        ticks.len() == runs.len()
            && succeeded + 1 >= runs.len()
            && (made - 1..=made).contains(&started),
        "{runs:#?}"
    );
    assert!(mesh.run("logs web").ok().stdout.matches("hello from").count() >= succeeded);
}

#[test]
fn a_triggered_run_gives_its_result_and_only_the_last_runs_are_kept() {
    let mesh = Mesh::of(1);
    let yearly = json!({"x-mesh": {"schedule": {"cron": "0 0 1 1 *", "timeout": "1h"}}});
    mesh.deploy("bad", "crash", &yearly).ok();
    assert!(mesh.journal().is_empty());
    mesh.run("trigger web").exits(4).says("exited with status 7");
    mesh.run("ls").ok().says("-01-01T00:00:00Z, last failed");
    mesh.deploy("good", "exit 0", &yearly).ok();
    (0..21).for_each(|_| _ = mesh.run("trigger web").ok());
    assert_eq!((mesh.journal().len(), runs(&mesh).len(), mesh.list("ps -a").len()), (23, 20, 20));

    mesh.deploy("slow", "", &json!({"x-mesh": {"schedule": {"cron": "@yearly", "timeout": "1s"}}}))
        .ok();
    mesh.run("trigger web").exits(4).says("did not end within 1s");
    mesh.until_versions(&[]);
    mesh.deploy("bad", "", &json!({"x-mesh": {"schedule": "2 30 * * *"}}))
        .exits(2)
        .says("is not a valid schedule");
}

#[test]
fn swarm_cronjobs_labels_are_a_schedule_that_skips_while_the_last_run_goes_on() {
    let mesh = Mesh::of(1);
    let labels = ["enable=true", "schedule=* * * * * *", "skip-running=true", "replicas=2"]
        .map(|it| format!("swarm.cronjob.{it}"));
    let deploy = json!({"replicas": 0, "labels": labels, "restart_policy": {"condition": "none"}});
    mesh.deploy("v1", "await go; exit 0", &json!({"deploy": deploy})).ok();
    until("ticks are skipped", || {
        mesh.alive().len() == 2 && runs(&mesh)[0]["skipped"].as_u64() >= Some(2)
    });
    assert_eq!(mesh.journal().len(), 2);
    mesh.dir.write("go", "");
    until("it runs again", || mesh.journal().len() >= 4);
}
