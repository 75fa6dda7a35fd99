//! A host that has lost its key joins as a new node. Removing its former self hands over what is
//! still on the host.

use std::{collections::BTreeSet, sync::Arc};

use super::{Catalog, Command, DataCommand, NodeCommand, Rejection, VolumeCopy, Write};
use crate::{
    codec::FIRST_FORMAT,
    ids::NodeId,
    model::{EventKind, Node, Scale, Service},
    text,
};

/// Its containers are labelled with the id that it had when it made them.
const FORMER_IDS: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RemovalMode {
    /// Its tasks move first, and it may hold no data.
    Orderly,
    /// It counts as lost, and its slots wait for their data.
    Forced,
    /// The same, but they start without.
    DiscardingData,
}

impl Catalog {
    /// The live node that has joined under the name of `former`, which no longer answers.
    pub fn successor_of(&self, former: &Node) -> Option<&Arc<Node>> {
        self.nodes.values().find(|node| {
            let has_displaced_it = node.profile.address == former.profile.address
                && node.changed_at > former.changed_at;
            node.name() == former.name()
                && !node.is_lost()
                && node.removal.is_none()
                && (former.is_lost() || has_displaced_it)
        })
    }

    /// The volumes that `node` is known to have, as they would be recorded for it.
    pub fn volumes_on(&self, node: NodeId) -> impl Iterator<Item = VolumeCopy> {
        let held = self.volumes.0.iter().filter(move |(_, it)| it.holders.contains(&node));
        held.map(move |(name, it)| VolumeCopy { name: name.clone(), in_engine: it.in_engine, node })
    }

    /// The paths on `node` that tasks keep their data in.
    pub fn data_paths_on(&self, node: NodeId) -> BTreeSet<String> {
        let services = self.services.values().filter(|it| it.has_data_on(node));
        services.flat_map(|it| it.target().data_paths()).cloned().collect()
    }

    /// What `node rm` comes to. `copies` are those of the node's volumes that live nodes have, and
    /// `has_paths` is whether its successor has all of its [paths](Self::data_paths_on).
    pub fn removal_of(
        &self,
        node: &Node,
        mode: RemovalMode,
        copies: &BTreeSet<VolumeCopy>,
        has_paths: bool,
    ) -> Result<Vec<Command>, Rejection> {
        let force = mode != RemovalMode::Orderly;
        let remove = self.plain_removal(node, mode);
        let found = self.unrecorded(copies, Some(node.id)).filter(|_| force);
        let Some(successor) = self.successor_of(node) else {
            return Ok(found.into_iter().chain(remove?).collect());
        };
        let mut volumes = self.volumes_on(node.id).peekable();
        let has_data =
            volumes.peek().is_some() || self.services.values().any(|it| it.has_data_on(node.id));
        let is_all_there = has_paths
            && volumes.all(|it| copies.contains(&VolumeCopy { node: successor.id, ..it }));
        // Tasks without data can start anew, so they are no reason to end going back.
        if is_all_there && (has_data || self.format > FIRST_FORMAT) {
            // A name proves nothing: the old host may be running, and only be cut off.
            let has_singleton =
                self.services_on(node.id).any(|it| it.templates_in_use().any(|it| it.singleton));
            if has_singleton && !node.is_fenced() && !force {
                return Err(Rejection::Refused(format!(
                    "the old {} may still run a singleton; try again in a few seconds, once its lease \
                     has run out",
                    node.name()
                )));
            }
            return Ok(vec![Command::Node(
                successor.id,
                NodeCommand::TakeOver { former: node.id },
            )]);
        }
        let labels = node.labels.iter().filter(|(key, _)| !successor.labels.contains_key(*key));
        let labels = labels.map(|(key, value)| (key.clone(), Some(value.clone()))).collect();
        let label = Command::Node(successor.id, NodeCommand::Label(labels));
        Ok(found.into_iter().chain([label]).chain(remove?).collect())
    }

    fn plain_removal(&self, node: &Node, mode: RemovalMode) -> Result<Vec<Command>, Rejection> {
        let remove = |force| Command::Node(node.id, NodeCommand::Remove { force });
        let unrecorded = self.services_by_name().filter(|it| {
            !it.target().has_local_state() && it.slots_with_data_on(node.id).next().is_some()
        });
        let unrecorded = text::list(unrecorded.map(|it| &it.name));
        Ok(match mode {
            RemovalMode::Orderly if !unrecorded.is_empty() => {
                return Err(Rejection::Refused(format!(
                    "{} holds the local data of {unrecorded}; `meshnode why SERVICE` gives the ways out",
                    node.name()
                )));
            }
            RemovalMode::Orderly => vec![remove(false)],
            RemovalMode::Forced if self.has_data_on(node.id) => {
                vec![Command::Data(DataCommand::RemoveNode(node.id))]
            }
            RemovalMode::DiscardingData if self.former_nodes.contains_key(&node.id) => {
                vec![remove(true), Command::Data(DataCommand::Discard(node.id))]
            }
            RemovalMode::Forced | RemovalMode::DiscardingData => vec![remove(true)],
        })
    }
}

impl Service {
    fn has_data_on(&self, node: NodeId) -> bool {
        self.slots_with_data_on(node).next().is_some()
    }

    fn replace_node(&mut self, former: NodeId, successor: NodeId) {
        // A global service may have given the successor a slot of its own, which then goes.
        if self.scale == Scale::Global && self.homes.values().any(|home| *home == former) {
            self.homes =
                self.homes.clone().into_iter().filter(|(_, it)| *it != successor).collect();
        }
        for (slot, _) in self.homes.clone().into_iter().filter(|(_, home)| *home == former) {
            self.homes.insert(slot, successor);
        }
        for (id, _) in self.tasks.clone().into_iter().filter(|(_, it)| it.node == Some(former)) {
            self.tasks[&id].node = Some(successor);
        }
        for task in self.ended.iter_mut().filter(|task| task.node == former) {
            task.node = successor;
        }
        if self.equipped.remove(&former) {
            self.equipped.insert(successor);
        }
    }
}

impl Write {
    pub(super) fn take_over(&mut self, mut node: Node, former: NodeId) -> Result<(), Rejection> {
        let is_succeeded =
            |it: &&Arc<Node>| self.catalog.successor_of(it).is_some_and(|it| it.id == node.id);
        let former = self.catalog.nodes.get(&former).filter(is_succeeded).cloned();
        let former = former
            .ok_or_else(|| Rejection::Outdated(format!("node {} has changed", node.name())))?;
        node.labels = former.labels.clone().into_iter().chain(node.labels).collect();
        node.lease = node.lease.max(former.lease);
        node.draining |= former.draining && former.removal.is_none();
        *node.former_ids = [&former.former_ids[..], &[former.id]].concat();
        if node.former_ids.len() > FORMER_IDS {
            // The first names its volumes.
            node.former_ids.remove(1);
        }
        for (id, service) in self.catalog.services.clone() {
            let mut changed = Service::clone(&service);
            changed.replace_node(former.id, node.id);
            if changed != *service {
                self.edit(id, |service| *service = changed);
            }
        }
        self.catalog.volumes.replace_node(former.id, node.id);
        let message =
            format!("node {} has taken over from its former self, {}", node.name(), former.id);
        self.event(EventKind::Node, None, message);
        self.catalog.nodes.insert(node.id, Arc::new(node));
        self.drop_node(former.id);
        Ok(())
    }
}
