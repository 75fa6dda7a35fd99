//! Exchanging offers with the other nodes: the tasks that are ready for connections.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use mesh_core::{
    codec,
    ids::{Index, NodeId, TaskId},
    model::Endpoint,
    routes::{KnownOffers, Offer, OwnOffer},
};
use mesh_os::data_dir::DataDir;
use mesh_wire::peer::{ChangeOffer, Exchange};
use parking_lot::Mutex;
use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
    time::timeout,
};

use super::{CATCH_UP, state::State};
use crate::{
    catalog::Replica,
    net::{Alive, Net},
};

/// Limits the wait for a node that gossip reports alive, but that this node cannot reach.
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const RETRY_PAUSE_IF_SILENT: Duration = Duration::from_secs(5);
const SAVE_INTERVAL: Duration = Duration::from_millis(100);

pub struct Offers {
    pub(super) net: Arc<Net>,
    pub(super) state: Arc<State>,
    pub(super) alive: Alive,
    /// The latest offer of each node, including this one.
    pub(super) known: Mutex<KnownOffers>,
    own: watch::Sender<OwnOffer>,
    /// False while the last daemon's tasks are still being found.
    is_whole: AtomicBool,
    /// The version that each node has put into effect.
    acknowledged: watch::Sender<BTreeMap<NodeId, u64>>,
}

impl Offers {
    pub fn new(
        data: &DataDir,
        generation: u64,
        net: Arc<Net>,
        replica: Arc<Replica>,
        alive: Alive,
    ) -> Self {
        let saved = std::fs::read(data.offers()).ok().and_then(|it| codec::decode(&it).ok());
        let saved: BTreeMap<NodeId, Offer> = saved.unwrap_or_default();
        let known = Mutex::new(saved.into_iter().filter(|(node, _)| *node != net.me).collect());
        let (state, own) = (Arc::new(State::new(replica)), OwnOffer::new(generation));
        let (is_whole, acknowledged) = Default::default();
        Self { net, state, alive, known, own: watch::Sender::new(own), is_whole, acknowledged }
    }

    /// Saves the offers for the next daemon, which cannot ask a peer whose daemon is down.
    pub(super) async fn keep_saved(self: Arc<Self>, path: PathBuf) {
        let (mut requested, draft) = (self.state.requested.subscribe(), path.with_extension("new"));
        while requested.changed().await.is_ok() {
            let bytes = codec::encode(&self.known.lock().by_node());
            if tokio::fs::write(&draft, bytes).await.is_ok() {
                let _ = tokio::fs::rename(&draft, &path).await;
            }
            tokio::time::sleep(SAVE_INTERVAL).await;
        }
    }

    fn learn(&self, node: NodeId, offer: Offer) {
        if self.known.lock().learn(node, offer) {
            self.state.request_pass();
        }
    }

    /// Returns once new connections follow the offer. The reply is this node's own offer.
    pub async fn receive(&self, from: NodeId, call: Exchange) -> Option<Offer> {
        self.learn(from, call.offer);
        self.put_into_effect(call.index).await;
        let can_reply = call.wants_reply && self.is_whole.load(Ordering::Acquire);
        can_reply.then(|| self.own.borrow().whole())
    }

    /// Like [`Self::receive`]. Returns false if this node does not have the offer that was changed.
    pub async fn receive_change(&self, from: NodeId, call: ChangeOffer) -> bool {
        let is_taken = self.known.lock().learn_change(from, call.change);
        if is_taken {
            self.state.request_pass();
            self.put_into_effect(call.index).await;
        }
        is_taken
    }

    async fn put_into_effect(&self, index: Index) {
        let _ = timeout(CATCH_UP, self.state.replica.reach(index)).await;
        if self.state.applied.borrow().request > 0 {
            self.state.settle().await;
        }
    }

    /// Adds a task, or with no endpoint withdraws it.
    pub fn set(&self, task: TaskId, endpoint: Option<Endpoint>) {
        self.own.send_if_modified(|own| own.set(task, endpoint));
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
    pub(super) async fn spread(self: Arc<Self>) {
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
                senders.entry(node).or_insert_with(|| tasks.spawn(self.clone().send_to(node)));
            }
            if members_changed.changed().await.is_err() {
                return;
            }
        }
    }

    async fn send_to(self: Arc<Self>, node: NodeId) {
        let (mut own, mut alive, mut delivered) = (self.own.subscribe(), self.alive.clone(), 0);
        while own.wait_for(|own| own.version() > delivered).await.is_ok() {
            match self.deliver(node, delivered).await {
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

    /// Updates `node` from the version `delivered` by this daemon, and returns its new version.
    async fn deliver(&self, node: NodeId, delivered: u64) -> Result<u64> {
        let (is_own, index) = (node == self.net.me, self.state.replica.catalog().index);
        let change = self.own.borrow().change_since(delivered);
        if let Some(change) = change.filter(|_| delivered > 0) {
            let (version, call) = (change.sequence.1, ChangeOffer { change, index });
            let is_taken = match is_own {
                true => self.receive_change(node, call).await,
                false => self.net.call(node, call, ACKNOWLEDGEMENT_TIMEOUT).await?,
            };
            if is_taken {
                return Ok(version);
            }
        }
        let offer = self.own.borrow().whole();
        let (generation, version) = offer.sequence;
        // The peer does not know that what it told the last daemon is lost, so ask again.
        let call = Exchange { offer, index, wants_reply: generation > 1 && delivered == 0 };
        let theirs = match is_own {
            true => self.receive(node, call).await,
            false => self.net.call(node, call, ACKNOWLEDGEMENT_TIMEOUT).await?,
        };
        // A peer with no offer ready has restarted too, and will send its own later.
        theirs.into_iter().for_each(|offer| self.learn(node, offer));
        Ok(version)
    }
}
