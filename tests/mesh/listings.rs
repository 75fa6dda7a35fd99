//! What listings and dry runs show.

use serde_json::json;

use crate::harness::*;

#[test]
fn listings_say_what_runs_and_can_be_narrowed_to_a_project_or_a_node() {
    let mesh = Mesh::of(2);
    let on = |node| {
        json!({
            "deploy": {"placement": {"constraints": [format!("node.hostname == {node}")]}},
        })
    };
    mesh.deploy("first", "", &on("n0")).ok();
    mesh.compose(json!({"api": mesh.service("second", "", on("n1"))}));
    mesh.run("deploy -p other compose.yaml").ok();
    for command in ["ls -p app", "ls --node n0", "ps -p app", "ps --node n0", "rollout history web"]
    {
        assert!(
            !mesh.run(command).ok().says("task.sh first").stdout.contains("second"),
            "{command}"
        );
    }
    assert!(mesh.list("ps -p other --node n0").is_empty());
    mesh.run("ps --node n9").exits(1).says("there is no node `n9`");
}

#[test]
fn a_dry_run_shows_old_and_new_values_but_the_environment_only_on_request_and_no_secret() {
    let mesh = Mesh::of(1);
    let write = |word: &str, scale: u32| {
        let environment = json!({
            "MODE": format!("mode-{scale}"),
            "DB_PASSWORD": word,
            "DB": format!("pg://me:{word}@db"),
        });
        let extra = json!({
            "scale": scale,
            "environment": environment,
            "secrets": ["note"],
            "stop_grace_period": format!("{scale}s"),
        });
        let file = json!({
            "services": {"web": mesh.service("v", "", extra)},
            "secrets": {"note": {"content": word}},
        });
        mesh.dir.write("compose.yaml", file.to_string());
    };
    write("hunter1", 1);
    mesh.run("deploy compose.yaml").ok();
    write("hunter2", 2);
    mesh.run("deploy compose.yaml --dry-run")
        .ok()
        .says("environment.MODE: (hidden) -> (hidden)")
        .says("replicas: 1 -> 2")
        .says("--show-env");
    assert!(!mesh.json("deploy compose.yaml --dry-run").to_string().contains("mode-"));
    mesh.run("deploy compose.yaml --dry-run --show-env")
        .ok()
        .says("environment.MODE: mode-1 -> mode-2")
        .says("replicas: 1 -> 2")
        .says("stop.grace: 1s -> 2s")
        .says("files.1.content: (hidden) -> (hidden)");
    assert!(!mesh.json("deploy compose.yaml --dry-run --show-env").to_string().contains("hunter"));

    mesh.run("deploy compose.yaml").ok();
    let between = |route| mesh.run(&format!("request GET {route}/web?from=1&to=2")).ok().stdout;
    assert!(!between("differences").contains("mode-"));
    let asked = between("differences-with-env");
    assert!(asked.contains("mode-1") && asked.contains("mode-2") && !asked.contains("hunter"));
}

#[test]
fn a_listing_that_takes_several_calls_to_each_node_is_whole_and_in_order() {
    let mesh = Mesh::of(2);
    let nowhere = json!({"replicas": 100, "placement": {"constraints": ["node.hostname == n9"]}});
    let names = Vec::from_iter(('a'..='l').map(String::from));
    let service = mesh.service("v", "", json!({"deploy": nowhere}));
    mesh.compose(names.iter().map(|name| (name, service.clone())).collect());
    mesh.run("deploy compose.yaml --detach").ok();
    until("every task is listed by its supervisor", || {
        let listing = mesh.run("ps --json").ok();
        let tasks: Vec<serde_json::Value> = serde_json::from_str(&listing.stdout).unwrap();
        tasks.len() == 1200 && !listing.stderr.contains("stale")
    });
    let listed = mesh.list("ls");
    assert_eq!(Vec::from_iter(listed.iter().map(|it| it["name"].as_str().unwrap())), names);
}
