//! Stopping a service for maintenance, and starting it again.

use super::{Effect, Rejection, Submission, Write};
use crate::{
    ids::ServiceId,
    model::{Course, EventKind, Phase, Scale, Service},
    policy::Hook,
};

impl Service {
    /// Whether its update had begun, and not proved itself, when the service lost all its slots. It
    /// goes on once there are some again: ending it would let them all start on the new revision.
    pub fn has_interrupted_update(&self) -> bool {
        let (rollout, steps) = (&self.rollout, &self.rollout.steps);
        rollout.phase == Phase::Running
            && self.slots.is_empty()
            && (self.is_stopped() || matches!(self.scale, Scale::Replicas(0) | Scale::Global))
            && (steps.taken > 0 || steps.hold_until.is_some())
            && self.has_unproven_update()
    }
}

impl Write {
    pub(super) fn suspend(
        &mut self,
        id: ServiceId,
        is_suspended: bool,
    ) -> Result<Submission, Rejection> {
        let mut service = self.open_service(id)?;
        if std::mem::replace(&mut *service.is_suspended, is_suspended) == is_suspended {
            return Ok(service.submission(Effect::Nothing, Vec::new()));
        }
        self.event(
            EventKind::Service,
            Some(&service.name),
            self.by_actor(if is_suspended { "suspended" } else { "resumed" }),
        );
        service.skip_ticks_until(self.now);
        if is_suspended || !self.needs_trial(&service) {
            return Ok(self.submit(service, Effect::Reconfigure, Vec::new()));
        }
        (service.rollout.phase, service.rollout.cleaned) = (Phase::Running, false);
        Ok(self.submit(service, Effect::Retry, Vec::new()))
    }

    /// Whether it was updated while it had no task, so that `on-failure` has yet to watch the new
    /// revision. Under `pace`, an open rollout would first start the revision before. Under `judge`,
    /// the planner opens it again.
    fn needs_trial(&self, service: &Service) -> bool {
        let rollout = &service.rollout;
        (rollout.course, rollout.phase) == (Course::Update, Phase::Completed)
            && !service.is_scheduled()
            && service.revisions[&rollout.target].stable_at.is_none()
            && ![Hook::Pace, Hook::Judge]
                .into_iter()
                .any(|it| self.catalog.policies.is_chosen(service, it))
    }
}
