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
