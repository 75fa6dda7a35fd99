//! Commands about the mesh itself.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use mesh_api::{Check, NodeView, client, client::Client};
use mesh_core::{catalog::view::risks::NodeRisk, text};
use serde_json::Value;

use super::{backup, node, reads};
use crate::{
    exit::{Exit, invalid},
    output::{Column, say, show, table, table_lines, warn},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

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
    /// Drain, upgrade, reboot, label or remove a node
    #[command(subcommand)]
    Node(node::Command),
    /// Print the join token
    Token {
        /// Replace the token first. Existing nodes stay in the mesh
        #[arg(long)]
        rotate: bool,
    },
    /// Read or change mesh-wide settings
    #[command(subcommand)]
    Settings(Settings),
    /// Write the catalog and its policies to a file, for `start --restore`
    Backup(backup::Options),
    /// Create a new mesh from this node's catalog, after the quorum is permanently lost
    Recover,
}

pub async fn run(client: &Client, command: Command) -> Result<Exit> {
    match command {
        Command::Node(command) => return node::run(client, command).await,
        Command::Nodes => nodes(client).await?,
        Command::Token { rotate } => token(client, rotate).await?,
        Command::Settings(command) => settings(client, command).await?,
        Command::Backup(options) => backup::backup(client, options).await?,
        Command::Recover => recover(client).await?,
    }
    Ok(Exit::Done)
}

async fn nodes(client: &Client) -> Result<()> {
    let columns: [Column<NodeView>; _] = [
        ("NAME", |it| it.name.clone()),
        ("ID", |it| it.id.to_string()),
        ("STATE", |it| it.state.clone()),
        ("HEALTH", |it| it.health.state.to_string()),
        ("AVAILABILITY", |it| match (it.availability.as_str(), it.tasks as usize) {
            ("drained", left @ 1..) => {
                format!("draining, {} left", mesh_core::text::count(left, "task"))
            }
            (word, _) => word.into(),
        }),
        ("RAFT", |it| raft_role(it).into()),
        ("ADDRESS", |it| it.address.clone()),
        ("TASKS", |it| it.tasks.to_string()),
        ("VERSION", |it| it.version.clone()),
        ("LABELS", |it| text::list(it.labels.iter().map(|(key, value)| format!("{key}={value}")))),
    ];
    // A node of an earlier version does not have this route.
    let (nodes, risks) = tokio::join!(client.nodes(), client.get::<Vec<NodeRisk>>("risks"));
    let risks = risks.unwrap_or_default();
    show(&nodes?, |nodes| {
        table(nodes, columns);
        reads::print_problems(nodes.iter().map(|it| (String::new(), &it.health)));
        let voters = nodes.iter().filter(|it| it.voter);
        let alive = voters.clone().filter(|it| it.state == "alive").count();
        let hint = if nodes.len() < 3 { "; fault tolerance needs three nodes" } else { "" };
        match alive.checked_sub(voters.count() / 2 + 1).map(|it| text::count(it, "node failure")) {
            Some(spare) => say(format_args!("\nThe quorum tolerates {spare}{hint}.")),
            None => say("\nThe mesh has no quorum. It accepts no changes until more nodes return."),
        }
        let critical = risks.iter().filter(|it| it.is_single_point_of_failure());
        let critical = Vec::from_iter(critical.map(|it| &it.node));
        if !critical.is_empty() {
            say(format_args!(
                "Single points of failure: {}. `meshnode doctor` says what would stop or be lost.",
                text::list(critical)
            ));
        }
        for node in nodes {
            if node.successor.is_some() {
                say(format_args!(
                    "{} has rejoined as a new node. Run `meshnode node rm {}` to hand the old \
                     node's tasks and data over to it.",
                    node.name, node.id
                ));
            }
            for (task, name) in &node.unknown_tasks {
                say(format_args!(
                    "{} runs {name}, a task unknown to the mesh. Stop it with `meshnode stop \
                     {task}`.",
                    node.name
                ));
            }
        }
    });
    // A node of version 0.2 does not have this route.
    for Check { message, remedy, .. } in
        client.get::<Vec<Check>>("encryption").await.unwrap_or_default()
    {
        warn(format_args!("{message}; {}", remedy.unwrap_or_default()));
    }
    Ok(())
}

fn raft_role(node: &NodeView) -> &'static str {
    match (node.leader, node.voter) {
        (true, _) => "leader",
        (false, true) => "voter",
        (false, false) => "-",
    }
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
    match key.as_ref().map(|key| settings.get(key).ok_or(key)) {
        None => show(&settings, |all| {
            let rows = all.iter().map(|(key, value)| [key.clone(), plain(value)]);
            table_lines(["SETTING", "VALUE"], rows).into_iter().for_each(say);
        }),
        Some(Ok(value)) => show(value, |value| say(plain(value))),
        Some(Err(key)) => {
            let known = text::list(settings.keys());
            return Err(invalid(format!("unknown setting `{key}`; the settings are {known}")));
        }
    }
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
        .context("the node did not come back within 30s; check its log")?;
    show(&reply, |_| {
        say("recovered: this node now leads a new mesh, and all other nodes are marked lost")
    });
    Ok(())
}
