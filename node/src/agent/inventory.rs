//! The images and volumes that this node has, as a deploy asks for them.

use std::{
    collections::BTreeSet,
    fs, io,
    net::{Ipv4Addr, SocketAddr},
};

use anyhow::Result;
use mesh_core::{
    model::{Port, check_volume_name},
    routes::Listener,
};
use mesh_engine::{explain, found};
use mesh_keeper::engine::{images, volumes};
use mesh_wire::{peer, peer::Inventory};

use super::{host::Host, prepare::is_missing};

pub async fn take(host: &Host, call: peer::TakeInventory) -> Result<Inventory> {
    let is_directory =
        |name: &&String| check_volume_name(name).is_ok() && host.data.volumes().join(name).is_dir();
    let mut inventory = Inventory {
        volumes: call.directories.iter().filter(is_directory).cloned().collect(),
        ..Inventory::default()
    };
    // A path on a hung network mount must not hang the node.
    let missing = move || call.paths.into_iter().filter(|path| is_missing(path)).collect();
    inventory.missing_paths = tokio::task::spawn_blocking(missing).await?;
    let unusable = unusable_ports(host, call.ports).await.into_iter();
    inventory.unusable_ports = unusable.map(|(port, why)| (port, why.to_string())).collect();
    let has_engine = host.node().is_some_and(|it| it.has_engine);
    if !has_engine || call.images.is_empty() && call.volumes.is_empty() {
        return Ok(inventory);
    }
    let docker = host.docker().await?;
    if !call.volumes.is_empty() {
        let present = volumes::names(&docker, None).await?;
        inventory.volumes.extend(present.into_iter().filter(|name| call.volumes.contains(name)));
    }
    for reference in call.images {
        let id = found(docker.inspect_image(&reference).await)?.and_then(|image| image.id);
        inventory.images.extend(id.map(|id| (reference, id)));
    }
    Ok(inventory)
}

/// The ports that cannot be opened on this host, each with the reason.
async fn unusable_ports(host: &Host, ports: BTreeSet<Port>) -> Vec<(Port, io::Error)> {
    let (node, mut unusable) = (host.node(), Vec::new());
    for port in ports {
        let Some(listener) = node.as_ref().and_then(|it| Listener::of(&port, it)) else {
            continue;
        };
        let address =
            SocketAddr::new(listener.ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), listener.port);
        if let Err(error) = host.executor.check_port(address, port.protocol).await {
            unusable.push((port, error));
        }
    }
    unusable
}

pub async fn ports_in_use(host: &Host, ports: BTreeSet<Port>) -> BTreeSet<Port> {
    let unusable = unusable_ports(host, ports).await.into_iter();
    unusable.filter(|(_, why)| why.kind() == io::ErrorKind::AddrInUse).map(|(it, _)| it).collect()
}

pub async fn resolve_image(host: &Host, call: peer::ResolveImage) -> Result<String> {
    let docker = host.docker().await?;
    images::digest(&docker, &call.image, call.login.as_ref()).await
}

/// Includes the boot id, because hosts cloned from one disk have the same engine id.
pub async fn identify_engine(host: &Host) -> Result<String> {
    let info = host.docker().await?.info().await.map_err(explain)?;
    let (id, root) = (info.id.unwrap_or_default(), info.docker_root_dir.unwrap_or_default());
    Ok(format!("{} {id} {root}", procfs::sys::kernel::random::boot_id()?))
}

/// The paths that have anything in them.
pub async fn find_data(call: peer::FindData) -> BTreeSet<String> {
    let has_data = |path: &String| match fs::read_dir(path) {
        Ok(entries) => entries.flatten().any(|it| it.file_name() != "lost+found"),
        Err(_) => fs::metadata(path).is_ok_and(|it| it.is_dir() || it.len() > 0),
    };
    let find = move || call.paths.into_iter().filter(has_data).collect();
    tokio::task::spawn_blocking(find).await.unwrap_or_default()
}
