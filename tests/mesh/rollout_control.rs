//! A person's commands to a rollout: promote, pause, and those that name the rollout they mean.

use serde_json::{Value, json};

use crate::harness::{site::Site, *};

fn rollout(site: &Site) -> Value {
    site.mesh.json("rollout status web")
}

#[test]
fn a_person_passes_a_release_that_waits_and_is_named_for_it() {
    let site = Site::new(1, 3, "stop-first");
    site.mesh.run("rollout promote web").exits(6).says("has no rollout to promote");
    let deploying = site.deploy("v2", json!({}));
    site.until_waiting_for("set `x-mesh.replay_requests`");
    site.mesh.run("rollout promote web").ok().says("promoted revision 2");
    deploying.finish().ok();
    assert!(site.is_stable(2) && rollout(&site)["verdict"] == "promoted");
    let events = site.mesh.list("events web");
    let event = events.iter().find(|it| it["message"].as_str().unwrap().contains("was promoted"));
    assert!(event.unwrap()["actor"].is_string());
}

#[test]
fn a_pause_holds_the_share_and_the_tasks_though_the_judge_would_pass() {
    let site = Site::new(1, 2, "start-first");
    let _deploying = site.deploy("v2", json!({}));
    until("it has its share", || rollout(&site)["share"] == 0.1);
    site.mesh.run("rollout pause web").ok();
    let tasks = || Vec::from_iter(site.mesh.list("ps web").iter().map(|it| it["id"].clone()));
    let before = tasks();
    until("it has had enough to pass", || {
        assert!((90..=110).contains(&site.answers(0, 1000, "v2")));
        rollout(&site)["comparison"]["visitors"]["new"]["requests"].as_u64() > Some(700)
    });
    assert_eq!((tasks(), &rollout(&site)["share"]), (before, &json!(0.1)));
    site.mesh.run("rollout resume web").ok();
    assert!(site.is_stable(2));
}

#[test]
fn a_command_for_a_rollout_that_has_changed_is_refused_and_a_rollback_keeps_its_reason() {
    let site = Site::new(1, 4, "stop-first");
    let release =
        json!({"environment": {"FAULT": 404}, "deploy": {"rollback_config": {"monitor": "1h"}}});
    let _deploying = site.deploy("v2", release);
    until("it is judged", || rollout(&site)["share"] == 0.1);
    let id = rollout(&site)["id"].clone();
    let send = |action: &str, query: String| {
        site.mesh.http(0, "POST", &format!("/v1/rollouts/{action}/web?{query}"))
    };
    visiting(&site.addresses(), || {
        until("it rolls back", || rollout(&site)["state"] == "rolling-back")
    });
    let (status, body) = send("pause", format!("rollout={id}&target=2"));
    assert!(status == 409 && body.contains("is now rolling-back"), "{body}");

    assert_eq!(send("pause", format!("rollout={id}&target=1")).0, 200);
    assert!(rollout(&site)["reason"].as_str().unwrap().contains("got a 4xx"));
    site.mesh.run("rollout resume web -d").ok();
    assert!(
        rollout(&site)["reason"].as_str().unwrap().starts_with("The new revision answers worse")
    );

    let _next = site.deploy("v3", json!({}));
    until("the next has begun", || rollout(&site)["id"] != id);
    assert_eq!(send("undo", format!("rollout={id}")).0, 409);
    let status = site.mesh.json("inspect web");
    let past = status["past_rollouts"].as_array().unwrap().last().unwrap();
    assert!(
        past["reason"].as_str().unwrap().contains("got a 4xx")
            && past["origin"]["started_at"].is_string()
    );
}

#[test]
fn a_rollout_that_is_paused_in_the_middle_of_a_step_holds_up_no_drain() {
    let mut site = Site::new(3, 2, "start-first");
    overlay(&mut site.extra, json!({"deploy": {"update_config": {"monitor": "2s"}}}));
    let _deploying = site.deploy("v2", json!({}));
    until("it has its share", || rollout(&site)["share"] == 0.1);
    site.mesh.run("rollout pause web").ok();
    site.mesh.run("rollout promote web -d").ok();
    let of_slot_1 = |revision: u32| {
        let tasks = site.mesh.list("ps web");
        tasks.into_iter().find(|it| it["slot"] == 1 && it["revision"] == revision)
    };
    let old = of_slot_1(1).unwrap();
    site.mesh.run(&format!("node drain {}", old["node"].as_str().unwrap())).ok();
    assert!(site.mesh.list("ps web").iter().all(|it| it["node"] != old["node"]));
    assert_eq!(rollout(&site)["state"], "paused");
}
