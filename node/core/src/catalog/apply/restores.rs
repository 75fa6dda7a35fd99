//! The steps of restoring from a backup. They are those of a move, whose record a restore shares.
//!
//! The destination swaps the files in only once the restore has finished here, and starts no task
//! on them until it has. So an aborted restore has changed nothing.

use std::{collections::BTreeSet, sync::Arc};

use super::{Write, backups, lost_data, moves, replication, standbys};
use crate::{
    catalog::{
        Effect, Location, MoveState, Rejection, Restore, RestoreItem, Result, StandbySet,
        Submission, Volume, VolumeMove, refuse, state,
    },
    codec::Since,
    ids::NodeId,
    model::{Intent, MoveStep, Presence, Scale, Service},
};

pub fn begin(write: &mut Write, restore: &Restore, to: NodeId) -> Result<Vec<Submission>> {
    let catalog = &write.catalog;
    state::backup_target(catalog)?;
    let is_up = |id| catalog.nodes.get(&id).is_some_and(|it| it.presence == Presence::Alive);
    let from = restore.replacing.filter(|it| !catalog.is_out_of_reach(*it)).unwrap_or(to);
    if let Some(down) = [to, from].into_iter().find(|it| !is_up(*it)) {
        refuse!("node {} is down; wait for it, or choose another node", catalog.node_name(down));
    }
    let Some(first) = restore.items.first() else { refuse!("there is nothing to restore") };
    let new = VolumeMove {
        id: catalog.index,
        name: first.destination.key().clone(),
        volumes: restore.items.iter().map(|it| it.destination.key().clone()).collect(),
        in_engine: first.destination.is_in_engine(),
        from,
        to,
        bytes: restore.items.iter().map(|it| it.backup.size.bytes).fold(0, u64::saturating_add),
        state: MoveState::Copying,
        error: None,
        restore: Since(Some(restore.clone())),
    };
    for key in &new.volumes {
        // Each node's own data of one name may be restored at the same time.
        let is_apart = |other: &VolumeMove| {
            let replaces = other.restore.as_ref().and_then(|it| it.replacing);
            other.to != to && replaces.zip(restore.replacing).is_some_and(|(a, b)| a != b)
        };
        let mut others =
            catalog.moves.iter().filter(|it| it.is_under_way() && it.volumes.contains(key));
        if !others.all(is_apart) {
            state::refuse_if_moving(catalog, key)?;
        }
    }
    check_unchanged(write, &new, restore)?;
    let users = users(write, &new).into_iter();
    let submissions = users.map(|it| it.submission(Effect::Reconfigure, Vec::new())).collect();
    moves::record(write, new).map(|()| submissions)
}

/// The data has been fetched, so its tasks are to stop.
pub fn switch(write: &mut Write, it: &VolumeMove, restore: &Restore) -> Result<()> {
    check_unchanged(write, it, restore)?;
    refuse_if_used(write, it, |is_job| is_job)?;
    replan_users(write, it);
    moves::advance(write, it, MoveStep::Switching);
    Ok(())
}

/// `kept` are the destinations that had files, which are set aside.
pub fn finish(
    write: &mut Write,
    it: &VolumeMove,
    restore: &Restore,
    kept: &BTreeSet<String>,
) -> Result<()> {
    check_unchanged(write, it, restore)?;
    refuse_if_used(write, it, |_| true)?;
    for RestoreItem { backup, destination, is_new, set_aside_as } in &restore.items {
        let Location::Volume { name, in_engine } = destination else { continue };
        if let Some(set) = write.catalog.standbys.of_volume(name).filter(|set| set.home == it.to) {
            standbys::invalidate(write, StandbySet::clone(set));
        }
        let volume = write.catalog.volumes.entry(name, *in_engine);
        *volume.is_copy |= *is_new && backup.volume() != Some(name);
        match volume.home {
            Some(_) => volume.make_home(it.to),
            None if volume.holders.is_empty() && restore.replacing.is_some() => {
                volume.make_home(it.to)
            }
            None if volume.holders.is_empty() => volume.add_copy(it.to),
            None => {
                volume.copies.extend(restore.replacing.filter(|old| volume.holders.remove(old)));
                volume.hold(it.to);
            }
        }
        volume.outdated.remove(&it.to);
        let replaced = Volume {
            in_engine: *in_engine,
            copies: [it.to].into(),
            projects: volume.projects.clone(),
            set_aside_from: Since(Some(name.clone())),
            ..Volume::default()
        };
        write
            .catalog
            .volumes
            .0
            .extend(kept.contains(name).then(|| (set_aside_as.clone(), replaced)));
    }
    let has_its_paths =
        |service: &Service| service.target().data_paths().all(|path| it.volumes.contains(path));
    lost_data::relocate_slots(write, &it.volumes, restore.replacing, it.to, has_its_paths);
    for name in &it.volumes {
        replication::restart_from(write, name, it.to);
    }
    replan_users(write, it);
    if let Some(old) = restore.replacing {
        retire_global_tasks(write, it, old);
        end_waiting(write, it, restore, old);
    }
    write.catalog.backups.restored.insert(it.to, it.id);
    moves::advance(write, it, MoveStep::Done);
    Ok(())
}

/// A lost task of a global service would otherwise go on counting as a user of its old copy.
fn retire_global_tasks(write: &mut Write, it: &VolumeMove, old: NodeId) {
    let global = users(write, it).into_iter().filter(|it| it.scale == Scale::Global);
    for id in Vec::from_iter(global.map(|it| it.id)) {
        write.edit(id, |service| {
            for (task, _) in
                service.tasks.clone().into_iter().filter(|(_, it)| it.node == Some(old))
            {
                service.tasks[&task].intent = Intent::Stop;
            }
        });
    }
}

fn end_waiting(write: &mut Write, it: &VolumeMove, restore: &Restore, old: NodeId) {
    let paths = it.volumes.iter().filter(|it| it.starts_with('/'));
    let awaited = &mut write.catalog.backups.awaited;
    for path in Vec::from_iter(paths.filter(|it| awaited.contains(&((*it).clone(), old)))) {
        Arc::make_mut(awaited).insert((path.clone(), it.to));
    }
    // A volume that is named after its node has a new name.
    let is_restored = |key: &String| {
        it.volumes.contains(key) || restore.items.iter().any(|it| it.backup.volume() == Some(key))
    };
    backups::stop_awaiting(write, |key, node| node == old && is_restored(key));
}

fn refuse_if_used(write: &Write, it: &VolumeMove, counts: impl Fn(bool) -> bool) -> Result<()> {
    let users = state::tasks_using(&write.catalog, &it.volumes, it.from);
    let Some((user, _)) = users.into_iter().find(|(_, is_job)| counts(*is_job)) else {
        return Ok(());
    };
    Err(Rejection::Outdated(format!("a task of {} still uses the volume", user.name)))
}

/// A fetch takes long. The restore must still replace only the data that it was meant to.
fn check_unchanged(write: &Write, it: &VolumeMove, restore: &Restore) -> Result<()> {
    let catalog = &write.catalog;
    let returned =
        restore.replacing.filter(|old| *old != it.from && !catalog.is_out_of_reach(*old));
    if let Some(node) = returned {
        refuse!("node {} has come back with its data", catalog.node_name(node));
    }
    for RestoreItem { destination, is_new, .. } in &restore.items {
        let (name, home) = (destination.key(), restore.replacing.unwrap_or(it.to));
        let Some(volume) = catalog.volumes.0.get(name) else { continue };
        if *is_new {
            refuse!("volume {name} exists already; choose another name");
        }
        if let Some(other) = volume.home.filter(|it| *it != home) {
            refuse!("volume {name} has come into use on {}", catalog.node_name(other));
        }
    }
    Ok(())
}

fn users<'a>(write: &'a Write, it: &VolumeMove) -> Vec<&'a Service> {
    let Some(node) = write.catalog.nodes.get(&it.to) else { return Vec::new() };
    let uses = |service: &&Service| {
        let mut slots = service.slots.keys().chain(service.homes.keys());
        slots.any(|slot| {
            service.templates_in_use().any(|t| state::mounts_any(t, *slot, node, &it.volumes))
        })
    };
    write.catalog.services.values().map(|it| &**it).filter(uses).collect()
}

fn replan_users(write: &mut Write, it: &VolumeMove) {
    for id in Vec::from_iter(users(write, it).into_iter().map(|it| it.id)) {
        write.edit(id, |_| {});
    }
}
