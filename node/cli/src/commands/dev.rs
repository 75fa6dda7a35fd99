//! `meshnode dev`: a real mesh on loopback, which leaves nothing behind.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    fs::File,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures::FutureExt;
use mesh_api::{
    LogLine, NodeView, client,
    client::{Client, Connecting, Connector},
};
use mesh_compose::Project;
use mesh_core::{
    ids::NodeId,
    ingress::has_traefik_labels,
    model::{ServiceSpec, Tls},
};
use mesh_os::{data_dir::DataDir, this_program};
use serde::{Deserialize, Serialize};
use tokio::{io::AsyncWriteExt, process::Child};

use super::{
    deploy::{self, Files},
    logs, reads,
    ui::Server,
};
use crate::{
    connect,
    exit::Exit,
    flags,
    output::{self, say},
    stop::Stop,
    wait::{WaitOptions, Waiter},
};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

struct Node {
    data: DataDir,
    process: Child,
}

#[derive(clap::Args)]
pub struct Options {
    /// How many nodes to start
    #[arg(long, default_value_t = 3, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=64))]
    nodes: u8,
    /// Change a mesh setting, like `settings set`
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = flags::pair)]
    settings: Vec<(String, String)>,
    /// After the first deploy, deploy again with this file as an override
    #[arg(long, value_name = "FILE")]
    then: Option<PathBuf>,
    #[command(flatten)]
    files: Files,
}

/// Something for `dev-cleanup` to take down.
#[derive(Serialize, Deserialize)]
pub enum Item {
    /// By process ID.
    Daemon(Option<u32>),
    Node(NodeId),
}

/// The `dev-cleanup` process, which takes the mesh down when its input ends.
struct Cleanup(Child);

impl Cleanup {
    fn start(directory: &Path) -> Result<Self> {
        let mut command = tokio::process::Command::from(this_program::command());
        command.arg("dev-cleanup").arg(directory).stdin(Stdio::piped()).stdout(Stdio::null());
        Ok(Self(command.process_group(0).spawn()?))
    }

    async fn tell(&mut self, item: Item) -> Result<()> {
        let input = self.0.stdin.as_mut().context("the cleanup process has no standard input")?;
        Ok(input.write_all(&serde_json::to_vec(&item)?).await?)
    }

    /// Waiting closes its input.
    async fn finish(mut self) -> Result<()> {
        Ok(self.0.wait().await.map(drop)?)
    }
}

pub async fn dev(Options { nodes: count, settings, then, files }: Options) -> Result<()> {
    let project = files.load()?;
    let next = then.map(|it| files.overridden_by(it).load()).transpose()?;
    let settings = [ingress_settings(&project), settings].concat();
    let mut stop = Stop::listen()?;
    let directory = tempfile::Builder::new()
        .prefix(connect::DEV_PREFIX)
        .tempdir()
        .context("cannot create a temporary directory")?;
    let mut cleanup = Cleanup::start(directory.path())?;
    let directory = directory.keep();
    // There is a mesh to take down from here on.
    output::outlive_reader();
    let result = tokio::select! {
        biased;
        () = stop.requested() => Ok(()),
        result = run(&directory, count, &settings, project, next, &mut cleanup) => result,
    };
    say("stopping the mesh");
    cleanup.finish().await?;
    result
}

async fn run(
    directory: &Path,
    count: u8,
    settings: &[(String, String)],
    project: Project,
    next: Option<Project>,
    cleanup: &mut Cleanup,
) -> Result<()> {
    let nodes = &mut vec![start(directory, 1, None)?];
    cleanup.tell(Item::Daemon(nodes[0].process.id())).await?;
    let client = connect::at(nodes[0].data.socket());
    let address = await_nodes(&client, nodes).await?.remove(0).address;
    let token: serde_json::Value = client.get("token").await?;
    let token = token["token"].as_str().unwrap_or_default();
    for number in 2..=count {
        let node = start(directory, number, Some((&address, token)))?;
        cleanup.tell(Item::Daemon(node.process.id())).await?;
        nodes.push(node);
    }
    for node in await_nodes(&client, nodes).await? {
        cleanup.tell(Item::Node(node.id)).await?;
    }
    for (number, node) in (1..).zip(&*nodes) {
        let (pid, socket) = (node.process.id().unwrap_or(0), node.data.socket());
        say(format_args!("node-{number}: pid {pid}, socket {}", socket.display()));
    }
    for setting in settings {
        client.change("settings", setting).await?;
    }
    show_addresses(&client, &project).await?;
    let flags = vec!["--socket".into(), nodes[0].data.socket().display().to_string()];
    let dashboard = Server::bind(Server::ANY_PORT, flags).await?;
    say(format_args!("dashboard: {}", dashboard.address()));
    say("Other meshnode commands use this mesh automatically. Press Ctrl-C to stop it.");

    let releases: Vec<_> = [project].into_iter().chain(next).collect();
    let names: BTreeSet<_> =
        releases.iter().flat_map(|it| &it.services).map(|it| it.name.to_string()).collect();
    let deploying = async {
        for release in releases {
            let mut waiter = Waiter::new(&WaitOptions::default())?;
            waiter.live = false;
            if deploy::submit(&client, release, Default::default(), waiter).await? != Exit::Done {
                break;
            }
        }
        Ok(())
    };
    let any_node = Client::over(AnyNode(nodes.iter().map(|it| it.data.socket()).collect()));
    tokio::try_join!(deploying, stream(nodes, &names), dashboard.serve(&any_node).map(Ok)).map(drop)
}

/// Connects to the first node that responds, so that the user can kill any of them.
struct AnyNode(Vec<PathBuf>);

impl Connector for AnyNode {
    fn connect(&self) -> Connecting<'_> {
        Box::pin(async {
            for socket in &self.0 {
                if let Ok(stream) = client::open_socket(socket).await {
                    return Ok(Box::new(stream) as _);
                }
            }
            bail!("no node is running")
        })
    }
}

/// No certificate authority can reach this mesh, and ports 80 and 443 may be unavailable.
fn ingress_settings(project: &Project) -> Vec<(String, String)> {
    let has_ingress = |it: &ServiceSpec| {
        !it.template.networking.ingress.is_empty() || has_traefik_labels(&it.settings.labels)
    };
    if !project.services.iter().any(has_ingress) {
        return Vec::new();
    }
    let ports = project.services.iter().flat_map(|it| it.template.ports());
    let published: Vec<_> = ports.filter_map(|it| it.published).collect();
    let is_free = |port: &u16| {
        !published.contains(port) && TcpListener::bind((Ipv4Addr::LOCALHOST, *port)).is_ok()
    };
    let choose = |usual: u16| {
        let mut candidates = [usual].into_iter().chain(8000 + usual..8100 + usual);
        candidates.find(is_free).unwrap_or(usual).to_string()
    };
    vec![
        ("acme-directory".into(), "off".into()),
        ("http-port".into(), choose(80)),
        ("https-port".into(), choose(443)),
    ]
}

async fn show_addresses(client: &Client, project: &Project) -> Result<()> {
    let settings: serde_json::Value = client.get("settings").await?;
    for rule in project.services.iter().flat_map(|it| it.template.networking.ingress.iter()) {
        let scheme = if rule.tls == Tls::Off { "http" } else { "https" };
        let port = &settings[format!("{scheme}-port")];
        say(format_args!("{scheme}://{}:{port}{} is served on 127.0.0.1", rule.host, rule.path));
    }
    Ok(())
}

/// Prints events and logs through whichever node answers, so that any of them may be killed.
async fn stream(nodes: &[Node], services: &BTreeSet<String>) -> Result<()> {
    let mut events_seen = 0;
    let logs_seen = RefCell::new(BTreeMap::new());
    for node in nodes.iter().cycle() {
        let client = connect::at(node.data.socket());
        let logs = services.iter().map(async |name| {
            loop {
                // Each request starts from the top of the logs.
                let printed = logs_seen.borrow().clone();
                let print = |line: LogLine| {
                    if printed.get(&line.task) < Some(&line.at) {
                        logs_seen.borrow_mut().insert(line.task, line.at);
                        logs::print_line(&line, false);
                    }
                };
                // The service may not be there yet, or be removed and deployed again.
                let path = format!("logs/{}?follow=true", client::escape(name));
                let _ = client.lines(&path, print).await;
                tokio::time::sleep(POLL_INTERVAL * 10).await;
            }
        });
        tokio::select! {
            _ = reads::follow_events(&client, None, &mut events_seen) => {}
            _ = futures::future::join_all(logs) => {}
        }
        tokio::time::sleep(POLL_INTERVAL * 10).await;
    }
    Ok(())
}

fn start(directory: &Path, number: u8, mesh: Option<(&str, &str)>) -> Result<Node> {
    let name = format!("node-{number}");
    let data = DataDir::at(&directory.join(&name))?;
    let mut command = tokio::process::Command::from(this_program::command());
    for (variable, _) in
        std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("MESHNODE_"))
    {
        command.env_remove(variable);
    }
    command
        .args(["start", "--name", &name, "--listen", "127.0.0.1:0", "--data-dir"])
        .arg(data.path());
    if let Some((address, token)) = mesh {
        command.args(["--join", address]).env("MESHNODE_TOKEN", token);
    }
    let log = File::create(data.path().with_extension("log"))?;
    // In its own process group, so that only `dev` gets Ctrl-C, and can stop things in order.
    let process =
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).process_group(0).spawn()?;
    Ok(Node { data, process })
}

async fn await_nodes(client: &Client, nodes: &mut [Node]) -> Result<Vec<NodeView>> {
    loop {
        for node in nodes.iter_mut() {
            if node.process.try_wait()?.is_some() {
                let log = std::fs::read_to_string(node.data.path().with_extension("log"))?;
                bail!("a node did not start:\n{}", log.trim());
            }
        }
        if let Ok(response) = client.send(client::Method::GET, "nodes", Vec::new()).await {
            let views: Vec<NodeView> = client::json(response).await?;
            if views.len() == nodes.len() && views.iter().any(|node| node.leader) {
                return Ok(views);
            }
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
