//! Comparing copies of the catalog. Those that have applied the same log must be the same bytes.

use std::collections::{BTreeMap, BTreeSet};

use super::Catalog;
use crate::{
    codec,
    ids::{Digest, NodeId},
};

/// How one node's copy stands beside the voters'.
#[derive(Debug, PartialEq)]
pub enum Comparison {
    /// A majority has the same.
    Same,
    /// A majority, these nodes, agree on another.
    Outvoted(Vec<NodeId>),
    /// These nodes have another, and no majority says which is right.
    Disputed(Vec<NodeId>),
    /// Too few could say, and none differs.
    Unknown,
}

impl Catalog {
    /// It encodes the whole catalog.
    pub fn digest(&self) -> Digest {
        Digest::of(&codec::encode(self))
    }
}

/// `answers` has the digest of each voter that gave one, the asking node's too if it votes.
pub fn compare_digests(
    own: Digest,
    answers: &BTreeMap<NodeId, Digest>,
    voters: &BTreeSet<NodeId>,
) -> Comparison {
    let count = |digest: &Digest| answers.values().filter(|it| *it == digest).count();
    let nodes = |matches: &dyn Fn(&Digest) -> bool| -> Vec<_> {
        answers.iter().filter(|(_, it)| matches(it)).map(|(node, _)| *node).collect()
    };
    match answers.values().find(|digest| count(digest) * 2 > voters.len()) {
        Some(agreed) if *agreed == own => Comparison::Same,
        Some(agreed) => Comparison::Outvoted(nodes(&|it| it == agreed)),
        None if count(&own) == answers.len() => Comparison::Unknown,
        None => Comparison::Disputed(nodes(&|it| *it != own)),
    }
}
