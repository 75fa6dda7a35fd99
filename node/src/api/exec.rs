//! `exec` and `run`: a command runs on its task's node, and its caller polls through this one.

use std::time::Duration;

use axum::{
    Json,
    body::Bytes,
    extract::{Path, Query},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use mesh_api::{EXIT_HEADER, FailureKind, Opened, STREAM_HEADER};
use mesh_core::{catalog::check, ids::NodeId, model::AccessRole::Deploy};
use mesh_wire::{
    peer::{Call, CloseSession, KeepSession, OpenOneOff, OpenSession, ReadSession, WriteSession},
    session::{Input, Invocation, Output, Size},
};
use serde::Deserialize;
use tokio::sync::oneshot;

use super::{
    Reply,
    caller::Acting,
    openapi::{BYTES, Body, Route},
    target::Target,
    view::Reader,
};
use crate::{
    admission::one_offs::{self, Begun},
    agent::sessions::LONG_POLL,
    catalog::write_deadline,
};

const CALL_TIMEOUT: Duration = Duration::from_secs(10).saturating_add(LONG_POLL);

type Session = Path<(NodeId, u64)>;

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Deploy, "POST exec/{*target}", open, "Start a command in a task")
            .takes(Body::json::<Invocation>())
            .gives(Body::json::<Opened>()),
        Route::new(Deploy, "POST run/{*target}", run, "Start a one-off task of a service")
            .takes(Body::json::<Invocation>())
            .gives(Body::json::<Opened>()),
        Route::new(
            Deploy,
            "GET sessions/{node}/{session}",
            read,
            "Read the command's next output, or get 204 if there is none yet. The `mesh-stream` \
             header names the stream, and `mesh-exit` has the exit status at the end",
        )
        .gives(BYTES),
        Route::new(
            Deploy,
            "POST sessions/{node}/{session}",
            write,
            "Send input to the command, or resize its terminal. An empty body closes the input",
        )
        .query(&[("rows", "integer"), ("columns", "integer")])
        .takes(BYTES),
        Route::new(
            Deploy,
            "POST sessions/{node}/{session}/keep",
            keep,
            "Keep the command running while its output is not being read",
        ),
        Route::new(Deploy, "DELETE sessions/{node}/{session}", close, "Stop the command"),
    ]
}

async fn call<T>(
    reader: &Reader,
    node: NodeId,
    call: impl Call<Reply = Result<T, String>>,
) -> Reply<T> {
    let name = reader.replica.catalog().node_name(node);
    let reply = reader.net.call(node, call, CALL_TIMEOUT).await;
    let reply = reply.unwrap_or_else(|error| Err(format!("cannot reach node {name}: {error:#}")));
    reply.map_err(|why| FailureKind::Internal.because(why))
}

async fn open(
    reader: Reader,
    Path(text): Path<String>,
    Json(invocation): Json<Invocation>,
) -> Reply<Json<Opened>> {
    let catalog = reader.view().await.catalog;
    let target = Target::find(&catalog, &text)?;
    let service = &catalog.services[&target.service];
    let (task, node) = target.running_task(&catalog).ok_or_else(|| {
        let advice = if service.is_asleep() {
            ", because it sleeps; `meshnode resume` wakes it"
        } else {
            ""
        };
        FailureKind::NotFound.because(format!("`{text}` has no running task{advice}"))
    })?;
    reader.credential.iter().try_for_each(|it| {
        check::check_entry(&catalog, it, service, service.template(task.revision))
    })?;
    let session = call(&reader, node, OpenSession { task: task.id, invocation }).await?;
    Ok(Json(Opened { session: format!("{node}/{session}"), warnings: Vec::new() }))
}

async fn run(
    reader: Reader,
    Acting(admission): Acting,
    Path(text): Path<String>,
    Json(invocation): Json<Invocation>,
) -> Reply<Json<Opened>> {
    let catalog = reader.restrict(reader.replica.fresh(write_deadline()).await?);
    let target = Target::find(&catalog, &text)?;
    let (service, slot) = (target.service, target.slot_in(&catalog)?);
    let Begun { task, node, index, warnings } =
        one_offs::begin(&admission, service, slot, !invocation.command.is_empty()).await?;
    let session = call(&reader, node, OpenOneOff { service, task, index, invocation }).await?;
    Ok(Json(Opened { session: format!("{node}/{session}"), warnings }))
}

#[derive(Deserialize)]
pub struct Resize {
    rows: Option<u16>,
    columns: Option<u16>,
}

/// An empty body ends the command's input.
async fn write(
    reader: Reader,
    Path((node, session)): Session,
    Query(size): Query<Resize>,
    bytes: Bytes,
) -> Reply<()> {
    let input = || match size.rows.zip(size.columns) {
        Some((rows, columns)) => Input::Resize(Size { rows, columns }),
        None if bytes.is_empty() => Input::End,
        None => Input::Bytes(bytes.to_vec().into()),
    };
    while !call(&reader, node, WriteSession { session, input: input() }).await? {}
    Ok(())
}

async fn read(reader: Reader, Path((node, session)): Session) -> Reply<Response> {
    // A caller that disconnects during a read has lost that output, so the session cannot continue.
    let (is_waiting, has_hung_up) = oneshot::channel::<()>();
    let closer = reader.clone();
    tokio::spawn(async move {
        if has_hung_up.await.is_err() {
            close(closer, Path((node, session))).await;
        }
    });
    let output = call(&reader, node, ReadSession { session }).await;
    let _ = is_waiting.send(());
    Ok(match output? {
        None => StatusCode::NO_CONTENT.into_response(),
        Some(Output::Stdout(bytes)) => {
            ([(STREAM_HEADER, "stdout")], bytes.into_vec()).into_response()
        }
        Some(Output::Stderr(bytes)) => {
            ([(STREAM_HEADER, "stderr")], bytes.into_vec()).into_response()
        }
        Some(Output::Exit(exit)) => {
            let status = exit
                .status()
                .ok_or_else(|| FailureKind::Internal.because(format!("the command {exit}")))?;
            [(EXIT_HEADER, status.to_string())].into_response()
        }
    })
}

async fn keep(reader: Reader, Path((node, session)): Session) {
    let _ = reader.net.call(node, KeepSession { session }, LONG_POLL).await;
}

async fn close(reader: Reader, Path((node, session)): Session) {
    // If this call is lost, the command is stopped a little later because nobody reads its output.
    let _ = reader.net.call(node, CloseSession { session }, LONG_POLL).await;
}
