//! Being told.

use std::net::TcpListener;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::harness::*;

#[test]
fn chosen_kinds_arrive_signed_beside_a_receiver_that_never_answers() {
    let (mesh, receiver, dead) =
        (Mesh::of(1), Receiver::start(), TcpListener::bind("127.0.0.1:0").unwrap());
    mesh.run(&format!("webhook add a-dead http://{}/", dead.local_addr().unwrap())).ok();
    let secret = mesh
        .run(&format!("webhook add chat {} --on rollback,crash-loop,job-failed", receiver.url))
        .ok()
        .stdout;
    mesh.run("webhook add bad ftp://x/").exits(2).says("https://");
    mesh.run("webhook test chat").ok();

    let rollback = json!({"deploy": {"update_config": {"failure_action": "rollback"}}});
    mesh.deploy("v1", "if [ -e $here/broken ]; then crash; fi", &rollback).ok();
    mesh.deploy("v2", "crash", &rollback).exits(3);
    receiver.until_told("rollback", "app/web: revision 2 is being rolled back");
    mesh.deploy("v3", "crash", &json!({})).exits(4);
    mesh.run("rollout undo web").ok();
    mesh.dir.write("broken", "");
    signal(mesh.alive()[0].pid, Signal::SIGKILL);
    receiver.until_told("crash-loop", "exited with status 7");
    mesh.compose(
        json!({"job": mesh.service("v1", "crash", json!({"x-mesh": {"schedule": "@yearly"}}))}),
    );
    mesh.run("deploy compose.yaml").ok();
    mesh.run("trigger job").exits(4);
    receiver.until_told("job-failed", "app/job: run 1 failed");
    assert_eq!(receiver.kinds(), ["test", "rollback", "crash-loop", "job-failed"]);
    receiver.until_resolved("rollback");

    let key = BASE64_STANDARD.decode(secret.trim().strip_prefix("whsec_").unwrap()).unwrap();
    for it in receiver.deliveries() {
        let signed =
            format!("{}.{}.{}", it.headers["webhook-id"], it.headers["webhook-timestamp"], it.body);
        let signature =
            BASE64_STANDARD.decode(&it.headers["webhook-signature"]["v1,".len()..]).unwrap();
        Hmac::<sha2::Sha256>::new_from_slice(&key)
            .unwrap()
            .chain_update(signed)
            .verify_slice(&signature)
            .unwrap();
    }
    for command in ["webhook ls --json", "events"] {
        assert!(!mesh.run(command).ok().stdout.contains("t0ken"));
    }
}

#[test]
fn an_alert_outlives_its_leader_with_its_id_and_the_next_one_tells_of_that_loss() {
    let (mut mesh, receiver) = (Mesh::with(3, "--failure-timeout 2s"), Receiver::start());
    mesh.run(&format!("webhook add chat {} --on rollout-failed,node-lost", receiver.url)).ok();
    receiver.answer_with(503);
    mesh.run("webhook test chat").exits(1).says("503");
    mesh.deploy("v1", "crash", &json!({"restart": "no"})).exits(4);
    until("it is tried", || mesh.list("webhook ls")[0]["failure"].is_string());
    let id = receiver.deliveries()[1].headers["webhook-id"].clone();

    let leader = number(&mesh.nodes().into_iter().find(|it| it["leader"] == true).unwrap()["name"]);
    mesh.stop_daemon(leader, Signal::SIGKILL);
    receiver.answer_with(200);
    receiver.until_told("node-lost", &format!("node n{leader} is lost"));
    let taken = receiver.taken();
    assert_eq!((&taken[0]["id"], &taken[0]["type"]), (&json!(id), &json!("rollout-failed")));
    until("the queue is empty", || mesh.list("webhook ls")[0]["queued"] == 0);
}

#[test]
fn an_alert_reaches_mattermost_as_text() {
    let (mesh, chat) = (Mesh::of(1), Receiver::start_as(true));
    mesh.run(&format!("webhook add chat {}", chat.url)).ok();
    mesh.run("webhook test chat").ok();
    let rollback = json!({"deploy": {"update_config": {"failure_action": "rollback"}}});
    mesh.deploy("v1", "", &rollback).ok();
    mesh.deploy("v2", "crash", &rollback).exits(3);
    until("it is told", || chat.taken().len() >= 2);
    assert!(chat.taken()[1]["text"].as_str().unwrap().starts_with("`meshnode: app/web: "));
    assert_eq!(mesh.list("webhook ls")[0]["dropped"], 0);
}

#[test]
fn a_heartbeat_goes_only_to_who_asks_for_it_and_the_next_leader_takes_it_up() {
    let (mut mesh, chat, monitor) = (Mesh::of(3), Receiver::start(), Receiver::start());
    mesh.run(&format!("webhook add chat {}", chat.url)).ok();
    monitor.answer_with(500);
    mesh.run(&format!("webhook add monitor {} --on heartbeat", monitor.url)).ok();
    until("its failure shows", || mesh.run("webhook ls").stdout.contains("answered 500"));
    monitor.answer_with(200);
    let leader = number(&mesh.nodes().iter().find(|it| it["leader"] == true).unwrap()["name"]);
    mesh.stop_daemon(leader, Signal::SIGKILL);
    monitor.until_told("heartbeat", "has a quorum");
    until("its failure is over", || !mesh.run("webhook ls").stdout.contains("answered 500"));
    assert!(chat.taken().iter().all(|it| it["type"] != "heartbeat"));
}
