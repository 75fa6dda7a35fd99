//! The consistency check: replicas that have applied the same log must have the same digest.

use std::collections::{BTreeMap, BTreeSet};

use crate::ids::{Digest, NodeId};

/// How one node's catalog compares with the voters'.
#[derive(Debug, PartialEq)]
pub enum Comparison {
    /// A majority has the same digest.
    Same,
    /// These nodes are a majority, and agree on a different digest.
    Outvoted(Vec<NodeId>),
    /// These nodes have a different digest, and no majority says which is right.
    Disputed(Vec<NodeId>),
    /// Too few voters answered, and none differs.
    Unknown,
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
