//! Which published ports a service may gain.

use std::{net::IpAddr, ops::RangeInclusive};

use crate::{
    catalog::{
        Catalog, Command, Result, Setting, refuse, state,
        view::{ownership::held_templates, ports::includes},
    },
    ids::ServiceName,
    model::{
        Credential, Grant, IngressSetting, Node, Port, PortMode, Protocol, Template, WIREGUARD_PORT,
    },
};

/// Where processes reach their providers, at loopback addresses from 127.128.0.0 up.
const RELAY_PORTS: RangeInclusive<u16> = 19_000..=19_255;
const SSH_PORT: u16 = 22;

/// These rules hold for an admin too, who would take another service's port only by mistake.
pub fn check_command(
    catalog: &Catalog,
    credential: Option<&Credential>,
    command: &Command,
) -> Result<()> {
    match command {
        Command::Deploy { services, .. } => services
            .iter()
            .try_for_each(|it| check_gained_ports(catalog, credential, &it.name, &it.template)),
        Command::Set(Setting::Ingress(
            IngressSetting::HttpPort(port) | IngressSetting::HttpsPort(port),
        )) => check_ingress_port(catalog, *port),
        _ => Ok(()),
    }
}

/// While the mesh encrypts its traffic, the tunnel needs that port.
pub fn check_wireguard_port(catalog: &Catalog, command: &Command) -> Result<()> {
    let (specs, is_turned_on) = match command {
        Command::Deploy { services, .. } => {
            (&services[..], services.iter().any(|it| it.template.networking.is_encrypted()))
        }
        Command::Set(Setting::EncryptTraffic(true)) => (&[][..], true),
        _ => return Ok(()),
    };
    let deployed = specs.iter().find(|it| state::publishes_wireguard_port(&it.template));
    let held = || is_turned_on.then(|| state::wireguard_port_publisher(catalog)).flatten();
    match deployed.map(|it| &it.name).or_else(held) {
        Some(name) if is_turned_on || catalog.encrypts_traffic() => {
            refuse!(
                "{name} publishes UDP port {WIREGUARD_PORT}, which encryption needs on every \
                 node; publish another"
            )
        }
        _ => Ok(()),
    }
}

/// Refuses each port of `template` that is new to its project, and that something else has or may
/// need. `credential` is None for an admin.
pub fn check_gained_ports(
    catalog: &Catalog,
    credential: Option<&Credential>,
    name: &ServiceName,
    template: &Template,
) -> Result<()> {
    let is_held = |port: &Port| {
        let templates = catalog.services_of(&name.project).flat_map(|it| held_templates(it));
        templates.flat_map(|it| it.ports()).any(|it| Port { target: port.target, ..it } == *port)
    };
    for port in template.ports().filter(|it| it.published.is_some() && !is_held(it)) {
        if let Some(credential) = credential
            && let Some(why) = why_withheld(catalog, credential, &port)
        {
            return Err(credential
                .refusal(format_args!("publish {port} for {name}: {why}; choose another port")));
        }
        if let Some(why) = why_taken(catalog, &name.project, &port) {
            refuse!("{name} cannot publish {port}: {why}; choose another port");
        }
    }
    Ok(())
}

/// Why nobody may publish `port`.
fn why_taken(catalog: &Catalog, project: &str, port: &Port) -> Option<String> {
    let daemon = port.published.filter(|_| port.protocol == Protocol::Tcp);
    if let Some(node) = daemon.and_then(|it| node_listening_on(catalog, it)) {
        return Some(format!("meshnode itself listens on that port on node {}", node.name()));
    }
    if has_relay_number(port) && port.host_ip.is_some_and(is_relay_address) {
        return Some("that address is where processes reach their providers".into());
    }
    // `apply` refuses the simple cases too, but its rules are frozen. They miss a port that a
    // rollback would bring back, and treat 0.0.0.0 as an ordinary address.
    let others = catalog.services.values().filter(|it| it.name.project != project);
    others.filter(|it| it.removal.is_none()).find_map(|other| {
        let held = held_templates(other).flat_map(|it| it.ports()).find(|held| {
            overlaps(port, held) && (port.mode, held.mode) != (PortMode::Host, PortMode::Host)
        })?;
        Some(format!("{} has {held}", other.name))
    })
}

/// Why `credential` may not publish `port`. The reason never names another project.
fn why_withheld(catalog: &Catalog, credential: &Credential, port: &Port) -> Option<&'static str> {
    // Placement goes by the number alone, so that would keep the other's tasks off a node.
    let competes = |held: Port| {
        overlaps(port, &held)
            || (port.mode, held.mode) == (PortMode::Host, PortMode::Host)
                && port.published == held.published
    };
    let others = catalog.services.values().filter(|it| !credential.covers(&it.name.project));
    if others.flat_map(|it| held_templates(it)).flat_map(|it| it.ports()).any(competes) {
        return Some("another project has that port");
    }
    let covers_relays = port.host_ip.is_none_or(|it| it.is_unspecified() || is_relay_address(it));
    if !credential.projects.is_empty() && has_relay_number(port) && covers_relays {
        return Some("other projects' processes reach their providers at ports 19000 to 19255");
    }
    match (port.published?, port.protocol) {
        (WIREGUARD_PORT, Protocol::Udp) => Some("encryption needs that port on every node"),
        (SSH_PORT, Protocol::Tcp) if !credential.is_granted(Grant::Privileges) => {
            Some("that is the hosts' SSH port, which needs `--allow privileges`")
        }
        _ => None,
    }
}

/// The ingress listens on every node, like a published port.
fn check_ingress_port(catalog: &Catalog, port: u16) -> Result<()> {
    let Some(node) = node_listening_on(catalog, port).map(Node::name) else { return Ok(()) };
    refuse!(
        "the ingress cannot use port {port}: meshnode itself listens on that port on node {node}; \
         choose another port"
    )
}

fn node_listening_on(catalog: &Catalog, port: u16) -> Option<&Node> {
    catalog.nodes.values().map(|it| &**it).find(|it| it.profile.address.port() == port)
}

/// Whether a connection could be meant for either.
fn overlaps(a: &Port, b: &Port) -> bool {
    let addresses = a.host_ip.zip(b.host_ip).map(|(a, b)| (a.to_canonical(), b.to_canonical()));
    (a.published, a.protocol) == (b.published, b.protocol)
        && addresses.is_none_or(|(a, b)| includes(a, b) || includes(b, a))
}

fn has_relay_number(port: &Port) -> bool {
    port.published.is_some_and(|it| RELAY_PORTS.contains(&it))
}

fn is_relay_address(address: IpAddr) -> bool {
    matches!(address.to_canonical(), IpAddr::V4(it) if it.is_loopback() && it.octets()[1] >= 128)
}
