//! Keeping a sidecar's tasks beside their main tasks.
//!
//! A task ends only after its main task has. While that is being replaced start-first, the slot's
//! candidate runs beside the replacement, so that neither is ever without its sidecar.

use super::Draft;
use crate::{
    catalog::Unfit,
    codec::Since,
    ids::{NodeId, TaskId},
    model::{Intent, Node, Role, Scale, Service, Task, TaskState},
};

impl<'a> Draft<'a> {
    pub fn follow_main_scale(&mut self) {
        let main = self
            .catalog
            .main_service(&self.service, self.service.target())
            .filter(|_| *self.service.settings.follows_scale);
        if let (Some(Scale::Replicas(wanted)), Scale::Replicas(own)) =
            (main.map(|it| it.scale), self.service.scale)
            && wanted != own
        {
            (self.service.scale, *self.changes.replicas) = (Scale::Replicas(wanted), Some(wanted));
        }
    }

    pub fn follow_main_tasks(&mut self) {
        let is_tied = |task: &Task| {
            task.main.is_some()
                && task.intent != Intent::Stop
                && !self.is_on_lost_node(task)
                // What it did to a network has to be done again to the next.
&& (self.state(task) != TaskState::Completed || self.service.template(task.revision).sidecar().is_some_and(|it| it.shares_network))
        };
        let (orphans, others): (Vec<_>, Vec<_>) =
            self.tasks_where(is_tied).into_iter().partition(|it| self.main_of(it).is_none());
        orphans.iter().for_each(|it| self.stop(it.id));
        for task in others.iter().filter(|it| it.is(Role::Primary)) {
            if let Some(successor) =
                self.successor_of_main(task).filter(|_| self.candidate(task.slot).is_none())
            {
                let new = self.new_task(task.slot, task.revision, Role::Candidate);
                self.put(Task { rollout: None, main: Since(Some(successor.id)), ..new });
            }
        }
        for task in others
            .iter()
            .filter(|it| self.is_beside_successor(it) && self.primary(it.slot).is_none())
            .cloned()
            .collect::<Vec<_>>()
        {
            self.promote(&task);
        }
    }

    fn main_service_of(&self, task: &Task) -> Option<&'a Service> {
        self.catalog.main_service(&self.service, self.service.template(task.revision))
    }

    /// The one that it has, or else would be given.
    pub fn main_of(&self, task: &Task) -> Option<&'a Task> {
        match *task.main {
            Some(id) => self.main_service_of(task)?.tasks.get(&id),
            None => self.catalog.main_task(
                &self.service,
                self.service.template(task.revision),
                task.slot,
            ),
        }
    }

    fn successor_of_main(&self, task: &Task) -> Option<&'a Task> {
        let main = self.main_of(task)?;
        let succeeds = |it: &&Task| {
            it.slot == main.slot
                && it.id != main.id
                && (it.is(Role::Candidate) || it.is(Role::Primary))
                && self.catalog.can_be_joined(it)
        };
        self.main_service_of(task)?
            .tasks
            .values()
            .find(succeeds)
            .filter(|_| !main.is(Role::Candidate))
    }

    /// Whether it is a candidate that takes over when its primary's main task has ended, and no sooner.
    pub fn is_beside_successor(&self, task: &Task) -> bool {
        task.is(Role::Candidate)
            && task.rollout.is_none()
            && task.main.is_some()
            && self.primary(task.slot).is_none_or(|it| it.main != task.main)
    }

    /// The task that it is to end with.
    pub fn tie_of(&self, task: &Task) -> Option<TaskId> {
        let sidecar = self.service.template(task.revision).sidecar()?;
        self.main_of(task).filter(|_| sidecar.shares_anything()).map(|it| it.id)
    }

    /// What it is a sidecar of, if that decides its node. Data comes first for one that shares nothing.
    pub fn followed_service(&self, task: &Task) -> Option<&str> {
        let sidecar = self.service.template(task.revision).sidecar()?;
        (sidecar.shares_anything() || self.service.pin(task.slot, task.revision).is_none())
            .then_some(&sidecar.of)
    }

    /// The node that it must run on, if there is only one.
    pub fn pin_of(&self, task: &Task) -> Option<NodeId> {
        let beside = self.followed_service(task).and_then(|_| self.main_of(task)?.node);
        beside.or_else(|| self.service.pin(task.slot, task.revision))
    }

    /// A task goes to no new node that would leave a sidecar of its behind.
    pub fn suits_sidecars(&self, node: &Node, task: &Task) -> Result<(), Unfit> {
        for other in self.service.bindings.keys().filter_map(|id| self.catalog.services.get(id)) {
            let template = other.target();
            let is_its = template
                .sidecar()
                .is_some_and(|it| it.shares_anything() && it.of == self.service.name.name);
            if !is_its
                || other.is_stopped()
                || other.removal.is_some()
                || other.scale == Scale::Global
            {
                continue;
            }
            let stays_elsewhere =
                other.pin(task.slot, other.rollout.target).is_some_and(|it| it != node.id);
            let can_run = template.placement.constraints.iter().all(|it| it.admits(node))
                && template.container().is_none_or(|it| it.image.runs_on(&node.profile.arch));
            if stays_elsewhere || !can_run {
                return Err(Unfit::Sidecar(other.name.clone()));
            }
        }
        Ok(())
    }
}
