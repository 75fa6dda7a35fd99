//! Setting the backup target, and beginning restores.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use mesh_api::{Changed, Failure, FailureKind, RestoreVolume, Restoring, SetBackupTarget};
use mesh_core::{
    catalog::{
        BackupCommand, BackupTarget, Catalog, Command, MoveCommand, state,
        view::backups::{RestorePlanner, Wanted},
    },
    ids::NodeId,
    model::{Backup, DEFAULT_BACKUP_SCHEDULE, Schedule},
    text,
};
use mesh_os::{clock, data_dir::DataDir};
use mesh_restic::{Repository, secrets};
use mesh_wire::{backup::TargetTest, peer::TestBackupTarget};

use super::Admission;
use crate::catalog::{proposal, write_deadline};

const MAX_TARGET_BYTES: usize = 64 << 10;
const TEST_TIMEOUT: Duration = Duration::from_secs(120);
const TESTED_AT_ONCE: usize = 16;

/// Also returns whether the repository was created.
pub async fn set_target(
    admission: &Admission,
    data: &DataDir,
    request: SetBackupTarget,
) -> Result<(Changed, bool), Failure> {
    let target = valid_target(request).map_err(|why| FailureKind::Invalid.because(why))?;
    let set = |repository| {
        Command::Backup(BackupCommand::SetTarget { target: target.clone(), repository })
    };
    let catalog = admission.replica.fresh(write_deadline()).await?;
    // A refusal must come before a repository is created. No rule depends on its id.
    let mut change = admission.check(&catalog, proposal(set(String::new()))).await?;

    let opened =
        Repository::new(Arc::new(target.clone()), data.restic_cache()).open_or_create().await;
    let (repository, is_new) = opened.map_err(|error| {
        let is_input = matches!(error, mesh_restic::Error::WrongPassword);
        let kind = if is_input { FailureKind::Invalid } else { FailureKind::Refused };
        kind.because(format!("cannot use {}: {error}", secrets::public_url(&target.url)))
    })?;
    let untested = test_on_nodes(admission, &catalog, &target, &repository).await?;
    change.proposal.command = set(repository);
    let mut changed = admission.commit_late(change).await?;
    changed.warnings.extend((!untested.is_empty()).then(|| {
        format!(
            "{} could not be tested, being down; run this again when they are back",
            text::list(untested)
        )
    }));
    Ok((changed, is_new))
}

fn valid_target(
    SetBackupTarget { url, password, mut environment, schedule }: SetBackupTarget,
) -> Result<BackupTarget, String> {
    let schedule = Schedule::new(schedule.as_deref().unwrap_or(DEFAULT_BACKUP_SCHEDULE));
    schedule.check()?;
    environment.retain(|name, _| !secrets::is_set_by_meshnode(name));
    let texts =
        || environment.iter().flat_map(|(name, value)| [name, value]).chain([&url, &password]);
    if texts().map(String::len).sum::<usize>() > MAX_TARGET_BYTES
        || texts().any(|it| it.contains('\0'))
    {
        let limit = text::bytes(MAX_TARGET_BYTES as u64);
        return Err(format!(
            "the URL, the password and the variables must be text, of up to {limit} together"
        ));
    }
    if password.is_empty() || !url.starts_with('/') && !url.contains(':') {
        return Err(
            "give a password, and a restic repository such as s3:HOST/BUCKET or an absolute path"
                .into(),
        );
    }
    Ok(BackupTarget { url, password, environment, schedule: schedule.cron })
}

/// Returns the names of the nodes that are down.
async fn test_on_nodes(
    admission: &Admission,
    catalog: &Catalog,
    target: &BackupTarget,
    repository: &str,
) -> Result<Vec<String>, Failure> {
    let live = admission.live_nodes();
    let (up, down): (Vec<NodeId>, Vec<_>) = catalog.nodes.keys().partition(|it| live.contains(it));
    let test = |node| async move {
        let call = TestBackupTarget { target: target.clone() };
        (node, admission.net.ask(node, call, TEST_TIMEOUT).await)
    };
    let answers: Vec<_> = stream::iter(up).map(test).buffered(TESTED_AT_ONCE).collect().await;
    let (mut failures, mut machines) = (Vec::new(), BTreeMap::new());
    for (node, answer) in answers {
        let why = match answer {
            Err(error) => format!("{error:#}"),
            Ok(it) if it.repository != repository => "it finds another repository there".into(),
            Ok(TargetTest { hostname, machine, .. }) => {
                let (other, known) =
                    machines.entry(hostname.clone()).or_insert((node, machine.clone()));
                if *known == machine {
                    continue;
                }
                format!(
                    "its host is named {hostname}, like that of {}, so restic would remove that \
                     one's locks as stale; give each host a name of its own",
                    catalog.node_name(*other)
                )
            }
        };
        failures.push((node, why));
    }
    let Some((first, why)) = failures.first() else {
        return Ok(down.into_iter().map(|it| catalog.node_name(it)).collect());
    };
    Err(FailureKind::Refused.because(format!(
        "the backup target was not set, because {} cannot write to it. On {}: {why}",
        text::list(failures.iter().map(|(node, _)| catalog.node_name(*node))),
        catalog.node_name(*first)
    )))
}

/// `backups` are the mesh's own, newest first.
pub async fn restore(
    admission: &Admission,
    backups: &[Backup],
    name: &str,
    request: RestoreVolume,
) -> Result<Restoring, Failure> {
    let wanted = match (request.from, request.at) {
        (None, None) => Wanted::Newest,
        (Some(id), None) => Wanted::Id(id.trim().to_lowercase()),
        (None, Some(time)) => Wanted::At(time),
        _ => {
            return Err(
                FailureKind::Invalid.because("give either a backup's id or a time, not both")
            );
        }
    };
    let catalog = admission.replica.fresh(write_deadline()).await?;
    let planner = RestorePlanner::new(&catalog, backups, request.node.as_deref(), clock::wall())?;
    let (command, warnings) = planner.one(name, &wanted, request.new_name.as_deref())?;
    let mut restoring = Restoring { warnings, ..Restoring::default() };
    begin(admission, command, &mut restoring).await.map(|()| restoring)
}

/// Safe to repeat: it leaves out what has been restored, and joins the restores under way.
pub async fn restore_lost(
    admission: &Admission,
    backups: &[Backup],
    node: Option<&str>,
) -> Result<Restoring, Failure> {
    let catalog = admission.replica.fresh(write_deadline()).await?;
    let plan = RestorePlanner::new(&catalog, backups, node, clock::wall())?.lost();
    let under_way = catalog.moves.iter().filter(|it| it.is_under_way() && it.restore.is_some());
    let restores = under_way.map(|it| it.id).collect();
    let mut restoring = Restoring {
        restores,
        services: Vec::new(),
        warnings: plan.warnings,
        problems: plan.problems,
    };
    for command in plan.commands {
        if let Err(failure) = begin(admission, command, &mut restoring).await {
            restoring.problems.push(format!("cannot begin a restore: {failure}; run this again"));
        }
    }
    if !plan.abandoned.is_empty() {
        admission
            .write(|_| Ok(Command::Backup(BackupCommand::StopAwaiting(plan.abandoned))))
            .await?;
    }
    Ok(restoring)
}

async fn begin(
    admission: &Admission,
    command: MoveCommand,
    restoring: &mut Restoring,
) -> Result<(), Failure> {
    let changed = admission.write(|_| Ok(Command::Move(command))).await?;
    restoring.restores.extend(changed.index);
    restoring.services.extend(changed.services);
    restoring.warnings.extend(changed.warnings);
    Ok(())
}

pub async fn cancel_restore(admission: &Admission, name: &str) -> Result<Changed, Failure> {
    let is_of =
        |it: &state::RestoreItem| it.destination.key() == name || it.backup.volume() == Some(name);
    let cancel = |catalog: &Catalog| {
        let mut under_way = catalog.moves.iter().filter(|it| it.is_under_way());
        match under_way.find(|it| it.restore.iter().flat_map(|it| &it.items).any(is_of)) {
            Some(it) => {
                Ok(Command::Move(MoveCommand::Abort(it.id, "an operator cancelled it".into())))
            }
            None => {
                Err(FailureKind::Refused.because(format!("volume {name} is not being restored")))
            }
        }
    };
    admission.write(cancel).await
}
