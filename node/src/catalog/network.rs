//! openraft's network, on [`Net`].

use std::{
    collections::BTreeMap,
    fmt::Display,
    sync::{Arc, OnceLock},
    time::Duration,
};

use anyhow::{Result, anyhow};
use mesh_core::{ids::NodeId, membership::is_heartbeat_due, time::Timestamp};
use mesh_os::clock;
use mesh_wire::{
    peer::{self, Lane},
    raft::Types,
};
use openraft::{
    AnyError, EmptyNode, LogId, RaftNetwork, RaftNetworkFactory, Vote,
    error::{InstallSnapshotError, RPCError, RaftError, RemoteError, Unreachable},
    metrics::RaftServerMetrics,
    network::{Backoff, RPCOption},
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest,
        InstallSnapshotResponse, VoteRequest, VoteResponse,
    },
};
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinHandle, time::Instant};

use super::log::proposal_bytes;
use crate::net::{Alive, Net};

const APPEND_TIMEOUT: Duration = Duration::from_secs(3);
/// A larger append takes a connection of its own, so that no gossip or vote waits behind it.
const SMALL_APPEND_BYTES: usize = 32 << 10;

type Sent<T, E = RaftError<NodeId>> = Result<T, RPCError<NodeId, EmptyNode, E>>;

/// When each node last answered this one's appends.
pub type Heard = Arc<Mutex<BTreeMap<NodeId, Timestamp>>>;

/// For each node, the latest append that it accepted: when it was sent, and with which vote.
pub type Acknowledged = watch::Sender<BTreeMap<NodeId, (Instant, Vote<NodeId>)>>;

#[derive(Clone)]
pub struct Network {
    pub net: Arc<Net>,
    pub heard: Heard,
    pub acknowledged: Acknowledged,
    pub vouched_for: Alive,
    /// Set once Raft has started.
    pub server: Arc<OnceLock<watch::Receiver<RaftServerMetrics<NodeId, EmptyNode>>>>,
}

pub struct Peer {
    network: Network,
    target: NodeId,
    append: Option<Appending>,
    /// The last heartbeat, if it was accepted, and when that was.
    accepted: Option<(Heartbeat, Timestamp)>,
}

/// The leader's vote, the end of the log, and how much of that is committed.
type Heartbeat = (Vote<NodeId>, Option<LogId<NodeId>>, Option<LogId<NodeId>>);

/// openraft gives an append one heartbeat interval, and then sends it again from the start. On a
/// slow link or disk that would never end, so a repeat waits for the first attempt instead.
struct Appending {
    after: (Vote<NodeId>, Option<LogId<NodeId>>),
    through: Option<LogId<NodeId>>,
    reply: JoinHandle<Result<AppendEntriesResponse<NodeId>>>,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Peer;

    async fn new_client(&mut self, target: NodeId, _: &EmptyNode) -> Peer {
        Peer { network: self.clone(), target, append: None, accepted: None }
    }
}

impl Network {
    async fn append(
        self,
        target: NodeId,
        request: AppendEntriesRequest<Types>,
    ) -> Result<AppendEntriesResponse<NodeId>> {
        let bytes = proposal_bytes(&request.entries);
        let lane = if bytes > SMALL_APPEND_BYTES { Lane::Log } else { Lane::Control };
        let limit = APPEND_TIMEOUT * (1 + (bytes >> 20) as u32);
        let sent = (Instant::now(), request.vote);
        let reply = self.net.call_in_lane(lane, target, peer::Append { request }, limit).await?;
        let response = reply.map_err(|error| anyhow!(error))?;
        self.heard.lock().insert(target, clock::monotonic());
        if !matches!(response, AppendEntriesResponse::HigherVote(_)) {
            self.acknowledged.send_modify(|all| {
                let latest = all.entry(target).or_insert(sent);
                *latest = if sent.0 > latest.0 { sent } else { *latest };
            });
        }
        Ok(response)
    }
}

impl Peer {
    /// A voter gets every heartbeat, because only a fresh answer proves a quorum.
    async fn heartbeat(
        &mut self,
        request: AppendEntriesRequest<Types>,
    ) -> Result<AppendEntriesResponse<NodeId>> {
        let heartbeat = (request.vote, request.prev_log_id, request.leader_commit);
        if self
            .accepted
            .is_some_and(|(last, at)| last == heartbeat && self.can_do_without_heartbeat(at))
        {
            self.network.heard.lock().insert(self.target, clock::monotonic());
            return Ok(AppendEntriesResponse::Success);
        }
        self.accepted = None;
        let response = tokio::spawn(self.network.clone().append(self.target, request)).await??;
        self.accepted = response.is_success().then(|| (heartbeat, clock::monotonic()));
        Ok(response)
    }

    /// In a large mesh, a non-voter that gossip reports as alive can skip most heartbeats.
    fn can_do_without_heartbeat(&self, accepted_at: Timestamp) -> bool {
        let (Network { net, vouched_for, server, .. }, node) = (&self.network, self.target);
        let is_learner = |server: &watch::Receiver<RaftServerMetrics<_, _>>| {
            server.borrow().membership_config.voter_ids().all(|it| it != node)
        };
        !is_heartbeat_due(node, net.size(), accepted_at, clock::monotonic())
            && vouched_for.borrow().contains(&node)
            && server.get().is_some_and(is_learner)
    }
}

fn unreachable<E: std::error::Error>(error: impl Display) -> RPCError<NodeId, EmptyNode, E> {
    Unreachable::new(&AnyError::error(error)).into()
}

impl RaftNetwork<Types> for Peer {
    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Sent<AppendEntriesResponse<NodeId>> {
        let after = (request.vote, request.prev_log_id);
        let through = request.entries.last().map(|entry| entry.log_id);
        if through.is_none() {
            return self.heartbeat(request).await.map_err(unreachable);
        }
        let earlier = self.append.take().filter(|it| it.after == after && it.through <= through);
        let append = self.append.insert(earlier.unwrap_or_else(|| Appending {
            after,
            through,
            reply: tokio::spawn(self.network.clone().append(self.target, request)),
        }));
        let (reply, sent_through) = ((&mut append.reply).await, append.through);
        self.append = None;
        match reply.map_err(unreachable)?.map_err(unreachable)? {
            AppendEntriesResponse::Success if sent_through < through => {
                Ok(AppendEntriesResponse::PartialSuccess(sent_through))
            }
            response => Ok(response),
        }
    }

    async fn vote(
        &mut self,
        request: VoteRequest<NodeId>,
        option: RPCOption,
    ) -> Sent<VoteResponse<NodeId>> {
        let reply =
            self.network.net.call(self.target, peer::Vote { request }, option.hard_ttl()).await;
        reply.map_err(unreachable)?.map_err(unreachable)
    }

    async fn install_snapshot(
        &mut self,
        request: InstallSnapshotRequest<Types>,
        option: RPCOption,
    ) -> Sent<InstallSnapshotResponse<NodeId>, RaftError<NodeId, InstallSnapshotError>> {
        let call = peer::Snapshot { request };
        match self.network.net.call(self.target, call, option.hard_ttl()).await {
            Ok(Ok(response)) => {
                self.network.heard.lock().insert(self.target, clock::monotonic());
                Ok(response)
            }
            Ok(Err(peer::SnapshotRefusal::Mismatch(error))) => {
                Err(RemoteError::new(self.target, RaftError::APIError(error)).into())
            }
            Ok(Err(peer::SnapshotRefusal::Stopped(error))) => Err(unreachable(error)),
            Err(error) => Err(unreachable(error)),
        }
    }

    fn backoff(&self) -> Backoff {
        // Quick at first, for a node that has just joined and is about to listen.
        Backoff::new(
            [10, 20, 50, 100].into_iter().chain(std::iter::repeat(200)).map(Duration::from_millis),
        )
    }
}
