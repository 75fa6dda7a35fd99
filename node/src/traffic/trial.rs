//! Testing the tunnel between nodes, and turning encryption on once it works between all of them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use mesh_core::{
    catalog::{Catalog, Command, Setting},
    codec::Feature,
    ids::NodeId,
    model::{Node, WIREGUARD_PORT},
    routes::{TURN_OFF, is_ready_for_encryption, spans_hosts},
    text,
};
use mesh_wire::peer::{PrepareTunnel, ProbeTunnel};
use tokio::time::sleep;

use super::tunnel::LINK;
use crate::{catalog::Replica, net::Net};

/// The probe timeout while a user waits.
pub const SHORT: Duration = Duration::from_secs(2);
/// WireGuard repeats a lost handshake after 5 s.
const LONG: Duration = Duration::from_secs(7);
const CALL_TIMEOUT: Duration = Duration::from_secs(4);
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(15);
const PEERS_OF_NEWCOMER: usize = 3;
const FAILURES_SHOWN: usize = 5;

pub fn remedy() -> String {
    format!(
        "open UDP port {WIREGUARD_PORT} between the hosts, and have their firewalls accept what \
         arrives on the interface {LINK}"
    )
}

/// The nodes that can take part in a test.
pub fn candidates(catalog: &Catalog) -> Vec<&Node> {
    let can = |it: &&Node| {
        it.profile.underlay.is_some() && it.profile.supports(Feature::DefaultEncryption)
    };
    catalog.nodes.values().map(|it| &**it).filter(can).collect()
}

/// Has `nodes` bring their tunnels up, and each of them, or only `prober`, probe all the others.
/// Returns the first few failures.
pub async fn run(
    net: &Arc<Net>,
    catalog: &Catalog,
    nodes: &[&Node],
    prober: Option<NodeId>,
    limit: Duration,
) -> Vec<String> {
    if nodes.len() < 2 {
        return Vec::new();
    }
    let (mut failures, mut ready, mut ports) = (Vec::new(), Vec::new(), BTreeMap::new());
    let prepare =
        |node: &&Node| net.ask(node.id, PrepareTunnel { index: catalog.index }, CALL_TIMEOUT);
    let prepared = join_all(Vec::from_iter(nodes.iter().map(prepare))).await;
    for (node, reply) in nodes.iter().zip(prepared) {
        match reply {
            Ok(port) => {
                ports.insert(node.profile.address.ip(), port);
                ready.extend(prober.is_none_or(|it| it == node.id).then_some(*node));
            }
            Err(why) => failures.push(format!("{} cannot set up its tunnel: {why:#}", node.name())),
        }
    }
    let probe = |node: &&Node| {
        let call = ProbeTunnel { ports: ports.clone(), patience: limit };
        net.ask(node.id, call, limit + CALL_TIMEOUT)
    };
    let probed = join_all(Vec::from_iter(ready.iter().map(probe))).await;
    for (node, reply) in ready.iter().zip(probed) {
        match reply {
            Ok(silent) if silent.is_empty() => {}
            Ok(silent) => {
                let silent = nodes.iter().filter(|it| silent.contains(&it.profile.address.ip()));
                let silent = text::list(silent.map(|it| it.name()));
                failures.push(format!("{} cannot reach {silent} through the tunnel", node.name()));
            }
            Err(why) => failures.push(format!("{} cannot test its tunnel: {why:#}", node.name())),
        }
    }
    failures.truncate(FAILURES_SHOWN);
    failures
}

/// Runs on the leader of a mesh that was created before encryption was the default.
pub async fn encrypt_when_ready(replica: Arc<Replica>, net: Arc<Net>) {
    let (mut catalogs, mut pause, mut logged) = (replica.subscribe(), FIRST_PAUSE, Vec::new());
    while replica.until_leading().await {
        let catalog = catalogs.borrow_and_update().catalog.clone();
        if !is_ready_for_encryption(&catalog) {
            pause = FIRST_PAUSE;
            let _ = catalogs.changed().await;
            continue;
        }
        let nodes = if spans_hosts(&catalog) { candidates(&catalog) } else { Vec::new() };
        let failures = run(&net, &catalog, &nodes, None, LONG).await;
        if failures.is_empty() {
            let setting = Setting::EncryptByDefault { tested_at: catalog.index };
            let _ = replica.write(Command::Set(setting)).await;
        } else if failures != logged {
            tracing::warn!("traffic is not encrypted yet: {}; {}", failures.join("; "), remedy());
            logged = failures;
        }
        sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

/// For a node that has just joined. Only a test reveals a firewall between the hosts.
pub async fn check_newcomer(replica: Arc<Replica>, net: Arc<Net>) {
    let _ = replica.registered.subscribe().wait_for(|it| *it).await;
    let catalog = replica.catalog();
    let (own, mut nodes): (Vec<_>, Vec<_>) =
        candidates(&catalog).into_iter().partition(|it| it.id == net.me);
    if own.is_empty() || !catalog.encrypts_traffic() {
        return;
    }
    nodes.retain(|it| !it.is_lost() && it.profile.address.ip() != net.address.ip());
    nodes.truncate(PEERS_OF_NEWCOMER);
    let failures = run(&net, &catalog, &[own, nodes].concat(), Some(net.me), LONG).await;
    if !failures.is_empty() {
        tracing::error!(
            "the mesh encrypts the traffic between its hosts, and {}. To get traffic through, {}; \
             or, {TURN_OFF}",
            failures.join("; "),
            remedy()
        );
    }
}
