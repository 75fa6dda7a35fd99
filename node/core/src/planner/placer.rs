//! The nodes as one wave of placements finds and leaves them.
//!
//! Ranking every node for every task would cost their product. But nodes that hold nothing of a
//! task differ only in how full they are, so they wait in queues, and only the heads are ranked.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
};

use crate::{
    catalog::{Catalog, Claim, Claims},
    ids::{NodeId, RevisionNo, mix},
    model::{Attribute, Node, Service},
};

pub(super) struct Placer<'a> {
    /// In the order of their nodes' ids.
    pub loads: Vec<NodeLoad<'a>>,
    /// What the service takes up, with the placements so far.
    pub own: Claims,
    rankings: BTreeMap<RevisionNo, Ranking>,
}

/// Every wave makes one for each node, so it has only what ranks the node.
pub(super) struct NodeLoad<'a> {
    pub id: NodeId,
    pub node: &'a Node,
    /// The slots that are there, or moving there.
    pub slots: u32,
    /// Those of other services.
    pub other_tasks: u32,
    pub lacks_files: bool,
    /// Supervisors that plan at the same moment must not all pick the same node.
    pub tie_break: u64,
}

/// The nodes as the tasks of one revision see them.
struct Ranking {
    /// One for each attribute that it spreads over.
    spreads: Vec<Spread>,
    /// One for each combination of those attributes' values, and each node's among them.
    queues: Vec<BinaryHeap<Reverse<Place>>>,
    queue_of: Vec<usize>,
}

struct Spread {
    /// By node.
    group_of: Vec<usize>,
    /// By group.
    slots: Vec<u32>,
}

/// A node's rank when it joined a queue, and its position. It joins anew whenever that changes.
type Place = ((bool, u32, u32, u64), usize);

impl NodeLoad<'_> {
    fn place(&self, number: usize) -> Reverse<Place> {
        Reverse(((self.lacks_files, self.slots, self.other_tasks, self.tie_break), number))
    }
}

/// Numbers the distinct values, and says how many there are.
fn group<T: Ord>(values: impl Iterator<Item = T>) -> (Vec<usize>, usize) {
    let mut numbers = BTreeMap::new();
    let number = |value| {
        let next = numbers.len();
        *numbers.entry(value).or_insert(next)
    };
    (values.map(number).collect(), numbers.len())
}

/// Looks up counts by node. It has to be asked in the order that they come in, and so never searches.
fn in_step(counts: impl Iterator<Item = (NodeId, u32)>) -> impl FnMut(NodeId) -> u32 {
    let mut counts = counts.peekable();
    move |node| {
        while counts.next_if(|(it, _)| *it < node).is_some() {}
        counts.next_if(|(it, _)| *it == node).map_or(0, |(_, count)| count)
    }
}

impl Ranking {
    fn new(loads: &[NodeLoad], attributes: &[Attribute]) -> Self {
        let spread = |attribute: &Attribute| {
            let (group_of, count) = group(loads.iter().map(|load| attribute.of(load.node)));
            let mut slots = vec![0; count];
            loads.iter().zip(&group_of).for_each(|(load, group)| slots[*group] += load.slots);
            Spread { group_of, slots }
        };
        let spreads: Vec<_> = attributes.iter().map(spread).collect();
        let (queue_of, count) =
            spreads.iter().fold((vec![0; loads.len()], 1), |(so_far, _), it| {
                group(so_far.into_iter().zip(it.group_of.iter().copied()))
            });
        let mut queues = vec![Vec::new(); count];
        loads
            .iter()
            .enumerate()
            .for_each(|(number, load)| queues[queue_of[number]].push(load.place(number)));
        Self { spreads, queues: queues.into_iter().map(BinaryHeap::from).collect(), queue_of }
    }
}

impl<'a> Placer<'a> {
    /// `recorded` is the service as the catalog has it, and `draft` as the plan has so far.
    pub fn new(
        catalog: &'a Catalog,
        recorded: &'a Service,
        draft: &Service,
        destinations: impl Iterator<Item = NodeId>,
    ) -> Self {
        let mut slots = BTreeMap::<NodeId, u32>::new();
        destinations.for_each(|node| *slots.entry(node).or_default() += 1);
        let (ledger, before) = (catalog.ledger(), catalog.ledger().of(recorded.id));
        let tasks = |(node, claim): (&NodeId, &Claim)| (*node, claim.tasks);
        let mut all_tasks = in_step(ledger.totals().iter().map(tasks));
        let mut own_tasks = in_step(before.iter().map(tasks));
        let mut slots = in_step(slots.into_iter());
        let loads = catalog.nodes.iter().map(|(&id, node)| NodeLoad {
            id,
            node,
            slots: slots(id),
            other_tasks: all_tasks(id) - own_tasks(id),
            lacks_files: !draft.equipped.is_empty() && !draft.equipped.contains(&id),
            tie_break: mix(&[draft.id.0, id.0]),
        });
        Self {
            loads: loads.collect(),
            own: ledger.after(recorded, draft),
            rankings: BTreeMap::new(),
        }
    }

    pub fn position_of(&self, node: NodeId) -> Option<usize> {
        self.loads.binary_search_by_key(&node, |load| load.id).ok()
    }

    pub fn rank_for(&mut self, revision: RevisionNo, spread_over: &[Attribute]) {
        self.rankings.entry(revision).or_insert_with(|| Ranking::new(&self.loads, spread_over));
    }

    /// The best node of each queue, of those that are not `special`. One that `fits` no more is
    /// dropped for the rest of the wave, in which room only shrinks.
    pub fn heads(
        &mut self,
        revision: RevisionNo,
        special: &[usize],
        mut fits: impl FnMut(&Node, &Claims) -> bool,
    ) -> Vec<usize> {
        let queues = self.rankings.get_mut(&revision).into_iter().flat_map(|it| &mut it.queues);
        let head = |queue: &mut BinaryHeap<Reverse<Place>>| {
            let (mut set_aside, mut head) = (Vec::new(), None);
            while let (None, Some(&place @ Reverse((_, number)))) = (head, queue.peek()) {
                let load = &self.loads[number];
                match place == load.place(number) {
                    true if special.contains(&number) => set_aside.extend(queue.pop()),
                    true if fits(load.node, &self.own) => head = Some(number),
                    _ => drop(queue.pop()),
                }
            }
            queue.extend(set_aside);
            head
        };
        queues.filter_map(head).collect()
    }

    /// For each attribute to spread over, the slots on the nodes like the one at `position`, but for the one at `current`.
    pub fn crowding(
        &self,
        revision: RevisionNo,
        position: usize,
        current: Option<usize>,
    ) -> Vec<u32> {
        let slots = |Spread { group_of, slots }: &Spread| {
            slots[group_of[position]]
                - u32::from(current.is_some_and(|it| group_of[it] == group_of[position]))
        };
        self.rankings[&revision].spreads.iter().map(slots).collect()
    }

    pub fn move_slot(&mut self, from: Option<NodeId>, to: Option<NodeId>) {
        for (node, change) in [(from, -1), (to, 1)].into_iter().filter(|_| from != to) {
            let Some(number) = node.and_then(|node| self.position_of(node)) else { continue };
            let load = &mut self.loads[number];
            load.slots = load.slots.saturating_add_signed(change);
            for Ranking { spreads, queues, queue_of } in self.rankings.values_mut() {
                queues[queue_of[number]].push(load.place(number));
                for Spread { group_of, slots } in spreads {
                    slots[group_of[number]] = slots[group_of[number]].saturating_add_signed(change);
                }
            }
        }
    }
}
