//! Making sure that a task finds its local volumes as the last one left them.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use mesh_core::{catalog::state, model::MountSource, policy::Reschedule};

use super::Preparation;
use crate::agent::volumes::{
    Store,
    notes::{self, Note},
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

fn volume_names(task: &Preparation) -> Vec<String> {
    let (template, slot) = (&task.assignment.template, task.assignment.slot);
    // A one-off task has its own volumes where only the image declares them.
    let template = if *task.assignment.is_one_off { &template.as_deployed() } else { &**template };
    template.local_volumes().map(|it| it.name_at(slot, &task.node)).collect()
}

pub async fn check(task: &Preparation) -> Result<()> {
    let (names, catalog) = (volume_names(task), task.host.replica.catalog());
    let is_mounted = |key: &String| {
        names.contains(key)
            || key.starts_with('/') && state::mounts_host_path(&task.assignment.template, key)
    };
    task.host.pending_restore.until_settled(is_mounted).await;
    if names.is_empty() {
        return Ok(());
    }
    let store = Store::open(&task.host, task.assignment.template.container().is_some()).await?;
    let settings = catalog.services.get(&task.assignment.service).map(|it| &it.settings);
    // A replica's position shows whether its copy is empty or old, and it then catches up.
    let takes_any_copy = settings.is_some_and(|it| it.reschedule == Reschedule::Always)
        || task.assignment.duty.as_ref().is_some_and(|it| !it.is_primary);
    let node = task.node.name();
    for name in names {
        let is_home = catalog.volumes.0.get(&name).is_some_and(|it| it.home == Some(task.host.me));
        match Note::of(&task.host.data, &name) {
            None => {
                let concurrent = settings.iter().flat_map(|it| &*it.concurrent).collect::<Vec<_>>();
                if writes_alone(task, &name, &concurrent) {
                    await_foreign_writers(task, &store, &name).await?;
                }
            }
            Some(_) if takes_any_copy => {}
            Some(Note::LeftBehind) if is_home => bail!(
                "the copy of volume {name} on {node} is out of date, because the volume has since \
                 moved to another node; choose a copy with `meshnode volume use {name} NODE`"
            ),
            Some(Note::InUse) if !store.exists(&name).await? => bail!(
                "volume {name} had data on {node}, and is no longer there; put it back, import \
                 it, or start empty with `meshnode volume use {name} {node} --empty`"
            ),
            Some(_) => {}
        }
    }
    Ok(())
}

fn writes_alone(task: &Preparation, name: &str, concurrent: &[&String]) -> bool {
    let mounts = task.assignment.template.mounts.iter();
    mounts.filter(|it| !it.read_only && !concurrent.contains(&&it.target)).any(|it| {
        let MountSource::Volume(volume) = &it.source else { return false };
        volume.name_at(task.assignment.slot, &task.node) == name
    })
}

/// Marks only existing volumes: a revision may list one that its image turns out not to declare.
pub async fn mark_in_use(task: &Preparation) -> Result<()> {
    let is_news = |name: &String| Note::of(&task.host.data, name) != Some(Note::InUse);
    for name in volume_names(task).into_iter().filter(is_news) {
        let store = Store::open(&task.host, task.assignment.template.container().is_some()).await?;
        if store.exists(&name).await? {
            notes::set(&task.host.data, &name, Some(Note::InUse))
                .with_context(|| format!("cannot record that volume {name} is in use"))?;
        }
    }
    Ok(())
}

/// A volume that is new to the mesh may still be open in its original Compose or Swarm container.
async fn await_foreign_writers(task: &Preparation, store: &Store, name: &str) -> Result<()> {
    while let Some(container) = store.foreign_writer(name).await? {
        task.progress.send_replace(format!(
            "waiting for the container {container} to stop, because it still writes to volume \
             {name}"
        ));
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}
