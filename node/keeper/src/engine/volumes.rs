//! The engine's named volumes.

use anyhow::Result;
use bollard::{
    Docker,
    query_parameters::{ListVolumesOptions, RemoveVolumeOptions},
};
use mesh_core::ids::NodeId;

use super::{explain, found, made_by};

/// All of them, or only those that first came to be for a task of `maker`.
pub async fn names(docker: &Docker, maker: Option<NodeId>) -> Result<Vec<String>> {
    let options = ListVolumesOptions { filters: maker.and_then(made_by) };
    let listed = docker.list_volumes(Some(options)).await.map_err(explain)?;
    Ok(listed.volumes.into_iter().flatten().map(|volume| volume.name).collect())
}

/// The engine refuses if any container has it.
pub async fn remove(docker: &Docker, name: &str) -> Result<()> {
    found(docker.remove_volume(name, None::<RemoveVolumeOptions>).await).map(drop)
}
