//! The sockets on which a node takes connections for services.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use serde::{Deserialize, Serialize};

use super::backends::{Backends, Entrance, Finder};
use crate::{
    catalog::{Catalog, view},
    ids::{Digest, NodeId, ServiceName},
    model::{Node, Port, PortMode, Protocol, Service, Template},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Listener {
    /// `None` means all of the host's addresses.
    pub ip: Option<IpAddr>,
    pub port: u16,
    pub protocol: Protocol,
}

impl Listener {
    pub fn of(port: &Port, node: &Node) -> Option<Self> {
        let own = Self::tcp(port.published?, node);
        Some(Self { ip: port.host_ip.or(own.ip), protocol: port.protocol, ..own })
    }

    /// Whether this could be a [`relay_address`], which only this host's processes reach.
    pub fn is_relay(&self) -> bool {
        let is_in_range =
            matches!(self.ip, Some(IpAddr::V4(ip)) if ip.is_loopback() && ip.octets()[1] >= 128);
        is_in_range && (19_000..19_256).contains(&self.port)
    }

    /// Narrows a wildcard listener to the address that `node` advertises.
    fn narrowed(self, node: &Node) -> Self {
        let ip = self.ip.filter(|it| !it.is_unspecified()).or(Some(node.profile.address.ip()));
        Self { ip, ..self }
    }

    pub fn tcp(port: u16, node: &Node) -> Self {
        // A mesh on loopback is local to this machine, and each node may have its own address.
        let ip = Some(node.profile.address.ip()).filter(IpAddr::is_loopback);
        Self { ip, port, protocol: Protocol::Tcp }
    }
}

/// Where the processes on `node` reach `provider`. The address depends only on those two, so it
/// survives restarts, and differs between the nodes of one machine.
pub fn relay_address(node: NodeId, provider: &ServiceName) -> SocketAddr {
    let [a, b, c, d, ..] = Digest::of(format!("{node} {provider}").as_bytes()).0;
    SocketAddr::new(Ipv4Addr::new(127, 128 + a % 127, b, c).into(), 19_000 + u16::from(d))
}

/// A TCP port on which every node's gateway should listen. The ingress's is preferred, because a
/// connection to it reaches no task.
pub(crate) fn gateway_port(catalog: &Catalog) -> Option<u16> {
    if view::ingress::ingress_rules(catalog).iter().any(|it| it.rules().next().is_some()) {
        return Some(catalog.settings.ingress.http_port);
    }
    let templates = catalog.services.values().flat_map(|it| it.templates_in_use());
    templates
        .flat_map(|it| it.networking.ports_of(PortMode::Ingress))
        .filter(|it| it.protocol == Protocol::Tcp && it.host_ip.is_none())
        .find_map(|it| it.published)
}

pub(super) fn plan(catalog: &Catalog, me: NodeId, finder: &Finder) -> BTreeMap<Listener, Backends> {
    let Some(node) = catalog.nodes.get(&me) else { return BTreeMap::new() };
    let (mut relays, mut claims) = (BTreeMap::new(), BTreeMap::new());
    for service in catalog.services.values() {
        for (position, template) in service.templates_in_use().enumerate() {
            // A port that passes from one service to another leads only to its new owner.
            let claim = (service.removal.is_none(), position == 0);
            let ports = template.networking.ports_of(PortMode::Ingress);
            for wanted in ports.filter_map(|port| Listener::of(port, node)) {
                claims.entry(wanted).or_insert_with(Vec::new).push((claim, &**service));
            }
        }
        if has_relays(catalog, me, service) {
            let providers = catalog.providers_of(service.id).map(|(provider, _)| provider);
            for provider in providers.filter(|it| it.target().may_listen()) {
                let (address, ports) =
                    (relay_address(me, &provider.name), &provider.target().networking.ports);
                let protocol = ports.first().map_or(Protocol::Tcp, |port| port.protocol);
                let relay = Listener { ip: Some(address.ip()), port: address.port(), protocol };
                relays.entry(relay).or_insert(provider);
            }
        }
    }
    let published = claims.into_iter().filter_map(|(wanted, claims)| {
        Some((wanted, claims.into_iter().max_by_key(|(claim, _)| *claim)?.1))
    });
    // A relay takes precedence, or its connections would go to whoever publishes its port.
    let relayed: BTreeSet<_> = relays.keys().map(|it| (it.port, it.protocol)).collect();
    let published = published.map(|(wanted, service)| {
        let is_in_the_way = relayed.contains(&(wanted.port, wanted.protocol));
        (if is_in_the_way { wanted.narrowed(node) } else { wanted }, service)
    });
    let owners = published.chain(relays);
    owners.map(|(wanted, service)| (wanted, backends(wanted, node, service, finder))).collect()
}

/// Whether `service` has a process on `node` that needs to reach its providers.
pub(super) fn has_relays(catalog: &Catalog, node: NodeId, service: &Service) -> bool {
    let is_process_here = |(_, revision, placed_on)| {
        placed_on == Some(node) && service.template(revision).container().is_none()
    };
    catalog.providers_of(service.id).next().is_some() && service.placements().any(is_process_here)
}

/// `wanted` is a port that `service` publishes, or else its relay.
pub(super) fn backends(
    wanted: Listener,
    node: &Node,
    service: &Service,
    finder: &Finder,
) -> Backends {
    let target = |template: &Template| {
        let mut ports = template.networking.ports_of(PortMode::Ingress);
        let is_wanted = |it: Listener| it == wanted || it.narrowed(node) == wanted;
        ports.find(|port| Listener::of(port, node).is_some_and(is_wanted)).map(|port| port.target)
    };
    let mut templates = service.templates_in_use().filter(|it| target(it).is_some()).peekable();
    if templates.peek().is_none() {
        let template = service.target();
        let is_http = is_http(template, template.networking.targets().next(), wanted.protocol);
        return finder.backends(service, is_http, |endpoint, revision| {
            let first = service.template(revision).networking.targets().next();
            first.or(endpoint.main_port).map(entrance)
        });
    }
    // Balance by request only once every task speaks HTTP on that port.
    let is_http = templates.all(|it| is_http(it, target(it), wanted.protocol));
    finder
        .backends(service, is_http, |_, revision| target(service.template(revision)).map(entrance))
}

fn entrance(port: u16) -> Entrance {
    Entrance { port, protocol: None }
}

fn is_http(template: &Template, target: Option<u16>, protocol: Protocol) -> bool {
    protocol == Protocol::Tcp
        && target.is_some_and(|it| template.networking.http_ports.contains_key(&it))
}
