//! Where Docker's own ways matter: logins, its stores, its probes and its names.

use serde_json::json;

use crate::harness::*;

#[test]
#[ignore = "needs root, Docker and docker-registry"]
fn an_expired_login_fails_a_deploy_that_cannot_tell_and_a_node_falls_back_on_its_own() {
    let mut mesh = Mesh::with_engines(3, "");
    mesh.start_registry();
    let image = format!("{REGISTRY}/app:latest");
    mesh.import(0, "busybox", &image, &[]);
    mesh.docker(0, &format!("push {image}")).ok();
    mesh.run("node drain n0").ok();
    mesh.run("node drain n2").ok();
    mesh.deploy_container("v1", "", &json!({"image": image})).ok();

    mesh.shell(0, "htpasswd -Bbc accounts me renewed").ok();
    mesh.run("deploy compose.yaml").exits(6).says("cannot tell whether").says("docker login");
    let auths = json!({"auths": {REGISTRY: {"username": "me", "password": "renewed"}}});
    mesh.dir.shell("mkdir login2");
    mesh.dir.write("login2/config.json", auths.to_string());
    mesh.run("node activate n2").ok();
    mesh.run("node drain n1").ok();

    // A registry that does not answer may have a newer image too.
    signal(mesh.engine_pid(3), nix::sys::signal::Signal::SIGKILL);
    mesh.run("deploy compose.yaml").exits(6).says("pull_policy: missing");

    // What a user has tagged is theirs.
    let id = mesh.docker(2, "ps --format {{.Image}}").ok().stdout;
    mesh.docker(2, &format!("tag {} {REGISTRY}/app:mine", id.trim())).ok();
    mesh.run("rm web").ok();
    until("the image is gone where it has no tag", || {
        mesh.docker(1, &format!("images -q {REGISTRY}/app")).stdout.is_empty()
    });
    until("its container is gone", || mesh.docker(2, "ps -aq").stdout.is_empty());
    mesh.run("node rm n2").ok();
    until("the node has cleaned up", || !is_alive(mesh.pid(2)));
    mesh.docker(2, &format!("inspect {REGISTRY}/app:mine")).ok();
}

#[test]
#[ignore = "needs root and Docker"]
fn a_probe_that_times_out_leaves_nothing_in_its_container() {
    let mesh = Mesh::with_engines(1, "");
    let test = "[ ! -e /stop ] || exit 0; echo >> /probes; sleep 771 || exit 1";
    // The shorter ones run out while the engine is still starting the command.
    let timeouts = ["300ms", "20ms", "4ms"];
    let service = |timeout| {
        let check = json!({"test": test, "timeout": timeout, "interval": "200ms", "retries": 1000});
        json!({
            "image": BUSYBOX,
            "command": "sleep 3600",
            "stop_grace_period": "0s",
            "healthcheck": check,
        })
    };
    mesh.compose(timeouts.into_iter().map(|it| (format!("web{it}"), service(it))).collect());
    mesh.run("deploy compose.yaml --detach").ok();
    until("some have timed out", || mesh.exec("web300ms", "cat /probes").stdout.len() >= 4);
    for name in timeouts.map(|it| format!("web{it}")) {
        until("it is told to stop", || mesh.exec(&name, "touch /stop").status == Some(0));
    }
    for name in timeouts.map(|it| format!("web{it}")) {
        until("only the task is left", || {
            let listed = mesh.exec(&name, "ps -o stat,comm").stdout;
            listed.lines().filter(|it| it.ends_with("sleep") && !it.starts_with('Z')).count() == 1
        });
    }
}

#[test]
#[ignore = "needs root and Docker"]
fn a_platform_is_held_to_and_the_engines_warnings_reach_the_log() {
    let mesh = Mesh::with_engines(1, "");
    mesh.deploy_container("v1", "", &json!({"platform": "linux/s390x"})).exits(4).says("platform");
    mesh.deploy_container(
        "v2",
        "",
        &json!({"network_mode": "host", "dns_search": "a.test", "oom_kill_disable": true}),
    )
    .ok();
    mesh.run("logs web").says("container engine warning: ");
}

#[test]
#[ignore = "needs root and Docker"]
fn names_work_as_in_docker_and_behind_a_firewall_that_denies_by_default() {
    let mesh = Mesh::with_engines(1, "");
    let firewall = "iptables -A INPUT -i lo -j ACCEPT; \
        iptables -A INPUT -m conntrack --ctstate ESTABLISHED -j ACCEPT; iptables -P INPUT DROP";
    mesh.shell(0, firewall).ok();
    let plain = json!({
        "runtime": "process",
        "command": "sh -c 'exec busybox nc -ll -p $$PORT -e echo plain'",
        "expose": [7],
    });
    mesh.compose(json!({"a": mesh.container("v1", "", json!({})), "plain": plain}));
    mesh.run("deploy compose.yaml").ok();
    mesh.exec("a", "nc -w 5 plain 7").says("plain");

    let look_up = |query: &str| mesh.exec("a", &format!("nslookup {query}")).stdout;
    let address = |query: &str| {
        look_up(&format!("-type=a {query}")).rsplit("Address: ").next().unwrap().trim().to_owned()
    };
    let service = address("a");
    assert_eq!([address("a.app_default"), address("a 127.0.0.11")], [&service[..]; 2]);
    assert!(look_up(&service).contains("app_a.app_default"), "{}", look_up(&service));
    assert!(look_up(&address("tasks.a")).contains("app_a.1."));
    for unknown in ["b.app_default", "10.210.99.99"] {
        assert!(look_up(unknown).contains("NXDOMAIN"), "{}", look_up(unknown));
    }
}
