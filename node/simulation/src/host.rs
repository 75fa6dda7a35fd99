//! One node: a real agent, and simulated processes that follow the scenario.

use std::{collections::BTreeMap, time::Duration};

use mesh_core::{
    agent::{Action, Agent, Assignment, Findings, Lease, Observation, Process},
    catalog::Catalog,
    ids::{Index, NodeId, RevisionNo, ServiceId, TaskId},
    model::{Endpoint, Exit, RecipeStep},
    report::Report,
    time::Timestamp,
};

use crate::{copies::Copies, gateway::Gateway, scenario::Behaviour};

const TIME_TO_START: Duration = Duration::from_millis(500);
const TIME_TO_STOP: Duration = Duration::from_millis(100);
const TIME_TO_COMPLETE: Duration = Duration::from_secs(1);
/// No scenario depends on a lease expiring, and renewals would wake the simulation every second.
const END_OF_LEASE: Timestamp = Timestamp(u64::MAX / 2);

/// A revision that is not listed behaves well.
pub type Behaviours = BTreeMap<(ServiceId, RevisionNo), Behaviour>;

pub struct Host {
    pub agent: Agent,
    pub cut_off_at: Option<Timestamp>,
    pub gateways: BTreeMap<ServiceId, Gateway>,
    /// Each process's upcoming state changes, in order.
    future: BTreeMap<TaskId, Vec<(Timestamp, Process)>>,
    runs: BTreeMap<TaskId, u32>,
    copies: Copies,
    /// The positions that have been asked for again. They are given once the catalog has changed
    /// from this index, or reading them would wake the simulation every few seconds.
    repeated: BTreeMap<TaskId, (Index, Observation)>,
}

impl Host {
    pub fn new(id: NodeId) -> Self {
        let (gateways, future, runs, copies, repeated) = Default::default();
        Self {
            agent: Agent::new(id, 1),
            cut_off_at: None,
            gateways,
            future,
            runs,
            copies,
            repeated,
        }
    }

    pub fn is_cut_off(&self) -> bool {
        self.cut_off_at.is_some()
    }

    pub fn wake_at(&self) -> Option<Timestamp> {
        let processes = self.future.values().filter_map(|it| Some(it.first()?.0));
        processes.chain(self.agent.wake_at()).min().filter(|_| !self.is_cut_off())
    }

    /// Does everything that is due, and returns the agent's reports.
    pub fn run(
        &mut self,
        catalog: &Catalog,
        behaviours: &mut Behaviours,
        now: Timestamp,
    ) -> Vec<Report> {
        self.agent.follow(catalog, now);
        if self.agent.needs_lease() {
            self.agent.grant(Lease { index: catalog.index, until: END_OF_LEASE });
        }
        self.future.retain(|task, future| {
            let due = future.extract_if(.., |(at, _)| *at <= now);
            due.for_each(|(_, process)| {
                self.agent.observe(*task, Observation::Process(process), now)
            });
            !future.is_empty()
        });
        for (task, (_, position)) in self.repeated.extract_if(.., |_, (at, _)| *at != catalog.index)
        {
            self.agent.observe(task, position, now);
        }
        while let actions @ [_, ..] = &self.agent.step(now)[..] {
            actions.iter().for_each(|(task, action)| {
                self.carry_out(*task, *action, catalog, behaviours, now)
            });
        }
        self.agent.take_reports().into_iter().map(|(_, report)| report).collect()
    }

    fn carry_out(
        &mut self,
        task: TaskId,
        action: Action,
        catalog: &Catalog,
        behaviours: &mut Behaviours,
        now: Timestamp,
    ) {
        let exited = |run, exit, output| Process::Exited { run, exit, fenced: false, output };
        match (action, self.agent.runner(task)) {
            (Action::Check, Some(runner)) => {
                let assignment = &runner.assignment;
                if runner.sets_aside {
                    self.copies.set_aside(assignment);
                }
                // Replicas follow a primary only if it has an address.
                let endpoint = assignment.duty.as_ref().map(|_| Endpoint {
                    service: assignment.service,
                    task,
                    address: [198, 18, 0, 0].into(),
                    ports: BTreeMap::new(),
                    main_port: None,
                    hostname: None,
                });
                let findings = Findings { endpoint, healthcheck: None };
                self.agent.observe(task, Observation::Checked(Ok(findings)), now)
            }
            (Action::Open | Action::Close, _) => {
                self.agent.observe(task, Observation::Routed { cut_requests: 0 }, now)
            }
            (Action::Replicate(step), Some(runner)) => {
                let position = self.copies.run(&runner.assignment, step);
                let run = self.runs.get(&task).copied().unwrap_or_default();
                let observation = Observation::Replicated { run, result: Ok(position) };
                match runner
                    .report()
                    .copy
                    .filter(|it| step == RecipeStep::Position && it.position == position)
                {
                    Some(_) => drop(self.repeated.insert(task, (catalog.index, observation))),
                    None => self.agent.observe(task, observation, now),
                }
            }
            (Action::Start { run, .. }, Some(runner)) => {
                if runner.assignment.duty.is_some() {
                    self.copies.run(&runner.assignment, RecipeStep::Start);
                }
                let started = now + TIME_TO_START;
                let end = end_of(&runner.assignment, catalog, behaviours)
                    .map(|(after, exit, output)| (started + after, exited(run, exit, output)));
                let running = (started, Process::Running { run, pid: 1 });
                self.future.insert(task, [running].into_iter().chain(end).collect());
                self.runs.insert(task, run);
            }
            (Action::Stop, _) => {
                let run = self.runs.get(&task).copied().unwrap_or_default();
                let stopped = exited(run, Exit::Code(0), String::new());
                self.future.insert(task, vec![(now + TIME_TO_STOP, stopped)]);
            }
            _ => {}
        }
    }
}

/// If a run exits by itself: after how long, with what status, and with what output.
fn end_of(
    task: &Assignment,
    catalog: &Catalog,
    behaviours: &mut Behaviours,
) -> Option<(Duration, Exit, String)> {
    let is_job = catalog.services.get(&task.service).is_some_and(|it| it.settings.must_complete);
    let behaviour = behaviours.get_mut(&(task.service, task.revision));
    match behaviour
        .filter(|it| it.times > 0 && (it.slots.is_empty() || it.slots.contains(&task.slot)))
    {
        Some(Behaviour { exit: Some(status), after, output, times, .. }) => {
            *times -= 1;
            Some((*after, Exit::Code(*status), output.clone()))
        }
        _ => is_job.then(|| (TIME_TO_COMPLETE, Exit::Code(0), String::new())),
    }
}
