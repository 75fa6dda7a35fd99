//! Giving slots a new task outside any rollout: for a slot's restart, and for a secret that changes
//! while a rollout is halted.

use std::collections::BTreeMap;

use super::{Draft, Waiting};
use crate::{
    ids::{RevisionNo, SlotNo},
    model::{Intent, Phase, Role, Task},
};

impl Draft<'_> {
    pub fn replace_slots(&mut self) {
        let (slots, is_rolling) =
            (&self.service.slots, self.service.rollout.phase == Phase::Running);
        self.service.replacements.retain(|slot, _| !is_rolling && slots.contains_key(slot));
        for slot in Vec::from_iter(self.service.replacements.keys().copied()) {
            match self.candidate(slot).filter(|it| it.rollout.is_some()) {
                Some(failed) if self.has_failed_in_rollout(failed) => self.stop(failed.id),
                Some(new) if new.intent == Intent::Run && self.awaits_judge() => {
                    self.wait(Waiting::JudgedSlot { slot: self.service.slot_name(slot) })
                }
                _ => {}
            }
        }
        let mut by_revision = BTreeMap::<_, Vec<_>>::new();
        for (slot, revision) in &*self.service.replacements {
            by_revision.entry(*revision).or_default().push(*slot);
        }
        for (revision, slots) in by_revision {
            for slot in self.next_to_replace(revision, slots) {
                let task = self.new_task(slot, revision, Role::Candidate);
                self.put(Task { rollout: None, ..task });
            }
        }
    }

    /// Broken slots go at once. The others go one at a time, and only while `revision` works.
    fn next_to_replace(&self, revision: RevisionNo, slots: Vec<SlotNo>) -> Vec<SlotNo> {
        let is_new = |slot: &SlotNo| self.service.slots[slot] != revision;
        let is_under_way = |task: &Task| {
            task.revision == revision
                && (task.is(Role::Candidate)
                    || task.is(Role::Primary) && !self.is_up(task) && !self.is_on_lost_node(task))
        };
        let must_wait = slots.iter().any(is_new) && self.service.tasks.values().any(is_under_way);
        let is_in_reach = |slot| self.primary(slot).is_some_and(|it| !self.is_on_lost_node(it));
        let free =
            slots.into_iter().filter(|slot| self.candidate(*slot).is_none() && is_in_reach(*slot));
        let (sound, broken): (Vec<_>, Vec<_>) = free.partition(|slot| self.is_sound(*slot));
        if must_wait || !broken.is_empty() { broken } else { sound.into_iter().take(1).collect() }
    }

    /// `task` has just taken its slot over.
    pub fn note_replaced(&mut self, task: &Task) {
        if self.service.replacements.get(&task.slot) != Some(&task.revision) {
            return;
        }
        self.service.replacements.remove(&task.slot);
        // It stands in for the stable revision, so a rollback must not bring the old secret back.
        let before = self.input.service.slots.get(&task.slot).copied();
        if before
            .is_some_and(|it| it != task.revision && Some(it) == self.service.newest_stable(None))
            && self.service.slots.values().all(|it| Some(*it) != before)
        {
            self.mark_stable(task.revision);
        }
    }
}
