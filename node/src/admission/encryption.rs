//! Preparing the nodes for a command that turns encryption on, and warning its sender.

use std::{collections::BTreeSet, sync::Arc};

use mesh_core::{
    catalog::{Catalog, Command, Setting},
    ids::NodeId,
    model::WIREGUARD_PORT,
    routes::nodes_without_encryption,
    text,
};

use crate::{net::Net, traffic::trial};

/// Brings the tunnels up before any traffic needs them. Returns a warning for each that failed.
pub async fn prepare(
    net: &Arc<Net>,
    live: &BTreeSet<NodeId>,
    catalog: &Catalog,
    command: &Command,
) -> Vec<String> {
    let turns_it_on = match command {
        Command::Set(Setting::EncryptTraffic(is_on)) => *is_on,
        Command::Deploy { services, .. } => {
            services.iter().any(|it| it.template.networking.is_encrypted())
        }
        _ => false,
    };
    if !turns_it_on || catalog.encrypts_traffic() {
        return Vec::new();
    }
    let mut nodes = trial::candidates(catalog);
    nodes.retain(|it| live.contains(&it.id));
    let failures = trial::run(net, catalog, &nodes, None, trial::SHORT).await;
    failures.into_iter().map(|it| format!("{it}; {}", trial::remedy())).collect()
}

pub fn warnings(live: &BTreeSet<NodeId>, before: &Catalog, after: &Catalog) -> Vec<String> {
    if before.encrypts_traffic() || !after.encrypts_traffic() {
        return Vec::new();
    }
    let able = Vec::from_iter(after.nodes.values().filter(|it| it.profile.underlay.is_some()));
    let down = text::list(able.iter().filter(|it| !live.contains(&it.id)).map(|it| it.name()));
    let unable = text::list(nodes_without_encryption(after).map(|it| it.name()));
    let mut warnings = Vec::new();
    if able.len() > 1 {
        warnings.push(format!(
            "traffic between hosts now goes through WireGuard, on UDP port {WIREGUARD_PORT}; run \
             `meshnode doctor` to check that the port is open"
        ));
    }
    if !unable.is_empty() {
        warnings.push(format!(
            "{unable} cannot encrypt, so no traffic passes between there and other hosts; to \
             encrypt, a node must run as root and be the only node on its host"
        ));
    }
    if !down.is_empty() {
        warnings.push(format!(
            "{down} has not received this change: until its daemon is back, it sends unencrypted \
             traffic, which the other hosts drop"
        ));
    }
    warnings
}
