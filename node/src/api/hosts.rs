//! Upgrading and rebooting one node's host. The command line takes the nodes in turn.

use axum::{Json, extract::Path};
use mesh_api::{Changed, HostStatus, RebootNode, UpgradeNode};
use mesh_core::model::AccessRole::Admin;

use super::{
    Reply,
    caller::Acting,
    openapi::{Body, Route},
};
use crate::admission::hosts;

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(
            Admin,
            "GET hosts/{node}",
            status,
            "Get a node's binary, and its host's boot id",
        )
        .gives(Body::json::<HostStatus>()),
        Route::new(
            Admin,
            "POST hosts/{node}/upgrade",
            upgrade,
            "Begin to install a binary that was uploaded as an image blob",
        )
        .takes(Body::json::<UpgradeNode>())
        .changes(),
        Route::new(
            Admin,
            "POST hosts/{node}/reboot",
            reboot,
            "Reboot a node's host, without a drain",
        )
        .takes(Body::json::<RebootNode>())
        .changes(),
    ]
}

async fn status(Acting(admission): Acting, Path(name): Path<String>) -> Reply<Json<HostStatus>> {
    hosts::status(&admission, &name).await.map(Json)
}

async fn upgrade(
    Acting(admission): Acting,
    Path(name): Path<String>,
    Json(request): Json<UpgradeNode>,
) -> Reply<Json<Changed>> {
    hosts::upgrade(&admission, &name, request).await.map(Json)
}

async fn reboot(
    Acting(admission): Acting,
    Path(name): Path<String>,
    Json(request): Json<RebootNode>,
) -> Reply<Json<Changed>> {
    hosts::reboot(&admission, &name, request).await.map(Json)
}
