//! Which nodes hold each named volume. The record outlives the services that use it.
//!
//! A volume lives on one node, and every task that mounts it runs there. Only a service that asks
//! for a task on each of several nodes gets a copy on each.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use imbl::{OrdMap, ordmap::DiffItem};
use serde::{Deserialize, Serialize};

use super::{Catalog, Command, Rejection, Unfit, Write};
use crate::{
    codec::{FIRST_FORMAT, Feature, Since},
    ids::NodeId,
    model::{
        EventKind, MAX_REPLICAS, NamedVolume, Node, Placement, Reschedule, Role, Scale, Service,
        ServiceSpec, Task, Template,
    },
    text,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Volumes(
    #[serde(deserialize_with = "crate::codec::collected")] pub OrdMap<String, Volume>,
);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    /// A container's is the engine's, and a process's is a directory of the node's.
    pub in_engine: bool,
    /// The one copy that counts for every service that wants only one.
    pub home: Option<NodeId>,
    /// Where tasks have been placed with it.
    pub holders: BTreeSet<NodeId>,
    /// Where it was found without the mesh having used it, or was left behind.
    pub copies: BTreeSet<NodeId>,
    /// Where a move has left a copy, which a move back may replace.
    pub outdated: Since<2, BTreeSet<NodeId>>,
    /// A move is sending its last changes, so no task may have it.
    pub is_frozen: Since<2, bool>,
    /// Those whose tasks have been placed with it. It stays theirs when their services are gone.
    pub projects: Since<2, BTreeSet<String>>,
    /// It was declared with a driver or its options.
    pub has_driver: Since<2, bool>,
}

/// A volume on one node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VolumeCopy {
    pub name: String,
    pub in_engine: bool,
    pub node: NodeId,
}

impl Service {
    /// The names, and whether in the engine, of the volumes that scaling to `count` would first use.
    pub fn volumes_of_new_slots(&self, count: u32) -> BTreeSet<(String, bool)> {
        let (template, slots) =
            (self.target(), self.slots.len() as u32 + 1..=count.min(MAX_REPLICAS));
        let new = template.local_volumes().filter(|it| !it.is_fixed() || self.slots.is_empty());
        let names = new.flat_map(|volume| slots.clone().map(|slot| volume.name_in(slot)));
        // One that is named after its node is nowhere else.
        names
            .filter(|name| !name.contains("{{"))
            .map(|name| (name, template.container().is_some()))
            .collect()
    }
}

impl Volume {
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        self.holders.union(&self.copies).copied()
    }

    /// Whether `node` has the data, or no node has any.
    fn is_best_on(&self, node: NodeId, copies_wanted: usize) -> bool {
        match self.home {
            Some(home) if copies_wanted == 1 => home == node,
            _ if self.holders.is_empty() => self.copies.is_empty() || self.copies.contains(&node),
            _ => self.holders.contains(&node),
        }
    }

    /// The old home's copy may hold the only record of its last writes, so no move may replace it.
    pub(super) fn make_home(&mut self, node: NodeId) {
        let old = self.home.replace(node).filter(|old| self.holders.remove(old));
        self.copies.extend(old);
        self.hold(node);
    }

    pub(super) fn hold(&mut self, node: NodeId) {
        self.copies.remove(&node);
        self.outdated.remove(&node);
        self.holders.insert(node);
    }
}

/// The volumes that must end up on one node, since services link them by using several, and
/// those services.
#[derive(Default)]
pub struct VolumeGroup<'a> {
    volumes: BTreeSet<&'a str>,
    services: Vec<&'a Service>,
}

impl<'a> VolumeGroup<'a> {
    pub fn of(catalog: &'a Catalog, service: &'a Service) -> Self {
        let links = |service: &'a Service| {
            let volumes = service.target().local_volumes().filter(|volume| volume.is_fixed());
            volumes
                .filter(|volume| copies_wanted(service, volume) == 1)
                .map(|volume| volume.name.as_str())
        };
        let (mut group, mut unvisited) = (Self::default(), Vec::from_iter(links(service)));
        let mut users = BTreeMap::<&str, Vec<&Service>>::new();
        for other in catalog.services.values().take_while(|_| !unvisited.is_empty()) {
            links(other).for_each(|name| users.entry(name).or_default().push(other));
        }
        while let Some(name) = unvisited.pop() {
            group.volumes.insert(name);
            for user in users.remove(name).unwrap_or_default() {
                group.services.push(user);
                unvisited.extend(links(user));
            }
        }
        group
    }
}

impl NamedVolume {
    /// On how many nodes one of its names is to exist.
    pub fn copies_wanted(&self, scale: Scale, placement: &Placement) -> usize {
        match (scale, placement.max_per_node) {
            (Scale::Global, _) => usize::MAX,
            (Scale::Replicas(count), Some(_)) if self.is_fixed() => count.max(1) as usize,
            (Scale::Replicas(_), _) => 1,
        }
    }
}

pub(super) fn copies_wanted(service: &Service, volume: &NamedVolume) -> usize {
    volume.copies_wanted(service.scale, &service.target().placement)
}

fn may_leave_data(service: &Service) -> bool {
    service.settings.reschedule == Reschedule::Always
}

fn names_at(service: &Service, task: &Task, node: &Node) -> impl Iterator<Item = String> {
    let volumes = service.template(task.revision).local_volumes();
    volumes.map(|volume| volume.name_at(task.slot, node))
}

impl Volumes {
    /// Whether `task` would find its data on `node`, or may do without.
    pub fn admit(&self, service: &Service, task: &Task, node: &Node) -> Result<(), Unfit> {
        for wanted in service.template(task.revision).local_volumes() {
            let (name, copies) = (wanted.name_at(task.slot, node), copies_wanted(service, wanted));
            let volume = self.0.get(&name).cloned().unwrap_or_default();
            if *volume.is_frozen {
                return Err(Unfit::Moving(name));
            }
            let exists = volume.nodes().any(|it| it == node.id);
            let may_add = copies > 1 && volume.holders.len() < copies || may_leave_data(service);
            if !(volume.is_best_on(node.id, copies) || may_add) || wanted.external && !exists {
                return Err(Unfit::Volume(name));
            }
        }
        Ok(())
    }

    /// Whether every volume of `task` that has data has it on `node`.
    pub(super) fn are_on(&self, service: &Service, task: &Task, node: &Node) -> bool {
        self.distance(&VolumeGroup::default(), service, task, node)[0] == 0
    }

    /// How bad a place `node` is for `task`'s data: the volumes that are elsewhere, and then the
    /// services that share them and could not follow.
    pub fn distance(
        &self,
        group: &VolumeGroup,
        service: &Service,
        task: &Task,
        node: &Node,
    ) -> [usize; 2] {
        let own = service.template(task.revision).local_volumes();
        let own = own.filter_map(|it| {
            Some((self.0.get(&it.name_at(task.slot, node))?, copies_wanted(service, it)))
        });
        let volumes =
            own.chain(group.volumes.iter().filter_map(|name| Some((self.0.get(*name)?, 1))));
        let is_elsewhere =
            |(volume, copies): &(&Volume, usize)| !volume.is_best_on(node.id, *copies);
        let is_barred = |it: &&&Service| {
            let template = it.target();
            template.placement.constraints.iter().any(|constraint| !constraint.admits(node))
                || template.container().is_some() && !node.has_engine
        };
        [volumes.filter(is_elsewhere).count(), group.services.iter().filter(is_barred).count()]
    }

    /// Records that `task` has been placed on `node`.
    pub fn settle(&mut self, catalog: &Catalog, service: &Service, task: &Task, node: &Node) {
        let (mut is_first, template) = (false, service.template(task.revision));
        for wanted in template.local_volumes() {
            let name = wanted.name_at(task.slot, node);
            let volume = self.record(name.clone(), template);
            volume.hold(node.id);
            if catalog.format > FIRST_FORMAT {
                volume.projects.insert(service.name.project.clone());
                *volume.has_driver |= wanted.has_driver();
            }
            let all_may_follow = || {
                catalog.volume_users().get(&name).into_iter().flatten().all(|it| may_leave_data(it))
            };
            match volume.home {
                _ if copies_wanted(service, wanted) > 1 => {}
                None => (volume.home, is_first) = (Some(node.id), true),
                Some(old) if old != node.id && all_may_follow() => {
                    volume.home = Some(node.id);
                    volume.holders.remove(&old);
                    volume.copies.insert(old);
                }
                Some(_) => {}
            }
        }
        // At once, or another supervisor might place the rest of the group elsewhere.
        for name in
            if is_first { VolumeGroup::of(catalog, service).volumes } else { BTreeSet::new() }
        {
            let volume = self.record(name.into(), template);
            if volume.home.is_none() && volume.is_best_on(node.id, 1) {
                volume.home = Some(node.id);
                volume.hold(node.id);
            }
        }
    }

    fn record(&mut self, name: String, user: &Template) -> &mut Volume {
        self.0.entry(name).or_insert_with(|| Volume {
            in_engine: user.container().is_some(),
            ..Volume::default()
        })
    }

    pub(super) fn replace_node(&mut self, former: NodeId, successor: NodeId) {
        for (name, mut volume) in
            self.0.clone().into_iter().filter(|(_, it)| it.holders.contains(&former))
        {
            volume.hold(successor);
            volume.home = volume.home.map(|home| if home == former { successor } else { home });
            self.0.insert(name, volume);
        }
    }

    pub(super) fn forget_unused_copies_on(&mut self, node: NodeId) {
        for (name, mut volume) in
            self.0.clone().into_iter().filter(|(_, it)| it.copies.contains(&node))
        {
            volume.copies.remove(&node);
            volume.outdated.remove(&node);
            match volume.nodes().next() {
                Some(_) => self.0.insert(name, volume.clone()),
                None => self.0.remove(&name),
            };
        }
    }

    /// The volumes whose copy on `node` was in use in `earlier`, and has been left behind since.
    pub fn left_behind_since<'a>(
        &'a self,
        earlier: &'a Self,
        node: NodeId,
    ) -> impl Iterator<Item = &'a String> {
        earlier.0.diff(&self.0).filter_map(move |change| match change {
            DiffItem::Update { old: (name, old), new: (_, new) } => {
                (old.holders.contains(&node) && new.copies.contains(&node)).then_some(name)
            }
            _ => None,
        })
    }

    pub(super) fn forget_node(&mut self, node: NodeId) {
        let without_node = |(name, mut volume): (String, Volume)| {
            volume.home.take_if(|home| *home == node);
            volume.holders.remove(&node);
            volume.copies.remove(&node);
            volume.outdated.remove(&node);
            let is_left = volume.nodes().next().is_some();
            is_left.then_some((name, volume))
        };
        self.0 = std::mem::take(&mut self.0).into_iter().filter_map(without_node).collect();
    }
}

impl Catalog {
    /// The services that mount each volume, or will.
    pub fn volume_users(&self) -> BTreeMap<String, Vec<&Arc<Service>>> {
        let mut users = BTreeMap::<String, Vec<_>>::new();
        for service in self.services_by_name() {
            let fixed = service.target().local_volumes().filter(|volume| volume.is_fixed());
            let placed = service
                .tasks
                .values()
                .filter_map(|task| Some(names_at(service, task, self.nodes.get(&task.node?)?)));
            let awaiting = service.homes.iter().filter(|(slot, home)| {
                self.has(Feature::VolumeSafety)
                    && service.slots.contains_key(*slot)
                    && self.is_out_of_reach(**home)
            });
            let awaited = awaiting
                .flat_map(|(slot, _)| service.target().local_volumes().map(|it| it.name_in(*slot)));
            let names =
                fixed.map(|volume| volume.name.clone()).chain(placed.flatten()).chain(awaited);
            for name in names.collect::<BTreeSet<_>>() {
                users.entry(name).or_default().push(service);
            }
        }
        users
    }

    /// The command that records those of `copies` that are news, if any is.
    pub fn unrecorded(
        &self,
        copies: &BTreeSet<VolumeCopy>,
        leaving: Option<NodeId>,
    ) -> Option<Command> {
        let is_known = |copy: &VolumeCopy| {
            self.volumes
                .0
                .get(&copy.name)
                .is_some_and(|it| it.nodes().any(|node| node == copy.node))
        };
        let news: Vec<_> = copies.iter().filter(|copy| !is_known(copy)).cloned().collect();
        (!news.is_empty()).then_some(Command::RecordCopies { copies: news, leaving })
    }

    /// A volume that may be deleted.
    pub fn unused_volume(&self, name: &str) -> Result<&Volume, Rejection> {
        if let Some(users) = self.volume_users().get(name) {
            let users = text::list(users.iter().map(|service| &service.name));
            return Err(Rejection::Refused(format!("volume {name} is used by {users}")));
        }
        self.refuse_if_moving(name)?;
        self.volume(name)
    }

    /// The nodes whose copies of a volume no task is placed with, if it is in use elsewhere.
    pub fn spare_copies(&self, name: &str) -> Result<&BTreeSet<NodeId>, Rejection> {
        self.refuse_if_moving(name)?;
        let volume = self.volume(name)?;
        if volume.holders.is_empty() {
            return Err(Rejection::Refused(format!(
                "no task has been placed with any copy of {name}, so none is spare; `meshnode volume rm {name}` deletes them all"
            )));
        }
        Ok(&volume.copies)
    }

    pub fn volume(&self, name: &str) -> Result<&Volume, Rejection> {
        self.volumes.0.get(name).ok_or_else(|| {
            Rejection::NotFound(format!(
                "there is no volume `{name}`; `meshnode volume ls` lists those there are"
            ))
        })
    }
}

impl Write {
    /// Notes where the deploy found volumes, and refuses an external one that is nowhere.
    pub(super) fn note_volumes(&mut self, spec: &ServiceSpec) -> Result<(), Rejection> {
        let Catalog { volumes, nodes, .. } = &mut self.catalog;
        for (name, node) in spec.found.volumes.iter().filter(|(_, node)| nodes.contains_key(node)) {
            let volume = volumes.record(name.clone(), &spec.template);
            volume.copies.extend(Some(*node).filter(|node| !volume.holders.contains(node)));
        }
        let is_foreign = |volume: &Volume| volume.in_engine != spec.template.container().is_some();
        if let Some(volume) =
            spec.template.local_volumes().find(|it| volumes.0.get(&it.name).is_some_and(is_foreign))
        {
            return Err(Rejection::Refused(format!(
                "{} would find the volume {} empty, as processes and containers keep theirs apart; copy \
                 the data to a volume of another name",
                spec.name, volume.name
            )));
        }
        let mut external = spec.template.local_volumes().filter(|it| it.external && it.is_fixed());
        match external.find(|volume| !volumes.0.contains_key(&volume.name)) {
            Some(volume) => Err(Rejection::Invalid(format!(
                "{} uses the external volume `{}`, which no node has; create it on one with \
                 `docker volume create`",
                spec.name, volume.name
            ))),
            None => Ok(()),
        }
    }

    /// For the tasks that were placed earlier: one whose image has turned out to declare volumes, and
    /// one that has taken its slot back from its replacement.
    pub(super) fn record_volumes_in_use(&mut self, old: &Service, new: &Service) {
        if !self.catalog.has(Feature::VolumeSafety) {
            return;
        }
        let was_placed = |task: &Task| old.tasks.get(&task.id).is_some_and(|it| it.node.is_some());
        let mut volumes = self.catalog.volumes.clone();
        for task in new.tasks.values().filter(|it| it.is(Role::Primary) && was_placed(it)) {
            let Some(node) = task.node.and_then(|id| self.catalog.nodes.get(&id)) else { continue };
            let is_held =
                |name: &String| volumes.0.get(name).is_some_and(|it| it.holders.contains(&node.id));
            let missing = Vec::from_iter(names_at(new, task, node).filter(|it| !is_held(it)));
            // Volumes may have moved on since a task ended.
            let is_outdated =
                task.end.is_some() && missing.iter().any(|it| volumes.0.contains_key(it));
            if missing.is_empty() || is_outdated {
                continue;
            }
            volumes.settle(&self.catalog, new, task, node);
            // While it was disposable, its slot may have left an image's volume behind.
            for (_, volume) in new.template(task.revision).image_volumes.kept() {
                let volume = &mut volumes.0[&volume.name_at(task.slot, node)];
                if volume.home.is_some() {
                    volume.make_home(node.id);
                }
            }
        }
        self.catalog.volumes = volumes;
    }

    pub(super) fn record_copies(&mut self, copies: &[VolumeCopy]) {
        let Catalog { volumes, nodes, .. } = &mut self.catalog;
        for VolumeCopy { name, in_engine, node } in
            copies.iter().filter(|it| nodes.contains_key(&it.node))
        {
            let fresh = || Volume { in_engine: *in_engine, ..Volume::default() };
            let volume = volumes.0.entry(name.clone()).or_insert_with(fresh);
            volume.copies.extend(Some(*node).filter(|node| !volume.holders.contains(node)));
        }
    }

    pub(super) fn forget_copy(&mut self, name: &str, node: NodeId) -> Result<(), Rejection> {
        if self.catalog.spare_copies(name)?.contains(&node) {
            let volume = &mut self.catalog.volumes.0[name];
            volume.copies.remove(&node);
            volume.outdated.remove(&node);
            self.event(
                EventKind::Mesh,
                None,
                format!(
                    "the unused copy of volume {name} on {} was removed",
                    self.catalog.node_name(node)
                ),
            );
        }
        Ok(())
    }

    pub(super) fn forget_volume(&mut self, name: &str) -> Result<(), Rejection> {
        self.catalog.unused_volume(name)?;
        self.catalog.volumes.0.remove(name);
        self.event(EventKind::Mesh, None, format!("volume {name} was removed"));
        Ok(())
    }
}

#[deprecated = "it is named `VolumeGroup` now"]
pub type Kin<'a> = VolumeGroup<'a>;
