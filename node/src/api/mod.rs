//! HTTP and JSON, on the local socket and for credentials. The CLI uses nothing else.
//!
//! A handler reads its request, calls one part of the node, and replies. It decides nothing.

mod access;
mod backups;
mod caller;
mod contents;
mod differences;
mod exec;
mod facts;
mod gateway_metrics;
mod handles;
mod health_metrics;
mod history;
mod hosts;
mod images;
mod ingress;
mod logs;
mod mesh;
mod monitoring;
mod openapi;
mod policies;
mod reads;
mod releases;
mod remote;
mod restores;
mod socket;
mod standbys;
mod stats;
mod target;
mod view;
mod volume_list;
mod volumes;
mod webhooks;
mod why;
mod writes;

use axum::{
    Json, Router,
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::{from_fn_with_state, map_response},
    response::{IntoResponse, Response},
    routing::get,
};
pub use handles::Handles;
use mesh_api::{Failure, FailureKind};
use mesh_core::model::AccessRole::Read;
use openapi::{Body, Route};
pub use socket::Socket;
use tokio::net::{TcpListener, UnixListener};

type Reply<T> = Result<T, Failure>;

/// Every route of the socket. The server and its OpenAPI description are both made from this list.
fn routes() -> Vec<Route> {
    let subjects = [
        reads::routes,
        differences::routes,
        why::routes,
        logs::routes,
        stats::routes,
        history::routes,
        writes::routes,
        releases::routes,
        exec::routes,
        images::routes,
        ingress::routes,
        contents::routes,
        volumes::routes,
        standbys::routes,
        backups::routes,
        restores::routes,
        policies::routes,
        facts::routes,
        mesh::routes,
        hosts::routes,
        access::routes,
        webhooks::routes,
        monitoring::routes,
    ];
    let describe = async || Json(openapi::document(&routes()));
    let itself = Route::new(Read, "GET openapi.json", describe, "Get this OpenAPI description");
    let others = subjects.into_iter().flat_map(|routes| routes());
    others.chain([itself.gives(Body::json::<serde_json::Value>())]).collect()
}

/// The router that serves the socket.
pub fn service(handles: Handles) -> Router {
    router(routes()).with_state(handles)
}

pub async fn serve(listener: UnixListener, handles: Handles) -> anyhow::Result<()> {
    let service = service(handles).into_make_service_with_connect_info::<caller::SocketUser>();
    Ok(axum::serve(listener, service).await?)
}

pub fn greeter(handles: Handles) -> crate::net::Greeter {
    let guarded = routes().into_iter().map(|mut route| {
        if route.needs_confirmed_credential() {
            let confirm = from_fn_with_state(handles.replica.clone(), caller::confirm_credential);
            route.handler = route.handler.route_layer(confirm);
        }
        route
    });
    let router = router(guarded.collect());
    remote::greeter(handles, router)
}

/// Only health and metrics, for monitors that cannot open the socket.
pub async fn serve_monitoring(listener: TcpListener, handles: Handles) -> anyhow::Result<()> {
    let routes = router(monitoring::routes()).route("/metrics", get(monitoring::metrics));
    Ok(axum::serve(listener, routes.with_state(handles)).await?)
}

fn router(routes: Vec<Route>) -> Router<Handles> {
    let router =
        routes.into_iter().fold(Router::new(), |router, it| router.route(&it.path, it.handler));
    let unknown = async || {
        FailureKind::NotFound.because("there is no such route; /v1/openapi.json lists them")
    };
    router.fallback(unknown).layer(map_response(explain_refusal))
}

/// axum rejects a malformed request in plain text. This turns that into JSON, like every failure.
async fn explain_refusal(response: Response) -> Response {
    let (status, media_type) = (response.status(), response.headers().get(CONTENT_TYPE));
    if !status.is_client_error() || media_type.is_some_and(|it| it == "application/json") {
        return response;
    }
    let why = match status {
        StatusCode::PAYLOAD_TOO_LARGE => format!(
            "the request is larger than the limit of {} MiB ({} MiB for a module); deploy fewer \
             services at once, and put large data in an image or a volume",
            openapi::MAX_REQUEST_BYTES >> 20,
            mesh_compose::MAX_MODULE_BYTES >> 20
        ),
        _ => {
            let said = axum::body::to_bytes(response.into_body(), 4096).await.unwrap_or_default();
            format!("{status}: {}", String::from_utf8_lossy(&said))
        }
    };
    (status, FailureKind::Invalid.because(why)).into_response()
}
