//! `start --restore-from`: the catalog of a new mesh, from a repository.

use std::{collections::BTreeMap, fs, path::Path, sync::Arc};

use anyhow::{Context, Result};
use mesh_api::Failure;
use mesh_cli::flags;
use mesh_core::{
    catalog::{BackupTarget, Catalog, view::backups},
    ids::MeshId,
    model::{DEFAULT_BACKUP_SCHEDULE, Profile},
};
use mesh_os::{clock, data_dir::DataDir};
use mesh_restic::{Repository, secrets};

use super::{
    catalog::{CATALOG_FILE, IMAGES},
    file,
};

/// Puts the policy modules and the images into `data`. `mesh` is the start of the old mesh's id.
pub async fn fetch(
    url: &str,
    password_file: &Path,
    mesh: Option<&str>,
    data: &DataDir,
    founder: Profile,
) -> Result<Catalog> {
    let variables = std::env::vars_os()
        .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let mut target = BackupTarget {
        url: flags::repository(url).map_err(anyhow::Error::msg)?,
        password: flags::secret_text(password_file)?,
        environment: BTreeMap::from_iter(
            variables.filter(|(name, _)| secrets::is_storage_variable(name)),
        ),
        schedule: DEFAULT_BACKUP_SCHEDULE.into(),
    };
    let repository = Repository::new(Arc::new(target.clone()), data.restic_cache());
    let all = repository.list().await?;
    let backup = backups::catalog_to_restore(&all, mesh).map_err(Failure::from)?;
    tracing::info!(
        "fetching the catalog of mesh {}, as of {} ({})",
        backup.mesh,
        backup.at,
        backup.size
    );

    // Beside the store of images, so that they need only be renamed.
    let scratch = tempfile::tempdir_in(data.path())?;
    repository.restore(backup, scratch.path(), false, &|_| {}).await?;
    let root = scratch.path().join(mesh_restic::directory_of(backup));
    let old = file::unpack(&root.join(CATALOG_FILE), None, data)?;
    for entry in fs::read_dir(root.join(IMAGES)).context("the backup has no images")? {
        let entry = entry?;
        fs::rename(entry.path(), data.layers().join(entry.file_name()))?;
    }
    rustix::fs::syncfs(fs::File::open(data.layers())?)?;

    if let Some(stored) = &old.backups.target {
        target.schedule.clone_from(&stored.schedule);
        // Such as a proxy. The keys that have just worked replace the old ones.
        let others =
            stored.environment.iter().filter(|(name, _)| !secrets::is_storage_variable(name));
        target.environment.extend(others.map(|(name, value)| (name.clone(), value.clone())));
    }
    let awaited =
        backups::awaited_after_rebuild(&old, &backups::own_backups(&old, all, clock::wall()));
    Ok(old.recovered(MeshId(rand::random()), founder, clock::wall()).rebuilt(target, awaited))
}
