//! What draining a node would do.

use std::collections::BTreeMap;

use mesh_core::{
    catalog::{Catalog, Command, NodeCommand, Proposal, Rejection, state},
    ids::{RequestId, ServiceId, ServiceName, SlotNo},
    model::{Destinations, Intent, Node, Scale, Service, Task},
    policy::{Answer, Hook, Question},
    report::Reports,
    status::{DrainAction, DrainStep},
    time::Timestamp,
};

use super::evacuation::can_relocate;
use crate::{
    Draft, Input, Outbox,
    placement::{Scope, Wave, preview_question},
    replication::gates,
};

pub struct DrainPreview {
    pub steps: Vec<DrainStep>,
    pub destinations: Destinations,
    /// For the services that have a `placement` policy. Preview again with their answers.
    pub questions: Vec<(ServiceId, Question)>,
}

/// Each service gets the capacity that those before it have left.
pub fn preview_drain(
    catalog: &Catalog,
    node: &Node,
    answers: &BTreeMap<ServiceId, Answer>,
    now: Timestamp,
) -> Result<DrainPreview, Rejection> {
    let (mut questions, mut destinations) = (Vec::new(), Destinations::new());
    let apply = |catalog: &mut Catalog, command| {
        catalog.apply(&Proposal::new(RequestId(catalog.index), now, command))
    };
    let (mut scratch, mut steps) = (catalog.clone(), Vec::new());
    apply(&mut scratch, Command::Node(node.id, NodeCommand::Drain(true)))?;
    let (reports, decisions, results) = (&Reports::default(), &BTreeMap::new(), &BTreeMap::new());
    for id in catalog.services_on(node.id).map(|it| it.id) {
        let service = &scratch.services[&id].clone();
        let input = Input { catalog: &scratch, service, reports, decisions, results, now };
        let (mut draft, mut out) = (Draft::new(&input), Outbox::new(&input));
        let released = gates::release_copies(&draft, node.id);
        let is_cloned = released.is_some();
        draft.apply(released);
        let mut wave = Wave::new(draft.clone());
        let leaving = draft.tasks_where(|it| it.node == Some(node.id) && it.end.is_none());
        let movable = leaving.iter().filter(|it| can_relocate(&draft, it));
        let moving = Vec::from_iter(movable.map(|it| draft.new_replacement(it.slot, it.revision)));
        if catalog.policies.is_chosen(service, Hook::Placement) {
            questions.extend(preview_question(&wave, &moving).map(|it| (id, it)));
        }
        let preferred = |slot| {
            let name = answers.get(&id)?.node_at(moving.iter().position(|it| it.slot == slot)?)?;
            scratch.find_node(name).ok().map(|it| &**it)
        };
        for task in leaving {
            let is_job = (service.settings.must_complete || service.is_scheduled())
                && service.scale != Scale::Global;
            let (slot, new) = (task.slot, draft.new_replacement(task.slot, task.revision));
            let step = if !can_relocate(&draft, task) {
                let finishes = is_job && task.intent != Intent::Stop;
                step(service, slot, if finishes { DrainAction::Finish } else { DrainAction::Stop })
            } else if let Some(placed @ Task { node: Some(to), .. }) =
                wave.choose(&new, preferred(slot), Scope::OtherNodes)
            {
                wave.place(placed);
                destinations.entry(id).or_default().insert(slot, to);
                let volume = volume_on(catalog, service, slot, node);
                let volume =
                    volume.filter(|it| !is_cloned && state::plan_move(catalog, it, to).is_ok());
                let node = Some(catalog.node_name(to));
                DrainStep { node, volume, ..step(service, slot, DrainAction::Move) }
            } else {
                stay_with_volume(catalog, service, slot, node).unwrap_or_else(|| DrainStep {
                    reason: Some(wave.unfit_nodes(&new, Scope::OtherNodes).to_string()),
                    ..step(service, slot, DrainAction::Stay)
                })
            };
            let is_primary = service.replication.as_ref().is_some_and(|it| it.primary == slot);
            steps.push(DrainStep { hands_over: is_primary && is_cloned, ..step });
        }
        draft.apply(wave.finish(&mut out));
        if let Some(plan) = out.finish(draft).plan {
            apply(&mut scratch, Command::Plan(Box::new(plan)))?;
        }
    }
    for service in catalog.services.values() {
        let one_offs = service.one_offs.values().filter(|it| it.node == node.id);
        steps.extend(one_offs.map(|it| step(service, it.slot, DrainAction::Finish)));
        // A job between its runs, or a suspended service, could not start again.
        let is_idle =
            |slot: SlotNo| service.tasks.values().all(|it| it.slot != slot || it.node.is_none());
        let idle = service.homes.iter().filter(|(slot, home)| {
            **home == node.id && is_idle(**slot) && service.scale != Scale::Global
        });
        steps.extend(idle.filter_map(|(slot, _)| stay_with_volume(catalog, service, *slot, node)));
    }
    // A sidecar follows its main task. Each pass handles one more link of a chain of sidecars.
    while follow_main_steps(catalog, &mut steps) {}
    steps.sort_by_key(|it| (it.project.clone(), it.service.clone(), it.slot));
    Ok(DrainPreview { steps, destinations, questions })
}

/// Returns whether any step changed.
fn follow_main_steps(catalog: &Catalog, steps: &mut [DrainStep]) -> bool {
    let mut has_changed = false;
    for at in 0..steps.len() {
        let DrainStep { project, service, slot, action, .. } = &steps[at];
        let service = catalog.service_named(&ServiceName::new(project, service));
        let Some(service) = service.filter(|_| *action == DrainAction::Stop) else { continue };
        let main = state::main_service(catalog, service, service.target());
        let task = state::main_task(catalog, service, service.target(), *slot);
        let Some((main, task)) = main.zip(task) else { continue };
        let is_of_main = |it: &&DrainStep| {
            (&it.project, &it.service, it.slot) == (project, &main.name.name, task.slot)
        };
        if let Some(led) = steps.iter().find(is_of_main).filter(|it| it.action != DrainAction::Stop)
        {
            let (action, node) =
                (led.action, led.node.clone().filter(|_| led.action == DrainAction::Move));
            let step = &mut steps[at];
            (step.action, step.node, step.reason, has_changed) =
                (action, node, Some(format!("the task is a sidecar of {}", main.name)), true);
        }
    }
    has_changed
}

fn volume_on(catalog: &Catalog, service: &Service, slot: SlotNo, node: &Node) -> Option<String> {
    let mut names = service
        .templates_in_use()
        .flat_map(|it| it.local_volumes())
        .map(|it| it.name_at(slot, node));
    names.find(|it| state::home_of(catalog, it) == Ok(node.id))
}

/// The step for a slot that one of its volumes keeps on `node`. It suggests the volume's
/// standby, or else the least loaded node that the volume could move to.
fn stay_with_volume(
    catalog: &Catalog,
    service: &Service,
    slot: SlotNo,
    node: &Node,
) -> Option<DrainStep> {
    let volume = volume_on(catalog, service, slot, node)?;
    let others = catalog.nodes.values().filter(|it| it.id != node.id && it.is_available());
    let plans = others.map(|it| (state::plan_move(catalog, &volume, it.id), it.id));
    let (set, record) = (catalog.standbys.of_volume(&volume), catalog.volume(&volume).ok()?);
    let (plan, to) = plans.min_by_key(|(plan, to)| {
        let has_other_data = record.has_other_data_on(*to);
        let is_standby = set.is_some_and(|it| it.nodes.contains(to));
        (plan.is_err(), !is_standby, has_other_data, catalog.ledger().tasks_on(*to))
    })?;
    let (reason, node, volume) = match plan {
        Ok(_) => {
            (format!("volume {volume} is on this node"), Some(catalog.node_name(to)), Some(volume))
        }
        Err(refusal) => (refusal.to_string(), None, None),
    };
    Some(DrainStep { reason: Some(reason), node, volume, ..step(service, slot, DrainAction::Stay) })
}

fn step(service: &Service, slot: SlotNo, action: DrainAction) -> DrainStep {
    let ServiceName { project, name: service } = service.name.clone();
    let (node, reason, volume, hands_over) = Default::default();
    DrainStep { project, service, slot, action, node, reason, volume, hands_over }
}
