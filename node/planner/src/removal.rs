//! Removing a service: its consumers are unbound, then its tasks stop, then it is unbound from its
//! providers, and then its record is deleted.

use mesh_core::model::{PlanEvent, Task};

use crate::{Draft, Outbox, ServiceEdit, SlotEdit, TaskEdit, Waiting};

/// Whether the service is being removed, and has no consumers left.
pub fn can_begin(Draft { service, .. }: &Draft, out: &mut Outbox) -> bool {
    if service.removal.is_some() && !service.bindings.is_empty() {
        let consumers = service.bindings.values().map(|binding| binding.consumer.clone());
        out.wait_first(Waiting::Consumers(consumers.collect()));
    }
    service.removal.is_some() && service.bindings.is_empty()
}

pub fn stop_tasks(draft: &Draft) -> (SlotEdit, Vec<TaskEdit>) {
    let force = draft.service.removal.is_some_and(|removal| removal.force);
    let stop =
        |task: &Task| match force && (draft.is_unreachable(task) || draft.is_on_lost_node(task)) {
            // If the task turns up again, its agent sees that the catalog has dropped it.
            true => TaskEdit::Forget(task.id, None),
            false => TaskEdit::Stop(task.id),
        };
    (SlotEdit::RemoveAll, draft.tasks_where(|_| true).into_iter().map(stop).collect())
}

pub fn complete(draft: &Draft, out: &mut Outbox) -> Option<ServiceEdit> {
    if !draft.service.tasks.is_empty() {
        draft.tasks_where(|_| true).iter().for_each(|task| out.wait(draft.awaited_exit(task)));
        return None;
    }
    let mut providers = draft.catalog.providers_of(draft.service.id).peekable();
    if providers.peek().is_none() {
        out.event(PlanEvent::Removed);
        return Some(ServiceEdit::Remove);
    }
    for (provider, binding) in providers {
        let error = binding.setback.as_ref().map(|setback| setback.error.clone());
        out.wait(Waiting::Unbind { provider: provider.name.clone(), error });
    }
    None
}
