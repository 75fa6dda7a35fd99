//! Keeping the sets of standby copies in step with their volumes and nodes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{Write, webhooks};
use crate::{
    catalog::{Result, StandbySet, StandbyStage, Subject, Volume, refuse, reject, state},
    codec::Since,
    ids::{NodeId, StandbyId},
    model::{AlertKind, CatalogEvent, Service, Text},
    text,
};

const MAX_SETS: usize = 1024;
const REASON_BYTES: usize = 1024;

/// A copy to change, and then to [`put`].
pub fn find(write: &Write, id: StandbyId) -> Result<StandbySet> {
    match write.catalog.standbys.get(&id) {
        Some(set) => Ok(StandbySet::clone(set)),
        None => reject!(Outdated, "the volume no longer has standby copies"),
    }
}

/// For a command that only the running home of an active set may give.
pub fn find_on(write: &Write, id: StandbyId, home: NodeId) -> Result<StandbySet> {
    let set = find(write, id)?;
    if (set.home, set.stage) != (home, StandbyStage::Active) || write.catalog.is_out_of_reach(home)
    {
        reject!(Outdated, "volume {} has another home", names(&set));
    }
    Ok(set)
}

pub fn put(write: &mut Write, set: StandbySet) {
    if set.stage == StandbyStage::Abandoned && set.ahead.is_empty() {
        write.catalog.standbys.remove(&set.id);
    } else {
        write.catalog.standbys.insert(set.id, Arc::new(set));
    }
}

pub fn names(set: &StandbySet) -> Text {
    text::list(&set.volumes).into()
}

/// Has the supervisors and agents of the volumes' users look at their tasks again.
pub fn notify_users(write: &mut Write, volumes: &BTreeSet<String>) {
    let may_use = |service: &Service| {
        service.templates_in_use().any(|template| {
            let mut mounted = template.local_volumes();
            mounted.any(|it| volumes.iter().any(|name| state::may_be_equal(&it.name, name)))
                || template.sidecar().is_some_and(|it| !it.volumes_from.is_empty())
        })
    };
    write.edit_all(may_use, |_| {});
}

pub fn assign(
    write: &mut Write,
    id: StandbyId,
    home: NodeId,
    volumes: &BTreeSet<String>,
    nodes: &BTreeSet<NodeId>,
) -> Result<()> {
    let mut in_engine = None;
    for name in volumes {
        state::refuse_if_moving(&write.catalog, name)?;
        let volume = write.catalog.volume(name)?;
        if volume.home != Some(home) || write.catalog.is_out_of_reach(home) {
            reject!(Outdated, "volume {name} has another home");
        }
        in_engine = Some(volume.in_engine);
    }
    let Some(in_engine) = in_engine else { reject!(Invalid, "no volume was named") };
    let sets = write.catalog.standbys.clone();
    let old = sets.contains_key(&id).then(|| find_on(write, id, home)).transpose()?;
    if old.is_none() && sets.len() >= MAX_SETS {
        refuse!("{MAX_SETS} sets of volumes have standby copies, which is the limit");
    }
    if sets.is_empty() {
        webhooks::extend_full_subscriptions(write, AlertKind::StandbyBehind);
        webhooks::extend_full_subscriptions(write, AlertKind::Failover);
    }
    for other in sets.in_use().filter(|it| it.id != id && !it.volumes.is_disjoint(volumes)) {
        remove(write, other);
    }
    let kept = old.as_ref().filter(|it| it.volumes == *volumes);
    let is_other_member = |it: &&NodeId| **it != home && write.catalog.nodes.contains_key(*it);
    let set = StandbySet {
        id,
        volumes: volumes.clone(),
        term: kept.map_or(write.request.0, |it| it.term),
        in_engine,
        home,
        nodes: nodes.iter().filter(is_other_member).copied().collect(),
        ahead: old.as_ref().map(|it| it.ahead.clone()).unwrap_or_default(),
        stage: StandbyStage::Active,
        since: kept.map_or(write.now, |it| it.since),
        moved_from: kept.and_then(|it| it.moved_from).filter(|it| nodes.contains(it)),
        offers: BTreeMap::new(),
        behind: old.as_ref().and_then(|it| it.behind.clone()),
    };
    if kept.is_none() {
        let former = old.iter().flat_map(|it| &it.volumes);
        notify_users(write, &former.chain(volumes).cloned().collect());
    }
    if !set.nodes.is_empty() && kept.is_none_or(|it| it.nodes != set.nodes) {
        let nodes = text::list(set.nodes.iter().map(|it| write.catalog.node_name(*it)));
        write.event(None, CatalogEvent::StandbysChosen(names(&set), nodes.into()));
    }
    put(write, set);
    Ok(())
}

pub fn end(write: &mut Write, set: &StandbySet) {
    write.event(None, CatalogEvent::StandbysEnded(names(set)));
    remove(write, set);
}

fn remove(write: &mut Write, set: &StandbySet) {
    let (nodes, offers, behind) = Default::default();
    let (stage, since) = (StandbyStage::Abandoned, write.now);
    put(write, StandbySet { nodes, offers, behind, stage, since, ..set.clone() });
    notify_users(write, &set.volumes);
}

pub fn report(write: &mut Write, mut set: StandbySet, behind: Option<&String>) {
    let behind = behind.map(|it| text::clip(it, REASON_BYTES));
    match (std::mem::replace(&mut set.behind, behind), &set.behind) {
        (None, Some(why)) => {
            let event = CatalogEvent::StandbyBehind(names(&set), why.into());
            let cause = (Subject::Standbys(set.id), AlertKind::StandbyBehind);
            webhooks::alert(write, cause, None, event.clone());
            write.event(None, event);
        }
        (Some(_), None) => write.event(None, CatalogEvent::StandbyCaughtUp(names(&set))),
        _ => {}
    }
    put(write, set);
}

pub fn set_aside(
    write: &mut Write,
    mut set: StandbySet,
    node: NodeId,
    names: &BTreeMap<String, String>,
) {
    set.nodes.remove(&node);
    set.ahead.remove(&node);
    set.offers.remove(&node);
    for (volume, name) in names {
        record_set_aside(write, &set, node, volume, name);
        let node = write.catalog.node_name(node).into();
        write.event(None, CatalogEvent::StandbySetAside(volume.into(), node, name.into()));
    }
    put(write, set);
}

/// `node` keeps some data of `volume` as the volume `name`.
pub fn record_set_aside(write: &mut Write, set: &StandbySet, node: NodeId, of: &str, name: &str) {
    let projects = write.catalog.volumes.0.get(of).map(|it| it.projects.clone());
    let new = || Volume {
        in_engine: set.in_engine,
        projects: projects.unwrap_or_default(),
        set_aside_from: Since(Some(of.into())),
        ..Volume::default()
    };
    write.catalog.volumes.0.entry(name.into()).or_insert_with(new).add_copy(node);
}

pub fn set_frozen(write: &mut Write, set: &StandbySet, is_frozen: bool) {
    for name in &set.volumes {
        write.catalog.volumes.0.get_mut(name).into_iter().for_each(|it| *it.is_frozen = is_frozen);
    }
}

/// A failover must not undo an import or a restore. A new term also starts a round at once.
pub fn invalidate(write: &mut Write, set: StandbySet) {
    let (term, offers) = (write.request.0, BTreeMap::new());
    put(write, StandbySet { term, offers, moved_from: None, ..set });
}

/// The nodes may have done anything since the catalog that a recovery starts from.
pub fn forget_offers(write: &mut Write) {
    for set in write.catalog.standbys.clone().in_use() {
        put(write, StandbySet { offers: BTreeMap::new(), ..StandbySet::clone(set) });
    }
}

/// `moved` are now on `to`, with every write. Their standby copies stay valid.
pub fn follow_move(write: &mut Write, moved: &BTreeSet<String>, to: NodeId) {
    for set in write.catalog.standbys.clone().in_use().filter(|it| it.volumes.is_subset(moved)) {
        let mut set = StandbySet { home: to, moved_from: None, ..StandbySet::clone(set) };

        set.nodes.remove(&to);
        put(write, set);
    }
}

/// After any command that may have changed a volume's home, or a node.
pub fn reconcile(write: &mut Write) {
    for old in write.catalog.standbys.clone().values() {
        let (catalog, mut set) = (&write.catalog, StandbySet::clone(old));
        let is_at_home = |name| catalog.volume(name).is_ok_and(|it| it.home == Some(old.home));
        let (is_home_lost, mut volumes) = (catalog.is_out_of_reach(old.home), old.volumes.iter());
        if set.stage != StandbyStage::Abandoned && !volumes.clone().all(|it| is_at_home(it)) {
            let is_deleted = |name| is_at_home(name) || catalog.volume(name).is_err();
            if !is_home_lost && volumes.all(|it| is_deleted(it)) {
                end(write, old);
                continue;
            }
            if set.stage == StandbyStage::Installing {
                set_frozen(write, old, false);
                set.ahead.insert(set.home);
            }
            // A person has chosen other data. The copies may be the only record of some writes.
            set.ahead.append(&mut set.nodes);
            set.ahead.retain(|it| write.catalog.nodes.contains_key(it));
            remove(write, &set);
            continue;
        }
        set.nodes.retain(|it| write.catalog.nodes.contains_key(it));
        set.offers.retain(|node, _| is_home_lost && set.nodes.contains(node));
        set.ahead.retain(|it| write.catalog.nodes.contains_key(it));
        if set != **old {
            put(write, set);
        }
    }
}
