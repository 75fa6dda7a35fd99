//! The consistency check: compares this node's catalog with the voters', and repairs it.

use std::{sync::atomic::Ordering, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::future::join_all;
use mesh_core::{
    catalog::view::consistency::{Comparison, compare_digests},
    codec,
    ids::{Digest, NodeId},
    text,
};
use mesh_wire::{
    peer::{Barrier, ReadDigest, ReadSnapshot, SnapshotChunk, Survey},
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
/// How many comparisons skip the usual interval, once there is reason to suspect this copy.
const HURRIED_ROUNDS: u32 = 10;

/// What becomes of this node's log when its snapshot is replaced.
#[derive(Clone, Copy, PartialEq)]
enum Log {
    /// The log matches the other nodes'. Only the state built from it is wrong.
    Keep,
    /// The log has forked from the other nodes'.
    Drop,
}

/// Returns once Raft has been stopped to replace this copy. The daemon must then restart.
/// `keep` saves the copy first, because it may hold changes that the other nodes have lost.
pub async fn run(replica: &Replica, interval: Duration, keep: impl AsyncFn() -> Result<()>) {
    let (mut previous, mut confirmed, mut fork) = (None, None, replica.fork.subscribe());
    let mut hurried_rounds = 0_u32;
    loop {
        let pause = if hurried_rounds > 0 { replica.timing.heartbeat * 2 } else { interval };
        hurried_rounds = tokio::select! {
            biased;
            _ = timeout(pause, fork.changed()) => hurried_rounds.saturating_sub(1),
            () = replica.doubt.notified(), if hurried_rounds == 0 => HURRIED_ROUNDS,
        };
        let latest = applied_index(replica);
        // While the catalog keeps changing, the other nodes no longer have our latest state.
        let has_rested = std::mem::replace(&mut previous, latest) == latest;
        let checkpoint = replica.applied.borrow().checkpoint.as_ref().map(|(index, _)| *index);
        let due = if has_rested { latest } else { checkpoint };
        let comparison = match due {
            Some(log_index) if due > confirmed => compare(replica, log_index).await,
            _ => Comparison::Unknown,
        };
        let is_repaired = match comparison {
            Comparison::Same => {
                (confirmed, hurried_rounds) = (due, 0);
                replica.has_diverged.store(false, Ordering::Relaxed);
                false
            }
            Comparison::Outvoted(majority) => {
                report(
                    replica,
                    &majority,
                    "the cause may be a bug, a damaged disk, or nodes restored from old copies; \
                     replacing it with theirs",
                );
                repair(replica, &majority, Log::Keep, &keep).await
            }
            Comparison::Disputed(others) => {
                report(
                    replica,
                    &others,
                    "no majority agrees on which is right; take a backup through each node",
                );
                false
            }
            Comparison::Unknown => false,
        };
        if is_repaired {
            return;
        }
        if latest > confirmed
            && let Some(leader) = forked_leader(replica).await
        {
            report(
                replica,
                &[leader],
                "a majority has lost confirmed changes, as when nodes are restored from old \
                 copies; replacing it with theirs",
            );
            if repair(replica, &[leader], Log::Drop, &keep).await {
                return;
            }
            sleep(interval).await;
            replica.fork.send_replace(None);
        }
    }
}

fn report(replica: &Replica, others: &[NodeId], what_now: &str) {
    replica.has_diverged.store(true, Ordering::Relaxed);
    let catalog = replica.catalog();
    let others = text::list(others.iter().map(|node| catalog.node_name(*node)));
    tracing::error!("this node's catalog differs from that of {others}: {what_now}");
}

/// Whether `request` shows that the logs have forked: within one log, terms never decrease.
pub(super) fn is_contradicted_by(replica: &Replica, request: &AppendEntriesRequest<Types>) -> bool {
    let Some(applied) = replica.applied.borrow().log_id else { return false };
    let mut ids = request.prev_log_id.into_iter().chain(request.entries.iter().map(|it| it.log_id));
    ids.any(|id| id.index <= applied.index && id.leader_id > applied.leader_id)
}

/// The leader, if it has a quorum but is missing entries that this node has applied.
async fn forked_leader(replica: &Replica) -> Option<NodeId> {
    let (contradicted_by, applied) = (*replica.fork.borrow(), applied_index(replica));
    let leader = contradicted_by.or(replica.leader()).filter(|leader| *leader != replica.net.me)?;
    let is_shorter = async || {
        let surveyed = replica.net.call(leader, Survey {}, SURVEY_TIMEOUT).await;
        surveyed.is_ok_and(|it| it.last_log_index < applied)
    };
    let leads =
        async || matches!(replica.net.call(leader, Barrier {}, SURVEY_TIMEOUT).await, Ok(Ok(_)));
    // Its log is measured again once it is known to lead, as it may have caught up since.
    let is_forked = match contradicted_by {
        // A deposed leader's late message may contradict the log too.
        Some(_) => leads().await,
        None => is_shorter().await && leads().await && is_shorter().await,
    };
    if !is_forked {
        replica.fork.send_if_modified(|fork| {
            *fork = None;
            false
        });
    }
    is_forked.then_some(leader)
}

/// Returns whether Raft was stopped for the repair.
async fn repair(
    replica: &Replica,
    sources: &[NodeId],
    log: Log,
    keep: impl AsyncFn() -> Result<()>,
) -> bool {
    for &source in sources {
        match fetch_snapshot(replica, source, log).await {
            Ok(snapshot) => {
                if let Err(error) = keep().await {
                    tracing::error!(
                        "cannot back up the catalog, so the repair is postponed: {error:#}"
                    );
                    return false;
                }
                replace_snapshot(replica, snapshot, log).await;
                return true;
            }
            Err(error) => tracing::error!(
                "cannot fetch a snapshot ({error:#}). If this continues, take a backup through \
                 this node, stop it, move its catalog.redb away, and start it with --join"
            ),
        }
    }
    false
}

fn applied_index(replica: &Replica) -> Option<u64> {
    replica.applied.borrow().log_id.map(|id| id.index)
}

async fn compare(replica: &Replica, log_index: u64) -> Comparison {
    let voters = replica.voters();
    if voters.iter().all(|id| *id == replica.net.me) {
        return Comparison::Unknown;
    }
    let ask = async |node| {
        Some((node, replica.net.call(node, ReadDigest { log_index }, CALL_TIMEOUT).await.ok()??))
    };
    let (own, answers) =
        tokio::join!(digest(replica, log_index), join_all(voters.iter().copied().map(ask)));
    let answers = answers.into_iter().flatten().collect();
    own.map_or(Comparison::Unknown, |own| compare_digests(own, &answers, &voters))
}

pub async fn digest(replica: &Replica, log_index: u64) -> Option<Digest> {
    let applied = replica.applied.borrow().clone();
    let latest = applied.log_id.map(|id| (id.index, applied.catalog));
    // The lock is held throughout, so that concurrent callers share one encoding.
    let mut last = replica.digest.lock().await;
    if last.is_none_or(|(index, _)| index != log_index) {
        let mut states = latest.into_iter().chain(applied.checkpoint);
        let (_, catalog) = states.find(|(index, _)| *index == log_index)?;
        *last = Some((log_index, spawn_blocking(move || catalog.digest()).await.ok()?));
    }
    last.map(|(_, digest)| digest)
}

pub async fn snapshot_chunk(replica: &Replica, call: ReadSnapshot) -> Result<SnapshotChunk> {
    let reaches = |id: Option<LogId<NodeId>>| id.is_some_and(|id| id.index >= call.log_index);
    let renew = async {
        replica.subscribe().wait_for(|it| reaches(it.log_id)).await?;
        if !reaches(replica.metrics.borrow().snapshot) {
            replica.raft.trigger().snapshot().await?;
        }
        anyhow::Ok(replica.metrics.clone().wait_for(|it| reaches(it.snapshot)).await.map(drop)?)
    };
    timeout(CALL_TIMEOUT, renew).await??;
    let store = replica.store.clone();
    off_thread(move || {
        let snapshot = snapshot::read(&store)?.context("the node has no snapshot")?;
        let bytes = codec::encode(&snapshot);
        let chunk = bytes.iter().skip(call.offset as usize).take(CHUNK_BYTES).copied();
        Ok(SnapshotChunk { length: snapshot.length(), bytes: Vec::from_iter(chunk).into() })
    })
    .await
}

/// Fetches a snapshot that the log continues from, or a current one if the log is dropped. An older
/// snapshot has outdated voters: the first has only the founder, which would lead an empty mesh.
async fn fetch_snapshot(replica: &Replica, source: NodeId, log: Log) -> Result<StoredSnapshot> {
    let log_index = match log {
        Log::Keep => applied_index(replica),
        Log::Drop => replica.net.call(source, Survey {}, SURVEY_TIMEOUT).await?.last_log_index,
    };
    let (log_index, mut bytes, mut length) = (log_index.unwrap_or(0), Vec::new(), None);
    loop {
        let call = ReadSnapshot { log_index, offset: bytes.len() as u64 };
        let chunk = replica.net.ask(source, call, CALL_TIMEOUT).await?;
        ensure!(
            *length.get_or_insert(chunk.length) == chunk.length,
            "the snapshot changed during the transfer"
        );
        if chunk.bytes.is_empty() {
            break;
        }
        bytes.extend(chunk.bytes);
    }
    let snapshot: StoredSnapshot = codec::decode(&bytes)?;
    decode_catalog(&snapshot.catalog)?;
    let mut applied = replica.subscribe();
    let reached = applied.wait_for(|it| log == Log::Drop || it.log_id >= snapshot.meta.last_log_id);
    timeout(CALL_TIMEOUT, reached).await.context("this node's log is behind the snapshot")??;
    Ok(snapshot)
}

/// Keeps the stored vote, so that this node cannot vote twice in one term.
async fn replace_snapshot(replica: &Replica, snapshot: StoredSnapshot, log: Log) {
    let _ = replica.raft.shutdown().await;
    let replace = async {
        let purged: Option<LogId<NodeId>> = replica.store.get(key::PURGED)?;
        let through = snapshot.meta.last_log_id.context("the snapshot is empty")?;
        ensure!(log == Log::Drop || purged <= Some(through), "the log has moved past the snapshot");
        let write = replica.store.write(move |writer| {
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
        Ok(()) => tracing::warn!(
            "the catalog has been replaced; restarting the daemon (tasks keep running)"
        ),
        Err(error) => tracing::error!("cannot replace the catalog, will try again: {error:#}"),
    }
}
