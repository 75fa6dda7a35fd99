//! How cost grows: each part is measured at a tenth of its size too.
//!
//! `cargo bench --bench scale`. Words after `--` choose: `nodes`, `services`, `readers`, `change`,
//! `planner`, `soak`. `NODES` is the size of the larger mesh.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[allow(dead_code, reason = "the benchmark uses a part")]
#[path = "../../core/common.rs"]
mod common;
#[path = "../../harness/mod.rs"]
mod harness;
mod planner;
mod soak;

use std::{
    process::Command,
    sync::Barrier,
    time::{Duration, Instant},
};

use harness::{
    Mesh,
    measure::{cpu_percent, cpu_time, footprint, run_chosen, seconds, summary},
    until,
};
use serde_json::{Value, json};

/// How many nodes start at once.
const WAVE: usize = 10;

fn main() {
    let parts: [(&str, fn()); 6] = [
        ("planner", planner::measure),
        ("nodes", || [mesh_size() / 10, mesh_size()].into_iter().for_each(nodes)),
        ("services", || [100, 1000].into_iter().for_each(services)),
        ("readers", || [(30, 20), (300, 200)].into_iter().for_each(readers)),
        ("change", || [10, 1000].into_iter().for_each(one_change)),
        ("soak", soak::measure),
    ];
    run_chosen(&parts);
}

/// It leaves a line in the file `marks` as it starts.
fn script(mesh: &Mesh, version: usize) -> String {
    format!("echo {version} >>{}; exec sleep 36000", mesh.dir.path("marks").display())
}

fn sleeper(mesh: &Mesh, replicas: usize, version: usize) -> Value {
    let script = script(mesh, version);
    json!({
        "runtime": "process",
        "command": ["sh", "-c", script],
        "deploy": {"replicas": replicas, "update_config": {"monitor": "0s"}},
    })
}

fn starts(mesh: &Mesh) -> usize {
    std::fs::read_to_string(mesh.dir.path("marks")).unwrap_or_default().lines().count()
}

fn mesh_size() -> usize {
    std::env::var("NODES").map_or(250, |it| it.parse().unwrap())
}

fn nodes(count: usize) {
    let victims = count.div_ceil(10);
    let mut mesh = Mesh::empty(None);
    let formed = seconds(|| {
        mesh.grow("");
        (1..count).step_by(WAVE).for_each(|started| mesh.grow_by(WAVE.min(count - started)));
        until("all are alive", || {
            mesh.nodes().iter().filter(|it| it["state"] == "alive").count() == count
        });
    });
    println!("{count:4} nodes: formed in {formed:.1} s");
    mesh.compose(json!({"web": sleeper(&mesh, count * 2, 0)}));
    mesh.run("deploy compose.yaml").ok();
    let daemons: Vec<_> = (0..count).map(|node| mesh.pid(node)).collect();
    // Until gossip has made its connections.
    std::thread::sleep(Duration::from_millis(200) * count as u32);
    let (idle, memory) =
        (cpu_percent(&daemons, Duration::from_secs(20)), footprint(&daemons[1..2]));
    // The leader, and then nodes that do not vote, so that a quorum is left.
    let mut doomed = mesh.nodes();
    doomed.sort_by_key(|it| (it["leader"] != true, it["voter"] == true));
    let lost_tasks =
        doomed[..victims].iter().map(|it| it["tasks"].as_u64().unwrap() as usize).sum::<usize>();
    mesh.kill_hosts(&Vec::from_iter(
        doomed[..victims].iter().map(|it| harness::number(&it["name"])),
    ));
    let replaced =
        seconds(|| until("their tasks are replaced", || starts(&mesh) >= count * 2 + lost_tasks));
    println!(
        "{count:4} nodes: idle at {idle:.1}% of a core in all, and {memory:.1} MiB a node; \
         the tasks of {victims} killed, the leader among them, replaced in {replaced:.1} s"
    );
}

fn services(count: usize) {
    let floor = spawned_directly(count * 3);
    let mut mesh = Mesh::of(3);
    mesh.compose((0..count).map(|number| (format!("s{number}"), sleeper(&mesh, 3, 0))).collect());
    let deployed = seconds(|| drop(mesh.run("deploy compose.yaml").ok()));
    // A deploy's last events and the first calls between the nodes are not what is asked about.
    std::thread::sleep(Duration::from_secs(5));
    let command = |arguments: &str, node| {
        let mut command = mesh.dir.command(arguments);
        let output = command.env("MESHNODE_SOCKET", mesh.socket(node)).output().unwrap();
        assert!(output.status.success());
    };
    let [by_socket] = percentiles([&|turn| {
        assert_eq!(mesh.http(turn % 3, "GET", &format!("/v1/services/s{}", turn % count)).0, 200)
    }]);
    let [by_command, by_starting] =
        percentiles([&|turn| command(&format!("inspect s{}", turn % count), turn % 3), &|turn| {
            command("--version", turn % 3)
        }]);
    let listed = 1000.0 * seconds(|| drop(mesh.run("ls").ok()));

    let victim = mesh.nodes().iter().position(|it| it["leader"] == false).unwrap();
    mesh.kill_host(victim);
    until("its loss is recorded", || mesh.node(victim)["state"] == "lost");
    let events = mesh.list("events");
    let lost_at = events
        .iter()
        .find(|it| it["message"] == format!("node n{victim} is lost"))
        .map(|it| it["at"].clone());
    let lost_at =
        lost_at.map(|at| serde_json::from_value::<mesh_core::time::Timestamp>(at).unwrap().0);
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let lost_at = lost_at.expect("the event has been pushed out") as f64 / 1000.0;
    // A listing is stale unless every service's supervisor has answered.
    until("every supervisor answers", || !mesh.run("ls").ok().stderr.contains("stale"));
    let taken_over = now() - lost_at;
    until("its tasks are replaced", || starts(&mesh) >= count * 4);
    println!(
        "{count:4} services of 3 tasks: deployed in {deployed:.2} s, \
         and spawned directly in {floor:.2} s; ls {listed:.0} ms; \
         inspect, at the median and the 99th percentile, \
         {by_socket:.1?} ms on the socket and {by_command:.1?} ms as a \
         command, beside {by_starting:.1?} ms for --version; after a loss was recorded, \
         all supervisors answered in \
         {taken_over:.2} s, and all tasks ran in {:.2} s",
        now() - lost_at
    );
}

/// What the daemons and the gateways spend on one task that comes or goes, with a port for every
/// service.
fn one_change(services: usize) {
    const CHANGES: usize = 200;
    let mesh = Mesh::of(3);
    let service = |number: usize| {
        let mut service = sleeper(&mesh, 1, 0);
        service["ports"] = json!([format!("{}:80", 10_000 + number)]);
        (format!("s{number}"), service)
    };
    mesh.compose((0..services).map(service).collect());
    mesh.run("deploy compose.yaml").ok();
    std::thread::sleep(Duration::from_secs(5));
    let pids = Vec::from_iter(
        (0..3).flat_map(|node| mesh.gateways(node).into_iter().chain([mesh.pid(node)])),
    );
    let at_rest = cpu_percent(&pids, Duration::from_secs(10)) / 100.0;
    let costs = [(); 3].map(|()| {
        let before = cpu_time(&pids);
        let taken = seconds(|| {
            (0..CHANGES).for_each(|turn| _ = mesh.run(&format!("scale s0={}", 2 - turn % 2)).ok())
        });
        1000.0 * ((cpu_time(&pids) - before).as_secs_f64() - at_rest * taken) / CHANGES as f64
    });
    println!(
        "{services:4} services: one task's change takes {} ms of the processors",
        summary(costs)
    );
}

fn readers((services, readers): (usize, usize)) {
    let mesh = Mesh::of(3);
    mesh.compose((0..services).map(|it| (format!("s{it}"), sleeper(&mesh, 3, 0))).collect());
    mesh.run("deploy compose.yaml").ok();
    std::thread::sleep(Duration::from_secs(5));
    for _ in 0..3 {
        let start = &Barrier::new(readers);
        let read = |mut command: Command| {
            start.wait();
            let (began, output) = (Instant::now(), command.output().unwrap());
            assert!(output.status.success());
            (
                began.elapsed().as_secs_f64(),
                String::from_utf8_lossy(&output.stderr).contains("stale"),
            )
        };
        let results: Vec<_> = std::thread::scope(|scope| {
            let threads = (0..readers).map(|_| {
                let mut command = mesh.dir.command("ls");
                command.env("MESHNODE_SOCKET", mesh.socket(0));
                scope.spawn(move || read(command))
            });
            Vec::from_iter(threads).into_iter().map(|it| it.join().unwrap()).collect()
        });
        println!(
            "{services:4} services, {readers} `ls` at once: {} s each, and {} stale",
            summary(results.iter().map(|it| it.0)),
            results.iter().filter(|it| it.1).count()
        );
    }
}

/// The 50th and the 99th of a thousand of each call, taken in turns, in milliseconds.
fn percentiles<const N: usize>(calls: [&dyn Fn(usize); N]) -> [[f64; 2]; N] {
    let turns: Vec<_> =
        (0..1000).map(|turn| calls.map(|call| 1000.0 * seconds(|| call(turn)))).collect();
    std::array::from_fn(|call| {
        let mut times: Vec<_> = turns.iter().map(|turn| turn[call]).collect();
        times.sort_by(f64::total_cmp);
        [times[500], times[990]]
    })
}

/// The seconds until `count` of the same processes have started with no orchestrator.
fn spawned_directly(count: usize) -> f64 {
    let (mesh, mut children) = (Mesh::empty(None), Vec::new());
    let (script, directory) = (script(&mesh, 0), mesh.dir.path("directly"));
    let taken = seconds(|| {
        let mut command = Command::new("sh");
        command.args(["-c", &script]).env_clear().env("DIR", &directory);
        children.extend((0..count).map(|_| command.spawn().unwrap()));
        until("they have started", || starts(&mesh) == count);
    });
    children.iter_mut().for_each(|child| _ = child.kill().and_then(|()| child.wait()));
    taken
}
