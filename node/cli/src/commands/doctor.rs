//! `meshnode doctor`.

use std::path::PathBuf;

use anyhow::Result;
use futures::future::LocalBoxFuture;
use mesh_api::{Check, CheckStatus, client::Client};

use crate::{
    exit::Exit,
    output::{say_line, show},
};

/// Used only if no node is running. A running node checks its own configuration.
#[derive(clap::Args)]
pub struct Options {
    /// The data directory to check if no node is running [default: as for start]
    #[arg(long, env = "MESHNODE_DATA_DIR", value_name = "DIR")]
    pub data_dir: Option<PathBuf>,
    /// The container engine to check if no node is running [default: as for start]
    #[arg(long, env = "MESHNODE_DOCKER_HOST", value_name = "URL")]
    pub docker_host: Option<String>,
}

pub(crate) type CheckHost =
    fn(Options, anyhow::Error) -> LocalBoxFuture<'static, Result<Vec<Check>>>;

/// `check_host` is absent if the node is on another host.
pub(crate) async fn doctor(
    client: &Client,
    check_host: Option<CheckHost>,
    options: Options,
) -> Result<Exit> {
    let checks = match (client.get::<Vec<Check>>("doctor").await, check_host) {
        (Err(error), Some(check_host)) => check_host(options, error).await?,
        (checks, _) => checks?,
    };
    show(&checks, |checks| print(checks));
    Ok(exit_for(&checks))
}

pub(super) fn print(checks: &[Check]) {
    for Check { subject, status, message, remedy } in checks {
        let status = format!("{status:?}").to_lowercase();
        say_line(format_args!("{status:8} {subject}: {message}"));
        remedy.iter().for_each(|remedy| say_line(format_args!("{:8} fix: {remedy}", "")));
    }
}

pub(super) fn exit_for(checks: &[Check]) -> Exit {
    let has_problem = checks.iter().any(|check| check.status == CheckStatus::Problem);
    if has_problem { Exit::Error } else { Exit::Done }
}
