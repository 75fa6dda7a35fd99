//! The commands that remove a node.
//!
//! A host that has lost its key joins as a new node. Removing the old node then hands the data that
//! is still on the host to the new one.

use std::collections::BTreeSet;

use super::data::record_new_copies;
use crate::{
    catalog::{Catalog, Command, DataCommand, NodeCommand, Result, VolumeCopy, refuse, state},
    codec::Feature,
    ids::NodeId,
    model::Node,
    text,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RemovalMode {
    /// The node's tasks are rescheduled first, and it must hold no data.
    Orderly,
    /// The node counts as lost, and its slots wait for their data.
    Forced,
    /// The node counts as lost, and its slots start without their data.
    DiscardingData,
}

/// The volumes that `node` is known to have, as they would be recorded for it.
pub fn volumes_on(catalog: &Catalog, node: NodeId) -> impl Iterator<Item = VolumeCopy> {
    let held = catalog.volumes.0.iter().filter(move |(_, it)| it.holders.contains(&node));
    held.map(move |(name, it)| VolumeCopy { name: name.clone(), in_engine: it.in_engine, node })
}

/// The paths on `node` that tasks keep their data in.
pub fn data_paths_on(catalog: &Catalog, node: NodeId) -> BTreeSet<String> {
    let services = catalog.services.values().filter(|it| it.keeps_data_on(node));
    services.flat_map(|it| it.target().data_paths()).cloned().collect()
}

/// The commands for `meshnode node rm`. `copies` are the live nodes' copies of its volumes, and
/// `has_paths` is whether its successor has all of its [paths](data_paths_on).
pub fn removal_of(
    catalog: &Catalog,
    node: &Node,
    mode: RemovalMode,
    copies: &BTreeSet<VolumeCopy>,
    has_paths: bool,
) -> Result<Vec<Command>> {
    let force = mode != RemovalMode::Orderly;
    refuse_if_last_copy(catalog, node, force)?;
    refuse_if_writes_stayed(catalog, node, force)?;

    let remove = plain_removal(catalog, node, mode);
    let found = record_new_copies(catalog, copies, Some(node.id)).filter(|_| force);
    let Some(successor) = state::successor_of(catalog, node) else {
        return Ok(found.into_iter().chain(remove?).collect());
    };
    let mut volumes = volumes_on(catalog, node.id).peekable();
    let has_data =
        volumes.peek().is_some() || catalog.services.values().any(|it| it.keeps_data_on(node.id));
    // In a rebuilt mesh, what the new host has under those names is not the old one's data.
    let is_all_there = has_paths
        && !state::is_awaited(catalog, node.id)
        && volumes.all(|it| {
            !catalog.standbys.is_installing(&it.name, node.id)
                && copies.contains(&VolumeCopy { node: successor.id, ..it })
        });
    // Tasks without data can simply start again, so they are no reason to raise the mesh's format.
    if is_all_there && (has_data || catalog.has(Feature::HostTakeover)) {
        // A name proves nothing: the old host may be running, and only be cut off.
        let has_lease = catalog.standbys.in_use().any(|it| it.home == node.id)
            || catalog.services_on(node.id).any(|it| it.templates_in_use().any(|it| it.singleton));
        if has_lease && !node.is_fenced() && !force {
            refuse!(
                "the old {} may still run a singleton, or write to a volume; try again in a few \
                 seconds, once its lease has run out",
                node.name()
            );
        }
        let take_over = NodeCommand::TakeOver { former: node.id };
        return Ok(vec![Command::Node(successor.id, take_over)]);
    }
    let labels = node.labels.iter().filter(|(key, _)| !successor.labels.contains_key(*key));
    let labels = labels.map(|(key, value)| (key.clone(), Some(value.clone()))).collect();
    let label = Command::Node(successor.id, NodeCommand::Label(labels));
    Ok(found.into_iter().chain([label]).chain(remove?).collect())
}

/// With its home lost, a standby copy may be all that is left of a volume.
fn refuse_if_last_copy(catalog: &Catalog, node: &Node, force: bool) -> Result<()> {
    let mut orphaned = catalog.standbys.in_use().filter(|it| catalog.is_out_of_reach(it.home));
    let Some(set) = orphaned.find(|it| !force && it.nodes.contains(&node.id)) else {
        return Ok(());
    };
    refuse!(
        "{} has the standby copy of volume {}, whose home is lost; run `meshnode volume failover` \
         first, or use --force",
        node.name(),
        text::list(&set.volumes)
    )
}

/// A failover leaves its lost writes on the old home. Removing a lost one destroys nothing.
fn refuse_if_writes_stayed(catalog: &Catalog, node: &Node, force: bool) -> Result<()> {
    let has_own_writes =
        |name: &&String| catalog.volume(name).is_ok_and(|it| it.has_other_data_on(node.id));
    let names =
        text::list(catalog.standbys.in_use().flat_map(|it| &it.volumes).filter(has_own_writes));
    if force || node.is_lost() || names.is_empty() {
        return Ok(());
    }
    refuse!(
        "{name} has an unused copy of volume {names}, which may hold writes that a failover left \
         behind; export it with `meshnode volume export --node {name}` if you need them, and \
         delete it with `meshnode volume rm --unused`, or use --force",
        name = node.name()
    )
}

/// Discarding a node's data is for when no better copy is to be had.
pub fn refuse_if_standby(catalog: &Catalog, home: NodeId) -> Result<()> {
    for set in catalog.standbys.in_use().filter(|it| it.home == home) {
        let may_have_copy =
            |it: &&NodeId| !catalog.is_out_of_reach(**it) && set.may_have_copy(**it);
        if let Some((node, name)) = set.nodes.iter().find(may_have_copy).zip(set.volumes.first()) {
            refuse!(
                "volume {name} has a standby copy on {}; use it with `meshnode volume failover \
                 {name}`, or start without it with `meshnode volume use {name} NODE --empty`",
                catalog.node_name(*node)
            );
        }
    }
    Ok(())
}

fn plain_removal(catalog: &Catalog, node: &Node, mode: RemovalMode) -> Result<Vec<Command>> {
    let remove = |force| Command::Node(node.id, NodeCommand::Remove { force });
    let with_data = catalog.services_by_name().filter(|it| it.keeps_data_on(node.id));
    let unrecorded = with_data.filter(|it| !it.target().has_local_state());
    let unrecorded = text::list(unrecorded.map(|it| &it.name));
    Ok(match mode {
        RemovalMode::Orderly if !unrecorded.is_empty() => {
            refuse!(
                "{} holds the local data of {unrecorded}; `meshnode why SERVICE` lists your \
                 options",
                node.name()
            );
        }
        RemovalMode::Orderly => vec![remove(false)],
        RemovalMode::Forced if state::has_data_on(catalog, node.id) => {
            vec![Command::Data(DataCommand::RemoveNode(node.id))]
        }
        RemovalMode::DiscardingData if catalog.former_nodes.contains_key(&node.id) => {
            vec![remove(true), Command::Data(DataCommand::Discard(node.id))]
        }
        RemovalMode::Forced | RemovalMode::DiscardingData => vec![remove(true)],
    })
}

/// A node that has been removed, and whose data is still awaited.
pub fn find_former_node(catalog: &Catalog, text: &str) -> Option<NodeId> {
    let mut removed =
        catalog.former_nodes.iter().filter(|(id, _)| !catalog.nodes.contains_key(*id));
    removed.find(|(id, name)| *name == text || id.to_string() == text).map(|(id, _)| *id)
}

/// A command that was meant for a removed node's data must not hit the node that has its name now.
pub fn refuse_reused_name(catalog: &Catalog, text: &str, node: &Node) -> Result<()> {
    let is_reused = catalog.former_names.iter().any(|it| it == text)
        && !catalog.former_nodes.contains_key(&node.id);
    if !is_reused || node.is_lost() {
        return Ok(());
    }
    refuse!(
        "nothing waits for the data of the removed node {text}, and a running node now has that \
         name; to remove that one too, give its id, {}",
        node.id
    )
}
