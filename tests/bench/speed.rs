//! How long meshnode takes beside the floor of spawning the same processes directly, in one run.
//!
//! `cargo bench --bench speed`. Starts are timed by the tasks' own marks: each writes to a pipe.

#[allow(dead_code, unused_imports, reason = "the tests use the rest of it")]
#[path = "../harness/mod.rs"]
mod harness;

use std::{
    fs,
    io::Read,
    process::Command,
    time::{Duration, Instant},
};

use harness::{Mesh, measure::mib};
use serde_json::json;

const REPLICAS: usize = 30;
const RUNS: usize = 15;

fn main() {
    let mesh = Mesh::of(3);
    nix::unistd::mkfifo(&mesh.dir.path("marks"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut marks =
        fs::File::options().read(true).write(true).open(mesh.dir.path("marks")).unwrap();
    let mut await_marks = || marks.read_exact(&mut [0; REPLICAS]).unwrap();
    let task = |version: usize| {
        format!("printf x > {}; exec sleep 360{version}", mesh.dir.path("marks").display())
    };
    let compose = |version| {
        let deploy =
            json!({"replicas": REPLICAS, "update_config": {"parallelism": 3, "monitor": "0s"}});
        mesh.compose(json!({
            "web": {"runtime": "process", "command": ["sh", "-c", task(version)], "deploy": deploy},
        }));
    };

    let mut times: [Vec<Duration>; 4] = Default::default();
    // The first round is not counted: it waits for the built-in policy to be compiled.
    for _ in 0..=RUNS {
        let began = Instant::now();
        let children: Vec<_> = (0..REPLICAS)
            .map(|_| Command::new("sh").args(["-c", &task(1)]).spawn().unwrap())
            .collect();
        await_marks();
        times[0].push(began.elapsed());
        for mut child in children {
            child.kill().and_then(|()| child.wait()).unwrap();
        }

        for version in [1, 2] {
            compose(version);
            let (began, deploy) = (Instant::now(), mesh.spawn("deploy compose.yaml"));
            await_marks();
            let all_started = began.elapsed();
            deploy.finish().ok();
            times[version].push(if version == 1 { all_started } else { began.elapsed() });
        }

        let began = Instant::now();
        mesh.run("rm web").ok();
        times[3].push(began.elapsed());
    }

    println!("{REPLICAS} replicas on three nodes; median (and range) of {RUNS} runs");
    let names = ["spawned directly", "deploy, to all started", "update, 3 at a time", "remove"];
    let mut floor = None;
    for (name, mut times) in names.into_iter().zip(times) {
        times.remove(0);
        times.sort();
        let [least, median, most] =
            [0, RUNS / 2, RUNS - 1].map(|at| times[at].as_secs_f64() * 1000.0);
        println!(
            "{name:24} {median:7.1} ms ({least:.1} to {most:.1})  {:5.1} x the floor",
            median / *floor.get_or_insert(median)
        );
    }

    // The zygote's other pages are the binary's, which the daemon's figure has counted.
    println!("resident memory of each node, idle after all that: daemon + the zygote's own pages");
    for node in 0..3 {
        let daemon = mesh.pid(node);
        let helpers =
            mesh.dir.processes(&format!("n{node}")).into_iter().filter(|pid| *pid != daemon);
        let zygote: f64 = helpers.map(|pid| mib(pid, "RssAnon:")).sum();
        println!("n{node} {:.1} + {zygote:.1} MiB", mib(daemon, "VmRSS:"));
    }
    cascades(&mesh);
}

/// Cascades through a chain of services, and from one provider to many consumers, each at a tenth
/// of its size too.
fn cascades(mesh: &Mesh) {
    println!("rm --cascade, with one task a service; median of 3 runs");
    for (shape, size) in [("chain", 10), ("chain", 100), ("fan", 50), ("fan", 500)] {
        let service = |number: usize| {
            let provider = number
                .checked_sub(1)
                .map(|it| format!("s{}", if shape == "chain" { it } else { 0 }));
            let deploy = json!({"update_config": {"monitor": "0s"}});
            let service = json!({
                "runtime": "process",
                "command": "sleep 3600",
                "deploy": deploy,
                "depends_on": provider.as_slice(),
            });
            (format!("s{number}"), service)
        };
        mesh.compose((0..size + usize::from(shape == "fan")).map(service).collect());
        let mut times = [(); 3].map(|()| {
            mesh.run("deploy compose.yaml").ok();
            let began = Instant::now();
            mesh.run("rm s0 --cascade").ok();
            began.elapsed().as_secs_f64() * 1000.0
        });
        times.sort_by(f64::total_cmp);
        println!(
            "{shape:5} of {size:3} {:7.1} ms, {:.2} ms a service",
            times[1],
            times[1] / size as f64
        );
    }
}
