//! The commands, one file per subject.

mod access;
mod backup;
mod backup_target;
mod context;
mod deploy;
pub mod dev;
pub mod doctor;
mod drain;
mod exec;
mod fact;
mod failover;
mod history;
mod hosts;
mod ingress;
mod logs;
mod mesh;
mod node;
mod policy;
mod reads;
mod request;
mod restore;
mod rollout;
mod scaffold;
mod services;
mod setup;
mod simulate;
mod stats;
mod storage;
mod ui;
mod volume;
mod volume_backup;
mod webhook;

use std::path::PathBuf;

use anyhow::Result;
use doctor::CheckHost;
use mesh_api::client::Client;
use mesh_core::model::ContentKind;

use crate::{
    block_on,
    connect::{self, Destination},
    exit::Exit,
    output,
    remote::relay,
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Validate Compose files, and list the keys that would be ignored; needs no node
    Check(deploy::Files),
    /// Install meshnode on hosts over SSH, and found or join a mesh with them
    Setup(setup::Options),
    /// Run a command in a task, and exit with its status
    Exec(exec::Options),
    /// Run a command once in a new task of a service, and exit with its status
    Run(exec::RunOptions),
    /// Open the dashboard in a browser, served from this machine
    Ui(ui::Options),
    #[command(flatten)]
    Remote(Remote),
    /// Save connections to remote meshes, and switch between them
    #[command(subcommand)]
    Context(context::Command),
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a directory
    #[command(hide = true)]
    ManPages { directory: PathBuf },
    #[command(hide = true)]
    Relay,
    #[command(hide = true)]
    CompilePolicy { output: PathBuf },
}

/// The commands that may call a node. Each module defines and runs its own.
#[derive(clap::Subcommand)]
pub(crate) enum Remote {
    /// Apply Compose files, and wait until their services are stable
    Deploy(deploy::Options),
    #[command(flatten)]
    Reads(reads::Command),
    /// Show tasks' CPU, memory and requests, live on a terminal, or with --since their history
    Stats(stats::Options),
    #[command(flatten)]
    Services(services::Command),
    /// Manage the secrets that Compose files declare as `external`
    #[command(subcommand)]
    Secret(storage::Command),
    /// Manage the configs that Compose files declare as `external`
    #[command(subcommand)]
    Config(storage::Command),
    /// List, back up, restore, move, export, import and delete volumes
    #[command(subcommand)]
    Volume(volume::Command),
    /// Choose the restic repository that volumes and the catalog are backed up to
    #[command(subcommand)]
    BackupTarget(backup_target::Command),
    #[command(flatten)]
    Mesh(mesh::Command),
    /// List and add the hosts that the mesh serves, and renew their certificates
    Ingress {
        #[command(subcommand)]
        command: Option<ingress::Command>,
    },
    /// Show a service's visitors a maintenance page, without stopping it
    #[command(subcommand)]
    Maintenance(ingress::Maintenance),
    /// Create, test and manage policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Tell policies about the outside world, such as an incident
    #[command(subcommand)]
    Fact(fact::Command),
    /// Create and revoke credentials, for a laptop or CI
    #[command(subcommand)]
    Access(access::Command),
    /// Send alerts about rollbacks, lost nodes and other failures to a URL
    #[command(subcommand)]
    Webhook(webhook::Command),
    /// Check this host and its connections to other nodes, and suggest fixes
    Doctor(doctor::Options),
    /// Call the HTTP API, and print the response
    Request(request::Options),
}

/// Not generic over the host's commands, so that it is compiled here and not with the binary.
pub(crate) fn run(
    command: Command,
    destination: Destination,
    definition: fn() -> clap::Command,
    check_host: CheckHost,
) -> Result<u8> {
    let done = |result: Result<()>| result.map(|()| Exit::Done as u8);
    match command {
        Command::Check(files) => done(block_on(deploy::check(&files))),
        Command::Setup(options) => Ok(block_on(setup::setup(destination, options))? as u8),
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
        Command::Remote(command) => block_on(destination.call(async |client, is_remote| {
            Ok(call(client, (!is_remote).then_some(check_host), command).await? as u8)
        })),
        Command::Context(command) => done(context::run(command, destination.hosts)),
        Command::Relay => done(block_on(relay::main(connect::find_socket(destination.socket)?))),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut definition(), "meshnode", &mut script);
            output::say(String::from_utf8_lossy(&script));
            done(Ok(()))
        }
        Command::ManPages { directory } => {
            done(clap_mangen::generate_to(definition(), directory).map_err(Into::into))
        }
        Command::CompilePolicy { output } => mesh_policy_host::cache::compiler_main(&output),
    }
}

async fn call(client: &Client, check_host: Option<CheckHost>, command: Remote) -> Result<Exit> {
    match command {
        Remote::Deploy(options) => deploy::deploy(client, options).await,
        Remote::Reads(command) => reads::run(client, command).await.map(|()| Exit::Done),
        Remote::Stats(options) => stats::stats(client, options).await.map(|()| Exit::Done),
        Remote::Access(command) => access::run(client, command).await.map(|()| Exit::Done),
        Remote::Request(options) => request::request(client, options).await.map(|()| Exit::Done),
        Remote::Webhook(command) => webhook::run(client, command).await.map(|()| Exit::Done),
        Remote::Volume(command) => volume::run(client, command).await,
        Remote::BackupTarget(command) => {
            backup_target::run(client, command).await.map(|()| Exit::Done)
        }
        Remote::Services(command) => services::run(client, command).await,
        Remote::Secret(command) => storage::run(client, ContentKind::Secret, command).await,
        Remote::Config(command) => storage::run(client, ContentKind::Config, command).await,
        Remote::Ingress { command } => ingress::run(client, command).await,
        Remote::Maintenance(command) => {
            ingress::maintain(client, command).await.map(|()| Exit::Done)
        }
        Remote::Doctor(options) => doctor::doctor(client, check_host, options).await,
        Remote::Mesh(command) => mesh::run(client, command).await,
        Remote::Fact(command) => fact::run(client, command).await.map(|()| Exit::Done),
        Remote::Policy(command) => policy::policy(client, command).await.map(|()| Exit::Done),
    }
}
