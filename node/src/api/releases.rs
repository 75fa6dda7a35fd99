//! A project's releases.

use axum::{Json, extract::Path, response::Response};
use mesh_api::{Changed, ReleaseView, ReleasedService, UndoRelease};
use mesh_core::{
    catalog::{Catalog, state},
    model::{
        AccessRole::{Deploy, Read},
        Release, ReleaseOutcome, Service,
    },
};

use super::{
    Reply,
    caller::Acting,
    openapi::{Body, Route},
    view::Reader,
};
use crate::admission::rollouts;

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Read, "GET releases/{project}", releases, "List releases, oldest first")
            .lists::<ReleaseView>(),
        Route::new(Deploy, "POST releases/{project}/undo", undo, "Roll back to an earlier release")
            .takes(Body::json::<UndoRelease>())
            .changes(),
    ]
}

async fn releases(reader: Reader, Path(project): Path<String>) -> Reply<Response> {
    let view = reader.view().await;
    view.catalog.check_project(&project)?;
    Ok(view.reply(Vec::from_iter(
        state::releases_of(&view.catalog, &project).iter().map(|it| describe(&view.catalog, it)),
    )))
}

fn describe(catalog: &Catalog, release: &Release) -> ReleaseView {
    let Release { number, id, at, actor, message, changes, restores, is_atomic, failure, outcome } =
        release.clone();
    let changed =
        || changes.iter().filter_map(|(id, change)| Some((catalog.services.get(id)?, change)));
    let is_its_rollout =
        |it: &Service| it.rollout.is_active() && state::release_id_of(catalog, it) == id;
    let state = match outcome {
        _ if changed().any(|(it, _)| is_its_rollout(it)) => "under-way",
        ReleaseOutcome::RolledBack => "rolled-back",
        ReleaseOutcome::Failed => "failed",
        ReleaseOutcome::Superseded => "superseded",
        ReleaseOutcome::Completed => "completed",
    };
    let services = changed().map(|(service, change)| ReleasedService {
        service: service.name.name.clone(),
        from: change.from,
        to: change.to,
        runs: change.to.and_then(|it| Some(service.revisions.get(&it)?.template.summary())),
    });
    let mut services: Vec<_> = services.collect();
    services.sort_by(|a, b| a.service.cmp(&b.service));
    ReleaseView {
        release: number,
        state: state.into(),
        at,
        actor,
        message,
        restores,
        atomic: is_atomic,
        failure,
        services,
    }
}

async fn undo(
    Acting(admission): Acting,
    Path(project): Path<String>,
    Json(request): Json<UndoRelease>,
) -> Reply<Json<Changed>> {
    rollouts::undo_release(&admission, project, request).await.map(Json)
}
