//! Asking `on-node-lost` whether to fail over to a standby copy.
//!
//! An answer is only recorded, on the task. Several services may share the volumes, so the standby
//! takes over once all of their tasks have accepted its copy, and the old home is fenced.

use mesh_core::{
    catalog::{Catalog, Failover, StandbySet, view},
    ids::Index,
    model::{PlanEvent, Reprieve, Role, Service, Task},
    policy::{Action, Context, StandbyCopyFacts, StandbyFacts, Topic},
    time::millis,
};
use serde_json::json;

use super::lost;
use crate::{Draft, Outbox, TaskEdit, Waiting};

/// The set that `task` waits for, because the set's home is lost.
pub fn awaited_set<'a>(
    catalog: &'a Catalog,
    service: &Service,
    task: &Task,
) -> Option<&'a StandbySet> {
    let set = view::standby::set_of(catalog, service.template(task.revision), task.slot)?;
    let waits = task.is(Role::Primary) && task.end.is_none();
    let is_there = task.node.is_none_or(|it| it == set.home);
    (waits && is_there && catalog.is_out_of_reach(set.home)).then_some(set)
}

/// The offer that a question about `task` is about.
pub fn best_offer(catalog: &Catalog, service: &Service, task: &Task) -> Option<Index> {
    let failover = Failover::of(catalog, awaited_set(catalog, service, task)?).ok()?;
    Some(failover.copies.first()?.offer)
}

pub fn await_failover(draft: &Draft, out: &mut Outbox) -> Vec<TaskEdit> {
    let mut edits = Vec::new();
    for task in draft.tasks_where(|_| !draft.catalog.standbys.is_empty()) {
        let Some(set) = awaited_set(draft.catalog, &draft.service, task) else { continue };
        let failover = Failover::of(draft.catalog, set).ok();
        let reprieve = decide(draft, task, set, failover.as_ref(), out);
        edits.extend(reprieve.map(|it| TaskEdit::SetReprieve(task.id, Some(it))));

        let (slot, node) = (draft.slot_name(task), draft.catalog.node_name(set.home));
        let is_accepted = failover.as_ref().is_some_and(|it| it.accepted_copy().is_some());
        match reprieve.or(task.reprieve) {
            _ if is_accepted => out.wait(Waiting::Failover { slot, node }),
            None => out.wait(Waiting::Standbys { slot, node }),
            // Placement reports a task that has no node, and stays without one.
            Some(Reprieve::Standby { is_accepted: false, .. }) if task.node.is_none() => {}
            Some(_) => out.wait(Waiting::LostNode { slot, node, has_data: true }),
        }
    }
    edits
}

/// `None` if the policy is not due to be asked, or has not answered yet.
fn decide(
    draft: &Draft,
    task: &Task,
    set: &StandbySet,
    failover: Option<&Failover>,
    out: &mut Outbox,
) -> Option<Reprieve> {
    let best = failover.and_then(|it| it.copies.first());
    let (offer, topic) = (best.map(|it| it.offer), Topic::Loss(task.id));
    // The standbys answer within moments, and nothing can fail over before the home is fenced.
    let is_due = |it: &_| set.awaits_offer(draft.catalog, *it);
    match task.reprieve {
        Some(Reprieve::Standby { offer: answered, .. }) if answered == offer => return None,
        Some(Reprieve::Until(time)) if !out.has_passed(time) => return None,
        _ if set.nodes.iter().any(is_due) && failover.is_some_and(|it| !it.is_fenced()) => {
            return None;
        }
        _ => {}
    }
    let question = |context| {
        let extra = json!({"standby": failover.map(|it| facts(draft, it)).unwrap_or_default()});
        let context = Context { extra: extra.to_string(), ..context };
        lost::question(draft, context, task, set.home, draft.healthy_slots())
    };
    let answer = out.ask(draft, topic, question)?;
    let delay = match answer.action {
        Action::Reschedule if draft.input.decisions[&topic].error.is_some() => {
            lost::retry_after_failure(draft, set.home, out)
        }
        Action::Wait => answer.delay(),
        action => {
            let objection = match failover.zip(best) {
                _ if action != Action::Reschedule => None,
                Some((failover, best)) => failover.check_loss(best).err().map(|it| it.to_string()),
                None => Some("no standby copy can be used".into()),
            };
            objection.iter().for_each(|it| out.overrule(it));
            let is_accepted = action == Action::Reschedule && objection.is_none();
            let event = if is_accepted { PlanEvent::TaskFailsOver } else { PlanEvent::TaskAwaited };
            let reason = objection.as_ref().unwrap_or(&answer.reason);
            out.event(event(draft.describe(task).into(), reason.into()));
            return Some(Reprieve::Standby { offer, is_accepted });
        }
    };
    out.wake_at(draft.now + delay);
    Some(Reprieve::Until(draft.now + delay))
}

fn facts(draft: &Draft, failover: &Failover) -> StandbyFacts {
    let copies = failover.copies.iter().map(|it| StandbyCopyFacts {
        node: draft.catalog.node_name(it.node),
        loss_ms: millis(it.copy.loss),
    });
    StandbyFacts { copies: copies.collect(), max_loss_ms: failover.max_loss.map(millis) }
}
