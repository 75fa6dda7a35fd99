//! Images that travel between nodes.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
};

use mesh_core::ids::Digest;
use serde_json::{Value, json};

use crate::harness::*;

/// Posts `bytes` as the part of `blob` from `offset`, and returns the answer.
fn post(mesh: &Mesh, node: usize, blob: &[u8], offset: usize, bytes: &[u8]) -> String {
    let (mut socket, mut answer) = (UnixStream::connect(mesh.socket(node)).unwrap(), String::new());
    let path = format!("/v1/images/blobs/{}?size={}&offset={offset}", Digest::of(blob), blob.len());
    write!(
        socket,
        "POST {path} HTTP/1.1\r\nhost: mesh\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
        bytes.len()
    )
    .unwrap();
    let _ = socket.write_all(bytes);
    let _ = socket.read_to_string(&mut answer);
    answer
}

/// Deploys a stored image of one layer. No node has an engine, so it is only recorded.
fn deploy_stored(mesh: &Mesh, layer: &[u8]) -> Finished {
    let blob = |bytes: &[u8]| json!({"digest": Digest::of(bytes), "size": bytes.len()});
    let manifest = json!({"config": blob(b"{}"), "layers": [blob(layer)]}).to_string();
    for bytes in [b"{}", manifest.as_bytes()] {
        assert!(post(mesh, mesh.via, bytes, 0, bytes).contains("200 OK"));
    }
    let pin =
        json!({"stored": {"amd64": {"manifest": Digest::of(manifest.as_bytes()), "id": "any"}}});
    let template = json!({"runtime": {"container": {"image": {"name": "mine", "pin": pin}}}});
    let request =
        json!({"services": [{"name": {"project": "app", "name": "web"}, "template": template}]});
    mesh.run(&format!("request POST deploy {request}"))
}

fn holders(mesh: &Mesh, nodes: std::ops::Range<usize>, blob: &[u8]) -> Vec<usize> {
    let file = |node: &usize| mesh.dir.path(&format!("n{node}/layers/{}", Digest::of(blob).hex()));
    nodes.filter(|node| std::fs::read(file(node)).is_ok_and(|it| it == blob)).collect()
}

fn layer() -> Vec<u8> {
    std::iter::repeat_with(|| fastrand::u8(..)).take(2_500_000).collect()
}

#[test]
fn an_upload_resumes_and_only_a_whole_image_is_deployed() {
    let (mesh, layer) = (Mesh::of(2), layer());
    let state = |node| {
        serde_json::from_str::<Value>(
            &mesh.http(node, "GET", &format!("/v1/images/blobs/{}", Digest::of(&layer))).1,
        )
        .unwrap()
    };
    assert!(post(&mesh, 0, &layer, 0, &vec![0; layer.len()]).contains("does not match"));
    assert!(post(&mesh, 0, &layer, 0, &layer[..1000]).contains("ends before"));
    assert_eq!(state(0), json!({"size": null, "received": 1000}));
    deploy_stored(&mesh, &layer).exits(6).says("cannot put mine on 2 nodes");
    assert!(mesh.list("ls").is_empty());

    assert!(post(&mesh, 0, &layer, 1000, &layer[1000..]).contains("200 OK"));
    assert_eq!(state(1)["size"], layer.len());
    deploy_stored(&mesh, &layer).ok();
    assert_eq!(holders(&mesh, 0..2, &layer), [0, 1]);
}

#[test]
fn a_copy_that_goes_with_its_node_is_made_again_and_a_damaged_one_is_not_passed_on() {
    let (mut mesh, layer) = (Mesh::with(3, "--failure-timeout 1s"), layer());
    post(&mesh, 0, &layer, 0, &layer);
    let file = mesh.dir.path(&format!("n0/layers/{}", Digest::of(&layer).hex()));
    std::fs::write(&file, vec![0; layer.len()]).unwrap();
    deploy_stored(&mesh, &layer).exits(6);
    assert!(!file.exists());

    post(&mesh, 0, &layer, 0, &layer);
    deploy_stored(&mesh, &layer).ok();
    let lost = *holders(&mesh, 0..3, &layer).last().unwrap();
    mesh.kill_host(lost);
    until("the others have it", || holders(&mesh, 0..3, &layer) == [0, 1, 2]);

    mesh.run("backup saved").ok();
    let restored = mesh.add_host();
    mesh.start(restored, &format!("--name n0 --listen {}:0 --restore saved", own_address()));
    assert!(mesh.log(restored).contains("the image mine of app/web is missing"));
}

#[test]
fn the_last_node_with_an_image_hands_it_on_before_it_leaves() {
    let (mut mesh, layer) = (Mesh::of(1), layer());
    post(&mesh, 0, &layer, 0, &layer);
    deploy_stored(&mesh, &layer).ok();
    // In the way of the copy that the new node would make by itself.
    let obstacle = format!("n1/layers/{}.part", Digest::of(&layer).hex());
    mesh.dir.shell(&format!("mkdir -p {obstacle}"));
    mesh.grow("");
    mesh.run("node rm n0").exits(6).says("no other node has an image of app/web");
    mesh.dir.shell(&format!("rmdir {obstacle}"));
    mesh.via = 1;
    mesh.run("node rm n0").ok();
    assert_eq!(holders(&mesh, 1..2, &layer), [1]);
}

#[test]
#[ignore = "needs root and Docker"]
fn an_image_that_one_engine_has_runs_anywhere_and_a_rebuild_is_an_update() {
    let mut mesh = Mesh::engines_alone(3);
    mesh.populate(2, "");
    // First it is a node's engine, and then the caller's.
    for (image, host) in [("theirs", 1), ("mine", 2)] {
        let extra = json!({"image": image, "pull_policy": "missing", "scale": 2});
        mesh.compose(json!({"web": mesh.container("v", "", extra)}));
        for edition in ["one", "two"] {
            mesh.dir.write("busybox/edition", format!("{image} {edition}"));
            mesh.import(host, "busybox", image, &[]);
            mesh.run_on(2, "deploy compose.yaml").ok();
            mesh.run_on(2, "deploy compose.yaml").ok().says("unchanged");
            assert_eq!([0, 1].map(|host| mesh.containers(host).len()), [1, 1]);
            assert_eq!(mesh.exec("web.2", "cat /edition").stdout, format!("{image} {edition}"));
        }
        mesh.run("rollout undo web").ok();
        for slot in ["web.1", "web.2"] {
            assert_eq!(mesh.exec(slot, "cat /edition").stdout, format!("{image} one"));
        }
    }
}

#[test]
#[ignore = "needs root, Docker and docker-registry"]
fn a_node_whose_login_has_expired_gets_the_image_from_a_peer() {
    let mut mesh = Mesh::engines_alone(3);
    mesh.populate(2, "");
    mesh.start_registry();
    let image = format!("{REGISTRY}/app:latest");
    mesh.dir.write("busybox/edition", "pushed");
    mesh.import(2, "busybox", &image, &[]);
    mesh.docker(2, &format!("push {image}")).ok();
    mesh.deploy_container("v1", "", &json!({"image": image})).ok();
    mesh.shell(0, "htpasswd -Bbc accounts me renewed").ok();
    mesh.run("scale web=2").ok();
    assert_eq!([0, 1].map(|host| mesh.containers(host).len()), [1, 1]);
    assert_eq!(mesh.exec("web.2", "cat /edition").stdout, "pushed");
}
