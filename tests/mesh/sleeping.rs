//! Services that sleep while nobody uses them.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn sleepy(mut service: Value, extra: Value) -> Value {
    overlay(&mut service, json!({"x-mesh": {"sleep_after": "1s"}}));
    overlay(&mut service, extra);
    service
}

fn web(mesh: &Mesh, version: &str, extra: Value) -> Value {
    sleepy(mesh.site(version, json!([{"host": "a.example"}])), extra)
}

fn deploy(mesh: &Mesh, services: Value) {
    mesh.compose(services);
    mesh.run("deploy compose.yaml").ok();
}

fn until_all_asleep(mesh: &Mesh) {
    until("all sleep", || {
        mesh.list("ls").iter().all(|it| it["state"] == "sleeping") && mesh.list("ps").is_empty()
    });
}

fn naps(mesh: &Mesh, service: &str) -> usize {
    mesh.run(&format!("events {service}")).ok().stdout.matches("sleeping: ").count()
}

#[test]
fn a_request_through_any_node_wakes_a_service_with_its_data_after_its_providers() {
    let (mesh, receiver) = (Mesh::with_ingress(2), Receiver::start());
    mesh.run(&format!("webhook add chat {}", receiver.url)).ok();
    let prelude = "mark found=$(cat data/note); echo kept >data/note; sleep 0.3; mark ready";
    let db = sleepy(mesh.service("db", prelude, json!({"volumes": ["data:data"]})), json!({}));
    let needs = json!({"depends_on": {"db": {"condition": "service_healthy"}}});
    let api = sleepy(mesh.service("api", "", needs), json!({}));
    let services =
        json!({"db": db, "api": api, "web": web(&mesh, "v1", json!({"depends_on": ["api"]}))});
    mesh.dir
        .write("compose.yaml", json!({"services": services, "volumes": {"data": {}}}).to_string());
    mesh.run("deploy compose.yaml").ok();
    for node in 0..2 {
        until_all_asleep(&mesh);
        mesh.dir.write("journal", "");
        assert_eq!(Browser::at(mesh.at(node, 8080)).get("a.example").task(), "v1.1");
        assert!(mesh.when("found=kept", "db") < mesh.when("ready", "db"));
        assert!(mesh.when("ready", "db") < mesh.when("start", "api"));
    }
    until_all_asleep(&mesh);
    assert!(receiver.taken().iter().all(|it| it["type"] == "test"), "{:?}", receiver.taken());
    assert!(mesh.list("ls").iter().all(|it| it["stuck"] == false));
}

#[test]
fn no_request_is_lost_that_races_the_stop() {
    let mesh = Mesh::with_ingress(2);
    deploy(&mesh, json!({"web": web(&mesh, "v1", json!({}))}));
    let mut browsers = [0, 1].map(|node| Browser::at(mesh.at(node, 8080)));
    // The pauses close in on the moment of the stop from both sides.
    let (mut pause, mut step, mut before) =
        (Duration::from_millis(1200), Duration::from_millis(200), 0);
    for round in 0..12 {
        browsers[round % 2].get("a.example").task();
        let now = naps(&mesh, "web");
        pause = if now > before { pause - step } else { pause + step };
        (step, before) = (step * 2 / 3, now);
        std::thread::sleep(pause);
    }
    until("it has slept", || naps(&mesh, "web") > 0);
    browsers[0].get("a.example").task();
}

#[test]
fn a_connection_wakes_a_service_and_keeps_it_awake_as_a_command_does() {
    let mesh = Mesh::with_ingress(1);
    let tcp = sleepy(mesh.server("tcp", json!({"ports": ["9000:80"]})), json!({}));
    deploy(&mesh, json!({"tcp": tcp, "web": web(&mesh, "v1", json!({}))}));
    until_all_asleep(&mesh);
    let mut stream = BufReader::new(TcpStream::connect(mesh.at(0, 9000)).unwrap());
    let mut greet = || {
        stream.get_mut().write_all(b"hello\n").unwrap();
        assert_eq!((&mut stream).lines().next().unwrap().unwrap(), "tcp.1");
    };
    greet();
    // The other service shows that there has been time to fall asleep.
    for _ in 0..2 {
        Browser::at(mesh.at(0, 8080)).get("a.example").task();
        mesh.until_state("app/web", "sleeping");
    }
    greet();
    assert_eq!(naps(&mesh, "tcp"), 1);
    std::thread::scope(|scope| {
        let script = format!("echo >{}; sleep 3", mesh.dir.path("begun").display());
        let command = scope.spawn({
            let mesh = &mesh;
            move || mesh.exec("tcp", &script)
        });
        until("the command runs", || mesh.dir.path("begun").exists());
        drop(stream);
        command.join().unwrap().ok();
    });
    until_all_asleep(&mesh);
    mesh.exec("tcp", "true").exits(1).says("because it sleeps");
    mesh.run("why tcp").says("it sleeps until the next request");
}

#[test]
fn a_scale_policy_can_keep_a_service_awake() {
    let mesh = Mesh::with_ingress(1);
    let rule = json!({"if": "'office' in facts", "action": "hold", "reason": "the office is open"});
    let policies = json!({"scale": {"module": "rules", "settings": {"rules": [rule]}}});
    mesh.run("fact set office open").ok();
    deploy(&mesh, json!({"web": web(&mesh, "v1", json!({"x-mesh": {"policies": policies}}))}));
    until("it says why", || mesh.run("why web").stdout.contains("the office is open"));
    assert_eq!(naps(&mesh, "web"), 0);
    mesh.run("fact rm office").ok();
    until_all_asleep(&mesh);
    mesh.run("fact set office open").ok();
    mesh.until_state("app/web", "running");
    mesh.run("events web").says("waking up: the office is open");
}

#[test]
fn a_sleeping_service_takes_a_deploy_a_suspension_and_a_restart_of_its_node() {
    let mut mesh = Mesh::with_ingress(1);
    let address = mesh.at(0, 8080);
    let visit = || Browser::at(address).get("a.example");
    deploy(&mesh, json!({"web": web(&mesh, "v1", json!({}))}));
    until_all_asleep(&mesh);
    let rollback = json!({"update_config": {"failure_action": "rollback"}});
    mesh.compose(
        json!({"web": web(&mesh, "bad", json!({"command": ["false"], "deploy": rollback}))}),
    );
    mesh.run("deploy compose.yaml").exits(3);
    until_all_asleep(&mesh);
    assert_eq!(visit().task(), "v1.1");
    until_all_asleep(&mesh);
    deploy(&mesh, json!({"web": web(&mesh, "v2", json!({}))}));
    until_all_asleep(&mesh);

    mesh.run("suspend web").ok();
    assert_eq!(visit().status, 503);
    mesh.run("resume web").ok();
    until_all_asleep(&mesh);
    mesh.run("maintenance on web").ok();
    assert_eq!((visit().status, &*mesh.state("app/web")), (503, "sleeping"));
    mesh.run("maintenance off web").ok();

    mesh.stop_daemon(0, Signal::SIGKILL);
    std::thread::scope(|scope| {
        let waiting = scope.spawn(visit);
        mesh.start(0, "");
        assert_eq!(waiting.join().unwrap().task(), "v2.1");
    });
    until_all_asleep(&mesh);
    deploy(&mesh, json!({"web": web(&mesh, "v2", json!({"x-mesh": {"sleep_after": "off"}}))}));
    mesh.until_state("app/web", "running");
}

#[test]
#[ignore = "needs root and Docker"]
fn a_container_wakes_with_its_sidecar_and_the_database_that_it_reaches_by_name() {
    let mesh = Mesh::with_engines(1, "");
    let container =
        |version, prelude, extra| sleepy(mesh.container(version, prelude, json!({})), extra);
    let store = "mkdir /www; echo rows >/www/index.html; httpd -p 81 -h /www";
    let serve = "mkdir /www; wget -O /www/index.html db:81; httpd -p 80 -h /www";
    deploy(
        &mesh,
        json!({
            "db": container("db", store, json!({})),
            "web": container("web", serve, json!({
                "ports": ["8080:80"],
                "depends_on": {"db": {"condition": "service_healthy"}},
            })),
            "side": mesh.container("side", "", json!({"network_mode": "service:web"})),
        }),
    );
    let visit = || mesh.shell(0, &format!("curl -fsS http://{}:8080/", Network::address(0)));
    for _ in 0..2 {
        until_all_asleep(&mesh);
        mesh.dir.write("journal", "");
        until("the sidecar runs again", || {
            visit().ok().says("rows");
            !mesh.marks("start", "side").is_empty()
        });
    }
}
