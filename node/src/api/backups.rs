//! The backup target, and listing, taking and verifying backups.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc};

use axum::{
    Json,
    body::Body as Stream,
    extract::{Path, Query, State},
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use futures::{StreamExt, stream};
use mesh_api::{
    BackUp, BackupLine, BackupTargetSet, BackupTargetView, BackupView, Changed, FailureKind,
    SetBackupTarget,
};
use mesh_core::{
    catalog::{
        BackupCommand, BackupKey, Catalog, Command, state,
        view::backups::{self, Source, Timetable},
    },
    codec,
    ids::NodeId,
    model::{
        AccessRole::{Admin, Deploy, Read},
        Backup,
    },
    text,
};
use mesh_os::{clock, data_dir::DataDir};
use mesh_restic::{Repository, secrets};
use mesh_wire::{
    backup::{BackupJob, JobReport, Progress},
    peer::OpenBackupJob,
};
use serde::Deserialize;
use tokio::sync::{Semaphore, mpsc};

use super::{
    Reply,
    caller::Acting,
    handles::Handle,
    openapi::{Body, Route},
    view::Reader,
};
use crate::{admission, agent::remote_session::RemoteSession, catalog::write_deadline};

const NODES_AT_ONCE: usize = 32;
/// Each is a restic process, which spends half a second and 64 MiB on the password.
static LISTINGS: Semaphore = Semaphore::const_new(2);

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(
            Read,
            "GET backup-target",
            target,
            "Show the backup target, or null if there is none",
        )
        .gives(Body::json::<Option<BackupTargetView>>()),
        Route::new(
            Admin,
            "POST backup-target",
            set_target,
            "Create or open a restic repository, and back up to it",
        )
        .takes(Body::json::<SetBackupTarget>())
        .gives(Body::json::<BackupTargetSet>()),
        Route::new(
            Admin,
            "DELETE backup-target",
            remove_target,
            "Stop backing up. The repository is left as it is",
        )
        .changes(),
        Route::new(Read, "GET backups", list, "List the backups of volumes, newest first")
            .query(&[("volume", "string")])
            .lists::<BackupView>(),
        Route::new(
            Deploy,
            "POST backups",
            back_up,
            "Back up volumes and then the catalog, and follow that",
        )
        .takes(Body::json::<BackUp>())
        .gives(Body::lines::<BackupLine>()),
        Route::new(
            Deploy,
            "POST volumes/{name}/verify",
            verify,
            "Verify a volume's newest backup, and follow that",
        )
        .gives(Body::lines::<BackupLine>()),
    ]
}

/// Whether the caller's credential is limited to some projects.
fn is_tenant(reader: &Reader) -> bool {
    reader.credential.as_ref().is_some_and(|it| !it.projects.is_empty())
}

fn describe_target(catalog: &Catalog) -> Option<BackupTargetView> {
    let (target, timetable) = (catalog.backups.target.as_ref()?, Timetable::of_catalog(catalog));
    Some(BackupTargetView {
        url: secrets::public_url(&target.url),
        schedule: target.schedule.clone(),
        variables: target.environment.keys().cloned().collect(),
        mesh: catalog.mesh.to_string(),
        next_backup_at: timetable.as_ref().and_then(|it| it.next_backup(clock::wall())),
        catalog_backup_at: timetable.as_ref().and_then(Timetable::newest),
        problems: timetable.map(|it| it.problems(clock::wall())).unwrap_or_default(),
    })
}

async fn target(reader: Reader) -> Response {
    let view = reader.view().await;
    let mut target = describe_target(&view.catalog);
    // They may name other projects' services.
    if is_tenant(&reader) {
        target.iter_mut().for_each(|it| it.problems.clear());
    }
    view.reply(target)
}

async fn set_target(
    reader: Reader,
    Acting(admission): Acting,
    State(data): Handle<DataDir>,
    Json(request): Json<SetBackupTarget>,
) -> Reply<Json<BackupTargetSet>> {
    let (Changed { warnings, index, .. }, created) =
        admission::backups::set_target(&admission, &data, request).await?;
    let target = describe_target(&*reader.replica.reach(index.unwrap_or(0)).await);
    Ok(Json(BackupTargetSet { target, created, warnings }))
}

async fn remove_target(Acting(admission): Acting) -> Reply<Json<Changed>> {
    let remove = |catalog: &Catalog| {
        Ok(state::backup_target(catalog).map(|_| Command::Backup(BackupCommand::RemoveTarget))?)
    };
    admission.write(remove).await.map(Json)
}

/// The mesh's own backups, newest first.
pub async fn stored(catalog: &Catalog, data: &DataDir) -> Reply<Vec<Backup>> {
    let repository = Repository::new(state::backup_target(catalog)?.clone(), data.restic_cache());
    let _permit = LISTINGS.acquire().await;
    let all = repository
        .list()
        .await
        .map_err(|it| FailureKind::Internal.because(format!("cannot list the backups: {it}")))?;
    Ok(backups::own_backups(catalog, all, clock::wall()))
}

pub fn describe(catalog: &Catalog, backup: &Backup) -> BackupView {
    let records = catalog.backups.records.values().filter(|it| it.series == backup.series);
    let verification = records.flat_map(|it| &it.verifications).rfind(|it| it.backup == backup.id);
    BackupView {
        volume: backup.volume().unwrap_or_default().into(),
        id: backup.id.clone(),
        at: backup.at,
        bytes: backup.size.bytes,
        files: backup.size.files,
        node: backup.node.clone(),
        verified_at: verification.filter(|it| it.error.is_none()).map(|it| it.at),
    }
}

#[derive(Deserialize)]
struct Filter {
    volume: Option<String>,
}

async fn list(
    reader: Reader,
    State(data): Handle<DataDir>,
    Query(Filter { volume }): Query<Filter>,
) -> Reply<Response> {
    let view = reader.view().await;
    let (catalog, sources) = (&view.catalog, backups::sources(&view.catalog));
    let mut all = stored(catalog, &data).await?;
    if is_tenant(&reader) {
        let own = Vec::from_iter(
            sources.iter().filter_map(|it| Some(catalog.backups.records.get(&it.key())?.series)),
        );
        all.retain(|it| own.contains(&it.series));
    }
    if let Some(name) = &volume {
        all.retain(|it| it.volume() == Some(name));
        if all.is_empty() && sources.iter().all(|it| it.name != *name) {
            catalog.volume(name)?;
        }
    }
    Ok(view.reply(Vec::from_iter(all.iter().map(|it| describe(catalog, it)))))
}

/// The sources called `name`, if they are backed up.
fn enabled_sources(catalog: &Catalog, all: &[Source], name: &str) -> Reply<Vec<Source>> {
    let mut named = backups::sources_named(catalog, all, name)?;
    named.retain(|it| it.policy.enabled);
    if named.is_empty() {
        let why = format!(
            "volume {name} has `x-mesh.backup: false`; remove that, or use `meshnode volume export`"
        );
        return Err(FailureKind::Refused.because(why));
    }
    Ok(named)
}

async fn back_up(
    reader: Reader,
    Json(BackUp { volumes, all, allow_empty }): Json<BackUp>,
) -> Reply<Response> {
    let catalog = reader.restrict(reader.replica.fresh(write_deadline()).await?);
    state::backup_target(&catalog)?;
    let known = backups::sources(&catalog);
    let mut chosen = Vec::from_iter(known.iter().filter(|it| all && it.policy.enabled).cloned());
    for name in &volumes {
        chosen.extend(enabled_sources(&catalog, &known, name)?);
    }
    let mut names = BTreeMap::<NodeId, Vec<String>>::new();
    chosen.into_iter().for_each(|it| names.entry(it.node).or_default().push(it.name));
    let jobs =
        names.into_iter().map(|(node, names)| (node, BackupJob::Volumes { names, allow_empty }));
    // The leader has the images already, from its scheduled backups.
    let last = (reader.replica.leader().unwrap_or(reader.net.me), BackupJob::Catalog);
    Ok(follow(reader, catalog, jobs.collect(), Some(last)))
}

async fn verify(reader: Reader, Path(name): Path<String>) -> Reply<Response> {
    let catalog = reader.restrict(reader.replica.fresh(write_deadline()).await?);
    state::backup_target(&catalog)?;
    let mut sources = enabled_sources(&catalog, &backups::sources(&catalog), &name)?;
    sources.retain(|it| Timetable::of(&catalog, it).is_some_and(|it| it.newest().is_some()));
    if sources.is_empty() {
        return Err(FailureKind::Refused.because(format!(
            "volume {name} has no backup yet; take one with `meshnode volume backup {name}`"
        )));
    }
    let jobs = sources.into_iter().map(|it| (it.node, BackupJob::Verify(it.name))).collect();
    Ok(follow(reader, catalog, jobs, None))
}

/// Runs `jobs` at once and then `last`, and streams their reports.
fn follow(
    reader: Reader,
    catalog: Arc<Catalog>,
    jobs: Vec<(NodeId, BackupJob)>,
    last: Option<(NodeId, BackupJob)>,
) -> Response {
    let (lines, mut queue) = mpsc::channel(16);
    tokio::spawn(async move {
        let run = |(node, job)| relay(&reader, &catalog, node, job, &lines);
        stream::iter(jobs).for_each_concurrent(NODES_AT_ONCE, run).await;
        stream::iter(last).for_each(run).await;
    });
    let encode = |line: BackupLine| {
        Ok::<_, Infallible>(serde_json::to_string(&line).unwrap_or_default() + "\n")
    };
    let body = stream::poll_fn(move |context| queue.poll_recv(context)).map(encode);
    ([(CONTENT_TYPE, "application/x-ndjson")], Stream::from_stream(body)).into_response()
}

/// Each of the job's volumes gets a last line, with a backup or an error.
async fn relay(
    reader: &Reader,
    catalog: &Catalog,
    node: NodeId,
    job: BackupJob,
    lines: &mpsc::Sender<BackupLine>,
) {
    let mut open = match &job {
        BackupJob::Volumes { names, .. } => names.iter().cloned().map(Some).collect(),
        BackupJob::Verify(name) => vec![Some(name.clone())],
        BackupJob::Catalog => vec![None],
    };
    let line =
        |volume| BackupLine { volume, node: catalog.node_name(node), ..BackupLine::default() };
    let of = |key: &BackupKey| line(key.name().map(String::from));
    let relaying = async {
        anyhow::ensure!(!catalog.is_out_of_reach(node), "its node is lost");
        let session =
            RemoteSession::open(&reader.net, node, OpenBackupJob { job, index: catalog.index })
                .await?;
        while let Some(bytes) = session.read().await? {
            let line = match codec::decode(&bytes)? {
                JobReport::Progress(key, Progress { step, done, total }) => {
                    BackupLine { step: Some(step), done, total, ..of(&key) }
                }
                JobReport::Done(key, backup, frozen_ms) => BackupLine {
                    backup: Some(describe(&reader.replica.catalog(), &backup)),
                    frozen_ms,
                    ..of(&key)
                },
                // The error may name other projects' services.
                JobReport::Failed(key @ BackupKey::Catalog, _) if is_tenant(reader) => BackupLine {
                    error: Some("an admin can see why with `meshnode doctor`".into()),
                    ..of(&key)
                },
                JobReport::Failed(key, error) => BackupLine { error: Some(error), ..of(&key) },
            };
            open.retain(|it| line.step.is_some() || *it != line.volume);
            let _ = lines.send(line).await;
        }
        anyhow::Ok(())
    };
    let error = relaying
        .await
        .err()
        .map_or("the job ended early".into(), |it| text::one_line(&format!("{it:#}")));
    open.dedup();
    for volume in open {
        let _ = lines.send(BackupLine { error: Some(error.clone()), ..line(volume) }).await;
    }
}
