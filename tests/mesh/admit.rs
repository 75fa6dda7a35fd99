//! The `admit` hook.

use serde_json::json;

use crate::harness::*;

#[test]
fn it_covers_every_change_to_a_service_and_can_always_be_replaced() {
    let mesh = Mesh::of(2);
    let extra = json!({"environment": {"PASSWORD": "hunter2"}});
    ["v1", "v2"].iter().for_each(|version| _ = mesh.deploy(version, "", &extra).ok());
    mesh.dir.write(
        "deny.wasm",
        wasi::answering(json!({"action": "deny", "reason": "not on a Friday"})),
    );
    mesh.run("policy add friday deny.wasm").ok();
    mesh.run("policy default admit friday").ok();
    mesh.run("deploy compose.yaml").ok().says("unchanged");
    mesh.compose(json!({"web": mesh.service("v3", "", extra)}));
    for command in [
        "deploy compose.yaml --dry-run",
        "rm web --dry-run",
        "scale web=3",
        "rollout undo web",
        "rollout restart web",
        "rm web --force",
        "deploy compose.yaml",
    ] {
        let refused = mesh.run(command).exits(6);
        assert!(refused.stderr.contains("app/web: not on a Friday"), "{command}: {refused:?}");
    }
    assert_eq!(mesh.versions(), ["v2"]);

    let why = mesh.json("why web");
    let question = &why["decisions"].as_array().unwrap().last().unwrap()["question"];
    let user = nix::unistd::User::from_uid(nix::unistd::geteuid()).unwrap().unwrap().name;
    assert!(
        question["actor"] == format!("{user}@n0") && question["changes"] == json!(["command"]),
        "{question}"
    );
    assert!(
        question["before"]["environment"] == json!(["PASSWORD"])
            && !why.to_string().contains("hunter2")
    );

    mesh.dir.write("trap.wasm", wasi::command("unreachable", ""));
    mesh.run("policy add friday trap.wasm").ok();
    mesh.run("scale web=2").exits(6).says("policy friday failed");
    mesh.dir
        .write("warn.wasm", wasi::answering(json!({"action": "warn", "reason": "it is Friday"})));
    mesh.run("policy add friday warn.wasm").ok();
    mesh.run("deploy compose.yaml --dry-run").ok().says("warning: app/web: it is Friday");
    mesh.run("scale web=2").ok().says("warning: app/web: it is Friday");
    mesh.run("policy default admit builtin").ok();
    assert_eq!(mesh.run("deploy compose.yaml").ok().stderr, "");
}

#[test]
fn restricted_denies_privileges_host_mounts_and_unpinned_images() {
    let scratch = Scratch::new();
    let device = json!({"driver_opts": {"type": "none", "o": "bind", "device": "/etc"}});
    for (keys, complaint) in [
        (
            json!({
                "cap_drop": ["ALL"],
                "privileged": false,
                "security_opt": ["no-new-privileges:true"],
                "volumes": ["data:/a"],
            }),
            None,
        ),
        (json!({"privileged": true}), Some("`privileged`")),
        (json!({"cap_add": ["SYS_ADMIN"]}), Some("`cap_add`")),
        (json!({"pid": "host"}), Some("`pid`")),
        (json!({"network_mode": "host"}), Some("`network_mode`")),
        (json!({"security_opt": ["apparmor=unconfined"]}), Some("`security_opt`")),
        (
            json!({"volumes": ["/var/run/docker.sock:/s:ro"]}),
            Some("the host path /var/run/docker.sock"),
        ),
        (json!({"volumes": ["etc:/a"]}), Some("the host path /etc")),
        (json!({"image": "shop"}), Some("is not pinned")),
    ] {
        let mut web = json!({"image": "shop:1"});
        overlay(&mut web, keys);
        scratch.write(
            "compose.yaml",
            json!({"services": {"web": web}, "volumes": {"data": {}, "etc": device}}).to_string(),
        );
        let outcome = complaint.map_or("completed", |_| "denied");
        let simulate = format!(
            "policy simulate compose.yaml --scenario good --default admit=restricted --expect \
             {outcome}"
        );
        Running::start(&mut scratch.command(&simulate))
            .finish()
            .ok()
            .says(complaint.unwrap_or("allow"));
    }
}
