//! One node's part of the container network: only the networks that its own containers are on.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
};

use super::{
    encryption::spans_hosts,
    names::{Client, NameChange, Names},
    targets::{Targets, expects_tasks},
    tunnel,
};
use crate::{
    catalog::{Catalog, Holder, Subnet},
    ids::ServiceId,
    model::{Endpoint, Service},
};

/// The desired state of the kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct Overlay {
    pub subnet: Subnet,
    pub gateway: Ipv4Addr,
    /// The links' MTU. Encryption does not lower it, because running containers keep theirs.
    pub mtu: u32,
    /// Whether packets go through the tunnel.
    pub is_encrypted: bool,
    /// Whether to accept packets from other hosts that did not come through the tunnel.
    pub accepts_clear: bool,
    /// Only packets from this host and `other_hosts` are accepted.
    pub own_host: IpAddr,
    pub other_hosts: BTreeSet<IpAddr>,
    /// The members of each network. Two containers reach each other if some network has both.
    pub networks: BTreeSet<BTreeSet<Ipv4Addr>>,
    /// This node's containers whose networks are all internal.
    pub sealed: BTreeSet<Ipv4Addr>,
    /// The addresses of this node's containers.
    pub local: BTreeSet<Ipv4Addr>,
    pub virtuals: BTreeMap<Ipv4Addr, Virtual>,
}

impl Overlay {
    /// Whether the two differ only in their containers and services.
    pub fn has_wiring_of(&self, other: &Self) -> bool {
        let wiring = |it: &Self| (it.subnet, it.gateway, it.mtu, it.is_encrypted, it.own_host);
        wiring(self) == wiring(other)
            && self.accepts_clear == other.accepts_clear
            && self.other_hosts == other.other_hosts
    }

    /// The largest packet that crosses between hosts in one piece.
    pub fn path_mtu(&self) -> u32 {
        self.mtu.saturating_sub(if self.is_encrypted { tunnel::headers(self.own_host) } else { 0 })
    }

    /// Keeps the gateway address that this host's running containers use, which was assigned to its
    /// former node, unless a live node has that address now.
    pub fn keep_gateway(&mut self, in_use: Ipv4Addr, catalog: &Catalog) {
        let holder = catalog.addresses.gateway_holder(in_use).and_then(|id| catalog.nodes.get(&id));
        let is_free =
            holder.is_none_or(|it| it.is_lost() || it.profile.address.ip() == self.own_host);
        if is_free && self.subnet.gateways().contains(&in_use) {
            self.gateway = in_use;
        }
    }
}

/// The healthy tasks behind a service's address.
#[derive(Clone, Debug, PartialEq)]
pub struct Virtual {
    pub tasks: Vec<Endpoint>,
    /// No task is healthy, but one is on its way.
    pub is_awaited: bool,
    /// Connections to any other task are reset, because that is a former primary.
    pub is_replicated: bool,
}

/// What each service adds to an [`Overlay`] and its [`Names`], so that it can be removed again.
#[derive(Default)]
pub(super) struct OverlayParts {
    /// The networks that this node's containers are on.
    networks: BTreeMap<String, Network>,
    services: BTreeMap<ServiceId, Part>,
}

#[derive(Default)]
struct Network {
    members: BTreeSet<Ipv4Addr>,
    /// How many of them are on this node.
    local: usize,
}

#[derive(Default)]
struct Part {
    /// The address of each container, with each of its networks.
    members: Vec<(String, Ipv4Addr)>,
    names: Names,
}

impl Part {
    /// Leaves out the names, which depend on the other services' networks.
    fn of(targets: &Targets, service: &Service) -> Self {
        let mut part = Self::default();
        for (task, revision, node) in service.placements() {
            let Some(address) = targets.catalog.addresses.of(Holder::Task(task)) else { continue };
            let networking = &service.template(revision).networking;
            part.members.extend(networking.networks.keys().map(|it| (it.clone(), address)));
            if node == Some(targets.standpoint.me) {
                part.names.clients.insert(address, Client::new(service, networking));
            }
        }
        part
    }

    /// Yields a network once for each local container on it.
    fn local_networks(&self) -> impl Iterator<Item = &String> {
        self.names.clients.values().flat_map(|it| &it.networks)
    }
}

impl OverlayParts {
    pub fn plan(&mut self, targets: &Targets, names: &mut Names) -> Option<Overlay> {
        let (catalog, me) = (targets.catalog, targets.standpoint.me);
        let (subnet, node) = (catalog.addresses.subnet?, catalog.nodes.get(&me)?);
        let gateway = catalog
            .addresses
            .of(Holder::Node(me))
            .filter(|_| catalog.addresses.has_room_for(node))?;
        let own_host = node.profile.address.ip();
        let hosts = catalog.nodes.values().filter(|it| it.profile.underlay.is_some());
        let is_encrypted = catalog.encrypts_traffic() && spans_hosts(catalog);
        let mut overlay = Overlay {
            subnet,
            gateway,
            mtu: tunnel::path_mtu(catalog).saturating_sub(if own_host.is_ipv4() { 50 } else { 70 }),
            is_encrypted,
            accepts_clear: !is_encrypted,
            own_host,
            other_hosts: hosts
                .map(|it| it.profile.address.ip())
                .filter(|ip| *ip != own_host && ip.is_ipv4() == own_host.is_ipv4())
                .collect(),
            networks: BTreeSet::new(),
            sealed: BTreeSet::new(),
            local: BTreeSet::new(),
            virtuals: BTreeMap::new(),
        };
        let parts = Vec::from_iter(catalog.services.values().map(|it| (it, Part::of(targets, it))));
        for network in parts.iter().flat_map(|(_, it)| it.local_networks()) {
            self.networks.entry(network.clone()).or_default().local += 1;
        }
        names.subnet = Some(subnet);
        for (service, part) in parts {
            names.merge(self.add(targets, service, part, &mut overlay));
        }
        overlay.networks = self.member_sets();
        Some(overlay)
    }

    /// Applies a change of one service's tasks. Returns `None`, leaving partial state, if this node
    /// joins or leaves a network, or an address comes from a service that is not updated yet.
    pub fn follow(
        &mut self,
        targets: &Targets,
        service: &Service,
        overlay: &mut Overlay,
    ) -> Option<NameChange> {
        let (old, new) = (self.services.remove(&service.id)?, Part::of(targets, service));
        for network in new.local_networks() {
            self.networks.get_mut(network)?.local += 1;
        }
        for network in old.local_networks() {
            self.networks.get_mut(network).filter(|it| it.local > 1)?.local -= 1;
        }
        for (network, address) in &old.members {
            self.networks.get_mut(network).map(|it| it.members.remove(address));
        }
        for address in old.names.clients.keys() {
            overlay.local.remove(address);
            overlay.sealed.remove(address);
        }
        let is_taken = |(network, address): &(String, Ipv4Addr)| {
            overlay.local.contains(address)
                || self.networks.get(network).is_some_and(|it| it.members.contains(address))
        };
        if new.members.iter().any(is_taken) {
            return None;
        }
        let has_same_members = old.members == new.members;
        let added = self.add(targets, service, new, overlay).clone();
        if !has_same_members {
            overlay.networks = self.member_sets();
        }
        Some(NameChange { removed: old.names, added })
    }

    fn add(
        &mut self,
        targets: &Targets,
        service: &Service,
        mut part: Part,
        overlay: &mut Overlay,
    ) -> &Names {
        for (network, address) in &part.members {
            self.networks.get_mut(network).map(|it| it.members.insert(*address));
        }
        for (address, client) in &part.names.clients {
            overlay.local.insert(*address);
            overlay.sealed.extend(client.is_sealed.then_some(address));
        }
        if !self.networks.is_empty() {
            overlay.virtuals.extend(name(service, targets, &self.networks, &mut part.names));
        }
        &self.services.entry(service.id).or_insert(part).names
    }

    fn member_sets(&self) -> BTreeSet<BTreeSet<Ipv4Addr>> {
        self.networks.values().map(|it| it.members.clone()).collect()
    }
}

/// Adds `service`'s names on the `local` networks, and returns its address if it is on any.
fn name(
    service: &Service,
    targets: &Targets,
    local: &BTreeMap<String, Network>,
    names: &mut Names,
) -> Option<(Ipv4Addr, Virtual)> {
    let address = targets.catalog.addresses.of(Holder::Service(service.id))?;
    let ipv4 =
        |it: &Endpoint| if let IpAddr::V4(address) = it.address { Some(address) } else { None };
    let addresses = |all: &[&Endpoint]| Vec::from_iter(all.iter().filter_map(|it| ipv4(it)));
    let [leading, endpoints] = [targets.of(service), targets.all(service)]
        .map(|all| Vec::from_iter(all.into_iter().filter(|it| ipv4(it).is_some())));
    let (tasks, is_replicated) = (addresses(&endpoints), service.replication.is_some());
    // Only a virtual address lets the connections to a former primary be reset.
    let is_direct = service.target().networking.round_robin && !is_replicated;
    let front = if is_direct { &tasks[..] } else { &[address] };
    let replicas = is_replicated.then(|| addresses(&targets.replicas(service)));
    let own =
        [service.name.name.clone(), format!("{}_{}", service.name.project, service.name.name)];
    let templates = service.templates_in_use().filter(|template| template.may_listen());
    let mut is_visible = false;
    for (network, attachment) in
        templates.flat_map(|it| &it.networking.networks).filter(|(it, _)| local.contains_key(*it))
    {
        is_visible = true;
        let known_as: BTreeSet<_> = own.iter().chain(&attachment.aliases).collect();
        for name in &known_as {
            names.add(service, network, name, front);
            names.add(service, network, &format!("tasks.{name}"), &tasks);
            if let Some(replicas) = &replicas {
                names.add(service, network, &format!("replicas.{name}"), replicas);
            }
        }
        names.add_pointer(address, network, &own[1]);
        for (endpoint, task) in endpoints.iter().zip(&tasks) {
            let slot = service.tasks.get(&endpoint.task).map_or(0, |it| it.slot);
            let name = format!("{}.{slot}.{}", own[1], endpoint.task);
            names.add(service, network, &name, &[*task]);
            names.add_pointer(*task, network, &name);
            let hostname = endpoint.hostname.iter().filter(|it| !known_as.contains(it));
            hostname.for_each(|name| names.add(service, network, name, &[*task]));
        }
    }
    let is_awaited = leading.is_empty() && expects_tasks(service);
    is_visible.then(|| {
        (
            address,
            Virtual { tasks: leading.into_iter().cloned().collect(), is_awaited, is_replicated },
        )
    })
}
