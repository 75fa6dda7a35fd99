//! Removing the backups that are no longer to be kept.
//!
//! Only a series that this mesh has just added to is looked at. So nothing is ever removed of a
//! volume that is gone or whose backups fail, or of another mesh.

use std::collections::BTreeSet;

use anyhow::Result;
use mesh_core::catalog::{BackupCommand, view::backups::is_prune_due};
use mesh_os::clock;

use super::worker::Worker;

/// Per call of restic, whose command line has a limit.
const IDS_AT_ONCE: usize = 1000;

pub async fn apply(worker: &Worker) -> Result<()> {
    let (catalog, grown) = (worker.confirmed_catalog().await?, worker.grown.lock().clone());
    let (repository, mut expired) = (worker.host.repository(&catalog)?, BTreeSet::new());
    for (key, (series, keep)) in &grown {
        if catalog.backups.records.get(key).is_some_and(|it| it.series == *series) {
            expired.extend(repository.expired(catalog.mesh, *series, keep).await?);
        }
    }
    let is_all = expired.len() <= IDS_AT_ONCE;
    if !expired.is_empty() {
        let prunes = is_prune_due(&catalog, clock::wall());
        repository.forget(&expired.into_iter().take(IDS_AT_ONCE).collect(), prunes).await?;
        if prunes {
            worker.record(BackupCommand::Pruned).await?;
        }
    }
    worker.grown.lock().retain(|_, _| !is_all);
    Ok(())
}
