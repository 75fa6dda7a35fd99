//! The argument that names a service or a part of one.

use std::sync::Arc;

use mesh_core::{
    catalog::{Catalog, Rejection},
    ids::{NodeId, ServiceId, SlotNo, TaskId},
    model::{Intent, Role, Scale, Service, Task},
};

/// What `SERVICE`, `SERVICE.SLOT` or a task's id refers to.
#[derive(Clone, Copy)]
pub struct Target {
    pub service: ServiceId,
    pub slot: Option<SlotNo>,
    pub task: Option<TaskId>,
}

impl Target {
    pub fn find(catalog: &Catalog, text: &str) -> Result<Self, Rejection> {
        let by_slot = || {
            let (name, slot) = text.rsplit_once('.')?;
            let slot = Some(slot.parse().ok()?);
            Some(catalog.find_service(name).map(|it| Self { service: it.id, slot, task: None }))
        };
        let by_task = || {
            let task: TaskId = text.parse().ok()?;
            let has_it = |it: &&Arc<Service>| {
                it.tasks.contains_key(&task) || it.ended.iter().any(|ended| ended.id == task)
            };
            Some(Ok(Self {
                service: catalog.services.values().find(has_it)?.id,
                slot: None,
                task: Some(task),
            }))
        };
        let by_name =
            catalog.find_service(text).map(|it| Self { service: it.id, slot: None, task: None });
        let hidden = || catalog.refuse_hidden(text, |whole| Self::find(whole, text).is_ok()).err();
        by_name.or_else(|missing| {
            by_slot().or_else(by_task).unwrap_or_else(|| Err(hidden().unwrap_or(missing)))
        })
    }

    /// The named slot, or the named task's slot. Rejects a slot that the service never had.
    pub fn slot_in(&self, catalog: &Catalog) -> Result<Option<SlotNo>, Rejection> {
        let service = &catalog.services[&self.service];
        let tasks = service.tasks.values().map(|it| (it.id, it.slot));
        let mut tasks = tasks.chain(service.ended.iter().map(|it| (it.id, it.slot)));
        let replicas = if let Scale::Replicas(count) = service.scale { count.max(1) } else { 0 };
        let is_known =
            |slot: &SlotNo| service.homes.contains_key(slot) || (1..=replicas).contains(slot);
        match self.slot {
            Some(slot) if !is_known(&slot) => {
                Err(Rejection::NotFound(format!("{} has no slot {slot}", service.name)))
            }
            slot => Ok(slot.or(tasks.find(|(id, _)| Some(*id) == self.task).map(|(_, slot)| slot))),
        }
    }

    /// The task to run a command in, with its node: a database's primary, or the lowest slot's.
    pub fn running_task<'a>(&self, catalog: &'a Catalog) -> Option<(&'a Task, NodeId)> {
        let tasks = catalog.services[&self.service].tasks.values().filter(|it| {
            self.covers(it.slot, it.id) && it.intent != Intent::Prepare && it.end.is_none()
        });
        let reachable = tasks.filter_map(|task| {
            Some((task, catalog.nodes.get(&task.node?).filter(|node| !node.is_lost())?.id))
        });
        let primary = catalog.services[&self.service].replication.as_ref().map(|it| it.primary);
        reachable.min_by_key(|(it, _)| (!it.is(Role::Primary), Some(it.slot) != primary, it.slot))
    }

    pub fn covers(&self, slot: SlotNo, task: TaskId) -> bool {
        self.slot.is_none_or(|it| it == slot) && self.task.is_none_or(|it| it == task)
    }
}
