//! Restoring volumes from backups.

use std::time::Duration;

use axum::{
    Json,
    extract::{Path, State},
    response::Response,
};
use futures::future::join_all;
use mesh_api::{Changed, RestoreLost, RestoreView, RestoreVolume, RestoredView, Restoring};
use mesh_core::{
    catalog::{Location, MoveState, RestoreItem, VolumeMove, state},
    model::AccessRole::Admin,
};
use mesh_os::data_dir::DataDir;
use mesh_wire::peer::ReadMoveProgress;

use super::{
    Reply, backups,
    caller::Acting,
    handles::Handle,
    openapi::{Body, Route},
    view::Reader,
};
use crate::admission;

const PROGRESS_TIMEOUT: Duration = Duration::from_secs(1);

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(
            Admin,
            "POST volumes/{name}/restore",
            restore,
            "Start restoring a volume from a backup",
        )
        .takes(Body::json::<RestoreVolume>())
        .gives(Body::json::<Restoring>()),
        Route::new(Admin, "DELETE volumes/{name}/restore", cancel, "Cancel a restore").changes(),
        Route::new(
            Admin,
            "POST restores",
            restore_lost,
            "Start restoring every volume whose node is lost",
        )
        .takes(Body::json::<RestoreLost>())
        .gives(Body::json::<Restoring>()),
        Route::new(Admin, "GET restores", list, "List current and recent restores, oldest first")
            .lists::<RestoreView>(),
    ]
}

async fn restore(
    reader: Reader,
    Acting(admission): Acting,
    State(data): Handle<DataDir>,
    Path(name): Path<String>,
    Json(request): Json<RestoreVolume>,
) -> Reply<Json<Restoring>> {
    let catalog = reader.view().await.catalog;
    // Listing may take long, if the storage is why that restore is slow.
    state::refuse_if_moving(&catalog, request.new_name.as_ref().unwrap_or(&name))?;
    let stored = backups::stored(&catalog, &data).await?;
    admission::backups::restore(&admission, &stored, &name, request).await.map(Json)
}

async fn restore_lost(
    reader: Reader,
    Acting(admission): Acting,
    State(data): Handle<DataDir>,
    Json(RestoreLost { node }): Json<RestoreLost>,
) -> Reply<Json<Restoring>> {
    let stored = backups::stored(&reader.view().await.catalog, &data).await?;
    admission::backups::restore_lost(&admission, &stored, node.as_deref()).await.map(Json)
}

async fn cancel(Acting(admission): Acting, Path(name): Path<String>) -> Reply<Json<Changed>> {
    admission::backups::cancel_restore(&admission, &name).await.map(Json)
}

async fn list(reader: Reader) -> Response {
    let view = reader.view().await;
    let (catalog, net) = (&view.catalog, &reader.net);
    let item = |RestoreItem { backup, destination, set_aside_as, .. }: &RestoreItem| {
        let is_path = matches!(destination, Location::HostPath(_));
        RestoredView {
            destination: destination.key().clone(),
            backup: backups::describe(catalog, backup),
            set_aside_as: Some(set_aside_as.clone())
                .filter(|it| is_path || catalog.volumes.0.contains_key(it)),
        }
    };
    let describe = |it: VolumeMove| async move {
        // The node swaps the files just after the catalog has recorded its last restore.
        let may_be_busy = it.is_under_way()
            || catalog.backups.restored.get(&it.to) == Some(&it.id)
                && !catalog.is_out_of_reach(it.to);
        let progress = match may_be_busy {
            true => net.call(it.to, ReadMoveProgress {}, PROGRESS_TIMEOUT).await.ok().flatten(),
            false => None,
        };
        let (bytes_fetched, waiting_for) = match progress {
            Some((id, bytes, why)) if id == it.id => (bytes, why),
            Some(_) if it.is_under_way() => {
                (0, Some("another move or restore to that node is in progress".into()))
            }
            _ => (0, None),
        };
        RestoreView {
            id: it.id,
            volumes: it.restore.iter().flat_map(|it| &it.items).map(item).collect(),
            node: catalog.node_name(it.to),
            state: if it.state == MoveState::Done && waiting_for.is_some() {
                MoveState::Switching
            } else {
                it.state
            },
            bytes: it.bytes,
            bytes_fetched,
            waiting_for,
            error: it.error,
        }
    };
    let restores = catalog.moves.iter().filter(|it| it.restore.is_some()).cloned();
    view.reply(join_all(Vec::from_iter(restores.map(describe))).await)
}
