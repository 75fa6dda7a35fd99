//! The dashboard's server. `node/dashboard/tests` has its pages.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use serde_json::json;

use crate::harness::*;

struct Dashboard {
    host: String,
    secret: String,
    _command: Running,
}

impl Dashboard {
    fn of(command: Running) -> Self {
        let address = eventually("it says where it is", || {
            Some(command.printed()[0].strip_suffix("/\n")?.to_owned())
        });
        let (host, secret) = address.strip_prefix("http://").unwrap().split_once('/').unwrap();
        Self { host: host.into(), secret: secret.into(), _command: command }
    }

    fn exchange(&self, line: &str, headers: &str, body: &str) -> String {
        let (mut connection, mut answer) = (TcpStream::connect(&self.host).unwrap(), String::new());
        let request = format!(
            "{line} HTTP/1.1\r\n{headers}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        connection.write_all(request.as_bytes()).unwrap();
        connection.read_to_string(&mut answer).unwrap();
        answer
    }

    /// As its own page would.
    fn ask(&self, route: &str, body: &str) -> String {
        let line = route.replacen(' ', &format!(" /{}/", self.secret), 1);
        self.exchange(&line, &format!("host: {0}\r\norigin: http://{0}", self.host), body)
    }
}

fn status(answer: &str) -> &str {
    &answer["HTTP/1.1 ".len()..][..3]
}

#[test]
fn it_takes_only_its_own_pages_requests_for_the_routes_that_they_use() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "", &json!({})).ok();
    mesh.run("ui --no-open --listen 0.0.0.0:0").exits(2).says("loopback");
    let ui = Dashboard::of(mesh.spawn("ui --no-open"));
    let page = ui.ask("GET ", "");
    assert!(page.contains("<title>") && page.contains("default-src 'none'"), "{page}");
    assert!(ui.ask("GET v1/services", "").contains("web"));

    let (Dashboard { host, secret, .. }, scale) = (&ui, r#"{"web": 2}"#);
    for (line, headers) in [
        ("GET /".into(), format!("host: {host}")),
        ("GET /v1/services".into(), format!("host: {host}")),
        (format!("GET /{}/v1/services", &secret[1..]), format!("host: {host}")),
        (format!("GET /{secret}/v1/services"), "host: rebound.test".into()),
        (format!("POST /{secret}/v1/scale"), format!("host: {host}")),
        (format!("POST /{secret}/v1/scale"), format!("host: {host}\r\norigin: http://127.0.0.1:1")),
        (format!("POST /{secret}/v1/scale"), format!("host: {host}\r\norigin: null")),
    ] {
        assert_eq!(status(&ui.exchange(&line, &headers, "")), "403", "{line} with {headers}");
    }
    let closed = "GET v1/token, GET v1/backup, GET v1/services/../token, GET v1/logs/.., \
        GET v1/policies/canary, \
        POST v1/deploy, POST v1/exec/web, POST v1/nodes/n0/force-remove, POST v1/settings, \
        GET ../Cargo.toml";
    for route in closed.split(", ") {
        assert!(ui.ask(route, "").contains("does not use this route"), "{route}");
    }
    assert_eq!(mesh.versions(), ["v1"]);
    assert_eq!(status(&ui.ask("POST v1/scale", scale)), "200");
    mesh.until_versions(&["v1", "v1"]);
}

#[test]
fn it_has_the_callers_role_and_replays_no_file() {
    let mesh = Mesh::of(1);
    mesh.deploy("v1", "", &json!({"environment": {"COLOUR": "red"}})).ok();
    mesh.deploy("v1", "", &json!({"environment": {"COLOUR": "blue"}})).ok();
    let (admin, reader) =
        (mesh.spawn("ui --no-open"), mesh.laptop("ann --role read").spawn("ui --no-open"));
    let [admin, reader] = [admin, reader].map(Dashboard::of);
    assert!(reader.ask("GET v1/caller", "").contains(r#""role":"read""#));
    assert!(reader.ask("POST v1/scale", r#"{"web": 2}"#).contains("the `deploy` role"));
    assert!(reader.ask("GET v1/differences/web?from=1&to=2", "").contains("the `deploy` role"));
    let hidden = admin.ask("GET v1/differences/web?from=1&to=2", "");
    assert!(hidden.contains("COLOUR") && !hidden.contains("blue"), "{hidden}");
    let shown = admin.ask("GET v1/differences-with-env/web?from=1&to=2", "");
    assert!(shown.contains(r#""old":"red","new":"blue""#), "{shown}");

    let decisions = mesh.json("why web")["decisions"].clone();
    let decision = decisions.as_array().unwrap().iter().find(|it| it["hook"] == "pace").unwrap();
    let replay = |ui: &Dashboard, policy: &str| {
        ui.ask("POST replay", &json!({"policy": policy, "decision": decision}).to_string())
    };
    assert!(replay(&reader, "builtin").contains(r#""differs":false"#));
    mesh.dir.write("mine.wasm", mesh_policy_host::cache::shipped("canary").unwrap());
    assert_eq!(status(&replay(&admin, "./mine.wasm")), "404");
}

#[test]
fn the_browser_is_given_an_address_that_works_once() {
    let mesh = Mesh::of(1);
    mesh.dir.shell(r#"printf '#!/bin/sh\necho "$1" >opened' >xdg-open; chmod +x xdg-open"#);
    let mut command = mesh.dir.command("ui");
    let ui = Dashboard::of(Running::start(
        command.env("PATH", mesh.dir.path("")).env("MESHNODE_SOCKET", mesh.socket(0)),
    ));
    let ticket = eventually("it is opened", || {
        Some(mesh.dir.read("opened").strip_suffix('\n')?.rsplit('/').next()?.to_owned())
    });
    let open = || ui.exchange(&format!("GET /{ticket}"), &format!("host: {}", ui.host), "");
    assert!(ticket != ui.secret && open().contains(&format!("location: /{}/", ui.secret)));
    assert_eq!(status(&open()), "403");
}
