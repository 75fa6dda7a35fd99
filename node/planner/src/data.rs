//! Tracking which node has each slot's data: the slot's home.

use std::collections::{BTreeMap, BTreeSet};

use mesh_core::{
    catalog::view,
    codec::Feature,
    model::{Intent, Role, Scale, Task},
};

use crate::{Draft, ServiceEdit, SlotEdit, TaskEdit};

/// The paths at which the task's image declares volumes, once its agent has reported them.
fn image_volumes<'a>(draft: &Draft<'a>, task: &Task) -> Option<&'a BTreeSet<String>> {
    draft.report(task)?.image_volumes.as_ref()
}

pub fn record_image_volumes(draft: &Draft) -> Vec<ServiceEdit> {
    let mut found = BTreeMap::<_, BTreeSet<_>>::new();
    for task in draft.service.tasks.values().filter(|_| draft.catalog.has(Feature::VolumeSafety)) {
        let known = &draft.template(task).image_volumes;
        if let Some(paths) = image_volumes(draft, task).filter(|it| !known.include(it)) {
            found.entry(task.revision).or_default().extend(paths.iter().cloned());
        }
    }
    found.into_iter().map(|(revision, paths)| ServiceEdit::ImageVolumes(revision, paths)).collect()
}

/// Gives a slot a home when its image turns out to declare volumes, and takes it away when not.
pub fn record_homes(draft: &Draft) -> Vec<SlotEdit> {
    let service = &draft.service;
    let edit = |task: &Task| {
        let (paths, node) = (image_volumes(draft, task)?, task.node?);
        let has_data = match draft.catalog.has(Feature::VolumeSafety) {
            true => draft.template(task).has_local_state(),
            false => !paths.is_empty(),
        };
        let home = match (service.homes.get(&task.slot), has_data) {
            (None, true) => Some(node),
            // An ended task keeps its node even after its volumes have moved.
            (Some(home), true) if *home != node && task.end.is_none() => Some(node),
            (Some(_), false) if !service.has_ever_had_local_state() => None,
            _ => return None,
        };
        Some(SlotEdit::SetHome(task.slot, home))
    };
    let is_replica = |task: &&Task| task.is(Role::Primary) && service.scale != Scale::Global;
    service.tasks.values().filter(is_replica).filter_map(edit).collect()
}

/// A slot forgets a home that has left the mesh, unless it must wait for the data there.
pub fn forget_removed_homes(Draft { catalog, service, .. }: &Draft) -> Vec<SlotEdit> {
    let waits = view::data::waits_for_lost_data(catalog, service);
    let is_kept =
        |id| catalog.nodes.contains_key(id) || waits && catalog.former_nodes.contains_key(id);
    let removed = service.homes.iter().filter(|(_, node)| !is_kept(*node));
    removed.map(|(slot, _)| SlotEdit::SetHome(*slot, None)).collect()
}

/// Their slots get new tasks as usual, which fit on no node until the move has ended.
pub fn stop_for_volume_move(draft: &Draft) -> Vec<TaskEdit> {
    let is_frozen = |it: &Task| view::data::has_frozen_volume(draft.catalog, &draft.service, it);
    draft.stop_where(|it| it.end.is_none() && it.intent != Intent::Stop && is_frozen(it))
}
