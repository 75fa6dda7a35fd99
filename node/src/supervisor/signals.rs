//! Asking the nodes for a service's signals, round after round.

use std::{collections::BTreeSet, pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use mesh_core::ids::ServiceId;
use mesh_os::clock;
use mesh_wire::peer::ReadSignals;

use super::{Dependencies, Inbox};

const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// Until the service needs none. A node that is slow to answer misses rounds, and holds up no other.
pub async fn gather(
    service: ServiceId,
    Dependencies { net, replica, .. }: Dependencies,
    inbox: Arc<Inbox>,
) {
    let (mut calls, mut awaited) = (FuturesUnordered::new(), BTreeSet::new());
    let begin_round = || {
        let catalog = replica.catalog();
        inbox.reports.lock().signals.begin_round(
            &catalog,
            catalog.services.get(&service)?,
            clock::wall(),
        )
    };
    while let Some(round) = begin_round() {
        let (net, settle_at) = (&net, round.settle_at);
        for node in round.nodes.into_iter().filter(|it| awaited.insert(*it)) {
            calls.push(async move {
                (
                    node,
                    settle_at,
                    net.call(node, ReadSignals { service, settle_at }, CALL_TIMEOUT).await,
                )
            });
        }
        let mut pause = pin!(tokio::time::sleep(round.pause));
        loop {
            let (node, settled_at, reply) = tokio::select! {
                () = &mut pause => break,
                Some(answered) = calls.next() => answered,
            };
            awaited.remove(&node);
            if reply.is_ok_and(|it| {
                inbox.reports.lock().signals.receive(node, it, settled_at.is_some(), clock::wall())
            }) {
                inbox.wake();
            }
        }
    }
}
