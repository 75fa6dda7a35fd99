//! `meshnode doctor`.

use std::path::PathBuf;

use anyhow::Result;
use mesh_api::{Check, CheckStatus, client::Client};

use super::{
    exit::Exit,
    output::{say_line, show},
};

/// For a host whose node is not running. One that is has its own.
#[derive(clap::Args)]
pub struct Options {
    /// The data directory to check if no node is running [default: as for start]
    #[arg(long, env = "MESHNODE_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The container engine to check if no node is running [default: as for start]
    #[arg(long, env = "MESHNODE_DOCKER_HOST", value_name = "URL")]
    docker_host: Option<String>,
}

pub async fn doctor(client: &Client, is_elsewhere: bool, options: Options) -> Result<Exit> {
    let checks = match client.get::<Vec<Check>>("doctor").await {
        Ok(checks) => checks,
        Err(error) if is_elsewhere => return Err(error),
        Err(error) => without_node(options, error).await?,
    };
    show(&checks, |checks| {
        for Check { subject, status, message, remedy } in checks {
            let status = format!("{status:?}").to_lowercase();
            say_line(format_args!("{status:8} {subject}: {message}"));
            remedy.iter().for_each(|remedy| say_line(format_args!("{:8} remedy: {remedy}", "")));
        }
    });
    let has_problem = checks.iter().any(|check| check.status == CheckStatus::Problem);
    Ok(if has_problem { Exit::Error } else { Exit::Done })
}

#[cfg(target_os = "linux")]
async fn without_node(options: Options, error: anyhow::Error) -> Result<Vec<Check>> {
    use crate::doctor::host;

    let data = mesh_os::data_dir::DataDir::given_or_default(options.data_dir)?;
    let engine = mesh_keeper::engine::Engine::find(options.docker_host.as_deref())?;
    let remedy = "run this again once the node runs, to check its links too";
    let node = Check::warning("node", format!("{error:#}"), remedy);
    Ok([vec![node], host::examine(&data, &engine).await, host::default_ports()].concat())
}

#[cfg(not(target_os = "linux"))]
async fn without_node(_: Options, error: anyhow::Error) -> Result<Vec<Check>> {
    Err(error)
}
