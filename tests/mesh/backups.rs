//! Backing up to a restic repository, restoring, verifying, and rebuilding a mesh.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// It notes what it found at its start.
const READER: &str = "mark found=$(cat data/note 2>/dev/null)";

fn deploy(mesh: &Mesh, keys: Value, volumes: Value) {
    let mut service = mesh.service("v1", READER, json!({"volumes": ["data:data"]}));
    overlay(&mut service, keys);
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"db": service}, "volumes": volumes}).to_string(),
    );
    mesh.run("deploy compose.yaml").ok();
}

fn with_backup(backup: Value) -> Value {
    json!({"data": {"x-mesh": {"backup": backup}}})
}

/// A mesh with a volume that says `one`, and a repository in a directory.
fn prepared(nodes: usize, backup: Value) -> Mesh {
    let mesh = Mesh::with(nodes, "--failure-timeout 2s");
    deploy(&mesh, json!({}), with_backup(backup));
    write(&mesh, "one");
    mesh.set_target("repo", "").ok();
    mesh
}

fn write(mesh: &Mesh, note: &str) {
    mesh.exec("db", &format!("echo {note} >data/note")).ok();
}

fn found(mesh: &Mesh) -> Vec<String> {
    mesh.journal()
        .iter()
        .filter_map(|it| it.event.strip_prefix("found=").map(String::from))
        .collect()
}

fn exported(mesh: &Mesh, volume: &str) -> String {
    mesh.run(&format!("volume export {volume} out.tar")).ok();
    mesh.dir.shell("tar -xOf out.tar note >out.txt");
    mesh.dir.read("out.txt").trim().into()
}

fn restic(mesh: &Mesh, arguments: &str) {
    mesh.dir.shell(&format!("restic --no-cache -r repo -p password {arguments}"));
}

#[test]
fn a_mesh_with_volumes_and_no_target_says_so() {
    let mesh = Mesh::of(1);
    deploy(&mesh, json!({}), json!({"data": {}}));
    write(&mesh, "one");
    mesh.run("volume ls").ok().says("no backup target");
    mesh.run("doctor").says("1 volume and no backup target");
    mesh.run("volume backup --all").exits(6).says("backup-target set");
    let volume = mesh.volume("app_data");
    assert!(volume["bytes"].as_u64() > Some(0) && volume["last_backup_at"].is_null(), "{volume}");
    assert_eq!(mesh.json("backup-target show"), Value::Null);
}

#[test]
#[ignore = "needs restic and rclone"]
fn a_volume_is_restored_whole_and_what_it_replaced_is_kept_and_no_secret_shows() {
    let (mesh, bucket) = (Mesh::of(3), Bucket::start());
    deploy(&mesh, json!({}), json!({"data": {}}));
    mesh.set_target(&bucket.url, "").ok().says("created").says("Keep the password");
    mesh.dir.write("wrong", "wrong");
    mesh.run(&format!(
        "backup-target set {} --password-file wrong --env-file storage.env",
        bucket.url
    ))
    .exits(2)
    .says("wrong password");
    for note in ["one", "two"] {
        write(&mesh, note);
        mesh.run("volume backup app_data").ok().says("the catalog: backed up");
    }
    write(&mesh, "three");
    let backups = mesh.list("volume backups");
    assert_eq!((backups.len(), &backups[0]["bytes"]), (2, &json!(4)));
    assert_eq!(mesh.volume("app_data")["last_backup_at"], backups[0]["at"]);
    let older = backups[1]["id"].as_str().unwrap();
    bucket.restic(&mesh.dir, &format!("restore {older} --target plain")).finish().ok();
    assert_eq!(mesh.dir.read("plain/app_data/note"), "one\n");

    mesh.run(&format!("volume restore app_data --from {older} --as app_staging")).ok();
    mesh.run("volume restore app_data --as app_staging").exits(6).says("exists already");
    assert_eq!((exported(&mesh, "app_staging"), found(&mesh).len()), ("one".into(), 1));
    mesh.run("volume restore app_data").ok().says("are kept as volume");
    let volume = mesh.volume("app_data");
    assert_eq!(volume["unused_copies"], volume["nodes"]);
    assert_eq!(exported(&mesh, volume["set_aside"][0]["name"].as_str().unwrap()), "three");
    let other = (number(&volume["nodes"][0]) + 1) % 3;
    let time = backups[1]["at"].as_str().unwrap();
    mesh.run(&format!("volume restore app_data --at {time} --node n{other}")).ok();
    assert_eq!(found(&mesh), ["", "two", "one"]);
    assert_eq!(mesh.alive()[0].node, format!("n{other}"));
    mesh.run("volume rm --unused app_data").ok();
    mesh.run("volume rm app_staging").ok();
    let kept = |node| fs::read_dir(mesh.dir.path(&format!("n{node}/volumes"))).unwrap().count();
    until("only the volume itself is left", || (0..3).map(kept).sum::<usize>() == 1);

    let listings = ["backup-target show --json", "events", "doctor", "volume ls --json"];
    let shown = listings.map(|it| mesh.run(it).stdout).concat()
        + &mesh.log(0)
        + &mesh.log(1)
        + &mesh.log(2);
    assert!(!shown.contains(PASSWORD) && !shown.contains(SECRET_KEY), "{shown}");
}

#[test]
#[ignore = "needs restic"]
fn failures_raise_the_webhook_and_an_emptied_volume_is_no_success() {
    let (mesh, receiver) = (prepared(1, json!(true)), Receiver::start());
    mesh.run(&format!("webhook add ops {}", receiver.url)).ok();
    mesh.run("volume backup --all").ok();
    mesh.exec("db", "rm data/note").ok();
    mesh.run("volume backup app_data").exits(1).says("has no files").says("--allow-empty");
    receiver.until_told("backup-failed", "has no files");
    mesh.run("why db").says("backup: volume app_data: the backup at");
    let metrics = mesh.http(0, "GET", "/v1/metrics").1;
    assert!(
        metrics.contains(r#"meshnode_backup_failed{volume="app_data",volume_node="n0"} 1"#),
        "{metrics}"
    );
    assert_eq!(mesh.backup_ids("app_data").len(), 1);
    mesh.run("volume backup app_data --allow-empty").ok();

    write(&mesh, "two");
    mesh.dir.shell("mv repo gone");
    mesh.run("volume backup app_data").exits(1).says("cannot open the backup repository");
    receiver.until_told("backup-failed", "volume app_data failed: cannot open");
    mesh.run("volume restore app_data").exits(1);
    assert!(!mesh.dir.path("repo").exists());
    assert_eq!((exported(&mesh, "app_data"), found(&mesh).len()), ("two".into(), 1));
}

#[test]
#[ignore = "needs root and restic"]
fn verification_runs_offline_on_a_scratch_copy_and_finds_a_damaged_pack() {
    let script = "echo changed >>data/note; grep -q one $$MESH_VERIFY_PATH/note && \
                  [ $$(grep -c : /proc/net/dev) = 1 ] || { echo not the data; exit 3; }";
    let (mesh, receiver) =
        (prepared(1, json!({"verify": ["sh", "-c", script]})), Receiver::start());
    mesh.run(&format!("webhook add ops {} --on backup-failed", receiver.url)).ok();
    mesh.run("volume verify app_data").exits(6).says("no backup yet");
    mesh.run("volume backup app_data").ok();
    mesh.run("volume verify app_data").ok().says("passed");
    assert!(mesh.list("volume backups")[0]["verified_at"].is_string());
    assert_eq!(exported(&mesh, "app_data"), "one");

    write(&mesh, "two");
    mesh.exec("db", "head -c 3000000 /dev/urandom >data/large").ok();
    mesh.run("volume backup app_data").ok();
    mesh.run("volume verify app_data").exits(1).says("exited with status 3: not the data");
    receiver.until_told("backup-failed", "not the data");

    let pack = "$(find repo/data -size +2M)";
    mesh.dir.shell(&format!("dd if=/dev/zero of={pack} bs=1k seek=99 count=1 conv=notrunc"));
    mesh.run("volume verify app_data").exits(1).says("cannot fetch backup");
    mesh.run("volume restore app_data").exits(4).says("nothing was changed");
    assert_eq!((exported(&mesh, "app_data"), found(&mesh).len()), ("two".into(), 1));
    until("no scratch volume is left", || {
        fs::read_dir(mesh.dir.path("n0/volumes")).unwrap().count() == 1
    });
}

#[test]
#[ignore = "needs restic"]
fn a_missed_backup_raises_the_webhook_and_is_taken_when_its_node_returns() {
    let (mut mesh, receiver) = (prepared(3, json!({"schedule": "@every 4s"})), Receiver::start());
    until("a scheduled backup is taken", || mesh.volume("app_data")["last_backup_at"].is_string());
    let home = number(&mesh.volume("app_data")["nodes"][0]);
    mesh.run(&format!("webhook add ops {}", receiver.url)).ok();
    mesh.stop_daemon(home, Signal::SIGKILL);
    receiver.until_told("backup-failed", "volume app_data is overdue");
    let before = mesh.volume("app_data")["last_backup_at"].clone();
    mesh.start(home, "");
    until("it is backed up again", || mesh.volume("app_data")["last_backup_at"] != before);
}

#[test]
#[ignore = "needs restic"]
fn pruning_spares_another_mesh_and_a_removed_volume_and_a_stale_lock_stops_nothing() {
    let keep = json!({"keep": {"last": 1}});
    let (mesh, other) = (prepared(1, keep.clone()), Mesh::of(1));
    deploy(&other, json!({}), json!({"data": {}}));
    other.set_target(&mesh.dir.path("repo").display().to_string(), "").ok().says("opened");
    other.run("volume backup --all").ok();
    mesh.run("volume backup --all").ok();
    let removed = mesh.backup_ids("app_data");
    mesh.run("rm db").ok();
    mesh.run("volume rm app_data").ok();

    // It holds an exclusive lock while it waits for a new password that never comes.
    mesh.dir.shell("mkfifo never");
    let mut holder = std::process::Command::new("restic");
    holder.args("--no-cache -r repo -p password key passwd --new-password-file never".split(' '));
    let holder = Running::start(holder.current_dir(mesh.dir.path("")));
    until("it has its lock", || {
        fs::read_dir(mesh.dir.path("repo/locks"))
            .unwrap()
            .flatten()
            .any(|it| it.file_name().len() == 64)
    });
    drop(holder);
    deploy(&mesh, json!({}), with_backup(keep));
    for _ in 0..2 {
        mesh.run("volume backup app_data").ok();
    }
    let newest = mesh.backup_ids("app_data").remove(0);
    until("the older one is removed", || mesh.backup_ids("app_data") == [&*newest, &removed[0]]);
    assert_eq!(other.backup_ids("app_data").len(), 1);
    restic(&mesh, "check --no-lock");

    let flags =
        "--restore-from repo --restore-key-file password --listen 127.0.0.1:0 --data-dir new";
    let id = other.json("backup-target show")["mesh"].as_str().unwrap().to_owned();
    mesh.run(&format!("start {flags} --socket new.sock")).exits(2).says("several meshes").says(&id);
}

#[test]
#[ignore = "needs restic"]
fn a_rebuilt_mesh_starts_no_task_until_its_volumes_and_host_paths_are_back() {
    let mut mesh = Mesh::of(1);
    mesh.dir.shell("mkdir -p srv/files; echo kept >srv/files/file");
    let path = json!({
        "type": "bind", "source": mesh.dir.path("srv/files"), "target": "files",
        "x-mesh": {"backup": true},
    });
    let movable = json!({"volumes": ["cache:data"], "x-mesh": {"reschedule": "always"}});
    let services = json!({
        "db": mesh.service("v1", READER, json!({"volumes": ["data:data", path]})),
        "cache": mesh.service("c1", READER, movable),
    });
    mesh.dir.write(
        "compose.yaml",
        json!({"services": services, "volumes": {"data": {}, "cache": {}}}).to_string(),
    );
    mesh.run("deploy compose.yaml").ok();
    write(&mesh, "one");
    mesh.exec("cache", "echo one >data/note").ok();
    mesh.set_target("repo", "").ok();
    mesh.run("volume backup --all").ok().says("app_db_files on n0: backed up");
    mesh.dir.write("srv/files/file", "later\n");
    mesh.run("volume restore app_db_files").ok().says("srv/files.replaced-");
    assert_eq!(mesh.dir.read("srv/files/file"), "kept\n");

    mesh.kill_host(0);
    mesh.dir.shell("rm -r n0 srv journal");
    mesh.rebuild_from("repo", "");
    until("the task that may leave its data waits too", || {
        mesh.run("why cache").stdout.contains("restored from its backup")
    });
    assert_eq!(mesh.journal(), []);
    mesh.run("volume restore --lost").ok();
    assert_eq!(
        (found(&mesh), mesh.dir.read("srv/files/file")),
        (vec!["one".into(); 2], "kept\n".into())
    );
    mesh.run("volume restore --lost").ok().says("no volume on a lost node");
    mesh.run("volume backup --all").ok();
    assert_eq!(mesh.backup_ids("app_data").len(), 2);
}

#[test]
#[ignore = "needs restic"]
fn a_daemon_that_dies_while_a_restore_stops_the_task_leaves_the_old_files_in_use() {
    let mut mesh = Mesh::of(1);
    let slow = format!("{READER}; trap 'mark signalled; await stop; exit 0' TERM");
    let service =
        mesh.service("v1", &slow, json!({"volumes": ["data:data"], "stop_grace_period": "5m"}));
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"db": service}, "volumes": {"data": {}}}).to_string(),
    );
    mesh.run("deploy compose.yaml").ok();
    write(&mesh, "one");
    mesh.set_target("repo", "").ok();
    mesh.run("volume backup --all").ok();
    write(&mesh, "two");
    let restoring = mesh.spawn("volume restore app_data");
    until("the task is stopping", || !mesh.marks("signalled", "v1").is_empty());
    mesh.run("volume restore app_data").exits(6).says("is being restored");
    mesh.stop_daemon(0, Signal::SIGKILL);
    mesh.dir.write("stop", "");
    mesh.start(0, "");
    restoring.finish().exits(4).says("nothing was changed");
    until("it runs again", || found(&mesh) == ["", "two"]);
    until("the fetched files are gone", || {
        fs::read_dir(mesh.dir.path("n0/volumes")).unwrap().count() == 1
    });
}

#[test]
#[ignore = "needs restic"]
fn a_credential_backs_up_and_lists_only_its_own_volumes_and_cannot_restore() {
    let mesh = prepared(1, json!(true));
    mesh.run("volume backup --all").ok();
    let [own, other] =
        ["app", "other"].map(|it| mesh.laptop(&format!("{it} --role deploy --project {it}")));
    own.run("volume backup app_data").ok();
    own.run("volume backups").ok().says("app_data");
    own.run("volume restore app_data").exits(6).says("admin");
    own.run("backup-target rm").exits(6).says("admin");
    other.run("volume backup app_data").exits(1);
    assert!(!other.run("volume backups").ok().stdout.contains("app_data"));
}

#[test]
#[ignore = "needs root, restic and a container engine"]
fn a_containers_volume_and_its_local_image_come_back_on_a_host_that_has_neither() {
    let mut mesh = Mesh::engines_alone(2);
    mesh.populate(1, "");
    mesh.dir.write("busybox/only-here", "");
    mesh.import(0, "busybox", "local/app:1", &[]);
    let keys = json!({"image": "local/app:1", "volumes": ["data:/data"]});
    let check = "grep one /data/note && rm /data/note && ! ip route | grep .";
    let volumes = with_backup(json!({"verify": ["sh", "-c", check]}));
    let file = json!({"services": {"db": mesh.container("v1", READER, keys)}, "volumes": volumes});
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml").ok();
    write(&mesh, "one");
    mesh.set_target("repo", "").ok();
    mesh.run("volume backup --all").ok();
    mesh.run("volume verify app_data").ok();
    write(&mesh, "two");
    mesh.run("volume restore app_data").ok();

    mesh.kill_host(0);
    let node = mesh.add_host();
    let flags = "--restore-from repo --restore-key-file password";
    mesh.start(node, &format!("--name n1 --listen {}:0 {flags}", Network::address(1)));
    mesh.via = node;
    mesh.run("volume restore --lost").ok();
    assert_eq!(found(&mesh), ["", "one", "one"]);
    mesh.exec("db", "test -e /only-here").ok();
}
