//! Failover to a standby copy, and what the copy costs. It needs root, Docker, sqlite3 and rsync.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::{
    fs::File,
    os::unix::fs::FileExt,
    thread::sleep,
    time::{Duration, Instant},
};

use harness::{
    Mesh,
    measure::{fill, numbered_file, run_chosen, seconds, summary},
    number, uptime,
};
use serde_json::{Value, json};

const RUNS: usize = 3;
const PAGE: usize = 4096;
const EVERY: Duration = Duration::from_secs(15);

fn main() {
    run_chosen(&[
        ("processes", || failover("Failover of a process", || Mesh::on_hosts(3, ""))),
        ("containers", || failover("Failover of a container", || Mesh::with_engines(3, ""))),
        ("sqlite", sqlite),
        ("large", || rounds("One file of 2 GiB", 1, 2 << 30)),
        ("small", || rounds("100,000 files of 2 KiB", 100_000, 2 << 10)),
    ]);
}

fn print<const N: usize>(name: &str, titles: [&str; N], samples: &[[f64; N]]) {
    println!("{name}");
    for (column, title) in titles.into_iter().enumerate() {
        println!("  {title:28}{}", summary(samples.iter().map(|it| it[column])));
    }
}

fn failover(name: &str, start: fn() -> Mesh) {
    let sample = |run: usize| {
        let mut mesh = start();
        mesh.deploy_writer("v1", json!({"max_loss": "1m"}), json!({})).ok();
        mesh.exec("db", "head -c 52428800 /dev/urandom >uploads/large").ok();
        let (home, _) = mesh.until_copied(1);
        // From early in the time between two rounds to its end.
        let age = (EVERY.as_secs() - 1) * (run as u64 + 1) / RUNS as u64;
        harness::until("the copy is that old", || standby(&mesh)["age_seconds"] == age);
        let cut_at = uptime();
        mesh.network().cut(home);
        mesh.kill_host(home);
        [mesh.next_row(Some(home)).at - cut_at, mesh.losses()[0]]
    };
    print(
        name,
        ["until the first write, s", "writes lost, s"],
        &Vec::from_iter((0..RUNS).map(sample)),
    );
}

fn standby(mesh: &Mesh) -> Value {
    mesh.volume("app_data")["standbys"][0].clone()
}

fn deploy(mesh: &Mesh, standby: Value) {
    let db = mesh.service("v1", "", json!({"volumes": ["data:data"]}));
    let volumes = json!({"data": {"x-mesh": {"standby": standby}}});
    mesh.dir.write("compose.yaml", json!({"services": {"db": db}, "volumes": volumes}).to_string());
    mesh.run("deploy compose.yaml").ok();
}

/// Until a round has ended whose snapshot is from after this call.
fn next_round(mesh: &Mesh) -> Value {
    let began = Instant::now();
    loop {
        let (waited, copy) = (began.elapsed().as_secs(), standby(mesh));
        if copy["age_seconds"].as_u64().is_some_and(|age| age < waited) {
            return copy;
        }
        sleep(Duration::from_millis(500));
    }
}

/// One writer commits single rows at random places, with and without a standby in turn.
fn sqlite() {
    let mesh = Mesh::of(3);
    deploy(&mesh, false.into());
    let create = "sqlite3 data/db 'pragma journal_mode=wal; create table t(n, b); insert into t \
                  select 0, randomblob(990) from generate_series(1, 1048576)'";
    mesh.exec("db", create).ok();
    let commits = || {
        let update =
            "update t set n = n + 1 where rowid = (select abs(random()) % 1048576 + 1); select 1;";
        let script = format!("yes '{update}' | timeout 45 sqlite3 data/db | wc -l");
        mesh.exec("db", &script).ok().stdout.trim().parse::<f64>().unwrap() / 45.0
    };
    let sample = |_| {
        deploy(&mesh, false.into());
        harness::until("the copy is deleted", || {
            let volumes = (0..3).flat_map(|it| mesh.dir.path(&format!("n{it}/volumes")).read_dir());
            volumes.flatten().count() == 1
        });
        mesh.dir.shell("sync");
        let alone = commits();
        deploy(&mesh, json!({"max_loss": "1m"}));
        next_round(&mesh);
        mesh.dir.shell("sync");
        let copied = commits();
        [alone, copied, copied / alone, standby(&mesh)["age_seconds"].as_f64().unwrap()]
    };
    let titles = ["commits a second", "with a standby", "ratio", "age at the end, s"];
    print("SQLite, 1 GiB", titles, &Vec::from_iter((0..RUNS).map(sample)));
}

/// Changes 1,000 pages, or as many of the small files.
fn rounds(name: &str, files: usize, bytes: usize) {
    let mesh = Mesh::of(3);
    deploy(&mesh, false.into());
    let home = number(&mesh.volume("app_data")["nodes"][0]);
    let volume = mesh.dir.path(&format!("n{home}/volumes/app_data"));
    fill(&volume, files, bytes);
    let rsync = format!("rsync -a --inplace --no-whole-file --delete {}/ mirror", volume.display());
    mesh.dir.shell(&rsync);
    deploy(&mesh, true.into());
    next_round(&mesh);
    let sample = |_| {
        next_round(&mesh);
        let mut page = vec![0; PAGE.min(bytes)];
        for change in 0..1000 {
            let file =
                File::options().write(true).open(numbered_file(&volume, change * files / 1000));
            fastrand::fill(&mut page);
            let offset = if files == 1 { change * (bytes / PAGE / 1000) * PAGE } else { 0 };
            file.unwrap().write_all_at(&page, offset as u64).unwrap();
        }
        let copy = next_round(&mesh);
        let [sent, time] =
            ["last_round_bytes", "last_round_seconds"].map(|it| copy[it].as_f64().unwrap());
        let plain = seconds(|| mesh.dir.shell(&format!("{rsync}; sync -f mirror")));
        [sent / (1000 * page.len()) as f64, time, plain, time / plain]
    };
    let titles = ["bytes sent per byte changed", "a round, s", "rsync and sync, s", "ratio"];
    print(name, titles, &Vec::from_iter((0..RUNS).map(sample)));
}
