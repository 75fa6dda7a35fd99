//! Starting relocations, and watching those that are under way.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    ops::ControlFlow::{Break, Continue},
};

use mesh_core::{
    model::{Intent, PlanEvent, Role, Scale, Task},
    policy::Hook,
};

use crate::{
    Draft, Outbox, ServiceEdit, TaskEdit, Waiting,
    placement::{self, Scope, Wave},
};

pub fn can_relocate(draft: &Draft, task: &Task) -> bool {
    let service = &draft.service;
    // A running job is left to finish, because a second copy would do its work twice.
    let is_running_job =
        (service.settings.must_complete || service.is_scheduled()) && task.intent == Intent::Run;
    // A global task belongs to its node, and a sidecar follows its main task.
    let is_tied = service.scale == Scale::Global || task.main.is_some();
    let is_live = task.node.is_some() && task.end.is_none() && !draft.is_on_lost_node(task);
    task.is(Role::Primary)
        && is_live
        && !is_running_job
        && !is_tied
        && draft.candidate(task.slot).is_none()
}

/// Places a replacement for each task that must leave its node, and stops the extra tasks there.
pub fn evacuate(draft: &Draft, out: &mut Outbox) -> Vec<TaskEdit> {
    // A candidate that a rollout gave up still takes room in its slot until it has exited.
    let takes_room =
        |it: &Task| it.role == Role::Candidate && it.rollout.is_some() && draft.is_stopping(it);
    let (mut replacements, mut stops) = (Vec::new(), Vec::new());
    for task in draft.tasks_where(|task| draft.must_leave_node(task)) {
        if can_relocate(draft, task) && !draft.tasks_in(task.slot).any(takes_room) {
            replacements.push(draft.new_replacement(task.slot, task.revision));
        } else if task.is(Role::Extra) && draft.primary(task.slot).is_some_and(|it| draft.is_up(it))
        {
            stops.push(TaskEdit::Stop(task.id));
        }
    }
    let placed = placement::place(draft, replacements, Scope::OtherNodes, out);
    placed.into_iter().chain(stops).collect()
}

fn is_replacement(task: &Task) -> bool {
    task.is(Role::Candidate) && task.rollout.is_none()
}

/// Reports on each candidate that belongs to no rollout. One that fails ends the rebalancing. It is
/// not replaced, or the same failure would repeat forever.
pub fn watch(draft: &Draft, out: &mut Outbox) -> Option<ServiceEdit> {
    let mut end = None;
    for task in draft.tasks_where(is_replacement) {
        let Some(problem) = draft.trouble(task) else {
            out.wait(draft.awaited_health(task));
            continue;
        };
        let slot = draft.slot_name(task);
        if draft.service.rebalancing && end.replace(ServiceEdit::EndRebalancing).is_none() {
            out.event(PlanEvent::RebalancingStopped((&slot).into(), (&problem).into()));
        }
        out.wait(Waiting::FailedReplacement { slot, problem });
    }
    end
}

/// Relocates one task at a time, until none has a better node.
pub fn rebalance(draft: &Draft, out: &mut Outbox) -> (Vec<TaskEdit>, Option<ServiceEdit>) {
    let service = &draft.service;
    let is_busy = || service.tasks.values().any(|it| is_replacement(it) || draft.is_stopping(it));
    if !service.rebalancing || service.rollout.is_active() || is_busy() {
        return Default::default();
    }
    let mut tasks = draft.tasks_where(|task| can_relocate(draft, task));
    let mut tasks_on = BTreeMap::<_, usize>::new();
    tasks.iter().for_each(|task| *tasks_on.entry(task.node).or_default() += 1);
    // The fullest node first, so that no slot is relocated twice.
    tasks.sort_by_key(|task| Reverse((tasks_on[&task.node], task.slot)));
    let mut wave = Wave::new(draft.clone());
    if let Some(began) = *service.rebalanced_at
        && draft.catalog.policies.is_chosen(service, Hook::Placement)
    {
        // Each task moves at most once, so this ends whatever the policy answers.
        let unmoved = Vec::from_iter(tasks.iter().copied().filter(|it| it.created_at < began));
        match placement::rebalance(&mut wave, &unmoved, out) {
            Break(placed) => {
                placed.into_iter().for_each(|it| wave.place(it));
                return (wave.finish(out), None);
            }
            Continue(true) => tasks.clear(),
            Continue(false) => {}
        }
    }
    for task in tasks {
        let replacement = draft.new_replacement(task.slot, task.revision);
        // Among equals, placement prefers the slot's current node, so any other choice is a gain.
        if wave.best_node(&replacement, Scope::AnyNode).is_some_and(|it| Some(it) != task.node)
            && let Some(placed) = wave.choose(&replacement, None, Scope::OtherNodes)
        {
            wave.place(placed);
            return (wave.finish(out), None);
        }
    }
    (Vec::new(), Some(ServiceEdit::EndRebalancing))
}
