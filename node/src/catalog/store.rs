//! The node's one durable file: its identity, its Raft log and vote, and its latest snapshot.

use std::{
    borrow::Cow,
    collections::BTreeSet,
    ops::{Bound, RangeBounds},
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, anyhow};
use mesh_core::codec;
use redb::{Database, ReadOnlyTable, ReadableDatabase, ReadableTable, Table, TableDefinition};
use serde::{Serialize, de::DeserializeOwned};

use super::store_key::{StoreKey, StoreKeys, decrypt, encrypt};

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
    /// A prefix, followed by the part's number.
    pub const SNAPSHOT_PART: &str = "snapshot/";
    /// Set while the node's singletons may still be running on its previous host.
    pub const HAS_MOVED: &str = "has-moved";
}

#[derive(Clone)]
pub struct Store(Arc<Database>, Option<StoreKey>);

/// The `meta` table as it was at one moment.
pub struct Reader<'a> {
    store: &'a Store,
    meta: ReadOnlyTable<&'static str, &'static [u8]>,
}

/// One transaction, which is on disk before [`Store::write`] returns.
pub struct Writer<'a> {
    meta: Table<'a, &'static str, &'static [u8]>,
    log: Table<'a, u64, &'static [u8]>,
    key: Option<&'a StoreKey>,
}

impl Store {
    /// Opens the store at `path`, or makes an empty one if there is no file.
    pub fn open(path: &Path, keys: StoreKeys) -> Result<Self> {
        let store = Self::open_with(path, keys.current.clone())?;
        let Some(sample) = store.0.begin_read()?.open_table(META)?.get_owned(key::IDENTITY)? else {
            return Ok(store);
        };
        let opens = |key: &Option<StoreKey>| decrypt(key.as_ref(), sample.value()).is_some();
        if opens(&keys.current) {
            return Ok(store);
        }
        let old = [None, keys.old].into_iter().find(opens).with_context(|| {
            let with = if keys.current.is_some() { "another key" } else { "a key" };
            format!(
                "the store {} is encrypted with {with}; pass that key as --store-key-file, or as \
                 --old-store-key-file to change it",
                path.display()
            )
        })?;
        // Copy into a new file, because the free pages of this one still hold old records.
        create(path, keys.current.as_ref(), |writer| writer.copy(&Self(store.0.clone(), old)))
            .with_context(|| format!("cannot change the key of the store {}", path.display()))?;
        tracing::info!(
            "the store is now {}",
            if keys.current.is_some() { "encrypted with the given key" } else { "not encrypted" }
        );
        Self::open_with(path, keys.current)
    }

    fn open_with(path: &Path, key: Option<StoreKey>) -> Result<Self> {
        if !path.try_exists()? {
            create(path, None, |_| Ok(()))
                .with_context(|| format!("cannot create the store {}", path.display()))?;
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
        let database = opened.unwrap_or_else(|_| Err(anyhow!("the file's structure is broken")));
        database.map(|it| Self(Arc::new(it), key)).map_err(|error| explain(path, error))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.read()?.get(key)
    }

    pub fn read(&self) -> Result<Reader<'_>> {
        Ok(Reader { store: self, meta: self.0.begin_read()?.open_table(META)? })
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
            entries.push(self.decode_entry(index.value(), entry.value())?);
            bytes += entry.value().len();
            if bytes >= most_bytes {
                break;
            }
        }
        Ok(entries)
    }

    pub fn last_entry<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        let table = self.0.begin_read()?.open_table(LOG)?;
        table
            .last()?
            .map(|(index, entry)| self.decode_entry(index.value(), entry.value()))
            .transpose()
    }

    fn decrypt<'a>(&self, stored: &'a [u8]) -> Result<Cow<'a, [u8]>> {
        decrypt(self.1.as_ref(), stored).context("the record cannot be decrypted")
    }

    fn decode<T: DeserializeOwned>(&self, stored: &[u8]) -> Result<T> {
        Ok(codec::decode(&self.decrypt(stored)?)?)
    }

    fn decode_entry<T: DeserializeOwned>(&self, index: u64, stored: &[u8]) -> Result<T> {
        self.decode(stored).with_context(|| format!("cannot read log entry {index}"))
    }

    pub async fn write(
        &self,
        change: impl FnOnce(&mut Writer) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let Self(database, key) = self.clone();
        off_thread(move || transact(&database, key.as_ref(), change)).await
    }
}

impl Reader<'_> {
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let decode = |bytes: &[u8]| {
            self.store.decode(bytes).with_context(|| format!("cannot read the stored {key}"))
        };
        self.meta.get_owned(key)?.map(|bytes| decode(bytes.value())).transpose()
    }
}

impl Writer<'_> {
    /// Of the keys that start with `prefix`, deletes all but `wanted`. Returns how many are left.
    pub fn retain(&mut self, prefix: &str, wanted: &BTreeSet<String>) -> Result<usize> {
        let mut left = 0;
        self.meta.retain(|key, _| {
            left += usize::from(wanted.contains(key));
            wanted.contains(key) || !key.starts_with(prefix)
        })?;
        Ok(left)
    }

    pub fn put(&mut self, key: &str, value: &impl Serialize) -> Result<()> {
        self.meta.insert(key, &*encrypt(self.key, codec::encode(value))?)?;
        Ok(())
    }

    pub fn append(&mut self, index: u64, entry: &impl Serialize) -> Result<()> {
        self.log.insert(index, &*encrypt(self.key, codec::encode(entry))?)?;
        Ok(())
    }

    pub fn remove_entries(&mut self, range: impl RangeBounds<u64>) -> Result<()> {
        Ok(self.log.retain_in(bounds(range), |_, _| false)?)
    }

    fn copy(&mut self, from: &Store) -> Result<()> {
        let (tables, key) = (from.0.begin_read()?, self.key);
        let convert = |stored: &[u8]| encrypt(key, from.decrypt(stored)?.into_owned());
        for row in tables.open_table(META)?.iter()? {
            let (name, record) = row?;
            self.meta.insert(name.value(), &*convert(record.value())?)?;
        }
        for row in tables.open_table(LOG)?.iter()? {
            let (index, entry) = row?;
            self.log.insert(index.value(), &*convert(entry.value())?)?;
        }
        Ok(())
    }

    /// Forgets the mesh, and keeps the node's identity.
    pub fn forget_mesh(&mut self) -> Result<()> {
        self.meta.retain(|key, _| key == key::IDENTITY)?;
        self.remove_entries(..)
    }
}

pub(super) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

fn bounds(range: impl RangeBounds<u64>) -> (Bound<u64>, Bound<u64>) {
    (range.start_bound().cloned(), range.end_bound().cloned())
}

fn transact(
    database: &Database,
    key: Option<&StoreKey>,
    change: impl FnOnce(&mut Writer) -> Result<()>,
) -> Result<()> {
    let transaction = database.begin_write()?;
    change(&mut Writer {
        meta: transaction.open_table(META)?,
        log: transaction.open_table(LOG)?,
        key,
    })?;
    Ok(transaction.commit()?)
}

/// The file appears atomically, so an empty one is always damage and never a fresh start.
fn create(
    path: &Path,
    key: Option<&StoreKey>,
    fill: impl FnOnce(&mut Writer) -> Result<()>,
) -> Result<()> {
    let fresh = path.with_extension("new");
    let _ = std::fs::remove_file(&fresh);
    transact(&Database::create(&fresh)?, key, fill)?;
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
    if error.is::<super::UnknownCommand>() || error.chain().any(is_intact) {
        return error.context(format!("cannot open the store {}", path.display()));
    }
    anyhow!(
        "the store {} is damaged ({error:#}). Move it away; then either join the mesh again with \
         --join, as a new node, or start with --restore BACKUP",
        path.display()
    )
}

#[cfg(test)]
impl Store {
    /// Opens a store on a simulated disk.
    pub fn on(disk: impl redb::StorageBackend) -> Result<Self> {
        let database = Database::builder().set_cache_size(CACHE_BYTES).create_with_backend(disk)?;
        if database.begin_read()?.open_table(META).is_err() {
            transact(&database, None, |_| Ok(()))?;
        }
        Ok(Self(Arc::new(database), None))
    }
}
