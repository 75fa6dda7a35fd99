//! Deploying and updating containers, beside Swarm on the same engines.
//!
//! `cargo bench --bench containers`, as root.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::time::{Duration, Instant};

use harness::{BUSYBOX, Mesh, measure::summary};
use serde_json::json;

const REPLICAS: usize = 30;
const RUNS: usize = 3;

/// One orchestrator, on one kind of network.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Contender {
    Swarm,
    Meshnode,
    SwarmWithItsNetwork,
    MeshnodeWithItsNetwork,
}

fn main() {
    let mesh = Mesh::with_engines(3, "");
    mesh.form_swarm("");
    let contenders = [
        Contender::Swarm,
        Contender::Meshnode,
        Contender::SwarmWithItsNetwork,
        Contender::MeshnodeWithItsNetwork,
    ];
    let mut times = contenders.map(|_| [Vec::new(), Vec::new()]);
    for run in 0..RUNS {
        for (contender, times) in contenders.iter().zip(&mut times) {
            for (version, times) in times.iter_mut().enumerate() {
                times.push(roll_out(&mesh, *contender, &format!("{contender:?}-{run}-{version}")));
            }
            match contender {
                Contender::Swarm | Contender::SwarmWithItsNetwork => {
                    mesh.docker(0, "stack rm app").ok()
                }
                _ => mesh.run("rm web").ok(),
            };
            harness::until("the engines are empty", || {
                (0..3).all(|host| mesh.docker(host, "ps -aq").stdout.is_empty())
            });
        }
    }
    println!(
        "{REPLICAS} containers, in seconds from the command until all have started; \
         updated 3 at a time"
    );
    for (contender, [deploys, updates]) in contenders.iter().zip(times) {
        println!(
            "{:24} deploy {}, update {}",
            format!("{contender:?}"),
            summary(deploys),
            summary(updates)
        );
    }
}

fn roll_out(mesh: &Mesh, contender: Contender, version: &str) -> f64 {
    let marks = mesh.dir.path("marks");
    std::fs::create_dir_all(&marks).unwrap();
    let script = format!("trap exit TERM; echo >>/marks/{version}; sleep 3600 & wait");
    let network = if matches!(contender, Contender::Swarm | Contender::Meshnode) {
        "host"
    } else {
        "default"
    };
    let mut web = json!({
        "image": BUSYBOX,
        "command": ["sh", "-c", script],
        "volumes": [format!("{}:/marks", marks.display())],
        "networks": [network],
        // Swarm's other mode needs IPVS, which not every kernel has.
        "deploy": {
            "endpoint_mode": "dnsrr",
            "replicas": REPLICAS,
            "update_config": {"parallelism": 3, "monitor": "0s"},
        },
    });
    // Neither asks a registry.
    if matches!(contender, Contender::Meshnode | Contender::MeshnodeWithItsNetwork) {
        web["pull_policy"] = json!("never");
    }
    let file = json!({
        "version": "3.8",
        "services": {"web": web},
        "networks": {"host": {"external": true}},
    });
    mesh.dir.write("compose.yaml", file.to_string());
    let began = Instant::now();
    match contender {
        Contender::Swarm | Contender::SwarmWithItsNetwork => {
            mesh.docker(0, "stack deploy --resolve-image never -c compose.yaml app").ok()
        }
        _ => mesh.run("deploy compose.yaml --detach").ok(),
    };
    while std::fs::metadata(marks.join(version)).map_or(0, |it| it.len()) < REPLICAS as u64 {
        assert!(began.elapsed() < Duration::from_secs(300), "{version} does not start");
        std::thread::sleep(Duration::from_millis(2));
    }
    let taken = began.elapsed().as_secs_f64();
    // So that the next measurement finds the orchestrator at rest.
    std::thread::sleep(Duration::from_secs(6));
    taken
}
