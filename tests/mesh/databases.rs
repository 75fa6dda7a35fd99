//! Real databases under load, backed up to an S3 server.

use serde_json::json;

use crate::harness::*;

const BACKUPS: usize = 20;
const HISTORY: &str = "select count(*) from pgbench_history";
/// Each of pgbench's transactions adds the same amount to all four.
const SUMS: &str = "select count(distinct sum) from (select sum(abalance) from pgbench_accounts \
    union all select sum(tbalance) from pgbench_tellers union all select sum(bbalance) from \
    pgbench_branches union all select sum(delta) from pgbench_history) as sums";

/// A verification writes its count of commits to `counted`. `acknowledged` asks the live database.
fn assert_each_backup_has_every_commit(mesh: &Mesh, volume: &str, acknowledged: impl Fn() -> u64) {
    mesh.dir.write("counted", "");
    mesh.dir.shell("chmod 666 counted");
    let mut before = 0;
    for _ in 0..BACKUPS {
        before = eventually("the load has committed more", || {
            Some(acknowledged()).filter(|it| *it > before)
        });
        mesh.run(&format!("volume backup {volume}")).ok().says("were frozen for");
        mesh.run(&format!("volume verify {volume}")).ok();
        let restored: u64 = mesh.dir.read("counted").trim().parse().unwrap();
        assert!(restored >= before, "{restored} of {before} commits");
    }
    let backups = mesh.list(&format!("volume backups {volume}"));
    assert_eq!(backups.len(), BACKUPS);
    assert_eq!(mesh.list("ps")[0]["restarts"], 0);
}

#[test]
#[ignore = "needs root, PostgreSQL, restic and rclone"]
fn a_busy_postgresql_survives_each_backup_and_the_loss_of_every_host() {
    let (mut mesh, bucket) = (Mesh::of(3), Bucket::start());
    let (postgres, counted) = (Postgres::new(&mesh), mesh.dir.path("counted"));
    let check =
        format!("[ $(psql -Atc '{SUMS}') = 1 ]; psql -Atc '{HISTORY}' >{}", counted.display());
    let volumes = json!({"pg": {"x-mesh": {"backup": {"verify": Postgres::check(&check)}}}});
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"db": postgres.service()}, "volumes": volumes}).to_string(),
    );
    mesh.run("deploy compose.yaml").ok();
    mesh.set_target(&bucket.url, "").ok();
    postgres.run("pgbench -i -q").ok();
    let _load = postgres.spawn("pgbench -n -c 2 -R 200 -T 3600");
    assert_each_backup_has_every_commit(&mesh, "app_pg", || postgres.number(HISTORY));

    let acknowledged = postgres.number(HISTORY);
    mesh.run("volume backup --all").ok();
    (0..3).for_each(|node| mesh.kill_host(node));
    mesh.dir.shell("rm -r n0 n1 n2 compose.yaml");
    mesh.rebuild_from(&bucket.url, "");
    mesh.run("why db").says("meshnode volume restore app_pg");
    mesh.run("volume restore --lost").ok();
    assert!(postgres.number(HISTORY) >= acknowledged);
    assert_eq!(postgres.number(SUMS), 1);
    postgres.run("pg_amcheck --install-missing --heapallindexed postgres").ok();
}

#[test]
#[ignore = "needs root, sqlite3, restic and rclone"]
fn a_busy_sqlite_file_in_wal_mode_survives_each_backup() {
    let (mesh, bucket) = (Mesh::of(1), Bucket::start());
    // Frequent checkpoints keep the file, its log and their mapped index all changing.
    mesh.dir.write(
        "load.sh",
        "echo 'pragma journal_mode=wal; pragma wal_autocheckpoint=20; \
         create table log(n integer primary key, x); create index i on log(x);'
         while :; do
           echo 'insert into log(x) values(randomblob(900)) returning n;'; sleep 0.005
         done",
    );
    let load = "sh $here/load.sh | sqlite3 data/db >$here/acknowledged &";
    let check = format!(
        "[ $$(sqlite3 data/db 'pragma integrity_check') = ok ]; \
         sqlite3 data/db 'select count(*) from log' >{}",
        mesh.dir.path("counted").display()
    );
    let file = json!({
        "services": {"db": mesh.service("v1", load, json!({"volumes": ["data:data"]}))},
        "volumes": {"data": {"x-mesh": {"backup": {"verify": ["sh", "-ec", check]}}}},
    });
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml").ok();
    mesh.set_target(&bucket.url, "").ok();
    let acknowledged =
        || mesh.dir.read("acknowledged").lines().flat_map(str::parse).max().unwrap_or(0);
    assert_each_backup_has_every_commit(&mesh, "app_data", acknowledged);
}
