//! Checks that traffic between hosts is encrypted, and that only members can reach tasks' ports.

use std::{collections::BTreeSet, sync::Arc};

use mesh_api::Check;
use mesh_core::{
    catalog::Catalog,
    ids::NodeId,
    model::WIREGUARD_PORT,
    routes::{
        TUNNEL_NEEDS, TURN_OFF, Unencrypted, nodes_without_encryption, spans_hosts, why_unencrypted,
    },
    text,
};

use super::or_ok;
use crate::{
    net::Net,
    traffic::{Exposure, Router, trial},
};

const SUBJECT: &str = "encryption";

/// What the catalog alone shows to be wrong.
pub fn of_mesh(catalog: &Catalog) -> Vec<Check> {
    let clear =
        why_unencrypted(catalog).map(|it| Check::warning(SUBJECT, it.message(), &it.remedy()));
    let unable = text::list(nodes_without_encryption(catalog).map(|it| it.name()));
    let unable = (!unable.is_empty()).then(|| {
        let message =
            format!("{unable} cannot encrypt, so no traffic passes between there and other hosts");
        Check::warning(SUBJECT, message, &format!("give every node {TUNNEL_NEEDS}; or, {TURN_OFF}"))
    });
    clear.into_iter().chain(unable).collect()
}

/// `alive` are the other nodes that answer.
pub async fn examine(
    net: &Arc<Net>,
    catalog: &Catalog,
    router: &Router,
    alive: &BTreeSet<NodeId>,
) -> Vec<Check> {
    if !spans_hosts(catalog) {
        return or_ok(Vec::new(), SUBJECT, "no service's traffic leaves this host");
    }
    let mut findings = of_mesh(catalog);
    let mut nodes = trial::candidates(catalog);
    if why_unencrypted(catalog) == Some(Unencrypted::Untested) {
        let failures = trial::run(net, catalog, &nodes, None, trial::SHORT).await;
        findings
            .extend(failures.into_iter().map(|it| Check::warning(SUBJECT, it, &trial::remedy())));
    }
    if !catalog.encrypts_traffic() {
        return findings;
    }
    router.settle().await;
    let missing = router.missing_from_tunnel().await;
    if let Some(why) = router.tunnel_failure() {
        let remedy = format!(
            "run meshnode as root, on a kernel with WireGuard or TUN, with UDP port \
             {WIREGUARD_PORT} free; or, {TURN_OFF}"
        );
        let problem = format!("cannot encrypt, so no traffic goes to other hosts: {why}");
        findings.push(Check::problem(SUBJECT, problem, &remedy));
    } else if !missing.is_empty() {
        let problem = format!("the kernel lacks the tunnel's {}", text::list(missing));
        let remedy = "check that nftables is installed, and stop any program that keeps deleting \
                      routing rules or firewall tables; the node's log says more";
        findings.push(Check::problem(SUBJECT, problem, remedy));
    } else if router.name_server().is_none() && nodes.iter().any(|it| it.id == net.me) {
        // With containers, the checks of the links send packets through the tunnel.
        nodes.retain(|it| it.id == net.me || alive.contains(&it.id));
        let failures = trial::run(net, catalog, &nodes, Some(net.me), trial::SHORT).await;
        findings
            .extend(failures.into_iter().map(|it| Check::problem(SUBJECT, it, &trial::remedy())));
    }
    or_ok(findings, SUBJECT, "no service's traffic leaves this host in the clear")
}

pub fn task_ports(router: &Router) -> Vec<Check> {
    const SUBJECT: &str = "task ports";
    let finding = router.task_ports.exposure().map(|it| match it {
        Exposure::Failed(_) => Check::problem(SUBJECT, it.message(), it.remedy()),
        _ => Check::warning(SUBJECT, it.message(), it.remedy()),
    });
    or_ok(Vec::from_iter(finding), SUBJECT, "only members can reach the tasks' unpublished ports")
}
