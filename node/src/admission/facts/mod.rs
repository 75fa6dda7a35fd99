//! Asking the nodes what the catalog does not know.

pub mod copies;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::future::join_all;
use mesh_core::{
    codec::Feature,
    ids::{Index, NodeId},
    model::{Image, Login, Node, Port},
};
use mesh_wire::peer::{FindPortsInUse, Inventory, ResolveImage, Settle, TakeInventory};
use tokio::time::{Instant, timeout_at};

use crate::net::Net;

pub const INVENTORY_TIMEOUT: Duration = Duration::from_secs(2);
const REGISTRY_TIMEOUT: Duration = Duration::from_secs(10);
const ROUTING_TIMEOUT: Duration = Duration::from_secs(1);

/// The call that asks for nothing, to be filled in with `..nothing()`.
pub fn nothing() -> TakeInventory {
    let (images, volumes, directories, paths, ports) = Default::default();
    TakeInventory { images, volumes, directories, paths, ports }
}

/// None if the node does not answer.
pub async fn inventory(net: &Arc<Net>, node: NodeId, call: TakeInventory) -> Option<Inventory> {
    let TakeInventory { images, volumes, directories, paths, ports } = &call;
    if [images, volumes, directories, paths].iter().all(|it| it.is_empty()) && ports.is_empty() {
        return Some(Inventory::default());
    }
    net.ask(node, call, INVENTORY_TIMEOUT).await.ok()
}

/// Asks all the nodes at once, and leaves out those that do not answer.
pub async fn inventories(
    net: &Arc<Net>,
    calls: Vec<(NodeId, TakeInventory)>,
) -> Vec<(NodeId, Inventory)> {
    let ask = async |(node, call)| Some((node, inventory(net, node, call).await?));
    join_all(calls.into_iter().map(ask)).await.into_iter().flatten().collect()
}

/// Those of `ports` that a program listens on. None if the node does not answer.
pub async fn ports_in_use(
    net: &Arc<Net>,
    node: &Node,
    ports: BTreeSet<Port>,
) -> Option<BTreeSet<Port>> {
    if node.profile.supports(Feature::ProjectIsolation) && !ports.is_empty() {
        return net.call(node.id, FindPortsInUse { ports }, INVENTORY_TIMEOUT).await.ok();
    }
    inventory(net, node.id, TakeInventory { ports, ..nothing() }).await.map(taken_ports)
}

/// Version 0.2 sends only an error's text, which ends in its number. Other errors are no obstacle:
/// the port's address may belong to another host.
fn taken_ports(inventory: Inventory) -> BTreeSet<Port> {
    let in_use = format!("(os error {})", nix::errno::Errno::EADDRINUSE as i32);
    let taken = inventory.unusable_ports.into_iter().filter(|(_, why)| why.ends_with(&in_use));
    taken.map(|(port, _)| port).collect()
}

/// Asks the image's registry for its digest, through the container engine of `asker`.
pub async fn registry_digest(
    net: &Arc<Net>,
    asker: Option<NodeId>,
    image: Image,
    login: Option<Login>,
) -> Result<String> {
    let asker = asker.context("no node has a container engine")?;
    net.ask(asker, ResolveImage { image, login }, REGISTRY_TIMEOUT).await
}

/// Waits briefly for the routes of `nodes` to reflect the catalog at `index`.
pub async fn until_routed(
    net: &Arc<Net>,
    nodes: &BTreeSet<NodeId>,
    index: Index,
    deadline: Instant,
) {
    let calls = nodes.iter().map(|node| net.call(*node, Settle { index }, ROUTING_TIMEOUT));
    let _ = timeout_at(deadline, join_all(Vec::from_iter(calls))).await;
}

#[cfg(test)]
mod tests {
    use mesh_core::model::{PortMode, Protocol};
    use nix::errno::Errno;

    use super::*;

    #[test]
    fn a_port_that_a_node_of_0_2_cannot_open_is_in_use_only_if_its_error_says_so() {
        let (protocol, mode) = (Protocol::Tcp, PortMode::Ingress);
        let port = |it| Port { published: Some(it), target: 80, protocol, host_ip: None, mode };
        let errors = [(1, Errno::EADDRNOTAVAIL), (2, Errno::EADDRINUSE), (3, Errno::EACCES)];
        let unusable = errors.map(|(it, why)| (port(it), std::io::Error::from(why).to_string()));
        let inventory = Inventory { unusable_ports: unusable.into(), ..Inventory::default() };
        assert_eq!(taken_ports(inventory), [port(2)].into());
    }
}
