//! Applying a command to the catalog. **Frozen once released.**
//!
//! Every version of meshnode must turn the same command into the same bytes, or replicas diverge.
//! So a change in behaviour here must depend on a new [`Feature`].
//! `tests/core/released.rs` replays recorded histories to enforce that.
//!
//! The refusals here are part of that behaviour. A log holds refused commands too, so a rule that a
//! released level enforces while applying can be neither removed nor moved to `check`. Only the
//! text of a refusal may change, as that is not stored. A new rule belongs in `check`, unless it
//! guards against a race with commands that are not checked, such as supervisors' plans.

mod atomic;
mod backups;
mod certificates;
mod contents;
mod credentials;
mod deploy;
mod expiries;
mod facts;
mod failover;
mod frozen_text;
mod health;
mod ingress;
mod lost_data;
mod moves;
mod nodes;
mod one_offs;
mod plan;
mod policies;
mod ports;
mod releases;
mod removal;
mod replication;
mod restores;
mod revisions;
mod rollouts;
pub(super) mod rules;
mod settings;
mod standbys;
mod supervisors;
mod volumes;
mod webhooks;
mod write;

use std::{collections::BTreeSet, sync::Arc};

pub use settings::refuse_older_nodes;
use write::Write;

use crate::{
    catalog::{
        BackupCommand, BackupTarget, Catalog, Changes, Command, IngressCommand, MoveCommand,
        MoveState, Proposal, Receipt, Result, StandbyCommand, Submission, Verdict, WebhookCommand,
    },
    codec::{FORMAT, Feature},
    ids::{MeshId, NodeId, RequestId, StandbyId},
    model::{CatalogEvent, Profile},
    time::Timestamp,
};

/// A write is retried for seconds at most, and people make few writes in that time.
const RECEIPTS: usize = 64;

/// The only ways to make or change a catalog.
impl Catalog {
    pub fn found(mesh: MeshId, token: &str, founder: Profile, now: Timestamp) -> Self {
        let mut catalog = Self::default();
        (catalog.mesh, catalog.token) = (mesh, token.into());
        (catalog.format, catalog.index) = (FORMAT, 1);
        let mut write = Write::new(catalog, RequestId(mesh.0), now);
        write.event(None, CatalogEvent::MeshFounded(mesh));
        nodes::add_node(&mut write, founder);
        write.catalog
    }

    /// The same catalog under a new mesh id, with every node but `survivor` marked as lost.
    pub fn recovered(&self, mesh: MeshId, survivor: Profile, now: Timestamp) -> Self {
        let mut write = Write::new(self.clone(), RequestId(mesh.0), now);
        nodes::recover(&mut write, mesh, survivor);
        write.catalog
    }

    /// For a [recovered](Self::recovered) catalog that came from the repository of `target`, which
    /// has backups of the volumes and host paths `awaited`.
    #[must_use]
    pub fn rebuilt(self, target: BackupTarget, awaited: BTreeSet<(String, NodeId)>) -> Self {
        let mut catalog = self;
        catalog.backups.target = Some(Arc::new(target));
        catalog.backups.awaited = Arc::new(awaited);
        catalog
    }

    /// Applies all of a command, or none of it.
    pub fn apply(&mut self, proposal: &Proposal) -> Verdict {
        let Proposal { request, at, command, actor, options, .. } = proposal;
        if let Some(earlier) = self.receipt_for(*request) {
            return Ok(earlier.clone());
        }
        rules::check_level_1(self, command)?;
        let mut write = Write {
            actor: actor.0.clone(),
            options: options.0.clone(),
            ..Write::new(self.clone(), *request, *at)
        };
        write.catalog.index += 1;
        let services = dispatch(&mut write, command)?;
        if self.has(Feature::Releases) {
            atomic::follow_rollouts(&mut write, self);
        }
        // Most commands are plans, and most of those leave all data where it is.
        let keeps_data = |it: &Changes| it.homes.is_empty() && !it.removed;
        if !matches!(command, Command::Plan(plan) if keeps_data(&plan.changes)) {
            lost_data::forget_former_nodes(&mut write);
            standbys::reconcile(&mut write);
        }
        *self = write.catalog;
        let receipt = Receipt { index: self.index, services };
        if needs_receipt(command) {
            self.receipts.push_bounded(Arc::new((*request, receipt.clone())), RECEIPTS);
        }
        Ok(receipt)
    }
}

/// Plans and the leader's reports are conditional, so repeating one is harmless without a receipt.
fn needs_receipt(command: &Command) -> bool {
    !matches!(
        command,
        Command::Plan(_)
            | Command::Node(..)
            | Command::Record(_)
            | Command::Certificate(_)
            | Command::Health(_)
            | Command::Ingress(IngressCommand::RecordDns(_) | IngressCommand::Wake(_))
            | Command::Standby(_, StandbyCommand::Report { .. } | StandbyCommand::Offer { .. })
            | Command::Backup(
                BackupCommand::Track { .. }
                    | BackupCommand::Succeeded { .. }
                    | BackupCommand::Overdue { .. }
                    | BackupCommand::Pruned
            )
            | Command::Webhook(_, WebhookCommand::Delivered(_) | WebhookCommand::Failed(..))
    )
}

fn dispatch(write: &mut Write, command: &Command) -> Result<Vec<Submission>> {
    use Command::*;
    match command {
        // These report what they did to each service.
        Deploy { services, prune } => return deploy::deploy(write, services, prune.as_ref()),
        Service(id, command) => return Ok(vec![rollouts::change(write, *id, command)?]),
        Scale(counts) => {
            return counts.iter().map(|(id, count)| rollouts::scale(write, *id, *count)).collect();
        }
        Suspend(ids, is_suspended) => {
            return ids.iter().map(|id| rollouts::suspend(write, *id, *is_suspended)).collect();
        }
        UndoRelease { project, to } => return releases::undo(write, project, *to),
        Trigger(id) => return Ok(vec![rollouts::trigger(write, *id)?]),
        SetContent { kind, name, bytes } => return contents::set(write, *kind, name, bytes),
        Move(command) => return change_move(write, command),
        Data(command) => return lost_data::change(write, command),
        Standby(id, command) => return change_standbys(write, *id, command),

        Ingress(command) => return ingress::change(write, command),
        Node(id, command) => nodes::change(write, *id, command)?,
        Plan(plan) => plan::apply(write, plan)?,
        Record(decisions) => plan::record_decisions(write, decisions),
        Remove(order) => removal::remove(write, order)?,
        StopTask(task) => removal::stop_task(write, *task)?,
        BeginOneOff { service, task, one_off } => one_offs::begin(write, *service, *task, one_off)?,
        EndOneOff { service, task, ending } => one_offs::end(write, *service, *task, ending),
        RemoveContent { kind, name } => contents::remove(write, *kind, name)?,
        RecordCopies { copies, .. } => volumes::record_copies(write, copies),
        ForgetCopy(name, node) => volumes::forget_copy(write, name, *node)?,
        ForgetVolume(name) => volumes::forget_volume(write, name)?,
        AddPolicy { name, module } => policies::add(write, name, module)?,
        RemovePolicy(name) => policies::remove(write, name)?,
        DefaultPolicy { hook, name, settings } => {
            policies::set_default(write, *hook, name, settings)
        }
        Policy(command) => policies::change(write, command)?,
        DefaultShadow(hook, choice) => policies::set_shadow(write, *hook, choice.as_ref()),
        AddCredential(key, credential) => credentials::add(write, *key, credential)?,
        RemoveCredential(name) => credentials::remove(write, name)?,
        Expiry(project, command) => expiries::change(write, project, command)?,
        Health(command) => health::change(write, command)?,
        Backup(command) => backups::change(write, command)?,
        Certificate(command) => certificates::change(write, command)?,
        Webhook(name, command) => webhooks::change(write, name, command)?,
        Set(setting) => settings::set(write, setting)?,
        RaiseFormat(level) => settings::raise_format(write, *level, None)?,
        RaiseFormatWithout { format, leaving } => {
            settings::raise_format(write, *format, Some(*leaving))?
        }
        RotateToken(token) => {
            write.catalog.token = token.as_str().into();
            write.event(None, CatalogEvent::TokenRotated);
        }
    }
    Ok(Vec::new())
}

fn change_move(write: &mut Write, command: &MoveCommand) -> Result<Vec<Submission>> {
    let under_way = |id, state| moves::find(write, id, state);
    match command {
        MoveCommand::Begin { name, to, bytes } => return moves::begin(write, name, *to, *bytes),
        MoveCommand::BeginRestore { restore, to } => return restores::begin(write, restore, *to),
        MoveCommand::Switch(id) => {
            let it = under_way(*id, Some(MoveState::Copying))?;
            match &*it.restore {
                Some(restore) => restores::switch(write, &it, restore)?,
                None => moves::step(write, &it)?,
            }
        }
        MoveCommand::Finish(id) => {
            let it = under_way(*id, Some(MoveState::Switching))?;
            moves::step(write, &it)?
        }
        MoveCommand::FinishRestore { id, kept } => {
            let it = under_way(*id, Some(MoveState::Switching))?;
            it.restore.iter().try_for_each(|restore| restores::finish(write, &it, restore, kept))?
        }
        MoveCommand::Abort(id, why) => {
            let it = under_way(*id, None)?;
            moves::abort(write, &it, why)
        }
    }
    Ok(Vec::new())
}

fn change_standbys(
    write: &mut Write,
    id: StandbyId,
    command: &StandbyCommand,
) -> Result<Vec<Submission>> {
    use StandbyCommand::*;
    let set = standbys::find(write, id);
    match command {
        FailOver { offer, by_hand } => return failover::fail_over(write, set?, *offer, *by_hand),
        Assign { home, volumes, nodes } => standbys::assign(write, id, *home, volumes, nodes)?,
        Invalidate => standbys::invalidate(write, set?),
        End { home } => standbys::end(write, &standbys::find_on(write, id, *home)?),
        Report { home, behind } => {
            standbys::report(write, standbys::find_on(write, id, *home)?, behind.as_ref())
        }
        Offer { node, term, home, outage, copy } => {
            failover::offer(write, set?, *node, (*term, *home, *outage), *copy)?
        }
        FinishMove { id, term } => failover::finish_move(write, set?, *id, *term)?,
        Installed { node, set_aside } => failover::installed(write, set?, *node, set_aside)?,
        SetAside { node, names } => standbys::set_aside(write, set?, *node, names),
    }
    Ok(Vec::new())
}
