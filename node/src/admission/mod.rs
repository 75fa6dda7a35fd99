//! From a request to a catalog command: what has to be found out or asked before it is proposed.

mod deploy;
mod modules;
mod nodes;
mod preflight;
mod removal;
mod rollouts;
mod volumes;

use std::sync::Arc;

use mesh_api::{Changed, Failure};
use mesh_core::{
    catalog::{Catalog, Command, Proposal, check_change_size},
    codec,
};
pub use modules::load_failure;
use tokio::time::Instant;

use crate::{
    catalog::{Replica, proposal, write_deadline},
    net::{Alive, Net},
    policy::PolicyLibrary,
};

pub struct Admission {
    pub net: Arc<Net>,
    pub replica: Arc<Replica>,
    pub alive: Alive,
    pub policies: Arc<PolicyLibrary>,
}

impl Admission {
    /// Makes a command from the current catalog and commits it, all within one write's time.
    pub async fn write(
        &self,
        make: impl FnOnce(&Catalog) -> Result<Command, Failure>,
    ) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        let command = make(&*self.replica.fresh(deadline).await?)?;
        self.commit(&proposal(command), deadline).await
    }

    async fn commit(&self, proposal: &Proposal, deadline: Instant) -> Result<Changed, Failure> {
        // The leader checks too, but one of an older release knows neither these rules nor who is
        // too old. Only a current catalog may say no.
        let (mut catalog, encoded_at) = (self.replica.catalog(), codec::format_of(proposal));
        if catalog.check(proposal, encoded_at) != Ok(catalog.format) {
            catalog = self.replica.fresh(deadline).await?;
        }
        let format = catalog.check(proposal, encoded_at)?;
        check_growth(&catalog, proposal).await?;
        let services = self.replica.submit(proposal, deadline).await?.services;
        let warnings = Vec::from_iter((format > catalog.format).then(|| {
            format!(
                "this change raised the mesh to format {format}: no node can go back to an earlier \
                 release from now on"
            )
        }));
        Ok(Changed { services, warnings, ..Changed::default() })
    }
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
