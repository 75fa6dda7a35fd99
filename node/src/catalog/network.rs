//! openraft's network, on [`Net`].

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use mesh_core::{ids::NodeId, time::Timestamp};
use mesh_os::clock;
use mesh_wire::{peer, raft::Types};
use openraft::{
    AnyError, EmptyNode, LogId, RaftNetwork, RaftNetworkFactory, Vote,
    error::{InstallSnapshotError, RPCError, RaftError, RemoteError, Unreachable},
    network::{Backoff, RPCOption},
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest,
        InstallSnapshotResponse, VoteRequest, VoteResponse,
    },
};
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinHandle, time::Instant};

use crate::net::Net;

const APPEND_TIMEOUT: Duration = Duration::from_secs(3);

type Sent<T, E = RaftError<NodeId>> = Result<T, RPCError<NodeId, EmptyNode, E>>;

/// When each node last answered this one's appends.
pub type Heard = Arc<Mutex<BTreeMap<NodeId, Timestamp>>>;

/// When the latest append was sent that each node accepted this one's vote with, and that vote.
pub type Acknowledged = watch::Sender<BTreeMap<NodeId, (Instant, Vote<NodeId>)>>;

#[derive(Clone)]
pub struct Network {
    pub net: Arc<Net>,
    pub heard: Heard,
    pub acknowledged: Acknowledged,
}

pub struct Peer {
    network: Network,
    target: NodeId,
    append: Option<Appending>,
}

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
        Peer { network: self.clone(), target, append: None }
    }
}

impl Network {
    async fn append(
        self,
        target: NodeId,
        request: AppendEntriesRequest<Types>,
    ) -> Result<AppendEntriesResponse<NodeId>> {
        let size = |entry: &openraft::Entry<Types>| match &entry.payload {
            openraft::EntryPayload::Normal(proposals) => proposals.iter().map(|it| it.len()).sum(),
            _ => 0,
        };
        let megabytes = request.entries.iter().map(size).sum::<usize>() >> 20;
        let limit = APPEND_TIMEOUT * (1 + megabytes as u32);
        let sent = (Instant::now(), request.vote);
        let response = self
            .net
            .call(target, peer::Append { request }, limit)
            .await?
            .map_err(|error| anyhow!(error))?;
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

fn unreachable<E: std::error::Error>(
    error: impl std::fmt::Display,
) -> RPCError<NodeId, EmptyNode, E> {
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
        // A heartbeat is always sent anew, as only a fresh answer shows that there is a quorum.
        if through.is_none() {
            let reply = tokio::spawn(self.network.clone().append(self.target, request)).await;
            return reply.map_err(unreachable)?.map_err(unreachable);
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
        match self
            .network
            .net
            .call(self.target, peer::Snapshot { request }, option.hard_ttl())
            .await
        {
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
