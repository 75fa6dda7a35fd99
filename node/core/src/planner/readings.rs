//! The signals, as policies are told them.

use std::collections::BTreeMap;

use super::Draft;
use crate::{
    ids::RevisionNo,
    model::{Intent, Role, Task, TaskState},
    policy::{Context, Hook, Reading, Signal, SignalFacts},
    signals::{Signals, Traffic},
};

const TASKS_TOLD: usize = 100;

impl<'a> Draft<'a> {
    pub fn context(&self, hook: Hook) -> Context {
        let make = || Context {
            signals: self.signal_facts(hook),
            ..Context::new(self.catalog, &self.service, hook, self.now)
        };
        self.contexts
            .borrow_mut()
            .entry((hook, self.service.rollout.goes_back()))
            .or_insert_with(make)
            .clone()
    }

    pub fn signals(&self) -> Option<&'a Signals> {
        Some(&self.input.reports.signals).filter(|it| it.is_current(self.now))
    }

    /// Those that are to be running, in the order of their slots.
    pub fn live_tasks(&self) -> Vec<Task> {
        self.tasks_where(|it| it.intent == Intent::Run && it.role != Role::Superseded)
    }

    pub fn is_healthy(&self, task: &Task) -> bool {
        self.state(task) == TaskState::Running
    }

    fn signal_facts(&self, hook: Hook) -> Option<SignalFacts> {
        let signals =
            self.signals().filter(|_| self.catalog.policies.is_consulted(&self.service, hook))?;
        let (mut by_task, mut by_revision) =
            (BTreeMap::<_, Traffic>::new(), BTreeMap::<_, Traffic>::new());
        for (task, revision, traffic) in signals.requests() {
            by_task.entry(task).or_default().add(traffic);
            by_revision.entry(revision).or_default().add(traffic);
        }
        let has_traffic = signals.has_traffic(self.now);
        let read = |revision: RevisionNo, tasks: &[Task], traffic: Option<&Traffic>| Reading {
            revision,
            slot: None,
            tasks: tasks.len() as u32,
            healthy: tasks.iter().filter(|it| self.is_healthy(it)).count() as u32,
            restarts: tasks.iter().filter_map(|it| self.report(it)).map(|it| it.restarts).sum(),
            traffic: has_traffic.then(|| traffic.map(Traffic::facts).unwrap_or_default()),
            signals: self.gauges(tasks),
        };
        let mut live = self.live_tasks();
        let told = if matches!(hook, Hook::OnFailure | Hook::Pace | Hook::Judge | Hook::Scale) {
            TASKS_TOLD
        } else {
            0
        };
        let one = |it: &Task| Reading {
            slot: Some(it.slot),
            ..read(it.revision, std::slice::from_ref(it), by_task.get(&it.id))
        };
        let tasks = live.iter().take(told).map(one).collect();
        live.sort_by_key(|it| it.revision);
        let revisions = live
            .chunk_by(|a, b| a.revision == b.revision)
            .map(|all| read(all[0].revision, all, by_revision.get(&all[0].revision)));
        Some(SignalFacts {
            seconds: signals.span().as_secs_f64(),
            revisions: revisions.collect(),
            tasks,
        })
    }

    /// Added up over those of `tasks` that are healthy.
    pub fn gauges(&self, tasks: &[Task]) -> Vec<Signal> {
        let healthy = tasks.iter().filter(|it| self.is_healthy(it));
        let mut sums = BTreeMap::<&String, (f64, u32)>::new();
        for (name, value) in
            healthy.filter_map(|it| self.signals()?.gauges(it.node?, it.id, self.now)).flatten()
        {
            let (sum, tasks) = sums.entry(name).or_default();
            (*sum, *tasks) = (*sum + value, *tasks + 1);
        }
        let signals =
            sums.into_iter().map(|(name, (sum, tasks))| Signal { name: name.clone(), sum, tasks });
        signals.filter(|it| it.sum.is_finite()).collect()
    }
}
