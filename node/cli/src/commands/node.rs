//! `node`.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use mesh_api::{
    NodeView,
    client::{Client, escape},
};
use mesh_core::{
    status::{DrainAction, TaskStatus},
    text,
};

use super::{
    drain::{self, all_stuck, describe, preview, statuses_of},
    hosts,
};
use crate::{
    exit::Exit,
    flags::{self, Label},
    output::{self, say},
    progress::Progress,
    wait::{WaitOptions, Waiter},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Relocate a node's tasks. Each stops once its replacement is healthy
    Drain {
        node: String,
        /// Show where each task would go, without changing anything
        #[arg(long)]
        dry_run: bool,
        /// Also move the volumes that pin tasks to the node, which briefly stops those tasks
        #[arg(long, conflicts_with = "detach")]
        move_volumes: bool,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Let a drained node run tasks again
    Activate { node: String },
    /// Install this binary on each node in turn. One that is not healthy on it goes back
    Upgrade(hosts::upgrade::Options),
    /// Drain, reboot and activate each node in turn
    Reboot(hosts::reboot::Options),
    /// Drain a node, remove it from the mesh, and revoke its key
    Rm {
        node: String,
        /// Treat the node as permanently lost. Tasks with data on it keep waiting for that data
        #[arg(long)]
        force: bool,
        /// Start those tasks on an older copy of their data, or with none. Also works after removal
        #[arg(long, requires = "force")]
        discard_volumes: bool,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Set labels with K=V, or remove them with K-
    Label {
        node: String,
        #[arg(required = true, value_name = "K=V", value_parser = flags::label)]
        labels: Vec<Label>,
    },
}

/// A change to a node that the command waits for.
#[derive(Clone, Copy, PartialEq)]
enum Action {
    Drain,
    Remove,
    ForceRemove,
    Discard,
}

pub async fn run(client: &Client, command: Command) -> Result<Exit> {
    let moves_volumes = matches!(command, Command::Drain { move_volumes: true, .. });
    let (node, action, wait) = match command {
        Command::Upgrade(options) => return hosts::upgrade::run(client, options).await,
        Command::Reboot(options) => return hosts::reboot::run(client, options).await,
        Command::Activate { node } => return change(client, &node, "activate", Vec::new()).await,
        Command::Label { node, labels } => return change(client, &node, "label", labels).await,
        Command::Drain { node, dry_run: true, .. } => {
            output::show(&preview(client, &node).await?, |steps| {
                steps.iter().map(describe).for_each(output::say_line)
            });
            return Ok(Exit::Done);
        }
        Command::Drain { node, wait, .. } => (node, Action::Drain, wait),
        Command::Rm { node, discard_volumes: true, wait, .. } => (node, Action::Discard, wait),
        Command::Rm { node, force: true, wait, .. } => (node, Action::ForceRemove, wait),
        Command::Rm { node, wait, .. } => (node, Action::Remove, wait),
    };
    let route = match action {
        Action::Drain => "drain",
        Action::Remove => "remove",
        Action::ForceRemove => "force-remove",
        Action::Discard => "discard",
    };
    if wait.detach {
        return change(client, &node, route, Vec::new()).await;
    }
    let mut waiter = Waiter::new(&wait)?;
    if moves_volumes
        && let exit = drain::move_volumes(client, &node, &mut waiter).await?
        && exit != Exit::Done
    {
        return Ok(exit);
    }
    change(client, &node, route, Vec::new()).await?;
    waiter.until_interrupted(until_vacated(client, &node, action)).await.unwrap_or_else(|exit| {
        output::note("stopped waiting; the change continues in the background");
        Ok(exit)
    })
}

async fn change(client: &Client, node: &str, route: &str, labels: Vec<Label>) -> Result<Exit> {
    let path = format!("nodes/{}/{route}", escape(node));
    client.change(&path, &BTreeMap::from_iter(labels)).await.map(|_| Exit::Done)
}

async fn until_vacated(client: &Client, name: &str, action: Action) -> Result<Exit> {
    let (mut told, mut progress) = (None, Progress::new(false));
    let (is_leaving, mut seen) = (action != Action::Drain, None);
    loop {
        let response = client.read("nodes").await?;
        // A stale catalog may not show the drain yet, or may miss a task.
        if !is_leaving && response.headers().contains_key(mesh_api::STALE_HEADER) {
            tokio::time::sleep(POLL_INTERVAL).await;
            continue;
        }
        let nodes: Vec<NodeView> = mesh_api::client::json(response).await?;
        // Follow the node by its ID, because a new node may take its name once it is removed.
        let is_meant = |it: &NodeView| match seen {
            Some(id) => it.id == id,
            None => it.name == name || it.id.to_string() == name,
        };
        let Some(node) = nodes.into_iter().find(is_meant) else {
            say(format_args!("{name}: removed"));
            return Ok(Exit::Done);
        };
        let is_first_look = seen.replace(node.id).is_none();
        if action == Action::Discard && is_first_look && node.availability != "removing" {
            say(format_args!(
                "{name}: discarded the removed node's data; the new node of that name is unchanged"
            ));
            return Ok(Exit::Done);
        }
        if node.availability != "removing" && (is_leaving || node.availability != "drained") {
            output::note(format_args!("{name}: superseded: the node was activated again"));
            return Ok(Exit::Superseded);
        }
        let is_lost = node.state == "lost";
        let mut tasks: Vec<TaskStatus> = client.get("tasks").await?;
        // Removing a lost node abandons its tasks, so there is nothing to wait for.
        tasks.retain(|task| task.node_id == Some(node.id) && !(is_lost && is_leaving));
        let mut left = tasks.len();
        if left == 0 && !is_leaving {
            // Only the preview shows one-off tasks, and data that no task is using.
            let steps = preview(client, name).await.unwrap_or_default();
            left = steps.iter().filter(|it| it.action == DrainAction::Finish).count();
            if left == 0 {
                let staying = steps.iter().filter(|it| it.action == DrainAction::Stay);
                staying.map(describe).for_each(output::warn);
                say(format_args!("{name}: drained"));
                return Ok(Exit::Done);
            }
        }
        if told.replace(left) != Some(left) {
            say(format_args!("{name}: {} to relocate", text::count(left, "task")));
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
