//! What must hold at every step.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use mesh_core::{
    agent::Assignment,
    catalog::{Catalog, Command, Proposal, Rejection},
    codec,
    ids::{NodeId, TaskId},
    model::{Course, Intent, NodeRemoval, Role, Scale, Service, Task},
};
use mesh_wire::raft::Types;
use openraft::{Entry, EntryPayload, LogId};

use super::{clock, host::Host};
use crate::catalog::{Applied, store::Store};

/// For every node to hear every other again.
const SETTLING_TIME: u64 = 3000;

#[derive(Default)]
pub struct Promises {
    /// The furthest that any node has come.
    pub latest: Applied,
    /// Since when nothing has gone wrong.
    pub calm_since: Option<u64>,
    /// What each entry of the log makes of the catalog, by its index.
    history: BTreeMap<u64, (LogId<NodeId>, Arc<Catalog>)>,
    /// What each host was last seen to have applied.
    checked: BTreeMap<usize, Option<LogId<NodeId>>>,
    /// The tasks of nodes that were removed by force. Nothing waits for those to end.
    given_up: BTreeSet<TaskId>,
}

impl Promises {
    /// Every node goes through the same history, whatever it has lost or been sent in between.
    pub fn follow_catalog(&mut self, hosts: &[Host], number: usize) {
        let Some(replica) = hosts[number].replica() else { return };
        let applied = replica.subscribe().borrow().clone();
        let is_new = self.checked.insert(number, applied.log_id) != Some(applied.log_id);
        let Some(log_id) = applied.log_id.filter(|_| is_new) else { return };
        if self.history.is_empty() {
            self.history.insert(log_id.index, (log_id, applied.catalog.clone()));
        }
        self.replay(&hosts[number].store().unwrap(), log_id.index, hosts);
        if let Some((known_id, known)) = self.history.get(&log_id.index) {
            assert_eq!(*known_id, log_id, "a committed entry has been replaced");
            assert!(
                *known == applied.catalog,
                "{} has another catalog at {log_id}",
                hosts[number].name
            );
        }
        if self.latest.log_id.is_none_or(|it| it.index < log_id.index) {
            self.latest = applied;
        }
    }

    /// A store that has failed cannot be read, and then another node's will serve.
    fn replay(&mut self, store: &Store, through: u64, hosts: &[Host]) {
        let (&last, (_, catalog)) = self.history.last_key_value().unwrap();
        if last >= through {
            return;
        }
        let mut catalog = Catalog::clone(catalog);
        let entries =
            store.entries::<Entry<Types>>(last + 1..=through, usize::MAX).unwrap_or_default();
        for (index, Entry { log_id, payload }) in (last + 1..).zip(entries) {
            assert_eq!(index, log_id.index, "a part of the history was never seen");
            if let EntryPayload::Normal(proposals) = payload {
                for proposal in proposals {
                    apply(&mut catalog, &codec::decode(&proposal).unwrap(), hosts, &self.given_up);
                    self.given_up.extend(tasks_given_up(&catalog));
                }
            }
            self.history.insert(index, (log_id, Arc::new(catalog.clone())));
        }
    }

    pub fn check_singletons(&self, hosts: &[Host]) {
        let mut seen = BTreeSet::new();
        for host in hosts {
            for task in host.keepers.lock().running().filter(|it| it.template.singleton) {
                assert!(
                    seen.insert(task.service),
                    "two tasks of a singleton run, one of them {}",
                    task.task
                );
            }
        }
    }

    pub fn check_stop(
        &self,
        hosts: &[Host],
        host: usize,
        Assignment { service, task, template, .. }: &Assignment,
    ) {
        let tasks = self.latest.catalog.services.get(service).map(|it| &it.tasks);
        let here = hosts[host].handles().map(|it| it.net.me);
        // A host that has joined anew stops what its former self ran, once that has been replaced, or
        // its slot's next task is to run on this very host.
        let is_inherited = |it: &Task| here.is_some() && it.node != here;
        let makes_way = |old: &Task| {
            let mut others = tasks.into_iter().flat_map(|it| it.values());
            others.any(|it| (it.slot, it.node, it.intent) == (old.slot, here, Intent::Run))
        };
        let is_intended = tasks.and_then(|it| it.get(task)).is_none_or(|it| {
            it.intent == Intent::Stop
                || is_inherited(it) && (!it.is(Role::Primary) || makes_way(it))
        });
        assert!(
            is_intended || template.command[1] == "sick",
            "task {task} is stopped with no recorded intent"
        );
        if self.calm_since.is_some_and(|it| it + SETTLING_TIME < clock::now()) {
            for host in hosts {
                assert!(
                    !host.gateway.tasks().contains(task),
                    "task {task} is stopped while {} routes to it",
                    host.name
                );
            }
        }
    }
}

fn tasks_given_up(catalog: &Catalog) -> impl Iterator<Item = TaskId> {
    let nodes = catalog.nodes.values().filter(|it| it.removal == Some(NodeRemoval::Forced));
    nodes.flat_map(|node| {
        let tasks = catalog.services.values().flat_map(|it| it.tasks.values());
        tasks.filter(|it| it.node == Some(node.id)).map(|it| it.id)
    })
}

fn apply(catalog: &mut Catalog, proposal: &Proposal, hosts: &[Host], given_up: &BTreeSet<TaskId>) {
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
                    "a record went before its bindings"
                );
                let is_awaited =
                    |it: &Assignment| it.service == old.id && !given_up.contains(&it.task);
                let runs = |host: &Host| {
                    !host.is_abandoned && host.keepers.lock().running().any(is_awaited)
                };
                assert!(
                    old.removal.unwrap().force || !hosts.iter().any(runs),
                    "a record went before its tasks"
                );
            }
            _ => {}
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
            assert!(
                !template.has_local_state()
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
