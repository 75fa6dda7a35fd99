//! Stepping slots towards the target revision, from whichever ones they are on.
//!
//! A step gives each of its slots a candidate. Stop-first, the candidate is only prepared, and
//! takes over when its agent says that it could start. Start-first, it takes over when healthy.
//! Until then the slot and its task are untouched, so giving up costs nothing.

use super::{Draft, Topic, Waiting};
use crate::{
    ids::SlotNo,
    model::{
        Course, EventKind, Intent, Milestone, Order, Phase, Role, Rollout, Scale, Task, TaskState,
    },
    policy::{Action, Hook, PaceQuestion, Question},
    text,
    time::millis,
};

/// Where a slot stands in the rollout.
#[derive(Clone, Copy, PartialEq)]
enum SlotProgress {
    /// It has yet to get a task of the target revision.
    Due,
    Underway,
    /// Healthy, and still within `monitor`.
    Up,
    Proven,
    Failed,
    /// It stays on a lost node.
    OutOfReach,
}

impl Draft<'_> {
    pub fn drop_stale_candidates(&mut self) {
        for task in self.tasks_where(|task| task.is(Role::Candidate)) {
            let rollout = &self.service.rollout;
            let wanted = match task.rollout {
                None => {
                    let drained =
                        self.primary(task.slot).is_some_and(|it| self.is_being_drained(it));
                    let current = self.service.slots.get(&task.slot) == Some(&task.revision);
                    (drained || self.service.rebalancing || self.is_beside_successor(&task))
                        && current
                        || self.service.replacements.get(&task.slot) == Some(&task.revision)
                }
                Some(_) if !self.is_on_trial(&task) => false,
                // One that failed, and was let go on, may yet prove itself.
                Some(_) => {
                    rollout.is_active() || rollout.went_through() && !self.cannot_recover(&task)
                }
            };
            if !wanted || self.is_being_drained(&task) {
                self.stop(task.id);
            }
        }
    }

    pub fn promote_candidates(&mut self) {
        if self.awaits_verdict() {
            return;
        }
        let candidates = self.tasks_where(|task| task.is(Role::Candidate));
        let on_probation = !candidates.is_empty() && self.is_on_probation();
        let awaits_judge = !candidates.is_empty() && self.awaits_judge();
        for task in candidates {
            let must_prove = on_probation || self.service.rollout.failed.contains(&task.slot);
            let ready = match task.intent {
                _ if self.is_beside_successor(&task) => false,
                Intent::Prepare => self.state(&task) == TaskState::Ready,
                _ if task.rollout.is_some() && awaits_judge => false,
                _ if task.rollout.is_some() && must_prove => self.is_proven(&task),
                _ => self.is_up(&task),
            };
            if ready {
                self.promote(&task);
            }
        }
    }

    pub fn promote(&mut self, task: &Task) {
        let outgoing = |it: &&Task| it.is(Role::Primary) || it.is(Role::Extra);
        for id in self.tasks_in(task.slot).filter(outgoing).map(|it| it.id).collect::<Vec<_>>() {
            self.stop(id);
        }
        self.edit(task.id).role = Role::Primary;
        self.service.slots.insert(task.slot, task.revision);
        self.note_replaced(task);
        self.settle_home(task);
    }

    /// Nothing more is put at risk while a failure is before the policy.
    fn awaits_verdict(&self) -> bool {
        self.outcome.questions.iter().any(|(topic, _)| matches!(topic, Topic::Failure { .. }))
    }

    pub fn advance_rollout(&mut self) {
        self.reopen_if_unfinished();
        if self.service.has_interrupted_update() {
            return self.await_slots();
        }
        let rollout = &self.service.rollout;
        if rollout.phase == Phase::Paused {
            self.wait(Waiting::Resume(rollout.reason.clone().unwrap_or_default()));
        }
        let rollout = &self.service.rollout;
        if !rollout.is_active() || rollout.gated || self.awaits_verdict() || !self.finish_step() {
            return;
        }
        if self.service.rollout.phase == Phase::Paused || self.awaits_judge() {
            return;
        }
        let slots: Vec<_> =
            self.slots().into_iter().map(|slot| (slot, self.progress_of(slot))).collect();
        if slots.iter().any(|(_, progress)| *progress == SlotProgress::Due) {
            self.take_step(&slots);
        } else {
            self.conclude(&slots);
        }
    }

    fn await_slots(&mut self) {
        let rollout = &mut self.service.rollout;
        // Neither the step nor `x-mesh.watch` has anything left to go by.
        rollout.steps.batch.clear();
        *rollout.replaced_at = None;
        let (revision, service) = (rollout.target, self.service.name.clone());
        let reason = match *self.service.is_suspended {
            true => Waiting::Unsuspend { service, revision },
            false => Waiting::Replicas(revision),
        };
        self.outcome.waiting.insert(0, reason);
    }

    fn progress_of(&self, slot: SlotNo) -> SlotProgress {
        let rollout = &self.service.rollout;
        let primary = self.primary(slot);
        let pinned_to = self.service.pin(slot, self.service.slots[&slot]);
        let home_is_lost = pinned_to
            .and_then(|id| self.catalog.nodes.get(&id))
            .is_some_and(|it| it.is_lost())
            || self.catalog.awaited_node(&self.service, slot, self.service.slots[&slot]).is_some();
        let on_target = self.service.slots[&slot] == rollout.target;
        match primary {
            _ if rollout.failed.contains(&slot) => SlotProgress::Failed,
            // A rollback touches only the slots that left its revision.
            Some(task)
                if on_target && rollout.course == Course::Rollback && !self.is_on_trial(task) =>
            {
                SlotProgress::Proven
            }
            Some(task) if on_target && self.is_proven(task) => SlotProgress::Proven,
            _ if home_is_lost || primary.is_some_and(|it| self.is_on_lost_node(it)) => {
                SlotProgress::OutOfReach
            }
            _ if self.candidate(slot).is_some_and(|it| self.is_on_trial(it)) => {
                SlotProgress::Underway
            }
            _ if !on_target => SlotProgress::Due,
            Some(task) if self.was_left_broken(task) => SlotProgress::Due,
            Some(task) if self.is_up(task) => SlotProgress::Up,
            _ => SlotProgress::Underway,
        }
    }

    /// By an earlier rollout of its revision, so that this one replaces it.
    pub fn was_left_broken(&self, task: &Task) -> bool {
        !self.is_on_trial(task) && self.is_broken(task)
    }

    pub fn is_broken(&self, task: &Task) -> bool {
        let has_failed = self.report(task).is_some_and(|report| report.failures > 0);
        has_failed && !self.is_proven(task)
            || self.state(task) == TaskState::Pending
            || self.cannot_recover(task)
    }

    /// Whether a step must outlive `monitor`: the first, and any that follow only failures. So a
    /// version that crashes after a few seconds never reaches every slot.
    fn is_on_probation(&self) -> bool {
        let has_proved_it = |slot: &SlotNo| {
            self.progress_of(*slot) == SlotProgress::Proven
                && self.primary(*slot).is_some_and(|it| self.is_on_trial(it))
        };
        self.service.rollout.steps.taken <= 1 || !self.service.slots.keys().any(has_proved_it)
    }

    /// Sees the step in progress through, and returns whether it is over.
    fn finish_step(&mut self) -> bool {
        let (steps, on_probation) = (self.service.rollout.steps.clone(), self.is_on_probation());
        let mut over = true;
        for slot in steps
            .batch
            .iter()
            .copied()
            .filter(|it| self.service.slots.contains_key(it))
            .collect::<Vec<_>>()
        {
            let stopping = self.tasks_in(slot).find(|task| self.is_stopping(task));
            if let Some(reason) = stopping.map(|task| self.awaited_exit(task)) {
                self.wait(reason);
                over = false;
            }
            match self.progress_of(slot) {
                SlotProgress::Due => self.add_candidate(slot),
                SlotProgress::Underway => self.wait_for(slot),
                SlotProgress::Up if on_probation => self.wait_for(slot),
                _ => continue,
            }
            over = false;
        }
        if over && !steps.batch.is_empty() {
            let steps = &mut self.service.rollout.steps;
            steps.batch.clear();
            steps.last_finished_at = Some(self.now);
        }
        over
    }

    fn add_candidate(&mut self, slot: SlotNo) {
        if self.moving_first.contains(&slot) {
            return;
        }
        if let Some(other) = self.candidate(slot) {
            self.stop(other.id);
        }
        let task = self.new_task(slot, self.service.rollout.target, Role::Candidate);
        self.put(task);
    }

    fn wait_for(&mut self, slot: SlotNo) {
        let Some(task) = self.candidate(slot).or(self.primary(slot)) else { return };
        let slot = self.service.slot_name(slot);
        match self.state(task) {
            // Placement says why.
            TaskState::Pending => {}
            TaskState::Running if self.service.settings.must_complete => {
                self.wait(Waiting::Completion { slot })
            }
            TaskState::Running => self.wait(Waiting::Monitor { slot }),
            _ => self.wait(self.awaited_health(task)),
        }
    }

    fn take_step(&mut self, slots: &[(SlotNo, SlotProgress)]) {
        let due = slots.iter().filter(|(_, progress)| *progress == SlotProgress::Due);
        let mut due: Vec<SlotNo> = due.map(|(slot, _)| *slot).collect();
        // Broken slots go first: replacing them takes nothing down.
        due.sort_by_key(|slot| self.is_sound(*slot));
        let unhealthy = due.iter().take_while(|slot| !self.is_sound(**slot)).count();
        if self.service.rollout.course != Course::Initial {
            let Some(count) = self.pace(slots, due.len(), unhealthy) else { return };
            // So that a judge has old tasks to compare with, and to give the traffic back to.
            due.truncate(if self.has_yet_to_pass() {
                count.min((slots.len() / 2).max(1))
            } else {
                count
            });
        }
        due.iter().for_each(|slot| self.add_candidate(*slot));
        let steps = &mut self.service.rollout.steps;
        steps.taken += 1;
        steps.batch = due.into_iter().collect();
        (steps.hold_until, steps.resumed) = (None, false);
    }

    pub fn is_sound(&self, slot: SlotNo) -> bool {
        self.primary(slot).is_some_and(|task| self.is_up(task) && !self.is_broken(task))
    }

    /// How many slots the policy lets go now.
    fn pace(
        &mut self,
        slots: &[(SlotNo, SlotProgress)],
        due: usize,
        unhealthy: usize,
    ) -> Option<usize> {
        let rollout = self.service.rollout.clone();
        if let Some(until) = rollout.steps.hold_until.filter(|until| !self.has_passed(*until)) {
            self.wait(Waiting::Hold(until));
            return None;
        }
        let topic = Topic::Pace { rolling_back: rollout.goes_back(), failed: rollout.failed.len() };
        let answer = self.ask(topic, |draft| draft.pace_question(slots, due, unhealthy))?;
        match answer.action {
            Action::Advance => return Some(answer.slots as usize),
            Action::Hold => {
                let until = self.now + answer.delay();
                self.service.rollout.steps.hold_until = Some(until);
                self.has_passed(until);
            }
            _ => {
                self.event(EventKind::Rollout, format!("paused: {}", answer.reason));
                self.service.rollout.phase = Phase::Paused;
                self.service.rollout.reason = Some(answer.reason);
            }
        }
        None
    }

    fn pace_question(
        &self,
        slots: &[(SlotNo, SlotProgress)],
        due: usize,
        unhealthy: usize,
    ) -> Question {
        let (rollout, config) = (&self.service.rollout, self.service.config());
        let updated =
            self.service.slots.values().filter(|revision| **revision == rollout.target).count();
        Question::Pace(PaceQuestion {
            context: self.context(Hook::Pace),
            revision: rollout.target,
            total: slots.len() as u32,
            updated: updated.min(slots.len() - due) as u32,
            remaining: due as u32,
            remaining_unhealthy: unhealthy as u32,
            failed: rollout.failed.len() as u32,
            // By the same measure as `remaining_unhealthy`, which a policy may take as free to go.
            healthy: slots.iter().filter(|(slot, _)| self.is_sound(*slot)).count() as u32,
            steps_taken: rollout.steps.taken,
            since_last_step_ms: rollout.steps.last_finished_at.map(|at| millis(self.now.since(at))),
            resumed: rollout.steps.resumed,
            rolling_back: rollout.goes_back(),
            start_first: config.order == Order::StartFirst,
            started_at_ms: rollout.started_at.0,
            parallelism: config.parallelism,
            delay_ms: millis(config.delay),
        })
    }

    /// Ends the rollout once every slot has proved itself or failed, and the old tasks are gone.
    fn conclude(&mut self, slots: &[(SlotNo, SlotProgress)]) {
        let global = self.service.scale == Scale::Global;
        let mut over = true;
        for (slot, progress) in slots {
            match progress {
                SlotProgress::Underway | SlotProgress::Up => self.wait_for(*slot),
                // One dead host must not hold up every deploy of a global service.
                SlotProgress::OutOfReach if !global => {}
                _ => continue,
            }
            over = false;
        }
        for task in self.tasks_where(|task| self.is_stopping(task)) {
            self.wait(self.awaited_exit(&task));
            over = false;
        }
        if !over {
            return;
        }
        let proven = slots.iter().filter(|(_, progress)| *progress == SlotProgress::Proven).count();
        if proven > 0 && self.keep_watching() {
            return;
        }
        let (failed, total) = (self.service.rollout.failed.len(), slots.len());
        let ratio = if *self.service.rollout.is_accepted {
            1.0
        } else {
            self.service.config().max_failure_ratio
        };
        let missed = self.nodes_lost_meanwhile(slots);
        let shortfall = if !missed.is_empty() {
            Some(format!("it did not reach {}, lost meanwhile", text::list(missed)))
        } else if failed > 0 && (proven == 0 || failed as f64 / total as f64 > ratio) {
            Some(format!("{failed} of {} failed", text::count(total, "slot")))
        } else {
            None
        };
        let target = self.service.rollout.target;
        if let Some(reason) = shortfall {
            self.event(EventKind::Rollout, format!("revision {target} ended unstable: {reason}"));
            return self.service.rollout.give_up(Phase::Unstable, reason, self.catalog.index);
        }
        self.service.rollout.phase = Phase::Completed;
        if proven > 0 {
            self.mark_stable(target);
        }
        let verb = if self.service.rollout.goes_back() { "rolled back to" } else { "rolled out" };
        self.event(EventKind::Rollout, format!("{verb} revision {target}"));
    }

    /// In the draft too, so that this plan's cleanup no longer protects the stable one before.
    pub fn mark_stable(&mut self, revision: u32) {
        self.changes.stable = Some(revision);
        self.service.revisions[&revision].stable_at = Some(self.catalog.index + 1);
    }

    fn nodes_lost_meanwhile(&self, slots: &[(SlotNo, SlotProgress)]) -> Vec<String> {
        let out_of_reach =
            slots.iter().filter(|(_, progress)| *progress == SlotProgress::OutOfReach);
        let nodes = out_of_reach
            .filter_map(|(slot, _)| self.catalog.nodes.get(self.service.homes.get(slot)?));
        let lately = nodes.filter(|node| node.changed_at > self.service.rollout.id);
        lately.map(|node| node.name().into()).collect()
    }

    /// A global slot that was out of reach catches up when its node returns, and a revision that was
    /// deployed with no replicas is judged once it has some.
    fn reopen_if_unfinished(&mut self) {
        let rollout = &self.service.rollout;
        let is_unjudged = rollout.phase == Phase::Completed && self.has_yet_to_pass();
        let is_unfinished = |(slot, revision): (&SlotNo, &u32)| match *revision == rollout.target {
            true if !is_unjudged => false,
            true => {
                !matches!(self.progress_of(*slot), SlotProgress::OutOfReach | SlotProgress::Failed)
            }
            false => self.progress_of(*slot) == SlotProgress::Due,
        };
        if rollout.went_through() && self.service.slots.iter().any(is_unfinished) {
            self.service.rollout =
                Rollout { phase: Phase::Running, cleaned: false, ..rollout.clone() };
        }
    }

    /// Records what others need to know and could not tell from the tasks' records.
    pub fn record_progress(&mut self) {
        let rollout = &self.service.rollout;
        let (target, initial) = (rollout.target, rollout.course == Course::Initial);
        let all = |test: &dyn Fn(&Task) -> bool| {
            let passes = |slot: &SlotNo| {
                self.primary(*slot).is_some_and(|it| it.revision == target && test(it))
            };
            !self.service.slots.is_empty() && self.service.slots.keys().all(passes)
        };
        if rollout.is_active() {
            if initial && !self.service.bindings.is_empty() {
                let reached = if all(&|task| self.is_up(task)) {
                    Milestone::Healthy
                } else if all(&|task| {
                    self.report(task).is_some_and(|it| it.pid.is_some() || it.exit.is_some())
                }) {
                    Milestone::Started
                } else {
                    Milestone::Nothing
                };
                self.service.rollout.reached = rollout.reached.max(reached);
            }
        } else if self.service.revisions[&target].stable_at.is_none()
            && (rollout.phase == Phase::Completed || !self.catalog.is_judged(&self.service))
            && !self.has_yet_to_pass()
        {
            // It was deployed with no replicas, or its first deployment came right after all.
            let spotless =
                |task: &Task| initial || self.report(task).is_some_and(|it| it.failures == 0);
            if all(&|task| self.is_proven(task) && spotless(task)) {
                self.mark_stable(target);
            }
        }
    }
}
