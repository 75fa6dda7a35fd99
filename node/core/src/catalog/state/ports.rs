//! The ports that services publish.

use std::collections::BTreeSet;

use super::Catalog;
use crate::{
    ids::ServiceName,
    model::{Protocol, Template, WIREGUARD_PORT},
};

pub fn published_ports(catalog: &Catalog) -> BTreeSet<u16> {
    let templates = catalog.services.values().flat_map(|service| service.templates_in_use());
    templates.flat_map(|it| it.ports()).filter_map(|port| port.published).collect()
}

pub(crate) fn publishes_wireguard_port(template: &Template) -> bool {
    template.ports().any(|it| (it.published, it.protocol) == (Some(WIREGUARD_PORT), Protocol::Udp))
}

pub fn wireguard_port_publisher(catalog: &Catalog) -> Option<&ServiceName> {
    let mut services = catalog.services_by_name();
    let publisher =
        services.find(|it| it.templates_in_use().any(|it| publishes_wireguard_port(it)));
    publisher.map(|it| &it.name)
}
