//! Keeping a credential from the ports of the hosts' own programs. The mesh would keep trying to open
//! such a port, and get it when its owner restarts.

use std::collections::BTreeSet;

use futures::future::join_all;
use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Proposal},
    ids::NodeId,
    model::{Grant, Port},
};
use mesh_wire::peer::TakeInventory;
use nix::errno::Errno;

use super::{Admission, inquiry::take_inventory};
use crate::catalog::write_deadline;

impl Admission {
    pub(super) async fn check_host_ports(
        &self,
        catalog: &Catalog,
        proposal: &Proposal,
    ) -> Result<(), Failure> {
        let credential = self.holder.as_ref().map(|it| &it.credential);
        let Some(credential) = credential.filter(|it| !it.is_granted(Grant::Privileges)) else {
            return Ok(());
        };
        // Only a new or an earlier revision can bring a port.
        if !proposal.command.stores_data() {
            return Ok(());
        }
        let (after, _) = catalog.preview(proposal)?;
        if self.first_port_in_use(catalog, &after).await?.is_none() {
            return Ok(());
        }
        // A gateway may have yet to close the port of a service that was just removed.
        self.until_routed(catalog.index, write_deadline()).await;
        let Some((node, port)) = self.first_port_in_use(catalog, &after).await? else {
            return Ok(());
        };
        Err(Failure::from(credential.refusal(format_args!(
            "publish port {}/{}: another program listens on it on node {}; choose another port",
            port.published.unwrap_or_default(),
            port.protocol,
            catalog.node_name(node)
        ))))
    }

    async fn first_port_in_use(
        &self,
        before: &Catalog,
        after: &Catalog,
    ) -> Result<Option<(NodeId, Port)>, Failure> {
        let nodes = before.nodes.values().filter(|it| !it.is_lost());
        let asking = nodes.map(|it| self.port_in_use(it.id, after.ports_opened_since(before, it)));
        let mut silent = None;
        for answer in join_all(Vec::from_iter(asking)).await {
            match answer {
                Ok(None) => {}
                Ok(taken) => return Ok(taken),
                Err(node) => silent = Some(node),
            }
        }
        silent.map_or(Ok(None), |node| {
            Err(FailureKind::Refused.because(format!(
                "node {} did not say whether the new ports are free on its host. Nothing was \
                 changed; try again once that node is back, or is listed as lost",
                before.node_name(node)
            )))
        })
    }

    /// Fails with `node` if that gives no answer.
    async fn port_in_use(
        &self,
        node: NodeId,
        ports: BTreeSet<Port>,
    ) -> Result<Option<(NodeId, Port)>, NodeId> {
        let ([images, volumes, directories, paths], ports) =
            (Default::default(), ports.into_iter().collect());
        let call = TakeInventory { images, volumes, directories, paths, ports };
        let (_, inventory) = take_inventory(&self.net, node, call).await.ok_or(node)?;
        // A node passes on only the error's text, which ends in its number. Other errors are no
        // obstacle: an address may well be of one host alone.
        let in_use = format!("(os error {})", Errno::EADDRINUSE as i32);
        let taken = inventory.unusable_ports.into_iter().find(|(_, why)| why.ends_with(&in_use));
        Ok(taken.map(|(port, _)| (node, port)))
    }
}
