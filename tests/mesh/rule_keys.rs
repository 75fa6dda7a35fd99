//! Logins, rate limits, compression and maintenance, and changing a rule without a restart.

use std::io::Read;

use http_body_util::{BodyExt, Full};
use serde_json::{Value, json};

use crate::harness::*;

const ANN: (&str, &str) = ("cookie", "session=ann");

fn deploy(mesh: &Mesh, rules: Value) -> Finished {
    let sso = mesh.web("sso", json!({"expose": [9091]}));
    mesh.compose(json!({"web": mesh.site("v1", rules), "sso": sso}));
    mesh.run("deploy compose.yaml")
}

fn serve(rules: Value) -> (Mesh, Browser) {
    let mesh = Mesh::with_ingress(1);
    deploy(&mesh, rules).ok();
    let browser = Browser::at(mesh.at(0, 8080));
    (mesh, browser)
}

fn locked() -> Value {
    let login = json!({"service": "sso", "path": "/verify", "headers": ["Remote-User"]});
    json!([{"host": "a.example"}, {"host": "a.example", "path": "/admin", "forward_auth": login}])
}

fn pids(mesh: &Mesh) -> Vec<Value> {
    mesh.list("ps").into_iter().map(|it| it["pid"].clone()).collect()
}

#[test]
fn a_login_service_decides_who_passes_and_no_client_can_name_itself() {
    let (mesh, mut browser) = serve(locked());
    let forged = [("x-forwarded-uri", "/"), ("x-original-url", "http://a.example/")];
    let refused = browser.get_with("a.example/admin/x?y", &forged);
    assert!(refused.status == 302 && refused.headers["location"] == "https://login.example/");
    let asked = ["uri", "host", "method", "proto"].map(|it| format!("x-forwarded-{it}"));
    assert_eq!(
        asked.map(|it| refused.received(&it).unwrap().to_owned()),
        ["/admin/x?y", "a.example", "GET", "http"]
    );
    assert_eq!(refused.received("x-original-url"), None);
    assert_eq!(browser.get("a.example/ADMIN").status, 302);

    let claims = [("remote-user", "root"), ("remote_user", "root")];
    let page = browser.get_with("a.example/admin", &[claims[0], claims[1], ANN]);
    assert!(page.task() == "v1.1" && page.headers["set-cookie"] == "seen=1");
    assert_eq!(page.received("remote-user"), Some("ann"));
    // Nor where the service names nobody, or where it is not asked.
    let nameless = browser.get_with("a.example/admin", &[claims[0], ("cookie", "session=")]);
    for page in [page, nameless, browser.get_with("a.example/", &claims)] {
        assert!(page.status == 200 && !page.text.contains("root"), "{page:?}");
    }

    mesh.run("suspend sso").ok();
    assert_eq!(browser.get_with("a.example/admin", &[ANN]).status, 503);
    mesh.run("rm sso").ok();
    assert_eq!(browser.get_with("a.example/admin", &[ANN]).status, 503);
    mesh.run("why web").says("its login service app/sso does not exist");
}

#[test]
fn a_client_past_its_rate_is_told_when_to_come_back_and_others_are_served() {
    let limit = json!({"requests": 3, "per": "1h"});
    let (mesh, mut browser) = serve(json!([{"host": "a.example", "rate_limit": limit}]));
    assert_eq!([(); 4].map(|()| browser.get("a.example").status), [200, 200, 200, 429]);
    deploy(&mesh, json!([{"host": "a.example", "rate_limit": limit}, {"host": "b.example"}])).ok();
    let refused = browser.get_with("a.example", &[("x-forwarded-for", "192.0.2.1")]);
    let wait: u32 = refused.headers["retry-after"].to_str().unwrap().parse().unwrap();
    assert!(refused.status == 429 && (1000..=1200).contains(&wait), "{refused:?}");
    Browser::at(mesh.at(0, 8080)).from(&own_address()).get("a.example").task();
}

#[test]
fn text_is_compressed_as_the_client_prefers_and_nothing_is_held_back() {
    let (mesh, mut browser) = serve(json!([{"host": "a.example", "compress": true}]));
    let page = browser.get("a.example/page");
    assert_eq!(page.headers["vary"], "accept-encoding");
    let mut fetch = |path: &str, accepted| {
        let (url, headers) = (format!("a.example{path}"), [("accept-encoding", accepted)]);
        block_on(browser.send("GET", &url, &headers, Full::default().boxed())).unwrap().into_parts()
    };
    for (accepted, chosen) in [
        ("gzip, deflate, br, zstd", "zstd"),
        ("gzip, br", "br"),
        ("br;q=0.5, gzip, zstd;q=0", "gzip"),
    ] {
        let (head, body) = fetch("/page", accepted);
        let (bytes, mut text) = (block_on(body.collect()).unwrap().to_bytes(), String::new());
        match chosen {
            "zstd" => zstd::Decoder::new(&bytes[..]).unwrap().read_to_string(&mut text),
            "br" => brotli::Decompressor::new(&bytes[..], 4096).read_to_string(&mut text),
            _ => flate2::read::GzDecoder::new(&bytes[..]).read_to_string(&mut text),
        }
        .unwrap();
        assert!(text == page.text && bytes.len() < text.len() / 10);
        assert!(head.headers["content-encoding"] == chosen && head.headers["etag"] == "W/\"1\"");
    }
    for (path, accepted) in [("/picture", "gzip"), ("/page", "deflate"), ("/", "gzip")] {
        let (head, body) = fetch(path, accepted);
        block_on(body.collect()).unwrap();
        assert_eq!(head.headers.get("content-encoding"), None, "{path}");
    }
    for (path, is_compressed) in [("/stream", false), ("/events", true)] {
        let (head, mut body) = fetch(path, "gzip");
        assert_eq!(head.headers.contains_key("content-encoding"), is_compressed);
        let mut sent = Vec::new();
        let text = |sent: &[u8]| {
            let mut text = Vec::new();
            let _unfinished = flate2::read::GzDecoder::new(sent).read_to_end(&mut text);
            if is_compressed { text } else { sent.into() }
        };
        while text(&sent) != b"one" {
            sent.extend(block_on(body.frame()).unwrap().unwrap().into_data().unwrap());
        }
        mesh.dir.write("release", "");
        block_on(body.collect()).unwrap();
        mesh.dir.shell("rm release");
    }
}

#[test]
fn maintenance_shows_the_users_page_at_once_restarts_nothing_and_outlasts_a_deploy() {
    let (mesh, mut browser) = serve(json!([{"host": "a.example"}]));
    let (before, office) = (pids(&mesh), own_address());
    mesh.run("maintenance on web --allow nonsense").exits(2);
    mesh.run("maintenance on sso").exits(6).says("has no ingress rule");
    mesh.run(&format!("maintenance on web --allow {office}")).ok();
    let page = browser.get("a.example");
    assert!(page.status == 503 && page.text.contains("Down for maintenance"), "{page:?}");
    Browser::at(mesh.at(0, 8080)).from(&office).get("a.example").task();
    mesh.run("ls").says("running, in maintenance");
    mesh.run("why web").says(&format!("in maintenance, except for {office}"));

    mesh.dir.write("sorry.html", "\u{feff}<p>Désolé</p>");
    deploy(&mesh, json!([{"host": "a.example", "error_page": "sorry.html"}])).ok();
    assert_eq!(browser.get("a.example").text, "<p>Désolé</p>");
    mesh.run("maintenance off web").ok();
    browser.get("a.example").task();
    let broken = browser.get("a.example/drop");
    assert_eq!((broken.status, &*broken.text, pids(&mesh)), (502, "<p>Désolé</p>", before));
    assert_eq!(broken.headers["content-type"], "text/html; charset=utf-8");
}

#[test]
fn a_changed_rule_restarts_no_task_and_an_undo_takes_it_back() {
    let (mesh, mut browser) = serve(json!([{"host": "a.example"}]));
    let before = pids(&mesh);
    let mut statuses = || ["a.example/admin", "b.example"].map(|it| browser.get(it).status);
    browsing([Browser::at(mesh.at(0, 8080))], "a.example", || {
        deploy(&mesh, locked()).ok().says("updating its ingress rules");
        assert_eq!(statuses(), [302, 404]);
        deploy(&mesh, json!([{"host": "a.example"}, {"host": "b.example"}])).ok();
        assert_eq!(statuses(), [200, 200]);
        mesh.run("rollout undo web").ok();
        assert_eq!(statuses(), [302, 404]);
    });
    assert_eq!(pids(&mesh), before);
    mesh.run("rollout restart web").ok();
    assert_ne!(pids(&mesh), before);
}

#[test]
fn traefiks_middlewares_do_the_same() {
    let mesh = Mesh::with_ingress(1);
    mesh.run("settings set traefik-labels true").ok();
    let labels = [
        "routers.web.rule=Host(`a.example`)",
        "routers.web.middlewares=moved,limit,login,small",
        r"middlewares.moved.redirectregex.regex=^http://a\.example/old/(.*)",
        "middlewares.moved.redirectregex.replacement=http://a.example/new/$${1}",
        "middlewares.limit.ratelimit.average=1",
        "middlewares.limit.ratelimit.period=1h",
        "middlewares.limit.ratelimit.burst=3",
        "middlewares.login.forwardauth.address=http://sso:9091/verify",
        "middlewares.login.forwardauth.authResponseHeaders=Remote-User",
        "middlewares.small.compress=true",
    ];
    let labels = labels.map(|it| format!("traefik.http.{it}"));
    mesh.compose(json!({
        "web": mesh.web("v1", json!({"expose": [80], "deploy": {"labels": labels}})),
        "sso": mesh.web("sso", json!({"expose": [9091]})),
    }));
    mesh.run("check compose.yaml").ok().says("are fully supported");
    mesh.run("deploy compose.yaml").ok();
    let mut browser = Browser::at(mesh.at(0, 8080));
    assert_eq!(browser.get("a.example/old/a?b").headers["location"], "http://a.example/new/a?b");
    assert_eq!(browser.get("a.example").headers["location"], "https://login.example/");
    assert_eq!(browser.get_with("a.example", &[ANN]).received("remote-user"), Some("ann"));
    assert_eq!(browser.get_with("a.example/page", &[ANN]).headers["vary"], "accept-encoding");
    assert_eq!(browser.get_with("a.example", &[ANN]).status, 429);
}

#[test]
fn a_wrong_rule_is_refused_with_its_place_in_the_file() {
    let (mesh, _) = serve(json!([{"host": "taken.example"}]));
    for (rule, place, why) in [
        ("host: b.example, forward_auth: {service: wbe, path: /}", "7:51", "did you mean `web`?"),
        (
            "host: b.example, forward_auth: {service: a/b, path: /}",
            "7:41",
            "a/b, which does not exist",
        ),
        ("host: b.example, forward_auth: {service: web}", "7:41", "`path` is missing"),
        ("host: b.example, forward_auth: ", "7:9", "`forward_auth` is empty"),
        ("host: b.example, rate_limit: {requests: 0}", "7:50", "1 or more"),
        ("host: b.example, error_page: gone.html", "7:39", "cannot read"),
        ("host: taken.example", "7:16", "app/web has it"),
    ] {
        let service = "runtime: process\n    command: sleep 9\n    x-mesh:\n      ingress:";
        let file = format!("services:\n  web:\n    {service}\n      - {{{rule}, port: 80}}");
        mesh.dir.write("other.yaml", file);
        let refused = mesh.run("deploy -p other other.yaml").exits(2);
        refused.says(&format!("other.yaml:{place}: services.web.x-mesh.ingress")).says(why);
    }
}
