//! How a large mesh keeps down the messages and connections that liveness takes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    ids::{NodeId, mix},
    time::{Timestamp, millis},
};

/// What the leader spends on the nodes that do not vote, while nothing changes.
const HEARTBEATS_A_SECOND: u32 = 100;
/// Up to this many nodes, each may as well have a connection to every other.
const SMALL_MESH: usize = 32;
const GOSSIP_GROUPS: u64 = 16;
const LONGEST_BATCHING_DELAY: Duration = Duration::from_millis(250);

/// The longest that a node which does not vote goes without a heartbeat, beyond Raft's own interval.
pub fn quiet_period(nodes: usize) -> Duration {
    Duration::from_secs(nodes as u64) / HEARTBEATS_A_SECOND
}

/// For a node that answered a heartbeat at `last`, and that gossip vouches for. Each has its own time
/// in the period, so that they are evenly spread.
pub fn is_heartbeat_due(node: NodeId, nodes: usize, last: Timestamp, now: Timestamp) -> bool {
    let period = millis(quiet_period(nodes)).max(1);
    let round = |at: Timestamp| (at.0 + mix(&[node.0]) % period) / period;
    round(last) != round(now)
}

pub fn is_large(nodes: usize) -> bool {
    nodes > SMALL_MESH
}

/// How long the leader lets joins gather. Each entry of the log costs every node a write.
pub fn batching_delay(nodes: usize) -> Option<Duration> {
    is_large(nodes).then(|| Duration::from_millis(nodes as u64).min(LONGEST_BATCHING_DELAY))
}

/// SWIM talks to every member in turn, and each would take a connection. So the nodes fall into groups,
/// and each has connections within its own, and to one node of every other: its hop there.
#[derive(Default)]
pub struct GossipHops(BTreeMap<u64, NodeId>);

impl GossipHops {
    /// The node that is to send a packet on from `me` to `to`. It stays the same while it is `alive`.
    pub fn choose(&mut self, me: NodeId, to: NodeId, alive: &BTreeSet<NodeId>) -> Option<NodeId> {
        let group = |node: NodeId| node.0 % GOSSIP_GROUPS;
        if !is_large(alive.len()) || group(me) == group(to) {
            return None;
        }
        let hop =
            self.0.get(&group(to)).copied().filter(|it| alive.contains(it)).or_else(|| {
                let hops = alive.iter().copied().filter(|it| group(*it) == group(to));
                hops.min_by_key(|it| mix(&[me.0, it.0]))
            })?;
        self.0.insert(group(to), hop);
        (hop != to).then_some(hop)
    }
}
