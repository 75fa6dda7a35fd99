//! The differences between two revisions. No other read returns environment values.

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
    let showing = |env| move |reader, name, between| differences(reader, name, between, env);
    let routes = [
        Route::new(
            Deploy,
            "GET differences/{*service}",
            showing(EnvValues::Hidden),
            "List the values that differ between two revisions",
        ),
        Route::new(
            Deploy,
            "GET differences-with-env/{*service}",
            showing(EnvValues::Shown),
            "Like `differences`, and show commands and environment values unless they look like \
             secrets",
        ),
    ];
    routes
        .map(|it| it.query(&[("from", "integer"), ("to", "integer")]).lists::<Difference>())
        .into()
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
    env: EnvValues,
) -> Reply<Response> {
    let view = reader.view().await;
    let found = view.catalog.find_service(&name)?.differences_between(from, to, env);
    Ok(view.reply(found.ok_or_else(|| {
        FailureKind::NotFound
            .because(format!("{name} does not have both revisions {from} and {to}"))
    })?))
}
