//! A task that had data never starts on empty or older data, unless a person asked for exactly
//! that.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// It marks what it finds in its volume.
const READER: &str = "mark has=$(cat data/orders 2>/dev/null)";

fn write_file(mesh: &Mesh, extra: Value) {
    let mut keys = json!({"volumes": ["data:data"]});
    overlay(&mut keys, extra);
    let file =
        json!({"services": {"db": mesh.service("v1", READER, keys)}, "volumes": {"data": {}}});
    mesh.dir.write("compose.yaml", file.to_string());
}

/// Returns its node, which has order 1.
fn deploy(mesh: &Mesh, extra: Value) -> usize {
    write_file(mesh, extra);
    mesh.run("deploy compose.yaml").ok();
    mesh.exec("db", "echo 1 >data/orders").ok();
    number(&mesh.list("ps")[0]["node"])
}

/// What each task has found, in order.
fn found(mesh: &Mesh) -> Vec<String> {
    mesh.journal().iter().filter_map(|it| Some(it.event.strip_prefix("has=")?.to_owned())).collect()
}

fn until_lost(mesh: &Mesh, node: usize) {
    until("it is lost", || mesh.node(node)["state"] == "lost");
}

/// The first node keeps a copy with order 1. The second has order 2, and is dead.
fn moved_and_lost() -> (Mesh, [usize; 3]) {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    let first = deploy(&mesh, json!({}));
    let [second, third] = [1, 2].map(|step| (first + step) % 3);
    mesh.run(&format!("volume move app_data n{second}")).ok();
    mesh.exec("db", "echo 2 >data/orders").ok();
    mesh.run("volume export app_data saved.tar").ok();
    mesh.kill_host(second);
    until_lost(&mesh, second);
    (mesh, [first, second, third])
}

fn assert_waits(mesh: &Mesh) {
    until("it waits for its data", || {
        mesh.run("why db").stdout.contains("which has the data of db.1")
    });
    assert_eq!(mesh.alive(), []);
}

#[test]
fn a_forced_removal_leaves_the_slot_waiting_until_an_older_copy_is_chosen_knowing_its_age() {
    let (mesh, [first, second, third]) = moved_and_lost();
    let removed = mesh.run(&format!("node rm --force n{second}")).ok();
    removed.says(&format!("the copy on n{first}")).says("last written").says("--discard-volumes");
    assert_waits(&mesh);
    assert_eq!(mesh.list("volume ls")[0]["lost"], true);

    // Nothing else starts it either, or waits for ever.
    mesh.run("rollout restart db").exits(4);
    mesh.run("run db -- true").exits(6);
    mesh.run("volume rm --unused app_data").exits(6).says("all that is left");
    mesh.run("rm db").ok();
    mesh.run("deploy compose.yaml").exits(4).says("has the data of db.1");
    assert_waits(&mesh);

    mesh.run(&format!("volume use app_data n{third}")).exits(6).says("no copy");
    mesh.run(&format!("volume use app_data n{first} --empty"))
        .exits(6)
        .says("would not start empty");
    mesh.run(&format!("volume use app_data n{first}")).exits(6).says("last written");
    mesh.run(&format!("volume use app_data n{first} --accept-data-loss")).ok().says("last written");
    until("it has started", || found(&mesh) == ["", "1", "1"]);
    mesh.run(&format!("node rm --force n{second} --discard-volumes")).exits(1).says("no node");
}

#[test]
fn discarding_a_nodes_volumes_says_what_each_starts_on() {
    let (mesh, [first, second, _]) = moved_and_lost();
    let removed = mesh.run(&format!("node rm --force n{second} --discard-volumes")).ok();
    removed.says(&format!("goes back to the copy on n{first}")).says("last written");
    until("it has started", || found(&mesh) == ["", "1", "1"]);
}

#[test]
fn a_removed_nodes_data_is_discarded_once_and_the_node_that_took_its_name_stays() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    let home = deploy(&mesh, json!({}));
    let address = mesh.address(home);
    mesh.kill_host(home);
    until_lost(&mesh, home);
    mesh.run(&format!("node rm n{home}")).exits(6).says("bring the node back");
    mesh.run(&format!("node rm --force n{home}")).ok();
    mesh.dir.shell(&format!("rm -r n{home}"));
    mesh.join_anew(home, &address);
    until("it has joined", || mesh.nodes().len() == 3);
    assert_waits(&mesh);

    let discard = format!("node rm --force n{home} --discard-volumes");
    mesh.run(&discard).ok().says("starts empty").says("the new node of that name is unchanged");
    until("it has started", || found(&mesh) == ["", ""]);
    mesh.run(&discard).exits(6).says("give its id");
    assert_eq!(mesh.node(home)["availability"], "active");
}

#[test]
fn a_node_that_was_removed_while_it_was_down_learns_that_and_keeps_its_volume() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    let home = deploy(&mesh, json!({}));
    mesh.kill_host(home);
    mesh.run(&format!("node rm --force n{home}")).ok();
    mesh.launch(home, "");
    until("it has ended", || !is_alive(mesh.pid(home)));
    assert!(mesh.log(home).contains("has been removed from the mesh"));
    assert_eq!(mesh.dir.read(&format!("n{home}/volumes/app_data/orders")), "1\n");
}

#[test]
fn data_can_be_discarded_after_its_node_was_removed() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    std::fs::create_dir(mesh.dir.path("logs")).unwrap();
    let home = deploy(&mesh, json!({"volumes": ["data:data", "${DIR}/logs:logs"]}));
    mesh.kill_host(home);
    mesh.run(&format!("node rm --force n{home}")).ok().says("was only on");
    assert_waits(&mesh);
    mesh.run(&format!("node rm --force n{home} --discard-volumes")).ok().says("starts empty");
    until("it has started", || found(&mesh) == ["", ""]);
}

#[test]
fn an_import_replaces_a_lost_home_whose_copy_is_set_aside_when_it_returns() {
    let (mut mesh, [first, second, third]) = moved_and_lost();
    mesh.dir.write(&format!("n{second}/volumes/app_data/orders"), "3");
    mesh.run("why db").says("meshnode volume import app_data");
    mesh.run("volume import app_data saved.tar").ok();
    until("it has started", || found(&mesh) == ["", "1", "2"]);
    assert_eq!(mesh.alive()[0].node, format!("n{third}"));

    mesh.start(second, "");
    until("its old task is forgotten", || mesh.list("ps").len() == 1);
    assert_eq!(mesh.list("volume ls")[0]["unused_copies"].as_array().unwrap().len(), 2);
    mesh.run(&format!("volume move app_data n{second}"))
        .exits(6)
        .says("other data")
        .says("last written");
    let orders = |node| mesh.dir.read(&format!("n{node}/volumes/app_data/orders"));
    assert_eq!((orders(first), orders(second), found(&mesh).len()), ("1\n".into(), "3".into(), 3));
}

#[test]
fn a_deploy_asks_which_of_two_nodes_has_the_right_data() {
    let mesh = Mesh::of(3);
    mesh.dir.shell(
        "mkdir n0/volumes/app_data n1/volumes/app_data n2/volumes/app_data; \
        echo 7 >n1/volumes/app_data/orders; echo 8 >n2/volumes/app_data/orders",
    );
    write_file(&mesh, json!({}));
    for command in ["deploy compose.yaml --dry-run", "deploy compose.yaml"] {
        let asked = mesh.run(command).exits(6).says("the copy on n1").says("the copy on n2");
        assert!(!asked.says("meshnode volume use app_data").stderr.contains("on n0"));
    }
    mesh.run("volume use app_data n2").ok();
    mesh.run("deploy compose.yaml").ok();
    assert_eq!(found(&mesh), ["8"]);
}

#[test]
fn a_deploy_takes_the_one_copy_that_is_not_empty() {
    let mesh = Mesh::of(3);
    mesh.dir.shell("mkdir n0/volumes/app_data n1/volumes/app_data n2/volumes/app_data");
    write_file(&mesh, json!({}));
    mesh.dir.write("n1/volumes/app_data/orders", "7");
    mesh.run("deploy compose.yaml").ok();
    assert_eq!(
        (found(&mesh), &mesh.list("volume ls")[0]["unused_copies"]),
        (vec!["7".into()], &json!([]))
    );
}

#[test]
fn a_volume_that_a_silent_node_may_have_is_made_anew_only_on_request() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    mesh.kill_host(2);
    until_lost(&mesh, 2);
    write_file(&mesh, json!({}));
    mesh.run("deploy compose.yaml").exits(6).says("n2 did not say whether it has volume app_data");
    mesh.run("deploy compose.yaml --create-volumes").ok();
    mesh.run("deploy compose.yaml").ok();
}

#[test]
fn a_volume_that_was_deleted_from_its_home_is_not_made_anew_unasked() {
    let mesh = Mesh::of(1);
    deploy(&mesh, json!({}));
    mesh.run("suspend db").ok();
    mesh.dir.shell("rm -r n0/volumes/app_data");
    mesh.run("resume db --detach").ok();
    until("it says so", || mesh.run("why db").stdout.contains("is no longer there"));
    assert_eq!(found(&mesh).len(), 1);
    mesh.run("volume use app_data n0 --empty").ok();
    until("it has started", || found(&mesh) == ["", ""]);

    for command in ["rm db", "volume rm app_data", "deploy compose.yaml"] {
        mesh.run(command).ok();
    }
}

#[test]
fn a_catalog_from_before_a_move_starts_no_task_on_the_copy_that_was_left_behind() {
    let mut mesh = Mesh::of(1);
    deploy(&mesh, json!({}));
    mesh.stop_daemon(0, Signal::SIGTERM);
    mesh.dir.shell("cp n0/catalog.redb saved");
    mesh.start(0, "");
    mesh.grow("");
    mesh.run("volume move app_data n1").ok();
    mesh.exec("db", "echo 2 >data/orders").ok();
    until("the first node has noted it", || {
        mesh.dir.path("n0/volume-notes/left-behind/app_data").exists()
    });
    (0..2).for_each(|node| mesh.kill_host(node));
    mesh.dir.shell("cp saved n0/catalog.redb");
    mesh.start(0, "");
    until("it says so", || mesh.run("why db").stdout.contains("is out of date"));
    assert_eq!(found(&mesh), ["", "1"]);
}

#[test]
fn a_task_waits_for_its_data_when_the_policy_that_may_move_it_fails() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    mesh.dir.write("trap.wasm", wasi::command("unreachable", ""));
    let keys = json!({"reschedule": "always", "policies": {"on-node-lost": "./trap.wasm"}});
    let home = deploy(&mesh, json!({"x-mesh": keys}));
    mesh.kill_host(home);
    until("it is overruled", || mesh.run("why db").stdout.contains("the task waits for its data"));
    mesh.run("suspend db --detach").ok();
    until("its task is to stop", || !mesh.run("why db").stdout.contains("has its data"));
    mesh.run("resume db --detach").ok();
    assert_waits(&mesh);
    mesh.run(&format!("node rm --force n{home}")).ok();
    assert_waits(&mesh);

    // With no policy, the file alone decides.
    write_file(&mesh, json!({"x-mesh": {"reschedule": "always"}}));
    mesh.run("deploy compose.yaml --detach").ok();
    until("it has started", || found(&mesh) == ["", ""]);
}

#[test]
#[ignore = "needs the binary of release 2 in RELEASE_2"]
fn a_mesh_of_release_2_rises_to_wait_for_the_data_of_a_node_that_was_never_upgraded() {
    let mut mesh = Mesh::empty(None);
    mesh.dir.program = std::env::var_os("RELEASE_2").unwrap().into();
    mesh.populate(3, "--failure-timeout 2s");
    let home = deploy(&mesh, json!({}));
    [1, 2].into_iter().for_each(|step| mesh.restart_as((home + step) % 3, &this_build()));
    mesh.dir.program = this_build();
    mesh.kill_host(home);
    until_lost(&mesh, home);
    mesh.run(&format!("node rm --force n{home}")).ok().says("raised the mesh to format 3");
    assert_waits(&mesh);
}
