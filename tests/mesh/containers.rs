//! Containers, on test hosts that each have a real engine.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn on(node: usize) -> Value {
    json!({"placement": {"constraints": [format!("node.hostname == n{node}")]}})
}

#[test]
#[ignore = "needs root and Docker"]
fn containers_are_spread_updated_rolled_back_and_removed_and_no_other_is_touched() {
    let mesh = Mesh::with_engines(3, "");
    mesh.docker(0, &format!("run -d --name bystander {BUSYBOX} sleep 600")).ok();
    let extra = json!({
        "hostname": "web{{.Task.Slot}}",
        "environment": {"WHERE": "{{.Node.Hostname}}", "LITERAL": "{{.Other}} $$(id)"},
        "labels": {"tier": "front"},
        "deploy": {"replicas": 3, "update_config": {"failure_action": "rollback"}},
    });
    mesh.deploy_container("v1", "echo out; echo err >&2", &extra).ok();
    assert_eq!([0, 1, 2].map(|host| mesh.containers(host).len()), [2, 1, 1]);
    let task = mesh.json("inspect web.2");
    let format = "{{.HostConfig.RestartPolicy.Name}} {{json .Config.Labels}}";
    let inspect = format!("inspect -f '{format}' app_web.2.{}", task["id"].as_str().unwrap());
    mesh.docker(number(&task["node"]), &inspect)
        .says("no {")
        .says(r#""meshnode.slot":"2""#)
        .says("front");
    mesh.run("logs web.2").ok().says("| out").says("| err");
    let said = mesh.exec("web.2", r#"echo "$(hostname) $WHERE $LITERAL"; exit 9"#).exits(9).stdout;
    assert_eq!(said, format!("web2 {} {{{{.Other}}}} $(id)\n", task["node"].as_str().unwrap()));

    mesh.deploy_container("v2", "", &extra).ok();
    assert_eq!(mesh.marks("exit", "v1").len(), 3, "each stopped by its signal");
    mesh.deploy_container("v3", "crash", &extra).exits(3).says("status 7").says("v3 is broken");
    mesh.run("rm web").ok();
    let leftovers = |host| {
        mesh.docker(host, "ps -a --format {{.Names}}").stdout
            + &mesh.docker(host, "network ls -qf name=meshnode-").stdout
    };
    until("only the bystander is left", || [0, 1, 2].map(leftovers) == ["bystander\n", "", ""]);
    assert_eq!(mesh.containers(0).len(), 1);
}

#[test]
#[ignore = "needs root and Docker"]
fn a_misspelt_image_or_a_missing_program_never_signals_the_old_container() {
    let mesh = Mesh::with_engines(1, "");
    mesh.deploy_container("v1", "", &json!({})).ok();
    mesh.deploy_container("v2", "", &json!({"image": "busybocks:test"}))
        .exits(4)
        .says("cannot pull busybocks");
    mesh.deploy_container("v2", "", &json!({"command": ["nope"]}))
        .exits(4)
        .says("`nope` was not found");
    mesh.deploy_container("v2", "", &json!({"volumes": ["/no/such:/data"]}))
        .exits(4)
        .says("the mount source /no/such does not exist");
    assert!(mesh.marks("signalled", "v1").is_empty() && !std::path::Path::new("/no/such").exists());
}

#[test]
#[ignore = "needs root and Docker"]
fn an_images_own_health_check_command_and_stop_signal_apply() {
    let mesh = Mesh::with_engines(1, "");
    let program =
        r#"CMD ["sh", "-c", "trap \"echo bye; exit\" USR1; while :; do sleep 0.1; done"]"#;
    let check = "HEALTHCHECK --retries=1 CMD test -e /well";
    mesh.dir.write(
        "busybox/tmp/Dockerfile",
        format!("FROM {BUSYBOX}\n{program}\nSTOPSIGNAL SIGUSR1\n{check}"),
    );
    mesh.docker(0, "build -t checked busybox/tmp").ok();
    mesh.compose(json!({
        "web": {"image": "checked", "healthcheck": {"interval": "100ms", "start_period": "1h"}},
    }));
    mesh.run("deploy compose.yaml --detach").ok();
    until("it runs", || mesh.exec("web", "true").status == Some(0));
    assert_eq!(mesh.list("ps")[0]["state"], "starting");
    mesh.exec("web", "touch /well").ok();
    until("it is healthy", || mesh.list("ps")[0]["state"] == "running");
    mesh.exec("web", "rm /well");
    until("it is restarted", || mesh.list("ps")[0]["restarts"] == 1);
    mesh.run("logs web").ok().says("bye");
}

#[test]
#[ignore = "needs root and Docker"]
fn a_container_outlives_the_daemon_with_its_logs_and_exit_status() {
    let mut mesh = Mesh::with_engines(1, "");
    let extra = json!({"restart": "no", "deploy": {"replicas": 2}});
    let prelude = "touch ready; await go; echo unseen; [ $MESH_SLOT = 1 ] || crash";
    mesh.deploy_container("v1", prelude, &extra).ok();
    mesh.stop_daemon(0, Signal::SIGKILL);
    mesh.dir.write("go", "");
    until("one has exited", || mesh.containers(0).len() == 1);
    let survivor = mesh.containers(0);
    mesh.start(0, "");
    until("its status is known", || mesh.json("inspect web.2")["exit_status"] == 7);
    mesh.run("logs web.1").ok().says("unseen");
    assert_eq!((mesh.containers(0), mesh.marks("start", "v1").len()), (survivor, 2));
}

#[test]
#[ignore = "needs root and Docker"]
fn a_singleton_is_fenced_though_its_daemon_is_dead_and_its_engine_hangs() {
    let mut mesh = Mesh::with_engines(3, "--failure-timeout 2s");
    mesh.deploy_container("v1", "", &json!({"x-mesh": {"singleton": true}})).ok();
    let task = &mesh.list("ps")[0];
    let (host, pid) = (number(&task["node"]), task["pid"].as_i64().unwrap() as i32);
    signal(mesh.engine_pid(host), Signal::SIGSTOP);
    mesh.stop_daemon(host, Signal::SIGKILL);
    until("it is replaced", || mesh.marks("start", "v1").len() == 2);
    assert!(!is_alive(pid));
    let events: Vec<_> = mesh.journal().into_iter().map(|it| it.event).collect();
    assert_eq!(events, ["start", "signalled", "exit", "start"]);
}

#[test]
#[ignore = "needs root and Docker"]
fn a_hung_or_restarted_engine_harms_nothing_else() {
    let mut mesh = Mesh::with_engines(2, "--failure-timeout 2s");
    let touchy = json!({
        "healthcheck": {"interval": "100ms", "timeout": "2s", "retries": 1},
        "deploy": on(1),
    });
    let services = |version| {
        json!({
            "web": mesh.container("v1", "", touchy.clone()),
            "job": mesh.service(version, "", json!({"deploy": on(1)})),
        })
    };
    mesh.compose(services("p1"));
    mesh.run("deploy compose.yaml").ok();

    signal(mesh.engine_pid(1), Signal::SIGSTOP);
    until("the mesh knows", || mesh.node(1)["engine"] == false);
    mesh.compose(
        json!({"job": services("p2")["job"], "more": mesh.container("m", "", json!({"scale": 2}))}),
    );
    mesh.run("deploy compose.yaml").ok();
    assert!(mesh.marks("start", "m").iter().all(|it| it.node == "n0"));
    signal(mesh.engine_pid(1), Signal::SIGCONT);
    until("it is back", || mesh.node(1)["engine"] == true);
    assert!(mesh.marks("signalled", "v1").is_empty(), "no probe failed for the engine's sake");

    signal(mesh.engine_pid(1), Signal::SIGTERM);
    mesh.restart_engine(1);
    until("it is restarted", || mesh.marks("start", "v1").len() == 2);
    until("it is healthy", || mesh.list("ps web")[0]["state"] == "running");
    assert_eq!((mesh.marks("start", "p2").len(), mesh.containers(1).len()), (1, 1));
}

#[test]
#[ignore = "needs root, Docker and docker-registry"]
fn a_tag_is_pinned_in_a_private_registry_and_only_pulled_images_are_cleaned_up() {
    let mut mesh = Mesh::with_engines(2, "");
    mesh.start_registry();
    let image = format!("{REGISTRY}/app:latest");
    let push = |edition: &str| {
        mesh.dir.write("busybox/edition", edition);
        mesh.import(0, "busybox", &image, &[]);
        mesh.docker(0, &format!("push {image}")).ok();
    };
    let deploy = |project: &str, cleanup: &str| {
        let extra = json!({"image": image, "deploy": on(1), "x-mesh": {"cleanup": cleanup}});
        mesh.compose(json!({"web": mesh.container("v", "", extra)}));
        mesh.run(&format!("deploy compose.yaml -p {project}")).ok()
    };
    let edition = |project: &str| mesh.exec(&format!("{project}/web"), "cat /edition").ok().stdout;
    let pulled = || mesh.docker(1, &format!("images -q {REGISTRY}/app")).stdout.lines().count();
    push("one");
    deploy("a", "delete");
    deploy("b", "5");
    deploy("b", "5").says("unchanged");
    push("two");
    deploy("a", "delete").says("changed: image");
    deploy("b", "5");
    assert_eq!((edition("b"), pulled()), ("two".into(), 2));
    // The first project has cleaned up the image that the second goes back to.
    mesh.run("rollout undo b/web").ok();
    assert_eq!(edition("b"), "one");
    mesh.run("rm -p b").ok();
    until("the first edition is gone", || pulled() == 1);
    mesh.run("rm -p a").ok();
    until("both are", || pulled() == 0);
    mesh.docker(1, &format!("inspect {BUSYBOX}")).ok();
    mesh.docker(0, &format!("inspect {image}")).ok();

    std::fs::remove_dir_all(mesh.dir.path(".docker")).unwrap();
    mesh.docker(0, &format!("rmi {image}")).ok();
    mesh.run("deploy compose.yaml -p c").exits(4).says("auth");
    assert!(!mesh.run("events").stdout.contains("secret"));
}

#[test]
#[ignore = "needs root and Docker"]
fn a_volume_that_exists_is_found_and_its_users_stay_with_it_beyond_their_removal() {
    let mesh = Mesh::with_engines(3, "");
    mesh.docker(2, &format!("run --rm -v app_data:/data {BUSYBOX} touch /data/old")).ok();
    let mounting = |volumes: Value| mesh.container("v", "", json!({"volumes": volumes}));
    let deploy = |services: Value| {
        let volumes = json!({"data": null, "logs": null, "gone": {"external": true}});
        mesh.dir
            .write("compose.yaml", json!({"services": services, "volumes": volumes}).to_string());
        mesh.run("deploy compose.yaml")
    };
    let both = mounting(json!(["data:/data:ro", "logs:/logs"]));
    deploy(json!({
        "db": mounting(json!(["data:/data"])),
        "logger": mounting(json!(["logs:/logs"])),
        "both": both,
    }))
    .ok();
    assert_eq!(mesh.containers(2).len(), 3);
    mesh.exec("both", "test -e /data/old && ! touch /data/new && touch /logs/kept").ok();
    mesh.run("volume rm app_logs").exits(6).says("used by app/both, app/logger");
    mesh.run("rm -p app").ok();

    deploy(json!({"logger": mounting(json!(["logs:/logs"]))})).ok();
    mesh.exec("logger", "test -e /logs/kept").ok();
    mesh.run("node drain n2").exits(4).says("logger stays");
    mesh.run("volume rm app_data").ok();
    assert_eq!(mesh.docker(2, "volume ls -q").stdout, "app_logs\n");
    deploy(json!({"x": mounting(json!(["gone:/x"]))})).exits(2).says("external volume `gone`");
}

#[test]
#[ignore = "needs root and Docker"]
fn secrets_configs_small_files_options_and_bind_commands_reach_a_container() {
    let mesh = Mesh::with_engines(1, "");
    std::fs::create_dir_all(mesh.dir.path("site/css")).unwrap();
    for (name, content) in [("key", "k1"), ("app.conf", "c1"), ("site/css/main.css", "s1")] {
        mesh.dir.write(name, content);
    }
    mesh.run("secret set token key").ok();
    // Not the usual container, whose writable mount of this directory would keep `site` at home.
    let idle = json!(["sh", "-c", "trap exit TERM; sleep 600 & wait"]);
    let web = json!({
        "image": BUSYBOX, "command": idle,
        "user": "1000", "read_only": true, "tmpfs": "/scratch", "cap_drop": ["ALL"],
        "ulimits": {"nofile": 99}, "extra_hosts": ["there:10.1.2.3"], "depends_on": ["db"],
        "volumes": ["./app.conf:/etc/app.conf:ro", "./site:/site:ro", "/site/uploads"],
        "secrets": [{"source": "token", "uid": "1000", "mode": "0400"}],
        "configs": ["slot"], "deploy": {"update_config": {"monitor": "0s"}},
    });
    let db = json!({
        "image": BUSYBOX,
        "command": idle,
        "x-mesh": {"bindings": {"bind": ["sh", "-c", "echo DB_USER=$$MESH_SERVICE"]}},
    });
    let file = json!({
        "services": {"web": web, "db": db},
        "secrets": {"token": {"external": true}},
        "configs": {
            "slot": {
                "content": r#"slot {{.Task.Slot}} {{env "MESH_NODE"}} {{secret "token"}}"#,
                "template_driver": "golang",
            },
        },
    });
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml").ok();
    // They have travelled, and are not read from here again.
    std::fs::remove_dir_all(mesh.dir.path("site")).unwrap();
    let script =
        "cat /run/secrets/token /etc/app.conf /site/css/main.css /slot; echo $DB_USER $(ulimit -n)
        stat -c %u:%a /run/secrets/token; grep -c there /etc/hosts; \
        touch /scratch/x && ! touch /x 2>/dev/null";
    assert_eq!(mesh.exec("web", script).ok().stdout, "k1c1s1slot 1 n0 k1db 99\n1000:400\n1\n");
    mesh.dir.write("key", "k2");
    mesh.run("secret set token key").ok().says("revision 2");
    assert_eq!(mesh.exec("web", "cat /run/secrets/token").stdout, "k2");
}

#[test]
#[ignore = "needs root and Docker"]
fn limits_hold_for_containers_and_processes_and_running_out_of_memory_is_said() {
    let mesh = Mesh::with_engines(1, "");
    let limits = json!({
        "restart": "no",
        "deploy": {"resources": {"limits": {"memory": "32m", "cpus": "0.5", "pids": 20}}},
    });
    // An engine hears of the kill and of the exit separately, and drops the first if it comes
    // second.
    let glutton = "awk 'BEGIN { for (text = \"x\";;) text = text text }'; sleep 2; exit 137";
    for (name, service) in
        [("boxed", Mesh::container as fn(&_, &_, &_, _) -> _), ("plain", Mesh::service)]
    {
        mesh.compose(json!({name: service(&mesh, "v1", "", limits.clone())}));
        mesh.run("deploy compose.yaml").ok();
        let pid = &mesh.list(&format!("ps {name}"))[0]["pid"];
        let groups = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
        let limit = |controller: &str, files: [&str; 2]| {
            let line = groups.lines().find(|it| it.split([':', ',']).any(|it| it == controller));
            let (directory, file) =
                if line.is_some() { (controller, files[0]) } else { ("", files[1]) };
            let group = line.unwrap_or(groups.trim()).rsplit(':').next().unwrap();
            std::fs::read_to_string(format!("/sys/fs/cgroup/{directory}{group}/{file}")).unwrap()
        };
        assert_eq!(limit("pids", ["pids.max"; 2]), "20\n");
        assert!(limit("cpu", ["cpu.cfs_quota_us", "cpu.max"]).starts_with("50000"));
        mesh.compose(json!({name: service(&mesh, "v2", glutton, limits.clone())}));
        mesh.run("deploy compose.yaml").exits(4).says("ran out of memory");
        mesh.run(&format!("rm {name}")).ok();
    }
}

#[test]
#[ignore = "needs root and Docker"]
fn dev_runs_containers_that_find_each_other_and_leaves_nothing_in_the_engine() {
    let mesh = Mesh::with_engines(1, "");
    let db = json!({
        "image": BUSYBOX,
        "command": "nc -ll -p 99 -e echo hello",
        "volumes": ["/data"],
        "init": true,
    });
    let web = json!({
        "image": BUSYBOX,
        "command": "sh -c 'until nc db 99; do sleep 0.1; done; sleep 600'",
        "scale": 3,
    });
    mesh.compose(json!({"db": db, "web": web}));
    let listing = "ps -aq; docker -H $E network ls -qf name=meshnode-; docker -H $E volume ls -q";
    let everything = || {
        mesh.shell(0, &format!("E={}; docker -H $E {listing}", mesh.engine_socket(0))).ok().stdout
    };
    let mut command = mesh.dir.command("dev compose.yaml");
    let dev = Running::start(
        &mut mesh.network().on(0, command.env("DOCKER_HOST", mesh.engine_socket(0))),
    );
    until("all have heard from db", || dev.printed()[0].matches("| hello").count() == 3);
    assert_eq!(everything().lines().count(), 6);
    signal(dev.pid(), Signal::SIGINT);
    dev.finish().ok();
    assert_eq!(everything(), "");
}

#[test]
#[ignore = "needs root and Docker"]
fn a_volume_that_only_the_image_declares_lasts_through_an_update() {
    let mesh = Mesh::with_engines(1, "");
    mesh.import(0, "busybox", "db", &["VOLUME /data"]);
    mesh.deploy_container("v1", "touch /data/kept", &json!({"image": "db"})).ok();
    mesh.deploy_container("v2", "", &json!({"image": "db"})).ok();
    mesh.exec("web", "test -e /data/kept").ok();
}
