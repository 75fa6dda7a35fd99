//! From a request to a confirmed change. Every command makes the same trip:
//!
//! 1. A function in a public module gathers [`facts`] from the nodes, and makes a command.
//! 2. [`Admission::check`] applies the command to a scratch catalog. Later steps read that result.
//! 3. The `admit` policy is asked. A [dry run](Admission::dry_run) ends here.
//! 4. [`Admission::commit`] proposes the command to the leader, and every replica applies it.
//!
//! The leader repeats the check only if the catalog has changed since step 2.

pub mod backups;
pub mod contents;
pub mod deploy;
pub mod expiry;
pub mod hosts;
pub mod images;
pub mod nodes;
pub mod one_offs;
pub mod policies;
pub mod removal;
pub mod rollouts;
pub mod scaling;
pub mod settings;
pub mod volumes;

mod admit;
mod caller;
mod change;
mod encryption;
mod facts;
mod host_ports;
mod ingress;

use std::{collections::BTreeSet, sync::Arc};

use admit::Answers;
pub use caller::{Caller, Holder};
use change::Change;
use mesh_api::{Changed, Failure};
use mesh_core::{
    catalog::{Catalog, Command, Proposal, Receipt, state},
    codec::Feature,
    ids::{Index, NodeId},
    model::ReleaseNo,
};
use tokio::time::{Instant, timeout_at};

use crate::{
    catalog::{Replica, proposal, write_deadline},
    images::ImageLibrary,
    net::{Alive, Net},
    policy::PolicyLibrary,
};

/// Takes one caller's commands through their trip.
#[derive(Clone)]
pub struct Admission {
    net: Arc<Net>,
    replica: Arc<Replica>,
    alive: Alive,
    policies: Arc<PolicyLibrary>,
    images: Arc<ImageLibrary>,
    caller: Caller,
}

impl Admission {
    pub fn new(
        net: Arc<Net>,
        replica: Arc<Replica>,
        alive: Alive,
        policies: Arc<PolicyLibrary>,
        images: Arc<ImageLibrary>,
    ) -> Self {
        Self { net, replica, alive, policies, images, caller: Caller::default() }
    }

    pub fn on_behalf_of(&self, caller: Caller) -> Self {
        Self { caller, ..self.clone() }
    }

    /// The whole trip, for a command that needs no facts. `make` gets the part of the current
    /// catalog that the caller may see.
    pub async fn write(
        &self,
        make: impl FnOnce(&Catalog) -> Result<Command, Failure>,
    ) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        let catalog = self.replica.fresh(deadline).await?;
        let command = make(&self.caller.restrict(&catalog))?;
        self.commit(&self.check(&catalog, proposal(command)).await?, deadline).await
    }

    /// As [`Self::write`], for a command that only versions with `feature` apply in the same way.
    pub async fn write_needing(
        &self,
        feature: Option<Feature>,
        command: Command,
    ) -> Result<Changed, Failure> {
        let proposal = feature.into_iter().fold(proposal(command), Proposal::needing);
        self.write_by(write_deadline(), proposal).await
    }

    async fn write_by(&self, deadline: Instant, proposal: Proposal) -> Result<Changed, Failure> {
        let catalog = self.replica.fresh(deadline).await?;
        self.commit(&self.check(&catalog, proposal).await?, deadline).await
    }

    /// `catalog` must be whole, and fresh: an old one could refuse what is allowed by now.
    async fn check(&self, catalog: &Arc<Catalog>, proposal: Proposal) -> Result<Change, Failure> {
        Change::check(catalog.clone(), proposal, self.caller.clone()).await
    }

    async fn dry_run(&self, change: &Change) -> Result<Changed, Failure> {
        let answers = self.admit(change, true).await?;
        let warnings = [change.checked.warnings(true), answers.verdict()?].concat();
        let services = change.checked.receipt.services.clone();
        Ok(Changed { services, warnings, ..Changed::default() })
    }

    async fn commit(&self, change: &Change, deadline: Instant) -> Result<Changed, Failure> {
        let (before, after, command) = (&change.before, change.after(), &change.proposal.command);
        // The deadline is for reaching a quorum. Checks and policies may take longer.
        let time_left = deadline.saturating_duration_since(change.began);

        let answers = self.admit(change, false).await?;
        let mut warnings = match answers.verdict() {
            Ok(warnings) => warnings,
            Err(denial) => {
                admit::record(&self.replica, answers.news(), Instant::now() + time_left).await;
                for denial in answers.denials_of_new(before) {
                    let mut denial = proposal(denial);
                    denial.actor.clone_from(&change.proposal.actor);
                    let _ = self.replica.submit(&denial, Instant::now() + time_left).await;
                }
                return Err(denial);
            }
        };
        let live = self.live_nodes();
        warnings.extend(encryption::prepare(&self.net, &live, before, command).await);

        let deadline = Instant::now() + time_left;
        let Receipt { index, services } =
            self.replica.submit_checked(&change.proposal, change.checked_at, deadline).await?;
        admit::record(&self.replica, answers.news(), deadline).await;
        warnings.extend(change.checked.warnings(false));

        if command.affects_ingress() && after.has(Feature::Ingress) {
            // So that a rule, a certificate or a setting is in force when its command returns.
            facts::until_routed(&self.net, &self.live_nodes(), index, deadline).await;
            warnings.extend(encryption::warnings(&self.live_nodes(), before, after));
        }
        let release = match (command, services.first()) {
            (Command::Deploy { .. }, Some(first)) => {
                self.release_at(&first.name.project, index, deadline).await
            }
            _ => None,
        };
        Ok(Changed { services, warnings, release, index: Some(index), ..Changed::default() })
    }

    /// For a change whose check came before slow work. Its deadline and its events date from now.
    async fn commit_late(&self, mut change: Change) -> Result<Changed, Failure> {
        (change.began, change.proposal.at) = (Instant::now(), mesh_os::clock::wall());
        self.commit(&change, write_deadline()).await
    }

    /// The part of the decision that takes I/O, and so cannot be in the check.
    async fn admit(&self, change: &Change, is_dry_run: bool) -> Result<Answers, Failure> {
        if let Some(Holder { credential, .. }) = &self.caller.holder {
            host_ports::check(&self.net, &self.live_nodes(), credential, change).await?;
        }
        admit::ask(&self.policies, change, &self.caller.actor, is_dry_run).await
    }

    async fn release_at(
        &self,
        project: &str,
        index: Index,
        deadline: Instant,
    ) -> Option<ReleaseNo> {
        let catalog = timeout_at(deadline, self.replica.reach(index)).await.ok()?;
        state::releases_of(&catalog, project).iter().find(|it| it.id == index).map(|it| it.number)
    }

    /// This node, and those that gossip reports as alive.
    pub fn live_nodes(&self) -> BTreeSet<NodeId> {
        self.alive.borrow().iter().copied().chain([self.net.me]).collect()
    }
}
