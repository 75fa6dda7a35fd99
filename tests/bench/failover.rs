//! From a silent cut, or the end of all of a host's processes, to the replacement started, and
//! false alarms under load. It needs root.
//!
//! `cargo bench --bench failover`, or with `-- cuts` or `-- calm` for one half.

#[allow(dead_code, unused_imports, reason = "the tests use the rest of it")]
#[path = "../harness/mod.rs"]
mod harness;

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

use harness::{Mesh, number, until};
use nix::sys::signal::Signal;
use serde_json::json;

const RUNS: usize = 3;
const STRESS: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Cut,
    Killed,
}

fn main() {
    let skips = |other: &str| std::env::args().any(|argument| argument == other);
    if !skips("calm") {
        println!("from the fault to the replacement started; median (and range) of {RUNS} runs");
        let cases = [(Fault::Cut, ""), (Fault::Cut, "--failure-timeout 1s"), (Fault::Killed, "")];
        for ((fault, flags), in_charge) in
            cases.into_iter().flat_map(|it| [(it, false), (it, true)])
        {
            let mut times: Vec<_> =
                (0..RUNS).map(|_| failover(fault, flags, in_charge).as_secs_f64()).collect();
            times.sort_by(f64::total_cmp);
            let victim = if in_charge { "leader and supervisor" } else { "an ordinary node" };
            println!(
                "{victim:22} {flags:21} {fault:?}: {:.2} s ({:.2} to {:.2})",
                times[RUNS / 2],
                times[0],
                times[RUNS - 1]
            );
        }
    }
    if !skips("cuts") {
        false_alarms();
    }
}

fn failover(fault: Fault, flags: &str, in_charge: bool) -> Duration {
    let mut mesh = Mesh::on_hosts(3, flags);
    let leader = mesh.nodes().iter().position(|it| it["leader"] == true).unwrap();
    // Where a supervisor sits follows from its service's random id.
    let victim = loop {
        mesh.deploy("v1", "", &json!({"deploy": {"replicas": 3}, "ports": ["8080:80"]})).ok();
        if number(&mesh.json("inspect web")["supervisor"]["node"]) == leader {
            break if in_charge { leader } else { (leader + 1) % 3 };
        }
        mesh.run("rm web").ok();
    };
    let (starts, began) = (mesh.marks("start", "v1").len(), Instant::now());
    match fault {
        Fault::Cut => mesh.network().cut(victim),
        Fault::Killed => mesh.kill_host(victim),
    }
    until("it is replaced", || mesh.marks("start", "v1").len() > starts);
    began.elapsed()
}

fn false_alarms() {
    let mut mesh = Mesh::on_hosts(3, "");
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 6}, "ports": ["8080:80"]})).ok();
    (0..3).for_each(|host| mesh.network().drop_incoming(host, 5));
    let (began, over) = (Instant::now(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() * 2 {
            scope.spawn(|| {
                while !over.load(Ordering::Relaxed) && began.elapsed() < STRESS * 2 {
                    std::hint::spin_loop();
                }
            });
        }
        for (host, how) in [(0, Signal::SIGKILL), (1, Signal::SIGTERM)] {
            std::thread::sleep(STRESS / 3);
            mesh.stop_daemon(host, how);
            mesh.start(host, "");
        }
        std::thread::sleep(STRESS / 3);
        over.store(true, Ordering::Relaxed);
    });
    let moved = mesh.marks("start", "v1").len() - 6;
    println!("tasks moved in {STRESS:?} of busy cores, 5% loss and two daemon restarts: {moved}");
}
