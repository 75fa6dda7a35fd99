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
    json!({"x-mesh": {"ingress": [{"host": "a.example", "port": 80}], "policies": {"judge": "regression-guard"}}})
}

#[test]
fn each_example_passes_its_own_test() {
    for example in ["exit-78", "freeze", "keep-releases", "migration-guard"] {
        let directory = format!("{}/../examples/policies/{example}", env!("CARGO_MANIFEST_DIR"));
        simulate(
            &Scratch::new(),
            &format!("{directory}/compose.yaml --scenario {directory}/test.yaml"),
        )
        .ok();
    }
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
    assert_eq!(
        outcomes,
        ["completed", "aborted", "rolled-back", "rolled-back", "running", "running", "running"]
    );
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

#[test]
fn a_judge_that_gets_no_requests_is_shown_to_wait() {
    let scratch = with_web(json!({"x-mesh": {"policies": {"judge": "regression-guard"}}}));
    simulate(&scratch, "compose.yaml --scenario good --expect good=waiting")
        .ok()
        .says("it still waits for its judge: it lacks 500");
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
        ("- wait: 1m\n  lose: node-1", 2, "each after a `-` of its own"),
        ("- lose: node-9", 2, "there is no such node"),
    ] {
        scratch.write("mine.yaml", format!("steps:\n{steps}"));
        simulate(&scratch, "compose.yaml --scenario mine.yaml").exits(status).says(said);
    }
    simulate(&scratch, "compose.yaml --scenario bad").exits(2).says("one of good, crashing");
}
