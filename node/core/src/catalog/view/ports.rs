//! The host ports that a change would open on a node.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use super::ingress::ingress_rules;
use crate::{
    catalog::Catalog,
    model::{Node, Port, PortMode, Template},
};

/// The ports that the gateways have open for the ingress.
fn ingress_ports(catalog: &Catalog) -> BTreeSet<Port> {
    let all = ingress_rules(catalog);
    let rules = all.iter().flat_map(|it| it.rules());
    catalog.settings.ingress.ports_for(rules.map(|it| &it.tls)).into_iter().collect()
}

/// The ports that `after` publishes and `before` did not, each at an address of `node` that the
/// mesh was not using. Whatever listens there must be one of the host's own programs.
pub fn ports_opened_since(after: &Catalog, before: &Catalog, node: &Node) -> BTreeSet<Port> {
    let changed = after.services_changed_since(before).filter_map(|(_, new)| new);
    // A port of `mode: host` is opened only where its service may run.
    let ports_on_node = |template: &Template| {
        let may_run = template.placement.constraints.iter().all(|it| it.admits(node));
        Vec::from_iter(template.ports().filter(|it| may_run || it.mode == PortMode::Ingress))
    };
    let ingress = Vec::from_iter(ingress_ports(after).difference(&ingress_ports(before)).copied());
    let of_services = changed.flat_map(|it| ports_on_node(it.target()));
    let wanted = of_services.filter(|it| it.published.is_some()).chain(ingress);
    let mut opened = BTreeSet::new();
    for port in wanted {
        let held = before.services.values().flat_map(|it| it.templates_in_use());
        let is_same = |it: &Port| (it.published, it.protocol) == (port.published, port.protocol);
        let held = held.flat_map(|it| ports_on_node(it)).filter(is_same);
        let held = Vec::from_iter(held.flat_map(|it| addresses(&it, node)));
        let is_new = |ip: &IpAddr| !held.iter().any(|it| includes(*it, *ip));
        // Where the mesh's own socket overlaps, use the host's two usual addresses instead.
        let free_parts = |ip: IpAddr| match held.iter().any(|it| includes(ip, *it)) {
            true => vec![node.profile.address.ip(), Ipv4Addr::LOCALHOST.into()],
            false => vec![ip],
        };
        let parts = addresses(&port, node).into_iter().filter(is_new).flat_map(free_parts);
        opened.extend(parts.filter(is_new).map(|ip| Port { host_ip: Some(ip), ..port }));
    }
    opened
}

/// The addresses at which `node` opens `port`.
fn addresses(port: &Port, node: &Node) -> Vec<IpAddr> {
    let own = node.profile.address.ip();
    let only =
        port.host_ip.or((own.is_loopback() && port.mode == PortMode::Ingress).then_some(own));
    only.map_or(vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()], |it| vec![it])
}

pub(crate) fn includes(wider: IpAddr, other: IpAddr) -> bool {
    wider == other || wider.is_unspecified() && wider.is_ipv4() == other.is_ipv4()
}
