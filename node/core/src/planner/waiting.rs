//! What a service waits for, as `why` tells it.

use std::fmt;

use crate::{
    catalog::Unfit,
    ids::{RevisionNo, ServiceName},
    model::{BindingState, Condition, TaskState},
    policy::Hook,
    text,
    time::Timestamp,
};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Waiting {
    #[error("the {0} policy's answer")]
    Policy(Hook),
    #[error("{provider} to reach {condition}")]
    Dependency { provider: ServiceName, condition: Condition },
    #[error("{0}, whose rollout is paused")]
    PausedDependency(ServiceName),
    #[error("{provider} to bind it{}", aside(.error))]
    Bind { provider: ServiceName, error: Option<String> },
    #[error("{provider} to unbind it{}", aside(.error))]
    Unbind { provider: ServiceName, error: Option<String> },
    #[error("its bindings: removal will start once these are unbound: {}", text::list(.0))]
    Consumers(Vec<ServiceName>),
    #[error("the {} command for {consumer}, which failed: {error}", verb(*.state))]
    Retry { consumer: ServiceName, state: BindingState, error: String },
    #[error("a healthy task to run the {} command in", verb(*.0))]
    HealthyTask(BindingState),
    #[error("a node for {slot}: {misfits}")]
    Room { slot: String, misfits: UnfitNodes },
    #[error("a node to move {slot} to: {misfits}")]
    RoomToMove { slot: String, misfits: UnfitNodes },
    #[error("the replacement for {slot}, which {problem}")]
    FailedMove { slot: String, problem: String },
    #[error("{slot} to become healthy (it is {state})")]
    Health { slot: String, state: TaskState },
    #[error("{task}, which is {progress}")]
    Preparation { task: String, progress: String },
    #[error("{slot} to stay healthy through `monitor`")]
    Monitor { slot: String },
    #[error("{slot} to complete")]
    Completion { slot: String },
    #[error("{slot} to stop on node {node}")]
    Exit { slot: String, node: String },
    #[error("lost node {node}, where {slot} {}", if *.has_data { "has its data" } else { "stays" })]
    LostNode { slot: String, node: String, has_data: bool },
    #[error(
        "lost node {node}, which has the data of {slot}; `meshnode why {service}` gives the ways out"
    )]
    LostData { slot: String, node: String, service: ServiceName },
    #[error("lost node {node} to return and stop {slot}; `rm --force` gives up on it")]
    LostExit { slot: String, node: String },
    #[error("the lease of node {node} to run out, as singleton {slot} may still run there")]
    Lease { slot: String, node: String },
    #[error("{0}, as the pace policy asked")]
    Hold(Timestamp),
    #[error("`rollout resume`: {0}")]
    Resume(String),
    #[error("{0}, whose rollout waits for a lost node")]
    StalledDependency(ServiceName),
    #[error("`rollout restart` or a new deploy, as {slot} has failed for good")]
    Redeploy { slot: String },
    #[error("its judge: {0}")]
    Judge(String),
    #[error("{until}, the end of `x-mesh.watch`{}", .reason.as_ref().map(|it| format!(": {it}")).unwrap_or_default())]
    Watch { until: Timestamp, reason: Option<String> },
    #[error("every node to take the traffic off revision {0}")]
    Withdrawal(RevisionNo),
    #[error("{0}, which is suspended")]
    SuspendedDependency(ServiceName),
    #[error("{0}, which depends on it, to go back first")]
    Consumer(ServiceName),
    #[error("the rest of its atomic release")]
    Release,
    #[error("a deploy, as the release that brought it was taken back")]
    Deploy,
    #[error(
        "`meshnode resume {service}`, as it was suspended before revision {revision} had proved itself"
    )]
    Unsuspend { service: ServiceName, revision: RevisionNo },
    #[error("replicas to try revision {0} on, as it lost them all before that had proved itself")]
    Replicas(RevisionNo),
    #[error("{0}, whose update cannot go on while it has no tasks")]
    InterruptedDependency(ServiceName),
    #[error(
        "its judge's verdict or `rollout undo`, as {slot} cannot get another task while its new one is judged"
    )]
    JudgedSlot { slot: String },
    #[error("a new deploy, as its first one ended before any task could start")]
    FirstStart,
    #[error("the task that {slot} runs beside to leave drained node {node}")]
    MainTask { slot: String, node: String },
    #[error("its supervisor to take the next step")]
    Supervisor,
}

impl Waiting {
    /// Whether a change to any other service may end the wait. For the rest, a supervisor is woken by
    /// its own service, its bindings, the nodes, a report or its timer.
    pub fn depends_on_any_service(&self) -> bool {
        self.is_halt()
            || matches!(
                self,
                Self::Room { .. }
                    | Self::RoomToMove { .. }
                    | Self::Dependency { .. }
                    | Self::Consumer(_)
            )
    }

    /// Whether the rollout goes on only after a person has acted, or a lost node is back.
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

fn aside(error: &Option<String>) -> String {
    error.as_ref().map(|error| format!(", which failed: {error}")).unwrap_or_default()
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
        for (node, misfit) in &self.0 {
            match groups.iter_mut().find(|(reason, _)| *reason == misfit) {
                Some((_, nodes)) => nodes.push(node),
                None => groups.push((misfit, vec![node])),
            }
        }
        let sentence = |(misfit, mut nodes): (&Unfit, Vec<&str>)| {
            nodes.sort_unstable();
            let each = if nodes.len() > 1 { "each of " } else { "" };
            format!("{each}{} {misfit}", text::list(nodes))
        };
        f.write_str(&groups.into_iter().map(sentence).collect::<Vec<_>>().join("; "))
    }
}
