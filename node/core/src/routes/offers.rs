//! Which tasks take connections: this node's own offer, and those received from the others.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    mem,
};

use serde::{Deserialize, Serialize};

use crate::{
    ids::{NodeId, ServiceId, TaskId},
    model::Endpoint,
};

/// A node that has missed more changes is sent the whole offer.
const CHANGES_KEPT: usize = 256;

/// All of one node's healthy tasks. Each offer replaces the one before.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The node's generation and a counter, which order offers that arrive out of order.
    pub sequence: (u64, u64),
    pub endpoints: Vec<Endpoint>,
}

/// Turns any offer of the same generation, with a counter of `since` or more, into `sequence`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OfferChange {
    pub since: u64,
    pub sequence: (u64, u64),
    /// A task with no endpoint is withdrawn.
    pub endpoints: BTreeMap<TaskId, Option<Endpoint>>,
}

pub struct OwnOffer {
    sequence: (u64, u64),
    endpoints: BTreeMap<TaskId, Endpoint>,
    /// The task that each of the last versions changed, latest first.
    changed: VecDeque<TaskId>,
}

impl OwnOffer {
    pub fn new(generation: u64) -> Self {
        // A new node has nothing to send or ask for. One that has restarted has both.
        let sequence = (generation, u64::from(generation > 1));
        Self { sequence, endpoints: BTreeMap::new(), changed: VecDeque::new() }
    }

    pub fn version(&self) -> u64 {
        self.sequence.1
    }

    /// Adds a task, or with no endpoint withdraws it. Returns whether that is a change.
    pub fn set(&mut self, task: TaskId, endpoint: Option<Endpoint>) -> bool {
        if self.endpoints.get(&task) == endpoint.as_ref() {
            return false;
        }
        match endpoint {
            Some(endpoint) => self.endpoints.insert(task, endpoint),
            None => self.endpoints.remove(&task),
        };
        self.sequence.1 += 1;
        self.changed.truncate(CHANGES_KEPT - 1);
        self.changed.push_front(task);
        true
    }

    pub fn whole(&self) -> Offer {
        Offer { sequence: self.sequence, endpoints: self.endpoints.values().cloned().collect() }
    }

    /// `None` if `version` is too old.
    pub fn change_since(&self, version: u64) -> Option<OfferChange> {
        let count = usize::try_from(self.version().checked_sub(version)?).ok()?;
        let tasks = (count <= self.changed.len()).then(|| self.changed.iter().take(count))?;
        let endpoints = tasks.map(|task| (*task, self.endpoints.get(task).cloned())).collect();
        Some(OfferChange { since: version, sequence: self.sequence, endpoints })
    }
}

/// The latest offer of each node.
#[derive(Default)]
pub struct KnownOffers {
    by_node: BTreeMap<NodeId, Held>,
    by_service: BTreeMap<ServiceId, BTreeMap<(NodeId, TaskId), Endpoint>>,
    /// The services that changed since the last `take_changed`.
    changed: BTreeSet<ServiceId>,
}

#[derive(Default)]
struct Held {
    sequence: (u64, u64),
    tasks: BTreeMap<TaskId, ServiceId>,
}

impl KnownOffers {
    /// Returns whether the offer is newer than the known one.
    pub fn learn(&mut self, node: NodeId, Offer { sequence, endpoints }: Offer) -> bool {
        let held = self.by_node.get(&node);
        if held.is_some_and(|held| held.sequence >= sequence) {
            return false;
        }
        let withdrawn = held.iter().flat_map(|it| it.tasks.keys()).map(|task| (*task, None));
        let offered = endpoints.into_iter().map(|it| (it.task, Some(it)));
        self.update(node, sequence, withdrawn.chain(offered).collect());
        true
    }

    /// Returns whether the known offer is now that one, or a later one.
    pub fn learn_change(&mut self, node: NodeId, change: OfferChange) -> bool {
        let OfferChange { since, sequence, endpoints } = change;
        let Some(held) = self.by_node.get(&node).map(|it| it.sequence) else { return false };
        if ((sequence.0, since)..sequence).contains(&held) {
            self.update(node, sequence, endpoints);
        }
        held >= (sequence.0, since)
    }

    pub fn forget(&mut self, node: NodeId) {
        let Some(Held { sequence, tasks }) = self.by_node.get(&node) else { return };
        self.update(node, *sequence, tasks.keys().map(|task| (*task, None)).collect());
        self.by_node.remove(&node);
    }

    fn update(
        &mut self,
        node: NodeId,
        sequence: (u64, u64),
        endpoints: BTreeMap<TaskId, Option<Endpoint>>,
    ) {
        let held = self.by_node.entry(node).or_default();
        held.sequence = sequence;
        for (task, new) in endpoints {
            let old = held.tasks.remove(&task).and_then(|service| {
                let of_service = self.by_service.get_mut(&service)?;
                let old = of_service.remove(&(node, task));
                if of_service.is_empty() {
                    self.by_service.remove(&service);
                }
                old
            });
            if old != new {
                self.changed.extend(old.iter().chain(&new).map(|it| it.service));
            }
            if let Some(new) = new {
                held.tasks.insert(task, new.service);
                self.by_service.entry(new.service).or_default().insert((node, task), new);
            }
        }
    }

    pub fn by_node(&self) -> BTreeMap<NodeId, Offer> {
        let offer = |(node, Held { sequence, tasks }): (&NodeId, &Held)| {
            let endpoint = |(task, service): (&TaskId, &ServiceId)| {
                self.by_service[service][&(*node, *task)].clone()
            };
            (*node, Offer { sequence: *sequence, endpoints: tasks.iter().map(endpoint).collect() })
        };
        self.by_node.iter().map(offer).collect()
    }

    pub(super) fn of(&self, service: ServiceId) -> impl Iterator<Item = (NodeId, &Endpoint)> {
        self.by_service.get(&service).into_iter().flatten().map(|((node, _), it)| (*node, it))
    }

    pub(super) fn take_changed(&mut self) -> BTreeSet<ServiceId> {
        mem::take(&mut self.changed)
    }
}

impl FromIterator<(NodeId, Offer)> for KnownOffers {
    fn from_iter<T: IntoIterator<Item = (NodeId, Offer)>>(offers: T) -> Self {
        let mut known = Self::default();
        offers.into_iter().for_each(|(node, offer)| _ = known.learn(node, offer));
        known
    }
}
