//! What the loss of each node would cost.

use std::{collections::BTreeSet, sync::Arc};

use mesh_api::{Check, CheckStatus};
use mesh_core::{
    catalog::{
        Catalog,
        view::{
            risks::{BestCopy, NodeRisk, Recovery, risks},
            standby::failover_advice,
        },
    },
    ids::NodeId,
    text,
};
use mesh_os::clock;

use super::or_ok;
use crate::{agent::standby::read_statuses, net::Net};

/// For one node. The API and the dashboard have them all.
const CONSEQUENCES_SHOWN: usize = 12;

pub async fn assess(net: &Arc<Net>, catalog: &Catalog, voters: &BTreeSet<NodeId>) -> Vec<NodeRisk> {
    let statuses = read_statuses(net, catalog, None).await;
    let ages = statuses.into_iter().filter_map(|(copy, it)| Some((copy, it.age?))).collect();
    risks(catalog, voters, &ages, clock::wall())
}

pub fn examine(catalog: &Catalog, risks: &[NodeRisk]) -> Vec<Check> {
    let behind = catalog.standbys.in_use().filter_map(|set| {
        let volumes = text::list(&set.volumes);
        if catalog.is_out_of_reach(set.home) {
            let home = catalog.node_name(set.home);
            let message =
                format!("volume {volumes} is on lost node {home}, and has not failed over");
            let advice = failover_advice(catalog, set);
            let remedy = advice.first().map_or("bring the node back", String::as_str);
            return Some(Check::problem("standbys", message, remedy));
        }
        let why = set.behind.as_ref()?;

        let message = format!("the standby copies of volume {volumes} are behind: {why}");
        Some(Check::problem(
            "standbys",
            message,
            "give the volume enough nodes that can keep a copy; the copies then catch up",
        ))
    });
    let of_nodes = risks.iter().filter_map(describe).collect();
    let harmless = "the loss of any one node would stop no service, and lose no data";
    behind.chain(or_ok(of_nodes, "loss of a node", harmless)).collect()
}

/// `None` if nothing would stop or be lost.
fn describe(risk: &NodeRisk) -> Option<Check> {
    let stops = risk.stops.iter().map(|it| it.message.clone());
    let mut all = Vec::from_iter(risk.loses.iter().map(|it| it.message.clone()).chain(stops));
    all.first()?;
    let hidden = all.split_off(all.len().min(CONSEQUENCES_SHOWN)).len();
    all.extend((hidden > 0).then(|| format!("and {hidden} more")));
    all.extend(risk.loses_quorum.then(|| "the mesh would have no quorum".into()));
    let (subject, message) = (format!("loss of {}", risk.node), all.join("; "));
    if !risk.is_single_point_of_failure() {
        return Some(Check { subject, status: CheckStatus::Ok, message, remedy: None });
    }
    let remedy = if risk.loses_quorum {
        "use at least three running nodes, and keep backups"
    } else if risk.loses.iter().any(|it| it.best_copy != BestCopy::Standby) {
        "keep backups, and keep the data in a volume with `x-mesh: {standby: {max_loss: 1m}}` \
         whose services can run on another node"
    } else if risk.stops.iter().any(|it| it.recovery == Recovery::ManualFailover) {
        "to fail over with no person, give the volume's `standby` a `max_loss` that its copy meets"
    } else {
        "let these services run on another node too; check their constraints and `reschedule`"
    };
    Some(Check::warning(&subject, message, remedy))
}
