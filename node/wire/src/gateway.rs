//! Between a daemon and its gateway, and between a gateway and the one that replaces it.
//!
//! The gateway greets each connection, and then answers each request in turn. Every version of the
//! gateway must understand [`Request::HandOver`], [`Request::Retire`] and [`Request::Stop`], and
//! every version of the daemon must understand the greeting.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use mesh_core::{
    catalog::KeyPair,
    codec::{self, Since},
    ids::{Index, MeshId, ServiceId, TaskId},
    routes::{Backends, Ingress, Listener, Names, RouteChanges},
    signals::{Activity, Counts, OpenRequests, Responses, RouteQuery, RouteReport},
};
use serde::{Deserialize, Serialize};

/// A message's contents come from the catalog, whose size limit is lower than this.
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
    /// The gateway sends its listening sockets, each with one byte, then a zero byte, then its
    /// reply.
    HandOver,
    /// A successor has the sockets now. The gateway finishes its connections, and exits.
    Retire,
    Stop,
    Ping,
    /// Answered once all new connections and requests use this table.
    Follow((MeshId, Index), Arc<Table>),
    /// The certificates, by host name.
    Certify(Arc<BTreeMap<String, Arc<KeyPair>>>),
    Report,
    Count(ServiceId),
    /// Changes to the last table. Answered like [`Request::Follow`].
    Change((MeshId, Index), Arc<RouteChanges>),
    /// [`Request::Count`], and the counts by route at the same instant.
    CountRoutes(#[serde(serialize_with = "codec::needs::<3, _, _>")] ServiceId, RouteQuery),
    /// Changes to the last [`Request::Certify`].
    ChangeCertificates(
        #[serde(serialize_with = "codec::needs::<3, _, _>")] BTreeMap<String, Option<Arc<KeyPair>>>,
    ),
    ReadIdleness(#[serde(serialize_with = "codec::needs::<3, _, _>")] ServiceId),
    ReadOpenRequests(#[serde(serialize_with = "codec::needs::<3, _, _>")] TaskId),
    /// Answered once a client waits for a sleeping service, or else after a few seconds. So it
    /// needs a connection of its own.
    AwaitDemand(#[serde(serialize_with = "codec::needs::<3, _, _>")] ()),
    /// Each service's requests since the last of these. They add up while no daemon runs.
    TakeActivity(#[serde(serialize_with = "codec::needs::<3, _, _>")] ()),
}

/// All that a gateway serves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub ports: BTreeMap<Listener, Backends>,
    pub ingress: Ingress,
    /// The addresses of the tasks whose nodes are silent.
    pub doubtful: BTreeSet<IpAddr>,
    /// The address of the DNS server that answers for `names`.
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
    /// Each address that the gateway cannot listen on, with the reason.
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
    pub routes: Since<3, Option<RouteReport>>,
    /// Only for [`Request::ReadIdleness`], and only if it serves that service.
    pub idle_for: Since<3, Option<Duration>>,
    /// Only for [`Request::ReadOpenRequests`].
    pub open_requests: Since<3, OpenRequests>,
    /// Only for [`Request::AwaitDemand`], or for a successor.
    pub demanded: Since<3, BTreeSet<ServiceId>>,
    /// Only for [`Request::TakeActivity`].
    pub activity: Since<3, BTreeMap<ServiceId, Activity>>,
}
