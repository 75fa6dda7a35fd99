//! Comparing this node's catalog with the voters', and replacing it if it is wrong.

use std::{sync::atomic::Ordering, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures::future::join_all;
use mesh_core::{
    catalog::{Comparison, compare_digests},
    codec,
    ids::{Digest, NodeId},
    text,
};
use mesh_wire::{
    peer::{Barrier, Call, ReadDigest, ReadSnapshot, SnapshotChunk, Survey},
    raft::Types,
    stored::StoredSnapshot,
};
use openraft::{LogId, raft::AppendEntriesRequest};
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    Replica,
    machine::decode_catalog,
    snapshot,
    store::{key, off_thread},
};

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const CHUNK_BYTES: usize = 4 << 20;
const SURVEY_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a copy that is in doubt is compared without the usual wait.
const HURRIED_ROUNDS: u32 = 10;

/// What becomes of this node's log when its snapshot is replaced.
#[derive(Clone, Copy, PartialEq)]
enum Log {
    /// It is the same as the others', and only what was made of it is wrong.
    Keep,
    /// It is of another history.
    Drop,
}

impl Replica {
    /// Returns once Raft has been stopped to replace this copy. The daemon must then restart.
    /// `keep` saves the copy first, as it may have changes that the others have lost.
    pub async fn audit(&self, interval: Duration, keep: impl AsyncFn() -> Result<()>) {
        let (mut previous, mut confirmed, mut fork) = (None, None, self.fork.subscribe());
        let mut hurried_rounds = 0_u32;
        loop {
            let pause = if hurried_rounds > 0 { self.timing.heartbeat * 2 } else { interval };
            hurried_rounds = tokio::select! {
                biased;
                _ = timeout(pause, fork.changed()) => hurried_rounds.saturating_sub(1),
                () = self.doubt.notified(), if hurried_rounds == 0 => HURRIED_ROUNDS,
            };
            let latest = self.applied_index();
            // A state that is still changing is gone before the others can be asked about it.
            let has_rested = std::mem::replace(&mut previous, latest) == latest;
            let checkpoint = self.applied.borrow().checkpoint.as_ref().map(|(index, _)| *index);
            let due = if has_rested { latest } else { checkpoint };
            let comparison = match due {
                Some(log_index) if due > confirmed => self.compare(log_index).await,
                _ => Comparison::Unknown,
            };
            let is_repaired = match comparison {
                Comparison::Same => {
                    (confirmed, hurried_rounds) = (due, 0);
                    self.has_diverged.store(false, Ordering::Relaxed);
                    false
                }
                Comparison::Outvoted(majority) => {
                    self.report(&majority, "a bug, a damaged disk or nodes restored from old copies can cause that; replacing it with theirs");
                    self.repair(&majority, Log::Keep, &keep).await
                }
                Comparison::Disputed(others) => {
                    self.report(
                        &others,
                        "no majority agrees on one, so take a backup through each",
                    );
                    false
                }
                Comparison::Unknown => false,
            };
            if is_repaired {
                return;
            }
            if latest > confirmed
                && let Some(leader) = self.forked_leader().await
            {
                self.report(&[leader], "a majority has lost confirmed changes, as when nodes are restored from old copies; replacing it with theirs");
                if self.repair(&[leader], Log::Drop, &keep).await {
                    return;
                }
                sleep(interval).await;
                self.fork.send_replace(None);
            }
        }
    }

    fn report(&self, others: &[NodeId], what_now: &str) {
        self.has_diverged.store(true, Ordering::Relaxed);
        let catalog = self.catalog();
        let others = text::list(others.iter().map(|node| catalog.node_name(*node)));
        tracing::error!("this node's catalog differs from that of {others}: {what_now}");
    }

    /// In one history, no entry is of a later term than one that comes after it.
    pub(super) fn is_contradicted_by(&self, request: &AppendEntriesRequest<Types>) -> bool {
        let Some(applied) = self.applied.borrow().log_id else { return false };
        let mut ids =
            request.prev_log_id.into_iter().chain(request.entries.iter().map(|it| it.log_id));
        ids.any(|id| id.index <= applied.index && id.leader_id > applied.leader_id)
    }

    /// The leader, if it has a quorum and yet lacks entries that this node has applied.
    async fn forked_leader(&self) -> Option<NodeId> {
        let (contradicted_by, applied) = (*self.fork.borrow(), self.applied_index());
        let leader = contradicted_by.or(self.leader()).filter(|leader| *leader != self.net.me)?;
        let is_shorter = async || {
            let surveyed = self.net.call(leader, Survey {}, SURVEY_TIMEOUT).await;
            surveyed.is_ok_and(|it| it.last_log_index < applied)
        };
        let leads =
            async || matches!(self.net.call(leader, Barrier {}, SURVEY_TIMEOUT).await, Ok(Ok(_)));
        // Its log is measured again once it is known to lead, as it may have caught up since.
        let is_forked = match contradicted_by {
            // A deposed leader's late message may contradict the log too.
            Some(_) => leads().await,
            None => is_shorter().await && leads().await && is_shorter().await,
        };
        if !is_forked {
            self.fork.send_if_modified(|fork| {
                *fork = None;
                false
            });
        }
        is_forked.then_some(leader)
    }

    /// Whether Raft has been stopped for it.
    async fn repair(
        &self,
        sources: &[NodeId],
        log: Log,
        keep: impl AsyncFn() -> Result<()>,
    ) -> bool {
        for &source in sources {
            match self.fetch_snapshot(source, log).await {
                Ok(snapshot) => {
                    if let Err(error) = keep().await {
                        tracing::error!("cannot save this catalog, so it stays for now: {error:#}");
                        return false;
                    }
                    self.replace_snapshot(snapshot, log).await;
                    return true;
                }
                Err(error) => tracing::error!(
                    "cannot fetch a snapshot ({error:#}); if that lasts, take a backup through this node, \
                     stop it, move its catalog.redb away, and start it with --join"
                ),
            }
        }
        false
    }

    fn applied_index(&self) -> Option<u64> {
        self.applied.borrow().log_id.map(|id| id.index)
    }

    async fn compare(&self, log_index: u64) -> Comparison {
        let voters = self.voters();
        let can_answer = |id: &&NodeId| self.net.knows_format(**id, ReadDigest::SINCE);
        let asked: Vec<_> = voters.iter().filter(can_answer).copied().collect();
        if asked.iter().all(|id| *id == self.net.me) {
            return Comparison::Unknown;
        }
        let ask = async |node| {
            Some((node, self.net.call(node, ReadDigest { log_index }, CALL_TIMEOUT).await.ok()??))
        };
        let (own, answers) =
            tokio::join!(self.digest(log_index), join_all(asked.into_iter().map(ask)));
        let answers = answers.into_iter().flatten().collect();
        own.map_or(Comparison::Unknown, |own| compare_digests(own, &answers, &voters))
    }

    pub async fn digest(&self, log_index: u64) -> Option<Digest> {
        let applied = self.applied.borrow().clone();
        let latest = applied.log_id.map(|id| (id.index, applied.catalog));
        // Held throughout, so that all who ask share one encoding.
        let mut last = self.digest.lock().await;
        if last.is_none_or(|(index, _)| index != log_index) {
            let mut states = latest.into_iter().chain(applied.checkpoint);
            let (_, catalog) = states.find(|(index, _)| *index == log_index)?;
            *last = Some((log_index, spawn_blocking(move || catalog.digest()).await.ok()?));
        }
        last.map(|(_, digest)| digest)
    }

    pub async fn snapshot_chunk(&self, call: ReadSnapshot) -> Result<SnapshotChunk> {
        let reaches = |id: Option<LogId<NodeId>>| id.is_some_and(|id| id.index >= call.log_index);
        let renew = async {
            self.subscribe().wait_for(|it| reaches(it.log_id)).await?;
            if !reaches(self.metrics.borrow().snapshot) {
                self.raft.trigger().snapshot().await?;
            }
            anyhow::Ok(self.metrics.clone().wait_for(|it| reaches(it.snapshot)).await.map(drop)?)
        };
        timeout(CALL_TIMEOUT, renew).await??;
        let store = self.store.clone();
        off_thread(move || {
            let snapshot = snapshot::read(&store)?.context("it has none")?;
            let bytes = codec::encode(&snapshot);
            let chunk = bytes.iter().skip(call.offset as usize).take(CHUNK_BYTES).copied();
            Ok(SnapshotChunk { length: snapshot.length(), bytes: Vec::from_iter(chunk).into() })
        })
        .await
    }

    /// If the log is to be kept, one that it goes on from, and otherwise one of the present. An older one
    /// has the voters of its time: the first has the founder alone, who would then lead an empty mesh.
    async fn fetch_snapshot(&self, source: NodeId, log: Log) -> Result<StoredSnapshot> {
        let log_index = match log {
            Log::Keep => self.applied_index(),
            Log::Drop => self.net.call(source, Survey {}, SURVEY_TIMEOUT).await?.last_log_index,
        };
        let (log_index, mut bytes, mut length) = (log_index.unwrap_or(0), Vec::new(), None);
        loop {
            let call = ReadSnapshot { log_index, offset: bytes.len() as u64 };
            let chunk =
                self.net.call(source, call, CALL_TIMEOUT).await?.map_err(|it| anyhow!(it))?;
            ensure!(*length.get_or_insert(chunk.length) == chunk.length, "it changed on the way");
            if chunk.bytes.is_empty() {
                break;
            }
            bytes.extend(chunk.bytes);
        }
        let snapshot: StoredSnapshot = codec::decode(&bytes)?;
        decode_catalog(&snapshot.catalog)?;
        let mut applied = self.subscribe();
        let reached =
            applied.wait_for(|it| log == Log::Drop || it.log_id >= snapshot.meta.last_log_id);
        timeout(CALL_TIMEOUT, reached).await.context("this node's log does not reach it")??;
        Ok(snapshot)
    }

    /// The vote stays, so that this node cannot give it twice.
    async fn replace_snapshot(&self, snapshot: StoredSnapshot, log: Log) {
        let _ = self.raft.shutdown().await;
        let replace = async {
            let purged: Option<LogId<NodeId>> = self.store.get(key::PURGED)?;
            let through = snapshot.meta.last_log_id.context("the snapshot is empty")?;
            ensure!(
                log == Log::Drop || purged <= Some(through),
                "the log has moved past the snapshot"
            );
            let write = self.store.write(move |writer| {
                if log == Log::Drop {
                    writer.remove_entries(..)?;
                    writer.put(key::PURGED, &through)?;
                    writer.put(key::COMMITTED, &through)?;
                }
                snapshot::put(writer, &snapshot)
            });
            write.await
        };
        match replace.await {
            Ok(()) => tracing::warn!("the catalog has been replaced; restarting, and tasks run on"),
            Err(error) => tracing::error!("cannot replace the catalog this time: {error:#}"),
        }
    }
}
