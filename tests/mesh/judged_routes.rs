//! Releases that go wrong without a 5xx, or only seem to.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use http::{HeaderMap, Response};
use http_body_util::{BodyExt, Full};
use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};

use crate::harness::{site::Site, *};

fn gets_page(browser: &mut Browser, path: &str) -> bool {
    let page = browser.try_get(&format!("a.example{path}"), &[]);
    page.is_ok_and(|it| it.status == 200 && !it.text.is_empty())
}

/// Asks for each of so many pages in turn. Every eleventh request is a scanner's.
fn in_turn(pages: usize) -> impl Fn(&mut Browser) -> bool + Sync {
    let turn = AtomicUsize::new(0);
    move |browser| match turn.fetch_add(1, Relaxed) {
        turn if turn % 11 == 0 => browser.try_get(&format!("a.example/x{turn}/a.js"), &[]).is_ok(),
        turn => gets_page(browser, &format!("/page-{}/", turn % pages)),
    }
}

fn with(environment: Value) -> Value {
    json!({"environment": environment})
}

#[test]
fn a_release_that_fails_without_a_5xx_is_rolled_back_within_25_bad_answers() {
    let site = Site::new(3, 3, "stop-first");
    for (fault, words) in [
        ("404", "got a 4xx"),
        ("empty", "got an empty 200"),
        ("302", "got a redirect"),
        ("broken", "got an answer that broke off"),
    ] {
        let bad = visiting_with(
            &site.addresses(),
            |it| gets_page(it, "/shop"),
            || {
                let deployed = site.deploy("v2", with(json!({"FAULT": fault}))).finish().exits(3);
                deployed.says(&format!("requests to `GET /shop` {words}")).says("(old)");
            },
        );
        assert!((1..=25).contains(&bad), "{bad} answers were {fault}");
    }
    let comparison = &site.mesh.json("why web")["comparison"];
    assert_eq!(comparison["routes"][0]["route"], "GET /shop");
    assert!(comparison["visitors"]["new"]["errors"].as_u64() > Some(0), "{comparison}");
}

#[test]
fn a_release_that_ends_its_grpc_calls_with_internal_is_rolled_back() {
    let serve = |status: u16| {
        let task = block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = task.local_addr().unwrap().port();
        let reply = service_fn(move |_| async move {
            let status = HeaderMap::from_iter([("grpc-status".try_into().unwrap(), status.into())]);
            let body = Full::new(&b"reply"[..]).with_trailers(async { Some(Ok(status)) });
            Ok::<_, Infallible>(Response::new(body))
        });
        block_on(async {
            tokio::spawn(async move {
                while let Ok((stream, _)) = task.accept().await {
                    let server = http2::Builder::new(TokioExecutor::new());
                    tokio::spawn(server.serve_connection(TokioIo::new(stream), reply));
                }
            });
        });
        let command = ["sh", "-c", "touch ready; exec sleep 600"];
        json!({"environment": {"PORT": port}, "command": command})
    };
    let site = Site::new(1, 1, "start-first");
    let _first = site.deploy("v1", serve(0));
    site.until_waiting_for("Waiting for traffic");
    site.mesh.run("rollout promote web").ok();
    let call = |_: &mut Browser| {
        let (mut client, headers) =
            (Browser::at(site.mesh.at(0, 9000)).http2(), [("content-type", "application/grpc")]);
        block_on(async {
            let reply =
                client.send("POST", "a.example/shop.Cart/Add", &headers, Full::default().boxed());
            let reply = reply.await.unwrap().collect().await.unwrap();
            reply.trailers().is_some_and(|it| it["grpc-status"] == "0")
        })
    };
    visiting_with(&site.addresses(), call, || {
        site.deploy("v1", serve(13))
            .finish()
            .exits(3)
            .says("`POST /shop.Cart/Add` ended with INTERNAL");
    });
}

#[test]
fn one_broken_route_of_a_hundred_is_named_and_can_be_ignored() {
    let site = Site::new(1, 2, "start-first");
    let mut release = with(json!({"FAULT": 404, "FAULT_AT": "/page-42/"}));
    visiting_with(&site.addresses(), in_turn(100), || {
        let deployed = site.deploy("v2", release.clone()).finish().exits(3);
        deployed.says("requests to `GET /page-42` got a 4xx").says("`ignore_routes`");
        site.mesh.run("why web").says("GET /page-42  1 (old)");
        let judge =
            json!({"module": "regression-guard", "settings": {"ignore_routes": ["GET /page-42"]}});
        overlay(&mut release, json!({"x-mesh": {"policies": {"judge": judge}}}));
        site.deploy("v2", release).finish().ok();
    });
}

#[test]
fn a_good_release_passes_though_each_task_starts_slowly_and_scanners_get_404() {
    let site = Site::new(3, 3, "stop-first");
    let bad = visiting_with(&site.addresses(), in_turn(10), || {
        site.deploy("v2", with(json!({"COLD": 60}))).finish().ok().says("web: passed: Revision 2");
    });
    assert_eq!(bad, 0);
}

#[test]
fn no_page_loses_its_script_whether_or_not_the_update_is_judged() {
    for (judge, environment) in [("regression-guard", json!({})), ("builtin", json!({"IS_SPA": 1}))]
    {
        let site = Site::new(2, 3, "start-first");
        let pace = json!({"module": "canary", "settings": {"steps": [33], "pause": true}});
        let policies = json!({"judge": judge, "pace": pace});
        let release = json!({"environment": environment, "x-mesh": {"policies": policies}});
        let new_pages = AtomicUsize::new(0);
        let load_page = |browser: &mut Browser| {
            let version = browser.get("a.example").task()[..2].to_owned();
            new_pages.fetch_add(usize::from(version == "v2"), Relaxed);
            let script = browser.get(&format!("a.example/static/app.{version}.js"));
            script.status == 200 && script.text.starts_with(&version)
        };
        let lost = visiting_with(&site.addresses(), load_page, || {
            let _deploying = site.deploy("v2", release);
            site.until_waiting_for("rollout resume");
            until("both have served pages", || new_pages.load(Relaxed) > 100);
        });
        assert_eq!(lost, 0, "{judge}");
        let missing = Browser::at(site.mesh.at(0, 9000)).get("a.example/static/app.v0.js");
        assert!(missing.status == 404 || missing.headers["content-type"] == "text/html");
    }
}

#[test]
fn one_sticky_client_with_an_expired_login_blames_nobody() {
    let site = Site::new(1, 2, "start-first");
    site.mesh.move_ingress();
    let rule = json!({"host": "a.example", "port": 80, "tls": "off", "sticky": true});
    let mut release = with(json!({"FAULT": 401, "FAULT_AT": "/me/1"}));
    overlay(&mut release, json!({"x-mesh": {"ingress": [rule]}}));
    let _deploying = site.deploy("v2", release);
    site.until_waiting_for("Waiting for traffic");
    let mut browser = eventually("the ingress has the new task", || {
        let mut browser = Browser::at(site.mesh.at(0, 8080));
        browser.try_get("a.example/me/2", &[]).is_ok_and(|it| it.status == 200).then_some(browser)
    });
    let page = browser.get("a.example/me/2");
    let cookie = page.headers["set-cookie"].to_str().unwrap().split(';').next().unwrap();
    (0..100).for_each(|_| _ = Browser::at(site.mesh.at(0, 9000)).get("a.example/me/2"));
    (0..100).for_each(|_| _ = browser.get_with("a.example/me/1", &[("cookie", cookie)]));
    until("they are counted", || {
        site.mesh.json("why web")["comparison"]["visitors"]["new"]["outcomes"]["session"] == 100
    });
    assert_eq!(site.mesh.json("rollout status web")["state"], "updating");
}

#[test]
fn a_task_with_no_health_check_gets_time_to_listen_but_not_for_ever() {
    let late = |site: &Site, script: &str| {
        let serve = site.mesh.web("v2", json!({}))["command"].clone();
        let command =
            [json!(["sh", "-c", script, "sh"]), serve].map(|it| it.as_array().unwrap().clone());
        let judge = json!({"module": "regression-guard", "settings": {"requests": 50}});
        let mesh = json!({"policies": {"judge": judge}});
        json!({"command": command.concat(), "healthcheck": {"disable": true}, "x-mesh": mesh})
    };
    for order in ["stop-first", "start-first"] {
        let site = Site::new(1, 1, order);
        site.warm_up();
        visiting(&site.addresses(), || {
            site.deploy("v2", late(&site, "sleep 2; exec \"$$@\"")).finish().ok();
            if order == "start-first" {
                site.deploy("v3", late(&site, "exec sleep 600"))
                    .finish()
                    .exits(3)
                    .says("got no answer");
            }
        });
    }
}
