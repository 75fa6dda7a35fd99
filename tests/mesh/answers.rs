//! What meshnode says is true, and what it does is what was meant.

use serde_json::{Value, json};

use crate::harness::{wasi::command, *};

fn column(rows: &[Value], key: &str) -> Value {
    rows.iter().map(|row| row[key].clone()).collect()
}

#[test]
fn why_leads_with_a_task_that_fails_after_its_rollout_and_an_event_tells_of_it() {
    let mesh = Mesh::of(1);
    let prelude = r#"touch ready; await broken; echo "no such key" >&2; exit 78"#;
    mesh.deploy("v1", "", &json!({})).ok();
    mesh.deploy("v2", prelude, &json!({"deploy": {"restart_policy": {"delay": "1h"}}})).ok();
    mesh.dir.write("broken", "");
    until("there is an event", || mesh.run("events").stdout.contains("exited with status 78"));
    let why = mesh
        .run("why web")
        .ok()
        .says("log | no such key")
        .says("revision 2: pace by builtin")
        .stdout;
    let first = Vec::from_iter(why.lines().take(2));
    assert!(first[0] == "health: down" && first[1].ends_with("exited with status 78"), "{why}");
    assert!(!why.contains("not waiting for anything"), "{why}");
}

#[test]
fn after_a_failed_migration_the_listings_show_what_runs_and_undo_does_not_migrate_again() {
    let mesh = Mesh::of(1);
    let deploy = |version, prelude| {
        let needs =
            json!({"depends_on": {"migrate": {"condition": "service_completed_successfully"}}});
        let migrate = mesh.service(version, prelude, json!({}));
        mesh.compose(json!({"migrate": migrate, "web": mesh.service(version, "", needs)}));
        mesh.run("deploy compose.yaml")
    };
    deploy("v1", "exit 0").ok();
    deploy("v2", "crash").exits(4);
    assert_eq!(column(&mesh.list("ls"), "revision"), json!([2, 1]));
    assert_eq!(column(&mesh.list("rollout history web"), "current"), json!([true, false]));
    assert!(!mesh.run("why migrate").stdout.contains("undo"));
    mesh.run("rollout undo migrate").exits(6).says("--to 1");
    assert_eq!(mesh.marks("start", "v1").len(), 2);
    mesh.run("rollout undo migrate --to 1").ok();
}

#[test]
fn history_compares_with_what_ran_and_cleanup_prefers_what_worked() {
    let mesh = Mesh::of(1);
    let extra = |colour| {
        json!({
            "environment": {"COLOUR": colour},
            "deploy": {"update_config": {"failure_action": "rollback"}},
        })
    };
    for colour in ["red", "green", "blue"] {
        mesh.deploy("good", "", &extra(colour)).ok();
    }
    for version in ["a", "b", "c", "d", "e"] {
        mesh.deploy(version, "crash", &extra("blue")).exits(3);
    }
    mesh.run("rollout undo web --to 1").ok();
    mesh.deploy("other", "", &extra("red")).ok();
    let history = mesh.list("rollout history web");
    assert_eq!(column(&history, "revision"), json!([1, 2, 3, 8, 9]));
    assert_eq!(
        (&history[4]["changes"], &history[4]["compared_with"]),
        (&json!(["command"]), &json!(1))
    );
}

#[test]
fn a_number_with_a_sign_is_refused() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 3}})).ok();
    for command in ["scale web=+1", "scale web=-1", "rollout undo web --to +1"] {
        mesh.run(command).exits(2).says("not a change such as +1");
    }
    assert_eq!(mesh.alive().len(), 3);
}

#[test]
fn a_policy_from_a_file_is_listed_and_its_reason_forges_no_line() {
    let mesh = Mesh::of(1);
    mesh.dir.write(
        "guard.wasm",
        command("(call $print)", r#"{"action": "abort", "reason": "a\nforged"}"#),
    );
    let extra = json!({"x-mesh": {"policies": {"on-failure": "./guard.wasm"}}});
    mesh.deploy("v1", "", &extra).ok();
    let listed = mesh.list("policy ls").pop().unwrap();
    assert_eq!((&listed["name"], &listed["used_by"]), (&json!("guard.wasm"), &json!(["app/web"])));
    let deployed = mesh.deploy("v2", "crash", &extra).exits(4).stderr;
    until("it is logged", || mesh.log(0).contains("forged"));
    let read = ["events", "why web", "inspect web"].map(|command| mesh.run(command).stdout);
    for text in read.into_iter().chain([deployed, mesh.log(0)]) {
        assert!(text.contains("a\\nforged") && !text.contains("\nforged"), "{text}");
    }
}

#[test]
fn a_long_line_is_split_between_characters() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", r"printf '%016383dé\n%016382d€\n' 0 0", &json!({})).ok();
    let logs = eventually("it is logged", || {
        Some(mesh.run("logs web").stdout).filter(|it| it.lines().count() == 4)
    });
    assert!(logs.contains("| é") && logs.contains("| €") && !logs.contains('\u{fffd}'));
}

#[test]
fn a_process_gets_a_limit_on_open_files_that_select_can_take_unless_its_file_says_otherwise() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "", &json!({})).ok();
    assert_eq!(mesh.exec("web", "ulimit -Sn").stdout, "1024\n");
    mesh.deploy("v1", "", &json!({"ulimits": {"nofile": {"soft": 2000, "hard": 3000}}})).ok();
    assert_eq!(mesh.exec("web", "ulimit -Sn; ulimit -Hn").stdout, "2000\n3000\n");
}
