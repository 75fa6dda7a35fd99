//! Keeping a sidecar's tasks beside their main tasks.
//!
//! A sidecar task stops only after its main task has. While the main task is replaced start-first,
//! a candidate runs beside the replacement, so that neither is ever without its sidecar.

use mesh_core::{
    catalog::state,
    codec::Since,
    model::{Intent, Role, Scale, Service, Task, TaskState},
};

use crate::{Draft, ServiceEdit, TaskEdit};

pub fn follow_main_scale(Draft { catalog, service, .. }: &Draft) -> Option<ServiceEdit> {
    let main = state::main_service(catalog, service, service.target())?;
    let (Scale::Replicas(wanted), Scale::Replicas(own)) = (main.scale, service.scale) else {
        return None;
    };
    (*service.settings.follows_scale && wanted != own).then_some(ServiceEdit::Scale(wanted))
}

/// Stops the tasks whose main task is gone.
pub fn stop_orphans(draft: &Draft) -> Vec<TaskEdit> {
    draft.stop_where(|it| is_tied(draft, it) && main_task(draft, it).is_none())
}

/// Adds a candidate beside each main task's successor, and promotes it once the primary is gone.
pub fn follow_successors(draft: &Draft) -> Vec<TaskEdit> {
    let follow = |task: &Task| {
        if task.is(Role::Primary) && draft.candidate(task.slot).is_none() {
            let main = Since(Some(successor_of_main(draft, task)?.id));
            let candidate = Task { main, ..draft.new_replacement(task.slot, task.revision) };
            return Some(TaskEdit::Put(candidate));
        }
        let takes_over = is_beside_successor(draft, task) && draft.primary(task.slot).is_none();
        takes_over.then_some(TaskEdit::Promote(task.id))
    };
    draft.tasks_where(|it| is_tied(draft, it)).into_iter().filter_map(follow).collect()
}

fn is_tied(draft: &Draft, task: &Task) -> bool {
    // A completed sidecar that set up its main task's network must run again for the next one.
    let shares_network = || draft.template(task).sidecar().is_some_and(|it| it.shares_network);
    task.main.is_some()
        && task.intent != Intent::Stop
        && !draft.is_on_lost_node(task)
        && (draft.state(task) != TaskState::Completed || shares_network())
}

fn main_service<'a>(draft: &Draft<'a>, task: &Task) -> Option<&'a Service> {
    state::main_service(draft.catalog, &draft.service, draft.template(task))
}

/// The main task that `task` has, or would be given.
pub fn main_task<'a>(draft: &Draft<'a>, task: &Task) -> Option<&'a Task> {
    match *task.main {
        Some(id) => main_service(draft, task)?.tasks.get(&id),
        None => state::main_task(draft.catalog, &draft.service, draft.template(task), task.slot),
    }
}

fn successor_of_main<'a>(draft: &Draft<'a>, task: &Task) -> Option<&'a Task> {
    let main = main_task(draft, task).filter(|it| !it.is(Role::Candidate))?;
    main_service(draft, task)?.tasks.values().find(|it| {
        it.slot == main.slot
            && it.id != main.id
            && (it.is(Role::Candidate) || it.is(Role::Primary))
            && state::can_be_joined(draft.catalog, it)
    })
}

/// Whether `task` is a candidate that takes over only when its primary's main task has ended.
pub fn is_beside_successor(draft: &Draft, task: &Task) -> bool {
    task.is(Role::Candidate)
        && task.rollout.is_none()
        && task.main.is_some()
        && draft.primary(task.slot).is_none_or(|it| it.main != task.main)
}
