//! Steering a rollout, and scaling.

use std::collections::{BTreeMap, BTreeSet};

use mesh_api::{Changed, Failure, UndoRelease};
use mesh_core::{
    catalog::{Command, Effect, Options, Rejection, ServiceCommand},
    codec::FIRST_FORMAT,
};
use tokio::time::timeout_at;

use super::{Admission, contents::outdated_secrets};
use crate::catalog::{WriteError, proposal, write_deadline};

impl Admission {
    pub async fn steer(
        &self,
        name: &str,
        command: ServiceCommand,
        options: Options,
    ) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        loop {
            let catalog = self.restrict(self.replica.fresh(deadline).await?);
            let service = catalog.find_service(name)?;
            let Some(end) = service.end_of_hold().filter(|_| command == ServiceCommand::Resume)
            else {
                let (may_be_outdated, slot) = match command {
                    ServiceCommand::Undo { .. } | ServiceCommand::Restart => {
                        (!options.takes_current_secrets, None)
                    }
                    ServiceCommand::RestartSlot(slot) => (true, Some(slot)),
                    _ => (false, None),
                };
                let mut changed = self
                    .commit(
                        &proposal(Command::Service(service.id, command)).with(options),
                        deadline,
                    )
                    .await?;
                if may_be_outdated {
                    changed.warnings.extend(outdated_secrets(
                        catalog.whole(),
                        &changed.services,
                        slot,
                    ));
                }
                return Ok(changed);
            };
            let end = if catalog.format > FIRST_FORMAT {
                self.signed(proposal(end))
            } else {
                proposal(end)
            };
            match self.replica.submit(&end, deadline).await {
                Err(WriteError::Rejected(Rejection::Outdated(_) | Rejection::Deposed)) => continue,
                written => written?,
            };
            let services = vec![service.submission(Effect::Reconfigure, Vec::new())];
            return Ok(Changed { services, ..Changed::default() });
        }
    }

    pub async fn undo_release(
        &self,
        project: String,
        request: UndoRelease,
    ) -> Result<Changed, Failure> {
        let UndoRelease { to, current_secrets, message } = request;
        let deadline = write_deadline();
        let catalog = self.restrict(self.replica.fresh(deadline).await?);
        let (release, targets) = catalog.undo_targets(&project, to)?;
        let options =
            Options { takes_current_secrets: current_secrets, message, ..Options::default() };
        let command = Command::UndoRelease { project, to: Some(release) };
        let mut changed = self.commit(&proposal(command).with(options), deadline).await?;
        let one_shots = targets
            .iter()
            .map(|(id, to)| (&catalog.services[id], to))
            .filter(|(it, to)| it.is_one_shot_at(**to));
        changed.warnings.extend(one_shots.map(|(it, _)| {
            format!("{} is a one-shot: it is not run again, and what it did stays", it.name)
        }));
        if !current_secrets {
            changed.warnings.extend(outdated_secrets(catalog.whole(), &changed.services, None));
        }
        Ok(Changed { release: Some(release), ..changed })
    }

    pub async fn scale(&self, counts: BTreeMap<String, u32>) -> Result<Changed, Failure> {
        let deadline = write_deadline();
        let catalog = self.restrict(self.replica.fresh(deadline).await?);
        let (mut command, mut volumes) = (Vec::new(), BTreeSet::new());
        for (name, count) in counts {
            let service = catalog.find_service(&name)?;
            command.push((service.id, count));
            volumes.extend(service.volumes_of_new_slots(count));
        }
        let copies = timeout_at(deadline, self.find_copies(&volumes)).await;
        let copies = copies.map_err(|_| WriteError::NoQuorum(self.replica.missing_voters()))?;
        let warnings = self.record_copies(&copies, deadline).await?;
        let changed = self.commit(&proposal(Command::Scale(command)), deadline).await?;
        Ok(Changed { warnings: [warnings, changed.warnings].concat(), ..changed })
    }
}
