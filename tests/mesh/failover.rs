//! Hosts and daemons that die.

use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

fn survives_the_death_of(victim: impl Fn(&Mesh) -> usize) {
    let mut mesh = Mesh::with(3, "--failure-timeout 3s");
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 6}})).ok();
    let (victim, before) = (victim(&mesh), mesh.alive());
    mesh.kill_host(victim);
    mesh.until_versions(&["v1"; 6]);
    for (old, new) in before.iter().zip(mesh.alive()) {
        assert_eq!((old.slot, old.pid != new.pid), (new.slot, old.node == format!("n{victim}")));
    }
    assert_eq!(mesh.node(victim)["state"], "lost");
    assert_ne!(number(&mesh.json("inspect web")["supervisor"]["node"]), victim);
    mesh.deploy("v2", "", &json!({})).ok();
    assert_eq!(mesh.versions(), ["v2"; 6]);

    mesh.run("rm web --timeout 2s").exits(5).says(&format!("lost node n{victim}"));
    mesh.start(victim, "");
    mesh.run("rm web --force --detach");
    until("the service is gone", || mesh.list("ls").is_empty());
    assert!(mesh.alive().is_empty());
}

#[test]
fn tasks_run_again_elsewhere_when_the_leader_dies() {
    survives_the_death_of(|mesh| mesh.nodes().iter().position(|it| it["leader"] == true).unwrap());
}

#[test]
fn tasks_run_again_elsewhere_when_the_supervisors_host_dies() {
    survives_the_death_of(|mesh| number(&mesh.json("inspect web")["supervisor"]["node"]));
}

#[test]
fn a_host_that_runs_nothing_is_told_from_a_crashed_daemon_by_its_gateway() {
    let lose = |fault: fn(&mut Mesh, usize)| {
        let mut mesh = Mesh::of(3);
        mesh.compose(json!({"web": mesh.server("v1", json!({"ports": ["8080:80"]}))}));
        mesh.run("deploy compose.yaml").ok();
        let victim = mesh.nodes().iter().position(|it| it["leader"] == false).unwrap();
        until("its gateway serves", || request(mesh.at(victim, 8080), "hello").is_ok());
        fault(&mut mesh, victim);
        until("it is lost", || mesh.node(victim)["state"] == "lost");
        move || (0..3).any(|it| mesh.log(it).contains(&format!("n{victim} refuses connections")))
    };
    until("it has been found to refuse", lose(Mesh::kill_host));
    assert!(!lose(|mesh, node| mesh.stop_daemon(node, Signal::SIGKILL))());
}

#[test]
fn a_power_cut_of_every_host_loses_nothing_that_was_confirmed() {
    let mut mesh = Mesh::with(3, "--failure-timeout 60s");
    mesh.compose(json!({"web": mesh.service("v1", "", json!({"deploy": {"replicas": 3}}))}));
    mesh.run("deploy compose.yaml --detach").ok();
    (0..3).for_each(|node| mesh.kill_host(node));
    (0..3).rev().for_each(|node| mesh.start(node, ""));
    mesh.until_versions(&["v1"; 3]);
    assert_eq!(mesh.nodes().len(), 3);
}

#[test]
fn a_restarted_daemon_adopts_its_tasks_with_their_logs_and_exit_statuses() {
    let mut mesh = Mesh::of(1);
    let job = mesh.service(
        "job",
        "touch ready; await go; echo while-away; exit 3",
        json!({"restart": "no"}),
    );
    mesh.compose(json!({"web": mesh.service("v1", "", json!({})), "job": job}));
    mesh.run("deploy compose.yaml").ok();
    mesh.stop_daemon(0, Signal::SIGKILL);
    mesh.dir.write("go", "");
    mesh.until_versions(&["v1"]);
    for how in [Signal::SIGTERM, Signal::SIGKILL] {
        mesh.start(0, "");
        until("the exit is known", || mesh.json("inspect job.1")["exit_status"] == 3);
        mesh.run("logs job").ok().says("while-away");
        assert_eq!(mesh.json("inspect web.1")["pid"], mesh.alive()[0].pid);
        mesh.stop_daemon(0, how);
    }
    mesh.start(0, "");
    mesh.run("rm -p app").ok();
    assert_eq!(
        (mesh.marks("start", "v1").len(), mesh.marks("start", "job").len(), mesh.alive().len()),
        (1, 1, 0)
    );
}

#[test]
fn without_a_quorum_tasks_restart_in_place_reads_answer_and_writes_are_refused() {
    let mut mesh = Mesh::of(3);
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 3}})).ok();
    mesh.kill_host(1);
    mesh.kill_host(2);
    signal(mesh.alive()[0].pid, Signal::SIGKILL);
    until("it runs again", || mesh.marks("start", "v1").len() == 4);
    mesh.run("ps").ok().says("stale").says("web.1");
    mesh.run("scale web=5").exits(6).says("n1, n2");
}
