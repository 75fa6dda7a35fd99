//! openraft's state machine: the catalog in memory, with snapshots in the store.

use std::{
    collections::BTreeSet,
    io::Cursor,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use anyhow::{Context, Result};
use mesh_core::{
    catalog::{Catalog, Proposal, Verdict},
    codec,
    ids::NodeId,
};
use mesh_wire::{raft::Types, stored::StoredSnapshot};
use openraft::{
    CommittedLeaderId, EmptyNode, Entry, EntryPayload, LogId, Membership, RaftSnapshotBuilder,
    Snapshot, SnapshotMeta, StorageError, StoredMembership, Vote, storage::RaftStateMachine,
};
use tokio::sync::{Mutex, watch};

use super::{
    log::{Stored, failure, proposal_bytes},
    snapshot,
    store::{Store, key, off_thread},
};

type Meta = SnapshotMeta<NodeId, EmptyNode>;

const CHECKPOINT_ENTRIES: u64 = 64;
/// Applying more would hold up gossip and the heartbeats, which share Raft's thread.
const INLINE_BYTES: usize = 64 << 10;

#[derive(Debug, thiserror::Error)]
#[error("the log holds a command that this meshnode does not know; upgrade it")]
pub struct UnknownCommand;

/// The catalog, and how much of the log it reflects.
#[derive(Clone, Default)]
pub struct Applied {
    pub catalog: Arc<Catalog>,
    pub log_id: Option<LogId<NodeId>>,
    /// A recent state, with its log index. All nodes keep the same one, so they can compare it even
    /// while the catalog keeps changing.
    pub checkpoint: Option<(u64, Arc<Catalog>)>,
}

#[derive(Clone)]
pub struct Machine {
    store: Store,
    applied: Applied,
    membership: StoredMembership<NodeId, EmptyNode>,
    publish: Arc<dyn Fn(&Applied) + Send + Sync>,
    /// How many log entries the snapshot on disk covers, or why the machine stopped.
    saved: watch::Sender<Stored<u64>>,
    saving: Arc<Mutex<()>>,
    /// Set on an [`UnknownCommand`], because openraft keeps only the text of an error.
    pub needs_upgrade: Arc<AtomicBool>,
}

impl Machine {
    pub fn open(store: Store, publish: impl Fn(&Applied) + Send + Sync + 'static) -> Result<Self> {
        let snapshot = snapshot::read(&store)?;
        let saved = watch::Sender::new(Ok(snapshot.as_ref().map_or(0, StoredSnapshot::length)));
        let (applied, membership, saving, needs_upgrade) = Default::default();
        let publish = Arc::new(publish);
        let mut machine =
            Self { store, applied, membership, publish, saved, saving, needs_upgrade };
        if let Some(snapshot) = snapshot {
            machine.load(&snapshot.meta, decode_catalog(&snapshot.catalog)?);
        }
        Ok(machine)
    }

    pub fn saved(&self) -> watch::Receiver<Stored<u64>> {
        self.saved.subscribe()
    }

    /// Also publishes the error, because Raft may be waiting in `Log::purge` for a snapshot.
    fn fail(&self, error: anyhow::Error) -> StorageError<NodeId> {
        self.needs_upgrade.fetch_or(error.is::<UnknownCommand>(), Ordering::Release);
        let error = failure(error);
        self.saved.send_modify(|saved| *saved = Err(error.clone()));
        error
    }

    fn load(&mut self, meta: &Meta, catalog: Catalog) {
        self.applied =
            Applied { catalog: Arc::new(catalog), log_id: meta.last_log_id, checkpoint: None };
        self.membership = meta.last_membership.clone();
        (self.publish)(&self.applied);
    }

    fn apply_all(&mut self, entries: Vec<Entry<Types>>) -> Result<Vec<Vec<Verdict>>> {
        let mut verdicts = Vec::new();
        for entry in entries {
            verdicts.push(apply(Arc::make_mut(&mut self.applied.catalog), &entry)?);
            self.applied.log_id = Some(entry.log_id);
            if entry.log_id.index.is_multiple_of(CHECKPOINT_ENTRIES) {
                self.applied.checkpoint = Some((entry.log_id.index, self.applied.catalog.clone()));
            }
            if let EntryPayload::Membership(membership) = entry.payload {
                self.membership = StoredMembership::new(Some(entry.log_id), membership);
            }
        }
        (self.publish)(&self.applied);
        Ok(verdicts)
    }

    async fn save(&self, snapshot: StoredSnapshot) -> Stored<()> {
        let (_turn, length) = (self.saving.lock().await, snapshot.length());
        let stored = self.saved.borrow().clone()?;
        // A snapshot that was slow to build must not replace a newer one.
        if length >= stored {
            snapshot::save(&self.store, snapshot).await.map_err(|error| self.fail(error))?;
            self.saved.send_modify(|saved| saved.iter_mut().for_each(|it| *it = length));
        }
        Ok(())
    }
}

/// Makes `store` hold a new mesh: `catalog` as its first snapshot, and `founder` as its one voter.
pub async fn found(store: &Store, catalog: &Catalog, founder: NodeId) -> Result<()> {
    let log_id = LogId::new(CommittedLeaderId::new(1, founder), 1);
    let membership =
        StoredMembership::new(Some(log_id), Membership::new(vec![BTreeSet::from([founder])], None));
    let snapshot = StoredSnapshot::new(meta(Some(log_id), membership), codec::encode(catalog));
    store
        .write(move |writer| {
            writer.forget_mesh()?;
            writer.put(key::VOTE, &Vote::new_committed(1, founder))?;
            writer.put(key::PURGED, &log_id)?;
            writer.put(key::COMMITTED, &log_id)?;
            snapshot::put(writer, &snapshot)
        })
        .await
}

pub fn last_log_index(store: &Store) -> Result<Option<u64>> {
    let last = store.last_entry::<Entry<Types>>()?.map(|entry| entry.log_id);
    Ok(last.or(store.get(key::PURGED)?).map(|id| id.index))
}

/// openraft lets a restarted leader continue its term. If its store was restored from an older
/// copy, it would reuse the ids of the entries that it has forgotten.
pub async fn step_down(store: &Store, me: NodeId) -> Result<()> {
    match store.get::<Vote<NodeId>>(key::VOTE)? {
        Some(vote) if vote.is_committed() && vote.leader_id().voted_for() == Some(me) => {
            store
                .write(move |writer| writer.put(key::VOTE, &Vote { committed: false, ..vote }))
                .await
        }
        _ => Ok(()),
    }
}

/// The catalog with the whole stored log applied, committed or not. A confirmed change may be
/// in the log of a survivor that never heard of its commit.
pub fn salvage(store: &Store) -> Result<Option<Catalog>> {
    let Some(snapshot) = snapshot::read(store)? else { return Ok(None) };
    let mut catalog = decode_catalog(&snapshot.catalog)?;
    for entry in store.entries::<Entry<Types>>(snapshot.length().., usize::MAX)? {
        apply(&mut catalog, &entry)?;
    }
    Ok(Some(catalog))
}

fn meta(
    last_log_id: Option<LogId<NodeId>>,
    last_membership: StoredMembership<NodeId, EmptyNode>,
) -> Meta {
    // Snapshots of one log id are equal byte for byte, so their chunks may be mixed.
    Meta {
        snapshot_id: last_log_id.map(|id| id.to_string()).unwrap_or_default(),
        last_log_id,
        last_membership,
    }
}

pub fn decode_catalog(bytes: &[u8]) -> Result<Catalog> {
    Ok(codec::decode::<Catalog>(bytes).context("cannot read the catalog's snapshot")?.reindexed())
}

/// A command that this build does not know is an error, which stops the node's catalog: skipping
/// it would leave this copy different from the others.
fn apply(catalog: &mut Catalog, entry: &Entry<Types>) -> Result<Vec<Verdict>> {
    let EntryPayload::Normal(proposals) = &entry.payload else { return Ok(Vec::new()) };
    let decoded = proposals.iter().map(|bytes| codec::decode::<Proposal>(bytes));
    let decoded = decoded.collect::<Result<Vec<_>, _>>().context(UnknownCommand)?;
    Ok(decoded.iter().map(|proposal| catalog.apply(proposal)).collect())
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotBuilder = Self;

    async fn applied_state(
        &mut self,
    ) -> Stored<(Option<LogId<NodeId>>, StoredMembership<NodeId, EmptyNode>)> {
        Ok((self.applied.log_id, self.membership.clone()))
    }

    async fn apply<I: IntoIterator<Item = Entry<Types>> + Send>(
        &mut self,
        entries: I,
    ) -> Stored<Vec<Vec<Verdict>>> {
        let entries = Vec::from_iter(entries);
        if proposal_bytes(&entries) <= INLINE_BYTES {
            return self.apply_all(entries).map_err(|error| self.fail(error));
        }
        let mut machine = self.clone();
        let applied = off_thread(move || Ok((machine.apply_all(entries)?, machine))).await;
        let verdicts;
        (verdicts, *self) = applied.map_err(|error| self.fail(error))?;
        Ok(verdicts)
    }

    async fn get_snapshot_builder(&mut self) -> Self {
        self.clone()
    }

    async fn begin_receiving_snapshot(&mut self) -> Stored<Box<Cursor<Vec<u8>>>> {
        Ok(Box::default())
    }

    async fn install_snapshot(
        &mut self,
        meta: &Meta,
        snapshot: Box<Cursor<Vec<u8>>>,
    ) -> Stored<()> {
        let bytes = snapshot.into_inner();
        let decoded = off_thread(|| Ok((decode_catalog(&bytes)?, bytes))).await;
        let (catalog, bytes) = decoded.map_err(|error| self.fail(error))?;
        self.save(StoredSnapshot::new(meta.clone(), bytes)).await?;
        self.load(meta, catalog);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> Stored<Option<Snapshot<Types>>> {
        let store = self.store.clone();
        let stored = off_thread(move || snapshot::read(&store)).await.map_err(failure)?;
        Ok(stored.map(|it| Snapshot {
            meta: it.meta,
            snapshot: Box::new(Cursor::new(it.catalog.into_vec())),
        }))
    }
}

impl RaftSnapshotBuilder<Types> for Machine {
    async fn build_snapshot(&mut self) -> Stored<Snapshot<Types>> {
        let catalog = self.applied.catalog.clone();
        let bytes = off_thread(move || Ok(codec::encode(&*catalog))).await.map_err(failure)?;
        let meta = meta(self.applied.log_id, self.membership.clone());
        self.save(StoredSnapshot::new(meta.clone(), bytes.clone())).await?;
        Ok(Snapshot { meta, snapshot: Box::new(Cursor::new(bytes)) })
    }
}

#[cfg(test)]
mod tests {
    use mesh_core::{catalog::Command, ids::RequestId, time::Timestamp};

    use super::*;

    #[test]
    fn an_unknown_command_stops_the_catalog_before_any_of_its_entry_is_applied() {
        let command = Command::RotateToken("new".into());
        let known = codec::encode(&Proposal::new(RequestId(1), Timestamp(0), command));
        let from_the_future = vec![codec::FORMAT + 1, 0, 0];
        let payload = EntryPayload::Normal(vec![known.into(), from_the_future.into()]);
        let mut catalog = Catalog::default();
        let error = apply(&mut catalog, &Entry { log_id: LogId::default(), payload }).unwrap_err();
        assert!(error.is::<UnknownCommand>() && error.to_string().contains("upgrade"), "{error:#}");
        assert_eq!(catalog, Catalog::default());
    }
}
