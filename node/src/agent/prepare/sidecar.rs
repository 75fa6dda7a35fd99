//! Giving a container the network and the volumes of others on its node.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use bollard::Docker;
use mesh_core::{
    agent::Assignment,
    model::{Mount, MountSource, Service, Sidecar, Task},
};
use mesh_keeper::engine::{containers, explain, found, request::image_volume};
use tokio::sync::watch;

use super::Preparation;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

impl Preparation {
    /// The same task, with the mounts that it borrows as its own. They are read from the lenders'
    /// templates, since a lender that has ended has no container left.
    pub(super) async fn with_borrowed_mounts(
        self: &Arc<Self>,
        progress: &watch::Sender<String>,
    ) -> Result<Arc<Self>> {
        let Some(sidecar) =
            self.assignment.template.sidecar().filter(|it| !it.volumes_from.is_empty())
        else {
            return Ok(self.clone());
        };
        let (docker, mut template) = (
            &self.host.engine.connect().await.map_err(explain)?,
            (*self.assignment.template).clone(),
        );
        let (mut lenders, mut seen) = (sidecar.volumes_from.clone(), Vec::new());
        // Where two lend the same path, the one named last wins, as in Docker.
        while let Some((name, read_only)) = lenders.pop() {
            if seen.contains(&name) {
                continue;
            }
            let (service, task) = self.await_task(&name, progress).await;
            let its = service.template(task.revision);
            lenders.extend(
                its.sidecar()
                    .iter()
                    .flat_map(|it| &it.volumes_from)
                    .map(|(name, it)| (name.clone(), *it || read_only)),
            );
            let mut mounts = its.mounts.clone();
            if let Some(container) = its.container() {
                let declared = self
                    .image(docker, &container.image, progress)
                    .await?
                    .config
                    .and_then(|it| it.volumes);
                mounts.extend(
                    declared
                        .iter()
                        .flatten()
                        .map(|path| image_volume(service.id, &service.name, task.slot, path)),
                );
            }
            for mount in
                mounts.into_iter().filter(|it| sidecar.reaches_host || !it.source.is_of_host())
            {
                if template
                    .mounts
                    .iter()
                    .all(|it| Path::new(&it.target) != Path::new(&mount.target))
                {
                    template.mounts.push(self.borrow(mount, &task, read_only));
                }
            }
            seen.push(name);
        }
        let assignment = Assignment { template: Arc::new(template), ..self.assignment.clone() };
        Ok(Arc::new(Self {
            host: self.host.clone(),
            assignment,
            has_terminal: self.has_terminal,
            node: self.node.clone(),
        }))
    }

    fn borrow(&self, mut mount: Mount, lender: &Task, read_only: bool) -> Mount {
        if let MountSource::Volume(volume) = &mut mount.source {
            // Only the lender's image may fill a new volume.
            (volume.name, volume.no_copy) = (volume.name_at(lender.slot, &self.node), true);
        }
        Mount { read_only: mount.read_only || read_only, ..mount }
    }

    /// The engine's word for the network of its main task, once that runs.
    pub(super) async fn shared_network(
        &self,
        docker: &Docker,
        sidecar: &Sidecar,
        progress: &watch::Sender<String>,
    ) -> Result<String> {
        loop {
            let (service, task) = self.await_task(&sidecar.of, progress).await;
            let its = service.template(task.revision);
            ensure!(
                sidecar.reaches_host || !its.is_on_host_network(),
                "`{}` has been given the host's network since this revision was made; deploy this service again",
                sidecar.of
            );
            let name = containers::name_of(&service.name, task.slot, task.id);
            if let Some(container) = found(docker.inspect_container(&name, None).await)?
                && container.state.is_some_and(|it| it.running == Some(true))
            {
                return Ok(format!("container:{}", container.id.unwrap_or_default()));
            }
            progress.send_replace(format!("waiting for {} to start", sidecar.of));
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn await_task(&self, name: &str, progress: &watch::Sender<String>) -> (Service, Task) {
        loop {
            if let Some((service, task)) =
                self.assignment.shared_task(&self.host.replica.catalog(), name, self.host.me)
            {
                return (service.clone(), task.clone());
            }
            progress.send_replace(format!("waiting for a task of {name} on its node"));
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
