//! Where a service's data ties it to a node, and what `meshnode why` advises about that.

use std::collections::BTreeSet;

use super::standby;
use crate::{
    catalog::{BackupKey, Catalog, Command, Failover, MoveState, VolumeCopy, state},
    codec::Feature,
    ids::{NodeId, RevisionNo, SlotNo},
    model::{MAX_REPLICAS, Role, Scale, Service, Task},
    policy::{Hook, Reschedule},
    text,
    time::Timestamp,
};

/// The advice is much the same for each slot of a large service.
const SLOTS_SHOWN: usize = 4;

/// With `reschedule: always` the file accepts losing the data, unless it leaves that to a policy.
pub fn waits_for_lost_data(catalog: &Catalog, service: &Service) -> bool {
    service.scale != Scale::Global
        && (service.settings.reschedule != Reschedule::Always
            || catalog.policies.is_chosen(service, Hook::OnNodeLost))
}

/// The lost or removed node whose data a new task of `slot` has to wait for.
pub fn awaited_node(
    catalog: &Catalog,
    service: &Service,
    slot: SlotNo,
    revision: RevisionNo,
) -> Option<NodeId> {
    let of_slot = service.homes.get(&slot).copied().filter(|_| service.has_data(slot, revision));
    let volumes = service.template(revision).local_volumes();
    let volumes = volumes.filter(|it| state::copies_wanted(service, it) == 1);
    let of_volumes = volumes.filter_map(|it| catalog.volumes.0.get(&it.name_in(slot))?.home);
    // If a slot may leave its data, `on-node-lost` frees it by clearing its home.
    let is_free = service.settings.reschedule == Reschedule::Always && of_slot.is_none();
    let is_awaited = |id: &NodeId| match catalog.nodes.get(id) {
        Some(node) => node.is_lost() && !is_free,
        None => catalog.former_nodes.contains_key(id),
    };
    let awaited = of_slot.into_iter().chain(of_volumes).find(is_awaited);
    // A replica that has lost its task is cloned again, wherever it fits.
    let is_cloned_again = service.is_expendable_replica(slot)
        && !service
            .tasks
            .values()
            .any(|it| it.slot == slot && it.is(Role::Primary) && it.node.is_some());
    awaited.filter(|_| waits_for_lost_data(catalog, service) && !is_cloned_again)
}

/// Whether `task` has to stop for a move.
pub fn has_frozen_volume(catalog: &Catalog, service: &Service, task: &Task) -> bool {
    let Some(node) = task.node.and_then(|it| catalog.nodes.get(&it)) else { return false };
    let mounts = |them| state::mounts_any(service.template(task.revision), task.slot, node, them);
    let mut switching = catalog.moves.iter().filter(|it| it.state == MoveState::Switching);
    switching.any(|it| it.from == node.id && mounts(&it.volumes))
}

/// The name under which data of the volume or host path `base` is kept once it is out of use.
pub fn set_aside_name(base: &str, reason: &str, at: Timestamp) -> String {
    let time = at.to_string().replace(['-', ':', '.'], "");
    let base = match base.starts_with('/') {
        true => base.trim_end_matches('/'),
        false => &base[..base.floor_char_boundary(220)],
    };
    format!("{base}.{reason}-{}", &time[.."20300131T120000".len()])
}

/// The volumes that scaling to `count` would use for the first time, each with its `in_engine`.
pub fn volumes_of_new_slots(service: &Service, count: u32) -> BTreeSet<(String, bool)> {
    let (template, slots) =
        (service.target(), service.slots.len() as u32 + 1..=count.min(MAX_REPLICAS));
    let new = template.local_volumes().filter(|it| !it.is_fixed() || service.slots.is_empty());
    let names = new.flat_map(|volume| slots.clone().map(|slot| volume.name_in(slot)));
    // A volume that is named after its node exists nowhere else.
    let names = names.filter(|name| !name.contains("{{"));
    names.map(|name| (name, template.container().is_some())).collect()
}

/// The command that records the `copies` that the catalog does not know yet, if there are any.
pub fn record_new_copies(
    catalog: &Catalog,
    copies: &BTreeSet<VolumeCopy>,
    leaving: Option<NodeId>,
) -> Option<Command> {
    let is_known = |copy: &VolumeCopy| {
        let volume = catalog.volumes.0.get(&copy.name);
        volume.is_some_and(|it| it.nodes().any(|node| node == copy.node))
    };
    let news: Vec<_> = copies.iter().filter(|copy| !is_known(copy)).cloned().collect();
    (!news.is_empty()).then_some(Command::RecordCopies { copies: news, leaving })
}

pub fn data_advice(catalog: &Catalog, service: &Service) -> Vec<String> {
    let awaiting = service.slots.iter().filter_map(|(slot, revision)| {
        Some((*slot, awaited_node(catalog, service, *slot, *revision)?))
    });
    // The other copies take the place of a replicated service's lost one.
    let has_others = service.replication.as_ref().is_some_and(|it| !it.quorum.witnesses.is_empty());
    let shown = awaiting.filter(|_| !has_others).take(SLOTS_SHOWN);
    let lost = shown.flat_map(|(slot, node)| ways_without(catalog, service, slot, node));
    // Replicas that share a volume all wait for the same.
    let mut seen = BTreeSet::new();
    let behind = standby::problems_of(catalog, service).into_iter().take(SLOTS_SHOWN);
    let lost = lost.filter(|it| seen.insert(it.clone()));
    lost.chain(behind).chain(image_volume_advice(catalog, service)).collect()
}

fn ways_without(catalog: &Catalog, service: &Service, slot: SlotNo, node: NodeId) -> Vec<String> {
    let lost = catalog.node_name(node);
    // A new host may have its name.
    let is_unique = catalog.nodes.values().all(|it| it.id == node || it.name() != lost);
    let argument = if is_unique { lost.clone() } else { node.to_string() };
    let template = service.template(service.slots[&slot]);
    let set = standby::set_of(catalog, template, slot);
    let failover = set.map(|it| standby::failover_advice(catalog, it)).unwrap_or_default();
    // Every other way loses more.
    if set.is_some_and(|it| Failover::of(catalog.whole(), it).is_ok_and(|it| !it.copies.is_empty()))
    {
        return failover;
    }
    let names = template.local_volumes().map(|it| it.name_in(slot));
    let describe = |name: String| {
        let volume = catalog.volumes.0.get(&name).filter(|it| it.home == Some(node))?;
        let others = volume.nodes().filter(|it| !catalog.is_out_of_reach(*it));
        let others = text::list(others.map(|it| catalog.node_name(it)));
        let record = catalog.backups.records.get(&BackupKey::Volume(name.clone()));
        let has_backup =
            catalog.backups.target.is_some() && record.is_some_and(|it| it.last.is_some());
        let import = match has_backup || state::awaits_restore(catalog, &name) {
            true => format!("restore its backup with `meshnode volume restore {name}`"),
            false => format!("restore an export with `meshnode volume import {name} FILE`"),
        };
        Some(match others.is_empty() {
            true => format!(
                "volume {name} is on lost node {lost}, and no other node has a copy; {import}, or \
                 start empty with `meshnode volume use {name} NODE --empty`"
            ),
            false => format!(
                "volume {name} is on lost node {lost}, with an older copy on {others}; {import}, \
                 or see that copy's age with `meshnode volume use {name} NODE`"
            ),
        })
    };
    let give_up = format!(
        "to discard all the data on {lost}, run `meshnode node rm --force {argument} \
         --discard-volumes`"
    );
    failover.into_iter().chain(names.filter_map(describe)).chain([give_up]).collect()
}

fn image_volume_advice(catalog: &Catalog, service: &Service) -> Vec<String> {
    let revision = service.current_revision();
    let volumes = &service.template(revision).image_volumes.by_path;
    let paths = |is_disposable| {
        let chosen = volumes.iter().filter(|(_, it)| it.is_disposable == is_disposable);
        text::list(chosen.map(|(path, _)| path))
    };
    let (kept, disposable) = (paths(false), paths(true));
    let is_unrecorded = !catalog.has(Feature::VolumeSafety)
        && service.slots.keys().any(|slot| service.has_unrecorded_data(*slot, revision));
    let advice = [
        (!kept.is_empty() && service.scale != Scale::Global).then(|| {
            format!(
                "the image declares a volume at {kept}, so each task stays on the node that has \
                 its data; if that may start empty, list the path under `x-mesh.disposable`"
            )
        }),
        (!disposable.is_empty()).then(|| {
            format!(
                "{disposable} is listed under `x-mesh.disposable`, so it starts empty when a task \
                 is rescheduled"
            )
        }),
        is_unrecorded.then(|| {
            format!(
                "the image declares a volume, so each task stays on the node that has its data; \
                 to list or move it, run `meshnode settings set format {}`, or if it may start \
                 empty, list its path under `x-mesh.disposable`",
                Feature::VolumeSafety.level()
            )
        }),
    ];
    advice.into_iter().flatten().collect()
}
