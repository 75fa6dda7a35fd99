//! The catalog and the planner, with agents and policies that answer at once.

use std::{collections::BTreeMap, time::Duration};

use mesh_core::{
    catalog::{Catalog, Command, NodeCommand, Options, Proposal, Rejection, Submission, check},
    ids::{Digest, MeshId, NodeId, RequestId, ServiceName},
    model::{Failure, Intent, Role, Scale, Service, ServiceSpec, Task, TaskState},
    policy::{Action, Answer, BUILT_IN, Cause, Decision, FailureAction, Hook, Question},
    report::{Report, Reports, TaskReport},
    status::{Ended, Follower, Goal, ServiceStatus},
    time::Timestamp,
};
use mesh_planner::{Input, Outcome, Sources};

use crate::common::{NOW, profile, service};

pub struct World {
    pub catalog: Catalog,
    /// What `judge` answers.
    pub verdict: Action,
    /// What `pace` answers.
    pub pace: Action,
    /// By version, what a task comes to if that is not `Running`.
    pub fates: BTreeMap<&'static str, TaskState>,
    /// A version, and the node on which it fails.
    pub fails_on: Option<(&'static str, NodeId)>,
    /// The fewest healthy slots that any service has had since this was last set.
    pub fewest_healthy: u32,
    now: Timestamp,
}

/// A service whose tasks go by `version`.
pub fn spec(name: &str, version: &str, replicas: u32) -> ServiceSpec {
    let mut spec = ServiceSpec { name: ServiceName::new("app", name), ..ServiceSpec::default() };
    spec.template.command = vec![version.into()];
    spec.scale = Some(Scale::Replicas(replicas));
    spec
}

fn version<'a>(service: &'a Service, task: &Task) -> &'a str {
    &service.template(task.revision).command[0]
}

impl World {
    /// With the nodes `n1`, `n2` and so on, at the format `level`.
    pub fn new(nodes: u8, level: u8) -> Self {
        let mut catalog = Catalog::found(MeshId(1), "token", profile(1), NOW);
        catalog.format = level;
        let mut world = Self {
            catalog,
            verdict: Action::Wait,
            pace: Action::Advance,
            fates: [("bad", TaskState::Failed), ("slow", TaskState::Starting)].into(),
            fails_on: None,
            fewest_healthy: u32::MAX,
            now: NOW,
        };
        for profile in (2..=nodes).map(profile) {
            let id = NodeId::of_key(&profile.key);
            world.give(Command::Node(
                id,
                NodeCommand::Admit { profile, token: Digest::of(b"token") },
            ));
        }
        world
    }

    pub fn propose(
        &mut self,
        command: Command,
        options: Options,
    ) -> Result<Vec<Submission>, Rejection> {
        self.now.0 += 1;
        let proposal = Proposal::new(RequestId(self.catalog.index), self.now, command);
        let checked = check::check(&self.catalog, &proposal.with(options))?;
        self.catalog = checked.after;
        Ok(checked.receipt.services)
    }

    /// Records a command, and lets nothing act on it yet.
    pub fn give(&mut self, command: Command) -> Vec<Submission> {
        self.propose(command, Options::default()).unwrap()
    }

    pub fn run(&mut self, command: Command) -> Vec<Submission> {
        let submissions = self.give(command);
        self.settle();
        submissions
    }

    pub fn deploy(&mut self, services: Vec<ServiceSpec>) -> Vec<Submission> {
        self.run(Command::Deploy { services, prune: None })
    }

    pub fn deploy_atomic(
        &mut self,
        services: Vec<ServiceSpec>,
    ) -> Result<Vec<Submission>, Rejection> {
        let options = Options { is_atomic: true, ..Options::default() };
        let submissions = self.propose(Command::Deploy { services, prune: None }, options)?;
        self.settle();
        Ok(submissions)
    }

    pub fn service(&self, name: &str) -> &Service {
        service(&self.catalog, name)
    }

    pub fn tasks(&self, name: &str, role: Role) -> Vec<&Task> {
        let mut tasks = Vec::from_iter(self.service(name).tasks.values().filter(|it| it.is(role)));
        tasks.sort_by_key(|it| it.slot);
        tasks
    }

    /// Of each slot's task.
    pub fn versions(&self, name: &str) -> Vec<&str> {
        let tasks = self.tasks(name, Role::Primary).into_iter();
        tasks.map(|it| version(self.service(name), it)).collect()
    }

    pub fn ended(&self, name: &str, goal: Goal) -> Option<Ended> {
        Follower::new(goal).ended(&self.status(name))
    }

    pub fn status(&self, name: &str) -> ServiceStatus {
        let service = self.service(name);
        let (reports, outcome) = (self.reports(service), self.plan(service));
        Sources::new(&self.catalog, service, &reports, &outcome, self.now).status()
    }

    /// Plans until no service has more to do. At each step, one that waits must say for what.
    pub fn settle(&mut self) {
        for _ in 0..200 {
            let index = self.catalog.index;
            for name in Vec::from_iter(self.catalog.services.values().map(|it| it.name.to_string()))
            {
                let status = self.status(&name);
                let is_at_rest = status.settled && status.rollout.finished;
                assert!(is_at_rest || !status.waiting_for.is_empty(), "{status:#?}");
                self.fewest_healthy = self.fewest_healthy.min(status.healthy);
                if let Some(plan) = self.plan(self.service(&name)).plan {
                    self.give(Command::Plan(Box::new(plan)));
                }
            }
            if self.catalog.index == index {
                return;
            }
        }
        panic!("the planners never come to rest: {:#?}", self.catalog.events);
    }

    /// With every question answered.
    pub fn plan(&self, service: &Service) -> Outcome {
        let (reports, results, mut decisions) =
            (&self.reports(service), &BTreeMap::new(), BTreeMap::new());
        loop {
            let (catalog, now) = (&self.catalog, self.now);
            let outcome = mesh_planner::plan(&Input {
                catalog,
                service,
                reports,
                decisions: &decisions,
                results,
                now,
            });
            if outcome.questions.iter().all(|(topic, _)| decisions.contains_key(topic)) {
                return outcome;
            }
            for (topic, question) in &outcome.questions {
                decisions.insert(*topic, self.decide(service, question));
            }
        }
    }

    fn decide(&self, service: &Service, question: &Question) -> Decision {
        let action = match (question.hook(), service.config().failure_action) {
            (Hook::Judge, _) => self.verdict,
            (Hook::Pace, _) => self.pace,
            (Hook::OnFailure, FailureAction::Rollback) => Action::Rollback,
            (Hook::OnFailure, FailureAction::Continue) => Action::Continue,
            (Hook::OnFailure, _) => Action::Abort,
            (Hook::Cleanup, _) if service.settings.keep_revisions == Some(0) => Action::Delete,
            (hook, _) => hook.fallback().unwrap(),
        };
        Decision {
            at: self.now,
            hook: question.hook(),
            policy: BUILT_IN.into(),
            digest: None,
            question: "{}".into(),
            answer: Answer { slots: 1, seconds: 3600.0, ..Answer::new(action, "the test says so") },
            error: None,
            output: String::new(),
            overruled: None,
            shadow: Default::default(),
            opinions: Default::default(),
        }
    }

    fn reports(&self, service: &Service) -> Reports {
        let mut reports = Reports::default();
        for node in self.catalog.nodes.keys().copied() {
            let tasks = service.tasks.values().filter(|it| it.node == Some(node));
            let tasks = tasks.map(|it| (it.id, self.report(service, it))).collect();
            let (stamp, sequence) = (self.catalog.index, (1, 1));
            reports.receive(node, Report { service: service.id, stamp, sequence, tasks });
        }
        reports
    }

    fn report(&self, service: &Service, task: &Task) -> TaskReport {
        let version = version(service, task);
        let fate = match self.fails_on {
            Some((bad, node)) if (bad, Some(node)) == (version, task.node) => TaskState::Failed,
            _ => self.fates.get(version).copied().unwrap_or(TaskState::Running),
        };
        let has_failed = fate == TaskState::Failed && task.intent != Intent::Prepare;
        TaskReport {
            cut_requests: Default::default(),
            state: match task.intent {
                Intent::Prepare => TaskState::Ready,
                Intent::Run => fate,
                Intent::Stop => TaskState::Stopped,
            },
            pid: Some(1),
            restarts: 0,
            healthy_for: Duration::from_secs(60),
            overdue: false,
            failures: has_failed.into(),
            last_failure: has_failed.then(|| Failure::new(Cause::Exited, "exited with 1")),
            exit: None,
            progress: None,
            image_volumes: Default::default(),
            copy: Default::default(),
        }
    }
}
