//! The requests that this node's gateway has answered lately.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use mesh_core::{
    catalog::Catalog,
    codec::Feature,
    ids::ServiceId,
    report::{ROUND, ROUNDS, RecentRequests, RequestCounts},
    signals::{Activity, Traffic},
};
use mesh_wire::peer::SuspectRequests;
use parking_lot::Mutex;

use crate::net::Net;

#[derive(Default)]
pub struct Requests {
    /// The latest first.
    rounds: Mutex<VecDeque<BTreeMap<ServiceId, RequestCounts>>>,
    /// Since they were last taken for the history.
    totals: Mutex<BTreeMap<ServiceId, Traffic>>,
}

impl Requests {
    /// Returns the services whose requests have mostly failed.
    pub(super) fn add_round(&self, activity: BTreeMap<ServiceId, Activity>) -> Vec<ServiceId> {
        let (mut rounds, mut totals) = (self.rounds.lock(), self.totals.lock());
        activity
            .iter()
            .for_each(|(service, it)| totals.entry(*service).or_default().add(&it.traffic));
        rounds.truncate(ROUNDS - 1);
        rounds.push_front(
            activity.iter().map(|(service, it)| (*service, RequestCounts::of(it))).collect(),
        );
        rounds[0].iter().filter(|(_, it)| it.is_failing()).map(|(service, _)| *service).collect()
    }

    pub(super) fn take_totals(&self) -> BTreeMap<ServiceId, Traffic> {
        std::mem::take(&mut self.totals.lock())
    }

    pub fn recent(&self, service: ServiceId) -> RecentRequests {
        let rounds = self.rounds.lock();
        let counts =
            |age| rounds.get(age).and_then(|it| it.get(&service)).copied().unwrap_or_default();
        RecentRequests(std::array::from_fn(counts))
    }
}

/// A call that is lost is not repeated: if the requests go on failing, the next round says so.
pub(super) fn tell_supervisors(net: &Arc<Net>, catalog: &Catalog, failing: Vec<ServiceId>) {
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for service in failing.iter().filter_map(|it| catalog.services.get(it)) {
        by_node.entry(service.supervisor.node).or_default().push(service.id);
    }
    for (node, services) in
        by_node.into_iter().filter(|_| catalog.all_nodes_support(Feature::Health))
    {
        let net = net.clone();
        tokio::spawn(async move { net.call(node, SuspectRequests { services }, ROUND).await });
    }
}
