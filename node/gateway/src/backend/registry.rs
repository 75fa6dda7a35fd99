//! Keeping each backend's state from one table to the next.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Weak},
    time::Duration,
};

use mesh_core::{
    ids::{ServiceId, TaskId},
    routes::{BackendTask, Backends},
    signals::OpenRequests,
};

use super::{
    pool::Members,
    task::Backend,
    usage::{Demand, Usage},
};

type Key = (SocketAddr, BackendTask);

#[derive(Default)]
pub struct Registry {
    /// A backend lives as long as a pool or a connection holds it.
    known: BTreeMap<Key, Weak<Backend>>,
    /// The backends of the table that is being applied.
    wanted: BTreeSet<Key>,
    doubtful: BTreeSet<IpAddr>,
    usages: BTreeMap<ServiceId, Weak<Usage>>,
    pub demand: Demand,
}

impl Registry {
    pub fn members(&mut self, wanted: &Backends) -> Arc<Members> {
        let known = self.usages.get(&wanted.service).and_then(Weak::upgrade);
        let usage =
            known.unwrap_or_else(|| Arc::new(Usage::new(wanted.service, self.demand.clone())));
        self.usages.insert(wanted.service, Arc::downgrade(&usage));
        let mut backend = |key: Key| {
            let known = self.known.get(&key).and_then(Weak::upgrade);
            let backend = known.unwrap_or_else(|| Arc::new(Backend::new(key.0, key.1)));
            backend.set_offered(true);
            self.known.insert(key, Arc::downgrade(&backend));
            self.wanted.insert(key);
            backend
        };
        let keys = wanted.addresses.iter().copied().zip(wanted.tasks.iter().copied());
        let withheld = wanted.withheld.iter().copied().map(&mut backend).collect();
        Arc::new(Members::new(keys.map(backend).collect(), withheld, wanted, usage))
    }

    /// [Withdraws](Self::withdraw_unwanted) every backend that a full table has left out.
    pub async fn withdraw_the_rest(&mut self, doubtful: &BTreeSet<IpAddr>) {
        let all = Vec::from_iter(self.known.values().filter_map(Weak::upgrade));
        for backend in &all {
            let ip = backend.address.ip();
            if doubtful.contains(&ip) && !self.doubtful.contains(&ip) {
                tokio::spawn(backend.clone().end_connections_if_dead());
            }
        }
        self.doubtful.clone_from(doubtful);
        self.withdraw_unwanted(all).await;
    }

    /// Withdraws those of `backends` that have not been made [members](Self::members) since the
    /// last call. Once this returns, none of them gets a new connection or request.
    pub async fn withdraw_unwanted(&mut self, mut backends: Vec<Arc<Backend>>) {
        let wanted = std::mem::take(&mut self.wanted);
        backends.retain(|it| !wanted.contains(&(it.address, it.task)) && it.set_offered(false));
        for backend in backends {
            let is_doubtful = self.doubtful.contains(&backend.address.ip());
            let finishing = tokio::spawn(async move { backend.finish_withdrawal().await });
            // A connection to a silent host fails only when it times out.
            if !is_doubtful {
                let _ = finishing.await;
            }
        }
    }

    pub fn open_requests(&self, task: TaskId) -> OpenRequests {
        let own = self.known.iter().filter(|((_, it), _)| it.id == task);
        own.filter_map(|(_, it)| it.upgrade()).map(|it| it.open_requests()).sum()
    }

    pub fn idle_for(&self, service: ServiceId) -> Option<Duration> {
        Some(self.usages.get(&service)?.upgrade()?.idle_for())
    }

    /// Call a few times a second.
    pub fn tick(&mut self) {
        self.usages.retain(|_, usage| usage.upgrade().map(|it| it.idle_for()).is_some());
        self.known.retain(|_, backend| backend.upgrade().inspect(|it| it.tick()).is_some());
    }
}
