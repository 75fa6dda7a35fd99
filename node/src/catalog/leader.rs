//! What a node does for the others while it leads.

use std::{sync::Arc, time::Duration};

use mesh_core::{
    catalog::{Catalog, Verdict},
    ids::{Index, NodeId},
    model::Presence,
};
use mesh_os::clock;
use mesh_wire::peer::{Declined, Propose};
use openraft::{
    RaftMetrics,
    error::{CheckIsLeaderError, RaftError},
};
use tokio::time::{Instant, timeout};

use super::Replica;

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

    pub async fn commit(&self, call: Propose) -> Result<Verdict, Declined> {
        if !self.leads_a_quorum() {
            return Err(self.not_leader());
        }
        self.queue.commit(call).await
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

    /// No lease is granted once a node's loss or stop is committed, which is what fencing and the
    /// loss of a failover are counted from.
    pub async fn grant_lease(&self, node: NodeId) -> Result<Option<(Index, Duration)>, Declined> {
        let catalog = self.confirmed().await?;
        Ok(catalog
            .nodes
            .get(&node)
            .filter(|node| node.presence == Presence::Alive)
            .map(|node| (catalog.index, node.profile.lease())))
    }
}
