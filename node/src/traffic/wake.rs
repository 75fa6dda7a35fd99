//! Waking the sleeping services that this node's gateway holds requests for.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use mesh_core::{
    catalog::{Command, IngressCommand},
    ids::ServiceId,
};
use mesh_wire::gateway::Request;
use tokio::time::{Instant, sleep_until};

use super::launcher::Launcher;
use crate::catalog::Replica;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// A gateway repeats its demand while a client waits, so a write that fails is made again.
pub async fn on_demand(launcher: Arc<dyn Launcher>, replica: Arc<Replica>) {
    let mut catalogs = replica.subscribe();
    while catalogs
        .wait_for(|it| it.catalog.services.values().any(|it| it.is_asleep()))
        .await
        .is_ok()
    {
        let began = Instant::now();
        let demanded = next_demand(&*launcher).await.unwrap_or_default();
        let catalog = replica.catalog();
        let is_asleep = |id: &ServiceId| catalog.services.get(id).is_some_and(|it| it.is_asleep());
        let woken =
            join_all(demanded.iter().copied().filter(is_asleep).map(|it| wake(&replica, it)));
        if woken.await.contains(&false) || demanded.is_empty() {
            sleep_until(began + RETRY_PAUSE).await;
        }
    }
}

/// Connects each time, as the gateway may have been replaced.
async fn next_demand(launcher: &dyn Launcher) -> Option<Vec<ServiceId>> {
    let status = launcher.connect()?.call(&Request::AwaitDemand(())).await.ok()?;
    Some(status.demanded.0.into_iter().collect())
}

async fn wake(replica: &Replica, service: ServiceId) -> bool {
    replica.write_and_reach(Command::Ingress(IngressCommand::Wake(service))).await.is_ok()
}
