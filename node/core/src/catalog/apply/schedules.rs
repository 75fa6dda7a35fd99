//! What commands do to a scheduled service. The planner handles its ticks.

use super::Write;
use crate::{
    catalog::{Effect, Result, Submission, refuse},
    ids::ServiceId,
    model::{CatalogEvent, JobState, RUNS_KEPT, Service},
    time::Timestamp,
};

/// So that ticks from before the schedule took effect do not count as missed.
pub fn skip_ticks_until(service: &mut Service, now: Timestamp) {
    match service.is_scheduled() {
        true => service.job.handled_until = service.job.handled_until.max(now),
        false => *service.job = JobState::default(),
    }
}

pub fn record_runs(service: &mut Service, job: &JobState) {
    job.clone_into(&mut service.job);
    if let Some(oldest) = job.runs.first().filter(|_| job.runs.len() == RUNS_KEPT) {
        service.ended.retain(|it| it.created_at >= oldest.started_at);
    }
}

/// For a change of time zone, which changes the times of past ticks.
pub fn restart_all(write: &mut Write) {
    let now = write.now;
    write.edit_all(Service::is_scheduled, |it| skip_ticks_until(it, now));
}

/// The submission's `rollout` is the index that the run will record as its request.
pub fn trigger(write: &mut Write, id: ServiceId) -> Result<Submission> {
    let mut service = write.open_service(id)?;
    let name = service.name.clone();
    if !service.is_scheduled() {
        refuse!("{name} has no schedule; `meshnode run {name}` runs its command once");
    }
    if service.is_stopped() {
        refuse!("{name} is suspended, or was stopped by a rollback; resume or deploy it first");
    }
    let request = *service.job.queued.get_or_insert(write.catalog.index);
    write.event(Some(&name), CatalogEvent::Triggered);
    Ok(Submission { rollout: request, ..write.submit(service, Effect::Reconfigure, Vec::new()) })
}
