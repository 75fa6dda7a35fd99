//! Exporting an image as `docker save` does. This works with any engine, but reads every layer.

use std::{
    collections::BTreeMap,
    io::{BufReader, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use bollard::Docker;
use futures::TryStreamExt;
use mesh_core::ids::Digest;
use mesh_engine::explain;
use tar::EntryType;

use crate::{
    TRANSFER_TIMEOUT,
    manifest::{ArchivedImage, Manifest},
    store::Store,
    stream::read_by,
};

/// Returns the digest of the image's manifest.
pub async fn save(docker: &Docker, image: &str, store: &Store) -> Result<Digest> {
    let (docker, store) = (docker.clone().with_timeout(TRANSFER_TIMEOUT), store.clone());
    read_by(docker.export_image(image).map_err(explain), move |archive| unpack(archive, &store))
        .await
}

/// Stages every file, because `manifest.json`, which lists those to keep, may come last.
pub(crate) fn unpack(archive: impl Read, store: &Store) -> Result<Digest> {
    let (mut blobs, mut staged) = (BTreeMap::new(), BTreeMap::new());
    let (mut links, mut images) = (BTreeMap::new(), Vec::<ArchivedImage>::new());
    for entry in tar::Archive::new(BufReader::with_capacity(1 << 16, archive)).entries()? {
        let entry = entry?;
        let (path, size) = (entry.path()?.into_owned(), entry.size());
        match entry.header().entry_type() {
            EntryType::Regular if path == Path::new("manifest.json") => {
                images = serde_json::from_reader(entry)?
            }
            EntryType::Regular => {
                let (blob, file) = store.stage(entry, size)?;
                blobs.insert(path, blob);
                staged.insert(blob.digest, file);
            }
            // A layer that the image has twice, as `../ID/layer.tar`.
            EntryType::Symlink => {
                links.extend(
                    entry
                        .link_name()?
                        .and_then(|it| Some((path, it.strip_prefix("..").ok()?.to_owned()))),
                );
            }
            _ => {}
        }
    }
    let mut keep = |path: &String| {
        let path = PathBuf::from(path);
        let blob = *blobs
            .get(links.get(&path).unwrap_or(&path))
            .with_context(|| format!("the engine left out {}", path.display()))?;
        staged
            .remove(&blob.digest)
            .map_or(Ok(()), |file| store.keep(blob.digest, file))
            .map(|()| blob)
    };
    let image = images.first().context("the engine's archive has no image")?;
    let layers: Vec<_> = image.layers.iter().flatten().map(&mut keep).collect::<Result<_>>()?;
    Ok(store.put(&Manifest::write(keep(&image.config)?, &layers))?)
}
