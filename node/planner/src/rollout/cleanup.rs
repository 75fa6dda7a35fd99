//! Asking the `cleanup` policy which old revisions to delete, once a rollout has ended.

use mesh_core::{
    ids::RevisionNo,
    model::{PlanEvent, Service},
    policy::{Action, CleanupQuestion, Context, Question, RevisionFacts, Topic},
};

use super::dependencies::awaits_release;
use crate::{Draft, Outbox, RolloutEdit};

pub fn delete_old_revisions(draft: &Draft, out: &mut Outbox) -> Option<RolloutEdit> {
    let (service, rollout) = (&draft.service, draft.rollout());
    // A task that is still stopping would protect its revision until the next rollout.
    let is_stopping =
        || !service.is_scheduled() && service.tasks.values().any(|it| draft.is_stopping(it));
    if rollout.is_active() || awaits_release(draft, out) || rollout.is_finished() || is_stopping() {
        return None;
    }
    let protected = service.protected_revisions();
    let old = || service.revisions.keys().rev().copied().filter(|it| *it != rollout.target);
    let action = |number| Some(draft.input.decisions.get(&Topic::Cleanup(number))?.answer.action);

    // Revisions that were never stable are asked about first. Those that are deleted then do not
    // count as newer revisions when the stable ones are asked about.
    let mut open = Vec::new();
    for stable in [false, true] {
        let is_deleted =
            |it| stable && !is_stable(service, it) && action(it) == Some(Action::Delete);
        let kept = (0..).zip(old().filter(|it| !is_deleted(*it)));
        open.extend(
            kept.filter(|(_, it)| is_stable(service, *it) == stable && !protected.contains(it)),
        );
        if open.iter().any(|(_, number)| action(*number).is_none()) {
            break;
        }
    }
    // One plan follows all the answers, so that no revision is asked about twice.
    let is_answered = open.iter().all(|(_, number)| action(*number).is_some());
    open.retain(|(_, number)| is_answered || action(*number).is_none());
    let mut deleted = Vec::new();
    for (newer, number) in open {
        let answer =
            out.ask(draft, Topic::Cleanup(number), |it| question(service, it, number, newer));
        if let Some(answer) = answer.filter(|it| it.action == Action::Delete) {
            out.event(PlanEvent::RevisionDeleted(number, answer.reason.as_str().into()));
            deleted.push(number);
        }
    }
    is_answered.then_some(RolloutEdit::CleanUp(deleted))
}

/// A scheduled revision that never ran counts too, so that its release can still be restored.
fn is_stable(service: &Service, number: RevisionNo) -> bool {
    service.revisions[&number].stable_at.is_some() || service.is_scheduled()
}

fn question(service: &Service, context: Context, revision: RevisionNo, newer: u32) -> Question {
    Question::Cleanup(CleanupQuestion {
        context,
        revision,
        stable: is_stable(service, revision),
        created_at_ms: service.revisions[&revision].created_at.0,
        newer,
        details: RevisionFacts::new(service, revision),
        current_revision: service.rollout.target,
        keep: service.settings.keep_revisions,
    })
}
