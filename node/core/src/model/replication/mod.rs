//! A replicated service's record: which slot is the primary, and which copies hold its commits.
//!
//! The database copies its own data. This is what it needs from outside: an election, a fence and
//! an address. It outlives the service's tasks, because it describes their volumes.

mod copy;
mod quorum;
mod recipe;
mod timelines;

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

pub use self::{copy::*, quorum::*, recipe::*, timelines::*};
use crate::{
    ids::{Index, SlotNo},
    policy::ElectionCause,
    time::Timestamp,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replication {
    /// Grows whenever a copy has something new to do. A report names the number that it answers.
    pub sequence: u64,
    pub stage: Stage,
    /// During an election, the last one.
    pub primary: SlotNo,
    pub timelines: Timelines,
    pub quorum: Quorum,
    /// With which the replicas log in to the primary.
    pub password: String,
    /// Since when the primary has been reported as not serving.
    pub failing_since: Option<Timestamp>,
    /// Until when the `elect` policy has asked to wait.
    pub held_until: Option<Timestamp>,
    /// The latest `meshnode switchover`.
    pub switchover: Option<Switchover>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    /// Whatever the primary's volume holds is about to become the service's data.
    Founding {
        is_restore: bool,
    },
    /// No client or replica is sent to the primary until it confirms that it is one.
    Promoting(Origin),
    Serving {
        address: Option<SocketAddr>,
    },
    /// The primary stops taking writes, while the replicas go on receiving the last ones.
    HandingOver {
        address: Option<SocketAddr>,
        to: SlotNo,
        cause: ElectionCause,
        deadline: Timestamp,
    },
    /// Every copy is fenced, and reports its position.
    Electing {
        cause: ElectionCause,
        since: Timestamp,
    },
}

/// What a new primary's volume is expected to hold.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// Nothing. This is the only case in which a database is initialized.
    Empty,
    /// Data from before the service was replicated, or from a backup.
    Existing,
    /// The copy that was elected, which had this term.
    Elected(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switchover {
    pub id: Index,
    pub at: Timestamp,
    /// If the command named none, it is filled in once one is chosen.
    pub to: Option<SlotNo>,
    pub force: bool,
    /// The error says why it was refused.
    pub outcome: Option<Result<(), String>>,
}

impl Replication {
    pub fn new(is_synchronous: bool, password: String) -> Self {
        Self {
            sequence: 1,
            stage: Stage::Founding { is_restore: false },
            primary: 1,
            timelines: Timelines::new(is_synchronous),
            quorum: Quorum::default(),
            password,
            failing_since: None,
            held_until: None,
            switchover: None,
        }
    }

    pub fn enter(&mut self, stage: Stage) {
        (self.stage, self.sequence) = (stage, self.sequence + 1);
        (self.failing_since, self.held_until) = (None, None);
    }

    /// Starts over from the volume of `slot`. Every other copy is then set aside.
    pub fn restart_from(&mut self, slot: SlotNo) {
        (self.primary, self.quorum) = (slot, Quorum::default());
        self.enter(Stage::Founding { is_restore: true });
    }

    /// The slot that clients are sent to.
    pub fn serving(&self) -> Option<SlotNo> {
        matches!(self.stage, Stage::Serving { .. } | Stage::HandingOver { .. })
            .then_some(self.primary)
    }

    /// Whether `slot` may leave its volume behind, because it can be cloned again.
    pub fn is_expendable(&self, slot: SlotNo) -> bool {
        matches!(self.stage, Stage::Serving { .. })
            && self.failing_since.is_none()
            && slot != self.primary
            && self.quorum.counted.iter().all(|it| it.slot != slot)
    }

    /// Whether the first slot's volume is all that there is, so that it works without a recipe.
    pub fn is_single(&self) -> bool {
        let has_never_served = matches!(
            self.stage,
            Stage::Founding { .. } | Stage::Promoting(Origin::Empty | Origin::Existing)
        );
        self.primary == 1 && (has_never_served || !self.quorum.waits && self.quorum.is_settled())
    }

    /// The slots that may hold the only record of a commit.
    pub fn needed_slots(&self) -> impl Iterator<Item = SlotNo> {
        self.quorum.witnesses.iter().map(|it| it.slot).chain([self.primary])
    }

    pub fn pending_switchover(&self) -> Option<&Switchover> {
        self.switchover.as_ref().filter(|it| it.outcome.is_none())
    }
}
