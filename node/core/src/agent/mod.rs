//! An agent's decisions: which of its tasks to start, probe, restart and stop.
//!
//! The shell feeds an [`Agent`] the catalog, leases and what it observes, and then calls
//! [`Agent::step`] for the actions to take. All times are on the node's own monotonic clock.

mod assignment;
mod duty;
mod gate;
mod health;
mod inherited;
mod messages;
mod phase;
mod replicator;
mod restart;
mod runner;
mod withdrawal;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub use assignment::{Assignment, Disposition};
pub use duty::Duty;
pub use messages::{Action, Findings, Observation, Process};
pub use runner::{Runner, Stamp};

use crate::{
    catalog::Catalog,
    codec,
    ids::{Index, NodeId, ServiceId, TaskId},
    model::{Failure, Intent, Supervisor},
    report::{Report, TaskReport},
    time::Timestamp,
};

/// How many bytes of failures one report carries in full. The rest are abridged.
const FAILURE_BYTES: usize = 256 << 10;

/// Permission to run singletons and the tasks of volumes that may fail over,
/// from a leader that had a quorum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lease {
    /// The lease is valid only for assignments as of this index or later.
    pub index: Index,
    /// Counted from the request, so that a delay can only shorten the lease.
    pub until: Timestamp,
}

#[derive(Default)]
pub struct Agent {
    node: NodeId,
    generation: u64,
    runners: BTreeMap<TaskId, Runner>,
    /// An index of the runners that need a lease, so that no step has to scan them all.
    leased: BTreeSet<TaskId>,
    /// The runners that the catalog does not place on this node.
    unplaced: BTreeSet<TaskId>,
    /// The runners that cannot start until an unplaced one stops.
    held: BTreeSet<TaskId>,
    /// The tasks that may be running and have no runner, each with the reason.
    unreachable: BTreeMap<TaskId, String>,
    /// None of those starts for this long after the first catalog, that is, until `leases_from`.
    lease_delay: Duration,
    leases_from: Timestamp,
    services: BTreeMap<ServiceId, Followed>,
    /// The catalog last followed. `stamp` is `None` until the shell has a current one.
    catalog: Catalog,
    stamp: Option<Stamp>,
    node_changed_at: Index,
    /// Every node can decode a report that lists image volumes.
    reports_image_volumes: bool,
    lease: Option<Timestamp>,
    /// A lease that waits for the catalog to reach its index.
    next_lease: Option<Lease>,
    /// The tasks to look at in the next step, and those to look at later.
    dirty: BTreeSet<TaskId>,
    timers: BTreeSet<(Timestamp, TaskId)>,
    unreported: BTreeSet<ServiceId>,
    reports_made: u64,
    is_shutting_down: bool,
}

/// A service as last seen.
struct Followed {
    supervisor: Supervisor,
    tasks: BTreeSet<TaskId>,
}

impl Agent {
    pub fn new(node: NodeId, generation: u64) -> Self {
        Self { node, generation, ..Self::default() }
    }

    fn add_runner(&mut self, runner: Runner) {
        let task = runner.assignment.task;
        self.leased.extend(runner.assignment.needs_lease().then_some(task));
        self.runners.insert(task, runner);
    }

    fn remove_runner(&mut self, task: TaskId) {
        self.runners.remove(&task);
        self.leased.remove(&task);
        self.unplaced.remove(&task);
        self.held.remove(&task);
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
        if self.stamp.replace(stamp).is_none() {
            self.leases_from = now + self.lease_delay;
        }
        let node = catalog.nodes.get(&self.node);
        let changed_at = node.map_or(0, |node| node.changed_at);
        let is_readable = catalog.all_nodes_support(codec::Feature::VolumeSafety);
        if (self.node_changed_at, self.reports_image_volumes) != (changed_at, is_readable) {
            (self.node_changed_at, self.reports_image_volumes) = (changed_at, is_readable);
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
        dropped.extend(
            node.iter().flat_map(|it| &it.strays).filter(|(_, it)| it.stop).map(|(id, _)| *id),
        );
        dropped.into_iter().for_each(|task| self.dismiss(task));
        self.review_unplaced(stamp);
        if let Some(lease) = self.next_lease.take() {
            self.grant(lease);
        }
    }

    fn assign(&mut self, assignment: Assignment, stamp: Stamp, now: Timestamp) {
        let (task, service) = (assignment.task, assignment.service);
        let is_news = self.unplaced.remove(&task);
        match self.runners.get_mut(&task) {
            Some(runner)
                if !is_news
                    && runner.assignment == assignment
                    && runner.stamp.mesh == stamp.mesh =>
            {
                return;
            }
            Some(runner) => {
                // The catalog is current, so a later stamp is from changes lost in a restore.
                if is_news && runner.stamp.mesh == stamp.mesh {
                    runner.stamp = stamp;
                }
                runner.reassign(assignment, stamp, now);
                match runner.assignment.needs_lease() {
                    true => self.leased.insert(task),
                    false => self.leased.remove(&task),
                };
            }
            None if self.unreachable.contains_key(&task) => {}
            None => self.add_runner(Runner::new(assignment, stamp, now)),
        }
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
            self.unplaced.insert(task);
            self.dirty.insert(task);
        }
    }

    /// Stops everything, as this node has been removed from its mesh.
    pub fn dismiss_all(&mut self) {
        for task in Vec::from_iter(self.runners.keys().copied()) {
            self.dismiss(task);
        }
    }

    /// Stops every task until the next daemon starts it, because the host is shutting down.
    pub fn shut_down(&mut self) {
        self.is_shutting_down = true;
        self.runners.values_mut().for_each(Runner::stop_with_host);
        self.dirty.extend(self.runners.keys());
    }

    pub fn has_shut_down(&self) -> bool {
        self.is_shutting_down && !self.runners.values().any(Runner::may_be_running)
    }

    pub fn is_empty(&self) -> bool {
        self.runners.is_empty()
    }

    fn fenced_tasks(&self) -> impl Iterator<Item = TaskId> {
        self.leased.iter().copied().filter(|task| self.is_assigned(&self.runners[task]))
    }

    pub fn needs_lease(&self) -> bool {
        self.fenced_tasks().next().is_some()
    }

    /// Whether a keeper would stop each of `tasks` if the lease ran out, as the catalog at `index`
    /// requires. No failover is safe before that.
    pub fn are_fenced(&self, tasks: &[TaskId], index: Index) -> bool {
        let is_fenced = |task| {
            !self.unreachable.contains_key(task)
                && self.runners.get(task).is_none_or(|it| !it.awaits_lease())
        };
        self.stamp.is_some_and(|it| it.index >= index) && tasks.iter().all(is_fenced)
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
            let hold = self.hold_for(task, now);
            let Some(runner) = self.runners.get_mut(&task) else { continue };
            if let Some(at) = runner.wake_at {
                self.timers.remove(&(at, task));
            }
            runner.hold = hold;
            let (taken, changed) = runner.step(now, lease);
            if runner.hold.is_some() && now < self.leases_from {
                runner.wake_at = runner.wake_at.into_iter().chain([self.leases_from]).min();
            }
            if changed && self.unplaced.contains(&task) {
                self.dirty.append(&mut self.held);
            }
            self.timers.extend(runner.wake_at.map(|at| (at, task)));
            self.unreported.extend(changed.then_some(runner.assignment.service));
            if runner.is_freed() && runner.assignment.standing == Disposition::Dismissed {
                self.remove_runner(task);
            }
            if taken.iter().any(|it| matches!(it, Action::Start { run: 2.., .. })) {
                self.dirty.extend(
                    self.runners.iter_mut().filter_map(|(id, it)| it.rejoin(task).then_some(*id)),
                );
            }
            actions.extend(taken.into_iter().map(|action| (task, action)));
        }
        actions
    }

    /// When to step again even if nothing has happened.
    pub fn wake_at(&self) -> Option<Timestamp> {
        let at_once = (!self.dirty.is_empty()).then_some(Timestamp(0));
        at_once.or(self.timers.first().map(|(at, _)| *at))
    }

    /// The current state of a service's tasks, for a reader that cannot reach the supervisor. It
    /// needs no current catalog, and the planner never uses it.
    pub fn snapshot(&self, service: ServiceId) -> Option<Report> {
        let runners =
            self.runners.iter().filter(|(_, runner)| runner.assignment.service == service);
        let tasks = self.task_reports(runners.map(|(task, _)| task));
        let report = Report { service, stamp: Index::MAX, sequence: (0, 0), tasks };
        (!report.tasks.is_empty()).then_some(report)
    }

    fn task_reports<'a>(
        &self,
        tasks: impl Iterator<Item = &'a TaskId>,
    ) -> BTreeMap<TaskId, TaskReport> {
        let report = |task: &TaskId| match self.runners.get(task) {
            Some(runner) => Some((runner.assignment.slot, *task, runner.report())),
            None => Some((0, *task, TaskReport::unknown(self.unreachable.get(task)?))),
        };
        let mut reports: Vec<_> = tasks.filter_map(report).collect();
        if !self.reports_image_volumes {
            reports.iter_mut().for_each(|(.., report)| *report.image_volumes = None);
        }
        // By slot, as that is the order in which a supervisor deals with failures.
        reports.sort_unstable_by_key(|(slot, ..)| *slot);
        let mut failures: Vec<_> =
            reports.iter_mut().filter_map(|it| it.2.last_failure.as_mut()).collect();
        let in_full = codec::count_within(&failures, FAILURE_BYTES);
        failures.drain(in_full..).for_each(Failure::abridge);
        reports.into_iter().map(|(_, task, report)| (task, report)).collect()
    }

    /// The reports that are due, each with its supervisor's node.
    pub fn take_reports(&mut self) -> Vec<(NodeId, Report)> {
        let Some(stamp) = self.stamp else { return Vec::new() };
        self.reports_made += 1;
        let report = |service: ServiceId| {
            let followed = self.services.get(&service).filter(|it| !it.tasks.is_empty())?;
            let tasks = self.task_reports(followed.tasks.iter());
            let sequence = (self.generation, self.reports_made);
            let report = Report { service, stamp: stamp.index, sequence, tasks };
            Some((followed.supervisor.node, report))
        };
        let reports = self.unreported.iter().copied().filter_map(report).collect();
        self.unreported.clear();
        reports
    }
}
