//! `x-mesh.replay_requests`, on sites that have next to no visitors.

use serde_json::{Value, json};

use crate::harness::{site::Site, *};

fn replaying(settings: Value, environment: Value) -> Value {
    json!({"environment": environment, "x-mesh": {"replay_requests": settings}})
}

/// Each page is visited once, through one node.
fn visit_pages(site: &Site) {
    for (page, address) in (0..10).zip(site.addresses().into_iter().cycle()) {
        Browser::at(address).get(&format!("a.example/page-{page}")).task();
    }
}

#[test]
fn a_broken_route_is_rolled_back_before_any_visitor_sees_it_and_a_good_release_passes() {
    let site = Site::new(3, 3, "stop-first");
    visit_pages(&site);
    let broken = replaying(true.into(), json!({"FAULT": 500, "FAULT_AT": "/page-7"}));
    let is_old = |browser: &mut Browser| browser.get("a.example/page-7").task().starts_with("v1");
    let seen = visiting_with(&site.addresses(), is_old, || {
        let deployed = site.deploy("v2", broken).finish().exits(3);
        deployed.says("requests to `GET /page-7` got a 5xx").says("GET /page-7 (replayed)");
    });
    assert_eq!(seen, 0);

    // The stable revision's script is no evidence, and a cold start is none either.
    Browser::at(site.mesh.at(0, 9000)).get("a.example/app.v1.js").task();
    let deployed = site.deploy("v3", replaying(true.into(), json!({"COLD": 60}))).finish().ok();
    deployed
        .says("`GET /page-9`. Only the stable one has the files sampled for `GET /*.js`.")
        .says("Never tried: requests with a cookie");
    assert!(site.is_stable(3));
    assert!(site.mesh.list("stats web").iter().all(|it| it["requests"].is_null()));
}

#[test]
fn only_anonymous_reads_that_succeeded_are_replayed_and_no_record_has_them() {
    let site = Site::new(1, 1, "start-first");
    let mut browser = Browser::at(site.mesh.at(0, 9000));
    browser.get_with("a.example/reset/a1b2c3d4", &[("x-api-key", "private"), ("accept", "a/b")]);
    browser.get_with("a.example/private", &[("cookie", "id=1")]);
    browser.get_with("a.example/private", &[("authorization", "Bearer 1")]);
    for path in ["private?a=1", "private/login", "private.js", "Logout/", "users/7/private"] {
        browser.get(&format!("a.example/{path}"));
    }
    block_on(browser.send("POST", "a.example/private", &[], Default::default())).unwrap();
    let forged =
        Browser::at(site.mesh.at(0, 9000)).get_with("a.example/?a", &[("mesh-replay", "1")]);
    assert_eq!(forged.received("mesh-replay"), None);

    let settings = json!({"paths": ["/menü"], "exclude": ["/logout", "/users/*/private"]});
    site.deploy("v2", replaying(settings, json!({}))).finish().ok().says("`GET /reset/*`");
    let replayed = site.mesh.dir.read("replayed");
    for version in ["v1", "v2"] {
        assert!(replayed.contains(&format!("{version}.1 GET /reset/a1b2c3d4 ")), "{replayed}");
        assert!(replayed.contains(&format!("{version}.1 GET /men%C3%BC ")), "{replayed}");
    }
    assert!(replayed.contains("accept: a/b") && replayed.contains("host: a.example"));
    assert!(!replayed.contains("private") && !replayed.contains("Logout"), "{replayed}");
    for command in ["why web --json", "events --json", "inspect web --json", "logs web"] {
        assert!(!site.mesh.run(command).ok().stdout.contains("a1b2c3d4"), "{command}");
    }
}

#[test]
fn with_nothing_to_replay_it_waits_for_visitors_and_they_can_roll_back_after_a_pass() {
    let site = Site::new(1, 2, "start-first");
    let mut release = replaying(true.into(), json!({"FAULT": 404, "FAULT_AT": "/account"}));
    overlay(&mut release, json!({"x-mesh": {"watch": "1h"}}));
    let _first = site.deploy("v2", release.clone());
    site.until_waiting_for("There was no request to replay");

    overlay(&mut release, json!({"x-mesh": {"replay_requests": {"paths": ["/"]}}}));
    let pace = json!({"module": "canary", "settings": {"steps": [50], "pause": true}});
    overlay(&mut release, json!({"x-mesh": {"policies": {"pace": pace}}}));
    let _second = site.deploy("v2", release);
    until("it has passed", || site.mesh.json("rollout status web")["verdict"] == "passed");
    let logged_in =
        |it: &mut Browser| it.get_with("a.example/account", &[("cookie", "a=1")]).status == 200;
    visiting_with(&site.addresses(), logged_in, || {
        until("it is rolled back", || {
            site.mesh.json("rollout status web")["state"] == "rolled-back"
        });
    });
}

#[test]
fn any_judge_gives_the_new_revision_no_visitor_before_the_sample_has_been_replayed() {
    let site = Site::new(1, 1, "start-first");
    visit_pages(&site);
    site.mesh.dir.write("yes.wasm", wasi::answering(json!({"action": "pass", "reason": "yes"})));
    let mut release = replaying(true.into(), json!({"DELAY_MS": 300}));
    overlay(&mut release, json!({"x-mesh": {"policies": {"judge": "./yes.wasm"}}}));
    let is_in_order = |browser: &mut Browser| {
        browser.get("a.example/?live").task().starts_with("v1")
            || (0..10)
                .all(|it| site.mesh.dir.read("replayed").contains(&format!("v2.1 GET /page-{it} ")))
    };
    assert_eq!(
        visiting_with(&site.addresses(), is_in_order, || _ =
            site.deploy("v2", release).finish().ok()),
        0
    );
}
