//! A scheduled service: it has slots only during a run.
//!
//! A tick is marked as handled by the plan that begins its run. Only one plan can apply to a version
//! of the record, so no tick runs twice, whoever supervises.

use std::time::Duration;

use super::Draft;
use crate::{
    model::{
        AlertKind, EventKind, Intent, Missed, Overlap, Phase, RUNS_KEPT, Role, Run, RunResult,
        Scale, Schedule, Task, TaskState,
    },
    text,
    time::Timestamp,
};

/// A tick that is noticed later than this was missed. A supervisor is replaced well within it.
const LATE: Duration = Duration::from_secs(60);

impl Draft<'_> {
    pub fn follow_schedule(&mut self, schedule: &Schedule) {
        // Each run is placed anew, and is left to finish where it is.
        self.service.rebalancing = false;
        self.await_dependencies();
        self.adopt_target();
        if let Some((result, error)) = self.result_of_run(schedule) {
            self.end_run(result, error);
        }
        if self.service.job.running().is_none() {
            self.clear_slots();
        }
        if self.service.is_stopped() {
            self.service.job.queued = None;
        } else {
            self.follow_ticks(schedule);
        }
        self.fill_empty_slots();
        self.place_pending_tasks();
        self.start_prepared_tasks();
        self.note_unreachable_tasks();
        self.note_later_failures();
        self.clean_up();
    }

    /// A rollout has nothing to replace: the next run takes its revision.
    fn adopt_target(&mut self) {
        let rollout = &mut self.service.rollout;
        if rollout.phase == Phase::Running && !rollout.gated {
            rollout.phase = Phase::Completed;
            let message = format!("the next run is of revision {}", rollout.target);
            self.event(EventKind::Rollout, message);
        }
    }

    /// Nothing unless a run is under way, and is over.
    fn result_of_run(&mut self, schedule: &Schedule) -> Option<(RunResult, Option<String>)> {
        let started_at = self.service.job.running()?.started_at;
        if self.service.is_stopped() {
            return Some((RunResult::Stopped, Some("the service was stopped".into())));
        }
        let cannot_start = |it: &Task| {
            it.intent == Intent::Prepare && (self.is_on_lost_node(it) || self.is_being_drained(it))
        };
        for task in self.tasks_where(|it| {
            self.service.scale != Scale::Global && it.end.is_none() && cannot_start(it)
        }) {
            self.stop(task.id);
            self.fill_empty_slots();
        }
        let failure = |slot| match self.primary(slot) {
            // It may have done its work, or some of it, so it is not tried elsewhere.
            Some(task) if self.is_on_lost_node(task) => {
                Some(format!("{} was lost with its node", self.describe(task)))
            }
            Some(task) if self.state(task) == TaskState::Running => None,
            Some(task) => {
                let trouble =
                    super::tasks::trouble(&self.service, task, self.report(task), self.now);
                trouble.map(|it| format!("{} {it}", self.describe(task)))
            }
            None => Some(format!("{} was stopped with its node", self.service.slot_name(slot))),
        };
        let has_completed = |slot| {
            self.primary(slot)
                .and_then(|it| it.end.as_ref())
                .is_some_and(|it| it.state == TaskState::Completed)
        };
        let error = self.slots().into_iter().find_map(failure);
        if self.slots().into_iter().all(|slot| has_completed(slot) || failure(slot).is_some()) {
            return Some((
                if error.is_some() { RunResult::Failed } else { RunResult::Succeeded },
                error,
            ));
        }
        // One that has failed beside others that go on must not be started again.
        for slot in
            self.slots().into_iter().filter(|it| self.primary(*it).is_none()).collect::<Vec<_>>()
        {
            self.service.slots.remove(&slot);
            self.service.job.runs.last_mut()?.error.clone_from(&error);
        }
        let timeout = schedule.timeout.filter(|it| self.has_passed(started_at + *it))?;
        Some((
            RunResult::Failed,
            Some(format!("it did not end within {}", text::duration(timeout))),
        ))
    }

    fn end_run(&mut self, result: RunResult, error: Option<String>) {
        let Some(run) = self.service.job.runs.last_mut() else { return };
        let result = if result == RunResult::Succeeded && run.error.is_some() {
            RunResult::Failed
        } else {
            result
        };
        let error = error.or(run.error.take()).map(|it| text::clip(&it, 512));
        (run.result, run.error, run.ended_at) = (result, error.clone(), Some(self.now));
        let Run { number, revision, .. } = *run;
        if let Some(error) = error {
            let message = format!("run {number} {result}: {error}");
            if result == RunResult::Failed {
                self.alert(AlertKind::JobFailed, &message);
            }
            self.event(EventKind::Task, message);
        } else if self.service.revisions.contains_key(&revision)
            && revision == self.service.rollout.target
            && self.service.newest_stable(None) != Some(revision)
        {
            self.mark_stable(revision);
        }
        self.clear_slots();
    }

    fn clear_slots(&mut self) {
        self.service.slots.clear();
        self.service.replacements.clear();
        for task in self.tasks_where(|it| it.intent != Intent::Stop) {
            self.stop(task.id);
        }
    }

    fn follow_ticks(&mut self, schedule: &Schedule) {
        let Ok(ticks) = schedule.ticks(self.catalog.settings.time_zone.as_deref()) else { return };
        let handled_until = self.service.job.handled_until;
        ticks.after(self.now.max(handled_until)).map(|next| self.has_passed(next));
        if self.revision_for_new_slots().is_none() {
            return;
        }
        let mut due = ticks.latest(handled_until, self.now);
        self.service.job.handled_until = due.unwrap_or(handled_until);
        if let Some(tick) =
            due.take_if(|it| schedule.missed == Missed::Skip && self.now.since(*it) > LATE)
        {
            self.event(
                EventKind::Service,
                format!("the tick of {tick} was missed, and is skipped"),
            );
        }
        if let Some(tick) = due.filter(|_| self.service.job.running().is_some()) {
            // After an outage the run may have ended long before the tick, with its node yet to say so.
            let is_made_up = schedule.overlap == Overlap::Skip && self.now.since(tick) > LATE;
            self.overlap(tick, if is_made_up { Overlap::Queue } else { schedule.overlap });
        }
        if self.service.job.running().is_none()
            && (due.is_some() || self.service.job.queued.is_some())
        {
            self.begin_run(due, schedule);
        }
    }

    fn overlap(&mut self, tick: Timestamp, overlap: Overlap) {
        match (overlap, self.service.job.runs.last_mut()) {
            (Overlap::Replace, _) => {
                self.end_run(RunResult::Stopped, Some("the next tick came".into()))
            }
            (Overlap::Skip, Some(run)) => {
                run.skipped = run.skipped.saturating_add(1);
                if let Run { number, skipped: 1, .. } = *run {
                    self.event(
                        EventKind::Service,
                        format!("from {tick} on, ticks are skipped while run {number} goes on"),
                    );
                }
            }
            _ => _ = self.service.job.queued.get_or_insert(self.catalog.index),
        }
    }

    fn begin_run(&mut self, tick: Option<Timestamp>, schedule: &Schedule) {
        let Some(revision) = self.revision_for_new_slots() else { return };
        let slots = match self.service.scale {
            Scale::Global => self.global_slots(),
            Scale::Replicas(count) => (1..=schedule.replicas.unwrap_or(count)).collect(),
        };
        let job = &mut *self.service.job;
        job.runs.push(Run {
            number: job.runs.last().map_or(1, |last| last.number + 1),
            revision,
            tick,
            request: job.queued.take(),
            started_at: self.now,
            ended_at: None,
            result: RunResult::Running,
            error: slots.is_empty().then(|| "it has no replicas, or no node to run on".into()),
            skipped: 0,
        });
        job.runs.drain(..job.runs.len().saturating_sub(RUNS_KEPT));
        for slot in slots {
            self.service.slots.insert(slot, revision);
            let task = self.new_task(slot, revision, Role::Primary);
            self.put(task);
        }
    }
}
