//! Standby copies: their ages, failing over to one, and what each node's loss would cost.

use axum::{Json, extract::Path, response::Response};
use mesh_api::{FailOver, FailoverView, StandbyView};
use mesh_core::{
    catalog::{Catalog, StandbySet, view::risks::NodeRisk},
    model::AccessRole::{Admin, Read},
};

use super::{
    Reply,
    caller::Acting,
    openapi::{Body, Route},
    view::Reader,
};
use crate::{admission::volumes::failover, agent::standby::Statuses, doctor};

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(
            Admin,
            "POST volumes/{name}/failover",
            fail_over,
            "Make a standby copy the volume, or say what that would lose",
        )
        .takes(Body::json::<FailOver>())
        .gives(Body::json::<FailoverView>()),
        Route::new(Read, "GET risks", risks, "List what the loss of each node would stop and lose")
            .lists::<NodeRisk>(),
    ]
}

async fn fail_over(
    Acting(admission): Acting,
    Path(name): Path<String>,
    Json(request): Json<FailOver>,
) -> Reply<Json<FailoverView>> {
    failover::fail_over(&admission, &name, request).await.map(Json)
}

async fn risks(reader: Reader) -> Response {
    let view = reader.view().await;
    view.reply(doctor::risks::assess(&reader.net, &view.catalog, &reader.replica.voters()).await)
}

pub fn describe(catalog: &Catalog, set: &StandbySet, statuses: &Statuses) -> Vec<StandbyView> {
    let describe = |node| {
        let status = statuses.get(&(set.id, node));
        let silence = if catalog.is_out_of_reach(node) { "is lost" } else { "did not answer" };
        let round = status.and_then(|it| it.round);
        StandbyView {
            node: catalog.node_name(node),
            age_seconds: status.and_then(|it| Some(it.age?.as_secs())),
            filling: status.is_some_and(|it| it.is_filling),
            problem: status.map_or(Some(format!("the node {silence}")), |it| it.problem.clone()),
            last_round_bytes: round.map(|(bytes, _)| bytes),
            last_round_seconds: round.map(|(_, took)| took.as_secs_f64()),
        }
    };
    set.nodes.iter().copied().map(describe).collect()
}
