//! This node's replica of the catalog: openraft over [`Net`], stored with redb.

mod client;
pub mod consistency;
mod leader;
mod log;
mod machine;
mod network;
mod queue;
mod snapshot;
pub mod store;
pub mod store_key;

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
pub use client::{WriteError, proposal, write_deadline};
pub use machine::{Applied, UnknownCommand, found, last_log_index, salvage, step_down};
use mesh_core::{
    catalog::Catalog,
    ids::{Digest, NodeId},
    time::{Timestamp, millis},
};
use mesh_os::clock;
use mesh_wire::{peer::SnapshotRefusal, raft::Types};
use openraft::{
    EmptyNode, Raft, RaftMetrics, SnapshotPolicy,
    error::{Fatal, RaftError},
    raft::{
        AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest,
        InstallSnapshotResponse,
    },
};
use parking_lot::Mutex;
use store::Store;
use tokio::sync::{Notify, watch};

use crate::net::{Alive, Net};

/// Raft's timers, which follow from the failure timeout.
#[derive(Clone, Copy)]
pub struct Timing {
    pub heartbeat: Duration,
    pub election_max: Duration,
}

impl Timing {
    fn new(failure_timeout: Duration) -> Self {
        let heartbeat =
            (failure_timeout / 20).clamp(Duration::from_millis(100), Duration::from_millis(250));
        Self { heartbeat, election_max: heartbeat * 5 }
    }
}

pub struct Replica {
    pub raft: Raft<Types>,
    pub metrics: watch::Receiver<RaftMetrics<NodeId, EmptyNode>>,
    pub timing: Timing,
    pub heard: network::Heard,
    /// The leader that last sent an append, and when.
    pub last_beat: Mutex<Option<(NodeId, Timestamp)>>,
    /// Whether this start of the daemon has been recorded in the catalog, and applied here.
    pub registered: watch::Sender<bool>,
    /// Whether the last consistency check found this copy to differ from a voter's.
    pub has_diverged: AtomicBool,
    acknowledged: network::Acknowledged,
    /// A leader whose log contradicts what this node has applied.
    fork: watch::Sender<Option<NodeId>>,
    /// Notified to run the consistency check early.
    doubt: Notify,
    /// The last digest computed, with its log index.
    digest: tokio::sync::Mutex<Option<(u64, Digest)>>,
    needs_upgrade: Arc<AtomicBool>,
    store: Store,
    net: Arc<Net>,
    /// Holding the sender keeps subscribers waiting, instead of ending, when Raft stops.
    applied: watch::Sender<Applied>,
    vouched_for: Alive,
    /// The log index that this copy must reach to be done replaying.
    replay_until: AtomicU64,
    queue: queue::Queue,
}

impl Replica {
    pub async fn start(
        store: Store,
        net: Arc<Net>,
        vouched_for: Alive,
        failure_timeout: Duration,
    ) -> Result<Arc<Self>> {
        let timing = Timing::new(failure_timeout);
        // openraft would also pick one at random, but in a way that a simulation cannot repeat.
        let election =
            rand::random_range(millis(timing.heartbeat * 4)..millis(timing.election_max));
        let config = openraft::Config {
            heartbeat_interval: millis(timing.heartbeat),
            // A follower waits out the leader's lease, which is `election_timeout_max`, first.
            election_timeout_min: election,
            election_timeout_max: election + 1,
            install_snapshot_timeout: 30_000,
            snapshot_max_chunk_size: 1 << 20,
            snapshot_policy: SnapshotPolicy::LogsSinceLast(1000),
            max_in_snapshot_log_to_keep: 200,
            // Until the membership controller allows it.
            enable_elect: false,
            ..Default::default()
        };
        let applied = watch::Sender::new(Applied::default());
        let (publisher, directory) = (applied.clone(), net.clone());
        let machine = machine::Machine::open(store.clone(), move |applied| {
            directory.follow(&applied.catalog);
            publisher.send_replace(applied.clone());
        })?;
        let network = network::Network {
            net: net.clone(),
            heard: Arc::default(),
            acknowledged: Default::default(),
            vouched_for: vouched_for.clone(),
            server: Arc::default(),
        };
        let network::Network { heard, acknowledged, server, .. } = network.clone();
        let log = log::Log::new(store.clone(), machine.saved());
        let needs_upgrade = machine.needs_upgrade.clone();
        let raft = match Raft::new(net.me, Arc::new(config.validate()?), network, log, machine)
            .await
        {
            Err(_) if needs_upgrade.load(Ordering::Acquire) => return Err(UnknownCommand.into()),
            started => started?,
        };
        server.get_or_init(|| raft.server_metrics());
        let queue = queue::Queue::start(raft.clone(), applied.subscribe());
        Ok(Arc::new(Self {
            metrics: raft.metrics(),
            raft,
            timing,
            heard,
            acknowledged,
            fork: watch::Sender::new(None),
            doubt: Notify::new(),
            last_beat: Mutex::default(),
            registered: watch::Sender::new(false),
            has_diverged: AtomicBool::new(false),
            digest: None.into(),
            needs_upgrade,
            store,
            net,
            applied,
            vouched_for,
            replay_until: AtomicU64::new(0),
            queue,
        }))
    }

    /// This node's copy, which may be behind.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.applied.borrow().catalog.clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Applied> {
        self.applied.subscribe()
    }

    /// Calls `act` with each new state of the catalog that is safe to act on. Skips the states from
    /// before this start was recorded, and those passed while catching up.
    pub async fn follow(&self, mut act: impl AsyncFnMut(Arc<Catalog>)) {
        let _ = self.registered.subscribe().wait_for(|registered| *registered).await;
        let mut updates = self.subscribe();
        loop {
            let Applied { catalog, log_id, .. } = updates.borrow_and_update().clone();
            if log_id.is_some_and(|id| id.index >= self.replay_until.load(Ordering::Acquire)) {
                act(catalog).await;
            }
            if updates.changed().await.is_err() {
                return;
            }
        }
    }

    /// Whether Raft stopped at an [`UnknownCommand`].
    pub fn needs_upgrade(&self) -> bool {
        self.needs_upgrade.load(Ordering::Acquire)
    }

    /// Waits for Raft to stop, and returns the reason.
    pub async fn until_stopped(&self) -> Option<Fatal<NodeId>> {
        // The other metrics change with every heartbeat.
        let _ = self.raft.server_metrics().wait_for(|_| false).await;
        self.metrics.borrow().running_state.clone().err()
    }

    pub fn leader(&self) -> Option<NodeId> {
        self.metrics.borrow().current_leader
    }

    pub fn last_log_index(&self) -> Option<u64> {
        self.metrics.borrow().last_log_index
    }

    pub fn voters(&self) -> BTreeSet<NodeId> {
        self.metrics.borrow().membership_config.voter_ids().collect()
    }

    pub async fn append(
        &self,
        from: NodeId,
        request: AppendEntriesRequest<Types>,
    ) -> Result<AppendEntriesResponse<NodeId>, String> {
        if consistency::is_contradicted_by(self, &request) {
            self.fork.send_if_modified(|held| held.replace(from).is_none());
            return Err("this node has applied entries that contradict the leader's log".into());
        }
        let through = request.entries.last().map(|entry| entry.log_id).or(request.prev_log_id);
        if let Some(commit) = request.leader_commit.filter(|commit| Some(*commit) > through) {
            self.replay_until.fetch_max(commit.index, Ordering::Release);
        }
        let response =
            self.raft.append_entries(request).await.map_err(|error| error.to_string())?;
        if !matches!(response, AppendEntriesResponse::HigherVote(_)) {
            let now = clock::monotonic();
            let before = self.last_beat.lock().replace((from, now));
            // The other nodes may have been restored from old copies during the silence. Only a
            // voter gets every heartbeat, so only a voter can tell that there was one.
            if before.is_none_or(|(_, at)| {
                now.since(at) > self.timing.election_max && self.voters().contains(&self.net.me)
            }) {
                self.doubt.notify_one();
            }
        }
        Ok(response)
    }

    pub async fn install(
        &self,
        request: InstallSnapshotRequest<Types>,
    ) -> Result<InstallSnapshotResponse<NodeId>, SnapshotRefusal> {
        self.raft.install_snapshot(request).await.map_err(|error| match error {
            RaftError::APIError(mismatch) => SnapshotRefusal::Mismatch(mismatch),
            RaftError::Fatal(fatal) => SnapshotRefusal::Stopped(fatal.to_string()),
        })
    }
}
