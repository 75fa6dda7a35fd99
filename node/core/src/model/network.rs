//! How a task is reached.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    net::{IpAddr, SocketAddr},
    ops::Range,
};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{AppProtocol, IngressRule, ProxyProtocol};
use crate::{
    codec::Since,
    ids::{ServiceId, TaskId},
    words::words,
};

/// The UDP port of the containers' network. It is also the mesh's default TCP port, so a firewall
/// has only one number to open.
pub const VXLAN_PORT: u16 = 7421;
/// The containers' DNS server. The kernel redirects port 53 here, so that 53 stays free on the
/// host.
pub const DNS_PORT: u16 = 7422;
pub const RESERVED_PORTS: &[u16] = &[VXLAN_PORT, DNS_PORT];
/// UDP. It is not reserved, because a service deployed with version 0.1 may publish it.
pub const WIREGUARD_PORT: u16 = 7423;
/// For tasks that listen on their host. The range is below the kernel's ephemeral ports, so an
/// outgoing connection cannot take one first.
pub const TASK_PORTS: Range<u16> = 20_000..30_000;
/// The link that joins a host's containers to that network.
pub const BRIDGE: &str = "meshnode0";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Networking {
    /// Keyed by the network's mesh-wide name.
    pub networks: BTreeMap<String, Attachment>,
    pub ports: Vec<Port>,
    /// Ports that it listens on and does not publish.
    pub expose: Vec<u16>,
    /// The service's name resolves to its tasks' addresses, not to one virtual address.
    pub round_robin: bool,
    /// DNS servers for names outside the mesh. If empty, the host's are used.
    pub nameservers: Vec<IpAddr>,
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub ingress: Since<2, Vec<IngressRule>>,
    /// The target ports that are balanced per request.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub http_ports: Since<2, BTreeMap<u16, AppProtocol>>,
    /// The other balanced TCP ports get each client's address by the PROXY protocol.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub proxy_protocol: Since<2, Option<ProxyProtocol>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Attachment {
    pub aliases: BTreeSet<String>,
    /// The network has no route out of the mesh.
    pub internal: bool,
    /// Swarm's option. It turns on encryption for the whole mesh.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub encrypted: Since<2, bool>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Port {
    /// The catalog chooses one if the file does not.
    pub published: Option<u16>,
    pub target: u16,
    pub protocol: Protocol,
    /// All of a host's addresses if absent.
    pub host_ip: Option<IpAddr>,
    pub mode: PortMode,
}

words! {
    Protocol {
        Tcp = "tcp",
        Udp = "udp",
    }
}

words! {
    PortMode {
        /// On every node, and balanced over the healthy tasks.
        Ingress = "ingress",
        /// Only where a task runs, and to that task.
        Host = "host",
    }
}

/// Where a task takes connections.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub service: ServiceId,
    pub task: TaskId,
    pub address: IpAddr,
    /// Maps each target port to the actual port at that address. If empty, they are the same.
    pub ports: BTreeMap<u16, u16>,
    /// The port that a process bound to this service connects to.
    pub main_port: Option<u16>,
    pub hostname: Option<String>,
}

impl Endpoint {
    /// The address of tasks that use the network of the host at `own`. In a one-machine mesh this
    /// also reaches tasks that listen only on localhost.
    pub fn address_on_host(own: IpAddr) -> IpAddr {
        if own.is_loopback() { IpAddr::from([127, 0, 0, 1]) } else { own }
    }

    pub fn socket(&self, port: u16) -> Option<SocketAddr> {
        let actual = if self.ports.is_empty() { Some(&port) } else { self.ports.get(&port) };
        Some(SocketAddr::new(self.address, *actual?))
    }
}

impl Networking {
    pub fn is_encrypted(&self) -> bool {
        self.networks.values().any(|it| *it.encrypted)
    }

    pub fn ports_of(&self, mode: PortMode) -> impl Iterator<Item = &Port> {
        self.ports.iter().filter(move |port| port.mode == mode)
    }

    /// Every port that it is known to listen on, the main one first.
    pub fn targets(&self) -> impl Iterator<Item = u16> {
        let declared = self.ports.iter().map(|port| port.target).chain(self.expose.iter().copied());
        declared.chain(self.ingress.iter().filter_map(|rule| rule.port))
    }

    /// The PROXY header, if any, that a task expects on each connection to `target`.
    pub fn proxy_protocol_at(&self, target: u16) -> Option<ProxyProtocol> {
        let is_it = |port: &Port| (port.target, port.protocol) == (target, Protocol::Tcp);
        self.proxy_protocol.filter(|_| {
            self.ports_of(PortMode::Ingress).any(is_it) && !self.http_ports.contains_key(&target)
        })
    }
}

impl Port {
    pub(super) fn tcp(published: u16, target: u16, mode: PortMode) -> Self {
        Self { published: Some(published), target, protocol: Protocol::Tcp, host_ip: None, mode }
    }

    /// Whether the two cannot both be bound on one host.
    pub fn clashes_with(&self, other: &Self) -> bool {
        let same_address = self.host_ip.zip(other.host_ip).is_none_or(|(own, other)| own == other);
        self.published.is_some()
            && (self.published, self.protocol) == (other.published, other.protocol)
            && same_address
    }
}

/// "*:8080->80/tcp".
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host_ip {
            Some(IpAddr::V6(ip)) => write!(f, "[{ip}]")?,
            Some(ip) => write!(f, "{ip}")?,
            None => f.write_str("*")?,
        }
        write!(f, ":{}->{}/{}", self.published.unwrap_or(0), self.target, self.protocol)?;
        f.write_str(if self.mode == PortMode::Host { " (host)" } else { "" })
    }
}
