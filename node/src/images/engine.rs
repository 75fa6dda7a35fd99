//! Looking images up in this node's container engine.

use std::collections::BTreeSet;

use anyhow::Result;
use bollard::{Docker, models::ImageInspect};
use mesh_core::{
    catalog::{Catalog, view},
    ids::ServiceName,
    model::{ImageKey, ImagePin, image_architecture},
};
use mesh_engine::{Engine, found};
use tokio::time::timeout;

use super::ANSWER_TIMEOUT;

/// Finds an image by the tag that the mesh gave it, or else by the key's own reference.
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

/// After a restore from a backup: the images that are in no registry and not in `engine` either.
pub async fn missing_from(
    catalog: &Catalog,
    engine: &Engine,
    architecture: &str,
) -> BTreeSet<(ServiceName, String)> {
    let docker = timeout(ANSWER_TIMEOUT, engine.connect()).await.ok().and_then(Result::ok);
    let mut missing = BTreeSet::new();
    for (service, image) in view::images::kept_images(catalog) {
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
