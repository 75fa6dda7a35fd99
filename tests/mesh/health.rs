//! The one verdict on health, wherever it is shown, and its alerts.

use std::{
    fs,
    net::TcpStream,
    process::Command,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use mesh_core::report::ROUND;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn watched(nodes: usize, flags: &str) -> (Mesh, Receiver) {
    let (mesh, chat) = (Mesh::with(nodes, flags), Receiver::start());
    mesh.run(&format!("webhook add chat {}", chat.url)).ok();
    (mesh, chat)
}

fn metrics(mesh: &Mesh, nodes: usize) -> String {
    (0..nodes).map(|node| mesh.http(node, "GET", "/v1/metrics").1).collect()
}

fn kinds(health: &Value) -> Vec<&str> {
    health["problems"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()).collect()
}

#[test]
fn failing_requests_of_a_healthy_task_show_everywhere_and_their_end_is_told() {
    let (mesh, chat) = watched(2, "");
    let ports = json!([{"published": 9000, "target": 80, "app_protocol": "http"}]);
    mesh.compose(json!({"web": mesh.web("v1", json!({"ports": ports}))}));
    mesh.run("deploy compose.yaml").ok();
    let (addresses, is_done) = ([0, 1].map(|it| mesh.at(it, 9000)), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for address in
                addresses.iter().cycle().take_while(|_| !is_done.load(Relaxed)).take(2000)
            {
                http(TcpStream::connect(address).unwrap(), "GET", "/");
                std::thread::sleep(Duration::from_millis(100));
            }
        });
        assert_eq!(mesh.list("ls")[0]["health"], json!({"state": "ok", "problems": []}));
        mesh.dir.write("outage", "");
        chat.until_told("requests-failing", "requests failed");
        for health in [&mesh.list("ls")[0], &mesh.json("why web"), &mesh.json("inspect web")]
            .map(|it| it["health"].clone())
        {
            assert_eq!(
                (&health["state"], kinds(&health)),
                (&json!("down"), vec!["requests-failing"])
            );
            assert!(health["problems"][0]["since"].is_string());
        }
        mesh.run("ls").ok().says("running  down").says("requests failed");
        mesh.run("why web").ok().says("health: down");
        let metrics = metrics(&mesh, 2);
        assert!(
            metrics
                .contains(r#"meshnode_service_health{project="app",service="web",state="down"} 1"#)
        );
        assert!(metrics.contains(r#"service="web",kind="requests-failing"} 1"#));

        fs::remove_file(mesh.dir.path("outage")).unwrap();
        chat.until_resolved("requests-failing");
        is_done.store(true, Relaxed);
    });
    assert_eq!(mesh.list("ls")[0]["health"]["state"], "ok");
    mesh.run("events web").ok().says("resolved: ");
}

#[test]
fn the_answers_of_a_service_in_maintenance_are_not_held_against_it_afterwards() {
    let mesh = Mesh::with_ingress(1);
    mesh.compose(json!({"web": mesh.site("v1", json!([{"host": "a.example"}]))}));
    mesh.run("deploy compose.yaml").ok();
    mesh.run("maintenance on web").ok();
    let (mut browser, began) = (Browser::at(mesh.at(0, 8080)), Instant::now());
    until("enough rounds have failed for an alert", || {
        browser.get("a.example").status == 503 && began.elapsed() > ROUND * 4
    });
    mesh.run("maintenance off web").ok();
    assert_eq!(mesh.list("ls")[0]["health"]["state"], "ok");
}

#[test]
fn a_failed_run_shows_its_output_and_is_marked_in_the_history() {
    let mesh = Mesh::of(1);
    let yearly = json!({"x-mesh": {"schedule": "@yearly"}});
    mesh.compose(json!({"job": mesh.service("job", "echo no paper; exit 3", yearly)}));
    mesh.run("deploy compose.yaml").ok();
    mesh.run("trigger job").exits(4);
    until("`why` has the output", || mesh.run("why job").ok().stdout.contains("no paper"));
    mesh.run("stats job --since 1h").ok().says("run 1 failed");
}

#[test]
fn a_lost_node_names_its_services_and_blocks_a_schedule_until_it_is_back() {
    let (mut mesh, chat) = watched(3, "--failure-timeout 2s");
    let on_n2 = json!({"placement": {"constraints": ["node.hostname == n2"]}});
    let pinned = json!({"volumes": ["data:data"], "deploy": on_n2});
    let mut job = mesh.service("job", "exit 0", json!({"x-mesh": {"schedule": "@yearly"}}));
    overlay(&mut job, pinned.clone());
    let services = json!({
        "db": mesh.service("db", "", pinned),
        "job": job,
        "web": mesh.service("web", "", json!({"deploy": {"replicas": 3}})),
    });
    mesh.dir
        .write("compose.yaml", json!({"services": services, "volumes": {"data": {}}}).to_string());
    mesh.run("deploy compose.yaml").ok();
    mesh.run("trigger job").ok();

    mesh.kill_host(2);
    chat.until_told("node-lost", "node n2 is lost; down because of it: app/db, app/job");
    mesh.run("nodes").ok().says("down because of it: app/db, app/job");
    chat.until_told("service-down", "app/db: no task is healthy");
    chat.until_told("schedule-blocked", "app/job: its runs cannot start");
    assert!(metrics(&mesh, 2).contains(r#"meshnode_node_health{member="n2",state="down"} 1"#));

    mesh.start(2, "");
    ["node-lost", "service-down", "schedule-blocked"]
        .into_iter()
        .for_each(|it| chat.until_resolved(it));
    assert!(chat.taken().iter().all(|it| it["data"]["service"] != "web"));
}

#[test]
fn a_draining_node_fails_a_load_balancers_check_and_one_without_a_quorum_does_not() {
    let mut mesh = Mesh::of(3);
    let check = |mesh: &Mesh| mesh.http(0, "GET", "/v1/ready");
    assert_eq!(check(&mesh).0, 200);
    mesh.run("node drain n0").ok();
    assert!(matches!(check(&mesh), (503, body) if body.contains("draining")));
    mesh.run("node activate n0").ok();
    until("it is ready again", || check(&mesh).0 == 200);

    mesh.run("node reboot n1").exits(6).says("not a systemd service");
    mesh.run("node upgrade").exits(6).says("not a systemd service");
    for command in ["node reboot n1", "node upgrade n1"] {
        mesh.laptop(&format!("ci{} --role deploy", command.len())).may_not(command);
    }
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 3}})).ok();
    [1, 2].into_iter().for_each(|node| mesh.kill_host(node));
    until("it has no quorum", || mesh.http(0, "GET", "/v1/health").0 == 503);
    assert_eq!(check(&mesh).0, 200);
    assert_eq!(mesh.list("ls")[0]["health"]["state"], "unknown");
}

#[test]
#[ignore = "needs root"]
fn a_task_that_is_killed_for_memory_alerts_although_it_is_back_at_once() {
    let (mesh, chat) = watched(1, "");
    let hog = "(await grow; rm $here/grow; exec tail /dev/zero) & touch ready; wait $!; kill -9 $$";
    mesh.deploy("v1", hog, &json!({"mem_limit": "32m"})).ok();
    mesh.dir.write("grow", "");
    chat.until_told("out-of-memory", "web.1 on n0 was killed because it ran out of memory");
    until("it is back", || mesh.list("ls")[0]["healthy"] == 1);
    assert_eq!(kinds(&mesh.list("ls")[0]["health"]), ["out-of-memory"]);
    mesh.run("rm web").ok();
    chat.until_resolved("out-of-memory");
}

#[test]
#[ignore = "needs root"]
fn a_full_disk_alerts_even_from_a_node_that_can_write_nothing() {
    struct Mounted(std::path::PathBuf);
    impl Drop for Mounted {
        fn drop(&mut self) {
            let _ = Command::new("umount").arg("--lazy").arg(&self.0).status();
        }
    }
    let (mut mesh, chat) = watched(3, "");
    mesh.dir.shell("mkdir n3; mount -t tmpfs -o size=64m disk n3");
    let _disk = Mounted(mesh.dir.path("n3"));
    mesh.grow("");
    mesh.dir.shell("cat /dev/zero >n3/filler || true");
    chat.until_told("disk-full", "on node n3 is nearly full");
    assert_eq!(kinds(&mesh.node(3)["health"]), ["disk-full"]);
    assert!(mesh.http(3, "GET", "/v1/metrics").1.contains("meshnode_disk_size_bytes 67108864"));
    mesh.dir.shell("rm n3/filler");
    chat.until_resolved("disk-full");
}

#[test]
fn an_outage_of_the_whole_mesh_is_told_afterwards_and_one_nodes_absence_is_not() {
    let (mut mesh, chat) = watched(3, "");
    mesh.deploy("v1", "", &json!({})).ok();
    let stop_an_hour_ago = |mesh: &mut Mesh, node| {
        until("it has seen a quorum", || mesh.dir.path(&format!("n{node}/last-quorum")).exists());
        mesh.stop_daemon(node, Signal::SIGTERM);
        mesh.dir.shell(&format!("touch -d '61 minutes ago' n{node}/last-quorum"));
    };
    let outages = |mesh: &Mesh| mesh.run("events").ok().stdout.matches("had no quorum").count();
    let is_current = |mesh: &Mesh, node| mesh.http(node, "GET", "/v1/health").0 == 200;
    for node in 0..3 {
        stop_an_hour_ago(&mut mesh, node);
        until("the others go on", || is_current(&mesh, (node + 1) % 3));
        mesh.start(node, "");
        until("it is back", || is_current(&mesh, node));
    }
    assert_eq!(outages(&mesh), 0);

    (0..3).for_each(|node| stop_an_hour_ago(&mut mesh, node));
    (0..3).for_each(|node| mesh.start(node, ""));
    chat.until_told("quorum-lost", "the mesh had no quorum for about 1h");
    chat.until_resolved("quorum-lost");
    assert_eq!(outages(&mesh), 1);
    for subject in ["web", "--by node"] {
        mesh.run(&format!("stats {subject} --since 1h --json")).ok().says("had no quorum");
    }
}
