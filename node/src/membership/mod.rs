//! Who is in the mesh, and who is alive.

pub mod comeback;
pub mod gossip;
pub mod join;
mod own;
mod recovery;
pub mod steward;
mod suspicions;

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use mesh_core::model::{Node, Presence, Profile};
use tokio::sync::Notify;

use crate::{
    catalog::{Replica, store::Store},
    net::{Alive, Net},
};

pub const STATES: [&str; 3] = ["alive", "suspect", "lost"];

/// This node as a member of its mesh.
pub struct Membership {
    pub profile: Profile,
    /// Has the daemon start afresh from its store. Its tasks run on meanwhile.
    pub restart: Notify,
    store: Store,
    net: Arc<Net>,
    replica: Arc<Replica>,
    alive: Alive,
    /// Its own catalog may never hear of that, as the leader stops talking to it.
    is_removed: AtomicBool,
}

impl Membership {
    pub fn new(
        profile: Profile,
        store: Store,
        net: Arc<Net>,
        replica: Arc<Replica>,
        alive: Alive,
    ) -> Self {
        let (restart, is_removed) = Default::default();
        Self { profile, restart, store, net, replica, alive, is_removed }
    }

    /// One of [`STATES`], as this node sees it.
    pub fn state_of(&self, node: &Node) -> &'static str {
        let [alive, suspect, lost] = STATES;
        match node.presence {
            Presence::Lost { .. } => lost,
            Presence::Alive if node.id == self.net.me || self.alive.borrow().contains(&node.id) => {
                alive
            }
            _ => suspect,
        }
    }

    pub fn is_removed(&self, node: &Node) -> bool {
        node.id == self.net.me && self.is_removed.load(Ordering::Relaxed)
    }
}
