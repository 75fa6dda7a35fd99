//! Backing up a set of volumes that must show one instant.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mesh_core::{
    catalog::{
        Catalog,
        view::backups::{Source, sources},
    },
    model::{Backup, BackupSubject},
};
use mesh_restic::Activity;
use mesh_wire::backup::{JobReport, Progress};
use tokio::task::spawn_blocking;

use super::{
    replica,
    worker::{Reporter, Worker},
};
use crate::agent::volumes::{Snapshot, Store, TooSlow, is_left_behind};

/// Reports and records a result for each of `set`. Returns the snapshot, for the caller to discard.
pub async fn back_up(
    worker: &Worker,
    catalog: Arc<Catalog>,
    set: &[Source],
    allow_empty: bool,
    report: &Reporter,
) -> Option<Snapshot> {
    let tracked = worker.track(catalog.clone(), set).await.unwrap_or(catalog);
    let set = &readable(worker, set, report).await;
    let taken = take_snapshot(worker, tracked, set, report).await;
    for (index, source) in set.iter().enumerate() {
        let result = match &taken {
            Ok((catalog, snapshot)) => {
                worker.rest_after(source.key(), snapshot.frozen_for);
                let upload = Upload { worker, catalog, snapshot, set, index };
                upload.run(allow_empty, report).await.map(|it| (it, snapshot.frozen_for))
            }
            Err(error) => {
                error
                    .downcast_ref()
                    .into_iter()
                    .for_each(|TooSlow(limit)| worker.rest_after(source.key(), *limit));
                Err(anyhow!("{error:#}"))
            }
        };
        worker.conclude(source.key(), result, source.policy.keep, report).await;
    }
    taken.ok().map(|(_, snapshot)| snapshot)
}

/// Fails those of `set` that cannot be read at all, so that they do not hold up the others.
async fn readable(worker: &Worker, set: &[Source], report: &Reporter) -> Vec<Source> {
    let (host, mut readable) = (&worker.host, Vec::new());
    for source @ Source { name, location, .. } in set {
        let locating = async {
            ensure!(
                !is_left_behind(host, location),
                "this node's copy is out of date; choose one with `meshnode volume use {name} NODE`"
            );
            Store::open(host, location.is_in_engine()).await?.locate(location).await
        };
        match locating.await {
            Ok(_) => readable.push(source.clone()),
            Err(error) => {
                worker.conclude(source.key(), Err(error), source.policy.keep, report).await
            }
        }
    }
    readable
}

async fn take_snapshot(
    worker: &Worker,
    catalog: Arc<Catalog>,
    set: &[Source],
    report: &Reporter,
) -> Result<(Arc<Catalog>, Snapshot)> {
    drop(worker.cleanup.lock().await);
    let host = &worker.host;
    replica::await_catch_up(host, &catalog, set).await?;
    let parts = Vec::from_iter(set.iter().map(|it| (it.name.clone(), it.location.clone())));
    let timeout = set.iter().map(|it| it.policy.freeze_timeout).max().unwrap_or_default();
    let (keys, report) = (Vec::from_iter(set.iter().map(Source::key)), report.clone());
    // It is called for each file and block, and starts from zero in each round.
    let reported = AtomicU64::new(0);
    let watcher = move |done: u64, total: u64| {
        let step = 1 + done / (total / 100).max(1 << 20);
        if reported.fetch_max(step, Ordering::Relaxed) < step {
            let progress = Progress::of("taking a snapshot", done, total);
            keys.iter().for_each(|key| report(JobReport::Progress(key.clone(), progress.clone())));
        }
        true
    };
    let snapshot = Snapshot::take(host, &parts, timeout, Arc::new(watcher)).await?;
    // After a move, the snapshot may show files that are older than its time.
    let current = sources(&host.replica.catalog());
    let is_here =
        |it: &Source| current.iter().any(|now| (now.key(), now.node) == (it.key(), it.node));
    if !set.iter().all(is_here) {
        snapshot.discard().await;
        bail!("the volume was moved or removed during its snapshot; try again");
    }
    Ok((catalog, snapshot))
}

struct Upload<'a> {
    worker: &'a Worker,
    catalog: &'a Catalog,
    snapshot: &'a Snapshot,
    set: &'a [Source],
    index: usize,
}

impl Upload<'_> {
    async fn run(&self, allow_empty: bool, report: &Reporter) -> Result<Backup> {
        let Self { worker, catalog, snapshot, set, index } = *self;
        let (source, parent) = (&set[index], snapshot.parent_of(index));
        let (key, name, root) = (source.key(), &source.name, parent.join(&source.name));
        let record = catalog.backups.records.get(&key).context("the volume has been removed")?;
        let size = spawn_blocking(move || mesh_volume::count_files(&root)).await??;
        if let Some(last) = record.last.as_ref().filter(|it| it.size.files > 0) {
            ensure!(
                size.files > 0 || allow_empty || source.policy.allow_empty,
                "the volume has no files, though its last backup has {}. If that is right, run \
                 `meshnode volume backup {name} --allow-empty`; if not, `meshnode volume restore \
                 {name}`",
                last.size
            );
        }
        let subject = BackupSubject::Volume {
            name: name.clone(),
            in_engine: source.location.is_in_engine(),
            is_per_node: source.is_per_node,
        };
        let (mesh, at, series, node) =
            (catalog.mesh, snapshot.at.wall, record.series, catalog.node_name(source.node));
        let backup = Backup { id: String::new(), mesh, at, node, series, size, subject };
        let progress = |it| report(JobReport::Progress(key.clone(), describe(it, size.bytes)));
        progress(Activity::Uploading(0));
        let id = worker.host.repository(catalog)?.back_up(&backup, &parent, &progress).await?;
        Ok(Backup { id, ..backup })
    }
}

pub fn describe(activity: Activity, total: u64) -> Progress {
    match activity {
        Activity::Uploading(done) => Progress::of("uploading", done, total),
        Activity::WaitingForLock => {
            Progress::step("waiting for another restic process to unlock the repository")
        }
    }
}
