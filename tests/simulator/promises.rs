//! What must hold at every step, and at the end.

use std::collections::{BTreeMap, BTreeSet};

use mesh_core::{
    agent::Assignment,
    catalog::{Catalog, Plan, Rejection, Verdict},
    ids::NodeId,
    model::{Course, Intent, Phase, Role, Scale, Service, Supervisor, Task, TaskState},
    report::Reports,
    status::task_state,
};

use crate::{host::Host, world::World};

type Hosts = BTreeMap<NodeId, Host>;

fn running(hosts: &Hosts) -> impl Iterator<Item = &Assignment> {
    hosts
        .values()
        .flat_map(|host| host.keepers.values())
        .filter(|it| it.is_running())
        .map(|it| &it.assignment)
}

pub fn singletons_never_overlap(hosts: &Hosts) {
    let mut seen = BTreeSet::new();
    for assignment in running(hosts).filter(|it| it.template.singleton) {
        assert!(seen.insert(assignment.service), "two tasks of a singleton run");
    }
}

pub fn plan_was_judged_rightly(
    verdict: &Verdict,
    supervisor: Option<Supervisor>,
    node: NodeId,
    epoch: u64,
) {
    assert!(
        verdict.is_err() || supervisor == Some(Supervisor { node, epoch }),
        "a deposed supervisor's plan took effect"
    );
    assert!(
        !matches!(verdict, Err(Rejection::Invalid(_))),
        "the planner made a faulty plan: {verdict:?}"
    );
}

pub fn stop_is_justified(catalog: &Catalog, assignment: &Assignment, is_sick: bool) {
    let task =
        catalog.services.get(&assignment.service).and_then(|it| it.tasks.get(&assignment.task));
    assert!(
        is_sick || task.is_none_or(|it| it.intent == Intent::Stop),
        "a task was stopped with no recorded intent"
    );
}

pub fn no_healthy_task_is_given_up(
    catalog: &Catalog,
    service: &Service,
    reports: &Reports,
    plan: &Plan,
) {
    let is_healthy = |task: &Task| task_state(catalog, reports, task) == TaskState::Running;
    // One that has failed, and is healthy again, may be replaced for that failure.
    let stopped = |task: &Task| {
        let is_given_up = |new: &Task| new.intent == Intent::Stop && new.judged == task.judged;
        let mut edits = plan.changes.tasks.iter();
        edits.any(|(id, new)| *id == task.id && new.as_ref().is_none_or(is_given_up))
    };
    // Scaling, removal and rollouts stop tasks for reasons of their own.
    if !plan.changes.slots.is_empty()
        || service.tasks.values().any(|it| it.role == Role::Candidate || it.role == Role::Extra)
    {
        return;
    }
    for original in service.tasks.values().filter(|it| it.is(Role::Superseded)) {
        let slot = || {
            service
                .tasks
                .values()
                .filter(|it| it.slot == original.slot && it.intent != Intent::Stop)
        };
        let had_one = slot().any(is_healthy);
        assert!(
            !had_one || slot().any(|it| is_healthy(it) && !stopped(it)),
            "a healthy task was given up for an unhealthy one"
        );
    }
}

/// Checks one step of the catalog's history.
pub fn between(before: &Catalog, after: &Catalog, hosts: &Hosts) {
    for old in before.services.values() {
        let is_forced = old.removal.is_some_and(|removal| removal.force);
        match after.services.get(&old.id) {
            Some(new) if new.version == old.version => {}
            Some(new) => service_changed(old, new, after),
            None => {
                assert!(old.removal.is_some() && before.providers_of(old.id).next().is_none());
                assert!(
                    is_forced || running(hosts).all(|it| it.service != old.id),
                    "a record went before its tasks"
                );
            }
        }
    }
}

fn service_changed(old: &Service, new: &Service, catalog: &Catalog) {
    let (was, is) = (&old.rollout, &new.rollout);
    if was.id == is.id {
        assert!(!was.goes_back() || is.target == was.target, "a rollback was rolled back");
        let mut counted = was
            .failed
            .iter()
            .filter(|slot| new.slots.contains_key(*slot) && was.course == is.course);
        let is_retried = |slot| is.retries.get(slot) > was.retries.get(slot);
        assert!(
            counted.all(|slot| is.failed.contains(slot) || is_retried(slot)),
            "a failure was forgotten"
        );
        assert!(
            was.course == is.course
                || is.course == Course::Rollback && new.revisions[&is.target].stable_at.is_some()
        );
    }
    assert!(new.protected_revisions().iter().all(|it| new.revisions.contains_key(it)));
    assert!(
        old.newest_stable(None).is_none() || new.newest_stable(None).is_some(),
        "the stable revision was cleaned up"
    );
    let is_dismantled = new.removal.is_some()
        && new.slots.is_empty()
        && !old.slots.is_empty()
        && new.scale != Scale::Replicas(0)
        && new.scale != Scale::Global;
    assert!(
        !is_dismantled || new.bindings.is_empty(),
        "a provider was stopped before it was unbound"
    );

    assert_eq!(catalog.ledger(), catalog.clone().reindexed().ledger(), "the ledger has drifted");

    let mut holders = BTreeSet::new();
    for task in new.tasks.values() {
        let holds_slot = task.is(Role::Primary) || task.is(Role::Candidate);
        assert!(
            !holds_slot || holders.insert((task.slot, task.role == Role::Primary)),
            "a slot has two tasks in one role"
        );
        let earlier = old.tasks.get(&task.id);
        assert!(earlier.is_none_or(
            |it| it.intent <= task.intent && it.node.is_none_or(|node| Some(node) == task.node)
        ));
        if let Some(node) = task.node.filter(|_| earlier.is_none_or(|it| it.node.is_none())) {
            let template = new.template(task.revision);
            assert!(
                template.placement.constraints.iter().all(|it| it.admits(&catalog.nodes[&node]))
            );
            assert!(
                !template.has_local_state()
                    || old.homes.get(&task.slot).is_none_or(|home| *home == node),
                "a task left its data"
            );
            let reserved = catalog.ledger().totals()[&node].reserved.millicpus;
            assert!(
                reserved <= catalog.nodes[&node].profile.capacity.millicpus,
                "a node is overcommitted"
            );
        }
    }
}

/// Whether every slot runs its one task, nothing else runs, and there is nothing left to plan.
pub fn converged(world: &World) -> Result<(), String> {
    let mut wanted = BTreeSet::new();
    for service in world.catalog.services.values() {
        let Supervisor { node, epoch } = service.supervisor;
        let daemon = world.hosts[&node].daemon.as_ref().unwrap();
        let supervising =
            daemon.supervisors.get(&(service.id, epoch)).zip(daemon.reports.get(&service.id));
        let (supervisor, reports) = supervising.ok_or("a supervisor is missing")?;
        let outcome = supervisor.plan(&world.catalog, service, reports, world.now);
        let primaries = service
            .tasks
            .values()
            .filter(|it| it.is(Role::Primary) && it.revision == service.rollout.target);
        let size = match service.scale {
            Scale::Replicas(count) => count as usize,
            Scale::Global => world.hosts.len(),
        };
        // A kept duplicate may take the last room, until someone stops it.
        let lacks_room =
            outcome.waiting.iter().any(|it| matches!(it, mesh_core::planner::Waiting::Room { .. }));
        let is_done = service.rollout.phase == Phase::Completed
            && primaries.count() == size
            && outcome.waiting.is_empty();
        if !(is_done || lacks_room)
            || service.removal.is_some()
            || outcome.plan.is_some()
            || outcome.questions.iter().any(|(topic, _)| !topic.is_periodic())
        {
            return Err(format!(
                "{} is {:?}, waits for {:?}, and plans {:?}",
                service.name, service.rollout.phase, outcome.waiting, outcome.plan
            ));
        }
        wanted.extend(service.tasks.values().filter(|it| it.node.is_some()).map(|it| it.id));
    }
    let running: BTreeSet<_> = running(&world.hosts).map(|it| it.task).collect();
    if running == wanted {
        Ok(())
    } else {
        Err(format!("these run, or should: {:?}", running.symmetric_difference(&wanted)))
    }
}
