//! What tasks use, for people: two readings of every node, and the rates between them.

use std::{collections::BTreeMap, time::Duration};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::counts::{TaskCounts, Traffic};
use crate::{
    catalog::Catalog,
    ids::{NodeId, SlotNo, TaskId},
    model::{Intent, Service},
    time::Timestamp,
};

/// One node's reading.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    /// On its monotonic clock.
    pub at: Timestamp,
    /// The processor time and the resident bytes of its own tasks.
    pub resources: BTreeMap<TaskId, (Duration, u64)>,
    /// What its gateway has sent to any node's.
    pub requests: BTreeMap<TaskId, TaskCounts>,
}

/// A figure that is not known is absent, and never zero.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct TaskStats {
    pub project: String,
    pub service: String,
    pub slot: SlotNo,
    pub task: TaskId,
    pub node: String,
    /// In cores.
    pub cpu: Option<f64>,
    pub memory_bytes: Option<u64>,
    /// Since it last went a minute without any.
    pub requests: Option<u64>,
    pub errors: Option<u64>,
    pub requests_per_second: Option<f64>,
    pub errors_per_second: Option<f64>,
    /// Between the readings, or of all `requests` if there was none then.
    pub latency_p50_ms: Option<f64>,
    pub latency_p99_ms: Option<f64>,
}

/// Each node's earlier and later reading.
pub struct Readings(pub BTreeMap<NodeId, [Usage; 2]>);

impl Readings {
    /// In the order of their slots.
    pub fn of(&self, catalog: &Catalog, service: &Service) -> Vec<TaskStats> {
        let tasks =
            service.tasks.values().filter(|it| it.end.is_none() && it.intent != Intent::Prepare);
        let tasks = tasks.filter_map(|task| {
            Some((task, catalog.nodes.get(&task.node?).filter(|it| !it.is_lost())?))
        });
        let mut all = Vec::from_iter(tasks.map(|(task, node)| TaskStats {
            project: service.name.project.clone(),
            service: service.name.name.clone(),
            slot: task.slot,
            task: task.id,
            node: node.name().into(),
            cpu: self.cpu(node.id, task.id),
            memory_bytes:
                self.0.get(&node.id).and_then(|[_, later]| Some(later.resources.get(&task.id)?.1)),
            ..self.requests(task.id).unwrap_or_default()
        }));
        all.sort_by_key(|it| it.slot);
        all
    }

    fn cpu(&self, node: NodeId, task: TaskId) -> Option<f64> {
        let [earlier, later] = self.0.get(&node)?;
        let used = later.resources.get(&task)?.0.checked_sub(earlier.resources.get(&task)?.0)?;
        Some(used.div_duration_f64(later.at.since(earlier.at))).filter(|it| it.is_finite())
    }

    fn requests(&self, task: TaskId) -> Option<TaskStats> {
        let (mut total, mut recent, mut rates) = (Traffic::default(), Traffic::default(), [0.0; 2]);
        for [earlier, later] in self.0.values() {
            let Some(counts) = later.requests.get(&task) else { continue };
            let added = counts.added_since(earlier.requests.get(&task));
            let seconds = later.at.since(earlier.at).as_secs_f64().max(0.001);
            rates[0] += added.requests as f64 / seconds;
            rates[1] += added.errors as f64 / seconds;
            total.add(&counts.traffic);
            recent.add(&added);
        }
        let latency = if recent.latency.count() > 0 { &recent.latency } else { &total.latency };
        (total.requests > 0).then(|| TaskStats {
            requests: Some(total.requests),
            errors: Some(total.errors),
            requests_per_second: Some(rates[0]),
            errors_per_second: Some(rates[1]),
            latency_p50_ms: latency.quantile_ms(0.5),
            latency_p99_ms: latency.quantile_ms(0.99),
            ..TaskStats::default()
        })
    }
}
