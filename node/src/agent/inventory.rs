//! The images and volumes that this node has, for deploys and for `volume rm`.

use std::{
    collections::BTreeSet,
    fs, io,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Result, bail};
use mesh_core::{
    model::{Port, check_volume_name},
    routes::Listener,
};
use mesh_keeper::engine::{RETRY_PAUSE, explain, found, images, volumes};
use mesh_wire::{peer, peer::Inventory};

use super::{AgentHandle, prepare::is_missing, volumes::notes};

/// For the containers of a service that was just removed to go.
const IN_USE_TIMEOUT: Duration = Duration::from_secs(10);

impl AgentHandle {
    fn has_engine(&self) -> bool {
        self.host.replica.catalog().nodes.get(&self.host.me).is_some_and(|node| node.has_engine)
    }

    /// The ports that cannot be opened on this host, each with the reason.
    async fn unusable_ports(&self, ports: BTreeSet<Port>) -> Vec<(Port, io::Error)> {
        let (catalog, mut unusable) = (self.host.replica.catalog(), Vec::new());
        let node = catalog.nodes.get(&self.host.me);
        for port in ports {
            let Some(listener) = node.and_then(|it| Listener::of(&port, it)) else { continue };
            let address =
                SocketAddr::new(listener.ip.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), listener.port);
            if let Err(error) = self.host.executor.check_port(address, port.protocol).await {
                unusable.push((port, error));
            }
        }
        unusable
    }

    pub async fn ports_in_use(&self, ports: BTreeSet<Port>) -> BTreeSet<Port> {
        let unusable = self.unusable_ports(ports).await.into_iter();
        unusable.filter(|(_, it)| it.kind() == io::ErrorKind::AddrInUse).map(|(it, _)| it).collect()
    }

    pub async fn take_inventory(&self, call: peer::TakeInventory) -> Result<Inventory> {
        let is_directory = |name: &&String| {
            check_volume_name(name).is_ok() && self.host.data.volumes().join(name).is_dir()
        };
        let mut inventory = Inventory {
            volumes: call.directories.iter().filter(is_directory).cloned().collect(),
            ..Inventory::default()
        };
        // A path on a hung network mount must not hang the node.
        let missing = move || call.paths.into_iter().filter(|path| is_missing(path)).collect();
        inventory.missing_paths = tokio::task::spawn_blocking(missing).await?;
        let unusable = self.unusable_ports(call.ports).await.into_iter();
        inventory.unusable_ports = unusable.map(|(port, why)| (port, why.to_string())).collect();
        if !self.has_engine() || call.images.is_empty() && call.volumes.is_empty() {
            return Ok(inventory);
        }
        let docker = self.host.engine.connect().await.map_err(explain)?;
        if !call.volumes.is_empty() {
            let present = volumes::names(&docker, None).await?;
            inventory
                .volumes
                .extend(present.into_iter().filter(|name| call.volumes.contains(name)));
        }
        for reference in call.images {
            let id = found(docker.inspect_image(&reference).await)?.and_then(|image| image.id);
            inventory.images.extend(id.map(|id| (reference, id)));
        }
        Ok(inventory)
    }

    pub async fn resolve_image(&self, call: peer::ResolveImage) -> Result<String> {
        let docker = self.host.engine.connect().await.map_err(explain)?;
        images::digest(&docker, &call.image, call.login.as_ref()).await
    }

    /// Hosts that were cloned from one disk have the same id for their engines.
    pub async fn identify_engine(&self) -> Result<String> {
        let info =
            self.host.engine.connect().await.map_err(explain)?.info().await.map_err(explain)?;
        let (id, root) = (info.id.unwrap_or_default(), info.docker_root_dir.unwrap_or_default());
        Ok(format!("{} {id} {root}", procfs::sys::kernel::random::boot_id()?))
    }

    /// The paths that have anything in them.
    pub async fn find_data(&self, call: peer::FindData) -> BTreeSet<String> {
        let has_data = |path: &String| match fs::read_dir(path) {
            Ok(entries) => entries.flatten().any(|it| it.file_name() != "lost+found"),
            Err(_) => fs::metadata(path).is_ok_and(|it| it.is_dir() || it.len() > 0),
        };
        let find = move || call.paths.into_iter().filter(has_data).collect();
        tokio::task::spawn_blocking(find).await.unwrap_or_default()
    }

    pub async fn delete_volume(&self, call: peer::DeleteVolume) -> Result<()> {
        self.delete_files(&call).await?;
        Ok(notes::set(&self.host.data, &call.name, None)?)
    }

    async fn delete_files(&self, call: &peer::DeleteVolume) -> Result<()> {
        check_volume_name(&call.name).map_err(anyhow::Error::msg)?;
        // A deploy may have come in between.
        let catalog = self.host.replica.reach(call.index).await;
        let is_spare = catalog.spare_copies(&call.name).is_ok_and(|it| it.contains(&self.host.me));
        // A task that was replaced while this node was lost may be running on it still.
        if let Some(user) = catalog.users_of_copy(&call.name, self.host.me).first() {
            bail!("a task of {} is still using that copy", user.name);
        }
        if !if is_spare { catalog.volume(&call.name) } else { catalog.unused_volume(&call.name) }?
            .in_engine
        {
            let directory = self.host.data.volumes().join(&call.name);
            return tokio::task::spawn_blocking(move || mesh_volume::remove_all(&directory))
                .await?;
        }
        let docker = self.host.engine.connect().await.map_err(explain)?;
        let began = tokio::time::Instant::now();
        loop {
            match volumes::remove(&docker, &call.name).await {
                Err(_) if began.elapsed() < IN_USE_TIMEOUT => tokio::time::sleep(RETRY_PAUSE).await,
                removed => return removed,
            }
        }
    }
}
