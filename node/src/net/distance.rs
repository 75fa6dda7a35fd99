//! Round-trip times to the other nodes, so that LAN timeouts also work across continents.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use mesh_core::ids::NodeId;

/// A slower round trip means overload or a fault, not distance.
const LONGEST: Duration = Duration::from_secs(1);
const REMEMBERED_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct RoundTrips {
    by_node: HashMap<NodeId, (Duration, Instant)>,
    pub longest: Duration,
}

impl RoundTrips {
    /// An estimate falls at once and rises slowly, since a busy node also answers late.
    pub fn record(&mut self, node: NodeId, sample: Duration) {
        let before = self.by_node.get(&node).map(|(estimate, _)| *estimate);
        let ceiling =
            before.map_or(LONGEST, |it| (it * 9 / 8 + Duration::from_millis(1)).min(LONGEST));
        self.by_node.insert(node, (sample.min(ceiling), Instant::now()));
        self.by_node.retain(|_, (_, at)| at.elapsed() < REMEMBERED_FOR);
        self.longest =
            self.by_node.values().map(|(estimate, _)| *estimate).max().unwrap_or_default();
    }
}
