//! The resources that tasks claim on each node, updated incrementally as slots change.

use std::collections::{BTreeMap, BTreeSet};

use imbl::{OrdMap, ordmap::DiffItem};

use crate::{
    ids::{NodeId, ServiceId, ServiceName, SlotNo},
    model::{Intent, Resources, Role, Service, Task},
};

/// What some tasks take up on one node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claim {
    pub tasks: u32,
    pub reserved: Resources,
    /// How many of the tasks bind each port.
    pub ports: BTreeMap<u16, u32>,
    /// How many tasks of the second service are to be kept apart from the first.
    pub repels: BTreeMap<(ServiceName, ServiceName), u32>,
}

impl Claim {
    fn of(service: &Service, task: &Task) -> Self {
        let template = service.template(task.revision);
        let repelled = template.placement.apart_from.iter();
        Self {
            tasks: 1,
            reserved: template.reservations,
            ports: template.host_ports().map(|port| (port, 1)).collect(),
            repels: repelled.map(|name| ((name.clone(), service.name.clone()), 1)).collect(),
        }
    }

    /// What one slot's `tasks` on one node take up.
    ///
    /// A task that is being prepared starts only once its predecessor has ended, so the two share
    /// one claim. That lets a stop-first update go ahead on a full node, and keeps its place.
    pub fn of_slot<'a>(service: &Service, tasks: impl IntoIterator<Item = &'a Task>) -> Self {
        let [mut successors, mut predecessors, mut others] = <[Self; 3]>::default();
        for task in tasks.into_iter().filter(|task| task.end.is_none()) {
            let group = match (task.intent, task.role) {
                (Intent::Prepare, _) => &mut successors,
                (Intent::Stop, _) | (_, Role::Primary) => &mut predecessors,
                _ => &mut others,
            };
            group.add(&Self::of(service, task));
        }
        successors.merge(&predecessors, u32::max, u64::max);
        successors.add(&others);
        successors
    }

    pub fn add(&mut self, other: &Self) {
        self.merge(other, u32::saturating_add, u64::saturating_add);
    }

    pub fn subtract(&mut self, other: &Self) {
        self.merge(other, u32::saturating_sub, u64::saturating_sub);
    }

    fn merge(&mut self, other: &Self, count: fn(u32, u32) -> u32, amount: fn(u64, u64) -> u64) {
        self.tasks = count(self.tasks, other.tasks);
        self.reserved = self.reserved.zip(other.reserved, amount);
        merge_counts(&mut self.ports, &other.ports, count);
        merge_counts(&mut self.repels, &other.repels, count);
    }
}

fn merge_counts<K: Ord + Clone>(
    own: &mut BTreeMap<K, u32>,
    other: &BTreeMap<K, u32>,
    count: fn(u32, u32) -> u32,
) {
    for (key, holders) in other {
        let held = own.entry(key.clone()).or_default();
        *held = count(*held, *holders);
    }
    own.retain(|_, holders| *holders > 0);
}

/// By node. A node with no claims has no entry.
pub type Claims = OrdMap<NodeId, Claim>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ledger {
    by_service: OrdMap<ServiceId, Claims>,
    totals: Claims,
}

impl Ledger {
    pub fn totals(&self) -> &Claims {
        &self.totals
    }

    pub fn tasks_on(&self, node: NodeId) -> u32 {
        self.totals.get(&node).map_or(0, |total| total.tasks)
    }

    pub fn of(&self, service: ServiceId) -> Claims {
        self.by_service.get(&service).cloned().unwrap_or_default()
    }

    pub fn claim(&self, service: ServiceId, node: NodeId) -> Option<&Claim> {
        self.by_service.get(&service)?.get(&node)
    }

    /// What the `recorded` service would claim if it became `changed`.
    pub fn after(&self, recorded: &Service, changed: &Service) -> Claims {
        let mut claims = self.of(recorded.id);
        Shift::between(Some(recorded), Some(changed)).apply_to(&mut claims);
        claims
    }

    /// Follows a change of a service's record.
    pub(crate) fn replace(&mut self, id: ServiceId, old: Option<&Service>, new: Option<&Service>) {
        let shift = Shift::between(old, new);
        shift.apply_to(&mut self.totals);
        let mut claims = self.by_service.remove(&id).unwrap_or_default();
        shift.apply_to(&mut claims);
        if !claims.is_empty() {
            self.by_service.insert(id, claims);
        }
    }
}

/// The claims of the slots that differ between two versions of a service.
struct Shift {
    released: Vec<(NodeId, Claim)>,
    taken: Vec<(NodeId, Claim)>,
}

impl Shift {
    fn between(old: Option<&Service>, new: Option<&Service>) -> Self {
        let [before, after] =
            [old, new].map(|it| it.map(|it| it.tasks.clone()).unwrap_or_default());
        let slots = before.diff(&after).flat_map(|change| match change {
            DiffItem::Add(_, task) | DiffItem::Remove(_, task) => [task.slot; 2],
            DiffItem::Update { old: (_, old), new: (_, new) } => [old.slot, new.slot],
        });
        let slots: BTreeSet<_> = slots.collect();
        let [released, taken] = [old, new].map(|service| match service {
            Some(service) if !slots.is_empty() => slot_claims(service, &slots),
            _ => Vec::new(),
        });
        Self { released, taken }
    }

    fn apply_to(&self, claims: &mut Claims) {
        for (node, claim) in &self.taken {
            claims.entry(*node).or_default().add(claim);
        }
        for (node, claim) in &self.released {
            let held = claims.entry(*node).or_default();
            held.subtract(claim);
            if held.tasks == 0 {
                claims.remove(node);
            }
        }
    }
}

/// One for each of `slots` and each node that it is on.
fn slot_claims(service: &Service, slots: &BTreeSet<SlotNo>) -> Vec<(NodeId, Claim)> {
    let counts = |task: &&Task| task.end.is_none() && slots.contains(&task.slot);
    let placed =
        service.tasks.values().filter(counts).filter_map(|it| Some((it.node?, it.slot, it)));
    let mut placed: Vec<_> = placed.collect();
    placed.sort_unstable_by_key(|(node, slot, _)| (*node, *slot));
    let groups = placed.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1));
    groups.map(|it| (it[0].0, Claim::of_slot(service, it.iter().map(|(.., task)| *task)))).collect()
}
