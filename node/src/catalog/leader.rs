//! What a node does for the others while it leads.

use std::{sync::Arc, time::Duration};

use mesh_core::{
    catalog::{Catalog, MAX_PROPOSAL_BYTES, Proposal, Rejection, Verdict},
    codec,
    ids::{Index, NodeId},
    membership::batching_delay,
};
use mesh_os::clock;
use mesh_wire::{peer::Declined, raft::Types};
use openraft::{
    Raft, RaftMetrics,
    error::{CheckIsLeaderError, RaftError},
};
use serde_bytes::ByteBuf;
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep, timeout},
};

use super::{Applied, Replica};

/// How many proposals may wait for the disk. Beyond that, their senders do.
pub const QUEUE: usize = 1024;
pub const QUEUE_BYTES: usize = 64 << 20;
const BATCH_BYTES: usize = 256 << 10;
/// With no quorum a write never returns. Its senders have long given up by then.
const ABANDON_AFTER: Duration = Duration::from_secs(10);
const APPLY_TIMEOUT: Duration = Duration::from_secs(3);

/// A proposal that waits for its turn.
pub struct Queued {
    proposal: Proposal,
    /// As they came, and as they go into the log.
    bytes: ByteBuf,
    verdict: Sender,
}

type Sender = oneshot::Sender<Result<Verdict, Declined>>;

/// The proposals of one log entry, each with whoever waits for its verdict.
#[derive(Default)]
struct Batch {
    proposals: Vec<(ByteBuf, Option<Sender>)>,
    /// The next proposal must be checked against a catalog that has this batch in it.
    is_closed: bool,
    /// So must any but another join.
    has_join: bool,
}

impl Batch {
    fn has_room(&self) -> bool {
        !self.is_closed && self.proposals.iter().map(|it| it.0.len()).sum::<usize>() < BATCH_BYTES
    }

    /// Adds a proposal or refuses it. One that must wait for the next batch comes back.
    fn add(&mut self, catalog: &Catalog, queued: Queued) -> Option<Queued> {
        let Queued { proposal, bytes, .. } = &queued;
        let is_join = proposal.command.is_join();
        if self.has_join && !is_join {
            return Some(queued);
        }
        let checked = match catalog.check(proposal, bytes[0]) {
            Ok(format) if format == catalog.format => Ok(None),
            Ok(_) if !self.proposals.is_empty() => return Some(queued),
            // A change that is then refused must not have ended going back.
            Ok(format) => {
                catalog.preview(proposal).map(|_| Some(proposal.raising_format_to(format)))
            }
            Err(rejection) => Err(rejection),
        };
        match checked {
            Ok(raise) => {
                self.is_closed = raise.is_some() || proposal.command.affects_checks();
                self.has_join = is_join;
                self.proposals.extend(raise.map(|it| (codec::encode(&it).into(), None)));
                self.proposals.push((queued.bytes, Some(queued.verdict)));
            }
            Err(rejection) => drop(queued.verdict.send(Ok(Err(rejection)))),
        }
        None
    }
}

/// Commits, as one entry with one sync, all the proposals that came while the last was written.
pub async fn commit_batches(
    raft: Raft<Types>,
    mut applied: watch::Receiver<Applied>,
    mut queue: mpsc::Receiver<Queued>,
) {
    let mut next = None;
    loop {
        if next.is_none() {
            let Some(first) = queue.recv().await else { return };
            let delay = batching_delay(applied.borrow().catalog.nodes.len());
            if let Some(delay) =
                delay.filter(|_| first.proposal.command.is_join() && queue.is_empty())
            {
                sleep(delay).await;
            }
            next = Some(first);
        }
        let Some(catalog) = whole_log_applied(&raft, &mut applied).await else {
            next.take().map(|it| it.verdict.send(Err(Declined::NotLeader(None))));
            continue;
        };
        let mut batch = Batch::default();
        while batch.has_room()
            && let Some(queued) = next.take().or_else(|| queue.try_recv().ok())
        {
            // A proposal whose sender has given up must not take effect much later.
            if !queued.verdict.is_closed() {
                next = batch.add(&catalog, queued);
                batch.is_closed |= next.is_some();
            }
        }
        if batch.proposals.is_empty() {
            continue;
        }
        let (proposals, senders): (Vec<_>, Vec<_>) = batch.proposals.into_iter().unzip();
        let written = timeout(ABANDON_AFTER, raft.client_write(proposals)).await;
        let mut verdicts = written.into_iter().flatten().flat_map(|response| response.data);
        for sender in senders {
            let verdict = verdicts.next().ok_or(Declined::Unknown);
            sender.map(|sender| sender.send(verdict));
        }
    }
}

/// The catalog that the next entry will be applied to. A new leader's log may run ahead of its own.
async fn whole_log_applied(
    raft: &Raft<Types>,
    applied: &mut watch::Receiver<Applied>,
) -> Option<Arc<Catalog>> {
    let last = raft.metrics().borrow().last_log_index;
    let reached = applied.wait_for(|it| it.log_id.map(|id| id.index) >= last);
    Some(timeout(APPLY_TIMEOUT, reached).await.ok()?.ok()?.catalog.clone())
}

impl Replica {
    /// Whether this node leads and has lately heard from a majority. openraft's leader stays one
    /// when it is cut off.
    pub fn leads_a_quorum(&self) -> bool {
        let (now, heard) = (clock::monotonic(), self.heard.lock());
        let lately = |id: &&NodeId| {
            **id == self.net.me
                || heard.get(id).is_some_and(|at| now.since(*at) < self.timing.election_max)
        };
        let metrics = self.metrics.borrow();
        let mut configs = metrics.membership_config.membership().get_joint_config().iter();
        metrics.state.is_leader()
            && configs.all(|voters| voters.iter().filter(lately).count() * 2 > voters.len())
    }

    /// False once Raft has stopped.
    pub async fn until_leading(&self) -> bool {
        self.raft.server_metrics().wait_for(|it| it.state.is_leader()).await.is_ok()
            && self.metrics.borrow().running_state.is_ok()
    }

    fn not_leader(&self) -> Declined {
        Declined::NotLeader(self.leader().filter(|leader| *leader != self.net.me))
    }

    pub async fn commit(&self, bytes: ByteBuf) -> Result<Verdict, Declined> {
        if !self.leads_a_quorum() {
            return Err(self.not_leader());
        }
        // An entry that no node can apply would stop them all.
        let decoded = (bytes.len() <= MAX_PROPOSAL_BYTES).then(|| codec::decode(&bytes).ok());
        let Some(proposal) = decoded.flatten() else {
            let why = "the leader does not know this command; finish upgrading the mesh";
            return Ok(Err(Rejection::Refused(why.into())));
        };
        let _room = self.queue_bytes.acquire_many(bytes.len() as u32).await;
        let (sender, verdict) = oneshot::channel();
        let queued = Queued { proposal, bytes, verdict: sender };
        self.queue.send(queued).await.map_err(|_| self.not_leader())?;
        verdict.await.unwrap_or(Err(Declined::Unknown))
    }

    /// The catalog with every confirmed change in it.
    pub async fn confirmed(&self) -> Result<Arc<Catalog>, Declined> {
        // A leader that restarts within its term resumes with an old commit index, and openraft
        // would answer from that. Its first write since, which registers it, brings it up to date.
        if !*self.registered.borrow() {
            return Err(self.not_leader());
        }
        let began = Instant::now();
        let is_confirmed = match self.raft.ensure_linearizable().await {
            Ok(_) => true,
            Err(RaftError::APIError(CheckIsLeaderError::QuorumNotEnough(_)))
                if self.leads_a_quorum() =>
            {
                let limit = self.net.allowing_for_distance(self.timing.election_max);
                timeout(limit, self.confirm_late(began)).await.is_ok()
            }
            Err(_) => false,
        };
        is_confirmed.then(|| self.catalog()).ok_or_else(|| self.not_leader())
    }

    /// openraft waits only one heartbeat interval for the answers to its leadership check. Later
    /// answers prove the same thing: that this node still led at `began`.
    async fn confirm_late(&self, began: Instant) {
        let RaftMetrics { vote, membership_config, last_log_index, .. } =
            self.metrics.borrow().clone();
        let (mut acknowledged, mut applied) = (self.acknowledged.subscribe(), self.subscribe());
        let _ = acknowledged
            .wait_for(|all| {
                let has_confirmed = |id: &&NodeId| {
                    **id == self.net.me
                        || all.get(id).is_some_and(|it| it.0 >= began && it.1 == vote)
                };
                let mut configs = membership_config.membership().get_joint_config().iter();
                configs.all(|voters| voters.iter().filter(has_confirmed).count() * 2 > voters.len())
            })
            .await;
        let _ = applied.wait_for(|it| it.log_id.map(|id| id.index) >= last_log_index).await;
    }

    /// No lease is granted once a node's loss is committed, which is what fencing counts on.
    pub async fn grant_lease(&self, node: NodeId) -> Result<Option<(Index, Duration)>, Declined> {
        let catalog = self.confirmed().await?;
        Ok(catalog
            .nodes
            .get(&node)
            .filter(|node| !node.is_lost())
            .map(|node| (catalog.index, node.profile.lease())))
    }
}
