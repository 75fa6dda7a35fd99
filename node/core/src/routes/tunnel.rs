//! Which hosts a node reaches through WireGuard, while the mesh encrypts its traffic.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use crate::{catalog::Catalog, ids::NodeId, model::Node};

/// Beyond this, paths between hosts cannot be trusted to carry what their ends do.
const LARGEST_MTU: u32 = 1500;

#[derive(Clone, Debug, PartialEq)]
pub struct Tunnel {
    pub own_host: IpAddr,
    pub mtu: u32,
    /// Each other host, with the key of its node.
    pub peers: BTreeMap<IpAddr, Vec<u8>>,
    /// Where the nodes of other hosts listen, whether or not they can encrypt. Only that is reached outside
    /// the tunnel: it is Noise already, and must work for the tunnel to be mended.
    pub node_ports: Vec<SocketAddr>,
}

impl Tunnel {
    pub fn outer_mtu(&self) -> u32 {
        self.mtu + headers(self.own_host)
    }

    /// Nothing unless the mesh encrypts, and this node can.
    pub fn plan(catalog: &Catalog, me: NodeId) -> Option<Self> {
        let own = catalog
            .nodes
            .get(&me)
            .filter(|it| it.profile.underlay.is_some() && catalog.encrypts_traffic())?;
        let own_host = own.profile.address.ip();
        let mut others =
            Vec::from_iter(catalog.nodes.values().filter(|it| !own.shares_host_with(it)));
        let node_ports = others
            .iter()
            .map(|it| it.profile.address)
            .filter(|it| it.is_ipv4() == own_host.is_ipv4())
            .collect();
        others.retain(|it| own.has_tunnel_to(it));
        // A host that has joined anew comes last, and so has the address.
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

/// Of IP, UDP and WireGuard.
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

impl Node {
    fn shares_host_with(&self, other: &Self) -> bool {
        let [own, other] = [self, other].map(|it| it.profile.address.ip());
        own == other || own.is_loopback() && other.is_loopback()
    }

    fn has_tunnel_to(&self, other: &Self) -> bool {
        let can = |node: &Self| node.profile.underlay.is_some();
        can(self) && can(other) && self.profile.address.is_ipv4() == other.profile.address.is_ipv4()
    }

    /// Whether its traffic to `other` would be encrypted, or never leave the host.
    pub(super) fn reaches_privately(&self, other: &Self) -> bool {
        self.shares_host_with(other) || self.has_tunnel_to(other)
    }
}

impl Catalog {
    /// While the mesh encrypts: the nodes that cannot, and so exchange no traffic with other hosts.
    pub fn nodes_without_encryption(&self) -> impl Iterator<Item = &Node> {
        let (nodes, is_on) = (self.nodes.values().map(|it| &**it), self.encrypts_traffic());
        nodes.filter(move |it| {
            is_on
                && it.profile.underlay.is_none()
                && self.nodes.values().any(|other| !it.shares_host_with(other))
        })
    }
}
