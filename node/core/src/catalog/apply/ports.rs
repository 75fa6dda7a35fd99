//! Choosing published ports, and refusing those that another service has.

use std::{collections::BTreeSet, ops::RangeInclusive};

use crate::{
    catalog::{Catalog, Result, refuse, state},
    ids::{ServiceId, ServiceName},
    model::{Port, PortMode, Service, Template},
};

/// For ports that a file leaves to the mesh, as in Swarm.
const CHOSEN_PORTS: RangeInclusive<u16> = 30_000..=32_767;

/// Chooses a number for each port of `template` that has none, the same as last time if possible.
pub fn choose(catalog: &Catalog, name: &ServiceName, template: &mut Template) -> Result<()> {
    let ports = &mut template.networking.ports;
    let is_open = |port: &Port| port.mode == PortMode::Ingress && port.published.is_none();
    if !ports.iter().any(is_open) {
        return Ok(());
    }
    let given = BTreeSet::from_iter(ports.iter().filter_map(|it| it.published));
    let taken = state::published_ports(catalog);
    let mut free = CHOSEN_PORTS.filter(|it| !taken.contains(it) && !given.contains(it));
    let earlier = catalog.service_named(name).map_or(&[][..], |it| &it.target().networking.ports);
    for port in ports.iter_mut().filter(|port| is_open(port)) {
        let same = earlier.iter().filter(|old| Port { published: None, ..**old } == *port);
        let kept = same
            .filter_map(|old| old.published)
            .find(|it| CHOSEN_PORTS.contains(it) && !given.contains(it));
        port.published = kept.or_else(|| free.next());
        if port.published.is_none() {
            refuse!("no free port is left to publish {name} on; give the port a number");
        }
    }
    Ok(())
}

/// A port may pass between the services of one change, `together`. Any other service keeps its port
/// until the last task that had it is gone.
pub fn refuse_clashes(
    catalog: &Catalog,
    service: &Service,
    together: &BTreeSet<ServiceId>,
    is_pruned: impl Fn(&Service) -> bool,
) -> Result<()> {
    let wanted: Vec<_> = service.target().ports().collect();
    // Every node listens on it until the last old task is gone, so no new one could.
    let is_taken =
        |held: &&Port| wanted.iter().any(|it| it.mode == PortMode::Host && it.clashes_with(held));
    let networkings = service.templates_in_use().map(|it| &it.networking);
    if let Some(held) = networkings.flat_map(|it| it.ports_of(PortMode::Ingress)).find(is_taken) {
        refuse!(
            "{} cannot take {held} as a host port while that port is load-balanced; deploy it \
             without the port first",
            service.name
        );
    }
    let others = catalog.services.values().take_while(|_| !wanted.is_empty());
    for other in others.filter(|it| it.removal.is_none() && !is_pruned(it)) {
        let count = if together.contains(&other.id) { 1 } else { usize::MAX };
        for held in other.templates_in_use().take(count).flat_map(|it| it.ports()) {
            // Placement keeps two host ports apart.
            let clashes = |port: &&Port| {
                port.clashes_with(&held)
                    && (port.mode, held.mode) != (PortMode::Host, PortMode::Host)
                    && (other.id != service.id || **port != held)
            };
            if let Some(port) = wanted.iter().find(clashes) {
                let (name, other) = (&service.name, &other.name);
                refuse!("{name} cannot publish {port}: {other} has {held}; choose another port");
            }
        }
    }
    Ok(())
}
