//! Moving over from Swarm, by the steps of docs/swarm.md.

use serde_json::json;

use crate::harness::*;

#[test]
#[ignore = "needs root and Docker"]
fn a_stack_moves_over_with_its_volume_and_its_secret() {
    let mesh = Mesh::with_engines(2, "");
    mesh.form_swarm("");
    let write_file = |constraints: &[&str]| {
        let script =
            "trap exit TERM; echo $$(cat /run/secrets/key) >>/data/starts; sleep 3600 & wait";
        let db = json!({
            "image": BUSYBOX,
            "command": ["sh", "-c", script],
            "volumes": ["data:/data"],
            "secrets": ["key"],
            // Swarm's other mode needs IPVS, which not every kernel has.
            "deploy": {"endpoint_mode": "dnsrr", "placement": {"constraints": constraints}},
        });
        let file = json!({
            "version": "3.8",
            "services": {"db": db},
            "volumes": {"data": {}},
            "secrets": {"key": {"external": true}},
        });
        mesh.dir.write("stack.yaml", file.to_string());
    };
    write_file(&[]);
    mesh.dir.write("key", "hunter2");
    mesh.docker(0, "secret create key key").ok();
    mesh.docker(0, "stack deploy --resolve-image never -c stack.yaml shop").ok();
    let (host, container) = eventually("Swarm runs it", || {
        let (host, container) = (0..2).find_map(|it| Some((it, mesh.containers(it).pop()?)))?;
        let starts = mesh.docker(host, &format!("exec {container} cat /data/starts"));
        (starts.stdout == "hunter2\n").then_some((host, container))
    });
    let stale = format!("run --rm --network none -v shop_data:/data {BUSYBOX} touch /data/starts");
    mesh.docker(1 - host, &stale).ok();

    let secret = mesh.docker(host, &format!("exec {container} cat /run/secrets/key")).ok().stdout;
    mesh.dir.write("copied", secret);
    mesh.run("secret set key copied").ok();
    mesh.run("deploy -p shop stack.yaml --dry-run")
        .exits(6)
        .says("several nodes have a volume shop_data");
    write_file(&[&format!("node.hostname == n{host}")]);
    mesh.docker(0, "stack rm shop").ok();
    until("Swarm has stopped it", || mesh.containers(host).is_empty());
    mesh.run("deploy -p shop stack.yaml").ok();
    until("it has started on the old data", || {
        mesh.exec("db", "cat /data/starts").stdout == "hunter2\nhunter2\n"
    });

    let running = mesh.containers(host);
    mesh.docker(host, "swarm leave --force").ok();
    assert_eq!(mesh.containers(host), running);
}
