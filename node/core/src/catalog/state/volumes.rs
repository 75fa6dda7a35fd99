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

use super::{Catalog, unfit::Unfit};
use crate::{
    codec::{Feature, Since},
    ids::{NodeId, SlotNo},
    model::{
        BackupPolicy, MountSource, NamedVolume, Node, Placement, Replication, Scale, Service, Task,
    },
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Volumes(
    #[serde(deserialize_with = "crate::codec::collected")] pub OrdMap<String, Volume>,
);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    /// Whether it is a container engine's volume. A process's volume is a directory on the node.
    pub in_engine: bool,
    /// The node with the authoritative copy, for every service that wants a single copy.
    pub home: Option<NodeId>,
    /// The nodes where tasks have been placed with it.
    pub holders: BTreeSet<NodeId>,
    /// The nodes where it was found unused, or was left behind.
    pub copies: BTreeSet<NodeId>,
    /// Where a move has left a copy, which a move back may replace.
    pub outdated: Since<2, BTreeSet<NodeId>>,
    /// A move is sending its last changes, so no task may mount it.
    pub is_frozen: Since<2, bool>,
    /// The projects whose tasks have used it. It stays theirs after their services are removed.
    pub projects: Since<2, BTreeSet<String>>,
    /// It was declared with a driver or its options.
    pub has_driver: Since<2, bool>,
    /// What its last service's file said about backups, for when no service uses it.
    pub backup: Since<3, Option<BackupPolicy>>,
    /// It holds files that were set aside from the volume of this name, as by a restore.
    pub set_aside_from: Since<3, Option<String>>,
    /// Its slot in a replicated service that has been removed, and that service's record.
    pub replication: Since<3, Option<(SlotNo, Arc<Replication>)>>,
    /// It began as a copy of another volume's backup.
    pub is_copy: Since<3, bool>,
}

/// A volume on one node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct VolumeCopy {
    pub name: String,
    pub in_engine: bool,
    pub node: NodeId,
}

impl Volume {
    /// Whether `node` has an unused copy that may hold writes which the volume does not.
    pub fn has_other_data_on(&self, node: NodeId) -> bool {
        self.copies.contains(&node) && !self.outdated.contains(&node)
    }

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
    pub(crate) fn make_home(&mut self, node: NodeId) {
        let old = self.home.replace(node).filter(|old| self.holders.remove(old));
        self.copies.extend(old);
        self.hold(node);
    }

    pub(crate) fn hold(&mut self, node: NodeId) {
        self.forget_copy(node);
        self.holders.insert(node);
        // In use, it is a volume of its own, which `volume rm --unused` must not delete.
        *self.set_aside_from = None;
    }

    pub(crate) fn add_copy(&mut self, node: NodeId) {
        if !self.holders.contains(&node) {
            self.copies.insert(node);
        }
    }

    pub(crate) fn forget_copy(&mut self, node: NodeId) {
        self.copies.remove(&node);
        self.outdated.remove(&node);
    }
}

/// The volumes that must share a node because services mount several of them, and those services.
#[derive(Default)]
pub struct VolumeGroup<'a> {
    volumes: BTreeSet<&'a str>,
    services: Vec<&'a Service>,
}

impl<'a> VolumeGroup<'a> {
    pub fn of(catalog: &'a Catalog, service: &'a Service) -> Self {
        let links = |service: &'a Service| {
            let volumes = service.target().local_volumes().filter(|volume| volume.is_fixed());
            volumes.filter(|it| copies_wanted(service, it) == 1).map(|it| it.name.as_str())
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
    /// On how many nodes each of its names should exist.
    pub fn copies_wanted(&self, scale: Scale, placement: &Placement) -> usize {
        match (scale, placement.max_per_node) {
            (Scale::Global, _) => usize::MAX,
            (Scale::Replicas(count), Some(_)) if self.is_fixed() => count.max(1) as usize,
            (Scale::Replicas(_), _) => 1,
        }
    }
}

pub(crate) fn copies_wanted(service: &Service, volume: &NamedVolume) -> usize {
    volume.copies_wanted(service.scale, &service.target().placement)
}

pub(crate) fn names_at(service: &Service, task: &Task, node: &Node) -> Vec<String> {
    let volumes = service.template(task.revision).local_volumes();
    volumes.map(|volume| volume.name_at(task.slot, node)).collect()
}

impl Volumes {
    /// Whether `task` would find its data on `node`, or may start without it.
    pub(super) fn admit(&self, service: &Service, task: &Task, node: &Node) -> Result<(), Unfit> {
        for wanted in service.template(task.revision).local_volumes() {
            let (name, copies) = (wanted.name_at(task.slot, node), copies_wanted(service, wanted));
            let volume = self.0.get(&name).cloned().unwrap_or_default();
            if *volume.is_frozen {
                return Err(Unfit::Moving(name));
            }
            let exists = volume.nodes().any(|it| it == node.id);
            let may_add =
                copies > 1 && volume.holders.len() < copies || service.may_leave_data(task.slot);
            if !(volume.is_best_on(node.id, copies) || may_add) || wanted.external && !exists {
                return Err(Unfit::Volume(name));
            }
        }
        Ok(())
    }

    /// The volumes that hold what restores replaced in `name`.
    pub fn set_aside_from<'a>(
        &'a self,
        name: &'a str,
    ) -> impl Iterator<Item = (&'a String, &'a Volume)> {
        self.0.iter().filter(move |(_, it)| it.set_aside_from.as_deref() == Some(name))
    }

    /// Whether every volume of `task` that has data has it on `node`.
    pub(crate) fn are_on(&self, service: &Service, task: &Task, node: &Node) -> bool {
        self.distance(&VolumeGroup::default(), service, task, node)[0] == 0
    }

    /// How badly `node` suits `task`'s data: the number of volumes that are elsewhere, and then the
    /// number of services that share them and could not run on `node`.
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
        let in_engine = template.container().is_some();
        for wanted in template.local_volumes() {
            let name = wanted.name_at(task.slot, node);
            let volume = self.entry(&name, in_engine);
            volume.hold(node.id);
            if catalog.has(Feature::VolumeOwners) {
                volume.projects.insert(service.name.project.clone());
                *volume.has_driver |= wanted.has_driver();
            }
            let all_may_follow = || {
                let mut users = volume_users(catalog).remove(&name).into_iter().flatten();
                service.is_expendable_replica(task.slot)
                    || users.all(|it| it.may_leave_data(task.slot))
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
        // Record the whole group now, or another supervisor might place the rest elsewhere.
        let group = if is_first { VolumeGroup::of(catalog, service) } else { Default::default() };
        for name in group.volumes {
            let volume = self.entry(name, in_engine);
            if volume.home.is_none() && volume.is_best_on(node.id, 1) {
                volume.home = Some(node.id);
                volume.hold(node.id);
            }
        }
    }

    pub(crate) fn entry(&mut self, name: &str, in_engine: bool) -> &mut Volume {
        self.0.entry(name.into()).or_insert_with(|| Volume { in_engine, ..Volume::default() })
    }

    pub(crate) fn replace_node(&mut self, former: NodeId, successor: NodeId) {
        let held = self.0.clone().into_iter().filter(|(_, it)| it.holders.contains(&former));
        for (name, mut volume) in held {
            volume.hold(successor);
            volume.home = volume.home.map(|home| if home == former { successor } else { home });
            self.0.insert(name, volume);
        }
    }

    pub(crate) fn forget_unused_copies_on(&mut self, node: NodeId) {
        let unused = self.0.clone().into_iter().filter(|(_, it)| it.copies.contains(&node));
        for (name, mut volume) in unused {
            volume.forget_copy(node);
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

    pub(crate) fn forget_node(&mut self, node: NodeId) {
        let without_node = |(name, mut volume): (String, Volume)| {
            volume.home.take_if(|home| *home == node);
            volume.holders.remove(&node);
            volume.forget_copy(node);
            let is_left = volume.nodes().next().is_some();
            is_left.then_some((name, volume))
        };
        self.0 = std::mem::take(&mut self.0).into_iter().filter_map(without_node).collect();
    }
}

/// The services that mount each volume, or will.
pub fn volume_users(catalog: &Catalog) -> BTreeMap<String, Vec<&Arc<Service>>> {
    let mut users = BTreeMap::<String, Vec<_>>::new();
    for service in catalog.services_by_name() {
        let fixed = service.target().local_volumes().filter(|volume| volume.is_fixed());
        let names = |task: &Task| Some(names_at(service, task, catalog.nodes.get(&task.node?)?));
        let placed = service.tasks.values().filter_map(names);
        let awaiting = service.homes.iter().filter(|(slot, home)| {
            catalog.has(Feature::VolumeSafety)
                && service.slots.contains_key(*slot)
                && catalog.is_out_of_reach(**home)
        });
        let awaited = awaiting
            .flat_map(|(slot, _)| service.target().local_volumes().map(|it| it.name_in(*slot)));
        let names = fixed.map(|volume| volume.name.clone()).chain(placed.flatten()).chain(awaited);
        for name in names.collect::<BTreeSet<_>>() {
            users.entry(name).or_default().push(service);
        }
    }
    users
}

/// The replicated service that has `volume`, and the slot that it belongs to.
pub fn replicated_slot<'a>(catalog: &'a Catalog, volume: &str) -> Option<(&'a Service, SlotNo)> {
    catalog.services.values().filter(|it| it.replication.is_some()).find_map(|service| {
        let has_it =
            |slot: &SlotNo| service.target().local_volumes().any(|it| it.name_in(*slot) == volume);
        Some((&**service, service.homes.keys().copied().chain([1]).find(has_it)?))
    })
}

/// The volumes that were ever declared with a driver or its options. The container engine keeps a
/// volume's driver, whatever a later file says.
pub(crate) struct DriverVolumes<'a>(BTreeSet<&'a str>);

impl<'a> DriverVolumes<'a> {
    pub fn of(catalog: &'a Catalog) -> Self {
        let recorded = catalog.volumes.0.iter().filter(|(_, it)| *it.has_driver);
        let revisions = catalog.services.values().flat_map(|it| it.revisions.values());
        let mounts = revisions.flat_map(|it| &it.template.mounts);
        let declared = mounts.filter_map(|it| match &it.source {
            MountSource::Volume(volume) if volume.has_driver() => Some(&*volume.name),
            _ => None,
        });
        Self(recorded.map(|(name, _)| &**name).chain(declared).collect())
    }

    pub fn contains(&self, volume: &str) -> bool {
        self.0.iter().any(|it| may_be_equal(it, volume))
    }
}

/// A volume's name up to its first `{{` placeholder, and whether it has one.
pub(crate) fn fixed_part(name: &str) -> (&str, bool) {
    name.split_once("{{").map_or((name, false), |(fixed, _)| (fixed, true))
}

pub(crate) fn may_be_equal(a: &str, b: &str) -> bool {
    let may_become = |name, other| {
        let (fixed, has_placeholder) = fixed_part(name);
        has_placeholder && fixed_part(other).0.starts_with(fixed)
    };
    a == b || may_become(a, b) || may_become(b, a)
}
