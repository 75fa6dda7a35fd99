//! Changing services. Each handler makes one write, and returns once it is confirmed.

use std::collections::BTreeMap;

use axum::{
    Json,
    extract::{Path, Query},
};
use mesh_api::{Changed, FailureKind, REQUEST_ID, Remove};
use mesh_core::{
    catalog::{Command, ExpectedRollout, Options, ServiceCommand},
    codec::Since,
    ids::{Index, RevisionNo, SlotNo, TaskId},
    model::AccessRole::{Admin, Deploy},
};
use serde::Deserialize;

use super::{
    Reply,
    caller::Acting,
    openapi::{Body, Route},
    target::Target,
    view::Reader,
};
use crate::admission::{deploy, removal, rollouts, scaling};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Deploy, "POST deploy", deploy, "Create or update services, in one write")
            .takes(Body::json::<mesh_api::Deploy>())
            .changes(),
        Route::new(Deploy, "POST scale", scale, "Set the replicas of services")
            .takes(Body::json::<BTreeMap<String, u32>>())
            .changes(),
        Route::new(
            Deploy,
            "POST suspend",
            |acting, names| suspend(acting, names, true),
            "Stop services until they are resumed",
        )
        .takes(Body::json::<Vec<String>>())
        .changes(),
        Route::new(
            Deploy,
            "POST resume",
            |acting, names| suspend(acting, names, false),
            "Start suspended services",
        )
        .takes(Body::json::<Vec<String>>())
        .changes(),
        Route::new(
            Deploy,
            "POST trigger/{*service}",
            trigger,
            "Run a scheduled service now. The response's `rollout` matches the run's `request`",
        )
        .query(&[(REQUEST_ID, "string")])
        .changes(),
        Route::new(Deploy, "POST remove", remove, "Start removing services")
            .takes(Body::json::<Remove>())
            .changes(),
        Route::new(
            Deploy,
            "POST rollouts/{action}/{*service}",
            steer,
            "Control a rollout. The actions are pause, resume, promote, approve, cancel, restart, \
             undo and rebalance. With `rollout` and `target`, it is refused unless the rollout's \
             `id` and `target` are still those",
        )
        .query(&[
            ("to", "integer"),
            ("rollout", "integer"),
            ("target", "integer"),
            ("current-secrets", "boolean"),
            (REQUEST_ID, "string"),
        ])
        .changes(),
        Route::new(
            Deploy,
            "POST switchover/{*service}",
            switchover,
            "Make a replica the primary. The response's `rollout` matches the switchover's `id`",
        )
        .query(&[("slot", "integer"), ("force", "boolean"), (REQUEST_ID, "string")])
        .changes(),
        Route::new(Admin, "POST tasks/{task}/stop", stop_task, "Stop a task that no slot needs")
            .changes(),
    ]
}

async fn deploy(
    Acting(admission): Acting,
    Json(request): Json<mesh_api::Deploy>,
) -> Reply<Json<Changed>> {
    deploy::deploy(&admission, request).await.map(Json)
}

async fn remove(Acting(admission): Acting, Json(request): Json<Remove>) -> Reply<Json<Changed>> {
    removal::remove(&admission, request).await.map(Json)
}

async fn scale(
    Acting(admission): Acting,
    Json(counts): Json<BTreeMap<String, u32>>,
) -> Reply<Json<Changed>> {
    scaling::scale(&admission, counts).await.map(Json)
}

async fn suspend(
    Acting(admission): Acting,
    Json(names): Json<Vec<String>>,
    is_suspended: bool,
) -> Reply<Json<Changed>> {
    scaling::suspend(&admission, &names, is_suspended).await.map(Json)
}

#[derive(Deserialize)]
pub struct Once {
    #[serde(rename = "request-id")]
    id: Option<String>,
}

async fn trigger(
    Acting(admission): Acting,
    Path(name): Path<String>,
    Query(once): Query<Once>,
) -> Reply<Json<Changed>> {
    rollouts::trigger(&admission, &name, once.id.as_deref()).await.map(Json)
}

#[derive(Deserialize)]
pub struct Switching {
    slot: Option<SlotNo>,
    #[serde(default)]
    force: bool,
}

async fn switchover(
    Acting(admission): Acting,
    Path(name): Path<String>,
    Query(Switching { slot, force }): Query<Switching>,
    Query(once): Query<Once>,
) -> Reply<Json<Changed>> {
    let command = ServiceCommand::Switchover { to: slot, force };
    rollouts::steer(&admission, &name, command, Options::default(), once.id.as_deref())
        .await
        .map(Json)
}

#[derive(Deserialize)]
pub struct Steering {
    to: Option<RevisionNo>,
    rollout: Option<Index>,
    target: Option<RevisionNo>,
    #[serde(default, rename = "current-secrets")]
    takes_current_secrets: bool,
}

async fn steer(
    reader: Reader,
    Acting(admission): Acting,
    Path((action, mut name)): Path<(String, String)>,
    Query(Steering { to, rollout, target, takes_current_secrets }): Query<Steering>,
    Query(once): Query<Once>,
) -> Reply<Json<Changed>> {
    let command = match action.as_str() {
        "pause" => ServiceCommand::Pause,
        "resume" => ServiceCommand::Resume,
        "promote" => ServiceCommand::Promote(()),
        "approve" => ServiceCommand::Approve(()),
        "cancel" => ServiceCommand::Cancel,
        "restart" => match Target::find(&reader.restrict(reader.replica.catalog()), &name) {
            Ok(Target { service, slot: Some(slot), .. }) => {
                name = service.to_string();
                ServiceCommand::RestartSlot(slot)
            }
            _ => ServiceCommand::Restart,
        },
        "undo" => ServiceCommand::Undo { to },
        "rebalance" => ServiceCommand::Rebalance,
        _ => {
            return Err(FailureKind::NotFound.because(
                "unknown action; use pause, resume, promote, approve, cancel, \
                  restart, undo or rebalance",
            ));
        }
    };
    if target.is_some() && rollout.is_none() {
        return Err(FailureKind::Invalid.because("`target` needs `rollout`, the rollout's `id`"));
    }
    let expected = Since(rollout.map(|id| ExpectedRollout { id, target }));
    let options = Options { takes_current_secrets, expected, ..Options::default() };
    rollouts::steer(&admission, &name, command, options, once.id.as_deref()).await.map(Json)
}

async fn stop_task(Acting(admission): Acting, Path(task): Path<String>) -> Reply<Json<Changed>> {
    let why = format!("`{task}` is not a task's id; to stop a service, use `meshnode suspend`");
    let task = task.parse::<TaskId>().map_err(|_| FailureKind::Invalid.because(why))?;
    admission.write(|_| Ok(Command::StopTask(task))).await.map(Json)
}
