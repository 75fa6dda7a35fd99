//! Which nodes vote.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    catalog::Catalog,
    ids::NodeId,
    model::{Node, Presence},
    time::Timestamp,
};

/// An even number tolerates no more failures than the odd one below it.
pub fn voters_for(members: usize) -> usize {
    match members {
        0..3 => 1,
        3..5 => 3,
        _ => 5,
    }
}

/// The number of voters: three instead of five if only that survives the loss of any one zone.
fn spreadable(members: &[&Node]) -> usize {
    let mut in_zone = BTreeMap::<_, usize>::new();
    members.iter().for_each(|node| *in_zone.entry(node.zone()).or_default() += 1);
    let five_fit = in_zone.values().map(|count| (*count).min(2)).sum::<usize>() >= 5;
    voters_for(members.len()).min(if in_zone.len() >= 3 && !five_fit { 3 } else { 5 })
}

/// Chooses the next voters. `caught_up` nodes answer the leader and hold all of its log.
pub fn choose_voters(
    catalog: &Catalog,
    current: &BTreeSet<NodeId>,
    caught_up: &BTreeSet<NodeId>,
    leader: NodeId,
    now: Timestamp,
) -> BTreeSet<NodeId> {
    // Lost nodes count, so that a loss alone never shrinks the set.
    let members: Vec<&Node> =
        catalog.nodes.values().map(|it| &**it).filter(|node| node.removal.is_none()).collect();
    let is_eligible = |node: &&Node| {
        let settled = !node.is_lost() && node.flaps.quarantined_until() <= now;
        current.contains(&node.id) || settled && caught_up.contains(&node.id)
    };
    let eligible: Vec<_> = members.iter().copied().filter(is_eligible).collect();
    let wanted = spreadable(&members);
    let size = wanted.min(voters_for(eligible.len()));

    let mut chosen = BTreeSet::new();
    let mut in_zone = BTreeMap::<_, usize>::new();
    for _ in 0..size {
        let rank = |node: &&&Node| {
            let is_behind = !caught_up.contains(&node.id);
            // It may be back in a moment, or be wiped. Meanwhile another node can vote instead.
            let is_stopped = node.presence == Presence::Away && is_behind;
            let (crowding, is_newcomer) = (in_zone.get(&node.zone()), !current.contains(&node.id));
            (
                node.is_lost(),
                is_stopped,
                crowding.copied(),
                is_newcomer,
                node.id != leader,
                is_behind,
                node.draining,
            )
        };
        let Some(best) = eligible.iter().filter(|it| !chosen.contains(&it.id)).min_by_key(rank)
        else {
            break;
        };
        chosen.insert(best.id);
        *in_zone.entry(best.zone()).or_default() += 1;
    }

    let shrinks_needlessly = size < wanted.min(current.len())
        && eligible.len() < wanted
        && members.iter().filter(|node| !node.is_lost()).count() >= wanted;
    let has_quorum = chosen.intersection(caught_up).count() * 2 > size;
    if shrinks_needlessly || !has_quorum { current.clone() } else { chosen }
}
