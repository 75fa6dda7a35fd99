//! `policy simulate`, which needs no node.

use serde_json::{Value, json};

use crate::harness::*;

fn simulate(scratch: &Scratch, arguments: &str) -> Finished {
    Running::start(&mut scratch.command(&format!("policy simulate {arguments}"))).finish()
}

fn with_web(extra: Value) -> Scratch {
    let (scratch, mut web) =
        (Scratch::new(), json!({"image": "shop:1", "deploy": {"replicas": 3}}));
    overlay(&mut web, extra);
    scratch.write("compose.yaml", json!({"services": {"web": web}}).to_string());
    scratch
}

fn judged() -> Value {
    json!({
        "x-mesh": {
            "ingress": [{"host": "a.example", "port": 80}],
            "policies": {"judge": "regression-guard"},
        },
    })
}

#[test]
fn each_example_passes_its_own_test() {
    let run = |example: &str, file: &str, flags: &str| {
        let directory = format!("{}/../examples/policies/{example}", env!("CARGO_MANIFEST_DIR"));
        let flags = flags.replace("./", &format!("{directory}/"));
        simulate(
            &Scratch::new(),
            &format!("{directory}/{file} --scenario {directory}/test.yaml {flags}"),
        )
        .ok();
    };
    for example in ["exit-78", "freeze", "keep-releases", "migration-guard"] {
        ["compose.yaml", "rules.yaml"].iter().for_each(|file| run(example, file, ""));
    }
    run("quota", "compose.yaml", r#"--default admit=./policy.wasm --settings {"mib":1024}"#);
}

#[test]
fn a_scenario_has_facts_approvals_a_time_zone_signals_and_removals() {
    let dir = Scratch::new();
    dir.write(
        "compose.yaml",
        r#"
services:
  web:
    image: a:1
    deploy: {replicas: 2}
    x-mesh:
      scale: {max: 9}
      signals: {queue: {command: "true"}}
      policies:
        scale: {module: autoscale, settings: {signal: queue, target: 20, shared: true}}
        pace:
          - approval
          - module: rules
            settings:
              rules:
                - {if: "time.hour != 19", action: pause, reason: Not in Tokyo}
                - {if: "facts.incident == 'on'", action: hold, reason: Incident}
"#,
    );
    dir.write(
        "test.yaml",
        "
time_zone: Asia/Tokyo
steps:
  - load: {signals: {queue: 80}}
  - wait: 30s
  - expect: {replicas: 4}
  - deploy: {signals: {queue: 120}}
  - expect: {outcome: waiting, says: 0 of 1 approvals}
  - fact: {incident: on}
  - approve
  - expect: {outcome: waiting, says: Incident}
  - fact: {incident: }
  - expect: {outcome: completed}
  - wait: 30s
  - expect: {replicas: 6}
  - remove
  - expect: {outcome: removed}
",
    );
    simulate(&dir, "compose.yaml --scenario test.yaml").ok();
}

#[test]
fn the_named_scenarios_end_as_a_mesh_would_and_the_same_every_time() {
    let mut keys = judged();
    let scale = json!({"module": "autoscale", "settings": {"signal": "requests", "target": 100}});
    overlay(
        &mut keys,
        json!({"x-mesh": {"scale": {"min": 3, "max": 8}, "policies": {"scale": scale}}}),
    );
    let scratch = with_web(keys);
    let [first, second] = [(); 2].map(|()| simulate(&scratch, "compose.yaml --json").ok().stdout);
    assert_eq!(first, second);
    let reports: Vec<Value> = serde_json::from_str(&first).unwrap();
    let outcomes = Vec::from_iter(reports.iter().map(|it| it["outcome"].as_str().unwrap()));
    let expected: [&[_]; _] = [
        &["completed", "aborted"],
        &["rolled-back"; 7],
        &["completed", "completed", "rolled-back", "rolled-back", "waiting"],
        &["running"; 3],
    ];
    assert_eq!(outcomes, expected.concat());
    let new_assets = reports.iter().find(|it| it["scenario"] == "new-assets");
    assert_eq!(new_assets.unwrap()["failed_requests"], 0);
    assert!(
        first.contains("scaled from 8 to 3") && reports[2]["failed_requests"].as_u64() <= Some(25)
    );
}

#[test]
fn a_release_that_crashes_a_minute_later_is_rolled_back_only_if_it_is_watched() {
    for (watch, outcome) in [("0s", "completed"), ("5m", "rolled-back")] {
        let mut keys = judged();
        overlay(&mut keys, json!({"x-mesh": {"watch": watch}}));
        let scratch = with_web(keys);
        scratch.write("late.yaml", "steps: [{deploy: {exit: 1, after: 1m}}]");
        simulate(&scratch, &format!("compose.yaml --scenario late.yaml --expect {outcome}")).ok();
    }
}

/// A judged service with `keys` meets every expectation in `steps`.
fn judged_through(keys: Value, steps: &str) -> Value {
    let mut all = judged();
    overlay(&mut all, keys);
    let scratch = with_web(all);
    scratch.write("test.yaml", format!("steps: [{steps}]"));
    let reports = simulate(&scratch, "compose.yaml --scenario test.yaml --json").ok().stdout;
    serde_json::from_str::<Value>(&reports).unwrap()[0].take()
}

#[test]
fn resuming_replaces_the_tasks_that_an_aborted_rollout_left_broken() {
    judged_through(
        json!({"restart": "no"}),
        "{deploy: {exit: 1, times: 1}}, {expect: {outcome: aborted}}, resume, {expect: {outcome: \
         completed}}",
    );
}

#[test]
fn a_lost_canary_does_not_hold_up_a_global_service() {
    judged_through(
        json!({"deploy": {"mode": "global", "replicas": null}}),
        "{load: {requests: 0}}, deploy, {expect: {outcome: waiting}}, lose, {load: {requests: \
         200}}, \
         {wait: 2m}, {expect: {says: revision 2 has passed}}",
    );
}

#[test]
fn a_revision_that_was_deployed_with_no_replicas_is_judged_when_it_gets_some() {
    judged_through(
        json!({"deploy": {"replicas": 0}}),
        "{scale: 3}, {wait: 1m}, {deploy: {errors: 0.5}}, {scale: 3}, {wait: 1m}, \
         {expect: {says: rolled back to revision 1, healthy: 3}}",
    );
}

#[test]
fn an_undo_gives_no_traffic_to_a_revision_that_has_not_passed() {
    let report = judged_through(
        json!({"deploy": {"replicas": 6, "update_config": {"parallelism": 3}}}),
        "{load: {requests: 0}}, {deploy: {errors: 1}}, {expect: {outcome: waiting}}, \
         {load: {requests: 200}}, undo, {expect: {outcome: completed}}",
    );
    assert_eq!(report["failed_requests"], 0);
}

#[test]
fn requests_fail_while_no_task_is_healthy() {
    let keys = json!({"restart": "no", "deploy": {"replicas": 1}});
    let report = judged_through(keys, "{deploy: {exit: 1}}, {wait: 1m}");
    assert!(report["failed_requests"].as_u64() > Some(40 * 200), "{report}");
}

#[test]
fn a_first_deploy_that_fails_is_not_taken_for_the_outcome_of_the_steps() {
    let scratch = with_web(json!({"deploy": {"resources": {"reservations": {"memory": "900G"}}}}));
    simulate(&scratch, "compose.yaml --scenario crashing --expect aborted")
        .exits(1)
        .says("no step ran");
}

#[test]
fn a_judge_that_gets_no_requests_is_shown_to_wait() {
    let scratch = with_web(json!({"x-mesh": {"policies": {"judge": "regression-guard"}}}));
    simulate(&scratch, "compose.yaml --scenario good --expect good=waiting")
        .ok()
        .says("still waiting for its judge, which says: Waiting for traffic: 0 of 500");
}

#[test]
fn an_unmet_expectation_exits_1_and_a_wrong_scenario_2() {
    let scratch = with_web(json!({}));
    simulate(&scratch, "compose.yaml --scenario crashing --expect rolled-back")
        .exits(1)
        .says("found \"aborted\"");
    for (steps, status, said) in [
        ("- scale: 5\n- expect: {healthy: 4}", 1, "mine.yaml:3:3: expected healthy 4, found 5"),
        ("- deploy: {eror: 1}", 2, "did you mean `errors`?"),
        ("- wait: 1m\n  lose: node-1", 2, "each as its own list item"),
        ("- lose: node-9", 2, "no such node"),
    ] {
        scratch.write("mine.yaml", format!("steps:\n{steps}"));
        simulate(&scratch, "compose.yaml --scenario mine.yaml").exits(status).says(said);
    }
    simulate(&scratch, "compose.yaml --scenario bad").exits(2).says("one of good, crashing");
}

fn with_standby(standby: Value, extension: Value) -> Scratch {
    let (scratch, volumes) = (Scratch::new(), json!({"data": {"x-mesh": {"standby": standby}}}));
    let db = json!({"image": "db:1", "volumes": ["data:/data"], "x-mesh": extension});
    let services = json!({"db": db, "web": {"image": "web:1", "volumes": ["data:/data"]}});
    scratch.write("compose.yaml", json!({"services": services, "volumes": volumes}).to_string());
    scratch
}

/// The timeline, and whether the volume failed over.
fn fails_over(scratch: &Scratch, scenario: &str) -> (String, bool) {
    let timeline = simulate(scratch, &format!("compose.yaml --scenario {scenario}")).ok().stdout;
    let has_failed_over = timeline.contains("volume app_data failed over");
    (timeline, has_failed_over)
}

#[test]
fn a_volume_fails_over_only_within_max_loss_whatever_the_policy_says() {
    let limited = || json!({"max_loss": "1m"});
    let scratch = with_standby(limited(), json!({}));
    assert!(fails_over(&scratch, "failover").1 && !fails_over(&scratch, "stale-standby").1);
    simulate(&scratch, "compose.yaml --expect failover=running").ok();
    assert!(!fails_over(&with_standby(true.into(), json!({})), "failover").1);
    simulate(&with_web(json!({})), "compose.yaml --scenario failover").exits(2).says("standby");

    for (action, scenario) in [("reschedule", "stale-standby"), ("stay", "failover")] {
        let scratch = with_standby(limited(), json!({"policies": {"on-node-lost": "./own.wasm"}}));
        scratch.write("own.wasm", wasi::answering(json!({"action": action, "reason": "always"})));
        // The other service that uses the volume has the built-in policy.
        let (timeline, has_failed_over) = fails_over(&scratch, scenario);
        assert!(!has_failed_over, "{timeline}");
        assert_eq!(
            timeline.contains("overruled: the copy on"),
            action == "reschedule",
            "{timeline}"
        );
    }
}

#[test]
fn the_other_tasks_of_a_lost_node_leave_room_on_its_standby() {
    let reserving = |memory| json!({"resources": {"reservations": {"memory": memory}}});
    let db = json!({"image": "db:1", "volumes": ["data:/data"], "deploy": reserving("40g")});
    let mut web = json!({"image": "web:1", "depends_on": ["db"], "deploy": reserving("12g")});
    web["deploy"]["replicas"] = 6.into();
    let (scratch, standby) = (Scratch::new(), json!({"x-mesh": {"standby": {"max_loss": "1m"}}}));
    let file = json!({"services": {"db": db, "web": web}, "volumes": {"data": standby}});
    scratch.write("compose.yaml", file.to_string());
    let (timeline, has_failed_over) = fails_over(&scratch, "failover");
    assert!(has_failed_over && timeline.contains("will be rescheduled"), "{timeline}");
}

/// Runs one scenario on a judged service, and returns its report.
fn report(extra: Value, steps: Value) -> Value {
    let mut keys = judged();
    overlay(&mut keys, extra);
    let scratch = with_web(keys);
    scratch.write("test.yaml", json!({"steps": steps}).to_string());
    let reports = simulate(&scratch, "compose.yaml --scenario test.yaml --json").ok().stdout;
    serde_json::from_str::<Value>(&reports).unwrap()[0].clone()
}

#[test]
fn with_one_replica_a_release_that_finds_no_record_is_rolled_back_and_scanners_decide_nothing() {
    let (one, wait) = (json!({"deploy": {"replicas": 1}}), json!({"wait": "3s"}));
    let ids = json!({"load": {"routes": ["/users/1", "/orders/2"]}});
    let missing = report(one.clone(), json!([ids, wait, {"deploy": {"status": 404}}]));
    assert_eq!(missing["outcome"], "rolled-back");
    let scanned =
        report(one, json!([ids, wait, {"load": {"scanners": 1, "requests": 5}}, "deploy"]));
    assert_eq!(scanned["outcome"], "waiting");
}

#[test]
fn replay_passes_a_busy_site_without_waiting_for_visitors_and_leaves_out_ignored_routes() {
    let judge = json!({"module": "regression-guard", "settings": {"ignore_routes": ["/page-7"]}});
    let keys = json!({"x-mesh": {"replay_requests": true, "policies": {"judge": judge}}});
    let release = json!({"deploy": {"status": 503, "routes": ["/page-7"]}});
    for routes in [10, 100] {
        let passed =
            json!({"expect": {"outcome": "completed", "says": "replayed requests as the"}});
        let report = report(
            keys.clone(),
            json!([{"load": {"routes": routes}}, {"wait": "3s"}, release, passed]),
        );
        assert!(!report.to_string().contains("Waiting for traffic"), "{report}");
    }
}

#[test]
fn replay_protects_a_single_replica_by_starting_the_new_task_first() {
    let keys = json!({"deploy": {"replicas": 1}, "x-mesh": {"replay_requests": true}});
    let report = report(keys, json!([{"wait": "3s"}, {"deploy": {"status": 500}}]));
    assert_eq!(
        (&report["outcome"], &report["failed_requests"]),
        (&json!("rolled-back"), &json!(0))
    );
}
