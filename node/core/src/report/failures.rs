//! Telling a task's recent failures from those that it has recovered from.

use std::{collections::BTreeMap, time::Duration};

use super::TaskReport;
use crate::{
    catalog::RecordedProblems,
    ids::TaskId,
    model::{AlertKind, Exit, TaskState},
    time::Timestamp,
};

const FAILURES_IN_A_LOOP: u32 = 3;
/// A task has recovered once it has been healthy for three times its last run, within these limits.
const RECOVERY: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(300));

/// Of the tasks of one service. Reports count failures, but do not say when those were.
#[derive(Clone, Debug, Default)]
pub struct RecentFailures(BTreeMap<TaskId, Streak>);

#[derive(Clone, Copy, Debug, Default)]
struct Streak {
    /// The task's count in its last report.
    reported: u32,
    /// How many of those came since it last recovered.
    failures: u32,
    ran_out_of_memory: bool,
    /// Set while it is healthy.
    recovers_at: Option<Timestamp>,
}

impl RecentFailures {
    pub fn note(
        &mut self,
        task: TaskId,
        report: &TaskReport,
        recorded: &RecordedProblems,
        now: Timestamp,
    ) {
        let Some(last) = &report.last_failure else {
            self.0.insert(task, Streak::default());
            return;
        };
        let (is_healthy, is_oom) =
            (report.state == TaskState::Running, last.exit == Some(Exit::OutOfMemory));
        let streak = self.0.entry(task).or_insert_with(|| {
            // The failures may be from long before this supervisor. Only the record can tell.
            let is_looping = recorded.contains_key(&AlertKind::CrashLoop);
            let is_short = last.healthy_for < Some(RECOVERY.0);
            let failures = match is_looping || !is_healthy && is_short {
                true => report.failures,
                false => u32::from(!is_healthy),
            };
            let is_recent = !is_healthy || recorded.contains_key(&AlertKind::OutOfMemory);
            let ran_out_of_memory = is_oom && is_recent;
            Streak { reported: report.failures, failures, ran_out_of_memory, recovers_at: None }
        });
        if streak.has_recovered(now) {
            *streak = Streak { reported: streak.reported, ..Streak::default() };
        }
        let new = report.failures.saturating_sub(streak.reported);
        streak.reported = report.failures;
        streak.failures = streak.failures.saturating_add(new);
        streak.ran_out_of_memory |= new > 0 && is_oom;

        let recovery = last.healthy_for.unwrap_or_default().saturating_mul(3);
        let recovers_at = streak.recovers_at.filter(|_| new == 0);
        streak.recovers_at =
            is_healthy.then(|| recovers_at.unwrap_or(now + recovery.clamp(RECOVERY.0, RECOVERY.1)));
    }

    pub fn retain(&mut self, exists: impl Fn(&TaskId) -> bool) {
        self.0.retain(|task, _| exists(task));
    }

    fn current(&self, task: TaskId, now: Timestamp) -> Option<&Streak> {
        self.0.get(&task).filter(|it| !it.has_recovered(now))
    }

    /// How often `task` has failed in its crash loop, if it is in one.
    pub fn crash_loop(&self, task: TaskId, now: Timestamp) -> Option<u32> {
        self.current(task, now).map(|it| it.failures).filter(|it| *it >= FAILURES_IN_A_LOOP)
    }

    pub fn ran_out_of_memory(&self, task: TaskId, now: Timestamp) -> bool {
        self.current(task, now).is_some_and(|it| it.ran_out_of_memory)
    }
}

impl Streak {
    fn has_recovered(&self, now: Timestamp) -> bool {
        self.recovers_at.is_some_and(|at| at <= now)
    }
}
