//! An operator's commands to one service: `scale`, `rollout` and `rebalance`.

use super::{
    Catalog, Changes, Command, Effect, Plan, Rejection, ServiceCommand, Submission, Write,
    deploy::{check_scale, describe},
};
use crate::{
    codec::Feature,
    ids::{RevisionNo, ServiceId, SlotNo},
    model::{Course, EventKind, Phase, Scale, Service},
    text,
};

impl Catalog {
    /// Checked before proposing, as release 1 applies such an undo.
    pub(super) fn check_undo(&self, command: &Command) -> Result<(), Rejection> {
        let Command::Service(id, ServiceCommand::Undo { to: None }) = command else {
            return Ok(());
        };
        let Some(service) = self.services.get(id) else { return Ok(()) };
        match service.undo_target().filter(|revision| service.would_run_again(*revision)) {
            Some(revision) => Err(Rejection::Refused(format!(
                "revision {revision} of {} has run to completion, and going back would run it again; \
                 if you want that, say `--to {revision}`",
                service.name
            ))),
            None => Ok(()),
        }
    }
}

impl Service {
    /// What `rollout resume` takes during a hold, so that `pace` is asked again, in a mesh whose
    /// format applies `Resume` to a running rollout as no change.
    pub fn end_of_hold(&self) -> Option<Command> {
        let mut rollout = self.rollout.clone();
        rollout.steps.hold_until.take().filter(|_| rollout.phase == Phase::Running)?;
        rollout.steps.resumed = true;
        let events = vec![(EventKind::Rollout, "resumed during a hold".into())];
        let changes = Changes { rollout: Some(rollout), events, ..Changes::default() };
        let (service, epoch, version) = (self.id, self.supervisor.epoch, self.version);
        Some(Command::Plan(Box::new(Plan { service, epoch, version, changes })))
    }
}

impl Write {
    pub(super) fn scale(&mut self, id: ServiceId, count: u32) -> Result<Submission, Rejection> {
        let mut service = self.open_service(id)?;
        let (from, to) = (service.scale, Scale::Replicas(count));
        if from == Scale::Global {
            let name = service.name;
            return Err(Rejection::Refused(format!("{name} is global: it has one task a node")));
        }
        if let Some(sidecar) =
            service.target().sidecar().filter(|_| *service.settings.follows_scale)
        {
            return Err(Rejection::Refused(format!(
                "{} has a task beside each of {}; scale that",
                service.name, sidecar.of
            )));
        }
        if from == to {
            return Ok(service.submission(Effect::Nothing, Vec::new()));
        }
        service.scale = to;
        check_scale(&service)?;
        let change = format!("from {} to {}", describe(from), describe(to));
        self.event(EventKind::Service, Some(&service.name), format!("scaled {change}"));
        Ok(self.submit(service, Effect::Reconfigure, vec![change]))
    }

    pub(super) fn change_rollout(
        &mut self,
        id: ServiceId,
        command: &ServiceCommand,
    ) -> Result<Submission, Rejection> {
        let mut service = self.open_service(id)?;
        let effect = match command {
            ServiceCommand::Pause => self.pause(&mut service)?,
            ServiceCommand::Resume => self.resume(&mut service)?,
            ServiceCommand::Cancel => self.cancel(&mut service)?,
            ServiceCommand::Undo { to } => self.undo(&mut service, *to)?,
            ServiceCommand::Restart => {
                service.check_not_provisional()?;
                let template = self.with_wanted_secrets(&service, service.rollout.target)?;
                let revision = self.add_revision(&mut service, template);
                self.roll_forward(&mut service, revision);
                Effect::Update
            }
            ServiceCommand::RestartSlot(slot) => self.restart_slot(&mut service, *slot)?,
            ServiceCommand::Rebalance => {
                service.rebalancing = true;
                Effect::Reconfigure
            }
        };
        let submission = self.submit(service, effect, Vec::new());
        if effect == Effect::Update {
            self.catalog.refuse_clashes(&self.catalog.services[&id], &[id].into(), |_| false)?;
        }
        Ok(submission)
    }

    fn restart_slot(&mut self, service: &mut Service, slot: SlotNo) -> Result<Effect, Rejection> {
        let (name, slot_name) = (service.name.clone(), service.slot_name(slot));
        let revision = *service.slots.get(&slot).ok_or_else(|| {
            Rejection::NotFound(format!(
                "{name} has no slot {slot}; `meshnode ps` lists those there are"
            ))
        })?;
        if service.is_scheduled() {
            return Err(Rejection::Refused(format!(
                "{name} is scheduled; `meshnode trigger {name}` runs it again"
            )));
        }
        if service.rollout.phase == Phase::Running {
            return Err(Rejection::Refused(format!(
                "{name} is being rolled out; wait for that, or pause it"
            )));
        }
        if self.options.takes_current_secrets {
            return Err(Rejection::Invalid(
                "other secrets make another revision, so restart the whole service".into(),
            ));
        }
        service.replacements.entry(slot).or_insert(revision);
        self.event(
            EventKind::Task,
            Some(&name),
            self.by_actor(&format!("{slot_name} is being restarted")),
        );
        Ok(Effect::Reconfigure)
    }

    fn pause(&mut self, service: &mut Service) -> Result<Effect, Rejection> {
        match service.rollout.phase {
            Phase::Paused => return Ok(Effect::Nothing),
            Phase::Running => service.rollout.phase = Phase::Paused,
            _ => return Err(nothing_to("pause", service)),
        }
        service.rollout.reason = Some("paused by an operator".into());
        self.event(EventKind::Rollout, Some(&service.name), "paused by an operator");
        Ok(Effect::Reconfigure)
    }

    fn resume(&mut self, service: &mut Service) -> Result<Effect, Rejection> {
        let target = service.rollout.target;
        match service.rollout.phase {
            Phase::Running
                if service.rollout.steps.hold_until.is_some()
                    && self.catalog.has(Feature::OperationOutcomes) =>
            {
                let steps = &mut service.rollout.steps;
                (steps.resumed, steps.hold_until) = (true, None);
                self.event(EventKind::Rollout, Some(&service.name), "resumed during a hold");
                return Ok(Effect::Reconfigure);
            }
            Phase::Running | Phase::Completed => return Ok(Effect::Nothing),
            Phase::Paused => {
                let rollout = &mut service.rollout;
                (rollout.phase, rollout.reason) = (Phase::Running, None);
                (rollout.steps.resumed, rollout.steps.hold_until) = (true, None);
                self.event(EventKind::Rollout, Some(&service.name), "resumed");
                return Ok(Effect::Reconfigure);
            }
            // A new rollout, with a clean slate: the slots that failed are tried again.
            Phase::Aborted if service.rollout.goes_back() => self.roll_back(service, target),
            Phase::Aborted => self.roll_forward(service, target),
            _ => return Err(nothing_to("resume", service)),
        }
        Ok(Effect::Retry)
    }

    fn cancel(&mut self, service: &mut Service) -> Result<Effect, Rejection> {
        match service.rollout.phase {
            Phase::Cancelled => return Ok(Effect::Nothing),
            Phase::Running | Phase::Paused | Phase::Aborted => {}
            _ => return Err(nothing_to("cancel", service)),
        }
        let reason = "cancelled by an operator";
        service.rollout.give_up(Phase::Cancelled, reason.into(), self.catalog.index);
        self.event(EventKind::Rollout, Some(&service.name), reason);
        Ok(Effect::Reconfigure)
    }

    fn undo(&mut self, service: &mut Service, to: Option<RevisionNo>) -> Result<Effect, Rejection> {
        let (name, current) = (&service.name, service.rollout.target);
        let kept = || text::list(service.revisions.keys());
        let revision = match to {
            Some(number) if service.revisions.contains_key(&number) => number,
            Some(number) => {
                let message = format!("{name} has no revision {number}; it keeps {}", kept());
                return Err(Rejection::NotFound(message));
            }
            None => service.undo_target().ok_or_else(|| {
                Rejection::Refused(format!(
                    "{name} has no earlier stable revision; choose one of {} with --to",
                    kept()
                ))
            })?,
        };
        let revision = self.revision_with_wanted_secrets(service, revision)?;
        self.roll_back(service, revision);
        check_scale(service)?;
        Ok(if revision == current { Effect::Retry } else { Effect::Update })
    }

    pub(super) fn roll_back(&mut self, service: &mut Service, revision: RevisionNo) {
        self.begin_rollout(service, revision, Course::Undo);
        let message = format!("rolling back to revision {revision}, as an operator asked");
        self.event(EventKind::Rollout, Some(&service.name), message);
    }
}

fn nothing_to(verb: &str, service: &Service) -> Rejection {
    let (name, state) = (&service.name, service.rollout.state());
    Rejection::Refused(format!("{name} has no rollout to {verb}: the last one is {state}"))
}
