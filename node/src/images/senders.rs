//! Finding out whether a caller has an image, or may pull it.

use std::collections::BTreeSet;

use anyhow::Result;
use bollard::auth::DockerCredentials;
use mesh_core::{
    ids::Digest,
    model::{Image, ImageKey, Login},
};
use tokio::time::{Duration, timeout};

use super::ImageLibrary;

const REGISTRY_TIMEOUT: Duration = Duration::from_secs(10);

impl ImageLibrary {
    /// The blobs of an image, with its manifest. Nothing if no node has that.
    pub async fn parts_of(&self, manifest: Digest) -> Option<BTreeSet<Digest>> {
        let (_, read) = self.manifest(&ImageKey::Manifest(manifest)).await.ok()?;
        Some(read.blobs().into_iter().map(|it| it.digest).chain([manifest]).collect())
    }

    pub async fn record_sender(&self, sender: Digest, blob: Digest) -> Result<()> {
        Ok(self.in_store(move |store| store.record_sender(sender, blob)).await??)
    }

    /// Whether `sender` has lately sent each of `blobs` to this node, or has it in one of its `own` images.
    pub async fn has_all(
        &self,
        sender: Digest,
        own: BTreeSet<Digest>,
        mut blobs: BTreeSet<Digest>,
    ) -> bool {
        let manifests = own.clone();
        let looking = self.in_store(move |store| {
            blobs.retain(|it| !own.contains(it) && !store.was_sent_by(sender, *it));
            blobs
        });
        let Ok(mut unproven) = looking.await else { return false };
        for manifest in manifests {
            if unproven.is_empty() {
                break;
            }
            unproven = &unproven - &self.parts_of(manifest).await.unwrap_or_default();
        }
        unproven.is_empty()
    }

    /// The digest that `image`'s registry gives for `login` or for none. This node's own is not tried.
    pub async fn digest_with(&self, image: &Image, login: Option<Login>) -> Option<String> {
        let base = DockerCredentials {
            serveraddress: Some(image.registry().into()),
            ..DockerCredentials::default()
        };
        let credentials = login.map(|login| match login {
            Login::Password { user, password } => {
                DockerCredentials { username: Some(user), password: Some(password), ..base }
            }
            Login::Token(token) => DockerCredentials { identitytoken: Some(token), ..base },
        });
        let asking = async {
            let (docker, reference) = (self.engine.connect().await.ok()?, image.reference());
            let has_login = credentials.is_some();
            let mut answer = docker.inspect_registry_image(&reference, credentials).await;
            if answer.is_err() && has_login {
                answer = docker.inspect_registry_image(&reference, None).await;
            }
            answer.ok()?.descriptor.digest
        };
        timeout(REGISTRY_TIMEOUT, asking).await.ok()?
    }
}
