//! One project cannot reach another, or the host.

use std::net::{SocketAddr, TcpListener, TcpStream};

use mesh_core::ids::Digest;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// Without an engine, it is only recorded.
fn write_web(mesh: &Mesh, keys: Value) {
    let mut web = json!({"image": "a:1", "pull_policy": "never"});
    overlay(&mut web, keys);
    mesh.compose(json!({"web": web}));
}

fn port_of(mesh: &Mesh, node: usize) -> u16 {
    mesh.address(node).parse::<SocketAddr>().unwrap().port()
}

#[test]
fn a_credential_publishes_no_port_that_a_program_on_any_host_listens_on() {
    let mesh = Mesh::of(2);
    let laptop = mesh.laptop("ci --role deploy --project app");
    let sshd = TcpListener::bind(mesh.at(1, 2222)).unwrap();
    write_web(&mesh, json!({"ports": ["2222:22/udp"]}));
    laptop.run("deploy -d compose.yaml").ok();
    let on_host =
        json!({"target": 22, "published": 2222, "mode": "host", "host_ip": mesh.at(1, 0).ip()});
    for port in [on_host, json!("2222:22")] {
        write_web(&mesh, json!({"ports": [port]}));
        for flag in ["-d", "--dry-run"] {
            laptop.may_not(&format!("deploy {flag} compose.yaml")).says("another program listens");
        }
    }

    // Nor by going back to a revision that had the port while it was free.
    drop(sshd);
    laptop.run("deploy -d compose.yaml").ok();
    until("the port is open", || TcpStream::connect(mesh.at(1, 2222)).is_ok());
    write_web(&mesh, json!({}));
    laptop.run("deploy -d compose.yaml").ok();
    let _sshd = eventually("the port is free", || TcpListener::bind(mesh.at(1, 2222)).ok());
    laptop.may_not("rollout undo web --to 2 -d").says("another program");

    write_web(&mesh, json!({"ports": [format!("{}:80", port_of(&mesh, 1))]}));
    for refusal in [laptop.run("deploy -d compose.yaml"), mesh.run("deploy -d compose.yaml")] {
        refusal.exits(6).says("meshnode itself listens");
    }
}

/// The gateway tries a taken port again and again, so it is enough that it does not try.
fn assert_gateway_leaves_port(mesh: &Mesh, port: u16) {
    let said = format!("port {port} is not published on this node");
    until("the gateway is not given the port", || mesh.log(0).contains(&said));
}

#[test]
fn the_gateway_gives_up_and_never_takes_a_port_of_the_daemons() {
    let mut mesh = Mesh::of(1);
    let [listen, metrics, other] = [8081, 8082, 8080].map(|port| mesh.at(0, port));
    mesh.compose(
        json!({"web": mesh.server("v1", json!({"ports": ["8080:80", "8081:80", "8082:80"]}))}),
    );
    mesh.run("deploy compose.yaml").ok();
    for flags in [format!("--listen {listen}"), format!("--metrics-listen {metrics}")] {
        mesh.stop_daemon(0, Signal::SIGTERM);
        mesh.start(0, &flags);
        until("its other port serves", || request(other, "hello").is_ok_and(|it| it == "v1.1"));
    }
    [listen, metrics].iter().for_each(|it| assert_gateway_leaves_port(&mesh, it.port()));
    mesh.run("scale web=2").ok();
    let gateways = mesh.gateways(0);
    mesh.stop_daemon(0, Signal::SIGKILL);
    assert!(request(other, "hello").is_ok());
    assert!([listen, metrics].iter().all(|it| TcpStream::connect(it).is_err()));
    mesh.start(0, &format!("--metrics-listen {metrics}"));
    mesh.run("scale web=1").ok();
    assert_eq!(mesh.gateways(0), gateways);
}

#[test]
#[ignore = "needs the binary of release 2 in RELEASE_2"]
fn a_node_is_upgraded_though_its_gateway_has_taken_its_port() {
    let mut mesh = Mesh::empty(None);
    mesh.dir.program = std::env::var_os("RELEASE_2").expect("RELEASE_2 names its binary").into();
    mesh.populate(1, "");
    let (own, other) = (mesh.at(0, port_of(&mesh, 0)), mesh.at(0, 8080));
    let ports = json!({"ports": ["8080:80", format!("{}:80", own.port())]});
    mesh.compose(json!({"web": mesh.server("v1", ports)}));
    mesh.run("deploy compose.yaml").ok();
    let task = mesh.list("ps")[0]["pid"].clone();
    mesh.stop_daemon(0, Signal::SIGTERM);
    until("the gateway has the port", || request(own, "hello").is_ok_and(|it| it == "v1.1"));

    mesh.dir.program = this_build();
    mesh.start(0, "");
    assert_gateway_leaves_port(&mesh, own.port());
    until("its other port serves", || request(other, "hello").is_ok_and(|it| it == "v1.1"));
    assert_eq!(mesh.list("ps")[0]["pid"], task);
    for command in ["deploy compose.yaml", "scale web=2", "rm web"] {
        mesh.run(command).ok();
    }
}

#[test]
fn another_projects_connections_and_nodes_are_out_of_reach() {
    let mesh = Mesh::of(1);
    let laptop = mesh.laptop("ci --role deploy --project blog");
    let web = mesh.server("web", json!({"ports": ["8080:80"], "depends_on": ["db"]}));
    mesh.compose(json!({"db": mesh.server("db", json!({"expose": [5432]})), "web": web}));
    mesh.run("deploy compose.yaml -p shop").ok();
    let relay = mesh.exec("shop/web", "echo $DB_HOST:$DB_PORT").ok().stdout;
    let relay: SocketAddr = relay.trim().parse().unwrap();
    for keys in [
        json!({"ports": [format!("{relay}:80")]}),
        json!({"ports": [format!("{}:80", relay.port())]}),
        json!({"ports": ["8080:80"]}),
        json!({"x-mesh": {"placement": {"apart_from": ["shop/db"]}}}),
    ] {
        write_web(&mesh, keys);
        laptop.may_not("deploy -d compose.yaml -p blog");
    }
    assert_eq!(request(mesh.at(0, 8080), "relay").unwrap(), "db.1");
}

#[test]
fn a_credential_runs_a_stored_image_only_once_it_has_sent_every_part_itself() {
    let mesh = Mesh::of(1);
    let laptops = [("ci", "shop"), ("ann", "shop"), ("bob", "blog")]
        .map(|(name, project)| mesh.laptop(&format!("{name} --role deploy --project {project}")));
    let [shop, colleague, blog] = [0, 1, 2];
    let manifest = |config: &str, layer: &str| {
        let blob = |it: &str| json!({"digest": Digest::of(it.as_bytes()), "size": it.len()});
        json!({"config": blob(config), "layers": [blob(layer)]}).to_string()
    };
    let path = |blob: &str| format!("images/blobs/{}", Digest::of(blob.as_bytes()));
    let post = |laptop: usize, blob: &str, bytes: &str| {
        laptops[laptop].run(&format!("request POST {}?size={} {bytes}", path(blob), blob.len()))
    };
    let send = |laptop: usize, blobs: &[&str]| {
        blobs.iter().for_each(|it| drop(post(laptop, it, it).ok()));
    };
    let is_offered = |laptop: usize, blob: &str| {
        let state = laptops[laptop].run(&format!("request GET {}", path(blob))).ok().stdout;
        !serde_json::from_str::<Value>(&state).unwrap()["size"].is_null()
    };
    let deploy = |laptop: usize, project: &str, manifest: &str| {
        let stored = json!({"manifest": Digest::of(manifest.as_bytes()), "id": "any"});
        let image = json!({"name": "mine", "pin": {"stored": {"amd64": stored}}});
        let template = json!({"runtime": {"container": {"image": image}}});
        let spec = json!({"name": {"project": project, "name": "web"}, "template": template});
        laptops[laptop].run(&format!("request POST deploy {}", json!({"services": [spec]})))
    };
    let [config, source, other] = ["[1]", "[2]", "[3]"];
    let (whole, mixed) = (manifest(config, source), manifest(other, source));
    send(shop, &[config, source, &whole]);
    deploy(shop, "shop", &whole).ok();

    assert!(!is_offered(blog, source));
    post(blog, source, "[9]").says("does not match");
    send(blog, &[other, &mixed, &whole]);
    for manifest in [&whole, &mixed] {
        deploy(blog, "blog", manifest).exits(6).says("has not sent");
    }
    send(blog, &[source]);
    deploy(blog, "blog", &mixed).ok();

    // What a project has needs no sending, with any of its credentials.
    assert!(is_offered(colleague, source) && !is_offered(colleague, other));
    send(colleague, &[other, &mixed]);
    deploy(colleague, "shop", &mixed).ok();
}

#[test]
#[ignore = "needs root, Docker and a registry"]
fn a_project_runs_no_image_that_another_built_or_pulled() {
    let mut mesh = Mesh::engines_alone(2);
    mesh.populate(1, "");
    mesh.start_registry();
    let idle = |keys: Value| {
        let mut service = json!({"command": "sleep 600", "stop_grace_period": "0s"});
        overlay(&mut service, json!({"deploy": {"update_config": {"monitor": "0s"}}}));
        overlay(&mut service, keys);
        service
    };
    for (directory, text) in [("shop", "source"), ("blog", "own")] {
        mesh.dir.shell(&format!("mkdir {directory}; echo {text} >{directory}/text"));
        mesh.dir.write(&format!("{directory}/Dockerfile"), format!("FROM {BUSYBOX}\nCOPY text /"));
    }
    let private = format!("{REGISTRY}/private:1");
    mesh.import(0, "busybox", &private, &["ENV PRIVATE=1"]);
    let pushed = mesh.docker(0, &format!("push {private}")).ok().stdout;
    let digest = pushed.split_whitespace().find(|it| it.starts_with("sha256:")).unwrap();
    let laptop = mesh.laptop("ci --role deploy --project blog");
    // It asks for a name that nothing has yet.
    mesh.compose(
        json!({"early": idle(json!({"image": "extra:1", "pull_policy": "never", "scale": 0}))}),
    );
    let early = laptop.command("deploy compose.yaml -p blog");
    Running::start(&mut mesh.as_user_of(1, early)).finish().ok();
    let built = idle(json!({"build": {"context": "shop", "tags": ["extra:1"]}}));
    mesh.compose(json!({"web": built, "api": idle(json!({"image": private}))}));
    mesh.run_on(0, "deploy compose.yaml -p shop").ok();
    mesh.run("scale early=1 -d").ok();
    until("its task is refused the image", || {
        mesh.run("why early").stdout.contains("belongs to another project")
    });
    mesh.run("rm early").ok();

    let deploy = |services: Value, has_login: bool| {
        mesh.compose(services);
        let mut command = laptop.command("deploy compose.yaml -p blog");
        if !has_login {
            command.env("DOCKER_CONFIG", mesh.dir.path("no-login"));
        }
        Running::start(&mut mesh.as_user_of(1, command)).finish()
    };
    let id = mesh.docker(0, "inspect -f {{.Id}} shop-web").ok().stdout.trim().to_owned();
    let names = mesh.docker(0, "images --format {{.Repository}}:{{.Tag}}").ok().stdout;
    let loaded = names.lines().find(|it| it.starts_with("meshnode.invalid")).unwrap();
    let by_digest = format!("{REGISTRY}/private@{digest}");
    let spellings = ["shop-web", "docker.io/library/shop-web", "extra:1", &id, &id[..10], loaded];
    for image in spellings.into_iter().chain([&*private, &by_digest]) {
        let web = idle(json!({"image": image, "pull_policy": "missing"}));
        deploy(json!({"web": web}), false).exits(6).says("another project's image");
    }
    let sidecar =
        idle(json!({"image": "shop-web", "pull_policy": "never", "volumes_from": ["web"]}));
    let base = idle(json!({"image": BUSYBOX, "pull_policy": "never"}));
    deploy(json!({"web": base, "side": sidecar}), false).exits(6).says("another project's image");
    for verb in ["run", "exec"] {
        let command = laptop.command(&format!("{verb} shop/web -- cat /text"));
        Running::start(&mut mesh.as_user_of(1, command)).finish().exits(6).says("may not");
    }

    // What it builds, what the nodes have for all, and what its own login can pull.
    let own = idle(json!({"build": "blog"}));
    deploy(json!({"web": own, "base": base, "api": idle(json!({"image": by_digest}))}), true).ok();
    assert_eq!(mesh.exec("blog/web", "cat /text").ok().stdout, "own\n");

    // Its own image of another project's name is sent, and the node's is not used.
    mesh.docker(1, "tag blog-web shop-web").ok();
    deploy(json!({"web": idle(json!({"image": "shop-web", "pull_policy": "never"}))}), false).ok();
    assert_eq!(mesh.exec("blog/web", "cat /text").ok().stdout, "own\n");
}

#[test]
#[ignore = "needs root and Docker"]
fn a_container_reaches_another_projects_process_only_where_that_is_published() {
    let mesh = Mesh::with_engines(2, "");
    let everywhere = json!({"mode": "global", "update_config": {"monitor": "0s"}});
    let idle = json!({
        "image": BUSYBOX,
        "command": "sleep 600",
        "stop_grace_period": "0s",
        "deploy": everywhere,
    });
    let script = format!(
        "echo $$PORT >{}$$MESH_NODE; exec busybox nc -ll -p $$PORT -e echo hello",
        mesh.dir.path("port-").display()
    );
    let db = json!({
        "runtime": "process",
        "command": ["sh", "-c", script],
        "ports": ["7007:7"],
        "deploy": everywhere,
    });
    mesh.compose(json!({"db": db, "web": idle}));
    mesh.run("deploy compose.yaml -p shop").ok();
    mesh.compose(json!({"web": idle}));
    mesh.run("deploy compose.yaml -p blog").ok();

    let service = mesh.exec("shop/web", "ping -c 1 -W 1 db").stdout;
    let service = service.split(['(', ')']).nth(1).unwrap();
    let direct = [0, 1].map(|host| {
        format!("{} {}", Network::address(host), mesh.dir.read(&format!("port-n{host}")).trim())
    });
    let answers = |slot: &str, address: &str| {
        mesh.exec(slot, &format!("sleep 1 | nc -w 1 {address}")).stdout.contains("hello")
    };
    let assert_walled = || {
        for address in direct.iter().cloned().chain([format!("{service} 7")]) {
            until("its own project is answered", || answers("shop/web.1", &address));
            assert!(!answers("blog/web.1", &address), "{address}");
        }
    };
    assert_walled();
    until("the published port answers", || answers("blog/web.1", "10.99.0.2 7007"));
    let one_off = |project| mesh.run(&format!("run {project}/web -- nc -w 1 {}", direct[1]));
    assert!(!one_off("blog").stdout.contains("hello"));
    one_off("shop").says("hello");

    for host in 0..2 {
        mesh.shell(host, "nft delete table inet meshnode-processes").ok();
        let is_back = || mesh.shell(host, "nft list tables").stdout.contains("meshnode-processes");
        until("the rules are back", is_back);
    }
    assert_walled();
    mesh.run("rm -p blog").ok();
    until("none is left", || {
        !mesh.shell(0, "nft list tables").stdout.contains("meshnode-processes")
    });
}

#[test]
fn a_credentials_revision_keeps_no_other_project_off_a_node() {
    let mesh = Mesh::of(1);
    let laptop = mesh.laptop("ci --role deploy --project blog --allow processes");
    let write_blog = |version| {
        let apart = json!({"x-mesh": {"placement": {"apart_from": ["shop/db"]}}});
        mesh.dir.write(
            "blog.yaml",
            json!({"services": {"web": mesh.service(version, "", apart)}}).to_string(),
        );
    };
    write_blog("by-admin");
    mesh.run("deploy blog.yaml -p blog").ok();
    mesh.compose(json!({"db": mesh.service("db", "", json!({}))}));
    mesh.run("deploy -d compose.yaml -p shop").ok();
    until("an admin's word holds", || mesh.run("why db").stdout.contains("keeps it away from"));
    write_blog("by-credential");
    laptop.run("deploy -d blog.yaml -p blog").ok();
    until("the other project runs", || !mesh.marks("start", "db").is_empty());
}

#[test]
fn a_credentials_first_ingress_rule_takes_no_port_that_a_program_listens_on() {
    let mesh = Mesh::of(1);
    mesh.run("settings set http-port 8088").ok();
    let laptop = mesh.laptop("ci --role deploy --project app");
    let nginx = TcpListener::bind(mesh.at(0, 8088)).unwrap();
    write_web(
        &mesh,
        json!({"x-mesh": {"ingress": [{"host": "a.test", "port": 80, "tls": "off"}]}}),
    );
    laptop.may_not("deploy -d compose.yaml").says("port 8088/tcp");
    drop(nginx);
    laptop.run("deploy -d compose.yaml").ok();
}
