//! Deleting a volume.

use std::time::Duration;

use mesh_api::{Changed, Failure, FailureKind};
use mesh_core::catalog::Command;
use mesh_wire::peer::DeleteVolume;

use super::Admission;
use crate::catalog::write_deadline;

const DELETION_TIMEOUT: Duration = Duration::from_secs(600);

impl Admission {
    /// The data goes first and the record last, so that a failure can be repeated.
    pub async fn remove_volume(&self, name: String) -> Result<Changed, Failure> {
        let catalog = self.replica.fresh(write_deadline()).await?;
        let volume = catalog.unused_volume(&name)?;
        if let Some(lost) =
            volume.nodes().find(|id| catalog.nodes.get(id).is_some_and(|node| node.is_lost()))
        {
            let lost = catalog.node_name(lost);
            return Err(FailureKind::Refused.because(format!(
            "volume {name} is on the lost node {lost}; wait for it, or give it up with `node rm --force`"
        )));
        }
        for node in volume.nodes() {
            let call = DeleteVolume { name: name.clone(), index: catalog.index };
            let deleted = self.net.call(node, call, DELETION_TIMEOUT).await;
            deleted.unwrap_or_else(|error| Err(format!("{error:#}"))).map_err(|why| {
                FailureKind::Internal.because(format!(
                    "cannot delete volume {name} on {}: {why}",
                    catalog.node_name(node)
                ))
            })?;
        }
        self.write(|_| Ok(Command::ForgetVolume(name))).await
    }
}
