//! Which of a service's data ties a slot to its node, and which allows only one task at a time.

use std::collections::BTreeSet;

use super::{MountSource, Scale, Service};
use crate::{
    ids::{NodeId, RevisionNo, SlotNo},
    policy::Reschedule,
};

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

    /// The node that a task of `revision` in `slot` must run on, if there is only one.
    pub fn pin(&self, slot: SlotNo, revision: RevisionNo) -> Option<NodeId> {
        let stays_with_data =
            || self.settings.reschedule != Reschedule::Always && self.has_data(slot, revision);
        self.homes.get(&slot).copied().filter(|_| self.scale == Scale::Global || stays_with_data())
    }

    /// The slots whose data is on `node`. A global service has none: its data belongs to the node,
    /// and goes away with it.
    pub fn slots_with_data_on(&self, node: NodeId) -> impl Iterator<Item = SlotNo> {
        let there = self
            .homes
            .iter()
            .filter(move |(_, home)| **home == node && self.scale != Scale::Global);
        let revision = |slot: &SlotNo| *self.slots.get(slot).unwrap_or(&self.rollout.target);
        there.map(|(slot, _)| *slot).filter(move |slot| self.has_data(*slot, revision(slot)))
    }

    /// The volumes and host paths that a task of `revision` expects to write alone, each with
    /// whether it is shared between nodes.
    pub fn exclusive_data(&self, revision: RevisionNo) -> BTreeSet<(&str, bool)> {
        let template = self.template(revision);
        let has_replicas = matches!(self.scale, Scale::Replicas(2..));
        let written = template
            .mounts
            .iter()
            .filter(|it| !it.read_only && !self.settings.concurrent.contains(&it.target));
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
        mounted
            .chain(template.image_volumes.kept().map(|(_, it)| (it.name.as_str(), false)))
            .collect()
    }
}
