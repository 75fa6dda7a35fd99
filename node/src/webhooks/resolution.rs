//! Following each alert with one that says that it is over.

use std::{sync::Arc, time::Duration};

use mesh_core::catalog::{Command, HealthCommand, view::alerts};
use tokio::time::sleep;

use crate::catalog::Replica;

/// Changes that come close together are looked at once.
const PAUSE: Duration = Duration::from_secs(1);
/// Half of a webhook's queue. Endings beyond that wait, as they would push out other messages.
const MOST_QUEUED: usize = 128;

pub async fn keep_resolving(replica: Arc<Replica>) {
    let mut catalogs = replica.subscribe();
    while catalogs.wait_for(|it| !it.catalog.webhooks.unresolved.by_cause.is_empty()).await.is_ok()
        && replica.until_leading().await
    {
        sleep(PAUSE).await;
        let ended = {
            let catalog = replica.catalog();
            let working = catalog.webhooks.by_name.values().filter(|it| it.failure.is_none());
            let queued = working.map(|it| it.queue.len()).max().unwrap_or(0);
            Vec::from_iter(alerts::ended(&catalog).take(MOST_QUEUED.saturating_sub(queued)))
        };
        if !ended.is_empty() && replica.leads_a_quorum() {
            let _ = replica.write(Command::Health(HealthCommand::Resolve(ended))).await;
        }
    }
}
