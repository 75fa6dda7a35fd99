//! How a large mesh limits the messages and connections that failure detection needs.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    ids::{NodeId, mix},
    time::{Timestamp, millis},
};

/// The leader's total heartbeat rate to non-voters, while nothing changes.
const HEARTBEATS_A_SECOND: u32 = 100;
/// Up to this many nodes, every node can keep a connection to every other.
const SMALL_MESH: usize = 32;
const GOSSIP_GROUPS: u64 = 16;
const LONGEST_BATCHING_DELAY: Duration = Duration::from_millis(250);

/// The longest that a non-voter goes without a heartbeat, on top of Raft's own interval.
pub fn quiet_period(nodes: usize) -> Duration {
    Duration::from_secs(nodes as u64) / HEARTBEATS_A_SECOND
}

/// For a node that answered a heartbeat at `last`, and that gossip reports alive. Each node has its
/// own offset in the period, so that heartbeats are spread evenly.
pub fn is_heartbeat_due(node: NodeId, nodes: usize, last: Timestamp, now: Timestamp) -> bool {
    let period = millis(quiet_period(nodes)).max(1);
    let round = |at: Timestamp| (at.0 + mix(&[node.0]) % period) / period;
    round(last) != round(now)
}

pub fn is_large(nodes: usize) -> bool {
    nodes > SMALL_MESH
}

/// How long the leader batches joins. Each log entry costs every node a write.
pub fn batching_delay(nodes: usize) -> Option<Duration> {
    is_large(nodes).then(|| Duration::from_millis(nodes as u64).min(LONGEST_BATCHING_DELAY))
}

/// SWIM talks to every member in turn, which would need a connection to each. So nodes are split
/// into groups. A node connects within its group, and to one relay (a hop) in each other group.
#[derive(Default)]
pub struct GossipHops(BTreeMap<u64, NodeId>);

impl GossipHops {
    /// The node that forwards packets from `me` to `to`. It stays the same while it is `alive`.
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
