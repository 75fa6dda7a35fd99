//! The listening sockets, which pass from each gateway to the next.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use mesh_core::{
    model::{BRIDGE, Protocol},
    routes::Listener,
};
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::task::JoinHandle;

const BACKLOG: i32 = 4096;
const UNSENT_BYTES: u32 = 256 << 10;

type Key = (SocketAddr, Protocol);
type Server = JoinHandle<io::Result<()>>;

#[derive(Default)]
pub(crate) struct Sockets {
    wanted: BTreeMap<Key, Listener>,
    /// Each socket with its accept loop. Accepted connections outlive the loop.
    open: BTreeMap<Key, (Socket, Option<Server>)>,
    pub blocked: BTreeMap<String, String>,
}

impl Sockets {
    pub fn is_empty(&self) -> bool {
        self.wanted.is_empty()
    }

    pub fn all(&self) -> impl Iterator<Item = &Socket> {
        self.open.values().map(|(socket, _)| socket)
    }

    pub fn inherit(&mut self, socket: Socket) {
        let protocol = if socket.r#type().is_ok_and(|it| it == Type::DGRAM) {
            Protocol::Udp
        } else {
            Protocol::Tcp
        };
        if protocol == Protocol::Tcp {
            let _ = tune_for_clients(&socket);
        }
        if let Some(address) = socket.local_addr().ok().and_then(|it| it.as_socket()) {
            self.open.insert((address, protocol), (socket, None));
        }
    }

    /// Closes all other sockets before returning, because one of `listeners` may need the port.
    pub async fn want(&mut self, listeners: BTreeSet<Listener>) {
        let keys = |listener: Listener| {
            let all = vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
            let ips = listener.ip.map_or(all, |ip| vec![ip]).into_iter();
            ips.map(move |ip| ((SocketAddr::new(ip, listener.port), listener.protocol), listener))
        };
        self.wanted = listeners.into_iter().flat_map(keys).collect();
        let unwanted = self.open.extract_if(.., |key, _| !self.wanted.contains_key(key));
        for server in unwanted.filter_map(|(_, (_, server))| server).collect::<Vec<_>>() {
            server.abort();
            let _ = server.await;
        }
    }

    /// Call repeatedly: a service that is leaving, or another `dev` node, may still hold a port.
    pub fn open<F>(&mut self, serve: impl Fn(Listener, Socket) -> F)
    where
        F: Future<Output = io::Result<()>> + Send + 'static,
    {
        self.blocked.clear();
        for (&key @ (address, protocol), &listener) in &self.wanted {
            let server = self.open.get(&key).and_then(|(_, server)| server.as_ref());
            if server.is_some_and(|it| !it.is_finished()) {
                continue;
            }
            let socket =
                self.open.remove(&key).map_or_else(|| bind(address, protocol), |(it, _)| Ok(it));
            match socket.and_then(|it| Ok((it.try_clone()?, it))) {
                Ok((kept, served)) => {
                    drop(self.open.insert(key, (kept, Some(tokio::spawn(serve(listener, served))))))
                }
                // A host may well have no IPv6.
                Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {}
                Err(error) => {
                    drop(self.blocked.insert(format!("{address}/{protocol}"), error.to_string()))
                }
            }
        }
    }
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
        tune_for_clients(&socket)?;
        socket.listen(BACKLOG)?;
    }
    Ok(socket)
}

/// Where to bind a socket that will connect to `peer`.
pub(crate) fn any_address_for(peer: SocketAddr) -> SocketAddr {
    if peer.is_ipv4() {
        (Ipv4Addr::UNSPECIFIED, 0).into()
    } else {
        (Ipv6Addr::UNSPECIFIED, 0).into()
    }
}

/// The kernel would queue megabytes for a slow client, which would then seem idle for minutes.
fn tune_for_clients(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_notsent_lowat(UNSENT_BYTES)?;
    tune(socket)
}

pub(crate) fn tune(socket: &Socket) -> io::Result<()> {
    socket.set_tcp_nodelay(true)?;
    // So that an idle connection whose other end has vanished does not stay for good.
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(60)))
}

/// `listener` on each of the host's own addresses, for a port that something such as
/// systemd-resolved holds on loopback. A reply then also leaves from the address that was asked.
pub(crate) fn on_each_address(listener: Listener) -> Vec<Listener> {
    let ip = |it: InterfaceAddress| {
        let address = it.address.filter(|_| it.interface_name != BRIDGE)?;
        let v6 =
            || address.as_sockaddr_in6().map(|it| it.ip()).filter(|it| !it.is_unicast_link_local());
        address.as_sockaddr_in().map(|it| IpAddr::V4(it.ip())).or_else(|| v6().map(IpAddr::V6))
    };
    let own = || getifaddrs().into_iter().flatten().filter_map(ip).filter(|it| !it.is_loopback());
    let all = listener.ip.map_or_else(|| own().collect(), |it| vec![it]);
    all.into_iter().map(|ip| Listener { ip: Some(ip), ..listener }).collect()
}
