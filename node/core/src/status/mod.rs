//! A service as users see it. `mesh-planner` works it out, as it depends on what a plan waits for.

mod comparison;
mod goal;

use std::collections::BTreeMap;

pub use comparison::{Comparison, Figures, RouteComparison};
pub use goal::{Ended, Follower, Goal};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    codec::Since,
    health::{Health, HealthState},
    ids::{BindingId, Index, NodeId, RevisionNo, ServiceId, SlotNo, TaskId},
    model::{
        BindingState, CopyState, Incident, PastRollout, RolloutOrigin, RolloutState, Run, Service,
        TaskState,
    },
    time::Timestamp,
    words::words,
};

words! {
    ServiceState {
        /// Every slot is healthy.
        Running = "running",
        /// Every slot has run to completion.
        Completed = "completed",
        /// It has no slots.
        Idle = "idle",
        Degraded = "degraded",
        Deploying = "deploying",
        Updating = "updating",
        RollingBack = "rolling-back",
        Paused = "paused",
        Removing = "removing",
        Suspended = "suspended" since 2,
        /// It waits for its next tick.
        Scheduled = "scheduled" since 2,
        /// It has no tasks until the next request.
        Sleeping = "sleeping" since 3,
        Waking = "waking" since 3,
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceStatus {
    pub id: ServiceId,
    pub project: String,
    pub name: String,
    pub state: ServiceState,
    pub revision: RevisionNo,
    pub global: bool,
    pub replicas: u32,
    pub healthy: u32,
    pub supervisor: SupervisorStatus,
    pub rollout: RolloutStatus,
    pub past_rollouts: Vec<PastRollout>,
    pub tasks: Vec<TaskStatus>,
    pub ended_tasks: Vec<TaskStatus>,
    /// The services that it is bound to.
    pub providers: Vec<BindingStatus>,
    /// The services that are bound to it.
    pub consumers: Vec<BindingStatus>,
    pub waiting_for: Vec<String>,
    /// It has all its slots, each healthy, and no task is starting, being rescheduled or stopping.
    pub settled: bool,
    /// Why it will not settle without help.
    pub stuck: Option<String>,
    /// This status was made without its supervisor, or without a quorum.
    pub stale: bool,
    /// Why its `scale` policy last answered as it did.
    #[serde(default)]
    pub scaling: Since<2, Option<String>>,
    /// Its rollout is paused, and slots are getting a new task all the same.
    #[serde(default)]
    pub is_replacing: Since<2, bool>,
    #[serde(default)]
    pub schedule: Since<2, Option<ScheduleStatus>>,
    #[serde(default)]
    pub replication: Since<3, Option<ReplicationStatus>>,
    /// Null while a node of the previous version is in the mesh.
    #[serde(default)]
    pub health: Since<3, Option<Health>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReplicationStatus {
    /// The primary's slot. None while it has none, as during a failover.
    pub primary: Option<SlotNo>,
    pub term: u64,
    /// A replica could take over if the primary's node were lost now.
    pub protected: bool,
    pub switchover: Option<SwitchoverStatus>,
}

/// The latest `meshnode switchover`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SwitchoverStatus {
    pub id: Index,
    pub finished: bool,
    /// Why it was refused.
    pub error: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ScheduleStatus {
    pub cron: String,
    /// None while it is suspended.
    pub next: Option<Timestamp>,
    /// The latest, oldest first.
    pub runs: Vec<Run>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SupervisorStatus {
    pub node: String,
    pub epoch: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutStatus {
    pub id: Index,
    pub state: RolloutState,
    /// The revision that was submitted. After a rollback the service is on another.
    pub revision: RevisionNo,
    pub started_at: Timestamp,
    pub updated: u32,
    pub failed: u32,
    pub failed_in_rollback: u32,
    pub total: u32,
    pub reason: Option<String>,
    pub incidents: Vec<Incident>,
    /// It waits for a lost node or for tasks to try, or depends on a rollout that does or is
    /// paused.
    pub blocked: bool,
    /// It has ended, and its cleanup too.
    pub finished: bool,
    /// While it is judged, what its judge was last asked about. `why` has that afterwards too.
    #[serde(default)]
    pub comparison: Since<3, Option<Box<Comparison>>>,
    /// The revision that slots are brought to, which differs from `revision` in a rollback.
    #[serde(default)]
    pub target: Since<3, Option<RevisionNo>>,
    #[serde(default)]
    pub origin: Since<3, Option<RolloutOrigin>>,
    /// Absent unless it has a judge.
    #[serde(default)]
    pub verdict: Since<3, Option<Verdict>>,
    /// Who has approved it.
    #[serde(default)]
    pub approvals: Since<3, Vec<String>>,
    /// The `approval` policy's reason, while that holds it.
    #[serde(default)]
    pub awaited_approval: Since<3, Option<String>>,
    /// The share of the requests that `revision` is limited to.
    #[serde(default)]
    pub share: Since<3, Option<f64>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskStatus {
    pub project: String,
    pub service: String,
    pub slot: SlotNo,
    pub id: TaskId,
    pub node: Option<String>,
    pub node_id: Option<NodeId>,
    pub revision: RevisionNo,
    pub state: TaskState,
    /// Set where it is not simply its slot's task.
    pub role: Option<String>,
    /// It is on a lost node, and its slot no longer counts on it.
    pub given_up: bool,
    pub pid: Option<u32>,
    pub restarts: u32,
    pub exit_status: Option<i32>,
    pub error: Option<String>,
    /// Such as how far the pull of its image has come.
    pub progress: Option<String>,
    pub created_at: Timestamp,
    /// Its image, or a process's command. The node that answers fills this in, not the supervisor.
    #[serde(default)]
    pub runs: Since<2, String>,
    /// Whether it is the primary. Null unless its service is replicated.
    #[serde(default)]
    pub primary: Since<3, Option<bool>>,
    /// What its recipe last said of its copy of the data.
    #[serde(default)]
    pub copy: Since<3, Option<CopyState>>,
    /// How far a replica is behind the primary, by their last reports.
    #[serde(default)]
    pub lag_bytes: Since<3, Option<u64>>,
    /// How many HTTP requests were still open when it was stopped.
    #[serde(default)]
    pub cut_requests: Since<3, u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BindingStatus {
    pub id: BindingId,
    pub service: String,
    pub state: BindingState,
    pub error: Option<String>,
}

/// What a drain would do to one task, or to an idle slot whose data is on the node.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DrainStep {
    pub project: String,
    pub service: String,
    pub slot: SlotNo,
    pub action: DrainAction,
    /// The node that the task would be relocated to, by itself or with `volume`.
    pub node: Option<String>,
    /// Why the task stays.
    pub reason: Option<String>,
    /// Moving this volume would relocate the task too.
    pub volume: Option<String>,
    /// The task is a primary, and first hands over to a replica.
    #[serde(default)]
    pub hands_over: bool,
}

words! {
    Verdict {
        Waiting = "waiting",
        Passed = "passed",
        /// An operator has passed it.
        Promoted = "promoted",
        RolledBack = "rolled-back",
    }
}

words! {
    DrainAction {
        Move = "move",
        /// The task belongs to a global service, or is already being replaced.
        Stop = "stop",
        /// The task is a job, and is left to finish.
        Finish = "finish",
        Stay = "stay",
    }
}

impl ServiceStatus {
    /// Without a quorum no node is recorded as lost, so a dead node's last report would stand.
    #[must_use]
    pub fn doubted_if(mut self, lacks_quorum: bool) -> Self {
        self.stale |= lacks_quorum;
        if let Some(health) = self.health.as_mut().filter(|_| lacks_quorum) {
            health.state = health.state.max(HealthState::Unknown);
        }
        self
    }

    /// Fills in what each task runs.
    #[must_use]
    pub fn with_summaries(mut self, service: &Service) -> Self {
        let summaries: BTreeMap<_, _> =
            service.revisions.iter().map(|(number, it)| (*number, it.template.summary())).collect();
        for task in self.tasks.iter_mut().chain(&mut self.ended_tasks) {
            *task.runs = summaries.get(&task.revision).cloned().unwrap_or_default();
        }
        self
    }
}
