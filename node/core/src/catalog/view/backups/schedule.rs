//! When backups and verifications are due, and what is wrong with them.

use std::{collections::BTreeSet, time::Duration};

use super::sources::{Source, sources};
use crate::{
    catalog::{BackupCommand, BackupKey, BackupRecord, Catalog},
    ids::ServiceId,
    model::{Schedule, Ticks},
    time::Timestamp,
};

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);
const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);
/// It doubles with each failure, up to [`LONGEST_RETRY`]. A tick that comes sooner is not skipped.
const FIRST_RETRY: Duration = Duration::from_secs(300);
const LONGEST_RETRY: Duration = Duration::from_secs(4 * 3600);
const PROBLEMS_SHOWN: usize = 8;

/// Whether `time` was recorded under a clock that was far ahead.
pub(super) fn is_misdated(time: Timestamp, now: Timestamp) -> bool {
    time > now + HOUR
}

/// The schedule of one source or of the catalog, with its record.
pub struct Timetable<'a> {
    pub record: &'a BackupRecord,
    ticks: Ticks,
}

impl<'a> Timetable<'a> {
    /// `None` if nothing is scheduled for `source`.
    pub fn of(catalog: &'a Catalog, source: &Source) -> Option<Self> {
        let policy = Some(&source.policy).filter(|it| it.enabled)?;
        Self::new(catalog, &source.key(), policy.schedule.as_ref())
    }

    pub fn of_catalog(catalog: &'a Catalog) -> Option<Self> {
        Self::new(catalog, &BackupKey::Catalog, None)
    }

    fn new(catalog: &'a Catalog, key: &BackupKey, own: Option<&String>) -> Option<Self> {
        let (backups, zone) = (&catalog.backups, catalog.settings.time_zone.as_deref());
        let schedule = Schedule::new(own.unwrap_or(&backups.target.as_ref()?.schedule));
        let record = backups.target.as_ref().and(backups.records.get(key))?;
        Some(Self { record, ticks: schedule.ticks(zone).ok()? })
    }

    pub fn newest(&self) -> Option<Timestamp> {
        self.record.last.as_ref().map(|it| it.at)
    }

    /// In the past if a tick was missed, so that a node makes up for it when it returns.
    pub fn next_backup(&self, now: Timestamp) -> Option<Timestamp> {
        let start = self.newest().unwrap_or(self.record.since);
        let Some(failure) = self.record.failure.as_ref().filter(|it| !is_misdated(it.at, now))
        else {
            return if is_misdated(start, now) { Some(now) } else { self.ticks.after(start) };
        };
        let pause = FIRST_RETRY.saturating_mul(1 << failure.count.saturating_sub(1).min(16));
        let retry = failure.at + pause.min(LONGEST_RETRY);
        Some(self.ticks.after(failure.at).map_or(retry, |tick| tick.min(retry)))
    }

    /// When the newest backup is twice the schedule's interval old, and two ticks have passed.
    pub fn overdue_at(&self) -> Option<Timestamp> {
        let start = self.newest().unwrap_or(self.record.since);
        let first = self.ticks.after(start)?;
        let second = self.ticks.after(first)?;
        Some(second.max(start + second.since(first).saturating_mul(2)))
    }

    pub fn is_overdue(&self, now: Timestamp) -> bool {
        self.overdue_at().is_some_and(|at| at < now)
    }

    /// Weekly. The first is sooner, and so is the one after a failure.
    pub fn next_verification(&self) -> Option<Timestamp> {
        self.record.last.as_ref()?;
        Some(match self.record.verifications.last() {
            Some(it) if it.error.is_none() => it.at + WEEK,
            Some(failed) => failed.at + DAY,
            None => self.record.since + DAY,
        })
    }

    /// Each completes "volume NAME: …".
    pub fn problems(&self, now: Timestamp) -> Vec<String> {
        let failed = self.record.failure.as_ref();
        let verification = self.record.verifications.last();
        let problems = [
            failed.map(|it| format!("the backup at {} failed: {}", it.at, it.error)),
            self.is_overdue(now).then(|| match self.newest() {
                Some(at) => format!("the backup is overdue: the newest is from {at}"),
                None => "the backup is overdue: there is none yet".into(),
            }),
            verification.and_then(|it| {
                Some(format!("the verification at {} failed: {}", it.at, it.error.as_ref()?))
            }),
        ];
        problems.into_iter().flatten().collect()
    }
}

/// What is wrong with the backups of `service`'s data.
pub fn problems_of(catalog: &Catalog, service: ServiceId, now: Timestamp) -> Vec<String> {
    let own = sources(catalog).into_iter().filter(|it| it.is_used_by(service));
    let problems = own.flat_map(|source| {
        let problems =
            Timetable::of(catalog, &source).map(|it| it.problems(now)).unwrap_or_default();
        problems.into_iter().map(move |it| format!("{}: {it}", source.key().describe(catalog)))
    });
    problems.take(PROBLEMS_SHOWN).collect()
}

/// Besides its own schedule, the catalog follows the volumes: a rebuilt mesh must have the services
/// that their data belongs to.
pub fn next_catalog_backup(catalog: &Catalog, now: Timestamp) -> Option<Timestamp> {
    let timetable = Timetable::of_catalog(catalog)?;
    let (record, scheduled) = (timetable.record, timetable.next_backup(now));
    let taken = timetable.newest().unwrap_or_default();
    let mut later = catalog.backups.records.values().filter(|it| it.last_index > record.last_index);
    let is_behind = later.any(|volume| {
        volume.since > taken
            || volume.last.as_ref().is_some_and(|it| it.at > taken + HOUR)
            || catalog.services.values().any(|it| it.rollout.started_at > taken)
    });
    if is_behind && record.failure.is_none() { Some(taken.min(now)) } else { scheduled }
}

/// The command that gives each of `sources` a record and drops the others, if any is needed.
pub fn tracking(catalog: &Catalog, sources: &[Source]) -> Option<BackupCommand> {
    let records = &catalog.backups.records;
    let enabled = sources.iter().filter(|it| it.policy.enabled).map(Source::key);
    let add = Vec::from_iter(enabled.filter(|it| !records.contains_key(it)));
    // With `backup: false` the record stays, so that its series continues if that is undone.
    let known = BTreeSet::from_iter(sources.iter().map(Source::key).chain([BackupKey::Catalog]));
    let remove = Vec::from_iter(records.keys().filter(|it| !known.contains(it)).cloned());
    (add.len() + remove.len() > 0).then_some(BackupCommand::Track { add, remove })
}

/// Whether to delete the repository's unused data now. That is slow, and locks out every backup.
pub fn is_prune_due(catalog: &Catalog, now: Timestamp) -> bool {
    now.since(catalog.backups.pruned_at) > DAY - 2 * HOUR
}
