//! `network_mode: service:NAME` and `volumes_from`.

use serde_json::{Value, json};

use crate::harness::*;

/// Answers with its host name.
const SERVE: &str = "nc -ll -p 7 -e hostname &";

#[track_caller]
fn until_paired(mesh: &Mesh, slots: u32) {
    until("each sidecar is in its own slot's network", || {
        let is_paired = |slot| {
            mesh.exec(&format!("side.{slot}"), "nc -w 2 127.0.0.1 7").stdout
                == format!("web{slot}\n")
        };
        let settled = |service| {
            mesh.list(&format!("ps {service}")).iter().filter(|it| it["state"] == "running").count()
                == slots as usize
        };
        settled("web") && settled("side") && (1..=slots).all(is_paired)
    });
}

fn write_pair(mesh: &Mesh, version: &str, order: &str) {
    let web = json!({
        "hostname": "web{{.Task.Slot}}",
        "deploy": {"replicas": 2, "update_config": {"order": order}},
    });
    let side = json!({"network_mode": "service:web"});
    mesh.compose(
        json!({"web": mesh.container(version, SERVE, web), "side": mesh.container("s", "", side)}),
    );
}

#[test]
#[ignore = "needs root and Docker"]
fn a_sidecar_stays_in_its_slots_network_through_updates_restarts_scaling_and_a_drain() {
    let mesh = Mesh::with_engines(2, "");
    for (version, order) in [("v1", "stop-first"), ("v2", "stop-first"), ("v3", "start-first")] {
        write_pair(&mesh, version, order);
        mesh.run("deploy compose.yaml").ok();
        until_paired(&mesh, 2);
    }
    let task = mesh.json("inspect web.1");
    mesh.docker(number(&task["node"]), &format!("kill app_web.1.{}", task["id"].as_str().unwrap()))
        .ok();
    until("it has been restarted", || mesh.marks("start", "v3").len() == 3);
    until_paired(&mesh, 2);

    mesh.run("scale side=3").exits(6).says("scale that");
    mesh.run("scale web=3").ok();
    until_paired(&mesh, 3);
    assert_eq!(mesh.run("node drain n1 --dry-run").ok().stdout.matches("would stop").count(), 0);
    mesh.run("node drain n1").ok();
    until_paired(&mesh, 3);
    assert_eq!(mesh.containers(0).len(), 6);
    mesh.run("run side -- nc -w 2 127.0.0.1 7").ok().says("web");
    mesh.run("rm -p app").ok();
}

#[test]
#[ignore = "needs root and Docker"]
fn volumes_come_from_each_lender_even_one_that_has_ended() {
    let mesh = Mesh::with_engines(3, "");
    let service = |script: &str, mut keys: Value| {
        overlay(
            &mut keys,
            json!({"image": BUSYBOX, "command": ["sh", "-c", script], "stop_grace_period": "0s"}),
        );
        keys
    };
    mesh.compose(json!({
        "data": service("echo seeded >/seed/file", json!({"volumes": ["/seed"], "restart": "no"})),
        "app": service("echo live >/live/file; exec sleep 600", json!({"volumes": ["/live"]})),
        "reader": service("exec sleep 600", json!({"volumes_from": ["app:ro", "data"]})),
    }));
    mesh.run("deploy compose.yaml").ok();
    let script = "cat /seed/file /live/file; touch /seed/new && ! touch /live/new";
    assert_eq!(mesh.exec("reader", script).ok().stdout, "seeded\nlive\n");
}

#[test]
fn a_file_says_what_a_sidecar_cannot_have_and_a_credential_gains_no_host_by_it() {
    let mesh = Mesh::of(1);
    let write = |web: Value, mut side: Value| {
        side["image"] = "a".into();
        mesh.compose(json!({"web": web, "side": side}));
    };
    for (side, complaint) in [
        (
            json!({"network_mode": "service:web", "ports": ["80"]}),
            "whose network this service shares",
        ),
        (json!({"network_mode": "container:abc"}), "use `service:NAME`"),
        (json!({"volumes_from": ["container:abc"]}), "name a service"),
        (json!({"volumes_from": ["wbe"]}), "did you mean `web`"),
        (json!({"volumes_from": ["side"]}), "cycle"),
    ] {
        write(json!({"image": "a"}), side);
        mesh.run("check compose.yaml").exits(2).says(complaint);
    }
    write(
        json!({"image": "a", "pull_policy": "never", "volumes": ["/:/host"]}),
        json!({"volumes_from": ["web"]}),
    );
    let laptop = mesh.laptop("ci --role deploy --project app --allow host-mounts");
    laptop.may_not("deploy -d compose.yaml").says("volumes_from");
}
