//! Holding an update to what `judge` makes of its requests.
//!
//! The latest answer stays with the supervisor. Only one that changes something enters the record.

use std::time::Duration;

use super::{Draft, Topic, Waiting};
use crate::{
    ids::RevisionNo,
    model::{EventKind, Intent, Judgement, Task, TaskState},
    policy::{Action, Decision, Hook, JudgeQuestion, PeriodFacts, Question, Side},
    signals::{Period, Traffic, Trial},
    time::{Timestamp, millis},
};

const INTERVAL: Duration = Duration::from_secs(1);
const INTERVAL_AFTER_ERRORS: Duration = Duration::from_millis(100);

impl<'a> Draft<'a> {
    pub fn consult_judge(&mut self) {
        if !self.catalog.is_being_judged(&self.service) {
            return;
        }
        let latest = self.input.decisions.get(&Topic::Judge);
        // The next question waits for a plan that records an answer, as that has its memo.
        let is_recording = latest.is_some_and(|decision| self.follow_judge(decision));
        let is_new = |task: &&Task| {
            task.revision == self.service.rollout.target && task.intent == Intent::Run
        };
        let has_healthy_tasks =
            self.service.tasks.values().filter(is_new).any(|it| self.is_healthy(it));
        let watch_end = self.watch_end();
        if !self.catalog.is_being_judged(&self.service) || !has_healthy_tasks && watch_end.is_none()
        {
            return;
        }
        let reason = latest.map(|it| it.answer.reason.clone());
        match (reason, watch_end) {
            (Some(reason), _) if self.awaits_judge() => {
                self.outcome.waiting.insert(0, Waiting::Judge(reason))
            }
            (None, _) if self.awaits_judge() => self.wait(Waiting::Policy(Hook::Judge)),
            (reason, Some(until)) => self.wait(Waiting::Watch { until, reason }),
            _ => {}
        }
        let due = latest.map(|it| {
            let has_failed_since =
                self.trial().is_some_and(|trial| trial.last_error_at >= Some(it.at));
            let next = it.at + if has_failed_since { INTERVAL_AFTER_ERRORS } else { INTERVAL };
            watch_end.filter(|end| *end > it.at).map_or(next, |end| next.min(end))
        });
        if !is_recording && due.is_none_or(|due| self.has_passed(due)) {
            let question = self.judge_question(watch_end);
            self.outcome.questions.push((Topic::Judge, question));
        }
    }

    /// Returns whether it is worth recording.
    fn follow_judge(&mut self, decision: &Decision) -> bool {
        let (answer, before) = (&decision.answer, *self.service.rollout.judgement);
        let judgement = match answer.action {
            Action::Pass if !self.catalog.is_judged(&self.service) => before,
            Action::Pass => Judgement::Passed,
            Action::Wait => Judgement::Waiting { share: *answer.share },
            action => {
                self.record(decision);
                self.record_unjudged_failures();
                self.give_up(action, answer.reason.clone());
                return true;
            }
        };
        let last = self.input.service.decisions_on(Hook::Judge).next();
        let is_new = |it: &Decision| {
            it.at < self.service.rollout.started_at.min(decision.at) || !decision.repeats(it)
        };
        if judgement == before && !last.is_none_or(is_new) {
            return false;
        }
        if judgement == Judgement::Passed && before != judgement {
            self.event(
                EventKind::Rollout,
                format!("revision {} has passed: {}", self.service.rollout.target, answer.reason),
            );
        }
        *self.service.rollout.judgement = judgement;
        self.record(decision);
        true
    }

    /// Whether there are new tasks to judge, and they have not passed. They need not be known to be
    /// healthy, as a supervisor that has just taken over knows that of none.
    pub fn awaits_judge(&self) -> bool {
        let rollout = &self.service.rollout;
        let is_new = |it: &Task| {
            it.revision == rollout.target
                && it.intent != Intent::Stop
                && !rollout.failed.contains(&it.slot)
                && !self.is_on_lost_node(it)
                && !self.was_left_broken(it)
        };
        rollout.is_active() && self.has_yet_to_pass() && self.service.tasks.values().any(is_new)
    }

    pub fn has_yet_to_pass(&self) -> bool {
        self.catalog.is_judged(&self.service)
            && *self.service.rollout.judgement != Judgement::Passed
    }

    /// Whether a rollback still waits for the nodes to take the traffic off what it leaves.
    pub fn awaits_withdrawal(&mut self) -> bool {
        let Judgement::Withdrawing { deadline } = *self.service.rollout.judgement else {
            return false;
        };
        if !self.signals().is_some_and(|it| it.is_withdrawn_everywhere())
            && !self.has_passed(deadline)
        {
            self.wait(Waiting::Withdrawal(self.service.rollout.submitted));
            return true;
        }
        *self.service.rollout.judgement = Judgement::Withdrawn;
        false
    }

    /// For a rollout that has nothing else left to do: whether `x-mesh.watch` keeps it open.
    pub fn keep_watching(&mut self) -> bool {
        if self.service.settings.watch.is_zero() || !self.catalog.is_being_judged(&self.service) {
            return false;
        }
        self.service.rollout.replaced_at.get_or_insert(self.now);
        self.input.decisions.get(&Topic::Judge).is_none_or(|it| Some(it.at) < self.watch_end())
    }

    /// In that time, a failure is for `judge` to weigh.
    pub fn is_watched(&self) -> bool {
        self.catalog.is_judged(&self.service) && self.watch_end().is_some_and(|end| self.now < end)
    }

    /// A supervisor that takes over watches for the whole time, as it knows nothing of the time before.
    fn watch_end(&self) -> Option<Timestamp> {
        let seen_from = self.trial().map_or(self.now, |it| it.began_at);
        self.service.rollout.replaced_at.map(|at| at.max(seen_from) + *self.service.settings.watch)
    }

    fn trial(&self) -> Option<&'a Trial> {
        self.signals()?.trial(self.service.rollout.id)
    }

    fn judge_question(&self, watch_end: Option<Timestamp>) -> Question {
        let (rollout, signals) = (&self.service.rollout, self.signals());
        let stable_revision = self.service.newest_stable(Some(rollout.target));
        let trial = self.trial().filter(|_| signals.is_some_and(|it| it.has_traffic(self.now)));
        let (new, stable) = trial.map(Trial::totals).unzip();
        let facts = |it: &Period| PeriodFacts {
            seconds: it.until.since(it.from).as_secs_f64(),
            new: it.new.facts(),
            stable: it.stable.facts(),
        };
        let live_nodes = || self.catalog.nodes.values().filter(|it| !it.is_lost()).count();
        Question::Judge(JudgeQuestion {
            context: self.context(Hook::Judge),
            revision: rollout.target,
            stable_revision,
            new: self.side(Some(rollout.target), new),
            stable: self.side(stable_revision, stable),
            periods: trial.into_iter().flat_map(|it| &it.periods).map(facts).collect(),
            baseline: signals
                .and_then(|it| it.recent(stable_revision?, self.now))
                .map(|it| it.facts()),
            share: match *rollout.judgement {
                Judgement::Waiting { share } => share,
                _ => None,
            },
            passed: *rollout.judgement == Judgement::Passed,
            watch_left_ms: watch_end.map(|end| millis(end.since(self.now))),
            silent_nodes: signals.map_or_else(live_nodes, |it| it.silent_nodes(self.now)) as u32,
        })
    }

    fn side(&self, revision: Option<RevisionNo>, traffic: Option<Traffic>) -> Side {
        let mut tasks = self.live_tasks();
        tasks.retain(|it| Some(it.revision) == revision);
        let failures = |task: &Task| match &task.end {
            Some(end) => u32::from(end.state == TaskState::Failed && task.judged != u32::MAX),
            None => self.report(task).map_or(0, |it| it.failures.saturating_sub(task.judged)),
        };
        Side {
            tasks: tasks.len() as u32,
            healthy: tasks.iter().filter(|it| self.is_healthy(it)).count() as u32,
            failures: tasks.iter().map(failures).fold(0, u32::saturating_add),
            traffic: traffic.map(|it| it.facts()),
        }
    }
}
