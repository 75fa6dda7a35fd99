//! Releases that are judged by their requests.

use std::{io::Write, net::TcpStream, time::Duration};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::{site::Site, *};

fn failing() -> Value {
    json!({"environment": {"FAIL_EVERY": 3}})
}

#[test]
fn a_release_that_fails_a_third_of_its_requests_is_rolled_back_and_why_keeps_the_evidence() {
    for (nodes, order) in [(3, "stop-first"), (1, "start-first")] {
        let site = Site::new(nodes, nodes as u32, order);
        let failed = visiting(&site.addresses(), || {
            site.deploy("v2", failing())
                .finish()
                .exits(3)
                .says("fails more requests. Revision 2: ");
        });
        assert!((1..=25).contains(&failed), "{failed} requests failed");
        site.mesh
            .run("why web")
            .says("judge by regression-guard: rollback: The new revision fails more requests");
        assert_eq!(site.answers(0, 10, "v1"), 10);
    }
}

#[test]
fn with_no_old_task_left_a_release_is_compared_with_its_last_requests() {
    let site = Site::new(1, 1, "stop-first");
    site.warm_up();
    visiting(&site.addresses(), || {
        site.deploy("v2", failing()).finish().exits(3).says(". Revision 1: 0 of");
    });
}

#[test]
fn a_release_that_is_several_times_slower_is_rolled_back() {
    let site = Site::new(1, 2, "start-first");
    visiting(&site.addresses(), || {
        site.deploy("v2", json!({"environment": {"DELAY_MS": 250}}))
            .finish()
            .exits(3)
            .says("The new revision is slower");
    });
}

#[test]
fn a_release_that_never_answers_is_rolled_back_while_its_clients_still_wait() {
    let site = Site::new(1, 1, "start-first");
    site.warm_up();
    let judge = json!({"module": "regression-guard", "settings": {"requests": 20, "share": 0.5}});
    let hanging =
        json!({"environment": {"DELAY_MS": 3_600_000}, "x-mesh": {"policies": {"judge": judge}}});
    let (deploying, mut clients) = (site.deploy("v2", hanging), Vec::new());
    site.until_waiting_for("0 of 20 requests so far. Revision 2");
    until("it is found slower", || {
        let mut client = TcpStream::connect(site.mesh.at(0, 9000)).unwrap();
        client.write_all(b"GET / HTTP/1.1\r\nhost: a.example\r\n\r\n").unwrap();
        clients.push(client);
        site.mesh.run("why web").stdout.contains("The new revision is slower")
    });
    drop(clients);
    deploying.finish().exits(3);
}

#[test]
fn a_release_is_not_blamed_for_an_outage_that_hits_the_old_one_too() {
    let site = Site::new(1, 4, "stop-first");
    site.warm_up();
    site.mesh.dir.write("outage", "");
    let pace = json!({
        "x-mesh": {"policies": {"pace": {"module": "canary", "settings": {"steps": [25]}}}},
    });
    visiting(&site.addresses(), || _ = site.deploy("v2", pace).finish().ok());
    assert!(site.is_stable(2));
}

#[test]
fn with_no_requests_it_waits_through_a_change_of_supervisor_and_passes_once_they_come() {
    let mut site = Site::new(3, 3, "stop-first");
    let supervisor = number(&site.mesh.json("inspect web")["supervisor"]["node"]);
    site.mesh.via = (supervisor + 1) % 3;
    let (deploying, addresses) = (site.deploy("v2", json!({})), site.addresses());
    let waiting = "Waiting for traffic: 0 of 500 requests so far";
    until("it says so", || deploying.printed()[0].contains(waiting));
    let index = || {
        site.mesh
            .http(0, "GET", "/v1/metrics")
            .1
            .lines()
            .find(|it| it.starts_with("meshnode_catalog_index"))
            .unwrap()
            .to_owned()
    };
    site.until_waiting_for(": 0 of 500 requests so far. Revision 2");
    let before = index();
    site.answers(0, 50, "v2");
    until("a few of them are counted", || {
        let why = site.mesh.run("why web").stdout;
        (1..=10).any(|seen| why.contains(&format!(": {seen} of 500 requests so far")))
    });
    assert_eq!(index(), before, "neither signals nor a repeated answer are written");

    site.mesh.stop_daemon(supervisor, Signal::SIGKILL);
    site.mesh.start(supervisor, "");
    site.until_waiting_for(": 0 of 500 requests so far. Revision 2");
    assert!(!site.is_stable(2));
    assert_eq!(
        visiting(&addresses, || _ = deploying.finish_within(Duration::from_secs(120)).ok()),
        0
    );
    assert!(site.is_stable(2));
}

#[test]
fn the_share_holds_on_every_node_and_a_rollback_takes_the_traffic_off_before_any_task_moves() {
    let mut site = Site::new(2, 2, "stop-first");
    let (mesh, go) = (&site.mesh, site.mesh.dir.path("go"));
    mesh.dir.write(
        "quarter.wasm",
        wasi::answering(json!({"action": "wait", "share": 0.25, "reason": "a quarter"})),
    );
    mesh.dir.write("back.wasm", wasi::answering(json!({"action": "rollback", "reason": "no"})));
    mesh.dir.write("go", "");
    mesh.run("policy add mine quarter.wasm").ok();
    let check = json!({"test": format!("test -e ready -a -e {}", go.display())});
    overlay(
        &mut site.extra,
        json!({"healthcheck": check, "deploy": {"rollback_config": {"order": "start-first"}}}),
    );
    visiting(&site.addresses(), || {
        _ = site.deploy("v1", json!({"x-mesh": {"policies": {"judge": "builtin"}}})).finish().ok()
    });

    let deploying = site.deploy("v2", json!({"x-mesh": {"policies": {"judge": "mine"}}}));
    for node in 0..2 {
        until("a quarter goes to it", || (48..=52).contains(&site.answers(node, 200, "v2")));
    }
    // No task of the old revision can become healthy now, so the new one stays.
    std::fs::remove_file(&go).unwrap();
    site.mesh.run("policy add mine back.wasm").ok();
    let revisions =
        || Vec::from_iter(site.mesh.list("ps").iter().map(|it| it["revision"].as_u64().unwrap()));
    until("a task moves", || revisions().len() == 3);
    assert!(revisions().contains(&3) && [0, 1].map(|node| site.answers(node, 100, "v2")) == [0, 0]);
    site.mesh.dir.write("go", "");
    deploying.finish().exits(3);
}

#[test]
fn a_release_that_begins_to_crash_while_it_is_watched_is_rolled_back() {
    let site = Site::new(1, 2, "start-first");
    let judge = json!({"module": "regression-guard", "settings": {"requests": 20}});
    let deploying =
        site.deploy("v2", json!({"x-mesh": {"watch": "1h", "policies": {"judge": judge}}}));
    visiting(&site.addresses(), || site.until_waiting_for("the end of `x-mesh.watch`"));
    assert!(!site.is_stable(2));
    signal(site.mesh.list("ps")[0]["pid"].as_i64().unwrap() as i32, Signal::SIGKILL);
    deploying.finish().exits(3).says("tasks are crashing").says("killed by signal 9");
}

#[test]
fn a_judge_that_fails_aborts_and_its_revision_never_becomes_stable() {
    let site = Site::new(1, 1, "stop-first");
    site.mesh.dir.write("judge.wasm", wasi::command("unreachable", ""));
    site.deploy("v2", json!({"x-mesh": {"policies": {"judge": "./judge.wasm"}}}))
        .finish()
        .exits(4)
        .says("policy judge.wasm failed");
    site.mesh.run("scale web=1").ok();
    assert!(!site.is_stable(2));
}

#[test]
fn the_readmes_bad_release_is_caught_in_dev() {
    let (scratch, example) =
        (Scratch::new(), concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/bad-release"));
    // On a port that no other test or user has.
    scratch.write(
        "port.yaml",
        "services: {web: {ports: !override [{target: 80, app_protocol: http}]}}",
    );
    let mut dev = scratch
        .command(&format!("dev {example}/compose.yaml port.yaml --then {example}/broken.yaml"));
    dev.envs(
        std::env::vars()
            .filter(|(name, _)| ["PATH", "HOME"].contains(&&**name) || name.starts_with("RUSTUP_")),
    );
    let dev = Running::start(&mut dev);
    until("it is rolled back", || {
        dev.printed()[1].contains("requests to `GET /pricing` got a 5xx")
    });
    signal(dev.pid(), Signal::SIGINT);
    assert!(
        !dev.finish().ok().says("web: rolled back to revision 1").stdout.contains("a visitor got")
    );
}
