//! The command line. It talks to a node through the API, so it needs no daemon and builds for
//! macOS. On Linux, the binary adds the commands that run a node through [`HostCommands`].

pub mod commands;
mod comparison;
mod connect;
mod contexts;
pub mod exit;
pub mod flags;
mod images;
mod modules;
mod once;
pub mod output;
mod program;
mod progress;
mod prompt;
mod remote;
mod replay;
mod stop;
mod upload;
mod wait;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, error};
use commands::doctor;
use connect::Destination;
use exit::exit_for;
use futures::FutureExt;
use mesh_api::Check;

/// The commands that run a node or its parts.
pub trait HostCommands: clap::Subcommand {
    /// Returns the exit status. `socket` is the value of `--socket`.
    fn run(self, socket: Option<PathBuf>) -> Result<u8>;

    /// What `doctor` reports when the local node cannot be reached because of `error`.
    fn check_host(
        _: doctor::Options,
        error: anyhow::Error,
    ) -> impl Future<Output = Result<Vec<Check>>> + 'static {
        async { Err(error) }
    }
}

/// For a system that cannot run a node.
#[derive(clap::Subcommand)]
pub enum NoHostCommands {}

impl HostCommands for NoHostCommands {
    fn run(self, _: Option<PathBuf>) -> Result<u8> {
        match self {}
    }
}

/// Runs Compose files on a mesh of Linux hosts
#[derive(Parser)]
#[command(name = "meshnode", version)]
struct Cli<H: HostCommands> {
    #[command(flatten)]
    destination: Destination,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: AnyCommand<H>,
}

#[derive(clap::Subcommand)]
enum AnyCommand<H: HostCommands> {
    #[command(flatten)]
    Host(H),
    #[command(flatten)]
    Portable(Box<commands::Command>),
}

pub fn main<H: HostCommands>() -> ExitCode {
    let matches = Cli::<H>::command().try_get_matches().unwrap_or_else(|it| with_tip(it).exit());
    let Cli { mut destination, json, command } =
        Cli::<H>::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    if json {
        output::use_json();
    }
    let status = destination.prefer_flags(&matches).and_then(|()| match command {
        AnyCommand::Host(command) => command.run(destination.socket),
        AnyCommand::Portable(command) => {
            let check_host = |options, error| H::check_host(options, error).boxed_local();
            commands::run(*command, destination, Cli::<H>::command, check_host)
        }
    });
    ExitCode::from(status.unwrap_or_else(|error| {
        output::note(format_args!("error: {error:#}"));
        exit_for(&error) as u8
    }))
}

/// Points from the words that other tools use to the command that is meant.
fn with_tip(mut error: clap::Error) -> clap::Error {
    let word = error.get(error::ContextKind::InvalidSubcommand).map(ToString::to_string);
    let tip = match word.as_deref() {
        Some("rollback") => "meshnode rollout undo",
        Some("drain") => "meshnode node drain",
        Some("ls") if std::env::args_os().any(|it| it == "node") => "meshnode nodes",
        _ => return error,
    };
    error.insert(error::ContextKind::SuggestedSubcommand, error::ContextValue::String(tip.into()));
    error
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
