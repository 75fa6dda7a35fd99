//! The replicated record of intent, and the deterministic state machine that changes it.
//!
//! | Module | Holds | May change | Imports |
//! |---|---|---|---|
//! | [`state`] | Records, indexes, and the queries that `apply` uses | With a new level | |
//! | `command` | What can be proposed | With a new level | `state` |
//! | `apply` | Command to state | With a new level | `state`, `command` |
//! | [`view`] | Read-only answers | In any version | `state`, `command` |
//! | [`check`] | May this command be proposed? | In any version | All the others |
//!
//! The record and command types are exported from here. Functions are imported from their modules.

mod apply;
pub mod check;
mod command;
pub mod state;
pub mod view;

pub use apply::refuse_older_nodes;
pub use command::*;
pub use state::{
    Account, Addresses, Alert, AlertCause, Asked, Authority, BackupFailure, BackupKey,
    BackupRecord, BackupTarget, Backups, Catalog, Certificates, Claim, Claims, Content, DnsState,
    Domain, Effect, Expiry, Fact, FactKey, Failover, Grouping, Holder, HostCertificate, Issued,
    KeyPair, Lifetime, Location, MAX_DOMAINS, MeshPolicy, MovePlan, MoveState, NodeCapacity,
    NodeIndex, Offer, OfferedCopy, OrderFault, Outage, Policies, PolicyModule, Receipt,
    RecordedProblem, RecordedProblems, Rejection, Releases, Restore, RestoreItem, Result,
    StandbySet, StandbyStage, Subject, Submission, Subnet, Unfit, UsableCopy, Verdict,
    Verification, Volume, VolumeCopy, VolumeGroup, VolumeMove, Volumes, Webhook, Webhooks,
};
pub(crate) use state::{refuse, reject};
