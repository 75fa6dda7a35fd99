//! Which replicas may acknowledge a commit, and which must answer before a failover is safe.
//!
//! The two sets differ while membership changes, as in Raft's joint consensus. A replica stops
//! being a witness only once another has everything that it may have acknowledged.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize};

use crate::ids::{NodeId, SlotNo};

/// A slot's copy on one node. A task that is left on another node never passes for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Member {
    pub slot: SlotNo,
    /// The node's first id, which a host keeps when it joins again with its data.
    pub node: NodeId,
}

/// The name by which the primary knows it.
impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "slot{}_{}", self.slot, self.node)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Quorum {
    /// A commit waits for one of `counted`, even while that is empty.
    pub waits: bool,
    pub counted: BTreeSet<Member>,
    /// Includes `counted`.
    pub witnesses: BTreeSet<Member>,
    /// Every acknowledged commit is on a witness. Otherwise only the primary is sure to have it.
    pub is_protected: bool,
    pub change: Option<QuorumChange>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum QuorumChange {
    /// The primary may still count the earlier replicas.
    Applying,
    /// Whatever it acknowledged before the change ends at this offset.
    CatchingUp(u64),
}

impl Quorum {
    /// For data that no client has written to yet.
    pub fn initial(waits: bool) -> Self {
        Self { waits, is_protected: waits, ..Self::default() }
    }

    pub fn is_settled(&self) -> bool {
        self.change.is_none()
    }

    pub fn change_to(&mut self, waits: bool, counted: BTreeSet<Member>) {
        self.witnesses.extend(&counted);
        self.is_protected &= waits;
        (self.waits, self.counted, self.change) = (waits, counted, Some(QuorumChange::Applying));
    }

    pub fn finish_change(&mut self) {
        self.witnesses.clone_from(&self.counted);
        (self.is_protected, self.change) = (self.waits, None);
    }

    /// The slot `new` replaces the primary `old`, which had every acknowledged commit.
    pub fn swap_primary(&mut self, old: Option<Member>, new: SlotNo) {
        self.witnesses.retain(|it| it.slot != new);
        self.is_protected &= old.is_some();
        let others = self.counted.iter().copied().filter(|it| it.slot != new);
        self.change_to(self.waits, others.chain(old.filter(|_| self.waits)).collect());
    }
}
