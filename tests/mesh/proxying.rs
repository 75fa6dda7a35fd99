//! The gateway loses no request that it could serve, and reports those that it does lose.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn deploy(mesh: &Mesh, version: &str, extra: Value) -> Running {
    let mut web = mesh.site(version, json!([{"host": "a.example"}]));
    overlay(&mut web, extra);
    mesh.compose(json!({"web": web}));
    mesh.spawn("deploy compose.yaml")
}

/// A service whose task is the test itself, and speaks HTTP/2.
fn own_task(mesh: &Mesh) -> tokio::net::TcpListener {
    let task = block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let own = json!({"PORT": task.local_addr().unwrap().port()});
    let ingress = json!([{"host": "a.example", "port": 80, "tls": "off", "app_protocol": "h2c"}]);
    mesh.deploy("v1", "", &json!({"environment": own, "x-mesh": {"ingress": ingress}})).ok();
    task
}

async fn connect_http2(address: std::net::SocketAddr) -> h2::client::SendRequest<Bytes> {
    let stream = tokio::net::TcpStream::connect(address).await.unwrap();
    let mut builder = h2::client::Builder::new();
    let (sender, connection) =
        builder.initial_connection_window_size(1 << 30).handshake(stream).await.unwrap();
    tokio::spawn(connection);
    sender
}

fn get(path: &str) -> Request<()> {
    Request::get(format!("http://a.example{path}")).body(()).unwrap()
}

#[test]
fn a_request_that_a_task_has_refused_unread_is_sent_again_with_its_body() {
    static SEEN: AtomicU32 = AtomicU32::new(0);
    let mesh = Mesh::with_ingress(1);
    let (task, mut browser) = (own_task(&mesh), Browser::at(mesh.at(0, 8080)));
    let serve = async |stream| {
        let mut connection = h2::server::handshake(stream).await.unwrap();
        while let Some(Ok((request, mut reply))) = connection.accept().await {
            tokio::spawn(async move {
                let body = request.into_body().data().await.unwrap().unwrap();
                if SEEN.fetch_add(1, Relaxed) == 0 {
                    return reply.send_reset(h2::Reason::REFUSED_STREAM);
                }
                reply
                    .send_response(Response::new(()), false)
                    .unwrap()
                    .send_data(body, true)
                    .unwrap();
            });
        }
    };
    let answer = block_on(async {
        tokio::spawn(async move {
            loop {
                tokio::spawn(serve(task.accept().await.unwrap().0));
            }
        });
        let response = browser.send("POST", "a.example", &[], Full::from("order").boxed()).await;
        response.unwrap().into_body().collect().await.unwrap().to_bytes()
    });
    assert_eq!((&answer[..], SEEN.load(Relaxed)), (&b"order"[..], 2));
}

#[test]
fn an_update_waits_for_a_download_on_any_node_for_longer_than_the_drain_timeout() {
    let mesh = Mesh::with_ingress(2);
    let extra = json!({"deploy": {
        "update_config": {"order": "start-first"},
        "placement": {"constraints": ["node.hostname == n0"]},
    }});
    deploy(&mesh, "v1", extra.clone()).finish().ok();
    let mut browser = Browser::at(mesh.at(1, 8080));
    let download = browser.send("GET", "a.example/download", &[], Full::default().boxed());
    let mut body = block_on(download).unwrap().into_body();
    let (update, mut other) = (deploy(&mesh, "v2", extra), Browser::at(mesh.at(0, 8080)));
    until("the old task drains", || (0..8).all(|_| other.get("a.example").task() == "v2.1"));
    let began = Instant::now();
    while began.elapsed() < Duration::from_secs(12) {
        block_on(body.frame()).unwrap().unwrap();
    }
    mesh.dir.write("release", "");
    assert!(block_on(body.collect()).unwrap().to_bytes().ends_with(b"end"));
    assert!(!update.finish().ok().stderr.contains("still open"));
}

#[test]
fn a_request_that_an_update_cuts_is_reported() {
    let mesh = Mesh::with_ingress(1);
    let extra = json!({"x-mesh": {"drain_timeout": "2s"}});
    deploy(&mesh, "v1", extra.clone()).finish().ok();
    let mut browser = Browser::at(mesh.at(0, 8080));
    let download = browser.send("GET", "a.example/download", &[], Full::default().boxed());
    let body = block_on(download).unwrap().into_body();
    let report = "was stopped with 1 request still open";
    deploy(&mesh, "v2", extra).finish().ok().says(report);
    assert!(block_on(body.collect()).is_err());
    mesh.run("events").says(report);
}

#[test]
fn a_task_that_hangs_is_passed_over_until_it_answers_again() {
    let mesh = Mesh::with_ingress(1);
    deploy(&mesh, "v1", json!({"scale": 2})).finish().ok();
    let (address, hung) = (mesh.at(0, 8080), mesh.list("ps")[0]["pid"].as_i64().unwrap() as i32);
    let abandoned = || {
        let metrics = mesh.http(0, "GET", "/v1/metrics").1;
        let line = metrics.lines().find(|it| it.starts_with("meshnode_http_requests_abandoned"));
        line.unwrap().rsplit(' ').next().unwrap().to_owned()
    };
    let is_answered = |patience| {
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(patience))).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nhost: a.example\r\n\r\n").unwrap();
        stream.read(&mut [0]).is_ok()
    };
    signal(hung, Signal::SIGSTOP);
    until("a client gives up", || !is_answered(3));
    until("that is counted", || abandoned() == "1");
    assert!((0..30).all(|_| is_answered(60)));
    signal(hung, Signal::SIGCONT);
    until("it gets requests again", || Browser::at(address).get("a.example").task() == "v1.1");
}

#[test]
fn a_stream_that_is_not_read_holds_up_no_other_and_early_hints_pass() {
    let mesh = Mesh::with_ingress(1);
    deploy(&mesh, "v1", json!({})).finish().ok();
    let address = mesh.at(0, 8080);
    block_on(async {
        let mut sender = connect_http2(address).await;
        let unread = sender.send_request(get("/large"), true).unwrap().0.await.unwrap();
        let (mut response, _) = sender.send_request(get("/hints"), true).unwrap();
        let hints = std::future::poll_fn(|context| response.poll_informational(context)).await;
        let hints = hints.unwrap().unwrap();
        assert!(hints.status() == 103 && hints.headers()["link"] == "</a.css>; rel=preload");
        assert_eq!([response.await.unwrap().status(), unread.status()], [200; 2]);

        let upload = Request::post("http://a.example/").header("expect", "100-continue");
        let (mut response, _body) = sender.send_request(upload.body(()).unwrap(), false).unwrap();
        let consent = std::future::poll_fn(|context| response.poll_informational(context)).await;
        assert_eq!(consent.unwrap().unwrap().status(), 100);
    });
}

#[test]
fn the_gateways_own_answers_suit_the_method_and_the_protocol() {
    let mesh = Mesh::with_ingress(1);
    deploy(&mesh, "v1", json!({})).finish().ok();
    let browser = || Browser::at(mesh.at(0, 8080));
    let ask = |mut browser: Browser, method, headers: &[_]| {
        block_on(async {
            let response =
                browser.send(method, "b.example", headers, Full::default().boxed()).await;
            let (head, body) = response.unwrap().into_parts();
            (head, body.collect().await.unwrap().to_bytes().len())
        })
    };
    let (_, length) = ask(browser(), "GET", &[]);
    for browser in [browser(), browser().http2()] {
        let (head, sent) = ask(browser, "HEAD", &[]);
        assert!(head.status == 404 && sent == 0, "{head:?}");
        assert_eq!(head.headers["content-length"], length.to_string());
    }
    let (head, sent) = ask(browser().http2(), "POST", &[("content-type", "application/grpc")]);
    assert!(head.status == 200 && head.headers["grpc-status"] == "12" && sent == 0, "{head:?}");
    for (url, port) in [("a.example", "80"), ("a.example:8080", "8080")] {
        let page = browser().get_with(url, &[("x-forwarded-port", "1")]);
        assert_eq!(page.received("x-forwarded-port"), Some(port));
    }
}

#[test]
fn an_answer_that_comes_before_the_body_keeps_the_connection_or_says_that_it_ends() {
    let mesh = Mesh::with_ingress(1);
    deploy(&mesh, "v1", json!({})).finish().ok();
    let mut stream = TcpStream::connect(mesh.at(0, 8080)).unwrap();
    let mut post = |late_body: &str, length: u32| {
        let head = format!("POST / HTTP/1.1\r\nhost: b.example\r\ncontent-length: {length}");
        stream.write_all(format!("{late_body}{head}\r\n\r\n").as_bytes()).unwrap();
        let mut answer = [0; 1024];
        let length = stream.read(&mut answer).unwrap();
        let answer = String::from_utf8_lossy(&answer[..length]);
        assert!(answer.starts_with("HTTP/1.1 404"), "{answer}");
        answer.contains("connection: close")
    };
    assert_eq!([post("", 4), post("late", 4), post("late", 1 << 30)], [false, false, true]);
}
