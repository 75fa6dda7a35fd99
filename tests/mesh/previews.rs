//! Projects that expire, and the credential that deploys them.

use serde_json::{Value, json};

use crate::harness::*;

/// One service, with a volume and with a secret that is named after its project.
fn write_file(mesh: &Mesh, extra: Value) {
    let keys = json!({"volumes": ["data:data"], "secrets": ["key"]});
    let mut file = json!({
        "services": {"db": mesh.service("v1", "", keys)},
        "volumes": {"data": {}},
        "secrets": {"key": {"external": true, "name": "${COMPOSE_PROJECT_NAME}_key"}},
    });
    overlay(&mut file, extra);
    mesh.dir.write("compose.yaml", file.to_string());
}

fn with_production() -> Mesh {
    let mesh = Mesh::of(1);
    write_file(&mesh, json!({}));
    mesh.dir.write("key", "hunter2");
    mesh.dir.shell("tar -cf moved.tar key");
    mesh.run("secret set shop_key key").ok();
    mesh.run("deploy -p shop compose.yaml").ok();
    mesh
}

fn names(mesh: &Mesh, listing: &str) -> Vec<String> {
    mesh.list(listing).iter().map(|it| it["name"].as_str().unwrap().into()).collect()
}

#[test]
fn a_preview_expires_with_its_own_data_and_production_cannot() {
    let mesh = with_production();
    let ci = mesh.laptop("ci --role deploy --project pr-* --allow processes");
    mesh.run("deploy -p shop --expires 1s compose.yaml").exits(2).says("cannot expire");
    mesh.run("deploy -p pr-1 --expires 3 compose.yaml").exits(2).says("with its unit");
    mesh.run("volume import prod_data moved.tar").ok();
    mesh.run("secret set prod_key key").ok();
    mesh.run("deploy -p prod --expires 1s compose.yaml")
        .exits(2)
        .says("existing volumes prod_data");
    mesh.run("volume rm prod_data").ok();
    mesh.run("secret rm prod_key").ok();
    // It is named after the preview, but is for a project `pr-1_eu`.
    mesh.run("secret set pr-1_eu_key key").ok();
    ci.run("secret set pr-1_key key").ok();
    ci.run("deploy -p pr-1 --expires 1h compose.yaml").ok();
    let expiry = || mesh.list("ls -p pr-1")[0]["expires_at"].as_str().map(String::from);
    let first = expiry().unwrap();
    ci.run("deploy -p pr-1 compose.yaml").ok().says("unchanged");
    assert!(expiry().unwrap() > first);
    ci.run("deploy -p pr-1 --expires 1s compose.yaml").ok();
    until("it is gone", || names(&mesh, "secret ls") == ["pr-1_eu_key", "shop_key"]);
    assert_eq!(
        (names(&mesh, "volume ls"), names(&mesh, "ls")),
        (vec!["shop_data".into()], vec!["db".into()])
    );
    mesh.run("events").says("project pr-1 has expired");

    ci.run("secret set pr-1_key key").ok();
    ci.run("deploy -p pr-1 --expires 1h compose.yaml").ok();
    ci.run("deploy -p pr-1 --expires never compose.yaml").ok();
    assert_eq!(expiry(), None);
}

#[test]
fn a_pattern_gives_a_credential_its_projects_secrets_and_volumes_and_no_others() {
    let mesh = with_production();
    mesh.run("access create x --role deploy --project p*r").exits(2).says("at its end");
    let ci = mesh.laptop("ci --role deploy --project pr-* --allow processes");
    for command in ["secret set shop_key key", "secret set key key", "deploy -p prod compose.yaml"]
    {
        ci.may_not(command);
    }
    ci.run("secret set pr-2_key key").ok();
    ci.run("deploy -p pr-2 compose.yaml").ok();
    write_file(&mesh, json!({"secrets": {"key": {"name": "shop_key"}}}));
    ci.may_not("deploy -p pr-2 compose.yaml");
    ci.run("request DELETE projects/pr-2/volumes").exits(6).says("still has the service db");

    mesh.run("rm -p shop").ok().says("these volumes are kept: shop_data");
    ci.may_not("volume rm shop_data");
    ci.may_not("rm -p shop --volumes");
    ci.run("rm -p pr-2 --volumes --dry-run").ok().says("would be deleted: pr-2_data");
    ci.run("rm -p pr-2 --volumes").ok().says("deleted volume pr-2_data");
    ci.run("secret rm pr-2_key").ok();
    assert_eq!(names(&mesh, "volume ls"), ["shop_data"]);
    mesh.run("volume import shop_eu_data moved.tar").ok();
    mesh.run("rm -p shop --volumes --dry-run").ok().says("would delete volume shop_data");
    mesh.run("rm -p shop --volumes").ok().says("deleted volume shop_data");
    assert_eq!(names(&mesh, "volume ls"), ["shop_eu_data"]);
    mesh.run("rm -p shop --volumes").exits(1).says("there is no project");
}

#[test]
fn a_credential_sets_no_secret_that_any_kept_revision_would_hand_to_a_host() {
    let mesh = with_production();
    let ci = mesh.laptop("ci --role deploy --project shop");
    write_file(&mesh, json!({"services": {"db": {"secrets": []}}}));
    mesh.run("deploy -p shop compose.yaml").ok();
    ci.may_not("secret set shop_key key").says("--allow processes");
    ci.run("secret set shop_other key").ok();
}

#[test]
fn a_copy_that_would_use_productions_data_is_warned_and_never_deletes_it() {
    let mesh = with_production();
    mesh.dir.shell("mkdir uploads");
    let uploads = format!("{}:up", mesh.dir.path("uploads").display());
    let db = json!({"db": {"volumes": ["data:data", uploads]}});
    write_file(&mesh, json!({"services": db}));
    mesh.run("deploy -p shop compose.yaml").ok();
    let shared = json!({
        "services": db,
        "volumes": {"data": {"name": "shop_data"}},
        "secrets": {"key": {"name": "shop_key"}},
    });
    write_file(&mesh, shared);
    let warned = mesh.run("deploy -p staging --expires 1s --detach compose.yaml").ok();
    warned
        .says("the secret `shop_key` with project shop")
        .says("the volume `shop_data`")
        .says("the host path");
    mesh.until_state("staging/db", "gone");
    // This waits until the expiry has finished.
    mesh.run("deploy -p staging --detach compose.yaml").ok();
    mesh.run("rm -p staging --volumes")
        .ok()
        .says("not the project's alone, and are kept: shop_data");
    assert_eq!(
        [names(&mesh, "volume ls"), names(&mesh, "secret ls")],
        [["shop_data"], ["shop_key"]]
    );
}

#[test]
fn an_expiry_that_would_break_another_project_waits_and_says_why() {
    let mesh = with_production();
    mesh.run("secret set pr-3_key key").ok();
    mesh.run("deploy -p pr-3 --expires 1h compose.yaml").ok();
    let user = mesh.service("user", "", json!({"x-mesh": {"binds": ["pr-3/db"]}}));
    mesh.dir.write("user.yaml", json!({"services": {"user": user}}).to_string());
    mesh.run("deploy -p other user.yaml").ok();
    mesh.run("deploy -p pr-3 --expires 1s compose.yaml").ok();
    until("it says why", || {
        mesh.run("events").stdout.contains("cannot remove the expired project")
    });
    assert_eq!(mesh.state("pr-3/db"), "running");
}

#[test]
#[ignore = "needs restic"]
fn an_admin_fills_a_preview_from_a_backup_and_the_preview_gets_none() {
    let mesh = with_production();
    let ci = mesh.laptop("ci --role deploy --project pr-* --allow processes");
    mesh.exec("shop/db", "echo orders >data/note").ok();
    mesh.set_target("repo", "").ok();
    mesh.run("volume backup shop_data").ok();
    // Before its first deploy, or after.
    mesh.run("volume restore shop_data --as pr-4_data").ok();
    for project in ["pr-4", "pr-5"] {
        ci.run(&format!("secret set {project}_key key")).ok();
        ci.run(&format!("deploy -p {project} --expires 1h compose.yaml")).ok();
    }
    ci.may_not("volume restore shop_data --as pr-5_data");
    mesh.run("volume restore shop_data --as pr-5_data").ok();
    for project in ["pr-4", "pr-5"] {
        mesh.exec(&format!("{project}/db"), "cat data/note").ok().says("orders");
        assert_eq!(mesh.volume(&format!("{project}_data"))["backup"]["enabled"], false);
    }
    ci.run("rm -p pr-5 --volumes").ok();
    assert_eq!(names(&mesh, "volume ls"), ["pr-4_data", "shop_data"]);
}
