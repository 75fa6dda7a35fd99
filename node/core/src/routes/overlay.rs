//! One node's part of the containers' network. It covers only the networks that the node's own
//! containers are on.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
};

use serde::{Deserialize, Serialize};

use super::{Targets, tunnel};
use crate::{
    catalog::{Catalog, Holder, Subnet},
    ids::NodeId,
    model::{Endpoint, Service},
};

/// What the kernel is to be told.
#[derive(Clone, Debug, PartialEq)]
pub struct Overlay {
    pub subnet: Subnet,
    pub gateway: Ipv4Addr,
    /// Of its links. Encryption does not lower it, as running containers keep theirs.
    pub mtu: u32,
    /// Its packets go through the tunnel.
    pub is_encrypted: bool,
    /// The hosts, whose packets alone are let in.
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
    /// The largest packet that crosses between hosts in one piece.
    pub fn path_mtu(&self) -> u32 {
        self.mtu.saturating_sub(if self.is_encrypted { tunnel::headers(self.own_host) } else { 0 })
    }

    /// Keeps to the gateway that this host's running containers have, which a former self of this node
    /// was given, unless a live node has it now.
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
    /// There is none, and one is on its way.
    pub is_awaited: bool,
}

/// What this node's containers find by name.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Names {
    pub clients: BTreeMap<Ipv4Addr, Client>,
    /// By name, in lower case.
    records: BTreeMap<String, Vec<Record>>,
    /// The name of each address, on each of its networks.
    pointers: BTreeMap<Ipv4Addr, BTreeMap<String, String>>,
    subnet: Option<Subnet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    project: String,
    networks: BTreeSet<String>,
    pub is_sealed: bool,
    pub nameservers: Vec<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Record {
    network: String,
    project: String,
    addresses: Vec<Ipv4Addr>,
}

impl Names {
    /// Nothing unless `name` is a service's that `client` can see. Where projects share a network
    /// and a name, each gets its own. As in Docker, `NAME.NETWORK` is the name on that network.
    pub fn look_up(&self, client: &Client, name: &str) -> Option<BTreeSet<Ipv4Addr>> {
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        let on_one = || {
            let mut parts =
                client.networks.iter().filter_map(|it| Some((before_network(&name, it)?, it)));
            parts.find_map(|(name, network)| self.look_up_on(client, name, |it| it == network))
        };
        self.look_up_on(client, &name, |network| client.networks.contains(network)).or_else(on_one)
    }

    /// Whether `name` could only be a service's, so that no other server is to hear of it.
    pub fn is_internal(&self, client: &Client, name: &str) -> bool {
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        // A network may be called `app` or `net`, but no domain outside has an underscore.
        client.networks.iter().any(|it| it.contains('_') && before_network(&name, it).is_some())
    }

    /// Nothing unless `address` is of the containers' network; then its name, if `client` can see it.
    pub fn look_up_address(&self, client: &Client, address: Ipv4Addr) -> Option<Option<String>> {
        self.subnet.filter(|it| it.0.contains(&address))?;
        let mut names = self.pointers.get(&address).into_iter().flatten();
        let visible = names.find(|(network, _)| client.networks.contains(*network));
        Some(visible.map(|(network, name)| format!("{name}.{network}")))
    }

    fn look_up_on(
        &self,
        client: &Client,
        name: &str,
        is_wanted: impl Fn(&String) -> bool + Copy,
    ) -> Option<BTreeSet<Ipv4Addr>> {
        let visible = self.records.get(name)?.iter().filter(move |it| is_wanted(&it.network));
        let is_own = |record: &Record| record.project == client.project;
        let nearest = visible.clone().map(is_own).max()?;
        Some(
            visible
                .filter(|it| is_own(it) == nearest)
                .flat_map(|it| it.addresses.clone())
                .collect(),
        )
    }

    fn add(&mut self, service: &Service, network: &str, name: &str, addresses: &[Ipv4Addr]) {
        let record = Record {
            network: network.into(),
            project: service.name.project.clone(),
            addresses: addresses.into(),
        };
        self.records.entry(name.to_ascii_lowercase()).or_default().push(record);
    }
}

fn before_network<'a>(name: &'a str, network: &str) -> Option<&'a str> {
    name.strip_suffix(&network.to_ascii_lowercase())?.strip_suffix('.')
}

pub(super) fn plan(catalog: &Catalog, me: NodeId, targets: &Targets) -> Option<(Overlay, Names)> {
    let (subnet, node) = (catalog.addresses.subnet?, catalog.nodes.get(&me)?);
    if !catalog.addresses.has_room_for(node) {
        return None;
    }
    let (own_host, hosts) = (node.profile.address.ip(), || {
        catalog.nodes.values().filter(|it| it.profile.underlay.is_some())
    });
    let headers = if own_host.is_ipv4() { 50 } else { 70 };

    let (mut members, mut names) =
        (BTreeMap::<&str, BTreeSet<_>>::new(), Names { subnet: Some(subnet), ..Names::default() });
    for service in catalog.services.values() {
        for (task, revision, node) in service.placements() {
            let Some(address) = catalog.addresses.of(Holder::Task(task)) else { continue };
            let networking = &service.template(revision).networking;
            networking
                .networks
                .keys()
                .for_each(|it| _ = members.entry(it).or_default().insert(address));
            if node == Some(me) {
                let client = Client {
                    project: service.name.project.clone(),
                    networks: networking.networks.keys().cloned().collect(),
                    is_sealed: networking.networks.values().all(|it| it.internal),
                    nameservers: networking.nameservers.clone(),
                };
                names.clients.insert(address, client);
            }
        }
    }
    let local: BTreeSet<String> =
        names.clients.values().flat_map(|it| it.networks.clone()).collect();
    members.retain(|network, _| local.contains(*network));
    let services = catalog.services.values().take_while(|_| !local.is_empty());
    let virtuals = services
        .filter_map(|service| name(catalog, service, targets, &local, &mut names))
        .collect();
    let overlay = Overlay {
        subnet,
        gateway: catalog.addresses.of(Holder::Node(me))?,
        mtu: tunnel::path_mtu(catalog).saturating_sub(headers),
        is_encrypted: catalog.encrypts_traffic(),
        own_host,
        other_hosts: hosts()
            .map(|it| it.profile.address.ip())
            .filter(|ip| *ip != own_host && ip.is_ipv4() == own_host.is_ipv4())
            .collect(),
        networks: members.into_values().collect(),
        sealed: names
            .clients
            .iter()
            .filter(|(_, it)| it.is_sealed)
            .map(|(address, _)| *address)
            .collect(),
        local: names.clients.keys().copied().collect(),
        virtuals,
    };
    Some((overlay, names))
}

/// Enters `service`'s names on the `local` networks, and returns its address if it has any there.
fn name(
    catalog: &Catalog,
    service: &Service,
    targets: &Targets,
    local: &BTreeSet<String>,
    names: &mut Names,
) -> Option<(Ipv4Addr, Virtual)> {
    let address = catalog.addresses.of(Holder::Service(service.id))?;
    let ipv4 =
        |it: &Endpoint| if let IpAddr::V4(address) = it.address { Some(address) } else { None };
    let endpoints: Vec<_> =
        targets.of(service).iter().map(|(it, _)| *it).filter(|it| ipv4(it).is_some()).collect();
    let tasks: Vec<_> = endpoints.iter().filter_map(|it| ipv4(it)).collect();
    let front = if service.target().networking.round_robin { &tasks[..] } else { &[address] };
    let own =
        [service.name.name.clone(), format!("{}_{}", service.name.project, service.name.name)];
    let templates = service.templates_in_use().filter(|template| template.may_listen());
    let mut is_visible = false;
    for (network, attachment) in
        templates.flat_map(|it| &it.networking.networks).filter(|(it, _)| local.contains(*it))
    {
        is_visible = true;
        let known_as: BTreeSet<_> = own.iter().chain(&attachment.aliases).collect();
        for name in &known_as {
            names.add(service, network, name, front);
            names.add(service, network, &format!("tasks.{name}"), &tasks);
        }
        names.pointers.entry(address).or_default().insert(network.clone(), own[1].clone());
        for (endpoint, task) in endpoints.iter().zip(&tasks) {
            let slot = service.tasks.get(&endpoint.task).map_or(0, |it| it.slot);
            let name = format!("{}.{slot}.{}", own[1], endpoint.task);
            names.add(service, network, &name, &[*task]);
            names.pointers.entry(*task).or_default().insert(network.clone(), name);
            let hostname = endpoint.hostname.iter().filter(|it| !known_as.contains(it));
            hostname.for_each(|name| names.add(service, network, name, &[*task]));
        }
    }
    let is_awaited = endpoints.is_empty() && super::expects_tasks(service);
    is_visible
        .then(|| (address, Virtual { tasks: endpoints.into_iter().cloned().collect(), is_awaited }))
}
