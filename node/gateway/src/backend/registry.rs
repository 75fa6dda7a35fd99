//! Keeping each backend, with what is known of it, from one table to the next.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::{Arc, Weak},
};

use mesh_core::routes::{BackendTask, Backends};

use super::{pool::Members, task::Backend};

type Key = (SocketAddr, BackendTask);

#[derive(Default)]
pub struct Registry {
    /// For as long as a pool or a connection has them.
    known: BTreeMap<Key, Weak<Backend>>,
    /// Those of the table that is being taken in.
    wanted: BTreeSet<Key>,
    doubtful: BTreeSet<IpAddr>,
}

impl Registry {
    pub fn members(&mut self, wanted: &Backends) -> Arc<Members> {
        let backend = |key: Key| {
            let known = self.known.get(&key).and_then(Weak::upgrade);
            let backend = known.unwrap_or_else(|| Arc::new(Backend::new(key.0, key.1)));
            backend.set_offered(true);
            self.known.insert(key, Arc::downgrade(&backend));
            self.wanted.insert(key);
            backend
        };
        let keys = wanted.addresses.iter().copied().zip(wanted.tasks.iter().copied());
        Arc::new(Members::new(keys.map(backend).collect(), wanted))
    }

    /// Withdraws all that have not been made [members](Self::members) since the last call. Once this
    /// returns, none of them gets a new connection or request.
    pub async fn withdraw_the_rest(&mut self, doubtful: &BTreeSet<IpAddr>) {
        let wanted = std::mem::take(&mut self.wanted);
        self.known.retain(|_, backend| backend.strong_count() > 0);
        let mut withdrawn = Vec::new();
        for backend in self.known.values().filter_map(Weak::upgrade) {
            let ip = backend.address.ip();
            if doubtful.contains(&ip) && !self.doubtful.contains(&ip) {
                tokio::spawn(backend.clone().end_connections_if_dead());
            }
            if !wanted.contains(&(backend.address, backend.task)) && backend.set_offered(false) {
                withdrawn.push(backend);
            }
        }
        for backend in withdrawn {
            let is_doubtful = doubtful.contains(&backend.address.ip());
            let finishing = tokio::spawn(async move { backend.finish_withdrawal().await });
            // A connection to a silent host takes its whole time to fail.
            if !is_doubtful {
                let _ = finishing.await;
            }
        }
        self.doubtful.clone_from(doubtful);
    }

    pub fn close_expired(&self) {
        self.known.values().filter_map(Weak::upgrade).for_each(|it| it.close_expired());
    }
}
