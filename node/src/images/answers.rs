//! What this node has of an image, for whoever asks.

use std::collections::BTreeSet;

use anyhow::Result;
use bollard::{Docker, models::ImageInspect};
use mesh_core::{
    catalog::Catalog,
    ids::{Digest, ServiceName},
    model::{ImageKey, ImagePin, image_architecture},
};
use mesh_engine::{Engine, found};
use mesh_wire::peer::{ImageCopy, ReadImageBlob};
use tokio::time::timeout;

use super::{ANSWER_TIMEOUT, ImageLibrary};

impl ImageLibrary {
    pub async fn own_copy(&self, key: &ImageKey) -> Option<ImageCopy> {
        if let Some(manifest) = self.whole(key).await {
            return Some(ImageCopy::InStore(manifest));
        }
        let has_engine = self.replica.catalog().nodes.get(&self.net.me)?.has_engine;
        // Saving would give another manifest than the one that is asked for.
        if !has_engine || matches!(key, ImageKey::Manifest(_)) {
            return None;
        }
        in_engine(&self.engine.connect().await.ok()?, key).await.ok()?.map(|_| ImageCopy::InEngine)
    }

    pub(super) async fn whole(&self, key: &ImageKey) -> Option<Digest> {
        let key = key.clone();
        self.in_store(move |store| store.whole(&key)).await.ok()?
    }

    pub async fn own_size(&self, digest: Digest) -> Option<u64> {
        self.in_store(move |store| store.claim(digest)).await.ok()?
    }

    pub async fn read(&self, ReadImageBlob { digest, offset }: ReadImageBlob) -> Result<Vec<u8>> {
        Ok(self.in_store(move |store| store.chunk(digest, offset)).await??)
    }

    pub async fn verify(&self, digest: Digest) {
        let _ = self.in_store(move |store| store.discard_if_damaged(digest)).await;
    }
}

/// Under the name that the mesh gave it, or else as the key has it.
pub async fn in_engine(docker: &Docker, key: &ImageKey) -> Result<Option<ImageInspect>> {
    match (found(docker.inspect_image(&key.tag()).await)?, key) {
        (None, ImageKey::Engine { reference, architecture }) => {
            let is_right = |it: &ImageInspect| {
                it.architecture.as_deref().map(image_architecture) == Some(architecture)
            };
            Ok(found(docker.inspect_image(reference).await)?.filter(is_right))
        }
        (loaded, _) => Ok(loaded),
    }
}

/// For a node that starts from a backup: the images that only the mesh had, and that its engine lacks.
pub async fn missing_from(
    catalog: &Catalog,
    engine: &Engine,
    architecture: &str,
) -> BTreeSet<(ServiceName, String)> {
    let docker = timeout(ANSWER_TIMEOUT, engine.connect()).await.ok().and_then(Result::ok);
    let mut missing = BTreeSet::new();
    for (service, image) in catalog.images() {
        let mut is_there = !matches!(image.pin, ImagePin::Stored(_) | ImagePin::Local(_));
        for key in image.keys(architecture) {
            if let Some(docker) = docker.as_ref().filter(|_| !is_there) {
                is_there = matches!(in_engine(docker, &key).await, Ok(Some(_)));
            }
        }
        let is_current = service.target().container().is_some_and(|it| it.image == *image);
        let which = if is_current { "" } else { " (of an earlier revision)" };
        missing
            .extend((!is_there).then(|| (service.name.clone(), format!("{}{which}", image.name))));
    }
    missing
}
