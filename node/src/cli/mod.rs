//! The command line.

mod client;
mod deploy;
mod dev;
mod exec;
mod mesh;
mod output;
pub mod parse;
mod policy;
mod progress;
mod reads;
mod scaffold;
mod services;
mod shutdown;
mod storage;
mod wait;

use std::{io::IsTerminal, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser};
use client::{Client, escape};
use mesh_core::model::ContentKind;
use tracing_subscriber::{filter::Targets, prelude::*};
use wait::WaitOptions;

use crate::{
    api::types::{Changed, Failure, FailureKind},
    daemon,
    data_dir::DataDir,
    keeper,
};

/// Runs Compose files on a mesh of Linux hosts
#[derive(Parser)]
#[command(name = "meshnode", version)]
struct Cli {
    /// The node's socket [default: meshnode.sock in the data directory]
    #[arg(long, global = true, env = "MESHNODE_SOCKET", value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Run a node in the foreground
    Start(daemon::Options),
    /// Stop the tasks that a stopped node has left running, as before a shutdown
    StopTasks {
        /// The node's data directory [default: as for start]
        #[arg(long, env = "MESHNODE_DATA_DIR", value_name = "DIR")]
        data_dir: Option<PathBuf>,
    },
    /// Run Compose files on a throw-away mesh on this machine
    Dev {
        /// How many nodes to start
        #[arg(long, default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
        nodes: u8,
        #[command(flatten)]
        files: deploy::Files,
    },
    /// Read Compose files, and list what would be ignored; needs no node
    Check(deploy::Files),
    /// Run a command in a task, and exit with its status
    Exec(exec::Options),
    #[command(flatten)]
    Remote(Remote),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    #[command(hide = true)]
    ManPages { directory: PathBuf },
    #[command(hide = true)]
    Keeper { data_dir: PathBuf },
    #[command(hide = true)]
    CompilePolicy { output: PathBuf },
}

/// The commands that may call a node.
#[derive(clap::Subcommand)]
enum Remote {
    /// Apply Compose files, and wait until their services are stable
    Deploy(deploy::Options),
    /// List services
    Ls,
    /// List tasks
    Ps {
        service: Option<String>,
        /// Ended and given-up tasks too
        #[arg(short, long)]
        all: bool,
    },
    /// Ask a supervisor about its service, or one slot or task of it
    Inspect {
        #[arg(value_name = "SERVICE|SLOT|TASK")]
        target: String,
    },
    /// Print tasks' output
    Logs {
        #[arg(value_name = "SERVICE|SLOT|TASK")]
        target: String,
        /// Go on printing as it comes
        #[arg(short, long)]
        follow: bool,
        /// Only of this revision
        #[arg(long)]
        revision: Option<u32>,
    },
    /// Print what has happened lately
    Events {
        service: Option<String>,
        /// Go on printing as it happens
        #[arg(short, long)]
        follow: bool,
    },
    /// Say what a service waits for, and what its policies decided
    Why { service: String },
    /// Change numbers of replicas
    Scale {
        #[arg(required = true, value_name = "SERVICE=N", value_parser = parse::replicas)]
        counts: Vec<(String, u32)>,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Watch and steer updates
    #[command(subcommand)]
    Rollout(services::Rollout),
    /// Even out tasks over the nodes
    Rebalance {
        service: Option<String>,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Remove services, and wait until their tasks have ended
    Rm(services::RemoveOptions),
    /// Stop a task that no slot needs: a kept duplicate, or one unknown after a recovery
    Stop { task: String },
    /// Store secrets for files that declare them `external`
    #[command(subcommand)]
    Secret(storage::ContentCommand),
    /// Store configs for files that declare them `external`
    #[command(subcommand)]
    Config(storage::ContentCommand),
    /// List and delete volumes
    #[command(subcommand)]
    Volume(storage::VolumeCommand),
    /// List nodes
    Nodes,
    /// Drain, label or remove a node
    #[command(subcommand)]
    Node(mesh::NodeCommand),
    /// Print the join token
    Token {
        /// Replace it first; no member is evicted
        #[arg(long)]
        rotate: bool,
    },
    /// Write, try, add and replay policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Read or change mesh-wide settings
    #[command(subcommand)]
    Settings(mesh::Settings),
    /// Write the catalog and its policies to a file, for `start --restore`
    Backup { file: PathBuf },
    /// Found a new mesh from this node's catalog, once a quorum is gone for good
    Recover,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Done = 0,
    Error = 1,
    BadInput = 2,
    RolledBack = 3,
    Halted = 4,
    TimedOut = 5,
    Refused = 6,
    Superseded = 7,
    Interrupted = 130,
}

pub fn main() -> ExitCode {
    let Cli { socket, json, command } = Cli::parse();
    if json {
        output::use_json();
    }
    let done = |result: Result<()>| result.map(|()| Exit::Done as u8);
    let status = match command {
        Command::Start(options) => {
            let as_json = json || options.log_format == daemon::LogFormat::Json;
            let ran = start_logging(as_json).and_then(|()| daemon::main(options, socket));
            match &ran {
                Err(error) if as_json && tracing::enabled!(tracing::Level::ERROR) => {
                    tracing::error!("{error:#}");
                    Ok(exit_for(error) as u8)
                }
                _ => done(ran),
            }
        }
        Command::StopTasks { data_dir } => done(block_on(shutdown::stop_tasks(data_dir, socket))),
        Command::Dev { nodes, files } => done(block_on(dev::dev(nodes, &files))),
        Command::Check(files) => done(deploy::check(&files)),
        Command::Exec(options) => {
            block_on(async { exec::exec(&Client::find(socket)?, options).await })
        }
        Command::Remote(command) => {
            block_on(async { call(&Client::find(socket)?, command).await }).map(|exit| exit as u8)
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "meshnode", &mut script);
            output::say(String::from_utf8_lossy(&script));
            done(Ok(()))
        }
        Command::ManPages { directory } => {
            done(clap_mangen::generate_to(Cli::command(), directory).map_err(Into::into))
        }
        Command::Keeper { data_dir } => {
            done(DataDir::at(&data_dir).and_then(|data| Ok(keeper::zygote::main(&data)?)))
        }
        Command::CompilePolicy { output } => crate::policy::library::compiler_main(&output),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        output::note(format_args!("error: {error:#}"));
        exit_for(&error) as u8
    }))
}

async fn call(client: &Client, command: Remote) -> Result<Exit> {
    match command {
        Remote::Deploy(options) => return deploy::deploy(client, options).await,
        Remote::Scale { counts, wait } => {
            return services::scale(client, counts.into_iter().collect(), &wait).await;
        }
        Remote::Rollout(command) => return services::rollout(client, command).await,
        Remote::Rebalance { service, wait } => {
            return services::rebalance(client, service, &wait).await;
        }
        Remote::Rm(options) => return services::remove(client, options).await,
        Remote::Node(command) => return mesh::node(client, command).await,
        Remote::Secret(command) => {
            return storage::content(client, ContentKind::Secret, command).await;
        }
        Remote::Config(command) => {
            return storage::content(client, ContentKind::Config, command).await;
        }
        Remote::Volume(command) => storage::volume(client, command).await?,
        Remote::Ls => reads::ls(client).await?,
        Remote::Ps { service, all } => reads::ps(client, service.as_deref(), all).await?,
        Remote::Inspect { target } => reads::inspect(client, &target).await?,
        Remote::Logs { target, follow, revision } => {
            reads::logs(client, &target, follow, revision).await?
        }
        Remote::Events { service, follow } => {
            reads::events(client, service.as_deref(), follow).await?
        }
        Remote::Why { service } => reads::why(client, &service).await?,
        Remote::Stop { task } => {
            drop(client.post::<Changed>(&format!("tasks/{}/stop", escape(&task)), &()).await?)
        }
        Remote::Nodes => mesh::nodes(client).await?,
        Remote::Token { rotate } => mesh::token(client, rotate).await?,
        Remote::Settings(command) => mesh::settings(client, command).await?,
        Remote::Backup { file } => mesh::backup(client, &file).await?,
        Remote::Policy(command) => policy::policy(client, command).await?,
        Remote::Recover => mesh::recover(client).await?,
    }
    Ok(Exit::Done)
}

fn exit_for(error: &anyhow::Error) -> Exit {
    match error.downcast_ref::<Failure>().map(|failure| failure.kind) {
        Some(FailureKind::Invalid) => Exit::BadInput,
        Some(FailureKind::Refused | FailureKind::Removing | FailureKind::NoQuorum) => Exit::Refused,
        None if error.is::<mesh_compose::Error>() => Exit::BadInput,
        _ => Exit::Error,
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

fn start_logging(as_json: bool) -> Result<()> {
    let filter = std::env::var("MESHNODE_LOG").unwrap_or_else(|_| "meshnode=info".into());
    let filter: Targets = filter.parse().map_err(|error| {
        anyhow::anyhow!("MESHNODE_LOG is not a filter such as meshnode=debug: {error}")
    })?;
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match as_json {
        true => lines.json().flatten_event(true).boxed(),
        false => lines.with_ansi(std::io::stderr().is_terminal()).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
    Ok(())
}
