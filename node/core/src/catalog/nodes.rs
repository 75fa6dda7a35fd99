//! Nodes joining, leaving and being lost, and the supervisors that move as they do.

use std::{collections::BTreeMap, sync::Arc};

use super::{Catalog, Holder, NodeCommand, Rejection, Write};
use crate::{
    ids::{Digest, Index, MeshId, NodeId, ServiceId, check_name, mix},
    model::{
        AlertKind, EventKind, Flaps, Node, NodeRemoval, Presence, Profile, Service, Stray,
        Supervisor,
    },
    text,
};

const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 512;
/// A forgotten key is still no member. It could only join anew, with the token.
const REVOKED_KEYS: usize = 4096;
const ANCESTORS: usize = 16;

/// How many services each node supervises, among the best nodes that there are for it.
pub(super) struct SupervisorCounts(BTreeMap<NodeId, usize>);

impl SupervisorCounts {
    pub(super) fn assign(&mut self, service: ServiceId) -> Supervisor {
        let idlest =
            self.0.iter_mut().min_by_key(|(node, count)| (**count, mix(&[service.0, node.0])));
        let node = idlest.map_or(NodeId::default(), |(node, count)| {
            *count += 1;
            *node
        });
        Supervisor { node, epoch: 1 }
    }
}

impl Catalog {
    /// The services that have a task on `node` that has not ended.
    pub fn services_on(&self, node: NodeId) -> impl Iterator<Item = &Arc<Service>> {
        self.services.values().filter(move |service| {
            service.tasks.values().any(|task| task.node == Some(node) && task.end.is_none())
        })
    }
}

/// Whether a node that is being removed can no longer run anything that matters.
pub fn can_be_forgotten(catalog: &Catalog, node: &Node) -> bool {
    let mut services = catalog.services_on(node.id);
    let harmless = if node.is_lost() {
        node.is_fenced()
            || !services.any(|it| it.revisions.values().any(|it| it.template.singleton))
    } else {
        services.next().is_none()
            && catalog.services.values().all(|it| it.one_offs.values().all(|it| it.node != node.id))
    };
    node.removal.is_some() && harmless
}

impl Write {
    pub(super) fn change_node(
        &mut self,
        id: NodeId,
        command: &NodeCommand,
    ) -> Result<(), Rejection> {
        if let NodeCommand::Admit { profile, token } = command {
            return self.admit(profile, *token);
        }
        let node = self.catalog.nodes.get(&id).map(|node| Node::clone(node));
        let mut node =
            node.ok_or_else(|| Rejection::NotFound(format!("node {id} is no member")))?;
        let name = node.name().to_owned();
        let availability = |node: &Node| (node.presence, node.draining, node.has_engine);
        let (before, presence) = (availability(&node), node.presence);
        let message = match command {
            NodeCommand::Admit { .. } => None,
            NodeCommand::Register(profile) => return self.register(node, profile),
            NodeCommand::Leave { generation } => {
                let current = *generation == node.profile.generation && presence == Presence::Alive;
                current.then(|| node.presence = Presence::Away).map(|()| "stopped cleanly")
            }
            NodeCommand::Lose { seen } => {
                check_unchanged(&node, *seen, !node.is_lost())?;
                self.lose(&mut node);
                self.alert(AlertKind::NodeLost, None, &format!("node {name} is lost"));
                Some("is lost")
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
                self.revive(&mut node);
                Some("is back")
            }
            NodeCommand::Drain(false) if node.removal == Some(NodeRemoval::Forced) => {
                return Err(Rejection::Refused(format!("node {name} is being removed")));
            }
            NodeCommand::Drain(drain) => {
                node.draining = *drain;
                node.removal = node.removal.filter(|_| *drain);
                Some(if *drain { "is being drained" } else { "is active" })
            }
            NodeCommand::Label(labels) => {
                for (key, value) in labels {
                    match value {
                        Some(value) => node.labels.insert(key.clone(), value.clone()),
                        None => node.labels.remove(key),
                    };
                }
                check_labels(&node.labels)?;
                Some("has new labels")
            }
            NodeCommand::Remove { force } => {
                self.begin_removal(&mut node, *force)?;
                Some("is being removed")
            }
            NodeCommand::Engine(works) => {
                node.has_engine = *works;
                Some(if *works {
                    "has a container engine"
                } else {
                    "has lost its container engine"
                })
            }
            NodeCommand::Forget => return self.forget(&node),
            NodeCommand::TakeOver { former } => return self.take_over(node, *former),
            NodeCommand::Strays(found) => {
                let stray = |(id, description): (_, &String)| {
                    let stop = node.strays.get(id).is_some_and(|stray| stray.stop);
                    (*id, Stray { description: description.clone(), stop })
                };
                node.strays = found.iter().map(stray).collect();
                (!found.is_empty()).then_some("runs tasks that the mesh does not know; see `nodes`")
            }
        };
        if let Some(message) = message {
            self.event(EventKind::Node, None, format!("node {name} {message}"));
        }
        let has_changed = before != availability(&node);
        self.catalog.nodes.insert(id, Arc::new(node));
        if has_changed {
            self.follow_node(id, false);
        }
        Ok(())
    }

    fn admit(&mut self, profile: &Profile, token: Digest) -> Result<(), Rejection> {
        let refuse = |why: String| Err(Rejection::Refused(why));
        if token != Digest::of(self.catalog.token.as_bytes()) {
            return refuse(
                "the token has been rotated; get the new one with `meshnode token`".into(),
            );
        }
        if self.catalog.revoked.contains(&profile.id()) {
            return refuse(
                "this node was removed; to join anew, use an empty data directory".into(),
            );
        }
        self.check_profile(profile)?;
        match self.catalog.nodes.get(&profile.id()) {
            // A repeated join, or one after a recovery. It registers once it has caught up.
            Some(known) => {
                let node = Node {
                    profile: Profile { address: profile.address, ..known.profile.clone() },
                    ..Node::clone(known)
                };
                self.catalog.nodes.insert(node.id, Arc::new(node));
            }
            None => self.add_node(profile.clone()),
        }
        Ok(())
    }

    fn check_profile(&self, profile: &Profile) -> Result<(), Rejection> {
        check_name("node", &profile.name).map_err(Rejection::Invalid)?;
        check_labels(&profile.labels)?;
        if profile.format() < self.catalog.format {
            return Err(Rejection::Refused(format!(
                "the mesh uses format {}, and meshnode {} knows only {}; upgrade it",
                self.catalog.format,
                profile.release(),
                profile.format()
            )));
        }
        // A host that was wiped comes back at its address, perhaps before its loss is noticed.
        let clashes = |other: &&Arc<Node>| {
            other.name() == profile.name
                && other.id != profile.id()
                && other.profile.address != profile.address
                && !other.is_lost()
        };
        let renamed =
            self.catalog.nodes.get(&profile.id()).is_none_or(|it| it.name() != profile.name);
        match self.catalog.nodes.values().find(clashes).filter(|_| renamed) {
            Some(other) => Err(Rejection::Refused(format!(
                "the node at {} is already named `{}`; choose another --name",
                other.profile.address, profile.name
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn add_node(&mut self, profile: Profile) {
        let message = format!("node {} joined at {}", profile.name, profile.address);
        self.event(EventKind::Node, None, message);
        self.catalog.addresses.grant(Holder::Node(profile.id()));
        let node = Node {
            id: profile.id(),
            labels: profile.labels.clone(),
            presence: Presence::Alive,
            changed_at: self.catalog.index,
            draining: false,
            has_engine: profile.has_engine,
            removal: None,
            lease: profile.lease(),
            flaps: Flaps::default(),
            strays: BTreeMap::new(),
            former_ids: Default::default(),
            profile,
        };
        self.catalog.nodes.insert(node.id, Arc::new(node));
    }

    fn register(&mut self, mut node: Node, profile: &Profile) -> Result<(), Rejection> {
        let id = node.id;
        if profile.id() != id || node.removal == Some(NodeRemoval::Forced) {
            return Err(Rejection::Refused(format!("node {} has been removed", node.name())));
        }
        if *profile == node.profile {
            return Ok(());
        }
        self.check_profile(profile)?;
        // Only flags that changed take effect, so a restart does not undo `node label`.
        let before = &node.profile.labels;
        node.labels.retain(|key, _| profile.labels.contains_key(key) || !before.contains_key(key));
        let changed = profile.labels.iter().filter(|(key, value)| before.get(*key) != Some(value));
        node.labels.extend(changed.map(|(key, value)| (key.clone(), value.clone())));
        node.lease = node.lease.max(profile.lease());
        node.profile = profile.clone();
        self.revive(&mut node);
        self.event(EventKind::Node, None, format!("node {} restarted", node.name()));
        self.catalog.nodes.insert(id, Arc::new(node));
        self.follow_node(id, true);
        Ok(())
    }

    fn lose(&self, node: &mut Node) {
        node.presence = Presence::Lost { since: self.now, fenced: false };
        node.changed_at = self.catalog.index;
    }

    fn revive(&self, node: &mut Node) {
        if node.is_lost() {
            node.flaps.returned(self.now);
        }
        node.presence = Presence::Alive;
        node.changed_at = self.catalog.index;
    }

    fn begin_removal(&self, node: &mut Node, force: bool) -> Result<(), Rejection> {
        let name = node.name();
        let stays =
            |other: &Arc<Node>| other.id != node.id && other.removal.is_none() && !other.is_lost();
        if !self.catalog.nodes.values().any(stays) {
            return Err(Rejection::Refused(format!("{name} is the last live node of the mesh")));
        }
        let has_data_there = |service: &&Arc<Service>| {
            service.target().has_local_state()
                && service.homes.values().any(|home| *home == node.id)
        };
        let owners: Vec<_> = self.catalog.services_by_name().filter(has_data_there).collect();
        if !force && !owners.is_empty() {
            let remedy = match node.is_lost() {
                true => "bring the node back".to_owned(),
                false => format!("move it with `meshnode node drain {name} --move-volumes`"),
            };
            return Err(Rejection::Refused(format!(
                "{name} holds the local data of {}; {remedy}, or if the host is gone for good, use --force",
                text::list(owners.iter().map(|service| &service.name))
            )));
        }
        let only_there = self
            .catalog
            .volumes
            .0
            .iter()
            .filter(|(_, it)| it.home == Some(node.id) || it.nodes().eq([node.id]));
        let only_there = text::list(only_there.map(|(name, _)| name));
        if !force && !only_there.is_empty() {
            return Err(Rejection::Refused(format!(
                "{name} alone holds the volumes {only_there}; move them with `meshnode volume move`, delete \
                 them with `meshnode volume rm`, or if the host is gone for good, use --force"
            )));
        }
        node.draining = true;
        let forced = force || node.is_lost();
        node.removal = Some(if forced { NodeRemoval::Forced } else { NodeRemoval::Orderly });
        if forced && !node.is_lost() {
            self.lose(node);
        }
        Ok(())
    }

    fn forget(&mut self, node: &Node) -> Result<(), Rejection> {
        if !can_be_forgotten(&self.catalog, node) {
            return Err(Rejection::Outdated(format!("node {} is not ready to go", node.name())));
        }
        self.event(EventKind::Node, None, format!("node {} was removed", node.name()));
        self.drop_node(node.id);
        Ok(())
    }

    pub(super) fn drop_node(&mut self, id: NodeId) {
        self.catalog.nodes.remove(&id);
        if !self.catalog.former_nodes.contains_key(&id) {
            self.catalog.volumes.forget_node(id);
        }
        self.catalog.addresses.revoke(Holder::Node(id));
        self.catalog.revoked.push_bounded(id, REVOKED_KEYS);
        self.follow_node(id, false);
    }

    pub(super) fn recover(&mut self, mesh: MeshId, survivor: Profile) {
        let ancestor = std::mem::replace(&mut self.catalog.mesh, mesh);
        self.catalog.ancestors.push_bounded(ancestor, ANCESTORS);
        self.catalog.index += 1;
        self.event(
            EventKind::Mesh,
            None,
            format!("mesh {mesh} was recovered from mesh {ancestor}"),
        );
        let id = survivor.id();
        for (other, mut node) in self.catalog.nodes.clone() {
            let record = Arc::make_mut(&mut node);
            record.removal = record.removal.filter(|_| other != id);
            if other == id {
                record.presence = Presence::Alive;
            } else {
                self.lose(record);
            }
            self.catalog.nodes.insert(other, node);
        }
        if !self.catalog.nodes.contains_key(&id) {
            self.add_node(survivor);
        }
        self.follow_node(id, true);
    }

    pub(super) fn supervisor_counts(&self) -> SupervisorCounts {
        let nodes = self.catalog.nodes.values();
        let rank = |node: &Node| (node.is_lost(), node.draining, !node.is_available());
        let best = self.catalog.nodes.values().map(|node| rank(node)).min();
        let mut counts: BTreeMap<_, _> =
            nodes.filter(|node| Some(rank(node)) == best).map(|node| (node.id, 0)).collect();
        for service in self.catalog.services.values() {
            counts.entry(service.supervisor.node).and_modify(|count| *count += 1);
        }
        SupervisorCounts(counts)
    }

    /// Moves supervisors off lost and drained nodes, and outdates every plan that took the old
    /// state of `node` for granted.
    fn follow_node(&mut self, node: NodeId, restarted: bool) {
        self.drop_one_offs_if_gone(node);
        self.abort_moves_if_down(node, restarted);
        let mut counts = self.supervisor_counts();
        for (id, service) in self.catalog.services.clone() {
            let Supervisor { node: current, epoch } = service.supervisor;
            let unfit =
                self.catalog.nodes.get(&current).is_none_or(|it| it.is_lost() || it.draining);
            let successor = if unfit && !counts.0.contains_key(&current) {
                Some(counts.assign(id).node)
            } else {
                (restarted && current == node).then_some(current)
            };
            if let Some(node) = successor {
                self.edit(id, |service| service.supervisor = Supervisor { node, epoch: epoch + 1 });
            } else if service.tasks.values().any(|task| task.node == Some(node)) {
                self.edit(id, |_| {});
            }
        }
    }
}

fn check_unchanged(node: &Node, seen: Index, applies: bool) -> Result<(), Rejection> {
    if node.changed_at == seen && applies {
        return Ok(());
    }
    Err(Rejection::Outdated(format!("node {} has changed", node.name())))
}

impl Node {
    /// Whether a mesh would take a node that starts with `labels`.
    pub fn check_labels(labels: &BTreeMap<String, String>) -> Result<(), Rejection> {
        check_labels(labels)
    }
}

fn check_labels(labels: &BTreeMap<String, String>) -> Result<(), Rejection> {
    let fits = |(key, value): (&String, &String)| {
        !key.is_empty() && key.len() + value.len() <= MAX_LABEL_BYTES
    };
    if labels.len() <= MAX_LABELS && labels.iter().all(fits) {
        return Ok(());
    }
    Err(Rejection::Invalid(format!(
        "a node takes up to {MAX_LABELS} labels, each with a key and up to {MAX_LABEL_BYTES} bytes"
    )))
}
