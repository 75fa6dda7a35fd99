//! Recording and forgetting where volumes are.

use super::{Write, backups};
use crate::{
    catalog::{Catalog, Rejection, Result, Volume, VolumeCopy, refuse, state},
    codec::Feature,
    ids::NodeId,
    model::{CatalogEvent, Role, Service, ServiceSpec, Task},
};

/// Records where the deploy found volumes, and refuses an external volume that no node has.
pub fn note_volumes(write: &mut Write, spec: &ServiceSpec) -> Result<()> {
    let Catalog { volumes, nodes, .. } = &mut write.catalog;
    let in_engine = spec.template.container().is_some();
    for (name, node) in spec.found.volumes.iter().filter(|(_, node)| nodes.contains_key(node)) {
        volumes.entry(name, in_engine).add_copy(*node);
    }
    let is_foreign = |volume: &Volume| volume.in_engine != in_engine;
    let mut local = spec.template.local_volumes();
    if let Some(volume) = local.find(|it| volumes.0.get(&it.name).is_some_and(is_foreign)) {
        refuse!(
            "{} would find the volume {} empty, as processes and containers have separate \
             volumes; copy the data to a volume of another name",
            spec.name,
            volume.name
        );
    }
    let mut external = spec.template.local_volumes().filter(|it| it.external && it.is_fixed());
    match external.find(|volume| !volumes.0.contains_key(&volume.name)) {
        Some(volume) => Err(Rejection::Invalid(format!(
            "{} uses the external volume `{}`, which no node has; create it on one with `docker \
             volume create`",
            spec.name, volume.name
        ))),
        None => Ok(()),
    }
}

/// Records the volumes of tasks that were placed earlier: a task whose image turned out to declare
/// volumes, or one that took its slot back from its replacement.
pub fn record_volumes_in_use(write: &mut Write, old: &Service, new: &Service) {
    if !write.catalog.has(Feature::VolumeSafety) {
        return;
    }
    let was_placed = |task: &Task| old.tasks.get(&task.id).is_some_and(|it| it.node.is_some());
    let mut volumes = write.catalog.volumes.clone();
    for task in new.tasks.values().filter(|it| it.is(Role::Primary) && was_placed(it)) {
        let Some(node) = task.node.and_then(|id| write.catalog.nodes.get(&id)) else { continue };
        let is_held =
            |name: &String| volumes.0.get(name).is_some_and(|it| it.holders.contains(&node.id));
        let mut missing = state::names_at(new, task, node);
        missing.retain(|it| !is_held(it));
        // Volumes may have moved on since a task ended.
        let is_outdated = task.end.is_some() && missing.iter().any(|it| volumes.0.contains_key(it));
        if missing.is_empty() || is_outdated {
            continue;
        }
        volumes.settle(&write.catalog, new, task, node);
        // While it was disposable, its slot may have left an image's volume behind.
        for (_, volume) in new.template(task.revision).image_volumes.kept() {
            let volume = &mut volumes.0[&volume.name_at(task.slot, node)];
            if volume.home.is_some() {
                volume.make_home(node.id);
            }
        }
    }
    write.catalog.volumes = volumes;
}

pub fn record_copies(write: &mut Write, copies: &[VolumeCopy]) {
    let Catalog { volumes, nodes, .. } = &mut write.catalog;
    for copy in copies.iter().filter(|it| nodes.contains_key(&it.node)) {
        volumes.entry(&copy.name, copy.in_engine).add_copy(copy.node);
    }
}

pub fn forget_copy(write: &mut Write, name: &str, node: NodeId) -> Result<()> {
    if state::spare_copies(&write.catalog, name)?.contains(&node) {
        write.catalog.volumes.0[name].forget_copy(node);
        let node = write.catalog.node_name(node).into();
        write.event(None, CatalogEvent::VolumeCopyRemoved(name.into(), node));
    }
    Ok(())
}

pub fn forget_volume(write: &mut Write, name: &str) -> Result<()> {
    state::unused_volume(&write.catalog, name)?;
    write.catalog.volumes.0.remove(name);
    backups::forget_volume(write, name);
    write.event(None, CatalogEvent::VolumeRemoved(name.into()));
    Ok(())
}

/// Fills in the projects of volumes that were placed before [`Feature::VolumeOwners`].
pub fn record_volume_projects(write: &mut Write) {
    let before = write.catalog.clone();
    let with_driver = state::DriverVolumes::of(&before);
    for (name, users) in state::volume_users(&before) {
        if let Some(volume) = write.catalog.volumes.0.get_mut(&name) {
            volume.projects.extend(users.iter().map(|it| it.name.project.clone()));
            *volume.has_driver |= with_driver.contains(&name);
        }
    }
}
