//! Delivering reports to supervisors. Only the latest per service is kept, so nothing backs up.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use mesh_core::{
    catalog::Catalog,
    codec,
    ids::{NodeId, ServiceId},
    report::Report,
};
use mesh_wire::peer::Deliver;
use parking_lot::Mutex;

use crate::net::Net;

const DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
const BYTES_PER_MESSAGE: usize = 1 << 20;

/// A node has an entry for as long as a task is delivering to it.
type Outboxes = Arc<Mutex<HashMap<NodeId, BTreeMap<ServiceId, Report>>>>;

pub struct Reporter {
    net: Arc<Net>,
    outboxes: Outboxes,
}

impl Reporter {
    pub fn new(net: Arc<Net>) -> Self {
        Self { net, outboxes: Arc::default() }
    }

    pub fn send(&self, node: NodeId, report: Report) {
        let mut outboxes = self.outboxes.lock();
        let outbox = outboxes.entry(node).or_insert_with(|| {
            tokio::spawn(deliver(self.net.clone(), node, self.outboxes.clone()));
            BTreeMap::new()
        });
        outbox.insert(report.service, report);
    }

    /// Drops the reports for supervisors that have been relocated or removed.
    pub fn retain(&self, catalog: &Catalog) {
        for (node, outbox) in self.outboxes.lock().iter_mut() {
            outbox.retain(|id, _| {
                catalog.services.get(id).is_some_and(|it| it.supervisor.node == *node)
            });
        }
    }
}

async fn deliver(net: Arc<Net>, node: NodeId, outboxes: Outboxes) {
    while let Some(reports) = next_batch(node, &outboxes) {
        let sent: Vec<_> = reports.iter().map(|report| (report.service, report.sequence)).collect();
        if net.call(node, Deliver { reports }, DELIVERY_TIMEOUT).await.is_err() {
            tokio::time::sleep(RETRY_PAUSE).await;
        } else if let Some(outbox) = outboxes.lock().get_mut(&node) {
            for (service, sequence) in sent {
                if outbox.get(&service).is_some_and(|waiting| waiting.sequence == sequence) {
                    outbox.remove(&service);
                }
            }
        }
    }
}

fn next_batch(node: NodeId, outboxes: &Outboxes) -> Option<Vec<Report>> {
    let mut outboxes = outboxes.lock();
    let mut waiting: Vec<_> = outboxes.get(&node)?.values().collect();
    // Oldest first, so that a busy service starves no other.
    waiting.sort_by_key(|report| report.sequence);
    waiting.truncate(codec::count_within(&waiting, BYTES_PER_MESSAGE));
    let batch: Vec<_> = waiting.into_iter().cloned().collect();
    if batch.is_empty() {
        outboxes.remove(&node);
        return None;
    }
    Some(batch)
}
