//! Data on a node that is lost or has been removed.
//!
//! A node that is removed by force stays the home of its volumes and slots, so no task can be
//! placed without them. Only a command that chooses another copy, or discards the data, ends that.

use std::collections::BTreeSet;

use super::{Write, backups, nodes, replication};
use crate::{
    catalog::{DataCommand, Effect, NodeCommand, Result, Submission, VolumeCopy, reject, state},
    ids::{NodeId, SlotNo},
    model::{CatalogEvent, Intent, Scale, Service},
};

const FORMER_NAMES: usize = 64;

pub fn change(write: &mut Write, command: &DataCommand) -> Result<Vec<Submission>> {
    match command {
        DataCommand::RemoveNode(id) => {
            nodes::change(write, *id, &NodeCommand::Remove { force: true })?;
            let name = write.catalog.node_name(*id);
            write.catalog.former_names.push_bounded(name.clone(), FORMER_NAMES);
            write.catalog.former_nodes.insert(*id, name);
        }
        DataCommand::Discard(id) => discard_data(write, *id),
        DataCommand::SetAside { of, copy } => replication::set_aside(write, of, copy),
        DataCommand::Imported(copy) => replication::restart_from(write, &copy.name, copy.node),
        DataCommand::UseCopy { copy, replacing } => return use_copy(write, copy, *replacing),
    }
    Ok(Vec::new())
}

fn discard_data(write: &mut Write, node: NodeId) {
    let event = CatalogEvent::DataDiscarded(write.catalog.node_name(node).into());
    if write.catalog.former_nodes.remove(&node).is_none() {
        return;
    }
    write.event(None, event);
    if !write.catalog.nodes.contains_key(&node) {
        write.catalog.volumes.forget_node(node);
    }
    // So that their supervisors plan again.
    let may_wait = |service: &Service| {
        service.tasks.values().any(|it| it.node.is_none())
            || service.homes.values().any(|it| *it == node)
    };
    write.edit_all(may_wait, |_| {});
}

fn use_copy(
    write: &mut Write,
    copy: &VolumeCopy,
    replacing: Option<NodeId>,
) -> Result<Vec<Submission>> {
    let VolumeCopy { name, in_engine, node } = copy;
    state::check_copy_choice(&write.catalog, name, *node)?;
    let volume = write.catalog.volumes.entry(name, *in_engine);
    if volume.home != replacing {
        reject!(Outdated, "volume {name} has just moved to another node; try again");
    }
    volume.make_home(*node);
    let old = replacing.filter(|old| old != node);
    let event = CatalogEvent::VolumeSwitched(name.into(), write.catalog.node_name(*node).into());
    write.event(None, event);

    backups::stop_awaiting(write, |it, _| it == name);
    if state::replicated_slot(&write.catalog, name)
        .is_some_and(|(it, slot)| it.replication.as_ref().is_some_and(|it| it.primary == slot))
    {
        replication::restart_from(write, name, *node);
    }
    let is_removed = old.is_some_and(|old| !write.catalog.nodes.contains_key(&old));
    // A slot that has host paths too goes on waiting for those.
    let follows = |it: &Service| !is_removed || it.target().data_paths().next().is_none();
    Ok(relocate_slots(write, &[name.clone()].into(), old, *node, follows))
}

/// The volumes or host paths `names` are now on `node` instead of `old`. So is the home of each
/// slot that mounts them, if its service `follows`.
pub fn relocate_slots(
    write: &mut Write,
    names: &BTreeSet<String>,
    old: Option<NodeId>,
    node: NodeId,
    follows: impl Fn(&Service) -> bool,
) -> Vec<Submission> {
    let (at, mut submissions) = (write.catalog.nodes[&node].clone(), Vec::new());
    for service in write.catalog.services.clone().values().filter(|it| it.scale != Scale::Global) {
        let uses = |slot: SlotNo| {
            service.templates_in_use().any(|it| state::mounts_any(it, slot, &at, names))
        };
        if !service.slots.keys().chain(service.homes.keys()).any(|slot| uses(*slot)) {
            continue;
        }
        let mut changed = Service::clone(service);
        let homes = service.homes.iter().filter(|(slot, it)| Some(**it) == old && uses(**slot));
        changed.homes.extend(homes.filter(|_| follows(service)).map(|(slot, _)| (*slot, node)));
        // Should the old home return, its tasks are stopped, and never kept.
        let on_old_home = service.tasks.values().filter(|it| old.is_some() && it.node == old);
        for task in on_old_home.filter(|it| it.end.is_none() && uses(it.slot)) {
            match task.intent {
                Intent::Prepare => drop(changed.tasks.remove(&task.id)),
                _ => changed.tasks[&task.id].intent = Intent::Stop,
            }
        }
        submissions.push(write.submit(changed, Effect::Reconfigure, Vec::new()));
    }
    submissions
}

/// Forgets a removed node's unused copies, and the node itself once nothing waits for its data.
pub fn forget_former_nodes(write: &mut Write) {
    let catalog = &mut write.catalog;
    let former = catalog.former_nodes.keys().copied();
    for node in Vec::from_iter(former.filter(|id| !catalog.nodes.contains_key(id))) {
        if state::has_data_on(catalog, node) {
            catalog.volumes.forget_unused_copies_on(node);
        } else {
            catalog.former_nodes.remove(&node);
            catalog.volumes.forget_node(node);
        }
    }
}
