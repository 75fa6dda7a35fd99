//! Telling every node which of this one's tasks take connections, and knowing when they have heard.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use mesh_core::{
    ids::{NodeId, TaskId},
    model::Endpoint,
    routes::Offer,
};
use mesh_wire::peer::Exchange;
use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::timeout,
};

use super::Router;
use crate::{
    catalog::Replica,
    net::{Alive, Net},
};

/// For a node that gossip hears and this one cannot reach.
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const RETRY_PAUSE_IF_SILENT: Duration = Duration::from_secs(5);

pub struct Offers {
    generation: u64,
    net: Arc<Net>,
    replica: Arc<Replica>,
    pub(super) alive: Alive,
    own: watch::Sender<Own>,
    /// The version that each node has put into effect.
    acknowledged: watch::Sender<BTreeMap<NodeId, u64>>,
}

#[derive(Default)]
struct Own {
    version: u64,
    endpoints: BTreeMap<TaskId, Endpoint>,
    /// Until then, the tasks of the last daemon are still being found.
    is_whole: bool,
}

impl Offers {
    pub(super) fn new(generation: u64, net: Arc<Net>, replica: Arc<Replica>, alive: Alive) -> Self {
        // A new node has nothing to say or to ask. One that has restarted has both.
        let own = watch::Sender::new(Own { version: u64::from(generation > 1), ..Own::default() });
        Self { generation, net, replica, alive, own, acknowledged: watch::Sender::default() }
    }

    /// Adds a task, or with no endpoint withdraws it.
    pub fn set(&self, task: TaskId, endpoint: Option<Endpoint>) {
        self.own.send_if_modified(|own| {
            let before = match endpoint {
                Some(endpoint) => own.endpoints.insert(task, endpoint),
                None => own.endpoints.remove(&task),
            };
            let has_changed = before.as_ref() != own.endpoints.get(&task);
            own.version += u64::from(has_changed);
            has_changed
        });
    }

    pub(super) fn current(&self) -> Option<Offer> {
        let own = self.own.borrow();
        let endpoints = own.endpoints.values().cloned().collect();
        own.is_whole.then_some(Offer { sequence: (self.generation, own.version), endpoints })
    }

    /// Waits until every node that is not suspected acts on the offer as it is now.
    pub async fn until_spread(&self) {
        self.until_heard_by(|node| self.alive.borrow().contains(node), ACKNOWLEDGEMENT_TIMEOUT)
            .await;
    }

    pub(super) async fn until_heard_by(&self, counts: impl Fn(&NodeId) -> bool, limit: Duration) {
        let version = self.own.borrow().version;
        let (mut alive, mut acknowledged) = (self.alive.clone(), self.acknowledged.subscribe());
        let waiting = async {
            loop {
                let mut members = self.net.peers();
                members.retain(&counts);
                members.push(self.net.me);
                let has_heard = |node: &NodeId| {
                    acknowledged.borrow().get(node).copied().unwrap_or(0) >= version
                };
                if members.iter().all(has_heard) {
                    return;
                }
                tokio::select! {
                    _ = alive.changed() => {}
                    _ = acknowledged.changed() => {}
                }
            }
        };
        let _ = timeout(limit, waiting).await;
    }

    /// Keeps one sender for each member.
    pub(super) async fn spread(self: Arc<Self>, router: Arc<Router>) {
        self.own.send_modify(|own| own.is_whole = true);
        let (mut members_changed, mut tasks) = (self.net.members_changed(), JoinSet::new());
        let mut senders = BTreeMap::<NodeId, AbortHandle>::new();
        loop {
            let members: Vec<_> = self.net.peers().into_iter().chain([self.net.me]).collect();
            senders
                .extract_if(.., |node, _| !members.contains(node))
                .for_each(|(_, sender)| sender.abort());
            self.acknowledged.send_modify(|it| it.retain(|node, _| members.contains(node)));
            while tasks.try_join_next().is_some() {}
            for node in members {
                senders
                    .entry(node)
                    .or_insert_with(|| tasks.spawn(self.clone().send_to(node, router.clone())));
            }
            if members_changed.changed().await.is_err() {
                return;
            }
        }
    }

    async fn send_to(self: Arc<Self>, node: NodeId, router: Arc<Router>) {
        let (mut own, mut alive, mut delivered) = (self.own.subscribe(), self.alive.clone(), 0);
        // What it told the last daemon is lost, and it has no way to know.
        let mut wants_reply = self.generation > 1;
        while own.wait_for(|own| own.version > delivered).await.is_ok() {
            let Some(offer) = self.current() else { return };
            let version = offer.sequence.1;
            let call = Exchange { offer, index: self.replica.catalog().index, wants_reply };
            let reply = match node == self.net.me {
                true => Ok(router.receive(node, call).await),
                false => self.net.call(node, call, ACKNOWLEDGEMENT_TIMEOUT).await,
            };
            match reply {
                Ok(theirs) => {
                    // A peer that has none ready has restarted too, and will send its own unasked.
                    theirs.into_iter().for_each(|offer| router.learn(node, offer));
                    (delivered, wants_reply) = (version, false);
                    self.acknowledged.send_modify(|it| _ = it.insert(node, version));
                }
                Err(_) => {
                    tokio::time::sleep(RETRY_PAUSE).await;
                    let _ = timeout(RETRY_PAUSE_IF_SILENT, alive.wait_for(|it| it.contains(&node)))
                        .await;
                }
            }
        }
    }
}
