//! Steering a rollout, and scaling.

use std::collections::{BTreeMap, BTreeSet};

use mesh_api::{Changed, Failure};
use mesh_core::catalog::{Command, Effect, Rejection, ServiceCommand};

use super::Admission;
use crate::catalog::{WriteError, proposal, write_deadline};

impl Admission {
    pub async fn steer(&self, name: &str, command: ServiceCommand) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        loop {
            let service = self.replica.fresh(deadline).await?.find_service(name)?.clone();
            let Some(end) = service.end_of_hold().filter(|_| command == ServiceCommand::Resume)
            else {
                return self
                    .commit(&proposal(Command::Service(service.id, command)), deadline)
                    .await;
            };
            match self.replica.submit(&proposal(end), deadline).await {
                Err(WriteError::Rejected(Rejection::Outdated(_) | Rejection::Deposed)) => continue,
                written => written?,
            };
            let services = vec![service.submission(Effect::Reconfigure, Vec::new())];
            return Ok(Changed { services, ..Changed::default() });
        }
    }

    pub async fn scale(&self, counts: BTreeMap<String, u32>) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        let catalog = self.replica.fresh(deadline).await?;
        let (mut command, mut volumes) = (Vec::new(), BTreeSet::new());
        for (name, count) in counts {
            let service = catalog.find_service(&name)?;
            command.push((service.id, count));
            volumes.extend(service.volumes_of_new_slots(count));
        }
        let warnings = self.record_copies(&self.find_copies(&volumes).await, deadline).await?;
        let changed = self.commit(&proposal(Command::Scale(command)), deadline).await?;
        Ok(Changed { warnings: [warnings, changed.warnings].concat(), ..changed })
    }
}
