//! An operator's commands to one service: `scale`, `suspend`, `trigger`, `rollout` and `rebalance`.

use super::{Write, atomic, ports, replication, revisions};
use crate::{
    catalog::{
        Catalog, Effect, ExpectedRollout, Rejection, Result, ServiceCommand, Submission, refuse,
        reject, state,
    },
    codec::Feature,
    ids::{RevisionNo, ServiceId, SlotNo},
    model::{CatalogEvent, Course, Judgement, Phase, Scale, Service, Sleep},
    policy::Hook,
    text,
};

pub fn scale(write: &mut Write, id: ServiceId, count: u32) -> Result<Submission> {
    let mut service = write.open_service(id)?;
    let (from, to) = (service.scale, Scale::Replicas(count));
    if from == Scale::Global {
        refuse!("{} is global, so it has one task on each node", service.name);
    }
    if let Some(sidecar) = service.target().sidecar().filter(|_| *service.settings.follows_scale) {
        let (name, main) = (&service.name, &sidecar.of);
        refuse!("{name} is a sidecar of {main}, and follows its scale; scale that service instead");
    }
    if from == to {
        return Ok(service.submission(Effect::Nothing, Vec::new()));
    }
    service.scale = to;
    revisions::check_scale(&service)?;
    let change = revisions::describe_scaling(from, to);
    write.event(Some(&service.name), CatalogEvent::Scaled(from, to));
    Ok(write.submit(service, Effect::Reconfigure, vec![change]))
}

pub fn change(write: &mut Write, id: ServiceId, command: &ServiceCommand) -> Result<Submission> {
    let mut service = write.open_service(id)?;
    write.options.expected.map_or(Ok(()), |it| it.check(&service))?;
    let effect = match command {
        ServiceCommand::Promote(()) => promote(write, &mut service)?,
        ServiceCommand::Approve(()) => approve(write, &mut service)?,
        ServiceCommand::Pause => pause(write, &mut service)?,
        ServiceCommand::Resume => resume(write, &mut service)?,
        ServiceCommand::Cancel => cancel(write, &mut service)?,
        ServiceCommand::Undo { to } => undo(write, &mut service, *to)?,
        ServiceCommand::Restart => {
            atomic::check_not_provisional(&service)?;
            let template = revisions::with_wanted_secrets(write, &service, service.rollout.target)?;
            let revision = revisions::add(write, &mut service, template);
            revisions::roll_forward(write, &mut service, revision);
            Effect::Update
        }
        ServiceCommand::RestartSlot(slot) => restart_slot(write, &mut service, *slot)?,
        ServiceCommand::Switchover { to, force } => {
            let id = replication::request_switchover(write, &mut service, *to, *force)?;
            return Ok(Submission {
                rollout: id,
                ..write.submit(service, Effect::Reconfigure, Vec::new())
            });
        }
        ServiceCommand::Rebalance => {
            service.rebalancing = true;
            *service.rebalanced_at = write.catalog.has(Feature::TeamPolicies).then_some(write.now);
            Effect::Reconfigure
        }
    };
    let submission = write.submit(service, effect, Vec::new());
    if effect == Effect::Update {
        let catalog = &write.catalog;
        ports::refuse_clashes(catalog, &catalog.services[&id], &[id].into(), |_| false)?;
    }
    Ok(submission)
}

impl ExpectedRollout {
    pub fn check(self, service: &Service) -> Result<()> {
        let rollout = &service.rollout;
        if self.id == rollout.id && self.target.is_none_or(|it| it == rollout.target) {
            return Ok(());
        }
        Err(Rejection::Refused(format!(
            "the rollout of {} has changed: that of revision {} is now {}. Nothing was done; look \
             at it again",
            service.name,
            rollout.submitted,
            rollout.state()
        )))
    }
}

fn restart_slot(write: &mut Write, service: &mut Service, slot: SlotNo) -> Result<Effect> {
    let (name, slot_name) = (service.name.clone(), service.slot_name(slot));
    let no_slot =
        || Rejection::NotFound(format!("{name} has no slot {slot}; `meshnode ps` lists them"));
    let revision = *service.slots.get(&slot).ok_or_else(no_slot)?;
    if service.is_scheduled() {
        refuse!("{name} is scheduled; `meshnode trigger {name}` runs it again");
    }
    if service.rollout.phase() == Phase::Running {
        refuse!("{name} is being rolled out; wait for that, or pause it");
    }
    if write.options.takes_current_secrets {
        reject!(Invalid, "--current-secrets creates a new revision, so restart the whole service");
    }
    service.replacements.entry(slot).or_insert(revision);
    write.event(Some(&name), CatalogEvent::SlotRestarting(slot_name.into()));
    Ok(Effect::Reconfigure)
}

fn pause(write: &mut Write, service: &mut Service) -> Result<Effect> {
    match service.rollout.phase() {
        Phase::Paused => return Ok(Effect::Nothing),
        Phase::Running => {
            let keeps_reason = write.catalog.has(Feature::RolloutControl);
            service.rollout.pause("paused by an operator".into(), keeps_reason);
        }
        _ => return Err(nothing_to("pause", service)),
    }
    write.event(Some(&service.name), CatalogEvent::Paused);
    Ok(Effect::Reconfigure)
}

fn promote(write: &mut Write, service: &mut Service) -> Result<Effect> {
    let name = service.name.clone();
    if !service.rollout.is_active() || service.rollout.goes_back() {
        return Err(nothing_to("promote", service));
    }
    if !state::is_judged(&write.catalog, service) {
        refuse!(
            "the rollout of {name} has no judge to wait for; `meshnode why {name}` says what it \
             waits for"
        );
    }
    let rollout = &mut service.rollout;
    if rollout.judgement == Judgement::Passed && rollout.is_promoted {
        return Ok(Effect::Nothing);
    }
    (rollout.judgement, rollout.is_promoted) = (Judgement::Passed, true);
    write.event(Some(&name), CatalogEvent::Promoted(rollout.target));
    Ok(Effect::Reconfigure)
}

fn approve(write: &mut Write, service: &mut Service) -> Result<Effect> {
    const MAX_APPROVALS: usize = 64;
    if !service.rollout.is_active() || service.rollout.goes_back() {
        return Err(nothing_to("approve", service));
    }
    let (rollout, actor) = (&mut service.rollout, write.actor.clone().unwrap_or_default());
    if rollout.approvals.contains(&actor) {
        return Ok(Effect::Nothing);
    }
    if rollout.approvals.len() >= MAX_APPROVALS {
        refuse!("the rollout of {} has {MAX_APPROVALS} approvals already", service.name);
    }
    rollout.approvals.push(actor);
    rollout.steps.hold_until = None;
    write.event(Some(&service.name), CatalogEvent::Approved(service.rollout.target));
    Ok(Effect::Reconfigure)
}

fn resume(write: &mut Write, service: &mut Service) -> Result<Effect> {
    let (target, phase) = (service.rollout.target, service.rollout.phase());
    let ends_hold = phase == Phase::Running
        && service.rollout.steps.hold_until.is_some()
        && write.catalog.has(Feature::ResumeCommand);
    match phase {
        _ if ends_hold || phase == Phase::Paused => {
            service.rollout.resume();
            let event = if ends_hold { CatalogEvent::HoldEnded } else { CatalogEvent::Resumed };
            write.event(Some(&service.name), event);
            return Ok(Effect::Reconfigure);
        }
        Phase::Running | Phase::Completed => return Ok(Effect::Nothing),
        // A new rollout, with a clean slate: the slots that failed are tried again.
        Phase::Aborted if service.rollout.goes_back() => {
            revisions::roll_back(write, service, target)
        }
        Phase::Aborted => revisions::roll_forward(write, service, target),
        _ => return Err(nothing_to("resume", service)),
    }
    Ok(Effect::Retry)
}

fn cancel(write: &mut Write, service: &mut Service) -> Result<Effect> {
    match service.rollout.phase() {
        Phase::Cancelled => return Ok(Effect::Nothing),
        Phase::Running | Phase::Paused | Phase::Aborted => {}
        _ => return Err(nothing_to("cancel", service)),
    }
    service.rollout.cancel("cancelled by an operator".into(), write.catalog.index);
    write.event(Some(&service.name), CatalogEvent::Cancelled);
    Ok(Effect::Reconfigure)
}

fn undo(write: &mut Write, service: &mut Service, to: Option<RevisionNo>) -> Result<Effect> {
    let (name, current) = (&service.name, service.rollout.target);
    let kept = text::list(service.revisions.keys());
    let Some(revision) = to.or_else(|| service.undo_target()) else {
        refuse!("{name} has no earlier stable revision; choose one of {kept} with --to");
    };
    if !service.revisions.contains_key(&revision) {
        reject!(NotFound, "{name} has no revision {revision}; it keeps {kept}");
    }
    let is_update = revisions::undo_is_update(&write.catalog, service, revision);
    let revision = revisions::revision_with_wanted_secrets(write, service, revision)?;
    match is_update {
        true => revisions::roll_forward(write, service, revision),
        false => revisions::roll_back(write, service, revision),
    }
    revisions::check_scale(service)?;
    Ok(if revision == current { Effect::Retry } else { Effect::Update })
}

fn nothing_to(verb: &str, service: &Service) -> Rejection {
    let (name, state) = (&service.name, service.rollout.state());
    Rejection::Refused(format!("{name} has no rollout to {verb}: the last one is {state}"))
}

pub fn suspend(write: &mut Write, id: ServiceId, is_suspended: bool) -> Result<Submission> {
    let mut service = write.open_service(id)?;
    if service.is_asleep() && !is_suspended && !*service.is_suspended {
        *service.sleep = Sleep::Waking;
        write.event(Some(&service.name), CatalogEvent::Unsuspended);
        return Ok(write.submit(service, Effect::Reconfigure, Vec::new()));
    }
    if std::mem::replace(&mut *service.is_suspended, is_suspended) == is_suspended {
        return Ok(service.submission(Effect::Nothing, Vec::new()));
    }
    let event = if is_suspended { CatalogEvent::Suspended } else { CatalogEvent::Unsuspended };
    write.event(Some(&service.name), event);
    service.skip_ticks_until(write.now);
    if is_suspended || !needs_trial(&write.catalog, &service) {
        return Ok(write.submit(service, Effect::Reconfigure, Vec::new()));
    }
    service.rollout.reopen();
    Ok(write.submit(service, Effect::Retry, Vec::new()))
}

/// Whether the service was updated while it had no task, so that `on-failure` has not yet watched
/// the new revision. With a `pace` policy, reopening the rollout would first start the previous
/// revision. With a `judge`, the planner reopens it.
fn needs_trial(catalog: &Catalog, service: &Service) -> bool {
    let rollout = &service.rollout;
    (rollout.course, rollout.phase()) == (Course::Update, Phase::Completed)
        && !service.is_scheduled()
        && service.revisions[&rollout.target].stable_at.is_none()
        && !catalog.policies.is_chosen(service, Hook::Pace)
        && !catalog.policies.is_chosen(service, Hook::Judge)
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
