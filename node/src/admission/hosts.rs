//! Asking a node to upgrade itself or to reboot its host, if the quorum can do without it.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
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

use super::{Admission, proposal};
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
    let (catalog, node) = check(admission, name, Absence::Reboot).await?;
    let host = status(admission, name).await?;
    host.obstacle.map_or(Ok(()), |why| Err(refusal(&node, why)))?;
    if !host.starts_at_boot {
        let why =
            "its service would not start after a reboot; run `systemctl enable meshnode` there";
        return Err(refusal(&node, why.into()));
    }
    let shutdown = Shutdown { activates: request.activate, has_begun: false };
    let command = Command::Node(node.id, NodeCommand::Reboot(shutdown));
    if request.dry_run {
        return admission.dry_run(&admission.check(&catalog, proposal(command)).await?).await;
    }
    if host.boot_id != request.boot_id {
        return Ok(Changed::default());
    }
    // Recording it first keeps a second command from rebooting another node at the same time.
    let changed = admission.write(|_| Ok(command)).await?;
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
    let (voters, mut up) = (admission.replica.voters(), admission.live_nodes());
    // A node that is being upgraded is about to restart, and needs a quorum to prove itself.
    let others = voters.iter().filter(|it| **it != node.id && up.contains(it));
    let others = others.filter_map(|it| catalog.nodes.get(it));
    let asked = others.filter(|it| it.profile.supports(Feature::Health)).map(async |it| {
        let status = admission.net.ask(it.id, ReadHost {}, CALL_TIMEOUT).await;
        (!status.is_ok_and(|it| !it.is_upgrading)).then_some(it.id)
    });
    join_all(Vec::from_iter(asked)).await.iter().flatten().for_each(|it| _ = up.remove(it));
    hosts::check_absence(&catalog, &node, absence, &voters, &up)?;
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
