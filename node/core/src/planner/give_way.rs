//! A rollout that is in the way of a drain.
//!
//! A slot has one candidate at a time, and a rollout's may stay for as long as its judge likes. So a slot
//! on a drained node gives that candidate up, moves on its old revision, and then gets another.

use super::{Draft, Waiting, placement::Where};
use crate::model::{Intent, Role, Task};

impl Draft<'_> {
    pub fn give_way_to_moves(&mut self) {
        let is_judged = self.service.rollout.is_active() && self.has_yet_to_pass();
        let mut blocked = Vec::new();
        for task in self.tasks_where(|it| it.is(Role::Primary) && self.is_being_drained(it)) {
            match self.candidate(task.slot) {
                // A move that does not work must not hold up the update that might fix it.
                Some(twin) if twin.rollout.is_none() => {
                    let goes_first = is_judged && !self.is_broken(twin);
                    self.moving_first.extend(goes_first.then_some(task.slot));
                }
                Some(new) if new.node.is_none() || self.has_failed_in_rollout(new) => {
                    blocked.push(task)
                }
                // It is about to take the slot over.
                Some(new) if new.intent == Intent::Prepare => {}
                _ if is_judged => blocked.push(task),
                _ => {}
            }
        }
        if blocked.is_empty() {
            return;
        }
        // The rollout's tasks may hold the very room that the moves need.
        let mut scratch = self.scratch();
        for task in &blocked {
            for other in self.tasks_in(task.slot).filter(|it| it.role == Role::Candidate) {
                scratch.forget(other.id, None);
            }
        }
        let mut placer = scratch.placer();
        for task in blocked {
            if !scratch.is_movable(&task) {
                continue;
            }
            let (twin, slot) = (scratch.twin(&task), self.service.slot_name(task.slot));
            match scratch.choose_node(&mut placer, &twin, true, Where::Elsewhere) {
                Ok(_) => self.give_way_to(&task, is_judged),
                Err(misfits) => {
                    let reason = Waiting::RoomToMove { slot, misfits };
                    scratch.wait(reason.clone());
                    self.wait(reason);
                }
            }
        }
    }

    /// `task` is a primary that has a node to move to.
    fn give_way_to(&mut self, task: &Task, is_judged: bool) {
        let candidate = self.candidate(task.slot).cloned();
        if let Some(failed) = candidate.as_ref().filter(|it| self.has_failed_in_rollout(it)) {
            return self.stop(failed.id);
        }
        // Only when that has ended is it known whether it failed.
        let is_twin_stopping = self
            .tasks_in(task.slot)
            .any(|it| it.role == Role::Candidate && it.rollout.is_none() && self.is_stopping(it));
        if !is_judged || is_twin_stopping {
            return;
        }
        if self.is_broken(task) || self.has_failed_to_move(task) {
            if candidate.is_some_and(|it| it.intent == Intent::Run) {
                self.wait(Waiting::JudgedSlot { slot: self.service.slot_name(task.slot) });
            }
            return;
        }
        candidate.iter().for_each(|it| self.stop(it.id));
        self.moving_first.insert(task.slot);
    }

    /// Whether `candidate` is a rollout's, which has gone on without it.
    pub fn has_failed_in_rollout(&self, candidate: &Task) -> bool {
        candidate.rollout.is_some() && self.service.rollout.failed.contains(&candidate.slot)
    }

    /// During this rollout. Trying again would only take the judge's task away over and over.
    fn has_failed_to_move(&self, task: &Task) -> bool {
        let since = task.created_at.max(self.service.rollout.started_at);
        self.service.ended.iter().chain(&self.changes.ended).any(|it| {
            (it.slot, it.revision) == (task.slot, task.revision)
                && it.created_at >= since
                && it.ending.failure.is_some()
        })
    }

    /// Whether a candidate that a rollout has given up still takes room in `task`'s slot.
    pub fn awaits_candidates_exit(&self, task: &Task) -> bool {
        self.tasks_in(task.slot)
            .any(|it| it.role == Role::Candidate && it.rollout.is_some() && self.is_stopping(it))
    }
}
