//! Uploading images, which a deploy then refers to by their manifests.

use std::time::Duration;

use anyhow::{Context, ensure};
use axum::{
    Json,
    body::Body as Stream,
    extract::{Path, Query, State},
};
use futures::{TryStreamExt, stream};
use mesh_api::{BlobState, FailureKind, ImageNeeds, ImageQuestion};
use mesh_core::{ids::Digest, model::AccessRole::Deploy};
use mesh_image::{Blob, Mismatch};
use serde::Deserialize;

use super::{
    Reply,
    caller::Acting,
    handles::Handle,
    openapi::{BYTES, Body, Route},
};
use crate::{
    admission::{
        Caller,
        images::{needs, ownership},
    },
    images::{ImageLibrary, senders, size_anywhere},
};

/// An upload that stalls blocks the sender's next attempt for this long.
const SILENCE: Duration = Duration::from_secs(30);

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Deploy, "POST images/needs", needs, "Find which images to build or upload")
            .takes(Body::json::<Vec<ImageQuestion>>())
            .lists::<ImageNeeds>(),
        Route::new(
            Deploy,
            "GET images/blobs/{digest}",
            find,
            "Check whether the mesh has an image's layer, configuration or manifest",
        )
        .gives(Body::json::<BlobState>()),
        Route::new(
            Deploy,
            "POST images/blobs/{digest}",
            receive,
            "Upload a blob, from `offset` on",
        )
        .query(&[("size", "integer"), ("offset", "integer")])
        .takes(BYTES)
        .gives(Body::json::<BlobState>()),
    ]
}

async fn needs(
    Acting(admission): Acting,
    Json(questions): Json<Vec<ImageQuestion>>,
) -> Reply<Json<Vec<ImageNeeds>>> {
    needs::find(&admission, questions).await.map(Json)
}

async fn find(
    Acting(admission): Acting,
    State(images): Handle<ImageLibrary>,
    Path(digest): Path<Digest>,
) -> Json<BlobState> {
    let size = match ownership::may_reuse_blob(&admission, digest).await {
        true => size_anywhere(&images, digest).await,
        false => None,
    };
    Json(BlobState { size, received: images.store.received(digest) })
}

#[derive(Deserialize)]
struct Extent {
    size: u64,
    #[serde(default)]
    offset: u64,
}

async fn receive(
    caller: Caller,
    State(images): Handle<ImageLibrary>,
    Path(digest): Path<Digest>,
    Query(Extent { size, offset }): Query<Extent>,
    body: Stream,
) -> Reply<Json<BlobState>> {
    let pieces = stream::try_unfold(body.into_data_stream(), async |mut body| {
        let piece = tokio::time::timeout(SILENCE, body.try_next())
            .await
            .context("the upload stalled")??;
        Ok(piece.map(|it| (it, body)))
    });
    let (blob, mut unread) = (Blob { digest, size }, Some(pieces));
    let rest_from = |received| {
        ensure!(
            received == offset,
            "this node has {received} bytes of the blob; resume from there"
        );
        unread.take().context("the request has been read already")
    };
    let mut stored = images.store.receive(blob, rest_from).await;
    if let Some(tenant) = caller.tenant().filter(|_| stored.is_ok()) {
        // The store already had the blob, maybe from another project, so verify the upload too.
        if let Some(pieces) = unread {
            stored = mesh_image::verify(blob, pieces).await;
        }
        if stored.is_ok() {
            stored = senders::record_sender(&images, tenant.key, digest).await;
        }
    }
    stored.map_err(|error| {
        let kind = if error.is::<Mismatch>() { FailureKind::Invalid } else { FailureKind::Refused };
        kind.because(format!("{digest}: {error:#}"))
    })?;
    Ok(Json(BlobState { size: Some(size), received: 0 }))
}
