//! What becomes of old revisions when a rollout ends.

use super::{Draft, Topic};
use crate::{
    ids::RevisionNo,
    model::EventKind,
    policy::{Action, CleanupQuestion, Hook, Question, RevisionFacts},
};

impl Draft<'_> {
    pub fn clean_up(&mut self) {
        if !self.service.rollout.is_active() && self.awaits_release() {
            return;
        }
        let rollout = &self.service.rollout;
        // A task that is still stopping would keep its revision until the next rollout.
        if rollout.is_active()
            || rollout.cleaned
            || !self.service.is_scheduled()
                && self.service.tasks.values().any(|it| self.is_stopping(it))
        {
            return;
        }
        let protected = self.service.protected_revisions();
        let old =
            self.service.revisions.iter().rev().filter(|(number, _)| **number != rollout.target);
        let old: Vec<_> =
            old.map(|(number, _)| (*number, self.counts_as_stable(*number))).collect();
        let decision = |number| self.input.decisions.get(&Topic::Cleanup(number));
        let is_deleted =
            |number| decision(number).is_some_and(|it| it.answer.action == Action::Delete);

        // Those that were never stable come first. The ones that go are not counted against the rest.
        let mut open = Vec::new();
        for round in [false, true] {
            let left =
                old.iter().filter(|(number, stable)| *stable || !round || !is_deleted(*number));
            let due = (0..)
                .zip(left)
                .filter(|(_, (it, stable))| *stable == round && !protected.contains(it));
            open.extend(due.map(|(newer, (number, _))| (newer, *number)));
            if open.iter().any(|(_, number)| decision(*number).is_none()) {
                break;
            }
        }
        // One plan follows all the answers, so that no revision is asked about twice.
        let (answered, unanswered): (Vec<_>, Vec<_>) =
            open.into_iter().partition(|(_, number)| decision(*number).is_some());
        self.service.rollout.cleaned = unanswered.is_empty();
        for (newer, number) in if unanswered.is_empty() { answered } else { unanswered } {
            let answer =
                self.ask(Topic::Cleanup(number), |draft| draft.cleanup_question(number, newer));
            if let Some(answer) = answer.filter(|answer| answer.action == Action::Delete) {
                self.changes.deleted_revisions.push(number);
                self.event(
                    EventKind::Service,
                    format!("deleted revision {number}: {}", answer.reason),
                );
            }
        }
    }

    /// A job's revision may be replaced before its first run, and its release may be gone back to.
    fn counts_as_stable(&self, number: RevisionNo) -> bool {
        self.service.revisions[&number].stable_at.is_some() || self.service.is_scheduled()
    }

    fn cleanup_question(&self, number: RevisionNo, newer: u32) -> Question {
        let revision = &self.service.revisions[&number];
        Question::Cleanup(CleanupQuestion {
            context: self.context(Hook::Cleanup),
            revision: number,
            stable: self.counts_as_stable(number),
            created_at_ms: revision.created_at.0,
            newer,
            details: RevisionFacts::new(&self.service, number),
            current_revision: self.service.rollout.target,
            keep: self.service.settings.keep_revisions,
        })
    }
}
