//! This node's own membership, from its start to its stop or its removal.

use std::{path::Path, sync::atomic::Ordering, time::Duration};

use anyhow::{Result, bail};
use mesh_core::catalog::{Command, NodeCommand, Rejection};
use mesh_wire::peer::{Refusal, Survey};
use rand::seq::IndexedRandom;
use tokio::time::{Instant, sleep};

use super::Membership;
use crate::catalog::{WriteError, proposal};

const SURVEY_INTERVAL: Duration = Duration::from_secs(1);
/// A stop must not hang for want of a quorum.
const LEAVE_TIMEOUT: Duration = Duration::from_secs(1);

impl Membership {
    /// Records this start in the catalog. The agent and the supervisors wait for that, since only
    /// then is this node's copy known to be current.
    pub async fn register(&self) -> Result<()> {
        let mut warned = false;
        loop {
            match self
                .replica
                .write(Command::Node(self.net.me, NodeCommand::Register(self.profile.clone())))
                .await
            {
                Ok(receipt) => {
                    self.replica.reach(receipt.index).await;
                    self.replica.registered.send_replace(true);
                    return Ok(());
                }
                Err(WriteError::Rejected(Rejection::NotFound(_))) => sleep(SURVEY_INTERVAL).await,
                Err(WriteError::Rejected(rejection)) => {
                    bail!("the mesh refused this node: {rejection}")
                }
                Err(_) if std::mem::replace(&mut warned, true) => {}
                Err(_) => {
                    let missing = mesh_core::text::list(self.replica.missing_voters());
                    tracing::warn!(
                        "waiting for a quorum (missing: {missing}); running tasks go on"
                    );
                }
            }
        }
    }

    /// While no leader is heard, asks peers who the members are: the leader may be a node that
    /// joined while this one was away, and would be turned away as no member.
    pub async fn look_for_leader(&self) {
        loop {
            sleep(SURVEY_INTERVAL).await;
            let beat = *self.replica.last_beat.lock();
            let is_led = beat
                .is_some_and(|(_, at)| mesh_os::clock::monotonic().since(at) < SURVEY_INTERVAL * 2);
            let peer = self
                .net
                .peers()
                .choose(&mut rand::rng())
                .copied()
                .filter(|_| !is_led && !self.replica.leads_a_quorum());
            if let Some(peer) = peer
                && let Ok(surveyed) = self.net.call(peer, Survey {}, SURVEY_INTERVAL).await
            {
                self.net.learn(surveyed.roster);
            }
        }
    }

    /// `store` is named to an operator whose mesh was recovered without this node.
    pub async fn until_removed(&self, store: &Path) {
        let (mut dismissal, mut catalogs) = (self.net.dismissal(), self.replica.subscribe());
        while !self.replica.catalog().revoked.contains(&self.net.me) {
            tokio::select! {
                _ = catalogs.changed() => {}
                _ = dismissal.changed() => match dismissal.borrow().clone() {
                    Some(Refusal::Removed) => break,
                    _ => tracing::error!(
                        "the mesh was recovered without this node, whose tasks go on; to join it \
                         again, move {} away and start with --join",
                        store.display()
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
