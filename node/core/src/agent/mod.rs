//! An agent's decisions: which of its tasks to start, probe, restart and stop.
//!
//! The shell feeds an [`Agent`] the catalog, leases and what it observes, and then calls
//! [`Agent::step`] for the actions to take. All times are on the node's own monotonic clock.

mod assignment;
mod gate;
mod health;
mod runner;
mod signals;

use std::collections::{BTreeMap, BTreeSet};

pub use assignment::{Assignment, Disposition};
pub use runner::{Runner, Stamp};
pub use signals::{Action, Findings, Observation, Process};

use crate::{
    catalog::Catalog,
    ids::{Index, NodeId, ServiceId, TaskId},
    model::{Intent, Supervisor},
    report::Report,
    time::Timestamp,
};

/// Leave to run singletons, from a leader that had a quorum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lease {
    /// It holds only for the assignments as of this index or later.
    pub index: Index,
    /// Counted from when it was asked for, so that delay can only shorten it.
    pub until: Timestamp,
}

pub struct Agent {
    node: NodeId,
    generation: u64,
    runners: BTreeMap<TaskId, Runner>,
    /// Those of the runners that are such, so that no step has to look at them all.
    singletons: BTreeSet<TaskId>,
    strays: BTreeSet<TaskId>,
    services: BTreeMap<ServiceId, Followed>,
    /// The catalog last followed. It has no stamp until the shell has one that is current.
    catalog: Catalog,
    stamp: Option<Stamp>,
    node_changed_at: Index,
    lease: Option<Timestamp>,
    /// A lease that waits for the catalog to reach its index.
    next_lease: Option<Lease>,
    /// The tasks to look at in the next step, and those to look at later.
    dirty: BTreeSet<TaskId>,
    timers: BTreeSet<(Timestamp, TaskId)>,
    unreported: BTreeSet<ServiceId>,
    reports_made: u64,
}

/// A service as last seen.
struct Followed {
    supervisor: Supervisor,
    tasks: BTreeSet<TaskId>,
}

impl Agent {
    pub fn new(node: NodeId, generation: u64) -> Self {
        Self {
            node,
            generation,
            runners: BTreeMap::new(),
            singletons: BTreeSet::new(),
            strays: BTreeSet::new(),
            services: BTreeMap::new(),
            catalog: Catalog::default(),
            stamp: None,
            node_changed_at: 0,
            lease: None,
            next_lease: None,
            dirty: BTreeSet::new(),
            timers: BTreeSet::new(),
            unreported: BTreeSet::new(),
            reports_made: 0,
        }
    }

    /// Takes over a task from before the daemon started, as its keeper remembers it. All are
    /// adopted before the first catalog is followed.
    pub fn adopt(&mut self, mut runner: Runner, process: Process, now: Timestamp) {
        runner.resume(process, now);
        self.dirty.insert(runner.assignment.task);
        self.add_runner(runner);
    }

    fn add_runner(&mut self, runner: Runner) {
        let Assignment { task, template, .. } = &runner.assignment;
        self.singletons.extend(template.singleton.then_some(*task));
        self.runners.insert(*task, runner);
    }

    fn remove_runner(&mut self, task: TaskId) {
        self.runners.remove(&task);
        self.singletons.remove(&task);
        self.strays.remove(&task);
    }

    pub fn runner(&self, task: TaskId) -> Option<&Runner> {
        self.runners.get(&task)
    }

    /// Takes this node's assignments from `catalog`, which must not be replaying.
    pub fn follow(&mut self, catalog: &Catalog, now: Timestamp) {
        let stamp = Stamp { mesh: catalog.mesh, index: catalog.index };
        if self.stamp.is_some_and(|held| held.index > stamp.index) {
            return;
        }
        let first = self.stamp.replace(stamp).is_none();
        let node = catalog.nodes.get(&self.node);
        let changed_at = node.map_or(0, |node| node.changed_at);
        if std::mem::replace(&mut self.node_changed_at, changed_at) != changed_at {
            self.unreported.extend(self.services.keys());
        }

        let mut dropped = Vec::new();
        let earlier = std::mem::replace(&mut self.catalog, catalog.clone());
        for (old, new) in catalog.services_changed_since(&earlier) {
            let before = old.and_then(|old| self.services.remove(&old.id));
            let Some(service) = new else {
                dropped.extend(before.into_iter().flat_map(|it| it.tasks));
                continue;
            };
            let mut followed = Followed { supervisor: service.supervisor, tasks: BTreeSet::new() };
            for assignment in Assignment::all(catalog, service, self.node) {
                followed.tasks.insert(assignment.task);
                self.assign(assignment, stamp, now);
            }
            dropped.extend(before.iter().flat_map(|it| it.tasks.difference(&followed.tasks)));
            if before.is_none_or(|it| it.supervisor != followed.supervisor) {
                self.unreported.insert(service.id);
            }
            self.services.insert(service.id, followed);
        }
        if first || earlier.mesh != catalog.mesh {
            let strays = self.runners.iter().filter(|(_, runner)| runner.stamp.mesh != stamp.mesh);
            self.strays = strays.map(|(task, _)| *task).collect();
        }

        // Not having heard of a task never stops it: only a later word from its own mesh does.
        let is_disowned =
            |runner: &&Runner| runner.stamp.mesh == stamp.mesh && !self.is_assigned(runner);
        let adopted = self.runners.values().filter(|_| first).filter(is_disowned);
        dropped.extend(
            adopted.filter(|it| it.stamp.index <= stamp.index).map(|it| it.assignment.task),
        );
        dropped.extend(
            node.iter().flat_map(|it| &it.strays).filter(|(_, it)| it.stop).map(|(id, _)| *id),
        );
        dropped.into_iter().for_each(|task| self.dismiss(task));
        if let Some(lease) = self.next_lease.take() {
            self.grant(lease);
        }
    }

    fn assign(&mut self, assignment: Assignment, stamp: Stamp, now: Timestamp) {
        let (task, service) = (assignment.task, assignment.service);
        match self.runners.get_mut(&task) {
            Some(runner) if runner.assignment == assignment && runner.stamp.mesh == stamp.mesh => {
                return;
            }
            Some(runner) => runner.reassign(assignment, stamp, now),
            None => self.add_runner(Runner::new(assignment, stamp, now)),
        }
        self.strays.remove(&task);
        self.dirty.insert(task);
        self.unreported.insert(service);
    }

    fn is_assigned(&self, runner: &Runner) -> bool {
        let Assignment { service, task, .. } = &runner.assignment;
        self.services.get(service).is_some_and(|followed| followed.tasks.contains(task))
    }

    fn dismiss(&mut self, task: TaskId) {
        if let Some(runner) = self.runners.get_mut(&task) {
            (runner.assignment.intent, runner.assignment.standing) =
                (Intent::Stop, Disposition::Dismissed);
            self.dirty.insert(task);
        }
    }

    /// Stops everything, as this node has been removed from its mesh.
    pub fn dismiss_all(&mut self) {
        self.runners
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|task| self.dismiss(task));
    }

    pub fn is_empty(&self) -> bool {
        self.runners.is_empty()
    }

    /// Tasks from another mesh's history, which are left running until someone says otherwise.
    pub fn strays(&self) -> BTreeMap<TaskId, String> {
        let describe = |it: &Runner| {
            (it.assignment.task, format!("{}.{}", it.assignment.name, it.assignment.slot))
        };
        self.strays.iter().map(|task| describe(&self.runners[task])).collect()
    }

    fn fenced_tasks(&self) -> impl Iterator<Item = TaskId> {
        self.singletons.iter().copied().filter(|task| self.is_assigned(&self.runners[task]))
    }

    pub fn needs_lease(&self) -> bool {
        self.fenced_tasks().next().is_some()
    }

    pub fn grant(&mut self, lease: Lease) {
        if self.stamp.is_some_and(|stamp| stamp.index >= lease.index) {
            self.lease = self.lease.max(Some(lease.until));
            self.dirty.extend(self.fenced_tasks().collect::<Vec<_>>());
        } else {
            self.next_lease = Some(lease);
        }
    }

    pub fn observe(&mut self, task: TaskId, observation: Observation, now: Timestamp) {
        if let Some(runner) = self.runners.get_mut(&task) {
            runner.observe(observation, now);
            self.dirty.insert(task);
        }
    }

    pub fn step(&mut self, now: Timestamp) -> Vec<(TaskId, Action)> {
        while let Some(&(_, task)) = self.timers.first().filter(|(at, _)| *at <= now) {
            self.timers.pop_first();
            self.dirty.insert(task);
        }
        let mut actions = Vec::new();
        for task in std::mem::take(&mut self.dirty) {
            let lease = self
                .lease
                .filter(|_| self.runners.get(&task).is_some_and(|it| self.is_assigned(it)));
            let Some(runner) = self.runners.get_mut(&task) else { continue };
            if let Some(at) = runner.wake_at {
                self.timers.remove(&(at, task));
            }
            let (taken, changed) = runner.step(now, lease);
            self.timers.extend(runner.wake_at.map(|at| (at, task)));
            self.unreported.extend(changed.then_some(runner.assignment.service));
            if runner.is_released() && runner.assignment.standing == Disposition::Dismissed {
                self.remove_runner(task);
            }
            actions.extend(taken.into_iter().map(|action| (task, action)));
        }
        actions
    }

    /// When to step again even if nothing has happened.
    pub fn wake_at(&self) -> Option<Timestamp> {
        self.timers.first().map(|(at, _)| *at)
    }

    /// A service's tasks as they stand, for a reader that cannot reach its supervisor. It needs
    /// no current catalog, and is never planned on.
    pub fn snapshot(&self, service: ServiceId) -> Option<Report> {
        let runners =
            self.runners.iter().filter(|(_, runner)| runner.assignment.service == service);
        let tasks: BTreeMap<_, _> =
            runners.map(|(task, runner)| (*task, runner.report())).collect();
        (!tasks.is_empty()).then_some(Report {
            service,
            stamp: Index::MAX,
            sequence: (0, 0),
            tasks,
        })
    }

    /// The reports that are due, each with its supervisor's node.
    pub fn take_reports(&mut self) -> Vec<(NodeId, Report)> {
        let Some(stamp) = self.stamp else { return Vec::new() };
        self.reports_made += 1;
        let report = |service: ServiceId| {
            let followed = self.services.get(&service).filter(|it| !it.tasks.is_empty())?;
            let tasks =
                followed.tasks.iter().filter_map(|id| Some((*id, self.runners.get(id)?.report())));
            let sequence = (self.generation, self.reports_made);
            Some((
                followed.supervisor.node,
                Report { service, stamp: stamp.index, sequence, tasks: tasks.collect() },
            ))
        };
        let reports = self.unreported.iter().copied().filter_map(report).collect();
        self.unreported.clear();
        reports
    }
}

#[deprecated = "it is named `Disposition` now"]
pub type Standing = Disposition;
