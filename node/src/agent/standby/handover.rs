//! Turning a standby copy into volumes, and volumes into a standby copy.
//!
//! The copy is in the same store as the volumes, so each step is a rename. Each function can be
//! called again after a crash, and none deletes data.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use anyhow::Result;
use mesh_core::catalog::{Command, StandbySet, view::data::set_aside_name};
use mesh_os::data_dir::{sync_parent, write_durably};
use mesh_wire::standby::{Moment, Version};

use super::copy::Open;
use crate::agent::{
    host::Host,
    volumes::{
        Store,
        notes::{self, Note},
    },
};

/// A file beside the copy: other data under the volumes' names has been set aside.
const CLEARED: &str = "cleared";

/// Volumes' names, each with the name under which some data of it is kept.
type SetAside = BTreeMap<String, String>;

fn has_files(directory: &Path) -> Result<bool> {
    Ok(fs::read_dir(directory)?.next().is_some())
}

/// Makes `directory` the volume `name`, which must have no files. Does nothing if it is gone.
async fn rename_to(store: &Store, directory: &Path, name: &str) -> Result<()> {
    if directory.try_exists()? {
        let volume = store.find_or_make(name).await?;
        fs::rename(directory, &volume)?;
        [directory, &volume].into_iter().try_for_each(sync_parent)?;
    }
    Ok(())
}

/// Those of `names` whose new names exist.
async fn existing(store: &Store, names: SetAside) -> Result<SetAside> {
    let mut found = SetAside::new();
    for (volume, name) in names {
        if store.exists(&name).await? {
            found.insert(volume, name);
        }
    }
    Ok(found)
}

/// Puts the copy in place on the new home. Returns what was there before.
pub async fn install(host: &Host, open: &Open<'_>, set: &StandbySet) -> Result<SetAside> {
    let (record, files, cleared) =
        open.with_files(|it| Ok((it.withdraw()?, it.files(), it.root().join(CLEARED)))).await?;
    let (store, aside) = (&open.store, |it: &String| set_aside_name(it, "replaced", set.since));
    let names = SetAside::from_iter(set.volumes.iter().map(|it| (it.clone(), aside(it))));
    if record.is_none_or(|it| it.term != set.term) {
        // It was deleted outside meshnode. With this note, no task starts until a person chooses.
        for name in &set.volumes {
            tracing::error!("the standby copy of volume {name} is gone");
            notes::set(&host.data, name, Some(Note::LeftBehind))?;
        }
        return existing(store, names).await;
    }
    if !cleared.try_exists()? {
        for (volume, name) in &names {
            if let Some(other) = store.find(volume).await?
                && has_files(&other)?
            {
                mesh_volume::exchange(&other, &store.find_or_make(name).await?)?;
            }
        }
        write_durably(&cleared, b"")?;
    }
    for name in &set.volumes {
        rename_to(store, &files.join(name), name).await?;
        notes::set(&host.data, name, store.exists(name).await?.then_some(Note::InUse))?;
    }
    existing(store, names).await
}

/// Keeps each volume of a whole copy under a name of its own. An earlier call may have done so for
/// some of `volumes`.
pub async fn set_aside(open: &Open<'_>, mut volumes: BTreeSet<String>) -> Result<SetAside> {
    let (record, files) = open.with_files(|it| Ok((it.withdraw()?, it.files()))).await?;
    let Some(record) = record else { return Ok(SetAside::new()) };
    for entry in fs::read_dir(&files)? {
        volumes.extend(entry?.file_name().into_string());
    }
    let aside = |it: &String| set_aside_name(it, "standby", record.received.wall);
    let names = SetAside::from_iter(volumes.iter().map(|it| (it.clone(), aside(it))));
    for (volume, name) in &names {
        rename_to(&open.store, &files.join(volume), name).await?;
    }
    existing(&open.store, names).await
}

/// After a planned move, makes what the old home was left with its standby copy. That is whole if
/// the node remembers the move's `last` snapshot, and otherwise only saves sending the files again.
pub async fn adopt_moved(
    host: &Host,
    open: &mut Open<'_>,
    set: &StandbySet,
    last: Option<(Moment, Version)>,
) -> Result<()> {
    let (catalog, mut volumes) = (host.replica.catalog(), Vec::new());
    let files = open.with_files(|it| Ok(it.files())).await?;
    for name in &set.volumes {
        let volume = catalog.volume(name)?;
        let is_other_data =
            volume.nodes().any(|it| it == host.me) && !volume.outdated.contains(&host.me);
        let path = open.store.find(name).await?.filter(|_| !is_other_data);
        volumes.extend(path.map(|it| (name, it)));
    }
    let mut is_whole = volumes.len() == set.volumes.len();
    for (name, path) in volumes {
        // The catalog first, so that nobody chooses a copy that is no longer there.
        host.replica.write(Command::ForgetCopy(name.clone(), host.me)).await?;
        let destination = files.join(name);
        if destination.try_exists()? {
            is_whole = false;
        } else {
            fs::create_dir(&destination)?;
            mesh_volume::exchange(&path, &destination)?;
        }
        if !has_files(&path)? {
            open.store.discard_named(name).await;
        }
    }
    let Some((at, version)) = last.filter(|_| is_whole) else { return Ok(()) };
    let root = fs::File::open(files)?;
    tokio::task::spawn_blocking(move || rustix::fs::syncfs(root)).await??;
    open.commit(set.term, version, Default::default(), at).await
}
