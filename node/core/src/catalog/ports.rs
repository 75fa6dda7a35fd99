//! Published ports: each belongs to one service.

use std::{collections::BTreeSet, ops::RangeInclusive};

use super::{Catalog, Command, Rejection, Setting};
use crate::{
    ids::{ServiceId, ServiceName},
    model::{Port, PortMode, Protocol, Service, Template, WIREGUARD_PORT},
};

/// For ports that a file leaves to the mesh, as in Swarm.
const CHOSEN_PORTS: RangeInclusive<u16> = 30_000..=32_767;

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
