//! Health and metrics.
//!
//! A service's figures come from its supervisor's node alone, so a mesh has each series once.

use std::fs;

use axum::{extract::State, http::header::CONTENT_TYPE, response::IntoResponse};
use mesh_core::status::{ServiceState, ServiceStatus};
use prometheus_client::{
    encoding::text::encode,
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use super::{Node, Reply, mesh, reads::View, types::FailureKind};
use crate::{daemon::Daemon, net::wire::Inspect, traffic};

pub const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn health(State(daemon): Node) -> Reply<&'static str> {
    if !*daemon.replica.registered.borrow() || View::of(&daemon).await.stale {
        return Err(FailureKind::NoQuorum
            .because("this node is not current with a quorum; its tasks run on"));
    }
    Ok("ok\n")
}

type Labels = Vec<(&'static str, String)>;

struct Metrics(Registry);

impl Metrics {
    fn one(&mut self, name: &str, help: &str, value: impl TryInto<i64>) {
        let gauge = Gauge::<i64>::default();
        gauge.set(value.try_into().unwrap_or(i64::MAX));
        self.0.register(name, help, gauge);
    }

    fn each(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, u32)>) {
        let family = Family::<Labels, Gauge>::default();
        series
            .into_iter()
            .for_each(|(labels, value)| _ = family.get_or_create(&labels).set(value.into()));
        self.0.register(name, help, family);
    }

    fn describe_node(&mut self, daemon: &Daemon) {
        let (replica, catalog, me) = (&daemon.replica, daemon.replica.catalog(), daemon.net.me);
        let identity = vec![
            ("node", daemon.profile.name.clone()),
            ("version", daemon.profile.version.clone()),
        ];
        self.each("meshnode_info", "This node's name and version", [(identity, 1)]);
        let count = |state: &str| {
            catalog.nodes.values().filter(|node| mesh::state(daemon, node) == state).count() as u32
        };
        self.each(
            "meshnode_nodes",
            "The members, as this node sees them",
            mesh::STATES.map(|it| (vec![("state", it.into())], count(it))),
        );
        self.one("meshnode_leader", "Whether this node leads a quorum", replica.leads_a_quorum());
        self.one("meshnode_voter", "Whether this node votes", replica.voters().contains(&me));
        self.one(
            "meshnode_engine_up",
            "Whether this node has a container engine",
            catalog.nodes.get(&me).is_some_and(|it| it.has_engine),
        );
        self.one("meshnode_tasks", "The tasks placed on this node", catalog.ledger().tasks_on(me));
        self.one(
            "meshnode_connections",
            "The TCP connections through this node's ports",
            traffic::connections(),
        );
        self.one("meshnode_catalog_index", "The changes that this node has applied", catalog.index);
        let raft = replica.metrics.borrow().clone();
        let entries =
            raft.last_log_index.unwrap_or(0).saturating_sub(raft.purged.map_or(0, |it| it.index));
        self.one("meshnode_raft_log_entries", "The entries in this node's Raft log", entries);
        self.one(
            "meshnode_store_bytes",
            "The size of this node's store",
            fs::metadata(daemon.data.store()).map_or(0, |it| it.len()),
        );
        let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
        let kib = status.lines().find_map(|it| {
            it.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB")?.parse::<u64>().ok()
        });
        self.one(
            "process_resident_memory_bytes",
            "The daemon's resident memory",
            kib.unwrap_or(0) << 10,
        );
        self.one(
            "process_open_fds",
            "The daemon's open descriptors",
            fs::read_dir("/proc/self/fd").map_or(0, Iterator::count),
        );
    }

    fn describe_services(&mut self, services: &[ServiceStatus]) {
        let labels = |it: &ServiceStatus| {
            vec![("project", it.project.clone()), ("service", it.name.clone())]
        };
        let of = |figure: fn(&ServiceStatus) -> u32| {
            services.iter().map(move |it| (labels(it), figure(it)))
        };
        self.each(
            "meshnode_service_replicas",
            "The tasks that a service should have",
            of(|it| it.replicas),
        );
        self.each(
            "meshnode_service_healthy_replicas",
            "Those that are healthy or have completed",
            of(|it| it.healthy),
        );
        self.each(
            "meshnode_service_revision",
            "The revision that it is on, or is heading for",
            of(|it| it.revision),
        );
        self.each(
            "meshnode_service_failed_slots",
            "The slots that failed in its latest rollout",
            of(|it| it.rollout.failed),
        );
        self.each(
            "meshnode_service_restarts",
            "The restarts of its live tasks",
            of(|it| it.tasks.iter().map(|task| task.restarts).sum()),
        );
        let states = services.iter().flat_map(|service| {
            let series = move |(word, state): &(&str, ServiceState)| {
                (
                    [labels(service), vec![("state", (*word).into())]].concat(),
                    u32::from(service.state == *state),
                )
            };
            ServiceState::WORDS.iter().map(series)
        });
        self.each("meshnode_service_state", "Whether a service is in this state", states);
    }
}

pub async fn metrics(State(daemon): Node) -> Reply<impl IntoResponse> {
    let View { catalog, stale } = View::of(&daemon).await;
    let here = catalog.services.values().filter(|it| it.supervisor.node == daemon.net.me);
    let asking =
        here.map(|it| daemon.supervisors.inspect(Inspect { service: it.id, index: 0, seen: None }));
    let services: Vec<_> =
        futures::future::join_all(asking.collect::<Vec<_>>()).await.into_iter().flatten().collect();
    let (mut metrics, mut text) = (Metrics(Registry::default()), String::new());
    metrics.one("meshnode_quorum", "Whether this node is current with a quorum", !stale);
    metrics.describe_node(&daemon);
    metrics.describe_services(&services);
    encode(&mut text, &metrics.0).map_err(anyhow::Error::from)?;
    Ok(([(CONTENT_TYPE, MEDIA_TYPE)], text))
}
