//! Which of a service's data ties a slot to its node, and which allows only one task at a time.
//!
//! That includes the volumes that only an image declares, with `VOLUME`. A deploy cannot know them,
//! as no node may have the image yet. Agents report them, and a plan records them in the revision.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{MountSource, NamedVolume, Scale, Service};
use crate::{
    ids::{Digest, NodeId, RevisionNo, ServiceId, ServiceName, SlotNo},
    policy::Reschedule,
};

/// Per image. The limits keep reports and plans small.
pub const MAX_IMAGE_VOLUMES: usize = 32;
pub const MAX_IMAGE_VOLUME_PATH_BYTES: usize = 512;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ImageVolumes {
    /// A task of this revision has reported the paths. Until then they are copied from the other
    /// revisions, so that an update keeps each slot with its data.
    pub is_confirmed: bool,
    pub by_path: BTreeMap<String, ImageVolume>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageVolume {
    pub volume: NamedVolume,
    /// The file lists it under `x-mesh.disposable`.
    pub is_disposable: bool,
}

impl ImageVolumes {
    /// The volumes that are not disposable, each with its path.
    pub fn kept(&self) -> impl Iterator<Item = (&str, &NamedVolume)> {
        let kept = self.by_path.iter().filter(|(_, it)| !it.is_disposable);
        kept.map(|(path, it)| (path.as_str(), &it.volume))
    }

    pub fn include(&self, paths: &BTreeSet<String>) -> bool {
        self.is_confirmed && paths.iter().all(|path| self.by_path.contains_key(path))
    }
}

impl NamedVolume {
    /// Each slot has its own volume. The name must never change, or slots would lose their data.
    pub fn of_image(id: ServiceId, service: &ServiceName, path: &str) -> Self {
        let place = Digest::of(format!("{id}{path}").as_bytes()).short();
        let name = format!("{}_{}_{place}_{}", service.project, service.name, Self::SLOT);
        Self { name, ..Self::default() }
    }
}

impl Service {
    /// Whether a task of `revision` in `slot` writes data that exists on its node alone.
    pub fn has_data(&self, slot: SlotNo, revision: RevisionNo) -> bool {
        self.template(revision).has_local_state() || self.has_unrecorded_data(slot, revision)
    }

    /// Without `Feature::VolumeSafety`, the only sign that a slot has an image's volume is a home
    /// node that no mount explains.
    pub fn has_unrecorded_data(&self, slot: SlotNo, revision: RevisionNo) -> bool {
        let template = self.template(revision);
        self.homes.contains_key(&slot)
            && self.scale != Scale::Global
            && template.container().is_some()
            && !template.image_volumes.is_confirmed
            && self.settings.disposable.is_empty()
            && !self.has_ever_had_local_state()
    }

    pub fn has_ever_had_local_state(&self) -> bool {
        self.revisions.values().any(|it| it.template.has_local_state())
    }

    /// Whether the slot may start on another node, without what it has written so far.
    pub fn may_leave_data(&self, slot: SlotNo) -> bool {
        self.settings.reschedule == Reschedule::Always || self.is_expendable_replica(slot)
    }

    pub fn is_expendable_replica(&self, slot: SlotNo) -> bool {
        self.replication.as_ref().is_some_and(|it| it.is_expendable(slot))
    }

    /// The node that a task of `revision` in `slot` must run on, if there is only one.
    pub fn pin(&self, slot: SlotNo, revision: RevisionNo) -> Option<NodeId> {
        let stays_with_data = || !self.may_leave_data(slot) && self.has_data(slot, revision);
        self.homes.get(&slot).copied().filter(|_| self.scale == Scale::Global || stays_with_data())
    }

    /// The slots whose data is on `node`. A global service has none: its data belongs to the node,
    /// and goes away with it.
    pub fn slots_with_data_on(&self, node: NodeId) -> impl Iterator<Item = SlotNo> {
        let homes = self.homes.iter().filter(|_| self.scale != Scale::Global);
        let there = homes.filter(move |(_, home)| **home == node);
        let revision = |slot: &SlotNo| *self.slots.get(slot).unwrap_or(&self.rollout.target);
        there.map(|(slot, _)| *slot).filter(move |slot| self.has_data(*slot, revision(slot)))
    }

    pub fn keeps_data_on(&self, node: NodeId) -> bool {
        self.slots_with_data_on(node).next().is_some()
    }

    /// The volumes and host paths that a task of `revision` expects to write alone, each with
    /// whether it is shared between nodes.
    pub fn exclusive_data(&self, revision: RevisionNo) -> BTreeSet<(&str, bool)> {
        let template = self.template(revision);
        let has_replicas = matches!(self.scale, Scale::Replicas(2..));
        let writable = template.mounts.iter().filter(|it| !it.read_only);
        let written = writable.filter(|it| !self.settings.concurrent.contains(&it.target));
        let mounted = written.filter_map(|mount| match &mount.source {
            MountSource::Volume(volume) => {
                // Replicas that share one volume already write to it concurrently.
                let is_one_copy =
                    mount.shared || volume.copies_wanted(self.scale, &template.placement) == 1;
                let is_common = has_replicas && volume.is_fixed() && is_one_copy;
                (!is_common).then_some((volume.name.as_str(), mount.shared))
            }
            // Sockets and devices count as shared paths, and any number of tasks can have those.
            MountSource::Bind { path, .. } => (!mount.shared).then_some((path.as_str(), false)),
            MountSource::Copy(_) => None,
        });
        let of_image = template.image_volumes.kept().map(|(_, it)| (it.name.as_str(), false));
        mounted.chain(of_image).collect()
    }

    /// Nodes may each have built their own image under one name, so later reports add to the first.
    pub fn record_image_volumes(&mut self, revision: RevisionNo, paths: &BTreeSet<String>) {
        let Some(known) = self.revisions.get(&revision).map(|it| &it.template.image_volumes) else {
            return;
        };
        let earlier = known.by_path.keys().filter(|_| known.is_confirmed);
        let paths = earlier.chain(paths).cloned().collect();
        self.set_image_volumes(revision, &paths, true);
        self.refresh_image_volumes();
    }

    /// Call this after a change to the revisions or to `x-mesh.disposable`.
    pub(crate) fn refresh_image_volumes(&mut self) {
        let all = self.revisions.values().flat_map(|it| it.template.image_volumes.by_path.keys());
        let all = BTreeSet::from_iter(all.cloned());
        for (number, revision) in self.revisions.clone().iter().filter(|_| !all.is_empty()) {
            match &*revision.template.image_volumes {
                own if own.is_confirmed => {
                    self.set_image_volumes(*number, &own.by_path.keys().cloned().collect(), true)
                }
                _ => self.set_image_volumes(*number, &all, false),
            }
        }
    }

    fn set_image_volumes(&mut self, of: RevisionNo, paths: &BTreeSet<String>, is_confirmed: bool) {
        let template = self.template(of);
        let is_mounted =
            |path: &str| template.mounts.iter().any(|it| Path::new(&it.target) == Path::new(path));
        let entry = |path: &String| {
            let volume = NamedVolume::of_image(self.id, &self.name, path);
            let is_disposable =
                self.settings.disposable.iter().any(|it| Path::new(it) == Path::new(path));
            (path.clone(), ImageVolume { volume, is_disposable })
        };
        let by_path =
            paths.iter().filter(|path| is_confirmed || !is_mounted(path)).map(entry).collect();
        let volumes = ImageVolumes { is_confirmed, by_path };
        if template.container().is_some() && *template.image_volumes != volumes {
            *Arc::make_mut(&mut self.revisions[&of].template).image_volumes = volumes;
        }
    }
}
