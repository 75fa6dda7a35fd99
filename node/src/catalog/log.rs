//! openraft's log storage, on the store.

use std::{fmt::Debug, ops::RangeBounds, sync::Arc, time::Duration};

use anyhow::Context;
use mesh_core::ids::NodeId;
use mesh_wire::raft::Types;
use openraft::{
    AnyError, Entry, EntryPayload, LogId, LogState, RaftLogReader, StorageError, StorageIOError,
    Vote,
    storage::{LogFlushed, RaftLogStorage},
};
use parking_lot::Mutex;
use tokio::sync::watch;

use super::store::{Store, Writer, key};

/// openraft retries an append that timed out at the same size, so it must start small.
const APPEND_BYTES: usize = 512 << 10;
const COMMIT_NOTE_DELAY: Duration = Duration::from_millis(250);

pub type Stored<T> = Result<T, StorageError<NodeId>>;

pub fn failure(error: anyhow::Error) -> StorageError<NodeId> {
    StorageIOError::write(AnyError::error(format!("{error:#}"))).into()
}

pub fn proposal_bytes(entries: &[Entry<Types>]) -> usize {
    let size = |entry: &Entry<Types>| match &entry.payload {
        EntryPayload::Normal(proposals) => proposals.iter().map(|it| it.len()).sum(),
        _ => 0,
    };
    entries.iter().map(size).sum()
}

#[derive(Clone)]
pub struct Log {
    store: Store,
    /// The commit index, while it is not on disk. Raft is safe without it: it only lets a node
    /// that restarts without a quorum show more. So it is saved with the next write, or when
    /// the log is idle, and never costs a change a second sync.
    unsaved_commit: Arc<Mutex<Option<LogId<NodeId>>>>,
    /// How many entries the snapshot on disk covers.
    in_snapshot: watch::Receiver<Stored<u64>>,
}

impl Log {
    pub fn new(store: Store, in_snapshot: watch::Receiver<Stored<u64>>) -> Self {
        Self { store, unsaved_commit: Arc::default(), in_snapshot }
    }

    async fn write(
        &self,
        change: impl FnOnce(&mut Writer) -> anyhow::Result<()> + Send + 'static,
    ) -> Stored<()> {
        let unsaved = self.unsaved_commit.clone();
        let write = self.store.write(move |writer| {
            let commit = unsaved.lock().take();
            commit.map_or(Ok(()), |commit| writer.put(key::COMMITTED, &commit))?;
            change(writer)
        });
        write.await.map_err(failure)
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Stored<Vec<Entry<Types>>> {
        self.store.entries(range, usize::MAX).map_err(failure)
    }

    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> Stored<Vec<Entry<Types>>> {
        self.store.entries(start..end, APPEND_BYTES).map_err(failure)
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> Stored<LogState<Types>> {
        let last_purged_log_id = self.store.get(key::PURGED).map_err(failure)?;
        let last = self.store.last_entry::<Entry<Types>>().map_err(failure)?;
        Ok(LogState {
            last_purged_log_id,
            last_log_id: last.map(|entry| entry.log_id).or(last_purged_log_id),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<NodeId>) -> Stored<()> {
        let vote = *vote;
        self.write(move |writer| writer.put(key::VOTE, &vote)).await
    }

    async fn read_vote(&mut self) -> Stored<Option<Vote<NodeId>>> {
        self.store.get(key::VOTE).map_err(failure)
    }

    async fn save_committed(&mut self, committed: Option<LogId<NodeId>>) -> Stored<()> {
        *self.unsaved_commit.lock() = committed;
        let log = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(COMMIT_NOTE_DELAY).await;
            if *log.unsaved_commit.lock() == committed {
                // If the disk has failed, the next append says so.
                let _ = log.write(|_| Ok(())).await;
            }
        });
        Ok(())
    }

    async fn read_committed(&mut self) -> Stored<Option<LogId<NodeId>>> {
        let unsaved = *self.unsaved_commit.lock();
        Ok(unsaved.or(self.store.get(key::COMMITTED).map_err(failure)?))
    }

    async fn append<I: IntoIterator<Item = Entry<Types>> + Send>(
        &mut self,
        entries: I,
        flushed: LogFlushed<Types>,
    ) -> Stored<()> {
        let entries: Vec<_> = entries.into_iter().collect();
        self.write(move |writer| {
            entries.iter().try_for_each(|entry| writer.append(entry.log_id.index, entry))
        })
        .await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId<NodeId>) -> Stored<()> {
        self.write(move |writer| writer.remove_entries(from.index..)).await
    }

    async fn purge(&mut self, through: LogId<NodeId>) -> Stored<()> {
        // openraft 0.9 asks while a received snapshot is still being saved. A crash or a full disk
        // would then leave neither it nor the entries.
        let is_settled = |it: &Stored<u64>| !matches!(it, Ok(length) if *length <= through.index);
        let saved = self.in_snapshot.wait_for(is_settled).await.map(|it| it.clone().err());
        if let Some(error) = saved.context("the snapshot was not saved").map_err(failure)? {
            return Err(error);
        }
        self.write(move |writer| {
            writer.put(key::PURGED, &through)?;
            writer.remove_entries(..=through.index)
        })
        .await
    }
}

#[cfg(test)]
mod tests {
    use openraft::{
        SnapshotMeta, StorageHelper,
        entry::RaftEntry,
        storage::{RaftLogStorageExt, RaftStateMachine},
        testing::{StoreBuilder, Suite, log_id},
    };
    use tempfile::TempDir;

    use super::{super::machine::Machine, *};

    struct Fresh;

    impl StoreBuilder<Types, Log, Machine, TempDir> for Fresh {
        async fn build(&self) -> Stored<(TempDir, Log, Machine)> {
            let directory = TempDir::new().unwrap();
            let store = Store::open(&directory.path().join("store"), Default::default()).unwrap();
            // The suite purges without taking snapshots.
            let log = Log::new(store.clone(), watch::channel(Ok(u64::MAX)).1);
            Ok((directory, log, Machine::open(store, |_| {}).unwrap()))
        }
    }

    #[test]
    fn passes_the_storage_suite_of_openraft() {
        Suite::test_all(Fresh).unwrap();
    }

    #[tokio::test]
    async fn a_snapshot_that_is_received_but_never_saved_leaves_a_log_that_opens() {
        let directory = TempDir::new().unwrap();
        let store = Store::open(&directory.path().join("store"), Default::default()).unwrap();
        let open = || {
            let machine = Machine::open(store.clone(), |_| {}).unwrap();
            (Log::new(store.clone(), machine.saved()), machine)
        };
        let id = |index| log_id(1, NodeId::default(), index);
        let (mut log, mut machine) = open();
        log.blocking_append((0..=3).map(|index| Entry::new_blank(id(index)))).await.unwrap();
        log.save_committed(Some(id(3))).await.unwrap();
        log.write(|_| Ok(())).await.unwrap();

        let meta = SnapshotMeta { last_log_id: Some(id(9)), ..Default::default() };
        let installing = machine.install_snapshot(&meta, Box::default());
        let (purged, installed) = tokio::join!(biased; log.purge(id(9)), installing);
        assert_eq!(purged.unwrap_err(), installed.unwrap_err());

        let (mut log, mut machine) = open();
        let state = StorageHelper::new(&mut log, &mut machine).get_initial_state().await.unwrap();
        assert_eq!(state.committed, Some(id(3)));
    }
}
