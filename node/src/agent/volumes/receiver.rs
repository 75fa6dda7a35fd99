//! Receiving the volumes that move to this node, one move at a time.

use std::{
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use mesh_core::{
    catalog::{Catalog, Command, MoveCommand, MoveState, Rejection, VolumeMove, state},
    codec,
    ids::Index,
};
use mesh_volume::Writer;
use mesh_wire::{
    peer::OpenVolumes,
    volume::{Change, Round, Transfer},
};
use parking_lot::Mutex;
use tokio::{
    sync::{mpsc, oneshot, watch},
    task::spawn_blocking,
    time::sleep,
};

use super::store::{Staged, Store};
use crate::{
    agent::{host::Host, remote_session::RemoteSession},
    catalog::WriteError,
};

/// After a round this short, the last one will be short enough too.
const SHORT_ROUND: Duration = Duration::from_millis(500);
const MAX_ROUNDS: usize = 5;
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// Some changes of one volume, and who to tell once they are made.
type Batch = (usize, Vec<Change>, Option<oneshot::Sender<()>>);

fn state_of(catalog: &Catalog, it: &VolumeMove) -> MoveState {
    catalog.moves.iter().find(|record| record.id == it.id).map_or(MoveState::Failed, |it| it.state)
}

/// A move's id, the bytes received so far, and what it is waiting for.
type Progress = (Index, u64, Option<String>);

pub struct Receiver {
    host: Arc<Host>,
    progress: Mutex<Option<Progress>>,
}

impl Receiver {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, progress: Mutex::default() }
    }

    pub fn progress(&self) -> Option<Progress> {
        self.progress.lock().clone()
    }

    pub async fn run(&self) {
        let (replica, me) = (&self.host.replica, self.host.me);
        self.host.until_registered().await;
        for in_engine in [false, true] {
            let _ =
                async { Store::open(&self.host, in_engine).await?.discard_leftovers().await }.await;
        }
        let next = |catalog: &Catalog| {
            catalog.moves.iter().find(|it| it.to == me && it.is_under_way()).cloned()
        };
        while replica.subscribe().wait_for(|it| next(&it.catalog).is_some()).await.is_ok() {
            let Some(it) = next(&replica.catalog()) else { continue };
            *self.progress.lock() = Some((it.id, 0, None));
            if let Err(error) = self.receive(&it).await {
                let _ = self.write(MoveCommand::Abort(it.id, format!("{error:#}"))).await;
            }
            self.until(|catalog| {
                matches!(state_of(catalog, &it), MoveState::Done | MoveState::Failed)
            })
            .await;
        }
    }

    async fn until(&self, holds: impl Fn(&Catalog) -> bool) {
        let _ = self.host.replica.subscribe().wait_for(|it| holds(&it.catalog)).await;
    }

    /// Tries until a quorum has answered: each of these commands is safe to repeat.
    async fn write(&self, command: MoveCommand) -> Result<(), Rejection> {
        let proposal = crate::catalog::proposal(Command::Move(command));
        loop {
            match self.host.replica.submit(&proposal, crate::catalog::write_deadline()).await {
                Ok(receipt) => {
                    self.host.replica.reach(receipt.index).await;
                    return Ok(());
                }
                Err(WriteError::Rejected(rejection)) => return Err(rejection),
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    }

    async fn receive(&self, it: &VolumeMove) -> Result<()> {
        let (store, mut staged) = (Store::open(&self.host, it.in_engine).await?, Vec::new());
        let received = async {
            for _ in &it.volumes {
                staged.push(store.stage().await?);
            }
            self.copy(it, &staged).await?;
            for (staged, name) in staged.iter().zip(&it.volumes) {
                store.install(staged, name).await?;
            }
            Ok(self.write(MoveCommand::Finish(it.id)).await?)
        };
        let received: Result<()> = received.await;
        // Abort before discarding, which may take long while the tasks are stopped.
        if let Err(error) = &received {
            let _ = self.write(MoveCommand::Abort(it.id, format!("{error:#}"))).await;
        }
        for staged in &staged {
            store.discard(staged).await;
        }
        received
    }

    /// Returns once `staged` has the stopped volumes on disk. Nothing writes there afterwards.
    async fn copy(&self, it: &VolumeMove, staged: &[Staged]) -> Result<()> {
        let (batches, queue) = mpsc::channel(2);
        let roots = staged.iter().map(|it| it.path.clone()).collect();
        let writing = spawn_blocking(move || write_batches(roots, queue));
        let aborted = self.until(|catalog| state_of(catalog, it) == MoveState::Failed);
        let copied = tokio::select! {
            copied = self.rounds(it, batches) => copied,
            () = aborted => Err(anyhow::anyhow!("the move was aborted")),
        };
        writing.await?.and(copied)
    }

    async fn rounds(&self, it: &VolumeMove, batches: mpsc::Sender<Batch>) -> Result<()> {
        self.pull_images(it).await?;
        let request = OpenVolumes {
            names: it.volumes.iter().cloned().collect(),
            in_engine: it.in_engine,
            transfer: Transfer::Changes,
        };
        let source = RemoteSession::open(&self.host.net, it.from, request).await?;
        let round = async |is_last| {
            let began = Instant::now();
            for volume in 0..it.volumes.len() {
                self.round(&source, Round { volume: volume as u32, is_last }, &batches).await?;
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
            match self.write(MoveCommand::Switch(it.id)).await {
                Err(Rejection::Outdated(why)) => self.wait_for_jobs(it, why).await,
                switched => break switched?,
            }
        }
        self.until(|catalog| state::tasks_using(catalog, &it.volumes, it.from).is_empty()).await;
        round(true).await.map(drop)
    }

    async fn wait_for_jobs(&self, it: &VolumeMove, why: String) {
        let set_reason = |why: Option<String>| {
            self.progress.lock().iter_mut().for_each(|it| it.2.clone_from(&why))
        };
        set_reason(Some(why));
        sleep(RETRY_PAUSE).await;
        self.until(|catalog| {
            state::tasks_using(catalog, &it.volumes, it.from).iter().all(|(_, is_job)| !is_job)
        })
        .await;
        set_reason(None);
    }

    async fn round(
        &self,
        source: &RemoteSession,
        round: Round,
        batches: &mpsc::Sender<Batch>,
    ) -> Result<()> {
        source.write(&codec::encode(&round)).await?;
        let (on_disk, has_ended) = oneshot::channel();
        let mut on_disk = Some(on_disk);
        while on_disk.is_some() {
            let bytes = source.read().await?.context("the transfer ended early")?;
            self.progress.lock().iter_mut().for_each(|it| it.1 += bytes.len() as u64);
            let changes: Vec<Change> = codec::decode(&bytes)?;
            let is_end = matches!(changes.last(), Some(Change::End));
            let batch = (round.volume as usize, changes, on_disk.take_if(|_| is_end));
            batches.send(batch).await.ok().context("cannot write the volume")?;
        }
        Ok(has_ended.await?)
    }

    /// Pulls the images now, rather than while the services are down.
    async fn pull_images(&self, it: &VolumeMove) -> Result<()> {
        let catalog = self.host.replica.catalog();
        for service in state::plan_move(&catalog, &it.name, it.to)?
            .slots
            .keys()
            .map(|id| &catalog.services[id])
        {
            let Some(container) = service.template(service.current_revision()).container() else {
                continue;
            };
            let (docker, progress) = (self.host.docker().await?, watch::Sender::default());
            let login = service.logins.get(container.image.registry());
            let pulled = self.host.images.ensure(&docker, &container.image, login, &progress).await;
            pulled.with_context(|| {
                format!("{} could not start on the destination node", service.name)
            })?;
        }
        Ok(())
    }
}

fn write_batches(roots: Vec<PathBuf>, mut queue: mpsc::Receiver<Batch>) -> Result<()> {
    let mut writers: Vec<_> = roots.iter().map(|root| Writer::new(root)).collect::<Result<_>>()?;
    while let Some((volume, changes, on_disk)) = queue.blocking_recv() {
        changes.iter().try_for_each(|change| writers[volume].apply(change))?;
        on_disk.map(|it| it.send(()));
    }
    Ok(())
}
