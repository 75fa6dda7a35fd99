//! The steps of moving a volume: begin, switch, and finish or abort.

use super::{Write, standbys};
use crate::{
    catalog::{
        Effect, MovePlan, MoveState, Rejection, Result, Submission, VolumeMove, refuse, state,
    },
    codec::Since,
    ids::{Index, NodeId},
    model::{CatalogEvent, MoveStep, Phase, Presence},
    text,
};

const MAX_UNDER_WAY: usize = 64;
/// How many ended moves are kept, for the commands that wait on them.
const ENDED_KEPT: usize = 64;

/// The move or restore `id`, if it is under way and in `state`.
pub fn find(write: &Write, id: Index, state: Option<MoveState>) -> Result<VolumeMove> {
    let is_meant = |it: &&VolumeMove| {
        it.id == id && it.is_under_way() && state.is_none_or(|state| state == it.state)
    };
    let Some(it) = write.catalog.moves.iter().find(is_meant) else { refuse!("the move has ended") };
    Ok(it.clone())
}

/// From copying to switching, or from there to done.
pub fn step(write: &mut Write, it: &VolumeMove) -> Result<()> {
    let plan = state::plan_move(&write.catalog, &it.name, it.to)?;
    if (plan.from, &plan.volumes) != (it.from, &it.volumes) {
        refuse!("the services that use the volume have changed");
    }
    let is_switch = it.state == MoveState::Copying;
    let users = state::tasks_using(&write.catalog, &it.volumes, it.from);
    if let Some((user, _)) = users.into_iter().find(|(_, is_job)| *is_job || !is_switch) {
        return Err(Rejection::Outdated(format!("a task of {} still uses the volume", user.name)));
    }
    let is_to_standby = write.catalog.standbys.for_move(&it.volumes, it.to).is_some();
    for name in &it.volumes {
        let volume = write.catalog.volumes.entry(name, it.in_engine);
        *volume.is_frozen = is_switch;
        // The destination puts its copy in place before the move finishes, and may die in between.
        // A standby does so afterwards, and whatever else it has under this name stays as it is.
        volume.outdated.extend((is_switch && !is_to_standby).then_some(it.to));
        if !is_switch {
            volume.outdated.insert(it.from);

            volume.hold(it.to);
            volume.holders.remove(&it.from);
            volume.copies.insert(it.from);
            volume.home = Some(it.to);
        }
    }
    for (id, slots) in plan.slots {
        write.edit(id, |service| {
            for slot in slots.into_iter().filter(|_| !is_switch) {
                if service.homes.get(&slot) == Some(&it.from) {
                    service.homes.insert(slot, it.to);
                }
            }
        });
    }
    if !is_switch {
        standbys::follow_move(write, &it.volumes, it.to);
    }
    advance(write, it, if is_switch { MoveStep::Switching } else { MoveStep::Done });
    Ok(())
}

pub fn begin(write: &mut Write, name: &str, to: NodeId, bytes: u64) -> Result<Vec<Submission>> {
    let MovePlan { from, volumes, slots } = state::plan_move(&write.catalog, name, to)?;
    volumes.iter().try_for_each(|it| state::refuse_if_moving(&write.catalog, it))?;
    let users = || slots.keys().map(|id| &write.catalog.services[id]);
    let mut rolling = users().filter(|it| it.rollout.phase() == Phase::Running);
    if let Some(user) = rolling.find(|it| it.newest_stable(None).is_some()) {
        refuse!("{} is being rolled out; wait for that, or cancel it", user.name);
    }
    let submissions = users().map(|it| it.submission(Effect::Reconfigure, Vec::new())).collect();
    let (id, in_engine) = (write.catalog.index, write.catalog.volume(name)?.in_engine);
    let (name, state, error, restore) = (name.into(), MoveState::Copying, None, Since(None));
    let new = VolumeMove { id, name, volumes, in_engine, from, to, bytes, state, error, restore };
    record(write, new).map(|()| submissions)
}

pub fn record(write: &mut Write, new: VolumeMove) -> Result<()> {
    if write.catalog.moves.iter().filter(|it| it.is_under_way()).count() >= MAX_UNDER_WAY {
        refuse!("{MAX_UNDER_WAY} volume moves are in progress; wait for one to finish");
    }
    let ended = write.catalog.moves.iter().filter(|it| !it.is_under_way());
    let expired = Vec::from_iter(ended.rev().skip(ENDED_KEPT).map(|it| it.id));
    write.catalog.moves.retain(|it| !expired.contains(&it.id));
    write.catalog.moves.push(new.clone());
    advance(write, &new, MoveStep::Started);
    Ok(())
}

pub fn advance(write: &mut Write, it: &VolumeMove, step: MoveStep) {
    let (state, error) = match &step {
        MoveStep::Started => (MoveState::Copying, None),
        MoveStep::Switching => (MoveState::Switching, None),
        MoveStep::Done => (MoveState::Done, None),
        MoveStep::Failed(why) if it.restore.is_some() => (MoveState::Failed, Some(why.to_string())),
        MoveStep::Failed(why) => (MoveState::Failed, Some(format!("given up, as {why}"))),
    };
    if let Some(record) = write.catalog.moves.iter_mut().find(|record| record.id == it.id) {
        (record.state, record.error) = (state, error.map(|it| text::clip(&it, 1024)));
    }
    let [from, to] = [it.from, it.to].map(|node| write.catalog.node_name(node).into());
    let volumes = text::list(&it.volumes).into();
    let event = match *it.restore {
        Some(_) => CatalogEvent::VolumeRestore(volumes, to, step),
        None => CatalogEvent::VolumeMove(volumes, from, to, step),
    };
    write.event(None, event);
}

pub fn abort(write: &mut Write, it: &VolumeMove, why: &str) {
    for name in &it.volumes {
        let Some(volume) = write.catalog.volumes.0.get_mut(name) else { continue };
        // The destination may have put its copy in place.
        if std::mem::take(&mut *volume.is_frozen)
            && !volume.holders.is_empty()
            && write.catalog.nodes.contains_key(&it.to)
        {
            volume.copies.insert(it.to);
        }
    }
    advance(write, it, MoveStep::Failed(why.into()));
}

/// Both ends keep a move's progress only in memory, so it cannot outlive either daemon.
pub fn abort_if_down(write: &mut Write, node: NodeId, has_restarted: bool) {
    let is_up = write.catalog.nodes.get(&node).is_some_and(|it| it.presence == Presence::Alive);
    if is_up && !has_restarted {
        return;
    }
    let is_affected = |it: &&VolumeMove| it.is_under_way() && [it.from, it.to].contains(&node);
    for it in Vec::from_iter(write.catalog.moves.iter().filter(is_affected).cloned()) {
        abort(write, &it, &format!("node {} went down", write.catalog.node_name(node)));
    }
}
