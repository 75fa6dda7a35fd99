//! Getting an image into this node's store.

use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use mesh_core::{
    ids::{Digest, NodeId},
    model::ImageKey,
};
use mesh_engine::explain;
use mesh_image::{Blob, CHUNK_BYTES, Manifest, TRANSFER_TIMEOUT};
use mesh_wire::peer::{FindImageBlob, HoldImage, ImageCopy, ReadImageBlob, VerifyImageBlob};

use super::{ANSWER_TIMEOUT, ImageLibrary, answers::in_engine};

const BLOBS_AT_ONCE: usize = 2;
/// Of each blob, so that a far link is not idle between two.
const CHUNKS_IN_FLIGHT: usize = 3;
const CHUNK_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);
const NOWHERE: &str = "no node that answers has it";

impl ImageLibrary {
    /// Puts it whole into the store, and returns its manifest.
    pub async fn hold(&self, key: &ImageKey) -> Result<Digest> {
        let (digest, manifest) = self.manifest(key).await?;
        self.fetch_all(&manifest).await.map(|()| digest)
    }

    pub(super) async fn manifest(&self, key: &ImageKey) -> Result<(Digest, Manifest)> {
        let digest = match key {
            ImageKey::Manifest(digest) => *digest,
            ImageKey::Engine { .. } => self.identify(key).await?,
        };
        self.fetch(digest).await?;
        self.needs_cleaning.notify_one();
        Ok((digest, self.in_store(move |store| store.manifest(digest)).await??))
    }

    /// The manifest of an image that came from an engine. It has one only once some node has saved it.
    async fn identify(&self, key: &ImageKey) -> Result<Digest> {
        let _turn = self.saving.take(key.digest()).await;
        let digest = match self.own_copy(key).await {
            Some(ImageCopy::InStore(digest)) => return Ok(digest),
            Some(ImageCopy::InEngine) => self.save(key).await?,
            None => self.identify_elsewhere(key).await?,
        };
        // Before the next in turn looks.
        let key = key.clone();
        self.in_store(move |store| store.record_alias(&key, digest)).await??;
        Ok(digest)
    }

    async fn save(&self, key: &ImageKey) -> Result<Digest> {
        let docker = &self.engine.connect().await.map_err(explain)?;
        let id = in_engine(docker, key).await?.and_then(|it| it.id).context("it is gone again")?;
        mesh_image::save(docker, &id, &self.store).await
    }

    async fn identify_elsewhere(&self, key: &ImageKey) -> Result<Digest> {
        let (mut copies, mut failure) = (self.other_copies(key), anyhow!(NOWHERE));
        while let Some((node, copy)) = copies.next().await {
            let answer = match copy {
                ImageCopy::InStore(digest) => return Ok(digest),
                ImageCopy::InEngine => self.ask_to_hold(node, key).await,
            };
            match answer {
                Ok(digest) => return Ok(digest),
                Err(error) => failure = self.blame(node, error),
            }
        }
        Err(failure)
    }

    pub(super) async fn ask_to_hold(&self, node: NodeId, key: &ImageKey) -> Result<Digest> {
        let answer = self.net.call(node, HoldImage { key: key.clone() }, TRANSFER_TIMEOUT).await?;
        answer.map_err(anyhow::Error::msg)
    }

    pub(super) async fn fetch_all(&self, manifest: &Manifest) -> Result<()> {
        let each =
            Vec::from_iter(manifest.blobs().into_iter().map(|it| self.fetch(it.digest).boxed()));
        stream::iter(each).buffer_unordered(BLOBS_AT_ONCE).try_collect().await
    }

    /// The size of a blob that this node or another has whole.
    pub async fn size_anywhere(&self, digest: Digest) -> Option<u64> {
        match self.own_size(digest).await {
            None => Some(self.sources(digest).next().await?.1),
            size => size,
        }
    }

    fn sources(&self, digest: Digest) -> stream::BoxStream<'static, (NodeId, u64)> {
        self.ask_peers(move || FindImageBlob { digest })
    }

    /// Each source goes on from where the one before broke off.
    async fn fetch(&self, digest: Digest) -> Result<()> {
        let (mut failure, mut tried) = (anyhow!(NOWHERE), Vec::new());
        while self.own_size(digest).await.is_none() {
            let untried =
                self.sources(digest).filter(|(node, _)| std::future::ready(!tried.contains(node)));
            let Some((node, size)) = untried.boxed().next().await else { return Err(failure) };
            let blob = Blob { digest, size };
            tried.push(node);
            match self.store.receive(blob, |offset| Ok(self.chunks(node, blob, offset))).await {
                Ok(()) => *self.last_source.lock() = Some(node),
                Err(error) => {
                    if error.is::<mesh_image::Mismatch>() {
                        let _ =
                            self.net.call(node, VerifyImageBlob { digest }, ANSWER_TIMEOUT).await;
                    }
                    failure = self.blame(node, error);
                }
            }
        }
        Ok(())
    }

    fn chunks(
        &self,
        node: NodeId,
        Blob { digest, size }: Blob,
        from: u64,
    ) -> impl Stream<Item = Result<Bytes>> + use<> {
        let net = self.net.clone();
        let read = move |offset| {
            let net = net.clone();
            async move {
                let chunk = net.call(node, ReadImageBlob { digest, offset }, CHUNK_TIMEOUT).await?;
                Ok(chunk.map_err(anyhow::Error::msg)?.into_vec().into())
            }
        };
        stream::iter((from..size).step_by(CHUNK_BYTES as usize))
            .map(read)
            .buffered(CHUNKS_IN_FLIGHT)
    }

    fn blame(&self, node: NodeId, error: anyhow::Error) -> anyhow::Error {
        error.context(format!("from node {}", self.replica.catalog().node_name(node)))
    }
}
