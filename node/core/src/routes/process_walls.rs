//! Which of a node's containers may reach the tasks that listen on a host's own network.
//!
//! Network isolation only separates containers. A process listens on a host port, which every
//! container can reach, and so does a container on a node that is off the container network.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
};

use super::KnownOffers;
use crate::{
    catalog::{Catalog, Holder},
    codec::Feature,
    ids::NodeId,
    model::Service,
};

/// The firewall rules around one service.
#[derive(Debug, PartialEq)]
pub struct ProcessWall {
    /// The service's virtual address.
    pub address: Option<Ipv4Addr>,
    /// The tasks' unpublished ports, by host. This node's are under `None`, because they are open
    /// on all of its addresses.
    pub ports: BTreeMap<Option<Ipv4Addr>, BTreeSet<u16>>,
    /// This node's containers that belong to the service's project, or share a network with it.
    pub admitted: BTreeSet<Ipv4Addr>,
}

impl ProcessWall {
    /// Empty while a node can still go back to version 0.2, which would never update the rules.
    pub fn plan(catalog: &Catalog, me: NodeId, offers: &KnownOffers) -> Vec<Self> {
        if !catalog.has(Feature::ProjectIsolation) {
            return Vec::new();
        }
        let is_on_a_host = |service: &&Service| {
            service.templates_in_use().any(|it| it.may_listen() && !it.is_networked())
                || offers.of(service.id).any(|(_, it)| !it.ports.is_empty())
        };
        let services = catalog.services.values().map(|it| &**it);
        let walled = Vec::from_iter(services.filter(is_on_a_host));
        if walled.is_empty() {
            return Vec::new();
        }
        let containers = local_containers(catalog, me);
        let walls = walled.into_iter().map(|it| Self::around(catalog, me, offers, it, &containers));
        walls.filter(|it| it.admitted.len() < containers.len()).collect()
    }

    fn around(
        catalog: &Catalog,
        me: NodeId,
        offers: &KnownOffers,
        service: &Service,
        containers: &[LocalContainer],
    ) -> Self {
        let published =
            BTreeSet::from_iter(service.templates_in_use().flat_map(|it| it.host_ports()));
        let mut ports = BTreeMap::<_, BTreeSet<_>>::new();
        for (node, endpoint) in offers.of(service.id) {
            let host = match endpoint.address {
                _ if node == me => None,
                IpAddr::V4(address) => Some(address),
                // Containers send no IPv6.
                IpAddr::V6(_) => continue,
            };
            for port in endpoint.ports.values().filter(|it| !published.contains(it)) {
                ports.entry(host).or_default().insert(*port);
            }
        }
        let networks = service.templates_in_use().flat_map(|it| it.networking.networks.keys());
        let networks = BTreeSet::from_iter(networks);
        let admitted = containers
            .iter()
            .filter(|it| it.project == service.name.project || !it.networks.is_disjoint(&networks));
        Self {
            address: catalog.addresses.of(Holder::Service(service.id)),
            ports,
            admitted: admitted.map(|it| it.address).collect(),
        }
    }
}

struct LocalContainer<'a> {
    address: Ipv4Addr,
    project: &'a str,
    networks: BTreeSet<&'a String>,
}

fn local_containers(catalog: &Catalog, me: NodeId) -> Vec<LocalContainer<'_>> {
    let mut containers = Vec::new();
    let is_here =
        |it: &Service| !it.one_offs.is_empty() || catalog.ledger().claim(it.id, me).is_some();
    for service in catalog.services.values().filter(|it| is_here(it)) {
        for (task, revision, _) in service.placements().filter(|(.., node)| *node == Some(me)) {
            containers.extend(catalog.addresses.of(Holder::Task(task)).map(|address| {
                let networks = service.template(revision).networking.networks.keys().collect();
                LocalContainer { address, project: &service.name.project, networks }
            }));
        }
    }
    containers
}
