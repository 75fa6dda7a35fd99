//! Choosing a node for a task.

use std::sync::Arc;

use super::{
    Draft, UnfitNodes, Waiting,
    placer::{NodeLoad, Placer},
};
use crate::{
    catalog::{Claim, Claims, NodeCapacity, Unfit, VolumeGroup},
    ids::{NodeId, ServiceName},
    model::{EventKind, Intent, Node, Order, Role, Task},
    policy::Hook,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Where {
    Anywhere,
    Elsewhere,
}

impl<'a> Draft<'a> {
    pub fn place_pending_tasks(&mut self) {
        let mut pending = self.tasks_where(|task| task.node.is_none());
        pending.retain(|task| {
            let Some(node) = self.catalog.awaited_node(&self.service, task.slot, task.revision)
            else {
                return true;
            };
            let (slot, node) = (self.service.slot_name(task.slot), self.catalog.node_name(node));
            self.wait(Waiting::LostData { slot, node, service: self.service.name.clone() });
            false
        });
        self.place_all(pending, Where::Anywhere);
    }

    /// Those that wait for the `placement` policy, or fit nowhere, are left as they are.
    pub fn place_all(&mut self, mut tasks: Vec<Task>, scope: Where) {
        if tasks.is_empty() {
            return;
        }
        let mut placer = self.placer();
        if self.catalog.policies.is_consulted(&self.service, Hook::Placement) {
            tasks = self.place_by_policy(&mut placer, tasks, scope);
        }
        for task in tasks {
            let slot = |draft: &Self| draft.service.slot_name(task.slot);
            match self.choose_node(&mut placer, &task, self.starts_first(&task, scope), scope) {
                Ok(placed) => self.place(&mut placer, placed),
                Err(misfits) if scope == Where::Elsewhere => {
                    self.wait(Waiting::RoomToMove { slot: slot(self), misfits })
                }
                Err(misfits) => {
                    self.wait(Waiting::Room { slot: slot(self), misfits });
                    self.has_passed(task.created_at + self.service.settings.start_timeout);
                }
            }
        }
    }

    pub fn starts_first(&self, task: &Task, scope: Where) -> bool {
        scope == Where::Elsewhere
            || self.is_beside_successor(task) && !self.service.has_data(task.slot, task.revision)
            || task.role == Role::Candidate && self.service.config().order == Order::StartFirst
    }

    pub fn placer(&self) -> Placer<'a> {
        let destinations = self.service.slots.keys().filter_map(|slot| self.destination(*slot));
        Placer::new(self.catalog, self.input.service, &self.service, destinations)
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
        self.choose_node_preferring(None, placer, task, start_first, scope)
    }

    /// The same, but on `wanted` if it fits there.
    pub fn choose_node_preferring(
        &mut self,
        wanted: Option<&Node>,
        placer: &mut Placer,
        task: &Task,
        start_first: bool,
        scope: Where,
    ) -> Result<Task, UnfitNodes> {
        let exclusive = || {
            self.is_singleton(task)
                || self.tasks_in(task.slot).any(|it| self.is_singleton(it))
                || self.shares_data_with_predecessor(task, scope)
        };
        let beside =
            (start_first && !exclusive()).then(|| Task { intent: Intent::Run, ..task.clone() });
        let placed = beside.iter().chain([task]).find_map(|task| {
            let wanted = wanted.filter(|node| self.fit(node, &placer.own, task, scope).is_ok());
            let node =
                wanted.map(|node| node.id).or_else(|| self.best_node(placer, task, scope))?;
            Some(Task { node: Some(node), ..task.clone() })
        });
        placed.ok_or_else(|| {
            // The reasons take a look at every node, so they are found only while they can be shown.
            let is_alike = |it: &Waiting| match scope {
                Where::Anywhere => matches!(it, Waiting::Room { .. }),
                Where::Elsewhere => matches!(it, Waiting::RoomToMove { .. }),
            };
            let count = if self.keeps_waiting(is_alike) { usize::MAX } else { 0 };
            let nodes = self.catalog.nodes.values().take(count);
            let reason = |node: &Arc<Node>| {
                Some((node.name().into(), self.fit(node, &placer.own, task, scope).err()?))
            };
            UnfitNodes(nodes.filter_map(reason).collect())
        })
    }

    fn home(&self, task: &Task) -> Option<NodeId> {
        self.service.homes.get(&task.slot).copied().or(self.destination(task.slot))
    }

    pub fn fit(
        &mut self,
        node: &Node,
        own: &Claims,
        task: &Task,
        scope: Where,
    ) -> Result<(), Unfit> {
        let followed = self.followed_service(task);
        if let Some(main) =
            followed.filter(|_| self.main_of(task).is_none_or(|it| it.node != Some(node.id)))
        {
            return Err(Unfit::Without(ServiceName::new(&self.service.name.project, main)));
        }
        let follows = followed.is_some();
        let is_new_here = |draft: &Self| !follows && Some(node.id) != draft.home(task);
        if let Some(unfit) = self.suits_sidecars(node, task).err().filter(|_| is_new_here(self)) {
            return Err(unfit);
        }
        if self.service.pin(task.slot, task.revision).is_some_and(|pin| pin != node.id)
            || self
                .catalog
                .awaited_node(&self.service, task.slot, task.revision)
                .is_some_and(|it| it != node.id)
        {
            return Err(Unfit::AwayFromData);
        }
        if scope == Where::Elsewhere && Some(node.id) == self.destination(task.slot) {
            return Err(Unfit::Current);
        }
        let until = node.flaps.quarantined_until();
        if until > self.now && is_new_here(self) && !self.has_passed(until) {
            return Err(Unfit::Quarantined);
        }
        let template = self.service.template(task.revision);
        let room = NodeCapacity::new(self.catalog, self.input.service, node);
        room.admits(template)?;
        room.holds(template, &self.claim_with(node.id, own, task))?;
        self.volumes.admit(&self.service, task, node)
    }

    /// The nodes that fit `task`, and could be best for it.
    fn shortlist(&mut self, placer: &mut Placer, task: &Task, scope: Where) -> Vec<NodeLoad> {
        let (template, nodes) = (self.service.template(task.revision), &self.catalog.nodes);
        placer.rank_for(task.revision, &template.placement.spread_over);
        let has_volumes =
            template.local_volumes().chain(self.service.target().local_volumes()).next().is_some();
        let (mut shortlist, special) = match self.pin_of(task) {
            Some(pin) => (Vec::new(), vec![pin]),
            None if has_volumes => (Vec::new(), nodes.keys().copied().collect()),
            None => {
                let own = self.tasks_in(task.slot).filter_map(|it| it.node);
                let special =
                    Vec::from_iter(own.chain(self.service.homes.get(&task.slot).copied()));
                let current = special.first().and_then(|_| self.destination(task.slot));
                let fits = |node: &Node, own: &Claims| self.fit(node, own, task, scope).is_ok();
                (placer.heads(task.revision, &special, current, fits), special)
            }
        };
        for node in special.iter().filter_map(|id| nodes.get(id)) {
            if self.fit(node, &placer.own, task, scope).is_ok() {
                shortlist.push(placer.load(node.id));
            }
        }
        shortlist
    }

    fn best_node(&mut self, placer: &mut Placer, task: &Task, scope: Where) -> Option<NodeId> {
        let shortlist = self.shortlist(placer, task, scope);
        if let [only] = shortlist[..] {
            return Some(only.id);
        }
        let (home, current) = (self.home(task), self.destination(task.slot));
        let (group, has_state) = (
            VolumeGroup::of(self.catalog, self.input.service),
            self.service.template(task.revision).has_local_state(),
        );
        let rank = |load: NodeLoad| {
            let (node, leaves_home) = (&self.catalog.nodes[&load.id], Some(load.id) != home);
            (
                load.lacks_files,
                leaves_home && has_state,
                self.volumes.distance(&group, &self.service, task, node),
                placer.crowding(task.revision, load.id, current),
                load.slots - u32::from(Some(load.id) == current),
                leaves_home,
                load.other_tasks,
                load.tie_break,
                load.id,
            )
        };
        shortlist.into_iter().map(rank).min().map(|(.., node)| node)
    }

    /// What the service would claim of `node`, given its `own` claims, with `task` placed there.
    fn claim_with(&self, node: NodeId, own: &Claims, task: &Task) -> Claim {
        let siblings = Vec::from_iter(self.tasks_in(task.slot).filter(|it| it.node == Some(node)));
        let siblings = siblings.iter().copied();
        let mut claim = own.get(&node).cloned().unwrap_or_default();
        claim.subtract(&Claim::of_slot(&self.service, siblings.clone()));
        claim.add(&Claim::of_slot(&self.service, siblings.chain([task])));
        claim
    }

    pub fn place(&mut self, placer: &mut Placer, mut task: Task) {
        *task.main = self.tie_of(&task);
        let (slot, left) = (task.slot, self.destination(task.slot));
        if let Some(node) = self.node_of(&task) {
            let claim = self.claim_with(node.id, &placer.own, &task);
            placer.own.insert(node.id, claim);
            self.volumes.settle(self.catalog, &self.service, &task, node);
        }
        // A frequent job would flush every other event from the history.
        if !self.service.is_scheduled() && self.shows_more_events(EventKind::Task) {
            self.event(
                EventKind::Task,
                format!("{} is placed, at revision {}", self.describe(&task), task.revision),
            );
        }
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
