//! Tasks that fail, and during a rollout what `on-failure` makes of that.

use std::time::Duration;

use super::{Draft, Topic, Waiting, placement::Where};
use crate::{
    model::{AlertKind, Cause, Course, EventKind, Failure, Incident, Phase, Role, Task, TaskState},
    policy::{Action, Answer, FailureQuestion, Hook, PastFailure, Question, RevisionHealth},
    text,
};

const INCIDENTS: usize = 8;
/// Of one slot in one rollout. A new task has no backoff, so `retry` must end somewhere.
const MAX_RETRIES: u32 = 10;
/// A task's first few failures each make an event. Later ones are merged, for up to `QUIET`.
const FAILURES_TOLD: u32 = 3;
const QUIET: Duration = Duration::from_secs(300);
/// A task that fails again within this is in a crash loop.
const SHORT_RUN: Duration = Duration::from_secs(60);

impl Draft<'_> {
    pub fn judge_failures(&mut self) {
        let watched = |task: &Task| task.is(Role::Primary) || task.is(Role::Candidate);
        for task in self.tasks_where(watched) {
            if !self.service.rollout.is_active() || self.is_watched() {
                return;
            }
            if !self.is_on_trial(&task) {
                continue;
            }
            let Some((count, failure)) = self.new_failure(&task) else { continue };
            if self.counts_against_rollout(&task, &failure) {
                // The next question's count depends on this answer.
                let Some(answer) = self.ask_about(&task, &failure) else { return };
                self.edit(task.id).judged = count;
                self.record_incident(&task, failure);
                self.follow(&task, answer);
                continue;
            }
            if self.service.rollout.course == Course::Initial {
                self.record_incident(&task, failure);
                self.alert_if_looping(&task);
            }
            self.edit(task.id).judged = count;
        }
    }

    /// For when `judge` ends a rollout, so that the deploying user sees them.
    pub fn record_unjudged_failures(&mut self) {
        for task in self.tasks_where(|task| self.is_on_trial(task) && task.node.is_some()) {
            if let Some((_, failure)) = self.new_failure(&task) {
                self.record_incident(&task, failure);
            }
        }
    }

    /// Tells of the tasks that fail with no rollout watching them.
    pub fn note_later_failures(&mut self) {
        let mut is_quiet = None;
        let is_judged = |task: &Task| self.service.rollout.is_active() && self.is_on_trial(task);
        let has_trouble = |task: &Task| {
            task.end.as_ref().is_some_and(|end| end.state == TaskState::Failed)
                || self.report(task).is_some_and(|it| it.failures > 0 || it.progress.is_some())
        };
        for task in self.tasks_where(|it| it.is(Role::Primary) && !is_judged(it) && has_trouble(it))
        {
            let is_at_rest = !self.service.rollout.is_active();
            match self.state(&task) {
                TaskState::Failed if is_at_rest => {
                    self.wait(Waiting::Redeploy { slot: self.service.slot_name(task.slot) });
                }
                TaskState::Failed | TaskState::Running | TaskState::Completed | TaskState::Lost => {
                }
                _ if is_at_rest => self.wait(self.awaited_health(&task)),
                _ => {}
            }
            let report =
                self.report(&task).filter(|it| !it.state.has_ended() && it.failures > task.judged);
            // Ever more rarely, so that a crash loop costs the catalog few writes.
            let Some(report) = report.filter(|it| {
                it.failures <= FAILURES_TOLD
                    || it.failures > task.judged.saturating_mul(4)
                    || *is_quiet.get_or_insert_with(|| self.is_quiet())
            }) else {
                continue;
            };
            let message = format!(
                "{} (revision {}) {}, and is restarted; it has failed {}",
                self.describe(&task),
                task.revision,
                report.last_failure.as_ref().map_or("failed", |it| &it.message),
                text::count(report.failures as usize, "time")
            );
            self.event(EventKind::Task, message);
            self.edit(task.id).judged = report.failures;
            self.alert_if_looping(&task);
        }
    }

    fn alert_if_looping(&mut self, task: &Task) {
        let report = self.report(task).filter(|it| it.failures >= FAILURES_TOLD);
        let last = report.and_then(|it| Some((it.failures, it.last_failure.as_ref()?)));
        if let Some((count, last)) = last.filter(|(_, it)| it.healthy_for < Some(SHORT_RUN)) {
            self.alert(
                AlertKind::CrashLoop,
                &format!(
                    "{} keeps failing, {count} times so far; it last {}",
                    self.describe(task),
                    last.message
                ),
            );
        }
    }

    /// Whether nothing has been told of the service's tasks for a while.
    fn is_quiet(&self) -> bool {
        let mut recent =
            self.catalog.events.iter().rev().take_while(|it| self.now.since(it.at) < QUIET);
        !recent
            .any(|it| it.kind == EventKind::Task && it.service.as_ref() == Some(&self.service.name))
    }

    /// The task's count of failures and its latest, if the rollout has yet to deal with that.
    fn new_failure(&mut self, task: &Task) -> Option<(u32, Failure)> {
        let counted = self.service.rollout.failed.contains(&task.slot);
        if task.node.is_none() {
            if counted || !self.has_passed(task.created_at + self.service.settings.start_timeout) {
                return None;
            }
            let misfits =
                self.choose_node(&mut self.placer(), task, false, Where::Anywhere).err()?;
            return Some((
                0,
                Failure::new(Cause::Unschedulable, format!("fits on no node: {misfits}")),
            ));
        }
        if let Some(end) = &task.end {
            // Its agent may be gone by now, so the record has the last word.
            let unjudged = end.state == TaskState::Failed && task.judged != u32::MAX;
            return unjudged.then(|| (u32::MAX, end.failure.clone().unwrap_or_default()));
        }
        let report = self.report(task).filter(|report| report.failures > task.judged)?;
        Some((report.failures, report.last_failure.clone()?))
    }

    fn counts_against_rollout(&self, task: &Task, failure: &Failure) -> bool {
        match failure.cause {
            _ if self.cannot_recover(task) => true,
            Cause::CannotStart | Cause::StartTimeout | Cause::Unschedulable => true,
            // It may only be waiting for its database.
            _ if self.service.rollout.course == Course::Initial => false,
            Cause::Exited => true,
            Cause::Unhealthy => {
                failure.healthy_for.is_none_or(|time| time < self.service.monitor())
            }
        }
    }

    fn ask_about(&mut self, task: &Task, failure: &Failure) -> Option<Answer> {
        let rollout = &self.service.rollout;
        let failed = rollout.failed.len() + usize::from(!rollout.failed.contains(&task.slot));
        let topic = Topic::Failure { task: task.id, failed, rolling_back: rollout.goes_back() };
        self.ask(topic, |draft| draft.failure_question(task, failure, failed))
    }

    fn record_incident(&mut self, task: &Task, failure: Failure) {
        let message =
            format!("{} (revision {}) {}", self.describe(task), task.revision, failure.message);
        self.event(EventKind::Task, message);
        let node = self.node_of(task).map(|node| node.name().into());
        let incidents = &mut self.service.rollout.incidents;
        let number = incidents.last().map_or(1, |last| last.number + 1);
        let incident = Incident {
            number,
            task: task.id,
            slot: task.slot,
            revision: task.revision,
            node,
            failure,
        };
        incidents.push_bounded(incident, INCIDENTS);
    }

    fn follow(&mut self, task: &Task, Answer { action, reason, .. }: Answer) {
        let rollout = &mut self.service.rollout;
        if action == Action::Retry && rollout.retries.get(&task.slot) < Some(&MAX_RETRIES) {
            *rollout.retries.entry(task.slot).or_default() += 1;
            rollout.failed.remove(&task.slot);
            self.event(
                EventKind::Rollout,
                format!("trying {} again: {reason}", self.service.slot_name(task.slot)),
            );
            return self.stop(task.id);
        }
        rollout.failed.insert(task.slot);
        *rollout.is_accepted = action == Action::Accept;
        match action {
            Action::Continue | Action::Accept => {
                self.event(EventKind::Rollout, format!("continuing: {reason}"))
            }
            _ => self.give_up(action, reason),
        }
    }

    /// Rolls back if that is the last answer's `action` and can be done, and else aborts.
    pub fn give_up(&mut self, action: Action, reason: String) {
        let promise = match (action, self.rollback_target()) {
            (Action::Rollback, Ok(revision)) => return self.roll_back(revision, reason),
            (Action::Rollback, Err(promise)) => promise.into(),
            (Action::Retry, _) => format!("a slot is tried again {MAX_RETRIES} times at most"),
            _ => return self.abort(reason),
        };
        self.overrule(&promise);
        self.abort(format!("{reason}; but {promise}"));
    }

    fn rollback_target(&self) -> Result<u32, &'static str> {
        let service = &self.service;
        if service.rollout.goes_back() {
            return Err("a rollback is never rolled back");
        }
        let stable = self.catalog.stable_before_release(service);
        let stable = stable.or_else(|| service.newest_stable(Some(service.rollout.target)));
        let stable = stable.ok_or("there is no stable revision to go back to")?;
        if service.revisions[&stable].ran_to_completion {
            return Err("going back would run a one-shot a second time");
        }
        Ok(stable)
    }

    fn roll_back(&mut self, revision: u32, reason: String) {
        self.event(EventKind::Rollout, format!("rolling back to revision {revision}: {reason}"));
        let is_judged = self.catalog.is_judged(&self.service);
        self.service.rollout.turn_back(revision, reason, is_judged, self.catalog.index, self.now);
    }

    pub fn abort(&mut self, reason: String) {
        self.event(EventKind::Rollout, format!("aborted: {reason}"));
        self.service.rollout.give_up(Phase::Aborted, reason, self.catalog.index);
    }

    fn failure_question(&self, task: &Task, failure: &Failure, failed: usize) -> Question {
        let (service, rollout) = (&self.service, &self.service.rollout);
        let health = |(number, revision): (&u32, &crate::model::Revision)| {
            let tasks: Vec<_> =
                service.tasks.values().filter(|it| it.revision == *number).collect();
            let healthy =
                tasks.iter().filter(|it| it.id != task.id && self.is_up(it)).count() as u32;
            let (tasks, stable) = (tasks.len() as u32, revision.stable_at.is_some());
            (tasks > 0).then_some(RevisionHealth { revision: *number, stable, tasks, healthy })
        };
        let earlier = |it: &Incident| PastFailure {
            slot: it.slot,
            node: it.node.clone(),
            cause: it.failure.cause,
        };
        Question::OnFailure(FailureQuestion {
            context: self.context(Hook::OnFailure),
            failed: failed as u32,
            total: service.slots.len() as u32,
            slot: task.slot,
            revision: task.revision,
            cause: failure.cause,
            message: failure.message.clone(),
            output: failure.output.clone(),
            exit_status: failure.exit.and_then(|exit| exit.status()),
            node: self.node_facts(task),
            revisions: service.revisions.iter().filter_map(health).collect(),
            earlier_failures: rollout.incidents.iter().map(earlier).collect(),
            stable_revision: service.newest_stable(Some(rollout.target)),
            rolling_back: rollout.goes_back(),
            started_at_ms: rollout.started_at.0,
            failure_action: service.config().failure_action,
            max_failure_ratio: service.config().max_failure_ratio,
        })
    }
}
