//! The sockets of published ports, and of the relays by which processes reach their providers.

mod tcp;
mod udp;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Weak},
    time::Duration,
};

use mesh_core::{
    model::Protocol,
    routes::{Backends, Listener},
};
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};
pub use tcp::connections;
use tokio::{
    sync::{Notify, RwLock, watch},
    task::JoinSet,
};

use crate::LOG_TARGET;

const BIND_RETRY: Duration = Duration::from_millis(250);
const BACKLOG: i32 = 4096;

#[derive(Default)]
pub struct Proxy {
    open: BTreeMap<Listener, Open>,
    /// For as long as a pool or a connection has them.
    backends: BTreeMap<SocketAddr, Weak<Backend>>,
    doubtful: BTreeSet<IpAddr>,
}

struct Open {
    wanted: Backends,
    pool: watch::Sender<Pool>,
    /// Dropping them closes the sockets. Connections that were accepted go on.
    _servers: JoinSet<()>,
}

#[derive(Default)]
struct Pool {
    backends: Vec<Arc<Backend>>,
    are_expected: bool,
}

struct Backend {
    address: SocketAddr,
    /// Held for reading by each connection that is being made, so that a withdrawal can wait them out.
    connecting: Arc<RwLock<()>>,
    /// Its host is gone, and its connections with it.
    is_dead: Notify,
}

impl Proxy {
    /// Once this returns, no new connection goes anywhere else.
    pub async fn follow(
        &mut self,
        listeners: BTreeMap<Listener, Backends>,
        doubtful: BTreeSet<IpAddr>,
    ) {
        self.backends.retain(|_, backend| backend.strong_count() > 0);
        self.open.retain(|listener, _| listeners.contains_key(listener));
        let mut withdrawn = Vec::new();
        for (listener, wanted) in listeners {
            if self.open.get(&listener).is_some_and(|open| open.wanted == wanted) {
                continue;
            }
            let backends = wanted.addresses.iter().map(|address| self.backend(*address)).collect();
            let open = self.open.entry(listener).or_insert_with(|| Open::new(listener));
            let before =
                open.pool.send_replace(Pool { backends, are_expected: wanted.are_expected });
            withdrawn.extend(
                before.backends.into_iter().filter(|it| !wanted.addresses.contains(&it.address)),
            );
            open.wanted = wanted;
        }
        let is_news = |it: &Arc<Backend>| {
            doubtful.contains(&it.address.ip()) && !self.doubtful.contains(&it.address.ip())
        };
        for backend in self.backends.values().filter_map(Weak::upgrade).filter(is_news) {
            tokio::spawn(tcp::end_connections_if_dead(backend));
        }
        for backend in withdrawn.iter().filter(|it| !doubtful.contains(&it.address.ip())) {
            drop(backend.connecting.write().await);
        }
        self.doubtful = doubtful;
    }

    fn backend(&mut self, address: SocketAddr) -> Arc<Backend> {
        let known = self.backends.get(&address).and_then(Weak::upgrade);
        let backend = known.unwrap_or_else(|| {
            Arc::new(Backend { address, connecting: Arc::default(), is_dead: Notify::new() })
        });
        self.backends.insert(address, Arc::downgrade(&backend));
        backend
    }
}

impl Open {
    fn new(listener: Listener) -> Self {
        let (pool, mut servers) = (watch::Sender::default(), JoinSet::new());
        let all = vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        for address in listener
            .ip
            .map_or(all, |ip| vec![ip])
            .into_iter()
            .map(|ip| SocketAddr::new(ip, listener.port))
        {
            // Here and now if it can be, so that the port is open by the time that a deploy returns.
            servers.spawn(serve(
                bind(address, listener.protocol),
                address,
                listener.protocol,
                pool.subscribe(),
            ));
        }
        Self { wanted: Backends::default(), pool, _servers: servers }
    }
}

/// The addresses that are to be listened on and cannot be, each with the reason.
pub fn blocked_ports() -> Vec<(String, String)> {
    BLOCKED
        .lock()
        .iter()
        .map(|((address, protocol), why)| (format!("{address}/{protocol}"), why.clone()))
        .collect()
}

static BLOCKED: Mutex<BTreeMap<(SocketAddr, Protocol), String>> = Mutex::new(BTreeMap::new());

/// An entry of [`BLOCKED`], for as long as it is held.
struct Blocked(SocketAddr, Protocol);

impl Drop for Blocked {
    fn drop(&mut self) {
        BLOCKED.lock().remove(&(self.0, self.1));
    }
}

/// Keeps trying for a port that is taken: by a service that is leaving, or by another node of `dev`.
async fn serve(
    mut bound: io::Result<Socket>,
    address: SocketAddr,
    protocol: Protocol,
    pool: watch::Receiver<Pool>,
) {
    // A host may well have no IPv6.
    let is_optional = address.ip() == Ipv6Addr::UNSPECIFIED;
    let blocked = bound.as_ref().err().filter(|_| !is_optional).map(|error| {
        tracing::warn!(target: LOG_TARGET, "cannot listen on {address}/{protocol} for now: {error}");
        BLOCKED.lock().insert((address, protocol), error.to_string());
        Blocked(address, protocol)
    });
    let socket = loop {
        match bound {
            Ok(socket) => break socket,
            Err(error) if is_optional && error.kind() != io::ErrorKind::AddrInUse => return,
            Err(_) => tokio::time::sleep(BIND_RETRY).await,
        }
        bound = bind(address, protocol);
    };
    drop(blocked);
    let served = match protocol {
        Protocol::Tcp => tcp::serve(socket.into(), pool).await,
        Protocol::Udp => udp::serve(socket.into(), pool).await,
    };
    served.unwrap_or_else(
        |error| tracing::error!(target: LOG_TARGET, "cannot serve {address}/{protocol}: {error}"),
    );
}

pub fn bind(address: SocketAddr, protocol: Protocol) -> io::Result<Socket> {
    let kind = if protocol == Protocol::Tcp { Type::STREAM } else { Type::DGRAM };
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.set_reuse_address(protocol == Protocol::Tcp)?;
    socket.bind(&address.into())?;
    if protocol == Protocol::Tcp {
        // Accepted sockets inherit these.
        tcp::tune(&socket)?;
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}
