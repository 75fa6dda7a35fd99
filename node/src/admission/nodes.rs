//! Removing a node, without leaving behind data that a live node still has.

use std::collections::BTreeSet;

use futures::future::join_all;
use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Command, DataCommand, RemovalMode, VolumeCopy},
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
    pub found: BTreeSet<VolumeCopy>,
    pub silent: Vec<NodeId>,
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
    pub async fn remove_node(&self, name: &str, mode: RemovalMode) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        let catalog = self.replica.fresh(deadline).await?;
        if let Some(former) =
            catalog.find_former_node(name).filter(|_| mode == RemovalMode::DiscardingData)
        {
            return self.discard_data(&catalog, former).await;
        }
        let (node, force) = (catalog.find_node(name)?, mode != RemovalMode::Orderly);
        if mode == RemovalMode::DiscardingData {
            catalog.refuse_namesake(name, node)?;
        }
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
        let commands = catalog.removal_of(node, mode, &copies.found, has_paths)?;
        // Or a removal that is refused would have handed over the labels.
        let mut scratch = Catalog::clone(&catalog);
        for command in &commands {
            (scratch, _) = scratch.preview(&proposal(command.clone()))?;
        }
        let mut changed = Changed::default();
        if scratch.nodes.contains_key(&node.id) && force {
            changed.warnings = self.prepare_for_loss(&scratch, node.id, mode).await?;
        }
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
        let unsure = Copies { silent: others, ..Copies::default() }.warning(&catalog);
        changed.warnings.extend(unsure.filter(|_| mode == RemovalMode::DiscardingData));
        Ok(changed)
    }

    /// For a node that has been removed already.
    async fn discard_data(&self, catalog: &Catalog, node: NodeId) -> Result<Changed, Failure> {
        let volumes = catalog.volumes_on(node).map(|it| (it.name, it.in_engine)).collect();
        self.record_copies(&self.find_copies(&volumes).await, write_deadline()).await?;
        let catalog = self.replica.fresh(write_deadline()).await?;
        let warnings = self.prepare_for_loss(&catalog, node, RemovalMode::DiscardingData).await?;
        self.write(|_| Ok(Command::Data(DataCommand::Discard(node)))).await?;
        Ok(Changed { warnings, ..Changed::default() })
    }

    /// Says what becomes of each volume and slot whose data is on `node`. If that is discarded, the
    /// copies that take its place are made ready for it.
    async fn prepare_for_loss(
        &self,
        catalog: &Catalog,
        node: NodeId,
        mode: RemovalMode,
    ) -> Result<Vec<String>, Failure> {
        let (lost, discards) = (catalog.node_name(node), mode == RemovalMode::DiscardingData);
        let (mut news, mut successors) = (Vec::new(), Vec::new());
        for (name, volume) in catalog.volumes_homed_on(node) {
            let others = volume.nodes().filter(|it| *it != node && catalog.nodes.contains_key(it));
            let others = others.map(|node| VolumeCopy {
                name: name.clone(),
                in_engine: volume.in_engine,
                node,
            });
            let others =
                join_all(Vec::from_iter(others.map(|it| self.describe_copy(catalog, it)))).await;
            let list = text::list(&others);
            news.push(match (discards, others.is_empty()) {
                (false, true) => format!("volume {name} was only on {lost}; restore it with `meshnode volume import {name} FILE`"),
                (false, false) => format!("volume {name} was on {lost}; import it, or go back to {list} with `meshnode volume use {name} NODE --accept-data-loss`"),
                (true, true) => format!("volume {name} starts empty, as no other node has a copy"),
                (true, false) if self.count_distinct(catalog, &others).await > 1 => {
                    return Err(FailureKind::Refused.because(format!(
                        "volume {name} could go back to any of {list}; choose one first, with `meshnode volume use {name} NODE --accept-data-loss`"
                    )));
                }
                (true, false) => format!("volume {name} goes back to {list}, without what was written on {lost} since"),
            });
            successors.extend(others.into_iter().filter(|_| discards).map(|it| it.copy));
        }
        for copy in successors {
            self.accept_copy(catalog, &copy).await?;
        }
        let owners =
            catalog.services_by_name().filter(|it| it.slots_with_data_on(node).next().is_some());
        let owners = text::list(
            owners.filter(|it| discards || catalog.waits_for_lost_data(it)).map(|it| &it.name),
        );
        news.extend((!owners.is_empty()).then(|| match discards {
            true => format!("the tasks of {owners} start without the data that {lost} held"),
            false => format!(
                "the tasks of {owners} wait for the data that {lost} held; to start them without it, run \
                 `meshnode node rm --force {lost} --discard-volumes`"
            ),
        }));
        Ok(news)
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
