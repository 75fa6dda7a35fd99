//! Asking the nodes for a service's recent requests, while those seem to be failing.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::future::join_all;
use mesh_core::{
    ids::ServiceId,
    report::{ROUND, ROUNDS, RecentRequests, is_out_of_service},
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
    // How many of the latest rounds began while the service was meant to answer.
    let mut counted = ROUNDS;
    loop {
        inbox.is_suspected.store(false, Ordering::Release);
        let (catalog, mut sum) = (replica.catalog(), RecentRequests::default());
        let nodes = catalog.nodes.values().filter(|it| !it.is_lost());
        let calls = nodes.map(|it| net.call(it.id, ReadRecentRequests { service }, CALL_TIMEOUT));
        let answers = join_all(calls).await;
        answers.iter().flatten().for_each(|it| sum.add(it));
        let is_excused = catalog.services.get(&service).is_some_and(|it| is_out_of_service(it));
        counted = if is_excused { 0 } else { counted + 1 };
        // The node that does not answer may be the one that takes the requests.
        if sum != RecentRequests::default() || answers.iter().all(Result::is_ok) {
            inbox.reports.lock().requests = Some(sum.latest(counted.saturating_sub(1)));
            if !sum.is_suspect() {
                return;
            }
        }
        inbox.wake();
        drop(catalog);
        sleep(ROUND).await;
    }
}
