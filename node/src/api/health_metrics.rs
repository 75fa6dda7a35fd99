//! The verdicts on health, as metrics.

use std::collections::BTreeSet;

use mesh_core::{
    health::{Disk, Health, HealthState},
    status::ServiceStatus,
};
use prometheus_client::{
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

use super::gateway_metrics::Labels;

pub fn register(
    registry: &mut Registry,
    services: &[ServiceStatus],
    nodes: &[(&str, Health)],
    disk: Option<Disk>,
) {
    let services = services.iter().filter_map(|it| {
        let labels = vec![("project", it.project.clone()), ("service", it.name.clone())];
        Some((labels, it.health.as_ref()?))
    });
    register_verdicts(registry, "service", services);
    // Not `node`, which scrapers commonly add themselves.
    let nodes = nodes.iter().map(|(name, health)| (vec![("member", (*name).into())], health));
    register_verdicts(registry, "node", nodes);

    let Some(Disk { total_bytes, free_bytes, .. }) = disk else { return };
    for (name, help, bytes) in [
        ("meshnode_disk_size_bytes", "The size of the data directory's disk", total_bytes),
        ("meshnode_disk_free_bytes", "Free space on the data directory's disk", free_bytes),
    ] {
        registry.register(name, help, ConstGauge::new(bytes as i64));
    }
}

fn register_verdicts<'a>(
    registry: &mut Registry,
    subject: &str,
    verdicts: impl Iterator<Item = (Labels, &'a Health)>,
) {
    let [states, problems] = <[Family<Labels, Gauge>; 2]>::default();
    for (labels, health) in verdicts {
        let with = |name, value: &str| [&labels[..], &[(name, value.into())]].concat();
        for (word, state) in HealthState::WORDS {
            states.get_or_create(&with("state", word)).set((health.state == *state).into());
        }
        for kind in BTreeSet::from_iter(health.problems.iter().map(|it| it.kind)) {
            problems.get_or_create(&with("kind", kind.word())).set(1);
        }
    }
    let help = format!("Whether a {subject}'s health is in this state");
    registry.register(format!("meshnode_{subject}_health"), help, states);
    let help = format!("1 while a {subject} has a problem of this kind");
    registry.register(format!("meshnode_{subject}_problem"), help, problems);
}
