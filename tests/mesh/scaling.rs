//! The `scale` hook, and the signals that it goes by.

use serde_json::{Value, json};

use crate::harness::*;

fn deploy(mesh: &Mesh, version: &str, settings: Value) {
    let keys = json!({
        "signals": {
            "queue": {"metric": "jobs_waiting", "port": 80},
            "lag": {"command": ["cat", mesh.dir.path("lag")]},
        },
        "scale": {"min": 2, "max": 5},
        "policies": {"scale": {"module": "autoscale", "settings": settings}},
    });
    let ports = json!([{"published": 9000, "target": 80, "app_protocol": "http"}]);
    mesh.compose(json!({
        "web": mesh.web(version, json!({
            "ports": ports,
            "deploy": {"replicas": 1},
            "x-mesh": keys,
        })),
    }));
    mesh.run("deploy compose.yaml").ok();
}

fn until_replicas(mesh: &Mesh, count: u32) {
    until(&format!("there are {count}"), || {
        mesh.list("ls")[0]["healthy"] == count && mesh.list("ls")[0]["replicas"] == count
    });
}

#[test]
fn it_follows_a_metric_within_its_bounds_and_a_deploy_keeps_the_count() {
    let (mesh, settings) = (
        Mesh::of(2),
        json!({"signal": "queue", "target": 10, "shared": true, "shrink_after": "1s"}),
    );
    deploy(&mesh, "v1", settings.clone());
    until("it is missing", || {
        mesh.json("why web")["scaling"] == "No task reports the signal `queue`"
    });
    until_replicas(&mesh, 2);
    mesh.dir.write("lag", " 1.5\n");
    mesh.dir.write(
        "metrics",
        "# TYPE jobs_waiting gauge\njobs_waiting{uri=\"/\"} 1\njobs_waiting{uri=\"/{a,b}\",} 37\n",
    );
    until_replicas(&mesh, 4);
    deploy(&mesh, "v2", settings);
    assert_eq!(mesh.list("ls")[0]["replicas"], 4);
    mesh.dir.write("metrics", "jobs_waiting 0\n");
    until_replicas(&mesh, 2);

    let decisions = mesh.json("why web")["decisions"].as_array().unwrap().clone();
    let shrinking =
        &decisions.iter().rfind(|it| it["answer"]["action"] == "set").unwrap()["question"];
    let sum = |name: &str| {
        let signals = shrinking["signals"].as_array().unwrap();
        signals.iter().find(|it| it["name"] == name).unwrap()["sum"].as_f64().unwrap()
    };
    assert!(sum("lag") == 6.0 && sum("memory") > 1e6 && sum("cpu") >= 0.0, "{shrinking}");
    assert!(shrinking["context"]["memo"].is_string());
}

#[test]
fn it_follows_the_requests_of_all_gateways() {
    let mesh = Mesh::of(2);
    deploy(&mesh, "v1", json!({"signal": "requests", "target": 5}));
    visiting(&[0, 1].map(|node| mesh.at(node, 9000)), || until_replicas(&mesh, 5));
}

#[test]
fn keys_that_are_wrong_are_refused_with_the_way_out() {
    let mesh = Mesh::empty(None);
    for (keys, complaint) in [
        (json!({"scale": {"min": 3}}), "`max` is missing"),
        (json!({"scale": {"min": 3, "max": 2}}), "is above its `max`"),
        (json!({"policies": {"scale": "autoscale"}}), "needs `x-mesh.scale`"),
        (json!({"policies": {"admit": "restricted"}}), "meshnode policy default admit"),
        (json!({"policies": {"pace": vec!["canary"; 9]}}), "at most 8 policies"),
        (json!({"signals": {"cpu": {"command": "true"}}}), "give this one another name"),
        (json!({"signals": {"a": {"metric": "a"}}}), "either `metric` and `port`, or `command`"),
        (
            json!({"signals": {"a": {"metric": "a{b=c}", "port": 1}}}),
            "select its series with `labels`",
        ),
    ] {
        mesh.compose(json!({"web": mesh.service("v1", "", json!({"x-mesh": keys}))}));
        mesh.run("check compose.yaml").exits(2).says(complaint);
    }
}
