//! Finding and removing this node's own containers, and no others.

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
};

use super::{explain, found, made_by};

pub const TASK_LABEL: &str = "meshnode.task";

pub fn name(assignment: &Assignment) -> String {
    name_of(&assignment.name, assignment.slot, assignment.task)
}

pub fn name_of(service: &ServiceName, slot: SlotNo, task: TaskId) -> String {
    format!("{}_{}.{slot}.{task}", service.project, service.name)
}

/// Each with its task.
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

/// Kills it if need be. Its volumes stay.
pub async fn remove(docker: &Docker, id: &str) -> Result<()> {
    let options = RemoveContainerOptions { force: true, v: false, link: false };
    found(docker.remove_container(id, Some(options)).await).map(drop)
}

/// The same, with the volumes that the engine made for it alone.
pub async fn remove_one_off(docker: &Docker, id: &str) -> Result<()> {
    let options = RemoveContainerOptions { force: true, v: true, link: false };
    found(docker.remove_container(id, Some(options)).await).map(drop)
}

pub async fn has_file(docker: &Docker, id: &str, path: String) -> Result<bool> {
    let answer =
        docker.get_container_archive_info(id, Some(ContainerArchiveInfoOptions { path })).await;
    found(answer).map(|file| file.is_some())
}
