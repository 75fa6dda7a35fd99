//! What commands do to a scheduled service. Its ticks are the planner's.

use std::sync::Arc;

use super::{Effect, Rejection, Submission, Write};
use crate::{
    ids::ServiceId,
    model::{EventKind, JobState, RUNS_KEPT, Service},
    time::Timestamp,
};

impl Service {
    /// So that no tick from before a schedule was in force is made up for.
    pub(super) fn skip_ticks_until(&mut self, now: Timestamp) {
        *self.job = match self.is_scheduled() {
            true => {
                JobState { handled_until: self.job.handled_until.max(now), ..self.job.0.clone() }
            }
            false => JobState::default(),
        };
    }

    pub(super) fn record_job(&mut self, job: &JobState) {
        job.clone_into(&mut self.job);
        if let Some(oldest) = job.runs.first().filter(|_| job.runs.len() == RUNS_KEPT) {
            self.ended.retain(|it| it.created_at >= oldest.started_at);
        }
    }
}

impl Write {
    /// In another time zone, the past has other ticks.
    pub(super) fn restart_schedules(&mut self) {
        let scheduled = self.catalog.services.values().filter(|it| it.is_scheduled());
        for mut service in Vec::from_iter(scheduled.cloned()).into_iter().map(Arc::unwrap_or_clone)
        {
            service.skip_ticks_until(self.now);
            self.put(service);
        }
    }

    /// Its submission has the index that the run will name as its request.
    pub(super) fn trigger(&mut self, id: ServiceId) -> Result<Submission, Rejection> {
        let mut service = self.open_service(id)?;
        let name = service.name.clone();
        if !service.is_scheduled() {
            return Err(Rejection::Refused(format!(
                "{name} has no schedule; `meshnode run {name}` runs its command once"
            )));
        }
        if service.is_stopped() {
            return Err(Rejection::Refused(format!(
                "{name} is suspended or was taken back; resume or deploy it first"
            )));
        }
        let request = *service.job.queued.get_or_insert(self.catalog.index);
        self.event(EventKind::Service, Some(&name), self.by_actor("triggered"));
        Ok(Submission { rollout: request, ..self.submit(service, Effect::Reconfigure, Vec::new()) })
    }
}
