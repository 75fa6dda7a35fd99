//! Steering a rollout, and scaling.

use std::collections::BTreeMap;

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
        let (catalog, mut warnings) = (self.replica.catalog(), Vec::new());
        for (name, count) in &counts {
            let Ok(service) = catalog.find_service(name) else { continue };
            let volumes = service.volumes_of_new_slots(*count);
            warnings.extend(self.record_copies(&self.find_copies(&volumes).await).await?);
        }
        let changed = self.write(|catalog| {
            let counts =
                counts.iter().map(|(name, count)| Ok((catalog.find_service(name)?.id, *count)));
            Ok(Command::Scale(counts.collect::<Result<_, Failure>>()?))
        });
        let changed = changed.await?;
        Ok(Changed { warnings: [warnings, changed.warnings].concat(), ..changed })
    }
}
