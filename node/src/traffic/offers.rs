//! Telling every node which of this one's tasks take connections, and knowing when they have heard.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use mesh_core::{
    ids::{NodeId, TaskId},
    model::Endpoint,
    routes::{Offer, OwnOffer},
};
use mesh_wire::peer::{Call, ChangeOffer, Exchange, Refusal};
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
    pub(super) net: Arc<Net>,
    pub(super) replica: Arc<Replica>,
    pub(super) alive: Alive,
    own: watch::Sender<OwnOffer>,
    /// Until then, the tasks of the last daemon are still being found.
    is_whole: AtomicBool,
    /// The version that each node has put into effect.
    acknowledged: watch::Sender<BTreeMap<NodeId, u64>>,
}

impl Offers {
    pub fn new(generation: u64, net: Arc<Net>, replica: Arc<Replica>, alive: Alive) -> Self {
        let (own, (is_whole, acknowledged)) =
            (watch::Sender::new(OwnOffer::new(generation)), Default::default());
        Self { net, replica, alive, own, is_whole, acknowledged }
    }

    /// Adds a task, or with no endpoint withdraws it.
    pub fn set(&self, task: TaskId, endpoint: Option<Endpoint>) {
        self.own.send_if_modified(|own| own.set(task, endpoint));
    }

    pub(super) fn current(&self) -> Option<Offer> {
        self.is_whole.load(Ordering::Acquire).then(|| self.own.borrow().whole())
    }

    /// Waits until every node that is not suspected acts on the offer as it is now.
    pub async fn until_spread(&self) {
        self.until_heard_by(|node| self.alive.borrow().contains(node), ACKNOWLEDGEMENT_TIMEOUT)
            .await;
    }

    pub(super) async fn until_heard_by(&self, counts: impl Fn(&NodeId) -> bool, limit: Duration) {
        let version = self.own.borrow().version();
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
        self.is_whole.store(true, Ordering::Release);
        let (mut members_changed, mut tasks) = (self.net.members_changed(), JoinSet::new());
        let mut senders = BTreeMap::<NodeId, AbortHandle>::new();
        loop {
            let members: BTreeSet<_> = self.net.peers().into_iter().chain([self.net.me]).collect();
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
        while own.wait_for(|own| own.version() > delivered).await.is_ok() {
            match self.deliver(node, delivered, &router).await {
                Ok(version) => {
                    delivered = version;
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

    /// Gives the version that `node` now has. It has had `delivered` from this daemon.
    async fn deliver(&self, node: NodeId, delivered: u64, router: &Router) -> Result<u64> {
        let (is_own, index) = (node == self.net.me, self.replica.catalog().index);
        let change = self.own.borrow().change_since(delivered);
        if let Some(change) =
            change.filter(|_| delivered > 0 && self.net.knows_format(node, ChangeOffer::SINCE))
        {
            let (version, call) = (change.sequence.1, ChangeOffer { change, index });
            let is_taken = match is_own {
                true => router.receive_change(node, call).await,
                false => match self.net.call(node, call, ACKNOWLEDGEMENT_TIMEOUT).await {
                    // It may have gone back to an earlier release.
                    Err(error) if error.is::<Refusal>() => false,
                    reply => reply?,
                },
            };
            if is_taken {
                return Ok(version);
            }
        }
        let offer = self.own.borrow().whole();
        let (generation, version) = offer.sequence;
        // What it told the last daemon is lost, and it has no way to know.
        let call = Exchange { offer, index, wants_reply: generation > 1 && delivered == 0 };
        let theirs = match is_own {
            true => router.receive(node, call).await,
            false => self.net.call(node, call, ACKNOWLEDGEMENT_TIMEOUT).await?,
        };
        // A peer that has none ready has restarted too, and will send its own unasked.
        theirs.into_iter().for_each(|offer| router.learn(node, offer));
        Ok(version)
    }
}
