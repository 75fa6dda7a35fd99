//! `depends_on`, and one-shots.

use serde_json::json;

use crate::harness::*;

#[test]
fn each_condition_orders_starts_and_updates() {
    let mesh = Mesh::of(1);
    for round in 1..=2 {
        let [db, migrate, web, log] =
            ["db", "migrate", "web", "log"].map(|name| format!("{name}{round}"));
        mesh.compose(json!({
            "db": mesh.service(&db, "sleep 0.3; mark up", json!({})),
            "migrate": mesh.service(&migrate, "touch ready; sleep 0.3; mark done; exit 0", json!({
                "depends_on": {"db": {"condition": "service_healthy"}},
            })),
            "web": mesh.service(&web, "", json!({
                "depends_on": {"migrate": {"condition": "service_completed_successfully"}},
            })),
            "log": mesh.service(&log, "", json!({"depends_on": ["web"]})),
        }));
        mesh.run("deploy compose.yaml").ok();
        mesh.run("deploy compose.yaml").ok();
        assert!(mesh.when("up", &db) < mesh.when("start", &migrate));
        assert!(
            mesh.when("done", &migrate) < mesh.when("start", &web).min(mesh.when("start", &log))
        );
        assert_eq!(mesh.marks("start", &migrate).len(), 1, "a one-shot runs once a revision");
    }
}

#[test]
fn a_failed_migration_holds_back_those_that_wait_for_it_and_is_not_rolled_back() {
    let mesh = Mesh::of(1);
    let deploy = |migration: &str, prelude, web| {
        mesh.compose(json!({
            "migrate": mesh.service(migration, prelude, json!({
                "restart": "no",
                "deploy": {"update_config": {"failure_action": "rollback"}},
            })),
            "web": mesh.service(web, "", json!({
                "depends_on": {"migrate": {"condition": "service_completed_successfully"}},
            })),
        }));
        mesh.run("deploy compose.yaml")
    };
    deploy("m1", "exit 0", "v1").ok();
    deploy("m2", "crash", "v2").exits(4).says("m2 is broken").says("depends on app/migrate");
    assert_eq!((mesh.versions(), mesh.marks("start", "m1").len()), (vec!["v1".to_owned()], 1));
    deploy("m3", "exit 0", "v2").ok();
    assert_eq!(mesh.versions(), ["v2"]);
}

#[test]
fn a_drain_lets_a_one_shot_finish_and_its_consumer_cannot_be_scaled_past_its_failure() {
    let mesh = Mesh::of(2);
    mesh.compose(json!({
        "migrate": mesh.service("m1", "touch ready; await go; crash", json!({})),
        "web": mesh.service("v1", "", json!({
            "depends_on": {"migrate": {"condition": "service_completed_successfully"}},
        })),
    }));
    let deploy = mesh.spawn("deploy compose.yaml");
    mesh.until_versions(&["m1"]);
    mesh.run(&format!("node drain {} --timeout 1s", mesh.alive()[0].node)).exits(5);
    mesh.dir.write("go", "");
    deploy.finish().exits(4);
    mesh.run("scale web=3").exits(4).says("never started");
    assert_eq!(mesh.journal().len(), 2);
    mesh.run("rm -p app --timeout 20s").ok();
}
