//! One deploy of a project, as a whole.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    ids::{Index, RevisionNo, ServiceId},
    time::Timestamp,
};

/// A release's number within its project, from 1.
pub type ReleaseNo = u32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Release {
    pub number: ReleaseNo,
    /// The index of its command, which is the id of its rollouts too.
    pub id: Index,
    pub at: Option<Timestamp>,
    pub actor: Option<String>,
    pub message: String,
    /// The services that it gave another revision.
    pub changes: BTreeMap<ServiceId, Transition>,
    /// The release that it went back to, if it is an undo.
    pub restores: Option<ReleaseNo>,
    pub is_atomic: bool,
    /// Describes the first of its rollouts that failed.
    pub failure: Option<String>,
    pub outcome: ReleaseOutcome,
}

/// How a release ended, once none of its rollouts is in progress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum ReleaseOutcome {
    #[default]
    Completed,
    Failed,
    /// It was atomic, and failed.
    RolledBack,
    /// A later release replaced one of its unfinished rollouts.
    Superseded,
}

/// `None` means that the service runs no revision.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transition {
    pub from: Option<RevisionNo>,
    pub to: Option<RevisionNo>,
}
