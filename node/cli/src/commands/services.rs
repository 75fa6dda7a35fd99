//! Commands that change running services: `scale`, `suspend`, `switchover`, `rm` and others.

use std::{collections::BTreeMap, io::IsTerminal};

use anyhow::Result;
use mesh_api::{
    Changed, FailureKind, Remove, ServiceView,
    client::{Client, escape},
};
use mesh_core::{
    catalog::{Effect, Submission},
    ids::{Index, SlotNo},
    status::{Goal, ServiceState},
    text,
};

use super::rollout;
use crate::{
    exit::{Exit, failure_kind},
    flags,
    once::Once,
    output::{self, say},
    prompt,
    wait::{WaitOptions, Waiter, Watch},
};

#[derive(clap::Args)]
pub struct Several {
    #[arg(required = true, value_name = "SERVICE")]
    services: Vec<String>,
    #[command(flatten)]
    wait: WaitOptions,
}

#[derive(clap::Args)]
pub struct RemoveOptions {
    #[arg(value_name = "SERVICE", required_unless_present = "project", conflicts_with = "project")]
    services: Vec<String>,
    /// Remove every service of this project
    #[arg(short, long)]
    project: Option<String>,
    /// Also remove the services that depend on these, if the policies allow it
    #[arg(long)]
    cascade: bool,
    /// Then delete the project's own volumes, with their data
    #[arg(long, conflicts_with_all = ["services", "detach"])]
    volumes: bool,
    /// Do not wait for lost nodes or a failing unbind command
    #[arg(long)]
    force: bool,
    /// Show what would be removed, without changing anything
    #[arg(long)]
    dry_run: bool,
    /// Do not ask before changing a service that was not named
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    wait: WaitOptions,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set services' replica counts
    Scale {
        #[arg(required = true, value_name = "SERVICE=N", value_parser = flags::replicas)]
        counts: Vec<(String, u32)>,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Stop services' tasks until `resume`; a deploy does not restart them
    Suspend(Several),
    /// Start suspended services with their previous replica counts, or wake sleeping ones
    Resume(Several),
    /// Run a scheduled service now, and wait for the result
    Trigger {
        service: String,
        #[command(flatten)]
        once: Once,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Make a replica the primary of a replicated service, and wait for that
    Switchover {
        service: String,
        /// The slot to promote [default: the one that the `elect` policy chooses]
        #[arg(value_parser = flags::slot)]
        slot: Option<SlotNo>,
        /// If no copy is known to have every commit, promote one anyway; `why` says what is at risk
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        once: Once,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Inspect, pause, resume and undo rollouts
    #[command(subcommand)]
    Rollout(rollout::Rollout),
    /// Spread tasks evenly across the nodes
    Rebalance {
        service: Option<String>,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Remove services, and wait until their tasks have ended
    Rm(RemoveOptions),
    /// Stop a leftover task: a duplicate that was kept, or an unknown one after a recovery
    Stop { task: String },
}

pub async fn run(client: &Client, command: Command) -> Result<Exit> {
    match command {
        Command::Scale { counts, wait } => scale(client, counts.into_iter().collect(), &wait).await,
        Command::Suspend(several) => suspend(client, "suspend", several).await,
        Command::Resume(several) => suspend(client, "resume", several).await,
        Command::Trigger { service, once, wait } => {
            let path = format!("trigger/{}", escape(&service));
            change_once(client, &path, once, &wait, Goal::Run).await
        }
        Command::Switchover { service, slot, force, once, wait } => {
            let slot = slot.map(|it| format!("&slot={it}")).unwrap_or_default();
            let path = format!("switchover/{}?force={force}{slot}", escape(&service));
            change_once(client, &path, once, &wait, Goal::Switchover).await
        }
        Command::Rollout(command) => rollout::run(client, command).await,
        Command::Rebalance { service, wait } => rebalance(client, service, &wait).await,
        Command::Rm(options) => remove(client, options).await,
        Command::Stop { task } => {
            let path = format!("tasks/{}/stop", escape(&task));
            client.change(&path, &()).await.map(|_| Exit::Done)
        }
    }
}

async fn scale(client: &Client, counts: BTreeMap<String, u32>, wait: &WaitOptions) -> Result<Exit> {
    let mut waiter = Waiter::new(wait)?;
    let changed = client.change("scale", &counts).await?;
    output::show(&changed, |_| {});
    let watches = changed.services.iter().zip(counts.values()).map(|(it, count)| {
        let change = it.changes.first().map(|change| format!("scaling {change}"));
        say(format_args!("{}: {}", it.name, change.as_deref().unwrap_or("unchanged")));
        Watch::of(it, Goal::Scaled(*count))
    });
    waiter.wait(client, watches).await
}

async fn suspend(client: &Client, action: &str, several: Several) -> Result<Exit> {
    let mut waiter = Waiter::new(&several.wait)?;
    let changed = client.change(action, &several.services).await?;
    output::show(&changed, |_| {});
    let watch = |it: &Submission| match it.effect {
        Effect::Retry => Watch::rollout(it),
        _ => Watch::of(it, Goal::Suspended(action == "suspend")),
    };
    waiter.wait(client, changed.services.iter().map(watch)).await
}

/// `goal` gets the id by which the command's outcome is recorded.
async fn change_once(
    client: &Client,
    path: &str,
    once: Once,
    wait: &WaitOptions,
    goal: fn(Index) -> Goal,
) -> Result<Exit> {
    let mut waiter = Waiter::new(wait)?;
    let changed = once.change(client, path).await?;
    output::show(&changed, |_| {});
    waiter.wait(client, changed.services.iter().map(|it| Watch::of(it, goal(it.rollout)))).await
}

async fn rebalance(client: &Client, service: Option<String>, wait: &WaitOptions) -> Result<Exit> {
    let mut waiter = Waiter::new(wait)?;
    let names = match service {
        Some(name) => vec![name],
        None => {
            let all: Vec<ServiceView> = client.get("services").await?;
            let staying = all.iter().filter(|it| it.state != ServiceState::Removing);
            staying.map(|it| it.id.to_string()).collect()
        }
    };
    let mut watches = Vec::new();
    for name in names {
        let changed = client.change(&format!("rollouts/rebalance/{}", escape(&name)), &()).await?;
        watches.extend(changed.services.iter().map(|it| Watch::of(it, Goal::Rebalanced)));
    }
    waiter.wait(client, watches).await
}

async fn remove(client: &Client, options: RemoveOptions) -> Result<Exit> {
    let RemoveOptions { services, project, cascade, volumes, force, dry_run, yes, wait } = options;
    let mut request = Remove { services, project, cascade, force, dry_run, confirmed: None };
    if !dry_run && !yes && std::io::stdin().is_terminal() {
        // A refusal is left to the real request, which records it.
        let preview = client
            .change("remove", &Remove { dry_run: true, ..request.clone() })
            .await
            .unwrap_or_default();
        if !preview.bystanders().is_empty() {
            describe_removal(&preview, true);
            prompt::confirm()?;
        }
        request.confirmed = Some(preview.bystanders());
    }
    let mut waiter = Waiter::new(&wait)?;
    let emptied = request.project.as_deref().filter(|_| volumes);
    let changed = match client.change("remove", &request).await {
        Err(error) if failure_kind(&error) != Some(FailureKind::NotFound) => return Err(error),
        Err(error) if request.project.is_none() => {
            return Err(FailureKind::NotFound
                .because(format!("{error}. `rm -p` removes a project"))
                .into());
        }
        // An earlier `rm -p` may have left its volumes.
        Err(error) if let Some(project) = emptied => {
            let deleted = delete_volumes(client, project, dry_run).await?;
            output::show(&deleted, |_| {});
            return if deleted.volumes.is_empty() { Err(error) } else { Ok(Exit::Done) };
        }
        changed => changed?,
    };
    output::show(&changed, |_| {});
    describe_removal(&changed, dry_run);
    let exit =
        if dry_run { Exit::Done } else { waiter.wait(client, removal_watches(&changed)).await? };
    let (own, others) = (text::list(&changed.volumes), text::list(&changed.other_volumes));
    match emptied {
        Some(project) if !dry_run && exit == Exit::Done => {
            drop(delete_volumes(client, project, false).await?)
        }
        _ if own.is_empty() => {}
        Some(_) if dry_run => say(format_args!("these volumes would be deleted: {own}")),
        _ => say(format_args!(
            "these volumes are kept: {own}; `meshnode rm -p {} --volumes` deletes them",
            request.project.unwrap_or_default()
        )),
    }
    if !others.is_empty() {
        say(format_args!(
            "these volumes are not the project's alone, and are kept: {others}; `meshnode volume \
             rm` deletes one"
        ));
    }
    Ok(exit)
}

async fn delete_volumes(client: &Client, project: &str, dry_run: bool) -> Result<Changed> {
    let path = format!("projects/{}/volumes?dry-run={dry_run}", escape(project));
    let (deleted, verb) =
        (client.delete(&path).await?, if dry_run { "would delete" } else { "deleted" });
    deleted.volumes.iter().for_each(|it| say(format_args!("{verb} volume {it}")));
    Ok(deleted)
}

pub fn describe_removal(changed: &Changed, dry_run: bool) {
    let (unbinding, removing) =
        if dry_run { ("would be unbound", "would be removed") } else { ("unbinding", "removing") };
    for it in &changed.unbound {
        say(format_args!("{}: {unbinding} from {}", it.consumer, it.provider));
    }
    for it in &changed.removed {
        let cause = if it.cascaded { " (--cascade)" } else { "" };
        say(format_args!("{}: {removing}{cause}", it.service));
    }
}

pub fn removal_watches(changed: &Changed) -> impl Iterator<Item = Watch> {
    changed.removed.iter().map(|it| Watch { id: it.id, name: it.service.clone(), goal: Goal::Gone })
}
