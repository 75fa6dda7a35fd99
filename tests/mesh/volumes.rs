//! Moving, exporting and importing volumes, and draining a node that has some.

use std::fs::{self, File};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

/// It appends its node's name to `data/log` for as long as it lives, and once more as it ends.
const WRITER: &str = "mark lines=$(cat data/log | wc -l); touch ready; \
    trap 'mark signalled; await stop; echo last >>data/log; mark lines=$(wc -l <data/log); \
    exit 0' TERM; \
    while :; do echo $MESH_NODE >>data/log; sleep 0.02; done";

fn deploy(mesh: &Mesh, services: Value) {
    let file = json!({"services": services, "volumes": {"data": {}, "more": {}}});
    mesh.dir.write("compose.yaml", file.to_string());
    mesh.run("deploy compose.yaml").ok();
}

/// Returns its node, and another.
fn deploy_writer(mesh: &Mesh) -> (usize, usize) {
    deploy(
        mesh,
        json!({"db": mesh.service("v1", WRITER, json!({"volumes": ["data:data", "more:more"]}))}),
    );
    let node = number(&mesh.list("ps")[0]["node"]);
    (node, (node + 1) % mesh.nodes().len())
}

/// Each task began with just what the one before had left.
fn assert_nothing_lost(mesh: &Mesh, stops: usize) {
    let counts = Vec::from_iter(
        mesh.journal().into_iter().filter(|it| it.event.starts_with("lines=")).map(|it| it.event),
    );
    assert_eq!(counts.len(), 1 + 2 * stops, "{counts:?}");
    assert!(counts[1..].chunks(2).all(|it| it[0] == it[1]), "{counts:?}");
}

#[test]
fn a_service_moves_with_all_of_its_volumes_and_back_and_its_first_copy_stays_until_deleted() {
    let mut mesh = Mesh::of(3);
    mesh.dir.write("stop", "");
    let (first, second) = deploy_writer(&mesh);
    mesh.via = 3 - first - second;
    mesh.dir.write(&format!("n{first}/volumes/app_more/large"), vec![7; 9 << 20]);
    for (stops, (from, to)) in (1..).zip([(first, second), (second, first)]) {
        mesh.run(&format!("volume move app_data n{to}")).ok().says("app_data, app_more: now on");
        assert_eq!(mesh.alive()[0].node, format!("n{to}"));
        assert_nothing_lost(&mesh, stops);
        assert_eq!(mesh.list("volume ls")[0]["unused_copies"], json!([format!("n{from}")]));
    }
    mesh.run(&format!("volume move app_data n{first}")).ok().says("already on that node");
    assert!(
        fs::read(mesh.dir.path(&format!("n{second}/volumes/app_more/large"))).unwrap()
            == vec![7; 9 << 20]
    );
    mesh.run("volume rm app_data").exits(6);
    mesh.run("volume rm --unused app_data app_more").ok();
    assert_eq!(fs::read_dir(mesh.dir.path(&format!("n{second}/volumes"))).unwrap().count(), 0);
    assert_nothing_lost(&mesh, 2);
}

#[test]
fn a_move_is_refused_against_a_constraint_or_onto_other_data() {
    let mesh = Mesh::of(3);
    let keys = json!({
        "volumes": ["data:data"],
        "deploy": {"placement": {"constraints": ["node.hostname != n2"]}},
    });
    deploy(&mesh, json!({"db": mesh.service("v1", "", keys)}));
    let other = 1 - number(&mesh.list("ps")[0]["node"]);
    mesh.run("volume move app_data n2").exits(6).says("does not meet");
    fs::create_dir_all(mesh.dir.path(&format!("n{other}/volumes/app_data/theirs"))).unwrap();
    mesh.run(&format!("volume move app_data n{other}")).exits(6).says("other data");
    mesh.run("volume move nope n2").exits(1).says("no volume `nope`");
    assert_eq!(mesh.journal().len(), 1);
}

#[test]
fn a_move_that_is_cut_while_its_service_stops_leaves_that_on_its_first_copy() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    let (from, to) = deploy_writer(&mesh);
    let third = 3 - from - to;
    for (stops, cut) in (1..).zip(["cancel", "lose the destination", "restart the source"]) {
        mesh.via = third;
        let moving = mesh.spawn(&format!("volume move app_data n{to}"));
        until("it is stopping", || mesh.marks("signalled", "v1").len() == stops);
        match cut {
            "cancel" => _ = mesh.run("volume move app_data --cancel").ok(),
            "lose the destination" => mesh.kill_host(to),
            _ => {
                mesh.stop_daemon(from, Signal::SIGKILL);
                mesh.start(from, "");
            }
        }
        moving.finish().exits(4).says(&format!("still on n{from}"));
        mesh.dir.write("stop", "");
        until("it runs again", || {
            mesh.journal().iter().filter(|it| it.event.starts_with("lines=")).count()
                == 1 + 2 * stops
        });
        fs::remove_file(mesh.dir.path("stop")).unwrap();
        assert_eq!(mesh.alive()[0].node, format!("n{from}"), "{cut}");
        if cut == "lose the destination" {
            mesh.start(to, "");
            until("it is back", || mesh.http(to, "GET", "/v1/health").0 == 200);
        }
        until("nothing is left staged", || {
            fs::read_dir(mesh.dir.path(&format!("n{to}/volumes"))).unwrap().count() == 0
        });
    }
    mesh.dir.write("stop", "");
    mesh.run(&format!("volume move app_data n{to}")).ok();
    assert_nothing_lost(&mesh, 4);
}

#[test]
fn a_drain_says_what_it_would_do_offers_to_move_data_and_then_the_node_can_go() {
    let mut mesh = Mesh::of(3);
    deploy(
        &mesh,
        json!({
            "db": mesh.service("v1", "", json!({"volumes": ["data:data"]})),
            "web": mesh.service("v1", "", json!({"scale": 3})),
            "agent": mesh.service("v1", "", json!({"deploy": {"mode": "global"}})),
        }),
    );
    let node = number(&mesh.list("ps db")[0]["node"]);
    mesh.via = (node + 1) % 3;
    let before = mesh.journal();
    let actions = Vec::from_iter(
        mesh.list(&format!("node drain n{node} --dry-run"))
            .into_iter()
            .map(|it| it["action"].clone()),
    );
    assert_eq!(actions, ["stop", "stay", "move"]);
    assert!(mesh.journal() == before && mesh.node(node)["availability"] == "active");
    mesh.run(&format!("node drain n{node}")).exits(4).says("meshnode volume move app_data n");
    mesh.run(&format!("node drain n{node} --detach")).ok();
    mesh.run("nodes").says("draining, ");
    mesh.run(&format!("node drain n{node} --move-volumes")).ok().says("drained");
    mesh.run(&format!("node rm n{node}")).ok();
    assert_eq!(mesh.alive().len(), 6);
}

#[test]
fn a_drain_moves_the_data_of_a_suspended_service_too() {
    let mut mesh = Mesh::of(2);
    mesh.dir.write("stop", "");
    let (from, to) = deploy_writer(&mesh);
    mesh.via = to;
    mesh.run("suspend db").ok();
    mesh.run(&format!("node drain n{from}")).ok().says("meshnode volume move app_data");
    mesh.run(&format!("node drain n{from} --move-volumes")).ok();
    mesh.run("resume db").ok();
    assert_eq!(mesh.alive()[0].node, format!("n{to}"));
    assert_nothing_lost(&mesh, 1);
}

#[test]
fn an_export_is_restored_from_any_node_but_not_under_a_running_task_nor_in_part() {
    let mut mesh = Mesh::of(2);
    deploy(&mesh, json!({"db": mesh.service("v1", "", json!({"volumes": ["data:data"]}))}));
    let node = number(&mesh.list("ps")[0]["node"]);
    let (volume, content) =
        (format!("n{node}/volumes/app_data"), "0123456789abcde\n".repeat(400_000));
    mesh.via = 1 - node;
    mesh.dir.write(&format!("{volume}/table"), &content);
    mesh.run("volume export app_data backup.tar").ok();
    mesh.dir.shell(&format!(
        "tar -C {volume} -df backup.tar; head -c 3000000 backup.tar >cut.tar; gzip -k1 backup.tar"
    ));
    mesh.dir.write(&format!("{volume}/later"), "later");
    mesh.run("volume import app_data backup.tar").exits(6).says("meshnode suspend");
    mesh.run("suspend db").ok();
    mesh.run("volume import app_data cut.tar").exits(2).says("truncated");
    mesh.run("volume import app_data backup.tar.gz").exits(2).says("decompress");
    assert_eq!(mesh.dir.read(&format!("{volume}/later")), "later");

    let mut piped = mesh.dir.command("volume import app_data");
    piped
        .env("MESHNODE_SOCKET", mesh.socket(mesh.via))
        .stdin(File::open(mesh.dir.path("backup.tar")).unwrap());
    Running::start(&mut piped).finish().ok();
    assert!(
        mesh.dir.read(&format!("{volume}/table")) == content
            && mesh.dir.read(&format!("{volume}/later")).is_empty()
    );
    assert_eq!(fs::read_dir(mesh.dir.path(&format!("n{node}/volumes"))).unwrap().count(), 1);

    mesh.run("volume import app_more backup.tar").ok();
    deploy(
        &mesh,
        json!({
            "copy": mesh.service("v2", "mark $(wc -l <more/table)", json!({
                "volumes": ["more:more"],
            })),
        }),
    );
    assert_eq!(mesh.marks("400000", "v2").len(), 1);
}

#[test]
#[ignore = "needs root and a container engine"]
fn a_containers_volume_moves_with_its_owners_and_is_exported_and_imported() {
    let mesh = Mesh::with_engines(2, "");
    deploy(&mesh, json!({"db": mesh.container("v1", "", json!({"volumes": ["data:/data"]}))}));
    let from = number(&mesh.list("ps")[0]["node"]);
    mesh.exec("db", "cd /data; echo kept >file; chown 70:71 . file; chmod 2750 file; ln file twin")
        .ok();
    let look =
        || mesh.exec("db", "cd /data; stat -c '%n %u %g %a %h %Y' . *; cat twin").ok().stdout;
    let before = look();
    mesh.run(&format!("volume move app_data n{}", 1 - from)).ok();
    assert_eq!((number(&mesh.list("ps")[0]["node"]), look()), (1 - from, before.clone()));

    mesh.run("volume export app_data backup.tar").ok();
    mesh.exec("db", "rm /data/file").ok();
    for command in [
        "suspend db",
        "volume import app_data backup.tar",
        "resume db",
        "volume rm --unused app_data",
    ] {
        mesh.run(command).ok();
    }
    assert_eq!(look(), before);
    let volumes = |host| mesh.docker(host, "volume ls -q").ok().stdout;
    assert_eq!([volumes(from), volumes(1 - from)], ["", "app_data\n"]);
}

#[test]
#[ignore = "needs root, to mount a small disk"]
fn a_move_to_a_disk_without_room_is_refused_before_anything_stops() {
    let mesh = Mesh::of(2);
    deploy(&mesh, json!({"db": mesh.service("v1", "", json!({"volumes": ["data:data"]}))}));
    let from = number(&mesh.list("ps")[0]["node"]);
    mesh.dir.write(&format!("n{from}/volumes/app_data/table"), vec![7; 2 << 20]);
    mesh.dir.shell(&format!("mount -t tmpfs -o size=1m none n{}/volumes", 1 - from));
    let moved = mesh.run(&format!("volume move app_data n{}", 1 - from));
    mesh.dir.shell(&format!("umount n{}/volumes", 1 - from));
    moved.exits(6).says("the data takes 2.0 MiB in 1 file, and that node has 1.0 MiB free");
    assert_eq!(mesh.journal().len(), 1);
}
