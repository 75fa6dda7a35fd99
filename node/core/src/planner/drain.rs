//! What draining a node would do.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Draft, Input};
use crate::{
    catalog::{Catalog, Command, NodeCommand, Proposal, Rejection},
    ids::{NodeId, RequestId, SlotNo},
    model::{Intent, Node, Scale, Service, Task},
    report::Reports,
    time::Timestamp,
    words::words,
};

/// For one task.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DrainStep {
    pub project: String,
    pub service: String,
    pub slot: SlotNo,
    pub action: DrainAction,
    /// Where it would move to, by itself or with `volume`.
    pub node: Option<String>,
    /// Why it stays.
    pub reason: Option<String>,
    /// Moving this would take it along.
    pub volume: Option<String>,
}

words! {
    DrainAction {
        Move = "move",
        /// It is a global service's, or is being replaced already.
        Stop = "stop",
        /// It is a job, and is left to end.
        Finish = "finish",
        Stay = "stay",
    }
}

/// By the built-in placement. Each service is planned on the room that those before it have left.
pub fn preview_drain(
    catalog: &Catalog,
    node: &Node,
    now: Timestamp,
) -> Result<Vec<DrainStep>, Rejection> {
    let apply = |catalog: &mut Catalog, command| {
        catalog.apply(&Proposal::new(RequestId(catalog.index), now, command))
    };
    let (mut scratch, mut steps) = (catalog.clone(), Vec::new());
    apply(&mut scratch, Command::Node(node.id, NodeCommand::Drain(true)))?;
    let (reports, decisions, results) = (&Reports::default(), &BTreeMap::new(), &BTreeMap::new());
    for id in catalog.services_on(node.id).map(|it| it.id) {
        let service = &scratch.services[&id].clone();
        let input = Input { catalog: &scratch, service, reports, decisions, results, now };
        let mut draft = Draft::new(&input);
        let moves = BTreeMap::from_iter(draft.preview_moves(node.id));
        for task in service.tasks.values().filter(|it| it.node == Some(node.id) && it.end.is_none())
        {
            let is_job = (service.settings.must_complete || service.is_scheduled())
                && service.scale != Scale::Global;
            let (action, to, reason, volume) = match moves.get(&task.id) {
                Some(Ok(to)) => (DrainAction::Move, Some(*to), None, None),
                Some(Err(unfit)) => match volume_to_move(catalog, service, task, node) {
                    Some(Ok((volume, to))) => (
                        DrainAction::Stay,
                        Some(to),
                        Some(format!("its volume {volume} is there")),
                        Some(volume),
                    ),
                    Some(Err(why)) => (DrainAction::Stay, None, Some(why.to_string()), None),
                    None => (DrainAction::Stay, None, Some(unfit.to_string()), None),
                },
                None if is_job && task.intent != Intent::Stop => {
                    (DrainAction::Finish, None, None, None)
                }
                None => (DrainAction::Stop, None, None, None),
            };
            let (project, name) = (service.name.project.clone(), service.name.name.clone());
            steps.push(DrainStep {
                project,
                service: name,
                slot: task.slot,
                action,
                node: to.map(|it| catalog.node_name(it)),
                reason,
                volume,
            });
        }
        if let Some(plan) = draft.finish().plan {
            apply(&mut scratch, Command::Plan(Box::new(plan)))?;
        }
    }
    steps.sort_by_key(|it| (it.project.clone(), it.service.clone(), it.slot));
    Ok(steps)
}

/// With the idlest node that could take it.
fn volume_to_move(
    catalog: &Catalog,
    service: &Service,
    task: &Task,
    node: &Node,
) -> Option<Result<(String, NodeId), Rejection>> {
    let volume = service.template(task.revision).local_volumes().next()?.name_at(task.slot, node);
    let others = catalog.nodes.values().filter(|it| it.id != node.id && it.is_available());
    let plans = others.map(|it| (catalog.plan_move(&volume, it.id), it.id));
    let (plan, to) =
        plans.min_by_key(|(plan, to)| (plan.is_err(), catalog.ledger().tasks_on(*to)))?;
    Some(plan.map(|_| (volume, to)))
}
