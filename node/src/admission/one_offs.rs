//! Finding a node for the task of `meshnode run`, and recording the task.

use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::{Command, view::one_offs},
    ids::{Index, NodeId, ServiceId, SlotNo, TaskId},
};
use mesh_planner::UnfitNodes;

use super::{Admission, facts};
use crate::catalog::write_deadline;

pub struct Begun {
    pub task: TaskId,
    pub node: NodeId,
    /// The catalog has the task from this index on.
    pub index: Index,
    pub warnings: Vec<String>,
}

pub async fn begin(
    admission: &Admission,
    service: ServiceId,
    slot: Option<SlotNo>,
    has_command: bool,
) -> Result<Begun, Failure> {
    let catalog = admission.replica.catalog();
    let removed = || FailureKind::NotFound.because("the service has been removed");
    let record = catalog.services.get(&service).ok_or_else(removed)?;
    let one_off = one_offs::place_one_off(&catalog, record, slot).map_err(|unfit| {
        let (name, unfit) = (&record.name, UnfitNodes(unfit));
        FailureKind::Refused.because(format!("no node can run a task of {name}: {unfit}"))
    })?;
    if !has_command {
        one_offs::refuse_second_copy(record, &one_off)?;
    }
    let (task, node) = (TaskId(rand::random()), one_off.node);
    let changed = admission.write(|_| Ok(Command::BeginOneOff { service, task, one_off })).await?;
    let index = admission.replica.fresh(write_deadline()).await?.index;
    if record.target().is_networked() {
        // Otherwise the other hosts would drop the task's first packets.
        facts::until_routed(&admission.net, &admission.live_nodes(), index, write_deadline()).await;
    }
    Ok(Begun { task, node, index, warnings: changed.warnings })
}
