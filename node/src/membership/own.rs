//! This node's own membership, from its start to its stop or its removal.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::{Result, bail};
use futures::future::OptionFuture;
use mesh_core::{
    catalog::{Catalog, Command, NodeCommand, Rejection, state},
    health::{self, Health},
    ids::Index,
    membership::{fencing_delay, quiet_period},
    model::{Node, Presence, Profile},
};
use mesh_wire::peer::Refusal;
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{comeback, join::COPIED_DATA_DIR};
use crate::{
    catalog::{
        Replica, WriteError, proposal,
        store::{Store, key},
    },
    net::{Alive, Net},
};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(3);
/// A stop must not hang when there is no quorum.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

pub const STATES: [&str; 3] = ["alive", "suspect", "lost"];

/// This node as a member of its mesh.
pub struct Membership {
    pub profile: Profile,
    /// Notify this to restart the daemon from its store. Its tasks keep running.
    pub restart: Notify,
    pub(super) store: Store,
    pub(super) net: Arc<Net>,
    pub(super) replica: Arc<Replica>,
    alive: Alive,
    /// The node's own catalog may never record its removal, as the leader stops talking to it.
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

    pub fn health_of(&self, catalog: &Catalog, node: &Node) -> Health {
        let [alive, ..] = STATES;
        health::of_node(catalog, node, self.state_of(node) == alive, mesh_os::clock::wall())
    }

    pub fn is_removed(&self, node: &Node) -> bool {
        node.id == self.net.me && self.is_removed.load(Ordering::Relaxed)
    }

    /// Records this start in the catalog. The agent and the supervisors wait for that, since only
    /// then is this node's copy known to be current.
    ///
    /// A node that has just joined is already recorded, at `joined_at`.
    pub async fn register(&self, joined_at: Option<Index>) -> Result<()> {
        let joined = OptionFuture::from(joined_at.map(|index| self.replica.reach(index))).await;
        let record = joined.and_then(|catalog| catalog.nodes.get(&self.net.me).cloned());
        if record.is_none_or(|it| it.profile != self.profile) {
            self.replica.reach(self.write_profile().await?).await;
        }
        self.replica.registered.send_replace(true);
        self.warn_of_former_node();
        Ok(())
    }

    async fn write_profile(&self) -> Result<Index> {
        let mut warned = false;
        loop {
            let register = Command::Node(self.net.me, NodeCommand::Register(self.profile.clone()));
            match self.replica.write(register).await {
                Ok(receipt) => return Ok(receipt.index),
                Err(WriteError::Rejected(Rejection::NotFound(_))) => sleep(SURVEY_INTERVAL).await,
                Err(WriteError::Rejected(rejection)) => {
                    bail!("the mesh refused this node: {rejection}")
                }
                Err(_) if std::mem::replace(&mut warned, true) => {}
                Err(_) => {
                    let missing = mesh_core::text::list(self.replica.missing_voters());
                    tracing::warn!(
                        "waiting for a quorum (missing: {missing}); running tasks are not \
                         affected. If those nodes have new addresses, restart with --join and one \
                         of them"
                    );
                }
            }
        }
    }

    /// Call after registering. Until this is done, each restart waits out the old address's lease.
    pub async fn forget_old_address(&self) {
        if !matches!(self.store.get(key::HAS_MOVED), Ok(Some(true))) {
            return;
        }
        let delay = self.replica.catalog().nodes.get(&self.net.me).map(|it| fencing_delay(it));
        sleep(delay.unwrap_or_default() * 2).await;
        let _ = self.store.write(|writer| writer.put(key::HAS_MOVED, &false)).await;
    }

    fn warn_of_former_node(&self) {
        let catalog = self.replica.catalog();
        let is_former = |node: &&Arc<Node>| {
            state::successor_of(&catalog, node).is_some_and(|it| it.id == self.net.me)
                && !state::is_awaited(&catalog, node.id)
        };
        if let Some(former) = catalog.nodes.values().find(is_former) {
            tracing::warn!(
                "this host was node {0} before; run `meshnode node rm {0}` to take over that \
                 node's labels, volumes and tasks",
                former.id
            );
        }
    }

    /// While no leader is heard, asks peers for the members: the leader may have joined while this
    /// node was away, and would be refused as a stranger. Also asks the `seeds` of `--join`,
    /// because all members may have new addresses.
    pub async fn look_for_leader(&self, seeds: &[String]) {
        let mut pause = SURVEY_INTERVAL;
        loop {
            sleep(pause).await;
            let beat = *self.replica.last_beat.lock();
            let silence = match self.replica.leads_a_quorum() {
                true => Some(Duration::ZERO),
                false => beat.map(|(_, at)| mesh_os::clock::monotonic().since(at)),
            };
            // In a larger mesh, a new leader takes longer to reach every node.
            let interval = SURVEY_INTERVAL + quiet_period(self.net.size()) * 4;
            let patience = SURVEY_INTERVAL + interval;
            let time_left = silence.filter(|it| *it < patience).map(|it| patience - it);
            if time_left.is_none() && self.net.size() > 1 {
                comeback::survey(&self.net, seeds, SURVEY_TIMEOUT).await;
            }
            pause = time_left.unwrap_or(interval);
        }
    }

    /// Fails once another host has started under this node's key. The mesh follows the later start.
    pub async fn until_copied(&self) -> Result<Infallible> {
        let _ = self.replica.registered.subscribe().wait_for(|it| *it).await;
        let mut changes = self.net.members_changed();
        loop {
            let recorded = self.net.roster().members.get(&self.net.me).map(|it| it.address);
            if let Some(other) = recorded.filter(|it| *it != self.net.address) {
                bail!("a node with this key has started at {other}, {COPIED_DATA_DIR}");
            }
            changes.changed().await?;
        }
    }

    pub async fn until_removed(&self) {
        let (mut dismissal, mut catalogs) = (self.net.dismissal(), self.replica.subscribe());
        // A peer may have answered while the daemon was starting, and that is signalled only once.
        if dismissal.borrow().is_some() {
            dismissal.mark_changed();
        }
        while !self.replica.catalog().revoked.contains(&self.net.me) {
            tokio::select! {
                _ = catalogs.changed() => {}
                _ = dismissal.changed() => match dismissal.borrow().clone() {
                    Some(Refusal::Removed) => break,
                    _ => tracing::error!(
                        "the mesh was recovered without this node, whose tasks keep running; to \
                         rejoin, restart with --join and the token"
                    ),
                },
            }
        }
        self.is_removed.store(true, Ordering::Relaxed);
    }

    /// Records that this stop is deliberate, which gives the node longer before it is lost.
    pub async fn announce_stop(&self) {
        let leave =
            Command::Node(self.net.me, NodeCommand::Leave { generation: self.profile.generation });
        let _ = self.replica.submit(&proposal(leave), Instant::now() + LEAVE_TIMEOUT).await;
    }
}
