//! Restoring from a backup: fetch, stop the tasks, record the restore, and swap the files in.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use mesh_core::{
    catalog::{Location, MoveCommand, Restore, RestoreItem},
    model::Backup,
    text,
};
use mesh_engine::RETRY_PAUSE;
use mesh_os::data_dir::{create_private, sync_parent};
use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use tokio::{task::spawn_blocking, time::sleep};

use super::{
    notes::{self, Note},
    steps::Steps,
    store::{Staged, Store},
};
use crate::agent::{
    host::Host,
    pending_restore::{Pending, Swap},
};

/// Fetches `backup` into a new directory in `parent`, and checks that it is complete.
pub async fn fetch(
    host: &Host,
    backup: &Backup,
    parent: &Path,
    is_verification: bool,
    report: &(dyn Fn(u64) + Sync),
) -> Result<PathBuf> {
    let spare = mesh_volume::spare_space(parent)?;
    ensure!(
        backup.size.bytes <= spare.bytes && backup.size.files <= spare.files,
        "there is no room for backup {}: it has {}, and the disk of {} can spare {}; free some \
         space there",
        backup.short_id(),
        backup.size,
        parent.parent().unwrap_or(parent).display(),
        text::bytes(spare.bytes)
    );
    let fetched = host
        .repository(&host.replica.catalog())?
        .restore(backup, parent, is_verification, report)
        .await;
    fetched.with_context(|| format!("cannot fetch backup {}", backup.short_id()))?;
    let root = parent.join(mesh_restic::directory_of(backup));
    let counted = root.clone();
    ensure!(root.symlink_metadata().is_ok_and(|it| it.is_dir()), "the backup has no files");
    let found = spawn_blocking(move || mesh_volume::count_files(&counted)).await??;
    ensure!(
        found == backup.size,
        "backup {} is incomplete: it has {found}, of {}",
        backup.short_id(),
        backup.size
    );
    Ok(root)
}

pub async fn run(steps: &Steps<'_>, restore: &Restore) -> Result<()> {
    let host = steps.host;
    let mut pending = Pending { restore: steps.record.id, ..Pending::default() };
    let mut staged = Vec::new();
    let restoring = async {
        let fetching = fetch_all(steps, restore, &mut pending, &mut staged);
        let fetched = steps.unless_aborted(fetching).await?;
        while !steps.switch().await? {}
        steps.unless_aborted(steps.until_tasks_have_stopped()).await?;
        for (item, fetched) in restore.items.iter().zip(fetched) {
            put_beside(host, item, &fetched, &mut pending).await?;
        }
        let with_files = pending.swaps.iter().filter(|it| it.has_files == Some(true));
        let kept = with_files.map(|it| it.destination.key().clone()).collect();
        steps.set_reason(Some("the files are being swapped".into()));
        Ok(steps.write(MoveCommand::FinishRestore { id: pending.restore, kept }).await?)
    };
    let restored: Result<()> = restoring.await;
    steps.end(&restored).await;
    settle(host).await;
    steps.set_reason(None);
    for (store, staged) in &staged {
        store.discard(staged).await;
    }
    restored
}

/// Returns where each item's files are. They are on disk, and on their destination's file system.
async fn fetch_all(
    steps: &Steps<'_>,
    restore: &Restore,
    pending: &mut Pending,
    staged: &mut Vec<(Store, Staged)>,
) -> Result<Vec<PathBuf>> {
    let (host, mut fetched, mut before) = (steps.host, Vec::new(), 0);
    for item in &restore.items {
        let parent = match &item.destination {
            Location::Volume { in_engine, .. } => {
                let store = Store::open(host, *in_engine).await?;
                let scratch = store.stage().await?;
                &staged.push_mut((store, scratch)).1.path
            }
            Location::HostPath(path) => {
                let scratch = beside(&resolve(path)?, item).with_added_extension("part");
                pending.scratch.push(scratch.clone());
                host.pending_restore.set(pending)?;
                create_private(&scratch).with_context(|| {
                    format!(
                        "cannot create {}; a restore must be able to write beside {path}",
                        scratch.display()
                    )
                })?;
                &pending.scratch[pending.scratch.len() - 1]
            }
        };
        let report = |bytes: u64| steps.set_bytes(before + bytes.min(item.backup.size.bytes));
        let root = fetch(host, &item.backup, parent, false, &report).await?;
        let directory = fs::File::open(parent)?;
        spawn_blocking(move || rustix::fs::syncfs(directory)).await??;
        fetched.push(root);
        before += item.backup.size.bytes;
    }
    Ok(fetched)
}

/// The directory that a host path leads to, which need not exist yet. Its parent is created.
fn resolve(path: &str) -> Result<PathBuf> {
    let Ok(real) = fs::canonicalize(path) else {
        let missing =
            Vec::from_iter(Path::new(path).ancestors().skip(1).take_while(|it| !it.exists()));
        for directory in missing.into_iter().rev() {
            let made = fs::create_dir(directory);
            made.and_then(|()| fs::set_permissions(directory, fs::Permissions::from_mode(0o755)))
                .with_context(|| format!("cannot create {}", directory.display()))?;
        }
        return Ok(path.into());
    };
    let facts = rustix::fs::statx(CWD, &real, AtFlags::empty(), StatxFlags::empty())?;
    let is_mount_point = facts.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)
        || real.metadata()?.dev() != real.join("..").metadata()?.dev();
    ensure!(
        !is_mount_point,
        "{path} is a mount point, so it cannot be swapped; restore it to a new volume with --as, \
         and copy the files from there"
    );
    Ok(real)
}

/// Where the files that are replaced at `real`, a resolved host path, are kept.
fn beside(real: &Path, item: &RestoreItem) -> PathBuf {
    real.with_added_extension(Path::new(&item.set_aside_as).extension().unwrap_or_default())
}

/// Gives the fetched files the name that the replaced ones are to have, so that one exchange
/// finishes the restore. Each step is recorded before it is taken.
async fn put_beside(
    host: &Arc<Host>,
    item: &RestoreItem,
    fetched: &Path,
    pending: &mut Pending,
) -> Result<()> {
    let (destination, store) =
        (&item.destination, Store::open(host, item.destination.is_in_engine()).await?);
    let (path, aside) = match destination {
        Location::Volume { name, in_engine } => {
            if let Some(container) = store.foreign_writer(name).await? {
                bail!("the container {container} is using volume {name}; stop it first");
            }
            (
                store.find(name).await?,
                Location::Volume { name: item.set_aside_as.clone(), in_engine: *in_engine },
            )
        }
        Location::HostPath(path) => {
            let real = resolve(path)?;
            let aside = beside(&real, item).to_string_lossy().into();
            (Some(real).filter(|it| it.exists()), Location::HostPath(aside))
        }
    };
    let is_taken = match &aside {
        Location::Volume { name, .. } => store.exists(name).await?,
        Location::HostPath(path) => Path::new(path).exists(),
    };
    ensure!(!is_taken, "{} exists already; try again", aside.key());
    let has_files =
        path.as_ref().map(|it| fs::read_dir(it).map(|mut it| it.next().is_some())).transpose()?;
    let (inode, destination) = (fetched.metadata()?.ino(), destination.clone());
    pending.swaps.push(Swap {
        destination: destination.clone(),
        aside: aside.clone(),
        inode,
        has_files,
    });
    host.pending_restore.set(pending)?;

    let (path, aside) = match (destination, aside) {
        (Location::HostPath(given), Location::HostPath(aside)) => {
            let real = path.unwrap_or(given.into());
            [&real, Path::new(&aside)].into_iter().try_for_each(create_private)?;
            (real, aside.into())
        }
        (volume, aside) => {
            (store.find_or_make(volume.key()).await?, store.find_or_make(aside.key()).await?)
        }
    };
    mesh_volume::exchange(fetched, &aside)?;
    sync_parent(&path)?;
    pending.directories.push((path, aside));
    Ok(host.pending_restore.set(pending)?)
}

/// Swaps the pending files in if the catalog says that their restore has finished, and otherwise
/// deletes them. Call it once the restore is no longer under way.
pub async fn settle(host: &Arc<Host>) {
    let Some(pending) = host.pending_restore.get() else { return };
    let has_finished =
        host.replica.catalog().backups.restored.get(&host.me) == Some(&pending.restore);
    let swap_all = || {
        let mut swaps = pending.swaps.iter().zip(&pending.directories).filter(|_| has_finished);
        swaps.try_for_each(|(it, (path, aside))| swap_in(host, it, path, aside))?;
        anyhow::Ok(host.pending_restore.clear()?)
    };
    // No task may start on the old files, now that the catalog says they have been replaced.
    let mut has_warned = false;
    while let Err(error) = swap_all() {
        if !std::mem::replace(&mut has_warned, true) {
            tracing::error!("cannot finish a restore, so its tasks wait: {error:#}");
        }
        sleep(RETRY_PAUSE).await;
    }
    for Swap { destination, aside, has_files, .. } in &pending.swaps {
        if !has_finished && has_files.is_none() {
            delete(host, destination, true).await;
        }
        if !has_finished || *has_files != Some(true) {
            delete(host, aside, false).await;
        }
    }
    for scratch in &pending.scratch {
        delete(host, &Location::HostPath(scratch.to_string_lossy().into()), false).await;
    }
}

fn swap_in(host: &Host, swap: &Swap, path: &Path, aside: &Path) -> Result<()> {
    if path.metadata()?.ino() != swap.inode {
        mesh_volume::exchange(aside, path)?;
    }
    if let Location::Volume { name, .. } = &swap.destination {
        notes::set(&host.data, name, Some(Note::InUse))?;
    }
    Ok(())
}

async fn delete(host: &Arc<Host>, location: &Location, only_if_empty: bool) {
    let deleting = async {
        let store = Store::open(host, location.is_in_engine()).await?;
        let path = match location {
            Location::Volume { name, .. } => store.find(name).await?,
            Location::HostPath(path) => Some(PathBuf::from(path)).filter(|it| it.exists()),
        };
        let Some(path) = path else { return Ok(()) };
        match location {
            _ if only_if_empty && fs::read_dir(&path)?.next().is_some() => Ok(()),
            Location::Volume { name, .. } => store.remove(name).await,
            Location::HostPath(_) => spawn_blocking(move || mesh_volume::remove_all(&path)).await?,
        }
    };
    if let Err(error) = deleting.await {
        tracing::warn!("cannot delete {}, which a restore left: {error:#}", location.key());
    }
}
