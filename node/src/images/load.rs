//! Getting an image into this node's engine.

use std::time::Duration;

use anyhow::{Context, Result};
use bollard::{Docker, models::ImageInspect};
use mesh_core::{catalog::view, ids::Digest, model::ImageKey, text};
use mesh_engine::{Unreachable, found, tag};
use mesh_image::Manifest;

use super::{ImageLibrary, engine::in_engine, fetch};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// Loads an image under the [tag](ImageKey::tag) of its key. `tell` receives progress messages.
pub async fn load(
    images: &ImageLibrary,
    docker: &Docker,
    key: &ImageKey,
    tell: impl Fn(String),
) -> Result<ImageInspect> {
    let _turn = images.loading.take(key.digest()).await;
    if let Some(image) = in_engine(docker, key).await? {
        return Ok(image);
    }
    let (digest, manifest) = fetch::manifest(images, key).await?;
    if !tag_if_present(docker, [manifest.config.digest, digest], &key.tag()).await? {
        tokio::select! {
            biased;
            fetched = fetch::fetch_all(images, &manifest) => fetched?,
            failed = report_progress(images, &manifest, tell) => failed?,
        }
        load_whole(images, docker, key, digest, manifest).await?;
    }
    in_engine(docker, key).await?.context("the image was removed right after it was loaded")
}

async fn report_progress(
    images: &ImageLibrary,
    manifest: &Manifest,
    tell: impl Fn(String),
) -> Result<()> {
    let size = manifest.blobs().iter().fold(0, |sum: u64, it| sum.saturating_add(it.size));
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        let blobs = manifest.blobs();
        let done = images.in_store(move |store| {
            blobs
                .iter()
                .map(|it| store.claim(it.digest).unwrap_or_else(|| store.received(it.digest)))
                .sum()
        });
        tell(format!("{} of {}", text::bytes(done.await?), text::bytes(size)));
    }
}

async fn load_whole(
    images: &ImageLibrary,
    docker: &Docker,
    key: &ImageKey,
    digest: Digest,
    manifest: Manifest,
) -> Result<()> {
    let (name, present) = (key.tag(), layers_present(images, docker, &manifest).await?);
    if present > 0 && mesh_image::load(docker, &images.store, digest, present, &name).await.is_ok()
    {
        return Ok(());
    }
    // The image that had those layers may have been removed meanwhile.
    let loaded = mesh_image::load(docker, &images.store, digest, 0, &name).await;
    if loaded.as_ref().is_err_and(|error| !error.is::<Unreachable>()) {
        let _ = mesh_engine::untag(docker, &name).await;
        for blob in manifest.blobs() {
            images.verify(blob.digest).await;
        }
    }
    loaded.context("the container engine cannot load the image")
}

/// How many leading layers the engine already has, from another image that the mesh loaded.
async fn layers_present(
    images: &ImageLibrary,
    docker: &Docker,
    manifest: &Manifest,
) -> Result<usize> {
    let (keys, layers) =
        (view::images::image_keys(&images.replica.catalog()), manifest.layers.clone());
    let mut related = images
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

/// This engine may have built the image. Docker's own store identifies an image by its
/// configuration's digest, and containerd's by its manifest's.
async fn tag_if_present(docker: &Docker, ids: [Digest; 2], name: &str) -> Result<bool> {
    for id in ids.map(|it| it.to_string()) {
        if found(docker.inspect_image(&id).await)?.is_some() {
            return tag(docker, &id, name).await.map(|()| true);
        }
    }
    Ok(false)
}
