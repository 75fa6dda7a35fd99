//! Commands end, report what came of their own work, and are safe to repeat.

use std::{
    io::{self, Read, Write},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
};

use serde_json::{Value, json};

use crate::harness::*;

fn until_waiting_for(mesh: &Mesh, text: &str) {
    until(text, || mesh.json("inspect web")["waiting_for"].to_string().contains(text));
}

/// Leaves a deploy of `v2` waiting for the judge `mine`.
fn judged_update(mesh: &Mesh, replicas: u32, order: &str) -> Running {
    judge(mesh, "wait");
    let extra = json!({
        "deploy": {"replicas": replicas, "update_config": {"order": order}},
        "x-mesh": {"policies": {"judge": "mine"}},
    });
    mesh.deploy("v1", "", &extra).ok();
    mesh.compose(json!({"web": mesh.service("v2", "", extra)}));
    let deploying = mesh.spawn("deploy compose.yaml");
    until_waiting_for(mesh, "its judge");
    deploying
}

fn judge(mesh: &Mesh, action: &str) {
    mesh.dir.write("mine.wasm", wasi::answering(json!({"action": action, "reason": "so it is"})));
    mesh.run("policy add mine mine.wasm").ok();
}

fn nightly(mesh: &Mesh, version: &str) -> Value {
    mesh.service(version, "exit 0", json!({"x-mesh": {"schedule": "30 2 29 2 *"}}))
}

/// Runs a command through a connection that breaks once the node has taken it.
fn with_lost_answer(mesh: &Mesh, arguments: &str) -> Finished {
    let path = mesh.dir.path("lossy.sock");
    let listener = UnixListener::bind(&path).unwrap();
    let running = mesh.spawn(&format!("{arguments} --socket {}", path.display()));
    let mut is_read = true;
    while is_read {
        let (mut client, _) = listener.accept().unwrap();
        let mut node = UnixStream::connect(mesh.socket(mesh.via)).unwrap();
        let mut method = [0; 3];
        client.read_exact(&mut method).unwrap();
        node.write_all(&method).unwrap();
        is_read = method == *b"GET";
        let (mut from, mut to) = (client.try_clone().unwrap(), node.try_clone().unwrap());
        std::thread::spawn(move || io::copy(&mut from, &mut to));
        if is_read {
            std::thread::spawn(move || io::copy(&mut node, &mut client));
        } else {
            node.read_exact(&mut [0]).unwrap();
            client.shutdown(Shutdown::Both).unwrap();
        }
    }
    std::fs::remove_file(path).unwrap();
    running.finish().exits(1).says("outcome unknown")
}

#[test]
fn a_second_atomic_deploy_that_fails_takes_the_first_back_too() {
    let mesh = Mesh::of(1);
    let write = |api: &str, web: &str, prelude: &str| {
        let after = json!({"depends_on": {"api": {"condition": "service_healthy"}}});
        mesh.compose(json!({
            "api": mesh.service(api, "", json!({})),
            "web": mesh.service(web, prelude, after),
        }));
    };
    write("api-1", "web-1", "");
    mesh.run("deploy compose.yaml").ok();
    write("api-2", "web-2", "await never");
    let first = mesh.spawn("deploy compose.yaml --atomic");
    mesh.until_versions(&["api-2", "web-2"]);
    write("api-2", "web-3", "crash");
    mesh.run("deploy compose.yaml --atomic").exits(3).says("release 3 failed, in web");
    assert_eq!(mesh.versions(), ["api-1", "web-1"]);
    first.finish().exits(3);
    assert!(mesh.when("signalled", "api-2") > mesh.when("crash", "web-3"));
    let states = Vec::from_iter(
        mesh.list("rollout history -p app").into_iter().map(|it| it["state"].clone()),
    );
    assert_eq!(states, ["completed", "superseded", "rolled-back"]);
}

#[test]
fn a_deploy_whose_service_is_stopped_during_judging_fails_and_is_judged_later() {
    for (stop, start, verdict, version) in [
        ("suspend web", "resume web", "pass", "v2"),
        ("scale web=0", "scale web=3", "rollback", "v1"),
    ] {
        let mesh = Mesh::of(1);
        let deploying = judged_update(&mesh, 3, "stop-first");
        mesh.run(stop).ok();
        deploying.finish().exits(4).says("became stable");
        mesh.run(start).ok().says("the update to revision 2 continues");
        until_waiting_for(&mesh, "its judge");
        assert_eq!(mesh.versions(), ["v2", "v1", "v1"]);
        judge(&mesh, verdict);
        mesh.until_versions(&[version; 3]);
    }
}

#[test]
fn rebalancing_a_mesh_with_a_scheduled_service_ends_and_so_do_later_commands() {
    let mesh = Mesh::of(2);
    let deploy = |version: &str| {
        mesh.compose(
            json!({"job": nightly(&mesh, "job"), "web": mesh.service(version, "", json!({}))}),
        );
        mesh.run("deploy compose.yaml --timeout 60").ok();
    };
    deploy("v1");
    for command in
        ["rebalance", "rebalance job", "rollout restart job", "trigger job", "node drain n0"]
    {
        mesh.run(&format!("{command} --timeout 60")).ok();
    }
    deploy("v2");
}

#[test]
#[ignore = "needs RELEASE_2, the binary of release 2"]
fn an_upgrade_frees_a_scheduled_service_that_release_2_left_rebalancing() {
    let mut mesh = Mesh::empty(None);
    mesh.dir.program = std::env::var_os("RELEASE_2").expect("RELEASE_2 is not set").into();
    mesh.populate(1, "");
    mesh.compose(json!({"job": nightly(&mesh, "job")}));
    mesh.run("deploy compose.yaml").ok();
    mesh.run("rebalance --timeout 1").exits(5);
    mesh.dir.program = this_build();
    mesh.restart_as(0, &this_build());
    mesh.run("deploy compose.yaml --timeout 60").ok();
    assert_eq!(mesh.json("settings get format"), 2);
}

#[test]
fn a_drain_ends_while_a_start_first_release_waits_for_its_judge() {
    let mesh = Mesh::of(2);
    let deploying = judged_update(&mesh, 1, "start-first");
    let node = mesh.marks("start", "v1")[0].node.clone();
    mesh.run(&format!("node drain {node} --timeout 60")).ok();
    assert!(mesh.alive().iter().all(|it| it.node != node));
    let journal = mesh.journal();
    let moved = journal.iter().rposition(|it| it.event == "start" && it.version == "v1");
    assert!(moved.unwrap() < mesh.when("signalled", "v1"), "{journal:#?}");

    until_waiting_for(&mesh, "its judge");
    assert_eq!(mesh.versions(), ["v1", "v2"]);
    mesh.run("rebalance --timeout 60").exits(4).says("after its rollout");
    mesh.run("scale web=2 --timeout 60").ok();
    judge(&mesh, "pass");
    deploying.finish().ok();
    assert_eq!(mesh.versions(), ["v2"; 2]);
}

#[test]
#[ignore = "needs root and Docker"]
fn a_drain_ends_when_a_task_that_cannot_move_has_a_sidecar() {
    let mesh = Mesh::with_engines(1, "");
    let side = mesh.container("side", "", json!({"network_mode": "service:web"}));
    mesh.compose(json!({"web": mesh.container("v1", "", json!({})), "side": side}));
    mesh.run("deploy compose.yaml").ok();
    mesh.run("node drain n0 --timeout 60").exits(4).says("app/web stays");
    mesh.run("why side").says("waiting for the main task of sidecar side.1");
}

#[test]
fn a_trigger_that_is_repeated_after_an_unknown_outcome_runs_once() {
    let mut mesh = Mesh::of(2);
    mesh.compose(json!({"job": nightly(&mesh, "job")}));
    mesh.run("deploy compose.yaml").ok();
    let lost = with_lost_answer(&mesh, "trigger job").says("safe to repeat");
    until("it has run", || {
        mesh.json("inspect job")["schedule"]["runs"][0]["result"] == "succeeded"
    });
    // The same command line for another mesh is another command.
    let staging = Mesh::of(1);
    staging.compose(json!({"job": nightly(&staging, "job")}));
    staging.run("deploy compose.yaml").ok();
    Running::start(mesh.dir.command("trigger job").env("MESHNODE_SOCKET", staging.socket(0)))
        .finish()
        .ok();
    mesh.via = 1;
    mesh.run("trigger job").ok().says("already taken effect");
    let id = lost.stderr.split("--request-id ").nth(1).unwrap().lines().next().unwrap();
    mesh.run(&format!("trigger job --request-id {id}")).ok();
    assert_eq!(mesh.marks("start", "job").len(), 1);

    mesh.run("trigger job").ok();
    assert_eq!(
        mesh.marks("start", "job").len(),
        2,
        "once it is confirmed, the next is a new command"
    );
    with_lost_answer(&mesh, "request POST trigger/job").says("find out before you repeat it");
}

#[test]
fn a_restart_or_a_resume_that_is_repeated_after_an_unknown_outcome_happens_once() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "", &json!({})).ok();
    for (command, starts) in [("rollout restart web", 2), ("rollout restart web.1", 3)] {
        with_lost_answer(&mesh, command);
        until("it has restarted", || {
            mesh.marks("start", "v1").len() == starts && mesh.json("inspect web")["settled"] == true
        });
        mesh.run(command).ok();
        assert_eq!(mesh.marks("start", "v1").len(), starts);
    }

    mesh.run("scale web=4").ok();
    let canary = json!({"module": "canary", "settings": {"steps": [25, 50], "pause": true}});
    mesh.deploy("v2", "", &json!({"x-mesh": {"policies": {"pace": canary}}})).exits(4);
    with_lost_answer(&mesh, "rollout resume web");
    until("it has paused again", || mesh.json("rollout status web")["state"] == "paused");
    mesh.run("rollout resume web").exits(4);
    assert_eq!(mesh.versions(), ["v2", "v2", "v1", "v1"]);
}

#[test]
fn a_move_reports_its_own_end_though_a_later_one_has_ended_too() {
    let mesh = Mesh::of(2);
    let web = mesh.service("v1", "", json!({"volumes": ["data:data"]}));
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"web": web}, "volumes": {"data": {}}}).to_string(),
    );
    mesh.run("deploy compose.yaml").ok();
    let from = mesh.alive()[0].node.clone();
    let to = if from == "n0" { "n1" } else { "n0" };
    // A move waits for a one-off task that has the volume.
    mesh.dir.write("hold.sh", "touch $0.began; until [ -e $0.ended ]; do sleep 0.05; done");
    let holding = mesh.spawn(&format!("run web -- sh {}", mesh.dir.path("hold.sh").display()));
    until("it holds the volume", || mesh.dir.path("hold.sh.began").exists());
    let first = mesh.spawn(&format!("volume move app_data {to}"));
    until("it waits", || first.printed()[0].contains("app_data: "));
    signal(first.pid(), nix::sys::signal::Signal::SIGSTOP);
    mesh.run("volume move app_data --cancel").ok();
    mesh.dir.write("hold.sh.ended", "");
    holding.finish().ok();
    mesh.run(&format!("volume move app_data {to}")).ok();
    signal(first.pid(), nix::sys::signal::Signal::SIGCONT);
    first.finish().exits(4).says("an operator asked");
}
