//! The lease of a one-off task whose volume may fail over.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use mesh_core::{
    agent::Assignment,
    catalog::{Catalog, view::standby},
    time::Timestamp,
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
            // A task that already runs can wait: no standby copy is made until it has its lease.
            let mut left =
                if may_start.is_cancelled() { Duration::MAX } else { FIRST_LEASE_TIMEOUT };
            let mut pause = Duration::ZERO;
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
                self.renew(workload, lease.until).await?;
                left = lease.until.since(clock::monotonic() + LEASE_NOTICE);
                ensure!(!left.is_zero(), "the lease arrived too late");
                host.one_offs_without_lease.lock().remove(&task);
                may_start.cancel();
            }
        }
    }

    /// Replaces a watchdog that has been killed.
    async fn renew(&mut self, workload: &Workload, until: Timestamp) -> Result<()> {
        let task = self.assignment.task;
        if let Some(watchdog) = &mut self.watchdog
            && watchdog.renew(task, workload, until).await.is_ok()
        {
            return Ok(());
        }
        self.watchdog
            .insert(self.host.executor.start_watchdog()?)
            .renew(task, workload, until)
            .await
    }

    fn is_needed(&self, catalog: &Catalog) -> bool {
        let Assignment { service, slot, template, .. } = &self.assignment;
        match catalog.services.get(service) {
            Some(service) => standby::is_fenced(catalog, service, template, *slot),
            // Another service may still have the volume, so the last lease applies.
            None => self.watchdog.is_some(),
        }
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
