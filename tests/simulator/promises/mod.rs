//! What must hold at every step.

mod catalog;
mod data;
mod features;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use data::{Data, MAX_LOSS, VOLUMES, is_writer};
use features::Features;
use mesh_core::{
    agent::Assignment,
    catalog::Catalog,
    codec,
    ids::{NodeId, TaskId},
    model::Intent,
};
use mesh_wire::raft::Types;
use openraft::{Entry, EntryPayload, LogId};

use super::{clock, host::Host, keepers::Event, services::Behaviour};
use crate::catalog::{Applied, store::Store};

/// For every node to hear every other again.
const SETTLING_TIME: u64 = 3000;

#[derive(Default)]
pub struct Promises {
    /// The furthest that any node has come.
    pub latest: Applied,
    /// Since when nothing has gone wrong.
    pub calm_since: Option<u64>,
    pub features: Features,
    pub data: Data,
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
                    let (proposal, before) = (codec::decode(&proposal).unwrap(), catalog.clone());
                    if catalog::apply(&mut catalog, &proposal, hosts, &self.given_up) {
                        self.features.check_command(&proposal, &before, &catalog);
                        self.data.check_command(&proposal.command, &before);
                    }
                    self.given_up.extend(catalog::tasks_given_up(&catalog));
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

    /// For what the keepers of `hosts[host]` have just done.
    pub fn check_event(&mut self, hosts: &[Host], host: usize, event: Event) {
        match event {
            Event::Started(task) => {
                self.data.check_start(&hosts[host], &task.assignment);
                self.features.check_start(&task, hosts[host].node(), &self.latest.catalog);
            }
            Event::OneOffStarted(command) => self.features.check_one_off_start(command),
            Event::ToldToStop(task) => self.check_stop(hosts, &hosts[host], &task),
        }
    }

    fn check_stop(&self, hosts: &[Host], host: &Host, assignment: &Assignment) {
        let Assignment { service, task, template, main, .. } = assignment;
        let record = self.latest.catalog.services.get(service).and_then(|it| it.tasks.get(task));
        let is_intended = record.is_none_or(|it| it.intent == Intent::Stop);
        // A sidecar restarts with the task whose network it shares.
        let follows_main = main.is_some_and(|it| !host.keepers.lock().is_in_first_run(it));
        // A copy is stopped to set its volume aside, or because its recipe keeps failing.
        let is_copy = assignment.duty.is_some();
        assert!(
            is_intended
                || follows_main
                || is_copy
                || Behaviour::of(template) == Behaviour::Unhealthy,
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
