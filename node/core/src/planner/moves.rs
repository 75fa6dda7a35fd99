//! Moving slots off drained nodes and dead engines, and evening them out on request.

use super::{Draft, UnfitNodes, Waiting, placement::Where};
use crate::{
    ids::{NodeId, TaskId},
    model::{EventKind, Intent, Role, Scale, Task},
};

impl Draft<'_> {
    /// Their slots get new tasks as usual, which fit nowhere until the move has ended.
    pub fn stop_for_volume_move(&mut self) {
        for task in self.tasks_where(|it| {
            it.end.is_none()
                && it.intent != Intent::Stop
                && self.catalog.has_frozen_volume(&self.service, it)
        }) {
            self.stop(task.id);
        }
    }

    /// Where the built-in placement would move each of `node`'s tasks that are to move.
    pub fn preview_moves(&mut self, node: NodeId) -> Vec<(TaskId, Result<NodeId, UnfitNodes>)> {
        let (mut placer, mut moves) = (self.placer(), Vec::new());
        for task in self.tasks_where(|task| task.node == Some(node) && self.is_movable(task)) {
            let twin = self.twin(&task);
            let placed = self.choose_node(&mut placer, &twin, true, Where::Elsewhere);
            placed.iter().for_each(|it| self.place(&mut placer, it.clone()));
            moves.push((task.id, placed.map(|it| it.node.unwrap_or(node))));
        }
        moves
    }

    pub fn move_tasks(&mut self) {
        let drained = self.tasks_where(|task| {
            self.is_being_drained(task)
                && self.is_movable(task)
                && !self.awaits_candidates_exit(task)
        });
        let twins = drained.iter().map(|task| self.twin(task)).collect();
        self.place_all(twins, Where::Elsewhere);
        for task in self.tasks_where(|task| task.is(Role::Extra) && self.is_being_drained(task)) {
            if self.primary(task.slot).is_some_and(|primary| self.is_up(primary)) {
                self.stop(task.id);
            }
        }
        let moving = self.tasks_where(|task| task.is(Role::Candidate) && task.rollout.is_none());
        for task in &moving {
            self.watch_move(task);
        }
        let stopping = self.service.tasks.values().any(|task| self.is_stopping(task));
        if self.service.rebalancing
            && moving.is_empty()
            && !stopping
            && !self.service.rollout.is_active()
        {
            self.service.rebalancing = self.start_one_improving_move();
        }
    }

    pub fn is_being_drained(&self, task: &Task) -> bool {
        let needs_engine = self.service.template(task.revision).container().is_some();
        let node = self.node_of(task).filter(|node| !node.is_lost());
        node.is_some_and(|node| node.draining || needs_engine && !node.has_engine)
    }

    pub fn is_movable(&self, task: &Task) -> bool {
        let settled = self.candidate(task.slot).is_none() && !self.is_on_lost_node(task);
        // A one-shot is left to finish, as a second copy would do its work twice.
        let is_one_shot = (self.service.settings.must_complete || self.service.is_scheduled())
            && task.intent == Intent::Run;
        let placed = task.node.is_some() && task.end.is_none() && !is_one_shot;
        // A sidecar goes where its main task does.
        let is_tied = self.service.scale == Scale::Global || task.main.is_some();
        task.is(Role::Primary) && placed && settled && !is_tied
    }

    /// The same revision on another node, and no rollout's business.
    pub fn twin(&mut self, task: &Task) -> Task {
        Task { rollout: None, ..self.new_task(task.slot, task.revision, Role::Candidate) }
    }

    fn watch_move(&mut self, task: &Task) {
        let slot = self.service.slot_name(task.slot);
        match super::tasks::trouble(&self.service, task, self.report(task), self.now) {
            // It keeps its place, or the same failure would be repeated without end.
            Some(problem) => {
                if std::mem::take(&mut self.service.rebalancing) {
                    self.event(
                        EventKind::Service,
                        format!("rebalancing stopped: the new {slot} {problem}"),
                    );
                }
                self.wait(Waiting::FailedMove { slot, problem });
            }
            None => self.wait(self.awaited_health(task)),
        }
    }

    /// Placement prefers a slot's present node among equals, so any other choice is a gain.
    fn start_one_improving_move(&mut self) -> bool {
        let mut placer = self.placer();
        let mut tasks = self.tasks_where(|task| self.is_movable(task));
        // From the fullest node first, so that no slot moves twice.
        let on_same_node =
            |task: &Task| tasks.iter().filter(|other| other.node == task.node).count();
        let crowding: std::collections::BTreeMap<_, _> =
            tasks.iter().map(|task| (task.node, on_same_node(task))).collect();
        tasks.sort_by_key(|task| std::cmp::Reverse((crowding[&task.node], task.slot)));
        for task in tasks {
            let twin = self.twin(&task);
            let best = self.choose_node(&mut placer, &twin, false, Where::Anywhere);
            if best.is_ok_and(|best| best.node != task.node)
                && let Ok(placed) = self.choose_node(&mut placer, &twin, true, Where::Elsewhere)
            {
                self.place(&mut placer, placed);
                return true;
            }
        }
        false
    }
}
