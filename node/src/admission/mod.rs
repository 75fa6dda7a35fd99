//! From a request to a catalog command: what has to be found out or asked before it is proposed.

mod deploy;
mod modules;
mod preflight;
mod removal;
mod volumes;

use std::sync::Arc;

use mesh_api::{Changed, Failure};
use mesh_core::catalog::{Catalog, Command};
pub use modules::load_failure;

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
        let receipt = self.replica.submit(&proposal(command), deadline).await?;
        Ok(Changed { services: receipt.services, ..Changed::default() })
    }
}
