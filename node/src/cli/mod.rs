//! The command line.

mod access;
mod backup;
mod connect;
mod context;
mod deploy;
mod doctor;
mod exec;
mod exit;
#[cfg(target_os = "linux")]
mod host;
mod images;
mod ingress;
mod logs;
mod mesh;
mod modules;
mod node;
mod once;
mod output;
mod policy;
mod progress;
mod reads;
mod replay;
mod request;
mod rollout;
mod scaffold;
mod services;

mod simulate;
mod stats;
mod storage;
mod ui;
mod volume;
mod wait;
mod webhook;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use connect::Destination;
use exit::{Exit, exit_for};
use mesh_api::client::Client;

use crate::remote::relay;

/// Runs Compose files on a mesh of Linux hosts
#[derive(Parser)]
#[command(name = "meshnode", version)]
struct Cli {
    #[command(flatten)]
    destination: Destination,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    #[cfg(target_os = "linux")]
    #[command(flatten)]
    Host(host::Command),
    /// Read Compose files, and list what would be ignored; needs no node
    Check(deploy::Files),
    /// Run a command in a task, and exit with its status
    Exec(exec::Options),
    /// Run a command once in a new task of a service, and exit with its status
    Run(exec::RunOptions),
    /// Open the dashboard in a browser, served from this machine
    Ui(ui::Options),
    #[command(flatten)]
    Remote(Remote),
    /// Save meshes elsewhere by name, and choose among them
    #[command(subcommand)]
    Context(context::Command),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    #[command(hide = true)]
    ManPages { directory: PathBuf },
    #[command(hide = true)]
    Relay,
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
    /// Make and revoke credentials, for a laptop or CI
    #[command(subcommand)]
    Access(access::Command),
    /// Have a URL told of rollbacks, lost nodes and other trouble
    #[command(subcommand)]
    Webhook(webhook::Command),
    /// Check this host and its links to the others, and say what to do about each fault
    Doctor(doctor::Options),
    /// Call the HTTP API, and print its answer
    Request(request::Options),
}

pub fn main() -> ExitCode {
    let matches = Cli::command().get_matches();
    let Cli { mut destination, json, command } =
        Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if json {
        output::use_json();
    }
    let status = destination.prefer_flags(&matches).and_then(|()| run(command, destination));
    ExitCode::from(status.unwrap_or_else(|error| {
        output::note(format_args!("error: {error:#}"));
        exit_for(&error) as u8
    }))
}

fn run(command: Command, destination: Destination) -> Result<u8> {
    let done = |result: Result<()>| result.map(|()| Exit::Done as u8);
    match command {
        #[cfg(target_os = "linux")]
        Command::Host(command) => host::run(command, destination.socket),
        Command::Check(files) => done(deploy::check(&files)),
        Command::Exec(options) => {
            block_on(destination.call(async |client, _| exec::exec(client, options).await))
        }
        Command::Run(options) => {
            block_on(destination.call(async |client, _| exec::run(client, options).await))
        }
        Command::Ui(options) => {
            let flags = destination.flags();
            done(block_on(destination.call(async |client, _| ui::ui(client, flags, options).await)))
        }
        Command::Remote(command) => block_on(destination.call(async |client, is_elsewhere| {
            Ok(call(client, is_elsewhere, command).await? as u8)
        })),
        Command::Context(command) => done(context::run(command, destination.hosts)),
        Command::Relay => done(block_on(relay::main(connect::find_socket(destination.socket)?))),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "meshnode", &mut script);
            output::say(String::from_utf8_lossy(&script));
            done(Ok(()))
        }
        Command::ManPages { directory } => {
            done(clap_mangen::generate_to(Cli::command(), directory).map_err(Into::into))
        }
        Command::CompilePolicy { output } => mesh_policy_host::cache::compiler_main(&output),
    }
}

async fn call(client: &Client, is_elsewhere: bool, command: Remote) -> Result<Exit> {
    match command {
        Remote::Deploy(options) => deploy::deploy(client, options).await,
        Remote::Reads(command) => reads::run(client, command).await.map(|()| Exit::Done),

        Remote::Stats(options) => stats::stats(client, options).await.map(|()| Exit::Done),
        Remote::Access(command) => access::run(client, command).await.map(|()| Exit::Done),
        Remote::Request(options) => request::request(client, options).await.map(|()| Exit::Done),
        Remote::Webhook(command) => webhook::run(client, command).await.map(|()| Exit::Done),
        Remote::Volume(command) => volume::run(client, command).await,
        Remote::Services(command) => services::run(client, command).await,
        Remote::Storage(command) => storage::run(client, command).await,
        Remote::Ingress { command } => ingress::run(client, command).await.map(|()| Exit::Done),
        Remote::Doctor(options) => doctor::doctor(client, is_elsewhere, options).await,
        Remote::Mesh(command) => mesh::run(client, command).await,
        Remote::Policy(command) => policy::policy(client, command).await.map(|()| Exit::Done),
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
