//! Keeping the mesh informed of this node's engine, and the engine free of what is no longer needed.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use bollard::Docker;
use futures::{StreamExt, TryStreamExt};
use mesh_core::{
    catalog::{Catalog, Command, NodeCommand},
    model::Service,
};
use mesh_keeper::engine::{bridges, containers, explain, flaws, images};
use tokio::time::{Instant, sleep, timeout};

use super::{AgentHandle, actor::ManagedTasks};

const PING_INTERVAL: Duration = Duration::from_secs(2);
/// While the engine is not as the catalog has it.
const PING_RETRY: Duration = Duration::from_millis(500);
const REMOVALS_AT_ONCE: usize = 2;
/// Lets a wave of starts have the engine first.
const CLEANUP_DELAY: Duration = Duration::from_millis(200);
const CLEANUP_RETRY: Duration = Duration::from_secs(2);
/// How long anything else waits for a cleanup.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);

impl AgentHandle {
    /// Records that the engine is gone once it has been silent for `silence_limit`, and when it is back.
    pub(super) async fn watch_engine(&self, silence_limit: Duration) {
        let (host, mut silent_since) = (&self.host, None);
        let _ = host.replica.registered.subscribe().wait_for(|it| *it).await;
        loop {
            let began = Instant::now();
            let answer = match host.executor.emulates_containers() {
                true => Ok(()),
                false => host.engine.ping(silence_limit).await,
            };
            silent_since = silent_since.or(Some(began)).filter(|_| answer.is_err());
            let recorded = host.replica.catalog().nodes.get(&host.me).map(|node| node.has_engine);
            if recorded == Some(answer.is_err())
                && silent_since.is_none_or(|it| it.elapsed() >= silence_limit)
            {
                match &answer {
                    Ok(()) => {
                        host.needs_cleanup.notify_one();
                        let flaws = flaws::of(&host.engine, &host.data, silence_limit).await;
                        flaws
                            .iter()
                            .flatten()
                            .for_each(|flaw| tracing::warn!("{flaw}; {}", flaw.remedy()));
                    }
                    Err(why) => tracing::warn!("this node takes no containers for now: {why}"),
                }
                let _ = host
                    .replica
                    .write(Command::Node(host.me, NodeCommand::Engine(answer.is_ok())))
                    .await;
            }
            sleep(if recorded == Some(answer.is_ok()) { PING_INTERVAL } else { PING_RETRY }).await;
        }
    }

    pub(super) async fn keep_clean(&self) {
        let host = &self.host;
        let mut previous = Arc::<Catalog>::default();
        // Fewer revisions may need fewer images.
        let follow = host.replica.follow(async |catalog| {
            let has_lost_one = |(old, new): (Option<&Service>, Option<&Service>)| {
                let mut numbers = old.into_iter().flat_map(|it| it.revisions.keys());
                numbers.any(|number| new.is_none_or(|it| !it.revisions.contains_key(number)))
            };
            if catalog.services_changed_since(&previous).any(has_lost_one) {
                host.needs_cleanup.notify_one();
            }
            previous = catalog;
        });
        let clean_up = async {
            let _ = host.replica.registered.subscribe().wait_for(|it| *it).await;
            let mut pause = CLEANUP_RETRY;
            loop {
                let catalog = host.replica.catalog();
                let has_engine = catalog.nodes.get(&host.me).is_some_and(|node| node.has_engine);
                if has_engine && let Err(error) = self.clean_up(&catalog).await {
                    tracing::debug!("cannot clean up the engine: {error:#}");
                    let _ = timeout(pause, host.needs_cleanup.notified()).await;
                    pause = (pause * 2).min(Duration::from_secs(3600));
                } else {
                    host.needs_cleanup.notified().await;
                    pause = CLEANUP_RETRY;
                }
                sleep(CLEANUP_DELAY).await;
            }
        };
        tokio::join!(follow, clean_up);
    }

    async fn clean_up(&self, catalog: &Catalog) -> Result<()> {
        let docker = &self.host.engine.connect().await.map_err(explain)?;
        self.remove_unmanaged(docker).await?;
        let mut result = bridges::remove_unused(docker, self.host.me, catalog).await;
        for image in self.host.images.unneeded(catalog) {
            result = images::remove(docker, image).await.and(result);
        }
        result
    }

    async fn remove_unmanaged(&self, docker: &Docker) -> Result<()> {
        let node = self.host.replica.catalog().nodes.get(&self.host.me).cloned();
        let mut own = containers::own(docker, self.host.me).await?;
        for former in node.map(|node| node.former_ids.to_vec()).unwrap_or_default() {
            own.extend(containers::own(docker, former).await?);
        }
        // After the listing, as a task has its driver before its container is made.
        let mut managed = self.actor.send(ManagedTasks).await?;
        managed.extend(
            self.host.replica.catalog().services.values().flat_map(|it| it.one_offs.keys()),
        );
        // One whose record is gone may still be in its grace period.
        managed.extend(self.host.one_offs.lock().iter());
        let unmanaged = futures::stream::iter(own)
            .filter(|(task, _)| std::future::ready(!managed.contains(task)));
        let removals = unmanaged.map(async |(_, id)| containers::remove(docker, &id).await);
        removals.buffer_unordered(REMOVALS_AT_ONCE).try_collect().await
    }

    /// A container whose keeper died must be gone before its task can be reported as ended.
    pub(super) async fn remove_orphans(&self) {
        let removing = async { self.remove_unmanaged(&self.host.engine.connect().await?).await };
        let _ = timeout(CLEANUP_TIMEOUT, removing).await;
    }

    /// For a node that leaves, once its tasks have ended. Volumes stay.
    pub(super) async fn clear_engine(&self) {
        let _ = timeout(CLEANUP_TIMEOUT, self.clean_up(&Catalog::default())).await;
    }
}
