//! Environment values, for a caller who asks for them. No other read gives one.

use axum::{
    extract::{Path, Query},
    response::Response,
};
use mesh_api::FailureKind;
use mesh_core::{
    ids::RevisionNo,
    model::{AccessRole::Deploy, Difference, EnvValues},
};
use serde::Deserialize;

use super::{Reply, openapi::Route, view::Reader};

pub fn routes() -> Vec<Route> {
    let summary = "As `differences`, with the environment values that do not look like secrets";
    vec![
        Route::new(Deploy, "GET differences-with-env/{*service}", differences, summary)
            .query(&[("from", "integer"), ("to", "integer")])
            .lists::<Difference>(),
    ]
}

#[derive(Deserialize)]
struct Between {
    from: RevisionNo,
    to: RevisionNo,
}

async fn differences(
    reader: Reader,
    Path(name): Path<String>,
    Query(Between { from, to }): Query<Between>,
) -> Reply<Response> {
    let view = reader.view().await;
    let found = view.catalog.find_service(&name)?.compare_revisions(from, to, EnvValues::Shown);
    Ok(view.reply(found.ok_or_else(|| {
        FailureKind::NotFound.because(format!("{name} does not keep both revision {from} and {to}"))
    })?))
}
