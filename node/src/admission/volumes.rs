//! Deleting a volume or its spare copies, and finding the node for an import.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Command, DataCommand, VolumeCopy},
    ids::NodeId,
    model::{Node, check_volume_name},
    text,
};
use mesh_wire::peer::{DeleteVolume, IdentifyEngine};

use super::Admission;
use crate::catalog::{proposal, write_deadline};

const DELETION_TIMEOUT: Duration = Duration::from_secs(600);
const ENGINE_TIMEOUT: Duration = Duration::from_secs(10);

impl Admission {
    /// The data goes first and the record last, so that a failure can be repeated.
    pub async fn remove_volume(&self, name: String) -> Result<Changed, Failure> {
        let catalog = self.replica.fresh(write_deadline()).await?;
        let volume = catalog.unused_volume(&name)?;
        self.delete_on(&catalog, &name, &volume.nodes().collect()).await?;
        self.write(|_| Ok(Command::ForgetVolume(name))).await
    }

    pub async fn remove_spare_copies(&self, name: String) -> Result<Changed, Failure> {
        let catalog = self.replica.fresh(write_deadline()).await?;
        let (nodes, mut changed) = (catalog.spare_copies(&name)?, Changed::default());
        if let Some(lost) =
            catalog.volume(&name)?.holders.iter().find(|id| catalog.is_out_of_reach(**id))
        {
            return Err(FailureKind::Refused.because(format!("the copy of {name} that is in use is on the lost node {}, so the others may be all that is left", catalog.node_name(*lost))));
        }
        for node in nodes {
            // First, as it raises the mesh's format if need be, and so may be refused.
            catalog.preview(&proposal(Command::ForgetCopy(name.clone(), *node)))?;
            if !self.is_same_copy(&catalog, &name, *node).await? {
                self.delete_on(&catalog, &name, &[*node].into()).await?;
            }
            changed.warnings.extend(
                self.write(|_| Ok(Command::ForgetCopy(name.clone(), *node))).await?.warnings,
            );
        }
        Ok(changed)
    }

    /// Whether what `node` has of a volume is a copy that is in use, through a shared engine.
    pub(super) async fn is_same_copy(
        &self,
        catalog: &Catalog,
        name: &str,
        node: NodeId,
    ) -> Result<bool, Failure> {
        let volume = catalog.volume(name)?;
        if !volume.in_engine {
            return Ok(false);
        }
        let own = self.identify_engine(catalog, node).await?;
        for &holder in volume.holders.iter().filter(|it| catalog.nodes.contains_key(*it)) {
            if self.identify_engine(catalog, holder).await? == own {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) async fn identify_engine(
        &self,
        catalog: &Catalog,
        node: NodeId,
    ) -> Result<String, Failure> {
        let answer = self.net.call(node, IdentifyEngine {}, ENGINE_TIMEOUT).await;
        answer.unwrap_or_else(|error| Err(format!("{error:#}"))).map_err(|why| {
            FailureKind::Refused
                .because(format!("cannot ask the engine of {}: {why}", catalog.node_name(node)))
        })
    }

    async fn delete_on(
        &self,
        catalog: &Catalog,
        name: &str,
        nodes: &BTreeSet<NodeId>,
    ) -> Result<(), Failure> {
        if let Some(lost) =
            nodes.iter().find(|id| catalog.nodes.get(*id).is_some_and(|node| node.is_lost()))
        {
            let lost = catalog.node_name(*lost);
            return Err(FailureKind::Refused.because(format!(
                "volume {name} is on the lost node {lost}; wait for it to return, or give up all of \
                 its data with `meshnode node rm --force {lost} --discard-volumes`"
            )));
        }
        for &node in nodes.iter().filter(|it| catalog.nodes.contains_key(*it)) {
            let deleted = self
                .net
                .call(
                    node,
                    DeleteVolume { name: name.into(), index: catalog.index },
                    DELETION_TIMEOUT,
                )
                .await;
            deleted.unwrap_or_else(|error| Err(format!("{error:#}"))).map_err(|why| {
                FailureKind::Internal.because(format!(
                    "cannot delete volume {name} on {}: {why}",
                    catalog.node_name(node)
                ))
            })?;
        }
        Ok(())
    }

    /// Where an archive for `name` is to go, and the command that records it there if that is news.
    pub async fn place_import(
        &self,
        name: &str,
        node: Option<&str>,
        in_engine: Option<bool>,
    ) -> Result<(VolumeCopy, Option<Command>), Failure> {
        check_volume_name(name).map_err(|why| FailureKind::Invalid.because(why))?;
        let catalog = self.replica.fresh(write_deadline()).await?;
        catalog.refuse_if_moving(name)?;
        let (known, chosen) = (
            catalog.volumes.0.get(name),
            node.map(|it| catalog.find_node(it)).transpose()?.map(|it| it.id),
        );
        if let Some(home) = known.and_then(|it| it.home).filter(|it| catalog.is_out_of_reach(*it)) {
            return self.place_import_without_home(&catalog, name, home, chosen).await;
        }
        let node =
            match (known, chosen) {
                (None, chosen) => chosen.unwrap_or(self.net.me),
                (Some(volume), Some(chosen))
                    if volume.holders.contains(&chosen)
                        || volume.holders.is_empty() && volume.copies.contains(&chosen) =>
                {
                    chosen
                }
                (Some(_), Some(_)) => return Err(FailureKind::Refused.because(format!(
                    "volume {name} is not in use on that node; leave --node out, or move it first"
                ))),
                (Some(_), None) => catalog.home_of(name).map_err(|why| {
                    FailureKind::Refused.because(format!("{why}; choose one with --node"))
                })?,
            };
        let users = text::list(catalog.users_of_copy(name, node).into_iter().map(|it| &it.name));
        if !users.is_empty() {
            return Err(FailureKind::Refused.because(format!(
                "volume {name} is in use by {users}; `meshnode suspend` stops that for the import"
            )));
        }
        let user = catalog
            .volume_users()
            .get(name)
            .and_then(|it| Some(it.first()?.target().container().is_some()));
        let has_engine = catalog.nodes.get(&node).is_some_and(|it| it.has_engine);
        let copy = VolumeCopy {
            name: name.into(),
            in_engine: known.map(|it| it.in_engine).or(user).or(in_engine).unwrap_or(has_engine),
            node,
        };
        let command = catalog.unrecorded(&[copy.clone()].into(), None);
        if let Some(command) = &command {
            catalog.preview(&proposal(command.clone()))?;
            self.refuse_unknown_data(&catalog, &copy).await?;
        }
        Ok((copy, command))
    }

    /// The archive becomes the volume, on another node. An older copy is replaced only on a node that
    /// the caller has named, as it may be all that is left.
    async fn place_import_without_home(
        &self,
        catalog: &Catalog,
        name: &str,
        home: NodeId,
        chosen: Option<NodeId>,
    ) -> Result<(VolumeCopy, Option<Command>), Failure> {
        let (volume, users) =
            (catalog.volume(name)?, catalog.volume_users().remove(name).unwrap_or_default());
        let has_copy = |node: NodeId| volume.nodes().any(|it| it == node);
        let suits = |node: &&Arc<Node>| {
            let mut constraints = users.iter().flat_map(|it| &it.target().placement.constraints);
            node.is_available()
                && (node.has_engine || !volume.in_engine)
                && constraints.all(|it| it.admits(node))
        };
        // Beside the other volumes of its services, if one of those has been restored already.
        let companions = users.iter().flat_map(|it| it.target().local_volumes());
        let homes =
            BTreeSet::from_iter(companions.filter_map(|it| catalog.volumes.0.get(&it.name)?.home));
        let best = catalog
            .nodes
            .values()
            .filter(suits)
            .min_by_key(|it| (!homes.contains(&it.id), has_copy(it.id), it.id != self.net.me));
        let node = chosen.or(best.map(|it| it.id).filter(|it| !has_copy(*it))).ok_or_else(|| {
            FailureKind::Refused.because(format!(
                "volume {name} is on lost node {}, and no other node can take it without an older copy \
                 being replaced; choose one with --node",
                catalog.node_name(home)
            ))
        })?;
        let copy = VolumeCopy { name: name.into(), in_engine: volume.in_engine, node };
        let command =
            Command::Data(DataCommand::UseCopy { copy: copy.clone(), replacing: Some(home) });
        catalog.preview(&proposal(command.clone()))?;
        if !has_copy(node) {
            self.refuse_unknown_data(catalog, &copy).await?;
        }
        Ok((copy, Some(command)))
    }

    /// An import replaces what is there, and nobody has named this.
    async fn refuse_unknown_data(
        &self,
        catalog: &Catalog,
        copy: &VolumeCopy,
    ) -> Result<(), Failure> {
        let measures =
            self.measure(catalog, copy.node, [copy.name.clone()].into(), copy.in_engine).await?;
        if measures.used.values().all(|it| it.files == 0) {
            return Ok(());
        }
        Err(FailureKind::Refused.because(format!(
            "{} has a volume {} that the mesh does not know; choose another name or another node",
            catalog.node_name(copy.node),
            copy.name
        )))
    }
}
