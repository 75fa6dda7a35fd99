//! Moving volumes to another node.
//!
//! The destination copies the volumes while their tasks run. Then the volumes are frozen: the
//! planners stop those tasks and can place no others. Once the destination has the last changes on
//! disk, one write makes its copy the home. Until then the source is the home, so aborting a move
//! only has to unfreeze it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{
    Catalog, Result,
    backups::{Restore, mounts_host_path},
    refuse,
    standbys::StandbyStage,
};
use crate::{
    codec::Since,
    ids::{Index, NodeId, SlotNo},
    model::{Intent, Node, Service, Template},
    text,
    words::words,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeMove {
    /// The index of the command that began it.
    pub id: Index,
    /// The volume that the command named.
    pub name: String,
    /// That volume, and all that must stay on the same node.
    pub volumes: BTreeSet<String>,
    pub in_engine: bool,
    pub from: NodeId,
    pub to: NodeId,
    /// As measured beforehand.
    pub bytes: u64,
    pub state: MoveState,
    pub error: Option<String>,
    /// If set, `volumes` may include host paths, and `from` is `to` unless tasks run elsewhere.
    pub restore: Since<3, Option<Restore>>,
}

words! {
    MoveState {
        Copying = "copying",
        /// Its tasks are stopping, or have stopped, for the last changes.
        Switching = "switching",
        Done = "done",
        Failed = "failed",
    }
}

impl VolumeMove {
    pub fn is_under_way(&self) -> bool {
        matches!(self.state, MoveState::Copying | MoveState::Switching)
    }
}

/// `volumes` may include host paths.
pub fn mounts_any(
    template: &Template,
    slot: SlotNo,
    node: &Node,
    volumes: &BTreeSet<String>,
) -> bool {
    template.local_volumes().any(|it| volumes.contains(&it.name_at(slot, node)))
        || volumes.iter().any(|it| it.starts_with('/') && mounts_host_path(template, it))
}

pub fn move_of<'a>(catalog: &'a Catalog, volume: &str) -> Option<&'a VolumeMove> {
    catalog.moves.iter().find(|it| it.is_under_way() && it.volumes.contains(volume))
}

pub fn refuse_if_moving(catalog: &Catalog, volume: &str) -> Result<()> {
    let set = catalog.standbys.of_volume(volume).filter(|it| !catalog.is_out_of_reach(it.home));
    if let Some(set) = set.filter(|it| it.stage == StandbyStage::Installing) {
        let node = catalog.node_name(set.home);
        refuse!("the standby copy of volume {volume} is being put in place on {node}; try again");
    }
    let Some(it) = move_of(catalog, volume) else { return Ok(()) };
    if it.restore.is_some() {
        refuse!(
            "volume {volume} is being restored; wait for that, or cancel it with `meshnode volume \
             restore {volume} --cancel`"
        );
    }
    refuse!(
        "volume {volume} is being moved to {}; wait for that, or cancel it with `meshnode volume \
         move {volume} --cancel`",
        catalog.node_name(it.to)
    )
}

/// The node with the volume's authoritative copy.
pub fn home_of(catalog: &Catalog, name: &str) -> Result<NodeId> {
    let volume = catalog.volume(name)?;
    let nodes = if volume.holders.is_empty() { &volume.copies } else { &volume.holders };
    if let Some(home) = volume.home.or(nodes.first().copied().filter(|_| nodes.len() == 1)) {
        return Ok(home);
    }
    let nodes = text::list(nodes.iter().map(|it| catalog.node_name(*it)));
    refuse!("{nodes} each have their own volume {name}")
}

/// The services with a live task on `node` that mounts one of `volumes`. The flag is set if that
/// task is a job, which must be left to finish.
pub fn tasks_using<'a>(
    catalog: &'a Catalog,
    volumes: &BTreeSet<String>,
    node: NodeId,
) -> Vec<(&'a Service, bool)> {
    let Some(node) = catalog.nodes.get(&node) else { return Vec::new() };
    let mut users = Vec::new();
    for service in catalog.services.values().map(|it| &**it) {
        let uses = |revision, slot| mounts_any(service.template(revision), slot, node, volumes);
        let is_job = service.settings.must_complete || service.is_scheduled();
        let tasks = service.tasks.values().filter(|it| {
            it.node == Some(node.id) && it.end.is_none() && uses(it.revision, it.slot)
        });
        let mut one_offs = service.one_offs.values();
        let has_one_off = one_offs.any(|it| it.node == node.id && uses(it.revision, it.slot));
        let must_finish = tasks.map(|it| is_job && it.intent != Intent::Stop);
        users.extend(must_finish.chain(has_one_off.then_some(true)).max().map(|it| (service, it)));
    }
    users
}
