//! Health and metrics.
//!
//! Only the node of a service's supervisor exports its metrics, and only the leader those of
//! backups and standby copies, so no series is duplicated.

use std::{
    fs,
    sync::atomic::{AtomicU64, Ordering},
};

use axum::{
    extract::State,
    http::{
        HeaderMap, StatusCode,
        header::{ACCEPT, CONTENT_TYPE},
    },
    response::IntoResponse,
};
use mesh_api::FailureKind;
use mesh_core::{
    catalog::{
        Catalog,
        view::backups::{self, Timetable},
    },
    model::AccessRole::Read,
    status::{ReplicationStatus, ServiceState, ServiceStatus, TaskStatus},
};
use mesh_os::{clock, data_dir::DataDir};
use mesh_wire::peer::Inspect;
use procfs::process::Process;
use prometheus_client::{
    encoding::text::encode,
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use super::{
    Reply,
    gateway_metrics::{self, Labels},
    handles::Handle,
    health_metrics,
    openapi::{Body, Route},
    stats,
    view::{Reader, View},
};
use crate::{
    agent::standby::{Statuses, read_statuses},
    host_control::HostControl,
    membership::{Membership, STATES},
    monitor,
    supervisor::Supervisors,
    traffic::Gateway,
};

pub const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Read, "GET health", health, "Check that this node is in sync with a quorum")
            .gives(Body::text("text/plain")),
        Route::new(Read, "GET ready", ready, "Check that this node should get traffic")
            .gives(Body::text("text/plain")),
        Route::new(Read, "GET metrics", metrics, "Get this node's Prometheus metrics")
            .gives(Body::text(MEDIA_TYPE)),
    ]
}

async fn health(reader: Reader) -> Reply<&'static str> {
    // Checked first, because a diverged catalog also counts as stale.
    if reader.replica.has_diverged.load(Ordering::Relaxed) {
        return Err(FailureKind::NoQuorum
            .because("this node's catalog differs from a voter's; see its log"));
    }
    if !*reader.replica.registered.borrow() || reader.view().await.stale {
        return Err(FailureKind::NoQuorum
            .because("this node is not in sync with a quorum; its tasks keep running"));
    }
    Ok("ok\n")
}

async fn ready(
    reader: Reader,
    State(host): Handle<HostControl>,
    State(gateway): Handle<Gateway>,
) -> Result<&'static str, impl IntoResponse> {
    let (is_serving, catalog) = (gateway.is_serving().await, reader.replica.catalog());
    let checked =
        host.readiness.check(catalog.nodes.get(&reader.net.me).map(|it| &**it), is_serving);
    checked.map(|()| "ok\n").map_err(|state| {
        (
            StatusCode::SERVICE_UNAVAILABLE,
            FailureKind::Refused.because(format!("this node is {state}")),
        )
    })
}

struct Metrics(Registry);

impl Metrics {
    fn one(&mut self, name: &str, help: &str, value: impl TryInto<i64>) {
        let gauge = Gauge::<i64>::default();
        gauge.set(value.try_into().unwrap_or(i64::MAX));
        self.0.register(name, help, gauge);
    }

    fn each(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, impl TryInto<i64>)>,
    ) {
        let family = Family::<Labels, Gauge>::default();
        series.into_iter().for_each(|(labels, value)| {
            _ = family.get_or_create(&labels).set(value.try_into().unwrap_or(i64::MAX))
        });
        self.0.register(name, help, family);
    }

    fn describe_node(&mut self, reader: &Reader, membership: &Membership, data: &DataDir) {
        let (replica, catalog, me) = (&reader.replica, reader.replica.catalog(), reader.net.me);
        let identity = vec![
            ("node", membership.profile.name.clone()),
            ("version", membership.profile.version_number().into()),
        ];
        self.each("meshnode_info", "This node's name and version", [(identity, 1)]);
        let count = |state: &str| {
            catalog.nodes.values().filter(|node| membership.state_of(node) == state).count() as u32
        };
        self.each(
            "meshnode_nodes",
            "Nodes by state, as this node sees them",
            STATES.map(|it| (vec![("state", it.into())], count(it))),
        );
        self.one("meshnode_leader", "Whether this node leads a quorum", replica.leads_a_quorum());
        self.one("meshnode_voter", "Whether this node votes", replica.voters().contains(&me));
        self.one(
            "meshnode_engine_up",
            "Whether this node's container engine responds",
            catalog.nodes.get(&me).is_some_and(|it| it.has_engine),
        );
        self.one("meshnode_tasks", "Tasks placed on this node", catalog.ledger().tasks_on(me));
        self.one("meshnode_catalog_index", "Catalog changes applied on this node", catalog.index);
        self.one("meshnode_catalog_format", "The format level that the mesh uses", catalog.format);
        self.one(
            "meshnode_catalog_diverged",
            "Whether this node's catalog differs from a voter's",
            replica.has_diverged.load(Ordering::Relaxed),
        );
        let raft = replica.metrics.borrow().clone();
        let entries =
            raft.last_log_index.unwrap_or(0).saturating_sub(raft.purged.map_or(0, |it| it.index));
        self.one("meshnode_raft_log_entries", "Entries in this node's Raft log", entries);
        self.one(
            "meshnode_store_bytes",
            "Size of this node's store",
            fs::metadata(data.store()).map_or(0, |it| it.len()),
        );
    }

    fn describe_process(&mut self) {
        let Ok(process) = Process::myself() else { return };
        let pages = process.statm().map_or(0, |it| it.resident);
        self.one(
            "process_resident_memory_bytes",
            "The daemon's resident memory",
            pages * procfs::page_size(),
        );
        self.one("process_open_fds", "The daemon's open files", process.fd_count().unwrap_or(0));
    }

    fn describe_backups(&mut self, catalog: &Catalog) {
        let sources = backups::sources(catalog);
        let count = sources
            .iter()
            .filter(|it| it.policy.enabled && catalog.backups.target.is_none())
            .count();
        self.one(
            "meshnode_volumes_without_backup_target",
            "Volumes that are not backed up, for want of a target",
            count,
        );
        let of_sources = sources.iter().filter_map(|it| {
            let labels =
                vec![("volume", it.name.clone()), ("volume_node", catalog.node_name(it.node))];
            Some((labels, Timetable::of(catalog, it)?))
        });
        let of_catalog =
            Timetable::of_catalog(catalog).map(|it| (vec![("volume", "(catalog)".into())], it));
        let all = Vec::from_iter(of_sources.chain(of_catalog));
        let mut each = |name, help, figure: fn(&Timetable) -> Option<u64>| {
            self.each(
                name,
                help,
                all.iter().filter_map(|(labels, it)| Some((labels.clone(), figure(it)?))),
            );
        };
        each(
            "meshnode_backup_last_success_timestamp_seconds",
            "The instant of the newest backup",
            |it| Some(it.newest()?.0 / 1000),
        );
        each("meshnode_backup_size_bytes", "The size of the newest backup's files", |it| {
            Some(it.record.last.as_ref()?.size.bytes)
        });
        each("meshnode_backup_failed", "Whether the last attempt at a backup failed", |it| {
            Some(it.record.failure.is_some().into())
        });
        each(
            "meshnode_backup_overdue",
            "Whether the newest backup is older than twice its interval",
            |it| Some(it.is_overdue(clock::wall()).into()),
        );
        each("meshnode_backup_verification_failed", "Whether the last verification failed", |it| {
            Some(it.record.verifications.last()?.error.is_some().into())
        });
        each(
            "meshnode_backup_last_verification_timestamp_seconds",
            "When a backup last passed verification",
            |it| Some(it.record.verifications.iter().rfind(|it| it.error.is_none())?.at.0 / 1000),
        );
        let frozen = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for (labels, it) in all.iter().filter(|(_, it)| it.newest().is_some()) {
            frozen.get_or_create(labels).set(it.record.frozen_millis as f64 / 1000.0);
        }
        self.0.register(
            "meshnode_backup_frozen_seconds",
            "How long tasks were frozen for the newest backup",
            frozen,
        );
    }

    fn describe_standbys(&mut self, catalog: &Catalog, statuses: &Statuses) {
        let (mut ages, mut behind) = (Vec::new(), Vec::new());
        for set in catalog.standbys.in_use() {
            for name in &set.volumes {
                behind.push((
                    vec![("volume", name.clone())],
                    set.behind.is_some() || catalog.is_out_of_reach(set.home),
                ));
                ages.extend(set.nodes.iter().filter_map(|node| {
                    let age = statuses.get(&(set.id, *node))?.age?;
                    let node = ("standby_node", catalog.node_name(*node));
                    Some((vec![("volume", name.clone()), node], age.as_secs()))
                }));
            }
        }
        self.each("meshnode_standby_age_seconds", "The age of a complete standby copy", ages);
        let help = "Whether a volume has too few standby copies that are recent enough";
        self.each("meshnode_standby_behind", help, behind);
    }

    fn describe_replication(&mut self, services: &[ServiceStatus]) {
        let labels = |it: &ServiceStatus| {
            vec![("project", it.project.clone()), ("service", it.name.clone())]
        };
        let replicated = || services.iter().filter_map(|it| Some((it, it.replication.as_ref()?)));
        let of_services = |figure: fn(&ReplicationStatus) -> u64| {
            replicated().map(move |(service, it)| (labels(service), figure(it)))
        };
        self.each(
            "meshnode_replication_term",
            "Grows with each election",
            of_services(|it| it.term),
        );
        self.each(
            "meshnode_replication_protected",
            "Whether a replica could take over from the primary",
            of_services(|it| it.protected.into()),
        );
        let of_slots = |figure: fn(&TaskStatus) -> Option<u64>| {
            replicated().flat_map(move |(service, _)| {
                // A slot's newest task replaces any that it has left on a lost node.
                let current = service.tasks.iter().filter(|it| it.role.is_none());
                current.filter_map(move |task| {
                    let slot = vec![("slot", task.slot.to_string())];
                    Some(([labels(service), slot].concat(), figure(task)?))
                })
            })
        };
        let primaries = of_slots(|it| it.primary.map(u64::from));
        self.each("meshnode_replication_primary", "Whether a slot is the primary", primaries);
        let lags = of_slots(|it| *it.lag_bytes);
        self.each(
            "meshnode_replication_lag_bytes",
            "How far a replica is behind the primary",
            lags,
        );
    }

    fn describe_services(&mut self, services: &[ServiceStatus]) {
        let labels = |it: &ServiceStatus| {
            vec![("project", it.project.clone()), ("service", it.name.clone())]
        };
        let of = |figure: fn(&ServiceStatus) -> u32| {
            services.iter().map(move |it| (labels(it), figure(it)))
        };
        self.each("meshnode_service_replicas", "Desired tasks of a service", of(|it| it.replicas));
        self.each(
            "meshnode_service_healthy_replicas",
            "Healthy or completed tasks of a service",
            of(|it| it.healthy),
        );
        self.each("meshnode_service_revision", "A service's target revision", of(|it| it.revision));
        self.each(
            "meshnode_service_failed_slots",
            "Slots that failed in a service's latest rollout",
            of(|it| it.rollout.failed),
        );
        self.each(
            "meshnode_service_restarts",
            "Restarts of a service's live tasks",
            of(|it| it.tasks.iter().map(|task| task.restarts).sum()),
        );
        let states = services.iter().flat_map(|service| {
            let series = move |(name, state): &(&str, ServiceState)| {
                (
                    [labels(service), vec![("state", (*name).into())]].concat(),
                    u32::from(service.state == *state),
                )
            };
            ServiceState::WORDS.iter().map(series)
        });
        self.each("meshnode_service_state", "Whether a service is in this state", states);
    }
}

pub async fn metrics(
    reader: Reader,
    State(membership): Handle<Membership>,
    State(supervisors): Handle<Supervisors>,
    State(data): Handle<DataDir>,
    State(gateway): Handle<Gateway>,
    request: HeaderMap,
) -> Reply<impl IntoResponse> {
    let View { catalog, stale, .. } = reader.view().await;
    let here = catalog.services.values().filter(|it| it.supervisor.node == reader.net.me);
    let asking =
        here.map(|it| supervisors.inspect(Inspect { service: it.id, index: 0, seen: None }));
    let services = futures::future::join_all(asking.collect::<Vec<_>>()).await;
    let services = Vec::from_iter(services.into_iter().flatten().map(|it| it.doubted_if(stale)));
    let (mut metrics, mut text) = (Metrics(Registry::default()), String::new());
    metrics.one("meshnode_quorum", "Whether this node is in sync with a quorum", !stale);
    metrics.describe_node(&reader, &membership, &data);
    metrics.describe_process();
    metrics.describe_services(&services);
    metrics.describe_replication(&services);
    let disk = monitor::host::disk(data.path());
    let nodes = catalog.nodes.values().filter(|_| reader.replica.leads_a_quorum());
    let nodes = Vec::from_iter(nodes.map(|it| (it.name(), membership.health_of(&catalog, it))));
    health_metrics::register(&mut metrics.0, &services, &nodes, disk);
    if reader.replica.leads_a_quorum() {
        metrics.describe_backups(&catalog);
        metrics.describe_standbys(&catalog, &read_statuses(&reader.net, &catalog, None).await);
    }
    let is_leader = reader.replica.leads_a_quorum();
    gateway_metrics::register(&mut metrics.0, &catalog, gateway.report().await, is_leader);
    stats::register(&mut metrics.0, &reader, &catalog).await;
    encode(&mut text, &metrics.0).map_err(anyhow::Error::from)?;
    let accepted = request.get(ACCEPT).and_then(|it| it.to_str().ok()).unwrap_or_default();
    Ok(match accepted.contains("application/openmetrics-text") {
        true => ([(CONTENT_TYPE, MEDIA_TYPE)], text),
        false => {
            ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], in_older_format(&text))
        }
    })
}

/// Converts OpenMetrics to Prometheus's text format, where a counter's metadata ends in `_total`.
fn in_older_format(text: &str) -> String {
    let counters =
        text.lines().filter_map(|it| it.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    counters.fold(text.into(), |text, name| {
        text.replace(&format!(" {name} "), &format!(" {name}_total "))
    })
}
