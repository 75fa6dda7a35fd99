//! Asking the nodes for a service's recent requests, while those seem to be failing.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::future::join_all;
use mesh_core::{
    health::{ROUND, RecentRequests},
    ids::ServiceId,
};
use mesh_wire::peer::ReadRecentRequests;
use tokio::time::sleep;

use super::{Dependencies, Inbox};

const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// A node speaks up as its round ends. This lets the others end theirs.
const CLOCK_SKEW: Duration = Duration::from_millis(500);

pub async fn watch(
    service: ServiceId,
    Dependencies { net, replica, .. }: Dependencies,
    inbox: Arc<Inbox>,
) {
    sleep(CLOCK_SKEW).await;
    loop {
        inbox.is_suspected.store(false, Ordering::Release);
        let (catalog, mut sum) = (replica.catalog(), RecentRequests::default());
        let nodes = catalog.nodes.values().filter(|it| !it.is_lost());
        let calls = nodes.map(|it| net.call(it.id, ReadRecentRequests { service }, CALL_TIMEOUT));
        join_all(calls).await.iter().flatten().for_each(|it| sum.add(it));
        inbox.reports.lock().requests = Some(sum);
        if !sum.is_suspect() {
            return;
        }
        inbox.wake();
        drop(catalog);
        sleep(ROUND).await;
    }
}
