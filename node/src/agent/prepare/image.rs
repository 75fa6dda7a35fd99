//! Where a container's image comes from: its engine, its registry, or other nodes.

use anyhow::{Context, Result, anyhow, ensure};
use bollard::{Docker, models::ImageInspect};
use mesh_core::{
    agent::Assignment,
    catalog::view::foreign_images,
    model::{Image, ImageKey, ImagePin},
};
use mesh_engine::Unreachable;

use super::Preparation;
use crate::images::{self, in_engine};

pub async fn find_or_fetch(
    task: &Preparation,
    docker: &Docker,
    image: &Image,
) -> Result<ImageInspect> {
    let keys = image.keys(&task.node.profile.arch);
    for key in &keys {
        if let Some(present) = in_engine(docker, key).await? {
            return Ok(present);
        }
    }
    let from_peers = || fetch_image(task, docker, image, &keys);
    let by_name = async || {
        let login = task.assignment.login.as_ref();
        let found = task.host.images.ensure(docker, image, login, &task.progress).await?;
        refuse_foreign_build(task, image, &found).map(|()| found)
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
fn refuse_foreign_build(task: &Preparation, image: &Image, found: &ImageInspect) -> Result<()> {
    let (catalog, id) = (task.host.replica.catalog(), found.id.as_deref().unwrap_or_default());
    let is_pinned = match &image.pin {
        ImagePin::Local(ids) => ids.contains(id),
        _ => image.reference().contains('@'),
    };
    let Assignment { service, revision, .. } = task.assignment;
    ensure!(
        is_pinned || !foreign_images::is_foreign_build(&catalog, service, revision, id),
        "the image {} on this node belongs to another project; deploy again with your own image",
        image.name
    );
    Ok(())
}

async fn fetch_image(
    task: &Preparation,
    docker: &Docker,
    image: &Image,
    keys: &[ImageKey],
) -> Result<ImageInspect> {
    let mut result = Err(anyhow!("the image was not built for this node's architecture"));
    for key in keys {
        task.progress.send_replace(format!("fetching {}", image.name));
        let tell =
            |amount| _ = task.progress.send_replace(format!("fetching {}: {amount}", image.name));
        task.host.images.record(key.tag()).await?;
        result = images::load(&task.host.library, docker, key, tell).await;
        if result.is_ok() {
            break;
        }
    }
    result
}
