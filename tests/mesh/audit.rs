//! Copies of the catalog that differ.

use mesh_core::{catalog::Catalog, codec};
use mesh_wire::stored::StoredSnapshot;
use nix::sys::signal::Signal;
use redb::{Database, ReadableTable, TableDefinition};
use serde_json::json;

use crate::harness::*;

/// Gives a stopped node a state that no command led to.
fn corrupt(mesh: &Mesh, node: usize) {
    let database = Database::open(mesh.dir.path(&format!("n{node}/catalog.redb"))).unwrap();
    let write = database.begin_write().unwrap();
    let mut table = write.open_table(TableDefinition::<&str, &[u8]>::new("meta")).unwrap();
    let mut snapshot: StoredSnapshot =
        codec::decode(table.get("snapshot").unwrap().unwrap().value()).unwrap();
    let mut catalog: Catalog = codec::decode(&snapshot.catalog).unwrap();
    catalog.settings.time_zone = Some("Asia/Tokyo".into());
    snapshot.catalog = codec::encode(&catalog).into();
    table.insert("snapshot", &*codec::encode(&snapshot)).unwrap();
    drop(table);
    write.commit().unwrap();
}

#[test]
fn a_node_whose_catalog_differs_says_so_and_takes_the_majoritys_and_restarts_no_task() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    mesh.deploy("v1", "", &json!({"deploy": {"replicas": 3}})).ok();
    let before = mesh.journal();
    mesh.stop_daemon(0, Signal::SIGTERM);
    corrupt(&mesh, 0);
    mesh.start(0, "");

    until("it has mended itself", || mesh.log(0).contains("the catalog has been replaced"));
    assert!(mesh.log(0).contains("ERROR") && mesh.log(0).contains("differs from that of n"));
    mesh.via = 0;
    until("it has the others' state", || mesh.run("settings get time-zone").stdout == "UTC\n");
    assert_eq!(mesh.journal(), before);
    assert!(!(mesh.log(1) + &mesh.log(2)).contains("replacing it"));
    mesh.deploy("v2", "", &json!({})).ok();
}

#[test]
fn with_no_majority_to_say_which_copy_is_right_both_nodes_are_unhealthy_and_keep_theirs() {
    let mut mesh = Mesh::with(3, "--failure-timeout 2s");
    [2, 0].into_iter().for_each(|node| mesh.stop_daemon(node, Signal::SIGTERM));
    corrupt(&mesh, 0);
    mesh.start(0, "");
    for node in [0, 1] {
        until("it says so", || mesh.http(node, "GET", "/v1/health").1.contains("differs"));
        assert!(mesh.http(node, "GET", "/v1/metrics").1.contains("meshnode_catalog_diverged 1"));
        assert!(!mesh.log(node).contains("replacing it"));
    }
}
