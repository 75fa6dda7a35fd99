//! What this node's gateway has counted, as metrics.

use std::fmt;

use mesh_core::{
    catalog::{
        Catalog,
        view::certificates::{self, Validation},
    },
    signals::{BOUNDS, Histogram},
};
use mesh_wire::gateway::Status;
use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder, NoLabelSet},
    metrics::{
        MetricType,
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

pub type Labels = Vec<(&'static str, String)>;

pub fn register(registry: &mut Registry, catalog: &Catalog, status: Status, is_leader: bool) {
    let (requests, mut latencies) = (Family::<Labels, Counter>::default(), Vec::new());
    let abandoned = Family::<Labels, Counter>::default();
    for (service, responses) in status.responses {
        let Some(name) = catalog.services.get(&service).map(|it| &it.name) else { continue };
        let labels = vec![("project", name.project.clone()), ("service", name.name.clone())];
        for (class, count) in (1..).zip(responses.by_class) {
            requests
                .get_or_create(&[&labels[..], &[("code", format!("{class}xx"))]].concat())
                .inc_by(count);
        }
        abandoned.get_or_create(&labels).inc_by(*responses.abandoned);
        latencies.push((labels, responses.latency));
    }
    let expiries = Family::<Labels, Gauge>::default();
    for (host, validation) in certificates::hosts_to_certify(catalog) {
        // There may be thousands of added hosts, and one that leads elsewhere is no fault.
        if validation == Validation::HttpOnceItLeadsHere
            && (!is_leader || certificates::awaits_dns(catalog, &host, validation))
        {
            continue;
        }
        let expiry = catalog
            .certificates
            .hosts
            .get(&host)
            .and_then(|it| Some(it.issued.as_ref()?.not_after));
        expiries
            .get_or_create(&vec![("host", host)])
            .set((expiry.unwrap_or_default().0 / 1000) as i64);
    }
    let connections = ConstGauge::new(status.connections as i64);
    registry.register(
        "meshnode_connections",
        "Open TCP connections through this node's ports",
        connections,
    );
    registry.register(
        "meshnode_connections_refused",
        "Connections refused because of a limit",
        ConstCounter::new(status.refused),
    );
    registry.register(
        "meshnode_http_unrouted_requests",
        "Requests that matched no ingress rule",
        ConstCounter::new(status.unrouted),
    );
    registry.register("meshnode_http_requests", "Requests answered by this node", requests);
    registry.register(
        "meshnode_http_requests_abandoned",
        "Requests whose client gave up before a task answered",
        abandoned,
    );
    registry.register(
        "meshnode_http_request_duration_seconds",
        "Time until the response headers arrived",
        Latencies(latencies),
    );
    registry.register(
        "meshnode_certificate_expiry_timestamp_seconds",
        "When a host's ACME certificate expires, or 0 if it has none",
        expiries,
    );
}

#[derive(Debug)]
pub(super) struct Latencies(pub Vec<(Labels, Histogram)>);

impl EncodeMetric for Latencies {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let seconds = |micros: u64| micros as f64 / 1e6;
        // 1, 2.5 and 5 of each decade, from a millisecond.
        let shown = BOUNDS
            .into_iter()
            .enumerate()
            .skip(10)
            .filter(|(index, _)| [0, 4, 7].contains(&(index % 10)));
        for (labels, histogram) in &self.0 {
            let within =
                shown.clone().map(|(_, bound)| (seconds(bound), histogram.count_within(bound)));
            let mut below = 0;
            let each =
                |(bound, total): (f64, u64)| (bound, total - std::mem::replace(&mut below, total));
            let buckets: Vec<_> =
                within.chain([(f64::INFINITY, histogram.count())]).map(each).collect();
            let (sum, count) = (seconds(histogram.total_micros), histogram.count());
            encoder
                .encode_family(labels)?
                .encode_histogram::<NoLabelSet>(sum, count, &buckets, None)?;
        }
        Ok(())
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}
