//! Moving the primary role in order, with no commit lost.

use std::time::Duration;

use mesh_core::{
    catalog::state,
    model::{Intent, PlanEvent, Presence, Replication, Stage, TaskState},
    policy::ElectionCause,
};

use super::{
    choice,
    copies::{Copies, ReportedCopy},
    election::ANSWER_TIMEOUT,
};
use crate::Outbox;

/// The primary goes on serving for most of this, while it writes a checkpoint.
const FENCE_TIMEOUT: Duration = Duration::from_secs(120);
/// Writes are held meanwhile.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

/// The primary must be sound.
pub fn begin(copies: &Copies, new: &mut Replication, out: &mut Outbox) {
    choice::complete_switchover(new);
    let request = new.pending_switchover().cloned();
    let cause = request.as_ref().map(|_| ElectionCause::Switchover).or_else(|| cause(copies));
    let (Some(cause), Stage::Serving { address }) = (cause, new.stage) else { return };
    let to = request.as_ref().and_then(|it| it.to);
    let mut successors = successors(copies);
    successors.retain(|it| to.is_none_or(|to| to == it.member.slot));
    if successors.is_empty() {
        // A supervisor that has just taken over has no reports yet.
        if request.is_some_and(|it| out.has_passed(it.at + ANSWER_TIMEOUT)) {
            let subject = to.map_or("no replica is".into(), |it| copies.describe(it) + " is not");
            let why = format!("{subject} keeping up on a node that is in service");
            choice::refuse_switchover(new, why);
        }
    } else if let Some(copy) = choice::choose(copies, new, cause, &successors, out) {
        let (to, deadline) = (copy.member.slot, copies.draft.now + FENCE_TIMEOUT);
        new.enter(Stage::HandingOver { address, to, cause, deadline });
    }
}

/// Why the primary's task is about to be stopped, if it is.
fn cause(copies: &Copies) -> Option<ElectionCause> {
    let (draft, primary) = (copies.draft, copies.of(copies.replication.primary)?);
    let (slot, mut moves) = (primary.member.slot, draft.catalog.moves.iter());
    let is_moving = moves.any(|it| {
        it.is_under_way()
            && it.restore.is_none()
            && state::mounts_any(draft.template(primary.task), slot, primary.node, &it.volumes)
    });
    let is_replaced = draft
        .candidate(slot)
        .is_some_and(|it| it.intent == Intent::Prepare && draft.state(it) == TaskState::Ready);
    match () {
        () if slot > copies.wanted() => Some(ElectionCause::Scale),
        () if primary.node.draining || is_moving => Some(ElectionCause::Drain),
        () => is_replaced.then_some(ElectionCause::Update),
    }
}

/// The replicas that could take over, and would not have to hand over again soon.
pub fn successors<'d>(copies: &Copies<'d>) -> Vec<ReportedCopy<'d>> {
    let draft = copies.draft;
    let mut able = Vec::from_iter(copies.followers().filter(|it| {
        it.member.slot <= copies.wanted()
            && it.node.presence == Presence::Alive
            && !it.node.draining
            && draft.state(it.task) == TaskState::Running
            && draft.candidate(it.member.slot).is_none()
    }));
    let next = draft.candidate(copies.replication.primary).map(|it| it.revision);
    if able.iter().any(|it| Some(it.task.revision) == next) {
        able.retain(|it| Some(it.task.revision) == next);
    }
    able
}

pub fn follow(copies: &Copies, new: &mut Replication, out: &mut Outbox) {
    let Stage::HandingOver { to, cause, deadline, .. } = &mut new.stage else { return };
    let (now, to, cause) = (copies.draft.now, *to, *cause);
    let end = copies.answer(new.primary).map(|it| it.position.offset);
    if end.is_some() {
        *deadline = (*deadline).min(now + CATCH_UP_TIMEOUT);
    }
    // The old primary writes nothing more, so a replica that has all of its log needs no fence.
    let has_all = |it: &ReportedCopy| {
        !it.position.is_empty()
            && new.timelines.is_current(it.position.term)
            && end.flatten().is_some_and(|end| it.position.offset >= Some(end))
    };
    let has_failed = end == Some(None) || copies.is_lost(new.primary) || copies.is_lost(to);
    if let Some(copy) = copies.of(to).filter(has_all) {
        choice::promote(copies, new, &copy, cause, false, out);
    } else if has_failed || out.has_passed(*deadline) {
        out.event(PlanEvent::HandoverFailed(copies.describe(to).into()));
        let why = format!("{} did not receive the rest of the log in time", copies.describe(to));
        choice::refuse_switchover(new, why);
        new.enter(Stage::Electing { cause, since: now });
    }
}
