//! Finding the least loaded nodes without visiting them all.
//!
//! Ranking every node for every task would take nodes × tasks steps. But nodes with no tie to
//! a task differ only in their load, so they wait in queues, and only the heads are ranked. The
//! queues are filled lazily from the catalog's index.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    sync::Arc,
};

use mesh_core::{
    catalog::{Catalog, Claims, Grouping, NodeIndex},
    ids::{NodeId, RevisionNo, ServiceId, mix},
    model::{Attribute, Node},
};

use crate::Draft;

/// How many nodes join the queues at once. Tie breaks apply only within a batch.
const BATCH: usize = 64;

pub struct NodeQueues<'a> {
    loads: Loads<'a>,
    rankings: BTreeMap<RevisionNo, Ranking>,
}

/// Ordered so that the best node is the smallest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeLoad {
    pub misses_files: bool,
    /// The slots that are on the node, or being relocated to it.
    pub slots: u32,
    /// The tasks of other services.
    pub other_tasks: u32,
    /// Supervisors that plan at the same moment must not all pick the same node.
    pub tie_break: u64,
    pub id: NodeId,
}

struct Loads<'a> {
    catalog: &'a Catalog,
    index: Arc<NodeIndex>,
    service: ServiceId,
    equipped: BTreeSet<NodeId>,
    /// What the service uses on each node, according to the catalog.
    recorded: Claims,
    slots: BTreeMap<NodeId, u32>,
}

/// The queues for the tasks of one revision.
struct Ranking {
    /// The nodes, grouped by the attributes that the revision spreads over.
    grouping: Arc<Grouping>,
    /// How many slots each value of those attributes has.
    slots: Vec<u32>,
    /// One for each group.
    queues: Vec<Queue>,
    queued: BTreeSet<NodeId>,
    /// The next node in the index, with its task count.
    next: Option<(u32, NodeId)>,
}

struct Queue {
    /// A node is pushed again whenever its load changes.
    loads: BinaryHeap<Reverse<NodeLoad>>,
    /// How many of the group's nodes have not been queued yet.
    absent: usize,
}

impl Loads<'_> {
    fn of(&self, id: NodeId) -> NodeLoad {
        let own_tasks = self.recorded.get(&id).map_or(0, |it| it.tasks);
        self.with_tasks(id, self.catalog.ledger().tasks_on(id) - own_tasks)
    }

    fn with_tasks(&self, id: NodeId, other_tasks: u32) -> NodeLoad {
        NodeLoad {
            misses_files: !self.equipped.is_empty() && !self.equipped.contains(&id),
            slots: self.slots_on(id),
            other_tasks,
            tie_break: mix(&[self.service.0, id.0]),
            id,
        }
    }

    fn slots_on(&self, id: NodeId) -> u32 {
        self.slots.get(&id).copied().unwrap_or(0)
    }

    fn next(&self, last: Option<(u32, NodeId)>) -> Option<(u32, NodeId)> {
        self.index.next(last, mix(&[self.service.0]).into())
    }
}

impl Ranking {
    fn new(loads: &Loads, attributes: &[Attribute]) -> Self {
        let grouping = loads.catalog.grouping(attributes);
        let queues =
            grouping.groups.iter().map(|it| Queue { loads: BinaryHeap::new(), absent: it.size });
        let (slots, queues) = (vec![0; grouping.values], queues.collect());
        let mut ranking =
            Self { grouping, slots, queues, queued: BTreeSet::new(), next: loads.next(None) };
        // The index already has all other nodes in the right order.
        let known = loads.slots.keys().chain(loads.recorded.keys()).chain(&loads.equipped);
        for &id in BTreeSet::from_iter(known) {
            ranking.enqueue(loads.of(id), loads.slots_on(id) as i32);
        }
        ranking
    }

    fn enqueue(&mut self, load: NodeLoad, more_slots: i32) {
        let Some(&group) = self.grouping.group_of.get(&load.id) else { return };
        let queue = &mut self.queues[group];
        queue.absent -= usize::from(self.queued.insert(load.id));
        queue.loads.push(Reverse(load));
        for &value in &self.grouping.groups[group].values {
            self.slots[value] = self.slots[value].saturating_add_signed(more_slots);
        }
    }

    fn crowding(&self, group: usize, current: Option<NodeId>) -> Vec<u32> {
        let Grouping { group_of, groups, .. } = &*self.grouping;
        let left =
            current.and_then(|it| group_of.get(&it)).map_or(&[][..], |it| &groups[*it].values);
        let values = groups[group].values.iter();
        values.map(|it| self.slots[*it] - u32::from(left.contains(it))).collect()
    }

    /// The best node of a group. Queues more nodes until no unqueued one could be better.
    fn head(&mut self, loads: &Loads, group: usize) -> Option<NodeLoad> {
        loop {
            let Queue { loads: queue, absent } = &self.queues[group];
            let head = queue.peek().map(|Reverse(it)| *it);
            let Some((tasks, _)) = self.next.filter(|_| *absent > 0) else { return head };
            let best_absent = (!loads.equipped.is_empty(), 0, tasks);
            if head.is_some_and(|it| (it.misses_files, it.slots, it.other_tasks) <= best_absent) {
                return head;
            }
            for _ in 0..BATCH {
                let Some((tasks, id)) = self.next else { break };
                if !self.queued.contains(&id) {
                    self.enqueue(loads.with_tasks(id, tasks), 0);
                }
                self.next = loads.next(self.next);
            }
        }
    }
}

impl<'a> NodeQueues<'a> {
    pub fn new(draft: &Draft<'a>) -> Self {
        let Draft { catalog, service, .. } = draft;
        let mut slots = BTreeMap::<NodeId, u32>::new();
        for node in draft.slots().filter_map(|slot| draft.destination(slot)) {
            *slots.entry(node).or_default() += 1;
        }
        let (index, recorded) = (catalog.node_index(), catalog.ledger().of(service.id));
        let (service, equipped) = (service.id, service.equipped.clone());
        let loads = Loads { catalog, index, service, equipped, recorded, slots };
        Self { loads, rankings: BTreeMap::new() }
    }

    pub fn load(&self, node: NodeId) -> NodeLoad {
        self.loads.of(node)
    }

    pub fn rank_for(&mut self, revision: RevisionNo, spread_over: &[Attribute]) {
        self.rankings.entry(revision).or_insert_with(|| Ranking::new(&self.loads, spread_over));
    }

    /// The best node of each of the least crowded groups, leaving out `special`. A node that does
    /// not fit is dropped for the rest of the wave, because free capacity only shrinks.
    pub fn heads(
        &mut self,
        revision: RevisionNo,
        special: &[NodeId],
        current: Option<NodeId>,
        fits: impl Fn(&Node) -> bool,
    ) -> Vec<NodeLoad> {
        let Some(ranking) = self.rankings.get_mut(&revision) else { return Vec::new() };
        let groups = (0..ranking.queues.len()).map(|it| (ranking.crowding(it, current), it));
        let (mut groups, mut heads) = (Vec::from_iter(groups), Vec::<NodeLoad>::new());
        groups.sort_unstable();
        for equals in groups.chunk_by(|a, b| a.0 == b.0) {
            if heads.iter().any(|it| !it.misses_files) {
                break;
            }
            for &(_, group) in equals {
                let mut set_aside = Vec::new();
                while let Some(head) = ranking.head(&self.loads, group) {
                    let queue = &mut ranking.queues[group].loads;
                    match head.slots == self.loads.slots_on(head.id) {
                        true if special.contains(&head.id) => set_aside.extend(queue.pop()),
                        true if fits(&self.loads.catalog.nodes[&head.id]) => {
                            heads.push(head);
                            break;
                        }
                        _ => drop(queue.pop()),
                    }
                }
                ranking.queues[group].loads.extend(set_aside);
            }
        }
        heads
    }

    /// For each attribute to spread over, how many slots are on nodes with the same value as
    /// `node`. The slot being placed, which is on `current`, is not counted.
    pub fn crowding(
        &self,
        revision: RevisionNo,
        node: NodeId,
        current: Option<NodeId>,
    ) -> Vec<u32> {
        let ranking = &self.rankings[&revision];
        ranking.crowding(ranking.grouping.group_of[&node], current)
    }

    pub fn relocate_slot(&mut self, from: Option<NodeId>, to: Option<NodeId>) {
        for (node, change) in [(from, -1), (to, 1)].into_iter().filter(|_| from != to) {
            let Some(node) = node else { continue };
            let slots = self.loads.slots.entry(node).or_default();
            *slots = slots.saturating_add_signed(change);
            let load = self.loads.of(node);
            self.rankings.values_mut().for_each(|it| it.enqueue(load, change));
        }
    }
}
