//! This node's own membership, from its start to its stop or its removal.

use std::{
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::{Result, bail};
use futures::future::OptionFuture;
use mesh_core::{
    catalog::{Command, NodeCommand, Rejection},
    ids::Index,
    model::Node,
    steward::{fencing_delay, quiet_period},
};
use mesh_wire::peer::Refusal;
use tokio::time::{Instant, sleep};

use super::{Membership, comeback};
use crate::catalog::{WriteError, proposal, store::key};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
const SURVEY_TIMEOUT: Duration = Duration::from_secs(3);
/// A stop must not hang for want of a quorum.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

impl Membership {
    /// Records this start in the catalog. The agent and the supervisors wait for that, since only
    /// then is this node's copy known to be current.
    ///
    /// A node that has just joined was recorded by that, at `joined_at`.
    pub async fn register(&self, joined_at: Option<Index>) -> Result<()> {
        let joined = OptionFuture::from(joined_at.map(|index| self.replica.reach(index))).await;
        let record = joined.and_then(|catalog| catalog.nodes.get(&self.net.me).cloned());
        if record.is_none_or(|it| it.profile != self.profile) {
            self.replica.reach(self.write_profile().await?).await;
        }
        self.replica.registered.send_replace(true);
        self.mention_former_self();
        Ok(())
    }

    async fn write_profile(&self) -> Result<Index> {
        let mut warned = false;
        loop {
            match self
                .replica
                .write(Command::Node(self.net.me, NodeCommand::Register(self.profile.clone())))
                .await
            {
                Ok(receipt) => return Ok(receipt.index),
                Err(WriteError::Rejected(Rejection::NotFound(_))) => sleep(SURVEY_INTERVAL).await,
                Err(WriteError::Rejected(rejection)) => {
                    bail!("the mesh refused this node: {rejection}")
                }
                Err(_) if std::mem::replace(&mut warned, true) => {}
                Err(_) => {
                    let missing = mesh_core::text::list(self.replica.missing_voters());
                    tracing::warn!(
                        "waiting for a quorum (missing: {missing}); running tasks go on. If those \
                         nodes have moved, restart with --join and a new address"
                    );
                }
            }
        }
    }

    /// For a node that has registered. Until then, a restart waits for its former lease all over again.
    pub async fn forget_move(&self) {
        if !matches!(self.store.get(key::HAS_MOVED), Ok(Some(true))) {
            return;
        }
        let delay = self.replica.catalog().nodes.get(&self.net.me).map(|it| fencing_delay(it));
        sleep(delay.unwrap_or_default() * 2).await;
        let _ = self.store.write(|writer| writer.put(key::HAS_MOVED, &false)).await;
    }

    fn mention_former_self(&self) {
        let catalog = self.replica.catalog();
        let is_former =
            |node: &&Arc<Node>| catalog.successor_of(node).is_some_and(|it| it.id == self.net.me);
        if let Some(former) = catalog.nodes.values().find(is_former) {
            tracing::warn!(
                "this host was node {0} before; `meshnode node rm {0}` hands over that node's labels, \
                 volumes and tasks",
                former.id
            );
        }
    }

    /// While no leader is heard, asks peers who the members are: the leader may be a node that
    /// joined while this one was away, and would be turned away as no member. It asks the `seeds` of
    /// `--join` too, as the members may all have moved.
    pub async fn look_for_leader(&self, seeds: &[String]) {
        let mut pause = SURVEY_INTERVAL;
        loop {
            sleep(pause).await;
            let beat = *self.replica.last_beat.lock();
            let silence = match self.replica.leads_a_quorum() {
                true => Some(Duration::ZERO),
                false => beat.map(|(_, at)| mesh_os::clock::monotonic().since(at)),
            };
            // A new leader takes the longer to reach every node, the more there are.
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
                bail!(
                    "a node with this key has started at {other}, so one data directory is a copy of the \
                     other. Stop that node and start this one again; or end this host's tasks with \
                     `meshnode stop-tasks`, and start from an empty directory, with --join"
                );
            }
            changes.changed().await?;
        }
    }

    pub async fn until_removed(&self) {
        let (mut dismissal, mut catalogs) = (self.net.dismissal(), self.replica.subscribe());
        // A peer may have answered while the daemon was still starting, and is not heard twice.
        if dismissal.borrow().is_some() {
            dismissal.mark_changed();
        }
        while !self.replica.catalog().revoked.contains(&self.net.me) {
            tokio::select! {
                _ = catalogs.changed() => {}
                _ = dismissal.changed() => match dismissal.borrow().clone() {
                    Some(Refusal::Removed) => break,
                    _ => tracing::error!(
                        "the mesh was recovered without this node, whose tasks go on; to join it \
                         again, restart with --join and the token"
                    ),
                },
            }
        }
        self.is_removed.store(true, Ordering::Relaxed);
    }

    /// Says that this stop is deliberate, which earns a longer grace before the node is lost.
    pub async fn announce_stop(&self) {
        let leave =
            Command::Node(self.net.me, NodeCommand::Leave { generation: self.profile.generation });
        let _ = self.replica.submit(&proposal(leave), Instant::now() + LEAVE_TIMEOUT).await;
    }
}
