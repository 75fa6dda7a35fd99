//! What must hold for each change of the catalog: the promises on plans, placement, revisions
//! and bindings.

use std::collections::BTreeSet;

use mesh_core::{
    agent::Assignment,
    catalog::{Catalog, Command, Proposal, Rejection},
    ids::{NodeId, TaskId},
    model::{NodeRemoval, Role, Scale, Service},
};

use crate::simulator::host::Host;

pub fn tasks_given_up(catalog: &Catalog) -> impl Iterator<Item = TaskId> {
    let nodes = catalog.nodes.values().filter(|it| it.removal == Some(NodeRemoval::Forced));
    nodes.flat_map(|node| {
        let tasks = catalog.services.values().flat_map(|it| it.tasks.values());
        tasks.filter(|it| it.node == Some(node.id)).map(|it| it.id)
    })
}

/// Returns whether the command was accepted.
pub fn apply(
    catalog: &mut Catalog,
    proposal: &Proposal,
    hosts: &[Host],
    given_up: &BTreeSet<TaskId>,
) -> bool {
    let before = catalog.clone();
    let verdict = catalog.apply(proposal);
    if let Command::Plan(plan) = &proposal.command {
        let epoch = before.services.get(&plan.service).map(|it| it.supervisor.epoch);
        assert!(
            verdict.is_err() || epoch == Some(plan.epoch),
            "a deposed supervisor's plan took effect"
        );
        assert!(
            !matches!(verdict, Err(Rejection::Invalid(_))),
            "the planner made a faulty plan: {verdict:?}"
        );
    }
    for (old, new) in catalog.services_changed_since(&before) {
        match (old, new) {
            (Some(old), Some(new)) => service_changed(old, new, catalog),
            (Some(old), None) => {
                assert!(
                    before.providers_of(old.id).next().is_none(),
                    "a service was deleted before it was unbound"
                );
                let is_awaited =
                    |it: &Assignment| it.service == old.id && !given_up.contains(&it.task);
                let runs = |host: &Host| {
                    !host.is_abandoned && host.keepers.lock().running().any(is_awaited)
                };
                assert!(
                    old.removal.unwrap().force || !hosts.iter().any(runs),
                    "a service was deleted while its tasks ran"
                );
            }
            _ => {}
        }
    }
    verdict.is_ok()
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
        // An atomic release goes back to what ran before it, stable or not.
        let is_safe = was.is_provisional || new.revisions[&is.target].stable_at.is_some();
        assert!(
            was.course == is.course || is.is_rollback() && is_safe,
            "a rollout turned to a revision that is not stable"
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
        && new.scale != Scale::Global
        && !new.is_stopped();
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
        assert!(earlier.is_none_or(|it| it.intent <= task.intent
            && it.node.is_none_or(|node| is_same_host(catalog, node, task.node))));
        if task.is(Role::Primary) && earlier.is_some_and(|it| it.is(Role::Superseded)) {
            let replaced =
                old.tasks.values().find(|it| it.slot == task.slot && it.is(Role::Primary));
            assert!(
                replaced.is_none_or(|it| it.revision == task.revision),
                "a task was given up for an outdated duplicate"
            );
        }
        if let Some(node) = task.node.filter(|_| earlier.is_none_or(|it| it.node.is_none())) {
            let template = new.template(task.revision);
            assert!(
                template.placement.constraints.iter().all(|it| it.admits(&catalog.nodes[&node]))
            );
            // Only `--force` removes a node that holds data.
            let home = old.homes.get(&task.slot).filter(|it| catalog.nodes.contains_key(*it));
            // A replica is cloned again, and `database` judges that.
            let may_move = new.replication.as_ref().is_some_and(|it| it.primary != task.slot);
            assert!(
                !template.has_local_state()
                    || may_move
                    || home.is_none_or(|it| is_same_host(catalog, *it, Some(node))),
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

fn is_same_host(catalog: &Catalog, was: NodeId, is: Option<NodeId>) -> bool {
    is.is_some_and(|is| is == was || catalog.nodes[&is].former_ids.contains(&was))
}
