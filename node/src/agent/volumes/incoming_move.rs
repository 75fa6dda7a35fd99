//! Copying the volumes of a move from their old node.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use mesh_core::{
    catalog::{MoveCommand, state},
    codec,
};
use mesh_volume::Writer;
use mesh_wire::{
    peer::OpenVolumes,
    volume::{Change, Round, Transfer},
};
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::spawn_blocking,
};

use super::{
    steps::Steps,
    store::{Staged, Store},
};
use crate::agent::remote_session::RemoteSession;

/// After a round this short, the last one will be short enough too.
const SHORT_ROUND: Duration = Duration::from_millis(500);
const MAX_ROUNDS: usize = 5;

/// Some changes of one volume, and who to tell once they are made.
type Batch = (usize, Vec<Change>, Option<oneshot::Sender<()>>);

pub async fn run(steps: &Steps<'_>) -> Result<()> {
    let it = steps.record;
    let (store, mut staged) = (Store::open(steps.host, it.in_engine).await?, Vec::new());
    let received = async {
        for _ in &it.volumes {
            staged.push(store.stage().await?);
        }
        copy(steps, &staged).await?;
        for (staged, name) in staged.iter().zip(&it.volumes) {
            store.install(staged, name).await?;
        }
        Ok(steps.write(MoveCommand::Finish(it.id)).await?)
    };
    let received: Result<()> = received.await;
    // Abort before discarding, which may take long while the tasks are stopped.
    steps.end(&received).await;
    for staged in &staged {
        store.discard(staged).await;
    }
    received
}

/// Returns once `staged` has the stopped volumes on disk. Nothing writes there afterwards.
async fn copy(steps: &Steps<'_>, staged: &[Staged]) -> Result<()> {
    let (batches, queue) = mpsc::channel(2);
    let roots = staged.iter().map(|it| it.path.clone()).collect();
    let writing = spawn_blocking(move || write_batches(roots, queue));
    let copied = steps.unless_aborted(rounds(steps, batches)).await;
    writing.await?.and(copied)
}

async fn rounds(steps: &Steps<'_>, batches: mpsc::Sender<Batch>) -> Result<()> {
    let it = steps.record;
    pull_images(steps).await?;
    let request = OpenVolumes {
        names: it.volumes.iter().cloned().collect(),
        in_engine: it.in_engine,
        transfer: Transfer::Changes,
    };
    let source = RemoteSession::open(&steps.host.net, it.from, request).await?;
    let round = async |is_last| {
        let began = Instant::now();
        for volume in 0..it.volumes.len() {
            round(steps, &source, Round { volume: volume as u32, is_last }, &batches).await?;
        }
        anyhow::Ok(began.elapsed())
    };
    loop {
        // Keep copying while each round is much shorter than the one before.
        let mut before = Duration::MAX;
        for _ in 0..MAX_ROUNDS {
            let took = round(false).await?;
            if took < SHORT_ROUND || took > std::mem::replace(&mut before, took) / 2 {
                break;
            }
        }
        if steps.switch().await? {
            break;
        }
    }
    steps.until_tasks_have_stopped().await?;
    round(true).await.map(drop)
}

async fn round(
    steps: &Steps<'_>,
    source: &RemoteSession,
    round: Round,
    batches: &mpsc::Sender<Batch>,
) -> Result<()> {
    source.write(&codec::encode(&round)).await?;
    let (on_disk, has_ended) = oneshot::channel();
    let mut on_disk = Some(on_disk);
    while on_disk.is_some() {
        let bytes = source.read().await?.context("the transfer ended early")?;
        steps.add_bytes(bytes.len() as u64);
        let changes: Vec<Change> = codec::decode(&bytes)?;
        let is_end = matches!(changes.last(), Some(Change::End));
        let batch = (round.volume as usize, changes, on_disk.take_if(|_| is_end));
        batches.send(batch).await.ok().context("cannot write the volume")?;
    }
    Ok(has_ended.await?)
}

/// Pulls the images now, rather than while the services are down.
async fn pull_images(Steps { host, record, .. }: &Steps<'_>) -> Result<()> {
    let catalog = host.replica.catalog();
    let plan = state::plan_move(&catalog, &record.name, record.to)?;
    for service in plan.slots.keys().map(|id| &catalog.services[id]) {
        let Some(container) = service.template(service.current_revision()).container() else {
            continue;
        };
        let (docker, progress) = (host.docker().await?, watch::Sender::default());
        let login = service.logins.get(container.image.registry());
        let pulled = host.images.ensure(&docker, &container.image, login, &progress).await;
        pulled
            .with_context(|| format!("{} could not start on the destination node", service.name))?;
    }
    Ok(())
}

fn write_batches(roots: Vec<PathBuf>, mut queue: mpsc::Receiver<Batch>) -> Result<()> {
    let mut writers: Vec<_> = roots.iter().map(|root| Writer::new(root)).collect::<Result<_>>()?;
    while let Some((volume, changes, on_disk)) = queue.blocking_recv() {
        changes.iter().try_for_each(|change| writers[volume].apply(change))?;
        on_disk.map(|it| it.send(()));
    }
    Ok(())
}
