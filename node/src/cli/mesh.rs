//! Commands about the mesh itself.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use mesh_api::{
    FailureKind, NodeView, client,
    client::{Client, escape},
};
use mesh_core::{
    status::{ServiceStatus, TaskStatus},
    text,
};
use serde_json::Value;

use super::{
    exit::Exit,
    output,
    output::{say, show, table},
    wait::{WaitOptions, Waiter},
};
use crate::flags;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub enum NodeCommand {
    /// Move a node's tasks away, each replacement being healthy first
    Drain {
        node: String,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Let a drained node take tasks again
    Activate { node: String },
    /// Drain a node, and revoke its key
    Rm {
        node: String,
        /// Treat it as lost, and give up its local data
        #[arg(long)]
        force: bool,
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

#[derive(clap::Subcommand)]
pub enum Settings {
    /// Print one setting, or all
    Get { key: Option<String> },
    /// Change a setting
    Set { key: String, value: String },
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// List nodes
    Nodes,
    /// Drain, label or remove a node
    #[command(subcommand)]
    Node(NodeCommand),
    /// Print the join token
    Token {
        /// Replace it first; no member is evicted
        #[arg(long)]
        rotate: bool,
    },
    /// Read or change mesh-wide settings
    #[command(subcommand)]
    Settings(Settings),
    /// Write the catalog and its policies to a file, for `start --restore`
    Backup { file: PathBuf },
    /// Found a new mesh from this node's catalog, once a quorum is gone for good
    Recover,
}

pub async fn run(client: &Client, command: Command) -> Result<Exit> {
    match command {
        Command::Node(command) => return node(client, command).await,
        Command::Nodes => nodes(client).await?,
        Command::Token { rotate } => token(client, rotate).await?,
        Command::Settings(command) => settings(client, command).await?,
        Command::Backup { file } => backup(client, &file).await?,
        Command::Recover => recover(client).await?,
    }
    Ok(Exit::Done)
}

async fn nodes(client: &Client) -> Result<()> {
    let row = |it: &NodeView| {
        let role = if it.leader {
            "leader"
        } else if it.voter {
            "voter"
        } else {
            "-"
        };
        let labels = text::list(it.labels.iter().map(|(key, value)| format!("{key}={value}")));
        let it = it.clone();
        [
            it.name,
            it.id.to_string(),
            it.state,
            it.availability,
            role.into(),
            it.address,
            it.tasks.to_string(),
            it.version,
            labels,
        ]
    };
    show(&client.nodes().await?, |nodes| {
        table(
            [
                "NAME",
                "ID",
                "STATE",
                "AVAILABILITY",
                "RAFT",
                "ADDRESS",
                "TASKS",
                "VERSION",
                "LABELS",
            ],
            nodes.iter().map(row),
        );
        let voters = nodes.iter().filter(|it| it.voter);
        let spare = voters
            .clone()
            .filter(|it| it.state == "alive")
            .count()
            .saturating_sub(voters.count() / 2 + 1);
        let hint = if nodes.len() < 3 { "; that takes three nodes" } else { "" };
        say(format_args!(
            "\nThe mesh tolerates {}{hint}.",
            if spare == 0 { "no failure".into() } else { text::count(spare, "failure") }
        ));
        for node in nodes {
            if node.successor.is_some() {
                say(format_args!(
                    "{} has joined anew; `meshnode node rm {}` hands over what its former self had.",
                    node.name, node.id
                ));
            }
            for (task, name) in &node.unknown_tasks {
                say(format_args!(
                    "{} runs {name}, which the mesh does not know; `meshnode stop {task}` stops it.",
                    node.name
                ));
            }
        }
    });
    Ok(())
}

async fn node(client: &Client, command: NodeCommand) -> Result<Exit> {
    let (node, action, labels, wait) = match command {
        NodeCommand::Drain { node, wait } => (node, "drain", Vec::new(), Some(wait)),
        NodeCommand::Activate { node } => (node, "activate", Vec::new(), None),
        NodeCommand::Rm { node, force, wait } => {
            (node, if force { "force-remove" } else { "remove" }, Vec::new(), Some(wait))
        }
        NodeCommand::Label { node, labels } => (node, "label", labels, None),
    };
    client
        .change(&format!("nodes/{}/{action}", escape(&node)), &BTreeMap::from_iter(labels))
        .await?;
    let Some(wait) = wait.filter(|wait| !wait.detach) else { return Ok(Exit::Done) };
    Waiter::new(&wait)?
        .until_interrupted(until_vacated(client, &node, action != "drain"))
        .await
        .unwrap_or_else(|exit| {
            output::note("stopped waiting; the work goes on");
            Ok(exit)
        })
}

async fn until_vacated(client: &Client, name: &str, is_leaving: bool) -> Result<Exit> {
    let mut told = None;
    loop {
        let nodes: Vec<NodeView> = client.get("nodes").await?;
        let Some(node) = nodes.into_iter().find(|it| it.name == name || it.id.to_string() == name)
        else {
            say(format_args!("{name}: removed"));
            return Ok(Exit::Done);
        };
        if node.availability != "removing" && (is_leaving || node.availability != "drained") {
            output::note(format_args!("{name}: superseded: it has been activated again"));
            return Ok(Exit::Superseded);
        }
        let is_lost = node.state == "lost";
        let mut tasks: Vec<TaskStatus> = client.get("tasks").await?;
        // Removing a lost node gives up its tasks.
        tasks.retain(|task| task.node_id == Some(node.id) && !(is_lost && is_leaving));
        if tasks.is_empty() && !is_leaving {
            say(format_args!("{name}: drained"));
            return Ok(Exit::Done);
        }
        if told.replace(tasks.len()) != Some(tasks.len()) {
            say(format_args!("{name}: {} to move", text::count(tasks.len(), "task")));
        }
        if let Some(reasons) = all_stuck(client, &tasks, is_lost).await {
            reasons.iter().for_each(output::note);
            return Ok(Exit::Halted);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Why each of `tasks` stays, if none of them is going anywhere.
async fn all_stuck(client: &Client, tasks: &[TaskStatus], is_lost: bool) -> Option<Vec<String>> {
    let services: std::collections::BTreeSet<_> =
        tasks.iter().map(|it| format!("{}/{}", it.project, it.service)).collect();
    let mut reasons = Vec::new();
    for name in services {
        let status: ServiceStatus =
            client.get(&format!("services/{}", escape(&name))).await.ok()?;
        let stays_there =
            status.waiting_for.iter().find(|it| is_lost && it.starts_with("lost node"));
        let reason = status.stuck.or(stays_there.map(|it| format!("it waits for {it}")))?;
        reasons.push(format!("{name} stays: {reason}"));
    }
    (!reasons.is_empty()).then_some(reasons)
}

async fn token(client: &Client, rotate: bool) -> Result<()> {
    let reply: Value =
        if rotate { client.post("token", &()).await? } else { client.get("token").await? };
    show(&reply, |reply| say(reply["token"].as_str().unwrap_or_default()));
    Ok(())
}

async fn settings(client: &Client, command: Settings) -> Result<()> {
    let key = match command {
        Settings::Set { key, value } => {
            return client.change("settings", &(key, value)).await.map(drop);
        }
        Settings::Get { key } => key,
    };
    let settings: BTreeMap<String, Value> = client.get("settings").await?;
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    match key.map(|key| settings.get(&key)) {
        None => show(&settings, |all| {
            table(["SETTING", "VALUE"], all.iter().map(|(key, value)| [key.clone(), plain(value)]))
        }),
        Some(Some(value)) => show(value, |value| say(plain(value))),
        Some(None) => {
            return Err(FailureKind::Invalid
                .because(format!("the settings are {}", text::list(settings.keys())))
                .into());
        }
    }
    Ok(())
}

async fn backup(client: &Client, file: &Path) -> Result<()> {
    let bytes = client::bytes(client.read("backup").await?).await?;
    mesh_os::data_dir::write_durably(file, &bytes)
        .with_context(|| format!("cannot write {}", file.display()))?;
    say(format_args!("wrote {}; it holds every secret of the mesh", file.display()));
    Ok(())
}

async fn recover(client: &Client) -> Result<()> {
    let reply: Value = client.post("recover", &()).await?;
    let leads = async || {
        let response = client.send(client::Method::GET, "nodes", Vec::new()).await.ok()?;
        client::json::<Vec<NodeView>>(response).await.ok()?.into_iter().find(|node| node.leader)
    };
    let back = async {
        while leads().await.is_none() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), back)
        .await
        .context("the node has not come back; see its log")?;
    show(&reply, |_| {
        say("recovered: this node now leads a new mesh, in which every other node is lost")
    });
    Ok(())
}
