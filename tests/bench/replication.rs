//! Replicated PostgreSQL beside Patroni. It needs root, Docker, and Debian's `postgresql`, `gosu`,
//! `patroni`, `python3-etcd` and `etcd-server`.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::{
    thread::{self, sleep},
    time::{Duration, Instant},
};

use harness::{
    Mesh, Network, Running,
    database::DATABASE_PASSWORD,
    eventually,
    measure::{run_chosen, summary},
    number, signal, until,
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

const RUNS: usize = 3;

fn main() {
    run_chosen(&[("failover", failover), ("pgbench", pgbench)]);
}

fn failover() {
    let samples = Vec::from_iter((0..RUNS).map(|run| (meshnode(run), patroni(run))));
    for (column, name) in ["a switchover", "a power cut"].into_iter().enumerate() {
        let pairs = || samples.iter().map(|(own, other)| (own[column], other[column]));
        println!("Seconds without writes after {name}");
        println!("  meshnode  {}", summary(pairs().map(|it| it.0)));
        println!("  Patroni   {}", summary(pairs().map(|it| it.1)));
        println!("  ratio     {}", summary(pairs().map(|it| it.0 / it.1)));
    }
}

/// The longest time in which no client was told of a commit, from `event` until they are again.
fn longest_pause(mesh: &Mesh, event: impl FnOnce() + Send) -> f64 {
    thread::scope(|scope| {
        let event = scope.spawn(|| {
            event();
            mesh.until_written();
        });
        let (mut count, mut changed, mut longest) = (0, Instant::now(), Duration::ZERO);
        while !event.is_finished() {
            longest = longest.max(changed.elapsed());
            let rows = mesh.acknowledged().len();
            if std::mem::replace(&mut count, rows) != rows {
                changed = Instant::now();
            }
            sleep(Duration::from_millis(10));
        }
        longest.as_secs_f64()
    })
}

/// Each run cuts the power at another moment between two heartbeats.
fn cut_power(mesh: &Mesh, host: usize, run: usize) -> f64 {
    sleep(Duration::from_millis(3300) * (run as u32 + 1));
    longest_pause(mesh, || {
        mesh.network().cut(host);
        mesh.network().processes(host).into_iter().for_each(|it| signal(it, Signal::SIGKILL));
    })
}

fn meshnode(run: usize) -> [f64; 2] {
    let mut mesh = Mesh::on_hosts(3, "");
    mesh.deploy_database(&[]).ok();
    let _writers = mesh.start_writers(0..3);
    let switchover = longest_pause(&mesh, || drop(mesh.run("switchover db").ok()));
    mesh.until_copies(3);
    let primary = mesh.primary_host();
    mesh.via = (primary + 1) % 3;
    let pause = cut_power(&mesh, primary, run);
    mesh.assert_no_commit_is_lost();
    [switchover, pause]
}

/// With its defaults but for `synchronous_mode`. Clients find the primary themselves, which is
/// quicker than waiting for a proxy's health checks.
fn patroni(run: usize) -> [f64; 2] {
    let mesh = Mesh::empty(Some(Network::new(3)));
    mesh.dir.shell("chmod 755 .; install -d -o postgres patroni");
    let _servers = Vec::from_iter((0..3).flat_map(|host| start_patroni(&mesh, host)));
    let patronictl = |arguments: &str| {
        mesh.shell(0, &format!("timeout 25 patronictl -c patroni0.json {arguments}"))
    };
    let until_ready = || {
        eventually("Patroni has a synchronous replica", || {
            let list: Vec<Value> = serde_json::from_str(&patronictl("list -f json").stdout).ok()?;
            let with = |role: &str| list.iter().find(|it| it["Role"] == role);
            with("Replica").filter(|it| it["State"] == "running")?;
            Some([with("Leader")?, with("Sync Standby")?].map(|it| number(&it["Member"])))
        })
    };
    let [primary, replica] = until_ready();
    let hosts = Vec::from_iter((0..3).map(Network::address)).join(",");
    let server = format!(
        "-d 'host={hosts} target_session_attrs=read-write connect_timeout=2 tcp_user_timeout=2000 \
         keepalives_idle=1 keepalives_interval=1'"
    );
    let _writers = mesh.start_writers_to(0..3, |_| server.clone());
    let command = format!("switchover --force --leader n{primary} --candidate n{replica}");
    let switchover = longest_pause(&mesh, || drop(patronictl(&command).ok()));
    [switchover, cut_power(&mesh, until_ready()[0], run)]
}

fn start_patroni(mesh: &Mesh, host: usize) -> [Running; 2] {
    let (ip, peer) =
        (Network::address(host), |it| format!("n{it}=http://{}:2380", Network::address(it)));
    let etcd = format!(
        "exec etcd --name n{host} --data-dir etcd{host} --enable-v2 --initial-cluster {} \
         --listen-peer-urls http://{ip}:2380 --initial-advertise-peer-urls http://{ip}:2380 \
         --listen-client-urls http://{ip}:2379 --advertise-client-urls http://{ip}:2379 \
         2>/dev/null",
        Vec::from_iter((0..3).map(peer)).join(",")
    );
    let (directory, user) =
        (mesh.dir.path("patroni"), |name| json!({"username": name, "password": DATABASE_PASSWORD}));
    let programs = std::fs::read_dir("/usr/lib/postgresql").unwrap().next().unwrap().unwrap();
    let members = Vec::from_iter((0..3).map(|it| format!("{}:2379", Network::address(it))));
    let config = json!({
        "scope": "db",
        "name": format!("n{host}"),
        "restapi": {"listen": format!("{ip}:8008"), "connect_address": format!("{ip}:8008")},
        "etcd": {"hosts": members},
        "bootstrap": {"dcs": {"synchronous_mode": true, "postgresql": {"use_pg_rewind": true}}},
        // This machine is not to be rebooted.
        "watchdog": {"mode": "off"},
        "postgresql": {
            "listen": format!("{ip}:5432"),
            "connect_address": format!("{ip}:5432"),
            "data_dir": directory.join(format!("n{host}")),
            "bin_dir": programs.path().join("bin"),
            "pgpass": directory.join(format!("pgpass{host}")),
            "parameters": {"unix_socket_directories": ""},
            "pg_hba": ["host all all all md5", "host replication all all md5"],
            "authentication": {"superuser": user("postgres"), "replication": user("replicator")},
        },
    });
    mesh.dir.write(&format!("patroni{host}.json"), config.to_string());
    let patroni = format!("exec gosu postgres patroni patroni{host}.json >patroni{host}.log 2>&1");
    [etcd, patroni].map(|script| Running::start(&mut mesh.on_host(host, &script)))
}

/// From a container on another host, to the service's name and to the primary's own address.
fn pgbench() {
    let mesh = Mesh::with_engines(3, "");
    mesh.deploy_database_with_clients();
    let (client, _) = mesh.client_apart_from(mesh.primary_host());
    let query = "psql -h db -Atc 'select host(inet_server_addr())'";
    let address = mesh.exec(&client, query).ok().stdout.trim().to_owned();
    mesh.exec(&client, "pgbench -h db -i -s 5").ok();
    let rate = |server: &str| {
        let output = mesh.exec(&client, &format!("pgbench -h {server} -c 4 -T 8")).ok();
        let rate = output.stdout.split("tps = ").nth(1).unwrap().split(' ').next().unwrap();
        rate.parse::<f64>().unwrap()
    };
    rate("db");
    // In this order, so that a drift favours neither.
    let sample = |_| {
        let [a, b, c, d] = ["db", &address, &address, "db"].map(rate);
        ((a + d) / 2.0, (b + c) / 2.0)
    };
    let samples = Vec::from_iter((0..RUNS).map(sample));
    println!("Transactions a second");
    println!("  by name   {}", summary(samples.iter().map(|it| it.0)));
    println!("  direct    {}", summary(samples.iter().map(|it| it.1)));
    println!("  ratio     {}", summary(samples.iter().map(|it| it.0 / it.1)));
}
