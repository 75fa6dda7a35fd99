//! Between a daemon and its gateway, and between a gateway and the one that replaces it.
//!
//! The gateway greets each connection, and then answers each request in turn. One of any age must
//! read [`Request::HandOver`], [`Request::Retire`] and [`Request::Stop`], and any daemon its greeting.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use mesh_core::{
    catalog::KeyPair,
    ids::{Index, MeshId, ServiceId},
    routes::{Backends, Ingress, Listener, Names, RouteChanges},
    signals::{Counts, Responses},
};
use serde::{Deserialize, Serialize};

/// Everything in one comes from the catalog, which is bounded below this.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Greeting {
    /// Tells one build of meshnode from another.
    pub program: String,
    /// The catalog that its table was made from.
    pub follows: (MeshId, Index),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Before its reply come its listening sockets, each with one byte, and then a zero.
    HandOver,
    /// Another has the sockets now. It finishes its connections, and exits.
    Retire,
    Stop,
    Ping,
    /// Answered once no new connection or request goes against it.
    Follow((MeshId, Index), Arc<Table>),
    /// By host.
    Certify(Arc<BTreeMap<String, Arc<KeyPair>>>),
    Report,
    Count(ServiceId),
    /// Of the last table, and answered as that was.
    Change((MeshId, Index), Arc<RouteChanges>),
}

/// All that a gateway serves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub ports: BTreeMap<Listener, Backends>,
    pub ingress: Ingress,
    /// The addresses of the tasks whose nodes are silent.
    pub doubtful: BTreeSet<IpAddr>,
    /// Where containers ask for `names`.
    pub name_server: Option<Ipv4Addr>,
    pub names: Names,
}

impl Table {
    pub fn apply(&mut self, changes: &RouteChanges) {
        self.ports.extend(changes.listeners.clone());
        for (place, backends) in &changes.pools {
            self.ingress.pools.get_mut(*place).into_iter().for_each(|it| it.clone_from(backends));
        }
        changes.names.iter().for_each(|it| self.names.apply(it));
    }

    pub fn is_empty(&self) -> bool {
        self.ports.is_empty() && self.ingress.http.is_none() && self.name_server.is_none()
    }
}

/// The reply to every request.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    /// Each address that it is to listen on and cannot, with the reason.
    pub blocked: BTreeMap<String, String>,
    pub connections: u64,
    /// Connections that were turned away at a limit.
    pub refused: u64,
    /// Requests for which there was no rule.
    pub unrouted: u64,
    /// Only for [`Request::Report`].
    pub responses: BTreeMap<ServiceId, Responses>,
    /// Only for [`Request::Count`], and only if it serves that service's requests.
    pub counts: Option<Counts>,
}
