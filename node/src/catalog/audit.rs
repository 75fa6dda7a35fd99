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
    peer::{ReadDigest, ReadSnapshot, SnapshotChunk},
    stored::StoredSnapshot,
};
use openraft::LogId;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{Replica, machine::decode_catalog, store::key};

/// Older nodes have neither call.
const SINCE_FORMAT: u8 = 2;
const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const CHUNK_BYTES: usize = 4 << 20;

impl Replica {
    /// Returns once Raft has been stopped to replace this copy. The daemon must then restart.
    pub async fn audit(&self, interval: Duration) {
        let (mut previous, mut confirmed) = (None, None);
        loop {
            sleep(interval).await;
            let latest = self.applied_index();
            // A state that is still changing is gone before the others can be asked about it.
            let has_rested = std::mem::replace(&mut previous, latest) == latest;
            let checkpoint = self.applied.borrow().checkpoint.as_ref().map(|(index, _)| *index);
            let due = if has_rested { latest } else { checkpoint };
            let Some(log_index) = due.filter(|_| due > confirmed) else { continue };
            let (others, is_outvoted) = match self.compare(log_index).await {
                Comparison::Unknown => continue,
                Comparison::Same => {
                    confirmed = due;
                    self.has_diverged.store(false, Ordering::Relaxed);
                    continue;
                }
                Comparison::Outvoted(majority) => (majority, true),
                Comparison::Disputed(others) => (others, false),
            };
            self.has_diverged.store(true, Ordering::Relaxed);
            let catalog = self.catalog();
            tracing::error!(
                "this node's catalog differs from that of {} as of log entry {log_index}, which \
                 means a bug or a damaged disk; {}",
                text::list(others.iter().map(|node| catalog.node_name(*node))),
                match is_outvoted {
                    true => "replacing it with theirs",
                    false => "no majority agrees on one, so take a backup through each",
                }
            );
            for &source in others.iter().filter(|_| is_outvoted) {
                match self.fetch_snapshot(source).await {
                    Ok(snapshot) => return self.replace_snapshot(snapshot).await,
                    Err(error) => tracing::error!("cannot fetch a snapshot: {error:#}"),
                }
            }
        }
    }

    fn applied_index(&self) -> Option<u64> {
        self.applied.borrow().log_id.map(|id| id.index)
    }

    async fn compare(&self, log_index: u64) -> Comparison {
        let (voters, catalog) = (self.voters(), self.catalog());
        let can_answer = |id: &&NodeId| {
            catalog.nodes.get(*id).is_some_and(|node| node.profile.format() >= SINCE_FORMAT)
        };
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
        spawn_blocking(move || {
            let snapshot: StoredSnapshot = store.get(key::SNAPSHOT)?.context("it has none")?;
            let bytes = codec::encode(&snapshot);
            let chunk = bytes.iter().skip(call.offset as usize).take(CHUNK_BYTES).copied();
            Ok(SnapshotChunk { length: snapshot.length(), bytes: Vec::from_iter(chunk).into() })
        })
        .await?
    }

    /// One that this node's own log goes on from.
    async fn fetch_snapshot(&self, source: NodeId) -> Result<StoredSnapshot> {
        let (log_index, mut bytes, mut length) =
            (self.applied_index().unwrap_or(0), Vec::new(), None);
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
        let reached = applied.wait_for(|it| it.log_id >= snapshot.meta.last_log_id);
        timeout(CALL_TIMEOUT, reached).await.context("this node's log does not reach it")??;
        Ok(snapshot)
    }

    /// The log and the vote stay, so no promise that this node made to Raft is broken.
    async fn replace_snapshot(&self, snapshot: StoredSnapshot) {
        let _ = self.raft.shutdown().await;
        let replace = async {
            let purged: Option<LogId<NodeId>> = self.store.get(key::PURGED)?;
            ensure!(purged <= snapshot.meta.last_log_id, "the log has moved past the snapshot");
            self.store.write(move |writer| writer.put(key::SNAPSHOT, &snapshot)).await
        };
        match replace.await {
            Ok(()) => tracing::warn!("the catalog has been replaced; restarting, and tasks run on"),
            Err(error) => tracing::error!("cannot replace the catalog this time: {error:#}"),
        }
    }
}
