//! `x-mesh.replication: redis`, and the same commands as a recipe of the file's own.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn deploy(mesh: &Mesh, replication: Value, extra: Value) -> Finished {
    let mut service = json!({
        "runtime": "process",
        "command": ["redis-server", "--dir", "data", "--save", "", "--requirepass", "secret",
            "--repl-diskless-sync-delay", "0"],
        "ports": ["16379:6379"],
        "volumes": ["db:data"],
        "deploy": {"replicas": 3, "update_config": {"monitor": "0s"}},
        "x-mesh": {"replication": replication},
    });
    overlay(&mut service, extra);
    let file = json!({"services": {"db": service}, "volumes": {"db": {}}});
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml")
}

fn redis(mesh: &Mesh, commands: &str) -> String {
    let address = Network::address(mesh.via);
    let script =
        format!("printf '{commands}' | REDISCLI_AUTH=secret redis-cli -h {address} -p 16379");
    mesh.shell(mesh.via, &script).stdout
}

#[test]
#[ignore = "needs root and Redis"]
fn a_primary_that_restarts_empty_never_wipes_its_replicas() {
    let mut mesh = Mesh::on_hosts(3, "");
    let explain = Explain(&mesh);
    deploy(&mesh, "redis".into(), json!({})).ok();
    assert_eq!(redis(&mesh, "set item tea\nwait 2 0"), "OK\n2\n");

    let first = mesh.primary();
    signal(first["pid"].as_i64().unwrap() as i32, Signal::SIGKILL);
    until("another is the primary", || mesh.primary()["slot"] != first["slot"]);
    mesh.until_copies(3);
    assert_eq!(redis(&mesh, "get item"), "tea\n");

    mesh.run("switchover db 1").ok();
    mesh.until_copies(3);
    mesh.run("rollout restart db").ok();
    assert_eq!(redis(&mesh, "get item\nset item jam\nwait 2 0"), "tea\nOK\n2\n");
    assert!(mesh.list("volume ls").iter().all(|it| it["unused_copies"] == json!([])));
    drop(explain);

    // A primary that is cut off may have acknowledged writes of its own.
    let (old, slot) = (mesh.primary_host(), mesh.primary()["slot"].clone());
    mesh.network().cut(old);
    mesh.via = old;
    assert_eq!(redis(&mesh, "set item lost\nsave"), "OK\nOK\n");
    mesh.via = (old + 1) % 3;
    until("another is the primary", || mesh.primary()["slot"] != slot);
    mesh.network().heal(old);
    mesh.until_copies(3);
    assert_eq!(redis(&mesh, "get item"), "jam\n");
    mesh.dir.shell(&format!("grep -q lost n{old}/volumes/*.diverged-*/dump.rdb"));
}

#[test]
#[ignore = "needs root and Redis"]
fn a_recipe_of_the_files_own_is_run_like_a_shipped_one_and_its_policy_elects() {
    let mesh = Mesh::on_hosts(3, "");
    let _explain = Explain(&mesh);
    mesh.dir.write("recipe.sh", include_str!("../../node/src/agent/recipe/redis.sh"));
    let script = mesh.dir.path("recipe.sh");
    let keys = ["start", "position", "fence", "promote", "follow"].map(|it| (it, it));
    let commands = keys.into_iter().chain([("rejoin", "follow")]);
    let recipe = Value::from_iter(commands.map(|(key, step)| (key, json!(["sh", script, step]))));
    let elect = |answer: Value| {
        mesh.dir.write("elect.wasm", wasi::answering(answer));
        let policies = json!({"x-mesh": {"policies": {"elect": "./elect.wasm"}}});
        deploy(&mesh, recipe.clone(), policies).ok();
        mesh.until_copies(3);
    };
    elect(json!({"action": "promote", "slot": 3, "reason": "the fastest disk"}));
    assert_eq!(redis(&mesh, "set item tea"), "OK\n");
    mesh.run("switchover db").ok().says("the primary is db.3");
    mesh.until_copies(3);
    // Slot 3 is no candidate now, so `builtin` answers.
    mesh.run("switchover db").ok();
    mesh.run("why db").says("the fastest disk").says("slot 3 is not among the candidates");

    elect(json!({"action": "wait", "reason": "not during the sale"}));
    mesh.run("switchover db --timeout 1s").exits(5).says("as the elect policy asked");
    mesh.run("switchover db db.3").ok();
    assert_eq!(redis(&mesh, "get item"), "tea\n");
    mesh.run("policy replay elect.wasm db").ok().says("not during the sale");
}

#[test]
#[ignore = "needs root and Redis"]
fn all_copies_sleep_and_a_connection_wakes_them_with_their_data() {
    let mesh = Mesh::on_hosts(3, "");
    let _explain = Explain(&mesh);
    let command = "redis-server --dir data --appendonly yes --requirepass secret \
                   --repl-diskless-sync-delay 0";
    let extra = json!({"command": command, "x-mesh": {"sleep_after": "2s"}});
    deploy(&mesh, "redis".into(), extra).ok();
    assert_eq!(redis(&mesh, "set item tea\nwait 2 0"), "OK\n2\n");
    for _ in 0..2 {
        until("it sleeps", || mesh.state("app/db") == "sleeping" && mesh.list("ps").is_empty());
        assert_eq!(redis(&mesh, "get item\nset other jam\nwait 2 0"), "tea\nOK\n2\n");
    }
    assert!(mesh.list("volume ls").iter().all(|it| it["unused_copies"] == json!([])));
}
