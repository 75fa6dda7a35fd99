//! What agents tell supervisors. Reports never pass through the catalog.

mod failures;
mod requests;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub use failures::RecentFailures;
pub use requests::{ROUND, ROUNDS, RecentRequests, RequestCounts, is_out_of_service};
use serde::{Deserialize, Serialize};

use crate::{
    catalog::{Catalog, Subject},
    codec::Since,
    ids::{Index, NodeId, ServiceId, TaskId},
    model::{CopyReport, Ending, Exit, Failure, Node, Service, Task, TaskState},
    signals::Signals,
    time::Timestamp,
};

/// All of one service's tasks on one node. Each report replaces the one before.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub service: ServiceId,
    /// The catalog index that the agent was acting on.
    pub stamp: Index,
    /// The node's generation and a counter, which order reports that overtake each other.
    pub sequence: (u64, u64),
    pub tasks: BTreeMap<TaskId, TaskReport>,
}

/// Whatever depends on time, the agent attests by its own clock. So silence never turns into
/// success or into failure, and clocks need not agree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskReport {
    pub state: TaskState,
    pub pid: Option<u32>,
    pub restarts: u32,
    /// It has been healthy for at least this long: the service's `monitor`, or else zero.
    pub healthy_for: Duration,
    /// It has missed its start timeout, and not proved itself since.
    pub overdue: bool,
    pub failures: u32,
    pub last_failure: Option<Failure>,
    pub exit: Option<Exit>,
    /// While it is being prepared or started. Completes "the task is …".
    pub progress: Option<String>,
    /// The paths at which its container has a volume that only the image declares, once that is
    /// known.
    pub image_volumes: Since<3, Option<BTreeSet<String>>>,
    /// For a replicated service, while the task runs and its recipe works.
    pub copy: Since<3, Option<CopyReport>>,
    /// How many HTTP requests were still open when it was told to stop.
    pub cut_requests: Since<3, u32>,
}

impl TaskReport {
    /// Of a task that its agent cannot see. `why` completes "the task is …".
    pub fn unknown(why: &str) -> Self {
        Self {
            state: TaskState::Unknown,
            pid: None,
            restarts: 0,
            healthy_for: Duration::ZERO,
            overdue: false,
            failures: 0,
            last_failure: None,
            exit: None,
            progress: Some(why.into()),
            image_volumes: Since(None),
            copy: Since(None),
            cut_requests: Since(0),
        }
    }

    pub fn ending(&self) -> Option<Ending> {
        self.state.has_ended().then(|| Ending {
            state: self.state,
            exit: self.exit,
            failure: self.last_failure.clone(),
            cut_requests: self.cut_requests,
        })
    }
}

/// When a service that may sleep was last in use, by the answers of all nodes.
#[derive(Clone, Copy, Debug)]
pub struct Idleness {
    /// When the nodes were asked.
    pub at: Timestamp,
    pub idle_for: Duration,
}

/// All that the nodes have said of one service.
#[derive(Clone, Debug, Default)]
pub struct Reports {
    latest: BTreeMap<NodeId, Report>,
    pub signals: Signals,
    pub idleness: Option<Idleness>,
    pub failures: RecentFailures,
    /// `None` until the nodes have been asked.
    pub requests: Option<RecentRequests>,
}

impl Reports {
    pub fn receive(&mut self, node: NodeId, report: Report) {
        if self.latest.get(&node).is_none_or(|held| held.sequence < report.sequence) {
            self.latest.insert(node, report);
        }
    }

    /// Dates the failures in the latest reports. Call soon after each report.
    pub fn note_failures(&mut self, catalog: &Catalog, service: &Service, now: Timestamp) {
        let (mut failures, subject) =
            (std::mem::take(&mut self.failures), Subject::Service(service.id));
        failures.retain(|task| service.tasks.contains_key(task));
        let recorded = catalog.problems.of(&subject);
        for task in service.tasks.values() {
            let node = task.node.and_then(|it| catalog.nodes.get(&it));
            if let Some(report) = node.and_then(|it| self.fresh(it, task)) {
                failures.note(task.id, report, recorded, now);
            }
        }
        self.failures = failures;
    }

    pub fn newest_stamp(&self) -> Index {
        self.latest.values().map(|report| report.stamp).max().unwrap_or(0)
    }

    /// What `node` says of `task`, unless it has been lost or restarted since it spoke.
    pub fn fresh(&self, node: &Node, task: &Task) -> Option<&TaskReport> {
        let report = self.latest.get(&node.id)?;
        (!node.is_lost() && report.stamp >= node.changed_at).then(|| report.tasks.get(&task.id))?
    }
}
