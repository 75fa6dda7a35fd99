//! Running a mesh: returns, singletons, drains and recovery.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

/// Freezes the daemon under `web.1`, which leaves the task running, and returns its number.
fn freeze_its_daemon(mesh: &mut Mesh) -> usize {
    let node = number(&mesh.json("inspect web.1")["node"]);
    mesh.via = (node + 1) % 3;
    signal(mesh.pid(node), Signal::SIGSTOP);
    node
}

#[test]
fn a_returning_original_gives_way_only_to_a_healthy_replacement() {
    for (replacement_is_healthy, prelude) in
        [(true, ""), (false, r#"[ ! -e "$here/sick" ] || await never"#)]
    {
        let mut mesh = Mesh::with(3, "--failure-timeout 3s");
        mesh.deploy("v1", prelude, &json!({})).ok();
        mesh.dir.write("sick", "");
        let (original, node) = (mesh.alive(), freeze_its_daemon(&mut mesh));
        mesh.until_versions(&["v1", "v1"]);
        until("the replacement is up", || {
            !replacement_is_healthy || mesh.json("inspect web.1")["state"] == "running"
        });
        signal(mesh.pid(node), Signal::SIGCONT);
        mesh.until_versions(&["v1"]);
        assert_eq!(mesh.alive() != original, replacement_is_healthy);
    }
}

#[test]
fn a_singleton_under_a_frozen_daemon_is_dead_before_its_replacement_starts() {
    let mut mesh = Mesh::with(3, "--failure-timeout 3s");
    let prelude = r#"trap '' TERM; kill -0 "$(cat "$here/holder")" && mark overlap
        echo $$ > "$here/holder""#;
    mesh.deploy("v1", prelude, &json!({"x-mesh": {"singleton": true}})).ok();
    let node = freeze_its_daemon(&mut mesh);
    until("it is replaced", || mesh.alive().iter().any(|it| it.node != format!("n{node}")));
    until("it is healthy", || mesh.json("inspect web.1")["state"] == "running");
    assert_eq!(mesh.marks("overlap", "v1"), []);
}

#[test]
fn draining_and_rebalancing_start_each_replacement_first() {
    let mesh = Mesh::of(3);
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 6}})).ok();
    let on_n2 = || mesh.alive().iter().filter(|it| it.node == "n2").count();
    mesh.run("node drain n2").ok();
    assert_eq!((on_n2(), mesh.alive().len()), (0, 6));
    mesh.run("node activate n2").ok();
    for _ in 0..2 {
        mesh.run("rebalance").ok();
        assert_eq!((on_n2(), mesh.marks("start", "v1").len()), (2, 10));
    }
    let mut running = 0;
    for (position, mark) in mesh.journal().iter().enumerate() {
        running += i32::from(mark.event == "start") - i32::from(mark.event == "signalled");
        assert!(position < 6 || running >= 6);
    }
}

#[test]
fn nodes_leave_in_order_without_losing_the_quorum() {
    let mut mesh = Mesh::of(3);
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 3}})).ok();
    // The leader first, and through its own socket.
    mesh.run("node rm n0").ok();
    mesh.via = 2;
    mesh.run("node rm n1").ok();
    mesh.run("scale web=4").ok();
    assert_eq!(mesh.alive().iter().map(|it| &it.node).collect::<Vec<_>>(), ["n2"; 4]);
    mesh.run("node rm n2").exits(6).says("last live node");
}

#[test]
fn recovery_is_refused_with_a_quorum_and_keeps_the_survivors_tasks_without_one() {
    let mut mesh = Mesh::of(3);
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 3}})).ok();
    mesh.run("recover").exits(6).says("the mesh has a quorum");
    mesh.kill_host(1);
    mesh.kill_host(2);
    let survivor = mesh.alive().remove(0);
    mesh.run("recover").ok();
    mesh.until_versions(&["v1"; 3]);
    assert!(mesh.alive().contains(&survivor));

    // The old majority comes back, and can write only to its own mesh.
    mesh.start(1, "");
    mesh.start(2, "");
    mesh.via = 1;
    until("the old mesh takes a write", || mesh.run("scale web=0 --detach").status == Some(0));
    mesh.via = 0;
    assert_eq!(
        (&mesh.json("inspect web")["healthy"], &mesh.node(1)["state"]),
        (&json!(3), &json!("lost"))
    );
    assert!(is_alive(survivor.pid));
}

#[test]
fn a_restored_mesh_reports_tasks_that_it_does_not_know_and_stops_them_only_when_asked() {
    let mut mesh = Mesh::of(1);
    mesh.run("backup empty.backup").ok();
    mesh.deploy("v1", "", &json!({})).ok();
    let address = mesh.address(0);
    mesh.stop_daemon(0, Signal::SIGKILL);
    std::fs::remove_file(mesh.dir.path("n0/catalog.redb")).unwrap();
    mesh.start(0, &format!("--name n0 --listen {address} --restore empty.backup"));
    let unknown = || {
        mesh.nodes().iter().find_map(|it| it["unknown_tasks"].as_object()?.keys().next().cloned())
    };
    let task = eventually("it is reported", unknown);
    assert_eq!(mesh.versions(), ["v1"]);
    mesh.run(&format!("stop {task}")).ok();
    mesh.until_versions(&[]);
}

#[test]
fn a_dead_voter_is_replaced_and_a_wiped_host_is_a_new_node() {
    let mut mesh = Mesh::with(4, "--failure-timeout 3s");
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 4}})).ok();
    let victim = mesh.nodes().iter().rposition(|it| it["voter"] == true).unwrap();
    let (address, others) = (mesh.address(victim), mesh.alive());
    mesh.kill_host(victim);
    let live_voters = |mesh: &Mesh| {
        mesh.nodes().iter().filter(|it| it["voter"] == true && it["state"] == "alive").count()
    };
    until("another votes", || mesh.node(victim)["voter"] == false && live_voters(&mesh) == 3);

    std::fs::remove_dir_all(mesh.dir.path(&format!("n{victim}"))).unwrap();
    mesh.start(
        victim,
        &format!(
            "--name n{victim} --listen {address} --join {} --token-file token",
            mesh.address(0)
        ),
    );
    mesh.until_versions(&["v1"; 4]);
    assert_eq!(mesh.nodes().len(), 5);
    assert!(others.iter().all(|it| it.node == format!("n{victim}") || is_alive(it.pid)));
}

#[test]
fn a_copy_of_a_running_nodes_data_directory_is_refused() {
    let mesh = Mesh::of(1);
    std::fs::create_dir(mesh.dir.path("copy")).unwrap();
    std::fs::copy(mesh.dir.path("n0/catalog.redb"), mesh.dir.path("copy/catalog.redb")).unwrap();
    Running::start(&mut mesh.dir.command("start --data-dir copy --listen 127.0.0.1:0"))
        .finish()
        .exits(1)
        .says("already running");
}

#[test]
fn a_daemon_that_stops_cleanly_outlasts_the_failure_timeout() {
    let mut mesh = Mesh::with(5, "--failure-timeout 3s");
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 5}})).ok();
    let upgraded = mesh.alive().into_iter().find(|it| it.node == "n3").unwrap();
    mesh.stop_daemon(3, Signal::SIGTERM);
    mesh.kill_host(4);
    until("the one that died later is lost", || mesh.node(4)["state"] == "lost");
    mesh.run("nodes").ok().says("restarting");
    mesh.start(3, "");
    mesh.run("scale web=5").ok();
    assert_eq!(
        mesh.marks("start", "v1")
            .into_iter()
            .filter(|it| it.slot == upgraded.slot)
            .collect::<Vec<_>>(),
        [upgraded]
    );
}

#[test]
fn a_task_with_a_local_volume_stays_with_its_data_whatever_happens() {
    let mut mesh = Mesh::with(3, "--failure-timeout 3s");
    let deploy = |mesh: &Mesh, version| {
        let web = mesh.service(
            version,
            "[ -e data/kept ] || mark empty; touch data/kept",
            json!({"volumes": ["data:data"]}),
        );
        mesh.dir.write(
            "compose.yaml",
            json!({"services": {"web": web}, "volumes": {"data": {}}}).to_string(),
        );
        mesh.run("deploy compose.yaml").ok();
    };
    deploy(&mesh, "v1");
    let home = number(&mesh.json("inspect web.1")["node"]);
    signal(mesh.alive()[0].pid, Signal::SIGKILL);
    until("it is restarted", || mesh.marks("start", "v1").len() == 2);
    deploy(&mesh, "v2");
    mesh.run("scale web=0").ok();
    mesh.run("scale web=1").ok();
    mesh.run(&format!("node drain n{home}")).exits(4).says("does not hold the slot's data");
    mesh.kill_host(home);
    until("it says why", || mesh.run("why web").stdout.contains("has its data"));
    mesh.run(&format!("node drain n{home}")).exits(4).says("has its data");
    assert!(
        mesh.alive().is_empty() && mesh.journal().iter().all(|it| it.node == format!("n{home}"))
    );
    assert_eq!(mesh.journal().iter().filter(|it| it.event == "empty").count(), 1);
}

#[test]
fn placement_follows_labels_preferences_reservations_and_affinities() {
    let mesh = Mesh::of(3);
    for label in ["n0 zone=a role=worker", "n1 zone=a", "n2 zone=b"] {
        mesh.run(&format!("node label {label}")).ok();
    }
    let service = |name, replicas, placement, affinity| {
        mesh.service(
            name,
            "",
            json!({
                "deploy": {"replicas": replicas, "placement": placement},
                "x-mesh": {"placement": affinity},
            }),
        )
    };
    let mut services = json!({
        "db": service("db", 1, json!({"constraints": ["node.role != manager"]}), json!({})),
        "near": service("near", 2, json!({}), json!({"with": ["db"]})),
        "far": service("far", 2, json!({
            "constraints": ["node.labels.zone == a"],
        }), json!({"apart_from": ["near"]})),
        "zoned": service("zoned", 4, json!({
            "preferences": [{"spread": "node.labels.zone"}],
        }), json!({})),
    });
    services["far"]["depends_on"] = json!(["near"]);
    mesh.compose(services);
    mesh.run("deploy compose.yaml").ok();
    let nodes = |name| mesh.marks("start", name).into_iter().map(|it| it.node).collect::<Vec<_>>();
    assert_eq!([nodes("db"), nodes("near"), nodes("far")].concat(), ["n0", "n0", "n0", "n1", "n1"]);
    assert_eq!(nodes("zoned").iter().filter(|node| *node == "n2").count(), 2);

    let greedy = json!({"deploy": {"resources": {"reservations": {"memory": "100t"}}}});
    mesh.compose(json!({"web": mesh.service("v1", "", greedy)}));
    mesh.run("deploy compose.yaml --detach").ok();
    mesh.run("why web").ok().says("each of n0, n1, n2 has too little unreserved memory");
}
