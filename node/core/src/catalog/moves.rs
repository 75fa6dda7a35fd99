//! Moving volumes to another node.
//!
//! The destination copies them while their tasks run. Then they are frozen: the planners stop those
//! tasks and can place no others. Once the destination has the last changes on disk, one write makes
//! its copy the one that counts. Until that write the first copy does, so a move is given up by
//! thawing it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{
    Catalog, Claim, Effect, NodeCapacity, Rejection, Submission, Unfit, Write,
    volumes::copies_wanted,
};
use crate::{
    ids::{Index, NodeId, ServiceId, SlotNo},
    model::{EventKind, Intent, MountSource, NamedVolume, Node, Presence, Service, Task, Template},
    text,
    words::words,
};

const MAX_UNDER_WAY: usize = 64;
/// For the commands that wait on them.
const ENDED_KEPT: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeMove {
    /// The index of the command that began it.
    pub id: Index,
    /// The one that was named.
    pub name: String,
    /// With all that must stay on one node with that.
    pub volumes: BTreeSet<String>,
    pub in_engine: bool,
    pub from: NodeId,
    pub to: NodeId,
    /// As measured beforehand.
    pub bytes: u64,
    pub state: MoveState,
    pub error: Option<String>,
}

words! {
    MoveState {
        Copying = "copying",
        /// Its tasks are stopping, or have stopped, for the last changes.
        Switching = "switching",
        Done = "done",
        Failed = "failed",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MoveCommand {
    Begin { name: String, to: NodeId, bytes: u64 },
    Switch(Index),
    Finish(Index),
    Abort(Index, String),
}

/// What moving a volume comes to.
pub struct MovePlan {
    pub from: NodeId,
    pub volumes: BTreeSet<String>,
    /// The slots that go with them.
    pub slots: BTreeMap<ServiceId, BTreeSet<SlotNo>>,
}

impl VolumeMove {
    pub fn is_under_way(&self) -> bool {
        matches!(self.state, MoveState::Copying | MoveState::Switching)
    }
}

pub(super) fn mounts_any(
    template: &Template,
    slot: SlotNo,
    node: &Node,
    volumes: &BTreeSet<String>,
) -> bool {
    template.local_volumes().any(|it| volumes.contains(&it.name_at(slot, node)))
}

impl Catalog {
    pub fn move_of(&self, volume: &str) -> Option<&VolumeMove> {
        self.moves.iter().find(|it| it.is_under_way() && it.volumes.contains(volume))
    }

    pub fn refuse_if_moving(&self, volume: &str) -> Result<(), Rejection> {
        let Some(it) = self.move_of(volume) else { return Ok(()) };
        Err(Rejection::Refused(format!(
            "volume {volume} is being moved to {}; wait for that, or give it up with `meshnode volume move {volume} --cancel`",
            self.node_name(it.to)
        )))
    }

    /// The node with the copy that counts.
    pub fn home_of(&self, name: &str) -> Result<NodeId, Rejection> {
        let volume = self.volume(name)?;
        let nodes = if volume.holders.is_empty() { &volume.copies } else { &volume.holders };
        volume.home.or(nodes.first().copied().filter(|_| nodes.len() == 1)).ok_or_else(|| {
            Rejection::Refused(format!(
                "{} each have a volume {name} of their own",
                text::list(nodes.iter().map(|it| self.node_name(*it)))
            ))
        })
    }

    /// Whether `task` has to stop for a move.
    pub fn has_frozen_volume(&self, service: &Service, task: &Task) -> bool {
        let mut switching = self
            .moves
            .iter()
            .filter(|it| it.state == MoveState::Switching && Some(it.from) == task.node);
        switching.any(|it| {
            self.nodes.get(&it.from).is_some_and(|node| {
                mounts_any(service.template(task.revision), task.slot, node, &it.volumes)
            })
        })
    }

    /// The services with a task on `node` that has one of `volumes` and has not ended, each with whether
    /// that is one to be left to finish.
    pub fn tasks_using(&self, volumes: &BTreeSet<String>, node: NodeId) -> Vec<(&Service, bool)> {
        let Some(node) = self.nodes.get(&node) else { return Vec::new() };
        let mut users = Vec::new();
        for service in self.services.values().map(|it| &**it) {
            let uses = |revision, slot| mounts_any(service.template(revision), slot, node, volumes);
            let is_job = service.settings.must_complete || service.is_scheduled();
            let tasks = service.tasks.values().filter(|it| {
                it.node == Some(node.id) && it.end.is_none() && uses(it.revision, it.slot)
            });
            let one_offs = service
                .one_offs
                .values()
                .filter(|it| it.node == node.id && uses(it.revision, it.slot));
            users.extend(
                tasks
                    .map(|it| is_job && it.intent != Intent::Stop)
                    .chain(one_offs.map(|_| true))
                    .max()
                    .map(|it| (service, it)),
            );
        }
        users
    }

    pub fn plan_move(&self, name: &str, to: NodeId) -> Result<MovePlan, Rejection> {
        let node = |id| {
            let node = self.nodes.get(&id).filter(|it| it.presence == Presence::Alive);
            node.ok_or_else(|| {
                Rejection::Refused(format!(
                    "node {} is down, so volume {name} cannot be moved",
                    self.node_name(id)
                ))
            })
        };
        let (from, to) = (node(self.home_of(name)?)?, node(to)?);
        let mut plan =
            MovePlan { from: from.id, volumes: [name.into()].into(), slots: BTreeMap::new() };
        while self.widen(&mut plan, from)? {}
        let refuse = |why: String| {
            Rejection::Refused(format!("volume {name} cannot move to {}, which {why}", to.name()))
        };
        if to.draining || self.volume(name)?.in_engine && !to.has_engine {
            return Err(refuse(
                if to.draining { Unfit::Drained } else { Unfit::NoEngine }.to_string(),
            ));
        }
        if let Some(held) = plan
            .volumes
            .iter()
            .find(|it| self.volumes.0.get(*it).is_some_and(|it| it.holders.contains(&to.id)))
        {
            return Err(refuse(format!("uses a volume {held} of its own")));
        }
        let mut arriving = Claim::default();
        for (id, slots) in &plan.slots {
            let service = &self.services[id];
            let (template, mut room) = (service.target(), NodeCapacity::new(self, service, to));
            let mut own = Claim::default();
            for slot in slots {
                own.add(&Claim::of_slot(
                    service,
                    service
                        .tasks
                        .values()
                        .filter(|it| (it.slot, it.node) == (*slot, Some(from.id))),
                ));
            }
            room.others.add(&arriving);
            arriving.add(&own);
            self.ledger().claim(*id, to.id).into_iter().for_each(|there| own.add(there));
            let mut template = Template::clone(template);
            template.placement.with.retain(|name| {
                self.service_named(name).is_none_or(|it| !plan.slots.contains_key(&it.id))
            });
            room.admits(&template)
                .and_then(|()| room.holds(&template, &own))
                .map_err(|unfit| refuse(format!("{unfit}, for {}", service.name)))?;
        }
        Ok(plan)
    }

    /// Adds the slots that have any of the plan's volumes, and their other volumes. Returns whether
    /// there were any of those.
    fn widen(&self, plan: &mut MovePlan, from: &Node) -> Result<bool, Rejection> {
        let before = plan.volumes.len();
        for service in self
            .services
            .values()
            .filter(|it| it.templates_in_use().any(|it| it.local_volumes().next().is_some()))
        {
            let homes =
                service.homes.iter().filter(|(_, node)| **node == from.id).map(|(slot, _)| *slot);
            // With those that a move has stopped, and that wait for it.
            let is_here = |it: &&Task| {
                it.node.map_or(!service.homes.contains_key(&it.slot), |node| node == from.id)
            };
            let placed = service.tasks.values().filter(is_here).map(|it| it.slot);
            // One that has no task now would still start with it.
            let slots: BTreeSet<_> = homes
                .chain(placed)
                .chain(service.homes.is_empty().then_some(1).filter(|_| service.tasks.is_empty()))
                .collect();
            for slot in slots {
                if !service.templates_in_use().any(|it| mounts_any(it, slot, from, &plan.volumes)) {
                    continue;
                }
                if let Some(other) = self.borrower_of_volumes(service) {
                    return Err(Rejection::Refused(format!(
                        "{} has the volumes of {} through `volumes_from`; suspend it for the move",
                        other.name, service.name
                    )));
                }
                plan.slots.entry(service.id).or_default().insert(slot);
                for template in service.templates_in_use() {
                    check_movable(service, template).map_err(|why| {
                        Rejection::Refused(format!("{} cannot move: {why}", service.name))
                    })?;
                    plan.volumes.extend(template.local_volumes().map(|it| it.name_at(slot, from)));
                }
            }
        }
        let is_elsewhere = |name: &&String| {
            self.volumes.0.get(*name).is_some_and(|it| it.home.is_some_and(|home| home != from.id))
        };
        match plan.volumes.iter().find(is_elsewhere) {
            Some(name) => Err(Rejection::Refused(format!(
                "volume {name} would have to move too, and is not on {}",
                from.name()
            ))),
            None => Ok(plan.volumes.len() > before),
        }
    }
}

fn check_movable(service: &Service, template: &Template) -> Result<(), String> {
    for mount in template.mounts.iter().filter(|it| !it.shared) {
        match &mount.source {
            MountSource::Bind { path, .. } if !mount.read_only => {
                return Err(format!(
                    "it writes to {path} on its host, which is no volume; mark that `ro` or `x-mesh.shared`, or put the data in a volume"
                ));
            }
            MountSource::Volume(it)
                if copies_wanted(service, it) > 1
                    || it.name.contains(NamedVolume::NODE_ID)
                    || it.name.contains(NamedVolume::NODE_NAME) =>
            {
                return Err(format!("it has a volume {} on each of its nodes", it.name));
            }
            _ => {}
        }
    }
    match template.image_volumes.kept().find(|(_, it)| copies_wanted(service, it) > 1) {
        Some((path, _)) => Err(format!("it has a volume at {path} on each of its nodes")),
        None => Ok(()),
    }
}

impl Write {
    pub(super) fn change_move(
        &mut self,
        command: &MoveCommand,
    ) -> Result<Vec<Submission>, Rejection> {
        let (id, state) = match command {
            MoveCommand::Begin { name, to, bytes } => return self.begin_move(name, *to, *bytes),
            MoveCommand::Switch(id) => (id, Some(MoveState::Copying)),
            MoveCommand::Finish(id) => (id, Some(MoveState::Switching)),
            MoveCommand::Abort(id, _) => (id, None),
        };
        let is_meant = |it: &&VolumeMove| {
            it.id == *id && it.is_under_way() && state.is_none_or(|state| state == it.state)
        };
        let it = self
            .catalog
            .moves
            .iter()
            .find(is_meant)
            .cloned()
            .ok_or_else(|| Rejection::Refused("the move has ended".into()))?;
        if let MoveCommand::Abort(_, why) = command {
            self.abort_move(&it, why);
            return Ok(Vec::new());
        }
        let plan = self.catalog.plan_move(&it.name, it.to)?;
        if (plan.from, &plan.volumes) != (it.from, &it.volumes) {
            return Err(Rejection::Refused("the services that use it have changed".into()));
        }
        let is_switch = it.state == MoveState::Copying;
        let users = self.catalog.tasks_using(&it.volumes, it.from);
        if let Some((user, _)) = users.into_iter().find(|(_, is_job)| *is_job || !is_switch) {
            return Err(Rejection::Outdated(format!("a task of {} still uses it", user.name)));
        }
        for name in &it.volumes {
            let volume =
                self.catalog.volumes.0.entry(name.clone()).or_insert_with(|| super::Volume {
                    in_engine: it.in_engine,
                    ..Default::default()
                });
            *volume.is_frozen = is_switch;
            // The destination puts its copy in place before it finishes, and may not live to do that.
            volume.outdated.insert(if is_switch { it.to } else { it.from });
            if !is_switch {
                volume.hold(it.to);
                volume.holders.remove(&it.from);
                volume.copies.insert(it.from);
                volume.home = Some(it.to);
            }
        }
        for (id, slots) in plan.slots {
            self.edit(id, |service| {
                let moved = slots
                    .into_iter()
                    .filter(|slot| !is_switch && service.homes.get(slot) == Some(&it.from));
                service.homes.extend(Vec::from_iter(moved.map(|slot| (slot, it.to))));
            });
        }
        let (state, news) = if is_switch {
            (MoveState::Switching, "its tasks are being stopped")
        } else {
            (MoveState::Done, "done")
        };
        self.advance_move(&it, state, news);
        Ok(Vec::new())
    }

    fn begin_move(
        &mut self,
        name: &str,
        to: NodeId,
        bytes: u64,
    ) -> Result<Vec<Submission>, Rejection> {
        let MovePlan { from, volumes, slots } = self.catalog.plan_move(name, to)?;
        volumes.iter().try_for_each(|it| self.catalog.refuse_if_moving(it))?;
        let users = || slots.keys().map(|id| &self.catalog.services[id]);
        if let Some(user) = users().find(|it| {
            it.rollout.phase == crate::model::Phase::Running && it.newest_stable(None).is_some()
        }) {
            return Err(Rejection::Refused(format!(
                "{} is being rolled out; wait for that, or cancel it",
                user.name
            )));
        }
        if self.catalog.moves.iter().filter(|it| it.is_under_way()).count() >= MAX_UNDER_WAY {
            return Err(Rejection::Refused(format!(
                "{MAX_UNDER_WAY} moves are under way; wait for one"
            )));
        }
        let submissions =
            users().map(|it| it.submission(Effect::Reconfigure, Vec::new())).collect();
        let (id, in_engine) = (self.catalog.index, self.catalog.volume(name)?.in_engine);
        let new = VolumeMove {
            id,
            name: name.into(),
            volumes,
            in_engine,
            from,
            to,
            bytes,
            state: MoveState::Copying,
            error: None,
        };
        let mut excess = self
            .catalog
            .moves
            .iter()
            .filter(|it| !it.is_under_way())
            .count()
            .saturating_sub(ENDED_KEPT);
        self.catalog.moves.retain(|it| {
            it.is_under_way() || excess.checked_sub(1).map(|left| excess = left).is_none()
        });
        self.catalog.moves.push(new.clone());
        self.advance_move(&new, MoveState::Copying, &self.by_actor("begun"));
        Ok(submissions)
    }

    fn advance_move(&mut self, it: &VolumeMove, state: MoveState, news: &str) {
        for record in self.catalog.moves.iter_mut().filter(|record| record.id == it.id) {
            (record.state, record.error) =
                (state, (state == MoveState::Failed).then(|| text::clip(news, 1024)));
        }
        let [from, to] = [it.from, it.to].map(|node| self.catalog.node_name(node));
        self.event(
            EventKind::Mesh,
            None,
            format!("moving volume {} from {from} to {to}: {news}", text::list(&it.volumes)),
        );
    }

    fn abort_move(&mut self, it: &VolumeMove, why: &str) {
        for name in &it.volumes {
            let Some(volume) = self.catalog.volumes.0.get_mut(name) else { continue };
            // The destination may have put its copy in place.
            if std::mem::take(&mut *volume.is_frozen)
                && !volume.holders.is_empty()
                && self.catalog.nodes.contains_key(&it.to)
            {
                volume.copies.insert(it.to);
            }
        }
        self.advance_move(it, MoveState::Failed, &format!("given up, as {why}"));
    }

    /// What either end knows of a move is in its daemon's memory.
    pub(super) fn abort_moves_if_down(&mut self, node: NodeId, has_restarted: bool) {
        if !has_restarted
            && self.catalog.nodes.get(&node).is_some_and(|it| it.presence == Presence::Alive)
        {
            return;
        }
        let cut = self
            .catalog
            .moves
            .iter()
            .filter(|it| it.is_under_way() && [it.from, it.to].contains(&node));
        for it in Vec::from_iter(cut.cloned()) {
            self.abort_move(&it, &format!("node {} went down", self.catalog.node_name(node)));
        }
    }
}
