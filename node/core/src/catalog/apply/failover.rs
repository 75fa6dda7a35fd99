//! Making a standby copy the volume, after the loss of its home or at the end of a move.
//!
//! The catalog decides first, and the new home then puts its copy in place. The volumes are frozen
//! in between, so a crash there only delays the tasks.

use std::collections::BTreeMap;

use super::{Write, backups, lost_data, moves, standbys, webhooks};
use crate::{
    catalog::{
        Failover, MoveState, Offer, OfferedCopy, Outage, Result, StandbySet, StandbyStage, Subject,
        Submission, UsableCopy, refuse, reject, state,
    },
    ids::{Index, NodeId},
    model::{AlertKind, CatalogEvent, EndedTask, Ending, Intent, Service, Task, TaskState},
};

pub fn offer(
    write: &mut Write,
    mut set: StandbySet,
    node: NodeId,
    (term, home, outage): (u64, NodeId, Outage),
    copy: Option<OfferedCopy>,
) -> Result<()> {
    let is_timed = Outage::of(&write.catalog, home) == Some(outage)
        && write.catalog.is_out_of_reach(home)
        && (set.term, set.home) == (term, home);
    if !is_timed || !set.nodes.contains(&node) {
        reject!(Outdated, "volume {} has changed", standbys::names(&set));
    }
    set.offers.insert(node, Offer { id: write.catalog.index, copy });
    standbys::notify_users(write, &set.volumes);
    standbys::put(write, set);
    Ok(())
}

pub fn fail_over(
    write: &mut Write,
    set: StandbySet,
    offer: Index,
    by_hand: bool,
) -> Result<Vec<Submission>> {
    let (from, names) = (set.home, standbys::names(&set));
    for name in &set.volumes {
        state::refuse_if_moving(&write.catalog, name)?;
    }
    let failover = Failover::of(&write.catalog, &set)?;
    let chosen = match by_hand {
        true => failover.copies.iter().find(|it| it.offer == offer),
        false => failover.accepted_copy().filter(|it| it.offer == offer),
    };
    let chosen = chosen.filter(|_| set.stage != StandbyStage::Abandoned);
    let Some(&UsableCopy { node: to, copy, .. }) = chosen else {
        reject!(Outdated, "volume {names} has changed; try again");
    };
    if !failover.is_fenced() {
        let node = write.catalog.node_name(from);
        refuse!(
            "{node} may still be writing to volume {names}; try again once its lease has ended"
        );
    }

    for name in &set.volumes {
        write.catalog.volumes.0[name].make_home(to);
    }
    backups::stop_awaiting(write, |it, _| set.volumes.contains(it));
    let submissions = lost_data::relocate_slots(write, &set.volumes, Some(from), to, |_| true);
    for submission in &submissions {
        write.edit(submission.id, |service| retire_fenced_tasks(service, &set));
    }
    let [old, new] = [from, to].map(|node| write.catalog.node_name(node).into());
    let event = CatalogEvent::FailedOver(names, old, new, copy.at, copy.loss);
    let services = Vec::from_iter(submissions.iter().map(|it| Some(&it.name)));
    let cause = (Subject::Standbys(set.id), AlertKind::Failover);
    webhooks::alert(write, cause, services.first().copied().flatten(), event.clone());
    // Under each service, so that a project's credential sees it too.
    for service in if services.is_empty() { vec![None] } else { services } {
        write.event(service, event.clone());
    }
    begin_installing(write, without_newer_copies(set, copy), to);
    Ok(submissions)
}

/// Keeps the new home's rounds from overwriting a copy that may be newer than `chosen`.
fn without_newer_copies(mut set: StandbySet, chosen: OfferedCopy) -> StandbySet {
    let may_be_newer = |node: &NodeId| {
        set.offers.get(node).is_none_or(|it| it.copy.is_some_and(|it| it.loss < chosen.loss))
    };
    set.ahead.extend(set.nodes.extract_if(.., may_be_newer));
    set.ahead.extend((set.stage == StandbyStage::Installing).then_some(set.home));
    StandbySet { moved_from: None, ..set }
}

/// The set's tasks on its old home held leases, so they have certainly ended.
fn retire_fenced_tasks(service: &mut Service, set: &StandbySet) {
    for (id, task) in service.tasks.clone() {
        let mut mounted = service.template(task.revision).local_volumes();
        if (task.node, task.intent) == (Some(set.home), Intent::Stop)
            && mounted.any(|it| set.volumes.contains(&it.name_in(task.slot)))
        {
            drop(mounted);
            let Task { slot, revision, created_at, .. } = task;
            let ending = Ending::of(TaskState::Lost);
            service.tasks.remove(&id);
            service.record_ended(EndedTask {
                id,
                slot,
                revision,
                node: set.home,
                created_at,
                ending,
            });
        }
    }
}

pub fn finish_move(write: &mut Write, mut set: StandbySet, id: Index, term: u64) -> Result<()> {
    let it = moves::find(write, id, Some(MoveState::Switching))?;
    let carrier = write.catalog.standbys.for_move(&it.volumes, it.to);
    if carrier.is_none_or(|it| (it.id, it.term) != (set.id, term)) {
        refuse!("{} is no longer a standby", write.catalog.node_name(it.to));
    }
    moves::step(write, &it)?;
    // At once, so that it can take over again if the new home is lost before it has installed.
    set.nodes.insert(it.from);
    begin_installing(write, StandbySet { moved_from: Some(it.from), ..set }, it.to);
    Ok(())
}

fn begin_installing(write: &mut Write, mut set: StandbySet, to: NodeId) {
    (set.home, set.stage, set.since) = (to, StandbyStage::Installing, write.now);
    set.nodes.remove(&to);
    set.offers.clear();
    standbys::set_frozen(write, &set, true);
    standbys::put(write, set);
}

pub fn installed(
    write: &mut Write,
    mut set: StandbySet,
    node: NodeId,
    set_aside: &BTreeMap<String, String>,
) -> Result<()> {
    // A lost node gets no lease, and another copy may be about to take its place.
    if (set.home, set.stage) != (node, StandbyStage::Installing)
        || write.catalog.is_out_of_reach(node)
    {
        reject!(Outdated, "volume {} has changed", standbys::names(&set));
    }
    for (volume, name) in set_aside {
        standbys::record_set_aside(write, &set, node, volume, name);
    }
    (set.stage, set.since) = (StandbyStage::Active, write.now);

    standbys::set_frozen(write, &set, false);
    standbys::notify_users(write, &set.volumes);
    standbys::put(write, set);
    Ok(())
}
