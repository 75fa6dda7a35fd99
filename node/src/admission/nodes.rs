//! Removing a node, without leaving behind data that a live node still has.

use std::collections::BTreeSet;

use futures::future::join_all;
use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, VolumeCopy},
    ids::NodeId,
    model::Node,
    text,
};
use mesh_wire::peer::TakeInventory;
use tokio::time::Instant;

use super::{Admission, inquiry::take_inventory};
use crate::catalog::{proposal, write_deadline};

/// What the live nodes said of some volumes.
#[derive(Default)]
pub(super) struct Copies {
    found: BTreeSet<VolumeCopy>,
    silent: Vec<NodeId>,
}

impl Copies {
    fn warning(&self, catalog: &Catalog) -> Option<String> {
        let silent = text::list(self.silent.iter().map(|node| catalog.node_name(*node)));
        (!silent.is_empty()).then(|| {
            format!(
                "{silent} did not say which volumes are there, so one may start empty elsewhere"
            )
        })
    }
}

impl Admission {
    pub async fn remove_node(&self, name: &str, force: bool) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        let catalog = self.replica.fresh(deadline).await?;
        let node = catalog.find_node(name)?;
        let successor = catalog.successor_of(node);
        let volumes = catalog.volumes_on(node.id).map(|it| (it.name, it.in_engine)).collect();
        let look_for_paths = async {
            let ((images, volumes, directories, ports), paths) =
                (Default::default(), catalog.data_paths_on(node.id));
            let call = TakeInventory { images, volumes, directories, paths, ports };
            take_inventory(&self.net, successor?.id, call).await
        };
        let (copies, paths) = tokio::join!(self.find_copies(&volumes), look_for_paths);
        let is_silent = |it: &Node| paths.is_none() || copies.silent.contains(&it.id);
        if successor.is_some_and(|it| is_silent(it) && (it.has_engine || !force)) {
            return Err(FailureKind::Refused.because(format!(
                "the new {} did not say whether it has the data of the old one; see that it and \
                 its container engine run, and try again",
                node.name()
            )));
        }
        let has_paths = paths.is_some_and(|(_, it)| it.missing_paths.is_empty());
        let commands = catalog.removal_of(node, force, &copies.found, has_paths)?;
        // Or a removal that is refused would have handed over the labels.
        let mut scratch = Catalog::clone(&catalog);
        for command in &commands {
            (scratch, _) = scratch.preview(&proposal(command.clone()))?;
        }
        let mut changed = Changed::default();
        if !node.is_lost()
            && let Err(error) = self.keep_images_without(&catalog, node.id).await
        {
            if !force {
                return Err(
                    FailureKind::Refused.because(format!("{error:#}; mend that, or use --force"))
                );
            }
            changed.warnings.push(format!("{error:#}"));
        }
        // Copying an image may have used up the first.
        let deadline = write_deadline();
        for command in commands {
            changed.warnings.extend(self.commit(&proposal(command), deadline).await?.warnings);
        }
        let others = copies.silent.into_iter().filter(|it| force && *it != node.id).collect();
        changed.warnings.extend(Copies { silent: others, ..Copies::default() }.warning(&catalog));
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
    pub(super) async fn record_copies(
        &self,
        copies: &Copies,
        deadline: Instant,
    ) -> Result<Vec<String>, Failure> {
        let catalog = self.replica.catalog();
        let mut warnings = Vec::from_iter(copies.warning(&catalog));
        if let Some(command) = catalog.unrecorded(&copies.found, None) {
            warnings.extend(self.commit(&proposal(command), deadline).await?.warnings);
        }
        Ok(warnings)
    }
}
