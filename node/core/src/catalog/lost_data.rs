//! Data on a node that is lost or has been removed.
//!
//! A node that is removed by force stays the home of its volumes and slots, so no task can be placed
//! without them. Only a command that chooses another copy, or gives the data up, ends that.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{
    Catalog, Effect, NodeCommand, Rejection, Submission, Volume, VolumeCopy, Write,
    moves::mounts_any, volumes::copies_wanted,
};
use crate::{
    ids::{NodeId, RevisionNo, SlotNo},
    model::{EventKind, Intent, Node, Reschedule, Scale, Service},
    policy::Hook,
    text,
};

const FORMER_NAMES: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DataCommand {
    /// Removes a node by force, and keeps its slots waiting for their data.
    RemoveNode(NodeId),
    /// Gives up the data of a node that was removed in that way.
    Discard(NodeId),
    /// Makes `copy` the one that counts, if the volume's home is still `replacing`.
    UseCopy { copy: VolumeCopy, replacing: Option<NodeId> },
}

impl Catalog {
    /// Whether `node` is lost or removed.
    pub fn is_out_of_reach(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_none_or(|it| it.is_lost())
    }

    /// The volumes that `node` is the home of.
    pub fn volumes_homed_on(&self, node: NodeId) -> impl Iterator<Item = (&String, &Volume)> {
        self.volumes.0.iter().filter(move |(_, it)| it.home == Some(node))
    }

    /// Whether anything would have to wait if `node` were gone.
    pub fn has_data_on(&self, node: NodeId) -> bool {
        self.volumes_homed_on(node).next().is_some()
            || self.services.values().any(|it| it.slots_with_data_on(node).next().is_some())
    }

    /// With `reschedule: always` the file has given its data up, unless it leaves that to a policy.
    pub fn waits_for_lost_data(&self, service: &Service) -> bool {
        service.scale != Scale::Global
            && (service.settings.reschedule != Reschedule::Always
                || self.policies.is_chosen(service, Hook::OnNodeLost))
    }

    /// The lost or removed node whose data a new task of `slot` has to wait for.
    pub fn awaited_node(
        &self,
        service: &Service,
        slot: SlotNo,
        revision: RevisionNo,
    ) -> Option<NodeId> {
        let of_slot =
            service.homes.get(&slot).copied().filter(|_| service.has_data(slot, revision));
        let volumes =
            service.template(revision).local_volumes().filter(|it| copies_wanted(service, it) == 1);
        let of_volumes = volumes.filter_map(|it| self.volumes.0.get(&it.name_in(slot))?.home);
        // Where a slot may leave its data, `on-node-lost` lets it go by taking its home away.
        let is_free = service.settings.reschedule == Reschedule::Always && of_slot.is_none();
        let is_awaited = |id: &NodeId| match self.nodes.get(id) {
            Some(node) => node.is_lost() && !is_free,
            None => self.former_nodes.contains_key(id),
        };
        of_slot
            .into_iter()
            .chain(of_volumes)
            .find(is_awaited)
            .filter(|_| self.waits_for_lost_data(service))
    }

    /// A node that has been removed, and whose data is still awaited.
    pub fn find_former_node(&self, text: &str) -> Option<NodeId> {
        let removed = self.former_nodes.iter().filter(|(id, _)| !self.nodes.contains_key(*id));
        removed
            .into_iter()
            .find(|(id, name)| *name == text || id.to_string() == text)
            .map(|(id, _)| *id)
    }

    /// A command that was meant for a removed node's data must not hit the node that has its name now.
    pub fn refuse_namesake(&self, text: &str, node: &Node) -> Result<(), Rejection> {
        let is_reused = self.former_names.iter().any(|it| it == text)
            && !self.former_nodes.contains_key(&node.id);
        if !is_reused || node.is_lost() {
            return Ok(());
        }
        Err(Rejection::Refused(format!(
            "nothing waits for the data of the {text} that was removed, and {text} is now a node that is \
             running; to remove that one too, name it by its id, {}",
            node.id
        )))
    }

    /// The services that may be using `node`'s copy of a volume, through `volumes_from` too.
    pub fn users_of_copy(&self, name: &str, node: NodeId) -> Vec<&Service> {
        let mounting = self.tasks_using(&[name.into()].into(), node).into_iter().map(|(it, _)| it);
        let declaring = self.volume_users().remove(name).unwrap_or_default();
        let borrowing = declaring.into_iter().filter_map(|it| self.borrower_of_volumes(it));
        let is_there = |it: &&Service| it.placements().any(|(.., at)| at == Some(node));
        mounting.chain(borrowing.filter(is_there)).collect()
    }

    /// Whether the copy of a volume on `node` could take the place of the one at its home.
    pub fn check_copy_choice(&self, name: &str, node: NodeId) -> Result<(), Rejection> {
        let refuse = |why: String| Err(Rejection::Refused(why));
        self.refuse_if_moving(name)?;
        if self.is_out_of_reach(node) {
            return refuse(format!(
                "node {} is lost; choose a node that is running",
                self.node_name(node)
            ));
        }
        let home = self.volumes.0.get(name).and_then(|it| it.home).filter(|home| *home != node);
        let Some(home) = home.and_then(|id| self.nodes.get(&id)) else { return Ok(()) };
        let users = text::list(self.users_of_copy(name, home.id).iter().map(|it| &it.name));
        if !home.is_lost() && !users.is_empty() {
            return refuse(format!(
                "volume {name} is in use on {} by {users}; stop that with `meshnode suspend`, or take \
                 the data along with `meshnode volume move`",
                home.name()
            ));
        }
        for service in self.volume_users().remove(name).unwrap_or_default() {
            if let Some(path) = service.target().data_paths().next() {
                return refuse(format!(
                    "{} also keeps data in {path} on {}, which is not a volume and would stay behind; \
                     if that host is gone for good, run `meshnode node rm --force {1}` first",
                    service.name,
                    home.name()
                ));
            }
        }
        Ok(())
    }
}

impl Write {
    pub(super) fn change_data(
        &mut self,
        command: &DataCommand,
    ) -> Result<Vec<Submission>, Rejection> {
        match command {
            DataCommand::RemoveNode(id) => {
                self.change_node(*id, &NodeCommand::Remove { force: true })?;
                let name = self.catalog.node_name(*id);
                self.catalog.former_names.push_bounded(name.clone(), FORMER_NAMES);
                self.catalog.former_nodes.insert(*id, name);
            }
            DataCommand::Discard(id) => self.discard_data(*id),
            DataCommand::UseCopy { copy, replacing } => return self.use_copy(copy, *replacing),
        }
        Ok(Vec::new())
    }

    fn discard_data(&mut self, node: NodeId) {
        let message = format!("the data on node {} was given up", self.catalog.node_name(node));
        if self.catalog.former_nodes.remove(&node).is_none() {
            return;
        }
        self.event(EventKind::Node, None, self.by_actor(&message));
        if !self.catalog.nodes.contains_key(&node) {
            self.catalog.volumes.forget_node(node);
        }
        // So that their supervisors plan again.
        for (id, service) in self.catalog.services.clone() {
            if service.tasks.values().any(|it| it.node.is_none())
                || service.homes.values().any(|it| *it == node)
            {
                self.edit(id, |_| {});
            }
        }
    }

    fn use_copy(
        &mut self,
        copy: &VolumeCopy,
        replacing: Option<NodeId>,
    ) -> Result<Vec<Submission>, Rejection> {
        let VolumeCopy { name, in_engine, node } = copy;
        self.catalog.check_copy_choice(name, *node)?;
        let fresh = || Volume { in_engine: *in_engine, ..Volume::default() };
        let volume = self.catalog.volumes.0.entry(name.clone()).or_insert_with(fresh);
        if volume.home != replacing {
            return Err(Rejection::Outdated(format!(
                "volume {name} has just got another home; try again"
            )));
        }
        volume.make_home(*node);
        let old = replacing.filter(|old| old != node);
        let message =
            format!("volume {name} was switched to the copy on {}", self.catalog.node_name(*node));
        self.event(EventKind::Mesh, None, self.by_actor(&message));

        let (names, at) = (BTreeSet::from([name.clone()]), self.catalog.nodes[node].clone());
        let is_removed = old.is_some_and(|old| !self.catalog.nodes.contains_key(&old));
        let mut submissions = Vec::new();
        for service in self.catalog.services.clone().values().filter(|it| it.scale != Scale::Global)
        {
            let uses = |slot: SlotNo| {
                service.templates_in_use().any(|it| mounts_any(it, slot, &at, &names))
            };
            if !service.slots.keys().chain(service.homes.keys()).any(|slot| uses(*slot)) {
                continue;
            }
            // A slot that has host paths too goes on waiting for those.
            let follows = !is_removed || service.target().data_paths().next().is_none();
            let mut changed = Service::clone(service);
            for (slot, _) in service
                .homes
                .iter()
                .filter(|(slot, home)| Some(**home) == old && follows && uses(**slot))
            {
                changed.homes.insert(*slot, *node);
            }
            // Should the old home return, its tasks are stopped, and never kept.
            for task in service
                .tasks
                .values()
                .filter(|it| old.is_some() && it.node == old && it.end.is_none() && uses(it.slot))
            {
                match task.intent {
                    Intent::Prepare => drop(changed.tasks.remove(&task.id)),
                    _ => changed.tasks[&task.id].intent = Intent::Stop,
                }
            }
            submissions.push(self.submit(changed, Effect::Reconfigure, Vec::new()));
        }
        Ok(submissions)
    }

    /// Forgets what a removed node had that nothing waits for, and then the node.
    pub(super) fn forget_former_nodes(&mut self) {
        let catalog = &mut self.catalog;
        let removed = Vec::from_iter(
            catalog.former_nodes.keys().copied().filter(|id| !catalog.nodes.contains_key(id)),
        );
        for node in removed {
            if catalog.has_data_on(node) {
                catalog.volumes.forget_unused_copies_on(node);
            } else {
                catalog.former_nodes.remove(&node);
                catalog.volumes.forget_node(node);
            }
        }
    }
}
