//! Placing tasks one after another, each on the best node that the earlier ones have left.

use mesh_core::{
    catalog::{Claims, Unfit, VolumeGroup},
    ids::NodeId,
    model::{Intent, Node, PlanEvent, Task},
};

use super::{
    fit::{self, Scope},
    queues::{NodeLoad, NodeQueues},
};
use crate::{Draft, Outbox, TaskEdit, UnfitNodes, Waiting, sidecars};

/// It works on its own copy of the draft, so a wave can also be used to try placements out.
pub struct Wave<'a> {
    pub draft: Draft<'a>,
    /// What the service uses on each node, with the placements so far.
    pub(super) claims: Claims,
    pub(super) queues: NodeQueues<'a>,
    placed: Vec<Task>,
}

impl<'a> Wave<'a> {
    pub fn new(draft: Draft<'a>) -> Self {
        let claims = draft.catalog.ledger().after(draft.input.service, &draft.service);
        Self { claims, queues: NodeQueues::new(&draft), draft, placed: Vec::new() }
    }

    /// Returns `task` with a node, which is `preferred` if it fits there. A start-first task falls
    /// back to stop-first if no node has room for it while the old task runs.
    pub fn choose(&mut self, task: &Task, preferred: Option<&Node>, scope: Scope) -> Option<Task> {
        let beside = fit::starts_first(&self.draft, task, scope)
            .then(|| Task { intent: Intent::Run, ..task.clone() });
        beside.iter().chain([task]).find_map(|task| {
            let preferred = preferred.filter(|node| self.check(task, node, scope).is_ok());
            let node = preferred.map(|node| node.id).or_else(|| self.best_node(task, scope))?;
            Some(Task { node: Some(node), ..task.clone() })
        })
    }

    /// Takes a task that [`Self::choose`] returned.
    pub fn place(&mut self, mut task: Task) {
        let draft = &mut self.draft;
        let is_tied = draft.template(&task).sidecar().is_some_and(|it| it.shares_anything());
        *task.main = sidecars::main_task(draft, &task).filter(|_| is_tied).map(|it| it.id);
        if let Some(node) = task.node {
            self.claims.insert(node, fit::claim_with(draft, &self.claims, &task, node));
        }
        let before = draft.destination(task.slot);
        draft.apply(TaskEdit::Put(task.clone()));
        self.queues.relocate_slot(before, draft.destination(task.slot));
        self.placed.push(task);
    }

    pub fn finish(self, out: &mut Outbox) -> Vec<TaskEdit> {
        // A frequent job would flush every other event from the history.
        for task in self.placed.iter().filter(|_| !self.draft.service.is_scheduled()) {
            let (task, revision) = (self.draft.describe(task), task.revision);
            out.event(PlanEvent::TaskPlaced(task.into(), revision));
        }
        self.placed.into_iter().map(TaskEdit::Put).collect()
    }

    pub fn check(&self, task: &Task, node: &Node, scope: Scope) -> Result<(), Unfit> {
        fit::check(&self.draft, &self.claims, task, node, scope)
    }

    pub fn unfit_nodes(&self, task: &Task, scope: Scope) -> UnfitNodes {
        let reason = |node: &Node| Some((node.name().into(), self.check(task, node, scope).err()?));
        UnfitNodes(self.draft.catalog.nodes.values().filter_map(|it| reason(it)).collect())
    }

    /// Reports that `task` fits on no node.
    pub fn wait_for_room(&self, task: &Task, scope: Scope, out: &mut Outbox) {
        let reason = |nodes| match scope {
            Scope::AnyNode => Waiting::Room { slot: self.draft.slot_name(task), nodes },
            Scope::OtherNodes => {
                Waiting::RoomToRelocate { slot: self.draft.slot_name(task), nodes }
            }
        };
        // This visits every node, so it is done only for reasons that will be shown.
        if out.would_show(&reason(UnfitNodes(Vec::new()))) {
            out.wait(reason(self.unfit_nodes(task, scope)));
            let nodes = self.draft.catalog.nodes.values();
            nodes.for_each(|node| out.wake_at(node.flaps.quarantined_until()));
        }
        if scope == Scope::AnyNode {
            out.wake_at(task.created_at + self.draft.service.settings.start_timeout);
        }
    }

    pub fn best_node(&mut self, task: &Task, scope: Scope) -> Option<NodeId> {
        let shortlist = self.shortlist(task, scope);
        if let [only] = shortlist[..] {
            return Some(only.id);
        }
        let draft = &self.draft;
        let (home, current) = (fit::home(draft, task), draft.destination(task.slot));
        let group = VolumeGroup::of(draft.catalog, draft.input.service);
        let has_state = draft.template(task).has_local_state();
        let rank = |load: NodeLoad| {
            let (node, leaves_home) = (&draft.catalog.nodes[&load.id], Some(load.id) != home);
            (
                load.misses_files,
                leaves_home && has_state,
                draft.volumes.distance(&group, &draft.service, task, node),
                self.queues.crowding(task.revision, load.id, current),
                load.slots - u32::from(Some(load.id) == current),
                leaves_home,
                load.other_tasks,
                load.tie_break,
                load.id,
            )
        };
        shortlist.into_iter().map(rank).min().map(|(.., node)| node)
    }

    /// The nodes that fit `task`, and could be the best for it.
    fn shortlist(&mut self, task: &Task, scope: Scope) -> Vec<NodeLoad> {
        let Self { draft, claims, queues, .. } = self;
        let (template, nodes) = (draft.template(task), &draft.catalog.nodes);
        queues.rank_for(task.revision, &template.placement.spread_over);
        let mut volumes = template.local_volumes().chain(draft.service.target().local_volumes());
        let fits = |node: &Node| fit::check(draft, claims, task, node, scope).is_ok();
        let (mut shortlist, special) = match fit::pin(draft, task) {
            Some(pin) => (Vec::new(), vec![pin]),
            None if volumes.next().is_some() => (Vec::new(), nodes.keys().copied().collect()),
            None => {
                let own = draft.tasks_in(task.slot).filter_map(|it| it.node);
                let special =
                    Vec::from_iter(own.chain(draft.service.homes.get(&task.slot).copied()));
                let current = draft.destination(task.slot);
                (queues.heads(task.revision, &special, current, fits), special)
            }
        };
        let special = special.iter().filter_map(|id| nodes.get(id)).filter(|node| fits(node));
        shortlist.extend(special.map(|node| queues.load(node.id)));
        shortlist
    }
}
