//! `node upgrade`.

use std::time::Duration;

use anyhow::Result;
use mesh_api::{HostStatus, NodeView, UpgradeNode, client::Client};
use mesh_core::text;

use super::{choose, interrupted, order, peek, poll, recovery::Baseline, refusal, status};
use crate::{
    exit::Exit,
    flags,
    output::{self, say},
    program::{Program, ProgramOptions},
    stop::Stop,
    upload,
};

/// For installing a binary twice, besides the waits for a healthy daemon.
const INSTALL_TIME: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Options {
    /// [default: all]
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    #[command(flatten)]
    program: ProgramOptions,
    /// Only say which nodes would be upgraded
    #[arg(long)]
    dry_run: bool,
    /// How long each node has to become healthy
    #[arg(long, value_name = "T", default_value = "2m", value_parser = flags::duration)]
    timeout: Duration,
}

pub async fn run(client: &Client, options: Options) -> Result<Exit> {
    let (program, mut due) = (Program::open(options.program)?, Vec::new());
    // All are checked before the first is changed.
    for node in choose(client, &options.nodes).await? {
        let host = status(client, &node).await?;
        program.mismatch(&host.architecture).map_or(Ok(()), |why| Err(refusal(&node, &why)))?;
        match host.program == program.blob.digest && !host.is_upgrading {
            true => say(format_args!("{}: already runs this binary", node.name)),
            false => due.push(node),
        }
    }
    if options.dry_run {
        due.iter()
            .for_each(|it| say(format_args!("{}: would be upgraded from {}", it.name, it.version)));
        return Ok(Exit::Done);
    }
    let mut stop = Stop::listen()?;
    for node in &due {
        let baseline = Baseline::take(client).await?;
        let upgrading = async {
            anyhow::Ok(match upgrade(client, node, &program, options.timeout).await? {
                Exit::Done if !baseline.until_regained(client, node, options.timeout).await => {
                    Exit::Halted
                }
                exit => exit,
            })
        };
        match stop
            .unless_stopped(upgrading)
            .await
            .unwrap_or_else(|| Ok(interrupted(node, "upgrade")))?
        {
            Exit::Done => {}
            exit => return Ok(exit),
        }
    }
    Ok(Exit::Done)
}

async fn upgrade(
    client: &Client,
    node: &NodeView,
    program: &Program,
    patience: Duration,
) -> Result<Exit> {
    let (name, digest) = (&node.name, program.blob.digest);
    let stored = upload::state(client, digest).await?;
    if stored.size.is_none() {
        say(format_args!(
            "sending {}",
            text::bytes(program.blob.size - stored.received.min(program.blob.size))
        ));
        upload::send(client, &program.path, program.blob, stored.received).await?;
    }
    say(format_args!("{name}: upgrading from {}", node.version));
    // An earlier command may have begun this one.
    if !status(client, node).await?.is_upgrading {
        let request = UpgradeNode { program: digest, patience_seconds: patience.as_secs() as u32 };
        order(client, node, "upgrade", &request).await?;
    }
    let path = format!("hosts/{}", node.id);
    let ended = async || peek::<HostStatus>(client, &path).await.filter(|it| !it.is_upgrading);
    let (exit, why) = match poll(patience * 2 + INSTALL_TIME, ended).await {
        Some(host) if host.program == digest && host.upgrade_failure.is_none() => {
            say(format_args!("{name}: upgraded, and healthy"));
            return Ok(Exit::Done);
        }
        Some(HostStatus { upgrade_failure: Some(why), .. }) => (Exit::RolledBack, why),
        Some(_) => (Exit::Halted, "it runs another binary than the one that was sent".into()),
        None => (Exit::Halted, "it does not answer; see `journalctl -u meshnode` there".into()),
    };
    output::note(format_args!("{name}: the upgrade failed: {why}. No further node was changed"));
    Ok(exit)
}
