//! Getting an image into this node's engine.

use std::time::Duration;

use anyhow::{Context, Result};
use bollard::{Docker, models::ImageInspect};
use mesh_core::{ids::Digest, model::ImageKey, text};
use mesh_engine::{Unreachable, found, tag};
use mesh_image::Manifest;

use super::{ImageLibrary, answers::in_engine};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

impl ImageLibrary {
    /// It gets the [tag](ImageKey::tag) of its key. `tell` is given how much of it has arrived.
    pub async fn load(
        &self,
        docker: &Docker,
        key: &ImageKey,
        tell: impl Fn(String),
    ) -> Result<ImageInspect> {
        let _turn = self.loading.take(key.digest()).await;
        if let Some(image) = in_engine(docker, key).await? {
            return Ok(image);
        }
        let (digest, manifest) = self.manifest(key).await?;
        if !tag_if_present(docker, [manifest.config.digest, digest], &key.tag()).await? {
            tokio::select! {
                biased;
                fetched = self.fetch_all(&manifest) => fetched?,
                failed = self.report_progress(&manifest, tell) => failed?,
            }
            self.load_whole(docker, key, digest, manifest).await?;
        }
        in_engine(docker, key).await?.context("it is gone again")
    }

    async fn report_progress(&self, manifest: &Manifest, tell: impl Fn(String)) -> Result<()> {
        let size = manifest.blobs().iter().fold(0, |sum: u64, it| sum.saturating_add(it.size));
        loop {
            tokio::time::sleep(PROGRESS_INTERVAL).await;
            let blobs = manifest.blobs();
            let done = self.in_store(move |store| {
                blobs
                    .iter()
                    .map(|it| store.claim(it.digest).unwrap_or_else(|| store.received(it.digest)))
                    .sum()
            });
            tell(format!("{} of {}", text::bytes(done.await?), text::bytes(size)));
        }
    }

    async fn load_whole(
        &self,
        docker: &Docker,
        key: &ImageKey,
        digest: Digest,
        manifest: Manifest,
    ) -> Result<()> {
        let (name, present) = (key.tag(), self.layers_present(docker, &manifest).await?);
        if present > 0
            && mesh_image::load(docker, &self.store, digest, present, &name).await.is_ok()
        {
            return Ok(());
        }
        // The image that had those layers may have been removed meanwhile.
        let loaded = mesh_image::load(docker, &self.store, digest, 0, &name).await;
        if loaded.as_ref().is_err_and(|error| !error.is::<Unreachable>()) {
            let _ = mesh_engine::untag(docker, &name).await;
            for blob in manifest.blobs() {
                self.verify(blob.digest).await;
            }
        }
        loaded.context("the engine does not take it")
    }

    /// How many of its first layers are also those of an image that the engine was given.
    async fn layers_present(&self, docker: &Docker, manifest: &Manifest) -> Result<usize> {
        let (keys, layers) = (self.replica.catalog().image_keys(), manifest.layers.clone());
        let mut related = self
            .in_store(move |store| {
                let shared = |other: Manifest| {
                    other.layers.iter().zip(&layers).take_while(|(a, b)| a == b).count()
                };
                let counts = keys.into_iter().filter_map(|key| {
                    Some((shared(store.manifest(store.digest_of(&key)?).ok()?), key))
                });
                Vec::from_iter(counts.filter(|(count, _)| *count > 0))
            })
            .await?;
        related.sort();
        while let Some((count, key)) = related.pop() {
            if found(docker.inspect_image(&key.tag()).await)?.is_some() {
                return Ok(count);
            }
        }
        Ok(0)
    }
}

/// The engine may be the one that built it. Docker's own store knows an image by its configuration,
/// and containerd's by its manifest.
async fn tag_if_present(docker: &Docker, ids: [Digest; 2], name: &str) -> Result<bool> {
    for id in ids.map(|it| it.to_string()) {
        if found(docker.inspect_image(&id).await)?.is_some() {
            return tag(docker, &id, name).await.map(|()| true);
        }
    }
    Ok(false)
}
