//! `volume failover`.

use std::{io::IsTerminal, time::Duration};

use anyhow::Result;
use mesh_api::{
    FailOver, FailoverView,
    client::{Client, escape},
};
use mesh_core::text;

use crate::{
    exit::Exit,
    output::{self, say, show},
    prompt,
    wait::{WaitOptions, Waiter, Watch},
};

#[derive(clap::Args)]
pub struct Options {
    pub name: String,
    /// The standby to use [default: the one with the newest copy]
    node: Option<String>,
    /// Only say what would be lost
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    pub wait: WaitOptions,
}

pub enum Next {
    Exit(Exit),
    /// The volume's node is running, so nothing has to be lost.
    MoveTo(String),
}

async fn post(client: &Client, name: &str, request: FailOver) -> Result<FailoverView> {
    client.post(&format!("volumes/{}/failover", escape(name)), &request).await
}

async fn preview(client: &Client, name: &str, node: Option<String>) -> Result<FailoverView> {
    post(client, name, FailOver { node, max_loss_seconds: None, dry_run: true }).await
}

pub async fn fail_over(client: &Client, options: &Options) -> Result<Next> {
    let preview = preview(client, &options.name, options.node.clone()).await?;
    say(describe(&preview));
    if options.dry_run {
        show(&preview, |_| {});
        return Ok(Next::Exit(Exit::Done));
    }
    if preview.copied_at.is_none() {
        return Ok(Next::MoveTo(preview.to));
    }
    if !options.yes && std::io::stdin().is_terminal() {
        prompt::confirm()?;
    }
    let (mut waiter, max_loss_seconds) = (Waiter::new(&options.wait)?, Some(preview.loss_seconds));
    let request = FailOver { node: Some(preview.to), max_loss_seconds, dry_run: false };
    let done = post(client, &options.name, request).await?;
    done.warnings.iter().for_each(output::warn);
    if done.copied_at.is_none() {
        say(describe(&done));
        return Ok(Next::MoveTo(done.to));
    }
    show(&done, |it| say(format_args!("{}: now on {}", text::list(&it.volumes), it.to)));
    waiter.wait(client, done.services.iter().map(Watch::settled)).await.map(Next::Exit)
}

fn describe(
    FailoverView { volumes, from, to, copied_at, loss_seconds, .. }: &FailoverView,
) -> String {
    let (volumes, loss) = (text::list(volumes), text::duration(Duration::from_secs(*loss_seconds)));
    match copied_at {
        None if from == to => format!("{volumes}: {from} is running, and has the newest data"),
        None => format!("{volumes}: {from} is running, so this is a move to {to}; nothing is lost"),
        Some(at) => format!(
            "{volumes}: failing over from {from} to {to} loses up to {loss} of writes, those after \
             {at}. If {from} returns, they are in its unused copy"
        ),
    }
}
