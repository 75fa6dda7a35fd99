//! Assigning supervisors to nodes, and reassigning them when a node changes.

use std::collections::BTreeMap;

use super::{Write, moves, one_offs};
use crate::{
    catalog::Catalog,
    ids::{NodeId, ServiceId, mix},
    model::{Node, Presence, Supervisor},
};

/// How many services each eligible node supervises.
pub struct SupervisorCounts(BTreeMap<NodeId, usize>);

impl SupervisorCounts {
    pub fn assign(&mut self, service: ServiceId) -> Supervisor {
        let idlest =
            self.0.iter_mut().min_by_key(|(node, count)| (**count, mix(&[service.0, node.0])));
        let node = idlest.map_or(NodeId::default(), |(node, count)| {
            *count += 1;
            *node
        });
        Supervisor { node, epoch: 1 }
    }
}

pub fn counts(catalog: &Catalog) -> SupervisorCounts {
    let rank = |node: &Node| (node.is_lost(), node.draining, !node.is_available());
    let best = catalog.nodes.values().map(|node| rank(node)).min();
    let eligible = catalog.nodes.values().filter(|node| Some(rank(node)) == best);
    let mut counts = BTreeMap::from_iter(eligible.map(|node| (node.id, 0)));
    for service in catalog.services.values() {
        counts.entry(service.supervisor.node).and_modify(|count| *count += 1);
    }
    SupervisorCounts(counts)
}

/// Reassigns the supervisors of lost and drained nodes, and invalidates every plan that assumed the
/// old state of `node`.
pub fn follow_node(write: &mut Write, node: NodeId, restarted: bool) {
    one_offs::end_if_node_gone(write, node);
    moves::abort_if_down(write, node, restarted);
    let mut counts = counts(&write.catalog);
    for (id, service) in write.catalog.services.clone() {
        let Supervisor { node: current, epoch } = service.supervisor;
        // A host that shuts down stops its daemon before its primary, which must then be replaced.
        let is_needed_at_once = service.replication.is_some();
        let unfit = write.catalog.nodes.get(&current).is_none_or(|it| {
            let is_leaving = it.draining || it.shutdown.is_some();
            it.is_lost() || is_leaving || is_needed_at_once && it.presence == Presence::Away
        });
        let successor = if unfit && !counts.0.contains_key(&current) {
            Some(counts.assign(id).node)
        } else {
            (restarted && current == node).then_some(current)
        };
        if let Some(node) = successor {
            write.edit(id, |service| service.supervisor = Supervisor { node, epoch: epoch + 1 });
        } else if service.tasks.values().any(|task| task.node == Some(node)) {
            write.edit(id, |_| {});
        }
    }
}
