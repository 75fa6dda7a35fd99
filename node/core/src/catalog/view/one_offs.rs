//! Where a one-off task can run.

use std::sync::Arc;

use crate::{
    catalog::{Catalog, Result, Unfit, refuse, state},
    ids::SlotNo,
    model::{Intent, Node, OneOff, Service, Task},
    text,
};

/// Prefers the node of `slot`'s task, as the image is there. The error says why each node is unfit.
pub fn place_one_off(
    catalog: &Catalog,
    service: &Service,
    slot: Option<SlotNo>,
) -> Result<OneOff, Vec<(String, Unfit)>> {
    let primary = service.replication.as_ref().map(|it| it.primary);
    let slot = slot.or(primary).or(service.slots.get_min().map(|(slot, _)| *slot)).unwrap_or(1);
    let is_scheduled = service.is_scheduled();
    let revision = if is_scheduled { service.rollout.target } else { service.current_revision() };
    let stable =
        service.revision_before_rollout().filter(|_| catalog.policies.holds_target(service));
    let revision = stable.unwrap_or(revision);
    let on =
        |node: &Node| OneOff { node: node.id, generation: node.profile.generation, revision, slot };
    let rank = |node: &&Arc<Node>| {
        let misses_files = !service.equipped.is_empty() && !service.equipped.contains(&node.id);
        let has_slot = service.tasks.values().any(|it| (it.slot, it.node) == (slot, Some(node.id)));
        let has_service = catalog.ledger().claim(service.id, node.id).is_some();
        (misses_files, !has_slot, !has_service, catalog.ledger().tasks_on(node.id))
    };
    let fit = |node: &Node| state::fit_one_off(catalog, service, &on(node), node);
    let best = catalog.nodes.values().filter(|it| fit(it).is_ok()).min_by_key(rank);
    let reasons = catalog.nodes.values().filter_map(|it| Some((it.name().into(), fit(it).err()?)));
    best.map(|it| on(it)).ok_or_else(|| reasons.collect())
}

/// With no command of its own, a one-off task is a second copy of the service.
pub fn refuse_second_copy(service: &Service, one_off: &OneOff) -> Result<()> {
    let is_live = |it: &&Task| it.intent != Intent::Prepare && it.end.is_none();
    let data = service.exclusive_data(one_off.revision);
    // A one-off task has its own volumes where only the image declares them.
    let of_image = |name| {
        service.template(one_off.revision).image_volumes.kept().any(|(_, it)| it.name == name)
    };
    let data = text::list(data.iter().map(|(name, _)| *name).filter(|it| !of_image(*it)));
    let conflict = match service.tasks.values().filter(is_live).find(|it| it.slot == one_off.slot) {
        Some(task) if service.template(task.revision).singleton => {
            "is a singleton, and is running".into()
        }
        Some(_) if !data.is_empty() => format!("is running and writes to {data}"),
        _ => return Ok(()),
    };
    refuse!(
        "{} {conflict}, so its own command cannot run a second time; give another command, use \
         `meshnode exec`, or suspend the service first",
        service.name
    )
}
