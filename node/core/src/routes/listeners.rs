//! The sockets on which a node takes connections for services.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use serde::{Deserialize, Serialize};

use super::backends::{Backends, Entrance, Finder};
use crate::{
    catalog::Catalog,
    ids::{Digest, NodeId, ServiceName},
    model::{Node, Port, PortMode, Protocol, Template},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Listener {
    /// All of the host's if absent.
    pub ip: Option<IpAddr>,
    pub port: u16,
    pub protocol: Protocol,
}

impl Listener {
    pub fn of(port: &Port, node: &Node) -> Option<Self> {
        let own = Self::tcp(port.published?, node);
        Some(Self { ip: port.host_ip.or(own.ip), protocol: port.protocol, ..own })
    }

    /// Whether it could be a [`relay_address`], which only this host's processes reach.
    pub fn is_relay(&self) -> bool {
        let is_in_range =
            matches!(self.ip, Some(IpAddr::V4(ip)) if ip.is_loopback() && ip.octets()[1] >= 128);
        is_in_range && (19_000..19_256).contains(&self.port)
    }

    pub fn tcp(port: u16, node: &Node) -> Self {
        // A mesh on loopback is for this machine alone, and its nodes may each have an address there.
        let ip = Some(node.profile.address.ip()).filter(IpAddr::is_loopback);
        Self { ip, port, protocol: Protocol::Tcp }
    }
}

/// Where the processes on `node` reach `provider`. It follows from the two alone, so it outlasts
/// every task and daemon, and the nodes of one machine each have their own.
pub fn relay_address(node: NodeId, provider: &ServiceName) -> SocketAddr {
    let [a, b, c, d, ..] = Digest::of(format!("{node} {provider}").as_bytes()).0;
    SocketAddr::new(Ipv4Addr::new(127, 128 + a % 127, b, c).into(), 19_000 + u16::from(d))
}

/// A TCP port on which every node's gateway is to listen. The ingress's comes first, as a connection
/// to that reaches no task.
pub(crate) fn gateway_port(catalog: &Catalog) -> Option<u16> {
    if catalog.ingress().iter().any(|it| it.rules().next().is_some()) {
        return Some(catalog.settings.ingress.http_port);
    }
    let templates = catalog.services.values().flat_map(|it| it.templates_in_use());
    templates
        .flat_map(|it| it.networking.ports_of(PortMode::Ingress))
        .filter(|it| it.protocol == Protocol::Tcp && it.host_ip.is_none())
        .find_map(|it| it.published)
}

pub(super) fn plan(catalog: &Catalog, me: NodeId, finder: &Finder) -> BTreeMap<Listener, Backends> {
    let listener = |port: &Port| Listener::of(port, catalog.nodes.get(&me)?);

    let (mut listeners, mut owners) = (BTreeMap::new(), BTreeMap::new());
    for service in catalog.services.values() {
        for (position, template) in service.templates_in_use().enumerate() {
            // A port that is changing hands leads to one service at a time: the one that is to keep it.
            let claim = (service.removal.is_none(), position == 0);
            for wanted in template.networking.ports_of(PortMode::Ingress).filter_map(listener) {
                owners.entry(wanted).or_insert_with(Vec::new).push((claim, service));
            }
        }
        let is_process_here = |(_, revision, node)| {
            node == Some(me) && service.template(revision).container().is_none()
        };
        let providers = catalog.providers_of(service.id).map(|(provider, _)| provider);
        for provider in providers.take_while(|_| service.placements().any(is_process_here)) {
            let (address, template) = (relay_address(me, &provider.name), provider.target());
            if template.may_listen() {
                let protocol =
                    template.networking.ports.first().map_or(Protocol::Tcp, |port| port.protocol);
                let relay = Listener { ip: Some(address.ip()), port: address.port(), protocol };
                let is_http = is_http(template, template.networking.targets().next(), protocol);
                listeners.entry(relay).or_insert_with(|| {
                    finder.backends(provider, is_http, |it, _| it.main_port.map(entrance))
                });
            }
        }
    }
    for (wanted, claims) in owners {
        let Some((_, service)) = claims.into_iter().max_by_key(|(claim, _)| *claim) else {
            continue;
        };
        let target = |template: &Template| {
            let mut ports = template.networking.ports_of(PortMode::Ingress);
            ports.find(|port| listener(port) == Some(wanted)).map(|port| port.target)
        };
        // By request only once every task takes HTTP there.
        let mut templates = service.templates_in_use().filter(|it| target(it).is_some());
        let is_http = templates.all(|it| is_http(it, target(it), wanted.protocol));
        let entrance = |_: &_, revision| target(service.template(revision)).map(entrance);
        listeners.insert(wanted, finder.backends(service, is_http, entrance));
    }
    listeners
}

fn entrance(port: u16) -> Entrance {
    Entrance { port, protocol: None }
}

fn is_http(template: &Template, target: Option<u16>, protocol: Protocol) -> bool {
    protocol == Protocol::Tcp
        && target.is_some_and(|it| template.networking.http_ports.contains_key(&it))
}
