//! Traefik's labels, as ingress rules.

use serde_json::{Value, json};

use crate::harness::*;

/// `me`, with the password "secret".
const USER: &str = "me:{SHA}5en6G6MezRroT3XKqkdPOmY/BfQ=";
const LOGIN: (&str, &str) = ("authorization", "Basic bWU6c2VjcmV0");

fn labelled(mesh: &Mesh, version: &str, labels: &[&str]) -> Value {
    let labels: Vec<_> = labels.iter().map(|it| format!("traefik.http.{it}")).collect();
    mesh.web(version, json!({"expose": [80], "deploy": {"labels": labels}}))
}

fn deploy(mesh: &Mesh, project: &str, version: &str, labels: &[&str]) -> Finished {
    mesh.compose(json!({"web": labelled(mesh, version, labels)}));
    mesh.run(&format!("deploy compose.yaml -p {project}"))
}

fn with_labels_on() -> (Mesh, Browser) {
    let mesh = Mesh::with_ingress(1);
    mesh.run("settings set traefik-labels true").ok();
    let browser = Browser::at(mesh.at(0, 8080));
    (mesh, browser)
}

#[test]
fn labels_make_rules_once_the_setting_is_on_and_a_deploy_says_so_until_then() {
    let mesh = Mesh::with_ingress(1);
    let labels = [
        "routers.web.rule=(Host(`a.example`) || Host(`b.example`)) && PathPrefix(`/shop`)",
        "routers.web.middlewares=strip,safe@swarm",
        "routers.admin.rule=Host(`a.example`) && PathPrefix(`/shop/admin`)",
        "routers.admin.priority=1000",
        "routers.admin.middlewares=all",
        "routers.far.rule=Host(`far.example`)",
        "routers.far.middlewares=far",
        "routers.secure.rule=Host(`secure.example`)",
        "routers.secure.entryPoints=websecure",
        "middlewares.all.chain.middlewares=near,login",
        "middlewares.near.ipallowlist.sourcerange=127.0.0.0/8",
        "middlewares.far.ipallowlist.sourcerange=192.0.2.1",
        &format!("middlewares.login.basicauth.users={USER}"),
        "middlewares.login.basicauth.headerField=X-User",
        "middlewares.strip.stripprefix.prefixes=/shop",
        "middlewares.safe.headers.STSSeconds=60",
        "middlewares.safe.headers.customRequestHeaders.X-Via=mesh",
        "middlewares.safe.headers.accessControlAllowOriginList=https://c.example",
        "services.web.loadbalancer.server.port=80",
    ];
    deploy(&mesh, "app", "v1", &labels).ok().says("meshnode settings set traefik-labels true");
    assert_eq!(mesh.gateways(0), [0; 0]);
    mesh.run("check compose.yaml")
        .ok()
        .says("are fully supported")
        .says("https://secure.example -> port 80");
    mesh.run("settings set traefik-labels true").ok();
    mesh.run("deploy compose.yaml").ok().says("unchanged");

    let mut browser = Browser::at(mesh.at(0, 8080));
    let page = browser.get_with("b.example/shop/x", &[("origin", "https://c.example")]);
    assert!(page.text.contains("GET /x ") && page.received("x-via") == Some("mesh"), "{page:?}");
    assert!(
        page.headers["strict-transport-security"] == "max-age=60"
            && page.headers["access-control-allow-origin"] == "https://c.example"
    );
    assert_eq!(
        browser.get_with("a.example/shop/admin", &[LOGIN, ("x-user", "root")]).received("x-user"),
        Some("me")
    );
    let urls = ["a.example/shop/admin", "far.example", "secure.example", "a.example/other"];
    assert_eq!(urls.map(|url| browser.get(url).status), [401, 403, 301, 404]);
}

#[test]
fn what_is_not_understood_is_named_and_its_route_stays_closed() {
    let (mesh, mut browser) = with_labels_on();
    deploy(&mesh, "other", "other", &["routers.all.rule=Host(`b.example`)"]).ok();
    let (open, admin) = (
        "routers.open.rule=Host(`a.example`)",
        "routers.admin.rule=Host(`a.example`) && PathPrefix(`/admin`)",
    );
    for (labels, named) in [
        (
            &[admin, "routers.admin.middlewares=sso", "middlewares.sso.forwardauth.address=x"][..],
            "`address` must be that of a service in the mesh",
        ),
        (&[admin, "routers.admin.middlewares=auth@file"], "middleware `auth@file`"),
        (
            &[admin, "routers.admin.middlewares=m", "middlewares.m.basicauth.usersfile=/x"],
            "`usersfile`",
        ),
        (
            &[admin, "routers.admin.middlewares=m", "middlewares.m.chain.middlewares=m"],
            "over 32 middlewares",
        ),
        (
            &[admin, "routers.admin.middlewares=m", "middlewares.m.headers.allowedHosts=x"],
            "`headers.allowedhosts`",
        ),
        (&[admin, "routers.admin.entrypoints=internal"], "entry point `internal`"),
        (&[admin, "routers.admin.service=api@internal"], "service `api@internal`"),
        (&["routers.admin.rule=Host(`a.example`) && PathRegexp(`^/admin`)"], "`PathRegexp`"),
        (&["routers.admin.rule=HostRegexp(`.+`) && PathPrefix(`/admin`)"], "`HostRegexp`"),
    ] {
        deploy(&mesh, "app", "v1", &[labels, &[open]].concat())
            .ok()
            .says("router `admin` is closed")
            .says(named);
        mesh.run("why app/web").says(named);
        assert_eq!(
            ["a.example/admin", "b.example/admin"].map(|url| browser.get(url).status),
            [503, 200],
            "{named}"
        );
    }
    deploy(&mesh, "app", "v1", &["routers.all.rule=Host(`b.example`)"])
        .exits(2)
        .says("other/web has it");
}

#[test]
fn a_middleware_of_another_project_is_used_and_the_route_closes_when_it_goes() {
    let (mesh, mut browser) = with_labels_on();
    deploy(&mesh, "shared", "v1", &[&format!("middlewares.login.basicauth.users={USER}")]).ok();
    deploy(
        &mesh,
        "app",
        "v1",
        &["routers.web.rule=Host(`a.example`)", "routers.web.middlewares=login"],
    )
    .ok();
    assert_eq!(
        [browser.get("a.example").status, browser.get_with("a.example", &[LOGIN]).status],
        [401, 200]
    );
    mesh.run("rm -p shared").ok();
    until("it is closed", || browser.get_with("a.example", &[LOGIN]).status == 503);
}

#[test]
fn labels_change_with_no_restart_and_follow_a_rollback() {
    let (mesh, mut browser) = with_labels_on();
    deploy(&mesh, "app", "v1", &["routers.web.rule=Host(`a.example`)"]).ok();
    deploy(&mesh, "app", "v1", &["routers.web.rule=Host(`b.example`)"])
        .ok()
        .says("without restarting tasks");
    deploy(&mesh, "app", "v2", &["routers.web.rule=Host(`c.example`)"]).ok();
    mesh.run("rollout undo web").ok();
    assert_eq!(
        ["a.example", "b.example", "c.example"].map(|url| browser.get(url).status),
        [404, 200, 404]
    );
}

#[test]
fn no_router_gets_the_requests_of_a_longer_path_that_is_protected() {
    let (mesh, mut browser) = with_labels_on();
    let labels = [
        "routers.site.rule=Host(`a.example`) || Host(`www.a.example`)",
        "routers.site.entrypoints=web,websecure",
        "routers.site.priority=1000",
        "routers.staff.rule=Host(`www.a.example`) && PathPrefix(`/staff`)",
        "routers.staff.priority=2000",
        "routers.staff.middlewares=login",
        &format!("middlewares.login.basicauth.users={USER}"),
    ];
    let mut web = labelled(&mesh, "v1", &labels);
    let rule = json!({"host": "a.example", "path": "/admin", "tls": "off", "basic_auth": USER});
    overlay(&mut web, json!({"x-mesh": {"ingress": [rule]}}));
    mesh.compose(json!({"web": web}));
    mesh.run("deploy compose.yaml").ok();
    mesh.run("settings set trusted-proxies 127.0.0.0/8").ok();
    for scheme in ["http", "https"] {
        let status = |url| browser.get_with(url, &[("x-forwarded-proto", scheme)]).status;
        assert_eq!(
            ["a.example/", "a.example/admin", "www.a.example/staff"].map(status),
            [200, 401, 401]
        );
    }
    deploy(&mesh, "other", "v1", &["routers.x.rule=Host(`a.example`) && PathRegexp(`^/x`)"])
        .exits(2)
        .says("app/web has it");
}

#[test]
fn the_middlewares_of_traefiks_entry_point_guard_every_router_and_outlast_it() {
    let (mesh, mut browser) = with_labels_on();
    deploy(&mesh, "app", "v1", &["routers.web.rule=Host(`a.example`)"]).ok();
    mesh.run("check compose.yaml").ok().says("put no middleware on Traefik's entry points");
    let definition = format!("middlewares.login.basicauth.users={USER}");
    let label = "traefik.entrypoints.web.http.middlewares=login@docker";
    let mut keeper = labelled(&mesh, "v1", &[&definition]);
    mesh.compose(json!({"keeper": keeper}));
    mesh.run("check compose.yaml")
        .ok()
        .says("only partly supported")
        .says("uses the middleware `login`");

    let flag = "--entryPoints.web.http.middlewares=login@docker";
    let proxy = mesh.service(
        "v1",
        "",
        json!({"command": ["sh", mesh.dir.path("task.sh"), "v1", "", flag]}),
    );
    mesh.compose(json!({"keeper": keeper, "proxy": proxy}));
    mesh.run("deploy compose.yaml -p edge").ok().says(label);
    let mut statuses = || [&[][..], &[LOGIN]].map(|it| browser.get_with("a.example", it).status);
    until("it is guarded", || statuses() == [401, 200]);

    mesh.run("rm edge/proxy").exits(6).says(label);
    mesh.compose(json!({"keeper": keeper}));
    mesh.run("deploy compose.yaml -p edge --prune").exits(6).says(label);
    keeper["deploy"]["labels"].as_array_mut().unwrap().push(label.into());
    mesh.compose(json!({"keeper": keeper}));
    mesh.run("check compose.yaml").ok().says("are fully supported");
    mesh.run("deploy compose.yaml -p edge --prune").ok();
    assert_eq!(statuses(), [401, 200]);

    keeper["deploy"]["labels"] = json!(["traefik.entrypoints.web.http.middlewares=sso@file"]);
    mesh.compose(json!({"keeper": keeper}));
    mesh.run("deploy compose.yaml -p edge").ok();
    until("it is closed", || statuses() == [503, 503]);
    mesh.run("why app/web").says("on the entry point `web` of edge/keeper");
}

#[test]
fn a_protected_router_keeps_its_path_in_any_case_and_over_plain_http() {
    let (mesh, mut browser) = with_labels_on();
    let labels = [
        "routers.site.rule=Host(`a.example`)",
        "routers.one.rule=Host(`a.example`) && Path(`/one`)",
        "routers.one.middlewares=login",
        "routers.closed.rule=Host(`a.example`) && PathPrefix(`/closed/`)",
        "routers.closed.middlewares=sso@file",
        "routers.secure.rule=Host(`a.example`) && PathPrefix(`/secure`)",
        "routers.secure.entrypoints=websecure",
        "routers.secure.middlewares=login",
        &format!("middlewares.login.basicauth.users={USER}"),
    ];
    deploy(&mesh, "app", "v1", &labels).ok();
    let paths = ["/ONE", "/one/", "/one/more", "/Closed", "/secure", "/Secure/x"];
    let statuses = paths.map(|path| browser.get(&format!("a.example{path}")).status);
    assert_eq!(statuses, [401, 401, 200, 503, 301, 301]);
}

#[test]
#[ignore = "needs root and Docker"]
fn a_router_with_no_port_leads_to_the_lowest_of_the_file_and_the_image() {
    let mesh = Mesh::with_engines(1, "");
    mesh.run("settings set traefik-labels true").ok();
    let serving = "for port in 81 82 83; do mkdir /$port; echo at$port >/$port/index.html; \
        httpd -p $port -h /$port; done";
    let service = |host: &str, exposed: u16| {
        let build = json!({
            "context": "empty",
            "dockerfile_inline": format!("FROM {BUSYBOX}\nEXPOSE {exposed}"),
        });
        let labels = [format!("traefik.http.routers.{host}.rule=Host(`{host}`)")];
        let own = json!({"ingress": [{"host": format!("own.{host}"), "tls": "off"}]});
        mesh.container(
            "v1",
            serving,
            json!({
                "image": null,
                "build": build,
                "expose": [83, 82],
                "labels": labels,
                "x-mesh": own,
            }),
        )
    };
    mesh.dir.shell("mkdir empty");
    mesh.compose(json!({"low": service("low", 81), "high": service("high", 84)}));
    mesh.run_on(0, "deploy compose.yaml").ok();
    for (host, page) in [("low", "at81"), ("high", "at82"), ("own.low", "at83")] {
        mesh.shell(0, &format!("curl -fsS -H 'host: {host}' http://127.0.0.1/")).ok().says(page);
    }
}

#[test]
fn a_projects_credential_gets_the_entry_points_middlewares_and_cannot_set_them() {
    let (mesh, mut browser) = with_labels_on();
    let mut guard = labelled(&mesh, "v1", &[&format!("middlewares.login.basicauth.users={USER}")]);
    let label = "traefik.entrypoints.web.http.middlewares=login";
    guard["deploy"]["labels"].as_array_mut().unwrap().push(label.into());
    mesh.compose(json!({"guard": guard}));
    let laptop = mesh.laptop("ci --role deploy --project app --allow processes");
    laptop.may_not("deploy compose.yaml").says("entry points");
    mesh.run("deploy compose.yaml -p edge").ok();

    let lax = "middlewares.login.ipallowlist.sourcerange=0.0.0.0/0";
    mesh.compose(
        json!({"web": labelled(&mesh, "v1", &["routers.web.rule=Host(`a.example`)", lax])}),
    );
    laptop.run("deploy compose.yaml").ok();
    mesh.laptop("edge --role deploy --project edge")
        .may_not("rm --force edge/guard")
        .says("entry points");
    assert_eq!(browser.get("a.example").status, 401);
}

#[test]
fn going_back_to_a_revision_without_the_entry_points_middlewares_opens_no_router() {
    let (mesh, mut browser) = with_labels_on();
    deploy(&mesh, "app", "v1", &["routers.web.rule=Host(`a.example`)"]).ok();
    let definition = format!("middlewares.login.basicauth.users={USER}");
    deploy(&mesh, "edge", "v1", &[&definition]).ok();
    let mut guard = labelled(&mesh, "v2", &[&definition]);
    guard["deploy"]["labels"]
        .as_array_mut()
        .unwrap()
        .push("traefik.entrypoints.web.http.middlewares=login".into());
    mesh.compose(json!({"web": guard}));
    mesh.run("deploy compose.yaml -p edge").ok();
    mesh.run("rollout undo edge/web").ok();
    assert_eq!(browser.get("a.example").status, 401);
}
