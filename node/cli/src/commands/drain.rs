//! What `node drain` and `node reboot` share.

use std::collections::BTreeMap;

use anyhow::Result;
use mesh_api::client::{Client, escape};
use mesh_core::{
    model::TaskState,
    status::{DrainAction, DrainStep, ServiceStatus, TaskStatus},
};

use super::volume;
use crate::{exit::Exit, wait::Waiter};

/// Call before the drain, or a task that is allowed to leave its data behind would do so.
pub async fn move_volumes(client: &Client, node: &str, waiter: &mut Waiter) -> Result<Exit> {
    // Each move is planned after the last one, which used up some capacity.
    while let Some((volume, to)) =
        preview(client, node).await?.into_iter().find_map(|it| it.volume.zip(it.node))
    {
        match volume::move_volume(client, &volume, &to, waiter).await? {
            Exit::Done => {}
            exit => return Ok(exit),
        }
    }
    Ok(Exit::Done)
}

pub async fn preview(client: &Client, node: &str) -> Result<Vec<DrainStep>> {
    client.get(&format!("drains/{}", escape(node))).await
}

pub fn describe(step: &DrainStep) -> String {
    let (node, reason) =
        (step.node.as_deref().unwrap_or_default(), step.reason.as_deref().unwrap_or_default());
    let fate = match (step.action, &step.volume) {
        (DrainAction::Move, None) => format!("would be relocated to {node}"),
        (DrainAction::Move, Some(volume)) => format!(
            "would be relocated to {node} without its volume {volume}, unless you drain with \
             --move-volumes"
        ),
        (DrainAction::Stop, _) => "would stop".into(),
        (DrainAction::Finish, _) => "would be left to finish".into(),
        (DrainAction::Stay, None) => format!("would stay: {reason}"),
        (DrainAction::Stay, Some(volume)) => format!(
            "stays with its data; run `meshnode volume move {volume} {node}`, or drain with \
             --move-volumes"
        ),
    };
    let first = if step.hands_over { "would hand over to a replica, and then " } else { "" };
    format!("{}/{}.{}: {first}{fate}", step.project, step.service, step.slot)
}

/// The status of each service that `tasks` belong to, by name.
pub async fn statuses_of(
    client: &Client,
    tasks: &[TaskStatus],
) -> Result<BTreeMap<String, ServiceStatus>> {
    let mut statuses = BTreeMap::new();
    for name in tasks.iter().map(|it| format!("{}/{}", it.project, it.service)) {
        if let std::collections::btree_map::Entry::Vacant(entry) = statuses.entry(name) {
            let status = client.get(&format!("services/{}", escape(entry.key()))).await?;
            entry.insert(status);
        }
    }
    Ok(statuses)
}

/// Why each service cannot leave the node, or `None` if any of them still can.
pub fn all_stuck(statuses: BTreeMap<String, ServiceStatus>, is_lost: bool) -> Option<Vec<String>> {
    let mut reasons = Vec::new();
    for (name, status) in statuses {
        // A sidecar always looks settled, and leaves or stays with its main task.
        if status.settled && status.stuck.is_none() && status.schedule.is_none() && !is_lost {
            continue;
        }
        let keeps_lost_task =
            status.tasks.iter().any(|it| it.state == TaskState::Lost && !it.given_up);
        let awaited = (is_lost && keeps_lost_task && !status.waiting_for.is_empty())
            .then(|| format!("waiting for {}", status.waiting_for.join("; ")));
        let reason = status.stuck.or(awaited)?;
        reasons.push(format!("{name} stays: {reason}"));
    }
    (!reasons.is_empty()).then_some(reasons)
}
