//! Reporting whether this node's container engine works, and removing what is no longer needed.

use std::{sync::Arc, time::Duration};

use actix::Addr;
use anyhow::Result;
use bollard::Docker;
use futures::{StreamExt, TryStreamExt};
use mesh_core::{
    catalog::{Catalog, Command, NodeCommand},
    model::Service,
};
use mesh_keeper::engine::{bridges, containers, flaws, images};
use tokio::time::{Instant, sleep, timeout};

use super::{
    actor::{AgentActor, query},
    host::Host,
};

const PING_INTERVAL: Duration = Duration::from_secs(2);
/// Used while the engine's state differs from the catalog's record.
const PING_RETRY: Duration = Duration::from_millis(500);
const REMOVALS_AT_ONCE: usize = 2;
/// Lets a wave of task starts use the engine first.
const CLEANUP_DELAY: Duration = Duration::from_millis(200);
const CLEANUP_RETRY: Duration = Duration::from_secs(2);
/// How long startup and node removal wait for a cleanup.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(10);

/// Records when the engine has been silent for `silence_limit`, and when it is back.
pub async fn watch_engine(host: &Host, silence_limit: Duration) {
    let mut silent_since = None;
    host.until_registered().await;
    loop {
        let began = Instant::now();
        let answer = match host.executor.emulates_containers() {
            true => Ok(()),
            false => host.engine.ping(silence_limit).await,
        };
        silent_since = silent_since.or(Some(began)).filter(|_| answer.is_err());
        let recorded = host.node().map(|node| node.has_engine);
        if recorded == Some(answer.is_err())
            && silent_since.is_none_or(|it| it.elapsed() >= silence_limit)
        {
            match &answer {
                Ok(()) => {
                    host.needs_cleanup.notify_one();
                    let flaws = flaws::of(&host.engine, &host.data, silence_limit).await;
                    for flaw in flaws.iter().flatten() {
                        tracing::warn!("{flaw}; {}", flaw.remedy());
                    }
                }
                Err(why) => tracing::warn!("this node cannot run containers for now: {why:#}"),
            }
            let command = Command::Node(host.me, NodeCommand::Engine(answer.is_ok()));
            let _ = host.replica.write(command).await;
        }
        sleep(if recorded == Some(answer.is_ok()) { PING_INTERVAL } else { PING_RETRY }).await;
    }
}

pub async fn keep_clean(host: &Host, actor: &Addr<AgentActor>) {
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
    let cleaning = async {
        host.until_registered().await;
        let mut pause = CLEANUP_RETRY;
        loop {
            let catalog = host.replica.catalog();
            let has_engine = catalog.nodes.get(&host.me).is_some_and(|node| node.has_engine);
            if has_engine && let Err(error) = clean_up(host, actor, &catalog).await {
                tracing::debug!("cannot clean up the container engine: {error:#}");
                let _ = timeout(pause, host.needs_cleanup.notified()).await;
                pause = (pause * 2).min(Duration::from_secs(3600));
            } else {
                host.needs_cleanup.notified().await;
                pause = CLEANUP_RETRY;
            }
            sleep(CLEANUP_DELAY).await;
        }
    };
    tokio::join!(follow, cleaning);
}

async fn clean_up(host: &Host, actor: &Addr<AgentActor>, catalog: &Catalog) -> Result<()> {
    let docker = &host.docker().await?;
    remove_unmanaged(host, actor, docker).await?;
    let mut result = bridges::remove_unused(docker, host.me, catalog).await;
    for image in host.images.unneeded(catalog) {
        result = images::remove(docker, image).await.and(result);
    }
    result
}

async fn remove_unmanaged(host: &Host, actor: &Addr<AgentActor>, docker: &Docker) -> Result<()> {
    let mut own = containers::own(docker, host.me).await?;
    for former in host.node().map(|node| node.former_ids.to_vec()).unwrap_or_default() {
        own.extend(containers::own(docker, former).await?);
    }
    // Ask after listing, because a task has its driver before its container is created.
    let mut managed = query(actor, AgentActor::managed_tasks).await?;
    managed.extend(host.replica.catalog().services.values().flat_map(|it| it.one_offs.keys()));
    // A one-off task whose record is gone may still be in its grace period.
    managed.extend(host.one_offs.lock().iter());
    let unmanaged =
        futures::stream::iter(own).filter(|(task, _)| std::future::ready(!managed.contains(task)));
    let removals = unmanaged.map(async |(_, id)| containers::remove(docker, &id).await);
    removals.buffer_unordered(REMOVALS_AT_ONCE).try_collect().await
}

/// A container whose keeper died must be gone before its task can be reported as ended.
pub async fn remove_orphans(host: &Host, actor: &Addr<AgentActor>) {
    let removing = async { remove_unmanaged(host, actor, &host.docker().await?).await };
    let _ = timeout(CLEANUP_TIMEOUT, removing).await;
}

/// For a removed node, once its tasks have ended. Volumes stay.
pub async fn clear_engine(host: &Host, actor: &Addr<AgentActor>) {
    let _ = timeout(CLEANUP_TIMEOUT, clean_up(host, actor, &Catalog::default())).await;
}
