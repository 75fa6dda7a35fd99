//! Rotating a secret, and restarting one slot.

use serde_json::{Value, json};

use crate::harness::*;

fn write_file(mesh: &Mesh, version: &str, mut extra: Value) {
    overlay(&mut extra, json!({"secrets": ["key"]}));
    let web = mesh.service(version, "mark key=$(cat key)", extra);
    let file = json!({"services": {"web": web}, "secrets": {"key": {"external": true}}});
    mesh.dir.write("compose.yaml", file.to_string());
}

fn deploy(mesh: &Mesh, version: &str, extra: Value) -> Finished {
    write_file(mesh, version, extra);
    mesh.run("deploy compose.yaml")
}

fn set(mesh: &Mesh, content: &str, flags: &str) -> Finished {
    mesh.dir.write("content", content);
    mesh.run(&format!("secret set key content {flags}"))
}

/// Each live task's version, with the secret that it read.
fn running(mesh: &Mesh) -> Vec<String> {
    let read =
        mesh.journal().into_iter().filter(|it| it.event.starts_with("key=") && is_alive(it.pid));
    let mut all: Vec<_> = read.map(|it| format!("{} {}", it.version, it.event)).collect();
    all.sort();
    all
}

#[test]
fn going_back_to_an_outdated_secret_says_so_and_a_flag_takes_the_current_one() {
    let mesh = Mesh::of(1);
    set(&mesh, "old", "").ok();
    deploy(&mesh, "v1", json!({})).ok();
    deploy(&mesh, "v2", json!({})).ok();
    set(&mesh, "new", "--dry-run").ok().says("app/web: would update to revision 3");
    assert_eq!(running(&mesh), ["v2 key=old"]);
    set(&mesh, "new", "").ok();
    assert_eq!(mesh.list("secret ls")[0]["behind"], json!([]));

    mesh.run("rollout undo web --to 1").ok().says("outdated secret: key").says("--current-secrets");
    assert_eq!(mesh.list("secret ls")[0]["behind"], json!(["app/web"]));
    mesh.run("rollout restart web").ok().says("outdated secret: key");
    for command in ["restart web", "undo web --to 1"] {
        let done = mesh.run(&format!("rollout {command} --current-secrets")).ok();
        assert!(!done.stderr.contains("outdated"));
        assert_eq!(running(&mesh), ["v1 key=new"]);
    }
    assert_eq!(mesh.list("secret ls")[0]["behind"], json!([]));
}

#[test]
fn one_slot_is_restarted_alone_and_in_the_order_of_an_update() {
    let mesh = Mesh::of(2);
    mesh.deploy(
        "v1",
        "",
        &json!({"scale": 3, "deploy": {"update_config": {"order": "start-first"}}}),
    )
    .ok();
    let before = mesh.alive();
    mesh.run("rollout restart web.2").ok();
    let same: Vec<_> = mesh.alive().iter().zip(&before).map(|(new, old)| new == old).collect();
    assert_eq!(same, [true, false, true]);
    let events: Vec<_> = mesh.journal().into_iter().skip(3).map(|it| it.event).collect();
    assert_eq!(events, ["start", "signalled", "exit"]);
    assert_eq!(mesh.list("rollout history web").len(), 1);
    mesh.run("rollout restart web.4").exits(1).says("no slot 4");
}
