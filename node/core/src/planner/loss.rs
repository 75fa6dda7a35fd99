//! Tasks on lost nodes.

use std::time::Duration;

use super::{Draft, Topic, Waiting};
use crate::{
    model::{EventKind, Intent, Presence, Reprieve, Role, Scale, Task},
    policy::{Action, Hook, NodeLostQuestion, Question},
    time::millis,
};

/// A policy that failed is asked again, at intervals that double.
const FIRST_RETRY: Duration = Duration::from_secs(10);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

impl Draft<'_> {
    pub fn handle_lost_tasks(&mut self) {
        for task in self.tasks_where(|task| task.reprieve.is_some() && !self.is_on_lost_node(task))
        {
            self.edit(task.id).reprieve = None;
        }
        let lost = self.tasks_where(|task| self.is_on_lost_node(task));
        let healthy = if lost.is_empty() { 0 } else { self.healthy_slots() };
        for task in lost {
            if task.is(Role::Candidate) {
                // No failure of its revision: its step makes another.
                self.stop(task.id);
            } else if task.is(Role::Primary) && !self.reschedules(&task, healthy) {
                self.wait(Waiting::LostNode {
                    slot: self.service.slot_name(task.slot),
                    node: self.node_facts(&task).unwrap_or_default().name,
                    has_data: self.service.has_data(task.slot, task.revision),
                });
            }
        }
    }

    fn reschedules(&mut self, task: &Task, healthy: u32) -> bool {
        let due = match task.reprieve {
            _ if self.service.scale == Scale::Global => false,
            None => true,
            Some(Reprieve::Until(time)) => self.has_passed(time),
            Some(Reprieve::Stay) => false,
        };
        let question = |draft: &Self| draft.loss_question(task, healthy);
        let Some(answer) = due.then(|| self.ask(Topic::Loss(task.id), question)).flatten() else {
            return false;
        };
        let lost = self.describe(task);
        let has_failed = self.input.decisions[&Topic::Loss(task.id)].error.is_some();
        match answer.action {
            // The policy may be all that keeps this slot with its data, and `builtin` cannot know.
            Action::Reschedule if has_failed && self.service.has_data(task.slot, task.revision) => {
                self.overrule("the policy failed, so the task waits for its data");
                let until = self.now + self.lost_for(task).clamp(FIRST_RETRY, LONGEST_RETRY);
                self.edit(task.id).reprieve = Some(Reprieve::Until(until));
                self.has_passed(until);
            }
            Action::Reschedule if self.service.pin(task.slot, task.revision).is_none() => {
                self.event(
                    EventKind::Task,
                    format!("{lost} is lost, and moves: {}", answer.reason),
                );
                self.service.homes.remove(&task.slot);
                self.supersede(task);
                return true;
            }
            Action::Wait => {
                let until = self.now + answer.delay();
                self.edit(task.id).reprieve = Some(Reprieve::Until(until));
                self.has_passed(until);
            }
            action => {
                let mut reason = answer.reason;
                if action == Action::Reschedule {
                    reason = "a task leaves its local data only with `reschedule: always`".into();
                    self.overrule(&reason);
                }
                self.event(EventKind::Task, format!("{lost} is lost, and stays: {reason}"));
                self.edit(task.id).reprieve = Some(Reprieve::Stay);
            }
        }
        false
    }

    fn supersede(&mut self, task: &Task) {
        // A singleton may have no duplicate, and a task that never started cannot be one.
        if self.is_singleton(task) || task.intent == Intent::Prepare {
            self.stop(task.id);
        } else {
            let task = self.edit(task.id);
            (task.role, task.reprieve) = (Role::Superseded, None);
        }
    }

    fn lost_for(&self, task: &Task) -> Duration {
        match self.node_of(task).map(|node| node.presence) {
            Some(Presence::Lost { since, .. }) => self.now.since(since),
            _ => Duration::ZERO,
        }
    }

    fn loss_question(&self, task: &Task, healthy: u32) -> Question {
        let template = self.service.template(task.revision);
        Question::OnNodeLost(NodeLostQuestion {
            context: self.context(Hook::OnNodeLost),
            slot: task.slot,
            revision: task.revision,
            node: self.node_facts(task).unwrap_or_default(),
            lost_for_ms: millis(self.lost_for(task)),
            lost_nodes: self.catalog.nodes.values().filter(|node| node.is_lost()).count() as u32,
            total_nodes: self.catalog.nodes.len() as u32,
            healthy,
            total: self.service.slots.len() as u32,
            has_local_state: self.service.has_data(task.slot, task.revision),
            singleton: template.singleton,
            reschedule: self.service.settings.reschedule,
        })
    }
}
