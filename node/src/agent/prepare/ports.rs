//! Ports on the host for tasks that share its network.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use mesh_core::{
    catalog::state,
    model::{Endpoint, PortMode, TASK_PORTS},
};

use super::Preparation;
use crate::agent::executor::PortLock;

#[derive(Default)]
pub struct HostPorts {
    /// The host port for each of the task's ports.
    pub numbers: BTreeMap<u16, u16>,
    /// Keep other tasks from choosing the same ports before this one has bound them.
    pub locks: Vec<PortLock>,
}

/// Adds a free port for each of `targets` that has none yet.
pub fn choose(
    task: &Preparation,
    numbers: BTreeMap<u16, u16>,
    targets: impl Iterator<Item = u16>,
) -> Result<HostPorts> {
    let (mut ports, mut published) = (HostPorts { numbers, locks: Vec::new() }, None);
    for target in targets {
        if ports.numbers.contains_key(&target) {
            continue;
        }
        let published =
            published.get_or_insert_with(|| state::published_ports(&task.host.replica.catalog()));
        let take = |port: u16| {
            let port = Some(port).filter(|it| !published.contains(it))?;
            Some((task.host.executor.reserve_port(port)?, port))
        };
        let start = rand::random_range(TASK_PORTS);
        let found = (start..TASK_PORTS.end).chain(TASK_PORTS.start..start).find_map(take);
        let (lock, port) = found.context("this node has no free port left")?;
        ports.numbers.insert(target, port);
        ports.locks.push(lock);
    }
    Ok(ports)
}

/// The ports that the file has fixed on the host.
pub fn fixed(task: &Preparation) -> BTreeMap<u16, u16> {
    let ports = task.assignment.template.ports().filter(|port| port.mode == PortMode::Host);
    ports.filter_map(|port| Some((port.target, port.published?))).collect()
}

pub fn endpoint_on_host(task: &Preparation, ports: BTreeMap<u16, u16>) -> Endpoint {
    Endpoint {
        service: task.assignment.service,
        task: task.assignment.task,
        address: Endpoint::address_on_host(task.node.profile.address.ip()),
        ports,
        main_port: task.assignment.template.networking.targets().next(),
        hostname: None,
    }
}
