//! Networks and ports.

use std::net::IpAddr;

use mesh_core::{
    codec::Since,
    model::{Attachment, NetworkMode, Port, PortMode, Protocol, ServiceSpec, Template},
};

use super::{context::Context, ingress::APP_PROTOCOLS};
use crate::{
    complete::resource_name,
    error::Result,
    fields::Fields,
    long_form::port_range,
    yaml::{Map, Node},
};

const OWN_ADDRESSES: &str = "meshnode assigns addresses; reach a service by its name";

const IGNORED_FOR_A_NETWORK: &[(&str, &str)] = &[
    ("ipam", OWN_ADDRESSES),
    ("attachable", "a container that meshnode did not start cannot join the network"),
    ("enable_ipv4", "containers always have IPv4"),
    ("enable_ipv6", "containers have only IPv4"),
    ("labels", "the network does not exist in the Docker engine, so nothing reads its labels"),
];

const IGNORED_FOR_AN_ATTACHMENT: &[(&str, &str)] = &[
    ("ipv4_address", OWN_ADDRESSES),
    ("ipv6_address", OWN_ADDRESSES),
    ("link_local_ips", OWN_ADDRESSES),
    ("mac_address", OWN_ADDRESSES),
    ("driver_opts", "meshnode's networks have no driver"),
    ("interface_name", "a container has one interface for all its networks"),
    ("priority", "a container has one interface for all its networks"),
    ("gw_priority", "a container has one interface for all its networks"),
];

pub(super) fn read(cx: &mut Context, fields: &mut Fields, template: &mut Template) -> Result<()> {
    let is_process = template.container().is_none();
    let mut mode =
        fields.get("network_mode", |node| network_mode(node, is_process))?.unwrap_or_default();
    let networks = &mut template.networking.networks;
    fields.get("networks", |node| {
        for (key, (at, options)) in node.map()? {
            if is_process && key != "default" {
                return Err(at.error("a process uses its host's network, and cannot join another"));
            }
            let (name, attachment) = read_attachment(cx, &Node::string(key, at), options)?;
            // This is how a stack file asks for the host's network.
            match name.as_str() {
                "host" => mode = NetworkMode::Host,
                _ => drop(networks.insert(name, attachment)),
            }
        }
        Ok(())
    })?;
    // A service on the host's network can still be found by name within its project.
    if networks.is_empty() && mode != NetworkMode::None {
        networks.insert(format!("{}_default", cx.project), Attachment::default());
    }
    if !is_process {
        fields.set("dns", &mut template.networking.nameservers, |node| node.each(address))?;
        fields.get("links", |node| node.each(Node::owned))?;
        if let Some(name) = fields.get("container_name", Node::text)? {
            networks.values_mut().for_each(|it| _ = it.aliases.insert(name.into()));
            let why = "the container is named after its task, but this name still works in DNS";
            fields.ignore(&[("container_name", why)], &mut cx.warnings);
        }
    }
    fields.set("expose", &mut template.networking.expose, |node| node.each(exposed))?;
    fields.set("ports", &mut template.networking.ports, |node| {
        node.each(|item| {
            let port = read_port(cx, item, is_process, mode)?;
            // Any other protocol is forwarded as plain TCP or UDP.
            let known = item.get("app_protocol").and_then(|it| it.one_of(APP_PROTOCOLS).ok());
            let known =
                known.filter(|_| (port.mode, port.protocol) == (PortMode::Ingress, Protocol::Tcp));
            template.networking.http_ports.extend(known.map(|it| (port.target, it)));
            Ok(port)
        })
    })?;
    template.container_mut().into_iter().for_each(|container| container.network_mode = mode);
    Ok(())
}

fn read_attachment(
    cx: &mut Context,
    reference: &Node,
    options: &Node,
) -> Result<(String, Attachment)> {
    let nothing = Node::null(&reference.at);
    // Swarm creates an undeclared network too. That is safe: a new network only isolates services.
    let declaration = cx.declaration("networks", reference).unwrap_or_else(|error| {
        cx.warn(reference, format!("{}; treating it as a network of this project", error.message));
        &nothing
    });
    let mut encrypted = Since(false);
    let internal = declaration.fields(|fields| {
        fields.get("name", Node::text)?;
        fields.get("external", Node::boolean)?;
        fields.get("driver", |node| node.one_of(&[("overlay", ()), ("bridge", ())]))?;
        let options = fields.get("driver_opts", Node::map)?.into_iter().flatten();
        for (key, (at, _)) in options {
            // As in Swarm, any value turns it on.
            if key == "encrypted" {
                *encrypted = true;
            } else {
                let why = "meshnode's networks have no driver";
                let warning = format!("`{key}` of `driver_opts` is ignored: {why}");
                cx.warn(&Node::string(key, at), warning);
            }
        }
        fields.ignore(IGNORED_FOR_A_NETWORK, &mut cx.warnings);
        fields.flag("internal")
    })?;
    let aliases = options.fields(|fields| {
        fields.ignore(IGNORED_FOR_AN_ATTACHMENT, &mut cx.warnings);
        fields.get("aliases", |node| node.each(Node::owned))
    })?;
    let aliases = aliases.into_iter().flatten().collect();
    let name = resource_name(cx.project, reference.text()?, declaration);
    Ok((name, Attachment { aliases, internal, encrypted }))
}

fn read_port(
    cx: &mut Context,
    node: &Node,
    is_process: bool,
    network: NetworkMode,
) -> Result<Port> {
    let mut port = node.fields(|fields| {
        // `name` is only documentation, and the caller reads `app_protocol`.
        fields.node("name");
        fields.node("app_protocol");
        let published = fields.get("published", |it| read_published(cx, it))?.flatten();
        let target = fields.get("target", Node::port)?.or(published);
        Ok(Port {
            published,
            target: target.ok_or_else(|| node.missing("target"))?,
            protocol: fields
                .get("protocol", |it| it.one_of(Protocol::WORDS))?
                .unwrap_or(Protocol::Tcp),
            host_ip: fields.get("host_ip", address)?.filter(|ip| !ip.is_unspecified()),
            mode: fields.get("mode", |it| it.one_of(PortMode::WORDS))?.unwrap_or(PortMode::Ingress),
        })
    })?;
    let binds_itself =
        if is_process { port.mode == PortMode::Host } else { network == NetworkMode::Host };
    if network == NetworkMode::None {
        return Err(node.error("nothing can be published with `network_mode: none`"));
    }
    if binds_itself && port.host_ip.is_some() {
        return Err(node.error("`host_ip` cannot be enforced: the task chooses its own address"));
    }
    if binds_itself && !is_process {
        if port.published.is_some_and(|published| published != port.target) {
            cx.warn(node, "`published` is ignored: on the host's network, use the target port");
        }
        (port.mode, port.published) = (PortMode::Host, None);
    }
    port.published = port.published.or(binds_itself.then_some(port.target));
    Ok(port)
}

/// `None` means any free port.
fn read_published(cx: &mut Context, node: &Node) -> Result<Option<u16>> {
    let text = Some(node.text()?).filter(|text| !text.is_empty()).unwrap_or("0");
    let range = port_range(text).ok_or_else(|| node.expected("a port from 1 to 65535"))?;
    if range.len() > 1 {
        cx.warn(node, format!("only port {} of the `published` range is used", range.start()));
    }
    Ok(Some(*range.start()).filter(|port| *port > 0))
}

fn address(node: &Node) -> Result<IpAddr> {
    node.text()?.parse().map_err(|_| node.expected("an IP address"))
}

fn network_mode(node: &Node, is_process: bool) -> Result<NetworkMode> {
    match node.text()?.split_once(':') {
        // A sidecar has no network stack of its own.
        Some(("service", _)) if !is_process => Ok(NetworkMode::None),
        Some(("container", _)) => Err(node.error(
            "`container:NAME` is not supported, because that container may be on any host; use \
             `service:NAME` with a service from this file",
        )),
        _ if is_process => node.one_of(&[("host", NetworkMode::Host)]),
        _ => node.one_of(NetworkMode::WORDS),
    }
}

/// Any port works between services, so only the first of a range matters.
fn exposed(node: &Node) -> Result<u16> {
    let range = node.text()?.split('/').next().and_then(port_range).filter(|it| *it.start() > 0);
    range.map(|it| *it.start()).ok_or_else(|| node.expected("a port or a range of ports"))
}

/// `links: ["db:database"]` gives `db` that alias on the networks that the two share.
pub(super) fn add_link_aliases(specs: &mut [ServiceSpec], services: &Map) {
    for (position, (_, service)) in services.values().enumerate() {
        let own = specs[position].template.networking.networks.clone();
        for (name, alias) in
            service.items("links").iter().filter_map(|it| it.text().ok()?.split_once(':'))
        {
            let Some(linked) = services.get_index_of(name) else { continue };
            let shared = specs[linked].template.networking.networks.iter_mut();
            let shared = shared.filter(|(network, _)| own.contains_key(*network));
            shared.for_each(|(_, attachment)| _ = attachment.aliases.insert(alias.into()));
        }
    }
}
