//! Moving a volume, beside `tar` through a pipe.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::{fs::File, os::unix::fs::FileExt, path::Path, time::Duration};

use harness::{
    Mesh,
    measure::{fill, mib, numbered_file, run_chosen, seconds, summary},
    number, until,
};
use serde_json::json;

const RUNS: usize = 3;
const PAGE: usize = 8 << 10;

fn main() {
    run_chosen(&[
        ("large", || measure("One file of 2 GiB", 1, 2 << 30)),
        ("several", || measure("128 files of 16 MiB", 128, 16 << 20)),
        ("small", || measure("100,000 files of 2 KiB", 100_000, 2 << 10)),
    ]);
}

/// One page or small file in a hundred, spread evenly.
fn change(volume: &Path, files: usize, bytes: usize) {
    let (mut page, pages) = (vec![0; PAGE.min(bytes)], bytes.div_ceil(PAGE));
    for number in (0..files * pages).step_by(100) {
        fastrand::fill(&mut page);
        let file = File::options().write(true).open(numbered_file(volume, number / pages)).unwrap();
        file.write_all_at(&page, (number % pages * PAGE) as u64).unwrap();
    }
}

fn measure(name: &str, files: usize, bytes: usize) {
    let mesh = Mesh::of(2);
    let db = mesh.service(
        "v1",
        "trap 'mark signalled; await stop; exit 0' TERM",
        json!({"volumes": ["data:data"], "stop_grace_period": "1m"}),
    );
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"db": db}, "volumes": {"data": {}}}).to_string(),
    );
    mesh.run("deploy compose.yaml").ok();
    let mut from = number(&mesh.list("ps")[0]["node"]);
    let volume = |node| mesh.dir.path(&format!("n{node}/volumes/app_data"));
    fill(&volume(from), files, bytes);
    let peak = || (0..2).map(|node| mib(mesh.pid(node), "VmHWM:")).fold(0.0, f64::max);
    let (before, mut samples) = (peak(), Vec::new());
    for run in 1..=RUNS {
        mesh.dir.shell("mkdir copy; sync");
        let source = volume(from).display().to_string();
        let piped = seconds(|| mesh.dir.shell(&format!("tar -C {source} -c . | tar -C copy -x")));
        let synced = piped + seconds(|| mesh.dir.shell("sync"));
        mesh.dir.shell("rm -r copy; sync");

        let mut moving = None;
        let copying = seconds(|| {
            moving = Some(mesh.spawn(&format!("volume move app_data n{}", 1 - from)));
            until("it is stopping", || mesh.marks("signalled", "v1").len() == run);
        });
        // The worst case: all of the change falls to the last round.
        change(&volume(from), files, bytes);
        let down = seconds(|| {
            mesh.dir.write("stop", "");
            until("it has started", || mesh.marks("start", "v1").len() > run);
        });
        moving.unwrap().finish_within(Duration::from_secs(600)).ok();
        mesh.dir.shell(&format!("rm stop; diff -r {source} {}", volume(1 - from).display()));
        mesh.run("volume rm --unused app_data").ok();
        from = 1 - from;
        samples.push([piped, synced, copying, down, (copying + down) / synced, down / copying]);
    }
    println!("{name}");
    let columns = [
        "tar, s",
        "tar and sync, s",
        "copying, s",
        "down, s",
        "move / tar and sync",
        "down / copying",
    ];
    for (column, title) in columns.into_iter().enumerate() {
        println!("  {title:22}{}", summary(samples.iter().map(|it| it[column])));
    }
    println!("  {:22}{:.0}", "a daemon grew by, MiB", peak() - before);
}
