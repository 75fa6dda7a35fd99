//! One host: a daemon that may die or freeze, and keepers that outlive it.

use std::{collections::BTreeMap, rc::Rc, time::Duration};

use mesh_core::{
    agent::{Action, Agent, Assignment, Findings, Lease, Observation, Process, Runner},
    catalog::{Catalog, Command, NodeCommand},
    codec,
    ids::{NodeId, ServiceId, TaskId},
    model::{Endpoint, Exit, Profile},
    report::{Report, Reports},
    time::Timestamp,
};

use crate::{
    promises,
    supervisor::Supervisor,
    world::{Message, World},
};

pub struct Host {
    pub id: NodeId,
    pub profile: Profile,
    pub is_cut: bool,
    pub is_frozen: bool,
    pub daemon: Option<Daemon>,
    pub keepers: BTreeMap<TaskId, Keeper>,
}

pub struct Daemon {
    pub agent: Agent,
    /// Absent until it has registered.
    pub view: Option<Rc<Catalog>>,
    pub supervisors: BTreeMap<(ServiceId, u64), Supervisor>,
    pub reports: BTreeMap<ServiceId, Reports>,
    outbox: BTreeMap<ServiceId, (NodeId, Report)>,
}

pub struct Keeper {
    pub assignment: Assignment,
    memo: Vec<u8>,
    process: Process,
    lease: Option<Timestamp>,
    exit_at: Option<Timestamp>,
}

impl Keeper {
    pub fn is_running(&self) -> bool {
        matches!(self.process, Process::Running { .. })
    }

    fn tick(&mut self, now: Timestamp) {
        let fenced = self.lease.is_some_and(|lease| lease <= now);
        if let Process::Running { run, .. } = self.process
            && (fenced || self.exit_at.is_some_and(|at| at <= now))
        {
            self.process =
                Process::Exited { run, exit: Exit::Code(1), fenced, output: String::new() };
        }
    }
}

impl Host {
    pub fn new(number: u8) -> Self {
        let profile = Profile {
            generation: 0,
            labels: [("zone".into(), (number % 2).to_string())].into(),
            failure_timeout: Duration::from_secs(2),
            ..crate::common::profile(number)
        };
        Self {
            id: profile.id(),
            profile,
            is_cut: false,
            is_frozen: false,
            daemon: None,
            keepers: BTreeMap::new(),
        }
    }

    pub fn is_reachable(&self) -> bool {
        self.daemon.is_some() && !self.is_cut && !self.is_frozen
    }

    pub fn start_daemon(&mut self, now: Timestamp) {
        self.profile.generation += 1;
        let mut agent = Agent::new(self.id, self.profile.generation);
        for keeper in self.keepers.values() {
            agent.adopt(
                codec::decode::<Runner>(&keeper.memo).unwrap(),
                keeper.process.clone(),
                now,
            );
        }
        let (supervisors, reports, outbox) = Default::default();
        self.daemon = Some(Daemon { agent, view: None, supervisors, reports, outbox });
    }

    pub fn lose_power(&mut self) {
        self.daemon = None;
        self.keepers.clear();
    }

    pub fn heal(&mut self, now: Timestamp) {
        (self.is_cut, self.is_frozen) = (false, false);
        if self.daemon.is_none() {
            self.start_daemon(now);
        }
    }

    pub fn receive(&mut self, from: NodeId, report: Report) {
        self.daemon
            .as_mut()
            .unwrap()
            .reports
            .entry(report.service)
            .or_default()
            .receive(from, report);
    }

    pub fn acknowledge(&mut self, to: NodeId, report: &Report) {
        if let Some(daemon) = &mut self.daemon {
            daemon.outbox.retain(|_, (node, waiting)| {
                (*node, waiting.service, waiting.sequence) != (to, report.service, report.sequence)
            });
        }
    }
}

impl World {
    pub fn run_host(&mut self, id: NodeId) {
        let (now, connected) = (self.now, self.hosts[&id].is_reachable() && self.has_quorum());
        let is_unregistered = self.hosts[&id].daemon.as_ref().is_some_and(|it| it.view.is_none());
        if connected && is_unregistered {
            self.commit(Command::Node(id, NodeCommand::Register(self.hosts[&id].profile.clone())))
                .unwrap();
        }
        let mut host = self.hosts.remove(&id).unwrap();
        host.keepers.values_mut().for_each(|keeper| keeper.tick(now));
        if let Some(daemon) = host.daemon.as_mut().filter(|_| !host.is_frozen) {
            if connected && (is_unregistered || !self.chance(3)) {
                daemon.agent.follow(daemon.view.insert(self.catalog.clone()), now);
            }
            for (task, keeper) in &host.keepers {
                daemon.agent.observe(*task, Observation::Process(keeper.process.clone()), now);
            }
            let mut memos = BTreeMap::new();
            for (task, action) in daemon.agent.step(now) {
                self.carry_out(task, action, &mut daemon.agent, &mut host.keepers, &mut memos);
            }
            host.keepers.iter_mut().for_each(|(task, it)| {
                memos.remove(task).into_iter().for_each(|memo| it.memo = memo)
            });

            daemon
                .outbox
                .extend(daemon.agent.take_reports().into_iter().map(|it| (it.1.service, it)));
            for (to, report) in daemon.outbox.values().filter(|_| !host.is_cut).cloned() {
                self.send(Message::Report { from: id, to, report });
            }
            let node = &self.catalog.nodes[&id];
            if connected && daemon.agent.needs_lease() && !node.is_lost() {
                let lease = Lease { index: self.catalog.index, until: now + node.profile.lease() };
                self.send(Message::Lease { to: id, generation: host.profile.generation, lease });
            }
        }
        self.hosts.insert(id, host);
    }

    fn carry_out(
        &mut self,
        task: TaskId,
        action: Action,
        agent: &mut Agent,
        keepers: &mut BTreeMap<TaskId, Keeper>,
        memos: &mut BTreeMap<TaskId, Vec<u8>>,
    ) {
        let Some(runner) = agent.runner(task) else { return drop(keepers.remove(&task)) };
        let (now, assignment) = (self.now, runner.assignment.clone());
        let behaviour = assignment.template.command[0].clone();
        let soon = now + Duration::from_millis(self.random.u64(..3000));
        match action {
            Action::Remember => drop(memos.insert(task, codec::encode(runner))),
            Action::Check => agent.observe(
                task,
                Observation::Checked(if behaviour == "missing" {
                    Err("missing".into())
                } else {
                    Ok(findings(&assignment))
                }),
                now,
            ),
            Action::Start { run, lease } => {
                let exit_at = (behaviour == "crash" || self.chance(20)).then_some(soon);
                let keeper = Keeper {
                    assignment,
                    memo: Vec::new(),
                    process: Process::Running { run, pid: 1 },
                    lease,
                    exit_at,
                };
                assert!(
                    !keepers.insert(task, keeper).is_some_and(|old| old.is_running()),
                    "{task} runs twice"
                );
            }
            Action::Probe { run } => agent.observe(
                task,
                Observation::Probed { run, passed: behaviour != "sick", output: String::new() },
                now,
            ),
            Action::Open | Action::Close => agent.observe(task, Observation::Routed, now),
            Action::Renew(until) => keepers.get_mut(&task).unwrap().lease = Some(until),
            Action::Stop => {
                promises::stop_is_justified(&self.catalog, &assignment, behaviour == "sick");
                keepers.get_mut(&task).unwrap().exit_at = Some(soon);
            }
            Action::Release => assert!(!keepers.remove(&task).is_some_and(|it| it.is_running())),
        }
    }
}

/// Every other task takes connections, and so has a gate to pass.
fn findings(assignment: &Assignment) -> Findings {
    let endpoint = assignment.task.0.is_multiple_of(2).then(|| Endpoint {
        service: assignment.service,
        task: assignment.task,
        address: [127, 0, 0, 1].into(),
        ports: BTreeMap::new(),
        main_port: None,
        hostname: None,
    });
    Findings { healthcheck: assignment.template.healthcheck.clone(), endpoint }
}
