//! What draining a node would do.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Draft, Input};
use crate::{
    catalog::{Catalog, Command, NodeCommand, Proposal, Rejection},
    ids::{NodeId, RequestId, ServiceName, SlotNo},
    model::{Intent, Node, Scale, Service},
    report::Reports,
    time::Timestamp,
    words::words,
};

/// For one task, or for a slot that has none and whose data is there.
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
    let step = |service: &Service, slot, action, to: Option<NodeId>, reason, volume| DrainStep {
        project: service.name.project.clone(),
        service: service.name.name.clone(),
        slot,
        action,
        node: to.map(|it| catalog.node_name(it)),
        reason,
        volume,
    };
    let stay = |service: &Service, slot| {
        Some(match volume_to_move(catalog, service, slot, node)? {
            Ok((volume, to)) => step(
                service,
                slot,
                DrainAction::Stay,
                Some(to),
                Some(format!("its volume {volume} is there")),
                Some(volume),
            ),
            Err(why) => step(service, slot, DrainAction::Stay, None, Some(why.to_string()), None),
        })
    };
    for id in catalog.services_on(node.id).map(|it| it.id) {
        let service = &scratch.services[&id].clone();
        let input = Input { catalog: &scratch, service, reports, decisions, results, now };
        let mut draft = Draft::new(&input);
        let moves = BTreeMap::from_iter(draft.preview_moves(node.id));
        for task in service.tasks.values().filter(|it| it.node == Some(node.id) && it.end.is_none())
        {
            let is_job = (service.settings.must_complete || service.is_scheduled())
                && service.scale != Scale::Global;
            let plain = |action, reason| step(service, task.slot, action, None, reason, None);
            steps.push(match moves.get(&task.id) {
                Some(Ok(to)) => {
                    let volume = volume_on(catalog, service, task.slot, node)
                        .filter(|it| catalog.plan_move(it, *to).is_ok());
                    step(service, task.slot, DrainAction::Move, Some(*to), None, volume)
                }
                Some(Err(unfit)) => stay(service, task.slot)
                    .unwrap_or_else(|| plain(DrainAction::Stay, Some(unfit.to_string()))),
                None if is_job && task.intent != Intent::Stop => plain(DrainAction::Finish, None),
                None => plain(DrainAction::Stop, None),
            });
        }
        if let Some(plan) = draft.finish().plan {
            apply(&mut scratch, Command::Plan(Box::new(plan)))?;
        }
    }
    for service in catalog.services.values() {
        let one_offs = service.one_offs.values().filter(|it| it.node == node.id);
        steps.extend(
            one_offs.map(|it| step(service, it.slot, DrainAction::Finish, None, None, None)),
        );
        // A job between its runs, or a suspended service, could not start again.
        let is_idle =
            |slot: SlotNo| service.tasks.values().all(|it| it.slot != slot || it.node.is_none());
        let idle = service.homes.iter().filter(|(slot, home)| {
            **home == node.id && is_idle(**slot) && service.scale != Scale::Global
        });
        steps.extend(idle.filter_map(|(slot, _)| stay(service, *slot)));
    }
    // A sidecar goes where its main task does. Each pass reaches one further along a chain.
    while follow_main_steps(catalog, &mut steps) {}
    steps.sort_by_key(|it| (it.project.clone(), it.service.clone(), it.slot));
    Ok(steps)
}

/// Returns whether it changed any.
fn follow_main_steps(catalog: &Catalog, steps: &mut [DrainStep]) -> bool {
    let mut has_changed = false;
    for at in 0..steps.len() {
        let DrainStep { project, service, slot, action, .. } = &steps[at];
        let service = catalog
            .service_named(&ServiceName::new(project, service))
            .filter(|_| *action == DrainAction::Stop);
        let main = service.and_then(|it| {
            Some((
                catalog.main_service(it, it.target())?,
                catalog.main_task(it, it.target(), *slot)?,
            ))
        });
        let Some((main, task)) = main else { continue };
        let is_of_main = |it: &&DrainStep| {
            (&it.project, &it.service, it.slot) == (project, &main.name.name, task.slot)
        };
        if let Some(led) = steps.iter().find(is_of_main).filter(|it| it.action != DrainAction::Stop)
        {
            let (action, node) =
                (led.action, led.node.clone().filter(|_| led.action == DrainAction::Move));
            let step = &mut steps[at];
            (step.action, step.node, step.reason, has_changed) =
                (action, node, Some(format!("it runs beside {}", main.name)), true);
        }
    }
    has_changed
}

fn volume_on(catalog: &Catalog, service: &Service, slot: SlotNo, node: &Node) -> Option<String> {
    let mut names = service
        .templates_in_use()
        .flat_map(|it| it.local_volumes())
        .map(|it| it.name_at(slot, node));
    names.find(|it| catalog.home_of(it) == Ok(node.id))
}

/// With the idlest node that could take it.
fn volume_to_move(
    catalog: &Catalog,
    service: &Service,
    slot: SlotNo,
    node: &Node,
) -> Option<Result<(String, NodeId), Rejection>> {
    let volume = volume_on(catalog, service, slot, node)?;
    let others = catalog.nodes.values().filter(|it| it.id != node.id && it.is_available());
    let plans = others.map(|it| (catalog.plan_move(&volume, it.id), it.id));
    let (plan, to) =
        plans.min_by_key(|(plan, to)| (plan.is_err(), catalog.ledger().tasks_on(*to)))?;
    Some(plan.map(|_| (volume, to)))
}
