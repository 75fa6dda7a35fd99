//! What a read answers from. It is as fresh as the last confirmed write, or says that it may not be.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use axum::{
    Json,
    extract::FromRequestParts,
    http::{HeaderValue, request::Parts},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, future::join_all};
use mesh_api::STALE_HEADER;
use mesh_core::{
    catalog::Catalog,
    ids::NodeId,
    model::{Credential, Service},
    planner::{self, Input},
    report::{Report, Reports},
    status::{ServiceStatus, Sources},
};
use mesh_os::clock;
use mesh_wire::peer::{Collect, Inspect};
use serde::Serialize;
use tokio::time::Instant;

use super::handles::Handles;
use crate::{admission::Holder, catalog::Replica, net::Net, supervisor::LONG_POLL};

/// How long a read waits for a quorum, a supervisor or an agent before it makes do without.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const SUPERVISORS_AT_ONCE: usize = 128;

pub struct View {
    /// As much of it as the caller may see.
    pub catalog: Arc<Catalog>,
    pub stale: bool,
    net: Arc<Net>,
}

/// Takes the view. It is not taken beforehand, as a handler may first wait for a change.
#[derive(Clone)]
pub struct Reader {
    pub replica: Arc<Replica>,
    pub net: Arc<Net>,
    pub credential: Option<Arc<Credential>>,
}

impl FromRequestParts<Handles> for Reader {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(
        request: &mut Parts,
        handles: &Handles,
    ) -> Result<Self, Self::Rejection> {
        let credential = request.extensions.get::<Holder>().map(|it| it.credential.clone());
        Ok(Self { replica: handles.replica.clone(), net: handles.net.clone(), credential })
    }
}

impl Reader {
    /// As much of `catalog` as the caller may see.
    pub fn restrict(&self, catalog: Arc<Catalog>) -> Arc<Catalog> {
        self.credential.iter().fold(catalog, |catalog, it| catalog.restricted_to(it))
    }

    pub async fn view(&self) -> View {
        let fresh =
            self.replica.fresh(Instant::now() + self.net.allowing_for_distance(READ_TIMEOUT)).await;
        let stale = fresh.is_err();
        View {
            catalog: self.restrict(fresh.unwrap_or_else(|_| self.replica.catalog())),
            stale,
            net: self.net.clone(),
        }
    }
}

impl View {
    pub fn reply(&self, body: impl Serialize) -> Response {
        let mut response = Json(body).into_response();
        if self.stale {
            response.headers_mut().insert(STALE_HEADER, HeaderValue::from_static("true"));
        }
        response
    }

    pub async fn status(&self, service: &Service, seen: Option<u64>) -> ServiceStatus {
        self.bare_status(service, seen).await.with_summaries(service)
    }

    /// From the service's supervisor, or else from its agents.
    pub async fn bare_status(&self, service: &Service, seen: Option<u64>) -> ServiceStatus {
        let call = Inspect { service: service.id, index: self.catalog.index, seen };
        let limit = if seen.is_some() { LONG_POLL + READ_TIMEOUT } else { READ_TIMEOUT };
        if let Ok(Some(status)) = self.net.call(service.supervisor.node, call, limit).await {
            return ServiceStatus { stale: self.stale, ..status };
        }
        let nodes: BTreeSet<_> = service.tasks.values().filter_map(|task| task.node).collect();
        let nodes = nodes
            .into_iter()
            .filter(|id| self.catalog.nodes.get(id).is_some_and(|node| !node.is_lost()));
        let collect = async |node| Some((node, self.report(service, node).await?));
        let mut reports = Reports::default();
        join_all(nodes.map(collect))
            .await
            .into_iter()
            .flatten()
            .for_each(|(node, report)| reports.receive(node, report));
        let (catalog, now, decisions, results) =
            (self.catalog.whole(), clock::wall(), &BTreeMap::new(), &BTreeMap::new());
        let outcome =
            planner::plan(&Input { catalog, service, reports: &reports, decisions, results, now });
        ServiceStatus {
            stale: true,
            ..Sources::new(catalog, service, &reports, &outcome, now).status()
        }
    }

    /// Straight from the agent on `node`.
    pub async fn report(&self, service: &Service, node: NodeId) -> Option<Report> {
        self.net.call(node, Collect { service: service.id }, READ_TIMEOUT / 2).await.ok()?
    }

    pub async fn statuses(&mut self, is_wanted: impl Fn(&Service) -> bool) -> Vec<ServiceStatus> {
        let mut pending = Vec::new();
        for service in self.catalog.services_by_name().filter(|it| is_wanted(it)) {
            pending.push(self.status(service, None));
        }
        let statuses: Vec<_> =
            futures::stream::iter(pending).buffered(SUPERVISORS_AT_ONCE).collect().await;
        self.stale |= statuses.iter().any(|status| status.stale);
        statuses
    }
}
