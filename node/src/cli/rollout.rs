//! `rollout`.

use anyhow::Result;
use mesh_api::{
    RevisionView,
    client::{Client, escape},
};
use mesh_core::{catalog::Effect, ids::RevisionNo, status::ServiceStatus, text};

use super::{
    exit::Exit,
    output,
    output::say,
    reads,
    wait::{Goal, WaitOptions, Waiter, Watch},
};
use crate::flags;

#[derive(clap::Args)]
pub struct Awaited {
    service: String,
    #[command(flatten)]
    wait: WaitOptions,
}

#[derive(clap::Subcommand)]
pub enum Rollout {
    /// Show how far the latest rollout has come
    Status { service: String },
    /// List the kept revisions, oldest first
    History { service: String },
    /// Take no further step until it is resumed
    Pause { service: String },
    /// Go on with a paused rollout, or try an aborted one again
    Resume(Awaited),
    /// End it, each slot keeping its revision
    Cancel { service: String },
    /// Replace every task, as an update would
    Restart(Awaited),
    /// Go back to the newest stable revision before this one
    Undo {
        #[command(flatten)]
        target: Awaited,
        /// Go to this revision instead
        #[arg(long, value_name = "REVISION", value_parser = flags::whole_number)]
        to: Option<RevisionNo>,
    },
}

pub async fn run(client: &Client, command: Rollout) -> Result<Exit> {
    let at_once = |service| Awaited { service, wait: WaitOptions { detach: true, timeout: None } };
    let (action, Awaited { service, wait }, to) = match command {
        Rollout::Status { service } => {
            let status: ServiceStatus =
                client.get(&format!("services/{}", escape(&service))).await?;
            output::show(&status.rollout, |_| reads::print_rollout(&status));
            return Ok(Exit::Done);
        }
        Rollout::History { service } => {
            return history(client, &service).await.map(|()| Exit::Done);
        }
        Rollout::Pause { service } => ("pause", at_once(service), None),
        Rollout::Cancel { service } => ("cancel", at_once(service), None),
        Rollout::Resume(target) => ("resume", target, None),
        Rollout::Restart(target) => ("restart", target, None),
        Rollout::Undo { target, to } => ("undo", target, to),
    };
    let mut waiter = Waiter::new(&wait)?;
    let query = to.map(|revision| format!("?to={revision}")).unwrap_or_default();
    let changed =
        client.change(&format!("rollouts/{action}/{}{query}", escape(&service)), &()).await?;
    output::show(&changed, |_| {});
    let watches = changed.services.iter().map(|it| {
        let action_taken = match action {
            "pause" => "paused the rollout of",
            "cancel" => "cancelled the rollout of",
            "undo" => "rolling back to",
            _ if it.effect == Effect::Nothing => "nothing to resume, at",
            _ => "rolling out",
        };
        say(format_args!("{}: {action_taken} revision {}", it.name, it.revision));
        Watch { id: it.id, name: it.name.to_string(), goal: Goal::Rollout(it.rollout) }
    });
    waiter.wait(client, watches.collect()).await
}

async fn history(client: &Client, service: &str) -> Result<()> {
    let revisions: Vec<RevisionView> =
        client.get(&format!("revisions/{}", escape(service))).await?;
    let row = |it: &RevisionView| {
        let revision = format!("{}{}", it.revision, if it.current { " (current)" } else { "" });
        let stable = if it.stable { "yes" } else { "no" };
        [
            revision,
            stable.into(),
            it.slots.to_string(),
            it.created_at.to_string(),
            output::brief(&it.runs),
            text::list(&it.changes),
        ]
    };
    output::show(&revisions, |it| {
        output::table(
            ["REVISION", "STABLE", "SLOTS", "CREATED", "RUNS", "CHANGED"],
            it.iter().map(row),
        )
    });
    Ok(())
}
