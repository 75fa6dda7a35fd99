//! A volume has one writer at a time, and no write is lost in silence.

use serde_json::{Value, json};

use crate::harness::*;

fn deploy(mesh: &Mesh, version: &str, extra: Value, volume: Value) -> Finished {
    let mut keys =
        json!({"volumes": ["data:data"], "deploy": {"update_config": {"order": "start-first"}}});
    overlay(&mut keys, extra);
    let file =
        json!({"services": {"db": mesh.service(version, "", keys)}, "volumes": {"data": volume}});
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml").ok()
}

#[test]
fn start_first_stops_a_slot_first_unless_its_data_takes_two_writers() {
    let concurrent = json!({"x-mesh": {"concurrent": true}});
    let bound = |keys: &Value| {
        let mut mount = json!({"type": "bind", "source": "${DIR}", "target": "data"});
        overlay(&mut mount, keys.clone());
        json!({"volumes": [mount]})
    };
    for (extra, volume, overlaps) in [
        (json!({}), json!({}), false),
        (json!({}), concurrent.clone(), true),
        (json!({"scale": 2}), json!({}), true),
        (json!({"scale": 2}), json!({"name": "part-{{.Task.Slot}}"}), false),
        (bound(&json!({})), json!({}), false),
        (bound(&concurrent), json!({}), true),
    ] {
        let mesh = Mesh::of(1);
        for version in ["v1", "v2"] {
            deploy(&mesh, version, extra.clone(), volume.clone());
        }
        assert_eq!(
            mesh.when("start", "v2") < mesh.when("exit", "v1"),
            overlaps,
            "{extra} {volume}"
        );
    }
}

#[test]
fn run_starts_no_second_copy_of_a_service_on_its_live_volume() {
    let mesh = Mesh::of(1);
    deploy(&mesh, "v1", json!({}), json!({}));
    mesh.run("run db").exits(6).says("is running and writes to app_data");
    mesh.run("run db -- ls data").ok();
    assert_eq!(mesh.marks("start", "v1").len(), 1);
}

#[test]
fn an_exec_ends_with_its_task_and_every_row_that_it_wrote_is_moved() {
    let mesh = Mesh::of(2);
    // With no probes, which have what they leave behind killed in any case.
    deploy(&mesh, "v1", json!({"healthcheck": {"disable": true}}), json!({}));
    let to = 1 - number(&mesh.list("ps")[0]["node"]);
    let mut command = mesh.dir.command("exec db -- sh -c");
    command.arg("cd data; while echo row >>rows; do echo written; sleep 0.01; done");
    let writer = Running::start(command.env("MESHNODE_SOCKET", mesh.socket(0)));
    until("it writes", || !writer.printed()[0].is_empty());
    mesh.run(&format!("volume move app_data n{to}")).ok();
    let acknowledged = writer.finish().exits(137).stdout.lines().count();
    let rows = |node| mesh.dir.read(&format!("n{node}/volumes/app_data/rows")).lines().count();
    assert!(rows(to) == rows(1 - to) && rows(to) >= acknowledged);
}

fn assert_writes_fail_unless_disposable(
    mesh: &Mesh,
    service: impl Fn(Value) -> Value,
    target: &str,
) {
    mesh.dir.write("users.json", "[]");
    let mut keys = json!({"volumes": [format!("./users.json:{target}")]});
    mesh.compose(json!({"web": service(keys.clone())}));
    mesh.run("deploy compose.yaml").ok().says("mounted read-only");
    for write in [format!("echo 1 >{target}"), format!("echo 1 >new; mv new {target}")] {
        assert_ne!(mesh.exec("web", &write).status, Some(0), "{write}");
    }
    assert_eq!(mesh.exec("web", &format!("cat {target}")).ok().stdout, "[]");

    keys["x-mesh"] = json!({"disposable": [target]});
    mesh.compose(json!({"web": service(keys)}));
    assert!(!mesh.run("deploy compose.yaml").ok().stderr.contains("read-only"));
    mesh.exec("web", &format!("echo 1 >{target}")).ok();
}

#[test]
#[ignore = "needs root"]
fn a_process_cannot_write_to_an_embedded_file_even_as_root() {
    let mesh = Mesh::of(1);
    assert_writes_fail_unless_disposable(&mesh, |keys| mesh.service("v1", "", keys), "users.json");
}

#[test]
#[ignore = "needs root and Docker"]
fn a_container_cannot_write_to_an_embedded_file() {
    let mesh = Mesh::with_engines(1, "");
    assert_writes_fail_unless_disposable(
        &mesh,
        |keys| mesh.container("v1", "", keys),
        "/users.json",
    );
}

#[test]
#[ignore = "needs root and Docker"]
fn a_task_waits_for_the_container_that_its_volume_is_taken_over_from() {
    let mesh = Mesh::with_engines(1, "");
    mesh.docker(
        0,
        &format!("run -d --network none --name old -v app_data:/data {BUSYBOX} sleep 600"),
    )
    .ok();
    let db = mesh.container("v1", "", json!({"volumes": ["data:/data"]}));
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"db": db}, "volumes": {"data": {}}}).to_string(),
    );
    let deploying = mesh.spawn("deploy compose.yaml");
    until("it says so", || {
        mesh.run("why db").stdout.contains("waiting for the container old to stop")
    });
    assert_eq!(mesh.journal(), []);
    mesh.docker(0, "kill old").ok();
    deploying.finish().ok();
}

#[test]
#[ignore = "needs root, and the binary of release 2 in RELEASE_2"]
fn a_process_with_an_embedded_file_restarts_under_its_old_keeper_once_the_format_has_risen() {
    let mut mesh = Mesh::empty(None);
    mesh.dir.program = std::env::var_os("RELEASE_2").unwrap().into();
    mesh.grow("");
    mesh.dir.write("conf", "a");
    mesh.deploy("v1", "", &json!({"volumes": ["./conf:conf:ro"]})).ok();
    mesh.restart_as(0, &this_build());
    mesh.dir.program = this_build();
    mesh.run("settings set format 3").ok();
    signal(mesh.alive()[0].pid, nix::sys::signal::Signal::SIGKILL);
    until("it has restarted", || mesh.marks("start", "v1").len() == 2);
}
