//! `rollout`: for one service, or for a project's releases.

use anyhow::Result;
use mesh_api::{
    FailureKind, ReleaseView, RevisionView, ServiceView, UndoRelease,
    client::{Client, escape},
};
use mesh_core::{
    catalog::{Effect, Submission},
    model::RolloutState,
    status::{Goal, ServiceStatus},
    text,
};

use super::reads;
use crate::{
    exit::Exit,
    flags,
    once::Once,
    output::{self, Column, or_dash, say},
    wait::{WaitOptions, Waiter, Watch},
};

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Subject {
    service: Option<String>,
    /// Act on a whole project instead of one service
    #[arg(short, long)]
    project: Option<String>,
}

#[derive(Default, clap::Args)]
pub struct Secrets {
    /// Use the current value of each external secret, not the one stored in the revision
    #[arg(long)]
    current_secrets: bool,
}

#[derive(clap::Subcommand)]
pub enum Rollout {
    /// Show the progress of the latest rollout
    Status { service: String },
    /// List a service's revisions or a project's releases, oldest first
    History(Subject),
    /// Pause a rollout until it is resumed. Its tasks and their shares of the traffic stay
    Pause { service: String },
    /// Continue a paused rollout, or retry an aborted one
    Resume {
        service: String,
        #[command(flatten)]
        once: Once,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Pass a release that is waiting for its judge
    Promote {
        service: String,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Record your approval of a service's rollout, or of all that a project has under way
    Approve(Subject),
    /// Cancel a rollout, leaving each slot at its current revision
    Cancel { service: String },
    /// Replace a service's tasks as an update would, or replace one slot's task
    Restart {
        #[arg(value_name = "SERVICE|SLOT")]
        service: String,
        #[command(flatten)]
        secrets: Secrets,
        #[command(flatten)]
        once: Once,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Roll back to the previous stable revision, or a project's previous good release
    Undo {
        #[command(flatten)]
        subject: Subject,
        /// Roll back to this revision or release instead
        #[arg(long, value_name = "NUMBER", value_parser = flags::whole_number)]
        to: Option<u32>,
        /// A note for the project's history
        #[arg(short, long, value_name = "TEXT", conflicts_with = "service")]
        message: Option<String>,
        #[command(flatten)]
        secrets: Secrets,
        #[command(flatten)]
        wait: WaitOptions,
    },
}

pub async fn run(client: &Client, command: Rollout) -> Result<Exit> {
    let at_once = WaitOptions { detach: true, timeout: None };
    let once = match &command {
        Rollout::Resume { once, .. } | Rollout::Restart { once, .. } => Some(once.clone()),
        _ => None,
    };
    let (action, service, wait, to, Secrets { current_secrets }) = match command {
        Rollout::Status { service } => {
            let status: ServiceStatus =
                client.get(&format!("services/{}", escape(&service))).await?;
            output::show(&status.rollout, |_| reads::print_rollout(&status));
            return Ok(Exit::Done);
        }
        Rollout::History(Subject { project: Some(project), .. }) => {
            return releases(client, &project).await;
        }
        Rollout::History(Subject { service, .. }) => {
            return revisions(client, &service.unwrap_or_default()).await;
        }
        Rollout::Undo { subject, to, message, secrets, wait } => {
            if let Some(project) = subject.project {
                let (message, Secrets { current_secrets }) = (message.unwrap_or_default(), secrets);
                let request = UndoRelease { to, current_secrets, message };
                return undo_release(client, &project, &request, &wait).await;
            }
            ("undo", subject.service.unwrap_or_default(), wait, to, secrets)
        }
        Rollout::Pause { service } => ("pause", service, at_once, None, Secrets::default()),
        Rollout::Promote { service, wait } => ("promote", service, wait, None, Secrets::default()),
        Rollout::Approve(Subject { project: Some(project), .. }) => {
            return approve_all(client, &project).await;
        }
        Rollout::Approve(Subject { service, .. }) => {
            ("approve", service.unwrap_or_default(), at_once, None, Secrets::default())
        }
        Rollout::Cancel { service } => ("cancel", service, at_once, None, Secrets::default()),
        Rollout::Resume { service, wait, .. } => {
            ("resume", service, wait, None, Secrets::default())
        }
        Rollout::Restart { service, secrets, wait, .. } => {
            ("restart", service, wait, None, secrets)
        }
    };
    let mut waiter = Waiter::new(&wait)?;
    let to = to.map(|revision| format!("&to={revision}")).unwrap_or_default();
    let path =
        format!("rollouts/{action}/{}?current-secrets={current_secrets}{to}", escape(&service));
    let changed = match once {
        Some(once) => once.change(client, &path).await?,
        None => client.change(&path, &()).await?,
    };
    output::show(&changed, |_| {});
    let watch = |it: &Submission| {
        let action_taken = match (action, it.effect) {
            ("restart", Effect::Reconfigure) => {
                say(format_args!("{service}: restarting"));
                return Watch::of(it, Goal::Restarted(it.rollout));
            }
            ("pause", _) => "paused the rollout of",
            ("cancel", _) => "cancelled the rollout of",
            ("approve", Effect::Nothing) => "you have already approved",
            ("approve", _) => "approved",
            ("promote", _) => "promoted",
            ("undo", Effect::Retry) => "already set to",
            ("undo", _) => "rolling back to",
            (_, Effect::Nothing) => "nothing to resume, at",
            _ => "rolling out",
        };
        say(format_args!("{}: {action_taken} revision {}", it.name, it.revision));
        Watch::rollout(it)
    };
    waiter.wait(client, changed.services.iter().map(watch)).await
}

async fn approve_all(client: &Client, project: &str) -> Result<Exit> {
    let mut services: Vec<ServiceView> =
        client.get(&format!("services?project={}", escape(project))).await?;
    services.retain(|it| {
        matches!(
            it.rollout,
            RolloutState::Deploying | RolloutState::Updating | RolloutState::Paused
        )
    });
    if services.is_empty() {
        return Err(FailureKind::Refused
            .because(format!("project {project} has no rollout to approve"))
            .into());
    }
    let mut approved = Vec::new();
    for service in services {
        let name = format!("{project}/{}", service.name);
        approved.extend(
            client.change(&format!("rollouts/approve/{}", escape(&name)), &()).await?.services,
        );
    }
    output::show(&approved, |all| {
        all.iter()
            .for_each(|it| say(format_args!("{}: approved revision {}", it.name, it.revision)))
    });
    Ok(Exit::Done)
}

async fn undo_release(
    client: &Client,
    project: &str,
    request: &UndoRelease,
    wait: &WaitOptions,
) -> Result<Exit> {
    let mut waiter = Waiter::new(wait)?;
    let changed = client.change(&format!("releases/{}/undo", escape(project)), request).await?;
    output::show(&changed, |_| {});
    let release = or_dash(changed.release);
    match changed.services.iter().all(|it| it.effect == Effect::Nothing) {
        true => say(format_args!(
            "{project}: already at release {release}; use --to for an earlier one"
        )),
        false => say(format_args!("{project}: rolling back to release {release}")),
    }
    let watch = |it: &Submission| {
        match (it.effect, it.changes.is_empty()) {
            (Effect::Nothing, _) => return Watch::of(it, Goal::EarlierRollout(it.rollout)),
            (_, true) => say(format_args!("{}: rolling back to revision {}", it.name, it.revision)),
            (_, false) => {
                say(format_args!("{}: stopping, because it is not in that release", it.name))
            }
        }
        Watch::rollout(it)
    };
    waiter.wait(client, changed.services.iter().map(watch)).await
}

async fn revisions(client: &Client, service: &str) -> Result<Exit> {
    let columns: [Column<RevisionView>; _] = [
        ("REVISION", |it| format!("{}{}", it.revision, if it.current { " (current)" } else { "" })),
        ("STABLE", |it| if it.stable { "yes" } else { "no" }.into()),
        ("SLOTS", |it| it.slots.to_string()),
        ("CREATED", |it| it.created_at.to_string()),
        ("BY", |it| or_dash(it.actor.as_ref())),
        ("IMAGE/CMD", |it| output::brief(&it.runs)),
        ("CHANGED", |it| text::list(&it.changes)),
    ];
    let revisions: Vec<_> = client.get(&format!("revisions/{}", escape(service))).await?;
    output::show_table(&revisions, columns);
    Ok(Exit::Done)
}

async fn releases(client: &Client, project: &str) -> Result<Exit> {
    let columns: [Column<ReleaseView>; _] = [
        ("RELEASE", |it| it.release.to_string()),
        ("STATE", |it| it.state.clone()),
        ("CREATED", |it| or_dash(it.at)),
        ("BY", |it| or_dash(it.actor.as_ref())),
        ("CHANGED", describe_changes),
        ("MESSAGE", describe_notes),
    ];
    let releases: Vec<_> = client.get(&format!("releases/{}", escape(project))).await?;
    output::show_table(&releases, columns);
    if !output::wants_json() && releases.iter().all(|it| it.actor.is_none()) {
        output::note("BY is recorded only from format 2 on; see `meshnode settings get format`.");
    }
    Ok(Exit::Done)
}

fn describe_changes(release: &ReleaseView) -> String {
    text::list(release.services.iter().map(|it| {
        let revision = it.to.map_or("stopped".into(), |number| format!("revision {number}"));
        format!("{} ({})", it.service, it.runs.as_deref().map_or(revision, output::brief))
    }))
}

fn describe_notes(release: &ReleaseView) -> String {
    let undo = release.restores.map(|number| format!("back to release {number}"));
    let notes = [Some(release.message.clone()), undo, release.failure.clone()];
    Vec::from_iter(notes.into_iter().flatten().filter(|it| !it.is_empty())).join("; ")
}
