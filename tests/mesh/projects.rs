//! A project's releases: their history, going back, and `--atomic`.

use serde_json::{Value, json};

use crate::harness::*;

/// `web` depends on `api`, which waits for `migrate`. `prelude` is web's.
fn write_release(mesh: &Mesh, version: &str, prelude: &str, more: Value) {
    let after =
        |name: &str, condition: &str| json!({"depends_on": {name: {"condition": condition}}});
    let mut services = json!({
        "migrate": mesh.service(&format!("migrate-{version}"), "exit 0", json!({})),
        "api": mesh.service(
            &format!("api-{version}"),
            "",
            after("migrate", "service_completed_successfully"),
        ),
        "web": mesh.service(&format!("web-{version}"), prelude, after("api", "service_healthy")),
    });
    overlay(&mut services, more);
    mesh.compose(services);
}

fn last_start(mesh: &Mesh, version: &str) -> usize {
    mesh.journal().iter().rposition(|it| it.event == "start" && it.version == version).unwrap()
}

#[test]
fn an_undo_takes_consumers_back_first_runs_no_one_shot_and_is_safe_to_repeat() {
    let mesh = Mesh::of(2);
    for (number, version) in (1..).zip(["1", "2", "3"]) {
        write_release(&mesh, version, "", json!({}));
        mesh.run("deploy compose.yaml").ok().says(&format!("app: release {number}"));
    }
    mesh.run("rollout undo -p app -m oops")
        .ok()
        .says("back to release 2")
        .says("app/migrate is a one-shot");
    assert_eq!(mesh.versions(), ["api-2", "web-2"]);
    assert!(last_start(&mesh, "web-2") < mesh.when("signalled", "api-3"));
    assert_eq!(mesh.marks("start", "migrate-2").len(), 1);
    mesh.run("rollout undo -p app").ok().says("already at release 2");
    mesh.run("rollout undo -p app --to 1").ok();
    assert_eq!(mesh.versions(), ["api-1", "web-1"]);
    mesh.run("rollout undo -p app --to 9").exits(1).says("no release 9");

    let undo = &mesh.list("rollout history -p app")[3];
    assert_eq!(
        (&undo["release"], &undo["restores"], &undo["message"]),
        (&json!(4), &json!(2), &json!("oops"))
    );
    assert!(undo["actor"].as_str().unwrap().ends_with("@n0"));
    mesh.run("rollout history -p app").ok().says("task.sh web-3");
}

#[test]
fn an_atomic_release_goes_back_whole_with_or_without_its_command() {
    let mesh = Mesh::of(2);
    let tidy = json!({"api": {"x-mesh": {"cleanup": "delete"}}});
    write_release(&mesh, "1", "", tidy.clone());
    mesh.run("deploy compose.yaml --atomic").ok();

    let mut more = json!({"added": mesh.service("added", "", json!({}))});
    overlay(&mut more, tidy);
    write_release(&mesh, "2", "crash", more.clone());
    mesh.run("deploy compose.yaml --atomic").exits(3).says("release 2 failed, in web");
    assert_eq!(mesh.versions(), ["api-1", "web-1"]);
    assert_eq!(
        (mesh.marks("start", "api-2").len(), mesh.marks("start", "migrate-1").len()),
        (1, 1)
    );
    assert_eq!(mesh.list("rollout history -p app")[1]["state"], "rolled-back");
    mesh.run("why added").ok().says("was rolled back");

    write_release(&mesh, "3", "crash", more.clone());
    mesh.run("deploy compose.yaml --atomic --detach").ok();
    until("it was tried", || !mesh.marks("crash", "web-3").is_empty());
    mesh.until_versions(&["api-1", "web-1"]);

    write_release(&mesh, "4", "", more);
    mesh.run("deploy compose.yaml --atomic").ok();
    assert_eq!(mesh.versions(), ["added", "api-4", "web-4"]);
    mesh.run("deploy compose.yaml --atomic --prune").exits(2).says("cannot be rolled back");
}
