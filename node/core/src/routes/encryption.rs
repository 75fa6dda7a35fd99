//! Whether a mesh encrypts traffic between hosts, what prevents that, and who may join it.

use super::tunnel::{have_tunnel, share_host};
use crate::{
    catalog::{Catalog, Rejection, state::wireguard_port_publisher},
    codec::Feature,
    ids::ServiceName,
    model::{Node, Profile, WIREGUARD_PORT},
    text,
};

/// What a node needs to have a tunnel. It completes "encryption needs …".
pub const TUNNEL_NEEDS: &str = "root, a host with no other node, and a container engine that \
                                passes `meshnode doctor` (or none)";
/// Advice for a mesh with a node that cannot encrypt.
pub const TURN_OFF: &str = "if the network between the hosts is trusted, run `meshnode settings \
                            set encrypt-traffic false` on a member";

/// Why the traffic between a mesh's hosts is in the clear.
#[derive(Clone, Debug, PartialEq)]
pub enum Unencrypted {
    TurnedOff,
    OldFormat,
    /// Holds the nodes' names.
    UnableNodes(Vec<String>),
    MixedFamilies,
    PortPublished(ServiceName),
    LostNodes(Vec<String>),
    /// Nothing prevents encryption, but the tunnel has not yet passed its test.
    Untested,
}

impl Unencrypted {
    pub fn message(&self) -> String {
        let reason = match self {
            Self::TurnedOff => "an admin turned encryption off".into(),
            Self::OldFormat => "the mesh still uses the format of an earlier version".into(),
            Self::UnableNodes(names) => format!("{} cannot encrypt", text::list(names)),
            Self::MixedFamilies => "some nodes advertise IPv4 addresses, and others IPv6".into(),
            Self::PortPublished(service) => {
                format!("{service} publishes UDP port {WIREGUARD_PORT}, which the tunnel needs")
            }
            Self::LostNodes(names) => {
                format!("the tunnel cannot be tested on lost nodes ({})", text::list(names))
            }
            Self::Untested => "the tunnel has not yet worked between every pair of nodes".into(),
        };
        format!("traffic between hosts is not encrypted, because {reason}")
    }

    pub fn remedy(&self) -> String {
        let open = format!("open UDP port {WIREGUARD_PORT} between the hosts");
        let step = match self {
            Self::TurnedOff => {
                return format!("{open}, and run `meshnode settings set encrypt-traffic true`");
            }
            Self::OldFormat => format!(
                "upgrade every node, {open}, and run `meshnode settings set format {}`",
                Feature::DefaultEncryption.level()
            ),
            Self::UnableNodes(_) => format!("give every node {TUNNEL_NEEDS}"),
            Self::MixedFamilies => "give every node an --advertise address of one family".into(),
            Self::PortPublished(_) => "publish another port".into(),
            Self::LostNodes(_) => "start them, or remove them with `meshnode node rm`".into(),
            Self::Untested => format!("{open}, and see `meshnode doctor` for the pairs that fail"),
        };
        format!("{step}; encryption then starts automatically")
    }
}

pub fn spans_hosts(catalog: &Catalog) -> bool {
    let mut profiles = catalog.nodes.values().map(|it| &it.profile);
    profiles.next().is_some_and(|first| profiles.any(|it| !share_host(first, it)))
}

/// The nodes that cannot encrypt in a mesh that does, and so cannot reach other hosts.
pub fn nodes_without_encryption(catalog: &Catalog) -> impl Iterator<Item = &Node> {
    let is_needed = catalog.encrypts_traffic() && spans_hosts(catalog);
    let nodes = catalog.nodes.values().map(|it| &**it);
    nodes.filter(move |it| is_needed && it.profile.underlay.is_none())
}

/// `None` if the mesh encrypts, or if its traffic never leaves one host.
pub fn why_unencrypted(catalog: &Catalog) -> Option<Unencrypted> {
    (!catalog.encrypts_traffic() && spans_hosts(catalog))
        .then(|| obstacle_to_encryption(catalog).unwrap_or(Unencrypted::Untested))
}

/// Whether to turn encryption on as soon as the tunnel passes its test.
pub fn is_ready_for_encryption(catalog: &Catalog) -> bool {
    !*catalog.settings.encrypt_traffic && obstacle_to_encryption(catalog).is_none()
}

fn obstacle_to_encryption(catalog: &Catalog) -> Option<Unencrypted> {
    if *catalog.settings.encryption_declined {
        return Some(Unencrypted::TurnedOff);
    }
    if !catalog.has(Feature::DefaultEncryption) {
        return Some(Unencrypted::OldFormat);
    }
    if let Some(service) = wireguard_port_publisher(catalog) {
        return Some(Unencrypted::PortPublished(service.clone()));
    }
    if !spans_hosts(catalog) {
        return None;
    }
    let names = |is_one: fn(&Node) -> bool| {
        let nodes = catalog.nodes.values().filter(|it| is_one(it));
        let mut names = Vec::from_iter(nodes.map(|it| it.name().to_owned()));
        names.sort();
        (!names.is_empty()).then_some(names)
    };
    let is_mixed = names(|it| it.profile.address.is_ipv4())
        .and(names(|it| it.profile.address.is_ipv6()))
        .is_some();
    names(|it| it.profile.underlay.is_none())
        .map(Unencrypted::UnableNodes)
        .or(is_mixed.then_some(Unencrypted::MixedFamilies))
        .or_else(|| names(Node::is_lost).map(Unencrypted::LostNodes))
}

/// Refuses a new node that could not exchange traffic with the other hosts. Tasks would still
/// be placed on it, and nothing could reach them.
pub fn check_newcomer_can_encrypt(catalog: &Catalog, newcomer: &Profile) -> Result<(), Rejection> {
    let members = catalog.nodes.values().map(|it| &it.profile);
    let elsewhere = Vec::from_iter(members.filter(|it| !share_host(it, newcomer)));
    if !catalog.encrypts_traffic()
        || !catalog.has(Feature::DefaultEncryption)
        || catalog.nodes.contains_key(&newcomer.id())
        || elsewhere.is_empty()
        || elsewhere.iter().any(|it| have_tunnel(it, newcomer))
    {
        return Ok(());
    }
    let (fault, remedy) = if newcomer.underlay.is_none() {
        ("this node cannot encrypt".into(), format!("Give this node {TUNNEL_NEEDS}"))
    } else if elsewhere.iter().all(|it| it.underlay.is_none()) {
        let names = text::list(elsewhere.iter().map(|it| &it.name));
        (format!("{names} cannot encrypt"), format!("Give every node {TUNNEL_NEEDS}"))
    } else {
        let family = if newcomer.address.is_ipv4() { "IPv6" } else { "IPv4" };
        (
            format!("its tunnels use {family}"),
            format!("Give this node an {family} address with --advertise"),
        )
    };
    Err(Rejection::Refused(format!(
        "the mesh encrypts the traffic between its hosts, and {fault}. {remedy}; or, \
         {TURN_OFF}, and join again"
    )))
}
