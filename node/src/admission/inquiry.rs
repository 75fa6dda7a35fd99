//! Asking a node what it has, and a registry through a node.

use std::{sync::Arc, time::Duration};

use mesh_core::{
    ids::NodeId,
    model::{Image, Login},
};
use mesh_wire::peer::{Inventory, ResolveImage, TakeInventory};

use crate::net::Net;

pub(super) const INVENTORY_TIMEOUT: Duration = Duration::from_secs(2);
const REGISTRY_TIMEOUT: Duration = Duration::from_secs(10);

pub(super) async fn take_inventory(
    net: &Arc<Net>,
    node: NodeId,
    call: TakeInventory,
) -> Option<(NodeId, Inventory)> {
    let TakeInventory { images, volumes, directories, paths, ports } = &call;
    if [images, volumes, directories, paths].iter().all(|it| it.is_empty()) && ports.is_empty() {
        return Some((node, Inventory::default()));
    }
    Some((node, net.call(node, call, INVENTORY_TIMEOUT).await.ok()?.ok()?))
}

pub(super) async fn resolve(
    net: &Arc<Net>,
    asker: Option<NodeId>,
    image: Image,
    login: Option<Login>,
) -> Result<String, String> {
    let asker = asker.ok_or("no node has a container engine to ask it with")?;
    let answer = net.call(asker, ResolveImage { image, login }, REGISTRY_TIMEOUT).await;
    answer.unwrap_or_else(|error| Err(format!("{error:#}")))
}
