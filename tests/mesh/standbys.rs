//! Standby copies and failover, judged by what the tasks themselves wrote and found.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const QUICK: &str = "--failure-timeout 2s";
const MAX_LOSS: f64 = 40.0;

fn automatic(copies: u32) -> Value {
    json!({"every": "1s", "max_loss": format!("{MAX_LOSS}s"), "copies": copies})
}

fn deploy(mesh: &Mesh, standby: Value) -> (usize, Vec<usize>) {
    let copies = standby["copies"].as_u64().unwrap_or(1);
    mesh.deploy_writer("v1", standby, json!({})).ok();
    mesh.until_copied(copies as usize)
}

fn until_says(mesh: &Mesh, command: &str, text: &str) {
    until(&format!("`{command}` says {text:?}"), || {
        let Finished { stdout, stderr, .. } = mesh.run(command);
        stdout.contains(text) || stderr.contains(text)
    });
}

fn exported_rows(mesh: &Mesh, arguments: &str) -> u64 {
    mesh.run(&format!("volume export {arguments} out.tar")).ok();
    mesh.dir.shell("rm -rf out; mkdir out; tar -C out -xf out.tar");
    mesh.dir.read("out/rows").lines().count() as u64
}

fn last_row_on(mesh: &Mesh, node: usize) -> u64 {
    mesh.writes().iter().rfind(|it| it.node == node).unwrap().row
}

fn assert_losses_within_limit(mesh: &Mesh) {
    let losses = mesh.losses();
    assert!(!losses.is_empty() && losses.iter().all(|it| *it <= MAX_LOSS), "{losses:?}");
}

#[test]
fn a_service_outlives_its_host_and_the_lost_rows_stay_on_that_host() {
    let (mut mesh, receiver) = (Mesh::with(3, QUICK), Receiver::start());
    mesh.run(&format!("webhook add chat {}", receiver.url)).ok();
    let (home, standbys) = deploy(&mesh, automatic(1));
    mesh.run("doctor").says("app/db would stop until it fails over");
    assert!(!mesh.run("nodes").ok().stdout.contains("Single points"));
    until("the leader exports the age", || {
        (0..3)
            .any(|it| mesh.http(it, "GET", "/v1/metrics").1.contains("standby_age_seconds{volume"))
    });

    mesh.kill_host(home);
    assert_eq!(mesh.next_row(Some(home)).node, standbys[0]);
    receiver.until_told("failover", &format!("stay behind in the unused copy on n{home}"));
    assert_eq!(mesh.until_copied(1).1, [3 - home - standbys[0]]);

    mesh.start(home, "");
    until("it is back", || mesh.node(home)["state"] == "alive");
    assert_eq!(mesh.volume("app_data")["unused_copies"], json!([format!("n{home}")]));
    assert!(exported_rows(&mesh, &format!("--node n{home} app_data")) >= last_row_on(&mesh, home));
    mesh.run(&format!("volume move app_data n{home}")).exits(6).says("other data");
    mesh.run(&format!("node rm n{home}")).exits(6).says("a failover left behind");

    assert_eq!(mesh.next_row(None).node, standbys[0]);
    assert_losses_within_limit(&mesh);
}

#[test]
fn failing_back_to_an_old_home_sets_its_lost_rows_aside() {
    let mut mesh = Mesh::with(3, QUICK);
    let (first, _) = deploy(&mesh, automatic(2));
    mesh.kill_host(first);
    let (second, lost) = (mesh.next_row(Some(first)).node, last_row_on(&mesh, first));
    mesh.start(first, "");
    mesh.run(&format!("node drain n{} --detach", 3 - first - second)).ok();
    mesh.until_copied(2);
    mesh.dir.write("stop-slowly", "");
    let (stops, moving) = (
        mesh.marks("signalled", "v1").len(),
        mesh.spawn(&format!("volume move app_data n{first}")),
    );
    until("the task is stopping", || mesh.marks("signalled", "v1").len() > stops);
    mesh.run("volume move app_data --cancel").ok();
    mesh.dir.write("go-on", "");
    moving.finish().exits(4);
    mesh.run(&format!("node rm n{first}")).exits(6).says("a failover left behind");

    mesh.until_copied(2);
    mesh.kill_host(second);
    assert_eq!(mesh.next_row(Some(second)).node, first);
    let name = mesh.volume("app_data")["set_aside"][0]["name"].as_str().unwrap().to_owned();
    assert!((lost..=lost + 1).contains(&exported_rows(&mesh, &name)));
    assert_losses_within_limit(&mesh);
}

#[test]
fn without_max_loss_only_a_person_fails_over_and_is_told_the_loss_first() {
    let mut mesh = Mesh::with(3, QUICK);
    let (home, standbys) = deploy(&mesh, json!({"every": "1s"}));
    mesh.run("nodes").ok().says(&format!("Single points of failure: n{home}."));
    mesh.kill_host(home);
    until_says(&mesh, "why db", &format!("`meshnode volume failover app_data n{}`", standbys[0]));
    mesh.run("doctor").exits(1).says("has not failed over");
    mesh.run(&format!("volume use app_data n{}", standbys[0])).exits(6).says("volume failover");
    mesh.run(&format!("node rm --force n{home} --discard-volumes")).exits(6).says("standby copy");
    mesh.run(&format!("volume failover app_data n{}", 3 - home - standbys[0])).exits(6);
    let announced =
        mesh.json("volume failover app_data --dry-run")["loss_seconds"].as_f64().unwrap();
    assert_eq!(mesh.losses().len(), 0);

    mesh.run("volume failover app_data").ok().says("loses up to");
    assert_eq!(mesh.next_row(None).node, standbys[0]);
    mesh.run(&format!("volume failover app_data n{}", standbys[0])).ok();
    assert!(matches!(mesh.losses()[..], [lost] if lost <= announced));
}

#[test]
fn a_move_to_the_standby_loses_nothing_and_swaps_the_two() {
    let mut mesh = Mesh::with(3, QUICK);
    let (home, standbys) = deploy(&mesh, automatic(1));
    mesh.via = home;
    mesh.run("volume move app_data").ok().says(&format!("n{home} becomes its standby"));
    assert_eq!(mesh.until_copied(1), (standbys[0], vec![home]));
    assert_eq!(mesh.volume("app_data")["unused_copies"], json!([]));

    mesh.run(&format!("node drain n{} --move-volumes", standbys[0])).ok();
    until("the drained node is replaced", || {
        mesh.until_copied(1) == (home, vec![3 - home - standbys[0]])
    });
    assert_eq!(mesh.losses(), [0.0; 2]);
    mesh.run(&format!("node activate n{}", standbys[0])).ok();
    mesh.run(&format!("node rm n{}", 3 - home - standbys[0])).ok();
    assert!(mesh.volume("app_data")["standbys"][0]["age_seconds"].is_u64());

    mesh.deploy_writer("v1", false.into(), json!({})).ok();
    until("every standby copy is deleted", || {
        let volumes = (0..3).flat_map(|it| mesh.dir.path(&format!("n{it}/volumes")).read_dir());
        volumes.flatten().all(|it| !it.unwrap().file_name().to_string_lossy().contains("meshnode-"))
    });
    assert_eq!(mesh.losses().len(), 2, "a change to `standby` restarted the task");
}

#[test]
fn a_lost_standby_is_replaced_before_the_home_is_lost_too() {
    let (mut mesh, receiver) = (Mesh::with(3, QUICK), Receiver::start());
    mesh.run(&format!("webhook add chat {} --on standby-behind", receiver.url)).ok();
    let (home, standbys) = deploy(&mesh, automatic(1));
    let third = 3 - home - standbys[0];
    mesh.run(&format!("node drain n{third}")).ok();
    mesh.kill_host(standbys[0]);
    receiver.until_told("standby-behind", "app_data");
    mesh.run("doctor").exits(1).says("are behind");
    mesh.run(&format!("node activate n{third}")).ok();
    assert_eq!(mesh.until_copied(1).1, [third]);

    mesh.start(standbys[0], "");
    until("it is back", || mesh.node(standbys[0])["state"] == "alive");
    mesh.kill_host(home);
    assert_eq!(mesh.next_row(Some(home)).node, third);
    assert_losses_within_limit(&mesh);
}

#[test]
fn a_copy_that_is_newer_than_the_one_chosen_is_set_aside_and_not_overwritten() {
    let mut mesh = Mesh::with(5, QUICK);
    until("all vote", || mesh.nodes().iter().all(|it| it["voter"] == true));
    let (home, standbys) = deploy(&mesh, json!({"every": "1s", "copies": 2}));
    let (older, newer) = (standbys[0], standbys[1]);
    // Nothing can replace the standby that falls behind.
    for spare in (0..5).filter(|it| *it != home && !standbys.contains(it)) {
        mesh.run(&format!("node drain n{spare}")).ok();
    }
    mesh.kill_host(older);
    let row = mesh.next_row(None).row;
    let copied = || {
        let volumes = mesh.dir.path(&format!("n{newer}/volumes")).read_dir().unwrap();
        let rows = volumes
            .flat_map(|it| fs::read_to_string(it.unwrap().path().join("files/app_data/rows")));
        rows.map(|it| it.lines().count() as u64).sum::<u64>()
    };
    until("the other standby has that row", || copied() >= row);
    mesh.kill_host(home);
    mesh.start(older, "");
    until("it is back", || mesh.node(older)["state"] == "alive");
    mesh.run(&format!("volume failover app_data n{older}")).ok();
    let name = eventually("it is set aside", || {
        Some(mesh.volume("app_data")["set_aside"][0]["name"].as_str()?.to_owned())
    });
    assert!(exported_rows(&mesh, &name) >= row);
    assert_eq!(mesh.until_copied(1), (older, vec![newer]));
}

#[test]
fn a_failover_does_not_undo_an_import() {
    let mut mesh = Mesh::with(3, QUICK);
    let db = mesh.service("v1", "", json!({"volumes": ["data:data"]}));
    let volumes = json!({"data": {"x-mesh": {"standby": {"every": "1h", "max_loss": "2h"}}}});
    mesh.dir.write("compose.yaml", json!({"services": {"db": db}, "volumes": volumes}).to_string());
    mesh.run("deploy compose.yaml").ok();
    let has_copy = |mesh: &Mesh| mesh.volume("app_data")["standbys"][0]["age_seconds"].is_u64();
    until("it has a copy", || has_copy(&mesh));
    mesh.dir.shell("echo imported >file; tar -cf in.tar file");
    for command in ["suspend db", "volume import app_data in.tar", "resume db"] {
        mesh.run(command).ok();
    }
    until("it has a copy again", || has_copy(&mesh));
    mesh.kill_host(number(&mesh.volume("app_data")["nodes"][0]));
    until("it has the imported file", || mesh.exec("db", "cat data/file").stdout == "imported\n");
}

#[test]
fn an_idle_volume_is_copied_to_another_zone_and_renewed_with_no_freeze_or_catalog_write() {
    let mesh = Mesh::of(4);
    for (node, labels) in ["zone=a", "zone=a", "zone=b", "zone=c kind=other"].iter().enumerate() {
        mesh.run(&format!("node label n{node} {labels}")).ok();
    }
    let deploy = json!({"placement": {"constraints": ["node.labels.kind != other"]}});
    let prelude = "echo text >data/file";
    let db = mesh.service("v1", prelude, json!({"volumes": ["data:data"], "deploy": deploy}));
    let volumes = json!({"data": {"x-mesh": {"standby": {"every": "1s"}}}});
    mesh.dir.write("compose.yaml", json!({"services": {"db": db}, "volumes": volumes}).to_string());
    mesh.run("deploy compose.yaml").ok();
    let (home, standby) = (number(&mesh.volume("app_data")["nodes"][0]), || {
        mesh.volume("app_data")["standbys"][0].clone()
    });
    until("it has a copy", || standby()["age_seconds"].is_u64());
    assert!(
        [home, number(&standby()["node"])].iter().filter(|it| **it == 2).count() == 1
            && standby()["node"] != "n3"
    );

    // A freeze creates a file in the data directory, and so changes that directory's time.
    let traces = || {
        let metrics = mesh.http(home, "GET", "/v1/metrics").1;
        let index =
            metrics.lines().find(|it| it.starts_with("meshnode_catalog_index")).map(String::from);
        (index.unwrap(), mesh.dir.path(&format!("n{home}")).metadata().unwrap().modified().unwrap())
    };
    until("two rounds leave no trace", || {
        let (before, began) = (traces(), std::time::Instant::now());
        until("the copy is renewed", || {
            let waited = began.elapsed().as_secs();
            standby()["age_seconds"].as_u64().is_some_and(|age| age + 2 < waited)
        });
        traces() == before
    });
}

#[test]
fn a_task_whose_daemon_hangs_is_stopped_before_its_successor_starts() {
    let mut mesh = Mesh::with(3, QUICK);
    let (home, standbys) = deploy(&mesh, automatic(1));
    mesh.via = standbys[0];
    signal(mesh.pid(home), Signal::SIGSTOP);
    mesh.next_row(Some(home));
    signal(mesh.pid(home), Signal::SIGCONT);
    until("it is back", || mesh.node(home)["state"] == "alive");
    assert_eq!(mesh.until_copied(1).0, standbys[0]);
    assert_losses_within_limit(&mesh);
}

/// The loops are orphans, which the death of a parent does not end.
fn assert_commands_end_with_the_lease(mut mesh: Mesh, fault: Signal) {
    let (home, standbys) = deploy(&mesh, automatic(1));
    mesh.via = standbys[0];
    let _commands = ["run", "exec"].map(|it| mesh.spawn_heartbeat(it));
    until("both write", || ["run", "exec"].iter().all(|it| mesh.last_heartbeat(it).is_some()));
    signal(mesh.pid(home), fault);
    mesh.next_row(Some(home));
    let started = mesh.writes().into_iter().find(|it| it.node != home).unwrap().at;
    until("a second has passed", || mesh.next_row(Some(home)).at > started + 1.0);
    for command in ["run", "exec"] {
        assert!(mesh.last_heartbeat(command).unwrap() < started, "`{command}` went on");
    }
}

#[test]
fn one_off_tasks_and_commands_end_with_the_lease_though_the_daemon_hangs_or_dies() {
    for fault in [Signal::SIGSTOP, Signal::SIGKILL] {
        assert_commands_end_with_the_lease(Mesh::with(3, QUICK), fault);
    }
}

#[test]
#[ignore = "needs root and Docker"]
fn a_one_off_container_ends_with_the_lease_though_the_daemon_hangs() {
    assert_commands_end_with_the_lease(Mesh::with_engines(3, QUICK), Signal::SIGSTOP);
}

#[test]
fn a_deploy_refuses_a_standby_that_cannot_keep_its_word_and_warns_of_one_host() {
    let mesh = Mesh::of(1);
    let deploy = |standby, extra| mesh.deploy_writer("v1", standby, extra);
    deploy(json!({"max_loss": "20s"}), json!({})).exits(2).says("must be at least 30s");
    deploy(json!({"copies": 0}), json!({})).exits(2).says("`copies` must be");
    deploy(json!({"maxloss": "1m"}), json!({})).exits(2).says("max_loss");
    deploy(true.into(), json!({"x-mesh": {"reschedule": "always"}}))
        .exits(2)
        .says("without its data");
    deploy(json!({"every": "1s", "max_loss": "16s"}), json!({}))
        .ok()
        .says("below 22s")
        .says("use three nodes");
    let bound = mesh.service("v1", "", json!({"volumes": ["uploads:uploads", "${DIR}:host"]}));
    mesh.dir.write(
        "other.yaml",
        json!({"services": {"other": bound}, "volumes": {"uploads": {}}}).to_string(),
    );
    mesh.run("deploy other.yaml").exits(2).says("cannot have a standby");
    let beside = mesh.service(
        "v1",
        "",
        json!({"volumes": ["own:own"], "x-mesh": {"placement": {"with": ["db"]}}}),
    );
    mesh.dir.write(
        "other.yaml",
        json!({"services": {"other": beside}, "volumes": {"own": {}}}).to_string(),
    );
    mesh.run("deploy compose.yaml other.yaml").exits(2).says("has data of its own");
    mesh.run("volume failover app_data").exits(6).says("standby copy");
    deploy(false.into(), json!({"scale": 2})).ok().says("all 2 replicas of app/db run on one host");
    mesh.run("doctor").says("volume app_data would be lost");
}

#[test]
#[ignore = "needs root and Docker"]
fn a_container_that_is_cut_off_stops_before_it_fails_over_and_then_moves_back() {
    let mut mesh = Mesh::with_engines(3, QUICK);
    let (home, standbys) = deploy(&mesh, automatic(1));
    mesh.via = standbys[0];
    mesh.network().cut(home);
    assert_eq!(mesh.next_row(Some(home)).node, standbys[0]);
    mesh.network().heal(home);
    until("it is back", || mesh.node(home)["state"] == "alive");
    assert!(exported_rows(&mesh, &format!("--node n{home} app_data")) >= last_row_on(&mesh, home));
    assert!(mesh.losses()[0] > 0.0, "the task wrote nothing while it was cut off");

    let (_, standbys) = mesh.until_copied(1);
    mesh.run("volume rm --unused app_data app_uploads").ok();
    mesh.run("volume move app_data").ok();
    assert_eq!(mesh.until_copied(1), (standbys[0], vec![mesh.via]));
    assert_eq!(mesh.losses()[1..], [0.0]);
    assert_losses_within_limit(&mesh);
}

#[test]
#[ignore = "needs root, Docker and docker-registry"]
fn the_standby_pulls_the_image_before_it_is_needed() {
    let (mut mesh, image) = (Mesh::with_engines(2, ""), format!("{REGISTRY}/db:1"));
    mesh.start_registry();
    mesh.dir.write("busybox/edition", "db");
    mesh.import(0, "busybox", &image, &[]);
    mesh.docker(0, &format!("push {image}")).ok();
    mesh.docker(0, &format!("rmi {image}")).ok();
    mesh.deploy_writer("v1", true.into(), json!({"image": image})).ok();
    let standby = 1 - mesh.next_row(None).node;
    until("the standby has it", || {
        !mesh.docker(standby, &format!("images -q {REGISTRY}/db")).stdout.is_empty()
    });
    assert_eq!(mesh.containers(standby), [""; 0]);
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Home,
    Standby,
    Leader,
}

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Cut,
    Kill,
}

/// Where a node notes that it has put the first of the two volumes in place.
fn note_of_first_volume(mesh: &Mesh, node: usize) -> PathBuf {
    mesh.dir.path(&format!("n{node}/volume-notes/in-use/app_data"))
}

/// Five hosts, so that two may fail. `begin` brings the mesh to a stage, and may kill the home.
/// With `EVERY_FAULT` set, each role gets both faults.
fn assert_survives(cases: &[(Role, Fault)], begin: impl Fn(&mut Mesh) -> Option<Running>) {
    let every = cases.iter().flat_map(|(role, _)| [(*role, Fault::Cut), (*role, Fault::Kill)]);
    let cases = std::env::var_os("EVERY_FAULT").map_or(cases.to_vec(), |_| every.collect());
    for (role, fault) in cases {
        let mut mesh = Mesh::on_hosts(5, QUICK);
        until("all vote", || mesh.nodes().iter().all(|it| it["voter"] == true));
        let _command = begin(&mut mesh);
        let victim = eventually("a node has that role", || match role {
            Role::Home => Some(number(&mesh.volume("app_data")["nodes"][0])),
            Role::Standby => {
                let moves = mesh.list("request GET moves");
                let first =
                    || mesh.volume("app_data")["standbys"].get(0).map(|it| it["node"].clone());
                moves.first().map(|it| it["to"].clone()).or_else(first).map(|it| number(&it))
            }
            Role::Leader => {
                mesh.nodes().iter().find(|it| it["leader"] == true).map(|it| number(&it["name"]))
            }
        });
        let is_other = |it: &Value| it["state"] == "alive" && number(&it["name"]) != victim;
        let witness = number(&mesh.nodes().into_iter().find(is_other).unwrap()["name"]);
        match fault {
            Fault::Cut => mesh.network().cut(victim),
            Fault::Kill => mesh.kill_host(victim),
        }
        mesh.via = witness;
        let notes = (0..5).map(|it| note_of_first_volume(&mesh, it));
        notes.filter(|it| it.is_symlink()).for_each(|it| fs::remove_file(it).unwrap());
        mesh.dir.write("go-on", "");
        until("it is lost", || mesh.node(victim)["state"] == "lost");
        // A home that is lost before it has a copy is waited for.
        if mesh.volume("app_data")["standbys"]
            .as_array()
            .unwrap()
            .iter()
            .any(|it| it["age_seconds"].is_u64())
        {
            mesh.next_row(Some(victim));
        }
        match fault {
            Fault::Cut => mesh.network().heal(victim),
            Fault::Kill => mesh.start(victim, ""),
        }
        until("it is back", || mesh.node(victim)["state"] == "alive");
        mesh.until_copied(2);
        assert!(mesh.losses().iter().all(|it| *it <= MAX_LOSS), "{:?}", mesh.losses());
    }
}

#[test]
#[ignore = "needs root"]
fn any_node_may_fail_while_the_first_copies_are_made() {
    let cases =
        [(Role::Home, Fault::Kill), (Role::Standby, Fault::Cut), (Role::Leader, Fault::Kill)];
    assert_survives(&cases, |mesh| {
        mesh.deploy_writer("v1", false.into(), json!({})).ok();
        mesh.exec("db", "head -c 30000000 /dev/urandom >uploads/large").ok();
        mesh.deploy_writer("v1", automatic(2), json!({})).ok();
        None
    });
}

#[test]
#[ignore = "needs root"]
fn any_node_may_fail_in_the_last_round_of_a_move() {
    let cases =
        [(Role::Home, Fault::Cut), (Role::Standby, Fault::Kill), (Role::Leader, Fault::Cut)];
    assert_survives(&cases, |mesh| {
        mesh.deploy_writer("v1", automatic(2), json!({"stop_grace_period": "5m"})).ok();
        mesh.until_copied(2);
        mesh.dir.write("stop-slowly", "");
        let moving = mesh.spawn("volume move app_data");
        until("the task is stopping", || !mesh.marks("signalled", "v1").is_empty());
        Some(moving)
    });
}

#[test]
#[ignore = "needs root"]
fn a_second_node_may_fail_during_a_failover() {
    assert_survives(&[(Role::Standby, Fault::Cut), (Role::Leader, Fault::Kill)], |mesh| {
        let (home, _) = deploy(mesh, automatic(2));
        mesh.kill_host(home);
        until("the home is lost", || mesh.node(home)["state"] == "lost");
        None
    });
}

#[test]
#[ignore = "needs root"]
fn any_node_may_fail_while_a_copy_is_half_in_place() {
    let cases =
        [(Role::Home, Fault::Kill), (Role::Standby, Fault::Cut), (Role::Leader, Fault::Kill)];
    assert_survives(&cases, |mesh| {
        let (home, standbys) = deploy(mesh, automatic(2));
        // The new home cannot write this note, and so stops between the two volumes.
        for note in standbys.iter().map(|it| note_of_first_volume(mesh, *it)) {
            fs::create_dir_all(note.parent().unwrap()).unwrap();
            symlink("no/such/directory", note).unwrap();
        }
        mesh.kill_host(home);
        until("one volume is in place", || {
            standbys
                .iter()
                .any(|it| mesh.dir.path(&format!("n{it}/volumes/app_data/rows")).exists())
        });
        None
    });
}

#[test]
#[ignore = "needs root and sqlite3"]
fn sqlite_is_intact_after_each_of_two_power_cuts() {
    let mut mesh = Mesh::on_hosts(3, QUICK);
    let script = "sql() { sqlite3 -cmd '.timeout 9000' data/db \"$1\"; }
        sql 'pragma journal_mode=wal; create table if not exists t(b)'
        sql 'pragma integrity_check; select count(*) from t' | xargs echo $MESH_NODE >>$here/found
        touch ready; yes 'insert into t values (randomblob(500));' | sqlite3 data/db";
    let db = mesh.service("v1", script, json!({"volumes": ["data:data"]}));
    let volumes = json!({"data": {"x-mesh": {"standby": automatic(2)}}});
    mesh.dir.write("compose.yaml", json!({"services": {"db": db}, "volumes": volumes}).to_string());
    mesh.run("deploy compose.yaml").ok();
    let mut rows = 0;
    for starts in 2..=3 {
        let home = number(&mesh.volume("app_data")["nodes"][0]);
        let began = std::time::Instant::now();
        until("both standbys have a copy with new rows", || {
            let standbys = mesh.volume("app_data")["standbys"].clone();
            let ages = [0, 1].map(|it| standbys[it]["age_seconds"].as_u64());
            ages.iter().all(|it| it.is_some_and(|age| age + 3 < began.elapsed().as_secs()))
        });
        mesh.kill_host(home);
        until("it runs elsewhere", || mesh.dir.read("found").lines().count() == starts);
        let found = mesh.dir.read("found");
        let [node, "ok", count] = Vec::from_iter(found.lines().last().unwrap().split(' '))[..]
        else {
            panic!("{found}")
        };
        assert!(node != format!("n{home}") && count.parse::<u64>().unwrap() > rows, "{found}");
        rows = count.parse().unwrap();
        mesh.start(home, "");
    }
}

#[test]
#[ignore = "needs root"]
fn a_move_whose_nodes_lose_each_other_in_the_last_round_gives_up_and_the_service_runs_again() {
    // The catalog must not be what ends the move.
    let mut mesh = Mesh::on_hosts(3, "--failure-timeout 10m");
    let prelude = "trap 'mark signalled; await cut; exit 0' TERM";
    let db =
        mesh.service("v1", prelude, json!({"volumes": ["data:data"], "stop_grace_period": "5m"}));
    let file = json!({"services": {"db": db}, "volumes": {"data": {}}});
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml").ok();
    let home = number(&mesh.volume("app_data")["nodes"][0]);
    // The third node leads, so each of the two keeps its quorum.
    let leader = number(&mesh.nodes().iter().find(|it| it["leader"] == true).unwrap()["name"]);
    let mut others = (0..3).filter(|it| *it != leader);
    let (from, to) = (others.next().unwrap(), others.next().unwrap());
    mesh.via = leader;
    mesh.dir.write("cut", "");
    if home != from {
        mesh.run(&format!("volume move app_data n{from}")).ok();
    }
    fs::remove_file(mesh.dir.path("cut")).unwrap();
    let (stops, starts) = (mesh.marks("signalled", "v1").len(), mesh.marks("start", "v1").len());

    let moving = mesh.spawn(&format!("volume move app_data n{to}"));
    until("the task is stopping", || mesh.marks("signalled", "v1").len() > stops);
    mesh.network().separate(from, to);
    mesh.dir.write("cut", "");
    moving.finish().exits(4).says("cannot be reached");
    until("it runs again", || mesh.marks("start", "v1").len() > starts);
    assert_eq!(mesh.alive()[0].node, format!("n{from}"));
}
