//! `node`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use mesh_api::{
    NodeView,
    client::{Client, escape},
};
use mesh_core::{
    planner::{DrainAction, DrainStep},
    status::{ServiceStatus, TaskStatus},
    text,
};

use super::volume;
use crate::{
    exit::Exit,
    flags,
    output::{self, say},
    progress::Progress,
    wait::{WaitOptions, Waiter},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Move a node's tasks away, each replacement being healthy first
    Drain {
        node: String,
        /// Show where each task would go, and change nothing
        #[arg(long)]
        dry_run: bool,
        /// Move the volumes that hold tasks there too, which stops each of those for a moment
        #[arg(long, conflicts_with = "detach")]
        move_volumes: bool,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Let a drained node take tasks again
    Activate { node: String },
    /// Drain a node, and revoke its key
    Rm {
        node: String,
        /// Treat it as lost for good. Tasks that have data there wait for that data
        #[arg(long)]
        force: bool,
        /// Start those tasks on an older copy of their data, or else empty. It also works after the removal
        #[arg(long, requires = "force")]
        discard_volumes: bool,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Set labels with K=V, or remove them with K-
    Label {
        node: String,
        #[arg(required = true, value_name = "K=V", value_parser = flags::label)]
        labels: Vec<(String, Option<String>)>,
    },
}

pub async fn run(client: &Client, command: Command) -> Result<Exit> {
    let moves_volumes = matches!(command, Command::Drain { move_volumes: true, .. });
    let (node, action, labels, wait) = match command {
        Command::Drain { node, dry_run: true, .. } => {
            output::show(&preview(client, &node).await?, |steps| {
                steps.iter().map(describe).for_each(output::say_line)
            });
            return Ok(Exit::Done);
        }
        Command::Drain { node, wait, .. } => (node, "drain", Vec::new(), Some(wait)),
        Command::Activate { node } => (node, "activate", Vec::new(), None),
        Command::Rm { node, discard_volumes: true, wait, .. } => {
            (node, "discard", Vec::new(), Some(wait))
        }
        Command::Rm { node, force, wait, .. } => {
            (node, if force { "force-remove" } else { "remove" }, Vec::new(), Some(wait))
        }
        Command::Label { node, labels } => (node, "label", labels, None),
    };
    let mut waiter = wait.filter(|wait| !wait.detach).map(|wait| Waiter::new(&wait)).transpose()?;
    // First, or a task that may leave its data would.
    // Each is planned anew, on the room that the one before has left.
    while let Some(waiter) = waiter.as_mut().filter(|_| moves_volumes)
        && let Some((volume, to)) =
            preview(client, &node).await?.into_iter().find_map(|it| it.volume.zip(it.node))
    {
        match volume::move_volume(client, &volume, &to, waiter).await? {
            Exit::Done => {}
            exit => return Ok(exit),
        }
    }
    client
        .change(&format!("nodes/{}/{action}", escape(&node)), &BTreeMap::from_iter(labels))
        .await?;
    let Some(mut waiter) = waiter else { return Ok(Exit::Done) };
    waiter.until_interrupted(until_vacated(client, &node, action)).await.unwrap_or_else(|exit| {
        output::note("stopped waiting; the work goes on");
        Ok(exit)
    })
}

async fn preview(client: &Client, node: &str) -> Result<Vec<DrainStep>> {
    client.get(&format!("drains/{}", escape(node))).await
}

fn describe(step: &DrainStep) -> String {
    let (node, reason) =
        (step.node.as_deref().unwrap_or_default(), step.reason.as_deref().unwrap_or_default());
    let fate = match (step.action, &step.volume) {
        (DrainAction::Move, None) => format!("would move to {node}"),
        (DrainAction::Move, Some(volume)) => format!(
            "would move to {node} without its volume {volume}, unless you drain with --move-volumes"
        ),
        (DrainAction::Stop, _) => "would stop".into(),
        (DrainAction::Finish, _) => "would be left to finish".into(),
        (DrainAction::Stay, None) => format!("would stay: {reason}"),
        (DrainAction::Stay, Some(volume)) => format!(
            "stays with its data, unless you run `meshnode volume move {volume} {node}`, or drain with --move-volumes"
        ),
    };
    format!("{}/{}.{}: {fate}", step.project, step.service, step.slot)
}

async fn until_vacated(client: &Client, name: &str, action: &str) -> Result<Exit> {
    let (mut told, mut progress) = (None, Progress::new(false));
    let (is_leaving, mut seen) = (action != "drain", None);
    loop {
        let response = client.read("nodes").await?;
        // An old copy of the catalog may lack the drain, or a task.
        if !is_leaving && response.headers().contains_key(mesh_api::STALE_HEADER) {
            tokio::time::sleep(POLL_INTERVAL).await;
            continue;
        }
        let nodes: Vec<NodeView> = mesh_api::client::json(response).await?;
        // Once it is gone, a new node may take its name.
        let is_meant = |it: &NodeView| match seen {
            Some(id) => it.id == id,
            None => it.name == name || it.id.to_string() == name,
        };
        let Some(node) = nodes.into_iter().find(is_meant) else {
            say(format_args!("{name}: removed"));
            return Ok(Exit::Done);
        };
        let is_first_look = seen.replace(node.id).is_none();
        if action == "discard" && is_first_look && node.availability != "removing" {
            say(format_args!(
                "{name}: the removed node's data is given up; the node that has its name now stays"
            ));
            return Ok(Exit::Done);
        }
        if node.availability != "removing" && (is_leaving || node.availability != "drained") {
            output::note(format_args!("{name}: superseded: it has been activated again"));
            return Ok(Exit::Superseded);
        }
        let is_lost = node.state == "lost";
        let mut tasks: Vec<TaskStatus> = client.get("tasks").await?;
        // Removing a lost node gives up its tasks.
        tasks.retain(|task| task.node_id == Some(node.id) && !(is_lost && is_leaving));
        let mut left = tasks.len();
        if left == 0 && !is_leaving {
            // One-off tasks, and data that no task has now. A node of release 1 knows of neither.
            let steps = preview(client, name).await.unwrap_or_default();
            left = steps.iter().filter(|it| it.action == DrainAction::Finish).count();
            if left == 0 {
                steps
                    .iter()
                    .filter(|it| it.action == DrainAction::Stay)
                    .map(describe)
                    .for_each(output::warn);
                say(format_args!("{name}: drained"));
                return Ok(Exit::Done);
            }
        }
        if told.replace(left) != Some(left) {
            say(format_args!("{name}: {} to move", text::count(left, "task")));
        }
        let statuses = statuses_of(client, &tasks).await.unwrap_or_default();
        for (service, status) in &statuses {
            if let Some(reason) = status.waiting_for.first() {
                progress.show(service, format!("{service}: waiting for {reason}"));
            }
        }
        if let Some(reasons) = all_stuck(statuses, is_lost) {
            reasons.iter().for_each(output::note);
            let steps = preview(client, name).await.unwrap_or_default();
            steps.iter().filter(|it| it.volume.is_some()).map(describe).for_each(output::note);
            return Ok(Exit::Halted);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Of the services that `tasks` belong to, by name.
async fn statuses_of(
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

/// Why each of these services stays, if none of them is going anywhere.
fn all_stuck(statuses: BTreeMap<String, ServiceStatus>, is_lost: bool) -> Option<Vec<String>> {
    let mut reasons = Vec::new();
    for (name, status) in statuses {
        // A sidecar has nothing to do by itself, and goes or stays with its main task.
        if status.settled && status.stuck.is_none() && status.schedule.is_none() && !is_lost {
            continue;
        }
        let stays_there =
            status.waiting_for.iter().find(|it| is_lost && it.starts_with("lost node"));
        let reason = status.stuck.or(stays_there.map(|it| format!("it waits for {it}")))?;
        reasons.push(format!("{name} stays: {reason}"));
    }
    (!reasons.is_empty()).then_some(reasons)
}
