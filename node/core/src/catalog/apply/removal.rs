//! Marking services for removal, and stopping single tasks.

use std::sync::Arc;

use super::{Write, plan};
use crate::{
    catalog::{Rejection, RemovalOrder, Result, refuse, reject, state},
    ids::{ServiceId, TaskId},
    model::{CatalogEvent, Intent, Removal, Role},
};

pub fn remove(write: &mut Write, order: &RemovalOrder) -> Result<()> {
    let reaches_further = !order.cascaded.is_empty() || !order.severed.is_empty();
    if reaches_further && write.catalog.settings.disable_cascading_deletion {
        return Err(Rejection::Outdated("cascading deletion has been disabled".into()));
    }
    let removed: Vec<ServiceId> = order.named.union(&order.cascaded).copied().collect();
    for id in &removed {
        let Ok(mut service) = write.service(*id) else { continue };
        if service.removal.is_none() {
            let event = match order.named.contains(id) {
                true => CatalogEvent::Removing,
                false => CatalogEvent::RemovingByCascade,
            };
            write.event(Some(&service.name), event);
        }
        let force = order.force || service.removal.is_some_and(|removal| removal.force);
        service.removal = Some(Removal { force });
        write.put(service);
    }
    for (provider, consumer) in &order.severed {
        write.edit(*consumer, |consumer| _ = consumer.needs.remove(provider));
        write.edit(*provider, |provider| {
            provider.bindings.get_mut(consumer).into_iter().for_each(|it| it.severed = true);
        });
    }
    // The cascade was decided earlier, so check that it still covers every binding.
    for provider in removed.iter().filter_map(|id| write.catalog.services.get(id)) {
        if let Some(consumer) = state::dependents(&write.catalog, provider).next() {
            reject!(Outdated, "{} has just bound to {}", consumer.name, provider.name);
        }
    }
    if order.force {
        force_consumers(write, removed);
    }
    plan::record_decisions(write, &order.decisions);
    Ok(())
}

/// Also forces the removals that `providers` wait for, as when a cascade is repeated with
/// `--force`.
fn force_consumers(write: &mut Write, mut providers: Vec<ServiceId>) {
    while let Some(provider) = providers.pop() {
        for consumer in write.service(provider).iter().flat_map(|it| it.bindings.keys()) {
            let removal = write.catalog.services.get(consumer).and_then(|it| it.removal);
            if removal == Some(Removal { force: false }) {
                write.edit(*consumer, |it| it.removal = Some(Removal { force: true }));
                providers.push(*consumer);
            }
        }
    }
}

/// Stops a task that no slot depends on: a kept duplicate, or a stray.
pub fn stop_task(write: &mut Write, id: TaskId) -> Result<()> {
    if let Some(node) = write.catalog.nodes.values().find(|node| node.strays.contains_key(&id)) {
        let mut node = node.clone();
        Arc::make_mut(&mut node).strays.entry(id).and_modify(|stray| stray.stop = true);
        write.catalog.nodes.insert(node.id, node);
        return Ok(());
    }
    let owner = write.catalog.services.values().find_map(|it| Some((it, it.tasks.get(&id)?)));
    let Some((service, task)) = owner else { reject!(NotFound, "there is no live task {id}") };
    if task.role != Role::Extra {
        refuse!(
            "task {id} belongs to {}, and would only be replaced; use `scale` or `rollout restart`",
            service.slot_name(task.slot)
        );
    }
    write.edit(service.id, |service| service.tasks[&id].intent = Intent::Stop);
    Ok(())
}
