//! Stopping a service for maintenance, and starting it again.

use super::{Effect, Rejection, Submission, Write};
use crate::{
    ids::ServiceId,
    model::{Course, EventKind, Phase, Service},
    policy::Hook,
};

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
    /// revision. Under `pace` or `judge`, an open rollout would first start the revision before.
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
