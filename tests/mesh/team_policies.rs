//! Several policies on a hook, required ones, rules, facts and approvals.

use serde_json::{Value, json};

use crate::harness::*;

const NO_INCIDENT: &str =
    r#"{"rules":[{"if":"facts.incident=='on'","action":"hold","reason":"Incident"}]}"#;

fn with(policies: Value, replicas: u32) -> Value {
    json!({"deploy": {"replicas": replicas}, "x-mesh": {"policies": policies}})
}

fn rules(rules: Value) -> Value {
    json!({"module": "rules", "settings": {"rules": rules}})
}

fn write(mesh: &Mesh, version: &str, keys: &Value) {
    mesh.compose(json!({"web": mesh.service(version, "", keys.clone())}));
}

fn until_waiting(mesh: &Mesh, reason: &str) {
    until(reason, || mesh.run("rollout status web").stdout.contains(reason));
}

fn versions(mesh: &Mesh) -> Vec<String> {
    mesh.alive().into_iter().map(|it| it.version).collect()
}

fn latest(mesh: &Mesh, hook: &str) -> Value {
    let decisions = mesh.json("why web")["decisions"].as_array().unwrap().clone();
    decisions.into_iter().rfind(|it| it["hook"] == hook).unwrap()
}

#[test]
fn a_required_freeze_holds_every_way_forward_and_no_rollback() {
    let mesh = Mesh::of(1);
    mesh.run(&format!("policy default pace rules --required --settings {NO_INCIDENT}")).ok();
    mesh.run("fact set incident on").ok();
    let keys = with(json!({"pace": {"module": "canary", "settings": {"steps": [50]}}}), 4);
    write(&mesh, "v1", &keys);
    let first = mesh.spawn("deploy compose.yaml");
    until_waiting(&mesh, "Incident");
    mesh.run("rollout resume web --detach").ok();
    until_waiting(&mesh, "Incident");
    assert_eq!(versions(&mesh), [""; 0]);
    mesh.run("fact rm incident").ok();
    first.finish().ok();

    // The service's own policy still sizes the steps.
    mesh.deploy("v2", "", &keys).ok();
    let answers = latest(&mesh, "pace")["answers"].as_array().unwrap().clone();
    let summary = answers.iter().map(|it| json!([it["policy"], it["answer"]["slots"], it["won"]]));
    assert_eq!(Value::from_iter(summary), json!([["rules", null, false], ["canary", 2, true]]));
    mesh.run("why web").says("- rules (required): abstain").says("* canary: advance, slots 2");

    mesh.run("fact set incident on").ok();
    write(&mesh, "v3", &keys);
    mesh.run("deploy compose.yaml --detach").ok();
    until_waiting(&mesh, "Incident");
    mesh.run("scale web=5").ok();
    mesh.run("rollout undo web").ok();
    mesh.run("rollout undo web --to 3 --detach").ok();
    until_waiting(&mesh, "Incident");
    assert_eq!(versions(&mesh), ["v2"; 5]);

    // Replay has the facts as they were, and an expiry ends the hold.
    mesh.run("fact set incident on --expires 1s").ok();
    until("the update", || versions(&mesh) == ["v3"; 5]);
    assert_eq!(mesh.list("fact ls"), [Value::Null; 0]);
    mesh.run("policy replay rules web --hook pace").ok().says("0 of ");
}

#[test]
fn a_team_can_neither_lift_a_freeze_nor_hide_a_required_policy() {
    let mesh = Mesh::of(1);
    let [team, monitor] =
        ["team --role deploy --project app", "monitor --role deploy"].map(|it| mesh.laptop(it));
    mesh.run(&format!("policy default pace rules --required -p app --settings {NO_INCIDENT}")).ok();
    mesh.dir.write(
        "rules.wasm",
        wasi::answering(json!({"action": "advance", "slots": 9, "reason": ""})),
    );
    mesh.run("policy add rules.wasm").exits(6).says("would hide it");
    monitor.run("fact set incident on").ok();
    team.may_not("fact rm incident");
    team.may_not("fact set incident off -p other");
    team.run("fact set incident off -p app").ok();
    monitor.run("fact set incident off -p app").ok();
    monitor.run("fact rm incident -p app").ok();
    team.run("fact set incident off -p app").ok();
    write(&mesh, "v1", &with(json!({"pace": "./rules.wasm"}), 1));
    mesh.run("deploy compose.yaml --detach").ok();
    until_waiting(&mesh, "Incident");
    mesh.run("deploy compose.yaml -p other").ok();
    mesh.run("policy ls").says("pace (required in app)");
    assert!(
        !mesh
            .laptop("third --role read --project third")
            .run("policy ls --json")
            .ok()
            .stdout
            .contains("Incident")
    );
    mesh.run("policy default pace deploy-window")
        .ok()
        .says("replaced the required pace policy rules");
    until("both projects", || versions(&mesh).len() == 2);
    mesh.run("deploy compose.yaml -p third").ok().says("default (deploy-window) is not asked");
}

#[test]
fn a_rollout_waits_for_a_second_person_each_time() {
    let (mesh, receiver) = (Mesh::of(1), Receiver::start());
    let lead = mesh.laptop("lead --role deploy --project app");
    mesh.run(&format!("webhook add chat {}", receiver.url)).ok();
    mesh.run(r#"policy default pace approval --required --settings {"others":true}"#).ok();
    for (version, before) in [("v1", &[][..]), ("v2", &["v1"])] {
        write(&mesh, version, &with(json!({"pace": "builtin"}), 1));
        let deploy = mesh.spawn("deploy compose.yaml");
        until_waiting(&mesh, "`meshnode rollout approve app/web`: The rollout has 0 of 1");
        mesh.run("rollout approve web").ok();
        mesh.run("rollout resume web --detach").ok();
        until_waiting(&mesh, "0 of 1 approvals, not counting");
        mesh.run("ls").says("awaits approval");
        assert_eq!(versions(&mesh), before);
        lead.run("rollout approve -p app").ok();
        deploy.finish().ok();
        mesh.run("rollout status web").says("credential:lead");
    }
    receiver.until_told("approval-needed", "revision 2 needs `meshnode rollout approve`");
    assert_eq!(receiver.kinds(), ["approval-needed"; 2]);
    lead.run("rollout approve web").exits(6).says("no rollout to approve");
    mesh.run("rollout undo web").ok();
}

#[test]
fn nothing_runs_a_revision_that_has_not_been_approved() {
    let mesh = Mesh::of(1);
    let [team, lead] =
        ["team", "lead"].map(|it| mesh.laptop(&format!("{it} --role deploy --allow processes")));
    mesh.deploy("v1", "", &json!({})).ok();
    mesh.run(r#"policy default pace approval --required --settings {"others":true}"#).ok();
    let job = mesh.service("job", "", json!({"x-mesh": {"schedule": "@yearly"}}));
    mesh.compose(
        json!({"web": mesh.service("v2", "", json!({"environment": {"V": "2"}})), "job": job}),
    );
    team.run("deploy compose.yaml --detach").ok();
    until_waiting(&mesh, "0 of 1");
    assert_eq!(mesh.run("run web -- printenv V").stdout, "");
    mesh.run("run job").exits(6).says("has not started yet");
    mesh.run("trigger job --detach");

    // Someone else's restart does not make it theirs.
    lead.run("rollout restart web --detach").ok();
    team.run("rollout approve web").ok();
    until_waiting(&mesh, "not counting credential:lead or credential:team");

    // Nor does a release that fails roll back to it, or to a first revision that was held.
    mesh.run("rollout undo web --to 2 --detach").ok();
    mesh.compose(json!({"new": mesh.service("v2", "", json!({}))}));
    mesh.run("deploy compose.yaml --detach").ok();
    let (next, bad) =
        (mesh.service("v3", "", json!({})), mesh.service("v1", "crash", json!({"restart": "no"})));
    mesh.compose(json!({"bad": bad, "new": next, "web": next}));
    mesh.run("deploy compose.yaml --atomic --detach").ok();
    lead.run("rollout approve bad").ok();
    for service in ["web", "new"] {
        until("the rollback", || {
            mesh.json(&format!("rollout status {service}"))["state"] == "rolled-back"
        });
    }
    assert!(mesh.journal().iter().all(|it| it.version == "v1"));
}

#[test]
fn a_revision_that_was_deployed_with_no_replicas_does_not_start_in_a_freeze() {
    let mesh = Mesh::of(1);
    mesh.run(&format!("policy default pace rules --required --settings {NO_INCIDENT}")).ok();
    mesh.deploy("v1", "", &with(json!({}), 0)).ok();
    mesh.run("fact set incident on").ok();
    mesh.run("scale web=1 --detach").ok();
    until_waiting(&mesh, "Incident");
    assert_eq!(versions(&mesh), [""; 0]);
    mesh.run("fact rm incident").ok();
    until("its task", || versions(&mesh) == ["v1"]);
}

#[test]
fn a_held_job_keeps_the_revision_that_was_last_rolled_out_though_that_has_not_run() {
    let mesh = Mesh::of(1);
    mesh.run(&format!("policy default pace rules --required --settings {NO_INCIDENT}")).ok();
    let write = |version| {
        write(
            &mesh,
            version,
            &json!({
                "command": ["echo", version],
                "healthcheck": {"disable": true},
                "x-mesh": {"schedule": "@yearly"},
            }),
        )
    };
    for version in ["v1", "v2"] {
        write(version);
        mesh.run("deploy compose.yaml").ok();
    }
    mesh.run("fact set incident on").ok();
    write("v3");
    mesh.run("deploy compose.yaml --detach").ok();
    mesh.run("run web").ok().says("v2");
    mesh.run("rollout undo -p app").ok();
    mesh.run("trigger web").ok();
    mesh.run("logs web").says("v2");
}

#[test]
fn each_policy_keeps_its_own_memo_and_a_failing_one_is_not_outvoted() {
    let mesh = Mesh::of(1);
    for (name, slots) in [("a", 2), ("b", 1)] {
        let answer = json!({"action": "advance", "slots": slots, "reason": "", "memo": name});
        mesh.dir.write(&format!("{name}.wasm"), wasi::answering(answer));
    }
    mesh.dir.write("quiet.wasm", wasi::answering(json!({"action": "abstain"})));
    mesh.dir.write("trap.wasm", wasi::command("unreachable", ""));
    let keys = with(json!({"pace": ["./a.wasm", "./b.wasm", "./quiet.wasm"]}), 2);
    ["v1", "v2"].iter().for_each(|version| _ = mesh.deploy(version, "", &keys).ok());
    let decision = latest(&mesh, "pace");
    let memos = decision["answers"].as_array().unwrap().iter().map(|it| it["memo"].clone());
    assert_eq!(
        (Value::from_iter(memos), &decision["policy"]),
        (json!(["a", "b", null]), &json!("b.wasm"))
    );
    mesh.deploy("v3", "", &with(json!({"pace": "./quiet.wasm"}), 2)).ok();
    assert_eq!(latest(&mesh, "pace")["policy"], "builtin");
    mesh.deploy("v4", "", &with(json!({"pace": ["./a.wasm", "./trap.wasm"]}), 2))
        .exits(4)
        .says("policy trap.wasm failed");
}

#[test]
fn wrong_settings_are_refused_when_they_are_given() {
    let mesh = Mesh::of(1);
    mesh.dir
        .write("picky.wasm", wasi::answering(json!({"action": "invalid", "reason": "no colour"})));
    for (policies, expected) in [
        (json!({"pace": {"module": "canary", "settings": {"step": [5]}}}), "unknown field `step`"),
        (
            json!({"judge": {"module": "regression-guard", "settings": {"warm_up": "30s"}}}),
            "`warm_up`: invalid type",
        ),
        (json!({"pace": {"module": "./picky.wasm", "settings": {"a": 1}}}), "no colour"),
        (
            json!({"on-failure": rules(json!([{"if": "exit_code == 78", "action": "abort"}]))}),
            "rule 1: `if: exit_code == 78`: unknown field `exit_code`",
        ),
        (json!({"on-failure": rules(json!([{"action": "hold"}]))}), "has no action `hold`"),
    ] {
        write(&mesh, "v1", &with(policies, 1));
        for command in ["check compose.yaml", "deploy compose.yaml"] {
            mesh.run(command).exits(2).says("app/web").says(expected);
        }
    }
    let typo = r#"{"rules":[{"if":"extra.project.after.memory>1","action":"deny"}]}"#;
    mesh.run(&format!("policy default admit rules --settings {typo}"))
        .exits(2)
        .says("unknown field `memory`");
    assert_eq!(mesh.list("ls"), [Value::Null; 0]);
}

#[test]
fn a_quota_counts_the_whole_project_and_a_denied_new_service_leaves_an_event() {
    let mesh = Mesh::of(1);
    let settings = json!({"rules": [{
        "if": "extra.operation!='suspend'&&extra.project.after.reserved_memory_bytes>3*1024*1024",
        "action": "deny",
        "reason": "Quota",
    }]});
    mesh.run(&format!("policy default admit rules --settings {settings}")).ok();
    let sized = |replicas: u32| {
        let resources = json!({"reservations": {"memory": "1M"}});
        mesh.service("v1", "", json!({"deploy": {"replicas": replicas, "resources": resources}}))
    };
    mesh.compose(json!({"web": sized(2)}));
    mesh.run("deploy compose.yaml").ok();
    mesh.compose(json!({"other": sized(2)}));
    mesh.run("deploy compose.yaml").exits(6).says("Quota");
    mesh.run("events").says("app/other: the service was not created");
    mesh.run("scale web=4").exits(6);
    mesh.run("suspend web").ok();
    mesh.run("deploy compose.yaml").ok();
    mesh.run("resume web").exits(6).says("Quota");

    // New slots get the stable revision while a smaller one waits.
    let paused = with(json!({"pace": rules(json!([{"action": "pause"}]))}), 2);
    mesh.compose(json!({"other": mesh.service("v2", "", paused)}));
    mesh.run("deploy compose.yaml").exits(4);
    mesh.run("scale other=4").exits(6).says("Quota");
}

#[test]
fn a_replaced_module_can_be_put_back() {
    let mesh = Mesh::of(1);
    let add = |reason| {
        mesh.dir.write("mine.wasm", wasi::answering(json!({"action": "abort", "reason": reason})));
        mesh.json("policy add mine.wasm")["digest"].clone()
    };
    let listed = || mesh.list("policy ls").into_iter().find(|it| it["name"] == "mine").unwrap();
    let first = add("one");
    mesh.run("policy undo mine").exits(1).says("no earlier module");
    let second = add("two");
    mesh.run("policy undo mine").ok();
    let it = listed();
    assert_eq!([&it["digest"], &it["previous_digest"]], [&first, &second]);
    assert_eq!(it["hooks"].as_array().unwrap().len(), mesh_core::policy::Hook::ALL.len());
}

#[test]
fn rebalancing_and_a_drains_preview_ask_the_placement_policy() {
    let mesh = Mesh::of(3);
    let on =
        |node| with(json!({"placement": rules(json!([{"action": "place", "node": node}]))}), 2);
    let nodes = || Vec::from_iter(mesh.alive().into_iter().map(|it| it.node));
    mesh.deploy("v1", "", &on("n1")).ok();
    let extra = latest(&mesh, "placement")["question"]["context"]["extra"].clone();
    let extra: Value = serde_json::from_str(extra.as_str().unwrap()).unwrap();
    assert!(extra["nodes"]["n0"]["services"].is_object());
    assert!(
        extra["nodes"]
            .as_object()
            .unwrap()
            .values()
            .any(|it| it["load"]["available_memory_bytes"].as_u64() > Some(0))
    );
    mesh.run("rebalance web").ok();
    assert_eq!(nodes(), ["n1"; 2]);
    mesh.deploy("v1", "", &on("n2")).ok();
    let steps = mesh.list("node drain n1 --dry-run");
    assert_eq!(Value::from_iter(steps.iter().map(|it| it["node"].clone())), json!(["n2", "n2"]));
    mesh.run("rebalance web").ok();
    assert_eq!(nodes(), ["n2"; 2]);
}
