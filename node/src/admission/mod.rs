//! From a request to a catalog command: what has to be found out or asked before it is proposed.

mod admit;
mod contents;
mod copies;
mod deploy;
mod encryption;
mod foreign_images;
mod host_ports;
mod images;
mod ingress;
mod inquiry;
mod modules;
mod moves;
mod nodes;
mod one_off;
mod preflight;
mod removal;
mod rollouts;
mod volumes;

use std::{sync::Arc, time::Duration};

use admit::Admitted;
use futures::future::join_all;
use mesh_api::{Changed, Failure};
use mesh_core::{
    catalog::{Catalog, Command, Proposal, Receipt, check_change_size},
    codec::{self, FIRST_FORMAT, Since},
    ids::{Digest, Index},
    model::{Credential, ReleaseNo},
};
use mesh_wire::peer::Settle;

use tokio::time::{Instant, timeout_at};

use crate::{
    catalog::{Replica, proposal, write_deadline},
    images::ImageLibrary,
    net::{Alive, Net},
    policy::PolicyLibrary,
};

const ROUTING_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Admission {
    pub net: Arc<Net>,
    pub replica: Arc<Replica>,
    pub alive: Alive,
    pub policies: Arc<PolicyLibrary>,
    pub images: Arc<ImageLibrary>,
    /// On whose behalf, as `USER@NODE` or `credential:NAME`. The API gives each request a copy that has it.
    pub actor: Option<String>,
    /// Absent for a user of the socket.
    pub holder: Option<Holder>,
}

/// Who has shown a credential.
#[derive(Clone)]
pub struct Holder {
    pub key: Digest,
    pub credential: Arc<Credential>,
}

impl Admission {
    /// Makes a command from the current catalog and commits it, all within one write's time.
    pub async fn write(
        &self,
        make: impl FnOnce(&Catalog) -> Result<Command, Failure>,
    ) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        let command = make(&self.restrict(self.replica.fresh(deadline).await?))?;
        self.commit(&proposal(command), deadline).await
    }

    /// As much of `catalog` as the caller may see, to look names up in.
    pub fn restrict(&self, catalog: Arc<Catalog>) -> Arc<Catalog> {
        self.holder.iter().fold(catalog, |catalog, it| catalog.restricted_to(&it.credential))
    }

    /// With the caller's credential, which every [check](Catalog::check) then holds it to.
    fn scoped(&self, proposal: Proposal) -> Proposal {
        Proposal { credential: Since(self.holder.as_ref().map(|it| it.key)), ..proposal }
    }

    async fn commit(&self, proposal: &Proposal, deadline: Instant) -> Result<Changed, Failure> {
        let proposal = &self.scoped(proposal.clone());

        // The leader checks too, but one of an older release knows neither these rules nor who is
        // too old. Only a current catalog may say no.
        let (mut catalog, encoded_at) = (self.replica.catalog(), codec::format_of(proposal));
        if catalog.check(proposal, encoded_at) != Ok(catalog.format) {
            catalog = self.replica.fresh(deadline).await?;
        }
        let format = catalog.check(proposal, encoded_at)?;
        // Naming the actor takes the second level, and is no reason to raise the mesh to that.
        let proposal =
            &if format > FIRST_FORMAT { self.signed(proposal.clone()) } else { proposal.clone() };
        // However long these take, that says nothing of the quorum.
        let began = Instant::now();
        check_growth(&catalog, proposal).await?;
        self.check_host_ports(&catalog, proposal).await?;
        let Admitted { mut warnings, decisions } =
            self.admit(&catalog, proposal, false, deadline).await?;
        warnings.extend(self.prepare_encryption(&catalog, &proposal.command).await);
        let deadline = deadline + began.elapsed();
        let Receipt { index, services } = self.replica.submit(proposal, deadline).await?;
        self.record(decisions, deadline).await;
        if format > FIRST_FORMAT && proposal.command.affects_ingress() {
            self.until_routed(index, deadline).await;
        }
        warnings.extend((format > catalog.format).then(|| {
            format!(
                "this change raised the mesh to format {format}: no node can go back to an earlier \
                 release from now on"
            )
        }));
        if format > FIRST_FORMAT
            && proposal.command.affects_ingress()
            && !catalog.encrypts_traffic()
        {
            warnings.extend(self.encryption_warnings());
        }
        let release = match (&proposal.command, services.first()) {
            (Command::Deploy { .. }, Some(first)) => {
                self.release_at(&first.name.project, index, deadline).await
            }
            _ => None,
        };
        Ok(Changed { services, warnings, release, index: Some(index), ..Changed::default() })
    }

    async fn release_at(
        &self,
        project: &str,
        index: Index,
        deadline: Instant,
    ) -> Option<ReleaseNo> {
        let catalog = timeout_at(deadline, self.replica.reach(index)).await.ok()?;
        catalog.releases_of(project).iter().find(|it| it.id == index).map(|it| it.number)
    }

    /// With who asks. Only the second level holds that.
    fn signed(&self, proposal: Proposal) -> Proposal {
        Proposal { actor: Since(self.actor.clone()), ..proposal }
    }

    /// So that a rule, a certificate or a setting is in force by the time that its command returns.
    async fn until_routed(&self, index: Index, deadline: Instant) {
        let mut nodes = self.alive.borrow().clone();
        nodes.insert(self.net.me);
        let settle = |node| self.net.call(node, Settle { index }, ROUTING_TIMEOUT);
        let _ = timeout_at(deadline, join_all(Vec::from_iter(nodes.into_iter().map(settle)))).await;
    }
}

/// For a dry run.
fn format_warning(before: &Catalog, after: &Catalog) -> Option<String> {
    (after.format > before.format).then(|| format!("this change would raise the mesh to format {}, after which no node can go back to an earlier release", after.format))
}

async fn check_growth(catalog: &Arc<Catalog>, proposal: &Proposal) -> Result<(), Failure> {
    if !proposal.command.stores_data() {
        return Ok(());
    }
    check_change_size(codec::size_of(proposal))?;
    let (catalog, proposal) = (catalog.clone(), proposal.clone());
    let checking = tokio::task::spawn_blocking(move || catalog.check_growth(&proposal));
    Ok(checking.await.map_err(anyhow::Error::from)??)
}
