//! Health, metrics, logs for machines, and the socket's description.

use std::{net::TcpStream, process::Command};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn tool(mesh: &Mesh, script: &str) -> Finished {
    Running::start(Command::new("sh").args(["-ec", script]).current_dir(mesh.dir.path(""))).finish()
}

#[test]
fn health_and_metrics_follow_the_quorum_and_nothing_else_is_served_over_tcp() {
    let address = format!("{}:9421", own_address());
    let mut mesh = Mesh::with(1, &format!("--metrics-listen {address} --log-format json"));
    (0..2).for_each(|_| mesh.grow(""));
    until("all vote", || mesh.nodes().iter().all(|it| it["voter"] == true));
    mesh.deploy("v1", "", &json!({"scale": 2})).ok();
    let get = |path| http(TcpStream::connect(&address).unwrap(), "GET", path);
    assert_eq!((get("/v1/health").0, get("/v1/token").0, get("/v1/services").0), (200, 404, 404));
    let all: String = (0..3).map(|node| mesh.http(node, "GET", "/v1/metrics").1).collect();
    assert_eq!(
        all.matches(r#"meshnode_service_healthy_replicas{project="app",service="web"} 2"#).count(),
        1
    );
    assert_eq!(all.matches("meshnode_leader 1").count(), 1);

    (1..3).for_each(|node| mesh.stop_daemon(node, Signal::SIGKILL));
    until("it is unhealthy", || get("/v1/health").0 == 503);
    assert!(get("/metrics").1.contains("meshnode_quorum 0"));
    let log = std::fs::read_to_string(mesh.dir.path("n0.log")).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines
            .iter()
            .any(|it| it["level"] == "INFO" && it["message"] == "app/web: created at revision 1")
    );
}

#[test]
#[ignore = "needs promtool"]
fn promtool_accepts_the_metrics() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "", &json!({})).ok();
    mesh.dir.write("metrics", mesh.http(0, "GET", "/v1/metrics").1);
    tool(&mesh, "grep -q meshnode_service_state metrics; promtool check metrics <metrics").ok();
}

#[test]
fn the_description_has_just_the_methods_that_each_route_answers() {
    let mesh = Mesh::of(1);
    let description: Value =
        serde_json::from_str(&mesh.http(0, "GET", "/v1/openapi.json").1).unwrap();
    let paths = description["paths"].as_object().unwrap();
    assert!(paths.len() > 30);
    for (path, operations) in paths {
        for method in ["GET", "POST", "DELETE", "PUT"] {
            let (status, body) = mesh.http(0, method, &path.replace(['{', '}'], ""));
            let is_served = status != 405 && !body.contains("no such route");
            assert_eq!(
                is_served,
                operations.get(method.to_lowercase()).is_some(),
                "{method} {path}: {status} {body}"
            );
        }
    }
}

#[test]
#[ignore = "needs restic, openapi-spec-validator and check-jsonschema"]
fn the_description_is_valid_and_every_read_answers_as_it_says() {
    let mesh = Mesh::with_ingress(1);
    mesh.run("secret set key task.sh").ok();
    let web = |version, prelude| {
        json!({
            "services": {
                "web": mesh.service(version, prelude, json!({
                    "restart": "no",
                    "volumes": ["data:data"],
                    "x-mesh": {"ingress": [{"host": "a.example", "port": 80}]},
                })),
            },
            "volumes": {"data": {}},
        })
    };
    for (file, status) in [(web("v1", ""), 0), (web("v2", "crash"), 4)] {
        mesh.dir.write("compose.yaml", file.to_string());
        mesh.run("deploy compose.yaml").exits(status);
    }
    mesh.set_target("repo", "").ok();
    mesh.run("volume backup --all").ok();
    mesh.run("volume restore app_data").ok();
    let text = mesh.http(0, "GET", "/v1/openapi.json").1;
    let description: Value = serde_json::from_str(&text).unwrap();
    let (mut schemas, mut answers) = (json!({}), json!({}));
    for (path, operations) in description["paths"].as_object().unwrap() {
        if let Some(schema) =
            operations.pointer("/get/responses/200/content/application~1json/schema")
        {
            let (status, body) = mesh.http(
                0,
                "GET",
                &(path
                    .replace("{target}", "web")
                    .replace("{service}", "web")
                    .replace("{project}", "app")
                    .replace("{node}", "n0")
                    .replace("{host}", "a.example")
                    .replace("{digest}", &"0".repeat(64))
                    + "?all=true&from=1&to=2"),
            );
            assert_eq!(status, 200, "{path}");
            (schemas[path], answers[path]) = (schema.clone(), serde_json::from_str(&body).unwrap());
        }
    }
    mesh.dir.write("openapi.json", text);
    mesh.dir.write(
        "schema.json",
        json!({"properties": schemas, "components": description["components"]}).to_string(),
    );
    mesh.dir.write("answers.json", answers.to_string());
    tool(
        &mesh,
        "openapi-spec-validator openapi.json; check-jsonschema --schemafile schema.json \
        answers.json",
    )
    .ok();
}

#[test]
fn a_service_manager_is_told_once_the_socket_answers() {
    let dir = Scratch::new();
    let manager = std::os::unix::net::UnixDatagram::bind(dir.path("notify")).unwrap();
    manager.set_read_timeout(Some(std::time::Duration::from_secs(90))).unwrap();
    let mut start = dir.command("start --listen 127.0.0.1:0 --data-dir node");
    let _node = Running::start(start.env("NOTIFY_SOCKET", dir.path("notify")));
    let mut message = [0; 7];
    manager.recv(&mut message).unwrap();
    assert_eq!(&message, b"READY=1");
    Running::start(&mut dir.command("token --socket node/meshnode.sock")).finish().ok();
}
