//! Copying the volumes of a move from their old node.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use mesh_core::{
    catalog::{MoveCommand, state, view::images::revisions_to_start},
    codec,
};
use mesh_volume::Writer;
use mesh_wire::{
    peer::OpenVolumes,
    volume::{Round, Transfer},
};
use tokio::{sync::Mutex, task::spawn_blocking};

use super::{
    rounds,
    steps::Steps,
    store::{Staged, Store},
};
use crate::agent::{
    image,
    remote_session::{self, RemoteSession},
};

/// After a round this short, the last one will be short enough too.
const SHORT_ROUND: Duration = Duration::from_millis(500);
const MAX_ROUNDS: usize = 5;

pub async fn run(steps: &Steps<'_>) -> Result<()> {
    let it = steps.record;
    let (store, mut staged) = (Store::open(steps.host, it.in_engine).await?, Vec::new());
    let received = async {
        for name in &it.volumes {
            // The move may have been admitted when this node was a standby, which replaces nothing.
            let catalog = steps.host.replica.catalog();
            let is_outdated =
                catalog.volume(name).is_ok_and(|it| it.outdated.contains(&steps.host.me));
            let is_free =
                is_outdated || store.measure(name).await?.is_none_or(|it| it.space.files == 0);
            ensure!(is_free, "the destination has other data under the name {name}");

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
    let writers = staged.iter().map(|it| Writer::new(&it.path)).collect::<Result<Vec<_>>>()?;
    let (it, writers) = (steps.record, Arc::new(Mutex::new(writers)));
    let copying = async {
        let names = it.volumes.iter().cloned().collect();
        let request = OpenVolumes { names, in_engine: it.in_engine, transfer: Transfer::Changes };
        pull_images(steps).await?;
        let source = RemoteSession::open(&steps.host.net, it.from, request).await?;
        let round = async |is_last| {
            for volume in 0..staged.len() {
                source.write(&codec::encode(&Round { volume: volume as u32, is_last })).await?;
                let write = async |changes: Vec<_>, bytes| {
                    steps.add_bytes(bytes);
                    let mut writers = writers.clone().lock_owned().await;
                    let write = move || changes.iter().try_for_each(|it| writers[volume].apply(it));
                    spawn_blocking(write).await?
                };
                rounds::receive(&source, write).await?;
            }
            Ok(())
        };
        in_rounds(steps, round).await
    };
    let copied = steps.unless_aborted(copying).await;
    // A batch may still be being written.
    drop(writers.lock().await);
    copied
}

/// Calls `round` while the tasks run, has them stopped, and calls it once more with `true`.
pub async fn in_rounds(steps: &Steps<'_>, round: impl AsyncFn(bool) -> Result<()>) -> Result<()> {
    loop {
        // Keep copying while each round is much shorter than the one before.
        let mut before = Duration::MAX;
        for _ in 0..MAX_ROUNDS {
            let began = Instant::now();
            round(false).await?;
            let took = began.elapsed();
            if took < SHORT_ROUND || took > std::mem::replace(&mut before, took) / 2 {
                break;
            }
        }
        if steps.switch().await? {
            break;
        }
    }
    // The services are down from here on, so a broken link must not be waited out.
    let last_round = async {
        steps.until_tasks_have_stopped().await?;
        round(true).await
    };
    remote_session::unless_silent(&steps.host.net, steps.record.from, last_round).await
}

/// Pulls the images now, rather than while the services are down.
pub async fn pull_images(Steps { host, record, .. }: &Steps<'_>) -> Result<()> {
    let catalog = host.replica.catalog();
    let plan = state::plan_move(&catalog, &record.name, record.to)?;
    image::fetch_ahead(host, &catalog, &revisions_to_start(&catalog, &plan)).await
}
