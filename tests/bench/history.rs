//! What the history costs a node with 1,000 services.
//!
//! `cargo bench --bench history`. The CPU figure is the whole daemon's, so it is an upper bound.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::{path::PathBuf, process::Command, time::Duration};

use harness::{measure::*, *};
use mesh_core::{
    history::{Period, ServiceFigures, Step},
    ids::ServiceName,
    signals::Traffic,
    time::{Timestamp, millis},
};
use mesh_history::{Store, Writer};
use serde_json::json;

const SERVICES: usize = 1000;
const MINUTE: Duration = Step::Minute.length();

fn main() {
    let mut mesh = Mesh::of(1);
    let deploy = json!({"update_config": {"monitor": "0s"}});
    let service = json!({"runtime": "process", "command": "sleep 3600", "deploy": deploy});
    mesh.compose((0..SERVICES).map(|it| (format!("s{it}"), service.clone())).collect());
    mesh.run("deploy compose.yaml").ok();
    let project = mesh.list("ls")[0]["project"].as_str().unwrap().to_owned();

    mesh.stop_daemon(0, nix::sys::signal::Signal::SIGTERM);
    fill(mesh.dir.path("n0/history"), &project);
    println!("30 days of {SERVICES} busy services, in MiB on disk:");
    Command::new("du").arg("-sm").arg(mesh.dir.path("n0/history")).status().unwrap();

    mesh.start(0, "");
    std::thread::sleep(MINUTE / 2);
    let cpu = (0..3).map(|_| cpu_percent(&[mesh.pid(0)], MINUTE));
    println!("the daemon, with a process for each: {} % of a core", summary(cpu));
    for since in ["1h", "48h", "720h"] {
        let read = || seconds(|| drop(mesh.run(&format!("stats s1 --since {since}")).ok()));
        println!("one service, --since {since}: {} s", summary([read(), read(), read()]));
    }
}

/// Each minute is compressed alone, so repeating the same hour does not make it smaller.
fn fill(directory: PathBuf, project: &str) {
    let minute =
        || (0..SERVICES).map(|it| (ServiceName::new(project, format!("s{it}")), busy_minute()));
    let hour = Vec::from_iter((0..60).map(|_| Vec::from_iter(minute())));
    std::fs::remove_dir_all(&directory).ok();
    let (mut writer, now) = (Writer::new(Store::at(directory)), mesh_os::clock::wall());
    let first = Step::Minute.floor(now).0 - millis(Step::Hour.kept_for());
    for (at, services) in (first..now.0).step_by(millis(MINUTE) as usize).zip(hour.iter().cycle()) {
        let period = Period { at: Timestamp(at), services: services.clone(), ..Period::default() };
        writer.append(period).unwrap();
    }
}

/// Up to 100 requests a second, with latencies that spread over two orders of magnitude.
fn busy_minute() -> ServiceFigures {
    let requests = fastrand::u64(1..6000);
    let mut traffic = Traffic { requests, errors: fastrand::u64(0..5), ..Traffic::default() };
    for _ in 0..requests {
        let millis = 100_f64.powf((fastrand::f64() + fastrand::f64()) / 2.0);
        traffic.latency.record(Duration::from_secs_f64(millis / 1e3));
    }
    ServiceFigures {
        cpu: Some(fastrand::u64(0..1_000_000)),
        memory_kib: Some(fastrand::u64(10_000..1_000_000)),
        restarts: Some(0),
        traffic: Some(traffic),
        ..ServiceFigures::default()
    }
}
