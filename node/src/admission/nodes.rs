//! Removing a node, without leaving behind data that a live node still has.

use std::collections::BTreeSet;

use futures::future::join_all;
use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{catalog::VolumeCopy, ids::NodeId};
use mesh_wire::peer::TakeInventory;

use super::{Admission, preflight::take_inventory};
use crate::catalog::{proposal, write_deadline};

/// What the live nodes said of some volumes.
#[derive(Default)]
pub(super) struct Copies {
    found: BTreeSet<VolumeCopy>,
    silent: Vec<NodeId>,
}

impl Admission {
    pub async fn remove_node(&self, name: &str, force: bool) -> Result<Changed, Failure> {
        let catalog = self.replica.fresh(write_deadline()).await?;
        let node = catalog.find_node(name)?;
        let volumes = catalog.volumes_on(node.id).map(|it| (it.name, it.in_engine)).collect();
        let Copies { found, silent } = self.find_copies(&volumes).await;
        if catalog.successor_of(node).is_some_and(|it| silent.contains(&it.id)) {
            return Err(FailureKind::Refused.because(format!(
                "the new {} did not say whether it has the volumes of the old one; see that it and \
                 its container engine run, and try again",
                node.name()
            )));
        }
        let mut changed = Changed::default();
        for command in catalog.removal_of(node, force, &found) {
            changed
                .warnings
                .extend(self.commit(&proposal(command), write_deadline()).await?.warnings);
        }
        Ok(changed)
    }

    /// `volumes` are names, each with whether it is the engine's.
    pub(super) async fn find_copies(&self, volumes: &BTreeSet<(String, bool)>) -> Copies {
        let names = |wanted| volumes.iter().filter(move |it| it.1 == wanted).map(|it| it.0.clone());
        let catalog = self.replica.catalog();
        let live: Vec<_> = catalog.nodes.values().filter(|node| !node.is_lost()).collect();
        let ask = live.iter().map(|node| {
            let (images, paths, ports) = Default::default();
            let (volumes, directories) = (names(true).collect(), names(false).collect());
            take_inventory(
                &self.net,
                node.id,
                TakeInventory { images, volumes, directories, paths, ports },
            )
        });
        let (answers, mut copies) = (join_all(ask.collect::<Vec<_>>()).await, Copies::default());
        for (node, answer) in live.into_iter().zip(answers) {
            let can_tell = node.has_engine || names(true).next().is_none();
            let Some((node, inventory)) = answer.filter(|_| can_tell) else {
                copies.silent.push(node.id);
                continue;
            };
            let held = volumes.iter().filter(|(name, _)| inventory.volumes.contains(name)).cloned();
            copies.found.extend(held.map(|(name, in_engine)| VolumeCopy { name, in_engine, node }));
        }
        copies
    }

    /// So that tasks are placed with them. Returns warnings.
    pub(super) async fn record_copies(&self, copies: &Copies) -> Result<Vec<String>, Failure> {
        let Some(command) = self.replica.catalog().unrecorded(&copies.found) else {
            return Ok(Vec::new());
        };
        Ok(self.commit(&proposal(command), write_deadline()).await?.warnings)
    }
}
