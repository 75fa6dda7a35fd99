//! Stored secrets, volumes and `exec`, with processes.

use std::{fs::File, process::Command};

use serde_json::json;

use crate::harness::*;

#[test]
fn a_stored_secret_is_required_kept_while_in_use_and_rolled_out_when_it_changes() {
    let mesh = Mesh::of(1);
    let web = mesh.service("v", "mark $(cat key)-$(stat -c %a key)", json!({"secrets": ["key"]}));
    let file = json!({
        "services": {"web": web},
        "secrets": {"key": {"external": true, "name": "api-key"}},
    });
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml").exits(2).says("meshnode secret set api-key");
    for content in ["alpha", "beta", "beta"] {
        mesh.dir.write("content", content);
        mesh.run("secret set api-key content").ok();
        mesh.run("deploy compose.yaml").ok();
    }
    mesh.run("rollout undo web").ok();
    let read = mesh.journal().into_iter().map(|it| it.event).filter(|it| it.ends_with("-400"));
    assert!(read.eq(["alpha-400", "beta-400", "alpha-400"]));
    mesh.run("secret rm api-key").exits(6).says("used by app/web");
    for command in ["secret ls --json", "events", "inspect web --json", "rollout history web"] {
        assert!(!mesh.run(command).ok().stdout.contains("beta"));
    }
    mesh.run("rm web").ok();
    mesh.run("secret rm api-key").ok();
    assert!(mesh.list("secret ls").is_empty() && mesh.list("config ls").is_empty());
}

#[test]
fn services_that_share_a_volume_go_where_all_can_and_it_is_remembered_until_deleted() {
    let mesh = Mesh::of(3);
    let using = |volume: &str, deploy| {
        mesh.service("v", "", json!({"volumes": [format!("{volume}:data")], "deploy": deploy}))
    };
    let deploy = |services| {
        let volumes = json!({"data": {}, "own": {"name": "own-{{.Task.Slot}}"}});
        mesh.dir
            .write("compose.yaml", json!({"services": services, "volumes": volumes}).to_string());
        mesh.run("deploy compose.yaml").ok();
    };
    let nodes = |service: &str| {
        let tasks = mesh.alive().into_iter().filter(|it| it.service == service);
        tasks.map(|it| it.node).collect::<std::collections::BTreeSet<_>>()
    };
    let fussy = json!({"placement": {"constraints": ["node.hostname == n2"]}});
    deploy(json!({
        "a": using("data", json!({"replicas": 3})),
        "b": using("data", fussy),
        "c": using("own", json!({"replicas": 3})),
    }));
    assert_eq!((nodes("a"), nodes("c").len()), (["n2".into()].into(), 3));
    mesh.run("rm -p app").ok();
    mesh.run("node rm n2").exits(6).says("app_data");
    deploy(json!({"d": using("data", json!({}))}));
    assert_eq!(nodes("d"), ["n2".into()].into());
    mesh.run("rm d").ok();
    assert_eq!(mesh.list("volume ls")[0]["nodes"], json!(["n2"]));
    mesh.run("volume rm app_data").ok();
    assert!(!mesh.dir.path("n2/volumes/app_data").exists() && mesh.list("volume ls").len() == 3);
}

#[test]
fn exec_carries_input_output_and_status_from_any_node_and_ends_with_its_caller() {
    let mut mesh = Mesh::of(2);
    mesh.deploy("v1", "", &json!({"environment": {"WHO": "me"}})).ok();
    mesh.via = 1 - number(&mesh.list("ps")[0]["node"]);
    let exec = |script: &str| {
        let mut command = mesh.dir.command("exec web.1 -- sh -c");
        command.arg(script).env("MESHNODE_SOCKET", mesh.socket(mesh.via));
        command
    };
    let text = "0123456789abcde\n".repeat(100_000);
    mesh.dir.write("input", &text);
    let input = File::open(mesh.dir.path("input")).unwrap();
    let done = Running::start(exec("cat; test -e ready && echo $WHO >&2; exit 42").stdin(input))
        .finish()
        .exits(42);
    assert!(done.stdout == text && done.stderr == "me\n");
    mesh.run("exec web.2 -- true").exits(1).says("no running task");
    mesh.run("exec web -- nope").exits(1).says("cannot start `nope`");

    let waiting = Running::start(&mut exec("echo $$; exec sleep 600"));
    let pid = eventually("it runs", || waiting.printed()[0].trim().parse().ok());
    signal(waiting.pid(), nix::sys::signal::Signal::SIGINT);
    waiting.finish().exits(130);
    until("it has ended", || !is_alive(pid));

    let size = nix::pty::Winsize { ws_row: 31, ws_col: 97, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = nix::pty::openpty(&size, None).unwrap();
    let mut command: Command = exec("stty size </dev/tty >$0");
    command
        .arg(mesh.dir.path("size"))
        .stdin(terminal.slave.try_clone().unwrap())
        .stdout(terminal.slave);
    assert!(command.status().unwrap().success());
    assert_eq!(std::fs::read_to_string(mesh.dir.path("size")).unwrap(), "31 97\n");
}

#[test]
fn no_service_starts_on_an_empty_copy_while_the_real_one_is_out_of_reach() {
    let mesh = Mesh::of(3);
    for found in ["n2/volumes/app_data", "n2/volumes/own-1"] {
        std::fs::create_dir(mesh.dir.path(found)).unwrap();
    }
    let using = |volume: &str, deploy| {
        mesh.service("v", "", json!({"volumes": [format!("{volume}:data")], "deploy": deploy}))
    };
    let deploy = |services, flags: &str| {
        let volumes = json!({"data": {}, "own": {"name": "own-{{.Task.Slot}}"}});
        mesh.dir
            .write("compose.yaml", json!({"services": services, "volumes": volumes}).to_string());
        mesh.run(&format!("deploy compose.yaml {flags}")).ok();
    };
    let spread = json!({"replicas": 2, "placement": {"max_replicas_per_node": 1}});
    let services = json!({"db": using("data", json!({})), "shard": using("own", spread)});
    // First with volumes that were only found, and then with a copy on every node besides.
    for _ in 0..2 {
        mesh.run("node drain n2").ok();
        deploy(services.clone(), "--detach");
        for service in ["db", "shard"] {
            until("it waits", || {
                mesh.run(&format!("why {service}")).stdout.contains("does not hold volume")
            });
        }
        mesh.run("node activate n2").ok();
        until("both run there", || {
            mesh.alive().iter().filter(|it| it.slot == 1 && it.node == "n2").count() == 2
        });
        deploy(json!({"backup": using("data", json!({"mode": "global"}))}), "");
        mesh.run("rm -p app").ok();
    }
}
