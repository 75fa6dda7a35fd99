//! A node's identity: its key, and the flags that a restart need not repeat.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs, UdpSocket},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use libp2p_identity::Keypair;
use mesh_core::{
    catalog::{Catalog, state},
    codec::FIRST_FORMAT,
    ids::NodeId,
    model::{Profile, Resources, Underlay, advertised_version},
};
use mesh_wire::stored::Identity;

use super::options::Options;
use crate::net::Net;

const DEFAULT_LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 7421);
const DEFAULT_FAILURE_TIMEOUT: Duration = Duration::from_secs(5);

/// The identity for this start: the stored one or a new one, overridden by the flags.
///
/// The result is stored, so this rejects anything that a later start, or the mesh, would reject.
pub fn next(
    stored: Option<Identity>,
    catalog: Option<&Catalog>,
    options: &Options,
) -> Result<Identity> {
    let mut identity = stored.map_or_else(fresh, Ok)?;
    // The last start may have stored a name that the mesh then refused.
    let me = NodeId::of_key(&key(&identity)?.public().to_peer_id().to_bytes());
    if let Some(node) = catalog.and_then(|it| it.nodes.get(&me)) {
        identity.name = node.name().into();
    }
    for (flag, address) in [("--listen", options.listen), ("--advertise", options.advertise)] {
        if let Some(SocketAddr::V6(address)) = address
            && address.scope_id() != 0
        {
            bail!(
                "{flag} {address} names an interface, which means nothing to other nodes; give an \
                 address without `%`"
            );
        }
    }
    // Peers ignore an earlier generation, and a data directory may be restored from an older copy.
    let floor = if identity.generation == 0 { 0 } else { mesh_os::clock::wall().0 };
    identity.generation = (identity.generation + 1).max(floor);
    identity.name = options.name.clone().unwrap_or(identity.name);
    identity.failure_timeout = options.failure_timeout.unwrap_or(identity.failure_timeout);
    identity.docker_host = options.docker_host.clone().or(identity.docker_host);
    if options.listen.is_some() || options.advertise.is_some() {
        // Port 0 must keep its earlier port, or peers that all restart could not find each other.
        let is_as_before = |new: &SocketAddr| {
            new.port() == 0 && new.ip() == identity.listen.ip() && identity.generation > 1
        };
        identity.listen =
            options.listen.filter(|new| !is_as_before(new)).unwrap_or(identity.listen);
        identity.advertise = options.advertise;
    }
    if !options.label.is_empty() {
        identity.labels = options.label.iter().cloned().collect();
    }
    mesh_core::ids::check_name("node", &identity.name)
        .map_err(|why| anyhow::anyhow!("{why}; give one with --name"))?;
    state::check_labels(&identity.labels)
        .map_err(|why| anyhow::anyhow!("{why}; give others with --label"))?;
    Ok(identity)
}

fn fresh() -> Result<Identity> {
    Ok(Identity {
        secret_key: Keypair::generate_ed25519().to_protobuf_encoding()?,
        generation: 0,
        name: nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        listen: DEFAULT_LISTEN,
        advertise: None,
        labels: BTreeMap::new(),
        failure_timeout: DEFAULT_FAILURE_TIMEOUT,
        docker_host: None,
    })
}

pub fn key(identity: &Identity) -> Result<Keypair> {
    Keypair::from_protobuf_encoding(&identity.secret_key).context("cannot read the node's key")
}

/// The address that peers dial. This node must be able to reach `peers`, and was at `before`.
pub fn address(identity: &Identity, peers: &[String], before: Option<SocketAddr>) -> SocketAddr {
    if let Some(address) =
        identity.advertise.or(Some(identity.listen).filter(|it| !it.ip().is_unspecified()))
    {
        return address;
    }
    let still_mine = before.map(|it| it.ip()).filter(|ip| UdpSocket::bind((*ip, 0)).is_ok());
    let ip = still_mine
        .or_else(|| peers.iter().find_map(|peer| route_to(peer)))
        .or_else(first_interface);
    SocketAddr::new(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), identity.listen.port())
}

pub fn profile(
    identity: &Identity,
    net: &Net,
    capacity: Resources,
    has_engine: bool,
    underlay: Option<Underlay>,
) -> Profile {
    Profile {
        key: net.key.to_vec(),
        name: identity.name.clone(),
        address: net.address,
        generation: identity.generation,
        version: advertised_version(env!("CARGO_PKG_VERSION")),
        max_format: FIRST_FORMAT,
        os: std::env::consts::OS.into(),
        arch: std::env::consts::ARCH.into(),
        capacity,
        has_engine,
        underlay,
        labels: identity.labels.clone(),
        failure_timeout: identity.failure_timeout,
    }
}

/// This host's end of the route to `peer`. Connecting a UDP socket sends nothing.
fn route_to(peer: &str) -> Option<IpAddr> {
    let peer = peer.to_socket_addrs().ok()?.next()?;
    let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect(peer).and_then(|()| socket.local_addr()).ok().map(|address| address.ip())
}

fn first_interface() -> Option<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().ok()?;
    let up = interfaces.filter(|it| it.flags.contains(nix::net::if_::InterfaceFlags::IFF_RUNNING));
    let mut addresses = up.filter_map(|it| Some(it.address?.as_sockaddr_in()?.ip()));
    addresses.find(|ip| !ip.is_loopback() && !ip.is_link_local()).map(IpAddr::V4)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use mesh_core::codec::FORMAT;
    use tokio::runtime::Handle;

    use super::*;
    use crate::net::Tcp;

    #[tokio::test]
    async fn a_profile_gives_its_format_only_where_0_1_does_not_read_it() {
        let (identity, address) = (fresh().unwrap(), ([127, 0, 0, 1], 1).into());
        let net = Net::new(Arc::new(Tcp), &key(&identity).unwrap(), address, Handle::current());
        let profile = profile(&identity, &net.unwrap(), Resources::default(), false, None);
        assert_eq!((profile.max_format, profile.format()), (1, FORMAT));
    }
}
