//! The reasons why a task does not fit on a node.

use crate::{ids::ServiceName, model::Constraint};

/// Why a node cannot take a task.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Unfit {
    #[error("is lost")]
    Lost,
    #[error("is restarting")]
    Away,
    #[error("is drained")]
    Drained,
    #[error("has been flapping, and gets no new tasks for now")]
    Quarantined,
    #[error("does not meet `{0}`")]
    Constraint(Constraint),
    #[error("runs no task of {0}")]
    Without(ServiceName),
    #[error("runs {0}, which `apart_from` keeps it away from")]
    Beside(ServiceName),
    #[error("is at max_replicas_per_node ({0})")]
    Full(u32),
    #[error("has too little unreserved CPU")]
    Cpu,
    #[error("has too little unreserved memory")]
    Memory,
    #[error("has port {0} taken")]
    Port(u16),
    #[error("does not hold the slot's data")]
    AwayFromData,
    #[error("has another replica's copy")]
    OtherCopy,
    #[error("is the node being vacated")]
    Current,
    #[error("has no working container engine")]
    NoEngine,
    #[error("does not hold volume {0}")]
    Volume(String),
    #[error("cannot have volume {0} until that has been moved")]
    Moving(String),
    #[error("cannot have {0} until that has been restored from its backup")]
    Restoring(String),
    #[error("has an architecture that the image was not built for")]
    Architecture,
    #[error("cannot run the sidecar {0}, because of its data, constraints or image")]
    Sidecar(ServiceName),
}
