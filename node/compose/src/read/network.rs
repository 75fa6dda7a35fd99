//! Networks and ports.

use std::net::IpAddr;

use mesh_core::{
    codec::Since,
    model::{Attachment, NetworkMode, Port, PortMode, Protocol, ServiceSpec, Template},
};

use super::{Reader, ingress::APP_PROTOCOLS};
use crate::{
    Error,
    complete::resource_name,
    fields::Fields,
    long_form::port_range,
    yaml::{Map, Node, Value},
};

const OWN_ADDRESSES: &str = "meshnode chooses addresses, so reach a service by its name";

const IGNORED_OF_A_NETWORK: &[(&str, &str)] = &[
    ("ipam", OWN_ADDRESSES),
    ("attachable", "a container that meshnode did not start cannot join the network"),
    ("enable_ipv4", "containers always have IPv4"),
    ("enable_ipv6", "containers have only IPv4"),
    ("labels", "the network does not exist in the engine, so nothing can read them"),
];

const IGNORED_OF_AN_ATTACHMENT: &[(&str, &str)] = &[
    ("ipv4_address", OWN_ADDRESSES),
    ("ipv6_address", OWN_ADDRESSES),
    ("link_local_ips", OWN_ADDRESSES),
    ("mac_address", OWN_ADDRESSES),
    ("driver_opts", "meshnode's networks have no driver"),
    ("interface_name", "a container has one interface for all its networks"),
    ("priority", "a container has one interface for all its networks"),
    ("gw_priority", "a container has one interface for all its networks"),
];

impl Reader<'_> {
    pub(super) fn networking(
        &mut self,
        fields: &mut Fields,
        template: &mut Template,
    ) -> Result<(), Error> {
        let is_process = template.container().is_none();
        let mut mode =
            fields.get("network_mode", |node| network_mode(node, is_process))?.unwrap_or_default();
        let networks = &mut template.networking.networks;
        fields.get("networks", |node| {
            for (key, (at, options)) in node.map()? {
                if is_process && key != "default" {
                    return Err(at.error(
                        "a process uses its host's network, and cannot be kept to another",
                    ));
                }
                let (name, attachment) = self.attachment(&Node::string(key, at), options)?;
                // This is how a stack file asks for the host's network.
                match name.as_str() {
                    "host" => mode = NetworkMode::Host,
                    _ => drop(networks.insert(name, attachment)),
                }
            }
            Ok(())
        })?;
        // Whatever listens on its host is known by name in its project all the same.
        if networks.is_empty() && mode != NetworkMode::None {
            networks.insert(format!("{}_default", self.project), Attachment::default());
        }
        if !is_process {
            fields.set("dns", &mut template.networking.nameservers, |node| node.each(address))?;
            fields.get("links", |node| node.each(Node::owned))?;
            if let Some(name) = fields.get("container_name", Node::text)? {
                networks.values_mut().for_each(|it| _ = it.aliases.insert(name.into()));
                let why =
                    "the container is named after its task, though others find it by this name";
                fields.ignore(&[("container_name", why)], &mut self.warnings);
            }
        }
        fields.set("expose", &mut template.networking.expose, |node| node.each(exposed))?;
        fields.set("ports", &mut template.networking.ports, |node| {
            node.each(|item| {
                let port = self.port(item, is_process, mode)?;
                // Any other protocol is carried as it is.
                let known = item.get("app_protocol").and_then(|it| it.one_of(APP_PROTOCOLS).ok());
                let known = known
                    .filter(|_| (port.mode, port.protocol) == (PortMode::Ingress, Protocol::Tcp));
                template.networking.http_ports.extend(known.map(|it| (port.target, it)));
                Ok(port)
            })
        })?;
        template.container_mut().into_iter().for_each(|container| container.network_mode = mode);
        Ok(())
    }

    fn attachment(
        &mut self,
        reference: &Node,
        options: &Node,
    ) -> Result<(String, Attachment), Error> {
        let nothing = Node::new(Value::Null, &reference.at);
        // Swarm makes such a network. A new one can only keep services apart.
        let declaration = self.declaration("networks", reference).unwrap_or_else(|error| {
            self.warn(
                reference,
                format!("{}; it is taken as a network of this project", error.message),
            );
            &nothing
        });
        let mut encrypted = Since(false);
        let internal = declaration.fields(|fields| {
            fields.get("name", Node::text)?;
            fields.get("external", Node::boolean)?;
            fields.get("driver", |node| node.one_of(&[("overlay", ()), ("bridge", ())]))?;
            let options = fields.get("driver_opts", Node::map)?.into_iter().flatten();
            for (key, (at, _)) in options {
                // As in Swarm, it is on whatever its value.
                if key == "encrypted" {
                    *encrypted = true;
                } else {
                    let why = "meshnode's networks have no driver";
                    let warning = format!("`{key}` of `driver_opts` is ignored: {why}");
                    self.warn(&Node::string(key, at), warning);
                }
            }
            fields.ignore(IGNORED_OF_A_NETWORK, &mut self.warnings);
            fields.get("internal", Node::boolean)
        })?;
        let aliases = options.fields(|fields| {
            fields.ignore(IGNORED_OF_AN_ATTACHMENT, &mut self.warnings);
            fields.get("aliases", |node| node.each(Node::owned))
        })?;
        let aliases = aliases.into_iter().flatten().collect();
        let name = resource_name(self.project, reference.text()?, declaration);
        Ok((name, Attachment { aliases, internal: internal == Some(true), encrypted }))
    }

    fn port(&mut self, node: &Node, is_process: bool, network: NetworkMode) -> Result<Port, Error> {
        let mut port = node.fields(|fields| {
            // The first is only for people to read, and the caller reads the second.
            fields.node("name");
            fields.node("app_protocol");
            let published = fields.get("published", |it| self.published(it))?.flatten();
            let target = fields.get("target", Node::port)?.or(published);
            Ok(Port {
                published,
                target: target.ok_or_else(|| node.at.error("`target` is missing"))?,
                protocol: fields
                    .get("protocol", |it| it.one_of(Protocol::WORDS))?
                    .unwrap_or(Protocol::Tcp),
                host_ip: fields.get("host_ip", address)?.filter(|ip| !ip.is_unspecified()),
                mode: fields
                    .get("mode", |it| it.one_of(PortMode::WORDS))?
                    .unwrap_or(PortMode::Ingress),
            })
        })?;
        let binds_itself =
            if is_process { port.mode == PortMode::Host } else { network == NetworkMode::Host };
        if network == NetworkMode::None {
            return Err(node.at.error("nothing can be published with `network_mode: none`"));
        }
        if binds_itself && port.host_ip.is_some() {
            return Err(node
                .at
                .error("`host_ip` cannot be enforced: the task chooses what it binds"));
        }
        if binds_itself && !is_process {
            if port.published.is_some_and(|published| published != port.target) {
                self.warn(
                    node,
                    "`published` is ignored: on the host's network, a task is at its target port",
                );
            }
            (port.mode, port.published) = (PortMode::Host, None);
        }
        port.published = port.published.or(binds_itself.then_some(port.target));
        Ok(port)
    }

    /// Nothing for "any port".
    fn published(&mut self, node: &Node) -> Result<Option<u16>, Error> {
        let text = Some(node.text()?).filter(|text| !text.is_empty()).unwrap_or("0");
        let range = port_range(text).ok_or_else(|| node.expected("a port from 1 to 65535"))?;
        if range.len() > 1 {
            self.warn(node, format!("of the `published` range, only {} is used", range.start()));
        }
        Ok(Some(*range.start()).filter(|port| *port > 0))
    }
}

fn address(node: &Node) -> Result<IpAddr, Error> {
    node.text()?.parse().map_err(|_| node.expected("an IP address"))
}

fn network_mode(node: &Node, is_process: bool) -> Result<NetworkMode, Error> {
    match node.text()?.split_once(':') {
 // It has no stack of its own.
 Some(("service", _)) if !is_process => return Ok(NetworkMode::None),
 Some(("container", _)) => return Err(node.at.error("a container of another's making may be on any host; name a service of this file, as `service:NAME`")),
 _ => {}
}
    node.one_of(if is_process { &[("host", NetworkMode::Host)] } else { NetworkMode::WORDS })
}

/// Any port works between services, so only the first of a range is of interest.
fn exposed(node: &Node) -> Result<u16, Error> {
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
