//! The lease of a one-off task whose volume may fail over.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use mesh_core::{
    agent::Assignment,
    catalog::{Catalog, view::standby},
};
use mesh_keeper::watchdog::Watchdog;
use mesh_os::clock;
use mesh_wire::keeper::Workload;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::host::Host;

/// How long a task waits for its first lease.
const FIRST_LEASE_TIMEOUT: Duration = Duration::from_secs(5);
/// How long before its lease ends the daemon kills a task. The watchdog does so at the end.
const LEASE_NOTICE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
#[error("the task was killed, because its node lost its lease, and its volume may fail over")]
pub struct LeaseLost;

pub struct OneOffLease {
    host: Arc<Host>,
    assignment: Assignment,
    watchdog: Option<Watchdog>,
}

impl OneOffLease {
    pub fn new(host: Arc<Host>, assignment: Assignment) -> Self {
        Self { host, assignment, watchdog: None }
    }

    /// Runs `task`, which starts `workload`. Whenever it needs a lease, it runs only under one.
    pub async fn cover<T>(
        &mut self,
        workload: &Workload,
        task: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let may_start = CancellationToken::new();
        let running = async {
            may_start.cancelled().await;
            task.await
        };
        tokio::select! {
            biased;
            Err(error) = self.keep(workload, &may_start) => Err(error.context(LeaseLost)),
            result = running => result,
        }
    }

    /// For when nothing is left of the task.
    pub async fn release(mut self) {
        self.dismiss_watchdog().await;
    }

    async fn keep(&mut self, workload: &Workload, may_start: &CancellationToken) -> Result<()> {
        let (host, task) = (self.host.clone(), self.assignment.task);
        loop {
            // Before the look at the catalog, so that no standby copy is made in between.
            host.one_offs_without_lease.lock().insert(task);
            if !self.is_needed(&host.replica.catalog()) {
                self.dismiss_watchdog().await;
                may_start.cancel();
                host.until(|it| self.is_needed(it)).await;
            }
            let (mut left, mut pause) = (FIRST_LEASE_TIMEOUT, Duration::ZERO);
            while self.is_needed(&host.replica.catalog()) {
                let deadline = clock::monotonic() + left;
                let renewing = async {
                    sleep(pause).await;
                    let (lease, next_pause) = host.ask_for_lease().await;
                    pause = next_pause;
                    // A node that was lost gets leases again, but its one-off tasks are gone.
                    let catalog = host.replica.reach(lease?.index).await;
                    let service = catalog.services.get(&self.assignment.service)?;
                    lease.filter(|_| service.one_offs.contains_key(&task))
                };
                let lease = timeout(left, renewing).await.ok().context("the leader is silent")?;
                left = deadline.since(clock::monotonic());
                let Some(lease) = lease else { continue };
                let watchdog = match &mut self.watchdog {
                    Some(watchdog) => watchdog,
                    none => none.insert(host.executor.start_watchdog()?),
                };
                watchdog.renew(task, workload, lease.until).await?;
                left = lease.until.since(clock::monotonic() + LEASE_NOTICE);
                host.one_offs_without_lease.lock().remove(&task);
                may_start.cancel();
            }
        }
    }

    fn is_needed(&self, catalog: &Catalog) -> bool {
        let Assignment { service, slot, template, .. } = &self.assignment;
        let service = catalog.services.get(service);
        service.is_some_and(|it| standby::is_fenced(catalog, it, template, *slot))
    }

    async fn dismiss_watchdog(&mut self) {
        if let Some(watchdog) = self.watchdog.take() {
            watchdog.dismiss().await;
        }
    }
}

impl Drop for OneOffLease {
    fn drop(&mut self) {
        self.host.one_offs_without_lease.lock().remove(&self.assignment.task);
    }
}
