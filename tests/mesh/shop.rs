//! `examples/shop` on three hosts, under load from a real HTTP client.

use nix::sys::signal::Signal;

use crate::harness::*;

const EXAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/shop");

fn deploy(mesh: &Mesh, edition: &str) -> Finished {
    let mut command = mesh.dir.command("deploy -p shop");
    command.arg(format!("{EXAMPLE}/compose.yaml")).env("EDITION", edition);
    Running::start(command.env("MESHNODE_SOCKET", mesh.socket(mesh.via))).finish()
}

fn get(mesh: &Mesh, host: usize) -> Finished {
    mesh.shell(
        host,
        &format!(
            "curl -fsSk -m 5 --connect-to ::{}: https://shop.localhost/",
            Network::address(host)
        ),
    )
}

/// wrk on each of `hosts`, through that host's ingress, for as long as `work` takes.
fn under_load(mesh: &Mesh, hosts: &[usize], work: impl FnOnce()) {
    let start = |host: &usize| {
        let script = format!(
            "exec wrk -t 1 -c 1 -d 1h --timeout 30s -H 'Host: shop.localhost' https://{}/",
            Network::address(*host)
        );
        // One keeps its connection, as a browser does.
        let script = if *host == hosts[0] { script } else { script + " -H 'Connection: close'" };
        Running::start(&mut mesh.on_host(*host, &script))
    };
    let clients: Vec<_> = hosts.iter().map(start).collect();
    work();
    for client in clients {
        signal(client.pid(), Signal::SIGINT);
        let report = client.finish().ok().stdout;
        let requests: u32 = report
            .split(" requests in")
            .next()
            .unwrap()
            .rsplit(' ')
            .next()
            .unwrap()
            .parse()
            .unwrap();
        assert!(
            requests > 10 && !report.contains("Socket errors") && !report.contains("Non-2xx"),
            "{report}"
        );
    }
}

#[test]
#[ignore = "needs root, Docker, wrk, and Debian's nginx, Redis and PostgreSQL"]
fn no_request_fails_through_an_update_a_rollback_and_a_drain_and_a_dead_host_is_routed_round() {
    let mut mesh = Mesh::with_engines(3, "");
    mesh.make_shop_images();
    deploy(&mesh, "first").ok();
    get(&mesh, 0).ok().says("first edition").says("tea for visitor");
    let node_of = |mesh: &Mesh, slot: &str| number(&mesh.json(&format!("inspect {slot}"))["node"]);
    let stateful = [mesh.primary_host(), node_of(&mesh, "cache.1")];
    let spare = (0..3).find(|node| !stateful.contains(node)).unwrap();

    under_load(&mesh, &[0, 1, 2], || {
        deploy(&mesh, "second").ok();
        get(&mesh, 1).ok().says("second edition");
        mesh.run("rollout undo app").ok();
        get(&mesh, 2).ok().says("first edition");
        mesh.run("rollout restart proxy").ok();
        // The database's replica has no other node to go to.
        mesh.run(&format!("node drain n{spare}")).exits(4).says("shop/db stays");
    });
    mesh.run(&format!("node activate n{spare}")).ok();
    mesh.run("scale proxy=3").ok();
    mesh.run("rebalance app").ok();
    assert_eq!(mesh.containers(spare).len(), 3);

    mesh.network().cut(spare);
    mesh.kill_host(spare);
    let survivors: Vec<_> = (0..3).filter(|node| *node != spare).collect();
    for node in &survivors {
        mesh.via = *node;
        until("it is suspected", || mesh.node(spare)["state"] != "alive");
    }
    for node in survivors.iter().cycle().take(12) {
        get(&mesh, *node).ok().says("tea");
    }
}
