//! What a node does for the others while it leads.

use std::{sync::Arc, time::Duration};

use mesh_core::{
    catalog::Verdict,
    ids::{Index, NodeId},
};
use mesh_os::clock;
use mesh_wire::{peer::Declined, raft::Types};
use openraft::Raft;
use serde_bytes::ByteBuf;
use tokio::sync::{mpsc, oneshot};

use super::{MAX_PROPOSAL_BYTES, Replica};

/// How many proposals may wait for the disk. Beyond that, their senders do.
pub const QUEUE: usize = 1024;
const BATCH_BYTES: usize = 256 << 10;
/// With no quorum a write never returns. Its senders have long given up by then.
const ABANDON_AFTER: Duration = Duration::from_secs(10);

pub type Queued = (ByteBuf, oneshot::Sender<Result<Verdict, Declined>>);

/// Commits, as one entry with one sync, all the proposals that came while the last was written.
pub async fn commit_batches(raft: Raft<Types>, mut queue: mpsc::Receiver<Queued>) {
    while let Some(first) = queue.recv().await {
        let mut bytes = first.0.len();
        let mut batch = vec![first];
        while let Some(next) = (bytes < BATCH_BYTES).then(|| queue.try_recv().ok()).flatten() {
            bytes += next.0.len();
            batch.push(next);
        }
        // A proposal whose sender has given up must not take effect much later.
        batch.retain(|(_, sender)| !sender.is_closed());
        if batch.is_empty() {
            continue;
        }
        let (proposals, senders): (Vec<_>, Vec<_>) = batch.into_iter().unzip();
        let written = tokio::time::timeout(ABANDON_AFTER, raft.client_write(proposals)).await;
        let mut verdicts = written.into_iter().flatten().flat_map(|response| response.data);
        for sender in senders {
            let _ = sender.send(verdicts.next().ok_or(Declined::Unknown));
        }
    }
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

    fn not_leader(&self) -> Declined {
        Declined::NotLeader(self.leader().filter(|leader| *leader != self.net.me))
    }

    pub async fn commit(&self, proposal: ByteBuf) -> Result<Verdict, Declined> {
        if !self.leads_a_quorum() {
            return Err(self.not_leader());
        }
        // An entry that no node can apply would stop them all.
        if proposal.len() > MAX_PROPOSAL_BYTES
            || mesh_core::codec::decode::<mesh_core::catalog::Proposal>(&proposal).is_err()
        {
            let why = "the leader does not know this command; finish upgrading the mesh";
            return Ok(Err(mesh_core::catalog::Rejection::Refused(why.into())));
        }
        let (sender, verdict) = oneshot::channel();
        self.queue.send((proposal, sender)).await.map_err(|_| self.not_leader())?;
        verdict.await.unwrap_or(Err(Declined::Unknown))
    }

    /// The catalog with every confirmed change in it.
    pub async fn confirmed(&self) -> Result<Arc<mesh_core::catalog::Catalog>, Declined> {
        // A leader that restarts within its term resumes with an old commit index, and openraft
        // would answer from that. Its first write since, which registers it, brings it up to date.
        if !*self.registered.borrow() {
            return Err(self.not_leader());
        }
        self.raft.ensure_linearizable().await.map_err(|_| self.not_leader())?;
        Ok(self.catalog())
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
