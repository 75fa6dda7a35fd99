//! Asking `elect` which of the safe copies becomes the primary, and recording that.

use std::time::Duration;

use mesh_core::{
    ids::mix,
    model::{AlertKind, Member, Origin, PlanEvent, Quorum, Replication, Stage},
    policy::{self, Context, ElectQuestion, ElectionCause, NodeFacts, Nominee, Question, Topic},
    time::millis,
};

use super::copies::{Copies, ReportedCopy};
use crate::Outbox;

/// For a `wait` that gives no `seconds`.
const DEFAULT_WAIT: Duration = Duration::from_secs(5);

/// `None` while the policy has not answered, or waits. A person who names a slot overrides it.
pub fn choose<'d>(
    copies: &Copies,
    new: &mut Replication,
    cause: ElectionCause,
    candidates: &[ReportedCopy<'d>],
    out: &mut Outbox,
) -> Option<ReportedCopy<'d>> {
    let find = |slot| candidates.iter().copied().find(|it| Some(it.member.slot) == slot);
    if let Some(copy) = new.pending_switchover().and_then(|it| find(it.to)) {
        return Some(copy);
    }
    if new.held_until.is_some_and(|until| !out.has_passed(until)) {
        return None;
    }
    let slots = mix(&Vec::from_iter(candidates.iter().map(|it| u64::from(it.member.slot))));
    let (draft, topic) = (copies.draft, Topic::Elect { sequence: new.sequence, slots });
    let answer = out.ask(draft, topic, |context| question(copies, context, cause, candidates))?;
    let chosen = find(answer.promoted());
    if chosen.is_none() {
        let delay = if answer.seconds > 0.0 { answer.delay() } else { DEFAULT_WAIT };
        out.wake_at(*new.held_until.insert(draft.now + delay));
    }
    chosen
}

fn question(
    copies: &Copies,
    context: Context,
    cause: ElectionCause,
    candidates: &[ReportedCopy],
) -> Question {
    let (draft, Replication { primary, timelines, stage, .. }) = (copies.draft, copies.replication);
    let nominee = |copy: &ReportedCopy| Nominee {
        slot: copy.member.slot,
        node: NodeFacts {
            name: copy.node.name().into(),
            labels: policy::labels(&copy.node.labels),
        },
        zone: copy.node.zone().map(String::from),
        tasks: draft.catalog.ledger().tasks_on(copy.node.id),
        draining: copy.node.draining,
        revision: copy.task.revision,
        term: timelines.rank(&copy.position).map_or(copy.position.term, |it| it.term),
        offset: copy.position.offset,
    };
    let since = if let Stage::Electing { since, .. } = stage { *since } else { draft.now };
    Question::Elect(ElectQuestion {
        context,
        cause,
        previous: *primary,
        previous_zone: copies.home(*primary).and_then(|it| it.zone()).map(String::from),
        without_primary_ms: millis(draft.now.since(since)),
        candidates: candidates.iter().map(nominee).collect(),
    })
}

/// Begins a term. With `may_lose`, the copies that turn out to have more than `copy` are set aside.
pub fn promote(
    copies: &Copies,
    new: &mut Replication,
    copy: &ReportedCopy,
    cause: ElectionCause,
    may_lose: bool,
    out: &mut Outbox,
) {
    let (old, slot) = (new.primary, copy.member.slot);
    let is_continued = new.timelines.elect(slot, &copy.position, may_lose);
    let (name, term) = (copies.describe(slot).into(), new.timelines.term());
    if slot == old {
        out.event(PlanEvent::Reelected(name, term));
    } else {
        let member = copies.home(old).map(|it| Member { slot: old, node: it.first_id() });
        new.quorum.swap_primary(member, slot);
        let event = PlanEvent::Elected(name, term, copies.describe(old).into(), cause);
        out.alert(AlertKind::Failover, event.clone());
        out.event(event);
    }
    if let Some(request) = new.switchover.as_mut().filter(|it| it.outcome.is_none()) {
        request.to.get_or_insert(slot);
    }
    let origin = match is_continued {
        true => Origin::Elected(copy.position.term),
        false if copy.position.is_empty() => Origin::Empty,
        false => Origin::Existing,
    };
    if !is_continued {
        // No other copy is part of the new history, so each will be cloned.
        new.quorum = Quorum::initial(new.quorum.waits);
    }
    new.primary = slot;
    new.enter(Stage::Promoting(origin));
}

pub fn refuse_switchover(new: &mut Replication, why: String) {
    if let Some(request) = &mut new.switchover {
        request.outcome.get_or_insert(Err(why));
    }
}

/// Call this while the primary serves.
pub fn complete_switchover(new: &mut Replication) {
    if let Some(request) = new.switchover.as_mut().filter(|it| it.to == Some(new.primary)) {
        request.outcome.get_or_insert(Ok(()));
    }
}
