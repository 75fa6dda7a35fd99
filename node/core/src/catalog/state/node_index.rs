//! The nodes, indexed by load and by attribute, so that a plan need not look at each.
//!
//! The index is updated incrementally, and only when a planner asks for it. So it costs nothing on
//! a node that places no tasks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use imbl::{OrdMap, ordmap::DiffItem};

use super::{Catalog, claims::Claims};
use crate::{
    ids::NodeId,
    model::{Attribute, Node},
};

const GROUPINGS_KEPT: usize = 32;

/// Shared by all clones of a catalog, and ignored when they are compared.
#[derive(Clone, Default)]
pub(super) struct Cache(Arc<Mutex<Cached>>);

#[derive(Default)]
struct Cached {
    index: Arc<NodeIndex>,
    /// Oldest first.
    groupings: Vec<(Vec<Attribute>, Arc<Grouping>)>,
}

#[derive(Clone, Default)]
pub struct NodeIndex {
    /// The nodes and totals that it was built from.
    nodes: OrdMap<NodeId, Arc<Node>>,
    totals: Claims,
    /// The nodes by their number of tasks. No set is empty.
    by_load: BTreeMap<u32, BTreeSet<NodeId>>,
}

/// The nodes, grouped by their values of some attributes.
#[derive(Default)]
pub struct Grouping {
    pub group_of: BTreeMap<NodeId, usize>,
    pub groups: Vec<Group>,
    /// How many distinct values the attributes have in total.
    pub values: usize,
}

pub struct Group {
    pub size: usize,
    /// For each attribute, the index of the group's value.
    pub values: Vec<usize>,
}

impl Cache {
    pub fn index(&self, catalog: &Catalog) -> Arc<NodeIndex> {
        self.refreshed(catalog).index.clone()
    }

    pub fn grouping(&self, catalog: &Catalog, attributes: &[Attribute]) -> Arc<Grouping> {
        let groupings = &mut self.refreshed(catalog).groupings;
        if let Some((_, known)) = groupings.iter().find(|(it, _)| it == attributes) {
            return known.clone();
        }
        let grouping = Arc::new(Grouping::new(catalog, attributes));
        groupings.drain(..groupings.len().saturating_sub(GROUPINGS_KEPT - 1));
        groupings.push((attributes.into(), grouping.clone()));
        grouping
    }

    fn refreshed(&self, catalog: &Catalog) -> MutexGuard<'_, Cached> {
        let mut cached = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if !cached.index.nodes.ptr_eq(&catalog.nodes) {
            *cached = Cached { index: Arc::new(NodeIndex::new(catalog)), groupings: Vec::new() };
        } else if !cached.index.totals.ptr_eq(catalog.ledger().totals()) {
            Arc::make_mut(&mut cached.index).follow(catalog.ledger().totals());
        }
        cached
    }
}

impl NodeIndex {
    fn new(catalog: &Catalog) -> Self {
        let mut by_load = BTreeMap::<_, BTreeSet<_>>::new();
        for id in catalog.nodes.keys() {
            by_load.entry(catalog.ledger().tasks_on(*id)).or_default().insert(*id);
        }
        Self { nodes: catalog.nodes.clone(), totals: catalog.ledger().totals().clone(), by_load }
    }

    fn follow(&mut self, totals: &Claims) {
        for change in self.totals.diff(totals) {
            let (id, old, new) = match change {
                DiffItem::Add(id, new) => (id, 0, new.tasks),
                DiffItem::Update { old: (id, old), new: (_, new) } => (id, old.tasks, new.tasks),
                DiffItem::Remove(id, old) => (id, old.tasks, 0),
            };
            if self.by_load.get_mut(&old).is_some_and(|nodes| nodes.remove(id)) {
                self.by_load.entry(new).or_default().insert(*id);
            }
        }
        self.by_load.retain(|_, nodes| !nodes.is_empty());
        self.totals = totals.clone();
    }

    /// The node after `last`, with its number of tasks. The least loaded come first. Ties are in
    /// the order of their ids, wrapping around from `first`.
    pub fn next(&self, last: Option<(u32, NodeId)>, first: NodeId) -> Option<(u32, NodeId)> {
        let equal = last.and_then(|(tasks, last)| {
            let nodes = &self.by_load[&tasks];
            let next = *nodes.range(last..).nth(1).or(nodes.first())?;
            let turn = |id: NodeId| id.0.wrapping_sub(first.0);
            (turn(next) > turn(last)).then_some((tasks, next))
        });
        equal.or_else(|| {
            let (tasks, nodes) =
                self.by_load.range(last.map_or(0, |(tasks, _)| tasks + 1)..).next()?;
            Some((*tasks, *nodes.range(first..).next().or(nodes.first())?))
        })
    }
}

impl Grouping {
    fn new(catalog: &Catalog, attributes: &[Attribute]) -> Self {
        let (mut grouping, mut value_numbers, mut group_numbers) =
            (Self::default(), BTreeMap::new(), BTreeMap::new());
        for node in catalog.nodes.values() {
            let values = attributes.iter().map(|it| it.of(node)).enumerate();
            let values: Vec<_> = values.map(|it| number(&mut value_numbers, it)).collect();
            let group = number(&mut group_numbers, values.clone());
            if group == grouping.groups.len() {
                grouping.groups.push(Group { size: 0, values });
            }
            grouping.groups[group].size += 1;
            grouping.group_of.insert(node.id, group);
        }
        Self { values: value_numbers.len(), ..grouping }
    }
}

fn number<T: Ord>(numbers: &mut BTreeMap<T, usize>, value: T) -> usize {
    let next = numbers.len();
    *numbers.entry(value).or_insert(next)
}

impl PartialEq for Cache {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl fmt::Debug for Cache {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        to.write_str("..")
    }
}
