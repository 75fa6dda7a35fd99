//! Keeps each image that no registry has on enough nodes.

use std::collections::BTreeMap;

use anyhow::Context;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::{
        Catalog,
        view::images::{IMAGE_COPIES, image_holders, images_without_registry},
    },
    ids::{NodeId, ServiceName},
    model::{ImageKey, ImagePin, ServiceSpec},
    text,
};

use super::IMAGES_AT_ONCE;
use crate::images::ImageLibrary;

/// Copies the uploaded images of `specs`. Also tries to copy the `scarce` ones, which only one
/// container engine has. Returns warnings.
pub async fn before_deploy(
    images: &ImageLibrary,
    catalog: &Catalog,
    specs: &[ServiceSpec],
    scarce: &BTreeMap<String, ImageKey>,
) -> Result<Vec<String>, Failure> {
    let mut copies = Vec::new();
    for (spec, container) in specs.iter().filter_map(|it| Some((it, it.template.container()?))) {
        let name = &container.image.name;
        let keys = match &container.image.pin {
            ImagePin::Stored(stored) => {
                stored.values().map(|it| ImageKey::Manifest(it.manifest)).collect()
            }
            _ => Vec::from_iter(scarce.get(name).cloned()),
        };
        let copy = |key| replicate(images, catalog, &spec.name, name, key).boxed();
        copies.extend(keys.into_iter().map(copy));
    }
    let warnings: Vec<_> =
        stream::iter(copies).buffer_unordered(IMAGES_AT_ONCE).try_collect().await?;
    Ok(warnings.into_iter().flatten().collect())
}

/// Copies each image that would leave with `node` to a node that stays.
pub async fn keep_without(
    images: &ImageLibrary,
    catalog: &Catalog,
    node: NodeId,
) -> anyhow::Result<()> {
    let stays = |id: &NodeId| *id != node && catalog.nodes[id].removal.is_none();
    let keep = async |(key, service): (ImageKey, &ServiceName)| {
        let staying = Vec::from_iter(image_holders(catalog, service).into_iter().filter(stays));
        if staying.is_empty() {
            return Ok(());
        }
        let kept = images.keep_on_one_of(&key, &staying).await;
        kept.with_context(|| format!("no other node has an image of {service}, or can get it"))
    };
    let each = images_without_registry(catalog).into_iter().map(|it| keep(it).boxed());
    stream::iter(Vec::from_iter(each)).buffer_unordered(IMAGES_AT_ONCE).try_collect().await
}

async fn replicate(
    images: &ImageLibrary,
    catalog: &Catalog,
    service: &ServiceName,
    name: &str,
    key: ImageKey,
) -> Result<Option<String>, Failure> {
    let holders = image_holders(catalog, service);
    let count = holders.len().clamp(1, IMAGE_COPIES);
    let is_uploaded = matches!(key, ImageKey::Manifest(_));
    if !is_uploaded && count < IMAGE_COPIES {
        return Ok(None);
    }
    match images.spread(&key, &holders, count).await {
        Ok(()) if count >= catalog.nodes.len().min(IMAGE_COPIES) => Ok(None),
        Ok(()) => Ok(Some(format!("{name} is on only one node, until another is back"))),
        Err(error) if is_uploaded => Err(FailureKind::Refused.because(format!(
            "cannot put {name} on {}: {error:#}. Nothing was changed; fix the cause, and deploy \
             again",
            text::count(count, "node")
        ))),
        Err(error) => {
            Ok(Some(format!("{name} is on only one node, and could not be copied: {error:#}")))
        }
    }
}
