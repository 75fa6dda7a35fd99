//! Keeping a replica's files under another name, so that it can be cloned into an empty volume.

use std::{
    fs,
    os::unix::fs::{MetadataExt, chown},
    sync::Arc,
};

use anyhow::{Context, Result};
use mesh_core::{
    agent::Assignment,
    catalog::{Command, DataCommand, VolumeCopy, view::data::set_aside_name},
};
use mesh_os::clock;
use tokio::task::spawn_blocking;

use super::Store;
use crate::agent::host::Host;

/// The task must not be running.
pub async fn set_aside(
    host: &Arc<Host>,
    Assignment { template, slot, .. }: &Assignment,
) -> Result<()> {
    let in_engine = template.container().is_some();
    let store = Store::open(host, in_engine).await?;
    for of in template.local_volumes().filter(|it| it.is_per_slot()).map(|it| it.name_in(*slot)) {
        let Some(old) = store.find(&of).await? else { continue };
        let name = set_aside_name(&of, "diverged", clock::wall());
        // Never swap with the files of an attempt in the same second.
        if fs::read_dir(&old)?.next().is_none() || store.exists(&name).await? {
            continue;
        }
        // Recorded first, so that no crash leaves data that `volume ls` does not show.
        let copy = VolumeCopy { name: name.clone(), in_engine, node: host.me };
        let recording = host.replica.write(Command::Data(DataCommand::SetAside { of, copy }));
        recording.await.with_context(|| format!("cannot record the volume {name}"))?;
        let new = store.find_or_make(&name).await?;
        let swap = move || {
            let metadata = fs::metadata(&old)?;
            chown(&new, Some(metadata.uid()), Some(metadata.gid()))?;
            fs::set_permissions(&new, metadata.permissions())?;
            mesh_volume::exchange(&new, &old)
        };
        spawn_blocking(swap).await?.with_context(|| format!("cannot set {name} aside"))?;
    }
    Ok(())
}
