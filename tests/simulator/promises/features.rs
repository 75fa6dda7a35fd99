//! The promises of schedules, sidecars, suspension, atomic releases, one-off tasks, secrets,
//! `admit` and signals. What they promise about the end state is in `diagnosis`.

use std::collections::{BTreeMap, BTreeSet};

use mesh_core::{
    catalog::{Catalog, Command, Proposal, ServiceCommand, state},
    ids::{Index, NodeId, ServiceId, SlotNo},
    model::{Intent, Phase, RunResult, Service, Task, Transition},
    policy::{Action, Decision, Hook},
    time::Timestamp,
};
use serde_json::Value;

use crate::simulator::{
    coverage::{Coverage, Feature},
    keepers::RunningTask,
    policy,
    seeds::SECRET,
    services::{Behaviour, LOAD, LOCKED, PROJECT},
};

/// The services of an atomic release that is under way, each with the id of its rollout.
type AtomicRelease = BTreeMap<ServiceId, (Index, Transition)>;

#[derive(Default)]
pub struct Features {
    pub coverage: Coverage,
    /// The latest tick that each scheduled service has run.
    last_ticks: BTreeMap<ServiceId, Timestamp>,
    /// Each slot of each run that has been given a task to start.
    started_slots: BTreeSet<(ServiceId, u64, SlotNo)>,
    atomic_releases: Vec<AtomicRelease>,
    started_one_offs: BTreeSet<Vec<String>>,
    /// The services that have gone back to an earlier revision, and so to its secret.
    gone_back: BTreeSet<ServiceId>,
}

impl Features {
    pub fn may_have_old_secret(&self, service: ServiceId) -> bool {
        self.gone_back.contains(&service)
    }

    /// For a command that the catalog has accepted.
    pub fn check_command(&mut self, proposal: &Proposal, before: &Catalog, after: &Catalog) {
        let command = &proposal.command;
        self.track_atomic_releases(command, after);
        self.check_atomic_releases(after);
        check_admission(before, after);
        for (old, new) in after.services_changed_since(before) {
            let Some((old, new)) = old.zip(new) else { continue };
            let is_renewed = matches!(command, Command::Deploy { .. } | Command::SetContent { .. });
            if new.rollout.goes_back() {
                self.gone_back.insert(new.id);
            } else if is_renewed && old.rollout.id != new.rollout.id {
                self.gone_back.remove(&new.id);
            }
            self.check_runs(old, new);
            for task in new.tasks.values() {
                self.check_task(old, new, task, after);
            }
        }
        match command {
            Command::Plan(plan) => {
                plan.changes.decisions.iter().for_each(|it| self.check_decision(it))
            }
            Command::Record(all) => all.iter().for_each(|(_, it)| self.check_decision(it)),
            _ => {}
        }
    }

    fn check_runs(&mut self, old: &Service, new: &Service) {
        let last_number = old.job.runs.last().map_or(0, |it| it.number);
        for run in new.job.runs.iter().filter(|it| it.number > last_number) {
            assert!(!*new.is_suspended, "a suspended service began a run");
            if let Some(tick) = run.tick {
                assert!(self.last_ticks.insert(new.id, tick) < Some(tick), "a tick ran twice");
            }
            if run.request.is_some() {
                self.coverage.count(Feature::Trigger);
            }
        }
        let under_way = new.job.runs.iter().filter(|it| it.result == RunResult::Running);
        assert!(under_way.count() <= 1, "two runs of {} are under way", new.name);
        let was_running = old.job.running().filter(|it| it.tick.is_some()).map(|it| it.number);
        let mut runs = new.job.runs.iter();
        if runs.any(|it| Some(it.number) == was_running && it.result == RunResult::Succeeded) {
            self.coverage.count(Feature::Tick);
        }
    }

    fn check_task(&mut self, old: &Service, new: &Service, task: &Task, catalog: &Catalog) {
        let earlier = old.tasks.get(&task.id);
        let gets = |intent| task.intent == intent && earlier.is_none_or(|it| it.intent != intent);
        if *new.is_suspended {
            assert!(!gets(Intent::Run), "a suspended service started a task");
            if gets(Intent::Stop) {
                self.coverage.count(Feature::Suspension);
            }
        }
        if new.is_scheduled() && gets(Intent::Run) {
            let run = new.job.running().expect("a job's task started outside any run").number;
            let is_first = self.started_slots.insert((new.id, run, task.slot));
            assert!(is_first, "slot {} of run {run} was started twice", task.slot);
        }
        let template = new.template(task.revision);
        let is_placed = task.node.is_some() && earlier.is_none_or(|it| it.node.is_none());
        if is_placed && template.sidecar().is_some() {
            let main = task.main.expect("a sidecar was placed without a main task");
            // The main task may have ended since the plan was made.
            let main =
                state::main_service(catalog, new, template).and_then(|it| it.tasks.get(&main));
            assert!(main.is_none_or(|it| it.node == task.node), "a sidecar is on another node");
        }
    }

    fn track_atomic_releases(&mut self, command: &Command, catalog: &Catalog) {
        match command {
            // Cancelling keeps each slot on its revision, so the release may end mixed.
            Command::Service(id, ServiceCommand::Cancel) => {
                self.atomic_releases.retain(|it| !it.contains_key(id));
            }
            Command::Deploy { .. } => {
                let releases = state::releases_of(catalog, PROJECT);
                let made = releases.last().filter(|it| it.id == catalog.index && it.is_atomic);
                let Some(release) = made else { return };
                // It has taken over the services of those that it overlaps.
                self.atomic_releases
                    .retain(|it| it.keys().all(|id| !release.changes.contains_key(id)));
                let members = release.changes.iter();
                let members = members.map(|(id, it)| (*id, (catalog.services[id].rollout.id, *it)));
                self.atomic_releases.push(members.collect());
            }
            _ => {}
        }
    }

    /// A release ends with every service on its new revision, or every one turned back.
    fn check_atomic_releases(&mut self, catalog: &Catalog) {
        self.atomic_releases.retain(|release| {
            // A later command may have removed a service, or given it another rollout.
            let members = Vec::from_iter(release.iter().filter_map(|(id, (rollout, change))| {
                let service = catalog.services.get(id)?;
                (service.rollout.id == *rollout && service.removal.is_none())
                    .then_some((service, change))
            }));
            let has_failed = members.iter().any(|(it, _)| it.rollout.has_failed());
            if !has_failed && members.iter().any(|(it, _)| it.rollout.is_active()) {
                return true;
            }
            for (service, change) in &members {
                let rollout = &service.rollout;
                let revision = Some(rollout.target).filter(|_| !rollout.runs_nothing());
                let is_right = match has_failed {
                    true => rollout.is_rollback() && revision == change.from,
                    false => rollout.phase() == Phase::Completed && revision == change.to,
                };
                let name = &service.name;
                assert!(is_right, "an atomic release ended mixed: {name}, {change:?}, {rollout:?}");
            }
            if members.len() > 1 {
                let end = if has_failed { Feature::AtomicRollback } else { Feature::AtomicRelease };
                self.coverage.count(end);
            }
            false
        });
    }

    fn check_decision(&mut self, decision: &Decision) {
        assert!(!decision.question.contains(SECRET), "a policy was told a secret");
        if decision.hook == Hook::Admit && decision.answer.action == Action::Deny {
            self.coverage.count(Feature::Denial);
        }
        if !decision.question.contains(r#""sum""#) {
            return;
        }
        let question: Value = serde_json::from_str(&decision.question).unwrap();
        let facts = &question["context"]["signals"];
        let readings = items(&facts["revisions"]).iter().chain(items(&facts["tasks"]));
        for reading in readings.chain([&question]) {
            for signal in items(&reading["signals"]) {
                // A missing signal that was counted as zero would add a name, or lower the mean.
                let tasks = signal["tasks"].as_f64().unwrap();
                let is_measured = signal["name"] == "load"
                    && tasks > 0.0
                    && signal["sum"] == LOAD * tasks
                    && reading["slot"].as_u64().is_none_or(|it| it % 2 == 1);
                assert!(is_measured, "a policy was given a signal that no task gave: {reading}");
                self.coverage.count(Feature::Signal);
            }
        }
    }

    /// For a task that a keeper on `node` has just started.
    pub fn check_start(&mut self, started: &RunningTask, node: Option<NodeId>, catalog: &Catalog) {
        let assignment = &started.assignment;
        assert!(assignment.name.name != "job" || started.run == 1, "a job's task was restarted");
        if started.secret.as_ref().is_some_and(|it| it != SECRET.as_bytes()) {
            self.coverage.count(Feature::Rotation);
        }
        let main = assignment
            .main
            .and_then(|id| catalog.services.values().find_map(|it| it.tasks.get(&id)));
        let main_node = main.and_then(|it| catalog.nodes.get(&it.node?));
        if let Some((main_node, node)) = main_node.zip(node.and_then(|it| catalog.nodes.get(&it))) {
            // By name, which a wiped host keeps.
            assert_eq!(main_node.name(), node.name(), "a sidecar started away from its main task");
            self.coverage.count(Feature::Sidecar);
        }
    }

    /// Each `run` has a different command.
    pub fn check_one_off_start(&mut self, command: Vec<String>) {
        assert!(self.started_one_offs.insert(command), "a one-off task ran twice");
        self.coverage.count(Feature::OneOff);
    }
}

/// A command that `admit` denies changes nothing, not even the services that it allowed.
fn check_admission(before: &Catalog, after: &Catalog) {
    let is_enforced =
        before.policies.defaults.get(&Hook::Admit).is_some_and(|it| it.is_named(policy::NAME));
    let intent = |it: &Service| (it.scale, it.rollout.id, *it.is_suspended, it.removal);
    for (old, new) in after.services_changed_since(before) {
        if is_enforced && old.is_some_and(|it| it.name.name == LOCKED) {
            assert_eq!(old.map(intent), new.map(intent), "a denied command took effect");
        }
        let is_denied = new.is_some_and(|it| Behaviour::of(it.target()) == Behaviour::Denied);
        assert!(!is_denied, "a part of a denied deploy took effect");
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
