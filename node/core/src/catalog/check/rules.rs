//! This version's shipped policies, and rules for undos and deploys that were added after `apply`
//! was frozen.

use crate::{
    catalog::{
        Catalog, Command, Proposal, Receipt, Rejection, Result, ServiceCommand,
        apply::rules::Rules, refuse, state,
    },
    codec::Feature,
    model::{BackupPolicy, RESERVED_PORTS},
    policy::{APPROVAL, BUILT_IN, Hook},
};

/// The policies inside the binary, and their hooks.
pub const SHIPPED: &[(&str, &[Hook])] = &[
    (BUILT_IN, Hook::ALL),
    ("canary", &[Hook::Pace]),
    ("deploy-window", &[Hook::Pace]),
    ("protect", &[Hook::OnDelete]),
    ("quorum-guard", &[Hook::OnFailure, Hook::Pace]),
    ("regression-guard", &[Hook::Judge]),
    ("pack", &[Hook::Placement]),
    ("autoscale", &[Hook::Scale]),
    ("restricted", &[Hook::Admit]),
    ("rules", Hook::ALL),
    (APPROVAL, &[Hook::Pace]),
];

pub fn check_command(catalog: &Catalog, command: &Command) -> Result<()> {
    Rules { shipped: SHIPPED, reserved_ports: RESERVED_PORTS }.check(catalog, command)?;
    check_backup_policies(command)?;
    check_one_off(catalog, command)?;
    check_undo(catalog, command)
}

fn check_backup_policies(command: &Command) -> Result<()> {
    let Command::Deploy { services, .. } = command else { return Ok(()) };
    services.iter().try_for_each(|spec| {
        let checked = spec.settings.backups.values().try_for_each(BackupPolicy::check);
        checked.map_err(|why| Rejection::invalid(&spec.name, why))
    })
}

/// `run` must not start what a required policy holds.
fn check_one_off(catalog: &Catalog, command: &Command) -> Result<()> {
    let Command::BeginOneOff { service, one_off, .. } = command else { return Ok(()) };
    let Some(service) = catalog.services.get(service) else { return Ok(()) };
    if catalog.policies.holds_target(service) && !service.was_in_service(one_off.revision) {
        let name = &service.name;
        refuse!(
            "{name} has no stable revision, and its rollout has not started yet; \
             `meshnode why {name}` says what it waits for"
        );
    }
    Ok(())
}

/// Refuses a plain undo that would run a finished job again.
fn check_undo(catalog: &Catalog, command: &Command) -> Result<()> {
    let Command::Service(id, ServiceCommand::Undo { to: None }) = command else { return Ok(()) };
    let Some(service) = catalog.services.get(id) else { return Ok(()) };
    if let Some(revision) = service.undo_target().filter(|it| service.would_run_again(*it)) {
        refuse!(
            "revision {revision} of {} has run to completion, and rolling back would run it \
             again; to do that anyway, pass `--to {revision}`",
            service.name
        );
    }
    Ok(())
}

/// Below the level at which one release takes another over, refuses a deploy that would need it to.
pub fn check_overlap(catalog: &Catalog, proposal: &Proposal, receipt: &Receipt) -> Result<()> {
    let is_deploy = matches!(proposal.command, Command::Deploy { .. });
    if !is_deploy || catalog.has(Feature::OperationOutcomes) {
        return Ok(());
    }
    let is_atomic = proposal.options.is_atomic;
    for (project, changes) in state::transitions(catalog, &receipt.services) {
        for overlap in state::overlaps(catalog, project, &changes, is_atomic) {
            let mut together = changes.clone();
            overlap.extend(&mut together);
            if together != changes {
                refuse!(
                    "release {} of {project} is still in progress, and at this mesh's format it \
                     could not be rolled back together with this deploy. Wait for it, or end it \
                     with `meshnode rollout undo -p {project}`. After `meshnode settings set \
                     format {}`, such a deploy takes the earlier release over",
                    overlap.number,
                    Feature::OperationOutcomes.level()
                );
            }
        }
    }
    Ok(())
}
