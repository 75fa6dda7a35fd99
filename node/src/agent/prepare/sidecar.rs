//! Giving a container the network and the volumes of others on its node.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use bollard::Docker;
use mesh_core::{
    agent::Assignment,
    model::{Mount, MountSource, Service, Sidecar, Task},
};
use mesh_engine::found;
use mesh_keeper::engine::{containers, request::image_volume};

use super::Preparation;
use crate::agent::image;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Adds the mounts of `volumes_from` to the task. They are read from the lenders' templates,
/// because a lender that has ended has no container left.
pub async fn with_borrowed_mounts(task: &Arc<Preparation>) -> Result<Arc<Preparation>> {
    let Some(sidecar) = task.assignment.template.sidecar().filter(|it| !it.volumes_from.is_empty())
    else {
        return Ok(task.clone());
    };
    let docker = &task.host.docker().await?;
    let mut template = (*task.assignment.template).clone();
    let (mut lenders, mut seen) = (sidecar.volumes_from.clone(), Vec::new());
    // Where two lend the same path, the one named last wins, as in Docker.
    while let Some((name, read_only)) = lenders.pop() {
        if seen.contains(&name) {
            continue;
        }
        let (service, lender) = await_task(task, &name).await;
        let theirs = service.template(lender.revision);
        let borrowed = theirs.sidecar().into_iter().flat_map(|it| &it.volumes_from);
        lenders.extend(borrowed.map(|(name, it)| (name.clone(), *it || read_only)));
        let mut mounts = theirs.mounts.clone();
        if let Some(container) = theirs.container() {
            let image = image::find_or_fetch(&task.image_user(), docker, &container.image).await?;
            let declared = image.config.and_then(|it| it.volumes).unwrap_or_default();
            let mount = |path: &String| image_volume(service.id, &service.name, lender.slot, path);
            mounts.extend(declared.iter().map(mount));
        }
        for mount in mounts.into_iter().filter(|it| sidecar.reaches_host || !it.source.is_of_host())
        {
            if template.mounts.iter().all(|it| Path::new(&it.target) != Path::new(&mount.target)) {
                template.mounts.push(borrow(task, mount, &lender, read_only));
            }
        }
        seen.push(name);
    }
    let assignment = Assignment { template: Arc::new(template), ..task.assignment.clone() };
    Ok(Arc::new(Preparation { assignment, ..Preparation::clone(task) }))
}

fn borrow(task: &Preparation, mut mount: Mount, lender: &Task, read_only: bool) -> Mount {
    if let MountSource::Volume(volume) = &mut mount.source {
        // Only the lender's image may fill a new volume.
        (volume.name, volume.no_copy) = (volume.name_at(lender.slot, &task.node), true);
    }
    Mount { read_only: mount.read_only || read_only, ..mount }
}

/// Waits for the main task to run, and returns the Docker network mode that joins it.
pub async fn shared_network(
    task: &Preparation,
    docker: &Docker,
    sidecar: &Sidecar,
) -> Result<String> {
    loop {
        let (service, lender) = await_task(task, &sidecar.of).await;
        let theirs = service.template(lender.revision);
        ensure!(
            sidecar.reaches_host || !theirs.is_on_host_network(),
            "`{}` has switched to the host's network since this revision was made; deploy this \
             service again",
            sidecar.of
        );
        let name = containers::name_of(&service.name, lender.slot, lender.id);
        if let Some(container) = found(docker.inspect_container(&name, None).await)?
            && container.state.is_some_and(|it| it.running == Some(true))
        {
            return Ok(format!("container:{}", container.id.unwrap_or_default()));
        }
        task.progress.send_replace(format!("waiting for {} to start", sidecar.of));
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn await_task(task: &Preparation, name: &str) -> (Service, Task) {
    loop {
        if let Some((service, lender)) =
            task.assignment.shared_task(&task.host.replica.catalog(), name, task.host.me)
        {
            return (service.clone(), lender.clone());
        }
        task.progress.send_replace(format!("waiting for a task of {name} on its node"));
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
