//! When a node counts as lost, fenced or back.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use crate::{
    catalog::{Catalog, NodeCommand},
    ids::{Index, NodeId},
    model::{Node, NodeRemoval, Presence},
    routes::gateway_port,
    time::Timestamp,
};

/// How long a daemon that stopped cleanly may stay away, so that an upgrade reschedules nothing.
pub const RESTART_GRACE: Duration = Duration::from_secs(60);
/// When over a third of the nodes fall silent together, the network is the likelier cause.
const MASS_LOSS_FACTOR: u32 = 3;
/// A node that gossips but does not answer the leader, such as one with a failed store, cannot be
/// given work. It is declared lost too, much later.
const GOSSIP_ONLY_FACTOR: u32 = 12;
const PROBE_INTERVAL: Duration = Duration::from_millis(500);

/// The failure timeout for a node whose host refuses connections to both its daemon and its
/// gateway. It leaves init enough time to restart a daemon.
fn timeout_if_refused(node: &Node) -> Duration {
    let timeout = node.profile.failure_timeout;
    (timeout / 2).max(Duration::from_secs(2)).min(timeout)
}

/// How long after recording a loss the leader waits before it assumes that the node's singletons
/// have stopped. The margin covers clock drift, and the kill itself.
pub fn fencing_delay(node: &Node) -> Duration {
    node.lease + node.lease / 10 + Duration::from_millis(500)
}

/// What the leader knows of its peers, on its own monotonic clock.
pub struct Observations<'a> {
    pub me: NodeId,
    pub now: Timestamp,
    /// When each last answered the leader.
    pub heard: &'a BTreeMap<NodeId, Timestamp>,
    /// The nodes that gossip reports alive.
    pub vouched_for: &'a BTreeSet<NodeId>,
}

/// Connections to try. Silence may be the network's fault, but a refusal comes from the host.
#[derive(Debug, PartialEq)]
pub struct Probe {
    pub node: NodeId,
    pub daemon: SocketAddr,
    /// The gateway survives a daemon crash, as the tasks do.
    pub gateway: SocketAddr,
}

/// One leader's timers, valid while it keeps a quorum and is not stalled. A new leader restarts
/// them all, so that no node is lost for a silence that this leader did not observe.
pub struct FailureDetector {
    since: Timestamp,
    /// The last leader, and when its heartbeats stopped.
    predecessor: Option<(NodeId, Timestamp)>,
    /// Each node's `changed_at`, and when that value was first seen.
    observed: BTreeMap<NodeId, (Index, Timestamp)>,
    last_loss: Option<Timestamp>,
    last_probed: BTreeMap<NodeId, Timestamp>,
    /// The nodes that refused a probe since the last review.
    refused: BTreeSet<NodeId>,
}

impl FailureDetector {
    pub fn new(now: Timestamp, predecessor: Option<(NodeId, Timestamp)>) -> Self {
        let (observed, last_probed, refused) = Default::default();
        Self { since: now, predecessor, observed, last_loss: None, last_probed, refused }
    }

    /// Probes the nodes that a refusal would mark as lost ahead of their timeout.
    pub fn probes(&mut self, catalog: &Catalog, seen: &Observations) -> Vec<Probe> {
        self.last_probed.retain(|_, at| seen.now.since(*at) < PROBE_INTERVAL);
        let is_due = |node: &Node| {
            let in_doubt = timeout_if_refused(node)..node.profile.failure_timeout;
            node.presence == Presence::Alive
                && self.observed.contains_key(&node.id)
                && !self.last_probed.contains_key(&node.id)
                && in_doubt.contains(&self.silence(node, seen))
        };
        let due: Vec<_> = catalog.nodes.values().filter(|it| is_due(it)).collect();
        let Some(port) = due.first().and_then(|_| gateway_port(catalog)) else { return Vec::new() };
        self.last_probed.extend(due.iter().map(|it| (it.id, seen.now)));
        let addresses = due.iter().map(|it| (it.id, it.profile.address));
        addresses
            .map(|(node, daemon)| Probe { node, daemon, gateway: (daemon.ip(), port).into() })
            .collect()
    }

    /// Records that both connections of a [`Probe`] were refused. Only the next review uses it.
    pub fn note_refusal(&mut self, node: NodeId) {
        self.refused.insert(node);
    }

    pub fn review(&mut self, catalog: &Catalog, seen: &Observations) -> Vec<(NodeId, NodeCommand)> {
        let now = seen.now;
        self.observed.retain(|id, _| catalog.nodes.contains_key(id));
        for node in catalog.nodes.values() {
            let observed = self.observed.entry(node.id).or_insert((node.changed_at, now));
            if observed.0 != node.changed_at {
                *observed = (node.changed_at, now);
            }
        }
        let mass_loss = self.is_mass_loss(catalog, seen, 2);
        // Declaring a node lost sooner needs an earlier check for a mass loss.
        if !self.refused.is_empty() && self.is_mass_loss(catalog, seen, 4) {
            self.refused.clear();
        }
        let mut findings = Vec::new();
        for node in catalog.nodes.values() {
            let (index, unchanged_since) = self.observed[&node.id];
            let finding = if node.is_lost() {
                let answers =
                    node.id == seen.me || seen.heard.get(&node.id) > Some(&unchanged_since);
                if answers && node.removal != Some(NodeRemoval::Forced) {
                    NodeCommand::Return { seen: index }
                } else if !node.is_fenced() && now.since(unchanged_since) >= fencing_delay(node) {
                    NodeCommand::Fence { seen: index }
                } else {
                    continue;
                }
            } else if self.is_overdue(node, seen, mass_loss) {
                self.last_loss = Some(now);
                NodeCommand::Lose { seen: index }
            } else {
                continue;
            };
            findings.push((node.id, finding));
        }
        self.refused.clear();
        findings
    }

    /// Whether the next review can wait, because no node is near a timeout. Call after a review.
    pub fn has_heard_all(&self, catalog: &Catalog, seen: &Observations) -> bool {
        let is_heard = |node: &Node| self.silence(node, seen) < node.profile.failure_timeout / 5;
        catalog.nodes.values().all(|node| !node.is_lost() && is_heard(node))
    }

    fn silence(&self, node: &Node, seen: &Observations) -> Duration {
        if node.id == seen.me {
            return Duration::ZERO;
        }
        let (_, unchanged_since) = self.observed[&node.id];
        let listening_since = match self.predecessor {
            Some((id, last_beat)) if id == node.id && unchanged_since <= self.since => last_beat,
            _ => unchanged_since,
        };
        let heard = seen.heard.get(&node.id).copied();
        seen.now.since(heard.unwrap_or_default().max(listening_since))
    }

    /// A node counts once it has been silent for its timeout divided by `divisor`.
    fn is_mass_loss(&self, catalog: &Catalog, seen: &Observations, divisor: u32) -> bool {
        // A node lost under an earlier leader, or long ago, is not part of the current failure.
        let lately_lost = |node: &Node| {
            let (_, since) = self.observed[&node.id];
            since > self.since && seen.now.since(since) < node.profile.failure_timeout * 2
        };
        let (mut gone, mut all) = (0, 0);
        for node in catalog.nodes.values().filter(|node| !node.is_lost() || lately_lost(node)) {
            let silent = self.silence(node, seen) >= node.profile.failure_timeout / divisor;
            gone += usize::from(node.is_lost() || silent);
            all += 1;
        }
        gone > 1 && gone * 3 > all
    }

    fn is_overdue(&self, node: &Node, seen: &Observations, mass_loss: bool) -> bool {
        let timeout = node.profile.failure_timeout;
        let mut limit = timeout;
        if seen.vouched_for.contains(&node.id) {
            limit = timeout * GOSSIP_ONLY_FACTOR;
        } else if mass_loss {
            limit = timeout * MASS_LOSS_FACTOR;
        } else if self.refused.contains(&node.id) {
            limit = timeout_if_refused(node);
        }
        if node.presence == Presence::Away {
            limit = limit.max(RESTART_GRACE);
        }
        // One at a time, so work is rescheduled gradually and a healed network spares the rest.
        let too_soon = mass_loss && self.last_loss.is_some_and(|at| seen.now.since(at) < timeout);
        !too_soon && self.silence(node, seen) >= limit
    }
}
