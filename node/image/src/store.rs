//! A directory of blobs, each in a file that is named for its digest.
//!
//! A blob gets that name only once it is complete, verified and on disk. Until then it is
//! `HEX.part`, from which a transfer can resume. `HEX.alias` names the manifest of an image that is
//! known by another key. An empty `HEX.sent` records that one sender has sent one blob.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use mesh_core::{ids::Digest, model::ImageKey, text};
use mesh_os::data_dir::{sync_parent, write_durably};
use sha2::{Digest as _, Sha256};
use tempfile::{NamedTempFile, TempPath};
use tokio::{sync::OwnedMutexGuard, task::spawn_blocking};

use crate::{
    locks::Locks,
    manifest::{Blob, MAX_MANIFEST_BYTES, Manifest},
};

pub const CHUNK_BYTES: u64 = 1 << 20;
/// Disk space that images must leave free, for the catalog and the logs.
const RESERVED_BYTES: u64 = 256 << 20;

const TOO_LONG: &str = "the blob is longer than its declared size";
const TOO_SHORT: &str = "the blob ends before its declared size";

#[derive(Debug, thiserror::Error)]
#[error("the blob's content does not match its digest")]
pub struct Mismatch;

#[derive(Clone)]
pub struct Store {
    directory: PathBuf,
    receiving: Locks,
}

impl Store {
    pub fn at(directory: &Path) -> Self {
        Self { directory: directory.into(), receiving: Locks::default() }
    }

    pub fn path(&self, digest: Digest) -> PathBuf {
        self.directory.join(digest.hex())
    }

    fn part(&self, digest: Digest) -> PathBuf {
        self.path(digest).with_extension("part")
    }

    fn alias(&self, key: &ImageKey) -> PathBuf {
        self.path(key.digest()).with_extension("alias")
    }

    fn receipt(&self, sender: Digest, blob: Digest) -> PathBuf {
        self.path(Digest::of(&[sender.0, blob.0].concat())).with_extension("sent")
    }

    /// The record belongs to no image, so it is [deleted](Self::delete) like an unused blob.
    pub fn record_sender(&self, sender: Digest, blob: Digest) -> io::Result<()> {
        fs::write(self.receipt(sender, blob), "")
    }

    /// Also postpones the record's deletion.
    pub fn was_sent_by(&self, sender: Digest, blob: Digest) -> bool {
        let record = File::open(self.receipt(sender, blob));
        record.map(|it| it.set_modified(SystemTime::now())).is_ok()
    }

    /// Returns the size of a complete blob, and postpones its [deletion](Self::delete).
    pub fn claim(&self, digest: Digest) -> Option<u64> {
        let file = File::open(self.path(digest)).ok()?;
        let _ = file.set_modified(SystemTime::now());
        Some(file.metadata().ok()?.len())
    }

    /// How many bytes of an incomplete blob have arrived.
    pub fn received(&self, digest: Digest) -> u64 {
        fs::metadata(self.part(digest)).map_or(0, |it| it.len())
    }

    pub fn chunk(&self, digest: Digest, offset: u64) -> io::Result<Vec<u8>> {
        let (mut file, mut chunk) = (File::open(self.path(digest))?, Vec::new());
        file.seek(SeekFrom::Start(offset))?;
        file.take(CHUNK_BYTES).read_to_end(&mut chunk).map(|_| chunk)
    }

    pub fn manifest(&self, digest: Digest) -> Result<Manifest> {
        let mut bytes = Vec::new();
        File::open(self.path(digest))?.take(MAX_MANIFEST_BYTES).read_to_end(&mut bytes)?;
        if Digest::of(&bytes) != digest {
            self.discard_if_damaged(digest)?;
            bail!("the manifest is damaged, or over {}", text::bytes(MAX_MANIFEST_BYTES));
        }
        Manifest::parse(&bytes)
    }

    /// The digest of the image's manifest, whether or not this store has it.
    pub fn digest_of(&self, key: &ImageKey) -> Option<Digest> {
        match key {
            ImageKey::Manifest(digest) => Some(*digest),
            ImageKey::Engine { .. } => fs::read_to_string(self.alias(key)).ok()?.parse().ok(),
        }
    }

    pub fn record_alias(&self, key: &ImageKey, manifest: Digest) -> io::Result<()> {
        match key {
            ImageKey::Manifest(_) => Ok(()),
            ImageKey::Engine { .. } => {
                write_durably(&self.alias(key), manifest.to_string().as_bytes())
            }
        }
    }

    /// The digest of a complete image's manifest. [Claims](Self::claim) all of its blobs.
    pub fn whole(&self, key: &ImageKey) -> Option<Digest> {
        let digest = self.digest_of(key)?;
        self.claim(digest)?;
        let has = |blob: &Blob| self.claim(blob.digest) == Some(blob.size);
        self.manifest(digest).ok()?.blobs().iter().all(has).then_some(digest)
    }

    /// Every file that is part of an image, or would be.
    pub fn files_of(&self, key: &ImageKey) -> BTreeSet<PathBuf> {
        let Some(digest) = self.digest_of(key) else { return BTreeSet::new() };
        let blobs = self.manifest(digest).into_iter().flat_map(|it| it.blobs()).map(|it| it.digest);
        let files = blobs.chain([digest]).flat_map(|it| [self.path(it), self.part(it)]);
        files.chain([self.alias(key)]).collect()
    }

    pub fn is_empty(&self) -> bool {
        fs::read_dir(&self.directory).is_ok_and(|mut files| files.next().is_none())
    }

    /// Deletes the files for which `is_spare` holds, given the time since each was written or
    /// claimed. Returns the others.
    pub fn delete(&self, is_spare: impl Fn(&PathBuf, Duration) -> bool) -> BTreeSet<PathBuf> {
        let files =
            fs::read_dir(&self.directory).into_iter().flatten().flatten().map(|it| it.path());
        let age = |path: &Path| fs::metadata(path).ok()?.modified().ok()?.elapsed().ok();
        files
            .filter(|it| !is_spare(it, age(it).unwrap_or_default()) || fs::remove_file(it).is_err())
            .collect()
    }

    /// Verifies a suspect blob. A discarded one is fetched again when it is next needed.
    pub fn discard_if_damaged(&self, digest: Digest) -> io::Result<()> {
        let (mut file, mut hashed) = (File::open(self.path(digest))?, Hashed::new(io::sink()));
        io::copy(&mut file, &mut hashed)?;
        // Another check may have deleted this file meanwhile, and a good one may be in its place.
        let is_in_place = std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) > 0;
        if hashed.blob().digest != digest && is_in_place {
            fs::remove_file(self.path(digest))?;
        }
        Ok(())
    }

    /// Receives a blob unless it is already here. `rest_from` gets the offset to resume from.
    pub async fn receive<S: Stream<Item = Result<Bytes>>>(
        &self,
        blob: Blob,
        rest_from: impl FnOnce(u64) -> Result<S>,
    ) -> Result<()> {
        let (lock, store) = (self.receiving.take(blob.digest).await, self.clone());
        let Some(mut part) = spawn_blocking(move || store.resume(blob, lock)).await?? else {
            return Ok(());
        };
        let mut rest = std::pin::pin!(rest_from(part.file.size)?);
        while let Some(piece) = rest.try_next().await? {
            ensure!(part.file.size + piece.len() as u64 <= blob.size, TOO_LONG);
            part = spawn_blocking(move || part.file.write_all(&piece).map(|()| part)).await??;
        }
        ensure!(part.file.size == blob.size, TOO_SHORT);
        let store = self.clone();
        spawn_blocking(move || store.finish(blob, part)).await?
    }

    fn resume(&self, blob: Blob, lock: OwnedMutexGuard<()>) -> Result<Option<Part>> {
        if self.claim(blob.digest).is_some() {
            return Ok(None);
        }
        if self.received(blob.digest) > blob.size {
            fs::remove_file(self.part(blob.digest))?;
        }
        self.check_room(blob.size - self.received(blob.digest))?;
        let mut file =
            File::options().read(true).append(true).create(true).open(self.part(blob.digest))?;
        let mut before = Hashed::new(io::sink());
        io::copy(&mut file, &mut before)?;
        Ok(Some(Part {
            file: Hashed { inner: file, hasher: before.hasher, size: before.size },
            _lock: lock,
        }))
    }

    fn finish(&self, blob: Blob, part: Part) -> Result<()> {
        let path = self.part(blob.digest);
        if part.file.blob() != blob {
            fs::remove_file(path)?;
            bail!(Mismatch);
        }
        part.file.inner.sync_all()?;
        fs::rename(&path, self.path(blob.digest))?;
        Ok(sync_parent(&path)?)
    }

    fn check_room(&self, size: u64) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.directory)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        ensure!(
            size.saturating_add(RESERVED_BYTES) <= free,
            "{} has {} free, which is too little for {} more; make room there",
            self.directory.display(),
            text::bytes(free),
            text::bytes(size)
        );
        Ok(())
    }

    pub(crate) fn temporary(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(&self.directory)
    }

    /// Writes what may turn out to be a blob, to be [kept](Self::keep) or dropped.
    pub(crate) fn stage(&self, content: impl Read, size: u64) -> Result<(Blob, TempPath)> {
        self.check_room(size)?;
        let mut file = Hashed::new(self.temporary()?);
        io::copy(&mut io::BufReader::with_capacity(1 << 16, content), &mut file)?;
        ensure!(file.size == size, TOO_SHORT);
        Ok((file.blob(), file.inner.into_temp_path()))
    }

    pub(crate) fn keep(&self, digest: Digest, staged: TempPath) -> Result<()> {
        if self.claim(digest).is_none() {
            File::open(&staged)?.sync_all()?;
            staged.persist(self.path(digest)).context("cannot store a blob")?;
        }
        Ok(())
    }

    pub(crate) fn put(&self, bytes: &[u8]) -> io::Result<Digest> {
        let digest = Digest::of(bytes);
        write_durably(&self.path(digest), bytes).map(|()| digest)
    }
}

/// Reads `content` to its end without keeping it, and fails unless it is `blob`.
pub async fn verify(blob: Blob, content: impl Stream<Item = Result<Bytes>>) -> Result<()> {
    let (mut content, mut hashed) = (std::pin::pin!(content), Hashed::new(io::sink()));
    while let Some(piece) = content.try_next().await? {
        ensure!(hashed.size + piece.len() as u64 <= blob.size, TOO_LONG);
        hashed = spawn_blocking(move || hashed.write_all(&piece).map(|()| hashed)).await??;
    }
    ensure!(hashed.blob() == blob, Mismatch);
    Ok(())
}

/// Holds the lock, so that a write that outlasts its caller still excludes the next.
struct Part {
    file: Hashed<File>,
    _lock: OwnedMutexGuard<()>,
}

struct Hashed<W> {
    inner: W,
    hasher: Sha256,
    size: u64,
}

impl<W> Hashed<W> {
    fn new(inner: W) -> Self {
        Self { inner, hasher: Sha256::new(), size: 0 }
    }

    fn blob(&self) -> Blob {
        Blob { digest: Digest(self.hasher.clone().finalize().into()), size: self.size }
    }
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let count = self.inner.write(bytes)?;
        self.hasher.update(&bytes[..count]);
        self.size += count as u64;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BLOB: &[u8] = b"a layer's content";

    /// Sends `content` from where the store has got to, and returns that.
    async fn send(store: &Store, content: &'static [u8], size: u64) -> (Option<u64>, Result<()>) {
        let mut from = None;
        let rest = |offset| {
            from = Some(offset);
            Ok(futures::stream::iter([Ok(Bytes::from_static(&content[offset as usize..]))]))
        };
        let result = store.receive(Blob { digest: Digest::of(BLOB), size }, rest).await;
        (from, result)
    }

    #[tokio::test]
    async fn a_transfer_resumes_where_it_broke_off_and_is_not_repeated() {
        let directory = tempfile::tempdir().unwrap();
        let (store, size) = (Store::at(directory.path()), BLOB.len() as u64);
        assert!(matches!(send(&store, &BLOB[..5], size).await, (Some(0), Err(_))));
        assert_eq!(store.claim(Digest::of(BLOB)), None);
        assert!(matches!(send(&store, BLOB, size).await, (Some(5), Ok(()))));
        assert!(matches!(send(&store, BLOB, size).await, (None, Ok(()))));
        assert_eq!(store.chunk(Digest::of(BLOB), 2).unwrap(), &BLOB[2..]);
    }

    #[tokio::test]
    async fn wrong_bytes_too_many_bytes_and_an_impossible_size_leave_no_blob() {
        let directory = tempfile::tempdir().unwrap();
        let (store, size) = (Store::at(directory.path()), BLOB.len() as u64);
        for (content, size, why) in [
            (&b"a layer's CONTENT"[..], size, "does not match"),
            (BLOB, size - 1, "longer than"),
            (BLOB, u64::MAX, "make room"),
        ] {
            let error = send(&store, content, size).await.1.unwrap_err().to_string();
            assert!(error.contains(why), "{error}");
            assert_eq!(
                (store.claim(Digest::of(BLOB)), store.received(Digest::of(BLOB))),
                (None, 0)
            );
        }
    }

    #[test]
    fn only_a_blob_that_is_damaged_is_discarded() {
        let directory = tempfile::tempdir().unwrap();
        let store = Store::at(directory.path());
        let digest = store.put(BLOB).unwrap();
        store.discard_if_damaged(digest).unwrap();
        assert!(store.claim(digest).is_some());
        fs::write(store.path(digest), "rot").unwrap();
        store.discard_if_damaged(digest).unwrap();
        assert_eq!(store.claim(digest), None);
    }
}
