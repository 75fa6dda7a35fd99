//! The backup target, and the results of backups and verifications.

use std::sync::Arc;

use super::{Write, webhooks};
use crate::{
    catalog::{
        AlertCause, BackupCommand, BackupFailure, BackupKey, BackupRecord, BackupTarget, Result,
        Subject, Verification, refuse, state,
    },
    ids::{NodeId, mix},
    model::{AlertKind, CatalogEvent, Service, Text},
    text,
};

const ERROR_BYTES: usize = 1024;
const VERIFICATIONS: usize = 16;

pub fn change(write: &mut Write, command: &BackupCommand) -> Result<()> {
    let (now, index) = (write.now, write.catalog.index);
    match command {
        BackupCommand::SetTarget { target, repository } => set_target(write, target, repository),
        BackupCommand::RemoveTarget => {
            state::backup_target(&write.catalog)?;
            write.catalog.backups.target = None;
            write.event(None, CatalogEvent::BackupTargetRemoved);
        }
        BackupCommand::Track { add, remove } => {
            add.iter().for_each(|key| track(write, key));
            remove.iter().for_each(|key| drop(write.catalog.backups.records.remove(key)));
        }
        BackupCommand::Succeeded { key, backup, frozen_millis } => {
            let subject = subject(write, key);
            let record = record(write, key, Some(backup.series))?;
            let had_failed = record.failure.take().is_some() | record.is_overdue;
            (record.last, record.last_index) = (Some(backup.clone()), index);
            (record.frozen_millis, record.is_overdue) = (*frozen_millis, false);
            if had_failed {
                webhooks::clear_alert(write, AlertKind::BackupFailed, &subject.to_string());
                write.event(None, CatalogEvent::BackupRecovered(subject));
            }
        }
        BackupCommand::Failed { key, error } => {
            let (subject, error) = (subject(write, key), text::clip(error, ERROR_BYTES));
            let failure = &mut record(write, key, None)?.failure;
            let count = failure.as_ref().map_or(1, |it| it.count.saturating_add(1));
            *failure = Some(BackupFailure { at: now, error: error.clone(), count });
            let event = CatalogEvent::BackupFailed(subject.clone(), error.into());
            let message = write.message(event.clone());
            webhooks::alert_once(write, cause(key), &subject.to_string(), None, message);
            // Only the first, so that a failing schedule does not push out the other events.
            if count == 1 {
                write.event(None, event);
            }
        }
        BackupCommand::Overdue { key, newest } => {
            let subject = subject(write, key);
            let record = record(write, key, None)?;
            if record.is_overdue || record.last.as_ref().map(|it| it.at) != *newest {
                refuse!("the backups of {subject} have changed");
            }
            record.is_overdue = true;
            alert(write, key, CatalogEvent::BackupOverdue(subject, *newest));
        }
        BackupCommand::Verified { key, backup, error } => {
            let subject = subject(write, key);
            let error = error.as_ref().map(|it| text::clip(it, ERROR_BYTES));
            let verification =
                Verification { backup: backup.clone(), at: now, error: error.clone() };
            record(write, key, None)?.verifications.push_bounded(verification, VERIFICATIONS);
            match error {
                Some(error) => {
                    alert(write, key, CatalogEvent::VerificationFailed(subject, error.into()))
                }
                None => write.event(None, CatalogEvent::BackupVerified(subject)),
            }
        }
        BackupCommand::Pruned => write.catalog.backups.pruned_at = now,
        BackupCommand::StopAwaiting(keys) => {
            stop_awaiting(write, |it, node| keys.contains(&(it.clone(), node)))
        }
    }
    Ok(())
}

fn subject(write: &Write, key: &BackupKey) -> Text {
    key.describe(&write.catalog).into()
}

/// With `series`, a result is refused if the volume or the repository has been replaced meanwhile.
fn record<'a>(
    write: &'a mut Write,
    key: &BackupKey,
    series: Option<u64>,
) -> Result<&'a mut BackupRecord> {
    match write.catalog.backups.records.get_mut(key) {
        Some(it) if series.is_none_or(|series| series == it.series) => Ok(Arc::make_mut(it)),
        _ => refuse!("the volume was removed or the backup target was changed meanwhile"),
    }
}

fn cause(key: &BackupKey) -> AlertCause {
    (Subject::Backups(key.clone()), AlertKind::BackupFailed)
}

fn alert(write: &mut Write, key: &BackupKey, event: CatalogEvent) {
    webhooks::alert(write, cause(key), None, event.clone());
    write.event(None, event);
}

fn track(write: &mut Write, key: &BackupKey) {
    let records = &mut write.catalog.backups.records;
    let series = mix(&[write.request.0, records.len() as u64]);
    let new = || Arc::new(BackupRecord { series, since: write.now, ..BackupRecord::default() });
    records.entry(key.clone()).or_insert_with(new);
}

fn set_target(write: &mut Write, target: &BackupTarget, repository: &str) {
    let backups = &mut write.catalog.backups;
    if backups.repository != repository {
        (backups.repository, backups.pruned_at) = (repository.into(), write.now);
        backups.records.clear();
    }
    backups.target = Some(Arc::new(target.clone()));
    track(write, &BackupKey::Catalog);
    webhooks::extend_full_subscriptions(write, AlertKind::BackupFailed);
    write.event(None, CatalogEvent::BackupTargetSet);
}

/// Lets tasks start without the awaited volumes or host paths for which `is_over` holds.
pub fn stop_awaiting(write: &mut Write, is_over: impl Fn(&String, NodeId) -> bool) {
    let awaited = &mut write.catalog.backups.awaited;
    if awaited.iter().any(|(key, node)| is_over(key, *node)) {
        Arc::make_mut(awaited).retain(|(key, node)| !is_over(key, *node));
        // So that their supervisors plan again.
        write.edit_all(|it| it.tasks.values().any(|task| task.node.is_none()), |_| {});
    }
}

/// A restored host path is awaited until `service` has a task on its node.
pub fn note_placements(write: &mut Write, service: &Service) {
    let awaited = write.catalog.backups.awaited.iter().map(|(_, node)| *node);
    let live = Vec::from_iter(awaited.filter(|it| !write.catalog.is_out_of_reach(*it)));
    stop_awaiting(write, |key, node| {
        let mut tasks =
            service.tasks.values().filter(|it| it.node == Some(node) && it.end.is_none());
        live.contains(&node)
            && tasks.any(|it| service.template(it.revision).data_paths().any(|path| path == key))
    });
}

/// A later volume of this name starts a new series, so this one's backups are never pruned.
pub fn forget_volume(write: &mut Write, name: &str) {
    let records = &mut write.catalog.backups.records;
    for key in Vec::from_iter(records.keys().filter(|it| it.name() == Some(name)).cloned()) {
        records.remove(&key);
    }
    stop_awaiting(write, |it, _| it == name);
}

/// A volume outlives its service, and so must a choice such as `backup: false`.
pub fn keep_policies_of(write: &mut Write, service: &Service) {
    for mounted in service.target().local_volumes() {
        let (policy, volumes) =
            (service.settings.backups.get(&mounted.name), &mut write.catalog.volumes.0);
        let names = volumes.iter().filter(|(name, volume)| {
            state::may_be_equal(&mounted.name, name) && volume.backup.as_ref() != policy
        });
        for name in Vec::from_iter(names.map(|(name, _)| name.clone())) {
            *volumes[&name].backup = policy.cloned();
        }
    }
}
