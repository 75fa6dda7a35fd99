//! A supervisor's plan: the difference between its service's record and the next one.

use std::{
    collections::{BTreeMap, BTreeSet, btree_map::Entry},
    sync::Arc,
};

use imbl::{OrdMap, ordmap::DiffItem};
use serde::{Deserialize, Serialize};

use super::{Claim, NodeCapacity, Rejection, Volumes, Write};
use crate::{
    codec::Since,
    ids::{Index, NodeId, RevisionNo, ServiceId, SlotNo, TaskId},
    model::{AlertKind, Binding, EndedTask, EventKind, JobState, Rollout, Scale, Service, Task},
    policy::Decision,
};

/// The entries of a map to set, or to remove.
pub type Edits<K, V> = Vec<(K, Option<V>)>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub service: ServiceId,
    pub epoch: u64,
    pub version: Index,
    pub changes: Changes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    pub tasks: Edits<TaskId, Task>,
    pub slots: Edits<SlotNo, RevisionNo>,
    pub homes: Edits<SlotNo, NodeId>,
    pub bindings: Edits<ServiceId, Binding>,
    pub rollout: Option<Rollout>,
    pub rebalanced: bool,
    pub stable: Option<RevisionNo>,
    pub ran_to_completion: Vec<RevisionNo>,
    pub deleted_revisions: Vec<RevisionNo>,
    pub ended: Vec<EndedTask>,
    pub decisions: Vec<Decision>,
    pub events: Vec<(EventKind, String)>,
    /// The removal is complete, and the record goes.
    pub removed: bool,
    pub replicas: Since<2, Option<u32>>,
    /// The slots whose replacement has been made, or is no longer called for.
    pub replaced: Since<2, Vec<SlotNo>>,
    pub job: Since<2, Option<JobState>>,
    /// One of each kind at most.
    pub alerts: Since<2, BTreeMap<AlertKind, String>>,
    /// The paths that each revision's image was reported to declare.
    pub image_volumes: Since<3, BTreeMap<RevisionNo, BTreeSet<String>>>,
}

pub fn edits<K: Ord + Clone, V: Clone + PartialEq>(
    old: &OrdMap<K, V>,
    new: &OrdMap<K, V>,
) -> Edits<K, V> {
    let edit = |change: DiffItem<K, V>| match change {
        DiffItem::Add(key, value) | DiffItem::Update { new: (key, value), .. } => {
            (key.clone(), Some(value.clone()))
        }
        DiffItem::Remove(key, _) => (key.clone(), None),
    };
    old.diff(new).map(edit).collect()
}

fn patch<K: Ord + Clone, V: Clone>(map: &mut OrdMap<K, V>, edits: &Edits<K, V>) {
    for (key, value) in edits {
        match value {
            Some(value) => map.insert(key.clone(), value.clone()),
            None => map.remove(key),
        };
    }
}

impl Write {
    pub(super) fn apply_plan(&mut self, plan: &Plan) -> Result<(), Rejection> {
        let old = self.service(plan.service)?;
        if plan.epoch != old.supervisor.epoch {
            return Err(Rejection::Deposed);
        }
        if plan.version != old.version {
            return Err(Rejection::Outdated("the service has changed".into()));
        }
        let changes = &plan.changes;
        let new = self.changed(old.clone(), changes);
        check_references(&new, changes)?;
        if !changes.homes.is_empty() || !changes.image_volumes.is_empty() {
            self.record_volumes_in_use(&old, &new);
        }
        self.catalog.volumes = self.check_placements(&old, &new, changes)?;
        for (kind, message) in &changes.events {
            self.event(*kind, Some(&new.name), message);
        }
        for (kind, message) in &*changes.alerts {
            match kind {
                AlertKind::CrashLoop | AlertKind::JobFailed => {
                    self.alert_once(*kind, &new.id.to_string(), Some(&new.name), message)
                }
                _ => self.alert(*kind, Some(&new.name), message),
            }
        }
        if changes.removed {
            self.delete(new.id);
        } else {
            self.put(new);
        }
        Ok(())
    }

    fn changed(&self, mut service: Service, changes: &Changes) -> Service {
        patch(&mut service.tasks, &changes.tasks);
        patch(&mut service.slots, &changes.slots);
        patch(&mut service.homes, &changes.homes);
        patch(&mut service.bindings, &changes.bindings);
        if let Some(rollout) = &changes.rollout {
            service.rollout = rollout.clone();
        }
        service.scale = changes.replicas.map_or(service.scale, Scale::Replicas);
        service.rebalancing &= !changes.rebalanced;
        changes.replaced.iter().for_each(|slot| _ = service.replacements.remove(slot));
        if let Some(revision) = changes.stable.and_then(|it| service.revisions.get_mut(&it)) {
            revision.stable_at = Some(self.catalog.index);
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
        changes.job.iter().for_each(|job| service.record_job(job));
        changes.deleted_revisions.iter().for_each(|number| service.delete_revision(*number));
        changes
            .decisions
            .iter()
            .for_each(|it| service.record_decision(Arc::new(it.clone()), self.catalog.format));
        service
    }

    /// Returns the volumes as the new tasks leave them.
    fn check_placements(
        &self,
        old: &Service,
        new: &Service,
        changes: &Changes,
    ) -> Result<Volumes, Rejection> {
        let mut volumes = self.catalog.volumes.clone();
        let was_placed = |task: &Task| old.tasks.get(&task.id).is_some_and(|it| it.node.is_some());
        let tasks = changes.tasks.iter().filter_map(|(_, task)| task.as_ref());
        let placed = tasks.filter(|task| !was_placed(task)).filter_map(|it| Some((it.node?, it)));
        let (mut own, mut rooms) = (None, BTreeMap::new());
        for (id, task) in placed {
            let outdated = |why: &dyn std::fmt::Display| {
                Rejection::Outdated(format!("node {} {why}", self.catalog.node_name(id)))
            };
            let node = self.catalog.nodes.get(&id).ok_or_else(|| outdated(&"is gone"))?;
            let room = match rooms.entry(id) {
                Entry::Occupied(room) => room.into_mut(),
                Entry::Vacant(room) => room.insert(NodeCapacity::new(&self.catalog, old, node)),
            };
            let own = own.get_or_insert_with(|| self.catalog.ledger().after(old, new));
            let template = new.template(task.revision);
            room.admits(template)
                .and_then(|()| {
                    room.holds_beside_others(template, own.get(&id).unwrap_or(&Claim::default()))
                })
                .and_then(|()| volumes.admit(new, task, node))
                .map_err(|misfit| outdated(&misfit))?;
            volumes.settle(&self.catalog, new, task, node);
        }
        Ok(volumes)
    }

    pub(super) fn record(&mut self, decisions: &[(ServiceId, Decision)]) {
        for (id, decision) in decisions {
            let Ok(mut service) = self.service(*id) else { continue };
            if let Some(failure) = decision.failure_notice() {
                self.event(EventKind::Policy, Some(&service.name), failure);
            }
            service.record_decision(Arc::new(decision.clone()), self.catalog.format);
            self.put(service);
        }
    }
}

/// Every node indexes revisions by these numbers, so a faulty plan must not get in.
fn check_references(new: &Service, changes: &Changes) -> Result<(), Rejection> {
    let tasks = changes.tasks.iter().filter_map(|(_, task)| Some(task.as_ref()?.revision));
    let slots = changes.slots.iter().filter_map(|(_, revision)| *revision);
    let deletes = !changes.deleted_revisions.is_empty();
    let protected = if deletes { new.protected_revisions() } else { Default::default() };
    let mut needed = tasks.chain(slots).chain([new.rollout.target]).chain(protected);
    match needed.find(|number| !new.revisions.contains_key(number)) {
        Some(number) => {
            Err(Rejection::Invalid(format!("the plan needs missing revision {number}")))
        }
        None => Ok(()),
    }
}
