//! Asking the nodes for a service's signals, in rounds.

use std::{collections::BTreeSet, pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use mesh_core::{codec::Since, ids::ServiceId};
use mesh_os::clock;
use mesh_wire::peer::ReadSignals;

use super::{Dependencies, Inbox};

const CALL_TIMEOUT: Duration = Duration::from_secs(2);

/// Runs until the service needs no signals. A slow node misses rounds, and delays no other node.
pub async fn gather(
    service: ServiceId,
    Dependencies { net, replica, .. }: Dependencies,
    inbox: Arc<Inbox>,
) {
    let (mut calls, mut awaited) = (FuturesUnordered::new(), BTreeSet::new());
    let begin_round = || {
        let catalog = replica.catalog();
        let service = catalog.services.get(&service)?;
        inbox.reports.lock().signals.begin_round(&catalog, service, clock::wall())
    };
    while let Some(round) = begin_round() {
        let (net, settle_at) = (&net, round.settle_at);
        for (node, routes) in round.nodes.into_iter().filter(|(it, _)| awaited.insert(*it)) {
            let request = ReadSignals { service, settle_at, routes: Since(routes) };
            let call = net.call(node, request, CALL_TIMEOUT);
            calls.push(async move { (node, settle_at, call.await) });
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
