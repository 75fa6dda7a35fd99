//! Tasks' resource usage, for `stats` and as metrics.

use std::{collections::BTreeSet, sync::atomic::AtomicU64, time::Duration};

use axum::{extract::Query, response::Response};
use futures::{StreamExt, stream};
use mesh_core::{
    catalog::Catalog,
    ids::{NodeId, ServiceId},
    model::AccessRole::Read,
    signals::{Readings, TaskStats, Usage},
};
use mesh_wire::peer::ReadUsage;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use super::{
    Reply,
    gateway_metrics::{Labels, Latencies},
    openapi::Route,
    reads::Filter,
    target::Target,
    view::Reader,
};

/// The time between the two readings that a rate is computed from.
const INTERVAL: Duration = Duration::from_secs(1);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const NODES_AT_ONCE: usize = 256;

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Read, "GET stats", stats, "Measure each live task's resource usage over 1 s")
            .query(&[("service", "string"), ("project", "string"), ("node", "string")])
            .lists::<TaskStats>(),
    ]
}

async fn read(reader: &Reader, node: NodeId, services: &BTreeSet<ServiceId>) -> Option<Usage> {
    reader.net.call(node, ReadUsage { services: services.clone() }, CALL_TIMEOUT).await.ok()
}

async fn stats(reader: Reader, Query(filter): Query<Filter>) -> Reply<Response> {
    let view = reader.view().await;
    let catalog = &view.catalog;
    let node = filter.check(catalog)?.map(|id| catalog.node_name(id));
    let target = filter.service.as_ref().map(|text| Target::find(catalog, text)).transpose()?;
    let services = catalog
        .services_by_name()
        .filter(|it| filter.covers(it) && target.is_none_or(|target| target.service == it.id));
    let services: Vec<_> = services.collect();
    let (reader, ids) = (&reader, &services.iter().map(|it| it.id).collect());
    let read_twice = |node| async move {
        let earlier = read(reader, node, ids).await?;
        tokio::time::sleep(INTERVAL).await;
        Some((node, [earlier, read(reader, node, ids).await?]))
    };
    let nodes = Vec::from_iter(
        catalog.nodes.values().filter(|it| !it.is_lost()).map(|it| read_twice(it.id)),
    );
    let readings: Vec<_> = stream::iter(nodes).buffer_unordered(NODES_AT_ONCE).collect().await;
    let readings = Readings(readings.into_iter().flatten().collect());
    let mut all: Vec<_> = services.into_iter().flat_map(|it| readings.of(catalog, it)).collect();
    all.retain(|it| {
        node.as_ref().is_none_or(|node| *node == it.node)
            && target.is_none_or(|target| target.covers(it.slot, it.task))
    });
    Ok(view.reply(all))
}

/// Registers the usage of this node's tasks, and the requests that its gateway sent to any task.
pub async fn register(registry: &mut Registry, reader: &Reader, catalog: &Catalog) {
    let usage = read(reader, reader.net.me, &catalog.services.keys().copied().collect())
        .await
        .unwrap_or_default();
    let (cpu, memory) =
        (Family::<Labels, Counter<f64, AtomicU64>>::default(), Family::<Labels, Gauge>::default());
    let [requests, errors] = <[Family<Labels, Counter>; 2]>::default();
    let mut latencies = Vec::new();
    for (service, task) in
        catalog.services.values().flat_map(|it| it.tasks.values().map(move |task| (it, task)))
    {
        let labels = || {
            vec![
                ("project", service.name.project.clone()),
                ("service", service.name.name.clone()),
                ("slot", task.slot.to_string()),
                ("task", task.id.to_string()),
            ]
        };
        if let Some((time, bytes)) = usage.resources.get(&task.id) {
            cpu.get_or_create(&labels()).inc_by(time.as_secs_f64());
            memory.get_or_create(&labels()).set(*bytes as i64);
        }
        if let Some(counts) = usage.requests.get(&task.id) {
            requests.get_or_create(&labels()).inc_by(counts.traffic.requests);
            errors.get_or_create(&labels()).inc_by(counts.traffic.errors);
            latencies.push((labels(), counts.traffic.latency.clone()));
        }
    }
    registry.register("meshnode_task_cpu_seconds", "CPU time used by a task on this node", cpu);
    registry.register(
        "meshnode_task_memory_bytes",
        "Resident memory of a task on this node",
        memory,
    );
    registry.register("meshnode_task_http_requests", "Requests this node sent to a task", requests);
    registry.register(
        "meshnode_task_http_errors",
        "Requests to a task that failed or got a 5xx",
        errors,
    );
    registry.register(
        "meshnode_task_http_duration_seconds",
        "Time until a task's response headers arrived",
        Latencies(latencies),
    );
}
