//! Deploying from source, with no registry.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const BULK: u64 = 4 << 20;

/// Writes `web/`, whose image has a large layer beneath `/edition`.
fn write_source(mesh: &Mesh, edition: &str) {
    mesh.dir
        .shell(&format!("mkdir -p web; [ -e web/bulk ] || head -c {BULK} /dev/urandom >web/bulk"));
    mesh.dir.write("web/Dockerfile", format!("FROM {BUSYBOX}\nCOPY bulk /\nCOPY edition /\n"));
    mesh.dir.write("web/edition", edition);
}

fn built(mesh: &Mesh, build: Value, mut extra: Value) -> Value {
    overlay(&mut extra, json!({"image": null, "build": build}));
    mesh.container("v", "", extra)
}

fn editions(mesh: &Mesh, slots: u32) -> Vec<String> {
    (1..=slots).map(|slot| mesh.exec(&format!("web.{slot}"), "cat /edition").stdout).collect()
}

#[test]
#[ignore = "needs root and Docker"]
fn a_laptop_sends_only_new_layers_and_the_mesh_needs_it_no_more() {
    let mut mesh = Mesh::engines_alone(5);
    mesh.populate(3, "--failure-timeout 2s");
    mesh.compose(json!({"web": built(&mesh, json!("web"), json!({"scale": 3}))}));
    let laptop = mesh.laptop("ci --role deploy --project app --allow host-mounts");
    let deploy = |flags: &str| {
        Running::start(
            &mut mesh.as_user_of(4, laptop.command(&format!("deploy compose.yaml {flags}"))),
        )
        .finish()
    };
    write_source(&mesh, "one");
    deploy("--dry-run").ok().says("would send");
    assert_eq!([0, 1, 2].map(|node| mesh.stored(node)), [0; 3]);
    deploy("").ok().says("web | ");
    assert_eq!(editions(&mesh, 3), ["one"; 3]);
    deploy("").ok().says("app/web: unchanged");

    write_source(&mesh, "two");
    let before = [0, 1, 2].map(|node| mesh.stored(node));
    deploy("").ok();
    assert_eq!(editions(&mesh, 3), ["two"; 3]);
    assert!((0..3).all(|node| mesh.stored(node) - before[node] < BULK / 10));

    mesh.dir
        .write("web/Dockerfile", format!("FROM {BUSYBOX}\nRUN echo no such $((6 * 7)); exit 1"));
    deploy("").exits(2).says("no such 42").says("cannot build web");
    assert_eq!(mesh.list("rollout history web").len(), 2);
    assert!(!mesh.docker(4, "images").stdout.contains("meshnode"));

    // With the laptop closed, a node that was never sent anything runs both revisions.
    signal(mesh.engine_pid(4), Signal::SIGTERM);
    mesh.grow("--failure-timeout 2s");
    mesh.kill_host(0);
    until("its task has moved", || mesh.containers(3).len() == 1);
    mesh.run("rollout undo web").ok();
    assert_eq!(editions(&mesh, 3), ["one"; 3]);
    mesh.run("node rm n0 --force").ok();
    mesh.run("rm web").ok();
    until("the images are gone", || {
        (1..4).all(|node| {
            mesh.stored(node) == 0 && !mesh.docker(node, "images").stdout.contains("meshnode")
        })
    });
}

#[test]
#[ignore = "needs root and Docker"]
fn each_builder_honours_the_keys_and_the_dockerignore() {
    let mut mesh = Mesh::engines_alone(2);
    mesh.populate(1, "");
    mesh.dir.shell(
        "mkdir -p web/logs docker; cd web; touch kept a.tmp logs/old logs/keep; ln -s kept link",
    );
    mesh.dir
        .write("web/.dockerignore", "\u{feff}**/*.tmp\r\nlogs\r\n!logs/keep\r\n.dockerignore\r\n");
    let instructions = format!(
        "FROM {BUSYBOX} AS wanted\nARG GIVEN\nARG BARE\nCOPY . /src\n\
         RUN echo \"$GIVEN $BARE $(grep -c added.test /etc/hosts)\" >/args\nFROM wanted\nRUN false"
    );
    mesh.dir.write("docker/other", &instructions);
    for (builder, has_tools) in [("BuildKit", true), ("classic", false)] {
        mesh.dir.write(".env", format!("BARE={builder}"));
        let build = json!({
            "context": "web", "dockerfile": "../docker/other", "target": "wanted", "args": [
                "GIVEN=--a b",
                "BARE",
            ],
            "labels": {"by": builder}, "extra_hosts": ["added.test:10.0.0.1"], "tags": ["also:1"],
        });
        let tagged = mesh.container("v", "", json!({"image": "also:1"}));
        let inline = json!({
            "dockerfile_inline": format!("FROM {BUSYBOX}\nRUN echo {builder} >/inline"),
            "context": "docker",
        });
        mesh.compose(json!({
            "web": built(&mesh, build, json!({})),
            "other": built(&mesh, inline, json!({})),
            "tagged": tagged,
        }));
        // Without them it is also on another host than its engine, which cannot push to it then.
        let mut bare = mesh.dir.command("deploy compose.yaml");
        bare.env("PATH", "/nonexistent")
            .env("DOCKER_HOST", mesh.engine_socket(1))
            .env("MESHNODE_SOCKET", mesh.socket(0));
        let mut deploy = || {
            if has_tools {
                mesh.run_on(1, "deploy compose.yaml")
            } else {
                Running::start(&mut bare).finish()
            }
        };
        deploy().ok().says(if has_tools { "web | #1 " } else { "web | Step 1/" });
        let found =
            mesh.exec("web", "cd /src; find . ! -type d | sort; readlink link; cat /args").stdout;
        assert_eq!(found, format!("./kept\n./link\n./logs/keep\nkept\n--a b {builder} 1\n"));
        mesh.exec("other", "cat /inline").says(builder);
        mesh.docker(1, "inspect -f {{.Config.Labels.by}} also:1 app-web").ok().says(builder);
        mesh.exec("tagged", "cat /args").says(builder);
        deploy().ok().says("app/web: unchanged").says("app/other: unchanged");
    }
}

#[test]
#[ignore = "needs root and Docker"]
fn a_service_with_an_image_is_built_on_request_with_its_secrets_and_for_its_twin() {
    let mesh = Mesh::with_engines(1, "");
    mesh.dir.shell("mkdir web; printf file >'a,b'");
    mesh.dir.write(".env", "TOKEN=variable");
    let run = "RUN --mount=type=secret,id=one --mount=type=secret,id=two cat /run/secrets/* >/seen";
    mesh.dir.write("web/Dockerfile", format!("FROM {BUSYBOX}\n{run}"));
    let build = json!({"context": "web", "secrets": ["one", {"source": "token", "target": "two"}]});
    let service = |build: Value| {
        mesh.container("v", "", json!({"image": "mine:1", "pull_policy": "never", "build": build}))
    };
    let secrets = json!({"one": {"file": "a,b"}, "token": {"environment": "TOKEN"}});
    let file = json!({
        "services": {"web": service(build), "worker": service(Value::Null)},
        "secrets": secrets,
    });
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run_on(0, "deploy compose.yaml --dry-run").ok().says("`build` is ignored");
    mesh.run("deploy compose.yaml --build").exits(1).says("without a container engine");
    mesh.run_on(0, "deploy compose.yaml --build").ok();
    for service in ["web", "worker"] {
        assert_eq!(mesh.exec(service, "cat /seen").stdout, "filevariable");
    }
    mesh.run_on(0, "deploy compose.yaml")
        .ok()
        .says("app/web: unchanged")
        .says("app/worker: unchanged");
}

#[test]
#[ignore = "needs root and Docker"]
fn an_image_for_another_architecture_is_caught_at_the_deploy() {
    let mut mesh = Mesh::engines_alone(2);
    mesh.populate(1, "");
    write_source(&mesh, "one");
    mesh.compose(json!({"web": built(&mesh, json!("web"), json!({"platform": "linux/s390x"}))}));
    mesh.run_on(1, "deploy compose.yaml").exits(2).says("the nodes that can run it are");
    mesh.dir.write("web/Dockerfile", "FROM scratch\nCOPY edition /");
    mesh.shell(
        1,
        &format!(
            "DOCKER_BUILDKIT=1 docker --config .docker --host {} build --platform \
        linux/s390x -t foreign web",
            mesh.engine_socket(1)
        ),
    )
    .ok();
    mesh.compose(json!({"web": {"image": "foreign", "pull_policy": "never"}}));
    mesh.run_on(1, "deploy compose.yaml").exits(2).says("is for s390x");
    assert!(mesh.list("ls").is_empty());
}

#[test]
#[ignore = "needs root and Docker"]
fn dev_builds_too_and_leaves_only_the_built_image() {
    let mesh = Mesh::engines_alone(1);
    write_source(&mesh, "one");
    mesh.compose(json!({"web": built(&mesh, json!("web"), json!({"scale": 2}))}));
    let dev =
        Running::start(&mut mesh.as_user_of(0, mesh.dir.command("dev --nodes 2 compose.yaml")));
    until("both run", || mesh.marks("start", "v").len() == 2);
    signal(dev.pid(), Signal::SIGINT);
    dev.finish().ok();
    assert_eq!(
        mesh.docker(0, "images --format {{.Repository}} | sort").stdout,
        "app-web\nbusybox\n"
    );
}

#[test]
#[ignore = "needs root and Docker"]
fn an_image_is_built_on_the_new_image_of_its_base() {
    let mesh = Mesh::with_engines(1, "");
    mesh.dir.shell("mkdir empty");
    let from = |text: &str, extra| {
        built(&mesh, json!({"context": "empty", "dockerfile_inline": text}), extra)
    };
    mesh.compose(json!({
        "child": from("ARG BASE\nFROM $${BASE:-app-web}", json!({"depends_on": ["web"]})),
        "loose": from("FROM app-web\nRUN touch /loose", json!({})),
        "web": built(&mesh, json!("web"), json!({})),
    }));
    for edition in ["one", "two"] {
        write_source(&mesh, edition);
        mesh.run_on(0, "deploy compose.yaml").ok();
        assert_eq!(["child", "loose"].map(|it| mesh.exec(it, "cat /edition").stdout), [edition; 2]);
    }
}

#[test]
#[ignore = "needs root"]
fn a_docker_login_is_found_with_no_home_variable() {
    let mesh = Mesh::of(1);
    mesh.compose(json!({"web": {"image": "registry.invalid/web:1"}}));
    mesh.dir.shell(
        r#"mkdir -p home/.docker bin; echo '{"credsStore": "probe"}' >home/.docker/config.json
        printf '#!/bin/sh\ncat >asked' >bin/docker-credential-probe; chmod +x bin/*
        echo "root:x:0:0::$PWD/home:/bin/sh" >passwd"#,
    );
    // The account's home is moved for this one process, whose environment is as bare as a unit's.
    mesh.dir.shell(&format!(
        "unshare --mount sh -c 'mount --bind passwd /etc/passwd && env -i PATH=$PWD/bin:/bin \
         MESHNODE_SOCKET={} {} deploy compose.yaml -p app --dry-run' || true",
        mesh.socket(0).display(),
        this_build().display()
    ));
    assert_eq!(mesh.dir.read("asked"), "registry.invalid");
}
