//! Where a container's image comes from: its engine, its registry, or other nodes.

use anyhow::{Context, Result, anyhow, ensure};
use bollard::{Docker, models::ImageInspect};
use mesh_core::model::{Image, ImageKey, ImagePin};
use mesh_keeper::engine::Unreachable;
use tokio::sync::watch;

use super::Preparation;
use crate::images::in_engine;

impl Preparation {
    pub(super) async fn image(
        &self,
        docker: &Docker,
        image: &Image,
        progress: &watch::Sender<String>,
    ) -> Result<ImageInspect> {
        let keys = image.keys(&self.node.profile.arch);
        for key in &keys {
            if let Some(present) = in_engine(docker, key).await? {
                return Ok(present);
            }
        }
        let from_peers = || self.fetch_image(docker, image, &keys, progress);
        let by_name = async || {
            let login = self.assignment.login.as_ref();
            let found = self.host.images.ensure(docker, image, login, progress).await?;
            self.refuse_foreign_build(image, &found).map(|()| found)
        };
        match image.pin {
            ImagePin::Stored(_) => from_peers().await.with_context(|| {
                format!("cannot get the image {}; if it is lost, deploy it again from where it was built", image.name)
            }),
            ImagePin::Local(_) => match from_peers().await {
                Err(error) if !error.is::<Unreachable>() => by_name().await,
                fetched => fetched,
            },
            ImagePin::Digest(_) | ImagePin::Unknown => match by_name().await {
                Err(error) if !error.is::<Unreachable>() => from_peers().await.map_err(|_| error),
                pulled => pulled,
            },
        }
    }

    /// A tag may have come to stand for another project's build since the deploy was checked.
    fn refuse_foreign_build(&self, image: &Image, found: &ImageInspect) -> Result<()> {
        let (catalog, id) = (self.host.replica.catalog(), found.id.as_deref().unwrap_or_default());
        let is_pinned = match &image.pin {
            ImagePin::Local(ids) => ids.contains(id),
            _ => image.reference().contains('@'),
        };
        ensure!(
            is_pinned
                || !catalog.is_foreign_build(self.assignment.service, self.assignment.revision, id),
            "the image {} on this node is another project's; deploy again with an image of your own",
            image.name
        );
        Ok(())
    }

    async fn fetch_image(
        &self,
        docker: &Docker,
        image: &Image,
        keys: &[ImageKey],
        progress: &watch::Sender<String>,
    ) -> Result<ImageInspect> {
        let mut result = Err(anyhow!("it was not built for this node's architecture"));
        for key in keys {
            progress.send_replace(format!("fetching {}", image.name));
            let tell =
                |amount| _ = progress.send_replace(format!("fetching {}: {amount}", image.name));
            self.host.images.record(key.tag()).await?;
            result = crate::images::load(&self.host.library, docker, key, tell).await;
            if result.is_ok() {
                break;
            }
        }
        result
    }
}
