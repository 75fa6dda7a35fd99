//! Facts, which people and monitoring systems set for policies to read.

use std::time::Duration;

use axum::{
    Json,
    extract::{Path, Query},
    response::Response,
};
use mesh_api::{Changed, FactView, FailureKind, SetFact};
use mesh_core::{
    catalog::{Command, Fact, FactKey, PolicyCommand},
    model::AccessRole::{Deploy, Read},
};
use mesh_os::clock;
use serde::Deserialize;

use super::{
    Reply,
    caller::Acting,
    openapi::{Body, Route},
    view::Reader,
};

use crate::admission::policies;

const LONGEST_EXPIRY: Duration = Duration::from_secs(10 * 366 * 86_400);

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Read, "GET facts", list, "List the facts that have not expired")
            .lists::<FactView>(),
        Route::new(Deploy, "POST facts/{name}", set, "Set a fact of the mesh or of a project")
            .takes(Body::json::<SetFact>())
            .changes(),
        Route::new(Deploy, "DELETE facts/{name}", remove, "Remove the mesh's fact, or a project's")
            .query(&[("project", "string")])
            .changes(),
    ]
}

#[derive(Deserialize)]
struct Scope {
    project: Option<String>,
}

async fn list(reader: Reader) -> Response {
    let (view, now) = (reader.view().await, clock::wall());
    let facts = view.catalog.facts.by_key.iter().filter(|(_, it)| it.holds_at(now));
    let describe = |(key, fact): (&FactKey, &Fact)| {
        let (FactKey { project, name }, Fact { value, expires_at, set_at, actor, .. }) =
            (key.clone(), fact.clone());
        FactView { name, project, value, expires_at, set_at, actor }
    };
    view.reply(Vec::from_iter(facts.map(describe)))
}

async fn set(
    Acting(admission): Acting,
    Path(name): Path<String>,
    Json(SetFact { value, project, expires_in_ms }): Json<SetFact>,
) -> Reply<Json<Changed>> {
    let lifetime = expires_in_ms.map(Duration::from_millis);
    if lifetime.is_some_and(|it| it.is_zero() || it > LONGEST_EXPIRY) {
        return Err(
            FailureKind::Invalid.because("a fact's expiry must be above 0, and at most 10 years")
        );
    }
    let (key, expires_at) = (FactKey { project, name }, lifetime.map(|it| clock::wall() + it));
    policies::set_fact(&admission, key, value, expires_at).await.map(Json)
}

async fn remove(
    Acting(admission): Acting,
    Path(name): Path<String>,
    Query(Scope { project }): Query<Scope>,
) -> Reply<Json<Changed>> {
    let command = PolicyCommand::RemoveFact(FactKey { project, name });
    admission.write(|_| Ok(Command::Policy(command))).await.map(Json)
}
