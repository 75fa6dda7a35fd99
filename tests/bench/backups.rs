//! Backups and restores beside plain restic, and how long a busy PostgreSQL is frozen. Run as root.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::time::Duration;

use harness::{
    Bucket, Mesh, Postgres,
    measure::{fill, mib, run_chosen, seconds, summary},
    until,
};
use serde_json::json;

const PATIENCE: Duration = Duration::from_secs(3600);

fn main() {
    run_chosen(&[
        ("large", || beside_restic("One file of 2 GiB", 1, 2 << 30)),
        ("small", || beside_restic("100,000 files of 2 KiB", 100_000, 2 << 10)),
        ("ext4", || frozen("PostgreSQL on the temporary directory's file system", false)),
        ("reflinks", || frozen("PostgreSQL on XFS with reflinks", true)),
        ("memory-large", || memory("One file of 20 GiB", 1, 20 << 30)),
        ("memory-small", || memory("1,000,000 files of 2 KiB", 1_000_000, 2 << 10)),
    ]);
}

fn with_volume() -> Mesh {
    let mesh = Mesh::of(1);
    let db = mesh.service("v1", "", json!({"volumes": ["data:data"]}));
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"db": db}, "volumes": {"data": {}}}).to_string(),
    );
    mesh.run("deploy compose.yaml").ok();
    mesh
}

fn run(mesh: &Mesh, arguments: &str) -> f64 {
    let time = seconds(|| _ = mesh.spawn(arguments).finish_within(PATIENCE).ok());
    // The scratch files are deleted after the command has returned.
    while std::fs::read_dir(mesh.dir.path("n0/volumes"))
        .unwrap()
        .flatten()
        .any(|it| it.file_name().to_string_lossy().starts_with("meshnode-"))
    {
        std::thread::sleep(Duration::from_millis(100));
    }
    mesh.dir.shell("sync");
    time
}

fn beside_restic(name: &str, files: usize, bytes: usize) {
    let (mesh, mut samples) = (with_volume(), Vec::new());
    fill(&mesh.dir.path("n0/volumes/app_data"), files, bytes);
    for _ in 0..3 {
        let bucket = Bucket::start();
        let restic = |arguments| {
            seconds(|| _ = bucket.restic(&mesh.dir, arguments).finish_within(PATIENCE).ok())
        };
        restic("init");
        mesh.dir.shell("sync");
        let plain_backup = restic("backup -q n0/volumes/app_data");
        mesh.dir.shell("sync");
        let plain_restore = restic("restore -q latest --target plain");
        let synced = plain_restore + seconds(|| mesh.dir.shell("sync"));
        drop(bucket);
        mesh.dir.shell("rm -r plain; sync");

        let bucket = Bucket::start();
        mesh.set_target(&bucket.url, "").ok();
        let (backup, restore) =
            (run(&mesh, "volume backup app_data"), run(&mesh, "volume restore app_data"));
        run(&mesh, "volume rm --unused app_data");
        samples.push([
            plain_backup,
            backup,
            backup / plain_backup,
            plain_restore,
            synced,
            restore,
            restore / plain_restore,
        ]);
    }
    println!("{name}");
    let columns = [
        "restic backup, s",
        "volume backup, s",
        "ratio",
        "restic restore, s",
        "with sync, s",
        "volume restore, s",
        "ratio",
    ];
    for (column, title) in columns.into_iter().enumerate() {
        println!("  {title:22}{}", summary(samples.iter().map(|it| it[column])));
    }
}

fn frozen(name: &str, has_reflinks: bool) {
    let mut mesh = Mesh::empty(None);
    if has_reflinks {
        mesh.dir.shell("truncate -s 12G disk; mkfs.xfs -q -m reflink=1 disk; mkdir -p n0/volumes");
        let mount = "unshare --mount sh -c 'case $1 in start) mount -o loop disk n0/volumes; \
                     esac; exec \"$0\" \"$@\"'";
        mesh.dir.program = mesh.dir.wrapped(mount);
    }
    mesh.populate(1, "");
    let postgres = Postgres::new(&mesh);
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"db": postgres.service()}, "volumes": {"pg": {}}}).to_string(),
    );
    mesh.run("deploy compose.yaml").ok();
    mesh.set_target("repo", "").ok();
    postgres.spawn("pgbench -i -q -s 70").finish_within(PATIENCE).ok();
    let _load = postgres.spawn("pgbench -n -c 4 -T 3600");
    let commits = || postgres.number("select count(*) from pgbench_history");
    let backup = || {
        let before = commits();
        until("the load goes on", || commits() > before + 1000);
        let output = mesh.spawn("volume backup app_pg --json").finish_within(PATIENCE).ok().stdout;
        serde_json::from_str::<serde_json::Value>(&output).unwrap()[0]["frozen_ms"]
            .as_f64()
            .unwrap()
    };
    let samples = Vec::from_iter((0..5).map(|_| backup()));
    let size = postgres.number("select pg_database_size(current_database())") >> 20;
    println!("{name}, {size} MiB\n  {:22}{}", "frozen, ms", summary(samples));
}

/// The files repeat, so that the repository stays small. The daemon's work is the same.
fn memory(name: &str, files: usize, bytes: usize) {
    let mesh = with_volume();
    mesh.set_target("repo", "").ok();
    let volume = mesh.dir.path("n0/volumes/app_data");
    harness::measure::fill_with(&volume, files, bytes, |_| {});
    let before = mib(mesh.pid(0), "VmRSS:");
    run(&mesh, "volume backup app_data");
    std::fs::remove_dir_all(&volume).and_then(|()| std::fs::create_dir(&volume)).unwrap();
    run(&mesh, "volume restore app_data");
    println!(
        "{name}\n  {:24}{:.0}",
        "the daemon grew by, MiB",
        mib(mesh.pid(0), "VmHWM:") - before
    );
}
