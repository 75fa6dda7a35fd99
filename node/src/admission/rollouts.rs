//! Controlling a rollout, undoing a release, and triggering a run.

use std::sync::Arc;

use mesh_api::{Changed, Failure, FailureKind, UndoRelease};
use mesh_core::{
    catalog::{
        Catalog, Command, Effect, Options, Proposal, Rejection, ServiceCommand, Submission, check,
        state, view,
    },
    codec::{self, Feature},
    ids::{Digest, RequestId, ServiceId, SlotNo},
    model::Service,
    text,
};
use tokio::time::Instant;

use super::{Admission, caller::Caller};
use crate::catalog::{Replica, WriteError, proposal, write_deadline};

pub async fn steer(
    admission: &Admission,
    name: &str,
    command: ServiceCommand,
    mut options: Options,
    request_id: Option<&str>,
) -> Result<Changed, Failure> {
    let deadline = write_deadline();
    let catalog = admission.replica.fresh(deadline).await?;
    let service = admission.caller.restrict(&catalog).find_service(name)?.clone();
    // A precaution must not raise the mesh's format, so there it is checked only here.
    let expected = options.expected.take_if(|_| !catalog.has(Feature::RolloutControl));
    let (may_be_outdated, slot) = match command {
        // This would do nothing, and a supervisor of version 0.2 would wait for it forever.
        ServiceCommand::Rebalance if service.is_scheduled() => {
            return Ok(without_receipt(&service, Effect::Nothing));
        }
        ServiceCommand::Undo { .. } | ServiceCommand::Restart => {
            (!options.takes_current_secrets, None)
        }
        ServiceCommand::RestartSlot(slot) => (true, Some(slot)),
        _ => (false, None),
    };
    let is_resume = command == ServiceCommand::Resume;
    let proposal = proposal(Command::Service(service.id, command)).with(options);
    let proposal = identified(proposal, &admission.caller, request_id);
    if let Some(expected) = expected.filter(|_| !catalog.has_applied(proposal.request)) {
        expected.check(&service)?;
    }
    if is_resume
        && !catalog.has(Feature::ResumeCommand)
        && !catalog.has_applied(proposal.request)
        && end_hold_as_in_0_2(admission, catalog.clone(), service.id, deadline).await?
    {
        return Ok(without_receipt(&service, Effect::Reconfigure));
    }
    let mut changed = commit_once(admission, &catalog, proposal, request_id, deadline).await?;
    if may_be_outdated {
        changed.warnings.extend(outdated_secrets(&catalog, &changed.services, slot));
    }
    Ok(changed)
}

pub async fn trigger(
    admission: &Admission,
    name: &str,
    request_id: Option<&str>,
) -> Result<Changed, Failure> {
    let deadline = write_deadline();
    let catalog = admission.replica.fresh(deadline).await?;
    let service = admission.caller.restrict(&catalog).find_service(name)?.id;
    let proposal = identified(proposal(Command::Trigger(service)), &admission.caller, request_id);
    commit_once(admission, &catalog, proposal, request_id, deadline).await
}

pub async fn undo_release(
    admission: &Admission,
    project: String,
    UndoRelease { to, current_secrets, message }: UndoRelease,
) -> Result<Changed, Failure> {
    let deadline = write_deadline();
    let catalog = admission.replica.fresh(deadline).await?;
    let (release, targets) =
        state::undo_targets(&admission.caller.restrict(&catalog), &project, to)?;
    let options = Options { takes_current_secrets: current_secrets, message, ..Options::default() };
    let proposal = proposal(Command::UndoRelease { project, to: Some(release) }).with(options);
    let change = admission.check(&catalog, proposal).await?;
    let mut changed = admission.commit(&change, deadline).await?;
    for (id, revision) in targets {
        let service = &catalog.services[&id];
        changed.warnings.extend(state::is_one_shot_at(service, revision).then(|| {
            format!("{} is a one-shot: it is not run again, and its effects stay", service.name)
        }));
    }
    if !current_secrets {
        changed.warnings.extend(outdated_secrets(&catalog, &changed.services, None));
    }
    Ok(Changed { release: Some(release), ..changed })
}

/// Gives every repeat of a request the same id, on any node. The id also covers the caller and the
/// command, because the catalog answers a known id without any check.
fn identified(proposal: Proposal, caller: &Caller, request_id: Option<&str>) -> Proposal {
    let Some(id) = request_id.filter(|_| proposal.command.repeats_its_work()) else {
        return proposal;
    };
    let identity = (id, caller.key(), &proposal.command, &*proposal.options);
    let digest = Digest::of(&codec::encode(&identity));
    let request = RequestId(u64::from_be_bytes(std::array::from_fn(|at| digest.0[at])));
    Proposal { request, ..proposal }
}

/// For a proposal that has been [identified] by `request_id`.
async fn commit_once(
    admission: &Admission,
    catalog: &Arc<Catalog>,
    proposal: Proposal,
    request_id: Option<&str>,
    deadline: Instant,
) -> Result<Changed, Failure> {
    let is_repeat = catalog.has_applied(proposal.request);
    let is_safe_to_repeat = request_id.is_some() || !proposal.command.repeats_its_work();
    let change = admission.check(catalog, proposal).await?;
    let mut changed = match admission.commit(&change, deadline).await {
        Err(failure) if failure.kind == FailureKind::OutcomeUnknown && !is_safe_to_repeat => {
            return Err(unknown_and_unsafe_to_repeat(&admission.replica));
        }
        committed => committed?,
    };
    changed.warnings.extend(is_repeat.then(|| {
        "this repeats a command that has already taken effect, so nothing new was started".into()
    }));
    Ok(changed)
}

/// Below [`Feature::ResumeCommand`], `Resume` does not end a hold. Version 0.2 could end one all
/// the same, so doing that must not raise the mesh's format. Returns false if there is no hold.
async fn end_hold_as_in_0_2(
    admission: &Admission,
    mut catalog: Arc<Catalog>,
    service: ServiceId,
    deadline: Instant,
) -> Result<bool, Failure> {
    let Admission { replica, caller, .. } = admission;
    while let Some(end) =
        catalog.services.get(&service).and_then(|it| view::rollouts::end_of_hold(it))
    {
        let end = check::attributed(&catalog, proposal(end), Some(caller.actor.clone()));
        match replica.submit(&end, deadline).await {
            Ok(_) => return Ok(true),
            Err(WriteError::Rejected(Rejection::Outdated(_) | Rejection::Deposed)) => {}
            Err(WriteError::Unknown(_)) => return Err(unknown_and_unsafe_to_repeat(replica)),
            Err(error) => return Err(error.into()),
        }
        catalog = replica.fresh(deadline).await?;
    }
    Ok(false)
}

fn without_receipt(service: &Service, effect: Effect) -> Changed {
    Changed { services: vec![service.submission(effect, Vec::new())], ..Changed::default() }
}

fn unknown_and_unsafe_to_repeat(replica: &Replica) -> Failure {
    FailureKind::OutcomeUnknown.because(format!(
        "outcome unknown: no quorum confirmed the change (missing: {}). It may still take effect, \
         and a repeat would then take effect too; look at `meshnode events` first",
        text::list(replica.missing_voters())
    ))
}

/// Warnings for an undo or a restart, which is of one `slot` if that is given.
fn outdated_secrets(before: &Catalog, changed: &[Submission], slot: Option<SlotNo>) -> Vec<String> {
    let warning = |it: &Submission| {
        let service = before.services.get(&it.id)?;
        let revision = slot.and_then(|slot| service.slots.get(&slot)).unwrap_or(&it.revision);
        let template = service.revisions.get(revision).map_or(service.target(), |it| &it.template);
        let outdated = text::list(view::contents::outdated_secrets(before, template));
        let remedy = if slot.is_some() { "restart the whole service" } else { "repeat this" };
        (!outdated.is_empty()).then(|| {
            format!(
                "{} gets an outdated secret: {outdated} has changed since that revision was made; \
                 if the old one is revoked, {remedy} with --current-secrets",
                it.name
            )
        })
    };
    changed.iter().filter_map(warning).collect()
}
