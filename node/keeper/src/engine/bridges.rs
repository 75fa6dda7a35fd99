//! The Docker networks that a container joins: the mesh's overlay or, on a node that is not on the
//! overlay, a host-local bridge for each Compose network.

use std::{collections::BTreeSet, net::Ipv4Addr};

use anyhow::{Context, Result};
use bollard::{
    Docker,
    models::{
        ContainerInspectResponse, EndpointIpamConfig, EndpointSettings, Ipam, IpamConfig,
        NetworkConnectRequest, NetworkCreateRequest, NetworkDisconnectRequest,
    },
    query_parameters::ListNetworksOptions,
};
use mesh_core::{
    agent::Assignment,
    catalog::Catalog,
    ids::{MeshId, NodeId},
    model::BRIDGE,
    routes::Overlay,
};
use mesh_engine::{explain, found};
use mesh_os::host_lock::HostLock;
use serde_json::{Value, json};

use super::{OWNER_LABEL, containers, made_by};

const OVERLAY: &str = "meshnode";

/// One task's networks, by their names in the engine.
pub struct Bridges(Vec<(String, EndpointSettings)>);

/// Uses the mesh's original id, which a recovery does not change.
fn name(catalog: &Catalog, network: &str) -> String {
    let founding: MeshId = catalog.ancestors.front().copied().unwrap_or(catalog.mesh);
    format!("meshnode-{:08x}-{network}", founding.0 >> 32)
}

impl Bridges {
    /// The overlay, which the engine sees as this node's bridge.
    pub async fn overlay(
        docker: &Docker,
        node: NodeId,
        overlay: &Overlay,
        assignment: &Assignment,
        address: Ipv4Addr,
    ) -> Result<Self> {
        let _turn = HostLock::take(OVERLAY).await?;
        let addresses = IpamConfig {
            subnet: Some(overlay.subnet.segment().to_string()),
            gateway: Some(overlay.gateway.to_string()),
            ..IpamConfig::default()
        };
        let existing = found(docker.inspect_network(OVERLAY, None).await)?;
        let config = existing.as_ref().and_then(|it| it.ipam.as_ref()?.config.as_ref()?.first());
        let is_current = config
            .is_some_and(|it| (&it.subnet, &it.gateway) == (&addresses.subnet, &addresses.gateway));
        let existing =
            existing.filter(|it| it.labels.as_ref().is_some_and(|it| it.contains_key(OWNER_LABEL)));
        // Disconnect an earlier mesh's containers, which get no traffic. They keep running.
        let (own, taken) = (containers::name(assignment), format!("{address}/"));
        for (id, member) in existing.iter().flat_map(|it| it.containers.iter().flatten()) {
            let has_address = member.ipv4_address.as_ref().is_some_and(|it| it.starts_with(&taken));
            if !is_current || has_address && member.name.as_ref() != Some(&own) {
                let request = NetworkDisconnectRequest { container: id.clone(), force: Some(true) };
                found(docker.disconnect_network(OVERLAY, request).await)?;
            }
        }
        if !is_current {
            if existing.is_some() {
                let removed = docker.remove_network(OVERLAY).await.map_err(explain);
                removed.context(
                    "cannot replace the Docker network `meshnode`, which an earlier node created",
                )?;
            }
            let options = [
                ("com.docker.network.bridge.name", BRIDGE.into()),
                ("com.docker.network.driver.mtu", overlay.mtu.to_string()),
            ];
            let request = NetworkCreateRequest {
                name: OVERLAY.into(),
                driver: Some("bridge".into()),
                ipam: Some(Ipam { config: Some(vec![addresses]), ..Ipam::default() }),
                options: Some(options.map(|(key, value)| (key.into(), value)).into()),
                labels: Some([(OWNER_LABEL.into(), node.to_string())].into()),
                ..NetworkCreateRequest::default()
            };
            docker.create_network(request).await.map_err(explain)?;
        }
        let ipv4_address = Some(address.to_string());
        let ipam_config = Some(EndpointIpamConfig { ipv4_address, ..Default::default() });
        Ok(Self(vec![(OVERLAY.into(), EndpointSettings { ipam_config, ..Default::default() })]))
    }

    /// Creates the networks that are missing.
    pub async fn local(
        docker: &Docker,
        catalog: &Catalog,
        node: NodeId,
        assignment: &Assignment,
        hostname: Option<&String>,
    ) -> Result<Self> {
        let mut bridges = Vec::new();
        for (network, attachment) in &assignment.template.networking.networks {
            let name = name(catalog, network);
            // Older engines let two networks have one name, and the nodes of `dev` share an engine.
            let _turn = HostLock::take(&name).await?;
            if found(docker.inspect_network(&name, None).await)?.is_none() {
                let request = NetworkCreateRequest {
                    name: name.clone(),
                    driver: Some("bridge".into()),
                    internal: Some(attachment.internal),
                    labels: Some([(OWNER_LABEL.into(), node.to_string())].into()),
                    ..NetworkCreateRequest::default()
                };
                docker.create_network(request).await.map_err(explain)?;
            }
            let service = &assignment.name.name;
            let own = [service.clone(), format!("tasks.{service}")];
            let aliases = own.into_iter().chain(attachment.aliases.iter().chain(hostname).cloned());
            let aliases = (!*assignment.is_one_off).then(|| aliases.collect());
            bridges.push((name, EndpointSettings { aliases, ..EndpointSettings::default() }));
        }
        Ok(Self(bridges))
    }

    /// For the request that creates the container. Older engines take only one network there.
    pub fn first(&self) -> Value {
        self.0.first().map_or(json!({}), |(name, settings)| {
            json!({
                "HostConfig": {"NetworkMode": name},
                "NetworkingConfig": {"EndpointsConfig": {name: settings}},
            })
        })
    }

    pub async fn connect_rest(
        self,
        docker: &Docker,
        id: &str,
        container: &ContainerInspectResponse,
    ) -> Result<()> {
        let joined = container.network_settings.as_ref().and_then(|it| it.networks.as_ref());
        for (name, settings) in self.0 {
            if joined.is_none_or(|joined| !joined.contains_key(&name)) {
                let request =
                    NetworkConnectRequest { container: id.into(), endpoint_config: Some(settings) };
                docker.connect_network(&name, request).await.map_err(explain)?;
            }
        }
        Ok(())
    }
}

/// Removes the networks that `node` made and that no service of `catalog` has.
pub async fn remove_unused(docker: &Docker, node: NodeId, catalog: &Catalog) -> Result<()> {
    let templates = catalog.services.values().flat_map(|service| service.templates_in_use());
    let networks = templates.flat_map(|template| template.networking.networks.keys());
    let overlay = catalog.addresses.subnet.map(|_| OVERLAY.into());
    let needed: BTreeSet<_> =
        networks.map(|network| name(catalog, network)).chain(overlay).collect();
    let listed = docker.list_networks(Some(ListNetworksOptions { filters: made_by(node) })).await;
    for name in listed.map_err(explain)?.into_iter().filter_map(|network| network.name) {
        if !needed.contains(&name) {
            found(docker.remove_network(&name).await)?;
        }
    }
    Ok(())
}
