//! Why a service is waiting. Each message completes "waiting for …".

use std::fmt;

use mesh_core::{
    catalog::Unfit,
    ids::{RevisionNo, ServiceName},
    model::{BindingState, Condition, TaskState},
    policy::Hook,
    text,
    time::Timestamp,
};

use crate::ReplicationWait;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Waiting {
    #[error("the {0} policy's answer")]
    Policy(Hook),
    #[error("{provider} to reach {condition}")]
    Dependency { provider: ServiceName, condition: Condition },
    #[error("{0}, whose rollout is paused")]
    PausedDependency(ServiceName),
    #[error("{provider} to run its bind command{}", suffix(", which failed: ", .error))]
    Bind { provider: ServiceName, error: Option<String> },
    #[error("{provider} to run its unbind command{}", suffix(", which failed: ", .error))]
    Unbind { provider: ServiceName, error: Option<String> },
    #[error("its consumers; removal will start once these are unbound: {}", text::list(.0))]
    Consumers(Vec<ServiceName>),
    #[error("the {} command for {consumer}, which failed: {error}", verb(*.state))]
    Retry { consumer: ServiceName, state: BindingState, error: String },
    #[error("a healthy task to run the {} command in", verb(*.0))]
    HealthyTask(BindingState),
    #[error("a node for {slot}: {nodes}")]
    Room { slot: String, nodes: UnfitNodes },
    #[error("a node to relocate {slot} to: {nodes}")]
    RoomToRelocate { slot: String, nodes: UnfitNodes },
    #[error("the replacement for {slot}, which {problem}")]
    FailedReplacement { slot: String, problem: String },
    #[error("{slot} to become healthy ({})", describe(*.state))]
    Health { slot: String, state: TaskState },
    #[error("{task}, which is {progress}")]
    Preparation { task: String, progress: String },
    #[error("{slot} to stay healthy for the `monitor` period")]
    Monitor { slot: String },
    #[error("{slot} to complete")]
    Completion { slot: String },
    #[error("{slot} to stop on node {node}")]
    Exit { slot: String, node: String },
    #[error("lost node {node}, where {slot} {}", if *.has_data { "has its data" } else { "stays" })]
    LostNode { slot: String, node: String, has_data: bool },
    #[error(
        "lost node {node}, which has the data of {slot}; \
         `meshnode why {service}` lists your options"
    )]
    LostData { slot: String, node: String, service: ServiceName },
    #[error("lost node {node} to return and stop {slot}; `meshnode rm --force` does not wait")]
    LostExit { slot: String, node: String },
    #[error("the lease of node {node} to expire, because singleton {slot} may still run there")]
    Lease { slot: String, node: String },
    #[error("the standbys of {slot} to report their copies, because node {node} is lost")]
    Standbys { slot: String, node: String },
    #[error("the lease of lost node {node} to expire; {slot} then fails over to its standby")]
    Failover { slot: String, node: String },
    #[error("{until}, as the pace policy asked{}", suffix(": ", .reason))]
    Hold { until: Timestamp, reason: Option<String> },
    #[error("`meshnode rollout approve {service}`: {reason}")]
    Approval { service: ServiceName, reason: String },
    #[error("`meshnode rollout resume {service}`: {reason}")]
    Resume { service: ServiceName, reason: String },
    #[error("{0}, whose rollout waits for a lost node")]
    StalledDependency(ServiceName),
    #[error("`rollout restart` or a new deploy, because {slot} failed and will not restart")]
    Redeploy { slot: String },
    #[error("its judge, which says: {0}")]
    Judge(String),
    #[error("{until}, the end of `x-mesh.watch`{}", suffix(": ", .reason))]
    Watch { until: Timestamp, reason: Option<String> },
    #[error("every node to take the traffic off revision {0}")]
    Withdrawal(RevisionNo),
    #[error("{0}, which is suspended")]
    SuspendedDependency(ServiceName),
    #[error("its consumer {0} to roll back first")]
    Consumer(ServiceName),
    #[error("the rest of its atomic release")]
    Release,
    #[error("a new deploy, because the release that added this service was rolled back")]
    Deploy,
    #[error(
        "`meshnode resume {service}`: it was suspended before revision {revision} became stable"
    )]
    Unsuspend { service: ServiceName, revision: RevisionNo },
    #[error("replicas: the service was left with none before revision {0} became stable")]
    Replicas(RevisionNo),
    #[error("{0}, whose update cannot continue while it has no tasks")]
    InterruptedDependency(ServiceName),
    #[error("its judge's verdict or `rollout undo`: {slot} cannot be replaced while it is judged")]
    JudgedSlot { slot: String },
    #[error("a new deploy, because the first one ended before any task could start")]
    FirstStart,
    #[error("the main task of sidecar {slot} to leave drained node {node}")]
    MainTask { slot: String, node: String },
    #[error("{0}")]
    Replication(ReplicationWait),
    #[error("{0} to wake up")]
    SleepingProvider(ServiceName),
    #[error("its supervisor to take the next step")]
    Supervisor,
}

impl Waiting {
    /// Whether a change to any other service may end the wait. Otherwise only the service itself,
    /// its bindings, the nodes, a report or a timer can.
    pub fn depends_on_any_service(&self) -> bool {
        self.is_halt()
            || matches!(
                self,
                Self::Room { .. }
                    | Self::RoomToRelocate { .. }
                    | Self::Dependency { .. }
                    | Self::Consumer(_)
            )
    }

    /// Whether the rollout continues only after a person acts, or a lost node returns.
    pub fn is_halt(&self) -> bool {
        matches!(
            self,
            Self::PausedDependency(_)
                | Self::StalledDependency(_)
                | Self::SuspendedDependency(_)
                | Self::InterruptedDependency(_)
                | Self::Unsuspend { .. }
                | Self::Replicas(_)
        )
    }
}

fn suffix(separator: &str, detail: &Option<String>) -> String {
    detail.as_ref().map(|it| format!("{separator}{it}")).unwrap_or_default()
}

fn describe(state: TaskState) -> String {
    if state == TaskState::Unknown { "not reported yet".into() } else { format!("it is {state}") }
}

fn verb(state: BindingState) -> &'static str {
    if state == BindingState::Unbinding { "unbind" } else { "bind" }
}

/// Each node's name, and why it cannot take a task.
#[derive(Clone, Debug, PartialEq)]
pub struct UnfitNodes(pub Vec<(String, Unfit)>);

impl fmt::Display for UnfitNodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Grouped by reason, so that a large mesh still makes a short message.
        let mut groups: Vec<(&Unfit, Vec<&str>)> = Vec::new();
        for (node, unfit) in &self.0 {
            match groups.iter_mut().find(|(reason, _)| *reason == unfit) {
                Some((_, nodes)) => nodes.push(node),
                None => groups.push((unfit, vec![node])),
            }
        }
        let sentence = |(unfit, mut nodes): (&Unfit, Vec<&str>)| {
            nodes.sort_unstable();
            let each = if nodes.len() > 1 { "each of " } else { "" };
            format!("{each}{} {unfit}", text::list(nodes))
        };
        f.write_str(&groups.into_iter().map(sentence).collect::<Vec<_>>().join("; "))
    }
}
