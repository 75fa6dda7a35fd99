//! Closing this node's containers' connections to a former primary.
//!
//! The firewall resets such a connection at its next packet. But a client that waits for an answer
//! from a dead host sends none, and would wait for hours.

use std::collections::BTreeSet;

use actix::Addr;
use mesh_core::{
    catalog::{Catalog, Holder},
    ids::ServiceId,
    model::Service,
};
use tokio::process::Command;

use super::{
    actor::{AgentActor, query},
    host::Host,
};

pub async fn keep_closed(host: &Host, actor: &Addr<AgentActor>) {
    let mut earlier = host.replica.catalog();
    let follow = host.replica.follow(async |catalog| {
        let primary = |it: &Service| it.replication.as_ref()?.serving();
        let changed =
            catalog.services_changed_since(&earlier).filter_map(|(old, new)| old.zip(new));
        let deposed =
            changed.filter(|(old, new)| primary(old).is_some_and(|it| primary(new) != Some(it)));
        let is_on_overlay = host.node().is_some_and(|it| it.profile.underlay.is_some());
        for (_, service) in Vec::from_iter(deposed.filter(|_| is_on_overlay)) {
            let Some(address) = catalog.addresses.of(Holder::Service(service.id)) else { continue };
            let clients = neighbours(&catalog, service);
            let processes = query(actor, move |it| it.processes(&clients)).await;
            for (task, pid) in processes.unwrap_or_default() {
                // A task without an address of its own shares its host's sockets, or another's.
                if catalog.addresses.of(Holder::Task(task)).is_some() {
                    close(pid, &address.to_string()).await;
                }
            }
        }
        earlier = catalog;
    });
    follow.await;
}

/// The services that share a network with `service`.
fn neighbours(catalog: &Catalog, service: &Service) -> BTreeSet<ServiceId> {
    let networks = |it: &Service| {
        BTreeSet::from_iter(
            it.templates_in_use().flat_map(|it| it.networking.networks.keys().cloned()),
        )
    };
    let own = networks(service);
    let sharing = catalog.services.values().filter(|it| !networks(it).is_disjoint(&own));
    sharing.map(|it| it.id).collect()
}

async fn close(pid: u32, address: &str) {
    let mut command = Command::new("nsenter");
    command.arg(format!("--net=/proc/{pid}/ns/net"));
    command.args(["ss", "--kill", "--tcp", "state", "established", "dst", address]);
    let result = command.output().await;
    if !result.as_ref().is_ok_and(|it| it.status.success()) {
        let why = result
            .map_or_else(|it| it.to_string(), |it| String::from_utf8_lossy(&it.stderr).into());
        tracing::warn!(
            "cannot close a container's connections to a former primary, which needs `nsenter` and \
             `ss`: {}",
            why.trim()
        );
    }
}
