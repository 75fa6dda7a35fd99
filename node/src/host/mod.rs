//! The commands that run a node or its parts, and so need Linux.

mod dev_cleanup;
mod install;
mod port_check;
mod shutdown;

use std::{io::IsTerminal, path::PathBuf};

use anyhow::Result;
use mesh_api::Check;
use mesh_cli::{
    HostCommands, block_on,
    commands::{dev, doctor::Options as DoctorOptions},
    exit::{Exit, exit_for},
    output,
};
use mesh_core::text::one_line;
use mesh_engine::Engine;
use mesh_os::data_dir::DataDir;
use tracing_subscriber::{filter::Targets, fmt::format::debug_fn, prelude::*};

use crate::{daemon, doctor, host_control::upgrade, traffic};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a node in the foreground
    Start(Box<daemon::Options>),
    /// Stop the tasks that a stopped node has left running, as before a shutdown
    StopTasks {
        /// The node's data directory [default: as for start]
        #[arg(long, env = "MESHNODE_DATA_DIR", value_name = "DIR")]
        data_dir: Option<PathBuf>,
    },
    /// Run Compose files on a throw-away mesh on this machine
    Dev(dev::Options),
    #[command(hide = true)]
    DevCleanup { directory: PathBuf },
    #[command(hide = true)]
    Install { destination: PathBuf },
    #[command(hide = true)]
    FinishUpgrade(upgrade::Options),
    #[command(hide = true)]
    CheckPorts(port_check::Options),
    #[command(hide = true)]
    Keeper { data_dir: PathBuf },
    #[command(hide = true)]
    Freezer { data_dir: PathBuf },
    #[command(hide = true)]
    Watchdog { data_dir: PathBuf },
    #[command(hide = true)]
    Gateway { data_dir: PathBuf },
    #[command(hide = true)]
    Tunnel { data_dir: PathBuf },
}

impl HostCommands for Command {
    fn run(self, socket: Option<PathBuf>) -> Result<u8> {
        let ran = match self {
            Self::Start(options) => {
                let as_json = output::wants_json() || options.log_format == daemon::LogFormat::Json;
                let ran =
                    start_logging(as_json).and_then(|()| daemon::process::main(*options, socket));
                if let Err(error) = &ran
                    && as_json
                    && tracing::enabled!(tracing::Level::ERROR)
                {
                    tracing::error!("{error:#}");
                    return Ok(exit_for(error) as u8);
                }
                ran
            }
            Self::StopTasks { data_dir } => block_on(shutdown::stop_tasks(data_dir, socket)),
            Self::Dev(options) => block_on(dev::dev(options)),
            Self::DevCleanup { directory } => block_on(dev_cleanup::main(&directory)),
            Self::Install { destination } => install::install(&destination),
            Self::FinishUpgrade(options) => block_on(upgrade::finish(options)),
            Self::CheckPorts(options) => block_on(port_check::check(options)),
            Self::Keeper { data_dir } => Ok(mesh_keeper::zygote::main(&DataDir::at(&data_dir)?)?),
            Self::Freezer { data_dir } => {
                mesh_keeper::freezer::helper::main(&DataDir::at(&data_dir)?)
            }
            Self::Watchdog { .. } => mesh_keeper::watchdog::main(),
            Self::Gateway { data_dir } => mesh_gateway::process::main(DataDir::at(&data_dir)?),
            Self::Tunnel { data_dir } => traffic::tunnel::process::main(&DataDir::at(&data_dir)?),
        };
        ran.map(|()| Exit::Done as u8)
    }

    async fn check_host(options: DoctorOptions, error: anyhow::Error) -> Result<Vec<Check>> {
        let data = DataDir::given_or_default(options.data_dir)?;
        let engine = Engine::find(options.docker_host.as_deref())?;
        let remedy = "start the node and run this again, to check its links too";
        let node = Check::warning("node", format!("{error:#}"), remedy);
        Ok([
            vec![node],
            doctor::host::examine(&data, &engine).await,
            doctor::backups::restic(false).await,
            doctor::host::default_ports(),
        ]
        .concat())
    }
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
