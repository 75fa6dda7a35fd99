//! Choosing the replicas that the primary counts, and completing each change of them.

use std::collections::BTreeSet;

use mesh_core::model::{CopyState, Member, QuorumChange, Replication};

use super::copies::Copies;

/// The primary must be sound.
pub fn adjust(copies: &Copies, new: &mut Replication) {
    let (waits, counted) = wanted(copies);
    if (waits, &counted) != (new.quorum.waits, &new.quorum.counted) {
        new.quorum.change_to(waits, counted);
        new.sequence += 1;
        return;
    }
    let applied = copies.confirmed(new.primary, CopyState::Primary);
    let has_reached = |offset| {
        let mut counted = copies.followers().filter(|it| counted.contains(&it.member));
        counted.any(|it| it.position.offset >= Some(offset))
    };
    match (new.quorum.change, applied.and_then(|it| it.position.offset)) {
        (Some(QuorumChange::Applying), Some(_)) if !waits => new.quorum.finish_change(),
        (Some(QuorumChange::Applying), Some(offset)) => {
            new.quorum.change = Some(QuorumChange::CatchingUp(offset));
        }
        (Some(QuorumChange::CatchingUp(offset)), _) if has_reached(offset) => {
            new.quorum.finish_change();
        }
        _ => {}
    }
}

/// Every counted replica must answer an election, so one that cannot is dropped. One that is only
/// restarting stays.
fn wanted(copies: &Copies) -> (bool, BTreeSet<Member>) {
    let Replication { primary, quorum, .. } = copies.replication;
    let followers = BTreeSet::from_iter(copies.followers().map(|it| it.member));
    // On the way down to one copy, commits stay protected until the first slot has taken over.
    if copies.wanted() == 1 && (*primary == 1 || followers.is_empty()) {
        return (false, BTreeSet::new());
    }
    let may_return = |member: &&Member| {
        copies.home(member.slot).is_some_and(|it| it.first_id() == member.node && !it.is_lost())
            && copies.of(member.slot).is_none_or(|it| !it.position.is_empty())
    };
    let stays = |member: &Member| {
        member.slot <= copies.wanted() && copies.home(member.slot).is_some_and(|it| !it.draining)
    };
    let mut counted = followers.clone();
    counted.extend(quorum.counted.iter().filter(may_return));
    if followers.iter().any(stays) {
        counted.retain(stays);
    }
    (quorum.waits || !counted.is_empty(), counted)
}
