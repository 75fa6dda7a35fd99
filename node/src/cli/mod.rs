//! The command line.

mod connect;
mod deploy;
mod dev;
mod dev_cleanup;
mod doctor;
mod exec;
mod exit;
mod ingress;
mod logs;
mod mesh;
mod modules;
mod node;
mod output;
mod policy;
mod progress;
mod reads;
mod rollout;
mod scaffold;
mod services;
mod shutdown;
mod simulate;
mod stats;
mod storage;
mod volume;
mod wait;
mod webhook;

use std::{io::IsTerminal, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser};
use exit::{Exit, exit_for};
use mesh_api::client::Client;
use mesh_core::text::one_line;
use mesh_os::data_dir::DataDir;
use tracing_subscriber::{filter::Targets, fmt::format::debug_fn, prelude::*};

use crate::{daemon, flags};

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
        /// A setting of the mesh, as for `settings set`
        #[arg(long = "set", value_name = "KEY=VALUE", value_parser = flags::pair)]
        settings: Vec<(String, String)>,
        /// Once they run, deploy them again with this file overriding them
        #[arg(long, value_name = "FILE")]
        then: Option<PathBuf>,
        #[command(flatten)]
        files: deploy::Files,
    },
    /// Read Compose files, and list what would be ignored; needs no node
    Check(deploy::Files),
    /// Run a command in a task, and exit with its status
    Exec(exec::Options),
    /// Run a command once in a new task of a service, and exit with its status
    Run(exec::RunOptions),
    #[command(flatten)]
    Remote(Remote),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    #[command(hide = true)]
    ManPages { directory: PathBuf },
    #[command(hide = true)]
    DevCleanup { directory: PathBuf },
    #[command(hide = true)]
    Keeper { data_dir: PathBuf },
    #[command(hide = true)]
    Gateway { data_dir: PathBuf },
    #[command(hide = true)]
    CompilePolicy { output: PathBuf },
}

/// The commands that may call a node. Each subject lists and carries out its own.
#[derive(clap::Subcommand)]
enum Remote {
    /// Apply Compose files, and wait until their services are stable
    Deploy(deploy::Options),
    #[command(flatten)]
    Reads(reads::Command),
    /// Show what tasks use, live on a terminal
    Stats(stats::Options),
    #[command(flatten)]
    Services(services::Command),
    #[command(flatten)]
    Storage(storage::Command),
    /// List, move, export, import and delete volumes
    #[command(subcommand)]
    Volume(volume::Command),
    #[command(flatten)]
    Mesh(mesh::Command),
    /// List the hosts that the mesh serves, and their certificates
    Ingress {
        #[command(subcommand)]
        command: Option<ingress::Command>,
    },
    /// Write, try, add and replay policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Have a URL told of rollbacks, lost nodes and other trouble
    #[command(subcommand)]
    Webhook(webhook::Command),
    /// Check this host and its links to the others, and say what to do about each fault
    Doctor(doctor::Options),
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
        Command::Dev { nodes, settings, then, files } => {
            done(block_on(dev::dev(nodes, settings, &files, then)))
        }
        Command::DevCleanup { directory } => done(block_on(dev_cleanup::main(&directory))),
        Command::Check(files) => done(deploy::check(&files)),
        Command::Exec(options) => {
            block_on(async { exec::exec(&connect::find(socket)?, options).await })
        }
        Command::Run(options) => {
            block_on(async { exec::run(&connect::find(socket)?, options).await })
        }
        Command::Remote(command) => {
            block_on(async { call(&connect::find(socket)?, command).await }).map(|exit| exit as u8)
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
            done(DataDir::at(&data_dir).and_then(|data| Ok(mesh_keeper::zygote::main(&data)?)))
        }
        Command::Gateway { data_dir } => {
            done(DataDir::at(&data_dir).and_then(mesh_gateway::process::main))
        }
        Command::CompilePolicy { output } => mesh_policy_host::cache::compiler_main(&output),
    };
    ExitCode::from(status.unwrap_or_else(|error| {
        output::note(format_args!("error: {error:#}"));
        exit_for(&error) as u8
    }))
}

async fn call(client: &Client, command: Remote) -> Result<Exit> {
    match command {
        Remote::Deploy(options) => deploy::deploy(client, options).await,
        Remote::Reads(command) => reads::run(client, command).await.map(|()| Exit::Done),
        Remote::Stats(options) => stats::stats(client, options).await.map(|()| Exit::Done),
        Remote::Webhook(command) => webhook::run(client, command).await.map(|()| Exit::Done),
        Remote::Volume(command) => volume::run(client, command).await,
        Remote::Services(command) => services::run(client, command).await,
        Remote::Storage(command) => storage::run(client, command).await,
        Remote::Ingress { command } => ingress::run(client, command).await.map(|()| Exit::Done),
        Remote::Doctor(options) => doctor::doctor(client, options).await,
        Remote::Mesh(command) => mesh::run(client, command).await,
        Remote::Policy(command) => policy::policy(client, command).await.map(|()| Exit::Done),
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
        false => {
            let fields =
                debug_fn(|line, _, value| line.write_str(&one_line(&format!("{value:?}"))));
            lines.fmt_fields(fields).with_ansi(std::io::stderr().is_terminal()).boxed()
        }
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
    Ok(())
}
