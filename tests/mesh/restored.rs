//! Hosts that are restored, wiped or renumbered get back into service.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const KEEPS_DATA: &str = "[ -e data/kept ] || mark empty; touch data/kept";

/// Deploys `db`, with its volume on `n2`. Afterwards only that keeps it there.
fn deploy_with_data(mesh: &Mesh, db: Value) {
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"db": db}, "volumes": {"data": {}}}).to_string(),
    );
    mesh.run("node label n2 disk=fast").ok();
    for node in ["n0", "n1"] {
        mesh.run(&format!("node drain {node}")).ok();
    }
    mesh.run("deploy compose.yaml").ok();
    for node in ["n0", "n1"] {
        mesh.run(&format!("node activate {node}")).ok();
    }
}

/// Leaves the tasks of `n2` running, and gives its id and its address.
fn recover_without_the_others(mesh: &mut Mesh) -> [String; 2] {
    let n2 = mesh.node(2);
    [1, 2].into_iter().for_each(|node| mesh.stop_daemon(node, Signal::SIGKILL));
    mesh.run("recover").ok();
    ["id", "address"].map(|key| n2[key].as_str().unwrap().into())
}

fn until_db_runs(mesh: &Mesh) {
    until("it is reported", || mesh.list("ps db").iter().any(|it| it["state"] == "running"));
}

#[test]
fn after_a_recovery_a_host_joins_again_as_itself() {
    let mut mesh = Mesh::of(3);
    deploy_with_data(&mesh, mesh.service("v1", KEEPS_DATA, json!({"volumes": ["data:data"]})));
    let before = mesh.journal();
    let [id, _] = recover_without_the_others(&mut mesh);
    mesh.start(2, &format!("--join {} --token-file token", mesh.address(0)));
    until_db_runs(&mesh);
    assert_eq!((mesh.journal(), &mesh.node(2)["id"], mesh.nodes().len()), (before, &json!(id), 3));
}

#[test]
fn a_host_that_has_lost_its_key_takes_over_from_its_former_self() {
    let mut mesh = Mesh::of(3);
    deploy_with_data(&mesh, mesh.service("v1", KEEPS_DATA, json!({"volumes": ["data:data"]})));
    let before = mesh.journal();
    let [id, address] = recover_without_the_others(&mut mesh);
    mesh.dir.shell("rm n2/catalog.redb");
    mesh.join_anew(2, &address);
    mesh.run("nodes").says(&format!("`meshnode node rm {id}` to hand"));
    mesh.run(&format!("node rm --force {id}")).ok();
    until_db_runs(&mesh);
    assert_eq!((mesh.journal(), &mesh.node(2)["labels"]), (before, &json!({"disk": "fast"})));
    mesh.run("rollout restart db").ok();
    assert_eq!(mesh.marks("empty", "v1").len(), 1);
}

#[test]
fn a_refused_removal_of_a_former_self_hands_over_nothing() {
    let mut mesh = Mesh::of(3);
    deploy_with_data(&mesh, mesh.service("v1", KEEPS_DATA, json!({"volumes": ["data:data"]})));
    let (id, address) = (mesh.node(2)["id"].as_str().unwrap().to_owned(), mesh.address(2));
    mesh.kill_host(2);
    mesh.dir.shell("rm -r n2");
    mesh.join_anew(2, &address);
    let successor = || mesh.nodes().into_iter().find(|it| it["name"] == "n2" && it["id"] != id);
    mesh.run("nodes").says(&format!("`meshnode node rm {id}` to hand"));
    mesh.run(&format!("node rm {id}")).exits(6).says("holds the local data of app/db");
    assert_eq!(successor().unwrap()["labels"], json!({}));
    mesh.run(&format!("node rm --force {id}")).ok();
    assert_eq!(successor().unwrap()["labels"], json!({"disk": "fast"}));
}

#[test]
fn a_volume_that_turns_up_under_another_name_is_not_started_empty_elsewhere() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    deploy_with_data(&mesh, mesh.service("v1", KEEPS_DATA, json!({"volumes": ["data:data"]})));
    mesh.kill_host(2);
    mesh.dir.shell("mkdir n3; mv n2/volumes n3");
    mesh.grow("");
    mesh.run("node rm --force n2").ok().says("the copy on n3");
    mesh.run("volume use app_data n3 --accept-data-loss").ok();
    until_db_runs(&mesh);
    assert_eq!((&mesh.alive()[0].node[..], mesh.marks("empty", "v1").len()), ("n3", 1));
}

#[test]
fn scaling_up_finds_the_volumes_of_slots_that_the_catalog_never_had() {
    let mesh = Mesh::of(3);
    let db = mesh.service("v1", KEEPS_DATA, json!({"volumes": ["data:data"]}));
    let volumes = json!({"data": {"name": "part{{.Task.Slot}}"}});
    mesh.dir.write("compose.yaml", json!({"services": {"db": db}, "volumes": volumes}).to_string());
    mesh.run("deploy compose.yaml").ok();
    let home = mesh.alive().remove(0).node;
    mesh.dir.shell(&format!("cp -a {home}/volumes/part1 {home}/volumes/part2"));
    mesh.run("scale db=2").ok();
    assert_eq!((&mesh.alive()[1].node, mesh.marks("empty", "v1").len()), (&home, 1));
}

#[test]
#[ignore = "needs root and Docker"]
fn a_wiped_host_starts_new_containers_beside_its_old_ones_and_then_takes_those_over() {
    let mut mesh = Mesh::with_engines(3, "");
    deploy_with_data(&mesh, mesh.container("v1", KEEPS_DATA, json!({"volumes": ["data:/data"]})));
    let before = mesh.containers(2);
    let [id, address] = recover_without_the_others(&mut mesh);
    mesh.dir.shell("rm -r n2/catalog.redb n2/tasks/*/keeper.sock");
    mesh.join_anew(2, &address);
    let on_n2 = json!({"deploy": {"placement": {"constraints": ["node.hostname == n2"]}}});
    mesh.deploy_container("new", "", &on_n2).ok();
    mesh.run(&format!("node rm {id}")).ok();
    until_db_runs(&mesh);
    assert!(mesh.containers(2).contains(&before[0]));
    mesh.exec("web", "ping -c 1 tasks.db").ok();
    mesh.exec("db", "ping -c 1 tasks.web").ok();
    mesh.run("rm -p app").ok();
    until("both are gone", || mesh.docker(2, "ps -aq").stdout.is_empty());
}

#[test]
#[ignore = "needs root and Docker"]
fn a_host_that_founds_another_mesh_starts_containers_though_the_old_ones_have_their_addresses() {
    let mut mesh = Mesh::with_engines(1, "");
    mesh.deploy_container("v1", "", &json!({})).ok();
    for (project, subnet) in [("same", "10.210.0.0/16"), ("other", "10.211.0.0/16")] {
        mesh.stop_daemon(0, Signal::SIGTERM);
        mesh.dir.shell("rm n0/catalog.redb");
        mesh.start(0, &format!("--name n0 --listen {}:0", Network::address(0)));
        mesh.run(&format!("settings set container-subnet {subnet}")).ok();
        mesh.run(&format!("deploy -p {project} compose.yaml")).ok();
    }
    assert_eq!(mesh.containers(0).len(), 3);
}

/// Puts `n0`, which leads, and `n1` back to before `web` was deployed on `n2`, and leaves them
/// stopped.
fn lose_a_deploy() -> Mesh {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    for node in [0, 1] {
        signal(mesh.pid(node), Signal::SIGSTOP);
        mesh.dir.shell(&format!("cp -a n{node} saved{node}"));
        signal(mesh.pid(node), Signal::SIGCONT);
    }
    mesh.deploy(
        "v1",
        "",
        &json!({"deploy": {"placement": {"constraints": ["node.hostname == n2"]}}}),
    )
    .ok();
    mesh.via = 2;
    mesh.run("inspect web").ok();
    for node in [1, 0] {
        mesh.stop_daemon(node, Signal::SIGKILL);
        mesh.dir.shell(&format!("rm -r n{node}; mv saved{node} n{node}"));
    }
    mesh
}

#[test]
fn two_nodes_restored_from_old_copies_follow_the_third() {
    let mut mesh = lose_a_deploy();
    let before = mesh.journal();
    (0..2).for_each(|node| mesh.start(node, ""));
    for node in 0..3 {
        mesh.via = node;
        until("it is current", || mesh.http(node, "GET", "/v1/health").0 == 200);
        until("it has the service", || mesh.run("ls").stdout.contains("1/1"));
    }
    assert_eq!(mesh.journal(), before);
}

#[test]
fn a_third_that_was_away_meanwhile_says_that_it_is_forked_and_loses_nothing() {
    let mut mesh = lose_a_deploy();
    let before = mesh.journal();
    mesh.stop_daemon(2, Signal::SIGKILL);
    (0..2).for_each(|node| mesh.start(node, ""));
    until("the two go on", || mesh.http(1, "GET", "/v1/health").0 == 200);
    mesh.start(2, "");
    until("its task is listed", || mesh.run("nodes").stdout.contains("n2 runs app/web.1"));
    assert!(
        mesh.log(2).contains("differs from that of")
            && mesh.dir.path("n2/before-repair.backup").exists()
    );
    mesh.via = 2;
    assert_eq!((mesh.list("ls"), mesh.journal()), (Vec::new(), before));
}

/// Two of three nodes go back to before `lost` was deployed, and go on while the `third` is away.
fn restore_a_majority_without(third: usize) -> Mesh {
    let mut mesh = Mesh::of(3);
    let deploy = |mesh: &Mesh, project: &str| {
        mesh.compose(json!({project: mesh.service("v1", "", json!({"scale": 0}))}));
        mesh.run(&format!("deploy -p {project} compose.yaml")).ok();
    };
    deploy(&mesh, "kept");
    let restored = Vec::from_iter((0..3).filter(|it| *it != third));
    for &node in &restored {
        mesh.via = node;
        mesh.run("inspect kept").ok();
        signal(mesh.pid(node), Signal::SIGSTOP);
        mesh.dir.shell(&format!("cp n{node}/catalog.redb saved{node}"));
        signal(mesh.pid(node), Signal::SIGCONT);
    }
    mesh.via = third;
    deploy(&mesh, "lost");
    mesh.run("inspect lost").ok();
    (0..3).for_each(|node| mesh.stop_daemon(node, Signal::SIGKILL));
    for &node in &restored {
        mesh.dir.shell(&format!("mv saved{node} n{node}/catalog.redb"));
        mesh.start(node, "");
    }
    until("the two go on", || mesh.http(restored[1], "GET", "/v1/health").0 == 200);
    mesh.start(third, "");
    mesh.via = third;
    mesh
}

#[test]
fn a_node_that_repairs_itself_lists_the_meshs_services_or_warns_even_if_it_is_the_founder() {
    for third in [0, 2] {
        let mut mesh = restore_a_majority_without(third);
        until("it lists what the mesh has", || {
            let listed = mesh.run("ls");
            let is_sure = listed.status == Some(0) && !listed.stderr.contains("stale");
            assert!(!is_sure || listed.stdout.contains("kept/kept"), "{listed:?}");
            is_sure && !listed.stdout.contains("lost/lost")
        });
        mesh.run("node label n1 repaired=yes").ok();
        mesh.via = 1;
        assert_eq!(mesh.node(1)["labels"], json!({"repaired": "yes"}), "they are one mesh");
    }
}

#[test]
fn a_voter_that_is_wiped_and_joins_again_has_the_vote_before_its_former_self_is_lost() {
    let mut mesh = Mesh::with(3, "--failure-timeout 1h");
    let address = mesh.address(2);
    mesh.run("node label n2 disk=fast").ok();
    let id = mesh.node(2)["id"].clone();
    mesh.stop_daemon(2, Signal::SIGTERM);
    mesh.dir.shell("rm -r n2");
    mesh.join_anew(2, &address);
    until("it votes", || mesh.nodes().iter().all(|it| it["voter"] == (it["id"] != id)));
    mesh.kill_host(1);
    let removed = mesh.run(&format!("node rm --force {}", id.as_str().unwrap())).ok();
    assert_eq!((&mesh.node(2)["labels"], &removed.stderr[..]), (&json!({"disk": "fast"}), ""));
}

#[test]
fn a_mesh_whose_addresses_have_all_changed_finds_itself_through_join() {
    let mut mesh = Mesh::of(3);
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 3}})).ok();
    let before = mesh.journal();
    (0..3).for_each(|node| mesh.stop_daemon(node, Signal::SIGKILL));
    let addresses = [(); 3].map(|()| format!("{}:7421", own_address()));
    for (node, address) in addresses.iter().enumerate() {
        mesh.start(node, &format!("--listen {address} --join {}", addresses.join(",")));
    }
    mesh.via = 0;
    until("each is recorded there", || (0..3).all(|node| mesh.address(node) == addresses[node]));
    mesh.run("scale web=3").ok();
    assert_eq!(mesh.journal(), before);
}

#[test]
fn a_task_obeys_a_catalog_that_was_put_back_to_before_its_last_orders() {
    let mut mesh = Mesh::of(1);
    mesh.deploy("v1", "", &json!({})).ok();
    mesh.stop_daemon(0, Signal::SIGTERM);
    mesh.dir.shell("cp n0/catalog.redb saved");
    mesh.start(0, "");
    (0..20).for_each(|number| _ = mesh.run(&format!("node label n0 a={number}")).ok());
    mesh.restart_as(0, &this_build());
    mesh.run("scale web=1").ok();
    mesh.stop_daemon(0, Signal::SIGTERM);
    mesh.dir.shell("cp saved n0/catalog.redb");
    mesh.start(0, "");
    mesh.run("scale web=0").ok();
    assert_eq!(mesh.alive(), []);
}
