//! A credential does only what its role allows, in its projects.

use serde_json::{Value, json};

use crate::harness::*;

/// A change to either list is a change to what credentials may do. Every other route is an admin's.
const READ: &str = "GET history, GET node-history, GET ready, \
    GET services, GET services/{target}, GET tasks, GET revisions/{service}, \
    GET events, GET why/{service}, \
    GET logs, GET logs/{target}, GET stats, GET releases/{project}, GET ingress, GET volumes, \
    GET moves, GET backup-target, GET backups, GET secrets, \
    GET configs, GET policies, GET nodes, GET encryption, GET settings, GET health, GET metrics, \
    GET openapi.json, GET facts, GET caller, GET risks, GET ingress/{host}";
const DEPLOY: &str = "POST deploy, POST scale, POST suspend, POST resume, POST trigger/{service}, \
    POST remove, POST backups, POST volumes/{name}/verify, \
    POST switchover/{service}, POST facts/{name}, DELETE facts/{name}, \
    POST rollouts/{action}/{service}, POST releases/{project}/undo, POST modules, \
    POST exec/{target}, POST run/{target}, \
    GET sessions/{node}/{session}, POST sessions/{node}/{session}, \
    POST sessions/{node}/{session}/keep, \
    DELETE sessions/{node}/{session}, GET differences/{service}, \
    GET differences-with-env/{service}, \
    POST images/needs, GET images/blobs/{digest}, POST images/blobs/{digest}, \
    POST ingress/{host}, DELETE ingress/{host}, POST maintenance/{service}, \
    DELETE maintenance/{service}, DELETE volumes/{name}, DELETE projects/{name}/volumes, \
    POST secrets/{name}, POST secrets/{name}/dry-run, DELETE secrets/{name}, \
    POST configs/{name}, POST configs/{name}/dry-run, DELETE configs/{name}";

#[test]
fn every_route_is_closed_to_the_roles_below_its_own() {
    let mesh = Mesh::of(1);
    let laptops =
        ["read", "deploy", "admin"].map(|role| mesh.laptop(&format!("{role} --role {role}")));
    let description: Value =
        serde_json::from_str(&mesh.run("request GET openapi.json").ok().stdout).unwrap();
    let mut walked = 0;
    for (path, methods) in description["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys() {
            let route = format!("{} {}", method.to_uppercase(), &path["/v1/".len()..]);
            let needed = [READ, DEPLOY]
                .iter()
                .position(|it| it.split(", ").any(|it| it == route))
                .unwrap_or(2);
            for (role, laptop) in laptops.iter().enumerate() {
                let answer = laptop.run(&format!("request {}", route.replace(['{', '}'], "")));
                assert_eq!(
                    answer.stderr.contains("this needs the `"),
                    role < needed,
                    "{route} as {role}: {answer:?}"
                );
                assert!(role >= needed || answer.status == Some(6));
            }
            walked += usize::from(needed < 2);
        }
    }
    assert_eq!(walked, READ.split(", ").count() + DEPLOY.split(", ").count());
}

#[test]
fn a_reader_sees_its_own_projects_alone_and_no_environment_value() {
    let mesh = Mesh::of(1);
    let laptop = mesh.laptop("ann --role read --project mine");
    mesh.dir.write("secret", "x");
    mesh.run("secret set theirs_token secret").ok();
    mesh.run("fact set incident on -p theirs").ok();
    for (project, value) in [("mine", "hunter1"), ("mine", "hunter2"), ("theirs", "hunter2")] {
        let keys = json!({"environment": {"PASSWORD": value}, "volumes": ["data:data"]});
        let services = json!({
            "web": mesh.service("v1", "echo hi", keys),
            project: mesh.service("v1", "", json!({})),
        });
        mesh.dir.write(
            "compose.yaml",
            json!({"services": services, "volumes": {"data": {}}}).to_string(),
        );
        mesh.run(&format!("deploy compose.yaml -p {project}")).ok();
    }
    let reads = "ls, ps --all, events, inspect web, inspect web.1, why web, logs web, \
        rollout history web, \
        rollout history -p mine, stats, volume ls, secret ls, policy ls, fact ls, ingress, nodes, \
        stats --since 1h, request GET metrics";
    for command in reads.split(", ") {
        let printed = laptop.run(&format!("{command} --json")).ok().stdout;
        assert!(!printed.contains("theirs") && !printed.contains("hunter"), "{command}: {printed}");
    }
    laptop.run("volume ls").says("mine_data");
    let task = mesh.list("ps theirs/web")[0]["id"].as_str().unwrap().to_owned();
    for target in ["theirs/web", "theirs", "theirs.1", "theirs/nothing", &task] {
        laptop.may_not(&format!("logs {target}"));
        laptop.may_not(&format!("inspect {target}"));
    }
    for command in [
        "ls -p theirs",
        "logs -p theirs",
        "events theirs/web",
        "why theirs",
        "scale web=2",
        "exec web -- true",
    ] {
        laptop.may_not(command);
    }
    laptop.run("inspect nothing").exits(1);
}

/// No node has an engine, so these are only recorded.
fn write_file(mesh: &Mesh, keys: Value, top: Value) {
    let mut file = json!({"services": {"web": {"image": "a:1", "pull_policy": "never"}}});
    overlay(&mut file["services"]["web"], keys);
    overlay(&mut file, top);
    mesh.dir.write("compose.yaml", file.to_string());
}

#[test]
fn deploying_reaches_no_host_unless_that_is_granted() {
    let mesh = Mesh::of(1);
    let plain = mesh.laptop("plain --role deploy --project app");
    let with = |grant| mesh.laptop(&format!("{grant} --role deploy --project app --allow {grant}"));
    let [processes, mounts, privileges] = ["processes", "host-mounts", "privileges"].map(with);
    let bound =
        json!({"volumes": {"v": {"driver_opts": {"type": "none", "o": "bind", "device": "/"}}}});
    let mut cases = vec![
        (&processes, json!({"runtime": "process", "command": "true"}), json!({})),
        (&mounts, json!({"volumes": ["/:/host"]}), json!({})),
        (&mounts, json!({"volumes": ["v:/v"]}), bound),
        (
            &mounts,
            json!({"volumes": ["v:/v"]}),
            json!({"volumes": {"v": {"driver": "local-persist"}}}),
        ),
    ];
    let keys = json!({
        "privileged": true,
        "cap_add": ["SYS_ADMIN"],
        "devices": ["/dev/null"],
        "device_cgroup_rules": ["b *:* rwm"],
        "pid": "host",
        "ipc": "host",
        "uts": "host",
        "cgroup": "host",
        "userns_mode": "host",
        "network_mode": "host",
        "security_opt": [
            "seccomp=unconfined",
        ], "annotations": {"a": "b"}, "logging": {"driver": "syslog"}, "post_start": [
            {"command": "true", "privileged": true},
        ],
    });
    cases.extend(
        keys.as_object()
            .unwrap()
            .iter()
            .map(|(key, value)| (&privileges, json!({key: value}), json!({}))),
    );
    for (granted, keys, top) in cases {
        write_file(&mesh, keys, top);
        plain.may_not("deploy -d compose.yaml").says("--allow");
        plain.may_not("deploy --dry-run compose.yaml");
        granted.run("deploy --dry-run compose.yaml").ok();
    }
    // The client is not trusted to put an option under its own key.
    for option in [
        r#"{"HostConfig":{"MaskedPaths":[]}}"#,
        r#"{"hostconfig":{"Privileged":true}}"#,
        r#"{"HostConfig":null}"#,
    ] {
        let container =
            json!({"image": {"name": "a:1", "pull": "never"}, "options": {"tty": option}});
        let spec = json!({
            "name": {"project": "app", "name": "web"},
            "template": {"runtime": {"container": container}},
        });
        plain.may_not(&format!("request POST deploy {}", json!({"services": [spec]})));
    }
    assert!(mesh.list("ls").is_empty());

    // The engine would mount the volume as it was first declared.
    write_file(
        &mesh,
        json!({"volumes": ["v:/v"]}),
        json!({"volumes": {"v": {"driver_opts": {"o": "bind", "device": "/"}}}}),
    );
    mesh.run("deploy -d compose.yaml").ok();
    write_file(&mesh, json!({"volumes": ["v:/v"]}), json!({"volumes": {"v": {}}}));
    plain.may_not("deploy -d compose.yaml").says("host-mounts");
}

#[test]
fn what_an_admin_made_privileged_is_neither_entered_nor_brought_back() {
    let mesh = Mesh::of(1);
    let laptop = mesh.laptop("ci --role deploy --project app");
    mesh.deploy("v1", "", &json!({})).ok();
    for allowed in ["deploy compose.yaml", "scale web=2", "rollout restart web"] {
        laptop.run(allowed).ok();
    }
    laptop.may_not("exec web -- true");
    laptop.may_not("run web -- true");
    mesh.compose(json!({
        "web": mesh.service("v1", "", json!({"x-mesh": {"signals": {"a": {"command": "id"}}}})),
    }));
    laptop.may_not("deploy compose.yaml");

    let provider = json!({
        "image": "a:1",
        "pull_policy": "never",
        "x-mesh": {"bindings": {"bind": "echo BASH_ENV=x"}},
    });
    mesh.compose(
        json!({"db": provider, "web": mesh.service("v1", "", json!({"depends_on": ["db"]}))}),
    );
    laptop.may_not("deploy -d compose.yaml");

    write_file(&mesh, json!({}), json!({}));
    laptop.run("deploy -d compose.yaml").ok();
    for undo in ["web --to 1", "web", "-p app"] {
        laptop.may_not(&format!("rollout undo {undo}"));
    }
    laptop.run("rm web").ok();
}

#[test]
fn another_projects_things_are_out_of_reach_until_an_admin_shares_them() {
    let mesh = Mesh::with_ingress(1);
    let laptop = mesh.laptop("ci --role deploy --project app --allow processes");
    mesh.run("settings set traefik-labels true").ok();
    mesh.run("settings set encrypt-traffic false").ok();
    mesh.dir.write("secret", "x");
    ["token", "app_token"]
        .iter()
        .for_each(|name| _ = mesh.run(&format!("secret set {name} secret")).ok());
    let keys = json!({
        "secrets": ["token"], "volumes": ["data:data"],
        "labels": {"traefik.http.middlewares.key.headers.customrequestheaders.X-Key": "k"},
        "x-mesh": {"ingress": [{"host": "their.example", "port": 80, "tls": "off"}]},
    });
    let top = json!({"secrets": {"token": {"external": true}}, "volumes": {"data": {}}});
    let mut theirs = json!({"services": {"db": mesh.service("v1", "", keys)}});
    overlay(&mut theirs, top);
    mesh.dir.write("theirs.yaml", theirs.to_string());
    mesh.run("deploy theirs.yaml -p app_eu").ok();

    let route = |host| {
        json!({
            "x-mesh": {"ingress": [{"host": host, "path": "/admin", "port": 80, "tls": "off"}]},
        })
    };
    let secret = |name| json!({"secrets": {"s": {"external": true, "name": name}}});
    let process = json!({"runtime": "process", "command": "true", "volumes": ["v:v"]});
    let labels = json!({
        "traefik.enable": "true",
        "traefik.http.routers.r.rule": "Host(`my.example`)",
        "traefik.http.routers.r.middlewares": "key",
    });
    for (keys, top) in [
        (
            json!({"networks": ["n"]}),
            json!({"networks": {"n": {"external": true, "name": "app_eu_default"}}}),
        ),
        (
            json!({"networks": ["n"]}),
            json!({"networks": {"n": {"driver_opts": {"encrypted": ""}}}}),
        ),
        (process.clone(), json!({"volumes": {"v": {"name": "app_eu_data"}}})),
        (
            json!({"volumes": ["v:/v"]}),
            json!({"volumes": {"v": {"name": "app_{{.Node.Hostname}}_data"}}}),
        ),
        (json!({"volumes": ["v:/v"]}), json!({"volumes": {"v": {"name": "the-hosts-own"}}})),
        (json!({"x-mesh": {"binds": ["app_eu/db"]}}), json!({})),
        (route("their.example"), json!({})),
        (route("*.example"), json!({})),
        (json!({"labels": labels}), json!({})),
        (json!({"secrets": ["s"]}), secret("token")),
    ] {
        write_file(&mesh, keys, top);
        laptop.may_not("deploy -d compose.yaml");
    }
    mesh.run("deploy -d compose.yaml").ok();
    for name in ["token", "app_token"] {
        write_file(&mesh, json!({"secrets": ["s"], "image": "a:2"}), secret(name));
        laptop.run("deploy -d compose.yaml").ok();
    }
    for command in [
        "deploy theirs.yaml -p app_eu",
        "rm db",
        "rm -p app_eu",
        "scale db=0",
        "suspend db",
        "rollout restart db",
        "exec db -- true",
    ] {
        laptop.may_not(command);
    }

    mesh.compose(
        json!({"user": mesh.service("v1", "", json!({"x-mesh": {"binds": ["app/web"]}}))}),
    );
    mesh.run("deploy -d compose.yaml -p other").ok();
    laptop.run("rm web --force --yes").exits(6);
    for flags in ["--cascade --yes", "--cascade --dry-run"] {
        laptop.may_not(&format!("rm web {flags}"));
    }
    // A volume stays its project's when nothing else is left of that.
    mesh.run("rm -p app_eu").ok();
    write_file(&mesh, process, json!({"volumes": {"v": {"name": "app_eu_data"}}}));
    laptop.may_not("deploy -d compose.yaml");
}

#[test]
fn without_a_quorum_a_credential_reads_but_reaches_no_task_data_or_secret() {
    let mut mesh = Mesh::with(3, "--failure-timeout 30s");
    let here = json!({"placement": {"constraints": ["node.hostname == n0"]}});
    let web = mesh.service("v1", "", json!({"volumes": ["data:data"], "deploy": here}));
    let file = json!({"services": {"web": web}, "volumes": {"data": {}}});
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml").ok();
    let laptop = mesh.laptop("ann --role admin");
    let (hosts, credential) = (laptop.hosts, laptop.credential);
    mesh.kill_host(1);
    mesh.kill_host(2);

    let spawn = |arguments: &str| {
        let mut command = mesh.dir.command(arguments);
        Running::start(command.env("MESHNODE_HOST", &hosts).env("MESHNODE_ACCESS", &credential))
    };
    let refused = [
        "exec web -- touch entered",
        "run web -- true",
        "volume export app_data",
        "backup mesh.backup",
        "token",
        "request POST recover",
        "request GET differences-with-env/web?from=1&to=1",
    ];
    for (running, command) in refused.map(spawn).into_iter().zip(refused) {
        let answer = running.finish();
        assert!(
            answer.status != Some(0) && answer.stderr.contains("revoked"),
            "{command}: {answer:?}"
        );
    }
    for running in ["ls", "logs web", "why web"].map(spawn) {
        running.finish().ok();
    }
    mesh.exec("web", "[ ! -e entered ]").ok();
}

#[test]
fn a_projects_credential_gets_its_own_release_events() {
    let mesh = Mesh::of(1);
    let laptop = mesh.laptop("ann --role read --project mine");
    write_file(&mesh, json!({}), json!({}));
    for project in ["mine", "theirs"] {
        mesh.run(&format!("deploy -d compose.yaml -p {project}")).ok();
    }
    let events: Vec<Value> =
        serde_json::from_str(&laptop.run("events --json").ok().stdout).unwrap();
    let is_release = |it: &&Value| it["message"].as_str().unwrap().starts_with("release 1 of");
    let projects = Vec::from_iter(events.iter().filter(is_release).map(|it| &it["project"]));
    assert_eq!(projects, ["mine"]);
}
