//! Removal, bindings and cascades.

use serde_json::json;

use crate::harness::*;

#[test]
fn a_service_stays_listed_until_its_tasks_have_ended_and_its_name_then_starts_afresh() {
    let mesh = Mesh::of(2);
    let extra = json!({"stop_grace_period": "1m", "deploy": {"replicas": 2}});
    mesh.deploy("v0", "", &extra).ok();
    mesh.deploy("v1", "trap 'await go; mark exit; exit' TERM", &extra).ok();
    let removal = mesh.spawn("rm web");
    until("it is being removed", || mesh.list("ls")[0]["state"] == "removing");
    mesh.run("scale web=3").exits(6).says("being removed");
    mesh.compose(json!({"web": mesh.service("v2", "", json!({}))}));
    let deploy = mesh.spawn("deploy compose.yaml");
    until("the deploy waits", || deploy.printed()[0].contains("to be removed"));
    mesh.dir.write("go", "");
    removal.finish().ok();
    deploy.finish().ok();
    assert!(mesh.when("exit", "v1") < mesh.when("start", "v2"));
    assert_eq!(
        (mesh.versions(), mesh.list("rollout history web").len()),
        (vec!["v2".to_owned()], 1)
    );
}

#[test]
fn a_provider_is_refused_or_outlives_its_consumers_and_their_unbinding() {
    let mesh = Mesh::of(1);
    let note = |event| {
        format!(
            r#"echo "{event} db 1 $$MESH_CONSUMER n0 0" >> $DIR/journal
            echo DB_USER=u$$MESH_BINDING"#
        )
    };
    let bindings = json!({
        "x-mesh": {
            "bindings": {
                "bind": ["sh", "-c", note("bind")],
                "unbind": ["sh", "-c", note("unbind")],
            },
        },
    });
    let consumer = |name| {
        mesh.service(
            name,
            r#"[ -n "$DB_USER" ] || crash"#,
            json!({"restart": "no", "depends_on": ["db"]}),
        )
    };
    mesh.compose(
        json!({"db": mesh.service("db", "", bindings), "a": consumer("a"), "b": consumer("b")}),
    );
    mesh.run("deploy compose.yaml").ok();

    mesh.run("rm a --cascade").ok();
    mesh.run("rm db").exits(6).says("used by app/b").says("--cascade");
    mesh.run("settings set disable-cascading-deletion true").ok();
    mesh.run("rm db --cascade").exits(6).says("disable-cascading-deletion");
    mesh.run("settings set disable-cascading-deletion false").ok();
    mesh.run("rm db --cascade --dry-run").ok().says("app/b: would be removed (--cascade)");
    assert_eq!(mesh.versions(), ["b", "db"]);

    mesh.run("rm db --cascade").ok();
    assert!(
        mesh.when("exit", "b") < mesh.when("unbind", "app/b")
            && mesh.when("unbind", "app/b") < mesh.when("signalled", "db")
    );
    assert!(mesh.list("ls").is_empty());
}

#[test]
fn prune_removes_what_the_file_has_dropped() {
    let mesh = Mesh::of(1);
    mesh.compose(json!({
        "old": mesh.service("old", "", json!({})),
        "web": mesh.service("v1", "", json!({"depends_on": ["old"]})),
    }));
    mesh.run("deploy compose.yaml").ok();
    mesh.compose(json!({"web": mesh.service("v1", "", json!({}))}));
    mesh.run("deploy compose.yaml --prune").ok();
    assert_eq!((mesh.versions(), mesh.marks("start", "v1").len()), (vec!["v1".to_owned()], 1));
}

fn provider(mesh: &Mesh, unbind: &str, on_delete: &str) -> serde_json::Value {
    let bindings = json!({
        "bind": ["sh", "-c", "echo TOKEN=s3cr3t$$MESH_SLOT"],
        "unbind": ["sh", "-c", unbind],
    });
    mesh.service(
        "db",
        "",
        json!({
            "environment": {"DIR": mesh.dir.path("")},
            "x-mesh": {"bindings": bindings, "on_delete": on_delete},
        }),
    )
}

#[test]
fn removing_and_deploying_again_always_works_though_tasks_hold_a_port_and_are_slow_to_exit() {
    let mesh = Mesh::of(1);
    let prelude = r#"mkdir "$here/port" || crash; trap 'sleep 0.3; rmdir "$here/port"; exit' TERM"#;
    for round in 0..10 {
        mesh.deploy(
            &format!("v{round}"),
            prelude,
            &json!({"restart": "no", "ports": [{"published": 8080, "mode": "host"}]}),
        )
        .ok();
        assert_eq!(mesh.list("rollout history web").len(), 1);
        mesh.run(if round % 2 == 0 { "rm web" } else { "rm web --detach" }).ok();
    }
}

#[test]
fn a_failing_unbind_holds_the_provider_visibly_until_it_works_or_is_forced() {
    let mesh = Mesh::of(1);
    for way_out in ["force", "mend"] {
        let db = provider(&mesh, "test -e $$DIR/mend || { echo still in use; exit 9; }", "cascade");
        mesh.compose(
            json!({"db": db, "web": mesh.service("v1", "", json!({"depends_on": ["db"]}))}),
        );
        mesh.run("deploy compose.yaml").ok();
        mesh.run("rm db --detach").ok();
        until("it says why", || mesh.run("why db").stdout.contains("status 9: still in use"));
        mesh.run("why db").ok().says("removal will start once these are unbound: app/web");
        assert_eq!(mesh.versions(), ["db"]);
        mesh.dir.write(way_out, "");
        mesh.run(if way_out == "force" { "rm db --force --detach" } else { "ls" }).ok();
        until("both are gone", || mesh.list("ls").is_empty());
    }
}

#[test]
fn unbind_leaves_a_consumer_in_another_project_running_and_no_listing_shows_the_secret() {
    let mesh = Mesh::of(1);
    mesh.compose(json!({"db": provider(&mesh, "touch $$DIR/unbound", "unbind")}));
    mesh.run("deploy compose.yaml -p shared").ok();
    mesh.deploy("v1", "mark $TOKEN", &json!({"x-mesh": {"binds": ["shared/db"]}})).ok();
    mesh.deploy("v2", "mark $TOKEN", &json!({"x-mesh": {"binds": ["shared/db"]}})).ok();
    assert!(mesh.marks("s3cr3t1", "v2").len() == 1 && !mesh.dir.path("unbound").exists());
    assert_eq!(mesh.json("inspect db")["consumers"][0]["service"], "app/web");
    assert_eq!(mesh.json("inspect web")["providers"][0]["service"], "shared/db");
    for read in ["inspect db", "inspect web", "events", "why web", "why db", "ps"] {
        assert!(!mesh.json(read).to_string().contains("s3cr3t"), "{read}");
    }
    mesh.run("rm -p shared").ok().says("app/web: unbinding from shared/db");
    assert!(mesh.dir.path("unbound").exists() && mesh.versions() == ["v2"]);

    mesh.compose(json!({"db": provider(&mesh, "true", "unbind")}));
    mesh.run("deploy compose.yaml -p shared").ok();
    mesh.deploy("v2", "mark $TOKEN", &json!({"x-mesh": {"binds": ["shared/db"]}})).ok();
    assert_eq!(mesh.marks("start", "v2").len(), 2, "a new binding's output reaches the task");
}

#[test]
fn a_cascade_goes_on_in_order_when_its_supervisors_host_dies_and_spares_the_volume() {
    let mut mesh = Mesh::with(3, "--failure-timeout 3s");
    let on =
        |node: &str| json!({"placement": {"constraints": [format!("node.hostname == {node}")]}});
    // With the others drained, every supervisor starts on n1, and the tasks are pinned elsewhere.
    ["n0", "n2"].iter().for_each(|node| drop(mesh.run(&format!("node drain {node}")).ok()));
    let db = mesh.service(
        "db",
        "touch data/kept",
        json!({"volumes": ["data:data"], "deploy": on("n0")}),
    );
    let web = mesh.service(
        "web",
        "trap 'await go; mark exit; exit' TERM",
        json!({"depends_on": ["db"], "deploy": on("n2"), "stop_grace_period": "2m"}),
    );
    mesh.dir.write(
        "compose.yaml",
        json!({"services": {"db": db, "web": web}, "volumes": {"data": {}}}).to_string(),
    );
    mesh.run("deploy compose.yaml --detach").ok();
    ["n0", "n2"].iter().for_each(|node| drop(mesh.run(&format!("node activate {node}")).ok()));
    mesh.run("deploy compose.yaml").ok();
    assert_eq!(mesh.json("inspect db")["supervisor"]["node"], "n1");

    mesh.run("rm db --cascade --detach").ok();
    mesh.kill_host(1);
    until("a successor has taken over", || mesh.json("inspect db")["supervisor"]["node"] != "n1");
    let repeated = mesh.spawn("rm db --cascade");
    until("it names what it waits for", || repeated.printed()[0].contains("unbound: app/web"));
    mesh.dir.write("go", "");
    repeated.finish().ok();
    assert!(mesh.when("exit", "web") < mesh.when("signalled", "db"));
    assert!(mesh.list("ls").is_empty() && mesh.dir.path("n0/volumes/app_data/kept").exists());
}

#[test]
#[ignore = "needs root, and Debian's postgresql"]
fn the_postgres_example_gives_each_consumer_a_user_and_drops_it_afterwards() {
    let mesh = Mesh::on_hosts(1, "");
    std::fs::set_permissions(
        mesh.dir.path(""),
        std::os::unix::fs::PermissionsExt::from_mode(0o755),
    )
    .unwrap();
    mesh.dir.write("compose.yaml", include_str!("../../examples/bindings/compose.yaml"));
    mesh.dir.write("db.sh", include_str!("../../examples/bindings/db.sh"));
    mesh.run("deploy compose.yaml --timeout 60s").ok();
    let user = |service| {
        format!(
            "binding_{}",
            mesh.json(&format!("inspect {service}"))["providers"][0]["id"].as_str().unwrap()
        )
    };
    let (orders, billing) = (user("orders"), user("billing"));
    mesh.run("logs orders").ok().says(&format!("I am {orders}"));
    mesh.run("logs billing").ok().says(&format!("I am {billing}"));

    mesh.run("rm db").exits(6).says("app/orders").says("app/billing");
    mesh.run("rm billing").ok();
    let home = mesh
        .dir
        .path(&format!("n0/tasks/{}/home", mesh.json("inspect db.1")["id"].as_str().unwrap()));
    let mut psql = std::process::Command::new("psql");
    psql.args(["-U", "postgres", "-p", "5544", "-Atc", "select rolname from pg_roles", "-h"])
        .arg(home);
    assert!(!Running::start(&mut psql).finish().ok().says(&orders).stdout.contains(&billing));
    mesh.run("rm db --cascade").ok();
    assert!(mesh.dir.path("n0/volumes/app_data/pg/PG_VERSION").exists());
}
