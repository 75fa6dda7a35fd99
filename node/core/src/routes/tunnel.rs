//! Which hosts a node reaches through WireGuard, while the mesh encrypts its traffic.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};

use crate::{catalog::Catalog, ids::NodeId, model::Profile};

/// Paths between hosts cannot be trusted to carry larger packets, even if their ends can.
const LARGEST_MTU: u32 = 1500;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tunnel {
    pub own_host: IpAddr,
    pub mtu: u32,
    /// Each other host, with the key of its node.
    pub peers: BTreeMap<IpAddr, Vec<u8>>,
    /// Where the nodes of other hosts listen, whether or not they can encrypt. This traffic
    /// bypasses the tunnel: Noise already encrypts it, and it must work for the tunnel to be
    /// repaired.
    pub node_ports: Vec<SocketAddr>,
}

impl Tunnel {
    pub fn outer_mtu(&self) -> u32 {
        self.mtu + headers(self.own_host)
    }

    /// `None` unless this node can encrypt, and has another host to reach.
    pub fn plan(catalog: &Catalog, me: NodeId) -> Option<Self> {
        let own = &catalog.nodes.get(&me).filter(|it| it.profile.underlay.is_some())?.profile;
        let own_host = own.address.ip();
        let mut others =
            Vec::from_iter(catalog.nodes.values().filter(|it| !share_host(own, &it.profile)));
        let addresses = others.iter().map(|it| it.profile.address);
        let node_ports = Vec::from_iter(addresses.filter(|it| it.is_ipv4() == own_host.is_ipv4()));
        if node_ports.is_empty() {
            return None;
        }
        others.retain(|it| have_tunnel(own, &it.profile));
        // A host that has rejoined sorts last, so its new key wins the address.
        others.sort_by_key(|it| (!it.is_lost(), it.changed_at));
        let peers =
            others.iter().map(|it| (it.profile.address.ip(), it.profile.key.clone())).collect();
        Some(Self {
            own_host,
            mtu: path_mtu(catalog).saturating_sub(headers(own_host)),
            peers,
            node_ports,
        })
    }
}

/// The combined size of the IP, UDP and WireGuard headers.
pub(super) fn headers(host: IpAddr) -> u32 {
    if host.is_ipv4() { 60 } else { 80 }
}

pub(super) fn path_mtu(catalog: &Catalog) -> u32 {
    catalog
        .nodes
        .values()
        .filter_map(|it| Some(it.profile.underlay.as_ref()?.mtu))
        .fold(LARGEST_MTU, u32::min)
}

pub(super) fn share_host(one: &Profile, other: &Profile) -> bool {
    let [one, other] = [one, other].map(|it| it.address.ip());
    one == other || one.is_loopback() && other.is_loopback()
}

pub(super) fn have_tunnel(one: &Profile, other: &Profile) -> bool {
    one.underlay.is_some()
        && other.underlay.is_some()
        && one.address.is_ipv4() == other.address.is_ipv4()
}

/// Whether traffic between the two would be encrypted, or never leave the host.
pub(super) fn have_private_path(one: &Profile, other: &Profile) -> bool {
    share_host(one, other) || have_tunnel(one, other)
}
