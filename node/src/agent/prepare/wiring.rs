//! Connecting a container to its networks.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::Permissions,
    net::{IpAddr, Ipv4Addr},
    os::unix::fs::PermissionsExt,
};

use anyhow::{Context, Result, bail};
use bollard::{Docker, models::ContainerInspectResponse};
use mesh_core::{
    catalog::Holder,
    codec::Feature,
    ingress::{routes_to_lowest_port, traefik_ports},
    model::{Container, Endpoint, NetworkMode, Port, PortMode, Protocol},
};
use mesh_gateway::dns::resolver_file;
use mesh_keeper::engine::{
    bridges::Bridges,
    request::{binding, merge, own_file},
};
use serde_json::{Value, json};

use super::{
    Preparation, home,
    ports::{self, HostPorts},
};
use crate::agent::executor::PortLock;

pub struct Wiring {
    /// The networking part of the request that creates the container.
    pub request: Value,
    pub bridges: Option<Bridges>,
    pub endpoint: Option<Endpoint>,
    pub locks: Vec<PortLock>,
}

/// `exposed` are the image's declared ports, and `existing` is the container of an earlier run.
pub async fn wire(
    task: &Preparation,
    docker: &Docker,
    container: &Container,
    hostname: Option<&String>,
    exposed: &[String],
    existing: Option<&ContainerInspectResponse>,
) -> Result<Wiring> {
    let (host, networking) = (&task.host, &task.assignment.template.networking);
    let exposed = exposed.iter().filter_map(|it| it.strip_suffix("/tcp")?.parse().ok()).min();
    let mut endpoint = ports::endpoint_on_host(task, BTreeMap::new());
    // Ignore the current Traefik setting, because turning it on restarts no task. Older gateways
    // send every rule that names no port to the main one.
    let is_understood = host.replica.catalog().all_nodes_support(Feature::LowestImagePort);
    let lowest = (is_understood && routes_to_lowest_port(&task.assignment.labels))
        .then(|| networking.targets().chain(exposed).min())
        .flatten();
    let first = endpoint.main_port.or(exposed);
    (endpoint.main_port, endpoint.hostname) =
        (lowest.filter(|it| Some(*it) == exposed).or(first), hostname.cloned());
    if container.network_mode != NetworkMode::Networks {
        let request = json!({"HostConfig": {"NetworkMode": container.network_mode}});
        let endpoint = Some(endpoint).filter(|_| container.network_mode == NetworkMode::Host);
        return Ok(Wiring { request, bridges: None, endpoint, locks: Vec::new() });
    }
    let catalog = host.replica.catalog();
    let mut parts: Vec<_> =
        networking.ports_of(PortMode::Host).map(|port| binding(port, port.published)).collect();
    let (bridges, nameservers, locks);
    if task.node.profile.underlay.is_some() {
        if let Some((subnet, own)) =
            catalog.addresses.subnet.and_then(|it| Some((it.0, it.clash_on(&task.node)?)))
        {
            bail!(
                "the container subnet {subnet} overlaps this node's {own}; see `settings set \
                 container-subnet`"
            );
        }
        let overlay = host.router.overlay().await?;
        let address = catalog
            .addresses
            .of(Holder::Task(task.assignment.task))
            .context("the container subnet has no free address left")?;
        parts.extend(own_resolver(task, container, overlay.gateway).await?);
        bridges = Bridges::overlay(docker, host.me, &overlay, &task.assignment, address).await?;
        (endpoint.address, nameservers, locks) =
            (address.into(), vec![IpAddr::from(overlay.gateway)], Vec::new());
    } else {
        bridges = Bridges::local(docker, &catalog, host.me, &task.assignment, hostname).await?;
        // Other nodes can reach the container only through host ports.
        let mut fixed = existing.map(bound_ports).unwrap_or_default();
        fixed.extend(ports::fixed(task));
        let balanced =
            networking.ports_of(PortMode::Ingress).map(|port| (port.target, port.protocol));
        let main = first.filter(|_| networking.ports.is_empty()).map(|port| (port, Protocol::Tcp));
        let reads_labels = catalog.settings.ingress.traefik_labels;
        let labelled = traefik_ports(&task.assignment.labels).into_iter().chain(lowest);
        let routed = networking.ingress.iter().filter_map(|it| it.port);
        let routed = routed.chain(labelled.filter(|_| reads_labels)).map(|it| (it, Protocol::Tcp));
        let wanted: BTreeSet<_> = balanced.chain(main).chain(routed).collect();
        let HostPorts { numbers, locks: held } =
            ports::choose(task, fixed, wanted.iter().map(|(port, _)| *port))?;
        for (target, protocol) in
            wanted.into_iter().filter(|(it, _)| !ports::fixed(task).contains_key(it))
        {
            let host_ip = Some(endpoint.address);
            let port = Port { published: None, target, protocol, host_ip, mode: PortMode::Host };
            parts.push(binding(&port, numbers.get(&target).copied()));
        }
        (endpoint.ports, nameservers, locks) = (numbers, networking.nameservers.clone(), held);
    }
    let mut request = json!({"HostConfig": {"Dns": nameservers}});
    parts.into_iter().chain([bridges.first()]).for_each(|part| merge(&mut request, part));
    let is_reachable = task.node.profile.underlay.is_some() || !endpoint.ports.is_empty();
    Ok(Wiring {
        request,
        bridges: Some(bridges),
        endpoint: is_reachable.then_some(endpoint),
        locks,
    })
}

/// The mount of the container's `/etc/resolv.conf`, unless the Compose file provides one.
async fn own_resolver(
    task: &Preparation,
    container: &Container,
    gateway: Ipv4Addr,
) -> Result<Option<Value>> {
    const TARGET: &str = "/etc/resolv.conf";
    let template = &task.assignment.template;
    let mounts = template.mounts.iter().map(|it| &it.target);
    if mounts.chain(template.files.iter().map(|it| &it.target)).any(|it| it == TARGET) {
        return Ok(None);
    }
    let option = |key: &str, field: &str| {
        let mut option: Value = serde_json::from_str(container.options.get(key)?).ok()?;
        serde_json::from_value(option.get_mut("HostConfig")?.get_mut(field)?.take()).ok()
    };
    let options = option("dns_opt", "DnsOptions").unwrap_or_default();
    let text = resolver_file(gateway, option("dns_search", "DnsSearch"), options);
    let path = home(&task.host.data.task(task.assignment.task)).join("resolv.conf");
    tokio::fs::write(&path, text).await?;
    tokio::fs::set_permissions(&path, Permissions::from_mode(0o644)).await?;
    Ok(Some(own_file(&path, TARGET, false, task.host.engine_info().await?.uses_selinux)))
}

fn bound_ports(container: &ContainerInspectResponse) -> BTreeMap<u16, u16> {
    let bindings = container.host_config.iter().flat_map(|it| it.port_bindings.iter().flatten());
    let numbers = bindings.filter_map(|(inner, outer)| {
        let outer = outer.as_ref()?.first()?.host_port.as_ref()?;
        inner.split('/').next()?.parse().ok().zip(outer.parse().ok())
    });
    numbers.collect()
}
