//! The tasks of `meshnode run`. They are recorded so that each has an address, its revision is
//! kept, and its remains can be found after a daemon dies.

use super::Write;
use crate::{
    catalog::{Holder, Result, refuse, reject, state},
    ids::{NodeId, ServiceId, TaskId},
    model::{CatalogEvent, Node, OneOff},
    text,
};

const MAX_PER_SERVICE: usize = 64;

pub fn begin(write: &mut Write, id: ServiceId, task: TaskId, one_off: &OneOff) -> Result<()> {
    let mut service = write.open_service(id)?;
    if service.one_offs.len() >= MAX_PER_SERVICE {
        refuse!("{} already has {MAX_PER_SERVICE} one-off tasks", service.name);
    }
    let is_fit = |node: &Node| {
        node.profile.generation == one_off.generation
            && service.revisions.contains_key(&one_off.revision)
            && state::fit_one_off(&write.catalog, &service, one_off, node).is_ok()
    };
    let Some(node) = write.catalog.nodes.get(&one_off.node).filter(|it| is_fit(it)).cloned() else {
        reject!(Outdated, "the service or its node has just changed; try again");
    };
    let mut volumes = write.catalog.volumes.clone();
    volumes.settle(&write.catalog, &service, &one_off.as_task(), &node);
    write.catalog.volumes = volumes;
    if service.template(one_off.revision).is_networked() {
        write.catalog.addresses.grant(Holder::Task(task));
    }
    service.one_offs.insert(task, one_off.clone());
    let event = CatalogEvent::OneOffStarted(task, one_off.revision, node.name().into());
    write.event(Some(&service.name), event);
    write.put(service);
    Ok(())
}

pub fn end(write: &mut Write, id: ServiceId, task: TaskId, ending: &str) {
    let Ok(mut service) = write.service(id) else { return };
    if service.one_offs.remove(&task).is_some() {
        let event = CatalogEvent::OneOffEnded(task, text::one_line(ending).into());
        write.event(Some(&service.name), event);
        write.put(service);
    }
}

/// If the node returns, its agent stops the tasks, as they are no longer recorded.
pub fn end_if_node_gone(write: &mut Write, node: NodeId) {
    if !write.catalog.is_out_of_reach(node) {
        return;
    }
    for (id, service) in write.catalog.services.clone() {
        for (task, _) in service.one_offs.iter().filter(|(_, it)| it.node == node) {
            end(write, id, *task, "was lost with its node");
        }
    }
}
