//! The simulated mesh, which jumps from each moment at which something is due to the next.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use mesh_core::{
    catalog::{Catalog, Command, Proposal, Verdict},
    codec::Since,
    ids::{NodeId, RequestId, ServiceId},
    model::Service,
    policy::{Action, BUILT_IN, Decision},
    report::Reports,
    status::ServiceStatus,
    time::Timestamp,
};
use mesh_planner::{Answers, AttemptId, Input, Outcome, Premise, Sources};
use mesh_policy_host::{Failures, Modules, decide};
use serde::Serialize;

use crate::{
    host::{Behaviours, Host},
    load::Load,
    standbys::Standbys,
};

pub const ACTOR: &str = "you@simulation";
/// Per moment. A policy that needs more is in a loop.
const MAX_PASSES: usize = 20_000;
const MAX_LINES: usize = 100_000;
/// Before a wait ends, signals are gathered for this long, which fills their window.
const LEAD: Duration = Duration::from_secs(12);

#[derive(Serialize)]
pub struct Line {
    pub seconds: f64,
    pub text: String,
}

pub struct World<'a, M> {
    pub catalog: Catalog,
    pub now: Timestamp,
    pub hosts: BTreeMap<NodeId, Host>,
    pub behaviours: Behaviours,
    pub load: Load,
    pub standby_age: Option<Duration>,
    pub timeline: Vec<Line>,

    pub modules: &'a M,
    start: Timestamp,
    supervisors: BTreeMap<(ServiceId, u64), Supervisor>,
}

#[derive(Default)]
struct Supervisor {
    answers: Answers,
    reports: Reports,
    results: BTreeMap<AttemptId, Result<String, String>>,
    /// The catalog's index at its last plan, unless its inputs have changed since.
    planned_at: Option<u64>,
    wake_at: Option<Timestamp>,
    next_round_at: Option<Timestamp>,
}

impl Supervisor {
    fn plan(&self, catalog: &Catalog, service: &Service, now: Timestamp) -> Outcome {
        let (reports, decisions, results) =
            (&self.reports, self.answers.decisions(), &self.results);
        mesh_planner::plan(&Input { catalog, service, reports, decisions, results, now })
    }
}

impl<'a, M: Modules> World<'a, M> {
    pub fn new(catalog: Catalog, modules: &'a M, now: Timestamp) -> Self {
        let hosts = catalog.nodes.keys().map(|id| (*id, Host::new(*id))).collect();
        let (behaviours, standby_age, timeline, supervisors) = Default::default();
        let (load, start) = (Load::new(), now);
        Self {
            catalog,
            now,
            hosts,
            behaviours,
            load,
            standby_age,
            timeline,
            modules,
            start,
            supervisors,
        }
    }

    pub fn note(&mut self, text: String) {
        if self.timeline.len() < MAX_LINES {
            self.timeline.push(Line { seconds: self.now.since(self.start).as_secs_f64(), text });
        }
    }

    pub fn note_decision(&mut self, service: &Service, decision: &Decision) {
        let (Decision { hook, policy, answer, .. }, name) = (decision, &service.name.name);
        for it in decision.opinions.iter().filter(|it| !it.has_won) {
            let verb = if it.answer.action == Action::Abstain { "" } else { " (not followed)" };
            self.note(format!("{name}: {hook} by {}{verb}: {}", it.policy, it.answer));
        }
        if policy != BUILT_IN {
            self.note(format!("{name}: {hook} by {policy}: {answer}"));
        }
        decision.overruled.iter().for_each(|why| self.note(format!("{name}: overruled: {why}")));
        if let Some(shadow) = &*decision.shadow {
            let said = shadow
                .answer
                .as_ref()
                .map_or_else(|error| format!("failed: {error}"), ToString::to_string);
            self.note(format!("{name}: {hook} by shadow {}: {said}", shadow.policy));
        }
    }

    pub fn proposal(&self, command: Command) -> Proposal {
        Proposal {
            actor: Since(Some(ACTOR.into())),
            ..Proposal::new(RequestId(self.catalog.index), self.now, command)
        }
    }

    pub fn commit(&mut self, command: Command) -> Verdict {
        self.apply(&self.proposal(command))
    }

    pub fn apply(&mut self, proposal: &Proposal) -> Verdict {
        let last = self.catalog.events.last().map(|it| it.number);
        let receipt = self.catalog.apply(proposal)?;
        let new = self.catalog.events.iter().rev().take_while(|it| Some(it.number) > last);
        for event in Vec::from_iter(new.cloned()).into_iter().rev() {
            let subject =
                event.service.as_ref().map(|it| format!("{}: ", it.name)).unwrap_or_default();
            self.note(format!("{subject}{}", event.message));
        }
        Ok(receipt)
    }

    pub fn status(&self, service: &Service) -> ServiceStatus {
        let idle = Supervisor::default();
        let supervisor =
            self.supervisors.get(&(service.id, service.supervisor.epoch)).unwrap_or(&idle);
        let outcome = supervisor.plan(&self.catalog, service, self.now);
        Sources::new(&self.catalog, service, &supervisor.reports, &outcome, self.now).status()
    }

    /// Advances to the next moment that is due, or to `limit`. Returns whether there was either.
    pub async fn advance(&mut self, limit: Option<Timestamp>) -> Result<bool> {
        let wakes = self.supervisors.values().filter_map(|it| it.wake_at);
        let wakes = wakes.chain(self.hosts.values().filter_map(Host::wake_at));
        let Some(due) = wakes.chain(limit).min() else { return Ok(false) };
        let lead_from = Timestamp(due.0.saturating_sub(LEAD.as_millis() as u64));
        let round = self.supervisors.values().filter_map(|it| it.next_round_at).min();
        let next =
            round.map_or(due, |at| at.max(lead_from).min(due)).max(Timestamp(self.now.0 + 1));
        let Self { catalog, hosts, behaviours, load, now, .. } = self;
        for service in catalog.services.values() {
            load.serve(catalog, service, hosts, behaviours, next.since(*now), next);
        }
        self.now = next;
        self.settle().await.map(|()| true)
    }

    /// Does all that is due now.
    pub async fn settle(&mut self) -> Result<()> {
        for _ in 0..MAX_PASSES {
            let catalog = self.catalog.clone();
            self.supervisors.retain(|(id, epoch), _| {
                catalog.services.get(id).is_some_and(|it| it.supervisor.epoch == *epoch)
            });
            for (node, host) in self.hosts.iter_mut().filter(|(_, it)| !it.is_cut_off()) {
                for report in host.run(&catalog, &mut self.behaviours, self.now) {
                    let Some(service) = catalog.services.get(&report.service) else { continue };
                    let supervisor =
                        self.supervisors.entry((service.id, service.supervisor.epoch)).or_default();
                    supervisor.reports.receive(*node, report);
                    supervisor.planned_at = None;
                }
            }
            let mut is_busy = false;
            for service in catalog.services.values() {
                let key = (service.id, service.supervisor.epoch);
                let mut supervisor = self.supervisors.remove(&key).unwrap_or_default();
                if self.hosts[&service.supervisor.node].is_cut_off() {
                    (supervisor.wake_at, supervisor.next_round_at) = (None, None);
                } else {
                    self.gather(&mut supervisor, service);
                    is_busy |= self.supervise(&mut supervisor, service).await;
                }
                self.supervisors.insert(key, supervisor);
            }
            if !is_busy && !self.keep_standbys() {
                return Ok(());
            }
        }
        bail!("the simulation does not settle: a policy keeps changing its answer")
    }

    /// Returns whether it did anything.
    fn keep_standbys(&mut self) -> bool {
        let cut_off =
            self.hosts.iter().filter_map(|(id, it)| Some((*id, it.cut_off_at?))).collect();
        let standbys =
            Standbys { catalog: &self.catalog, now: self.now, cut_off, age: self.standby_age };
        standbys.next_command().is_some_and(|it| self.commit(it).is_ok())
    }

    fn gather(&mut self, supervisor: &mut Supervisor, service: &Service) {
        if supervisor.next_round_at.is_some_and(|at| at > self.now) {
            return;
        }
        let signals = &mut supervisor.reports.signals;
        let round = signals.begin_round(&self.catalog, service, self.now);
        supervisor.next_round_at = round.as_ref().map(|it| self.now + it.pause);
        let Some(round) = round else { return };
        let Self { load, hosts, behaviours, now, .. } = self;
        for (node, sample) in load.samples(service, hosts, behaviours, &round, *now) {
            if signals.receive(node, sample, round.settle_at.is_some(), self.now) {
                supervisor.planned_at = None;
            }
        }
    }

    /// Returns whether it did anything.
    async fn supervise(&mut self, supervisor: &mut Supervisor, service: &Service) -> bool {
        let is_due = supervisor.wake_at.is_some_and(|at| at <= self.now);
        if supervisor.planned_at.replace(self.catalog.index) == Some(self.catalog.index) && !is_due
        {
            return false;
        }
        supervisor.answers.drop_outdated(&self.catalog, service);
        let Outcome { plan, questions, answered, commands, wake_at, .. } =
            supervisor.plan(&self.catalog, service, self.now);
        supervisor.wake_at = wake_at;
        supervisor.results.extend(commands.iter().map(|it| (it.id, Ok(String::new()))));
        let has_new_inputs = !questions.is_empty() || !commands.is_empty();
        for (topic, question) in questions {
            let decision =
                decide(self.modules, &self.catalog, service, question, Failures::default()).await;
            supervisor.answers.insert(topic, Premise::of(topic, &self.catalog, service), decision);
        }
        if has_new_inputs {
            supervisor.planned_at = None;
            return true;
        }
        let Some(plan) = plan else { return false };
        plan.changes.decisions.iter().for_each(|it| self.note_decision(service, it));
        supervisor.answers.remove(&answered);
        self.commit(Command::Plan(plan.into())).is_ok()
    }
}
