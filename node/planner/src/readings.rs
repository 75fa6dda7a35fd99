//! The signals and facts that several policies' questions share.

use std::collections::BTreeMap;

use mesh_core::{
    ids::RevisionNo,
    model::{Intent, Role, Task, TaskState},
    policy::{self, Context, Hook, NodeFacts, Reading, Signal, SignalFacts},
    signals::{Evidence, Signals, Traffic},
};

use crate::Draft;

/// How many tasks a question lists one by one.
const TASKS_LISTED: usize = 100;

pub fn context(draft: &Draft, hook: Hook) -> Context {
    let context = Context::new(draft.catalog, &draft.service, draft.now);
    let facts = signal_facts(draft, hook);
    // The judge gets the routes of the whole rollout instead.
    let wants_routes = facts.is_some() && has_details(hook) && hook != Hook::Judge;
    let routes = signals(draft).filter(|_| wants_routes).map(Signals::routes);
    let extra = Evidence::of_routes(&routes.unwrap_or_default()).to_json();
    Context { signals: facts, extra, ..context }
}

/// The other hooks can be asked thousands of times at once.
fn has_details(hook: Hook) -> bool {
    matches!(hook, Hook::OnFailure | Hook::Pace | Hook::Judge | Hook::Scale)
}

pub fn node_facts(draft: &Draft, task: &Task) -> Option<NodeFacts> {
    let node = draft.node_of(task)?;
    Some(NodeFacts { name: node.name().into(), labels: policy::labels(&node.labels) })
}

pub fn signals<'a>(draft: &Draft<'a>) -> Option<&'a Signals> {
    Some(&draft.input.reports.signals).filter(|it| it.is_current(draft.now))
}

/// The tasks that should be running, in slot order.
pub fn live_tasks<'d>(draft: &'d Draft) -> Vec<&'d Task> {
    draft.tasks_where(|it| it.intent == Intent::Run && it.role != Role::Superseded)
}

pub fn count_healthy(draft: &Draft, tasks: &[&Task]) -> u32 {
    tasks.iter().filter(|it| draft.state(it) == TaskState::Running).count() as u32
}

/// Each gauge, summed over the healthy ones of `tasks`.
pub fn gauges(draft: &Draft, tasks: &[&Task]) -> Vec<Signal> {
    let healthy = tasks.iter().filter(|it| draft.state(it) == TaskState::Running);
    let values = healthy.filter_map(|it| signals(draft)?.gauges(it.node?, it.id, draft.now));
    let mut sums = BTreeMap::<&String, (f64, u32)>::new();
    for (name, value) in values.flatten() {
        let (sum, tasks) = sums.entry(name).or_default();
        (*sum, *tasks) = (*sum + value, *tasks + 1);
    }
    let sums = sums.into_iter().filter(|(_, (sum, _))| sum.is_finite());
    sums.map(|(name, (sum, tasks))| Signal { name: name.clone(), sum, tasks }).collect()
}

fn signal_facts(draft: &Draft, hook: Hook) -> Option<SignalFacts> {
    let is_consulted = draft.catalog.policies.is_consulted(&draft.service, hook);
    let signals = signals(draft).filter(|_| is_consulted)?;
    let mut by_task = BTreeMap::<_, Traffic>::new();
    let mut by_revision = BTreeMap::<_, Traffic>::new();
    for (task, revision, traffic) in signals.requests() {
        by_task.entry(task).or_default().add(traffic);
        by_revision.entry(revision).or_default().add(traffic);
    }
    let has_traffic = signals.has_traffic(draft.now);
    let read = |revision: RevisionNo, slot, tasks: &[&Task], traffic: Option<&Traffic>| Reading {
        revision,
        slot,
        tasks: tasks.len() as u32,
        healthy: count_healthy(draft, tasks),
        restarts: tasks.iter().filter_map(|it| draft.report(it)).map(|it| it.restarts).sum(),
        traffic: has_traffic.then(|| traffic.map(Traffic::facts).unwrap_or_default()),
        signals: gauges(draft, tasks),
    };
    let mut live = live_tasks(draft);
    let tasks = live.iter().take(if has_details(hook) { TASKS_LISTED } else { 0 });
    let tasks =
        tasks.map(|it| read(it.revision, Some(it.slot), &[it], by_task.get(&it.id))).collect();
    live.sort_by_key(|it| it.revision);
    let revisions = live
        .chunk_by(|a, b| a.revision == b.revision)
        .map(|all| read(all[0].revision, None, all, by_revision.get(&all[0].revision)));
    let seconds = signals.span().as_secs_f64();
    Some(SignalFacts { seconds, revisions: revisions.collect(), tasks })
}
