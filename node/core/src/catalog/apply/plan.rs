//! Applying a supervisor's plan.

use std::{collections::BTreeMap, sync::Arc};

use imbl::OrdMap;

use super::{Write, backups, replication, volumes, webhooks};
use crate::{
    catalog::{
        Catalog, Changes, Claim, Edits, NodeCapacity, Plan, Rejection, Result, Subject, Volumes,
        reject, state,
    },
    codec::Feature,
    ids::ServiceId,
    model::{AlertKind, CatalogEvent, Scale, Service, Task},
    policy::Decision,
};

pub fn apply(write: &mut Write, plan: &Plan) -> Result<()> {
    let old = write.service(plan.service)?;
    if plan.epoch != old.supervisor.epoch {
        return Err(Rejection::Deposed);
    }
    if plan.version != old.version {
        return Err(Rejection::Outdated("the service has changed".into()));
    }
    let changes = &plan.changes;
    let new = changed(&write.catalog, old.clone(), changes);
    check_references(&new, changes)?;
    if !changes.homes.is_empty() || !changes.image_volumes.is_empty() {
        volumes::record_volumes_in_use(write, &old, &new);
    }
    write.catalog.volumes = check_placements(&write.catalog, &old, &new, changes)?;
    replication::return_volumes(write, &new);
    for (kind, message) in &changes.events {
        write.record(*kind, Some(&new.name), message.clipped());
    }
    for (kind, message) in &*changes.alerts {
        let (about, message) = (Some(&new.name), message.clipped());
        let cause = (Subject::Service(new.id), *kind);
        if matches!(kind, AlertKind::CrashLoop | AlertKind::JobFailed) {
            webhooks::alert_once(write, cause, &new.id.to_string(), about, message);
        } else {
            webhooks::raise(write, cause, about, message);
        }
    }
    if old.replication.is_none() || changes.removed {
        replication::leave_with_volumes(write, &new, changes.removed);
    }
    if changes.removed {
        backups::keep_policies_of(write, &new);
        write.delete(&new);
    } else {
        let placed = (!write.catalog.backups.awaited.is_empty()).then(|| new.clone());
        write.put(new);
        placed.iter().for_each(|it| backups::note_placements(write, it));
    }
    Ok(())
}

fn changed(catalog: &Catalog, mut service: Service, changes: &Changes) -> Service {
    patch(&mut service.tasks, &changes.tasks);
    patch(&mut service.slots, &changes.slots);
    patch(&mut service.homes, &changes.homes);
    patch(&mut service.bindings, &changes.bindings);
    if let Some(rollout) = &changes.rollout {
        service.rollout = rollout.clone();
    }
    if let Some(replication) = &*changes.replication {
        *service.replication = replication.clone();
    }
    service.scale = changes.replicas.map_or(service.scale, Scale::Replicas);
    service.rebalancing &= !changes.rebalanced;
    *service.sleep = changes.sleep.unwrap_or(*service.sleep);
    changes.replaced.iter().for_each(|slot| _ = service.replacements.remove(slot));
    if let Some(revision) = changes.stable.and_then(|it| service.revisions.get_mut(&it)) {
        revision.stable_at = Some(catalog.index);
    }
    for number in &changes.ran_to_completion {
        if let Some(revision) = service.revisions.get_mut(number) {
            revision.ran_to_completion = true;
        }
    }
    for (revision, paths) in &*changes.image_volumes {
        service.record_image_volumes(*revision, paths);
    }
    changes.ended.iter().for_each(|task| service.record_ended(task.clone()));
    changes.job.iter().for_each(|job| service.record_runs(job));
    changes.deleted_revisions.iter().for_each(|number| service.delete_revision(*number));
    for decision in &changes.decisions {
        record_decision(catalog, &mut service, decision);
    }
    service
}

fn patch<K: Ord + Clone, V: Clone>(map: &mut OrdMap<K, V>, edits: &Edits<K, V>) {
    for (key, value) in edits {
        match value {
            Some(value) => map.insert(key.clone(), value.clone()),
            None => map.remove(key),
        };
    }
    if map.is_empty() {
        // It would keep its last node, which has room for many entries.
        map.clear();
    }
}

/// Checks each new placement again, as other supervisors place tasks at the same time. Returns the
/// volumes with those placements recorded.
fn check_placements(
    catalog: &Catalog,
    old: &Service,
    new: &Service,
    changes: &Changes,
) -> Result<Volumes> {
    let mut volumes = catalog.volumes.clone();
    let was_placed = |task: &Task| old.tasks.get(&task.id).is_some_and(|it| it.node.is_some());
    let tasks = changes.tasks.iter().filter_map(|(_, task)| task.as_ref());
    let placed = tasks.filter(|task| !was_placed(task)).filter_map(|it| Some((it.node?, it)));
    let (mut own, mut rooms, nothing) = (None, BTreeMap::new(), Claim::default());
    for (id, task) in placed {
        let outdated = |why: &dyn std::fmt::Display| {
            Rejection::Outdated(format!("node {} {why}", catalog.node_name(id)))
        };
        let node = catalog.nodes.get(&id).ok_or_else(|| outdated(&"is gone"))?;
        let room = rooms.entry(id).or_insert_with(|| NodeCapacity::new(catalog, old, node));
        let own = own.get_or_insert_with(|| catalog.ledger().after(old, new));
        let template = new.template(task.revision);
        let own = own.get(&id).unwrap_or(&nothing);
        let fits = room.admits(template).and_then(|()| room.holds_beside_others(template, own));
        fits.and_then(|()| state::admit_data(catalog, &volumes, new, task, node))
            .map_err(|unfit| outdated(&unfit))?;
        volumes.settle(catalog, new, task, node);
    }
    Ok(volumes)
}

pub fn record_decisions(write: &mut Write, decisions: &[(ServiceId, Decision)]) {
    for (id, decision) in decisions {
        let Ok(mut service) = write.service(*id) else { continue };
        if let Decision { policy, hook, answer, error: Some(error), .. } = decision {
            let failure =
                CatalogEvent::PolicyFailed(policy.into(), *hook, answer.action, error.into());
            write.event(Some(&service.name), failure);
        }
        record_decision(&write.catalog, &mut service, decision);
        write.put(service);
    }
}

fn record_decision(catalog: &Catalog, service: &mut Service, decision: &Decision) {
    service.record_decision(Arc::new(decision.clone()), catalog.has(Feature::BoundedDecisions));
}

/// Every node indexes revisions by these numbers, so a faulty plan must not get in.
fn check_references(new: &Service, changes: &Changes) -> Result<()> {
    let tasks = changes.tasks.iter().filter_map(|(_, task)| Some(task.as_ref()?.revision));
    let slots = changes.slots.iter().filter_map(|(_, revision)| *revision);
    let deletes = !changes.deleted_revisions.is_empty();
    let protected = if deletes { new.protected_revisions() } else { Default::default() };
    let mut needed = tasks.chain(slots).chain([new.rollout.target]).chain(protected);
    match needed.find(|number| !new.revisions.contains_key(number)) {
        Some(number) => reject!(Invalid, "the plan needs missing revision {number}"),
        None => Ok(()),
    }
}
