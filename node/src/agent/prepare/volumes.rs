//! Making sure that a task finds its local volumes as the last one left them.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use mesh_core::model::{MountSource, Reschedule};
use tokio::sync::watch;

use super::Preparation;
use crate::agent::volumes::{
    Store,
    notes::{self, Note},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

impl Preparation {
    fn volume_names(&self) -> Vec<String> {
        let (template, slot) = (&self.assignment.template, self.assignment.slot);
        // A one-off task has its own volumes where only the image declares them.
        let template =
            if *self.assignment.is_one_off { &template.as_deployed() } else { &**template };
        template.local_volumes().map(|it| it.name_at(slot, &self.node)).collect()
    }

    pub(super) async fn check_volumes(&self, progress: &watch::Sender<String>) -> Result<()> {
        let (names, catalog) = (self.volume_names(), self.host.replica.catalog());
        if names.is_empty() {
            return Ok(());
        }
        let store = Store::open(&self.host, self.assignment.template.container().is_some()).await?;
        let settings = catalog.services.get(&self.assignment.service).map(|it| &it.settings);
        let takes_any_copy = settings.is_some_and(|it| it.reschedule == Reschedule::Always);
        let node = self.node.name();
        for name in names {
            let is_home =
                catalog.volumes.0.get(&name).is_some_and(|it| it.home == Some(self.host.me));
            match Note::of(&self.host.data, &name) {
                None => {
                    let concurrent =
                        settings.iter().flat_map(|it| &*it.concurrent).collect::<Vec<_>>();
                    if self.writes_alone(&name, &concurrent) {
                        await_foreign_writers(&store, &name, progress).await?;
                    }
                }
                Some(_) if takes_any_copy => {}
                Some(Note::LeftBehind) if is_home => bail!(
                    "the copy of volume {name} on {node} is out of date, as the volume has moved to another \
                     node since; choose a copy with `meshnode volume use {name} NODE`"
                ),
                Some(Note::InUse) if !store.exists(&name).await? => bail!(
                    "volume {name} has had data on {node}, and is no longer there; put it back, import it, \
                     or start empty with `meshnode volume use {name} {node} --empty`"
                ),
                Some(_) => {}
            }
        }
        Ok(())
    }

    fn writes_alone(&self, name: &str, concurrent: &[&String]) -> bool {
        let mounts = self.assignment.template.mounts.iter();
        mounts.filter(|it| !it.read_only && !concurrent.contains(&&it.target)).any(|it| {
            matches!(&it.source, MountSource::Volume(it) if it.name_at(self.assignment.slot, &self.node) == name)
        })
    }

    /// Of those that exist: a new revision may list one that its image turns out not to declare.
    pub(super) async fn note_volumes(&self) -> Result<()> {
        let is_news = |name: &String| Note::of(&self.host.data, name) != Some(Note::InUse);
        for name in self.volume_names().into_iter().filter(is_news) {
            let store =
                Store::open(&self.host, self.assignment.template.container().is_some()).await?;
            if store.exists(&name).await? {
                notes::set(&self.host.data, &name, Some(Note::InUse))
                    .with_context(|| format!("cannot note that volume {name} is in use"))?;
            }
        }
        Ok(())
    }
}

/// A volume that is new to the mesh may still be open in the Compose or Swarm container that it is from.
async fn await_foreign_writers(
    store: &Store,
    name: &str,
    progress: &watch::Sender<String>,
) -> Result<()> {
    while let Some(container) = store.foreign_writer(name).await? {
        progress.send_replace(format!(
            "waiting for the container {container} to stop, as that still writes to volume {name}"
        ));
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
