//! Steering a rollout, triggering a run, and scaling.

use std::collections::{BTreeMap, BTreeSet};

use mesh_api::{Changed, Failure, FailureKind, UndoRelease};
use mesh_core::{
    catalog::{Catalog, Command, Effect, Options, Proposal, Rejection, ServiceCommand},
    codec::{self, FIRST_FORMAT, Feature},
    ids::{Digest, RequestId},
    model::{Scale, ServiceSpec, Template},
    text,
};
use tokio::time::{Instant, timeout_at};

use super::{Admission, contents::outdated_secrets};
use crate::catalog::{WriteError, proposal, write_deadline};

impl Admission {
    pub async fn steer(
        &self,
        name: &str,
        command: ServiceCommand,
        options: Options,
        request_id: Option<&str>,
    ) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        loop {
            let catalog = self.restrict(self.replica.fresh(deadline).await?);
            let service = catalog.find_service(name)?;
            // Nothing would ever come of it, and a supervisor of release 2 would wait for that.
            if command == ServiceCommand::Rebalance && service.is_scheduled() {
                let services = vec![service.submission(Effect::Nothing, Vec::new())];
                return Ok(Changed { services, ..Changed::default() });
            }
            let steering =
                proposal(Command::Service(service.id, command.clone())).with(options.clone());
            let steering = self.identified(steering, request_id);
            let needs_plan = command == ServiceCommand::Resume
                && !catalog.has(Feature::OperationOutcomes)
                && !catalog.whole().has_applied(steering.request);
            let Some(end) = service.end_of_hold().filter(|_| needs_plan) else {
                let (may_be_outdated, slot) = match command {
                    ServiceCommand::Undo { .. } | ServiceCommand::Restart => {
                        (!options.takes_current_secrets, None)
                    }
                    ServiceCommand::RestartSlot(slot) => (true, Some(slot)),
                    _ => (false, None),
                };
                let mut changed =
                    self.commit_once(&catalog, &steering, request_id, deadline).await?;
                if may_be_outdated {
                    changed.warnings.extend(outdated_secrets(
                        catalog.whole(),
                        &changed.services,
                        slot,
                    ));
                }
                return Ok(changed);
            };
            let end = if catalog.format > FIRST_FORMAT {
                self.signed(proposal(end))
            } else {
                proposal(end)
            };
            match self.replica.submit(&end, deadline).await {
                Err(WriteError::Rejected(Rejection::Outdated(_) | Rejection::Deposed)) => continue,
                Err(WriteError::Unknown(_)) => return Err(self.unknown_and_unrepeatable()),
                written => written?,
            };
            let services = vec![service.submission(Effect::Reconfigure, Vec::new())];
            return Ok(Changed { services, ..Changed::default() });
        }
    }

    pub async fn trigger(&self, name: &str, request_id: Option<&str>) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        let catalog = self.restrict(self.replica.fresh(deadline).await?);
        let trigger = proposal(Command::Trigger(catalog.find_service(name)?.id));
        self.commit_once(&catalog, &self.identified(trigger, request_id), request_id, deadline)
            .await
    }

    /// Makes the same request of each repeat, on whichever node. No caller can name another's request,
    /// or another command's, as the catalog answers a known one without any check.
    fn identified(&self, proposal: Proposal, request_id: Option<&str>) -> Proposal {
        let Some(id) = request_id.filter(|_| proposal.command.repeats_its_work()) else {
            return proposal;
        };
        let caller = self.holder.as_ref().map(|it| it.key);
        let digest =
            Digest::of(&codec::encode(&(id, caller, &proposal.command, &*proposal.options)));
        let request = RequestId(u64::from_be_bytes(std::array::from_fn(|at| digest.0[at])));
        Proposal { request, ..proposal }
    }

    /// For a proposal that has been [identified](Self::identified) by `request_id`.
    async fn commit_once(
        &self,
        catalog: &Catalog,
        proposal: &Proposal,
        request_id: Option<&str>,
        deadline: Instant,
    ) -> Result<Changed, Failure> {
        let is_unrepeatable = request_id.is_none() && proposal.command.repeats_its_work();
        let mut changed = match self.commit(proposal, deadline).await {
            Err(failure) if failure.kind == FailureKind::OutcomeUnknown && is_unrepeatable => {
                return Err(self.unknown_and_unrepeatable());
            }
            committed => committed?,
        };
        changed.warnings.extend(catalog.whole().has_applied(proposal.request).then(|| {
            "this repeats a command that has already taken effect, so nothing new was started"
                .into()
        }));
        Ok(changed)
    }

    fn unknown_and_unrepeatable(&self) -> Failure {
        FailureKind::OutcomeUnknown.because(format!(
            "outcome unknown: no quorum confirmed the change (missing: {}). It may yet take effect, \
             and a repeat would then take effect too; look at `meshnode events` first",
            text::list(self.replica.missing_voters())
        ))
    }

    pub async fn undo_release(
        &self,
        project: String,
        request: UndoRelease,
    ) -> Result<Changed, Failure> {
        let UndoRelease { to, current_secrets, message } = request;
        let deadline = write_deadline();
        let catalog = self.restrict(self.replica.fresh(deadline).await?);
        let (release, targets) = catalog.undo_targets(&project, to)?;
        let options =
            Options { takes_current_secrets: current_secrets, message, ..Options::default() };
        let command = Command::UndoRelease { project, to: Some(release) };
        let mut changed = self.commit(&proposal(command).with(options), deadline).await?;
        let one_shots = targets
            .iter()
            .map(|(id, to)| (&catalog.services[id], to))
            .filter(|(it, to)| it.is_one_shot_at(**to));
        changed.warnings.extend(one_shots.map(|(it, _)| {
            format!("{} is a one-shot: it is not run again, and what it did stays", it.name)
        }));
        if !current_secrets {
            changed.warnings.extend(outdated_secrets(catalog.whole(), &changed.services, None));
        }
        Ok(Changed { release: Some(release), ..changed })
    }

    pub async fn scale(&self, counts: BTreeMap<String, u32>) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        let catalog = self.restrict(self.replica.fresh(deadline).await?);
        let (mut command, mut specs, mut volumes) = (Vec::new(), Vec::new(), BTreeSet::new());
        for (name, count) in counts {
            let service = catalog.find_service(&name)?;
            command.push((service.id, count));
            volumes.extend(service.volumes_of_new_slots(count));
            let template = Template::clone(service.target());
            specs.push(ServiceSpec {
                name: service.name.clone(),
                scale: Some(Scale::Replicas(count)),
                template,
                ..ServiceSpec::default()
            });
        }
        let copies = timeout_at(deadline, self.find_copies(&volumes)).await;
        let mut copies = copies.map_err(|_| WriteError::NoQuorum(self.replica.missing_voters()))?;
        let (began, whole) = (Instant::now(), catalog.whole());
        let mut found = copies.found.iter().map(|it| (it.name.clone(), it.node)).collect();
        for spec in specs.iter().filter(|it| it.template.local_volumes().next().is_some()) {
            self.refuse_ambiguous_volumes(whole, spec, &mut found).await?;
        }
        copies.found.retain(|it| found.contains(&(it.name.clone(), it.node)));
        let deadline = deadline + began.elapsed();
        let warnings = self.record_copies(&copies, deadline).await?;
        let changed = self.commit(&proposal(Command::Scale(command)), deadline).await?;
        Ok(Changed { warnings: [warnings, changed.warnings].concat(), ..changed })
    }
}
