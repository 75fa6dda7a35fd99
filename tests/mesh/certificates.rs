//! HTTPS: a user's own certificates, and those of an ACME authority, which is Pebble.

use std::{collections::BTreeSet, net::TcpListener};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

fn deploy(mesh: &Mesh, rules: Value, secrets: Value) -> Finished {
    let web = mesh.web("v1", json!({"expose": [80], "x-mesh": {"ingress": rules}}));
    mesh.dir
        .write("compose.yaml", json!({"services": {"web": web}, "secrets": secrets}).to_string());
    mesh.run("deploy compose.yaml")
}

#[test]
fn an_own_certificate_is_checked_at_the_deploy_and_served_for_both_versions_of_http() {
    let mesh = Mesh::with_ingress(1);
    let root = mesh.self_signed("good", "*.a.example", 4000);
    mesh.self_signed("other", "b.example", 4000);
    mesh.self_signed("old", "*.a.example", 2020);
    // As saved on Windows.
    mesh.dir.write("good.crt", format!("\u{feff}{}", root.replace('\n', "\r\n")));
    let with = |cert: &str, key: &str| {
        let rules = json!([{"host": "*.a.example", "tls": {"cert": "c", "key": "k"}}]);
        deploy(&mesh, rules, json!({"c": {"file": cert}, "k": {"file": key}}))
    };
    with("good.crt", "other.key").exits(2).says("`key` is not the key of the first certificate");
    with("other.crt", "other.key").exits(2).says("names do not include *.a.example");
    with("old.crt", "old.key").exits(2).says("expired at 2020-01-01");
    with("good.key", "good.crt").exits(2).says("`cert` contains no PEM certificate");
    with("good.crt", "good.key").ok();
    let secure = || Browser::at(mesh.at(0, 8443)).trusting(&root);
    for mut browser in [secure(), secure().http2()] {
        assert_eq!(browser.get("www.a.example").received("x-forwarded-proto"), Some("https"));
    }
    let plain = Browser::at(mesh.at(0, 8080)).get("www.a.example:8080/a?b");
    assert_eq!(
        (plain.status, plain.headers["location"].to_str().unwrap()),
        (301, "https://www.a.example:8443/a?b")
    );
    mesh.run("ingress ls").says("own").says("rcgen self signed cert").says("4000-01-01");
}

#[test]
fn a_stored_certificate_is_replaced_one_secret_at_a_time_with_no_gap_and_no_restart() {
    let mesh = Mesh::with_ingress(1);
    let [old, new] = ["old", "new"].map(|name| mesh.self_signed(name, "a.example", 4000));
    let rules = json!([{"host": "a.example", "tls": {"cert": "cert", "key": "key"}}]);
    deploy(&mesh, rules.clone(), json!({})).exits(2).says("meshnode secret set cert FILE");
    mesh.run("secret set cert old.crt").ok();
    mesh.run("secret set key old.key").ok();
    deploy(&mesh, rules, json!({"key": {"external": true}})).ok();
    let (tasks, secure) = (mesh.list("ps"), |root| Browser::at(mesh.at(0, 8443)).trusting(root));
    mesh.run("secret rm key").exits(6).says("is used by app/web");
    mesh.run("secret set cert new.crt").ok().says("the last pair that worked is served");
    secure(&old).get("a.example").task();
    mesh.run("secret set key new.key").ok();
    secure(&new).get("a.example").task();
    assert_eq!(mesh.list("ps"), tasks);
}

/// The one that `address` shows for `host`, once it is valid.
pub fn served(address: std::net::SocketAddr, root: &str, host: &str) -> Vec<u8> {
    eventually("it has a certificate", || {
        let mut browser = Browser::at(address).trusting(root);
        browser.try_get(host, &[]).ok().map(|_| browser.certificate)
    })
}

fn leader(mesh: &Mesh) -> usize {
    number(&mesh.nodes().iter().find(|it| it["leader"] == true).unwrap()["name"])
}

#[test]
#[ignore = "needs Pebble"]
fn one_order_serves_every_node_and_outlasts_a_redeploy_the_quorum_and_a_restore() {
    let mut mesh = Mesh::with_ingress(3);
    let pebble = Pebble::start(&mesh, (leader(&mesh) + 1) % 3, 90 * 86_400);
    mesh.run("settings set acme-email ops@a.example").ok();
    let (root, addresses) = (pebble.root(), [0, 1, 2].map(|node| mesh.at(node, 8443)));
    deploy(&mesh, json!([{"host": "a.example"}, {"host": "a.example", "path": "/x"}]), json!({}))
        .ok();
    let certificates = BTreeSet::from(addresses.map(|it| served(it, &root, "a.example")));
    assert!(mesh.list("ingress")[0]["issuer"].as_str().unwrap().starts_with("Pebble"));
    mesh.run("rm web").ok();
    mesh.run("deploy compose.yaml").ok();
    mesh.run("backup saved").ok();

    [1, 2].into_iter().for_each(|node| mesh.kill_host(node));
    mesh.kill_host(0);
    mesh.start(0, "");
    let without_quorum = served(addresses[0], &root, "a.example");
    mesh.kill_host(0);
    mesh.dir.shell("rm -r n0");
    mesh.start(0, &format!("--name n0 --listen {}:0 --restore saved", addresses[0].ip()));
    let restored = served(addresses[0], &root, "a.example");
    assert_eq!((BTreeSet::from([without_quorum, restored]), pebble.orders()), (certificates, 1));
}

#[test]
#[ignore = "needs Pebble"]
fn a_certificate_is_renewed_before_it_ends_though_the_node_that_ordered_it_is_gone() {
    let mut mesh = Mesh::with_ingress(3);
    let (orderer, other) = (leader(&mesh), (leader(&mesh) + 1) % 3);
    let pebble = Pebble::start(&mesh, other, 45);
    let (root, address) = (pebble.root(), mesh.at(other, 8443));
    deploy(&mesh, json!([{"host": "a.example"}]), json!({})).ok();
    let first = served(address, &root, "a.example");
    mesh.stop_daemon(orderer, Signal::SIGKILL);
    until("it is renewed, and valid throughout", || {
        let mut browser = Browser::at(address).trusting(&root);
        browser.get("a.example");
        browser.certificate != first
    });
    assert_eq!(pebble.orders(), 2);
}

#[test]
#[ignore = "needs Pebble and curl"]
fn a_failing_order_backs_off_holds_up_nothing_and_is_explained_in_the_authoritys_words() {
    let mut mesh = Mesh::with_ingress(1);
    let pebble = Pebble::start(&mesh, 0, 90 * 86_400);
    let (root, address) = (pebble.root(), mesh.at(0, 8443));
    pebble.point("astray.example", &own_address());
    deploy(&mesh, json!([{"host": "astray.example"}, {"host": "a.example"}]), json!({})).ok();
    served(address, &root, "a.example");
    until("it says why", || {
        mesh.run("why web")
            .stdout
            .contains("astray.example: no certificate: the certificate authority says")
    });
    mesh.run("why web").says("(connection); the next try is at");
    mesh.restart_as(0, &this_build());
    deploy(&mesh, json!([{"host": "astray.example"}, {"host": "b.example"}]), json!({})).ok();
    served(address, &root, "b.example");
    assert_eq!(pebble.orders(), 3);

    pebble.point("astray.example", &address.ip().to_string());
    mesh.run("ingress retry astray.example").ok();
    served(address, &root, "astray.example");
}

#[test]
fn an_authority_that_cannot_be_reached_is_named_and_a_local_name_is_never_ordered() {
    let mesh = Mesh::with_ingress(1);
    let nobody = TcpListener::bind(format!("{}:0", own_address())).unwrap().local_addr().unwrap();
    mesh.run(&format!("settings set acme-directory https://{nobody}/dir")).ok();
    deploy(&mesh, json!([{"host": "a.example"}, {"host": "a.localhost"}]), json!({})).ok();
    until("it says why", || mesh.run("why web").stdout.contains(&format!("cannot reach {nobody}")));
    let receiver = Receiver::start();
    mesh.run(&format!("webhook add chat {}", receiver.url)).ok();
    receiver.until_told("certificate-failed", "cannot get a certificate");
    mesh.run("why web")
        .says("a.localhost: no certificate, because no certificate authority issues one");
}

#[test]
#[ignore = "needs Pebble"]
fn the_nodes_answer_a_wildcards_dns_challenge_and_no_other_query() {
    let mesh = Mesh::with_ingress(2);
    mesh.run("settings set acme-dns-port 8053").ok();
    let name_server = mesh.at(1 - leader(&mesh), 8053);
    let options = PebbleOptions { names: Some(name_server.to_string()), ..Default::default() };
    let pebble = Pebble::start_with(&mesh, 0, options);
    let rules = json!([{"host": "*.a.example"}, {"host": "a.example", "tls": "dns"}]);
    deploy(&mesh, rules, json!({})).ok();
    let (root, address) = (pebble.root(), mesh.at(0, 8443));
    let [first, second, _] =
        ["x.a.example", "y.a.example", "a.example"].map(|it| served(address, &root, it));
    assert_eq!((first, pebble.orders()), (second, 2));

    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let (query, mut answer) =
        (b"\0\x07\x01\0\0\x01\0\0\0\0\0\0\x01a\x07example\0\0\x01\0\x01", [0; 512]);
    socket.send_to(query, name_server).unwrap();
    const REFUSED: u8 = 5;
    assert_eq!((socket.recv(&mut answer).unwrap(), answer[3]), (query.len(), REFUSED));
}

#[test]
#[ignore = "needs Pebble and curl"]
fn a_command_can_set_the_dns_record_and_its_failure_is_shown() {
    let mesh = Mesh::with_ingress(1);
    let pebble = Pebble::start(&mesh, 0, 90 * 86_400);
    let script = format!(
        r#"#!/bin/sh
cd "$(dirname "$0")"
[ -e token-of-provider ] || {{ echo "no token" >&2; exit 1; }}
echo "$1 $2" >>calls
[ "$1" = present ] && action=set-txt || action=clear-txt
curl -fsS -d "{{\"host\": \"$2\", \"value\": \"$3\"}}" {}/$action"#,
        pebble.names_url()
    );
    mesh.dir.write("hook.sh", script);
    mesh.dir.shell("install hook.sh hook");
    mesh.run(&format!("settings set acme-dns-command {}", mesh.dir.path("hook").display())).ok();
    deploy(&mesh, json!([{"host": "*.a.example"}]), json!({})).ok();
    until("it says why", || mesh.run("why web").stdout.contains("exit status: 1: no token"));
    mesh.dir.write("token-of-provider", "");
    mesh.run("ingress retry *.a.example").ok();
    served(mesh.at(0, 8443), &pebble.root(), "x.a.example");
    let calls = "present _acme-challenge.a.example.\ncleanup _acme-challenge.a.example.\n";
    until("the record is removed", || mesh.dir.read("calls").ends_with(calls));
}

#[test]
#[ignore = "needs Pebble"]
fn one_account_is_bound_to_an_external_one_and_renews_on_request_under_a_new_address() {
    let (mesh, key) = (Mesh::with_ingress(1), "c2VjcmV0LXNlY3JldC1zZWNyZXQtc2VjcmV0LXNlY3JldA");
    let config =
        json!({"externalAccountBindingRequired": true, "externalAccountMACKeys": {"k1": key}});
    let pebble = Pebble::start_with(&mesh, 0, PebbleOptions { config, ..Default::default() });
    let (root, address) = (pebble.root(), mesh.at(0, 8443));
    deploy(&mesh, json!([{"host": "a.example"}]), json!({})).ok();
    until("it says why", || mesh.run("why web").stdout.contains("externalAccountRequired"));
    mesh.run(&format!("settings set acme-eab k1:{key}")).ok();
    let first = served(address, &root, "a.example");
    assert_eq!(mesh.json("settings get")["acme-eab"], "k1");

    mesh.run("settings set acme-email new@a.example").ok();
    until("the authority is told", || pebble.logged("POST /my-account/") > 0);
    mesh.run("ingress renew b.example").exits(1).says("orders no certificate for `b.example`");
    mesh.run("ingress renew A.example").ok().says("renewed, until");
    until("the new one is served", || served(address, &root, "a.example") != first);
    assert_eq!((pebble.logged("accounts in memory"), pebble.orders()), (1, 2));

    // Not a failing challenge: Pebble reuses one authorization in 100, whatever it is told.
    drop(pebble);
    mesh.run("ingress renew a.example").exits(1).says("cannot be renewed");
}

#[test]
#[ignore = "needs a Pebble with renewal information, as PEBBLE_WITH_ARI, and curl"]
fn a_certificate_is_replaced_when_its_authority_asks_for_that() {
    let (mut mesh, program) = (Mesh::with_ingress(1), std::env::var("PEBBLE_WITH_ARI").unwrap());
    let config = json!({"profiles": {"default": {"validityPeriod": 90 * 86_400}}});
    let pebble = Pebble::start_with(&mesh, 0, PebbleOptions { program, config, names: None });
    let (root, address) = (pebble.root(), mesh.at(0, 8443));
    deploy(&mesh, json!([{"host": "a.example"}]), json!({})).ok();
    let first = served(address, &root, "a.example");
    let encoded = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, &first);
    let pem = format!("-----BEGIN CERTIFICATE-----\n{encoded}\n-----END CERTIFICATE-----\n");
    let window = json!({"start": "2020-01-01T00:00:00Z", "end": "2020-01-02T00:00:00Z"});
    let past = json!({"suggestedWindow": window});
    pebble
        .manage("set-renewal-info/", &json!({"Certificate": pem, "ARIResponse": past.to_string()}));
    // Otherwise it would ask again only in six hours.
    mesh.restart_as(0, &this_build());
    until("it is replaced", || served(address, &root, "a.example") != first);
    assert_eq!((pebble.orders(), pebble.logged("is a replacement of")), (2, 1));
}
