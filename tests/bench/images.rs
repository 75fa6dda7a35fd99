//! Deploying a one-line change to a large image, beside pushing it to a registry and deploying from
//! that.
//!
//! `cargo bench --bench images`, as root.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::time::{Duration, Instant};

use harness::{BUSYBOX, Mesh, REGISTRY, Running, measure::summary};
use serde_json::json;

const NODES: usize = 3;
const LAPTOP: usize = NODES;
const BULK_BYTES: u64 = 200_000_000;
const RUNS: usize = 7;

fn main() {
    let mut mesh = Mesh::engines_alone(NODES + 1);
    mesh.populate(NODES, "");
    mesh.start_registry();
    let (mut times, mut received) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
    for run in 0..=RUNS {
        for (at, project) in ["direct", "registry"].into_iter().enumerate() {
            let before = Vec::from_iter((0..NODES).map(|host| mesh.received(host)));
            let taken = release(&mesh, project, run);
            let most = (0..NODES).map(|host| mesh.received(host) - before[host]).max().unwrap();
            if run == 0 {
                println!("{project:9} first deploy {taken:.1} s");
            } else {
                times[at].push(taken);
                received[at].push(most as f64 / 1e3);
            }
        }
    }
    let ratios = summary(times[0].iter().zip(&times[1]).map(|(ours, theirs)| ours / theirs));
    for ((name, times), received) in ["direct", "registry"].into_iter().zip(times).zip(received) {
        println!(
            "{name:9} {} s; most that one host received {} kB",
            summary(times),
            summary(received)
        );
    }
    println!("direct / registry: {ratios}");
}

/// The seconds from the end of the build until every task of the new revision is healthy.
fn release(mesh: &Mesh, project: &str, run: usize) -> f64 {
    let image = format!("{REGISTRY}/{project}:latest");
    mesh.dir.shell(&format!(
        "mkdir -p {project}; cd {project}; [ -e bulk ] || head -c {BULK_BYTES} /dev/urandom >bulk
        printf 'FROM {BUSYBOX}\\nCOPY bulk /\\nCOPY edition /\\n' >Dockerfile; echo {run} >edition"
    ));
    let source =
        if project == "direct" { json!({"build": project}) } else { json!({"image": image}) };
    let mut extra =
        json!({"image": null, "deploy": {"replicas": NODES, "update_config": {"parallelism": 0}}});
    harness::overlay(&mut extra, source);
    mesh.compose(json!({"web": mesh.container("v", "", extra)}));
    let laptop = mesh.laptop(&format!("{project}{run} --role admin"));
    let deploy = || {
        Running::start(
            &mut mesh
                .as_user_of(LAPTOP, laptop.command(&format!("deploy -p {project} compose.yaml"))),
        )
    };
    let (began, deploying);
    if project == "direct" {
        deploying = deploy();
        while !["naming to", "error:"].iter().any(|it| deploying.printed()[1].contains(it)) {
            std::thread::sleep(Duration::from_millis(2));
        }
        began = Instant::now();
    } else {
        let socket = mesh.engine_socket(LAPTOP);
        mesh.shell(
            LAPTOP,
            &format!(
                "DOCKER_BUILDKIT=1 docker --config .docker --host {socket} \
            build -t {image} {project}"
            ),
        )
        .ok();
        began = Instant::now();
        mesh.docker(LAPTOP, &format!("push {image}")).ok();
        deploying = deploy();
    }
    deploying.finish().ok();
    let taken = began.elapsed().as_secs_f64();
    // So that the next measurement finds the engines at rest.
    std::thread::sleep(Duration::from_secs(3));
    taken
}
