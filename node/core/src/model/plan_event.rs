//! The events and alerts that a supervisor's plan carries, and their wording.

use super::{Text, event::events};
use crate::ids::RevisionNo;

events! {
    /// Each is about the plan's service, which is shown beside the message.
    PlanEvent {
        Rollout RollingBack(revision: RevisionNo, reason: Text) =>
            "rolling back to revision {revision}: {reason}";
        Service Removed => "removed";
    }
}
