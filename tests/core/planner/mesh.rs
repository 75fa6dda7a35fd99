//! A mesh in memory. The catalog, the planner and the agents are the real ones.

use std::{collections::BTreeMap, time::Duration};

use mesh_core::{
    agent::Agent,
    catalog::{
        Catalog, Command, Effect, HealthCommand, NodeCommand, Options, Proposal, Rejection,
        ServiceCommand, Subject, Submission, check, view::alerts,
    },
    health::Alarm,
    ids::{Digest, Index, MeshId, NodeId, RequestId, ServiceId},
    model::{Profile, Service, ServiceSpec},
    policy::{Action, Answer, Decision, DuplicateAction, FailureAction, Question, Reschedule},
    report::Reports,
    status::{Ended, Follower, Goal, ServiceStatus},
    time::Timestamp,
};
use mesh_planner::{Answers, Input, Outcome, Premise, Sources};

use super::tasks::{Event, Host, Journal, MINUTE, Program, Run};
use crate::common::{NOW, profile, service};

const TICK: Duration = Duration::from_millis(100);

pub struct Mesh {
    pub catalog: Catalog,
    pub journal: Journal,
    /// Answers for the policies that a service has chosen. By default it is a canary.
    pub policy: fn(&Question) -> Answer,
    /// By version. The others serve.
    programs: BTreeMap<String, Program>,
    hosts: BTreeMap<NodeId, Host>,
    /// By service and epoch, so a new supervisor knows nothing.
    supervisors: BTreeMap<(ServiceId, u64), (Reports, Answers)>,
    alarms: BTreeMap<(ServiceId, u64), Alarm>,
    now: Timestamp,
}

/// A command that has been recorded.
pub struct Pending {
    pub changes: Vec<String>,
    goals: Vec<(ServiceId, Goal)>,
}

impl Mesh {
    /// With the nodes `n1`, `n2` and so on.
    pub fn of(nodes: u8) -> Self {
        let host = |number| {
            let (id, name) = (profile(number).id(), profile(number).name);
            (id, Host { name, agent: Agent::new(id, 1), is_reachable: true, processes: Vec::new() })
        };
        let mut mesh = Self {
            catalog: Catalog::found(MeshId(1), "token", profile(1), NOW),
            journal: Vec::new(),
            policy: canary,
            programs: BTreeMap::new(),
            hosts: (1..=nodes).map(host).collect(),
            supervisors: BTreeMap::new(),
            alarms: BTreeMap::new(),
            now: NOW,
        };
        for profile in (2..=nodes).map(profile) {
            let (id, token) = (profile.id(), Digest::of(b"token"));
            mesh.give(Command::Node(id, NodeCommand::Admit { profile, token }));
        }
        mesh
    }

    /// This applies to the tasks that already run `version`, too.
    pub fn program(&mut self, version: &str, program: Program) {
        self.programs.insert(version.into(), program);
    }

    pub fn propose(&mut self, command: Command, options: Options) -> Result<Pending, Rejection> {
        let proposal = Proposal::new(RequestId(self.catalog.index), self.now, command.clone());
        let checked = check::check(&self.catalog, &proposal.with(options))?;
        self.catalog = checked.after;
        let submissions = checked.receipt.services;
        let goals = submissions.iter().map(|it| (it.id, goal(&command, it))).collect();
        Ok(Pending { goals, changes: submissions.into_iter().flat_map(|it| it.changes).collect() })
    }

    /// Records a command, without waiting for it.
    #[track_caller]
    pub fn give(&mut self, command: Command) -> Pending {
        self.propose(command, Options::default()).unwrap()
    }

    #[track_caller]
    pub fn refusal(&mut self, command: Command) -> String {
        self.propose(command, Options::default()).err().expect("it was accepted").to_string()
    }

    /// Waits as the command line does, and returns the worst outcome.
    #[track_caller]
    pub fn finish(&mut self, Pending { goals, .. }: Pending) -> Ended {
        let mut open = Vec::from_iter(goals.into_iter().map(|(id, it)| (id, Follower::new(it))));
        let mut worst = Ended::Done;
        self.until(|mesh| {
            open.retain_mut(|(id, follower)| {
                let Some(service) = mesh.catalog.services.get(id) else { return false };
                let ended = follower.ended(&mesh.status_of(service));
                ended.map(|it| worst = it.max(worst.clone())).is_none()
            });
            open.is_empty()
        });
        worst
    }

    #[track_caller]
    pub fn run(&mut self, command: Command) -> Ended {
        let pending = self.give(command);
        self.finish(pending)
    }

    #[track_caller]
    pub fn deploy(&mut self, services: impl Into<Vec<ServiceSpec>>) -> Ended {
        self.run(deploy(services))
    }

    pub fn give_atomic(&mut self, services: impl Into<Vec<ServiceSpec>>) -> Pending {
        self.propose(deploy(services), Options { is_atomic: true, ..Options::default() }).unwrap()
    }

    #[track_caller]
    pub fn rollout(&mut self, name: &str, command: ServiceCommand) -> Ended {
        self.run(Command::Service(self.id(name), command))
    }

    #[track_caller]
    pub fn undo(&mut self, name: &str) -> Ended {
        self.rollout(name, ServiceCommand::Undo { to: None })
    }

    #[track_caller]
    pub fn scale(&mut self, name: &str, replicas: u32) -> Ended {
        self.run(Command::Scale(vec![(self.id(name), replicas)]))
    }

    #[track_caller]
    pub fn suspend(&mut self, name: &str, is_suspended: bool) -> Ended {
        self.run(Command::Suspend([self.id(name)].into(), is_suspended))
    }

    pub fn tell_node(&mut self, name: &str, command: impl FnOnce(Index) -> NodeCommand) -> NodeId {
        let node = self.catalog.find_node(name).unwrap();
        let id = node.id;
        self.give(Command::Node(id, command(node.changed_at)));
        id
    }

    /// Its daemon stops answering and is declared lost. Its tasks keep running.
    pub fn cut_off(&mut self, name: &str) -> &mut Host {
        let id = self.tell_node(name, |seen| NodeCommand::Lose { seen });
        let host = self.hosts.get_mut(&id).unwrap();
        host.is_reachable = false;
        host
    }

    pub fn kill_host(&mut self, name: &str) {
        self.cut_off(name).processes.clear();
    }

    /// Its daemon is told that the host is shutting down.
    pub fn shut_down(&mut self, name: &str) {
        let id = self.tell_node(name, |_| NodeCommand::ShutDown { generation: 1 });
        self.hosts.get_mut(&id).unwrap().agent.shut_down();
    }

    /// A new daemon starts, and finds no task.
    pub fn boot(&mut self, name: &str) {
        let node = self.catalog.find_node(name).unwrap();
        let (id, profile) = (node.id, Profile { generation: 2, ..node.profile.clone() });
        self.give(Command::Node(id, NodeCommand::Register(profile)));
        self.hosts.get_mut(&id).unwrap().agent = Agent::new(id, 2);
    }

    pub fn reconnect(&mut self, name: &str) {
        let id = self.tell_node(name, |seen| NodeCommand::Return { seen });
        self.hosts.get_mut(&id).unwrap().is_reachable = true;
    }

    pub fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        self.until(|mesh| mesh.now >= end);
    }

    #[track_caller]
    pub fn until(&mut self, mut is_met: impl FnMut(&Self) -> bool) {
        let deadline = self.now + 5 * MINUTE;
        while !is_met(self) {
            let statuses = self.catalog.services.values().map(|it| self.status_of(it));
            assert!(self.now < deadline, "still waiting: {:#?}", Vec::from_iter(statuses));
            self.tick();
        }
    }

    #[track_caller]
    pub fn until_versions(&mut self, versions: &[&str]) {
        self.until(|mesh| mesh.versions() == versions);
    }

    fn tick(&mut self) {
        self.now = self.now + TICK;
        let (catalog, now) = (self.catalog.clone(), self.now);
        let program = |it: &str| self.programs.get(it).copied().unwrap_or(Program::Serves);
        for (node, host) in self.hosts.iter_mut().filter(|(_, it)| it.is_reachable) {
            host.agent.follow(&catalog, now);
            host.step(program, now, &mut self.journal);
            for (_, report) in host.agent.take_reports() {
                let key = (report.service, catalog.services[&report.service].supervisor.epoch);
                self.supervisors.entry(key).or_default().0.receive(*node, report);
            }
        }
        for id in catalog.services.keys() {
            self.review_health(*id);
            self.supervise(*id);
        }
        let ended = Vec::from_iter(alerts::ended(&self.catalog));
        if !ended.is_empty() {
            self.give(Command::Health(HealthCommand::Resolve(ended)));
        }
    }

    fn review_health(&mut self, id: ServiceId) {
        let (catalog, service, now) = (&self.catalog, &self.catalog.services[&id], self.now);
        let key @ (_, epoch) = (id, service.supervisor.epoch);
        self.supervisors.entry(key).or_default().0.note_failures(catalog, service, now);
        let (reports, outcome) = self.plan(service);
        let health = Sources::new(catalog, service, &reports, &outcome, now).health();
        let (alarm, recorded) =
            (self.alarms.entry(key).or_default(), catalog.problems.of(&Subject::Service(id)));
        if let Some(problems) = alarm.review(&health.problems, recorded, now) {
            self.give(Command::Health(HealthCommand::OfService { service: id, epoch, problems }));
        }
    }

    /// Answers the planner's questions if it has any, and otherwise commits its plan.
    fn supervise(&mut self, id: ServiceId) {
        let (catalog, service) = (&self.catalog, &self.catalog.services[&id]);
        let key = (id, service.supervisor.epoch);
        self.supervisors.entry(key).or_default().1.drop_outdated(catalog, service);
        let Outcome { plan, questions, answered, .. } = self.plan(service).1;
        for (topic, question) in &questions {
            let decision = self.decide(service, question);
            let (_, answers) = self.supervisors.get_mut(&key).unwrap();
            answers.insert(*topic, Premise::of(*topic, catalog, service), decision);
        }
        if let Some(plan) = plan.filter(|_| questions.is_empty()) {
            self.supervisors.get_mut(&key).unwrap().1.remove(&answered);
            self.give(Command::Plan(plan.into()));
        }
    }

    fn plan(&self, service: &Service) -> (Reports, Outcome) {
        let (catalog, now, idle) = (&self.catalog, self.now, Default::default());
        let key = (service.id, service.supervisor.epoch);
        let (reports, answers) = self.supervisors.get(&key).unwrap_or(&idle);
        let (decisions, results) = (answers.decisions(), &BTreeMap::new());
        let input = Input { catalog, service, reports, decisions, results, now };
        (reports.clone(), mesh_planner::plan(&input))
    }

    fn decide(&self, service: &Service, question: &Question) -> Decision {
        let (hook, policies) = (question.hook(), &self.catalog.policies);
        let policy = if policies.is_chosen(service, hook) { self.policy } else { built_in };
        Decision {
            at: self.now,
            hook,
            policy: policies.asked(service, hook, false)[0].choice.module.name().into(),
            digest: None,
            question: "{}".into(),
            answer: policy(question),
            error: None,
            output: String::new(),
            overruled: None,
            shadow: Default::default(),
            opinions: Default::default(),
        }
    }

    pub fn service(&self, name: &str) -> &Service {
        service(&self.catalog, name)
    }

    pub fn id(&self, name: &str) -> ServiceId {
        self.service(name).id
    }

    pub fn status(&self, name: &str) -> ServiceStatus {
        self.status_of(self.service(name))
    }

    fn status_of(&self, service: &Service) -> ServiceStatus {
        let (reports, outcome) = self.plan(service);
        Sources::new(&self.catalog, service, &reports, &outcome, self.now).status()
    }

    /// The live processes, by service and slot.
    pub fn alive(&self) -> Vec<Run> {
        let processes = self.hosts.values().flat_map(|it| &it.processes);
        let mut alive = Vec::from_iter(processes.map(|(run, _)| run.clone()));
        alive.sort_by_key(|it| (it.service.clone(), it.slot));
        alive
    }

    pub fn versions(&self) -> Vec<String> {
        self.alive().into_iter().map(|it| it.version).collect()
    }

    /// The slot of each process of `version` that `event` happened to, in order.
    pub fn slots(&self, event: Event, version: &str) -> Vec<u32> {
        let entries = self.journal.iter().filter(|it| it.0 == event && it.1.version == version);
        entries.map(|(_, run)| run.slot).collect()
    }

    /// The position in the journal at which `event` first happened to a process of `version`.
    #[track_caller]
    pub fn when(&self, event: Event, version: &str) -> usize {
        self.journal.iter().position(|it| it.0 == event && it.1.version == version).unwrap()
    }
}

pub fn deploy(services: impl Into<Vec<ServiceSpec>>) -> Command {
    Command::Deploy { services: services.into(), prune: None }
}

fn goal(command: &Command, submission: &Submission) -> Goal {
    match (command, submission.effect) {
        (Command::Scale(scales), _) => Goal::Scaled(scales[0].1),
        (Command::Suspend(_, to), Effect::Nothing | Effect::Reconfigure) => Goal::Suspended(*to),
        (_, Effect::Nothing | Effect::Reconfigure) => Goal::EarlierRollout(submission.rollout),
        _ => Goal::Rollout(submission.rollout),
    }
}

/// Assertions on how a command ended. Each takes a part of the reason.
pub trait Expect {
    fn done(self);
    fn halted(self, reason: &str);
    fn rolled_back(self, reason: &str);
}

impl Expect for Ended {
    #[track_caller]
    fn done(self) {
        assert_eq!(self, Self::Done);
    }

    #[track_caller]
    fn halted(self, reason: &str) {
        assert!(matches!(&self, Self::Halted(why) if why.contains(reason)), "{self:?}");
    }

    #[track_caller]
    fn rolled_back(self, reason: &str) {
        assert!(matches!(&self, Self::RolledBack(why) if why.contains(reason)), "{self:?}");
    }
}

/// Updates one slot, and pauses until it is resumed.
fn canary(question: &Question) -> Answer {
    match question {
        Question::Pace(it) if it.updated > 0 && !it.resumed && !it.rolling_back => {
            Answer::new(Action::Pause, "the canary is up")
        }
        _ => built_in(question),
    }
}

/// The rules of the `builtin` policy, which has its own tests. The core cannot run WebAssembly.
fn built_in(question: &Question) -> Answer {
    let action = match question {
        Question::OnFailure(it) => {
            let action = match it.failure_action {
                _ if f64::from(it.failed) / f64::from(it.total) <= it.max_failure_ratio => {
                    Action::Continue
                }
                FailureAction::Continue => Action::Continue,
                FailureAction::Rollback => Action::Rollback,
                _ => Action::Abort,
            };
            return Answer::new(action, format!("{} of {} slots failed", it.failed, it.total));
        }
        Question::Pace(it) => {
            let slots = if it.parallelism == 0 { it.remaining } else { it.parallelism };
            return Answer { slots, ..Answer::new(Action::Advance, "") };
        }
        Question::Cleanup(it) => match it.keep {
            Some(keep) if it.newer >= keep || !it.stable && it.newer > 0 => Action::Delete,
            _ => Action::Preserve,
        },
        Question::OnNodeLost(it) if it.reschedule == Reschedule::Never => Action::Stay,
        Question::OnNodeLost(_) => Action::Reschedule,
        Question::OnDuplicate(it) => match it.on_duplicate {
            DuplicateAction::KeepOriginal => Action::KeepOriginal,
            DuplicateAction::KeepReplacement => Action::KeepReplacement,
            DuplicateAction::KeepBoth => Action::KeepBoth,
        },
        _ => panic!("no test expects {question:?}"),
    };
    Answer::new(action, "")
}
