//! Continuous judged deploys under traffic, with crashes, removals and a schedule. `SOAK_MINUTES`
//! shortens it.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{
    harness::{Mesh, eventually, measure::mib, signal, until, visiting},
    sleeper,
};

const SAMPLES: u32 = 10;
const ROUNDS_A_RELEASE: usize = 25;

pub fn measure() {
    let minutes = std::env::var("SOAK_MINUTES").map_or(30, |it| it.parse().unwrap());
    let (mut mesh, began, mut rounds) = (Mesh::of(3), Instant::now(), 0);
    let (addresses, mut failed) = ([0, 1, 2].map(|node| mesh.at(node, 9000)), 0);
    let tick = json!({
        "runtime": "process",
        "command": ["sh", "-c", "echo >>$DIR/ticks"],
        "x-mesh": {"schedule": "@every 2s"},
    });
    mesh.compose(json!({"tick": tick, "site": site(&mesh, 0, false)}));
    mesh.run("deploy compose.yaml").ok();
    println!(
        "each figure is the most of three nodes\nminute  rounds  MiB resident  MiB on disk  \
         descriptors  Raft entries  failed requests  ticks"
    );
    for sample in 1..=SAMPLES {
        failed += visiting(&addresses, || {
            // Always the same one, so that the other two show what builds up.
            mesh.stop_daemon(2, Signal::SIGKILL);
            mesh.start(2, "");
            while began.elapsed() < Duration::from_secs(60) * minutes * sample / SAMPLES {
                rounds += 1;
                round(&mesh, rounds);
            }
        });
        let most = |figure: &dyn Fn(usize) -> f64| (0..3).map(figure).fold(0.0, f64::max);
        let entries = |node| {
            let metrics = mesh.http(node, "GET", "/v1/metrics").1;
            metrics
                .lines()
                .find_map(|line| line.strip_prefix("meshnode_raft_log_entries ")?.parse().ok())
                .unwrap()
        };
        println!(
            "{:6.0} {rounds:7} {:13.1} {:12.1} {:12} {:13} {failed:16} {:6}",
            began.elapsed().as_secs_f64() / 60.0,
            most(&|node| mib(mesh.pid(node), "VmRSS:")),
            most(&|node| size(&mesh.dir.path(&format!("n{node}"))) as f64 / f64::from(1 << 20)),
            most(&|node| fs::read_dir(format!("/proc/{}/fd", mesh.pid(node))).unwrap().count()
                as f64),
            most(&entries),
            mesh.dir.read("ticks").len(),
        );
    }
}

/// A bad one passes its health check, and is slow.
fn site(mesh: &Mesh, version: usize, is_bad: bool) -> Value {
    let keys = json!({
        "environment": {"DELAY_MS": if is_bad { 200 } else { 10 }},
        "ports": [{"published": 9000, "target": 80, "app_protocol": "http"}],
        "deploy": {"replicas": 3},
        "x-mesh": {"policies": {"judge": "regression-guard"}},
    });
    mesh.web(&format!("v{version}"), keys)
}

/// One service lasts and is updated. Another comes, loses a task, fails an update, and goes. Now
/// and then the site gets a release, good and bad by turns.
fn round(mesh: &Mesh, number: usize) {
    let deploy = |passing| {
        mesh.compose(
            json!({"lasting": sleeper(mesh, 3, number), format!("passing-{number}"): passing}),
        );
        mesh.run("deploy compose.yaml")
    };
    let mut passing = sleeper(mesh, 3, 0);
    passing["ports"] = json!(["8080:80"]);
    passing["deploy"]["update_config"]["failure_action"] = json!("rollback");
    passing["deploy"]["restart_policy"] = json!({"delay": "0s"});
    deploy(passing.clone()).ok();
    let slot = format!("inspect passing-{number}.1");
    // A stale read may lack it.
    let pid = eventually("its pid is known", || mesh.json(&slot)["pid"].as_i64());
    signal(pid as i32, Signal::SIGKILL);
    until("it has restarted", || mesh.json(&slot)["restarts"] == 1);
    passing["command"] = json!(["no-such-program"]);
    deploy(passing).exits(3);
    mesh.run(&format!("rm passing-{number}")).ok();
    if number.is_multiple_of(ROUNDS_A_RELEASE) {
        let is_bad = (number / ROUNDS_A_RELEASE).is_multiple_of(2);
        mesh.compose(json!({"site": site(mesh, number, is_bad)}));
        mesh.run("deploy compose.yaml").exits(if is_bad { 3 } else { 0 });
    }
}

fn size(path: &Path) -> u64 {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| size(&entry.path())).sum(),
        Err(_) => fs::symlink_metadata(path).map_or(0, |file| file.len()),
    }
}
