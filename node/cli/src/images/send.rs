//! Uploading the layers of an image that the mesh does not have yet.

use std::{
    collections::BTreeMap,
    io::SeekFrom,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use bollard::Docker;
use futures::{StreamExt, TryStreamExt, stream};
use http_body_util::StreamBody;
use hyper::body::Frame;
use mesh_api::{
    BlobState,
    client::{Client, Method},
};
use mesh_core::{ids::Digest, model::StoredImage, text};
use mesh_image::{Blob, Store};
use tempfile::TempDir;
use tokio::io::AsyncSeekExt;
use tokio_util::io::ReaderStream;

use crate::output;

const BLOBS_AT_ONCE: usize = 4;
/// How long to retry an upload that makes no progress. Long enough for a node to restart.
const OUTAGE: Duration = Duration::from_secs(15);
const RETRY_PAUSE: Duration = Duration::from_millis(500);

pub struct Sender<'a> {
    client: &'a Client,
    docker: &'a Docker,
    is_dry_run: bool,
    staging: Store,
    _directory: TempDir,
    /// The manifest of each id.
    sent: BTreeMap<String, Digest>,
}

impl<'a> Sender<'a> {
    pub fn new(client: &'a Client, docker: &'a Docker, is_dry_run: bool) -> Result<Self> {
        let directory =
            tempfile::tempdir().context("cannot create a temporary directory; check TMPDIR")?;
        let staging = Store::at(directory.path());
        let sent = BTreeMap::new();
        Ok(Self { client, docker, is_dry_run, staging, _directory: directory, sent })
    }

    /// `ids` and `running` are by architecture. An image that is already running is skipped.
    pub async fn send(
        &mut self,
        name: &str,
        ids: BTreeMap<String, String>,
        running: &BTreeMap<String, StoredImage>,
    ) -> Result<BTreeMap<String, StoredImage>> {
        let mut stored = BTreeMap::new();
        for (architecture, id) in ids {
            let same = running.get(&architecture).filter(|it| it.id == id).map(|it| it.manifest);
            let manifest = match same.or(self.sent.get(&id).copied()) {
                Some(manifest) => manifest,
                None => self.send_new(name, &id).await?,
            };
            self.sent.insert(id.clone(), manifest);
            stored.insert(architecture, StoredImage { manifest, id });
        }
        Ok(stored)
    }

    async fn send_new(&self, name: &str, id: &str) -> Result<Digest> {
        let size_in_mesh = async |digest| self.state(digest).await.ok()?.size;
        let digest = match mesh_image::push(self.docker, id, &self.staging, size_in_mesh).await {
            Ok(digest) => digest,
            Err(_) => mesh_image::save(self.docker, id, &self.staging).await?,
        };
        let mut blobs = self.staging.manifest(digest)?.blobs();
        blobs.extend(self.staging.claim(digest).map(|size| Blob { digest, size }));
        let total = blobs.iter().map(|it| it.size).sum();
        let staged = blobs.into_iter().filter(|it| self.staging.claim(it.digest).is_some());
        let states = stream::iter(staged)
            .map(async |blob| anyhow::Ok((blob, self.state(blob.digest).await?)));
        let mut missing: Vec<_> = states.buffered(BLOBS_AT_ONCE).try_collect().await?;
        missing.retain(|(_, state)| state.size.is_none());
        let amount =
            missing.iter().map(|(blob, state)| blob.size.saturating_sub(state.received)).sum();
        let verb = if self.is_dry_run { "would send" } else { "sending" };
        let [amount, total] = [amount, total].map(text::bytes);
        output::note(format_args!("{name}: {verb} {amount} of {total}"));
        let uploads = stream::iter(missing).map(|(blob, state)| self.upload(blob, state.received));
        if !self.is_dry_run {
            uploads.buffer_unordered(BLOBS_AT_ONCE).try_collect::<()>().await?;
        }
        Ok(digest)
    }

    async fn state(&self, digest: Digest) -> Result<BlobState> {
        self.client.get(&format!("images/blobs/{digest}")).await
    }

    /// Retries for as long as the upload makes progress.
    async fn upload(&self, blob: Blob, mut offset: u64) -> Result<()> {
        let (mut furthest, mut stuck_since) = (offset, None);
        while let Err(error) = self.post(blob, offset).await {
            let since = *stuck_since.get_or_insert_with(Instant::now);
            tokio::time::sleep(RETRY_PAUSE).await;
            let tried = offset;
            match self.state(blob.digest).await {
                Ok(BlobState { size: Some(_), .. }) => break,
                Ok(BlobState { received, .. }) => offset = received,
                Err(_) => {}
            }
            if offset > furthest {
                (furthest, stuck_since) = (offset, None);
            } else if since.elapsed() > OUTAGE || offset == tried && error.is::<mesh_api::Failure>()
            {
                return Err(error);
            }
        }
        Ok(())
    }

    async fn post(&self, Blob { digest, size }: Blob, offset: u64) -> Result<()> {
        let mut file = tokio::fs::File::open(self.staging.path(digest)).await?;
        file.seek(SeekFrom::Start(offset)).await?;
        let body = StreamBody::new(ReaderStream::with_capacity(file, 1 << 18).map_ok(Frame::data));
        let path = format!("images/blobs/{digest}?size={size}&offset={offset}");
        self.client
            .stream(Method::POST, &path, Some("application/octet-stream"), body)
            .await
            .map(drop)
    }
}
