//! The argument that names a service or a part of one.

use std::sync::Arc;

use mesh_core::{
    catalog::{Catalog, Rejection},
    ids::{ServiceId, SlotNo, TaskId},
    model::{Scale, Service},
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

    pub fn covers(&self, slot: SlotNo, task: TaskId) -> bool {
        self.slot.is_none_or(|it| it == slot) && self.task.is_none_or(|it| it == task)
    }
}
