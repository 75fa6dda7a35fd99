//! Volumes: deleting and moving them, and their archives.

use std::time::Duration;

use axum::{
    Json,
    body::Body as Stream,
    extract::{Path, Query},
    http::header::CONTENT_TYPE,
    response::{IntoResponse, Response},
};
use futures::{StreamExt, TryStreamExt, future::join_all, stream};
use mesh_api::{Changed, FailureKind, MoveView, MoveVolume, UseVolume, VolumeView};
use mesh_core::{
    catalog::{VolumeCopy, VolumeMove, state},
    codec::Feature,
    model::AccessRole::{Admin, Deploy, Read},
};
use mesh_wire::{
    peer::{OpenVolumes, ReadMoveProgress},
    volume::Transfer,
};
use serde::Deserialize;

use super::{
    Reply,
    caller::Acting,
    openapi::{Body, Route},
    view::Reader,
    volume_list,
};
use crate::{
    admission::volumes::{choice, deletion, import::Import, moves},
    agent::remote_session::{RemoteSession, TransferError},
};

const TAR: &str = "application/x-tar";
const CHUNK_BYTES: usize = 2 << 20;
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(1);

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Read, "GET volumes", volume_list::list, "List the volumes")
            .lists::<VolumeView>(),
        Route::new(
            Deploy,
            "DELETE projects/{name}/volumes",
            remove_of_project,
            "Delete the volumes of a project that has been removed",
        )
        .query(&[("dry-run", "boolean")])
        .changes(),
        Route::new(Deploy, "DELETE volumes/{name}", remove, "Delete an unused volume and its data")
            .changes(),
        Route::new(
            Admin,
            "DELETE volumes/{name}/unused",
            remove_unused,
            "Delete a volume's unused copies",
        )
        .changes(),
        Route::new(
            Admin,
            "GET volumes/{name}/archive",
            export,
            "Export a snapshot of a volume. If the response breaks off, the archive is incomplete",
        )
        .query(&[("node", "string"), ("snapshot", "boolean")])
        .gives(Body::text(TAR)),
        Route::new(
            Admin,
            "POST volumes/{name}/archive",
            import,
            "Import a volume. With `engine`, a new one is created for containers instead of \
             processes",
        )
        .query(&[("node", "string"), ("engine", "boolean")])
        .takes(Body::text(TAR))
        .changes(),
        Route::new(
            Admin,
            "POST volumes/{name}/move",
            begin_move,
            "Start moving a volume and its tasks",
        )
        .takes(Body::json::<MoveVolume>())
        .changes(),
        Route::new(Admin, "POST volumes/{name}/use", use_copy, "Choose a volume's copy to use")
            .takes(Body::json::<UseVolume>())
            .changes(),
        Route::new(Admin, "DELETE volumes/{name}/move", cancel_move, "Cancel a move").changes(),
        Route::new(Read, "GET moves", moves, "List current and recent moves, oldest first")
            .lists::<MoveView>(),
    ]
}

#[derive(serde::Deserialize)]
struct Trial {
    #[serde(default, rename = "dry-run")]
    is_dry_run: bool,
}

async fn remove_of_project(
    Acting(admission): Acting,
    Path(project): Path<String>,
    Query(trial): Query<Trial>,
) -> Reply<Json<Changed>> {
    deletion::remove_of_project(&admission, &project, trial.is_dry_run).await.map(Json)
}

async fn remove(Acting(admission): Acting, Path(name): Path<String>) -> Reply<Json<Changed>> {
    deletion::remove(&admission, name).await.map(Json)
}

async fn remove_unused(
    Acting(admission): Acting,
    Path(name): Path<String>,
) -> Reply<Json<Changed>> {
    deletion::remove_unused_copies(&admission, name).await.map(Json)
}

async fn begin_move(
    Acting(admission): Acting,
    Path(name): Path<String>,
    Json(request): Json<MoveVolume>,
) -> Reply<Json<Changed>> {
    moves::begin(&admission, &name, &request.node).await.map(Json)
}

async fn use_copy(
    Acting(admission): Acting,
    Path(name): Path<String>,
    Json(request): Json<UseVolume>,
) -> Reply<Json<Changed>> {
    choice::use_copy(&admission, &name, request).await.map(Json)
}

async fn cancel_move(Acting(admission): Acting, Path(name): Path<String>) -> Reply<Json<Changed>> {
    moves::cancel(&admission, &name).await.map(Json)
}

async fn moves(reader: Reader) -> Response {
    let view = reader.view().await;
    let (catalog, net) = (&view.catalog, &reader.net);
    let describe = |it: VolumeMove| async move {
        let progress = match it.is_under_way() {
            true => net.call(it.to, ReadMoveProgress {}, PROGRESS_TIMEOUT).await.ok().flatten(),
            false => None,
        };
        let (bytes_sent, waiting_for) = match progress {
            Some((id, bytes, why)) if id == it.id => (Some(bytes), why),
            Some(_) => (None, Some("another move to that node is in progress".into())),
            None => (None, None),
        };
        let VolumeMove { id, volumes, from, to, bytes, state, error, .. } = it;
        let set = volumes.first().and_then(|it| catalog.standbys.of_volume(it));
        let swapped_with_standby =
            set.is_some_and(|it| (it.moved_from, it.home) == (Some(from), to));
        let [from, to] = [from, to].map(|node| catalog.node_name(node));
        MoveView {
            id,
            volumes: volumes.into_iter().collect(),
            from,
            to,
            state,
            bytes,
            bytes_sent,
            waiting_for,
            error,
            swapped_with_standby,
        }
    };
    let moves = catalog.moves.iter().filter(|it| it.restore.is_none());
    view.reply(join_all(Vec::from_iter(moves.cloned().map(describe))).await)
}

#[derive(Deserialize)]
pub struct Place {
    node: Option<String>,
    engine: Option<bool>,
    snapshot: Option<bool>,
}

async fn open(reader: &Reader, copy: VolumeCopy, transfer: Transfer) -> Reply<RemoteSession> {
    let request = OpenVolumes { names: vec![copy.name], in_engine: copy.in_engine, transfer };
    Ok(RemoteSession::open(&reader.net, copy.node, request).await?)
}

async fn export(
    reader: Reader,
    Path(name): Path<String>,
    Query(place): Query<Place>,
) -> Reply<Response> {
    let catalog = reader.view().await.catalog;
    let in_engine = catalog.volume(&name)?.in_engine;
    let node = match &place.node {
        Some(node) => catalog.find_node(node)?.id,
        None => state::home_of(&catalog, &name).map_err(|why| {
            FailureKind::Refused.because(format!("{why}; choose one with --node"))
        })?,
    };
    if catalog.is_out_of_reach(node) {
        return Err(FailureKind::Refused.because(format!(
            "volume {name} is on lost node {}; to export an older copy, find one with `meshnode \
             volume ls` and pass --node",
            catalog.node_name(node)
        )));
    }
    let copy = VolumeCopy { name: name.clone(), in_engine, node };
    // An older node takes no snapshot in any case.
    let has_choice =
        catalog.nodes.get(&node).is_some_and(|it| it.profile.supports(Feature::Backups));
    let is_live = has_choice && place.snapshot == Some(false);
    let transfer = if is_live { Transfer::ExportWithoutSnapshot(()) } else { Transfer::Export };
    let session = open(&reader, copy, transfer).await?;
    // Most errors show up in the first read, while the response can still have an error status.
    let first = session.read().await?;
    let rest = stream::try_unfold(session, async |session| {
        anyhow::Ok(session.read().await?.map(|bytes| (bytes, session)))
    });
    let rest = rest.inspect_err(move |error| {
        tracing::warn!("the export of volume {name} was interrupted: {error:#}")
    });
    Ok(([(CONTENT_TYPE, TAR)], Stream::from_stream(stream::iter(first.map(Ok)).chain(rest)))
        .into_response())
}

async fn import(
    reader: Reader,
    Acting(admission): Acting,
    Path(name): Path<String>,
    Query(place): Query<Place>,
    body: Stream,
) -> Reply<Json<Changed>> {
    let import = Import::begin(&admission, &name, place.node.as_deref(), place.engine).await?;
    let session = open(&reader, import.copy.clone(), Transfer::Import).await?;
    let feed = async {
        let (mut pieces, mut chunk) = (body.into_data_stream(), Vec::new());
        while let Some(piece) = pieces.try_next().await? {
            chunk.extend_from_slice(&piece);
            if chunk.len() >= CHUNK_BYTES {
                session.write(&chunk).await?;
                chunk.clear();
            }
        }
        if !chunk.is_empty() {
            session.write(&chunk).await?;
        }
        session.write(&[]).await
    };
    let ended = tokio::select! {
        ended = session.read() => ended,
        Err(error) = feed => Err(error),
    };
    ended.map_err(|error| match error.is::<TransferError>() {
        true => FailureKind::Invalid.because(format!("nothing was imported: {error}")),
        false => error.into(),
    })?;
    import.finish(&admission).await.map(Json)
}
