//! The state that a read is answered from. It includes every confirmed write, or is marked stale.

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
    catalog::{Catalog, view::ownership::restricted_to},
    ids::{NodeId, ServiceId},
    model::{Credential, Service},
    report::{Report, Reports},
    status::ServiceStatus,
};
use mesh_os::clock;
use mesh_planner::{Input, Sources, plan};
use mesh_wire::peer::{Collect, Inspect, InspectMany};
use serde::Serialize;
use tokio::time::Instant;

use super::handles::Handles;
use crate::{admission::Holder, catalog::Replica, net::Net, supervisor::LONG_POLL};

/// How long a read waits for a quorum, a supervisor or an agent before it goes on without.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const CALLS_AT_ONCE: usize = 128;
/// Counts services, tasks and bindings, to keep a reply within the message size limit. A larger
/// service gets a call of its own.
const ROWS_PER_CALL: usize = 256;

pub struct View {
    /// Restricted to what the caller may see.
    pub catalog: Arc<Catalog>,
    pub stale: bool,
    net: Arc<Net>,
}

/// Creates a [`View`] on demand, because a handler may first wait for a change.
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
    /// Restricts `catalog` to what the caller may see.
    pub fn restrict(&self, catalog: Arc<Catalog>) -> Arc<Catalog> {
        self.credential.iter().fold(catalog, |catalog, it| restricted_to(&catalog, it))
    }

    pub async fn view(&self) -> View {
        let fresh =
            self.replica.fresh(Instant::now() + self.net.allowing_for_distance(READ_TIMEOUT)).await;
        let stale =
            fresh.is_err() || self.replica.has_diverged.load(std::sync::atomic::Ordering::Relaxed);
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
            return status.doubted_if(self.stale);
        }
        self.status_by_agents(service).await
    }

    async fn status_by_agents(&self, service: &Service) -> ServiceStatus {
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
        reports.note_failures(catalog, service, now);
        let outcome = plan(&Input { catalog, service, reports: &reports, decisions, results, now });
        ServiceStatus {
            stale: true,
            ..Sources::new(catalog, service, &reports, &outcome, now)
                .status()
                .doubted_if(self.stale)
        }
    }

    /// Straight from the agent on `node`.
    pub async fn report(&self, service: &Service, node: NodeId) -> Option<Report> {
        self.net.call(node, Collect { service: service.id }, READ_TIMEOUT / 2).await.ok()?
    }

    pub async fn statuses(&mut self, is_wanted: impl Fn(&Service) -> bool) -> Vec<ServiceStatus> {
        let wanted: Vec<_> = self.catalog.services_by_name().filter(|it| is_wanted(it)).collect();
        let index = self.catalog.index;
        let calls = batches(&wanted).into_iter().map(|(node, services)| {
            self.net.call(node, InspectMany { services, index }, READ_TIMEOUT)
        });
        let answers = in_order(calls.collect()).await.into_iter().flatten().flatten();
        let mut found = BTreeMap::from_iter(answers.map(|it| (it.id, it.doubted_if(self.stale))));
        let unanswered = wanted.iter().filter(|it| !found.contains_key(&it.id));
        let calls = unanswered.map(|it| self.status_by_agents(it));
        let rest = in_order(calls.collect()).await;
        found.extend(rest.into_iter().map(|it| (it.id, it)));
        self.stale |= found.values().any(|status| status.stale);
        wanted.iter().filter_map(|it| Some(found.remove(&it.id)?.with_summaries(it))).collect()
    }
}

async fn in_order<F: Future>(calls: Vec<F>) -> Vec<F::Output> {
    futures::stream::iter(calls).buffered(CALLS_AT_ONCE).collect().await
}

/// The services to ask about in each call, with the node of their supervisors.
fn batches(services: &[&Arc<Service>]) -> Vec<(NodeId, Vec<ServiceId>)> {
    let (mut full, mut open) = (Vec::new(), BTreeMap::<_, (usize, Vec<_>)>::new());
    for service in services {
        let node = service.supervisor.node;
        let size = 1 + service.tasks.len() + service.ended.len() + service.bindings.len();
        let (rows, batch) = open.entry(node).or_default();
        if *rows > 0 && *rows + size > ROWS_PER_CALL {
            full.push((node, std::mem::take(batch)));
            *rows = 0;
        }
        *rows += size;
        batch.push(service.id);
    }
    full.into_iter().chain(open.into_iter().map(|(node, (_, batch))| (node, batch))).collect()
}
