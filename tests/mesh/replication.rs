//! `x-mesh.replication: postgres`, with Debian's PostgreSQL as processes on test hosts.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const LINE: &str = "    x-mesh:\n      replication: postgres\n";
const QUICK: (&str, &str) = ("{replicas: 3}", "{replicas: 3, update_config: {monitor: 1s}}");

fn replicated(nodes: usize) -> Mesh {
    let mesh = Mesh::on_hosts(nodes, "");
    let explain = Explain(&mesh);
    mesh.deploy_database(&[QUICK]).ok();
    drop(explain);
    mesh
}

fn with_command(flags: &str) -> String {
    format!("[postgres, {flags}]")
}

fn replica(mesh: &Mesh) -> Value {
    mesh.list("ps db").into_iter().find(|it| it["primary"] == false).unwrap()
}

fn data_of(task: &Value) -> String {
    let suffix = if task["slot"] == 1 { String::new() } else { format!(".{}", task["slot"]) };
    format!("{}/volumes/app_db{suffix}", task["node"].as_str().unwrap())
}

fn cut_power(mesh: &mut Mesh, host: usize) {
    mesh.network().cut(host);
    mesh.kill_host(host);
}

fn power_on(mesh: &mut Mesh, host: usize) {
    mesh.network().heal(host);
    mesh.start(host, "");
}

fn postmaster(mesh: &Mesh, task: &Value) -> i32 {
    let file = mesh.dir.read(&format!("{}/pg/postmaster.pid", data_of(task)));
    file.lines().next().unwrap().parse().unwrap()
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn the_primarys_host_dies_and_comes_back_as_a_replica_with_no_commit_lost() {
    let mut mesh = replicated(3);
    let _writers = mesh.start_writers(0..3);
    mesh.run("ps db").says("running (primary)").says("running (replica, ");
    assert!(
        mesh.http(0, "GET", "/v1/risks")
            .1
            .contains("app/db would take no writes until it fails over")
    );
    let metrics = String::from_iter((0..3).map(|it| mesh.http(it, "GET", "/v1/metrics").1));
    assert!(
        metrics.contains(r#"meshnode_replication_primary{project="app",service="db",slot="1"} 1"#)
    );
    assert!(
        metrics.contains(r#"meshnode_replication_lag_bytes{project="app",service="db",slot="2"}"#)
    );

    let old = mesh.primary_host();
    cut_power(&mut mesh, old);
    let explain = Explain(&mesh);
    mesh.until_written();
    assert_ne!(mesh.primary_host(), old);
    mesh.run("why db").says("elect by builtin: promote");
    mesh.run("events db").says("has gone down with its node");
    for volume in mesh.list("volume ls") {
        let is_there = volume["nodes"] != json!([format!("n{old}")]);
        assert!(volume["bytes"].is_u64() == is_there, "{volume}");
    }
    drop(explain);

    power_on(&mut mesh, old);
    mesh.until_copies(3);
    mesh.run("logs db").says("rewinding to the primary's timeline");
    mesh.assert_no_commit_is_lost();
    assert!(mesh.list("volume ls").iter().all(|it| it["unused_copies"] == json!([])));
    let password = mesh.exec("db", "cat $MESH_REPLICATION_PASSWORD_FILE").ok().stdout;
    for command in ["inspect db --json", "why db --json", "events --json", "logs db"] {
        assert!(!mesh.run(command).ok().stdout.contains(password.trim()), "{command}");
    }
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn a_switchover_an_update_a_drain_and_a_shutdown_hand_over_in_order() {
    let mut mesh = replicated(3);
    let _writers = mesh.start_writers(0..3);
    let explain = Explain(&mesh);
    mesh.run("switchover db 9").exits(1).says("has no slot 9");
    mesh.run("switchover db 3").ok().says("the primary is db.3");
    mesh.until_written();
    mesh.until_copies(3);

    // A replica may neither start with a lower limit than its primary, nor log in with this.
    let password = ("PGDATA:", "PGPASSWORD: other\n      PGDATA:");
    let lower = with_command("-c, max_connections=70");
    mesh.deploy_database(&[QUICK, password, ("[postgres]", &lower)]).ok();
    assert_eq!(mesh.sql("show max_connections").ok().stdout, "70\n");
    assert_ne!(mesh.primary()["slot"], 3);
    mesh.until_copies(3);

    // With no spare node the copy stays, as a replica.
    let drained = mesh.primary_host();
    mesh.run(&format!("node drain n{drained} --dry-run")).says("would hand over to a replica");
    mesh.run(&format!("node drain n{drained}")).says("a node to relocate");
    assert_ne!(mesh.primary_host(), drained);
    mesh.run(&format!("node activate n{drained}")).ok();
    mesh.until_copies(3);
    drop(explain);

    let stopped = mesh.primary_host();
    mesh.stop_daemon(stopped, Signal::SIGTERM);
    mesh.shell(stopped, &format!("{} stop-tasks --data-dir n{stopped}", this_build().display()))
        .ok();
    let explain = Explain(&mesh);
    mesh.until_written();
    assert_ne!(mesh.node(stopped)["state"], "lost");
    drop(explain);
    mesh.start(stopped, "");
    mesh.until_copies(3);
    mesh.assert_no_commit_is_lost();
    assert!(!mesh.run("logs db").stdout.contains("rewinding"));
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn a_primary_restarts_in_place_and_is_replaced_if_it_hangs_or_is_wiped() {
    let mut mesh = replicated(3);
    let _writers = mesh.start_writers(0..3);
    let first = mesh.primary();
    signal(postmaster(&mesh, &first), Signal::SIGKILL);
    until("it has restarted", || mesh.primary()["restarts"] == 1);
    mesh.until_written();
    mesh.restart_as(number(&first["node"]), &this_build());
    mesh.until_copies(3);
    let _explain = Explain(&mesh);
    assert_eq!((&mesh.primary()["id"], &mesh.primary()["restarts"]), (&first["id"], &json!(1)));

    mesh.dir.shell(&format!("until rm -r {}; do :; done", data_of(&first)));
    until("another is the primary", || mesh.primary()["slot"] != first["slot"]);
    mesh.until_copies(3);

    let second = mesh.primary();
    let server = postmaster(&mesh, &second);
    children(server).into_iter().chain([server]).for_each(|it| signal(it, Signal::SIGSTOP));
    until("another is the primary", || mesh.primary()["slot"] != second["slot"]);
    mesh.until_copies(3);
    mesh.assert_no_commit_is_lost();
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn an_unsafe_failover_waits_for_a_person_and_the_lost_commits_are_set_aside() {
    let mut mesh = replicated(3);
    mesh.sql("create table orders (item text)").ok();
    let (old, copies) = (mesh.primary(), mesh.list("ps db"));
    let [behind, wiped] = [1, 2].map(|at| &copies[at]);
    // Only the third copy acknowledges the commit, and then loses it.
    let frozen = children(postmaster(&mesh, behind));
    frozen.iter().for_each(|it| signal(*it, Signal::SIGSTOP));
    mesh.sql(
        "select pg_terminate_backend(pid) from pg_stat_replication \
              where application_name like 'slot2%'; insert into orders values ('tea')",
    )
    .ok();
    cut_power(&mut mesh, number(&old["node"]));
    frozen.iter().for_each(|it| signal(*it, Signal::SIGCONT));
    mesh.dir.shell(&format!("until rm -r {}; do :; done", data_of(wiped)));

    let explain = Explain(&mesh);
    until("it says why it waits", || {
        mesh.run("why db").stdout.contains("switchover app/db 2 --force")
    });
    mesh.run("switchover db").exits(4).says("the latest commits may be only on db.1");
    assert!(mesh.list("ps db").iter().all(|it| it["primary"] == false));
    mesh.run("switchover db --force").ok().says("the primary is db.2");
    assert_eq!(mesh.sql("insert into orders values ('jam'); table orders").ok().stdout, "jam\n");
    drop(explain);

    power_on(&mut mesh, number(&old["node"]));
    mesh.until_copies(3);
    let aside = mesh.volume("app_db")["set_aside"][0]["name"].as_str().unwrap().to_owned();
    mesh.dir.shell(&format!(
        "grep -rq tea {}/volumes/{aside}/pg/pg_wal",
        old["node"].as_str().unwrap()
    ));
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn replication_is_added_to_a_running_service_and_removed_again_with_its_data() {
    let mesh = Mesh::on_hosts(3, "");
    let _explain = Explain(&mesh);
    let script = "PATH=$$(echo /usr/lib/postgresql/*/bin):$$PATH; [ -e data/pg ] || \
                  { initdb -A trust; echo host all all all trust >>data/pg/pg_hba.conf; }; \
                  exec postgres -h 0.0.0.0 -p $$PORT -k $$MESH_TASK_DIR";
    let command = format!("[sh, -ec, '{script}']\n    stop_signal: SIGINT");
    let own = ("[postgres]", command.as_str());
    let single = ("{replicas: 3}", "{replicas: 1, update_config: {monitor: 1s}}");
    mesh.deploy_database(&[own, single, (LINE, "")]).ok();
    until("it answers", || mesh.sql("create unlogged table kept as select 1").status == Some(0));
    let _writers = mesh.start_writers(0..3);

    mesh.deploy_database(&[own, single]).ok().says("app/db is not protected");
    assert_eq!(mesh.sql("table kept").ok().stdout, "1\n");
    mesh.run("scale db=2").ok().says("losing either stops writes");
    mesh.deploy_database(&[own, QUICK]).ok();
    mesh.until_copies(3);
    mesh.run("switchover db 3").ok();
    mesh.until_written();

    // The volumes outlive the service, and so does the knowledge of which is the newest.
    mesh.run("rm db").ok();
    mesh.deploy_database(&[own, single, (LINE, "")]).exits(6).says("may not be the newest");
    mesh.deploy_database(&[own, QUICK]).ok();
    mesh.until_written();

    mesh.deploy_database(&[own, (LINE, "")]).exits(6).says("set `deploy.replicas: 1`");
    mesh.deploy_database(&[own, single, (LINE, "")]).ok();
    mesh.until_written();
    assert_eq!(mesh.list("ps db").len(), 1);
    assert_eq!(mesh.json("inspect db")["replication"], Value::Null);
    mesh.assert_no_commit_is_lost();
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn an_update_that_weakens_durability_or_changes_the_version_touches_no_data() {
    let mesh = Mesh::on_hosts(3, "");
    let _explain = Explain(&mesh);
    // A first deploy that never had a primary is repaired by the corrected file.
    mesh.write_database(&[QUICK, ("    user: postgres\n", "")]);
    mesh.run("deploy compose.yaml --detach").ok();
    until("it says what is wrong", || mesh.run("why db").stdout.contains("set `user: postgres`"));
    mesh.deploy_database(&[QUICK]).ok();
    let (_writers, first) = (mesh.start_writers(0..1), mesh.primary());
    mesh.deploy_database(&[QUICK, ("data/pg", "pg")]).exits(3).says("not in the service's volume");
    let deploy = |command: &str| mesh.deploy_database(&[QUICK, ("[postgres]", command)]);
    deploy(&with_command("-c, synchronous_commit=local")).exits(2).says("could lose commits");
    deploy(&with_command("-F")).exits(3).says("fsync = off");

    mesh.sql("alter system set synchronous_commit = off; select pg_reload_conf()").ok();
    let weak = "select count(*) from pg_file_settings where name = 'synchronous_commit'";
    until("it is taken back", || mesh.sql(weak).stdout == "0\n");
    mesh.until_copies(3);

    mesh.dir.shell("mkdir 99; echo 'echo postgres 99.1' >99/postgres; chmod -R 755 99");
    let newer = format!("[{}]", mesh.dir.path("99/postgres").display());
    mesh.dir.shell("ln -s /usr/lib/postgresql/*/bin/pg_controldata 99");
    deploy(&newer).exits(3).says("and this is 99");
    mesh.until_copies(3);
    assert_eq!((&mesh.primary()["slot"], &mesh.primary()["restarts"]), (&first["slot"], &json!(0)));
    mesh.assert_no_commit_is_lost();
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn a_replica_moves_off_a_drained_node_and_one_that_is_left_behind_is_cloned_again() {
    let mut mesh = Mesh::on_hosts(4, "");
    let flags = with_command("-c, wal_keep_size=0, -c, max_wal_size=32MB, -c, min_wal_size=32MB");
    mesh.deploy_database(&[QUICK, ("[postgres]", &flags)]).ok();
    let _writers = mesh.start_writers(0..1);
    let drained = mesh.primary_host();
    assert_eq!(mesh.list(&format!("node drain n{drained} --dry-run"))[0]["action"], "move");
    mesh.run(&format!("node drain n{drained}")).ok();
    mesh.until_copies(3);
    assert!(mesh.list("ps db").iter().all(|it| number(&it["node"]) != drained));

    let away = number(&replica(&mesh)["node"]);
    cut_power(&mut mesh, away);
    let switch = "insert into rows values (gen_random_uuid()); select pg_switch_wal(); checkpoint;";
    mesh.sql(&switch.repeat(6)).ok();
    let segments = mesh.sql("select count(*) from pg_ls_waldir() where length(name) = 24").ok();
    assert!(segments.stdout.trim().parse::<u32>().unwrap() <= 4, "{segments:?}");
    power_on(&mut mesh, away);
    mesh.until_copies(3);
    mesh.assert_no_commit_is_lost();
}

#[test]
#[ignore = "needs root, PostgreSQL and restic"]
fn a_backup_comes_from_a_replica_and_a_restore_brings_every_copy_back_to_it() {
    let mut mesh = Mesh::empty(Some(Network::new(6)));
    mesh.populate(3, "");
    mesh.deploy_database(&[QUICK]).ok();
    let repository = mesh.dir.path("repository").display().to_string();
    mesh.set_target(&repository, "").ok();
    let explain = Explain(&mesh);
    mesh.sql("create table orders as select 'tea' as item").ok();
    mesh.run("volume backup --all").ok();
    let backups = mesh.list("volume backups");
    assert_eq!((backups.len(), &backups[0]["volume"]), (1, &json!("app_db")));
    assert_ne!(backups[0]["node"], mesh.primary()["node"]);
    mesh.run("volume backup app_db.2").exits(6).says("is one copy of app_db");

    mesh.sql("update orders set item = 'mistake'").ok();
    mesh.run("volume restore app_db").ok();
    assert_eq!(mesh.sql("table orders").ok().stdout, "tea\n");
    mesh.until_copies(3);
    mesh.run("switchover db").ok();
    assert_eq!(mesh.sql("table orders").ok().stdout, "tea\n");

    // The restored volume wins over the last primary's, even if the service is gone meanwhile.
    mesh.sql("update orders set item = 'mistake'").ok();
    mesh.run("rm db").ok();
    mesh.run(&format!("volume restore app_db --from {}", backups[0]["id"].as_str().unwrap())).ok();
    mesh.deploy_database(&[QUICK]).ok();
    assert_eq!(mesh.sql("table orders").ok().stdout, "tea\n");
    drop(explain);

    // With every host gone, the repository alone brings it back.
    (0..3).for_each(|host| mesh.kill_host(host));
    mesh.dir.shell("rm -r n0 n1 n2");
    mesh.rebuild_from(&repository, "");
    (0..2).for_each(|_| mesh.grow(""));
    let _explain = Explain(&mesh);
    mesh.run("volume restore --lost").ok();
    mesh.until_copies(3);
    assert_eq!(
        mesh.sql("insert into orders values ('jam'); table orders").ok().stdout,
        "tea\njam\n"
    );
}

/// `FAULTS=200` runs the long version, and `SEED` chooses other faults.
#[test]
#[ignore = "needs root and PostgreSQL"]
fn no_acknowledged_commit_is_lost_under_random_faults() {
    let variable = |name, default| std::env::var(name).map_or(default, |it| it.parse().unwrap());
    let (faults, mut random) =
        (variable("FAULTS", 7), fastrand::Rng::with_seed(variable("SEED", 1)));
    let mut mesh = Mesh::on_hosts(3, "--failure-timeout 3s");
    mesh.deploy_database(&[QUICK]).ok();
    let _writers = mesh.start_writers(0..3);
    for round in 0..faults {
        let (primary, kind) = (mesh.primary(), if round < 7 { round } else { random.u64(..7) });
        let task = if random.u8(..3) == 0 { replica(&mesh) } else { primary.clone() };
        let host = number(&task["node"]);
        eprintln!(
            "fault {round}: kind {kind} on n{host}, slot {}; primary {}",
            task["slot"], primary["slot"]
        );
        mesh.via = (host + 1) % 3;
        match kind {
            0 => mesh.network().cut(host),
            1 => mesh.network().drop_incoming(host, 100),
            2 => cut_power(&mut mesh, host),
            3 => signal(mesh.pid(host), Signal::SIGSTOP),
            4 => mesh.stop_daemon(host, Signal::SIGKILL),
            5 => mesh.dir.shell(&format!("until rm -r {}; do :; done", data_of(&replica(&mesh)))),
            _ => drop(mesh.run("rollout restart db").ok()),
        }
        let explain = Explain(&mesh);
        match kind {
            5 => until("the copy is found empty", || {
                mesh.list("ps db")
                    .iter()
                    .any(|it| it["copy"] != "following" && it["primary"] == false)
            }),
            6 => {}
            // Some faults end at any moment of the failover, and the others after it.
            _ if random.bool() => {
                std::thread::sleep(std::time::Duration::from_millis(random.u64(..7000)))
            }
            _ => {
                until("the node is lost", || mesh.node(host)["state"] == "lost");
                until("it has no primary", || mesh.primary_host() != host);
                mesh.until_written();
            }
        }
        drop(explain);
        match kind {
            2 | 4 => power_on(&mut mesh, host),
            3 => signal(mesh.pid(host), Signal::SIGCONT),
            _ => mesh.network().heal(host),
        }
        mesh.until_copies(3);
        mesh.until_written();
        mesh.assert_no_commit_is_lost();
    }
    eprintln!("{} commits were acknowledged", mesh.acknowledged().len());
    assert!(mesh.list("volume ls").iter().all(|it| it["unused_copies"] == json!([])));
}

#[test]
#[ignore = "needs root and PostgreSQL"]
fn the_superuser_and_its_password_can_come_from_files() {
    let mesh = Mesh::on_hosts(3, "");
    let _explain = Explain(&mesh);
    mesh.dir.write("user", "owner\n");
    mesh.dir.write("password", database::DATABASE_PASSWORD);
    let [user, password] = ["user", "password"].map(|it| mesh.dir.path(it).display().to_string());
    let files = format!("POSTGRES_USER_FILE: {user}\n      POSTGRES_PASSWORD_FILE: {password}");
    mesh.deploy_database(&[QUICK, ("POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}", &files)]).ok();
    mesh.until_copies(3);
    mesh.run("switchover db").ok();
    let query = "/usr/lib/postgresql/*/bin/psql -XAt -U owner -d postgres -c 'select user'";
    let (address, login) = (Network::address(0), "PGPASSWORD=$(cat password)");
    let answer = mesh.shell(0, &format!("{login} {query} -h {address} -p 15432"));
    assert_eq!(answer.ok().stdout, "owner\n");
}
