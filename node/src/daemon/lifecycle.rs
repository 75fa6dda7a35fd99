//! What the daemon watches for as long as it runs.

use std::time::Duration;

use anyhow::anyhow;
use mesh_core::model::EventKind;
use mesh_os::data_dir::write_durably;
use tokio::time::sleep;

use crate::{
    agent::AgentHandle,
    api::Handles,
    backup,
    catalog::{Replica, consistency},
    membership::Membership,
};

/// So that a `node rm` given through the removed node itself learns the result.
const ANSWER_AFTER_REMOVAL: Duration = Duration::from_secs(4);
const DISK_RETRY: Duration = Duration::from_secs(5);

/// Returns once this node has been removed from its mesh, and has stopped its tasks.
pub async fn until_removed(membership: &Membership, agent: &AgentHandle) {
    membership.until_removed().await;
    tracing::info!(
        "this node has been removed from the mesh, and is stopping its tasks; its volumes are \
         kept. To join again, start it with an empty data directory and --join"
    );
    tokio::join!(agent.dismiss_all(), sleep(ANSWER_AFTER_REMOVAL));
}

/// Returns once the store has failed and the disk works again. Until then the node does not
/// vote, and keeps its tasks.
pub async fn until_disk_recovers(Handles { data, replica, .. }: &Handles) {
    let failure = match replica.until_stopped().await {
        Some(openraft::error::Fatal::Stopped) => return std::future::pending().await,
        Some(fatal) => anyhow!(fatal),
        None => anyhow!("Raft has stopped"),
    };
    tracing::error!(
        "the catalog has stopped, so this node cannot vote or take new work; its tasks keep \
         running: {failure:#}"
    );
    if replica.needs_upgrade() {
        return std::future::pending().await;
    }
    let probe = data.path().join("probe");
    loop {
        sleep(DISK_RETRY).await;
        let written = write_durably(&probe, &vec![1; 8 << 20]);
        if written.and_then(|()| std::fs::remove_file(&probe)).is_ok() {
            return;
        }
    }
}

/// Returns once this node's catalog has been found to differ from the others', and replaced.
pub async fn until_repaired(Handles { data, membership, policies, replica, .. }: &Handles) {
    let keep = async || {
        let path = data.path().join("before-repair.backup");
        let bytes = backup::file::pack(&replica.catalog(), policies).await?;
        if path.exists() {
            std::fs::rename(&path, path.with_extension("backup.1"))?;
        }
        write_durably(&path, &bytes)?;
        tracing::warn!(
            "the old catalog is saved in {}, for `start --restore`; `meshnode nodes` lists any \
             tasks that the mesh no longer knows",
            path.display()
        );
        Ok(())
    };
    consistency::run(replica, membership.profile.failure_timeout * 2, keep).await;
}

pub async fn log_events(replica: &Replica) {
    let mut logged = None;
    let log = async |catalog: std::sync::Arc<mesh_core::catalog::Catalog>| {
        let newest = catalog.events.last().map_or(0, |event| event.number);
        let fresh = (newest - logged.replace(newest).unwrap_or(newest)) as usize;
        let events = catalog.events.iter().skip(catalog.events.len().saturating_sub(fresh));
        for event in events.filter(|event| event.kind != EventKind::Task) {
            let subject =
                event.service.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
            tracing::info!("{subject}{}", event.message);
        }
    };
    replica.follow(log).await;
}
