//! Nodes joining, leaving, being lost and being removed.

use std::{collections::BTreeMap, sync::Arc};

use super::{Write, backups, standbys, supervisors, webhooks};
use crate::{
    catalog::{
        Catalog, Holder, NodeCommand, Rejection, Result, Subject, Volume, refuse, reject, state,
    },
    codec::Feature,
    ids::{Digest, Index, MeshId, NodeId, check_name},
    model::{
        AlertKind, CatalogEvent, Flaps, Node, NodeRemoval, Presence, Profile, Scale, Service,
        Stray, Text,
    },
    text,
};

/// A key that drops off this list is still not a member. It would need the token to join again.
const REVOKED_KEYS: usize = 4096;
const ANCESTORS: usize = 16;
/// How many old ids a node keeps. Its containers are labelled with the id that it had when it made
/// them.
const FORMER_IDS: usize = 16;

pub fn change(write: &mut Write, id: NodeId, command: &NodeCommand) -> Result<()> {
    if let NodeCommand::Admit { profile, token } = command {
        return admit(write, profile, *token);
    }
    let Some(mut node) = write.catalog.nodes.get(&id).map(|node| Node::clone(node)) else {
        reject!(NotFound, "node {id} is not a member of the mesh");
    };
    let name = node.name().to_owned();
    let availability = |it: &Node| (it.presence, it.draining, it.has_engine, it.shutdown.is_some());
    let (before, presence) = (availability(&node), node.presence);
    let event: Option<fn(Text) -> CatalogEvent> = match command {
        NodeCommand::Admit { .. } => None,
        NodeCommand::Register(profile) => return register(write, node, profile),
        NodeCommand::Leave { generation } => {
            let current = *generation == node.profile.generation && presence == Presence::Alive;
            if current {
                node.presence = Presence::Away;
            }
            current.then_some(CatalogEvent::NodeStopped)
        }
        NodeCommand::Lose { seen } => {
            check_unchanged(&node, *seen, !node.is_lost())?;
            lose(write, &mut node);
            alert_of_loss(write, &node);
            Some(CatalogEvent::NodeLost)
        }
        NodeCommand::Fence { seen } => {
            check_unchanged(&node, *seen, node.is_lost())?;
            if let Presence::Lost { fenced, .. } = &mut node.presence {
                *fenced = true;
            }
            None
        }
        NodeCommand::Return { seen } => {
            let may_return = node.is_lost() && node.removal != Some(NodeRemoval::Forced);
            check_unchanged(&node, *seen, may_return)?;
            revive(write, &mut node);
            Some(CatalogEvent::NodeBack)
        }
        NodeCommand::Drain(false) if node.removal == Some(NodeRemoval::Forced) => {
            refuse!("node {name} is being removed");
        }
        NodeCommand::Drain(drain) => {
            node.draining = *drain;
            // For a reboot that was recorded, and never reached its host.
            node.shutdown.take_if(|it| !*drain && !it.has_begun && presence == Presence::Alive);
            *node.destinations = Arc::default();
            node.removal = node.removal.filter(|_| *drain);
            Some(if *drain { CatalogEvent::NodeDraining } else { CatalogEvent::NodeActive })
        }
        NodeCommand::DrainTo(destinations) => {
            (node.draining, *node.destinations) = (true, destinations.clone());
            Some(CatalogEvent::NodeDraining)
        }
        NodeCommand::Reboot(shutdown) => {
            refuse_second_reboot(&write.catalog, id)?;
            let is_news = node.shutdown.is_none();
            node.shutdown.get_or_insert(*shutdown);
            is_news.then_some(CatalogEvent::NodeShuttingDown)
        }
        NodeCommand::CancelReboot(()) => {
            node.shutdown.take().is_some().then_some(CatalogEvent::RebootFailed)
        }
        NodeCommand::ShutDown { generation } => {
            let is_current = *generation == node.profile.generation;
            let is_news = is_current && node.shutdown.is_none();
            if is_current {
                node.shutdown.get_or_insert_default().has_begun = true;
            }
            is_news.then_some(CatalogEvent::NodeShuttingDown)
        }
        NodeCommand::Upgrade(()) => Some(CatalogEvent::NodeUpgrading),
        NodeCommand::Label(labels) => {
            for (key, value) in labels {
                match value {
                    Some(value) => node.labels.insert(key.clone(), value.clone()),
                    None => node.labels.remove(key),
                };
            }
            state::check_labels(&node.labels)?;
            Some(CatalogEvent::NodeRelabelled)
        }
        NodeCommand::Remove { force } => {
            begin_removal(write, &mut node, *force)?;
            Some(CatalogEvent::NodeRemoving)
        }
        NodeCommand::Engine(works) => {
            node.has_engine = *works;
            Some(if *works { CatalogEvent::EngineFound } else { CatalogEvent::EngineLost })
        }
        NodeCommand::Forget => return forget(write, &node),
        NodeCommand::TakeOver { former } => return take_over(write, node, *former),
        NodeCommand::Strays(found) => {
            let stray = |(id, description): (_, &String)| {
                let stop = node.strays.get(id).is_some_and(|stray| stray.stop);
                (*id, Stray { description: description.clone(), stop })
            };
            node.strays = found.iter().map(stray).collect();
            (!found.is_empty()).then_some(CatalogEvent::StraysFound)
        }
    };
    if let Some(event) = event {
        write.event(None, event(name.into()));
    }
    let has_changed = before != availability(&node);
    write.catalog.nodes.insert(id, Arc::new(node));
    if has_changed {
        supervisors::follow_node(write, id, false);
    }
    Ok(())
}

fn alert_of_loss(write: &mut Write, node: &Node) {
    let down = text::list(state::services_down_without(&write.catalog, node.id));
    let event = match write.catalog.has(Feature::Health) && !down.is_empty() {
        true => CatalogEvent::NodeLostWithServices(node.name().into(), down.into()),
        false => CatalogEvent::NodeLost(node.name().into()),
    };
    webhooks::alert(write, (Subject::Node(node.id), AlertKind::NodeLost), None, event);
}

fn refuse_second_reboot(catalog: &Catalog, id: NodeId) -> Result<()> {
    let mut others = catalog.nodes.values().filter(|it| it.id != id && !it.is_lost());
    match others.find(|it| it.shutdown.is_some()) {
        Some(other) => refuse!("node {} is rebooting; try again once it is back", other.name()),
        None => Ok(()),
    }
}

fn admit(write: &mut Write, profile: &Profile, token: Digest) -> Result<()> {
    if token != Digest::of(write.catalog.token.as_bytes()) {
        refuse!("the token has been rotated; get the new one with `meshnode token`");
    }
    if write.catalog.revoked.contains(&profile.id()) {
        refuse!("this node was removed; to join again, use an empty data directory");
    }
    check_profile(&write.catalog, profile)?;
    match write.catalog.nodes.get_mut(&profile.id()) {
        // A repeated join, or one after a recovery. It registers once it has caught up.
        Some(known) => Arc::make_mut(known).profile.address = profile.address,
        None => add_node(write, profile.clone()),
    }
    Ok(())
}

fn check_profile(catalog: &Catalog, profile: &Profile) -> Result<()> {
    check_name("node", &profile.name).map_err(Rejection::Invalid)?;
    state::check_labels(&profile.labels)?;
    if profile.format() < catalog.format {
        refuse!(
            "the mesh uses format {}, and meshnode {} supports only up to format {}; upgrade it",
            catalog.format,
            profile.version_number(),
            profile.format()
        );
    }
    // A host that was wiped comes back at its address, perhaps before its loss is noticed.
    let clashes = |other: &&Arc<Node>| {
        other.name() == profile.name
            && other.id != profile.id()
            && other.profile.address != profile.address
            && !other.is_lost()
    };
    let renamed = catalog.nodes.get(&profile.id()).is_none_or(|it| it.name() != profile.name);
    if let Some(other) = catalog.nodes.values().find(clashes).filter(|_| renamed) {
        let (address, name) = (other.profile.address, &profile.name);
        refuse!("the node at {address} is already named `{name}`; choose another --name");
    }
    Ok(())
}

pub fn add_node(write: &mut Write, profile: Profile) {
    write.event(None, CatalogEvent::NodeJoined((&profile.name).into(), profile.address));
    write.catalog.addresses.grant(Holder::Node(profile.id()));
    let node = Node {
        id: profile.id(),
        labels: profile.labels.clone(),
        presence: Presence::Alive,
        changed_at: write.catalog.index,
        draining: false,
        has_engine: profile.has_engine,
        removal: None,
        lease: profile.lease(),
        flaps: Flaps::default(),
        strays: BTreeMap::new(),
        former_ids: Default::default(),
        shutdown: Default::default(),
        destinations: Default::default(),
        profile,
    };
    write.catalog.nodes.insert(node.id, Arc::new(node));
}

fn register(write: &mut Write, mut node: Node, profile: &Profile) -> Result<()> {
    let id = node.id;
    if profile.id() != id || node.removal == Some(NodeRemoval::Forced) {
        refuse!("node {} has been removed", node.name());
    }
    if *profile == node.profile {
        return Ok(());
    }
    check_profile(&write.catalog, profile)?;
    // Only flags that changed take effect, so a restart does not undo `node label`.
    let before = &node.profile.labels;
    node.labels.retain(|key, _| profile.labels.contains_key(key) || !before.contains_key(key));
    let changed = profile.labels.iter().filter(|(key, value)| before.get(*key) != Some(value));
    node.labels.extend(changed.map(|(key, value)| (key.clone(), value.clone())));
    node.lease = node.lease.max(profile.lease());
    node.profile = profile.clone();
    revive(write, &mut node);
    write.event(None, CatalogEvent::NodeRestarted(node.name().into()));
    if node.shutdown.take().is_some_and(|it| it.activates) && node.removal.is_none() {
        (node.draining, *node.destinations) = Default::default();
        write.event(None, CatalogEvent::NodeActive(node.name().into()));
    }
    write.catalog.nodes.insert(id, Arc::new(node));
    supervisors::follow_node(write, id, true);
    Ok(())
}

fn lose(write: &Write, node: &mut Node) {
    node.presence = Presence::Lost { since: write.now, fenced: false };
    node.changed_at = write.catalog.index;
}

fn revive(write: &mut Write, node: &mut Node) {
    if node.is_lost() {
        backups::stop_awaiting(write, |_, holder| holder == node.id);
        node.flaps.returned(write.now);
    }
    node.presence = Presence::Alive;
    node.changed_at = write.catalog.index;
}

fn begin_removal(write: &Write, node: &mut Node, force: bool) -> Result<()> {
    let name = node.name();
    let stays =
        |other: &Arc<Node>| other.id != node.id && other.removal.is_none() && !other.is_lost();
    if !write.catalog.nodes.values().any(stays) {
        refuse!("{name} is the last live node of the mesh");
    }
    let has_data_there = |service: &&Arc<Service>| {
        service.target().has_local_state() && service.homes.values().any(|home| *home == node.id)
    };
    let owners: Vec<_> = write.catalog.services_by_name().filter(has_data_there).collect();
    if !force && !owners.is_empty() {
        let remedy = match node.is_lost() {
            true => "bring the node back".to_owned(),
            false => format!("move it with `meshnode node drain {name} --move-volumes`"),
        };
        refuse!(
            "{name} holds the local data of {}; {remedy}, or if the host is gone for good, use \
             --force",
            text::list(owners.iter().map(|service| &service.name))
        );
    }
    let is_only_there = |it: &Volume| it.home == Some(node.id) || it.nodes().eq([node.id]);
    let only_there = write.catalog.volumes.0.iter().filter(|(_, it)| is_only_there(it));
    let only_there = text::list(only_there.map(|(name, _)| name));
    if !force && !only_there.is_empty() {
        refuse!(
            "{name} has the only copy of the volumes {only_there}; move them with `meshnode \
             volume move`, delete them with `meshnode volume rm`, or if the host is gone for \
             good, use --force"
        );
    }
    node.draining = true;
    let forced = force || node.is_lost();
    node.removal = Some(if forced { NodeRemoval::Forced } else { NodeRemoval::Orderly });
    if forced && !node.is_lost() {
        lose(write, node);
    }
    Ok(())
}

fn forget(write: &mut Write, node: &Node) -> Result<()> {
    if !state::can_be_forgotten(&write.catalog, node) {
        return Err(Rejection::Outdated(format!("node {} cannot be removed yet", node.name())));
    }
    write.event(None, CatalogEvent::NodeRemoved(node.name().into()));
    drop_node(write, node.id);
    Ok(())
}

fn drop_node(write: &mut Write, id: NodeId) {
    write.catalog.nodes.remove(&id);
    write.catalog.problems.0.0.remove(&Subject::Node(id));
    if !write.catalog.former_nodes.contains_key(&id) {
        write.catalog.volumes.forget_node(id);
    }
    write.catalog.addresses.revoke(Holder::Node(id));
    write.catalog.revoked.push_bounded(id, REVOKED_KEYS);
    supervisors::follow_node(write, id, false);
}

pub fn recover(write: &mut Write, mesh: MeshId, survivor: Profile) {
    let ancestor = std::mem::replace(&mut write.catalog.mesh, mesh);
    write.catalog.ancestors.push_bounded(ancestor, ANCESTORS);
    write.catalog.index += 1;
    write.event(None, CatalogEvent::MeshRecovered(mesh, ancestor));
    let id = survivor.id();
    for (other, mut node) in write.catalog.nodes.clone() {
        let record = Arc::make_mut(&mut node);
        record.removal = record.removal.filter(|_| other != id);
        if other == id {
            record.presence = Presence::Alive;
        } else {
            lose(write, record);
        }
        write.catalog.nodes.insert(other, node);
    }
    if !write.catalog.nodes.contains_key(&id) {
        add_node(write, survivor);
    }
    standbys::forget_offers(write);

    supervisors::follow_node(write, id, true);
}

fn check_unchanged(node: &Node, seen: Index, applies: bool) -> Result<()> {
    if node.changed_at == seen && applies {
        return Ok(());
    }
    Err(Rejection::Outdated(format!("node {} has changed", node.name())))
}

fn replace_node(service: &mut Service, former: NodeId, successor: NodeId) {
    // A global service may have given the successor a slot of its own, which then goes.
    if service.scale == Scale::Global && service.homes.values().any(|home| *home == former) {
        service.homes =
            service.homes.clone().into_iter().filter(|(_, it)| *it != successor).collect();
    }
    for (slot, _) in service.homes.clone().into_iter().filter(|(_, home)| *home == former) {
        service.homes.insert(slot, successor);
    }
    for (id, _) in service.tasks.clone().into_iter().filter(|(_, it)| it.node == Some(former)) {
        service.tasks[&id].node = Some(successor);
    }
    for task in service.ended.iter_mut().filter(|task| task.node == former) {
        task.node = successor;
    }
    if service.equipped.remove(&former) {
        service.equipped.insert(successor);
    }
}

fn take_over(write: &mut Write, mut node: Node, former: NodeId) -> Result<()> {
    let is_succeeded = |it: &&Arc<Node>| {
        state::successor_of(&write.catalog, it).is_some_and(|it| it.id == node.id)
    };
    let former = write.catalog.nodes.get(&former).filter(is_succeeded).cloned();
    let former =
        former.ok_or_else(|| Rejection::Outdated(format!("node {} has changed", node.name())))?;
    node.labels = former.labels.clone().into_iter().chain(node.labels).collect();
    node.lease = node.lease.max(former.lease);
    node.draining |= former.draining && former.removal.is_none();
    *node.former_ids = [&former.former_ids[..], &[former.id]].concat();
    if node.former_ids.len() > FORMER_IDS {
        // Keep the first id, as volumes are named after it.
        node.former_ids.remove(1);
    }
    for (id, service) in write.catalog.services.clone() {
        let mut changed = Service::clone(&service);
        replace_node(&mut changed, former.id, node.id);
        if changed != *service {
            write.edit(id, |service| *service = changed);
        }
    }
    write.catalog.volumes.replace_node(former.id, node.id);

    write.event(None, CatalogEvent::NodeTookOver(node.name().into(), former.id));
    write.catalog.nodes.insert(node.id, Arc::new(node));
    drop_node(write, former.id);
    Ok(())
}
