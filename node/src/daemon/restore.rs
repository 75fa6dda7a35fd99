//! Creating a mesh from a backup: `--restore` and `--restore-from`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use mesh_core::{catalog::Catalog, ids::MeshId, model::Profile, text};
use mesh_engine::Engine;
use mesh_os::{
    clock,
    data_dir::{DataDir, write_durably},
};
use mesh_restic::secrets::public_url;

use super::options::Options;
use crate::{
    backup::{file, rebuild},
    catalog::{self, store::Store},
    images,
};

/// A file in the data directory, which names the backup that the mesh was created from.
const RESTORED_FROM: &str = "restored-from";

pub enum Source {
    File(PathBuf),
    Repository(String),
}

impl Source {
    /// It has no password in it.
    fn name(&self) -> PathBuf {
        match self {
            Self::File(path) => path.clone(),
            Self::Repository(url) => public_url(url).into(),
        }
    }
}

/// What to restore from, if anything.
pub fn due(options: &Options, data: &DataDir, has_mesh: bool) -> Result<Option<Source>> {
    let (flag, source) = match (&options.restore, &options.restore_from) {
        (Some(path), _) => ("--restore", Source::File(path.clone())),
        (_, Some(url)) => ("--restore-from", Source::Repository(url.clone())),
        _ => return Ok(None),
    };
    if !has_mesh {
        return Ok(Some(source));
    }
    // A unit or a script passes the same flags at every start, even after the restore is done.
    let (name, recorded) = (source.name(), std::fs::read(data.path().join(RESTORED_FROM)));
    ensure!(
        recorded.is_ok_and(|it| it == name.as_os_str().as_encoded_bytes()),
        "{} already holds a mesh; restore into an empty data directory",
        data.path().display()
    );
    tracing::warn!(
        "{flag} is ignored, because this node was already restored from {}; to restore it again, \
         start with an empty data directory",
        name.display()
    );
    Ok(None)
}

pub async fn found(
    source: &Source,
    options: &Options,
    data: &DataDir,
    store: &Store,
    founder: &Profile,
    engine: &Engine,
) -> Result<()> {
    let (name, key_file) = (source.name(), options.restore_key_file.as_deref());
    let catalog = match source {
        Source::File(path) => file::unpack(path, key_file, data)?.recovered(
            MeshId(rand::random()),
            founder.clone(),
            clock::wall(),
        ),
        Source::Repository(url) => {
            let password =
                key_file.context("give the repository's password with --restore-key-file")?;
            let fetching = rebuild::fetch(
                url,
                password,
                options.restore_mesh.as_deref(),
                data,
                founder.clone(),
            );
            fetching.await.with_context(|| format!("cannot restore from {}", name.display()))?
        }
    };
    write_durably(&data.path().join(RESTORED_FROM), name.as_os_str().as_encoded_bytes())?;
    catalog::found(store, &catalog, founder.id()).await?;
    tracing::info!("restored {} as mesh {}", name.display(), catalog.mesh);
    match source {
        Source::File(_) => warn_of_missing_images(&catalog, engine, founder).await,
        Source::Repository(_) if catalog.backups.awaited.is_empty() => {}
        Source::Repository(_) => tracing::info!(
            "the tasks of {} wait for their data; join any other hosts, and then run `meshnode \
             volume restore --lost`",
            text::list(catalog.backups.awaited.iter().map(|(key, _)| key))
        ),
    }
    Ok(())
}

async fn warn_of_missing_images(catalog: &Catalog, engine: &Engine, founder: &Profile) {
    for (service, image) in images::missing_from(catalog, engine, &founder.arch).await {
        tracing::warn!(
            "the image {image} of {service} is missing, because backup files do not include \
             images. Join a node that has it, or deploy it again from where it was built"
        );
    }
}
