//! A node has come back with a task that was replaced meanwhile.

use super::{Draft, Topic};
use crate::{
    model::{EventKind, Role, Task, TaskState},
    policy::{Action, DuplicateQuestion, Hook, Question, Twin},
};

impl Draft<'_> {
    pub fn settle_duplicates(&mut self) {
        for original in
            self.tasks_where(|task| task.is(Role::Superseded) && self.report(task).is_some())
        {
            match self.primary(original.slot).cloned() {
                Some(replacement) if self.is_singleton(&replacement) => self.stop(original.id),
                Some(replacement) if self.is_comparable(&original, &replacement) => {
                    self.settle(&original, &replacement);
                }
                _ => {}
            }
        }
    }

    fn is_comparable(&self, original: &Task, replacement: &Task) -> bool {
        // An outdated original cannot take its slot back. It serves on until its replacement does.
        let stands_in = original.revision != replacement.revision
            && self.is_up(original)
            && !self.is_up(replacement);
        self.state(replacement) != TaskState::Unknown && !stands_in
    }

    fn settle(&mut self, original: &Task, replacement: &Task) {
        let healthy = [self.is_up(original), self.is_up(replacement)];
        let topic = Topic::Duplicate { task: original.id, healthy };
        let Some(answer) = self.ask(topic, |draft| draft.duplicate_question(original, replacement))
        else {
            return;
        };
        let outdated = original.revision != replacement.revision;
        let (action, promise) = match (answer.action, healthy) {
            (Action::KeepOriginal, _) if outdated => {
                (Action::KeepReplacement, Some("the original runs an outdated revision"))
            }
            (Action::KeepOriginal, [false, true]) => {
                (Action::KeepReplacement, Some("only the replacement is healthy"))
            }
            (Action::KeepReplacement, [true, false]) => {
                (Action::KeepOriginal, Some("only the original is healthy"))
            }
            (action, _) => (action, None),
        };
        promise.into_iter().for_each(|promise| self.overrule(promise));
        let reason = promise.unwrap_or(&answer.reason);
        self.event(
            EventKind::Task,
            format!("{} is back; {action}: {reason}", self.describe(original)),
        );
        match action {
            Action::KeepOriginal => {
                self.stop(replacement.id);
                self.edit(original.id).role = Role::Primary;
                self.settle_home(original);
            }
            Action::KeepBoth => self.keep_extra(original),
            _ => self.stop(original.id),
        }
    }

    /// One extra to a slot, or a flapping node would multiply them without bound.
    fn keep_extra(&mut self, task: &Task) {
        let earlier = self.tasks_in(task.slot).find(|other| other.is(Role::Extra)).cloned();
        match earlier {
            Some(earlier) if self.is_up(&earlier) && !self.is_up(task) => {
                return self.stop(task.id);
            }
            Some(earlier) => self.stop(earlier.id),
            None => {}
        }
        self.edit(task.id).role = Role::Extra;
    }

    fn duplicate_question(&self, original: &Task, replacement: &Task) -> Question {
        let twin = |task: &Task| Twin {
            node: self.node_facts(task),
            revision: task.revision,
            healthy: self.is_up(task),
            restarts: self.report(task).map_or(0, |report| report.restarts),
            created_at_ms: task.created_at.0,
        };
        Question::OnDuplicate(DuplicateQuestion {
            context: self.context(Hook::OnDuplicate),
            slot: original.slot,
            original: twin(original),
            replacement: twin(replacement),
            has_local_state: self.service.has_data(original.slot, original.revision),
            on_duplicate: self.service.settings.on_duplicate,
        })
    }
}
