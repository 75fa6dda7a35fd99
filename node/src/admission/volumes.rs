//! Deleting a volume or its spare copies, and finding the node for an import.

use std::{collections::BTreeSet, time::Duration};

use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Command, VolumeCopy},
    ids::NodeId,
    model::check_volume_name,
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
        if let Some(lost) = catalog
            .volume(&name)?
            .holders
            .iter()
            .find(|id| catalog.nodes.get(*id).is_some_and(|it| it.is_lost()))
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
        let identify = async |node| {
            let answer = self.net.call(node, IdentifyEngine {}, ENGINE_TIMEOUT).await;
            answer.unwrap_or_else(|error| Err(format!("{error:#}"))).map_err(|why| {
                FailureKind::Refused
                    .because(format!("cannot ask the engine of {}: {why}", catalog.node_name(node)))
            })
        };
        let own = identify(node).await?;
        for &holder in &volume.holders {
            if identify(holder).await? == own {
                return Ok(true);
            }
        }
        Ok(false)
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
            return Err(FailureKind::Refused.because(format!("volume {name} is on the lost node {lost}; wait for it, or give it up with `node rm --force`")));
        }
        for &node in nodes {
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
        let users = text::list(
            catalog.tasks_using(&[name.into()].into(), node).into_iter().map(|(it, _)| &it.name),
        );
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
            // An import replaces what is there, and nobody has named this.
            if self
                .measure(&catalog, node, [name.into()].into(), copy.in_engine)
                .await?
                .used
                .values()
                .any(|it| it.files > 0)
            {
                return Err(FailureKind::Refused.because(format!(
                    "{} has a volume {name} that the mesh does not know; choose another name",
                    catalog.node_name(node)
                )));
            }
        }
        Ok((copy, command))
    }
}
