//! The leader's queue of proposals. Those that arrive while one log entry is written go into the
//! next, and so share one disk sync.
//!
//! A proposal enters the log only if it has passed `check` against exactly the catalog that it will
//! be applied to. That settles races between commands, such as two claims to one host name or a
//! credential's revocation, and holds a peer of version 0.2 to this version's rules. Usually the
//! sender has made that very check. Otherwise the leader makes it, off Raft's thread.

use std::{sync::Arc, time::Duration};

use mesh_core::{
    catalog::{
        Catalog, Proposal, Rejection, Verdict,
        check::{self, MAX_PROPOSAL_BYTES},
    },
    codec,
    ids::Index,
    membership::batching_delay,
};
use mesh_wire::{
    peer::{Declined, Propose},
    raft::Types,
};
use openraft::Raft;
use serde_bytes::ByteBuf;
use tokio::{
    sync::{Semaphore, mpsc, oneshot, watch},
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::machine::Applied;

/// How many proposals may wait for the disk. Beyond that, their senders wait.
const LENGTH: usize = 1024;
const BYTES: usize = 64 << 20;
const BATCH_BYTES: usize = 256 << 10;
/// With no quorum a write never returns. Its senders have long given up by then.
const ABANDON_AFTER: Duration = Duration::from_secs(10);
const APPLY_TIMEOUT: Duration = Duration::from_secs(3);

type Reply = Result<Verdict, Declined>;

const TRY_AGAIN: Reply = Err(Declined::NotLeader(None));

pub struct Queue {
    sender: mpsc::Sender<Queued>,
    room: Semaphore,
}

struct Queued {
    proposal: Arc<Proposal>,
    /// As they came, and as they go into the log.
    bytes: ByteBuf,
    checked_at: Option<Index>,
    reply: oneshot::Sender<Reply>,
}

impl Queue {
    pub fn start(raft: Raft<Types>, applied: watch::Receiver<Applied>) -> Self {
        let (sender, queue) = mpsc::channel(LENGTH);
        tokio::spawn(Writer { raft, applied, queue, next: None }.run());
        Self { sender, room: Semaphore::new(BYTES) }
    }

    pub async fn commit(&self, Propose { proposal: bytes, checked_at }: Propose) -> Reply {
        // An entry that no node can apply would stop them all.
        let decoded = (bytes.len() <= MAX_PROPOSAL_BYTES).then(|| Proposal::decode(&bytes).ok());
        let Some(proposal) = decoded.flatten().map(Arc::new) else {
            let why = "the leader does not know this command; finish upgrading the mesh";
            return Ok(Err(Rejection::Refused(why.into())));
        };
        let _room = self.room.acquire_many(bytes.len() as u32).await;
        let (reply, replied) = oneshot::channel();
        let queued = Queued { proposal, bytes, checked_at: checked_at.0, reply };
        self.sender.send(queued).await.map_err(|_| Declined::NotLeader(None))?;
        replied.await.unwrap_or(Err(Declined::Unknown))
    }
}

struct Writer {
    raft: Raft<Types>,
    applied: watch::Receiver<Applied>,
    queue: mpsc::Receiver<Queued>,
    /// Taken from the queue, and left for the next batch.
    next: Option<Queued>,
}

impl Writer {
    async fn run(mut self) {
        while let Some(first) = self.take_first().await {
            match self.prepare(&first).await {
                // A proposal whose sender has given up must not take effect much later.
                _ if first.reply.is_closed() => {}
                Ok((catalog, raise)) => {
                    let batch = self.fill_batch(first, &catalog);
                    self.write(raise, batch).await;
                }
                Err(refusal) => drop(first.reply.send(refusal)),
            }
        }
    }

    async fn take_first(&mut self) -> Option<Queued> {
        if let Some(next) = self.next.take() {
            return Some(next);
        }
        let first = self.queue.recv().await?;
        let delay = batching_delay(self.applied.borrow().catalog.nodes.len());
        if let Some(delay) =
            delay.filter(|_| first.proposal.command.is_join() && self.queue.is_empty())
        {
            sleep(delay).await;
        }
        Some(first)
    }

    /// Checks the first proposal of a batch, if necessary. Returns the catalog that the batch will
    /// be applied to, and the raise of its format that must come first, or else the reply.
    async fn prepare(&mut self, first: &Queued) -> Result<(Arc<Catalog>, Option<Proposal>), Reply> {
        let catalog = self.whole_log_applied().await.ok_or(TRY_AGAIN)?;
        if first.checked_at == Some(catalog.index) || !check::is_needed(&catalog, &first.proposal) {
            return Ok((catalog, None));
        }
        let (before, proposal) = (catalog.clone(), first.proposal.clone());
        let checked = spawn_blocking(move || check::check(&before, &proposal).map(|it| it.raise));
        let checked = checked.await.map_err(|_| Err(Declined::Unknown))?;
        // Another node may have led meanwhile.
        self.whole_log_applied().await.filter(|it| it.index == catalog.index).ok_or(TRY_AGAIN)?;
        Ok((catalog, checked.map_err(|rejection| Ok(Err(rejection)))?))
    }

    /// Only the first proposal of a batch is applied to a known catalog, so the batch ends before
    /// the next one that needs a check.
    fn fill_batch(&mut self, first: Queued, catalog: &Catalog) -> Vec<Queued> {
        let (mut bytes, mut batch) = (first.bytes.len(), vec![first]);
        while bytes < BATCH_BYTES
            && let Ok(queued) = self.queue.try_recv()
        {
            if queued.reply.is_closed() {
                continue;
            }
            if check::is_needed(catalog, &queued.proposal) {
                self.next = Some(queued);
                break;
            }
            bytes += queued.bytes.len();
            batch.push(queued);
        }
        batch
    }

    async fn write(&self, raise: Option<Proposal>, mut batch: Vec<Queued>) {
        let mut entry = Vec::from_iter(raise.map(|it| ByteBuf::from(codec::encode(&it))));
        let raises = entry.len();
        entry.extend(batch.iter_mut().map(|it| std::mem::take(&mut it.bytes)));
        let written = timeout(ABANDON_AFTER, self.raft.client_write(entry)).await;
        let mut verdicts = written.into_iter().flatten().flat_map(|it| it.data).skip(raises);
        for queued in batch {
            let _ = queued.reply.send(verdicts.next().ok_or(Declined::Unknown));
        }
    }

    /// The catalog that the next entry will be applied to. A new leader may have a backlog to
    /// apply.
    async fn whole_log_applied(&mut self) -> Option<Arc<Catalog>> {
        let last = self.raft.metrics().borrow().last_log_index;
        let reached = self.applied.wait_for(|it| it.log_id.map(|id| id.index) >= last);
        Some(timeout(APPLY_TIMEOUT, reached).await.ok()?.ok()?.catalog.clone())
    }
}
