//! Stops a credential from publishing a port that another program on a host listens on. The mesh
//! would keep trying to open that port, and would take it over when the program restarts.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::join_all;
use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::view::ports::ports_opened_since,
    ids::NodeId,
    model::{Credential, Grant, Node, Port},
};

use super::{change::Change, facts};
use crate::{catalog::write_deadline, net::Net};

pub async fn check(
    net: &Arc<Net>,
    live: &BTreeSet<NodeId>,
    credential: &Credential,
    change: &Change,
) -> Result<(), Failure> {
    // Only a command that creates or restores a revision can open a port.
    if credential.is_granted(Grant::Privileges)
        || !change.proposal.command.stores_data()
        || first_port_in_use(net, change).await?.is_none()
    {
        return Ok(());
    }
    // A gateway may still hold the port of a service that was just removed.
    facts::until_routed(net, live, change.before.index, write_deadline()).await;
    let Some((node, port)) = first_port_in_use(net, change).await? else { return Ok(()) };
    Err(Failure::from(credential.refusal(format_args!(
        "publish port {}/{}: another program listens on it on node {}; choose another port",
        port.published.unwrap_or_default(),
        port.protocol,
        node.name()
    ))))
}

async fn first_port_in_use<'a>(
    net: &Arc<Net>,
    change: &'a Change,
) -> Result<Option<(&'a Node, Port)>, Failure> {
    let nodes = Vec::from_iter(change.before.nodes.values().filter(|it| !it.is_lost()));
    let asking = nodes.iter().map(|node| {
        facts::ports_in_use(net, node, ports_opened_since(change.after(), &change.before, node))
    });
    let (answers, mut silent) = (join_all(Vec::from_iter(asking)).await, None);
    for (node, answer) in nodes.into_iter().zip(answers) {
        match answer.map(|mut in_use| in_use.pop_first()) {
            Some(Some(port)) => return Ok(Some((node, port))),
            Some(None) => {}
            None => silent = Some(node.name()),
        }
    }
    silent.map_or(Ok(None), |node| {
        Err(FailureKind::Refused.because(format!(
            "node {node} did not say whether the new ports are free on its host. Nothing was \
             changed; try again when that node is back, or is listed as lost"
        )))
    })
}
