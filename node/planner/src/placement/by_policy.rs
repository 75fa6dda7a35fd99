//! Asking the `placement` policy, about many slots in one question.

use std::collections::BTreeMap;

use mesh_core::{
    catalog::NodeCapacity,
    ids::{NodeId, mix},
    model::{Node, Resources, Task},
    policy::{
        self, Answer, BUILT_IN, Candidate, Context, Hook, MAX_WAVE, PlacementQuestion, Question,
        ResourceFacts, SlotFacts, Topic,
    },
};

use super::{
    fit::{self, Scope},
    wave::Wave,
};
use crate::Outbox;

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
        let asked = out.outcome.questions.iter().map(|(topic, _)| topic);
        if nodes.is_empty() {
            rest.append(&mut tasks);
        } else if asked.chain(&out.outcome.answered).all(|it| it.hook() != Hook::Placement) {
            tasks.truncate(MAX_WAVE);
            let primaries = tasks.iter().map(|it| draft.primary(it.slot).map_or(0, |it| it.id.0));
            let topic = Topic::Placement(mix(&Vec::from_iter(primaries.chain([revision.into()]))));
            if let Some(answer) = out.ask(draft, topic, |it| question(wave, it, &tasks, &nodes)) {
                rest.extend(follow(wave, tasks, &nodes, answer, scope, out));
            }
        }
    }
    rest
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

fn question(wave: &Wave, context: Context, tasks: &[Task], nodes: &NodesByName) -> Question {
    let (draft, template) = (&wave.draft, wave.draft.template(&tasks[0]));
    let facts = |it: Resources| ResourceFacts { millicpus: it.millicpus, memory_bytes: it.memory };
    let candidate = |node: &&Node| {
        let others = NodeCapacity::new(draft.catalog, draft.input.service, node).others;
        let own = wave.claims.get(&node.id).cloned().unwrap_or_default();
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
    Question::Placement(PlacementQuestion {
        context,
        revision: tasks[0].revision,
        slots: tasks.iter().map(slot).collect(),
        reservation: facts(template.reservations),
        candidates: nodes.values().map(candidate).collect(),
    })
}
