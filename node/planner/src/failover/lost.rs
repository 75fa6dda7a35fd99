//! Asking `on-node-lost` whether to reschedule the tasks of a lost node.

use std::time::Duration;

use mesh_core::{
    ids::NodeId,
    model::{Intent, PlanEvent, Presence, Reprieve, Role, Scale, Service, Task},
    policy::{self, Action, Context, NodeFacts, NodeLostQuestion, Question, Topic},
    time::millis,
};
use serde_json::json;

use crate::{Draft, Outbox, SlotEdit, TaskEdit, Waiting};

/// A policy that failed is asked again, at intervals that double.
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

enum Verdict {
    Reschedule,
    Keep(Reprieve),
}

/// Leaves out the tasks that `await_failover` deals with.
pub fn handle_lost_tasks(
    draft: &Draft,
    has_standby: impl Fn(&Task) -> bool,
    out: &mut Outbox,
) -> (Vec<TaskEdit>, Vec<SlotEdit>) {
    let back = draft
        .tasks_where(|it| it.reprieve.is_some() && !draft.is_on_lost_node(it) && !has_standby(it));
    let mut edits = Vec::from_iter(back.iter().map(|it| TaskEdit::SetReprieve(it.id, None)));
    let lost = draft.tasks_where(|it| draft.is_on_lost_node(it) && !has_standby(it));
    let mut homes = Vec::new();
    let healthy = if lost.is_empty() { 0 } else { draft.healthy_slots() };
    for task @ &Task { id, slot, revision, .. } in lost {
        if task.is(Role::Candidate) {
            // This is no failure of its revision. The rollout's step creates another candidate.
            edits.push(TaskEdit::Stop(id));
        }
        if !task.is(Role::Primary) {
            continue;
        }
        match decide(draft, task, healthy, out) {
            Some(Verdict::Reschedule) => {
                homes.push(SlotEdit::SetHome(slot, None));
                // A singleton or a replica must have no duplicate, and a task that never started
                // cannot be one.
                let is_unique =
                    draft.template(task).singleton || draft.service.replication.is_some();
                if is_unique || task.intent == Intent::Prepare {
                    edits.push(TaskEdit::Stop(id));
                } else {
                    edits.push(TaskEdit::SetRole(id, Role::Superseded));
                    edits.push(TaskEdit::SetReprieve(id, None));
                }
                continue;
            }
            Some(Verdict::Keep(reprieve)) => edits.push(TaskEdit::SetReprieve(id, Some(reprieve))),
            None => {}
        }
        out.wait(Waiting::LostNode {
            slot: draft.slot_name(task),
            node: draft.node_of(task).map_or("", |it| it.name()).into(),
            has_data: draft.service.has_data(slot, revision),
        });
    }
    (edits, homes)
}

/// `None` if the policy is not due to be asked, or has not answered yet.
fn decide(draft: &Draft, task: &Task, healthy: u32, out: &mut Outbox) -> Option<Verdict> {
    let (service, topic, node) = (&draft.service, Topic::Loss(task.id), task.node?);
    match task.reprieve {
        _ if service.scale == Scale::Global => return None,
        _ if has_replicas(service) && !service.is_expendable_replica(task.slot) => return None,
        Some(Reprieve::Stay) => return None,
        Some(Reprieve::Until(time)) if !out.has_passed(time) => return None,
        _ => {}
    }
    let ask = |context| question(draft, with_replica_facts(draft, context), task, node, healthy);
    let answer = out.ask(draft, topic, ask)?;
    let (lost, mut reason) = (draft.describe(task), answer.reason.as_str());
    let has_failed = draft.input.decisions[&topic].error.is_some();
    let delay = match answer.action {
        Action::Reschedule if has_failed && service.has_data(task.slot, task.revision) => {
            retry_after_failure(draft, node, out)
        }
        Action::Reschedule if service.pin(task.slot, task.revision).is_none() => {
            out.event(PlanEvent::TaskRescheduled(lost.into(), reason.into()));
            return Some(Verdict::Reschedule);
        }
        Action::Wait => answer.delay(),
        action => {
            if action == Action::Reschedule {
                reason = "a task leaves its local data only with `reschedule: always`";
                out.overrule(reason);
            }
            out.event(PlanEvent::TaskAwaited(lost.into(), reason.into()));
            return Some(Verdict::Keep(Reprieve::Stay));
        }
    };
    out.wake_at(draft.now + delay);
    Some(Verdict::Keep(Reprieve::Until(draft.now + delay)))
}

fn has_replicas(service: &Service) -> bool {
    service.replication.is_some() && service.slots.len() > 1
}

fn with_replica_facts(draft: &Draft, context: Context) -> Context {
    let replication = draft.service.replication.as_ref().filter(|_| has_replicas(&draft.service));
    let Some(others) = replication.map(|it| it.quorum.counted.len()) else { return context };
    Context { extra: json!({"replica": {"others": others}}).to_string(), ..context }
}

/// The policy may be all that keeps a slot with its data, which `builtin` cannot know.
pub(super) fn retry_after_failure(draft: &Draft, node: NodeId, out: &mut Outbox) -> Duration {
    out.overrule("the policy failed, so the task waits for its data");
    lost_for(draft, node).clamp(FIRST_RETRY, LONGEST_RETRY)
}

fn lost_for(draft: &Draft, node: NodeId) -> Duration {
    match draft.catalog.nodes.get(&node).map(|node| node.presence) {
        Some(Presence::Lost { since, .. }) => draft.now.since(since),
        _ => Duration::ZERO,
    }
}

pub(super) fn question(
    draft: &Draft,
    context: Context,
    task: &Task,
    lost: NodeId,
    healthy: u32,
) -> Question {
    let (service, nodes) = (&draft.service, &draft.catalog.nodes);
    Question::OnNodeLost(NodeLostQuestion {
        context,
        slot: task.slot,
        revision: task.revision,
        node: NodeFacts {
            name: draft.catalog.node_name(lost),
            labels: nodes.get(&lost).map(|it| policy::labels(&it.labels)).unwrap_or_default(),
        },
        lost_for_ms: millis(lost_for(draft, lost)),
        lost_nodes: nodes.values().filter(|node| node.is_lost()).count() as u32,
        total_nodes: nodes.len() as u32,
        healthy,
        total: service.slots.len() as u32,
        has_local_state: service.has_data(task.slot, task.revision),
        singleton: draft.template(task).singleton,
        reschedule: service.settings.reschedule,
    })
}
