//! `volume failover`.

use std::{io::IsTerminal, pin::pin, time::Duration};

use anyhow::Result;
use mesh_api::{
    FailOver, FailoverView,
    client::{Client, escape},
};
use mesh_core::text;
use tokio::time::timeout;

use crate::{
    exit::Exit,
    output::{self, say, show},
    prompt,
    wait::{WaitOptions, Waiter, Watch},
};

const SILENT_FOR: Duration = Duration::from_secs(2);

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

/// The node answers only once it knows whether the volume's node is lost, and has fenced it.
async fn post_patiently(
    client: &Client,
    name: &str,
    request: FailOver,
    awaited: &str,
) -> Result<FailoverView> {
    let mut posting = pin!(post(client, name, request));
    if let Ok(answer) = timeout(SILENT_FOR, &mut posting).await {
        return answer;
    }
    output::note(format_args!("{name}: waiting until {awaited}"));
    posting.await
}

pub async fn fail_over(client: &Client, options: &Options, waiter: &mut Waiter) -> Result<Next> {
    let request = FailOver { node: options.node.clone(), max_loss_seconds: None, dry_run: true };
    let previewing =
        post_patiently(client, &options.name, request, "its node answers, or counts as lost");
    let preview = match waiter.until_interrupted(previewing).await {
        Ok(preview) => preview?,
        Err(exit) => return Ok(Next::Exit(exit)),
    };
    say(describe(&preview));
    if options.dry_run {
        show(&preview, |_| {});
        return Ok(Next::Exit(Exit::Done));
    }
    if preview.copied_at.is_none() {
        return Ok(Next::MoveTo(preview.to));
    }
    if !options.yes && std::io::stdin().is_terminal() {
        // On another thread, so that Ctrl-C is noticed.
        let (answer, answered) = tokio::sync::oneshot::channel();
        std::thread::spawn(|| answer.send(prompt::confirm()));
        match waiter.until_interrupted(answered).await {
            Ok(answer) => answer??,
            Err(exit) => return Ok(Next::Exit(exit)),
        }
    }
    let max_loss_seconds = Some(preview.loss_seconds);
    let request = FailOver { node: Some(preview.to), max_loss_seconds, dry_run: false };
    let failing_over =
        post_patiently(client, &options.name, request, "the old node's lease has ended");
    let done = match waiter.until_interrupted(failing_over).await {
        Ok(done) => done?,
        Err(exit) => {
            output::note(
                "stopped waiting; see `meshnode volume ls` for whether it has failed over",
            );
            return Ok(Next::Exit(exit));
        }
    };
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
