//! The engine's named volumes.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, Result, ensure};
use bollard::{
    Docker,
    models::VolumeCreateRequest,
    query_parameters::{ListVolumesOptions, RemoveVolumeOptions},
};
use mesh_core::ids::NodeId;
use mesh_engine::{explain, found};

use super::{OWNER_LABEL, made_by};

/// All volumes, or only those that were created for a task of `maker`.
pub async fn names(docker: &Docker, maker: Option<NodeId>) -> Result<Vec<String>> {
    let options = ListVolumesOptions { filters: maker.and_then(made_by) };
    let listed = docker.list_volumes(Some(options)).await.map_err(explain)?;
    Ok(listed.volumes.into_iter().flatten().map(|volume| volume.name).collect())
}

/// The engine refuses if any container uses the volume.
pub async fn remove(docker: &Docker, name: &str) -> Result<()> {
    found(docker.remove_volume(name, None::<RemoveVolumeOptions>).await).map(drop)
}

pub async fn create(
    docker: &Docker,
    name: &str,
    maker: NodeId,
    labels: BTreeMap<String, String>,
) -> Result<()> {
    let labels = labels.into_iter().chain([(OWNER_LABEL.into(), maker.to_string())]).collect();
    let request =
        VolumeCreateRequest { name: Some(name.into()), labels: Some(labels), ..Default::default() };
    docker.create_volume(request).await.map(drop).map_err(explain)
}

/// Where a volume's files are on this host.
pub async fn directory(docker: &Docker, name: &str) -> Result<Option<PathBuf>> {
    let Some(volume) = found(docker.inspect_volume(name).await)? else { return Ok(None) };
    ensure!(
        volume.driver == "local" && volume.options.is_empty(),
        "volume {name} has a driver or options, so its data is not in a local Docker directory"
    );
    readable(volume.mountpoint.into()).map(Some)
}

/// The directory that holds all volumes.
pub async fn root(docker: &Docker) -> Result<PathBuf> {
    let root = docker.info().await.map_err(explain)?.docker_root_dir.unwrap_or_default();
    readable(PathBuf::from(root).join("volumes"))
}

fn readable(path: PathBuf) -> Result<PathBuf> {
    let listed = std::fs::read_dir(&path);
    listed.with_context(|| {
        format!(
            "cannot read {}; meshnode must run as root, on the Docker engine's host",
            path.display()
        )
    })?;
    Ok(path)
}
