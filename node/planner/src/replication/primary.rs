//! The first primary, and noticing that a primary has to be replaced.

use std::time::Duration;

use mesh_core::{
    model::{
        CopyState, Member, Origin, PlanEvent, Presence, Quorum, Replication, Stage, TaskState,
    },
    policy::ElectionCause,
};

use super::{choice, copies::Copies, election::ANSWER_TIMEOUT};
use crate::Outbox;

/// How long a primary gets to restart in place.
const RESTART_GRACE: Duration = Duration::from_secs(10);

pub fn found(copies: &Copies, new: &mut Replication, is_restore: bool) {
    let Some(copy) = copies.answer(new.primary) else { return };
    // Above the terms of any earlier service that had these volumes.
    let term = copies.draft.catalog.index.max(copy.position.term.max(new.timelines.term()) + 1);
    new.timelines.restart(new.primary, term);
    // A database that is already in use goes on taking writes while its first replica is cloned.
    let is_empty = copy.position.is_empty();
    new.quorum = Quorum::initial(copies.wanted() > 1 && (is_empty || is_restore));
    new.enter(Stage::Promoting(if is_empty { Origin::Empty } else { Origin::Existing }));
}

/// Records that the primary serves, or begins an election.
pub fn watch(copies: &Copies, new: &mut Replication, out: &mut Outbox) {
    if let Some(copy) = copies.confirmed(new.primary, CopyState::Primary) {
        let serving = Stage::Serving { address: copy.report.address };
        if new.stage != serving {
            choice::complete_switchover(new);
            return new.enter(serving);
        }
    }
    let is_unforced = new.pending_switchover().is_some_and(|it| !it.force);
    if is_unforced && new.stage == Stage::Promoting(Origin::Empty) {
        choice::refuse_switchover(new, "the first primary is still being initialized".into());
    }
    // A primary that does not work cannot hand over, so a switchover has to be an election.
    let request = new.pending_switchover().filter(|_| !copies.is_primary_sound());
    let request = request.filter(|it| new.serving().is_some() || it.to != Some(new.primary));
    let cause = match new.stage {
        _ if request.is_some_and(|it| out.has_passed(it.at + ANSWER_TIMEOUT)) => {
            Some(ElectionCause::Switchover)
        }
        // No other copy exists yet.
        Stage::Promoting(Origin::Empty | Origin::Existing) => None,
        _ => failure(copies, new, out),
    };
    if let Some(cause) = cause {
        out.event(PlanEvent::Electing(copies.describe(new.primary).into(), cause));
        new.enter(Stage::Electing { cause, since: copies.draft.now });
    }
}

fn failure(copies: &Copies, new: &mut Replication, out: &mut Outbox) -> Option<ElectionCause> {
    let (draft, primary) = (copies.draft, copies.of(new.primary));
    let is_serving = matches!(new.stage, Stage::Serving { .. });
    if copies.is_lost(new.primary) || has_shut_down(copies) {
        return Some(ElectionCause::Lost);
    }
    if copies.is_catalog_behind() {
        return Some(ElectionCause::Restarted);
    }
    match primary.map(|it| it.position.state) {
        Some(CopyState::Fenced | CopyState::Empty)
            if is_serving && !new.timelines.is_synchronous =>
        {
            return Some(ElectionCause::Restarted);
        }
        Some(CopyState::Empty) => return Some(ElectionCause::Unhealthy),
        _ => {}
    }
    let state = draft.primary(new.primary).map(|it| draft.state(it));
    // A task that is being replaced is expected back, and no report is no failure.
    if matches!(state, None | Some(TaskState::Unknown | TaskState::Preparing)) {
        return None;
    }
    // Restarting in place is all that can be done for a primary with no replica to take over.
    if copies.is_primary_sound() || !new.quorum.is_protected || new.quorum.witnesses.is_empty() {
        new.failing_since = None;
        return None;
    }
    let since = *new.failing_since.get_or_insert(draft.now);
    // An election that only the primary can win would interrupt its recovery, again and again.
    let can_answer = |it: &Member| {
        let copy = copies.of(it.slot).filter(|copy| copy.member == *it);
        !copies.is_lost(it.slot) && copy.is_some_and(|it| !it.position.is_empty())
    };
    let has_rival = !new.timelines.is_synchronous || new.quorum.witnesses.iter().all(can_answer);
    (has_rival && out.has_passed(since + RESTART_GRACE)).then_some(ElectionCause::Unhealthy)
}

/// A host that shuts down stops its daemon first, and then its tasks.
fn has_shut_down(copies: &Copies) -> bool {
    let Replication { primary, quorum, .. } = copies.replication;
    let has_no_primary = |slot| copies.confirmed(slot, CopyState::Waiting).is_some();
    copies.home(*primary).is_some_and(|it| it.presence == Presence::Away)
        && quorum.counted.iter().any(|it| has_no_primary(it.slot))
        && copies.followers().next().is_none()
}

impl Copies<'_> {
    /// Whether a copy has seen a later term, as it has after the catalog was restored.
    pub fn is_catalog_behind(&self) -> bool {
        let mut needed = self.replication.needed_slots().filter_map(|slot| self.of(slot));
        needed.any(|it| it.position.term > self.replication.timelines.term())
    }
}
