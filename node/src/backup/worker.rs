//! What a node's backup jobs share.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use mesh_core::{
    catalog::{
        BackupCommand, BackupKey, Catalog, Command, state,
        view::backups::{self, Source},
    },
    model::{Backup, Retention},
    time::millis,
};
use mesh_wire::backup::JobReport;
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    agent::Host,
    catalog::{WriteError, proposal, write_deadline},
    policy::PolicyLibrary,
};

/// A result that cannot be recorded for this long is dropped, and the backup is taken again.
const RECORD_TIMEOUT: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// Keeps the tasks of a scheduled volume frozen for under 2% of the time.
const REST_FACTOR: u32 = 50;

/// Gets a job's reports. It must not block.
pub type Reporter = Arc<dyn Fn(JobReport) + Send + Sync>;

pub struct Worker {
    pub(super) host: Arc<Host>,
    pub(super) policies: Arc<PolicyLibrary>,
    /// Held for each job. Waiting jobs get it in order.
    pub(super) turn: tokio::sync::Mutex<()>,
    /// Held while an ended job's snapshot is deleted, as the next one may need its room.
    pub(super) cleanup: tokio::sync::Mutex<()>,
    /// No scheduled backup of these is taken before then.
    resting: Mutex<BTreeMap<BackupKey, Instant>>,
    /// The series that have grown since their old backups were last removed.
    pub(super) grown: Mutex<BTreeMap<BackupKey, (u64, Retention)>>,
}

impl Worker {
    pub fn new(host: Arc<Host>, policies: Arc<PolicyLibrary>) -> Self {
        let (turn, cleanup, resting, grown) = Default::default();
        Self { host, policies, turn, cleanup, resting, grown }
    }

    /// A node that is cut off may have an outdated copy, which must not become the newest backup.
    pub(super) async fn confirmed_catalog(&self) -> Result<Arc<Catalog>> {
        let catalog = self.host.replica.fresh(write_deadline()).await?;
        state::backup_target(&catalog)?;
        Ok(catalog)
    }

    /// The data that this node backs up, in the sets that must show one instant.
    pub(super) fn own_sets(&self, catalog: &Catalog) -> Vec<Vec<Source>> {
        let all = backups::sources(catalog).into_iter();
        backups::sets(all.filter(|it| it.node == self.host.me && it.policy.enabled))
    }

    /// Gives each of `sources` a record, if the leader has not yet.
    pub(super) async fn track(
        &self,
        catalog: Arc<Catalog>,
        sources: &[Source],
    ) -> Result<Arc<Catalog>> {
        let keys = sources.iter().map(Source::key);
        let add = Vec::from_iter(keys.filter(|it| !catalog.backups.records.contains_key(it)));
        if !add.is_empty() {
            self.record(BackupCommand::Track { add, remove: Vec::new() }).await?;
        }
        Ok(self.host.replica.catalog())
    }

    /// Returns once this node's catalog has the command's effect.
    pub(super) async fn record(&self, command: BackupCommand) -> Result<()> {
        let (replica, proposal, began) =
            (&self.host.replica, proposal(Command::Backup(command)), Instant::now());
        loop {
            match replica.submit(&proposal, write_deadline()).await {
                Ok(receipt) => {
                    replica.reach(receipt.index).await;
                    return Ok(());
                }
                Err(WriteError::NoQuorum(_) | WriteError::Unknown(_))
                    if began.elapsed() < RECORD_TIMEOUT =>
                {
                    sleep(RETRY_PAUSE).await
                }
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Records and reports how one backup ended.
    pub(super) async fn conclude(
        &self,
        key: BackupKey,
        result: Result<(Backup, Duration)>,
        keep: Retention,
        report: &Reporter,
    ) {
        let recorded = async {
            let (backup, frozen) = result?;
            let (frozen_millis, series) = (millis(frozen), backup.series);
            let command = BackupCommand::Succeeded {
                key: key.clone(),
                backup: backup.clone(),
                frozen_millis,
            };
            self.record(command).await.context("the backup was stored, but cannot be recorded")?;
            self.grown.lock().insert(key.clone(), (series, keep));
            anyhow::Ok(JobReport::Done(key.clone(), backup, frozen_millis))
        };
        match recorded.await {
            Ok(done) => report(done),
            Err(error) => {
                let error = format!("{error:#}");
                let _ = self
                    .record(BackupCommand::Failed { key: key.clone(), error: error.clone() })
                    .await;
                report(JobReport::Failed(key, error));
            }
        }
    }

    pub(super) fn rest_after(&self, key: BackupKey, frozen_for: Duration) {
        let (mut resting, now) = (self.resting.lock(), Instant::now());
        resting.retain(|_, until| *until > now);
        resting.insert(key, now + frozen_for * REST_FACTOR);
    }

    pub(super) fn is_resting(&self, key: &BackupKey) -> bool {
        self.resting.lock().get(key).is_some_and(|until| *until > Instant::now())
    }
}
