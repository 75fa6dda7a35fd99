//! Why a replicated service is waiting. Each message completes "waiting for …".

use mesh_core::{
    ids::ServiceName,
    model::{Replication, Stage},
    time::Timestamp,
};

use super::{copies::Copies, election};
use crate::{Outbox, Waiting};

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ReplicationWait {
    #[error("{0} to become the primary")]
    Promotion(String),
    #[error("{from} to hand over to {to}")]
    Handover { from: String, to: String },
    #[error("{0}, as the elect policy asked")]
    Hold(Timestamp),
    #[error("a safe failover: {0}")]
    SafeCandidate(String),
    #[error(
        "a replica that keeps up, as no commit is acknowledged without one; to do without that \
         protection, run `meshnode scale {0}=1`"
    )]
    Replica(ServiceName),
    #[error("a replica to catch up, as no commit is acknowledged without one")]
    FirstReplica,
    #[error("a replica to confirm that it has every commit")]
    CatchUp,
}

impl ReplicationWait {
    /// Whether it ends within moments, and may free a slot that is pinned to its node.
    pub fn is_brief(&self) -> bool {
        matches!(
            self,
            Self::Promotion(_) | Self::Handover { .. } | Self::FirstReplica | Self::CatchUp
        )
    }
}

pub fn report(copies: &Copies, out: &mut Outbox) {
    let Replication { stage, primary, quorum, timelines, held_until, .. } = copies.replication;
    let (draft, has_follower) = (copies.draft, copies.followers().next().is_some());
    let wait = match (*stage, held_until.filter(|it| *it > draft.now)) {
        _ if draft.service.slots.is_empty() => return,
        (_, Some(until)) => ReplicationWait::Hold(until),
        (Stage::Founding { .. } | Stage::Promoting(_), _) => {
            ReplicationWait::Promotion(copies.describe(*primary))
        }
        (Stage::HandingOver { to, deadline, .. }, _) => {
            out.wake_at(deadline);
            ReplicationWait::Handover { from: copies.describe(*primary), to: copies.describe(to) }
        }
        (Stage::Electing { .. }, _) if election::has_safe_candidate(copies) => return,
        (Stage::Electing { .. }, _) => {
            ReplicationWait::SafeCandidate(election::explain(copies, None))
        }
        _ if has_follower && !quorum.is_settled() => ReplicationWait::CatchUp,
        _ if has_follower || !quorum.waits || !timelines.is_synchronous => return,
        _ if copies.all().any(|it| it.member.slot != *primary) => ReplicationWait::FirstReplica,
        _ => ReplicationWait::Replica(draft.service.name.clone()),
    };
    out.wait_first(Waiting::Replication(wait));
}
