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
    pub seats: Vec<Seat<'a>>,
    /// What the service takes up, with the placements so far.
    pub own: Claims,
    lineups: BTreeMap<RevisionNo, Lineup>,
}

/// Every wave makes one for each node, so it has only what ranks the node.
pub(super) struct Seat<'a> {
    pub id: NodeId,
    pub node: &'a Node,
    /// The slots that are there, or moving there.
    pub slots: u32,
    /// Those of other services.
    pub other_tasks: u32,
    pub is_ill_equipped: bool,
    /// Supervisors that plan at the same moment must not all pick the same node.
    pub lot: u64,
}

/// The seats as the tasks of one revision see them.
struct Lineup {
    /// One for each attribute that it spreads over.
    spreads: Vec<Spread>,
    /// One for each combination of those attributes' values, and each seat's among them.
    queues: Vec<BinaryHeap<Reverse<Place>>>,
    queue_of: Vec<usize>,
}

struct Spread {
    /// By seat.
    group_of: Vec<usize>,
    /// By group.
    slots: Vec<u32>,
}

/// A seat's standing when it joined a queue, and its number. It joins anew whenever that changes.
type Place = ((bool, u32, u32, u64), usize);

impl Seat<'_> {
    fn place(&self, number: usize) -> Reverse<Place> {
        Reverse(((self.is_ill_equipped, self.slots, self.other_tasks, self.lot), number))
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

impl Lineup {
    fn new(seats: &[Seat], attributes: &[Attribute]) -> Self {
        let spread = |attribute: &Attribute| {
            let (group_of, count) = group(seats.iter().map(|seat| attribute.of(seat.node)));
            let mut slots = vec![0; count];
            seats.iter().zip(&group_of).for_each(|(seat, group)| slots[*group] += seat.slots);
            Spread { group_of, slots }
        };
        let spreads: Vec<_> = attributes.iter().map(spread).collect();
        let (queue_of, count) =
            spreads.iter().fold((vec![0; seats.len()], 1), |(so_far, _), it| {
                group(so_far.into_iter().zip(it.group_of.iter().copied()))
            });
        let mut queues = vec![Vec::new(); count];
        seats
            .iter()
            .enumerate()
            .for_each(|(number, seat)| queues[queue_of[number]].push(seat.place(number)));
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
        let seats = catalog.nodes.iter().map(|(&id, node)| Seat {
            id,
            node,
            slots: slots(id),
            other_tasks: all_tasks(id) - own_tasks(id),
            is_ill_equipped: !draft.equipped.is_empty() && !draft.equipped.contains(&id),
            lot: mix(&[draft.id.0, id.0]),
        });
        Self {
            seats: seats.collect(),
            own: ledger.after(recorded, draft),
            lineups: BTreeMap::new(),
        }
    }

    pub fn seat_of(&self, node: NodeId) -> Option<usize> {
        self.seats.binary_search_by_key(&node, |seat| seat.id).ok()
    }

    pub fn line_up(&mut self, revision: RevisionNo, spread_over: &[Attribute]) {
        self.lineups.entry(revision).or_insert_with(|| Lineup::new(&self.seats, spread_over));
    }

    /// The best seat of each queue, of those that are not `special`. One that `fits` no more is
    /// dropped for the rest of the wave, in which room only shrinks.
    pub fn heads(
        &mut self,
        revision: RevisionNo,
        special: &[usize],
        mut fits: impl FnMut(&Node, &Claims) -> bool,
    ) -> Vec<usize> {
        let queues = self.lineups.get_mut(&revision).into_iter().flat_map(|it| &mut it.queues);
        let head = |queue: &mut BinaryHeap<Reverse<Place>>| {
            let (mut set_aside, mut head) = (Vec::new(), None);
            while let (None, Some(&place @ Reverse((_, number)))) = (head, queue.peek()) {
                let seat = &self.seats[number];
                match place == seat.place(number) {
                    true if special.contains(&number) => set_aside.extend(queue.pop()),
                    true if fits(seat.node, &self.own) => head = Some(number),
                    _ => drop(queue.pop()),
                }
            }
            queue.extend(set_aside);
            head
        };
        queues.filter_map(head).collect()
    }

    /// For each attribute to spread over, the slots on the nodes like `seat`'s, but for the one at `current`.
    pub fn crowding(&self, revision: RevisionNo, seat: usize, current: Option<usize>) -> Vec<u32> {
        let slots = |Spread { group_of, slots }: &Spread| {
            slots[group_of[seat]]
                - u32::from(current.is_some_and(|it| group_of[it] == group_of[seat]))
        };
        self.lineups[&revision].spreads.iter().map(slots).collect()
    }

    pub fn move_slot(&mut self, from: Option<NodeId>, to: Option<NodeId>) {
        for (node, change) in [(from, -1), (to, 1)].into_iter().filter(|_| from != to) {
            let Some(number) = node.and_then(|node| self.seat_of(node)) else { continue };
            let seat = &mut self.seats[number];
            seat.slots = seat.slots.saturating_add_signed(change);
            for Lineup { spreads, queues, queue_of } in self.lineups.values_mut() {
                queues[queue_of[number]].push(seat.place(number));
                for Spread { group_of, slots } in spreads {
                    slots[group_of[number]] = slots[group_of[number]].saturating_add_signed(change);
                }
            }
        }
    }
}
