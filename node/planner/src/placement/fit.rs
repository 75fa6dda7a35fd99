//! Whether a task can go to a node, and whether it can start beside the task that it replaces.

use mesh_core::{
    catalog::{Claim, Claims, NodeCapacity, Unfit, state, view},
    ids::{NodeId, ServiceName},
    model::{Intent, Node, Order, Role, Scale, Service, Task},
};

use crate::{Draft, replication::gates, sidecars};

#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    AnyNode,
    /// Any node but the one that the task's slot is on.
    OtherNodes,
}

/// `claims` is what the service uses on each node, with the placements so far.
pub fn check(
    draft: &Draft,
    claims: &Claims,
    task: &Task,
    node: &Node,
    scope: Scope,
) -> Result<(), Unfit> {
    let (service, template) = (&draft.service, draft.template(task));
    let main = followed_service(draft, task);
    if let Some(main) = main
        && sidecars::main_task(draft, task).is_none_or(|it| it.node != Some(node.id))
    {
        return Err(Unfit::Without(ServiceName::new(&service.name.project, main)));
    }
    let is_new_here = || main.is_none() && Some(node.id) != home(draft, task);
    if let Some(sidecar) = stranded_sidecar(draft, task, node).filter(|_| is_new_here()) {
        return Err(Unfit::Sidecar(sidecar.name.clone()));
    }
    let pin = service.pin(task.slot, task.revision);
    let awaited = view::data::awaited_node(draft.catalog, service, task.slot, task.revision);
    let witness = gates::node_of_witness(draft, task.slot);
    if [pin, awaited, witness].into_iter().flatten().any(|it| it != node.id) {
        return Err(Unfit::AwayFromData);
    }
    if scope == Scope::OtherNodes && Some(node.id) == draft.destination(task.slot) {
        return Err(Unfit::Current);
    }
    // That slot may have no task yet, as after a suspension, and needs the node for itself.
    let is_its_home = |slot| slot != task.slot && service.homes.get(&slot) == Some(&node.id);
    if service.replication.is_some() && is_new_here() && draft.slots().any(is_its_home) {
        return Err(Unfit::OtherCopy);
    }
    if node.flaps.quarantined_until() > draft.now
        && is_new_here()
        && !has_its_copy(draft, task, node)
    {
        return Err(Unfit::Quarantined);
    }
    let mut room = NodeCapacity::new(draft.catalog, draft.input.service, node);
    room.admits(template)?;
    // A lost node's other tasks are placed first, and must leave room for those that fail over.
    if is_new_here() && pin.is_none() {
        room.others.add(&view::standby::awaited_claim(draft.catalog, node.id));
    }
    room.holds(template, &claim_with(draft, claims, task, node.id))?;
    state::admit_data(draft.catalog, &draft.volumes, service, task, node)
}

/// A replica that was given up for lost, and found no other node, goes back to its copy.
fn has_its_copy(draft: &Draft, task: &Task, node: &Node) -> bool {
    let mut names = draft.template(task).local_volumes().map(|it| it.name_in(task.slot));
    draft.service.replication.is_some()
        && names.any(|it| state::home_of(draft.catalog, &it) == Ok(node.id))
}

/// What the service would use on `node` with `task` placed there.
pub fn claim_with(draft: &Draft, claims: &Claims, task: &Task, node: NodeId) -> Claim {
    let siblings = Vec::from_iter(draft.tasks_in(task.slot).filter(|it| it.node == Some(node)));
    let mut claim = claims.get(&node).cloned().unwrap_or_default();
    claim.subtract(&Claim::of_slot(&draft.service, siblings.iter().copied()));
    claim.add(&Claim::of_slot(&draft.service, siblings.into_iter().chain([task])));
    claim
}

pub fn home(draft: &Draft, task: &Task) -> Option<NodeId> {
    draft.service.homes.get(&task.slot).copied().or(draft.destination(task.slot))
}

/// The node that `task` must run on, if there is only one.
pub fn pin(draft: &Draft, task: &Task) -> Option<NodeId> {
    let beside = followed_service(draft, task).and_then(|_| sidecars::main_task(draft, task)?.node);
    beside.or_else(|| draft.service.pin(task.slot, task.revision))
}

/// The main service, if that decides the sidecar's node. A sidecar that shares nothing with it
/// stays with its own data instead.
fn followed_service<'d>(draft: &'d Draft, task: &Task) -> Option<&'d str> {
    let sidecar = draft.template(task).sidecar()?;
    (sidecar.shares_anything() || draft.service.pin(task.slot, task.revision).is_none())
        .then_some(&sidecar.of)
}

/// One of the service's sidecars that could not follow `task` to `node`.
fn stranded_sidecar<'a>(draft: &Draft<'a>, task: &Task, node: &Node) -> Option<&'a Service> {
    let consumers = draft.service.bindings.keys().filter_map(|id| draft.catalog.services.get(id));
    consumers.map(|it| &**it).find(|other| {
        let template = other.target();
        let sidecar = template.sidecar().filter(|it| it.of == draft.service.name.name);
        let must_follow = sidecar.is_some_and(|it| it.shares_anything())
            && !other.is_stopped()
            && other.removal.is_none()
            && other.scale != Scale::Global;
        let can_follow = || {
            other.pin(task.slot, other.rollout.target).is_none_or(|it| it == node.id)
                && template.placement.constraints.iter().all(|it| it.admits(node))
                && template.container().is_none_or(|it| it.image.runs_on(&node.profile.arch))
        };
        must_follow && !can_follow()
    })
}

/// Whether `task` should start before the task that it replaces has stopped, if there is room.
pub fn starts_first(draft: &Draft, task: &Task, scope: Scope) -> bool {
    let service = &draft.service;
    let is_wanted = scope == Scope::OtherNodes
        || sidecars::is_beside_successor(draft, task)
            && !service.has_data(task.slot, task.revision)
        || task.role == Role::Candidate && service.config().order == Order::StartFirst;
    is_wanted
        && !draft.tasks_in(task.slot).chain([task]).any(|it| draft.template(it).singleton)
        && !shares_data_with_predecessor(draft, task, scope)
}

/// Whether `task`, if it started now, would write to data that another task of its slot is writing.
fn shares_data_with_predecessor(draft: &Draft, task: &Task, scope: Scope) -> bool {
    let (service, may_stay) = (&draft.service, scope == Scope::AnyNode);
    let mut running = draft.tasks_in(task.slot).filter(|it| {
        it.id != task.id
            && it.intent != Intent::Prepare
            && it.end.is_none()
            && !draft.is_on_lost_node(it)
    });
    running.any(|other| {
        let [new, old] = [task, other].map(|it| service.exclusive_data(it.revision));
        new.intersection(&old).any(|(_, is_shared)| may_stay || *is_shared)
            // Adding or removing a recipe changes how the first slot's volume is spelled.
            || may_stay && service.replication.is_some()
            || may_stay && service.has_unrecorded_data(other.slot, other.revision)
            || may_stay
                && borrows_exclusive_data(draft, task)
                && borrows_exclusive_data(draft, other)
    })
}

/// Through `volumes_from`.
fn borrows_exclusive_data(draft: &Draft, task: &Task) -> bool {
    let borrowed = draft.template(task).sidecar().into_iter().flat_map(|it| &it.volumes_from);
    let mut lenders = borrowed.filter(|(_, read_only)| !read_only).filter_map(|(name, _)| {
        draft.catalog.service_named(&ServiceName::new(&draft.service.name.project, name))
    });
    lenders.any(|it| !it.exclusive_data(it.rollout.target).is_empty())
}
