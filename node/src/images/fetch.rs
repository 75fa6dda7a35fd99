//! Getting an image into this node's store.

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use mesh_core::{
    ids::{Digest, NodeId},
    model::ImageKey,
};
use mesh_engine::explain;
use mesh_image::{Blob, CHUNK_BYTES, Manifest};
use mesh_wire::peer::{FindImageBlob, ImageCopy, ReadImageBlob, VerifyImageBlob};

use super::{ANSWER_TIMEOUT, ImageLibrary, engine::in_engine};

const BLOBS_AT_ONCE: usize = 2;
/// Per blob, so that a high-latency link is not idle between chunks.
const CHUNKS_IN_FLIGHT: usize = 3;
const CHUNK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);
const NOWHERE: &str = "no reachable node has the image";

/// Fetches a complete image into the store, and returns its manifest's digest.
pub async fn hold(images: &ImageLibrary, key: &ImageKey) -> Result<Digest> {
    let (digest, manifest) = manifest(images, key).await?;
    fetch_all(images, &manifest).await.map(|()| digest)
}

pub(super) async fn manifest(images: &ImageLibrary, key: &ImageKey) -> Result<(Digest, Manifest)> {
    let digest = match key {
        ImageKey::Manifest(digest) => *digest,
        ImageKey::Engine { .. } => identify(images, key).await?,
    };
    fetch(images, digest).await?;
    images.needs_cleaning.notify_one();
    Ok((digest, images.in_store(move |store| store.manifest(digest)).await??))
}

/// Finds the manifest of an image from an engine. It has none until some node has saved it.
async fn identify(images: &ImageLibrary, key: &ImageKey) -> Result<Digest> {
    let _turn = images.saving.take(key.digest()).await;
    let digest = match images.own_copy(key).await {
        Some(ImageCopy::InStore(digest)) => return Ok(digest),
        Some(ImageCopy::InEngine) => save(images, key).await?,
        None => identify_elsewhere(images, key).await?,
    };
    // Record it while holding the lock, so that the next caller finds it.
    let key = key.clone();
    images.in_store(move |store| store.record_alias(&key, digest)).await??;
    Ok(digest)
}

async fn save(images: &ImageLibrary, key: &ImageKey) -> Result<Digest> {
    let docker = &images.engine.connect().await.map_err(explain)?;
    let id = in_engine(docker, key)
        .await?
        .and_then(|it| it.id)
        .context("the image was removed from the container engine")?;
    mesh_image::save(docker, &id, &images.store).await
}

async fn identify_elsewhere(images: &ImageLibrary, key: &ImageKey) -> Result<Digest> {
    let (mut copies, mut failure) = (images.other_copies(key), anyhow!(NOWHERE));
    while let Some((node, copy)) = copies.next().await {
        let answer = match copy {
            ImageCopy::InStore(digest) => return Ok(digest),
            ImageCopy::InEngine => images.ask_to_hold(node, key).await,
        };
        match answer {
            Ok(digest) => return Ok(digest),
            Err(error) => failure = error.context(images.label(node)),
        }
    }
    Err(failure)
}

pub(super) async fn fetch_all(images: &ImageLibrary, manifest: &Manifest) -> Result<()> {
    let each =
        Vec::from_iter(manifest.blobs().into_iter().map(|it| fetch(images, it.digest).boxed()));
    stream::iter(each).buffer_unordered(BLOBS_AT_ONCE).try_collect().await
}

/// The size of a blob, if this node or another has all of it.
pub async fn size_anywhere(images: &ImageLibrary, digest: Digest) -> Option<u64> {
    match images.own_size(digest).await {
        None => Some(sources(images, digest).next().await?.1),
        size => size,
    }
}

fn sources(images: &ImageLibrary, digest: Digest) -> stream::BoxStream<'static, (NodeId, u64)> {
    images.ask_peers(move || FindImageBlob { digest })
}

/// A node that gossip suspects may only be busy, and may have the only copy.
fn suspected_sources(
    images: &ImageLibrary,
    digest: Digest,
) -> impl Stream<Item = (NodeId, u64)> + use<> {
    let (catalog, alive) = (images.replica.catalog(), images.alive.borrow());
    let nodes = catalog.nodes.values().filter(|it| !it.is_lost()).map(|it| it.id);
    let suspected = nodes.filter(|it| *it != images.net.me && !alive.contains(it));
    images.ask_each(suspected.collect(), move || FindImageBlob { digest })
}

/// If a source fails, the next one resumes the transfer.
pub async fn fetch(images: &ImageLibrary, digest: Digest) -> Result<()> {
    let (mut failure, mut tried) = (anyhow!(NOWHERE), Vec::new());
    while images.own_size(digest).await.is_none() {
        let untried = sources(images, digest)
            .chain(suspected_sources(images, digest))
            .filter(|(node, _)| std::future::ready(!tried.contains(node)));
        let Some((node, size)) = untried.boxed().next().await else { return Err(failure) };
        let blob = Blob { digest, size };
        tried.push(node);
        match images.store.receive(blob, |offset| Ok(chunks(images, node, blob, offset))).await {
            Ok(()) => *images.last_source.lock() = Some(node),
            Err(error) => {
                if error.is::<mesh_image::Mismatch>() {
                    let _ = images.net.call(node, VerifyImageBlob { digest }, ANSWER_TIMEOUT).await;
                }
                failure = error.context(images.label(node));
            }
        }
    }
    Ok(())
}

fn chunks(
    images: &ImageLibrary,
    node: NodeId,
    Blob { digest, size }: Blob,
    from: u64,
) -> impl Stream<Item = Result<Bytes>> + use<> {
    let net = images.net.clone();
    let read = move |offset| {
        let net = net.clone();
        async move {
            let chunk = net.ask(node, ReadImageBlob { digest, offset }, CHUNK_TIMEOUT).await?;
            Ok(chunk.into_vec().into())
        }
    };
    stream::iter((from..size).step_by(CHUNK_BYTES as usize)).map(read).buffered(CHUNKS_IN_FLIGHT)
}
