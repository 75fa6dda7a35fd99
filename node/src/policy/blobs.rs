//! Policy modules, identified by digest and kept outside the log.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{Read, Seek, SeekFrom},
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, stream::FuturesUnordered};
use mesh_compose::MAX_MODULE_BYTES;
use mesh_core::ids::{Digest, NodeId};
use mesh_os::data_dir::{delete_unused, write_durably};
use mesh_wire::peer::{HoldBlob, ReadBlob};
use tokio::task::spawn_blocking;

use crate::net::Net;

const CHUNK_BYTES: u64 = 1 << 20;
const CHUNK_TIMEOUT: Duration = Duration::from_secs(10);
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Blobs {
    pub directory: PathBuf,
    pub net: Arc<Net>,
}

impl Blobs {
    fn path(&self, digest: Digest) -> PathBuf {
        self.directory.join(digest.hex())
    }

    pub fn has(&self, digest: Digest) -> bool {
        self.path(digest).exists()
    }

    /// Keeps a stored blob from being deleted as unused, and returns whether there is one.
    pub fn claim(&self, digest: Digest) -> bool {
        File::open(self.path(digest)).and_then(|file| file.set_modified(SystemTime::now())).is_ok()
    }

    pub async fn put(&self, bytes: Vec<u8>) -> Result<Digest> {
        let blobs = self.clone();
        spawn_blocking(move || {
            let digest = Digest::of(&bytes);
            write_durably(&blobs.path(digest), &bytes)
                .context("cannot store the module")
                .map(|()| digest)
        })
        .await?
    }

    pub async fn chunk(&self, digest: Digest, offset: u64) -> Option<Vec<u8>> {
        let path = self.path(digest);
        let read = move || {
            let (mut file, mut chunk) = (File::open(path)?, Vec::new());
            file.seek(SeekFrom::Start(offset))?;
            file.take(CHUNK_BYTES).read_to_end(&mut chunk).map(|_| chunk)
        };
        spawn_blocking(read).await.ok()?.ok()
    }

    /// Reads the blob locally, or else fetches it from the first of `sources` with an intact copy.
    pub async fn get(&self, digest: Digest, sources: Vec<NodeId>) -> Result<Vec<u8>> {
        for source in [self.net.me].into_iter().chain(sources) {
            if let Ok(bytes) = self.download(digest, source).await {
                if source != self.net.me {
                    self.put(bytes.clone()).await?;
                }
                return Ok(bytes);
            }
        }
        bail!("no reachable node has module {}", digest.short())
    }

    async fn download(&self, digest: Digest, source: NodeId) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while bytes.len() as u64 <= MAX_MODULE_BYTES {
            let offset = bytes.len() as u64;
            let chunk = match source == self.net.me {
                true => self.chunk(digest, offset).await,
                false => self
                    .net
                    .call(source, ReadBlob { digest, offset }, CHUNK_TIMEOUT)
                    .await?
                    .map(|it| it.into_vec()),
            };
            match chunk.context("the node does not have the module")? {
                chunk if chunk.is_empty() => break,
                chunk => bytes.extend(chunk),
            }
        }
        spawn_blocking(move || {
            (Digest::of(&bytes) == digest).then_some(bytes).context("the module is damaged")
        })
        .await?
    }

    /// Copies the blob to `voters`. Returns whether a majority of them now has it on disk.
    pub async fn spread(&self, digest: Digest, voters: BTreeSet<NodeId>) -> bool {
        let hold = |voter: &NodeId| {
            let (net, voter) = (self.net.clone(), *voter);
            tokio::spawn(
                async move { net.call(voter, HoldBlob { digest }, TRANSFER_TIMEOUT).await },
            )
        };
        let needed = voters.len() / 2 + 1;
        let held = voters
            .iter()
            .map(hold)
            .collect::<FuturesUnordered<_>>()
            .filter(|it| std::future::ready(matches!(it, Ok(Ok(Ok(()))))));
        held.take(needed).count().await == needed
    }

    /// Deletes the unused blobs, and returns those that are left.
    pub fn retain(&self, wanted: &BTreeSet<Digest>) -> BTreeSet<Digest> {
        delete_unused(&self.directory, &wanted.iter().map(|digest| self.path(*digest)).collect());
        let entries = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }
}
