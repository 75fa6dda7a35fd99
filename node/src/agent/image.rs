//! Where a container's image comes from: its engine, its registry, or other nodes.

use anyhow::{Context, Result, anyhow, ensure};
use bollard::{Docker, models::ImageInspect};
use mesh_core::{
    catalog::{Catalog, view::foreign_images},
    ids::{RevisionNo, ServiceId},
    model::{Image, ImageKey, ImagePin, Login},
};
use mesh_engine::Unreachable;
use tokio::sync::watch;

use super::host::Host;
use crate::images::{self, in_engine};

/// What needs an image.
pub struct User<'a> {
    pub host: &'a Host,
    pub service: ServiceId,
    pub revision: RevisionNo,
    pub login: Option<&'a Login>,
    /// Completes "the task is …".
    pub progress: &'a watch::Sender<String>,
}

/// Gets the images of revisions that may soon run here, so that no outage waits for a pull.
pub async fn fetch_ahead(
    host: &Host,
    catalog: &Catalog,
    revisions: &[(ServiceId, RevisionNo)],
) -> Result<()> {
    for &(id, revision) in revisions {
        let (service, progress) = (&catalog.services[&id], &watch::Sender::default());
        let Some(container) = service.template(revision).container() else { continue };
        let login = service.logins.get(container.image.registry());
        let user = User { host, service: id, revision, login, progress };
        let found = find_or_fetch(&user, &host.docker().await?, &container.image).await;
        found.with_context(|| format!("cannot get the image of {}", service.name))?;
    }
    Ok(())
}

pub async fn find_or_fetch(
    user: &User<'_>,
    docker: &Docker,
    image: &Image,
) -> Result<ImageInspect> {
    let node = user.host.node().context("this node is not a member of the mesh")?;
    let keys = image.keys(&node.profile.arch);
    for key in &keys {
        if let Some(present) = in_engine(docker, key).await? {
            return Ok(present);
        }
    }
    let from_peers = || fetch_image(user, docker, image, &keys);
    let by_name = async || {
        let found = user.host.images.ensure(docker, image, user.login, user.progress).await?;
        refuse_foreign_build(user, image, &found).map(|()| found)
    };
    match image.pin {
        ImagePin::Stored(_) => from_peers().await.with_context(|| {
            format!(
                "cannot get the image {}; if it is lost, deploy it again from where it was built",
                image.name
            )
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

/// A tag may have been reused for another project's build since the deploy was checked.
fn refuse_foreign_build(user: &User, image: &Image, found: &ImageInspect) -> Result<()> {
    let (catalog, id) = (user.host.replica.catalog(), found.id.as_deref().unwrap_or_default());
    let is_pinned = match &image.pin {
        ImagePin::Local(ids) => ids.contains(id),
        _ => image.reference().contains('@'),
    };
    let User { service, revision, .. } = *user;
    ensure!(
        is_pinned || !foreign_images::is_foreign_build(&catalog, service, revision, id),
        "the image {} on this node belongs to another project; deploy again with your own image",
        image.name
    );
    Ok(())
}

async fn fetch_image(
    user: &User<'_>,
    docker: &Docker,
    image: &Image,
    keys: &[ImageKey],
) -> Result<ImageInspect> {
    let mut result = Err(anyhow!("the image was not built for this node's architecture"));
    for key in keys {
        user.progress.send_replace(format!("fetching {}", image.name));
        let tell =
            |amount| _ = user.progress.send_replace(format!("fetching {}: {amount}", image.name));
        user.host.images.record(key.tag()).await?;
        result = images::load(&user.host.library, docker, key, tell).await;
        if result.is_ok() {
            break;
        }
    }
    result
}
