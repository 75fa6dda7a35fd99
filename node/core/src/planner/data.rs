//! Keeping slots with their data, and two tasks off the same data.

use super::{Draft, placement::Where};
use crate::{
    codec::Feature,
    ids::ServiceName,
    model::{Intent, Role, Scale, Task},
};

impl Draft<'_> {
    /// Follows what agents report of the volumes that images declare. It comes before any duty that
    /// could move a slot, or forget a task that has ended.
    pub fn note_image_volumes(&mut self) {
        let is_recorded = self.catalog.has(Feature::VolumeSafety);
        let paths_of = |draft: &Self, task: &Task| draft.report(task)?.image_volumes.0.clone();
        for task in self.tasks_where(|task| paths_of(self, task).is_some()) {
            let paths = paths_of(self, &task).unwrap_or_default();
            if is_recorded && !self.service.template(task.revision).image_volumes.include(&paths) {
                self.service.record_image_volumes(task.revision, &paths);
                self.changes.image_volumes.entry(task.revision).or_default().extend(paths.clone());
            }
            let is_replica = task.is(Role::Primary) && self.service.scale != Scale::Global;
            let Some(node) = task.node.filter(|_| is_replica) else { continue };
            let has_data = match is_recorded {
                true => self.service.template(task.revision).has_local_state(),
                false => !paths.is_empty(),
            };
            let home = self.service.homes.get(&task.slot).copied();
            // A task that has ended stays on its node's record, even after its volumes have moved.
            let is_outdated = task.end.is_some() && home.is_some();
            if has_data && home != Some(node) && !is_outdated {
                self.service.homes.insert(task.slot, node);
            } else if !has_data && home.is_some() && !self.service.has_ever_had_local_state() {
                self.service.homes.remove(&task.slot);
            }
        }
    }

    /// A slot forgets its home once that node is gone, unless it is to wait for the data there.
    pub fn forget_removed_homes(&mut self) {
        let catalog = self.catalog;
        let waits = catalog.waits_for_lost_data(&self.service);
        for (slot, node) in self.service.homes.clone() {
            let is_awaited = waits && catalog.former_nodes.contains_key(&node);
            if !catalog.nodes.contains_key(&node) && !is_awaited {
                self.service.homes.remove(&slot);
            }
        }
    }

    /// Whether `task` would write to data that another task of its slot is writing, if it started now.
    pub fn shares_data_with_predecessor(&self, task: &Task, scope: Where) -> bool {
        let stays = scope == Where::Anywhere;
        let mut running = self.tasks_in(task.slot).filter(|it| {
            it.id != task.id
                && it.intent != Intent::Prepare
                && it.end.is_none()
                && !self.is_on_lost_node(it)
        });
        running.any(|other| {
            let [new, old] = [task, other].map(|it| self.service.exclusive_data(it.revision));
            new.intersection(&old).any(|(_, is_shared)| stays || *is_shared)
                || stays && self.service.has_unrecorded_data(other.slot, other.revision)
                || stays && self.borrows_exclusive_data(task) && self.borrows_exclusive_data(other)
        })
    }

    /// Through `volumes_from`.
    fn borrows_exclusive_data(&self, task: &Task) -> bool {
        let borrowed = self
            .service
            .template(task.revision)
            .sidecar()
            .into_iter()
            .flat_map(|it| &it.volumes_from);
        let mut lenders = borrowed.filter(|(_, read_only)| !read_only).filter_map(|(name, _)| {
            self.catalog.service_named(&ServiceName::new(&self.service.name.project, name))
        });
        lenders.any(|it| !it.exclusive_data(it.rollout.target).is_empty())
    }
}
