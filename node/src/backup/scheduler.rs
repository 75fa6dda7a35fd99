//! Starting the jobs that are due. What is due is read from the catalog, so nothing is missed for
//! good while a node is down.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use mesh_core::{
    catalog::{
        BackupCommand, BackupKey, Catalog,
        view::backups::{self, Source, Timetable},
    },
    time::Timestamp,
};
use mesh_os::clock;
use tokio::time::{sleep, timeout};

use super::{
    catalog, retention, verification, volumes,
    worker::{Reporter, Worker},
};

/// Merges a burst of changes, and keeps a job that cannot start from spinning.
const PAUSE: Duration = Duration::from_secs(1);
/// The wall clock may be set, and a node can become leader with no change to the catalog.
const LONGEST_SLEEP: Duration = Duration::from_secs(10);
/// Removing backups needs the repository to itself, so it fails while other nodes back up.
const RETENTION_RETRY: Duration = Duration::from_secs(300);

pub async fn run(worker: Arc<Worker>) {
    worker.host.until_registered().await;
    tokio::join!(run_jobs(&worker), watch_records(&worker));
}

/// Waits for a change to the catalog or for `until`, and then for the mesh to have a target.
async fn wait(worker: &Worker, seen: &Catalog, until: Option<Timestamp>) -> Arc<Catalog> {
    let (replica, mut catalogs) = (&worker.host.replica, worker.host.replica.subscribe());
    let time = until.map_or(LONGEST_SLEEP, |it| it.since(clock::wall()).min(LONGEST_SLEEP));
    let changed =
        async { drop(timeout(time, catalogs.wait_for(|it| it.catalog.index != seen.index)).await) };
    tokio::join!(sleep(PAUSE), changed);
    let _ = catalogs.wait_for(|it| it.catalog.backups.target.is_some()).await;
    replica.catalog()
}

enum Job {
    Backup(Vec<Source>),
    Catalog,
    Verification(Box<Source>, Vec<Source>),
}

/// The job that has been due for longest, or is due next. Backups go before verifications.
fn next_job(worker: &Worker, catalog: &Catalog, now: Timestamp) -> Option<(Timestamp, Job)> {
    let mut jobs = Vec::new();
    for set in worker.own_sets(catalog) {
        let timetables =
            Vec::from_iter(set.iter().filter_map(|it| Some((it, Timetable::of(catalog, it)?))));
        let due = timetables.iter().filter_map(|(_, it)| it.next_backup(now)).min();
        let due = due.filter(|_| set.iter().all(|it| !worker.is_resting(&it.key())));
        jobs.extend(due.map(|at| (at, Job::Backup(set.clone()))));
        jobs.extend(timetables.iter().filter_map(|(source, it)| {
            Some((
                it.next_verification()?,
                Job::Verification(Box::new((*source).clone()), set.clone()),
            ))
        }));
    }
    let of_catalog =
        backups::next_catalog_backup(catalog, now).filter(|_| worker.host.replica.leads_a_quorum());
    jobs.extend(of_catalog.map(|at| (at, Job::Catalog)));
    // A verification gives way to backups for an hour, but no schedule can starve it.
    let rank = |(at, job): &(Timestamp, Job)| match job {
        Job::Verification(..) if *at <= now => (*at + Duration::from_secs(3600)).min(now),
        _ => *at,
    };
    jobs.into_iter().min_by_key(rank)
}

async fn run_jobs(worker: &Worker) {
    let (mut catalog, mut due) = (Arc::<Catalog>::default(), None);
    let (report, mut retention_after): (Reporter, _) = (Arc::new(drop), Instant::now());
    loop {
        catalog = wait(worker, &catalog, due).await;
        // A command goes on to back up the catalog, which would otherwise be done here as well.
        if worker.turn.try_lock().is_err() {
            drop(worker.turn.lock().await);
            sleep(PAUSE).await;
        }
        let _turn = worker.turn.lock().await;
        // Before the next job, or a short schedule would never let its old backups be removed.
        if !worker.grown.lock().is_empty()
            && Instant::now() >= retention_after
            && let Err(error) = retention::apply(worker).await
        {
            tracing::warn!("cannot remove old backups for now: {error:#}");
            retention_after = Instant::now() + RETENTION_RETRY.mul_f64(1.0 + rand::random::<f64>());
        }
        let now = clock::wall();
        due = next_job(worker, &worker.host.replica.catalog(), now).map(|(at, _)| at);
        if due.is_none_or(|at| at > now) {
            continue;
        }
        let Ok(current) = worker.confirmed_catalog().await else { continue };
        match next_job(worker, &current, now).filter(|(at, _)| *at <= now).map(|(_, job)| job) {
            Some(Job::Backup(set)) => {
                if let Some(snapshot) =
                    volumes::back_up(worker, current, &set, false, &report).await
                {
                    snapshot.discard().await;
                }
            }
            Some(Job::Catalog) => catalog::back_up(worker, &current, &report).await,
            Some(Job::Verification(source, set)) => {
                verification::verify(worker, &current, &source, &set, &report).await
            }
            None => {}
        }
    }
}

/// On the leader: gives new volumes their records, and raises the alert for overdue backups.
async fn watch_records(worker: &Worker) {
    let (mut catalog, mut next) = (Arc::<Catalog>::default(), None);
    loop {
        catalog = wait(worker, &catalog, next.take()).await;
        if !worker.host.replica.leads_a_quorum() {
            continue;
        }
        let (sources, now) = (backups::sources(&catalog), clock::wall());
        let mut commands = Vec::from_iter(backups::tracking(&catalog, &sources));
        let of_sources = sources.iter().map(|it| (it.key(), Timetable::of(&catalog, it)));
        for (key, timetable) in
            of_sources.chain([(BackupKey::Catalog, Timetable::of_catalog(&catalog))])
        {
            let Some(timetable) = timetable.filter(|it| !it.record.is_overdue) else { continue };
            match timetable.is_overdue(now) {
                true => commands.push(BackupCommand::Overdue { key, newest: timetable.newest() }),
                false => next = next.into_iter().chain(timetable.overdue_at()).min(),
            }
        }
        for command in commands {
            let _ = worker.record(command).await;
        }
    }
}
