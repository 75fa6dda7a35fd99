//! Choosing nodes for tasks: `fit` filters the nodes, and a [`Wave`] ranks those that remain.

mod by_policy;
mod fit;
mod queues;
mod wave;

pub use by_policy::{preview_question, rebalance};
pub use fit::Scope;
pub use wave::Wave;

use mesh_core::{
    catalog::view,
    model::{Node, Task},
    policy::Hook,
};

use crate::{Draft, Outbox, TaskEdit, Waiting, failover};

pub fn place_pending(draft: &Draft, out: &mut Outbox) -> Vec<TaskEdit> {
    let (service, mut pending) = (&draft.service, Vec::new());
    for task in draft.tasks_where(|task| task.node.is_none()) {
        match view::data::awaited_node(draft.catalog, service, task.slot, task.revision) {
            // It may be about to fail over, which `await_failover` reports.
            Some(_)
                if !task.stays()
                    && failover::awaited_set(draft.catalog, service, task).is_some() => {}
            Some(node) => out.wait(Waiting::LostData {
                slot: draft.slot_name(task),
                node: draft.catalog.node_name(node),
                service: service.name.clone(),
            }),
            None => pending.push(task.clone()),
        }
    }
    place(draft, pending, Scope::AnyNode, out)
}

/// Returns no edit for a task that fits nowhere, or waits for the `placement` policy.
pub fn place(draft: &Draft, mut tasks: Vec<Task>, scope: Scope, out: &mut Outbox) -> Vec<TaskEdit> {
    if tasks.is_empty() {
        return Vec::new();
    }
    let mut wave = Wave::new(draft.clone());
    if draft.catalog.policies.is_consulted(&draft.service, Hook::Placement) {
        tasks = by_policy::place(&mut wave, tasks, scope, out);
    }
    for task in tasks {
        match wave.choose(&task, previewed_node(draft, &task, scope), scope) {
            Some(placed) => wave.place(placed),
            None => wave.wait_for_room(&task, scope, out),
        }
    }
    wave.finish(out)
}

/// Where the preview of a drain has sent the slot. Supervisors plan at the same time, so each
/// would otherwise see other loads on the nodes than the preview did.
fn previewed_node<'a>(draft: &Draft<'a>, task: &Task, scope: Scope) -> Option<&'a Node> {
    let leaving = draft.primary(task.slot).filter(|_| scope == Scope::OtherNodes)?;
    let nodes = &draft.catalog.nodes;
    let destinations = nodes.get(&leaving.node?)?.destinations.get(&draft.service.id)?;
    nodes.get(destinations.get(&task.slot)?).map(|it| &**it)
}
