//! Published ports: each belongs to one service.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use super::{Catalog, Command, Rejection, Setting};
use crate::{
    ids::{ServiceId, ServiceName},
    model::{Credential, Grant, Node, Port, PortMode, Protocol, Service, Template, WIREGUARD_PORT},
};

/// For ports that a file leaves to the mesh, as in Swarm.
const CHOSEN_PORTS: RangeInclusive<u16> = 30_000..=32_767;
/// Where processes reach their providers, at loopback addresses from 127.128.0.0 up.
const RELAY_PORTS: RangeInclusive<u16> = 19_000..=19_255;
const SSH_PORT: u16 = 22;

impl Catalog {
    /// While the mesh encrypts, that port is the tunnel's.
    pub(super) fn check_wireguard_port(&self, command: &Command) -> Result<(), Rejection> {
        let (specs, is_turned_on) = match command {
            Command::Deploy { services, .. } => {
                (&services[..], services.iter().any(|it| it.template.networking.is_encrypted()))
            }
            Command::Set(Setting::EncryptTraffic(true)) => (&[][..], true),
            _ => return Ok(()),
        };
        let held = self
            .services
            .values()
            .filter(|_| is_turned_on)
            .flat_map(|service| service.templates_in_use().map(|it| (&service.name, &**it)));
        let takes_it = |template: &Template| {
            template
                .ports()
                .any(|it| (it.published, it.protocol) == (Some(WIREGUARD_PORT), Protocol::Udp))
        };
        match specs
            .iter()
            .map(|it| (&it.name, &it.template))
            .chain(held)
            .find(|(_, it)| takes_it(it))
        {
            Some((name, _)) if is_turned_on || self.encrypts_traffic() => {
                Err(Rejection::Refused(format!(
                    "{name} publishes UDP port {WIREGUARD_PORT}, which encryption needs on every node; publish another"
                )))
            }
            _ => Ok(()),
        }
    }

    pub fn published_ports(&self) -> BTreeSet<u16> {
        let templates = self.services.values().flat_map(|service| service.templates_in_use());
        templates.flat_map(|it| it.ports()).filter_map(|port| port.published).collect()
    }

    /// Numbers the ports of `template` that have none, as they were last time if it can.
    pub(super) fn choose_ports(
        &self,
        name: &ServiceName,
        template: &mut Template,
    ) -> Result<(), Rejection> {
        let ports = &mut template.networking.ports;
        let is_open = |port: &Port| port.mode == PortMode::Ingress && port.published.is_none();
        if !ports.iter().any(is_open) {
            return Ok(());
        }
        let (given, taken) = (
            BTreeSet::from_iter(ports.iter().filter_map(|it| it.published)),
            self.published_ports(),
        );
        let mut free = CHOSEN_PORTS.filter(|it| !taken.contains(it) && !given.contains(it));
        let earlier = self.service_named(name).map_or(&[][..], |it| &it.target().networking.ports);
        for port in ports.iter_mut().filter(|port| is_open(port)) {
            let same = earlier.iter().filter(|old| Port { published: None, ..**old } == *port);
            let kept = same
                .filter_map(|old| old.published)
                .find(|it| CHOSEN_PORTS.contains(it) && !given.contains(it));
            let none = || {
                Rejection::Refused(format!(
                    "no port is left to publish {name} on; give it a number"
                ))
            };
            port.published = Some(kept.or_else(|| free.next()).ok_or_else(none)?);
        }
        Ok(())
    }

    /// A port may pass between the services of one change, `together`. Any other service keeps its
    /// own until the last task that had it is gone.
    pub(super) fn refuse_clashes(
        &self,
        service: &Service,
        together: &BTreeSet<ServiceId>,
        is_pruned: impl Fn(&Service) -> bool,
    ) -> Result<(), Rejection> {
        let wanted: Vec<_> = service.target().ports().collect();
        // Every node listens on it until the last old task is gone, so no new one could.
        let mut balanced =
            service.templates_in_use().flat_map(|it| it.networking.ports_of(PortMode::Ingress));
        if let Some(held) = balanced
            .find(|held| wanted.iter().any(|it| it.mode == PortMode::Host && it.clashes_with(held)))
        {
            return Err(Rejection::Refused(format!(
                "{} cannot take {held} for its tasks while that is balanced; deploy it without the port first",
                service.name
            )));
        }
        let others = self.services.values().take_while(|_| !wanted.is_empty());
        for other in others.filter(|it| it.removal.is_none() && !is_pruned(it)) {
            let templates = other.templates_in_use().take(if together.contains(&other.id) {
                1
            } else {
                usize::MAX
            });
            for held in templates.flat_map(|it| it.ports()) {
                // Placement keeps two host ports apart.
                let clashes = |port: &&Port| {
                    port.clashes_with(&held)
                        && (port.mode, held.mode) != (PortMode::Host, PortMode::Host)
                        && (other.id != service.id || **port != held)
                };
                if let Some(port) = wanted.iter().find(clashes) {
                    return Err(Rejection::Refused(format!(
                        "{} cannot publish {port}: {} has {held}; choose another port",
                        service.name, other.name
                    )));
                }
            }
        }
        Ok(())
    }
}

impl Catalog {
    /// Refuses each port of `template` that is new to its project, and that is or may be meant for
    /// something else. `credential` is absent for an admin.
    pub(super) fn check_gained_ports(
        &self,
        credential: Option<&Credential>,
        name: &ServiceName,
        template: &Template,
    ) -> Result<(), Rejection> {
        let is_held = |port: &Port| {
            let templates = self.services_of(&name.project).flat_map(|it| it.held_templates());
            templates
                .flat_map(|it| it.ports())
                .any(|it| Port { target: port.target, ..it } == *port)
        };
        for port in template.ports().filter(|it| it.published.is_some() && !is_held(it)) {
            if let Some(credential) = credential
                && let Some(why) = self.why_withheld(credential, &port)
            {
                return Err(credential.refusal(format_args!(
                    "publish {port} for {name}: {why}; choose another port"
                )));
            }
            if let Some(why) = self.why_taken(&name.project, &port) {
                return Err(Rejection::Refused(format!(
                    "{name} cannot publish {port}: {why}; choose another port"
                )));
            }
        }
        Ok(())
    }

    /// From everyone.
    fn why_taken(&self, project: &str, port: &Port) -> Option<String> {
        let daemon = port.published.filter(|_| port.protocol == Protocol::Tcp);
        if let Some(node) = daemon.and_then(|it| self.node_listening_on(it)) {
            return Some(format!("meshnode itself listens on that port on node {}", node.name()));
        }
        if has_relay_number(port) && port.host_ip.is_some_and(is_relay_address) {
            return Some("that address is where processes reach their providers".into());
        }
        // `apply` refuses the plain cases too, by rules that cannot change. They miss a port that a
        // rollback would bring back, and take 0.0.0.0 for one address among others.
        let others = self.services.values().filter(|it| it.name.project != project);
        others.filter(|it| it.removal.is_none()).find_map(|other| {
            let held = other.held_templates().flat_map(|it| it.ports()).find(|held| {
                overlaps(port, held) && (port.mode, held.mode) != (PortMode::Host, PortMode::Host)
            })?;
            Some(format!("{} has {held}", other.name))
        })
    }

    /// From a credential that is not an admin's. It names no other project.
    fn why_withheld(&self, credential: &Credential, port: &Port) -> Option<&'static str> {
        // Placement goes by the number alone, so that would keep the other's tasks off a node.
        let competes = |held: Port| {
            overlaps(port, &held)
                || (port.mode, held.mode) == (PortMode::Host, PortMode::Host)
                    && port.published == held.published
        };
        let others = self.services.values().filter(|it| !credential.covers(&it.name.project));
        if others.flat_map(|it| it.held_templates()).flat_map(|it| it.ports()).any(competes) {
            return Some("another project has that port");
        }
        let covers_relays =
            port.host_ip.is_none_or(|it| it.is_unspecified() || is_relay_address(it));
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
    pub(super) fn check_ingress_port(&self, port: u16) -> Result<(), Rejection> {
        self.node_listening_on(port).map_or(Ok(()), |node| {
            Err(Rejection::Refused(format!(
                "the ingress cannot use port {port}: meshnode itself listens on that port on node {}; \
                 choose another port",
                node.name()
            )))
        })
    }

    fn node_listening_on(&self, port: u16) -> Option<&Node> {
        self.nodes.values().map(|it| &**it).find(|it| it.profile.address.port() == port)
    }

    /// Those that the gateways have open for the ingress.
    fn ingress_ports(&self) -> BTreeSet<Port> {
        let all = self.ingress();
        let rules = all.iter().flat_map(|it| it.rules());
        self.settings.ingress.ports_for(rules.map(|it| &it.tls)).into_iter().collect()
    }

    /// The ports that services publish here and did not in `before`, each at an address of `node` where
    /// the mesh had nothing. Whatever listens there is one of the host's own programs.
    pub fn ports_opened_since(&self, before: &Self, node: &Node) -> BTreeSet<Port> {
        let changed = self.services_changed_since(before).filter_map(|(_, new)| new);
        // A port of `mode: host` is opened only where its service may run.
        let ports_on_node = |template: &Template| {
            let may_run = template.placement.constraints.iter().all(|it| it.admits(node));
            Vec::from_iter(template.ports().filter(|it| may_run || it.mode == PortMode::Ingress))
        };
        let ingress =
            Vec::from_iter(self.ingress_ports().difference(&before.ingress_ports()).copied());
        let wanted = changed
            .flat_map(|it| ports_on_node(it.target()))
            .filter(|it| it.published.is_some())
            .chain(ingress);
        let mut opened = BTreeSet::new();
        for port in wanted {
            let held = before.services.values().flat_map(|it| it.templates_in_use());
            let held = held
                .flat_map(|it| ports_on_node(it))
                .filter(|it| (it.published, it.protocol) == (port.published, port.protocol));
            let held = Vec::from_iter(held.flat_map(|it| addresses(&it, node)));
            let is_new = |ip: &IpAddr| !held.iter().any(|it| includes(*it, *ip));
            // Where the mesh's own socket is in the way, it takes the host's two usual addresses.
            let free_parts = |ip: IpAddr| match held.iter().any(|it| includes(ip, *it)) {
                true => vec![node.profile.address.ip(), Ipv4Addr::LOCALHOST.into()],
                false => vec![ip],
            };
            let parts = addresses(&port, node).into_iter().filter(is_new).flat_map(free_parts);
            opened.extend(parts.filter(is_new).map(|ip| Port { host_ip: Some(ip), ..port }));
        }
        opened
    }
}

/// Those at which `node` opens `port`.
fn addresses(port: &Port, node: &Node) -> Vec<IpAddr> {
    let own = node.profile.address.ip();
    let only =
        port.host_ip.or((own.is_loopback() && port.mode == PortMode::Ingress).then_some(own));
    only.map_or(vec![Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()], |it| vec![it])
}

fn includes(wider: IpAddr, other: IpAddr) -> bool {
    wider == other || wider.is_unspecified() && wider.is_ipv4() == other.is_ipv4()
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
