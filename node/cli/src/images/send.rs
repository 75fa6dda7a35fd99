//! Uploading the layers of an image that the mesh does not have yet.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bollard::Docker;
use futures::{StreamExt, TryStreamExt, stream};
use mesh_api::client::Client;
use mesh_core::{ids::Digest, model::StoredImage, text};
use mesh_image::{Blob, Store};
use tempfile::TempDir;

use crate::{output, upload};

const BLOBS_AT_ONCE: usize = 4;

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
        let size_in_mesh = async |digest| upload::state(self.client, digest).await.ok()?.size;
        let digest = match mesh_image::push(self.docker, id, &self.staging, size_in_mesh).await {
            Ok(digest) => digest,
            Err(_) => mesh_image::save(self.docker, id, &self.staging).await?,
        };
        let mut blobs = self.staging.manifest(digest)?.blobs();
        blobs.extend(self.staging.claim(digest).map(|size| Blob { digest, size }));
        let total = blobs.iter().map(|it| it.size).sum();
        let staged = blobs.into_iter().filter(|it| self.staging.claim(it.digest).is_some());
        let states = stream::iter(staged)
            .map(async |blob| anyhow::Ok((blob, upload::state(self.client, blob.digest).await?)));
        let mut missing: Vec<_> = states.buffered(BLOBS_AT_ONCE).try_collect().await?;
        missing.retain(|(_, state)| state.size.is_none());
        let amount =
            missing.iter().map(|(blob, state)| blob.size.saturating_sub(state.received)).sum();
        let verb = if self.is_dry_run { "would send" } else { "sending" };
        let [amount, total] = [amount, total].map(text::bytes);
        output::note(format_args!("{name}: {verb} {amount} of {total}"));
        let uploads = stream::iter(missing).map(async |(blob, state)| {
            upload::send(self.client, &self.staging.path(blob.digest), blob, state.received).await
        });
        if !self.is_dry_run {
            uploads.buffer_unordered(BLOBS_AT_ONCE).try_collect::<()>().await?;
        }
        Ok(digest)
    }
}
