//! Finding and removing this node's own containers, and no others.

use std::collections::BTreeSet;

use anyhow::Result;
use bollard::{
    Docker,
    models::ContainerSummary,
    query_parameters::{
        ContainerArchiveInfoOptions, ListContainersOptions, RemoveContainerOptions,
    },
};
use mesh_core::{
    agent::Assignment,
    ids::{NodeId, ServiceName, SlotNo, TaskId},
    model::{MAX_IMAGE_VOLUME_PATH_BYTES, MAX_IMAGE_VOLUMES, NamedVolume},
};
use mesh_engine::{explain, found};

use super::made_by;

pub const TASK_LABEL: &str = "meshnode.task";

pub fn name(assignment: &Assignment) -> String {
    name_of(&assignment.name, assignment.slot, assignment.task)
}

pub fn name_of(service: &ServiceName, slot: SlotNo, task: TaskId) -> String {
    format!("{}_{}.{slot}.{task}", service.project, service.name)
}

/// The ids of this node's containers, each with its task.
pub async fn own(docker: &Docker, node: NodeId) -> Result<Vec<(TaskId, String)>> {
    let options = ListContainersOptions {
        all: true,
        filters: made_by(node),
        ..ListContainersOptions::default()
    };
    let identify = |container: ContainerSummary| {
        let task = container.labels?.remove(TASK_LABEL)?;
        // Labels alone prove nothing: `docker commit` passes them on to other people's containers.
        let is_named_for_it =
            container.names?.iter().any(|name| name.ends_with(&format!(".{task}")));
        task.parse().ok().zip(container.id).filter(|_| is_named_for_it)
    };
    let listed = docker.list_containers(Some(options)).await.map_err(explain)?;
    Ok(listed.into_iter().filter_map(identify).collect())
}

/// The paths at which a task's container has a volume that only its image declares.
pub async fn image_volumes(
    docker: &Docker,
    id: &str,
    task: &Assignment,
) -> Result<BTreeSet<String>> {
    let container = found(docker.inspect_container(id, None).await)?.unwrap_or_default();
    let mounted =
        BTreeSet::from_iter(container.mounts.into_iter().flatten().filter_map(|it| it.name));
    let is_mounted = |path: &String| {
        path.len() <= MAX_IMAGE_VOLUME_PATH_BYTES
            && mounted
                .contains(&NamedVolume::of_image(task.service, &task.name, path).name_in(task.slot))
    };
    let declared = container.config.and_then(|it| it.volumes).unwrap_or_default();
    let paths = BTreeSet::from_iter(declared.into_iter().filter(is_mounted));
    Ok(paths.into_iter().take(MAX_IMAGE_VOLUMES).collect())
}

/// The name of a running container that can write to `volume` and is not a task.
pub async fn foreign_writer(docker: &Docker, volume: &str) -> Result<Option<String>> {
    let filters = Some([("volume".to_owned(), vec![volume.to_owned()])].into());
    let options = ListContainersOptions { filters, ..ListContainersOptions::default() };
    let writes = |it: &ContainerSummary| {
        let mut mounts = it.mounts.iter().flatten();
        it.labels.as_ref().is_none_or(|labels| !labels.contains_key(TASK_LABEL))
            && mounts.any(|it| it.name.as_deref() == Some(volume) && it.rw == Some(true))
    };
    let listed = docker.list_containers(Some(options)).await.map_err(explain)?;
    let name = listed.into_iter().find(writes).and_then(|it| it.names?.pop().or(it.id));
    Ok(name.map(|it| it.trim_start_matches('/').into()))
}

/// Kills the container if necessary. Its volumes stay.
pub async fn remove(docker: &Docker, id: &str) -> Result<()> {
    let options = RemoveContainerOptions { force: true, v: false, link: false };
    found(docker.remove_container(id, Some(options)).await).map(drop)
}

/// Like [`remove`], but also removes the container's anonymous volumes.
pub async fn remove_one_off(docker: &Docker, id: &str) -> Result<()> {
    let options = RemoveContainerOptions { force: true, v: true, link: false };
    found(docker.remove_container(id, Some(options)).await).map(drop)
}

pub async fn has_file(docker: &Docker, id: &str, path: String) -> Result<bool> {
    let answer =
        docker.get_container_archive_info(id, Some(ContainerArchiveInfoOptions { path })).await;
    found(answer).map(|file| file.is_some())
}
