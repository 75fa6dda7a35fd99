//! The names of services and tasks, as one node's containers see them.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr},
};

use serde::{Deserialize, Serialize};

use crate::{
    catalog::Subnet,
    model::{Networking, Service},
};

/// The DNS records that this node's containers can resolve.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Names {
    pub clients: BTreeMap<Ipv4Addr, Client>,
    /// Keyed by lower-case name. Each list is sorted.
    records: BTreeMap<String, Vec<Record>>,
    /// The name of each address, on each of its networks.
    pointers: BTreeMap<Ipv4Addr, BTreeSet<(String, String)>>,
    pub(super) subnet: Option<Subnet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Client {
    project: String,
    pub(super) networks: BTreeSet<String>,
    pub is_sealed: bool,
    pub nameservers: Vec<IpAddr>,
}

/// One service's clients and names, before and after a change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NameChange {
    pub(super) removed: Names,
    pub(super) added: Names,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Record {
    network: String,
    project: String,
    addresses: Vec<Ipv4Addr>,
}

impl Client {
    pub(super) fn new(service: &Service, networking: &Networking) -> Self {
        Self {
            project: service.name.project.clone(),
            networks: networking.networks.keys().cloned().collect(),
            is_sealed: networking.networks.values().all(|it| it.internal),
            nameservers: networking.nameservers.clone(),
        }
    }
}

impl Names {
    /// `None` unless `name` is a service that `client` can see. If projects share a network and a
    /// name, each resolves its own. As in Docker, `NAME.NETWORK` is the name on that network.
    pub fn look_up(&self, client: &Client, name: &str) -> Option<BTreeSet<Ipv4Addr>> {
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        let on_one = || {
            let mut parts =
                client.networks.iter().filter_map(|it| Some((before_network(&name, it)?, it)));
            parts.find_map(|(name, network)| self.look_up_on(client, name, |it| it == network))
        };
        self.look_up_on(client, &name, |network| client.networks.contains(network)).or_else(on_one)
    }

    /// Whether `name` can only be a service's, and so must not be forwarded upstream.
    pub fn is_internal(&self, client: &Client, name: &str) -> bool {
        let name = name.trim_end_matches('.').to_ascii_lowercase();
        // A network may be called `app` or `net`, but no domain outside has an underscore.
        client.networks.iter().any(|it| it.contains('_') && before_network(&name, it).is_some())
    }

    /// `None` outside the container network. Otherwise the name, if `client` can see it.
    pub fn look_up_address(&self, client: &Client, address: Ipv4Addr) -> Option<Option<String>> {
        self.subnet.filter(|it| it.0.contains(&address))?;
        let mut names = self.pointers.get(&address).into_iter().flatten();
        let visible = names.find(|(network, _)| client.networks.contains(network));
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

    pub fn apply(&mut self, NameChange { removed, added }: &NameChange) {
        removed.clients.keys().for_each(|address| _ = self.clients.remove(address));
        for (name, gone) in &removed.records {
            let mut held = self.records.remove(name).unwrap_or_default();
            gone.iter().for_each(|it| _ = held.binary_search(it).map(|at| held.remove(at)));
            self.records.extend((!held.is_empty()).then(|| (name.clone(), held)));
        }
        for (address, gone) in &removed.pointers {
            let held = &self.pointers.remove(address).unwrap_or_default() - gone;
            self.pointers.extend((!held.is_empty()).then_some((*address, held)));
        }
        self.merge(added);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.clients.extend(other.clients.clone());
        for (name, records) in &other.records {
            let held = self.records.entry(name.clone()).or_default();
            held.extend(records.clone());
            held.sort();
        }
        for (address, names) in &other.pointers {
            self.pointers.entry(*address).or_default().extend(names.clone());
        }
    }

    pub(super) fn add_pointer(&mut self, address: Ipv4Addr, network: &str, name: &str) {
        self.pointers.entry(address).or_default().insert((network.into(), name.into()));
    }

    pub(super) fn add(
        &mut self,
        service: &Service,
        network: &str,
        name: &str,
        addresses: &[Ipv4Addr],
    ) {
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
