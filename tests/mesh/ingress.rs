//! `x-mesh.ingress`, with processes on loopback.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
};

use bytes::Bytes;
use futures::{StreamExt, stream};
use http::{HeaderMap, Response};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::{body::Frame, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::harness::*;

fn serve(replicas: u32, rules: Value) -> (Mesh, Browser) {
    let mesh = Mesh::with_ingress(1);
    let mut web = mesh.site("v1", rules);
    overlay(&mut web, json!({"scale": replicas}));
    mesh.compose(json!({"web": web}));
    mesh.run("deploy compose.yaml").ok();
    let browser = Browser::at(mesh.at(0, 8080));
    (mesh, browser)
}

fn megabytes(count: usize) -> impl futures::Stream<Item = Result<Frame<Bytes>, Infallible>> {
    stream::repeat(Bytes::from(vec![0; 1 << 20])).take(count).map(|it| Ok(Frame::data(it)))
}

fn raw(address: SocketAddr, request: &[u8]) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(request).and_then(|()| stream.read_to_string(&mut answer)).unwrap();
    answer
}

#[test]
fn every_node_routes_by_host_and_by_the_longest_path() {
    let mesh = Mesh::with_ingress(2);
    mesh.compose(json!({
        "web": mesh.site("web", json!([
            {"host": "Shop.Example"},
            {"host": "old.example", "redirect": "shop.example"},
        ])),
        "api": mesh.site("api", json!([{"host": "shop.example", "path": "/api/"}])),
        "files": mesh.site("files", json!([
            {"host": "shop.example", "path": "/api/files", "strip_prefix": true},
            {"host": "*.shop.example"},
        ])),
    }));
    mesh.run("deploy compose.yaml").ok();
    for mut browser in [Browser::at(mesh.at(0, 8080)), Browser::at(mesh.at(1, 8080)).http2()] {
        for (url, task, path) in [
            ("shop.example/", "web.1", "/"),
            ("SHOP.example.:8080/apiary?a=/api", "web.1", "/apiary?a=/api"),
            ("shop.example/api", "api.1", "/api"),
            ("shop.example/api/a%2Fb//c", "api.1", "/api/a%2Fb//c"),
            ("shop.example/api/files/a?b", "files.1", "/a?b"),
            ("shop.example/api/files?b", "files.1", "/?b"),
            ("eu.shop.example/api", "files.1", "/api"),
        ] {
            let page = browser.get(url);
            assert!(
                page.text.starts_with(&format!("{task}\nGET {path} HTTP/1.1\n")),
                "{url}: {page:?}"
            );
        }
        for url in ["other.example/", "a.eu.shop.example/"] {
            assert_eq!(browser.get(url).status, 404, "{url}");
        }
        for path in ["//api", "/x/../api", "/%61pi", "/./api/x", "/api;x/y", "/api/%2e%2e/"] {
            assert_eq!(browser.get(&format!("shop.example{path}")).status, 400, "{path}");
        }
        let moved = browser.get("old.example/a?b");
        assert_eq!(
            (moved.status, moved.headers["location"].to_str().unwrap()),
            (301, "http://shop.example/a?b")
        );
    }
    mesh.run("check compose.yaml")
        .ok()
        .says("files: http://shop.example/api/files -> port 80 (prefix stripped)");
    assert_eq!(mesh.list("ingress").len(), 5);
    mesh.run("deploy compose.yaml").ok().says("app/web: unchanged");
}

#[test]
fn a_task_learns_the_clients_address_and_only_a_named_proxy_is_believed() {
    let (mesh, _) = serve(
        1,
        json!([{"host": "a.example"}, {"host": "inner.example", "allow": ["203.0.113.0/24"]}]),
    );
    let (address, proxy) = (mesh.at(0, 8080), own_address());
    let claims = [
        ("x-forwarded-for", "198.51.100.1, 203.0.113.9"),
        ("x_forwarded_for", "198.51.100.1"),
        ("x-forwarded-proto", "https"),
        ("forwarded", "for=198.51.100.1"),
        ("connection", "x-real-ip, x-private"),
        ("x-private", "1"),
    ];
    let ask = |url| Browser::at(address).from(&proxy).get_with(url, &claims);
    let page = ask("a.example");
    let names = ["x-forwarded-for", "x-real-ip", "x-forwarded-proto", "x-forwarded-host"];
    assert_eq!(names.map(|it| page.received(it).unwrap()), [&proxy, &proxy, "http", "a.example"]);
    assert!(!page.text.contains("198.51") && !page.text.contains("x-private"), "{}", page.text);
    assert_eq!(ask("inner.example").status, 403);

    mesh.run(&format!("settings set trusted-proxies {proxy},127.0.0.1")).ok();
    let (page, chain) = (ask("inner.example"), format!("203.0.113.9, {proxy}"));
    assert_eq!(
        names.map(|it| page.received(it).unwrap()),
        [&chain, "203.0.113.9", "https", "inner.example"]
    );
    let announced = raw(
        address,
        b"PROXY TCP6 2001:db8::1 ::1 1 2\r\nGET / HTTP/1.0\r\nhost: a.example\r\n\r\n",
    );
    assert!(announced.contains("x-forwarded-for: 2001:db8::1\n"), "{announced}");
}

#[test]
fn a_rule_can_ask_for_a_password_set_headers_limit_the_body_and_keep_a_log() {
    // As `htpasswd` writes "secret" with -B, -m, -s, -d, -2 and -5.
    let users = include_str!("../fixtures/htpasswd");
    let headers = json!({"Strict-Transport-Security": "max-age=1", "server": ""});
    let inline: Vec<_> = users.lines().map(|it| it.replace('$', "$$")).collect();
    let (mesh, mut browser) = serve(
        1,
        json!([
            {"host": "a.example", "basic_auth": inline, "headers": headers, "access_log": true},
            {"host": "small.example", "max_body": "1m"},
        ]),
    );
    let login = |user: &str, password| {
        let encoded = mesh.exec("web", &format!("printf %s {user}:{password} | base64")).stdout;
        Browser::at(mesh.at(0, 8080))
            .get_with("a.example/in", &[("authorization", &format!("Basic {}", encoded.trim()))])
    };
    for user in users.lines().map(|line| line.split(':').next().unwrap()) {
        assert_eq!(
            [login(user, "secret").status, login(user, "wrong").status],
            [200, 401],
            "{user}"
        );
    }
    assert_eq!(login("nobody", "secret").status, 401);
    let (allowed, denied) = (login("md5", "secret").headers, browser.get("a.example").headers);
    assert!(
        !allowed.contains_key("server")
            && denied["www-authenticate"] == "Basic realm=\"a.example\""
    );
    assert!([allowed, denied].iter().all(|it| it["strict-transport-security"] == "max-age=1"));

    let post = |body| {
        block_on(Browser::at(mesh.at(0, 8080)).send("POST", "small.example", &[], body))
            .map(|it| it.status())
    };
    assert_eq!(post(BodyExt::boxed(StreamBody::new(megabytes(1)))).unwrap(), 200);
    let too_long =
        format!("POST / HTTP/1.0\r\nhost: small.example\r\ncontent-length: {}\r\n\r\n", 2 << 20);
    assert!(raw(mesh.at(0, 8080), too_long.as_bytes()).contains(" 413 "));
    let one_more =
        megabytes(1).chain(stream::iter([Ok(Frame::data("x".into()))])).chain(stream::pending());
    assert_eq!(post(BodyExt::boxed(StreamBody::new(one_more))).unwrap(), 413);

    until("it is logged", || {
        mesh.run("logs web --access").stdout.contains(r#" "md5" "GET a.example/in HTTP/1.1" 200 "#)
    });
    let metrics = mesh.http(0, "GET", "/v1/metrics").1;
    for series in [
        r#"meshnode_http_requests_total{project="app",service="web",code="2xx"} 8"#,
        concat!(
            "meshnode_http_request_duration_seconds_bucket",
            r#"{le="+Inf",project="app",service="web"} 18"#
        ),
    ] {
        assert!(metrics.contains(series), "{metrics}");
    }
}

#[test]
fn requests_go_to_the_less_busy_task_or_to_the_one_that_they_stick_to() {
    let (mesh, mut browser) =
        serve(2, json!([{"host": "a.example"}, {"host": "sticky.example", "sticky": true}]));
    assert_eq!(BTreeSet::from([(); 2].map(|()| browser.get("a.example").task())).len(), 2);
    let first = browser.get("sticky.example");
    let cookie = first.headers["set-cookie"].to_str().unwrap().split(';').next().unwrap();
    let again = [(); 4]
        .map(|()| browser.get_with("sticky.example", &[("cookie", &format!("a=b; {cookie}"))]));
    assert!(
        again.iter().all(|it| it.task() == first.task() && !it.headers.contains_key("set-cookie"))
    );

    let mut other = Browser::at(mesh.at(0, 8080));
    let slow = std::thread::spawn(move || other.get("a.example/slow").task());
    let busy =
        eventually("one is busy", || Some(mesh.dir.read("waiting")).filter(|it| !it.is_empty()));
    assert!((0..6).all(|_| browser.get("a.example").task() != busy));
    // It is drained by request: the update waits for this one, and for no idle connection.
    mesh.run("scale web=0 --detach").ok();
    until("there is no task to wait for", || browser.get("a.example").status == 503);
    mesh.dir.write("release", "");
    assert_eq!(slow.join().unwrap(), busy);
}

#[test]
fn a_request_that_a_task_may_have_acted_on_is_not_sent_again() {
    let (mesh, mut browser) = serve(1, json!([{"host": "a.example"}]));
    let mut attempts = |method| {
        until("a connection is used again", || {
            browser.get_with("a.example/user", &[("authorization", "Bearer 1")]);
            browser.get("a.example/user").status == 200
        });
        mesh.dir.write("dropped", "");
        let sent = browser.send(method, "a.example/drop", &[], Full::from("x").boxed());
        let response = block_on(sent).unwrap();
        assert_eq!(response.status(), 502);
        block_on(response.into_body().collect()).unwrap();
        mesh.dir.read("dropped").len()
    };
    // An idempotent one gets one more attempt, since its connection had been used before.
    assert_eq!(["POST", "PUT"].map(&mut attempts), [1, 2]);
}

#[test]
fn bodies_events_and_websockets_stream_in_constant_memory() {
    let (mesh, mut browser) = serve(1, json!([{"host": "a.example"}]));
    browser.get("a.example").task();
    let gateway = mesh.gateways(0)[0];
    let before = measure::mib(gateway, "VmHWM:");
    for mut browser in [Browser::at(mesh.at(0, 8080)), Browser::at(mesh.at(0, 8080)).http2()] {
        block_on(async {
            let upload = BodyExt::boxed(StreamBody::new(megabytes(256)));
            let mut body =
                browser.send("PUT", "a.example/large", &[], upload).await.unwrap().into_body();
            let mut bytes = 0;
            while let Some(frame) = body.frame().await {
                bytes += frame.unwrap().data_ref().unwrap().len();
            }
            assert_eq!(bytes, 256 << 20);
        });
    }
    assert!(measure::mib(gateway, "VmHWM:") < before + 16.0);
    block_on(async {
        let nothing = || Full::default().boxed();
        let mut events =
            browser.send("GET", "a.example/events", &[], nothing()).await.unwrap().into_body();
        assert_eq!(events.frame().await.unwrap().unwrap().into_data().unwrap(), "one");
        mesh.dir.write("release", "");
        assert_eq!(events.collect().await.unwrap().to_bytes(), "two");

        let headers = [("connection", "keep-alive, Upgrade"), ("upgrade", "websocket")];
        let switched = browser.send("GET", "a.example/socket", &headers, nothing()).await.unwrap();
        let mut socket = TokioIo::new(hyper::upgrade::on(switched).await.unwrap());
        socket.write_u32(7).await.unwrap();
        assert_eq!(socket.read_u32().await.unwrap(), 7);
    });
}

#[test]
fn grpc_goes_over_http2_all_the_way_with_its_trailers() {
    let task = block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (mesh, own) = (Mesh::with_ingress(1), json!({"PORT": task.local_addr().unwrap().port()}));
    let ingress = json!([{"host": "a.example", "port": 80, "tls": "off"}]);
    mesh.deploy("v1", "", &json!({"environment": own, "x-mesh": {"ingress": ingress}})).ok();
    let echo = service_fn(async |request: http::Request<hyper::body::Incoming>| {
        assert!(request.uri() == "http://a.example/Echo" && request.headers()["te"] == "trailers");
        let status = HeaderMap::from_iter([("grpc-status".try_into().unwrap(), 0.into())]);
        Ok::<_, Infallible>(Response::new(
            request.into_body().with_trailers(async { Some(Ok(status)) }),
        ))
    });
    let mut browser = Browser::at(mesh.at(0, 8080)).http2();
    block_on(async {
        tokio::spawn(async move {
            let stream = TokioIo::new(task.accept().await.unwrap().0);
            http2::Builder::new(TokioExecutor::new()).serve_connection(stream, echo).await
        });
        let (mut messages, body) = futures::channel::mpsc::channel(1);
        let headers = [("content-type", "application/grpc+proto"), ("te", "trailers")];
        let call =
            browser.send("POST", "a.example/Echo", &headers, BodyExt::boxed(StreamBody::new(body)));
        let mut replies = call.await.unwrap().into_body();
        messages.try_send(Ok(Frame::data("ping".into()))).unwrap();
        assert_eq!(replies.frame().await.unwrap().unwrap().into_data().unwrap(), "ping");
        drop(messages);
        assert_eq!(replies.collect().await.unwrap().trailers().unwrap()["grpc-status"], "0");
    });
}

#[test]
fn rules_follow_a_rollback() {
    let (mesh, mut browser) = serve(1, json!([{"host": "a.example"}]));
    let mut broken = mesh.site("v2", json!([{"host": "b.example"}]));
    overlay(
        &mut broken,
        json!({"command": ["false"], "deploy": {"update_config": {"failure_action": "rollback"}}}),
    );
    mesh.compose(json!({"web": broken}));
    mesh.run("deploy compose.yaml").exits(3);
    assert_eq!(
        (browser.get("a.example").task(), browser.get("b.example").status),
        ("v1.1".into(), 404)
    );
}

#[test]
fn a_host_and_path_or_a_port_that_is_taken_is_refused_by_its_holders_name() {
    let (mesh, mut browser) = serve(1, json!([{"host": "a.example", "path": "/x"}]));
    let deploy = |project: &str, service: Value| {
        mesh.compose(json!({"new": service}));
        mesh.run(&format!("deploy compose.yaml -p {project}"))
    };
    let same = mesh.site("new", json!([{"host": "A.example", "path": "/x/"}]));
    deploy("other", same.clone())
        .exits(2)
        .says("other/new cannot take a.example/x: app/web has it");
    deploy("app", same.clone()).exits(6).says("app/web has it");
    for port in [json!("8080:80"), json!({"published": 8443, "target": 80, "mode": "host"})] {
        deploy("other", mesh.web("new", json!({"ports": [port]})))
            .exits(6)
            .says("which the ingress of app/web needs");
    }
    deploy("other", mesh.web("port", json!({"ports": ["9000:80"]}))).ok();
    mesh.run("settings set http-port 9000").exits(6).says("other/new publishes port 9000");
    deploy("app --prune", same).ok();
    assert_eq!(browser.get("a.example/x").task(), "new.1");
    mesh.run("settings set http-port 8081").ok();
    assert_eq!(Browser::at(mesh.at(0, 8081)).get("a.example/x").task(), "new.1");
}

#[test]
fn a_rule_that_is_wrong_is_refused_with_the_way_out() {
    let mesh = Mesh::empty(None);
    for (rule, complaint) in [
        (json!({"host": "https://a.example"}), "with no scheme, port or path"),
        (json!({"host": "a.example", "tls": "acme"}), "auto, dns, off"),
        (json!({"host": "a.example", "path": "/api/*"}), "not a plain path"),
        (json!({"host": "a.example", "basic_auth": "me:hunter2"}), "htpasswd"),
        (json!({"host": "a.example", "allow": []}), "the list is empty"),
        (json!({"host": "a.example", "allow": "${UNSET:-}"}), "not an address"),
        (json!({"host": "a.example", "basic_auth": null}), "`basic_auth` is empty"),
        (json!({"host": "a.example", "headers": {"a": "b\r\nc: d"}}), "must be one line"),
        (json!({"host": "a.example", "redirect": "b.example/x"}), "the path is kept"),
        (json!({"host": "a.example"}), "needs a `port`"),
    ] {
        mesh.compose(
            json!({"web": mesh.service("v1", "", json!({"x-mesh": {"ingress": [rule]}}))}),
        );
        assert!(
            !mesh.run("check compose.yaml").exits(2).says(complaint).stderr.contains("hunter2")
        );
    }
}

#[test]
fn dev_serves_the_ingress_and_takes_its_gateways_along() {
    let mesh = Mesh::empty(None);
    mesh.compose(json!({"web": mesh.site("v1", json!([{"host": "a.localhost"}]))}));
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let dev = Running::start(
        &mut mesh.dir.command(&format!("dev --set http-port={} compose.yaml", address.port())),
    );
    until("it is deployed", || dev.printed()[0].contains("1/1 at revision 1\n"));
    assert_eq!(Browser::at(address).get("a.localhost").task(), "v1.1");
    signal(dev.pid(), Signal::SIGINT);
    dev.finish().ok().says(&format!("http://a.localhost:{}", address.port()));
    assert_eq!(mesh.dir.processes(""), [0; 0]);
}

#[test]
#[ignore = "needs root and curl"]
fn a_client_may_come_over_ipv6() {
    let mesh = Mesh::on_hosts(1, "");
    mesh.compose(json!({"web": mesh.site("v1", json!([{"host": "a.example"}, {"host": "::1"}]))}));
    mesh.run("deploy compose.yaml").ok();
    mesh.shell(0, "curl -fsS -H 'host: a.example' 'http://[::1]/'")
        .ok()
        .says("x-forwarded-for: ::1");
    mesh.shell(0, "curl -fsS 'http://[::1]/'").ok().says("v1.1");
}

#[test]
fn while_only_old_tasks_are_healthy_they_keep_their_paths_and_their_protection() {
    let locked = json!({"host": "b.example", "allow": ["192.0.2.1"]});
    let (mesh, mut browser) = serve(1, json!([{"host": "a.example"}, locked]));
    let mut next = mesh.site(
        "v2",
        json!([
            {"host": "a.example"},
            {"host": "a.example", "path": "/api"},
            {"host": "b.example"},
        ]),
    );
    let check = json!({"test": ["CMD", "test", "-e", mesh.dir.path("go")]});
    overlay(
        &mut next,
        json!({"healthcheck": check, "deploy": {"update_config": {"order": "start-first"}}}),
    );
    mesh.compose(json!({"web": next}));
    mesh.run("deploy compose.yaml --detach").ok();
    assert_eq!(
        (browser.get("a.example/api").task(), browser.get("b.example").status),
        ("v1.1".into(), 403)
    );
    mesh.dir.write("go", "");
    until("the old task is gone", || browser.get("b.example").status == 200);
    assert_eq!(browser.get("a.example/api").task(), "v2.1");
}

#[test]
fn every_spelling_of_a_protected_path_is_protected() {
    let (_mesh, mut browser) = serve(
        1,
        json!([
            {"host": "a.example"},
            {
                "host": "a.example",
                "path": "/admin",
                "basic_auth": "me:{SHA}5en6G6MezRroT3XKqkdPOmY/BfQ=",
            },
            {"host": "a.example", "path": "/menü", "allow": ["192.0.2.1"]},
        ]),
    );
    for (paths, status) in [
        ("/admin /Admin/users /%41DMIN /adm%C4%B1n /admin./x /admin%20 /%2561dmin //Admin", 401),
        ("/men%C3%BC /men%c3%bc/x /MEN%C3%9C /menu%CC%88", 403),
        ("/ /Administer /admin.css /x/Admin /menu /100%25", 200),
    ] {
        for path in paths.split(' ') {
            assert_eq!(browser.get(&format!("a.example{path}")).status, status, "{path}");
        }
    }
    let page = browser.get_with("a.example/Admin/x", &[("authorization", "Basic bWU6c2VjcmV0")]);
    assert!(page.text.contains("GET /Admin/x "), "{page:?}");
}

#[test]
fn a_path_beyond_ascii_is_routed_however_the_file_spells_it() {
    let rule = |path| json!({"host": "a.example", "path": path, "strip_prefix": true});
    let (_mesh, mut browser) = serve(1, json!([rule("/menü"), rule("/caf%C3%A9")]));
    for prefix in ["/men%C3%BC", "/men%c3%bc", "/caf%C3%A9"] {
        let page = browser.get(&format!("a.example{prefix}/x"));
        assert!(page.text.contains("GET /x "), "{page:?}");
        assert_eq!(page.received("x-forwarded-prefix"), Some(prefix));
    }
}

#[test]
fn a_login_that_is_bound_to_a_connection_serves_its_own_client_and_no_other() {
    let (mesh, mut stranger) = serve(2, json!([{"host": "a.example"}]));
    let mut clients = ["NTLM alice", "Negotiate bob", "ntlm carol"].map(|login| {
        let mut browser = Browser::at(mesh.at(0, 8080));
        let page = browser.get_with("a.example/user", &[("authorization", login)]);
        assert!(page.text.ends_with(login), "{page:?}");
        (browser, page.text)
    });
    // Past the time from which connections are shared, and that for which idle ones are kept.
    let began = std::time::Instant::now();
    while began.elapsed().as_millis() < 1500 {
        assert_eq!(stranger.get("a.example/user").status, 401);
    }
    for (browser, own) in &mut clients {
        assert_eq!(
            [(); 3].map(|()| browser.get("a.example/user").text),
            [(); 3].map(|()| own.clone())
        );
    }

    mesh.run("settings set trusted-proxies 127.0.0.0/8").ok();
    let (first, second) = (("x-forwarded-for", "192.0.2.1"), ("x-forwarded-for", "192.0.2.2"));
    let mut proxy = Browser::at(mesh.at(0, 8080));
    proxy.get_with("a.example/user", &[first, ("authorization", "NTLM dave")]);
    assert_eq!(
        [second, first].map(|it| proxy.get_with("a.example/user", &[it]).status),
        [401, 200]
    );

    // Such connections hold up no update.
    let mut web = mesh.site("v2", json!([{"host": "a.example"}]));
    overlay(&mut web, json!({"x-mesh": {"drain_timeout": "1h"}}));
    mesh.compose(json!({"web": web}));
    mesh.run("deploy compose.yaml").ok();
    assert_eq!(clients[0].0.get("a.example/user").status, 401);
}

#[test]
fn a_task_that_closes_after_each_response_without_saying_so_loses_no_request() {
    let (mesh, _) = serve(1, json!([{"host": "a.example"}]));
    let address = mesh.at(0, 8080);
    let ask = || {
        let mut browser = Browser::at(address);
        (0..200).for_each(|_| assert_eq!(browser.get("a.example/once").status, 200));
    };
    std::thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(ask))));
}

#[test]
fn a_websocket_reaches_a_task_of_http2_over_http1() {
    let (_mesh, mut browser) = serve(1, json!([{"host": "a.example", "app_protocol": "h2c"}]));
    let headers = [("connection", "Upgrade"), ("upgrade", "websocket")];
    let switching = browser.send("GET", "a.example/socket", &headers, Full::default().boxed());
    assert_eq!(block_on(switching).unwrap().status(), 101);
}

#[test]
fn a_client_that_sends_its_whole_body_first_reads_the_refusal() {
    let (mesh, _) = serve(1, json!([{"host": "a.example", "max_body": "1m"}]));
    let body = "x".repeat(20 << 20);
    for framing in [
        format!("content-length: {}\r\n\r\n{body}", body.len()),
        format!("transfer-encoding: chunked\r\n\r\n{:x}\r\n{body}\r\n0\r\n\r\n", body.len()),
    ] {
        let request = format!("PUT / HTTP/1.1\r\nhost: a.example\r\n{framing}");
        assert!(raw(mesh.at(0, 8080), request.as_bytes()).starts_with("HTTP/1.1 413 "));
    }
}

#[test]
fn only_one_of_the_projects_that_race_for_a_host_gets_it() {
    let mut mesh = Mesh::with_ingress(2);
    mesh.compose(json!({"web": mesh.site("v1", json!([{"host": "shop.test"}]))}));
    let racing = Vec::from_iter((0..8).map(|project| {
        mesh.via = project % 2;
        mesh.spawn(&format!("deploy compose.yaml -p p{project} --detach"))
    }));
    let finished = racing.into_iter().map(Running::finish);
    let (won, lost): (Vec<_>, Vec<_>) = finished.partition(|it| it.status == Some(0));
    assert_eq!(won.len(), 1, "{won:?} {lost:?}");
    lost.into_iter().for_each(|it| _ = it.exits(2).says("shop.test"));
}
