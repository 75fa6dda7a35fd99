//! Supervisors, with policies that answer at random and commands that may fail.

use std::collections::BTreeMap;

use mesh_core::{
    catalog::Catalog,
    codec::Since,
    ids::NodeId,
    model::Service,
    planner::{self, Answers, Input, JobId, Outcome, Premise},
    policy::{Action, Answer, Decision, Hook},
    report::Reports,
    time::Timestamp,
};

use crate::{
    promises,
    world::{Message, World},
};

#[derive(Default)]
pub struct Supervisor {
    answers: Answers,
    results: BTreeMap<JobId, Result<String, String>>,
}

impl Supervisor {
    pub fn plan(
        &self,
        catalog: &Catalog,
        service: &Service,
        reports: &Reports,
        now: Timestamp,
    ) -> Outcome {
        planner::plan(&Input {
            catalog,
            service,
            reports,
            decisions: self.answers.decisions(),
            results: &self.results,
            now,
        })
    }
}

impl World {
    pub fn run_supervisors(&mut self, id: NodeId) {
        let mut host = self.hosts.remove(&id).unwrap();
        if let Some(daemon) = host.daemon.as_mut().filter(|_| !host.is_frozen)
            && let Some(catalog) = daemon.view.clone()
        {
            for service in catalog.services.values().filter(|it| it.supervisor.node == id) {
                daemon.supervisors.entry((service.id, service.supervisor.epoch)).or_default();
            }
            // A deposed one lingers a while, which only the catalog's check makes harmless.
            daemon.supervisors.retain(|(service, epoch), _| {
                catalog.services.get(service).is_some_and(|it| {
                    it.supervisor.epoch == *epoch || !self.is_calm && !self.chance(8)
                })
            });
            for ((service, epoch), supervisor) in &mut daemon.supervisors {
                let (service, reports) =
                    (&catalog.services[service], daemon.reports.entry(*service).or_default());
                supervisor.answers.drop_outdated(&catalog, service);
                let Outcome { plan, questions, answered, jobs, .. } =
                    supervisor.plan(&catalog, service, reports, self.now);
                // The plan may be refused as outdated, which leaves its answers good.
                if !self.chance(2) {
                    supervisor.answers.remove(&answered);
                }
                for (topic, question) in questions {
                    let premise = Premise::of(topic, &catalog, service);
                    supervisor.answers.insert(topic, premise, self.decide(question.hook()));
                }
                for job in jobs {
                    supervisor.results.insert(
                        job.id,
                        if self.chance(3) { Err("failed".into()) } else { Ok("A=1".into()) },
                    );
                }
                if let Some(mut plan) = plan.filter(|_| !host.is_cut) {
                    promises::no_healthy_task_is_given_up(&catalog, service, reports, &plan);
                    plan.epoch = *epoch;
                    self.send(Message::Plan { from: id, plan: plan.into() });
                }
            }
        }
        self.hosts.insert(id, host);
    }

    pub fn decide(&mut self, hook: Hook) -> Decision {
        let action = match hook {
            Hook::Pace if !self.chance(3) => Action::Advance,
            Hook::Judge if !self.chance(4) => Action::Pass,
            Hook::Scale if !self.chance(4) => Action::Hold,
            _ => *self.random.choice(hook.actions()).unwrap(),
        };
        let answer = Answer {
            slots: self.random.u32(1..4),
            seconds: 2.0,
            replicas: Since(Some(self.random.u32(..5))),
            node: Since(Some(format!("n{}", self.random.u8(1..7)))),
            ..Answer::new(action, "at random")
        };
        let (policy, question, output) = Default::default();
        Decision {
            at: self.now,
            hook,
            policy,
            digest: None,
            question,
            answer,
            error: None,
            output,
            overruled: None,
            shadow: Default::default(),
        }
    }
}
