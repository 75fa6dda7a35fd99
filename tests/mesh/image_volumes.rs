//! A volume that only the image declares is local data like any other.

use serde_json::{Value, json};

use crate::harness::*;

const FLAGS: &str = "--failure-timeout 3s";

fn deploy(mesh: &Mesh, version: &str, extra: Value) -> Finished {
    let mut keys = json!({"image": "db", "deploy": {"update_config": {"order": "start-first"}}});
    overlay(&mut keys, extra);
    mesh.deploy_container(version, "", &keys).ok()
}

/// Returns the node that has the data.
fn deploy_with_data(mesh: &Mesh) -> usize {
    (0..3).for_each(|host| mesh.import(host, "busybox", "db", &["VOLUME /data"]));
    deploy(mesh, "v1", json!({}));
    mesh.exec("web", "echo 1 >/data/orders").ok();
    number(&mesh.list("ps")[0]["node"])
}

fn assert_stays_when_lost(mesh: &mut Mesh, node: usize) {
    let starts = |mesh: &Mesh| mesh.journal().iter().filter(|it| it.event == "start").count();
    let before = starts(mesh);
    mesh.kill_host(node);
    until("it stays", || {
        mesh.run("why web").stdout.contains("stay: The task has data on its node")
    });
    mesh.run("why web").says("x-mesh.disposable");
    assert_eq!(starts(mesh), before);
}

#[test]
#[ignore = "needs root and Docker"]
fn it_is_listed_and_moved_and_holds_its_slot_until_the_file_calls_it_disposable() {
    let mut mesh = Mesh::with_engines(3, FLAGS);
    let first = deploy_with_data(&mesh);
    let volume = mesh.list("volume ls").remove(0);
    assert_eq!(
        (&volume["nodes"], &volume["used_by"]),
        (&json!([format!("n{first}")]), &json!(["app/web"]))
    );
    deploy(&mesh, "v1", json!({})).says("unchanged");
    deploy(&mesh, "v2", json!({}));
    assert!(mesh.when("exit", "v1") < mesh.when("start", "v2"));
    mesh.run("rollout undo web").ok();

    mesh.run(&format!("node drain n{first}")).exits(4).says("meshnode volume move app_web_");
    mesh.run(&format!("node rm n{first}")).exits(6).says("holds the local data");
    mesh.run(&format!("node drain n{first} --move-volumes")).ok();
    mesh.run(&format!("node activate n{first}")).ok();
    assert_eq!(mesh.exec("web", "cat /data/orders").ok().stdout, "1\n");

    let second = number(&mesh.list("ps")[0]["node"]);
    assert_stays_when_lost(&mut mesh, second);
    let keys = json!({"image": "db", "x-mesh": {"disposable": ["/data/"]}});
    mesh.compose(json!({"web": mesh.container("v1", "", keys)}));
    mesh.run("deploy compose.yaml --detach").ok();
    until("it runs elsewhere", || mesh.list("ps").iter().any(|it| it["state"] == "running"));
    mesh.run("why web").says("/data is listed under `x-mesh.disposable`");
}

#[test]
#[ignore = "needs root, Docker, and the binary of release 2 in RELEASE_2"]
fn a_task_that_release_2_started_stays_with_it_before_the_format_is_raised() {
    let mut mesh = Mesh::engines_alone(3);
    mesh.dir.program = std::env::var_os("RELEASE_2").unwrap().into();
    mesh.populate(3, FLAGS);
    let home = deploy_with_data(&mesh);
    let format = mesh.json("settings get format");
    (0..3).for_each(|node| mesh.restart_as(node, &this_build()));
    mesh.dir.program = this_build();
    until("it is known", || mesh.run("why web").stdout.contains("settings set format 3"));
    mesh.run(&format!("node drain n{home}")).exits(4);
    mesh.run(&format!("node rm n{home}")).exits(6).says("holds the local data");
    mesh.run(&format!("node activate n{home}")).ok();
    assert_eq!(mesh.json("settings get format"), format);

    mesh.run("settings set format 3").ok();
    until("it is listed", || mesh.list("volume ls").len() == 1);
    assert_stays_when_lost(&mut mesh, home);
}
