//! The jobs that a command asks for. One that has begun goes on if its caller leaves.

use std::sync::Arc;

use anyhow::{Result, ensure};
use mesh_core::{catalog::BackupKey, codec, model::Exit};
use mesh_keeper::session::Session;
use mesh_wire::{
    backup::{BackupJob, JobReport, Progress},
    peer::OpenBackupJob,
    session::Output,
};
use tokio::sync::mpsc;

use super::{
    catalog, verification, volumes,
    worker::{Reporter, Worker},
};
use crate::agent::volumes::Snapshot;

pub fn open(worker: &Arc<Worker>, OpenBackupJob { job, index }: OpenBackupJob) -> Session {
    let ((session, ends), worker) = (Session::new(), worker.clone());
    // Progress is dropped if the caller is slow. That leaves one result for each volume.
    let (results, mut queue) = mpsc::unbounded_channel();
    let (output, sender) = (ends.output.clone(), results.clone());
    let report: Reporter = Arc::new(move |it| {
        let message = Output::Stdout(codec::encode(&it).into());
        match it {
            JobReport::Progress(..) => drop(output.try_send(message)),
            _ => drop(sender.send(message)),
        }
    });
    let output = ends.output.clone();
    tokio::spawn(async move {
        while let Some(message) = queue.recv().await {
            let _ = ends.output.send(message).await;
        }
    });
    tokio::spawn(async move {
        let waiting = async {
            worker.host.replica.reach(index).await;
            if let Ok(turn) = worker.turn.try_lock() {
                return turn;
            }
            let key = match &job {
                BackupJob::Volumes { names, .. } => names.first().cloned().map(BackupKey::Volume),
                BackupJob::Verify(name) => Some(BackupKey::Volume(name.clone())),
                BackupJob::Catalog => None,
            };
            let step = Progress::step("waiting for another backup job on its node");
            report(JobReport::Progress(key.unwrap_or(BackupKey::Catalog), step));
            worker.turn.lock().await
        };
        let turn = tokio::select! {
            turn = waiting => turn,
            () = output.closed() => return,
        };
        let mut last_snapshot = None;
        let _ = results.send(match run(&worker, job, &report, &mut last_snapshot).await {
            Ok(()) => Output::Exit(Exit::Code(0)),
            Err(error) => Output::Stderr(format!("{error:#}").into_bytes().into()),
        });
        // Deleting many files takes long, and the catalog's backup need not wait for it.
        if let Some(snapshot) = last_snapshot {
            let _cleanup = worker.cleanup.lock().await;
            drop(turn);
            snapshot.discard().await;
        }
    });
    session
}

async fn run(
    worker: &Worker,
    job: BackupJob,
    report: &Reporter,
    snapshot: &mut Option<Snapshot>,
) -> Result<()> {
    let (names, allow_empty) = match &job {
        BackupJob::Catalog => {
            catalog::back_up(worker, &*worker.confirmed_catalog().await?, report).await;
            return Ok(());
        }
        BackupJob::Volumes { names, allow_empty } => (names.clone(), *allow_empty),
        BackupJob::Verify(name) => (vec![name.clone()], false),
    };
    let mut left = names;
    while let Some(name) = left.first().cloned() {
        if let Some(earlier) = snapshot.take() {
            earlier.discard().await;
        }
        let catalog = worker.confirmed_catalog().await?;

        let set = worker
            .own_sets(&catalog)
            .into_iter()
            .find(|it| it.iter().any(|it| it.name == name))
            .unwrap_or_default();
        ensure!(!set.is_empty(), "volume {name} has just been moved or removed; try again");
        left.retain(|name| set.iter().all(|it| it.name != *name));
        match set.iter().find(|it| it.name == name).filter(|_| matches!(job, BackupJob::Verify(_)))
        {
            Some(source) => verification::verify(worker, &catalog, source, &set, report).await,
            None => *snapshot = volumes::back_up(worker, catalog, &set, allow_empty, report).await,
        }
    }
    Ok(())
}
