//! Finding a node for the task of a `run`, and recording it.

use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::Command,
    ids::{Index, NodeId, ServiceId, SlotNo, TaskId},
    planner::UnfitNodes,
};

use super::Admission;
use crate::catalog::{proposal, write_deadline};

impl Admission {
    /// Returns its node, an index at which the catalog has it, and any warnings.
    pub async fn begin_one_off(
        &self,
        service: ServiceId,
        slot: Option<SlotNo>,
        task: TaskId,
        has_command: bool,
    ) -> Result<(NodeId, Index, Vec<String>), Failure> {
        let (deadline, catalog) = (write_deadline(), self.replica.catalog());
        let record = catalog
            .services
            .get(&service)
            .ok_or_else(|| FailureKind::NotFound.because("the service has been removed"))?;
        let one_off = catalog.place_one_off(record, slot).map_err(|unfit| {
            FailureKind::Refused.because(format!(
                "no node can run a task of {}: {}",
                record.name,
                UnfitNodes(unfit)
            ))
        })?;
        if !has_command {
            catalog.refuse_second_copy(record, &one_off)?;
        }
        let node = one_off.node;
        let changed = self
            .commit(&proposal(Command::BeginOneOff { service, task, one_off }), deadline)
            .await?;
        let index = self.replica.fresh(write_deadline()).await?.index;
        if record.target().is_networked() {
            // Or the other hosts would drop its first packets.
            self.until_routed(index, write_deadline()).await;
        }
        Ok((node, index, changed.warnings))
    }
}
