//! May this command be proposed? These rules are free to change in any version: they run before a
//! command enters the log, so replicas need not agree on them.
//!
//! The node that receives a command calls [`check`]. The answer holds for exactly that catalog, so
//! the leader calls it again if another change has come first, or if the sender did not check.

mod authorize;
mod format;
mod ingress;
mod neighbours;
mod ports;
mod replication;
mod rules;
mod size;
mod standby;

pub use authorize::{check_entry, check_volume_deletion};
pub use format::attributed;
pub use ingress::{RuleFault, deploy_fault};
pub use rules::SHIPPED;
pub use size::{MAX_PROPOSAL_BYTES, check_change_size};

use crate::{
    catalog::{
        Catalog, Command, IngressCommand, Proposal, Receipt, Result,
        view::backups::refuse_name_clashes,
    },
    codec,
};

/// What an accepted proposal would do.
#[derive(Debug)]
pub struct Checked {
    /// The catalog as the proposal would leave it, at the format level that the proposal needs.
    pub after: Catalog,
    pub receipt: Receipt,
    /// Raises the mesh to that level. It must go into the log just before the proposal.
    pub raise: Option<Proposal>,
}

impl Checked {
    /// Refuses a change that would overfill the catalog. This measures the whole catalog, which is
    /// too slow for the leader's queue, so only the node that receives a command calls it.
    pub fn check_growth(&self, before: &Catalog) -> Result<()> {
        size::check_growth(before, &self.after)
    }

    pub fn warnings(&self, is_dry_run: bool) -> Vec<String> {
        let verb = if is_dry_run { "would raise" } else { "raised" };
        Vec::from_iter(self.raise.is_some().then(|| {
            format!(
                "this change {verb} the mesh to format {}, after which no node can go back to an \
                 earlier version of meshnode",
                self.after.format
            )
        }))
    }
}

/// Runs every rule, and applies `proposal` once, to a scratch copy. `catalog` must be whole.
pub fn check(catalog: &Catalog, proposal: &Proposal) -> Result<Checked> {
    let (command, mut after) = (&proposal.command, catalog.clone());
    if let Some(earlier) = catalog.receipt_for(proposal.request) {
        return Ok(Checked { after, receipt: earlier.clone(), raise: None });
    }

    // Rules about the command.
    if command.stores_data() {
        check_change_size(codec::size_of(proposal))?;
    }
    rules::check_command(catalog, command)?;
    let credential = authorize::check_command(catalog, proposal)?;
    ports::check_command(catalog, credential, command)?;
    neighbours::check_command(catalog, command)?;
    ingress::check_command(command)?;
    replication::check_command(command)?;

    let raise = format::raise_for(catalog, proposal)?;
    if let Some(raise) = &raise {
        after.apply(raise)?;
    }
    let receipt = after.apply(proposal)?;

    // Rules about its effect. Authorization is first, as the others' refusals may name any project.
    if let Some(credential) = credential {
        authorize::Change { credential, before: catalog, after: &after }.check(command)?;
    }
    ingress::check_in_mesh(catalog, command)?;
    rules::check_overlap(catalog, proposal, &receipt)?;
    if matches!(command, Command::Deploy { .. }) {
        refuse_name_clashes(&after)?;
        standby::check_effect(catalog, &after)?;
    }
    replication::check_effect(catalog, &after)?;
    ports::check_wireguard_port(catalog, command)?;
    ingress::check_effect(catalog, &after, command, &receipt)?;
    if command.stores_data() {
        size::check_templates(catalog, &after)?;
    }
    Ok(Checked { after, receipt, raise })
}

/// Whether [`check`] could refuse anything that `apply` would not. If not, the leader batches the
/// proposal with others, unchecked. That covers all that the daemons write routinely.
pub fn is_needed(catalog: &Catalog, proposal: &Proposal) -> bool {
    let has_no_rules = matches!(
        proposal.command,
        Command::Plan(_)
            | Command::Record(_)
            | Command::Node(..)
            | Command::Scale(_)
            | Command::Move(_)
            | Command::Standby(..)
            | Command::Certificate(_)
            | Command::Health(_)
            | Command::Ingress(IngressCommand::Wake(_) | IngressCommand::RecordDns(_))
            | Command::Webhook(..)
            | Command::BeginOneOff { .. }
            | Command::EndOneOff { .. }
    );
    !has_no_rules
        || proposal.credential.is_some()
        || format::needed(catalog, proposal) > catalog.format
}
