//! Finding out whether a caller has an image, or may pull it.

use std::collections::BTreeSet;

use anyhow::Result;
use mesh_core::{
    ids::Digest,
    model::{Image, ImageKey, Login},
};
use mesh_keeper::engine::logins;
use tokio::time::{Duration, timeout};

use super::{ImageLibrary, fetch};

const REGISTRY_TIMEOUT: Duration = Duration::from_secs(10);

/// An image's blobs, including its manifest. `None` if no node has the manifest.
pub async fn parts_of(images: &ImageLibrary, manifest: Digest) -> Option<BTreeSet<Digest>> {
    let (_, read) = fetch::manifest(images, &ImageKey::Manifest(manifest)).await.ok()?;
    Some(read.blobs().into_iter().map(|it| it.digest).chain([manifest]).collect())
}

pub async fn record_sender(images: &ImageLibrary, sender: Digest, blob: Digest) -> Result<()> {
    Ok(images.in_store(move |store| store.record_sender(sender, blob)).await??)
}

/// Whether `sender` recently uploaded each of `blobs` here, or has it in one of its `own` images.
pub async fn has_all(
    images: &ImageLibrary,
    sender: Digest,
    own: BTreeSet<Digest>,
    mut blobs: BTreeSet<Digest>,
) -> bool {
    let manifests = own.clone();
    let looking = images.in_store(move |store| {
        blobs.retain(|it| !own.contains(it) && !store.was_sent_by(sender, *it));
        blobs
    });
    let Ok(mut unproven) = looking.await else { return false };
    for manifest in manifests {
        if unproven.is_empty() {
            break;
        }
        unproven = &unproven - &parts_of(images, manifest).await.unwrap_or_default();
    }
    unproven.is_empty()
}

/// Asks the registry for `image`'s digest, with `login` or anonymously, never as this node.
pub async fn digest_with(
    images: &ImageLibrary,
    image: &Image,
    login: Option<Login>,
) -> Option<String> {
    let credentials = logins::credentials(image, login.as_ref());
    let asking = async {
        let (docker, reference) = (images.engine.connect().await.ok()?, image.reference());
        let has_login = credentials.is_some();
        let mut answer = docker.inspect_registry_image(&reference, credentials).await;
        if answer.is_err() && has_login {
            answer = docker.inspect_registry_image(&reference, None).await;
        }
        answer.ok()?.descriptor.digest
    };
    timeout(REGISTRY_TIMEOUT, asking).await.ok()?
}
