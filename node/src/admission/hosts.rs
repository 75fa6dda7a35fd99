//! Asking a node to upgrade itself or to reboot its host, if the quorum can do without it.

use std::{sync::Arc, time::Duration};

use mesh_api::{Changed, Failure, FailureKind, HostStatus, RebootNode, UpgradeNode};
use mesh_core::{
    catalog::{
        Catalog, Command, NodeCommand,
        view::hosts::{self, Absence},
    },
    codec::Feature,
    model::{Node, Shutdown},
};
use mesh_image::TRANSFER_TIMEOUT;
use mesh_wire::peer::{Call, ReadHost, RebootHost, UpgradeHost};

use super::Admission;
use crate::catalog::write_deadline;

/// A node reads its whole binary for its first answer.
const CALL_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn status(admission: &Admission, name: &str) -> Result<HostStatus, Failure> {
    let catalog = admission.replica.catalog();
    let node = catalog.find_node(name)?;
    hosts::check_reachable(node)?;
    let status = admission.net.ask(node.id, ReadHost {}, CALL_TIMEOUT).await;
    status.map_err(|error| error.context(format!("node {}", node.name())).into())
}

pub async fn upgrade(
    admission: &Admission,
    name: &str,
    request: UpgradeNode,
) -> Result<Changed, Failure> {
    let (catalog, node) = check(admission, name, Absence::Restart).await?;
    // An upgrade must not raise the format, or the node could not go back.
    if catalog.has(Feature::Health) {
        admission.write(|_| Ok(Command::Node(node.id, NodeCommand::Upgrade(())))).await?;
    }
    let patience = Duration::from_secs(request.patience_seconds.into());
    let call = UpgradeHost { program: request.program, patience };
    order(admission, &node, call, TRANSFER_TIMEOUT).await.map(|()| Changed::default())
}

pub async fn reboot(
    admission: &Admission,
    name: &str,
    request: RebootNode,
) -> Result<Changed, Failure> {
    let (_, node) = check(admission, name, Absence::Reboot).await?;
    let host = status(admission, name).await?;
    host.obstacle.map_or(Ok(()), |why| Err(refusal(&node, why)))?;
    if request.dry_run || host.boot_id != request.boot_id {
        return Ok(Changed::default());
    }
    // Recording it first keeps a second command from rebooting another node at the same time.
    let shutdown = Shutdown { activates: request.activate };
    let changed =
        admission.write(|_| Ok(Command::Node(node.id, NodeCommand::Reboot(shutdown)))).await?;
    let call = RebootHost { boot_id: request.boot_id };
    order(admission, &node, call, CALL_TIMEOUT).await.map(|()| changed)
}

async fn check(
    admission: &Admission,
    name: &str,
    absence: Absence,
) -> Result<(Arc<Catalog>, Arc<Node>), Failure> {
    let catalog = admission.replica.fresh(write_deadline()).await?;
    let node = catalog.find_node(name)?.clone();
    hosts::check_absence(
        &catalog,
        &node,
        absence,
        &admission.replica.voters(),
        &admission.live_nodes(),
    )?;
    Ok((catalog, node))
}

async fn order(
    admission: &Admission,
    node: &Node,
    call: impl Call<Reply = Result<(), String>>,
    limit: Duration,
) -> Result<(), Failure> {
    let answer = admission.net.call(node.id, call, limit).await.map_err(|error| {
        FailureKind::OutcomeUnknown
            .because(format!("node {} did not answer: {error:#}", node.name()))
    });
    answer?.map_err(|why| refusal(node, why))
}

fn refusal(node: &Node, why: String) -> Failure {
    FailureKind::Refused.because(format!("node {}: {why}", node.name()))
}
