//! Choosing a node for a task.

use super::{Draft, UnfitNodes, Waiting, placer::Placer};
use crate::{
    catalog::{Claim, Claims, NodeCapacity, Unfit, VolumeGroup},
    ids::NodeId,
    model::{EventKind, Intent, Node, Order, Role, Task},
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Where {
    Anywhere,
    Elsewhere,
}

impl<'a> Draft<'a> {
    pub fn place_pending_tasks(&mut self) {
        let pending = self.tasks_where(|task| task.node.is_none());
        if pending.is_empty() {
            return;
        }
        let mut placer = self.placer();
        for task in pending {
            let start_first =
                task.role == Role::Candidate && self.service.config().order == Order::StartFirst;
            match self.choose_node(&mut placer, &task, start_first, Where::Anywhere) {
                Ok(placed) => self.place(&mut placer, placed),
                Err(misfits) => {
                    self.wait(Waiting::Room { slot: self.service.slot_name(task.slot), misfits });
                    self.has_passed(task.created_at + self.service.settings.start_timeout);
                }
            }
        }
    }

    pub fn placer(&self) -> Placer<'a> {
        let destinations = self.service.slots.keys().filter_map(|slot| self.destination(*slot));
        Placer::new(self.catalog, self.input.service, &self.service, destinations)
    }

    /// Where a slot is, or is moving to.
    fn destination(&self, slot: u32) -> Option<NodeId> {
        self.candidate(slot).and_then(|task| task.node).or_else(|| self.primary(slot)?.node)
    }

    /// `task` with a node and an intent. If it is to start first and has room nowhere beside the
    /// task that it replaces, it is prepared to start after that one instead.
    pub fn choose_node(
        &mut self,
        placer: &mut Placer,
        task: &Task,
        start_first: bool,
        scope: Where,
    ) -> Result<Task, UnfitNodes> {
        let exclusive =
            self.is_singleton(task) || self.tasks_in(task.slot).any(|it| self.is_singleton(it));
        let beside =
            (start_first && !exclusive).then(|| Task { intent: Intent::Run, ..task.clone() });
        let placed = beside.iter().chain([task]).find_map(|task| {
            Some(Task { node: Some(self.best_node(placer, task, scope)?), ..task.clone() })
        });
        placed.ok_or_else(|| {
            // The reasons take a look at every node, so they are found only while they can be shown.
            let loads = if self.shows_more_waiting() { &placer.loads[..] } else { &[] };
            UnfitNodes(
                loads
                    .iter()
                    .filter_map(|it| {
                        Some((
                            it.node.name().into(),
                            self.fit(it.node, &placer.own, task, scope).err()?,
                        ))
                    })
                    .collect(),
            )
        })
    }

    fn home(&self, task: &Task) -> Option<NodeId> {
        self.service.homes.get(&task.slot).copied().or(self.destination(task.slot))
    }

    fn fit(&mut self, node: &Node, own: &Claims, task: &Task, scope: Where) -> Result<(), Unfit> {
        if self.service.pin(task.slot, task.revision).is_some_and(|pin| pin != node.id) {
            return Err(Unfit::AwayFromData);
        }
        if scope == Where::Elsewhere && Some(node.id) == self.destination(task.slot) {
            return Err(Unfit::Current);
        }
        if Some(node.id) != self.home(task) && !self.has_passed(node.flaps.quarantined_until()) {
            return Err(Unfit::Quarantined);
        }
        let template = self.service.template(task.revision);
        let room = NodeCapacity::new(self.catalog, self.input.service, node);
        room.admits(template)?;
        room.holds(template, &self.claim_with(node.id, own, task))?;
        self.volumes.admit(&self.service, task, node)
    }

    /// The positions of the nodes that fit `task`, and could be best for it.
    fn shortlist(&mut self, placer: &mut Placer, task: &Task, scope: Where) -> Vec<usize> {
        let template = self.service.template(task.revision);
        placer.rank_for(task.revision, &template.placement.spread_over);
        let has_volumes =
            template.local_volumes().chain(self.service.target().local_volumes()).next().is_some();
        let (heads, mut special) = match self.service.pin(task.slot, task.revision) {
            Some(pin) => (Vec::new(), placer.position_of(pin).into_iter().collect()),
            None if has_volumes => (Vec::new(), (0..placer.loads.len()).collect()),
            None => {
                let nodes =
                    self.tasks_in(task.slot).filter_map(|it| it.node).chain(self.home(task));
                let special: Vec<_> = nodes.filter_map(|node| placer.position_of(node)).collect();
                let fits = |node: &Node, own: &Claims| self.fit(node, own, task, scope).is_ok();
                (placer.heads(task.revision, &special, fits), special)
            }
        };
        special.retain(|it| self.fit(placer.loads[*it].node, &placer.own, task, scope).is_ok());
        [heads, special].concat()
    }

    fn best_node(&mut self, placer: &mut Placer, task: &Task, scope: Where) -> Option<NodeId> {
        let shortlist = self.shortlist(placer, task, scope);
        let (home, current) =
            (self.home(task), self.destination(task.slot).and_then(|it| placer.position_of(it)));
        let (group, has_state) = (
            VolumeGroup::of(self.catalog, self.input.service),
            self.service.template(task.revision).has_local_state(),
        );
        let rank = |number: usize| {
            let load = &placer.loads[number];
            let (node, leaves_home) = (load.node, Some(load.id) != home);
            (
                load.lacks_files,
                leaves_home && has_state,
                self.volumes.distance(&group, &self.service, task, node),
                placer.crowding(task.revision, number, current),
                load.slots - u32::from(Some(number) == current),
                leaves_home,
                load.other_tasks,
                load.tie_break,
                node.id,
            )
        };
        shortlist.into_iter().map(rank).min().map(|(.., node)| node)
    }

    /// What the service would claim of `node`, given its `own` claims, with `task` placed there.
    fn claim_with(&self, node: NodeId, own: &Claims, task: &Task) -> Claim {
        let siblings = self.tasks_in(task.slot).filter(|sibling| sibling.node == Some(node));
        let mut claim = own.get(&node).cloned().unwrap_or_default();
        claim.subtract(&Claim::of_slot(&self.service, siblings.clone()));
        claim.add(&Claim::of_slot(&self.service, siblings.chain([task])));
        claim
    }

    pub fn place(&mut self, placer: &mut Placer, task: Task) {
        let (slot, left) = (task.slot, self.destination(task.slot));
        if let Some(node) = self.node_of(&task) {
            let claim = self.claim_with(node.id, &placer.own, &task);
            placer.own.insert(node.id, claim);
            self.volumes.settle(self.catalog, &self.service, &task, node);
        }
        self.event(
            EventKind::Task,
            format!("{} is placed, at revision {}", self.describe(&task), task.revision),
        );
        if task.role == Role::Primary {
            self.settle_home(&task);
        }
        self.put(task);
        placer.move_slot(left, self.destination(slot));
    }

    /// Remembers where a slot's new primary keeps its data.
    pub fn settle_home(&mut self, task: &Task) {
        if let Some(node) =
            task.node.filter(|_| self.service.template(task.revision).has_local_state())
        {
            self.service.homes.insert(task.slot, node);
        }
    }
}
