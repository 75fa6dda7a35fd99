//! Marking services for removal, and stopping single tasks.

use std::sync::Arc;

use super::{Catalog, Rejection, RemovalOrder, Write};
use crate::{
    ids::{ServiceId, TaskId},
    model::{EventKind, Intent, Removal, Role, Service},
};

impl Catalog {
    /// The consumers that stand in the way of removing `provider`: all but those that are being
    /// removed themselves, or are on their way to doing without it.
    pub fn dependents<'a>(&'a self, provider: &'a Service) -> impl Iterator<Item = &'a Service> {
        let bindings = provider.bindings.iter().filter(|(_, binding)| !binding.severed);
        // One that has gone back to an old revision may use a binding that it no longer declares.
        let uses_it = |it: &Service| {
            it.needs.contains_key(&provider.id) || it.target().bound_to.contains(&provider.name)
        };
        let consumers = bindings.filter_map(|(id, _)| self.services.get(id).map(|it| &**it));
        consumers.filter(move |it| it.removal.is_none() && uses_it(it))
    }
}

impl Write {
    pub(super) fn remove(&mut self, order: &RemovalOrder) -> Result<(), Rejection> {
        let reaches_further = !order.cascaded.is_empty() || !order.severed.is_empty();
        if reaches_further && self.catalog.settings.disable_cascading_deletion {
            return Err(Rejection::Outdated("cascading deletion has been disabled".into()));
        }
        let removed: Vec<ServiceId> = order.named.union(&order.cascaded).copied().collect();
        for id in &removed {
            let Ok(mut service) = self.service(*id) else { continue };
            if service.removal.is_none() {
                let how = if order.named.contains(id) { "" } else { ", by cascade" };
                self.event(EventKind::Service, Some(&service.name), format!("being removed{how}"));
            }
            let force = order.force || service.removal.is_some_and(|removal| removal.force);
            service.removal = Some(Removal { force });
            self.put(service);
        }
        for (provider, consumer) in &order.severed {
            self.edit(*consumer, |consumer| {
                consumer.needs.remove(provider);
            });
            self.edit(*provider, |provider| {
                provider.bindings.get_mut(consumer).into_iter().for_each(|it| it.severed = true);
            });
        }
        // The cascade was decided for the bindings of that moment, and must cover those of this.
        for provider in removed.iter().filter_map(|id| self.catalog.services.get(id)) {
            if let Some(consumer) = self.catalog.dependents(provider).next() {
                let message = format!("{} has just bound to {}", consumer.name, provider.name);
                return Err(Rejection::Outdated(message));
            }
        }
        if order.force {
            self.force_consumers(removed);
        }
        self.record(&order.decisions);
        Ok(())
    }

    /// Forces the removals that these wait for too, as when a cascade is repeated with `--force`.
    fn force_consumers(&mut self, mut providers: Vec<ServiceId>) {
        while let Some(provider) = providers.pop() {
            for consumer in self.service(provider).iter().flat_map(|it| it.bindings.keys()) {
                if self
                    .service(*consumer)
                    .is_ok_and(|it| it.removal == Some(Removal { force: false }))
                {
                    self.edit(*consumer, |it| it.removal = Some(Removal { force: true }));
                    providers.push(*consumer);
                }
            }
        }
    }

    /// Stops a task that no slot depends on: a kept duplicate, or a stray.
    pub(super) fn stop_task(&mut self, id: TaskId) -> Result<(), Rejection> {
        if let Some(node) = self.catalog.nodes.values().find(|node| node.strays.contains_key(&id)) {
            let mut node = node.clone();
            Arc::make_mut(&mut node).strays.entry(id).and_modify(|stray| stray.stop = true);
            self.catalog.nodes.insert(node.id, node);
            return Ok(());
        }
        let owner = self.catalog.services.values().find_map(|it| Some((it, it.tasks.get(&id)?)));
        let (service, task) =
            owner.ok_or_else(|| Rejection::NotFound(format!("there is no live task {id}")))?;
        if task.role != Role::Extra {
            return Err(Rejection::Refused(format!(
                "task {id} belongs to {}, and would only be replaced; use `scale` or `rollout restart`",
                service.slot_name(task.slot)
            )));
        }
        self.edit(service.id, |service| service.tasks[&id].intent = Intent::Stop);
        Ok(())
    }
}
