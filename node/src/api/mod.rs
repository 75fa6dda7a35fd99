//! HTTP and JSON on the local socket. The CLI uses nothing else.
//!
//! A handler reads its request, calls one part of the node, and writes the answer. It decides nothing.

mod exec;
mod handles;
mod logs;
mod mesh;
mod monitoring;
mod openapi;
mod policies;
mod reads;
mod socket;
mod storage;
mod target;
mod view;
mod writes;

use axum::{Json, Router, routing::get};
pub use handles::Handles;
use mesh_api::{Failure, FailureKind};
use openapi::{Body, Route};
pub use socket::Socket;
use tokio::net::{TcpListener, UnixListener};

type Reply<T> = Result<T, Failure>;

/// Every route of the socket. The server and its OpenAPI description are both made from this list.
fn routes() -> Vec<Route> {
    let subjects = [
        reads::routes,
        logs::routes,
        writes::routes,
        exec::routes,
        storage::routes,
        policies::routes,
        mesh::routes,
        monitoring::routes,
    ];
    let describe = async || Json(openapi::document(&routes()));
    let itself = Route::new("GET openapi.json", describe, "This description");
    let others = subjects.into_iter().flat_map(|routes| routes());
    others.chain([itself.gives(Body::json::<serde_json::Value>())]).collect()
}

pub async fn serve(listener: UnixListener, handles: Handles) -> anyhow::Result<()> {
    Ok(axum::serve(listener, router(routes()).with_state(handles)).await?)
}

/// Only health and metrics, for monitors that cannot open the socket.
pub async fn serve_monitoring(listener: TcpListener, handles: Handles) -> anyhow::Result<()> {
    let routes = router(monitoring::routes()).route("/metrics", get(monitoring::metrics));
    Ok(axum::serve(listener, routes.with_state(handles)).await?)
}

fn router(routes: Vec<Route>) -> Router<Handles> {
    let router =
        routes.into_iter().fold(Router::new(), |router, it| router.route(&it.path, it.handler));
    router.fallback(async || {
        FailureKind::NotFound.because("there is no such route; /v1/openapi.json lists them")
    })
}
