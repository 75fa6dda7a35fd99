//! The node's one durable file: its identity, its Raft log and vote, and its latest snapshot.

use std::{
    ops::{Bound, RangeBounds},
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use mesh_core::codec;
use redb::{Database, ReadableDatabase, ReadableTable, Table, TableDefinition};
use serde::{Serialize, de::DeserializeOwned};

const META: TableDefinition<&str, &[u8]> = TableDefinition::new("meta");
const LOG: TableDefinition<u64, &[u8]> = TableDefinition::new("log");
/// The catalog is in memory, so only the log's tail is ever read again.
const CACHE_BYTES: usize = 1 << 20;

/// The keys of the `meta` table.
pub mod key {
    pub const IDENTITY: &str = "identity";
    pub const ROSTER: &str = "roster";
    pub const VOTE: &str = "vote";
    pub const COMMITTED: &str = "committed";
    pub const PURGED: &str = "purged";
    pub const SNAPSHOT: &str = "snapshot";
}

#[derive(Clone)]
pub struct Store(Arc<Database>);

/// One transaction, which is on disk before [`Store::write`] returns.
pub struct Writer<'a> {
    meta: Table<'a, &'static str, &'static [u8]>,
    log: Table<'a, u64, &'static [u8]>,
}

impl Store {
    /// Opens the store at `path`, or makes an empty one if there is no file.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.try_exists()? {
            create(path).with_context(|| format!("cannot create the store {}", path.display()))?;
        }
        // redb trusts a file that was closed cleanly, and may panic on one damaged since.
        let hook = std::panic::take_hook();
        std::panic::set_hook(Box::new(|_| {}));
        let opened = catch_unwind(AssertUnwindSafe(|| {
            let mut database = Database::builder().set_cache_size(CACHE_BYTES).open(path)?;
            database.check_integrity()?;
            database.begin_read()?.open_table(META)?;
            anyhow::Ok(database)
        }));
        std::panic::set_hook(hook);
        let database = opened.unwrap_or_else(|_| Err(anyhow!("its structure is broken")));
        database.map(|it| Self(Arc::new(it))).map_err(|error| explain(path, error))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let stored = self.0.begin_read()?.open_table(META)?.get_owned(key)?;
        let decode = |bytes: &[u8]| {
            codec::decode(bytes).with_context(|| format!("cannot read the stored {key}"))
        };
        stored.map(|bytes| decode(bytes.value())).transpose()
    }

    /// The log entries in `range`, stopping after the one that passes `most_bytes`.
    pub fn entries<T: DeserializeOwned>(
        &self,
        range: impl RangeBounds<u64>,
        most_bytes: usize,
    ) -> Result<Vec<T>> {
        let table = self.0.begin_read()?.open_table(LOG)?;
        let (mut entries, mut bytes) = (Vec::new(), 0);
        for row in table.range(bounds(range))? {
            let (index, entry) = row?;
            entries.push(decode_entry(index.value(), entry.value())?);
            bytes += entry.value().len();
            if bytes >= most_bytes {
                break;
            }
        }
        Ok(entries)
    }

    pub fn last_entry<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let table = self.0.begin_read()?.open_table(LOG)?;
        table.last()?.map(|(index, entry)| decode_entry(index.value(), entry.value())).transpose()
    }

    pub async fn write(
        &self,
        change: impl FnOnce(&mut Writer) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let database = self.0.clone();
        tokio::task::spawn_blocking(move || transact(&database, change)).await?
    }
}

impl Writer<'_> {
    pub fn put(&mut self, key: &str, value: &impl Serialize) -> Result<()> {
        self.meta.insert(key, &*codec::encode(value))?;
        Ok(())
    }

    pub fn append(&mut self, index: u64, entry: &impl Serialize) -> Result<()> {
        self.log.insert(index, &*codec::encode(entry))?;
        Ok(())
    }

    pub fn remove_entries(&mut self, range: impl RangeBounds<u64>) -> Result<()> {
        Ok(self.log.retain_in(bounds(range), |_, _| false)?)
    }

    /// Forgets the mesh, and keeps the node's identity.
    pub fn forget_mesh(&mut self) -> Result<()> {
        self.meta.retain(|key, _| key == key::IDENTITY)?;
        self.remove_entries(..)
    }
}

fn bounds(range: impl RangeBounds<u64>) -> (Bound<u64>, Bound<u64>) {
    (range.start_bound().cloned(), range.end_bound().cloned())
}

fn decode_entry<T: DeserializeOwned>(index: u64, bytes: &[u8]) -> Result<T> {
    codec::decode(bytes).with_context(|| format!("cannot read log entry {index}"))
}

fn transact(database: &Database, change: impl FnOnce(&mut Writer) -> Result<()>) -> Result<()> {
    let transaction = database.begin_write()?;
    change(&mut Writer { meta: transaction.open_table(META)?, log: transaction.open_table(LOG)? })?;
    Ok(transaction.commit()?)
}

/// The file appears whole, so an empty one is always damage and never a fresh start.
fn create(path: &Path) -> Result<()> {
    let fresh = path.with_extension("new");
    let _ = std::fs::remove_file(&fresh);
    transact(&Database::create(&fresh)?, |_| Ok(()))?;
    std::fs::rename(&fresh, path)?;
    Ok(mesh_os::data_dir::sync_parent(path)?)
}

/// Says what to do about a store that cannot be read.
pub fn explain(path: &Path, error: anyhow::Error) -> anyhow::Error {
    use std::io::ErrorKind::{PermissionDenied, QuotaExceeded, ReadOnlyFilesystem, StorageFull};
    let is_intact = |cause: &(dyn std::error::Error + 'static)| match cause.downcast_ref() {
        Some(redb::DatabaseError::Storage(redb::StorageError::Io(io))) => {
            matches!(io.kind(), PermissionDenied | QuotaExceeded | ReadOnlyFilesystem | StorageFull)
        }
        _ => matches!(cause.downcast_ref(), Some(codec::DecodeError::UnknownFormat(_))),
    };
    // A later build of an open format level may have more commands than this one.
    if format!("{error:#}").contains(super::UNKNOWN_COMMAND) || error.chain().any(is_intact) {
        return error.context(format!("cannot open the store {}", path.display()));
    }
    anyhow!(
        "the store {} is damaged ({error:#}). Move it away; then either join the mesh again \
         with --join, as a new node, or start with --restore BACKUP",
        path.display()
    )
}
