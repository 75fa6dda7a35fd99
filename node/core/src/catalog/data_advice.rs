//! What `why` says of a service's data: where it is tied to a node, and the ways out.

use std::collections::BTreeSet;

use super::Catalog;
use crate::{
    codec::Feature,
    ids::{NodeId, SlotNo},
    model::{Scale, Service},
    text,
};

/// A large service has the same to say of each slot.
const SLOTS_SHOWN: usize = 4;

impl Catalog {
    pub fn data_advice(&self, service: &Service) -> Vec<String> {
        let awaiting = service.slots.iter().filter_map(|(slot, revision)| {
            Some((*slot, self.awaited_node(service, *slot, *revision)?))
        });
        let lost = awaiting
            .take(SLOTS_SHOWN)
            .flat_map(|(slot, node)| self.ways_without(service, slot, node));
        // Replicas that share a volume all wait for the same.
        let mut seen = BTreeSet::new();
        lost.filter(|it| seen.insert(it.clone())).chain(self.image_volume_advice(service)).collect()
    }

    fn ways_without(&self, service: &Service, slot: SlotNo, node: NodeId) -> Vec<String> {
        let lost = self.node_name(node);
        let names =
            service.template(service.slots[&slot]).local_volumes().map(|it| it.name_in(slot));
        let describe = |name: String| {
            let volume = self.volumes.0.get(&name).filter(|it| it.home == Some(node))?;
            let others = text::list(
                volume.nodes().filter(|it| !self.is_out_of_reach(*it)).map(|it| self.node_name(it)),
            );
            let import = format!("restore an export with `meshnode volume import {name} FILE`");
            Some(match others.is_empty() {
                true => format!(
                    "volume {name} is on lost node {lost}, and no other node has a copy; {import}, or start \
                     empty with `meshnode volume use {name} NODE --empty`"
                ),
                false => format!(
                    "volume {name} is on lost node {lost}, with an older copy on {others}; {import}, or see \
                     that copy's age with `meshnode volume use {name} NODE`"
                ),
            })
        };
        let give_up = format!(
            "to give up all the data on {lost}, run `meshnode node rm --force {lost} --discard-volumes`"
        );
        names.filter_map(describe).chain([give_up]).collect()
    }

    fn image_volume_advice(&self, service: &Service) -> Vec<String> {
        let revision = service.current_revision();
        let volumes = &service.template(revision).image_volumes.by_path;
        let paths = |is_disposable| {
            text::list(
                volumes
                    .iter()
                    .filter(|(_, it)| it.is_disposable == is_disposable)
                    .map(|(path, _)| path),
            )
        };
        let (kept, disposable) = (paths(false), paths(true));
        let is_unrecorded = !self.has(Feature::VolumeSafety)
            && service.slots.keys().any(|slot| service.has_unrecorded_data(*slot, revision));
        let advice = [
            (!kept.is_empty() && service.scale != Scale::Global).then(|| format!(
                "the image declares a volume at {kept}, so each task stays on the node that has its data; \
                 if that may start empty, list the path under `x-mesh.disposable`"
            )),
            (!disposable.is_empty()).then(|| format!(
                "{disposable} is listed under `x-mesh.disposable`, so it starts empty when a task moves"
            )),
            is_unrecorded.then(|| format!(
                "the image declares a volume, so each task stays on the node that has its data; to list or \
                 move it, run `meshnode settings set format {}`, or if it may start empty, list its path \
                 under `x-mesh.disposable`",
                Feature::VolumeSafety.level()
            )),
        ];
        advice.into_iter().flatten().collect()
    }
}
