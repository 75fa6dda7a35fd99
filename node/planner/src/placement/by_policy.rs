//! Asking the `placement` policy, about many slots in one question.

use std::{collections::BTreeMap, ops::ControlFlow, sync::Arc};

use mesh_core::{
    catalog::{Claim, NodeCapacity},
    ids::{NodeId, mix},
    model::{Node, Resources, Service, Task},
    policy::{
        self, Answer, BUILT_IN, Candidate, Context, Hook, MAX_WAVE, PlacementQuestion, Question,
        ResourceFacts, SlotFacts, Topic,
    },
};

use serde_json::json;

use super::{
    fit::{self, Scope},
    wave::Wave,
};
use crate::{Draft, Outbox};

const NEIGHBOURS_LISTED: usize = 16;

type NodesByName<'a> = BTreeMap<&'a str, &'a Node>;

/// Returns the tasks that are left to the built-in ranking, because they are pinned or fit nowhere.
/// A plan handles one question, so the tasks of any other wait for the next plan.
pub fn place(wave: &mut Wave, tasks: Vec<Task>, scope: Scope, out: &mut Outbox) -> Vec<Task> {
    let (mut rest, mut by_revision) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for task in tasks {
        match fit::pin(&wave.draft, &task) {
            Some(_) => rest.push(task),
            None => by_revision.entry(task.revision).or_default().push(task),
        }
    }
    for (revision, mut tasks) in by_revision {
        let (draft, nodes) = (&wave.draft, candidates(wave, &tasks, scope));
        if nodes.is_empty() {
            rest.append(&mut tasks);
        } else if may_ask(out) {
            tasks.truncate(MAX_WAVE);
            let primaries = tasks.iter().map(|it| draft.primary(it.slot).map_or(0, |it| it.id.0));
            let topic = Topic::Placement(mix(&Vec::from_iter(primaries.chain([revision.into()]))));
            if let Some(answer) =
                out.ask(draft, topic, |it| question(wave, it, &tasks, &nodes, &[]))
            {
                rest.extend(follow(wave, tasks, &nodes, answer, scope, out));
            }
        }
    }
    rest
}

fn may_ask(out: &Outbox) -> bool {
    let asked = out.outcome.questions.iter().map(|(topic, _)| topic);
    asked.chain(&out.outcome.answered).all(|it| it.hook() != Hook::Placement)
}

/// Asks where `running` would go if they were placed anew. Breaks with a task that replaces one on
/// a node which the policy would give fewer, or with none while it waits for the answer. Continues
/// with whether the policy has named any node.
pub fn rebalance(
    wave: &mut Wave,
    running: &[&Task],
    out: &mut Outbox,
) -> ControlFlow<Option<Task>, bool> {
    let revision = running.first().map(|it| it.revision);
    let is_free = |it: &&Task| Some(it.revision) == revision && fit::pin(&wave.draft, it).is_none();
    let running = Vec::from_iter(running.iter().copied().filter(is_free).take(MAX_WAVE));
    let tasks =
        Vec::from_iter(running.iter().map(|it| wave.draft.new_replacement(it.slot, it.revision)));
    let nodes = candidates(wave, &tasks, Scope::AnyNode);
    if nodes.is_empty() {
        return ControlFlow::Continue(true);
    }
    let topic = Topic::Placement(mix(&Vec::from_iter(running.iter().map(|it| it.id.0))));
    let is_free_to_ask = may_ask(out);
    let ask = || out.ask(&wave.draft, topic, |it| question(wave, it, &tasks, &nodes, &running));
    let Some(answer) = is_free_to_ask.then(ask).flatten() else { return ControlFlow::Break(None) };
    // The slots are alike, so only the number that each node should have counts.
    let mut surplus = BTreeMap::<Option<NodeId>, i64>::new();
    for (position, task) in running.iter().enumerate() {
        if let Some(wanted) = answer.node_at(position).and_then(|it| nodes.get(it.as_str())) {
            *surplus.entry(task.node).or_default() += 1;
            *surplus.entry(Some(wanted.id)).or_default() -= 1;
        }
    }
    let has = |node, sign: i64| surplus.get(&node).is_some_and(|it| it.signum() == sign);
    for (_, new) in running.iter().zip(&tasks).filter(|(old, _)| has(old.node, 1)) {
        for node in nodes.values().filter(|it| has(Some(it.id), -1)) {
            let placed = wave.choose(new, Some(node), Scope::OtherNodes);
            if placed.as_ref().is_some_and(|it| it.node == Some(node.id)) {
                return ControlFlow::Break(placed);
            }
        }
    }
    ControlFlow::Continue(answer.node_at(0).is_some())
}

/// For a preview, in which `tasks` replace those on a node that is drained.
pub fn preview_question(wave: &Wave, tasks: &[Task]) -> Option<Question> {
    let nodes = candidates(wave, tasks, Scope::OtherNodes);
    let context = || crate::readings::context(&wave.draft, Hook::Placement);
    (!nodes.is_empty()).then(|| question(wave, context(), tasks, &nodes, &[]))
}

/// The nodes that can take one of `tasks`. Those without the image or the files are a last resort.
fn candidates<'a>(wave: &Wave<'a>, tasks: &[Task], scope: Scope) -> NodesByName<'a> {
    // A full node still has room for a task that replaces one there.
    let replacing: BTreeMap<NodeId, &Task> =
        tasks.iter().filter_map(|it| Some((wave.draft.destination(it.slot)?, it))).collect();
    let mut fitting = Vec::from_iter(wave.draft.catalog.nodes.values().map(|it| &**it));
    fitting.retain(|node| {
        let mut tasks = tasks.iter().take(1).chain(replacing.get(&node.id).copied());
        tasks.any(|task| wave.check(task, node, scope).is_ok())
    });
    let has_files = |node: &&Node| !wave.queues.load(node.id).misses_files;
    if fitting.iter().any(has_files) {
        fitting.retain(has_files);
    }
    fitting.into_iter().map(|node| (node.name(), node)).collect()
}

/// Returns the tasks that turn out to fit nowhere.
fn follow(
    wave: &mut Wave,
    tasks: Vec<Task>,
    nodes: &NodesByName,
    answer: &Answer,
    scope: Scope,
    out: &mut Outbox,
) -> Vec<Task> {
    let (mut unplaced, mut chosen, mut is_overruled) = (Vec::new(), Vec::new(), false);
    for (position, task) in tasks.into_iter().enumerate() {
        let name = answer.node_at(position);
        let placed = wave.choose(&task, name.and_then(|it| nodes.get(it.as_str())).copied(), scope);
        let node = placed.as_ref().and_then(|it| wave.draft.node_of(it)).map(Node::name);
        if let Some(name) = name.filter(|name| !is_overruled && node != Some(name)) {
            let (slot, why) = (wave.draft.slot_name(&task), objection(wave, &task, name, scope));
            out.overrule(&format!("{slot} cannot go to {name}, which {why}"));
            is_overruled = true;
        }
        chosen.push(node);
        match placed {
            Some(placed) => wave.place(placed),
            None => unplaced.push(task),
        }
    }
    // The built-in policy names no nodes. Record the chosen ones, to compare a shadow policy with.
    if let Some(decision) = out.decisions.last_mut().filter(|it| it.policy == BUILT_IN) {
        *decision.answer.nodes = chosen.into_iter().map_while(|it| Some(it?.into())).collect();
    }
    unplaced
}

/// Completes "the node …".
fn objection(wave: &Wave, task: &Task, node: &str, scope: Scope) -> String {
    match wave.draft.catalog.find_node(node).map(|node| wave.check(task, node, scope)) {
        Err(_) => "is not a known node".into(),
        Ok(Err(unfit)) => unfit.to_string(),
        Ok(Ok(())) => "is missing the task's files, or has no room beside the old task".into(),
    }
}

/// The nodes are described as if the tasks in `lifted` were not there.
fn question(
    wave: &Wave,
    context: Context,
    tasks: &[Task],
    nodes: &NodesByName,
    lifted: &[&Task],
) -> Question {
    let (draft, template) = (&wave.draft, wave.draft.template(&tasks[0]));
    let facts = |it: Resources| ResourceFacts { millicpus: it.millicpus, memory_bytes: it.memory };
    let candidate = |node: &&Node| {
        let others = NodeCapacity::new(draft.catalog, draft.input.service, node).others;
        let mut own = wave.claims.get(&node.id).cloned().unwrap_or_default();
        for task in lifted.iter().filter(|it| it.node == Some(node.id)) {
            own.subtract(&Claim::of_slot(&draft.service, [*task]));
        }
        let (reserved, wanted) = (others.reserved + own.reserved, template.reservations);
        let free = node.profile.capacity.minus(reserved);
        let limits = [
            free.millicpus.checked_div(wanted.millicpus),
            free.memory.checked_div(wanted.memory),
            template.placement.max_per_node.map(|it| it.saturating_sub(own.tasks).into()),
            template.host_ports().next().map(|_| u64::from(own.tasks == 0)),
        ];
        Candidate {
            name: node.name().into(),
            labels: policy::labels(&node.labels),
            tasks: others.tasks + own.tasks,
            service_tasks: own.tasks,
            capacity: facts(node.profile.capacity),
            reserved: facts(reserved),
            room: limits.into_iter().flatten().fold(tasks.len() as u64, u64::min) as u32,
        }
    };
    let slot = |it: &Task| SlotFacts {
        slot: it.slot,
        node: draft.destination(it.slot).map(|node| draft.catalog.node_name(node)),
    };
    let extra = BTreeMap::from_iter(
        nodes.iter().map(|(name, node)| (*name, json!({"services": neighbours(draft, node)}))),
    );
    Question::Placement(PlacementQuestion {
        context: Context { extra: json!({"nodes": extra}).to_string(), ..context },
        revision: tasks[0].revision,
        slots: tasks.iter().map(slot).collect(),
        reservation: facts(template.reservations),
        candidates: nodes.values().map(candidate).collect(),
    })
}

/// The tasks that the project's other services have on `node`. The question is recorded where a
/// credential for this project can read it, so it names no other project's.
fn neighbours<'a>(
    Draft { catalog, service, .. }: &Draft<'a>,
    node: &Node,
) -> BTreeMap<&'a str, u32> {
    let others = catalog
        .services_on(node.id)
        .filter(|it| it.name.project == service.name.project && it.id != service.id);
    let count = |it: &'a Arc<Service>| {
        Some((&*it.name.name, catalog.ledger().claim(it.id, node.id)?.tasks))
    };
    others.filter_map(count).take(NEIGHBOURS_LISTED).collect()
}
